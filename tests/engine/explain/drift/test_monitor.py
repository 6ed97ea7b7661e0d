"""The findings of `drift` for cluster shares, columns, objects and partitions."""

import re

import numpy as np
import pytest
from pytest import approx

from tests.helpers import assert_raises_error, create_blobs, fetch_records, load_table

CLUSTER_SHARES = "(cluster shares)"


def fetch_findings(con, source):
    """Return the rows of `drift` for the model `m`, by column name."""
    rows = con.sql("FROM mixclust.drift('m', ?)", params=[source]).to_arrow_table().to_pylist()
    return {row["column_name"]: row for row in rows}


def fetch_alarms(con, source):
    """Return the status of each column that is not stable."""
    return {name: row["status"] for name, row in fetch_findings(con, source).items() if row["status"] != "stable"}


def generate_columns(row_count, seed):
    """Return three clusters, with nullable, skewed, sparse, binary and high-cardinality columns."""
    random = np.random.default_rng(seed)
    cluster = random.choice(3, row_count, p=[0.5, 0.3, 0.2])
    return {
        "x": 12 * cluster + random.normal(size=row_count),
        "y": np.ma.masked_where(random.random(row_count) < 0.1, random.normal(size=row_count) - 12 * cluster),
        "skewed": random.lognormal(0, 2, row_count),
        "zeros": (random.random(row_count) < 0.04) * random.exponential(100, row_count),
        "flag": random.integers(2, size=row_count),
        "few": random.choice(["a", "b", "c"], row_count, p=[0.7, 0.29, 0.01]),
        "many": np.char.add("v", np.minimum(random.zipf(1.5, row_count), 400).astype(str)),
    }


@pytest.fixture
def fitted(con):
    load_table(con, generate_columns(5_000, seed=0))
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3)")
    load_table(con, generate_columns(3_000, seed=1), "fresh")
    return con


def test_fit_rows_are_stable_for_every_model_kind(shop, any_model):
    rows = fetch_records(shop, f"FROM mixclust.drift('m', {any_model})")
    assert rows[0]["column_name"] == CLUSTER_SHARES and len(rows) > 4
    assert all(row["status"] == "stable" and 0 <= row["psi"] < 0.05 for row in rows)


@pytest.mark.parametrize(
    ("fit_row_count", "source_row_count"), [(100, 5_000), (5_000, 30), (300, 300), (20_000, 20_000), (1_000, 1)]
)
def test_new_samples_of_any_size_are_stable(con, fit_row_count, source_row_count):
    load_table(con, generate_columns(fit_row_count, seed=0))
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3)")
    for seed in range(1, 6):
        load_table(con, generate_columns(source_row_count, seed), "fresh")
        assert fetch_alarms(con, "fresh") == {}


@pytest.mark.parametrize(
    ("name", "value", "detail"),
    [
        ("skewed", "skewed * 8", "was "),
        ("zeros", "zeros - 1", "now "),
        ("flag", "1", "0: was 50%, now 0%"),
        ("y", "if(flag, NULL, y)", "missing: was 10%, now 5"),
        ("y", "NULL", "missing: was 10%, now 100%"),
        ("few", "if(flag, few || rowid, few)", "new or rare values: was 0%, now "),
        ("few", "if(flag, 'c', few)", "c: was 1%, now "),
        ("many", "if(flag, 'new' || rowid, many)", "new or rare values"),
    ],
)
def test_only_changed_column_is_drifted(fitted, name, value, detail):
    source = f"SELECT * REPLACE ({value} AS {name}) FROM fresh"
    alarms = fetch_alarms(fitted, source)
    alarms.pop(CLUSTER_SHARES, None)
    assert alarms == {name: "drifted"}
    assert detail in fetch_findings(fitted, source)[name]["detail"]


def test_rare_flag_in_another_unit_is_drifted(con):
    con.execute("CREATE TABLE t AS SELECT sin(i) AS x, (i % 50 = 0)::INT AS flag FROM range(3000) r(i)")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2)")
    finding = fetch_findings(con, "SELECT x, flag * 100 AS flag FROM t")["flag"]
    assert (finding["status"], finding["detail"]) == ("drifted", "new or rare values: was 0%, now 2%")


def test_increasing_shift_is_stable_then_moving_then_drifted(con):
    values = np.random.default_rng(0).normal(size=(2, 20_000))
    load_table(con, {"x": values[0]})
    load_table(con, {"x": values[1]}, "fresh")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 1)")
    findings = [fetch_findings(con, f"SELECT x + {shift} AS x FROM fresh")["x"] for shift in (0.1, 0.42, 0.7)]
    assert [row["status"] for row in findings] == ["stable", "moving", "drifted"]
    # Between two normal distributions the PSI is the squared shift, less a discretisation error.
    assert [row["psi"] for row in findings[1:]] == approx([0.42**2, 0.7**2], rel=0.15)


