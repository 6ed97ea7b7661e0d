"""Flags, one-hot groups, ordinal scales and sentinels in fits, scores and reported text."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from mixclust_db.errors import MixclustError
from mixclust_db.io.model_reader import read_models
from mixclust_db.io.schema import SourceSchema
from mixclust_db.operations import tree_scan
from mixclust_db.operations.fit import FitAggregator, infer_fit_schema
from mixclust_db.options import Options
from mixclust_db.sqlgen.predict import build_scoring_sql
from tests.encoders.scalar_data import OBJECT_OPTIONS, ROW_OPTIONS, fit_scalar_model
from tests.helpers import assert_raises_error, fetch_column, fetch_labels, fetch_records
from tests.sqlgen.datasets import assert_same_scores, fetch_predictions, fetch_scoring_sql


@pytest.mark.parametrize("options", [ROW_OPTIONS, OBJECT_OPTIONS], ids=["rows", "objects"])
def test_exported_sql_matches_predict(con, options):
    fit_scalar_model(con, options)
    assert_same_scores(con.sql(fetch_scoring_sql(con, "duckdb")).to_arrow_table(), fetch_predictions(con))


def test_reported_text_uses_the_source_spelling(con):
    con.execute(
        "CREATE TABLE t AS SELECT 1 + CAST((i % 2 = 0) <> (i % 20 < 2) AS INT) AS outlet, "
        "CASE WHEN i % 2 = 0 THEN '$50,000+' WHEN i % 20 = 5 THEN '$25,000 - $49,999' ELSE 'Under $25,000' END AS pay, "
        "if(i % 25 = 0, -999, 10 * (i % 2) + sin(i)) AS x FROM range(400) AS r(i);"
        "CREATE TABLE m AS FROM mixclust.fit('t', k := 2)"
    )
    descriptions = " ".join(fetch_column(con, "SELECT description FROM mixclust.clusters('m')"))
    assert "outlet mostly 2 (90%)" in descriptions and "pay is $50,000+" in descriptions
    typical = fetch_column(con, "SELECT typical FROM mixclust.profile('m') WHERE column_name = 'pay'")
    assert sorted(typical) == ["$50,000+", "Under $25,000"]
    assert "pay $50,000+" in fetch_column(con, "SELECT reason FROM mixclust.reasons('m', 't')")[2]
    (feature,) = fetch_records(con, "FROM mixclust.features('m') WHERE name = 'x'")
    assert (feature["reason"], feature["missing"]) == ("-999 counts as missing", 16)


def test_flag_with_other_values_in_another_type_raises(con):
    con.execute("CREATE TABLE t AS SELECT i % 2 AS is_new, sin(i) AS x FROM range(50) AS r(i)")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2)")
    with assert_raises_error("'is_new'", "VARCHAR", "'ja'"):
        fetch_labels(con, "predict('m', $$SELECT 'ja' AS is_new, x FROM t$$)")
    con.execute("CREATE TABLE changed AS SELECT if(x > 0, 'ja', 'no') AS is_new, x FROM t")
    models, schema = (
        read_models(con.table("m").to_arrow_table()),
        SourceSchema([("is_new", "VARCHAR"), ("x", "DOUBLE")]),
    )
    query = build_scoring_sql(models, "changed", Options(), schema)
    with pytest.raises(duckdb.Error, match="'is_new' was BIGINT"):
        con.execute(query).fetchall()
    con.execute("DELETE FROM changed WHERE x > 0")
    assert con.execute(query).fetchall()


def test_declared_levels_set_the_order(con):
    con.execute(
        "CREATE TABLE t AS SELECT ['rare', 'medium', 'well, done', '?'][i % 4 + 1] AS steak FROM range(40) r(i)"
    )

    def fit_levels(levels):
        con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', k := 3, encoders := MAP {{'steak': 'ordinal{levels}'}})")

    with assert_raises_error("'steak'", "'meduim'", "Did you mean 'medium'?"):
        fit_levels("(rare, meduim)")
    with assert_raises_error("'steak'", "No value"):
        fit_levels("(a, b)")
    with assert_raises_error("'steak'", "distinct levels", "ordinal(low, medium, high)"):
        fit_levels("")
    fit_levels('(Rare, medium, "well, done")')
    means = dict(con.sql("SELECT typical, mean FROM mixclust.profile('m')").fetchall())
    assert means == {"Rare": 1, "medium": 2, "well, done": 3}
    assert fetch_labels(con, "predict('m', 't')")[3] == 0


@pytest.mark.parametrize("options", [ROW_OPTIONS, OBJECT_OPTIONS], ids=["rows", "objects"])
def test_models_that_saw_different_values_merge(con, options):
    columns = {  # The expression in each model, and the merged encoder.
        "spelling": ("if(g, 'Yes', 'No')", "g", "flag"),
        "answer": ("if(g, 'Yes', 'No')", "['yes', 'no', 'unsure'][i % 3 + 1]", "categorical"),
        "x": ("if(i % 9 = 0, -999, g::INT * 9 + sin(i))", "g::INT * 9 + sin(i)", "sentinel"),
    }
    if options == ROW_OPTIONS:
        columns |= {"children": ("g::INT", "i % 4", "numeric"), "pair": ("1 + g::INT", "2 + g::INT", "numeric")}
    for index, name in enumerate("ab"):
        select_list = ", ".join(f"{expressions[index]} AS {column}" for column, expressions in columns.items())
        rows = f"SELECT i, i % 2 = 0 AS g FROM range({300 - 60 * index}) AS r(i)"
        con.execute(f"CREATE TABLE t{name} AS SELECT i AS row, i % 60 AS owner, {select_list} FROM ({rows})")
        con.execute(f"CREATE TABLE {name} AS FROM mixclust.fit('t{name}', k := 2, {options})")
    con.execute("CREATE TABLE m AS FROM mixclust.merge(['a', 'b'])")
    encoders = dict(con.sql("SELECT name, encoder FROM mixclust.features('m') WHERE encoder IS NOT NULL").fetchall())
    assert encoders == {column: encoder for column, (_, _, encoder) in columns.items()}
    assert fetch_labels(con, "predict('m', 'tb')").all()
    if options == ROW_OPTIONS:
        summary = read_models(con.table("m").to_arrow_table())[0].summary
        assert [len(values) for values in summary.vocabulary.values] == [2, 3]
        np.testing.assert_allclose(summary.overall.mean[0, 1:], [(150 + 360) / 540, (450 + 600) / 540], rtol=1e-6)


@pytest.fixture
def fit_in_batches(monkeypatch):
    """A function that fits columns of 3,000 rows in batches of 1,000, in one scan or in one for each batch."""
    monkeypatch.setattr(tree_scan, "MIN_FIRST_BATCH_SIZE", 1000)
    monkeypatch.setattr(tree_scan, "_choose_batch_size", lambda *_: 1000)
    monkeypatch.setattr("mixclust_db.encoders.sample.choose_max_sorted_rows", lambda _: 999)

    def fit_columns(columns, is_distributed=False, **options):
        rows = pa.table({**columns, "x": np.sin(np.arange(3000))}).to_struct_array().combine_chunks()
        sql_types = {"int64": "BIGINT", "double": "DOUBLE", "string": "VARCHAR"}
        schema = SourceSchema((field.name, sql_types[str(field.type)]) for field in rows.type)
        options = Options(k=2, max_leaves=50, **options)
        inferred = infer_fit_schema(options, schema, [rows[:1000]]) if is_distributed else None
        parts = [rows[:1000], rows[1000:2000], rows[2000:]] if is_distributed else [rows]
        first, *others = (FitAggregator(options, schema, inferred_schema=inferred) for _ in parts)
        first.update(parts[0])
        for aggregator, part in zip(others, parts[1:], strict=True):
            aggregator.update(part)
            first.merge(aggregator)
        return first.finalize()[0]

    return fit_columns


@pytest.mark.parametrize(("is_distributed", "method"), [(False, None), (True, None), (False, "rccgr")])
def test_later_batches_correct_the_inference(fit_in_batches, is_distributed, method):
    rows = np.arange(3000)
    quantities = {
        "two_then_more": np.where(rows % 10 == 0, np.nan, np.where(rows < 2000, 3 + 2 * (rows % 2), rows % 7)),
        "zero_then_more": np.where(rows < 1000, 0, rows % 5),
        "checkbox_then_more": np.where(rows % 3 == 0, np.nan, 1 + rows // 1000),
        "late_sentinel": np.where((rows > 1500) & (rows % 7 == 0), 9999, np.cos(rows)),
        "early_sentinel": np.where(rows < 1200, -999, np.cos(3 * rows)),
    }
    model = fit_in_batches({**quantities, "sorted_flag": rows // 2000}, is_distributed, method=method)
    assert [column.name for column in model.schema.categorical] == ["sorted_flag"]
    numbers = np.array([np.where(np.abs(values) > 900, np.nan, values) for values in quantities.values()])
    np.testing.assert_allclose(model.summary.overall.mean[0, :5], np.nanmean(numbers, axis=1))
    np.testing.assert_allclose(model.summary.overall.variance[0, :5], np.nanvar(numbers, axis=1))
    np.testing.assert_array_equal(model.summary.null_counts[:5], np.isnan(numbers).sum(axis=1))


def test_sorted_scale_stays_categorical(fit_in_batches):
    model = fit_in_batches({"age": np.repeat([f"{10 * decade}-{10 * decade + 9}" for decade in range(10)], 300)})
    assert len(model.summary.vocabulary.values[0]) == 10


def test_later_batches_that_refute_a_scale_or_a_group_raise(fit_in_batches):
    rows = np.arange(3000)
    with pytest.raises(MixclustError, match=r"'size'.*'custom'"):
        fit_in_batches({"size": np.where(rows < 2000, np.array(["S", "M", "L"])[rows % 3], "custom")})
    with pytest.raises(MixclustError, match=r"'plan'.*categorical"):
        fit_in_batches({"plan_a": rows % 2, "plan_b": np.where(rows < 2000, 1 - rows % 2, 1)})
