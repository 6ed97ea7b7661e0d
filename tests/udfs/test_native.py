"""The extension's functions must give what the Arrow UDFs give."""

import subprocess
import sys
import threading
from collections import Counter

import duckdb
import pyarrow as pa
import pytest

import mixclust_db
from mixclust_db.backends.duckdb.objects.grouper import ObjectGrouper
from mixclust_db.engine.cftree import router
from mixclust_db.operations.fit import FitAggregator
from mixclust_db.udfs import extension, native, state, vectors

ROW_COUNT = 30_000
COLUMN_BY_TYPE = {
    **dict.fromkeys(("TINYINT", "UTINYINT", "SMALLINT", "USMALLINT", "INTEGER", "UINTEGER", "UBIGINT"), "i % 100"),
    **dict.fromkeys(("FLOAT", "DOUBLE", "BIGINT", "HUGEINT"), "i % 97 - 48.5"),
    **{f"DECIMAL({width}, 1)": "i % 97 - 48.5" for width in (4, 9, 18, 30)},
    **dict.fromkeys(("DATE", "TIME", "TIMESTAMPTZ", "TIMESTAMP"), "TIMESTAMP '2020-01-01' + to_hours(i)"),
    **{f"TIMESTAMP_{unit}": "TIMESTAMP '2020-01-01' + to_hours(i)" for unit in ("S", "MS", "NS")},
    "BOOLEAN": "i % 3 = 0",
    "VARCHAR": "repeat('é', i % 40)",
    "ENUM('a', 'b', 'c')": "chr(97 + (i % 3)::INTEGER)",
    "STRUCT(a INTEGER, b STRUCT(c VARCHAR))": "{'a': nullif(i % 5, 0), 'b': if(i % 4 = 0, NULL, {'c': i % 9})}",
}
# NULLs begin late, and are absent from some chunks.
NULLABLE = "if(i > 22000 AND i // 2048 % 3 <> 0 AND hash(i, {index}) % 4 = 0, NULL, {value})::{type} AS c{index}"
ALL_TYPES = ", ".join(
    NULLABLE.format(index=index, value=value, type=sql_type)
    for index, (sql_type, value) in enumerate(COLUMN_BY_TYPE.items())
)
MIXED = """
    SELECT i AS id, if(i % 50 = 0 AND i < 25000, NULL, i % 3 * 9 + hash(i) % 100 / 50) AS x,
        if(i % 50 = 0 AND i < 25000, NULL, (i % 3 + hash(i, 1) % 9)::DECIMAL(9, 2)) AS price,
        if(i % 25 = 0, NULL, ['a', 'Bb', 'a string of more than twelve bytes'][1 + i % 3]) AS kind
    FROM range(30000) AS r(i)
"""


@pytest.fixture
def native_chunks(monkeypatch):
    """Count the chunks that each function of the extension has processed."""
    counts = Counter()
    handle_chunk = native._handle_chunk

    def count_chunk(name, process, chunk, output):
        def process_and_count(*arguments):
            is_processed = process(*arguments)
            counts[name] += is_processed
            return is_processed

        handle_chunk(process_and_count, chunk, output)

    mixclust_db.connect().close()
    for name, handler in list(extension.HANDLERS.items()):
        monkeypatch.setitem(extension.HANDLERS, name, lambda *a, n=name, p=handler.args[0]: count_chunk(n, p, *a))
    return counts


def record_rows(con, monkeypatch, aggregator_type, call):
    """Run `call` up to the end of its scan, and return the rows that reach `aggregator_type`."""
    chunks = []

    def stop_query(self):
        raise mixclust_db.MixclustError("stopped")

    monkeypatch.setattr(aggregator_type, "update", lambda self, chunk: chunks.append(chunk))
    monkeypatch.setattr(aggregator_type, "finalize", stop_query)
    with pytest.raises(duckdb.Error, match="stopped"):
        con.execute(f"FROM mixclust.{call}").fetchall()
    for chunk in chunks:
        chunk.validate(full=True)
    names = [name for name in chunks[0].type.names if name != "_mixclust_handle"]
    return pa.table({name: pa.chunked_array([chunk.field(name) for chunk in chunks]) for name in names})


@pytest.mark.parametrize("source", ["t", "FROM t WHERE hash(i) % 7 <> 0", "SELECT *, 'x' AS a, NULL::DATE AS b FROM t"])
def test_collected_rows_equal_duckdbs_export(tmp_path, monkeypatch, native_chunks, source):
    monkeypatch.setattr(native, "compute_batch_size", lambda width: 5_000)
    with mixclust_db.connect(tmp_path / "compressed.duckdb") as con:
        con.execute(f"CREATE TABLE t AS SELECT i, {ALL_TYPES} FROM range({ROW_COUNT}) AS r(i); CHECKPOINT")
        rows = record_rows(con, monkeypatch, FitAggregator, f"fit($${source}$$, k := 2)")
        assert rows.equals(con.sql("FROM t" if source == "t" else source).to_arrow_table())
    assert native_chunks["update"] >= 5


def test_unordered_scan_collects_each_row_once(con, monkeypatch, native_chunks):
    con.execute("SET threads = 4; CREATE TABLE t AS SELECT 'c' || i % 99 AS customer, i FROM range(400000) AS r(i)")
    rows = record_rows(con, monkeypatch, ObjectGrouper, "fit('t', k := 2, object_id := 'customer')").sort_by("i")
    assert rows["i"].to_pylist() == list(range(400_000))
    assert rows[0].combine_chunks().field("text").to_pylist() == [f"c{i % 99}" for i in range(400_000)]
    assert native_chunks["update_unordered"] > 150


