"""Compute the features of a batch of objects in one kernel call. No result depends on the order of the rows.

In the shapes below, n is the number of objects.
"""

import math
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.objects.events import (
    DECAYED_STATISTICS,
    EVENT_STATISTICS,
    FIXED_POINT_ONE,
    compute_event_statistics,
)
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer, ObjectStatistic
from mixclust_db.engine.objects.items import embed_items
from mixclust_db.engine.objects.object_rows import ObjectRows
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.schema import SECONDS_PER_DAY, FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array, Int32Array, Int64Array
from mixclust_db.engine.utils.jit import inline_kernel, kernel

# The rows of the array `moments`, and the statistic that each one becomes.
N_MOMENTS = 5
MEAN, DEVIATION, TOTAL, MINIMUM, MAXIMUM = range(N_MOMENTS)
_MOMENT_STATISTICS: tuple[ObjectStatistic, ...] = ("mean", "deviation", "total", "oldest", "newest")
_FIRST_BELOW, _SHAPE, _N_CUTS = range(N_MOMENTS, N_MOMENTS + 3)  # The further columns of `numeric_outputs`.

MAX_CUTS = 7  # `_count_values` packs one counter per cut, and one for all values, into the 8 bytes of an integer.
TILE_SIZE = 120  # Objects per inner loop. Empirical: their features stay in the CPU cache until they are copied out.
_BYTE_MAX = np.uint64(255)


class _ExtractionPlan(NamedTuple):
    """The kernel's view of a featurizer. An output is a row index of the feature array, or -1 for none."""

    # (n_dimensions, N_MOMENTS + 3) the outputs of the moments, "below" and "shape", and the number of cuts
    numeric_outputs: Int64Array
    cuts: Float64Array  # (n_dimensions, MAX_CUTS)
    as_of: Float64Array  # (n_dimensions,) the reference date, or NaN if the dimension is no date
    categorical_outputs: Int64Array  # (n_categorical, 2) the first outputs of "shares" and of "mix"
    slot_offsets: Int64Array  # (n_categorical + 1,)


class FeatureExtractor:
    """Computes the features of `featurizer` for objects whose rows have the columns of `source_schema`."""

    def __init__(self, featurizer: ObjectFeaturizer, source_schema: FeatureSchema) -> None:
        self.featurizer, self._source_schema = featurizer, source_schema
        n_dimensions = source_schema.n_dimensions
        numeric_outputs = np.full((n_dimensions, _N_CUTS + 1), -1)
        cuts, as_of = np.zeros((n_dimensions, MAX_CUTS)), np.full(n_dimensions, np.nan)
        self._clamped_slices: list[slice] = []
        for column in source_schema.numeric:
            column_featurizer, slices = featurizer.by_name[column.name], featurizer.slices[column.name]
            dimensions = source_schema.get_slice(column)
            for index, statistic in enumerate((*_MOMENT_STATISTICS, "below", "shape")):
                if statistic in slices:
                    numeric_outputs[dimensions, index] = slices[statistic].start + np.arange(column.width)
            numeric_outputs[dimensions, _N_CUTS] = n_cuts = len(column_featurizer.cuts) if "below" in slices else 0
            cuts[dimensions, :n_cuts] = column_featurizer.cuts[:n_cuts]
            if column_featurizer.as_of is not None:
                as_of[dimensions] = column_featurizer.as_of
            if column_featurizer.clamps_ages:
                self._clamped_slices += slices.values()

        categorical_names = [column.name for column in source_schema.categorical]
        self._vocabulary = Vocabulary(tuple(featurizer.by_name[name].values for name in categorical_names))
        categorical_outputs = np.full((len(categorical_names), 2), -1)
        self._item_columns: list[tuple[int, Float64Array, slice]] = []  # The position, vectors and outputs of each.
        for position, name in enumerate(categorical_names):
            if items := featurizer.by_name[name].items:
                self._item_columns.append((position, items.vectors, featurizer.slices[name]["items"]))
            elif slices := featurizer.slices[name]:
                categorical_outputs[position] = slices["shares"].start, slices["mix"].start
        self._plan = _ExtractionPlan(numeric_outputs, cuts, as_of, categorical_outputs, self._vocabulary.offsets)

    def extract_features(
        self, object_rows: ObjectRows, out: Float64Array | None = None, start: int = 0
    ) -> Float64Array:
        """Return (n_features, n) the features of `object_rows`, or write them to `out` from column `start` on.

        An object without rows gets NaN. The features of columns that the source schema lacks are left uninitialised.
        """
        out = np.empty((self.featurizer.schema.n_dimensions, len(object_rows))) if out is None else out
        slots = self._vocabulary.lookup_slots(object_rows.category_hashes)
        _extract_features(object_rows.numbers, slots, object_rows.offsets, self._plan, out, start)
        objects, schema = slice(start, start + len(object_rows)), self.featurizer.schema
        for dimensions in self._clamped_slices:
            np.maximum(out[dimensions, objects], 0.0, out=out[dimensions, objects])
        for position, vectors, dimensions in self._item_columns:
            embedded = np.empty((vectors.shape[1], len(object_rows)))
            embed_items(slots[position], self._vocabulary.offsets[position], object_rows.offsets, vectors, embedded)
            out[dimensions, objects] = embedded
        if events := self.featurizer.events:
            statistics = compute_event_statistics(events, object_rows, self._source_schema)
            for statistic, feature in zip(events.statistic_weights, events.features, strict=True):
                if statistic not in DECAYED_STATISTICS:
                    out[schema.get_slice(feature), objects] = statistics[EVENT_STATISTICS.index(statistic)]
            self.featurizer.update_decayed_features(out[:, objects])
        return out


