"""The Python API on data frames, files and connections."""

import pickle
import typing
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest

import mixclust_db
from mixclust_db import MixclustError, Model
from mixclust_db.api.options import FitOptions, ScoringOptions
from mixclust_db.operations import get_calls
from mixclust_db.options import FILE_OPTIONS, FIT_OPTIONS, SOURCE_OPTIONS
from tests.helpers import ari, create_blobs, fetch_column, fetch_labels, load_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COLUMNS, TRUTH = create_blobs(n=5_000, texts=1)
TABLE = pa.table(COLUMNS)
OUTPUTS = ["cluster", "distance", "confidence", "is_outlier"]


def create_relation(connection):
    load_table(connection, COLUMNS)
    return connection.table("t")


SOURCES = {
    "pandas": (TABLE.to_pandas, pd.DataFrame),
    "polars": (lambda: pl.DataFrame(TABLE), pl.DataFrame),
    "lazy polars": (lambda: pl.DataFrame(TABLE).lazy(), pl.DataFrame),
    "arrow": (lambda: TABLE, pa.Table),
    "batch": (lambda: TABLE.to_batches()[0], pa.Table),
    "one-shot reader": (lambda: TABLE.to_reader(max_chunksize=700), pa.Table),
    "one-shot scanner": (lambda: pyarrow.dataset.Scanner.from_batches(TABLE.to_reader(700)), pa.Table),
    "dataset": (lambda: pyarrow.dataset.dataset(TABLE), pa.Table),
    "dict": (lambda: COLUMNS, pa.Table),
    "relation of a plain connection": (lambda: create_relation(duckdb.connect()), pa.Table),
    "relation of a registered connection": (lambda: create_relation(mixclust_db.connect()), pa.Table),
}


@pytest.fixture(scope="module")
def model():
    return mixclust_db.fit(TABLE, k=3)


@pytest.mark.parametrize("source_type", SOURCES)
def test_every_input_type_matches_sql_labels(source_type, con):
    create_data, result_type = SOURCES[source_type]
    load_table(con, COLUMNS)
    expected = fetch_labels(con, "cluster('t', k := 3, passes := 1)").tolist()
    fitted = mixclust_db.fit(create_data(), k=3, passes=1)
    assert list(np.asarray(fitted.info()["n_rows"])) == [5_000]
    for result in (fitted.predict(create_data()), mixclust_db.cluster(create_data(), k=3, passes=1)):
        assert isinstance(result, result_type)
        assert pa.table(result).column_names == [*COLUMNS, *OUTPUTS]
        assert pa.table(result)["cluster"].to_pylist() == expected
    assert isinstance(fitted.profile(), result_type)


@pytest.mark.parametrize("options", [{}, {"passes": 1}, {"object_id": "x0"}])
def test_relation_over_stream_keeps_all_rows(con, options):
    streamed = mixclust_db.fit(con.from_arrow(TABLE.to_reader(700)), k=3, **options)
    assert streamed.clusters()["n"] == mixclust_db.fit(TABLE, k=3, **options).clusters()["n"]


