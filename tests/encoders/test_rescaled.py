"""Numbers near the limits of a double cluster as small ones do."""

import numpy as np
import pytest

from tests.helpers import ari, create_blobs, fetch_column, fetch_labels, load_table
from tests.sqlgen.datasets import assert_same_scores, fetch_predictions, fetch_scoring_sql


@pytest.mark.parametrize(("factor", "objects"), [(1e300, ""), (1e-300, ""), (-1e170, ", object_id := 'owner'")])
def test_magnitude_changes_no_label(con, factor, objects):
    columns, truth = create_blobs(n=300)
    keys = {"row": np.arange(300), "owner": truth * 20 + np.arange(300) % 20}
    fit = f"CREATE OR REPLACE TABLE m AS FROM mixclust.fit('t', k := 3, include := ['x0', 'x1']{objects})"
    ordered_scores = f"predict('m', 't') ORDER BY {'owner' if objects else 'row'}"
    load_table(con, keys | columns)
    con.execute(fit)
    expected = fetch_labels(con, ordered_scores)
    load_table(con, keys | {name: values * factor for name, values in columns.items()})
    con.execute(fit)
    assert ari(fetch_labels(con, ordered_scores), expected) == 1
    con.execute("INSERT INTO t VALUES (300, 0, 1.7e308, 5e-324), (301, 1, 'inf', NULL), (302, 2, 0, 'nan')")
    assert_same_scores(con.sql(fetch_scoring_sql(con, "duckdb")).to_arrow_table(), fetch_predictions(con))


def test_list_of_huge_numbers_clusters(con):
    columns, truth = create_blobs(n=200)
    load_table(con, {"row": np.arange(200), "v": list(np.column_stack([*columns.values()]) * 1e300)})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3, exclude := ['row'])")
    assert ari(fetch_labels(con, "predict('m', 't')"), truth) == 1
    assert_same_scores(con.sql(fetch_scoring_sql(con, "duckdb")).to_arrow_table(), fetch_predictions(con))


def test_profile_shows_source_units(con):
    con.execute("CREATE TABLE m AS FROM mixclust.fit('SELECT (1 + i % 4) * 1e300 AS x FROM range(40) r(i)', k := 1)")
    assert fetch_column(con, "SELECT typical FROM mixclust.profile('m')") == ["2.5e+300"]
    for source in ("", ", source := 'SELECT (1 + i % 4) * 1e300 AS x FROM range(40) r(i)'"):
        row = con.execute(f"SELECT mean, overall_mean, spread FROM mixclust.profile('m'{source})").fetchone()
        assert row == pytest.approx((2.5e300, 2.5e300, 1.25**0.5 * 1e300))
    assert fetch_column(con, "SELECT mean[1] FROM mixclust.nodes('m') WHERE node_id = 1") == pytest.approx([2.5e300])


def test_profile_of_objects_shows_source_units(con):
    means = []
    for factor in (1, 1e300):
        con.execute(f"CREATE OR REPLACE TABLE t AS SELECT i % 10 AS owner, sqrt(i) * {factor} AS x FROM range(40) r(i)")
        con.execute(
            "CREATE OR REPLACE TABLE m AS FROM mixclust.fit('t', k := 1, object_id := 'owner', totals := ['x'])"
        )
        query = (
            "SELECT mean FROM mixclust.profile('m') WHERE column_name SIMILAR TO 'x.*|.*[( ]x.*' ORDER BY column_name"
        )
        means.append(np.array(fetch_column(con, query)) / factor)
    assert len(means[0]) >= 3
    np.testing.assert_allclose(*means)


@pytest.mark.parametrize("factor", [1e300, 1e-300])
def test_columns_outside_model_are_reported_in_source_units(con, factor):
    create_sql = "CREATE OR REPLACE TABLE t AS SELECT i % 2 * 9 + sin(i) AS x, sqrt(i) * {} AS y FROM range(99) r(i)"
    queries = (
        "SELECT mean / {0}, lower / {0}, upper / {0}, lift, share_of_total "
        "FROM mixclust.outcomes('m', 't', columns := ['y']) ORDER BY cluster",
        "SELECT mean / {0}, spread / {0}, median / {0}, overall_mean / {0}, importance, share_of_total "
        "FROM mixclust.profile('m', source := 't') WHERE column_name = 'y' ORDER BY cluster",
    )
    con.execute(create_sql.format(1) + "; CREATE TABLE m AS FROM mixclust.fit('t', k := 2, include := ['x'])")
    expected = [con.execute(query.format(1)).fetchall() for query in queries]
    con.execute(create_sql.format(factor))
    for query, rows in zip(queries, expected, strict=True):
        np.testing.assert_allclose(con.execute(query.format(factor)).fetchall(), rows, rtol=1e-6)


def test_one_huge_value_affects_only_its_own_cluster(con):
    con.execute("CREATE TABLE t AS SELECT i % 2 * 9 + sin(i) AS x, if(i = 7, 1.7e308, i) AS y FROM range(100) r(i)")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2, include := ['x'])")
    expected = [(49, np.arange(0, 100, 2).std()), (1.7e308 / 50, 1.7e308 / 50 * 7)]
    query = "SELECT mean, spread FROM mixclust.profile('m', source := 't') WHERE column_name = 'y' ORDER BY 1"
    np.testing.assert_allclose(con.execute(query).fetchall(), expected)
    means = fetch_column(con, "SELECT mean FROM mixclust.outcomes('m', 't', columns := ['y']) ORDER BY 1")
    assert means == pytest.approx([49, 1.7e308 / 50])


@pytest.mark.parametrize("factor", [1e300, 1e-300])
def test_rules_split_extreme_values(con, factor):
    con.execute(f"CREATE TABLE t AS SELECT (i % 2 * 9 + sin(i)) * {factor} AS x FROM range(100) r(i)")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2)")
    rules = con.execute("SELECT condition, precision FROM mixclust.rules('m', 't')").fetchall()
    assert [precision for _, precision in rules] == [1, 1]
    values = fetch_column(
        con, f"SELECT reasons[1].value::DOUBLE / x FROM mixclust.reasons('m', 't') WHERE x / {factor} > 5"
    )
    assert values == pytest.approx([1] * 50, rel=1e-3)
    for condition, _ in rules:
        assert "5e" in condition
        assert fetch_column(con, f"SELECT count(*) FROM t WHERE {condition}") == [50]


@pytest.mark.parametrize("checked", ["1", "2", "-1", "2.5", "1e300"])
def test_number_or_null_is_checkbox(con, checked):
    con.execute(f"CREATE TABLE t AS SELECT i AS row, if(i % 3 = 0, {checked}, NULL) AS member FROM range(90) r(i)")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2, exclude := ['row'])")
    assert ari(fetch_labels(con, "predict('m', 't') ORDER BY row"), np.arange(90) % 3 == 0) == 1
    assert_same_scores(con.sql(fetch_scoring_sql(con, "duckdb")).to_arrow_table(), fetch_predictions(con))