def test_cluster_share_psi_matches_formula(con):
    load_table(con, {"x": np.repeat([0.0, 10.0], [8_000, 2_000])})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2, names := MAP {2: 'tens'})")
    row = fetch_findings(con, "SELECT 10 * (range % 2) AS x FROM range(10000)")[CLUSTER_SHARES]
    assert row["psi"] == approx(-0.3 * np.log(0.5 / 0.8) + 0.3 * np.log(0.5 / 0.2), rel=1e-3)
    assert (row["status"], row["detail"], row["n_rows"]) == ("drifted", "cluster 2 (tens): was 20%, now 50%", 10_000)


def test_row_weights_are_applied(con):
    load_table(con, {"x": np.tile([0.0, 10.0], 500), "w": np.tile([9, 1], 500)})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2, row_weight := 'w')")
    assert fetch_alarms(con, "t") == {}
    assert fetch_alarms(con, "SELECT x FROM t") == {CLUSTER_SHARES: "drifted", "x": "drifted"}


def test_change_in_one_vector_element_is_drifted(con):
    fitted_vectors, new_vectors = np.random.default_rng(0).normal(size=(2, 2_000, 8))
    load_table(con, {"e": list(fitted_vectors)})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 1)")
    load_table(con, {"e": list(new_vectors)})
    assert fetch_alarms(con, "t") == {}
    load_table(con, {"e": list(new_vectors + np.eye(8)[4])})
    assert fetch_alarms(con, "t") == {"e": "drifted"}
    assert fetch_findings(con, "t")["e"]["detail"].startswith("[5]")


def test_object_drift_is_reported_by_source_column(shop):
    shop.execute(
        "CREATE TABLE m AS FROM mixclust.fit('FROM orders WHERE customer_id % 2', k := 4, object_id := 'customer_id')"
    )
    shop.execute("CREATE TABLE t AS FROM orders WHERE customer_id % 2 = 0")
    query = (
        "SELECT column_name, status FROM mixclust.drift('m', 't', object_id := 'customer_id') WHERE status <> 'stable'"
    )
    assert shop.sql(query).fetchall() == []
    shop.execute("UPDATE t SET amount = 3 * amount, channel = if(order_id % 2, 'phone', channel)")
    alarms = dict(shop.sql(query).fetchall())
    assert alarms["amount"] == alarms["channel"] == "drifted"
    assert alarms.keys() <= {CLUSTER_SHARES, "amount", "deviation(amount)", "channel"}


def test_partitions_are_compared_independently(con):
    load_table(con, {**create_blobs(3_000)[0], "g": np.tile(["a", "b", "c"], 1_000)})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3, partition_by := 'g')")
    con.execute("UPDATE t SET x0 = x0 + 5 * (g = 'b')::INT, g = replace(g, 'c', 'd')")
    rows = fetch_records(con, "FROM mixclust.drift('m', 't') WHERE column_name = 'x0' OR partition = 'd'")
    expected = [("a", "stable", 1_000), ("b", "drifted", 1_000), ("c", None, 0), ("d", "drifted", 1_000)]
    assert [(row["partition"], row["status"], row["n_rows"]) for row in rows] == expected


def test_empty_source_has_null_status(fitted):
    assert {(row["psi"], row["status"]) for row in fetch_findings(fitted, "FROM t LIMIT 0").values()} == {(None, None)}


def test_missing_column_raises_error(fitted):
    with assert_raises_error("'skewed'"):
        fetch_findings(fitted, "SELECT * EXCLUDE (skewed) FROM t")


def test_shape_change_names_changed_range(con):
    random = np.random.default_rng(0)
    load_table(con, {"x": random.normal(size=5000)})
    load_table(con, {"x": random.choice([-1, 1], 5000) + random.normal(0, 0.05, 5000)}, "later")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 1)")
    [finding] = fetch_records(con, "FROM mixclust.drift('m', 'later') WHERE column_name = 'x'")
    assert finding["status"] == "drifted"
    assert re.fullmatch(r"\S+ to \S+: was 10%, now \d+%", finding["detail"])


@pytest.mark.parametrize(
    ("select_list", "options", "expected"),
    [
        ("48 + sin(i) / 9 + {0} AS lat, 2 + cos(3 * i) / 9 AS lon", "", r"was near 48\.0+°N 2\.0+°E, now near 48\.99"),
        ("(i % 24) * (1 - {0}) AS h", ", encoders := MAP {'h': 'cyclic(24)'}", "was spread over the day, now 00:00"),
    ],
)
def test_block_of_encoder_is_worded_without_dimension_numbers(con, select_list, options, expected):
    before, after = (f"SELECT {select_list.format(shift)} FROM range(480) r(i)" for shift in (0, 1))
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('{before}', k := 2{options})")
    [(detail,)] = con.execute(
        f"SELECT detail FROM mixclust.drift('m', '{after}') WHERE column_name[1] <> '('"
    ).fetchall()
    assert re.match(expected, detail)
    assert "[" not in detail