def test_pandas_input_is_unchanged_and_result_keeps_index_and_dtypes():
    frame = TABLE.to_pandas().astype({"c0": "category"}).set_axis(np.arange(5_000)[::-1] // 2)
    frame.iloc[7] = None
    before = frame.copy()
    result = mixclust_db.fit(frame, k=3).predict(frame, prefix="seg_")
    pd.testing.assert_frame_equal(frame, before)
    pd.testing.assert_frame_equal(result[list(COLUMNS)], before)
    assert result["seg_cluster"].dtype == "Int32"
    assert np.flatnonzero(result["seg_cluster"].isna()).tolist() == [7]
    assert ari(np.delete(TRUTH, 7), result["seg_cluster"].dropna()) == 1


def test_pandas_intervals_are_categorical_and_periods_are_numeric():
    months = pd.PeriodIndex(np.array(["2020-01", "2022-01", "2024-01"])[TRUTH], freq="M")
    frame = pd.DataFrame({"bin": pd.cut(TRUTH, 3), "month": months})
    frame.iloc[0] = None
    before = frame.copy()
    fitted = mixclust_db.fit(frame, k=3)
    assert fitted.features()[["role", "missing"]].to_numpy().tolist() == [["categorical", 1], ["numeric", 1]]
    result = fitted.predict(frame)
    pd.testing.assert_frame_equal(result[list(frame)], before)
    assert ari(TRUTH[1:], result["cluster"][1:]) == 1


def test_parallel_scan_keeps_row_order(model):
    columns, truth = create_blobs(n=400_000, texts=1)
    assert ari(truth, mixclust_db.cluster(pd.DataFrame(columns), k=3)["cluster"]) > 0.999


def test_integer_column_names_and_empty_frame(model):
    assert ari(TRUTH, mixclust_db.cluster(pd.DataFrame({0: COLUMNS["x0"], 1: COLUMNS["x1"]}), k=3)["cluster"]) == 1
    assert model.predict(TABLE.to_pandas().head(0)).shape == (0, 7)


def test_predict_inherits_object_id(shop):
    orders = shop.table("orders").df()
    fitted = mixclust_db.fit(orders, object_id="customer_id", k=4, as_of=date(2026, 1, 1))
    result = fitted.predict(orders)
    assert list(result) == ["customer_id", "n_rows", *OUTPUTS]
    assert (len(result), result["n_rows"].sum()) == (2_000, len(orders))
    explicit_result = fitted.predict(orders, object_id=orders.columns[1:2], as_of=np.datetime64("2026-01-01", "ns"))
    assert (
        dict(zip(explicit_result["customer_id"], explicit_result["cluster"], strict=True))
        == result.set_index("customer_id")["cluster"].to_dict()
    )
    assert set(fitted.profile(orders)["cluster"]) == {1, 2, 3, 4}


def test_save_and_load_round_trip(model, con, tmp_path):
    path = tmp_path / "it's a model.parquet"
    model.save(path)
    model.save("my segments", connection=con)
    expected = model.predict(TABLE)
    assert Model.load(path).predict(TABLE) == expected
    assert Model.load('"my segments"', connection=con).predict(TABLE) == expected
    assert isinstance(Model.load(path, frames="polars").clusters(), pl.DataFrame)
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(MixclustError, match="already exists"):
        model.save("my segments", connection=con)
    model.save("my segments", connection=con, replace=True)
    with pytest.raises(MixclustError, match=r"\.parquet"):
        model.save(tmp_path / "model.csv")


def test_calls_on_connection_leave_no_objects_in_catalog():
    con = duckdb.connect()
    assert mixclust_db.fit("SELECT range % 2 AS x FROM range(9)", k=2, connection=con).k == 2
    con.begin()
    load_table(con, COLUMNS)
    fitted = mixclust_db.fit("t", k=3, connection=con)
    assert ari(TRUTH, fitted.predict(con.sql("FROM t"), connection=con)["cluster"]) == 1
    assert mixclust_db.fit(con.sql("FROM t"), k=3).k == 3
    assert fetch_column(con, "SELECT view_name FROM duckdb_views() WHERE NOT internal") == []
    con.rollback()
    assert fetch_column(con, "SHOW TABLES") == []


def test_previous_accepts_model_instance():
    first = mixclust_db.fit(TABLE, k=3, names={1: "big"})
    second = mixclust_db.fit(TABLE.slice(2_000), previous=first)
    assert second.clusters()["name"].to_pylist() == ["big", None, None]


def test_options_accept_numpy_and_pandas_values():
    frame = TABLE.to_pandas()
    fitted = mixclust_db.fit(frame, k=np.int64(3), exclude=frame.columns[-1:], weights={"x0": np.float32(0.5)})
    assert fitted.options == {"k": 3, "exclude": ("c0",), "weights": {"x0": 0.5}}


def test_typed_options_match_declarations():
    assert set(typing.get_type_hints(FitOptions)) == {*FIT_OPTIONS, *FILE_OPTIONS}
    assert set(typing.get_type_hints(ScoringOptions)) == {*SOURCE_OPTIONS, *FILE_OPTIONS}


@pytest.mark.parametrize(
    ("options", "sql_options"),
    [({"k": 0}, "k := 0"), ({"exclude": ["x9"]}, "exclude := ['x9']"), ({"method": "kmean"}, "method := 'kmean'")],
)
def test_errors_match_sql_errors(con, options, sql_options):
    load_table(con, COLUMNS)
    with pytest.raises(duckdb.Error) as sql_error:
        con.execute(f"FROM mixclust.fit('t', {sql_options})").fetchall()
    with pytest.raises(MixclustError) as python_error:
        mixclust_db.fit(TABLE, **options)
    assert f"mixclust: {python_error.value}" in str(sql_error.value)


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda model: mixclust_db.fit(TABLE, exlude=["x0"]), "Did you mean 'exclude'"),
        (lambda model: mixclust_db.fit(np.ones((3, 2))), "this ndarray"),
        (lambda model: mixclust_db.fit(None), "needs source"),
        (lambda model: mixclust_db.fit("absent.csv"), "absent.csv"),
        (lambda model: model.predict(TABLE.drop_columns("x0")), "'x0'"),
        (lambda model: model.predict(model.predict(TABLE)), "prefix"),
        (lambda model: mixclust_db.fit(TABLE, k=10**400), "k must be a whole number"),
        (lambda model: mixclust_db.fit(TABLE, threshold=10**400), "threshold must be"),
        (lambda model: Model(model.rows, frames="numpy"), "'arrow', 'pandas', 'polars'"),
        (lambda model: Model(duckdb.from_arrow(model.rows)), "to_arrow_table"),
        (lambda model: Model.load("SELECT 1 AS x"), "model"),
    ],
)
def test_invalid_arguments_raise_single_line_error(model, call, expected_message):
    with pytest.raises(MixclustError, match=expected_message) as caught:
        call(model)
    assert "\n" not in str(caught.value)


