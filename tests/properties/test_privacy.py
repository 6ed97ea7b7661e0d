"""Markers in a few rows reach neither the model, nor the report, nor the exported SQL."""

import re
from unittest.mock import patch

import numpy as np
import pytest

from mixclust_db.engine.privacy import row_counts
from mixclust_db.io.model_reader import read_models
from mixclust_db.report import render
from tests.helpers import ari, assert_raises_error, create_blobs, fetch_column, fetch_labels, load_table

FIRST_SERIAL = 5_550_000_000
OBJECTS = "object_id := 'person'"
FITS = [
    *(f"method := '{method}'" for method in ("mixture", "kmeans", "birch", "rccgr")),
    "max_leaves := 30",
    "row_weight := 'weight'",
    "partition_by := 'region'",
    "passes := 1",
    OBJECTS,
    f"{OBJECTS}, partition_by := 'region'",
    f"{OBJECTS}, method := 'k_mv_rep'",
]


def load_marked_table(con, seed, options="", row_count=300, name="t"):
    """Load blobs with markers, and return the sorted numbers that only one row or object has."""
    random = np.random.default_rng(seed)
    columns, truth = create_blobs(row_count, texts=1, seed=seed, gap=6.0)
    marked = random.permutation(row_count)
    columns["x0"][marked[0]] = 12.3456789  # The maximum.
    columns["c0"] = columns["c0"].astype(object)
    columns["c0"][marked[:4]], columns["c0"][marked[4]] = f"secret four {seed}", f"secret one {seed}"
    columns["region"] = np.array(["north", "south"], object)[np.arange(row_count) % 2]
    # As a partition, these rows are exempt, apart from their rare category.
    exempt_rows = marked[4:7] if "partition_by" in options else []
    columns["region"][marked[4:7]] = f"{'small' if len(exempt_rows) else 'secret'} region {seed}"
    # NULL in most rows; in all but one row of a cluster; and in all but one row.
    has_values = {"sparse": random.random(row_count) < 0.2, "local": truth == 0, "single": np.zeros(row_count, bool)}
    has_values["local"][np.argmax(truth == 1)] = has_values["single"][marked[9]] = True
    columns |= {key: np.where(mask, random.normal(50, 5, row_count), np.nan) for key, mask in has_values.items()}
    numbers = np.concatenate([np.delete(columns[key], exempt_rows) for key in ("x0", "x1", *has_values)])
    columns["serial"] = FIRST_SERIAL + seed * row_count + np.arange(row_count)
    if "row_weight" in options:
        columns["weight"] = np.where(np.arange(row_count) == marked[0], 100.0, random.uniform(5, 20, row_count))
    if "object_id" in options:  # The 6 rows of an object count once.
        del columns["serial"]
        columns["person"] = np.char.add("secret person ", np.arange(row_count).astype(str))
        columns = {key: values.repeat(6) for key, values in columns.items()}
    load_table(con, columns, name)
    return np.sort(numbers[~np.isnan(numbers)])


def assert_anonymized(con, markers, with_report=False):
    """Assert that the model `m` and its exports hold no marker."""
    models = read_models(con.sql("FROM m").to_arrow_table())
    texts = [str(con.execute("FROM m").fetchall())]
    if models[0].options.method_spec.supports_sql:
        texts += fetch_column(con, "FROM mixclust.to_sql('m', 't')")
    if with_report:
        texts.append(render(con, "m"))
    for text in texts:
        assert not re.findall(r"secret \w+|12\.345678|555000\d{4}\b", text)
        numbers = np.array(re.findall(r"-?\d+\.\d{8,}", text), float)
        neighbours = markers.take(markers.searchsorted(numbers) + np.array([[-1], [0]]), mode="clip")
        assert not numbers[np.isclose(neighbours, numbers, rtol=1e-11, atol=0).any(axis=0)].tolist()
    for model in models:
        # No stored centre is one row's value in z-scores either.
        scaler, centres = model.scaler, model.clustering.get_parameters().get("centre")
        if centres is not None and model.options.method_name != "rccgr":  # Its centres are rows by definition.
            used = scaler.used_dimensions
            values = centres * scaler.scale[used] + scaler.shift[used] + scaler.median[used]
            is_row = np.isclose(values[..., None], markers, rtol=1e-11, atol=0).any(axis=(1, 2))
            assert not is_row[model.clusters.n >= 5].any()
        if not model.options.row_weight:
            is_whole_cluster = np.bincount(model.leaf_clusters)[model.leaf_clusters] == 1
            assert ((model.summary.leaves.n >= 5) | is_whole_cluster).all()


