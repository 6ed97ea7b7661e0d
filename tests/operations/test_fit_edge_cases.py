"""Edge cases in which other clustering tools are known to fail."""

import numpy as np
import pytest

import mixclust_db
from tests.helpers import ari, assert_raises_error, create_blobs, fetch_column, fetch_labels, fetch_records, load_table

TREE_METHODS = ["mixture", "kmeans", "birch"]


@pytest.mark.parametrize("options", ["", ", method := 'birch', scale := false"])
def test_large_offset_changes_neither_labels_nor_radii(con, options):
    columns, truth = create_blobs(3000, k=4)
    load_table(con, columns, "near")
    load_table(con, {name: values + 1e9 for name, values in columns.items()}, "far")
    near, far = (fetch_labels(con, f"cluster('{table}', k := 4{options})") for table in ("near", "far"))
    assert (near == far).all()
    assert ari(truth, far) == 1
    radii = []
    for table in ("near", "far"):
        con.execute(f"CREATE OR REPLACE TABLE m AS FROM mixclust.fit('{table}', k := 4{options})")
        radii.append(fetch_column(con, "SELECT radius FROM mixclust.clusters('m')"))
    assert radii[0] == pytest.approx(radii[1], rel=1e-5)


def test_duplicate_rows_share_entries_under_tiny_threshold(con):
    load_table(con, {"a": np.tile([0.0, 5, 9], 100), "b": np.tile([1.0, 7, 2], 100)})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3, threshold := 1e-9, branching := 3)")
    assert fetch_column(con, "SELECT n FROM mixclust.clusters('m')") == [100, 100, 100]
    assert min(fetch_column(con, "SELECT n FROM mixclust.nodes('m')")) == 100


@pytest.mark.parametrize("method", TREE_METHODS)
def test_k_is_reduced_to_distinct_row_count(con, method):
    load_table(con, {"a": np.tile([-1, 0, 1], 50)})
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', k := 6, method := '{method}')")
    [info] = fetch_records(con, "FROM mixclust.info('m')")
    assert info["k"] == 3
    assert "distinct rows" in info["notes"]
    assert ari(np.tile([0, 1, 2], 50), fetch_labels(con, "predict('m', 't')")) == 1


@pytest.mark.parametrize("k", ["", ", k := 1", ", k := 2", ", k := 5"])
@pytest.mark.parametrize("row_count", [1, 2])
@pytest.mark.parametrize("columns", ["range AS a", "'v' || range AS c", "range * 1.5 AS a, 'v' || range AS c"])
def test_one_or_two_rows_are_labelled(con, columns, row_count, k):
    con.execute(f"CREATE TABLE t AS SELECT {columns} FROM range({row_count})")
    rows = fetch_records(con, f"FROM mixclust.cluster('t'{k})")
    assert len(rows) == row_count
    assert all(row["cluster"] >= 1 and np.isfinite([row["distance"], row["confidence"]]).all() for row in rows)


@pytest.mark.parametrize("source", ["nothing", "FROM t WHERE false", "FROM t LIMIT 0"])
def test_empty_source_fails_fit_but_not_predict(con, source):
    load_table(con, create_blobs()[0])
    con.execute("CREATE TABLE nothing AS FROM t LIMIT 0; CREATE TABLE m AS FROM mixclust.fit('t', k := 3)")
    for call in ("fit", "cluster"):
        with assert_raises_error("source is empty"):
            con.execute(f"FROM mixclust.{call}('{source}', k := 3)").fetchall()
    scored = con.sql(f"FROM mixclust.predict('m', '{source}')")
    assert scored.fetchall() == []
    assert scored.columns == ["x0", "x1", "cluster", "distance", "confidence", "is_outlier"]