@kernel
def summarize_numeric(
    values: Float64Array, offsets: Int64Array, cuts: Float64Array, below: Float64Array, moments: Float64Array
) -> None:
    """Fill `moments` (N_MOMENTS, n), and `below` (n_cuts, n) with each object's share of values below each cut.

    Object i has `values[offsets[i]:offsets[i + 1]]`. The sums are in fixed point over the object's own range,
    because integer addition does not depend on the order.
    """
    n, values, offsets = len(offsets) - 1, values[offsets[0] : offsets[-1]], offsets - offsets[0]
    # Until the last loop, three rows of `moments` hold the count and the first two raw moments within [0, 1].
    count, first_moment, second_moment = moments[TOTAL], moments[MEAN], moments[DEVIATION]
    minimum, maximum = moments[MINIMUM], moments[MAXIMUM]
    _count_values(values, offsets, cuts, below, count, minimum, maximum)
    for i in range(n):
        low, span = minimum[i], maximum[i] - minimum[i]
        inverse_span, row_weight = 1 / span if span > 1e-300 else 0.0, FIXED_POINT_ONE / count[i]
        total = total_sq = np.int64(0)
        for row in range(np.uint64(offsets[i]), np.uint64(offsets[i + 1])):
            normalized = (values[row] - low) * inverse_span
            if normalized == normalized:
                total += np.int64(normalized * row_weight)
                total_sq += np.int64(normalized * normalized * row_weight)
        first_moment[i], second_moment[i] = total / FIXED_POINT_ONE, total_sq / FIXED_POINT_ONE
    # Divisions and square roots have separate loops, which vectorise over the objects.
    for j in range(len(cuts)):
        for i in range(n):
            below[j, i] /= count[i]
    for i in range(n):
        span = maximum[i] - minimum[i]
        variance = (second_moment[i] - first_moment[i] * first_moment[i]) * count[i] / (count[i] - 1)
        second_moment[i] = math.sqrt(variance) * span if count[i] > 1 else np.nan  # DEVIATION
        first_moment[i] = minimum[i] + first_moment[i] * span  # MEAN
        count[i] *= first_moment[i]  # TOTAL


@kernel
def _count_values(
    values: Float64Array,
    offsets: Int64Array,
    cuts: Float64Array,
    below: Float64Array,
    count: Float64Array,
    minimum: Float64Array,
    maximum: Float64Array,
) -> None:
    """Fill each object's `count` of values, its counts `below` each cut, and its `minimum` and `maximum` or NaN."""
    # Each value gets a one-byte flag for not being NaN and one for each cut, so that one addition counts them all.
    flags, padded_cuts = np.empty(len(values), np.uint64), np.full(MAX_CUTS, -np.inf)
    for j in range(len(cuts)):
        padded_cuts[j] = cuts[j]
    for row in range(len(values)):
        packed = np.uint64(values[row] == values[row])
        for j in range(MAX_CUTS):
            packed |= np.uint64(values[row] < padded_cuts[j]) << np.uint64(8 * j + 8)
        flags[row] = packed
    counts = np.empty(8, np.int64)
    for i in range(len(offsets) - 1):
        low, high, stop = np.inf, -np.inf, np.uint64(offsets[i + 1])
        for j in range(8):
            counts[j] = 0
        for start in range(np.uint64(offsets[i]), stop, _BYTE_MAX):  # Unpack before a byte can overflow.
            packed = np.uint64(0)
            for row in range(start, start + _BYTE_MAX if start + _BYTE_MAX < stop else stop):
                value = values[row]
                packed += flags[row]
                low = value if value < low else low
                high = value if value > high else high
            for j in range(8):
                counts[j] += np.int64(packed >> np.uint64(8 * j) & _BYTE_MAX)
        for j in range(len(cuts)):
            below[j, i] = counts[j + 1]
        count[i], minimum[i], maximum[i] = counts[0], low if counts[0] else np.nan, high if counts[0] else np.nan