@pytest.mark.parametrize(
    "column", ["[i, 1]", "uuid()", "to_days(i::INTEGER)", "union_value(a := i)", "i::VARCHAR::BLOB"]
)
def test_unsupported_type_goes_through_the_arrow_udf(con, monkeypatch, native_chunks, column):
    con.execute(f"CREATE TABLE t AS SELECT i, {column} AS other FROM range({ROW_COUNT}) AS r(i)")
    assert record_rows(con, monkeypatch, FitAggregator, "fit('t', k := 2)").equals(con.table("t").to_arrow_table())
    assert not native_chunks["update"]


def test_chunk_whose_strings_exceed_the_limit_keeps_its_position(con, monkeypatch, native_chunks):
    monkeypatch.setattr(vectors, "MAX_STRING_BYTES", 2**20)
    con.execute("CREATE TABLE t AS SELECT i, repeat('x', if(i = 25000, 2000000, 100)) AS s FROM range(40000) AS r(i)")
    assert record_rows(con, monkeypatch, FitAggregator, "fit('t', k := 2)").equals(con.table("t").to_arrow_table())
    assert native_chunks["update"] >= 5


def test_models_and_scores_equal_those_of_the_arrow_udfs(con, monkeypatch, native_chunks):
    con.execute(f"CREATE TABLE t AS {MIXED}")
    query = "FROM mixclust.cluster('t', k := 3, exclude := ['id'])"
    scores = con.sql(query).to_arrow_table()
    assert min(native_chunks[name] for name in ("update", "predict_clusters", "score_rows")) >= 5
    assert scores["cluster"].null_count == scores["distance"].null_count == 25_000 // 50
    monkeypatch.setattr(state, "MIN_CHUNK_COUNT", ROW_COUNT)
    assert scores.equals(con.sql(query).to_arrow_table())


@pytest.mark.parametrize(
    "column",
    [
        "if(i > 26000 AND i % 7 = 0, [NULL, ' YES', 'maybe'][1 + i % 3], if(i % 3 = 0, 'Yes', 'No')) AS member",
        "['low', 'medium', 'high'][1 + i % 3] AS satisfaction",
        "(i % 3 * 6 + hash(i) % 4 + 22) % 24 AS hour",
        "if(i % 20 = 0, -999, i % 3 * 20 + hash(i) % 9 + i // 8000) AS age",
        "(i % 3 + i // 26000)::SMALLINT AS store_id",
        "(i % 3 = 0)::TINYINT AS is_member",
        "chr(97 + (i % 3)::INTEGER)::ENUM('c', 'b', 'a') AS kind",
        "['a;b', 'b;c', 'c', 'a;c;d', 'd;b', 'a'][1 + i % 6] AS answers",
    ],
)
def test_value_table_gives_the_scores_of_the_encoder(con, monkeypatch, native_chunks, column):
    con.execute(f"CREATE TABLE t AS SELECT i % 3 + hash(i) % 100 / 50 AS x, {column} FROM range(40000) AS r(i)")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('FROM t LIMIT 2000', k := 3)")
    scores = con.sql("FROM mixclust.predict('m', 't')").to_arrow_table()
    assert native_chunks["score_rows"] >= 8
    monkeypatch.setattr(state, "MIN_CHUNK_COUNT", ROW_COUNT)
    assert scores.equals(con.sql("FROM mixclust.predict('m', 't')").to_arrow_table())


def test_error_in_a_collected_batch_is_one_line(con, native_chunks):
    con.execute("CREATE TABLE t AS SELECT random() AS x, if(i = 150000, -1, 1) AS w FROM range(400000) AS r(i)")
    with pytest.raises(duckdb.Error, match=r"^Invalid Input Error: mixclust: row_weight must be .*'w' is -1"):
        con.execute("FROM mixclust.fit('t', k := 2, row_weight := 'w')").fetchall()
    assert native_chunks["update"] > 50


def test_one_duckdb_thread_starts_no_other(con, monkeypatch):
    thread_names, route_rows = set(), router._route_rows
    monkeypatch.setattr(
        router, "_route_rows", lambda *a: thread_names.add(threading.current_thread().name) or route_rows(*a)
    )
    con.execute("SET threads = 1; CREATE TABLE t AS SELECT random() AS x, random() AS y FROM range(250000)")
    con.execute("FROM mixclust.fit('t', k := 2)").fetchall()
    assert thread_names == {threading.current_thread().name}


def run_script(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_databases_opened_before_and_after_the_import_give_the_same_labels():
    lines = run_script(f"""
import duckdb, importlib
before = duckdb.connect()
import mixclust_db
importlib.reload(mixclust_db)
for con in (before, duckdb.connect()):
    mixclust_db.register(con).execute({f"CREATE TABLE t AS {MIXED}"!r})
    print(con.sql("SELECT count(*) FROM duckdb_extensions() WHERE extension_name LIKE 'mixclust%'").fetchall()[0][0])
    print(con.sql("SELECT sum(id * cluster) FROM mixclust.cluster('t', k := 3)").fetchall()[0][0])
""")
    assert [lines[0], lines[2]] == ["0", "1"]
    assert lines[1] == lines[3]


def test_exception_before_a_handler_starts_fails_the_query(con):
    """A pending Ctrl-C is raised there."""

    def interrupt_dispatcher(frame, event, argument):
        if frame.f_code.co_name == "call_handler":
            raise KeyboardInterrupt

    con.execute(f"SET threads = 1; CREATE TABLE t AS {MIXED}")
    previous_trace = sys.gettrace()
    sys.settrace(interrupt_dispatcher)
    try:
        with pytest.raises(duckdb.Error, match="KeyboardInterrupt"):
            con.execute("FROM mixclust.fit('t', k := 3)").fetchall()
    finally:
        sys.settrace(previous_trace)