@pytest.mark.parametrize("method", TREE_METHODS)
@pytest.mark.parametrize("select", ["c0, c1, c2, c3, c4", "x0, x1, 'same' AS c"])
def test_only_numeric_or_only_categorical_columns_can_be_clustered(con, select, method):
    columns, truth = create_blobs(texts=5)
    load_table(con, columns, "wide")
    con.execute(f"CREATE TABLE t AS SELECT {select} FROM wide")
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', k := 3, method := '{method}')")
    rows = fetch_records(con, "FROM mixclust.predict('m', 't')")
    assert ari(truth, [row["cluster"] for row in rows]) > 0.95
    assert np.isfinite([row["distance"] for row in rows]).all()
    assert fetch_records(con, "FROM mixclust.profile('m')")


def test_null_in_string_column_is_counted_as_missing(con):
    columns, truth = create_blobs(texts=1)
    load_table(con, {**columns, "c0": [None, *columns["c0"][1:]]})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3)")
    assert ari(truth, fetch_labels(con, "predict('m', 't')")) == 1
    assert fetch_column(con, "SELECT missing FROM mixclust.features('m') WHERE name = 'c0'") == [1]


@pytest.mark.parametrize("include", ["", ", include := ['x0', 'x1', 'number', 'word']"])
def test_column_constant_in_fit_does_not_affect_predict(con, include):
    load_table(con, create_blobs()[0], "b")
    con.execute("CREATE TABLE t AS SELECT *, 0.1::DOUBLE AS number, 'a' AS word FROM b")
    con.execute("CREATE TABLE later AS SELECT *, 1e6 AS number, 'b' AS word FROM b")
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', k := 3{include})")
    outputs = "SELECT cluster, distance, confidence, is_outlier FROM mixclust.predict('m', '{}')"
    assert fetch_records(con, outputs.format("t")) == fetch_records(con, outputs.format("later"))


def test_negative_column_gives_same_labels_as_shifted_column(con):
    columns, _ = create_blobs()
    load_table(con, {**columns, "x0": columns["x0"] - 120})
    assert min(fetch_column(con, "SELECT distance FROM mixclust.cluster('t', k := 3)")) >= 0
    shifted_labels = fetch_labels(con, "cluster('SELECT x0 + 200 AS x0, x1 FROM t', k := 3)")
    assert (shifted_labels == fetch_labels(con, "cluster('t', k := 3)")).all()


def test_high_cardinality_keys_are_ignored_and_not_stored(con):
    columns, truth = create_blobs(1_000_000, k=4)
    load_table(con, {**columns, "customer_id": np.random.default_rng(1).integers(300_000, size=len(truth))}, "b")
    con.execute("CREATE TABLE t AS SELECT *, 'ref-' || rowid AS reference FROM b")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 4)")
    assert fetch_column(con, "SELECT count(*) FROM m")[0] < 2500
    assert fetch_column(con, "SELECT count(*) FROM m WHERE len(categories) > 0") == [0]
    assert ari(truth, fetch_labels(con, "predict('m', 't')")) > 0.9999
    ignored = fetch_records(con, "SELECT name, reason FROM mixclust.features('m') WHERE role = 'ignored'")
    assert [row["name"] for row in ignored] == ["customer_id", "reference"]
    assert all("like a key" in row["reason"] for row in ignored)


SPECIAL_NAMES = [
    "a",
    "a.b",
    "order",
    "net spend",
    "it's",
    '"q"',
    "größe",
    "$row",
    "handle",
    "c",
    "x); DROP TABLE t; --",
]


