"""`outcomes` equals a GROUP BY over the result of `predict`, and its intervals those of SciPy."""

import numpy as np
import pytest
from scipy import stats

from tests.helpers import assert_raises_error, fetch_column, fetch_records
from tests.operations.datasets import store_model

METRIC_COLUMNS = "cluster, n, mean, lower, upper, lift, share_of_total"


def fetch_metrics(con, source, column):
    query = f"SELECT {METRIC_COLUMNS} FROM mixclust.outcomes('m', $${source}$$, columns := ['{column}'])"
    return np.array(con.execute(query).fetchall(), float)


def test_means_and_rates_equal_the_reference(shop):
    store_model(shop, "m", "fit('customers', k := 3, exclude := ['age'])")
    source = "SELECT *, age > 40 AS is_older FROM customers"
    shop.execute(f"CREATE TABLE scored AS FROM mixclust.predict('m', '{source}')")
    for column in ("age", "is_older"):
        overall = np.array(fetch_column(shop, f"SELECT {column}::DOUBLE FROM scored WHERE age IS NOT NULL"))
        for cluster, *actual in fetch_metrics(shop, source, column):
            x = np.array(fetch_column(shop, f"SELECT {column}::INT FROM scored WHERE cluster = {cluster} AND age > 0"))
            interval = stats.ttest_1samp(x, 0).confidence_interval()
            if column == "is_older":
                interval = stats.binomtest(x.sum(), len(x)).proportion_ci(method="wilson")
            assert actual == pytest.approx(
                [len(x), x.mean(), *interval, x.mean() / overall.mean(), x.sum() / overall.sum()]
            )


def test_spelling_of_a_flag_changes_nothing(shop):
    store_model(shop, "m", "fit('customers', k := 3)")
    source = "SELECT *, if(customer_id % 3 = 0, {}) AS flag FROM customers"
    expected = fetch_metrics(shop, source.format("true, false"), "flag")
    for spelling in ("1, 0", "1.0, 0.0", "' Yes', 'NO'", "'x', ''", "'x', NULL", "true, NULL", "1, NULL"):
        np.testing.assert_allclose(fetch_metrics(shop, source.format(spelling), "flag"), expected, err_msg=spelling)


def test_whole_weights_count_as_repeated_rows_and_others_have_no_scale(shop):
    shop.execute("CREATE TABLE t AS SELECT *, customer_id % 3 AS w FROM customers")
    store_model(shop, "m", "fit('t', k := 2, row_weight := 'w', partition_by := 'channel')")
    repeated = fetch_metrics(shop, "SELECT t.* EXCLUDE (w) FROM t, range(2) WHERE range < w", "spend")
    np.testing.assert_allclose(fetch_metrics(shop, "t", "spend"), repeated)
    small, large = (fetch_metrics(shop, f"SELECT * REPLACE (w * {x} AS w) FROM t", "spend") for x in (1e-4, 10.3))
    np.testing.assert_allclose(small[:, 2:], large[:, 2:])


def test_objects_average_totals_values_and_any(shop):
    shop.execute(
        "CREATE TABLE t AS SELECT orders.*, age, amount > 80 AS is_large FROM orders JOIN customers USING (customer_id)"
    )
    store_model(shop, "m", "fit('orders', k := 3, object_id := 'customer_id', totals := ['amount'])")
    shop.execute("CREATE TABLE scored AS FROM mixclust.predict('m', 't')")
    cases = {"amount": ("sum", "mean of totals"), "age": ("max", "mean of values"), "is_large": ("max", "rate of any")}
    for column, (aggregate, statistic) in cases.items():
        expected = fetch_column(
            shop,
            f"SELECT avg(x) FROM (SELECT customer_id, {aggregate}({column}::DOUBLE) AS x FROM t GROUP BY ALL) "
            "JOIN scored USING (customer_id) GROUP BY cluster ORDER BY cluster",
        )
        option = "" if column == "amount" else f", columns := ['{column}']"
        rows = fetch_records(shop, f"FROM mixclust.outcomes('m', 't'{option})")
        assert [row["mean"] for row in rows] == pytest.approx(expected) and rows[0]["statistic"] == statistic


def test_invalid_outcomes_raise_errors(shop):
    store_model(shop, "m", "fit('customers', k := 2)")
    messages = {"[]": "needs the columns", "'spnd'": "'spend'?", "'channel'": "text such as", "'last_order'": "DATE"}
    for columns, message in messages.items():
        with assert_raises_error(message):
            shop.execute(f"FROM mixclust.outcomes('m', 'customers', columns := {columns})")
