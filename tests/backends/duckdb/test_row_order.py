"""A scan streams the rows of any query in their order, at any thread count."""

import numpy as np
import pyarrow as pa
import pytest

from mixclust_db.backends.duckdb import steps
from mixclust_db.operations.fit import FitAggregator
from tests.helpers import fetch_column

SOURCES = {
    "a union": "FROM t WHERE i < 130000 UNION ALL FROM t WHERE i >= 130000",
    "a join": "FROM t JOIN groups USING (g)",
    "an outer join": "FROM t FULL JOIN groups USING (g)",
    "a filter by a subquery": "FROM t WHERE g IN (SELECT g FROM groups)",
    "a union of joins": """FROM t JOIN groups USING (g) WHERE i < 130000
        UNION ALL FROM t JOIN groups USING (g) WHERE i >= 130000""",
    "a sorted CTE": "WITH c AS MATERIALIZED (FROM t) FROM c ORDER BY i",
    "a join of a union": "FROM (FROM t WHERE i < 130000 UNION ALL FROM t WHERE i >= 130000) JOIN groups USING (g)",
}


@pytest.fixture
def tables(con):
    con.execute("""CREATE TABLE t AS SELECT range AS i, range % 50 AS g, hash(range) % 4 * 5 + sin(range) AS x
        FROM range(260000); CREATE TABLE groups AS SELECT range AS g, cos(range) AS y FROM range(50)""")


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.new_instance
def test_rows_are_streamed_in_order(con, tables, monkeypatch, source):
    read_counts, received_ids, buffered_counts, update = [], [], [], FitAggregator.update

    def record_read(values):
        read_counts.append(len(values))
        return values

    def record_update(aggregator, chunk):
        received_ids.append(chunk.field("i").to_numpy())
        buffered_counts.append(sum(read_counts) - sum(map(len, received_ids)))
        update(aggregator, chunk)

    con.create_function("record_read", record_read, ["DOUBLE"], "DOUBLE", type="arrow", side_effects=True)
    monkeypatch.setattr(FitAggregator, "update", record_update)
    con.execute(f"""SET threads = 4; SET preserve_insertion_order = false;
        CREATE VIEW v AS SELECT i, record_read(x) AS x FROM ({source});
        CREATE TABLE m AS FROM mixclust.fit('v', k := 4)""")
    assert np.array_equal(np.concatenate(received_ids), np.arange(260_000))
    assert max(buffered_counts) <= 4_096


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (SOURCES["a union"], "k := 4"),
        (SOURCES["a join"], "k := 4"),
        ("SELECT *, [sin(i * j) FOR j IN range(12)] AS v FROM t", "k := 60, partition_by := 'g'"),
    ],
    ids=["a union", "a join", "many sums"],
)
def test_thread_count_does_not_change_refine(con, tables, source, options):
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('{source}', {options})")
    model_ids = set()
    for threads in (1, 2, 8):
        con.execute(f"SET threads = {threads}")
        model_ids.update(fetch_column(con, f"SELECT model_id FROM mixclust.refine('m', '{source}')"))
    assert len(model_ids) == 1


def test_sums_in_python_equal_sums_in_sql(con, tables, monkeypatch):
    con.execute("CREATE TABLE m AS FROM mixclust.fit('FROM t LIMIT 9999', k := 4, row_weight := 'g')")
    sums = """SELECT [n, mean[1], deviation_sq[1]] FROM mixclust.refine('m', 't') WHERE kind = 'cluster' ORDER BY id"""
    in_sql = fetch_column(con, sums)
    monkeypatch.setattr(steps, "MAX_SUMS_IN_SQL", 0)
    np.testing.assert_allclose(fetch_column(con, sums), in_sql, rtol=1e-12)


def test_cluster_returns_cte_rows_in_order(con):
    con.execute("SET threads = 4; CREATE TABLE t AS SELECT range AS i, sin(range) AS x FROM range(900000)")
    for _ in range(3):
        result = con.sql("WITH c AS (FROM t WHERE x < 0.9) SELECT i, cluster FROM mixclust.cluster('c', k := 2)")
        assert (np.diff(result.fetchnumpy()["i"]) > 0).all()


@pytest.mark.parametrize("thread_count", [1, 4])
@pytest.mark.parametrize("call", ["predict('m', '{}')", "reasons('m', '{}')", "cluster('{}', k := 2)"])
def test_small_chunk_stays_before_later_rows(con, call, thread_count):
    table = pa.table({"id": range(5_000), "x": [i % 7 for i in range(5_000)]})
    con.register("chunked", pa.concat_tables([table.slice(0, 5), table.slice(5)]))
    con.execute(f"""
        SET threads = {thread_count};
        CREATE TABLE m AS FROM mixclust.fit('chunked', k := 2);
        CREATE TABLE with_deletions AS FROM chunked;
        DELETE FROM with_deletions WHERE id < 2040
    """)
    for source, first_id in (("chunked", 0), ("with_deletions", 2040)):
        ids = con.sql(f"FROM mixclust.{call.format(source)}").to_arrow_table()["id"].to_pylist()
        assert ids == list(range(first_id, 5_000))
