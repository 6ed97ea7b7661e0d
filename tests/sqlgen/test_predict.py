"""The SQL of `to_sql`: it gives the results of `predict`, and is valid in every dialect."""

import duckdb
import numpy as np
import pytest
import sqlglot
from sqlglot import exp

from mixclust_db.sqlgen import predict
from mixclust_db.sqlgen.dialects import DIALECTS
from tests.helpers import assert_raises_error, create_blobs, fetch_column, load_table
from tests.sqlgen.datasets import (
    OBJECT_FITS,
    ROW_FITS,
    SPECIAL_NAMES,
    assert_same_scores,
    create_special_name_table,
    fetch_predictions,
    fetch_scoring_sql,
    fit_edge_case_model,
)


def assert_sql_matches_predict(con, *options, prefix=""):
    """Run the exported SQL on a connection without mixclust, and compare the result with `predict`."""
    with duckdb.connect() as plain_connection:
        load_table(plain_connection, con.table("t").to_arrow_table())
        actual = plain_connection.sql(fetch_scoring_sql(con, "duckdb", *options)).to_arrow_table()
    assert_same_scores(actual, fetch_predictions(con, *options), prefix)


@pytest.fixture
def fitted(con):
    load_table(con, {"row": np.arange(600), **create_blobs(texts=1)[0]})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3, exclude := ['row'])")
    return con


@pytest.mark.parametrize("options", ROW_FITS.values(), ids=ROW_FITS)
def test_row_scores_match_predict(con, options):
    fit_edge_case_model(con, options)
    assert_sql_matches_predict(con)


@pytest.mark.parametrize(("options", "objects"), OBJECT_FITS.values(), ids=OBJECT_FITS)
def test_object_scores_match_predict(con, options, objects):
    fit_edge_case_model(con, f"{options}, {objects}")
    assert_sql_matches_predict(con, objects)
    assert_sql_matches_predict(con, objects, "as_of := DATE '2024-02-20'", "prefix := 'seg_'", prefix="seg_")


def test_future_date_does_not_advance_the_reference_date(shop):
    shop.execute("CREATE TABLE m AS FROM mixclust.fit('orders', k := 3, object_id := 'customer_id')")
    shop.execute("CREATE TABLE t AS FROM orders; UPDATE t SET ordered_on = DATE '2999-01-01' WHERE order_id = 1")
    assert_sql_matches_predict(shop, "object_id := 'customer_id'")


def test_object_in_two_partitions_has_null_cluster(shop):
    shop.execute("CREATE TABLE t AS SELECT *, customer_id % 2 AS half FROM orders")
    shop.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2, object_id := 'customer_id', partition_by := 'half')")
    assert_sql_matches_predict(shop, "object_id := 'customer_id'")
    shop.execute("INSERT INTO t SELECT * REPLACE (0 AS half) FROM t WHERE customer_id = 1")
    sql = fetch_scoring_sql(shop, "duckdb", "object_id := 'customer_id'")
    assert fetch_column(shop, f"SELECT customer_id FROM ({sql}) WHERE cluster IS NULL") == [1]


def test_times_intervals_enums_and_collations_match_predict(con):
    con.execute("""
        CREATE TABLE t AS SELECT
            i AS row,
            TIME '01:00:00' + to_seconds(i * 37 % 5000) AS at_time,
            (TIME '01:00:00' + to_seconds(i * 41 % 7000) || '+02')::TIMETZ AS zoned,
            to_months((i % 30 - 14)::INT) + to_hours(i) AS span,
            (TIMESTAMP '2024-01-01' + to_seconds(i * 13 % 999))::TIMESTAMP_NS AS fine,
            ['a', 'b'][1 + i % 2]::ENUM('a', 'b') AS mood,
            ['x', 'X', 'y'][1 + i % 3] COLLATE NOCASE AS letter,
            md5((i % 4)::VARCHAR)::UUID AS token,
            [i % 5, i % 7]::FLOAT[2] AS pair,
            if(i % 50 = 0, DATE 'infinity', DATE '2024-01-01' + (i % 11)::INT) AS day
        FROM range(400) AS r(i);
        CREATE TABLE m AS FROM mixclust.fit('t', k := 3, exclude := ['row'])
    """)
    assert_same_scores(con.sql(fetch_scoring_sql(con, "duckdb")).to_arrow_table(), fetch_predictions(con))