def test_special_characters_in_column_names_are_literal(con):
    columns, truth = create_blobs(numbers=len(SPECIAL_NAMES))
    load_table(con, dict(zip(SPECIAL_NAMES, columns.values(), strict=True)))
    result = con.sql("FROM mixclust.cluster('t', k := 3)")
    assert result.columns[: len(SPECIAL_NAMES)] == SPECIAL_NAMES
    assert ari(truth, result.fetchnumpy()["cluster"]) == 1
    for name in SPECIAL_NAMES:
        con.execute("CREATE OR REPLACE TABLE m AS FROM mixclust.fit('t', k := 3, exclude := [?])", [name])
        assert fetch_column(con, "SELECT name FROM mixclust.features('m') WHERE role = 'ignored'") == [name]
        fit = "FROM mixclust.fit('t', k := 3, include := [$1], weights := MAP {$1: 2})"
        con.execute(f"CREATE OR REPLACE TABLE m AS {fit}", [name])
        assert fetch_column(con, "SELECT name FROM mixclust.features('m') WHERE role <> 'ignored'") == [name]


@pytest.mark.parametrize("name", ["cluster", "Distance", "is_outlier"])
@pytest.mark.parametrize("select", ["*", "cluster", "count(*)"])
def test_output_name_in_source_requires_prefix(con, name, select):
    columns, truth = create_blobs()
    load_table(con, {**columns, name: truth})
    with assert_raises_error(f"'{name.lower()}'", "prefix"):
        con.execute(f"SELECT {select} FROM mixclust.cluster('t', k := 3)").fetchall()
    result = con.sql("FROM mixclust.cluster('t', k := 3, prefix := 'seg_')").fetchnumpy()
    assert (result[name] == truth).all()
    assert ari(truth, result["seg_cluster"]) == 1


@pytest.fixture
def true_labels(con):
    columns, truth = create_blobs(texts=1)
    load_table(con, columns)
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3)")
    return truth


def test_columns_match_by_name_in_any_order_and_case(con, true_labels):
    result = con.sql("FROM mixclust.predict('m', 'SELECT c0 AS C0, [1] AS extra, x1 AS \"X1\", x0 FROM t')")
    assert result.columns[:4] == ["C0", "extra", "X1", "x0"]
    assert (result.fetchnumpy()["cluster"] == fetch_labels(con, "predict('m', 't')")).all()


@pytest.mark.parametrize("call", ["predict", "refine", "update"])
def test_missing_or_retyped_column_raises_error(con, true_labels, call):
    with assert_raises_error("'x1'"):
        con.execute(f"FROM mixclust.{call}('m', 'SELECT x0, c0 FROM t')").fetchall()
    with assert_raises_error("'x1'", "DOUBLE", "VARCHAR"):
        con.execute(f"FROM mixclust.{call}('m', 'SELECT x0, c0, c0 AS x1 FROM t')").fetchall()


@pytest.mark.parametrize("null", ["NULL", "NULL::VARCHAR", "NULL::DATE", "'nan'::DOUBLE", "'-inf'::FLOAT"])
def test_null_column_is_missing_and_not_zero(con, true_labels, null):
    con.execute(f"CREATE VIEW v AS SELECT x0, c0, {null} AS x1 FROM t")
    assert ari(true_labels, fetch_labels(con, "predict('m', 'v')")) == 1


def test_unseen_category_is_scored_as_missing(con, true_labels):
    outputs = "SELECT * EXCLUDE (c0) FROM mixclust.predict('m', $$SELECT x0, x1, {} AS c0 FROM t$$)"
    unseen = fetch_records(con, outputs.format("'new'"))
    assert unseen == fetch_records(con, outputs.format("NULL::VARCHAR"))
    assert ari(true_labels, [row["cluster"] for row in unseen]) == 1


@pytest.mark.parametrize("options", ["", ", method := 'kmeans'", ", method := 'birch', passes := 1"])
def test_cluster_equals_predict_on_stored_fit(con, options):
    load_table(con, {f"x{j}": values for j, values in enumerate(np.random.default_rng(0).normal(size=(5, 5000)))})
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', k := 4{options})")
    direct = fetch_records(con, f"FROM mixclust.cluster('t', k := 4{options})")
    assert direct == fetch_records(con, "FROM mixclust.predict('m', 't')")