@kernel
def summarize_categorical(
    slots: Int32Array, first_slot: int, offsets: Int64Array, shares: Float64Array, mix: Float64Array
) -> None:
    """Fill `shares` (n_known + 1, n) and `mix` (n_known, n) from the `slots` of one column's rows.

    The known categories have consecutive slots from `first_slot`, the next slot is any other category, and a negative
    one is a missing value. `mix` is the square root of each share among the known categories, so an unknown category
    favours no cluster.
    """
    n, n_known = len(offsets) - 1, len(mix)
    counts = np.zeros((n_known + 2, n), np.int32)  # Row 0 counts the missing values.
    for i in range(n):
        for row in range(np.uint64(offsets[i]), np.uint64(offsets[i + 1])):
            counts[np.uint32(slots[row] - first_slot + 1 if slots[row] >= 0 else 0), i] += 1
    for slot in range(n_known + 1):
        for i in range(n):
            shares[slot, i] = counts[slot + 1, i] / (offsets[i + 1] - offsets[i] - counts[0, i])
    for slot in range(n_known):
        for i in range(n):
            known_count = offsets[i + 1] - offsets[i] - counts[0, i] - counts[n_known + 1, i]
            mix[slot, i] = math.sqrt(counts[slot + 1, i] / known_count)


@inline_kernel
def _copy_prefix(source: Float64Array, target: Float64Array) -> None:
    """Fill `target` with the first values of `source`."""
    for i in range(len(target)):
        target[i] = source[i]


@kernel
def _extract_features(
    numbers: Float64Array,
    slots: Int32Array,
    offsets: Int64Array,
    plan: _ExtractionPlan,
    out: Float64Array,
    out_start: int,
) -> None:
    """Fill n columns of `out` from `numbers` (n_dimensions, n_rows), `slots` (n_categorical, n_rows) and `offsets`."""
    numeric_outputs, cuts, as_of, categorical_outputs, slot_offsets = plan
    moments, below = np.empty((N_MOMENTS, TILE_SIZE)), np.empty((MAX_CUTS, TILE_SIZE))
    n_slots = min(slot_offsets[-1], len(out))  # The slots of items have no shares.
    shares, mix = np.empty((n_slots, TILE_SIZE)), np.empty((n_slots, TILE_SIZE))
    for first_object in range(0, len(offsets) - 1, TILE_SIZE):
        tile_offsets = offsets[first_object : first_object + TILE_SIZE + 1]
        start = out_start + first_object
        stop = start + len(tile_offsets) - 1
        for j in range(len(numeric_outputs)):
            n_cuts = numeric_outputs[j, _N_CUTS]
            summarize_numeric(numbers[j], tile_offsets, cuts[j][:n_cuts], below, moments)
            for i in range(stop - start if numeric_outputs[j, _SHAPE] >= 0 else 0):
                span = moments[MAXIMUM, i] - moments[MINIMUM, i]
                out[numeric_outputs[j, _SHAPE], start + i] = moments[DEVIATION, i] / span if span > 0 else np.nan
            for moment in range(N_MOMENTS):
                if numeric_outputs[j, moment] >= 0:
                    for i in range(TILE_SIZE if as_of[j] == as_of[j] else 0):  # Convert dates to ages.
                        moments[moment, i] = (as_of[j] - moments[moment, i]) / SECONDS_PER_DAY
                    _copy_prefix(moments[moment], out[numeric_outputs[j, moment]][start:stop])
            for cut in range(n_cuts):
                _copy_prefix(below[cut], out[numeric_outputs[j, _FIRST_BELOW] + cut][start:stop])
        for j in range(len(categorical_outputs)):
            if categorical_outputs[j, 0] < 0:
                continue
            n_known = slot_offsets[j + 1] - slot_offsets[j] - 1
            summarize_categorical(slots[j], slot_offsets[j], tile_offsets, shares[: n_known + 1], mix[:n_known])
            for slot in range(n_known + 1):
                _copy_prefix(shares[slot], out[categorical_outputs[j, 0] + slot][start:stop])
            for slot in range(n_known):
                _copy_prefix(mix[slot], out[categorical_outputs[j, 1] + slot][start:stop])
        for i in range(len(tile_offsets) - 1):  # The last feature is the row count.
            row_count = tile_offsets[i + 1] - tile_offsets[i]
            out[len(out) - 1, start + i] = row_count if row_count > 0 else np.nan