def test_special_characters_in_names_and_values_are_quoted(con):
    load_table(con, create_special_name_table())
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2, exclude := ['row'])")
    assert_sql_matches_predict(con, "prefix := 'it''s \"'", prefix="it's \"")


def test_other_columns_pass_through_in_any_order(fitted):
    fitted.execute("CREATE OR REPLACE TABLE t AS SELECT 'extra' AS note, c0, x1 AS X1, x0, row FROM t")
    assert_sql_matches_predict(fitted)


def test_empty_source_returns_the_output_columns(fitted):
    result = fitted.sql(fetch_scoring_sql(fitted, "duckdb", source="SELECT * FROM t WHERE false"))
    assert (result.fetchall(), result.columns) == ([], fetch_predictions(fitted).column_names)


@pytest.mark.parametrize(
    "source", ["main.t", '"t"', "FROM t -- all of it", "SELECT * FROM t WHERE c0 <> ';)';", "t.parquet"]
)
def test_source_accepts_names_queries_and_files(fitted, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted.execute("COPY t TO 't.parquet'")
    assert_same_scores(
        fitted.sql(fetch_scoring_sql(fitted, "duckdb", source=source)).to_arrow_table(), fetch_predictions(fitted)
    )


@pytest.mark.parametrize(
    "source", ["", "t; DROP TABLE t", "SELECT 1; DROP TABLE t", "SELECT 1) a, (SELECT 2", "my table", "f(1)"]
)
def test_source_other_than_one_name_or_select_raises(fitted, source):
    with assert_raises_error("source must"):
        fetch_scoring_sql(fitted, "postgres", source=source)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_parses_and_keeps_names_and_values(con, dialect):
    table = create_special_name_table().drop_columns(['"q"', "back`tick", "a.b"] if dialect == "bigquery" else [])
    load_table(con, table)
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2, exclude := ['row'])")
    (tree,) = sqlglot.parse(fetch_scoring_sql(con, dialect, source="shop.t"), dialect)
    names = {node.name.lower() for node in tree.find_all(exp.Column)}
    assert names >= {name.lower() for name in SPECIAL_NAMES if name in table.column_names}
    literals = {node.name for node in tree.find_all(exp.Literal, exp.ByteString)}  # sqlglot's name for E'...'.
    literals |= {bytes.fromhex(node.name).decode() for node in tree.find_all(exp.HexString)}
    assert {"it's", "back\\slash", "two\nlines"} <= literals
    assert {"cluster", "distance", "confidence", "is_outlier"} <= {
        node.alias.lower() for node in tree.find_all(exp.Alias)
    }


@pytest.mark.parametrize("dialect", ["snowflake", "bigquery", "redshift", "trino"])
@pytest.mark.parametrize("objects", [(), ("object_id := 'customer_id'",)], ids=["rows", "objects"])
def test_dialects_without_a_server_match_predict_after_transpiling(shop, dialect, objects):
    """Check the arithmetic and the query structure. This does not show that the real server accepts the SQL."""
    shop.execute("CREATE TABLE t AS SELECT order_id AS row, customer_id, amount, channel FROM orders LIMIT 2000")
    shop.execute(
        f"CREATE TABLE m AS FROM mixclust.fit({', '.join([repr('t'), 'k := 3', *objects])}, exclude := ['row'])"
    )
    actual = shop.sql(
        sqlglot.transpile(fetch_scoring_sql(shop, dialect, *objects), dialect, "duckdb")[0]
    ).to_arrow_table()
    assert_same_scores(
        actual.rename_columns([name.lower() for name in actual.column_names]), fetch_predictions(shop, *objects)
    )


@pytest.mark.parametrize("dialect", DIALECTS)
def test_type_guard_parses_in_every_dialect(con, dialect):
    con.execute("CREATE TABLE t AS SELECT ['007', '8', '9'][1 + i % 3] AS code FROM range(60) r(i)")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2)")
    query = fetch_scoring_sql(con, dialect)
    assert "TYPEOF(" in query
    assert sqlglot.parse_one(query, dialect).find(exp.Case)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dates_lists_and_objects_parse_in_every_dialect(con, dialect):
    fit_edge_case_model(con, "k := 2, object_id := 'owner'")
    (tree,) = sqlglot.parse(fetch_scoring_sql(con, dialect, "object_id := 'owner'"), dialect)
    assert tree.find(exp.Group)