@pytest.mark.parametrize(("seed", "options"), list(enumerate(FITS)))
def test_fit_stores_no_marker(con, seed, options):
    markers = load_marked_table(con, seed, options)
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', k := 2, {options})")
    assert_anonymized(con, markers, with_report=options in (FITS[0], FITS[-2]))


@pytest.mark.parametrize("options", ["seed := 1", "row_weight := 'weight'", "partition_by := 'region'", OBJECTS])
@pytest.mark.parametrize("is_anonymized", [True, False], ids=["format 2", "as in format 1"])
def test_derived_models_store_no_marker(con, options, is_anonymized):
    markers = np.union1d(load_marked_table(con, 0, options), load_marked_table(con, 1, options, name="added"))
    with patch.object(row_counts, "MIN_PROTECTED_TABLE_SIZE", 100 if is_anonymized else np.inf):
        for name, source in (("stored", "t"), ("other", "added")):
            con.execute(f"CREATE TABLE {name} AS FROM mixclust.fit('{source}', k := 2, {options})")
    assert ("secret" in str(con.execute("FROM stored").fetchall())) != is_anonymized
    new_objects = f", {OBJECTS}, new_objects := true" if options == OBJECTS else ""
    calls = [f"update('stored', 'added'{new_objects})", "recluster('stored', k := 2)", "merge(['stored', 'other'])"]
    calls += [
        f"refine('stored', 't'{f', {OBJECTS}' if new_objects else ''})",
        "recluster('stored', names := MAP {1: 'a'})",
    ]
    for call in calls:
        con.execute(f"CREATE OR REPLACE TABLE m AS FROM mixclust.{call}")
        assert_anonymized(con, markers)


@pytest.mark.parametrize("max_leaves", [8, 2000])
def test_cluster_equals_sum_of_its_leaves(con, max_leaves):
    load_table(con, create_blobs(1000, gap=1.0)[0])
    (model,) = read_models(con.sql(f"FROM mixclust.fit('t', k := 3, max_leaves := {max_leaves})").to_arrow_table())
    assert model.summary.leaves.size <= max_leaves
    for actual, expected in zip(model.summary.leaves.sum_by_group(model.leaf_clusters, 3), model.clusters, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_stored_model_keeps_labels_and_shows_no_drift(con):
    load_marked_table(con, 0)
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3)")
    con.execute("CREATE TABLE reclustered AS FROM mixclust.recluster('m', k := 3)")
    labels = fetch_labels(con, "cluster('t', k := 3)")
    assert (fetch_labels(con, "predict('m', 't')") == labels).all()
    assert ari(fetch_labels(con, "predict('reclustered', 't')"), labels) > 0.9
    assert set(fetch_column(con, "SELECT status FROM mixclust.drift('m', 't')")) == {"stable"}


def test_update_adds_category_that_becomes_common(con):
    columns, _ = create_blobs(300, texts=1)
    columns["c0"][:4] = "new"
    load_table(con, columns)
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3)")
    added = "SELECT * REPLACE (''new'' AS c0) FROM t LIMIT 5"
    for source, is_known in (("m", False), (f"mixclust.update('m', '{added}')", True)):
        assert ("new" in fetch_column(con, f"SELECT unnest(categories) FROM {source}")) == is_known


