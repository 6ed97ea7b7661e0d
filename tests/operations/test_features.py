"""The weights in `features` are the factors of the columns' terms in the scoring formula."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from mixclust_db.engine.utils.arrays import sum_runs
from mixclust_db.io.model_reader import read_models
from mixclust_db.operations.features import compute_effective_weights

NUMERIC, CATEGORICAL = ["x", "near_x", "y", "y_copy", "z"], ["plan", "colour"]


def fit_model(con, options):
    """Return a model of correlated, repeated and independent columns, and the weights that `features` shows."""
    random = np.random.default_rng(0)
    group = random.integers(3, size=900)
    x, y = 4 * group + random.normal(size=900), 3 * (group == 1) + random.normal(size=900)
    numbers = [x, x + 0.5 * random.normal(size=900), y, 100 * y, random.normal(size=900)]
    categories = [np.array(list("abc"))[codes] for codes in (group, random.integers(3, size=900))]
    con.from_arrow(pa.table([*numbers, *categories], names=NUMERIC + CATEGORICAL)).create("t")
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', k := 3, weights := MAP {{'z': 2}}, {options})")
    reported = dict(con.sql("SELECT name, weight FROM mixclust.features('m')").fetchall())
    (model,) = read_models(con.table("m").to_arrow_table())
    return model, np.array([reported[name] for name in NUMERIC]), np.array([reported[name] for name in CATEGORICAL])


def sum_category_shares(model, factors):
    """Return (k, b) the sums of exp(-cost / factor), which are 1 if cost = -factor * log(share)."""
    offsets = model.scaler.offsets
    return sum_runs(np.exp(-model.clustering.category_cost / np.repeat(factors, np.diff(offsets))), offsets)


@pytest.mark.parametrize("passes", [0, 1])
def test_mixture_weights_multiply_normalised_log_densities(con, passes):
    model, numeric, categorical = fit_model(con, f"passes := {passes}")
    variance = numeric / (2 * model.clustering.precision)
    np.testing.assert_allclose(model.clustering.offset, numeric * np.log(2 * np.pi * variance) / 2, atol=1e-7)
    np.testing.assert_allclose(sum_category_shares(model, categorical), 1, rtol=1e-6)
    np.testing.assert_allclose(numeric, model.scaler.numeric_weight)


@pytest.mark.parametrize("method", ["kmeans", "birch", "rccgr"])
def test_numeric_weights_are_proportional_to_the_precisions(con, method):
    model, numeric, _ = fit_model(con, f"method := '{method}'")
    precision = model.clustering.precision[0]
    np.testing.assert_allclose(numeric / numeric.sum(), precision / precision.sum(), atol=1e-8)


def test_rccgr_column_beyond_the_levels_has_weight_zero(con):
    model, numeric, categorical = fit_model(con, "method := 'rccgr', levels := 1")
    assert np.count_nonzero(numeric) == 1
    assert (categorical > 0).tolist() == (
        sum_runs(model.clustering.category_cost[0], model.scaler.offsets) > 0
    ).tolist()
    assert (
        con.sql("SELECT reason FROM mixclust.features('m') WHERE name = 'colour'")
        .fetchall()[0][0]
        .startswith("its rank")
    )


@pytest.mark.parametrize("method", ["mixture", "rccgr"])
def test_weights_are_recovered_from_a_model_that_does_not_store_them(con, method):
    model, _, _ = fit_model(con, f"method := '{method}'")
    assert compute_effective_weights(replace(model, history={})) == pytest.approx(compute_effective_weights(model))


@pytest.mark.parametrize("method", ["kmeans", "rccgr"])
def test_object_weights_are_the_sums_over_their_features(con, method):
    con.execute("CREATE TABLE t AS SELECT i % 200 AS id, i % 4 + sin(i) AS x, cos(i * i) AS y FROM range(2000) AS r(i)")
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', k := 3, object_id := 'id', method := '{method}')")
    (model,) = read_models(con.table("m").to_arrow_table())
    origins = np.array(
        [model.schema.numeric[i].source_column for i in model.schema.column_index[model.scaler.used_dimensions]]
    )
    reported = dict(con.sql("SELECT name, weight FROM mixclust.features('m') WHERE name != 'id'").fetchall())
    assert reported == pytest.approx({name: model.clustering.numeric_weight[origins == name].sum() for name in "xy"})