def test_concurrent_predict_matches_sequential(model):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda start: model.predict(TABLE.slice(start, 500)), range(0, 5_000, 500)))
    assert pa.concat_tables(results) == model.predict(TABLE)


def test_repr_escapes_html_and_control_characters():
    fitted = mixclust_db.fit(TABLE.append_column("<i>", pa.repeat(1, 5_000)), k=3, names={1: "<script>\x1b[31m"})
    page = fitted._repr_html_()
    assert "3 clusters of 5,000 rows" in page
    assert "&lt;script&gt;" in page and "Ignored &#x27;&lt;i&gt;" in page and "<script>" not in page
    assert "<script>\\x1b[31m" in repr(fitted)


def test_repr_counts_partitions_that_ignore_column():
    table = pa.table({"g": ["a", "a", "b", "b"], "x": [1, 5, 2, 9], "y": [1, 1, 4, 7], "z": [0] * 4})
    text = repr(mixclust_db.fit(table, k=2, partition_by="g"))
    assert "Ignored 'y' in 1 of 2 groups: it is constant." in text and "Ignored 'z': it is constant." in text


def test_repr_truncates_cluster_list():
    title, *lines = repr(mixclust_db.fit(TABLE, k=60, method="kmeans")).splitlines()
    assert title.startswith("60 clusters") and lines[50] == "... and 10 more clusters"


def test_report_writes_html_file(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert model.report("~/r.html").read_text(encoding="utf-8").lower().startswith("<!doctype html")


def test_calls_and_overwrite_error_keep_transaction_open(con):
    con.execute("BEGIN")
    load_table(con, COLUMNS)
    for data, connection in [("t", con), (con.table("t"), con), (con.table("t"), None), (TABLE, con)]:
        fitted = mixclust_db.fit(data, k=3, connection=connection)
        fitted.predict(data, connection=connection)
    fitted.save("m", connection=con)
    with pytest.raises(MixclustError, match="already exists"):
        fitted.save("M", connection=con)
    con.execute("COMMIT")
    assert fetch_column(con, "SELECT count(*) FROM t") == [len(TABLE)]
    assert Model.load("m", connection=con).k == 3


def test_model_has_a_method_with_the_options_of_each_call():
    for name, call in get_calls().items():
        if {"model", "models"} & set(call.arguments):
            hints = typing.get_type_hints(getattr(Model, name))
            keyword_hints = typing.get_type_hints(*typing.get_args(hints["options"])) if "options" in hints else {}
            names = {*hints, *keyword_hints} - {"data", "source", "others", "connection", "options", "return"}
            assert names == set(call.options) - {"source"}, name


def test_derived_models_keep_the_frame_type():
    frame = TABLE.to_pandas()
    first, second = (mixclust_db.fit(part, k=3) for part in (frame[:3_000], frame[3_000:]))
    for derived in (first.update(frame[3_000:]), first.merge(second, k=3, previous=first), first.refine(frame)):
        assert derived.clusters()["n"].sum() == pytest.approx(5_000)
        assert ari(derived.predict(frame)["cluster"].to_numpy(int), TRUTH) > 0.99
    assert first.recluster(k=2, previous=first).k == 2


def test_rename_changes_only_the_names(model):
    coarse = model.recluster(k=2)
    named = pickle.loads(pickle.dumps(coarse.rename({1: "a"}).rename({2: "b"}).rename({})))
    assert named.clusters()["name"].to_pylist() == ["a", "b"]
    assert named.predict(TABLE).equals(coarse.predict(TABLE))


def test_methods_return_the_rows_of_the_sql_calls(model, con):
    load_table(con, COLUMNS)
    con.register("m", model.rows)
    for actual, call in (
        (model.drift(TABLE), "drift('m', 't')"),
        (model.reasons(TABLE, top=1), "reasons('m', 't', top := 1)"),
        (model.nodes(), "nodes('m')"),
        (model.choose_k(), "choose_k('m')"),
    ):
        assert actual.to_pylist() == con.sql(f"FROM mixclust.{call}").to_arrow_table().to_pylist(), call
    assert con.sql(model.to_sql("t")).to_arrow_table()["cluster"].equals(model.predict(TABLE)["cluster"])