def test_small_table_is_exempt(con):
    load_marked_table(con, 0, row_count=99)
    (model,) = read_models(con.sql("FROM mixclust.fit('t', k := 2)").to_arrow_table())
    assert model.summary.leaves.size == 99
    assert "secret one 0" in model.summary.vocabulary.values[0]


@pytest.mark.parametrize("columns", ["*", "region, c0"])
def test_small_partition_gets_clusters_without_its_rare_categories(con, columns):
    load_marked_table(con, 0, "partition_by", name="marked")
    con.execute(f"CREATE TABLE t AS SELECT {columns} FROM marked")
    con.execute("INSERT INTO t BY NAME SELECT 'one row' AS region, 'secret value' AS c0")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2, partition_by := 'region')")
    assert fetch_labels(con, "predict('m', 't')").all()
    assert "secret" not in str(con.execute("FROM m").fetchall())


def test_renaming_an_older_model_keeps_the_labels_of_common_values(con):
    load_marked_table(con, 0, name="marked")
    con.execute("CREATE TABLE t AS SELECT * EXCLUDE (single, local) FROM marked")
    with patch.object(row_counts, "MIN_PROTECTED_TABLE_SIZE", np.inf):
        con.execute("CREATE TABLE stored AS FROM mixclust.fit('t', k := 6)")
    con.execute("CREATE TABLE m AS FROM mixclust.recluster('stored', names := MAP {1: 'first'})")
    assert "secret" not in str(con.execute("FROM m").fetchall())
    old, new = (fetch_labels(con, f"predict('{name}', 't') WHERE c0 NOT LIKE 'secret%'") for name in ("stored", "m"))
    np.testing.assert_array_equal(new, old)


@pytest.mark.parametrize("options", ["seed := 1", OBJECTS])
def test_transforms_and_cuts_reveal_no_value(con, options):
    values = np.random.default_rng(0).lognormal(0, 2, 1001)
    load_table(con, {"x": values} | ({"person": np.arange(1001)} if options == OBJECTS else {}))
    (model,) = read_models(con.sql(f"FROM mixclust.fit('t', k := 2, {options})").to_arrow_table())
    median, scale, cuts = model.scaler.median[0], model.scaler.asinh_scale[0], ()
    if model.featurizer:
        column = next(column for column in model.featurizer.columns if column.column.name == "x")
        (median, scale, *_), cuts = column.transform, column.cuts
    assert scale > 0
    ordered = np.sort(values)
    revealing = np.append(values, (ordered[1:] + ordered[:-1]) / 2)
    assert not np.isclose(revealing[:, None], [median, median - scale / 2, median + scale / 2, *cuts], 1e-10, 0).any()


def test_partition_by_an_identifier_raises_error(con):
    con.execute("CREATE TABLE t AS SELECT i // 2 AS account, sin(i) AS x FROM range(120) r(i)")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('FROM t LIMIT 4', k := 2, partition_by := 'account')")
    for call in ("fit('t', k := 2, partition_by := 'account')", "update('m', 'FROM t OFFSET 4')"):
        with assert_raises_error("partition_by 'account'", "60 of its 60 groups", "fewer than 5 rows"):
            con.execute(f"FROM mixclust.{call}").fetchall()


@pytest.mark.parametrize("values", ["'secret note' END", "12.3456789 END", "12.3456789 ELSE 3 END"])
def test_flag_stores_no_value_of_one_object(con, values):
    con.execute(
        f"CREATE TABLE t AS SELECT i // 6 AS person, sin(i) AS x, CASE WHEN i < 6 THEN {values} AS v FROM "
        "range(600) r(i)"
    )
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', k := 2, {OBJECTS})")
    assert not re.findall(r"secret|12\.345678", str(con.execute("SELECT details, categories FROM m").fetchall()))