@pytest.mark.parametrize("passes", [0, 1])
def test_thread_count_does_not_change_model(con, passes):
    random = np.random.default_rng(0)
    load_table(
        con, {"a": random.normal(size=300_000), "b": random.normal(size=300_000), "c": random.random(300_000) < 0.3}
    )
    models = []
    for threads in (1, 8):
        con.execute(f"SET threads = {threads}")
        models.append(con.sql(f"FROM mixclust.fit('t', k := 5, passes := {passes})").to_arrow_table())
    assert models[0].equals(models[1])


def test_birch_on_uniform_rows_respects_leaf_budget(con):
    load_table(con, dict(zip("ab", np.random.default_rng(0).random((2, 1_000_000)), strict=True)))
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 50, method := 'birch')")
    [info] = fetch_records(con, "FROM mixclust.info('m')")
    assert info["k"] == 50
    assert info["n_leaves"] <= 2048


def test_recluster_then_predict_gives_only_the_new_ids(con):
    load_table(con, create_blobs(2000, k=8)[0])
    con.execute(
        "CREATE TABLE m AS FROM mixclust.fit('t', k := 8); CREATE TABLE c AS FROM mixclust.recluster('m', k := 3)"
    )
    assert set(fetch_labels(con, "predict('c', 't')")) == {1, 2, 3}
    assert fetch_column(con, "SELECT cluster FROM mixclust.clusters('c')") == [1, 2, 3]


def test_info_schema_is_same_for_every_method(con):
    load_table(con, create_blobs(texts=1)[0])
    schemas = []
    for method in (*TREE_METHODS, "rccgr"):
        con.execute(f"CREATE OR REPLACE TABLE m AS FROM mixclust.fit('t', k := 3, method := '{method}')")
        con.execute("CREATE TABLE IF NOT EXISTS audit AS FROM mixclust.info('m') LIMIT 0")
        con.execute("INSERT INTO audit FROM mixclust.info('m')")
        schemas.append(fetch_records(con, "DESCRIBE FROM mixclust.info('m')"))
    assert all(schema == schemas[0] for schema in schemas)
    assert fetch_column(con, "SELECT method FROM audit") == [*TREE_METHODS, "rccgr"]
    assert fetch_column(con, "SELECT log_likelihood FROM audit WHERE method = 'birch'") == [None]


def test_second_connection_works_after_first_is_closed(tmp_path):
    first, second = (mixclust_db.connect(str(tmp_path / "shop.duckdb")) for _ in range(2))
    columns, truth = create_blobs()
    load_table(first, columns)
    first.close()
    del first
    assert ari(truth, fetch_labels(second, "cluster('t', k := 3)")) == 1


def test_two_predict_calls_in_one_query_agree(con):
    columns, _ = create_blobs(5000, numbers=0, texts=3)
    long_strings = {
        name: np.char.add("a category with a long name, far beyond twelve bytes: ", c) for name, c in columns.items()
    }
    load_table(con, {"id": np.arange(5000), **long_strings})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3)")
    join = """SELECT count(*) FILTER (a.cluster = b.cluster AND a.distance = b.distance)
              FROM mixclust.predict('m', 't') a JOIN mixclust.predict('m', 't') b USING (id)"""
    assert {fetch_column(con, join)[0] for _ in range(30)} == {5000}


def test_hundreds_of_categorical_columns_get_fewer_leaves_and_the_same_clusters(con):
    random = np.random.default_rng(0)
    truth = random.integers(4, size=400)
    codes = np.where(
        random.random((500, 400)) < 0.2, (truth + np.arange(500)[:, None]) % 12, random.integers(12, size=(500, 400))
    )
    load_table(con, {f"c{index}": np.char.add("v", column.astype(str)) for index, column in enumerate(codes)})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 4)")
    assert con.execute("SELECT count(*) FROM mixclust.nodes('m')").fetchall()[0][0] < 140
    assert ari(fetch_labels(con, "predict('m', 't')"), truth) == 1
