"""The groups that the default method finds in objects, and the inputs that must not affect them."""

import numpy as np
import pytest

from tests.engine.objects.datasets import (
    FIRST_DAY,
    cluster_objects,
    fetch_features,
    fetch_object_labels,
    fit_objects,
    generate_purchases,
    load_objects,
)
from tests.helpers import ari, fetch_column, load_table
from tests.sqlgen.datasets import assert_same_scores, fetch_predictions, fetch_scoring_sql


def generate_noise(random, group):
    n = len(group)
    return {
        "z": random.normal(size=n),
        "c": random.choice(list("abc"), n),
        "d": FIRST_DAY + random.integers(365, size=n),
    }


def generate_equal_moments(random, group):
    bimodal = 0.98 * random.choice([-1, 1], len(group)) + 0.2 * random.normal(size=len(group))
    return np.where(group, random.normal(size=len(group)), bimodal)


SIGNALS = {
    "level": lambda random, group: 3 * group + random.normal(size=len(group)),
    "spread": lambda random, group: 4.0**group * random.normal(size=len(group)),
    "shape": generate_equal_moments,
    "category": lambda random, group: np.where(random.random(len(group)) < 0.6, group, 7).astype(str),
    "recency": lambda random, group: FIRST_DAY + 200 * group + random.integers(200, size=len(group)),
    "time of day": lambda random, group: (6 * group + random.integers(8, size=len(group))).astype("timedelta64[s]"),
    "embedding": lambda random, group: list(group[:, None] + random.normal(size=(len(group), 6))),
}


@pytest.mark.parametrize("signal", SIGNALS)
def test_one_informative_column_is_found_among_noise(con, signal):
    def generate_columns(random, group):
        return {"x": SIGNALS[signal](random, group), **generate_noise(random, group)}

    truth = load_objects(con, generate_columns, k=2, sizes=(30, 90))
    assert ari(truth, cluster_objects(con, "k := 2")) > 0.9


@pytest.mark.parametrize("method", ["mixture", "k_mv_rep"])
def test_separates_distributions_with_equal_mean_and_deviation(con, method):
    random = np.random.default_rng(0)
    truth = np.arange(100) % 2
    values = generate_equal_moments(random, np.repeat(truth, 80)).reshape(100, 80)
    values = (values - values.mean(axis=1, keepdims=True)) / values.std(axis=1, keepdims=True)
    load_table(con, {"id": np.repeat(np.arange(100), 80), "x": values.ravel()})
    assert ari(truth, cluster_objects(con, f"k := 2, method := '{method}'")) == 1


@pytest.mark.parametrize("sizes", [(60, 61), (80, 400)])
def test_separates_normal_from_uniform_values(con, sizes):
    def generate_columns(random, group):
        uniform = random.uniform(-(3**0.5), 3**0.5, len(group))
        return {"x": np.where(group, random.normal(size=len(group)), uniform), "z": random.normal(size=len(group))}

    truth = load_objects(con, generate_columns, k=2, sizes=sizes)
    fit_objects(con, "k := 2")
    assert ari(truth, fetch_object_labels(con, "predict('m', 't')")) > 0.85
    assert_same_scores(con.sql(fetch_scoring_sql(con, "duckdb")).to_arrow_table(), fetch_predictions(con))


def test_separates_objects_that_differ_only_in_row_count(con):
    truth = load_objects(
        con, generate_noise, k=2, sizes=lambda random, truth: 1 + random.poisson(np.where(truth, 40, 4))
    )
    assert ari(truth, cluster_objects(con, "k := 2")) > 0.95


def test_totals_apply_to_an_excluded_column(con):
    truth = load_objects(con, lambda r, g: {"x": SIGNALS["level"](r, g), **generate_noise(r, g)}, k=2, sizes=(20, 21))
    assert ari(truth, cluster_objects(con, "k := 2, totals := ['x'], exclude := ['x']")) == 1
    fit_objects(con, "k := 2, totals := ['x'], exclude := ['x']")
    assert fetch_features(con)["x"]["transform"] == "total"


def test_objects_of_one_row_cluster_like_rows(con):
    def generate_columns(random, group):
        return {name: 8 * order[group] + random.normal(size=len(group)) for name, order in orders.items()}

    orders = {"x": np.arange(5), "y": np.array([2, 0, 4, 1, 3])}
    truth = load_objects(con, generate_columns, k=5, sizes=(1, 2))
    assert ari(truth, cluster_objects(con, "k := 5")) == 1


def test_object_of_a_million_rows_has_weight_one(con):
    truth = load_objects(con, lambda random, group: {"x": SIGNALS["level"](random, group)}, sizes=(10, 30))
    con.execute(f"INSERT INTO t SELECT 0, {3 * truth[0]} + 1.4 * sin(i) FROM range(1000000) AS r(i)")
    assert ari(truth, cluster_objects(con)) == 1
    fit_objects(con)
    assert fetch_column(con, "SELECT sum(n) FROM mixclust.clusters('m')") == [len(truth)]


