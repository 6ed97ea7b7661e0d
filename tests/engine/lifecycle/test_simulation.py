"""Rows that are simulated from a stored model have its statistics, and give the clusters of the real rows."""

import numpy as np
import pytest

from mixclust_db.engine.lifecycle.simulation import simulate_sample
from mixclust_db.engine.scoring.cluster_sizes import sum_rows_by_label
from mixclust_db.io.model_reader import read_models
from tests.helpers import ari, create_blobs, fetch_column, fetch_labels, load_table


def simulate_rows(con, columns):
    load_table(con, columns)
    (model,) = read_models(con.sql("FROM mixclust.fit('t', k := 3)").to_arrow_table())
    return model, simulate_sample(model.summary, model.scaler, model.options)


def test_draws_have_the_moments_and_counts_of_their_entry(con):
    columns, _ = create_blobs(400, numbers=3, texts=2, gap=2.0)
    columns["x0"][::20] = np.nan
    model, sample = simulate_rows(con, columns)
    leaves = model.summary.leaves
    simulated = sum_rows_by_label(model.summary, sample.rows, sample.entries, leaves.size)
    assert leaves.size <= 80
    for actual, expected in zip(simulated, leaves, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_duplicate_columns_stay_equal(con):
    columns, _ = create_blobs(400, numbers=3, texts=1, gap=2.0)
    _, sample = simulate_rows(con, columns | {"negated": 7 - 3 * columns["x0"], "copy": columns["c0"]})
    np.testing.assert_allclose(sample.rows.numbers[3], 7 - 3 * sample.rows.numbers[0], atol=1e-5)
    np.testing.assert_array_equal(*sample.rows.category_hashes)


def test_recluster_at_the_same_k_changes_no_label(con):
    load_table(con, create_blobs(400, numbers=6, gap=0.5)[0])
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 5)")
    con.execute("CREATE TABLE same AS FROM mixclust.recluster('m', k := 5)")
    np.testing.assert_array_equal(*(fetch_labels(con, f"predict('{name}', 't')") for name in ("m", "same")))


def test_merge_finds_the_clusters_of_skewed_columns(con):
    random, truth = np.random.default_rng(0), np.arange(800) // 2 % 2
    columns = {f"x{j}": np.exp(2.5 * truth * (j < 3) + random.normal(size=800)) for j in range(6)}
    load_table(con, columns)
    for part in range(2):
        con.execute(f"CREATE TABLE m{part} AS FROM mixclust.fit('FROM t WHERE rowid % 2 = {part}', k := 2)")
    con.execute("CREATE TABLE m AS FROM mixclust.merge(['m0', 'm1'])")
    assert ari(fetch_labels(con, "predict('m', 't')"), fetch_labels(con, "cluster('t', k := 2)")) > 0.85


def test_correlated_columns_stay_stable_in_the_tree(con):
    columns, _ = create_blobs(300, numbers=3, gap=3.0)
    load_table(con, columns | {f"sum{j}": columns[f"x{j}"] + columns[f"x{j - 1}"] for j in (1, 2)})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3)")
    assert fetch_column(con, "SELECT avg(stability) FROM mixclust.stability('m')")[0] > 0.7


@pytest.mark.parametrize(("exponent", "is_changed"), [(1.2, False), (2.0, True)])
def test_update_changes_a_transform_only_well_past_the_threshold(con, exponent, is_changed):
    """The kurtosis is about 8 in the first rows, and 11 or 66 in all."""
    quantile = "-ln((i + 0.5) / 1000)"
    con.execute(f"""
        CREATE TABLE old AS SELECT {quantile} AS x FROM range(1000) AS r(i);
        CREATE TABLE added AS SELECT {quantile} * pow({quantile} / 2, {exponent - 1}) AS x FROM range(1000) AS r(i);
        CREATE TABLE m AS FROM mixclust.fit('old', k := 2);
        CREATE TABLE updated AS FROM mixclust.update('m', 'added');
        CREATE TABLE whole AS FROM mixclust.fit('FROM old UNION ALL FROM added', k := 2)
    """)
    query = "SELECT transform LIKE 'asinh%' FROM mixclust.features('{}')"
    has_asinh = [fetch_column(con, query.format(name))[0] for name in ("m", "updated", "whole")]
    assert has_asinh == [False, is_changed, True]
