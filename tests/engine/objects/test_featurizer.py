"""The features of an object, against NumPy and SQL."""

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from mixclust_db.engine.objects import feature_extraction
from mixclust_db.io import batching
from mixclust_db.io.model_reader import read_models
from tests.engine.objects.datasets import fit_objects, generate_purchases, load_objects

NUMBERS = st.one_of(st.floats(-1e9, 1e9).map(lambda x: round(x, 6)), st.just(np.nan))


def summarize_values(values, cuts):
    below, moments = np.empty((len(cuts), 1)), np.empty((feature_extraction.N_MOMENTS, 1))
    feature_extraction.summarize_numeric(
        np.array(values, float), np.array([0, len(values)]), np.array(cuts), below, moments
    )
    return np.append(below, moments)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(NUMBERS, max_size=40), st.randoms())
def test_numeric_statistics_match_numpy_in_any_row_order(values, random):
    cuts, known = [-1.0, 0.5], np.array([value for value in values if value == value])
    actual = summarize_values(values, cuts)
    assert_array_equal(actual, summarize_values(random.sample(values, len(values)), cuts))
    if not len(known):
        assert np.isnan(actual).all()
        return
    deviation = known.std(ddof=1) if len(known) > 1 else np.nan
    assert_array_equal(actual[:2], [np.mean(known < cut) for cut in cuts])
    expected = [known.mean(), deviation, known.sum(), known.min(), known.max()]
    assert_allclose(actual[2:], expected, rtol=1e-9, atol=1e-12 * np.abs(known).max())


def test_deviation_is_accurate_at_a_large_offset():
    assert_allclose(summarize_values(1e12 + np.array([0.0, 1, 2]), [])[feature_extraction.DEVIATION], 1)


def test_unknown_category_counts_in_shares_but_not_in_mix():
    shares, mix = np.empty((3, 3)), np.empty((2, 3))
    feature_extraction.summarize_categorical(
        np.array([0, 0, 0, 1, 2, -1, 2, -1], np.int32), 0, np.array([0, 6, 7, 8]), shares, mix
    )
    assert_allclose(shares.T, [[0.6, 0.2, 0.2], [0, 0, 1], [np.nan] * 3])
    assert_allclose(mix.T**2, [[0.75, 0.25], [np.nan] * 2, [np.nan] * 2])


def test_stored_feature_means_match_sql(con):
    load_objects(con, generate_purchases)
    con.execute("UPDATE t SET amount = NULL WHERE id = 5 OR rowid % 11 = 0")
    fit_objects(con, "k := 3, totals := ['amount'], as_of := DATE '2021-01-01'")
    [model] = read_models(con.table("m").to_arrow_table())
    cuts, values = model.featurizer.by_name["amount"].cuts, model.featurizer.by_name["shop"].values
    decay = f"exp(-{model.featurizer.events.decay_rate} * (DATE '2021-01-01' - max(day)))"
    expected = {
        "mean(amount)": ["avg(amount)"],
        "deviation(amount)": ["stddev_samp(amount)"],
        "below(amount)": [f"avg((amount < {cut})::INT)" for cut in cuts],
        "total(amount)": ["sum(amount)"],
        "newest(day)": ["DATE '2021-01-01' - max(day)"],
        "oldest(day)": ["DATE '2021-01-01' - min(day)"],
        "mix(shop)": [f"sqrt(avg((shop = '{value}')::INT))" for value in values],
        "shares(shop)": [*(f"avg((shop = '{value}')::INT)" for value in values), "0"],
        "n_events": ["count(*)"],
        "event_gap(day)": ["86400 * (max(day) - min(day)) / (count(*) - 1)"],
        "event_value(amount)": ["sum(amount) / count(*)"],
        "decayed_events(day)": [f"count(*) * {decay}"],
        "decayed_total(amount)": [f"sum(amount) * {decay}"],
        "n_rows": ["count(*)"],
    }
    assert [column.name for column in model.schema.numeric] == list(expected)
    terms = ", ".join(term for terms in expected.values() for term in terms)
    [means] = con.execute(f"SELECT avg(COLUMNS(*)) FROM (SELECT {terms} FROM t GROUP BY id)").fetchall()
    assert_allclose(model.summary.overall.mean[0], means, rtol=1e-9)


def test_batches_of_large_objects_are_independent_of_chunk_boundaries(monkeypatch):
    monkeypatch.setattr(batching, "MAX_OBJECT_BATCH_VALUES", 1000)
    monkeypatch.setattr(batching, "MIN_BATCH_OBJECTS", 4)
    sizes = np.repeat([10, 5000, 10], [150, 30, 100])
    objects = pa.StructArray.from_arrays([np.arange(len(sizes)), sizes], ["id", "_mixclust_rows"])
    for step in (1, 7, 256):
        lengths = []
        batcher = batching.Batcher(lambda chunks, lengths=lengths: lengths.append(sum(map(len, chunks))), 500, 500)
        for start in range(0, len(objects), step):
            batcher.add(objects.slice(start, step))
        batcher.flush()
        assert lengths == [99, 58, 16, 63, 44]