def test_labels_are_invariant_to_units_offsets_and_duplicate_columns(con):
    load_objects(con, lambda r, g: {"x": g + r.normal(size=len(g)), "y": r.integers(4, size=len(g)) + (g == 1)})
    expected = cluster_objects(con)
    assert list(cluster_objects(con, source="SELECT id, x * 1000 + 1e9 AS x, y / 7 - 200 AS y FROM t")) == list(
        expected
    )
    assert list(cluster_objects(con, source="SELECT *, x * 0.9 AS x_euros FROM t")) == list(expected)
    fit_objects(con, source="SELECT *, x * 0.9 AS x_euros FROM t")
    assert fetch_features(con)["x_euros"]["reason"] == "it repeats 'x'"


def test_spread_of_large_totals_does_not_hide_groups(con):
    truth = load_objects(con, generate_purchases)
    assert ari(truth, cluster_objects(con, "k := 3, include := ['amount'], totals := ['amount']")) > 0.95


def test_extreme_values_do_not_form_a_cluster(con):
    truth = load_objects(con, generate_purchases)
    con.execute("UPDATE t SET amount = if(rowid % 2 = 0, 1e9, -1e9) WHERE rowid < 4")
    assert ari(truth, cluster_objects(con, "k := 3, include := ['amount'], totals := ['amount']")) > 0.9


def test_keys_are_ignored_unless_included(con, request):
    load_objects(con, generate_purchases)
    expected = cluster_objects(con)
    con.execute(
        """CREATE TABLE keyed AS SELECT *, 'no. ' || id || shop AS invoice, rowid AS line,
        dense_rank() OVER (ORDER BY id, shop) AS receipt, 'EUR' AS currency, NULL::DOUBLE AS tip FROM t"""
    )
    assert list(cluster_objects(con, source="keyed")) == list(expected)
    fit_objects(con, source="keyed")
    features = fetch_features(con)
    assert list(features) == con.table("keyed").columns
    assert [name for name, row in features.items() if row["role"] != "ignored"] == ["amount", "day", "shop"]
    assert "belongs to one object" in features["invoice"]["reason"]
    assert "belongs to one object" in features["receipt"]["reason"]
    assert [features[name]["reason"] for name in ("line", "currency", "tip")] == [
        "it is a row counter",
        "it is constant",
        "it has no values",
    ]
    fit_objects(con, "k := 3, include := ['amount', 'invoice']", source="keyed")
    assert "rare" in fetch_features(con)["invoice"]["reason"]  # No value occurs in enough objects to be stored.
    request.getfixturevalue("without_anonymization")
    fit_objects(con, "k := 3, include := ['amount', 'invoice']", source="keyed")
    assert fetch_features(con)["invoice"]["role"] == "categorical"


def test_nearly_constant_column_does_not_form_a_cluster(con):
    truth = load_objects(con, lambda random, group: {"x": SIGNALS["level"](random, group)})
    con.execute("CREATE TABLE u AS SELECT *, if(id % 20 = 0, 'abroad ' || id % 3, 'home') AS country FROM t")
    assert ari(truth, cluster_objects(con, source="u")) > 0.95
    fit_objects(con, source="u")
    assert "nearly constant" in fetch_features(con)["country"]["reason"]


def test_first_dates_of_one_cohort_do_not_form_a_cluster(con):
    """All objects start within one month, and half of them have another row a year later."""
    con.execute(
        """CREATE TABLE t AS SELECT i AS id, DATE '2020-01-01' + (i // 2 % 30)::INT AS day FROM range(300) AS r(i)
        UNION ALL SELECT i, DATE '2021-01-01' + (hash(i) % 200)::INT FROM range(0, 300, 2) AS r(i)"""
    )
    assert ari(np.arange(300) % 2, cluster_objects(con, "k := 2")) == 1


def test_zero_weight_disables_each_feature(con):
    load_objects(con, generate_purchases)
    fit_objects(con, "k := 3, totals := ['amount']")
    assert "number of its orders" in fetch_features(con)["id"]["reason"]
    expected = "mean, deviation, distribution, total, value per order, recency-weighted total"
    assert fetch_features(con)["amount"]["transform"] == expected
    weights = "MAP {'n_rows': 0, 'total(Amount)': 0, 'oldest(day)': 0, 'SHOP': 0}"
    fit_objects(con, f"k := 3, totals := ['amount'], weights := {weights}")
    features = fetch_features(con)
    assert features["id"]["reason"] == "it is the object id"
    assert features["amount"]["transform"] == "mean, deviation, distribution"
    assert "oldest" not in features["day"]["transform"]
    assert (features["shop"]["role"], features["shop"]["reason"]) == ("ignored", "its weight is 0")


def test_larger_unit_dominates_without_scaling(con):
    load_table(
        con, {"id": np.arange(200) // 2, "big": np.arange(200) // 100 * 1e3, "small": np.arange(200) // 2 % 2 * 1e-3}
    )
    assert ari(np.arange(100) // 50, cluster_objects(con, "k := 2, scale := false, method := 'kmeans'")) == 1