@pytest.mark.parametrize("dialect", ["snowflake", "redshift"])
def test_double_constants_cannot_be_parsed_as_decimals(con, dialect):
    fit_edge_case_model(con, "k := 2, object_id := 'owner'")
    tree = sqlglot.parse_one(fetch_scoring_sql(con, dialect, "object_id := 'owner'"), dialect)
    assert {node.name for node in tree.find_all(exp.Literal) if not (node.is_string or node.is_int)} == {"1e6"}


def test_redshift_sql_has_no_with_clause(fitted):
    assert not sqlglot.parse_one(fetch_scoring_sql(fitted, "redshift"), "redshift").find(exp.With)


def test_catalog_name_without_schema_raises(fitted):
    with assert_raises_error("source must name a table"):
        fetch_scoring_sql(fitted, "postgres", source="shop..t")


def test_filter_on_an_output_does_not_duplicate_expressions(fitted):
    def fetch_plan(condition):
        return fitted.execute(f"EXPLAIN (FORMAT JSON) {sql} WHERE {condition}").fetchall()[0][1]

    sql = f"FROM ({fetch_scoring_sql(fitted, 'duckdb')})"
    assert fetch_plan("cluster = 1").lower().count("abs(") == fetch_plan("true").lower().count("abs(") > 0


def test_snowflake_uppercases_unquoted_names(fitted):
    sql = fetch_scoring_sql(fitted, "snowflake")
    assert '"X0"' in sql and '"CLUSTER"' in sql and '"x0"' not in sql


@pytest.mark.parametrize("dialect", ["duckdb", "postgres", "bigquery"])
def test_sql_length_is_linear_in_clusters_and_columns(con, dialect):
    def measure_sql_length(k, numbers):
        load_table(con, create_blobs(k=k, numbers=numbers, gap=3)[0])
        con.execute(f"CREATE OR REPLACE TABLE m AS FROM mixclust.fit('t', k := {k}, method := 'kmeans')")
        return len(fetch_scoring_sql(con, dialect))

    base_length = measure_sql_length(8, 8)
    assert measure_sql_length(32, 8) < 4.2 * base_length
    assert measure_sql_length(8, 32) < 4.2 * base_length


def test_wide_model_is_within_duckdb_expression_depth(con):
    load_table(con, {"row": np.arange(60), "v": [*np.random.default_rng(0).normal(size=(60, 1100))]})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2, exclude := ['row'])")
    assert_sql_matches_predict(con)


def test_invalid_dialect_option_or_model_size_raises(fitted, monkeypatch):
    with assert_raises_error("no dialect 'postgress'", "Did you mean 'postgres'"):
        fetch_scoring_sql(fitted, "postgress")
    with assert_raises_error("model of rows"):
        fetch_scoring_sql(fitted, "duckdb", "object_id := 'row'")
    monkeypatch.setattr(predict, "MAX_TERMS", 5)
    with assert_raises_error("terms", "predict"):
        fetch_scoring_sql(fitted, "duckdb")


@pytest.mark.parametrize(
    ("extra_column", "options", "dialect", "expected_phrases"),
    [
        ("1 AS cluster", "", "duckdb", ("cluster", "prefix")),
        ("to_days(row::INT % 9) AS span", "", "snowflake", ("'SPAN'", "INTERVAL", "snowflake")),
        ('row % 7 AS "${x}"', "", "spark", ("${x}", "rename")),
        ("chr(row::INT % 2) AS nul", "", "postgres", ("NUL",)),
        ("row // 9 AS owner", "object_id := 'owner'", "duckdb", ("k_mv_rep", "predict")),
    ],
)
def test_inexpressible_column_or_method_raises(fitted, extra_column, options, dialect, expected_phrases):
    method = f", method := 'k_mv_rep', {options}" if options else ""
    fitted.execute(f"CREATE TABLE wider AS SELECT *, {extra_column} FROM t")
    fitted.execute(f"CREATE OR REPLACE TABLE m AS FROM mixclust.fit('wider', k := 2, exclude := ['row']{method})")
    with assert_raises_error(*expected_phrases):
        fetch_scoring_sql(fitted, dialect, *filter(None, [options]))
