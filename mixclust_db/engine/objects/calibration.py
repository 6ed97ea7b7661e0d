"""Calibrate a featurizer on a uniform sample of objects, in which every object has the same weight.

Calibration fixes each column's statistics, cut points, categories and transform, and detects key columns.
`feature_weights` then weights the features.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixclust_db.engine.batches import CategoryLookup
from mixclust_db.engine.objects.feature_extraction import MAX_CUTS
from mixclust_db.engine.objects.feature_weights import ColumnSampleStatistics, assign_feature_weights
from mixclust_db.engine.objects.featurizer import ColumnFeaturizer, ObjectFeaturizer, ObjectStatistic
from mixclust_db.engine.objects.item_calibration import (
    MAX_TOTAL_CHARACTERS,
    find_repeated_item_columns,
    fit_item_embedding,
)
from mixclust_db.engine.objects.object_rows import ObjectRows
from mixclust_db.engine.objects.reference_date import MAX_OUTLIER_SHARE
from mixclust_db.engine.preprocessing.asinh_transform import HEAVY_KURTOSIS, compute_asinh_scale
from mixclust_db.engine.preprocessing.column_selection import FEW_ROWS, MAX_COUNTER_SPACING
from mixclust_db.engine.privacy.row_counts import choose_min_row_count
from mixclust_db.engine.schema import Column, ColumnReason, FeatureSchema
from mixclust_db.engine.utils.arrays import (
    BoolArray,
    Float64Array,
    HashArray,
    Int64Array,
    divide_or_zero,
    expand_run_indices,
    find_run_offsets,
)
from mixclust_db.engine.utils.statistics import compute_pooled_quantile
from mixclust_db.engine.utils.threads import map_in_parallel

# Limits on the number of features. Empirical: they trade detail against the time and memory of a fit.
MIN_CATEGORIES, MAX_CATEGORIES = 16, 128  # Per column.
TOTAL_CUT_BUDGET, TOTAL_CATEGORY_BUDGET = 16_384, 512  # Over all columns.
# Empirical: a categorical column is a key if more than this share of its values occurs in only one object each.
MAX_EXCLUSIVE_SHARE = 0.9
# Empirical: a column whose listed categories cover less than this share of its values is embedded as items.
MIN_KNOWN_SHARE = 0.9
# Empirical: up to this ratio, values of the rarer sign are refunds. Above it, totals near 0 are sums that cancel.
MAX_OPPOSITE_SIGN_RATIO = 0.15
SORT_COST_PER_VALUE = 10  # An estimate for scheduling, relative to reading a value.


@dataclass(frozen=True)
class ObjectSample:
    """A uniform sample of a source's objects."""

    object_rows: ObjectRows
    schema: FeatureSchema  # Of the source columns.
    lookup_categories: CategoryLookup
    sampled_share: float  # Of all objects.

    @property
    def min_object_count(self) -> int:
        """The fewest objects that must have a value for the featurizer to store it."""
        return choose_min_row_count(len(self.object_rows) / self.sampled_share)


class Histogram:
    """The distribution of one dimension over the sampled objects.

    Attributes:
        values: The distinct values, in ascending order.
        shares: Each value's share of an object's rows, averaged over the objects.
        example_rows: A row that holds each value.
        is_exclusive: Whether each value occurs in only one object.
        n_rows: The number of rows that have a value.
        n_objects: The number of objects that have a value.
    """

    def __init__(self, values: Float64Array | HashArray, is_present: BoolArray, object_indices: Int64Array) -> None:
        rows = np.flatnonzero(is_present)
        rows = rows[np.argsort(values[rows])]
        sorted_values, objects = values[rows], object_indices[rows]
        offsets = find_run_offsets(sorted_values)[: len(rows) + 1]  # Without rows there is no run.
        starts = offsets[:-1]
        # Fixed-point weights make the sums independent of the row order.
        row_counts = np.bincount(objects)
        weights = np.add.reduceat(2**40 // row_counts[objects], starts)
        self.n_objects = int(np.count_nonzero(row_counts))
        self._objects, self._offsets = objects, offsets
        self.values: NDArray[Any] = sorted_values[starts]
        self.shares = divide_or_zero(weights, weights.sum())
        self.example_rows, self.n_rows = rows[starts], len(rows)
        self.is_exclusive: BoolArray = np.minimum.reduceat(objects, starts) == np.maximum.reduceat(objects, starts)

    def __len__(self) -> int:
        return len(self.values)

    def has_objects(self, start: int, stop: int, min_count: int) -> bool:
        """Return whether at least `min_count` objects have one of `values[start:stop]`."""
        objects = self._objects[self._offsets[start] : self._offsets[stop]]
        # The first rows usually suffice.
        return any(len(np.unique(part)) >= min_count for part in (objects[: 16 * min_count], objects))

    @property
    def mode_share(self) -> float:
        """The share of the most common value, or 1 if there is none."""
        return self.shares.max(initial=0) or 1.0


class _ColumnCalibration(NamedTuple):
    featurizer: ColumnFeaturizer
    statistics: ColumnSampleStatistics
    key_reason: ColumnReason | None = None  # Why the column is a key, if it is one.


def calibrate_featurizer(
    sample: ObjectSample, totals: Collection[str], as_of: Mapping[str, float], is_scaled: bool, embeds_items: bool
) -> ObjectFeaturizer:
    """Return the featurizer for the source of `sample`. A column of weight 0 gets features that affect no label.

    Args:
        sample: The sampled objects.
        totals: The names of the columns whose sum is a feature.
        as_of: The reference date of each date column, in seconds since 1970.
        is_scaled: The option `scale`.
        embeds_items: Whether a categorical column with many values may get "items" instead of "mix" and "shares".
    """
    schema, object_rows = sample.schema, sample.object_rows
    n_cuts = int(np.clip(TOTAL_CUT_BUDGET // max(len(schema.numeric), 1), 1, MAX_CUTS))
    n_categories = int(
        np.clip(TOTAL_CATEGORY_BUDGET // max(len(schema.categorical), 1), MIN_CATEGORIES, MAX_CATEGORIES)
    )
    object_indices = expand_run_indices(object_rows.offsets)

    def calibrate_column(column: Column) -> _ColumnCalibration:
        if column.role == "categorical":
            hashes = object_rows.category_hashes[schema.get_position(column)]
            return _calibrate_categorical(column, Histogram(hashes, hashes != 0, object_indices), n_categories, sample)
        dimensions = object_rows.numbers[schema.get_slice(column)]
        histograms = [Histogram(values, values == values, object_indices) for values in dimensions]
        if 0 < max((histogram.n_objects for histogram in histograms), default=0) < sample.min_object_count:
            ignored = _create_ignored_featurizer(column, ColumnReason.FEW_VALUES)
            return _ColumnCalibration(ignored, ColumnSampleStatistics(1.0))
        has_total, min_count = column.name in totals, sample.min_object_count
        calibration = _calibrate_numeric(column, histograms, n_cuts, has_total, as_of.get(column.name), min_count)
        if column.is_integer and column.name not in totals:
            return calibration._replace(key_reason=_detect_serial_number(histograms[0], sample.sampled_share))
        return calibration

    used_columns = [c for c in (*schema.numeric, *schema.categorical) if c.reason != ColumnReason.EVENT_ID]
    results = map_in_parallel(calibrate_column, used_columns, SORT_COST_PER_VALUE * len(object_indices))
    calibrations = {result.featurizer.column.name: result for result in results}
    statistics = {name: result.statistics for name, result in calibrations.items()}
    key_reasons = {name: result.key_reason for name, result in calibrations.items() if result.key_reason}

    # Among few objects, values are exclusive by chance, so keys are kept if no other column varies.
    varying_names = {name for name in statistics if statistics[name].mode_share < 1}
    if len(object_rows) < FEW_ROWS and varying_names <= key_reasons.keys():
        key_reasons = {}
    columns = []
    for column in schema.columns:
        if column.name in key_reasons and not column.is_forced:
            columns.append(_create_ignored_featurizer(column, key_reasons[column.name]))
        elif column.name in calibrations:
            columns.append(calibrations[column.name].featurizer)
        else:
            columns.append(ColumnFeaturizer(replace(column, role="ignored")))
    if embeds_items:
        columns = _embed_item_columns(columns, statistics, sample)
    featurizer = ObjectFeaturizer(tuple(columns), count_weight=1.0, is_scaled=is_scaled)
    return assign_feature_weights(featurizer, object_rows, schema, statistics)


def _embed_item_columns(
    columns: list[ColumnFeaturizer], statistics: Mapping[str, ColumnSampleStatistics], sample: ObjectSample
) -> list[ColumnFeaturizer]:
    """Return `columns` with an item embedding for each one that has many values, which form themes."""
    candidates = [
        featurizer.column
        for featurizer in columns
        if featurizer.values
        and featurizer.column.weight
        and statistics[featurizer.column.name].known_share < MIN_KNOWN_SHARE
    ]
    if not candidates:
        return columns
    positions = {column.name: sample.schema.get_position(column) for column in candidates}
    hashes = {name: sample.object_rows.category_hashes[position] for name, position in positions.items()}
    object_indices, replaced = expand_run_indices(sample.object_rows.offsets), {}
    lookups = {name: partial(sample.lookup_categories, position) for name, position in positions.items()}
    originals = find_repeated_item_columns(hashes, lookups)
    max_characters = MAX_TOTAL_CHARACTERS // (len(candidates) - len(originals))
    for column in candidates:
        if column.name not in originals and (
            result := fit_item_embedding(hashes[column.name], object_indices, lookups[column.name], max_characters)
        ):
            replaced[column.name] = ColumnFeaturizer(column, {"items": 1.0}, values=result[0], items=result[1])
    for column in candidates:
        if originals.get(column.name) in replaced:
            reason = ColumnReason.DUPLICATE.format(name=originals[column.name])
            replaced[column.name] = _create_ignored_featurizer(column, reason)
    return [replaced.get(featurizer.column.name, featurizer) for featurizer in columns]


def _create_ignored_featurizer(column: Column, reason: str) -> ColumnFeaturizer:
    return ColumnFeaturizer(replace(column, role="ignored", reason=reason))


def _calibrate_numeric(
    column: Column, histograms: list[Histogram], n_cuts: int, has_total: bool, as_of: float | None, min_count: int
) -> _ColumnCalibration:
    """Calibrate a numeric column, given one histogram for each of its dimensions and `sample.min_object_count`."""
    if not histograms:
        return _ColumnCalibration(_create_ignored_featurizer(column, ColumnReason.EMPTY), ColumnSampleStatistics(1.0))
    cuts = _compute_cuts(histograms[0], n_cuts, min_count) if column.is_scaled and not column.is_vector else ()
    statistics: list[ObjectStatistic] = ["newest", "oldest"] if column.is_date else ["mean"]
    if not column.is_date and not column.is_vector:
        statistics += ["deviation", "below"] if cuts else ["deviation"]
    if has_total:
        statistics.append("total")
    featurizer = ColumnFeaturizer(
        column,
        statistic_weights=dict.fromkeys(statistics, 1.0),
        cuts=cuts if "below" in statistics else (),
        as_of=as_of,
        total_log_scale=_compute_total_log_scale(histograms[0], min_count) if has_total else 0.0,
    )
    if as_of is not None:  # If later dates are common, as with due dates, their negative ages are informative.
        later_share = histograms[0].shares[histograms[0].values > as_of].sum()
        featurizer = replace(featurizer, clamps_ages=bool(later_share <= MAX_OUTLIER_SHARE))

    # The dimensions of a vector share one gain, which replaces each one's own standard deviation.
    transforms = np.array(
        [
            _fit_transform(featurizer.convert_dates_to_ages(histogram.values), histogram, column, min_count)
            for histogram in histograms
        ]
    )
    deviation = float(np.sqrt(np.mean(transforms[:, 3] ** 2)))
    transforms[:, 3] = 1 / deviation if column.is_scaled and deviation > 1e-150 else 1.0
    return _ColumnCalibration(
        replace(featurizer, transform=tuple(transforms.ravel().tolist())),
        ColumnSampleStatistics(
            mode_share=min(histogram.mode_share for histogram in histograms),
            spread=float(transforms[0, 1] or deviation),
            cuts=cuts,
        ),
    )


def _compute_total_log_scale(histogram: Histogram, min_count: int) -> float:
    """Return half the geometric mean of the non-zero magnitudes, or 0 unless the values mostly have one sign.

    A total is a row count times a mean, so on a linear scale the spread of the largest totals hides all other groups.
    """
    minority, majority = sorted(histogram.shares[sign * histogram.values > 0].sum() for sign in (-1, 1))
    negative_stop, positive_start = (int(histogram.values.searchsorted(0, side)) for side in ("left", "right"))
    ranges = ((0, negative_stop), (positive_start, len(histogram)))
    if minority >= MAX_OPPOSITE_SIGN_RATIO * majority or not any(histogram.has_objects(*r, min_count) for r in ranges):
        return 0.0
    is_nonzero = histogram.values != 0
    log_magnitudes = np.log(np.abs(histogram.values[is_nonzero]))
    return float(np.exp(np.average(log_magnitudes, weights=histogram.shares[is_nonzero]))) / 2


def _compute_cuts(histogram: Histogram, n_cuts: int, min_count: int) -> tuple[float, ...]:
    """Return evenly spaced quantiles, each moved between two values so that rounding affects no row.

    Each cut is a mean over the weight of `min_count` objects, and has values of so many objects on both sides.
    """
    if len(histogram) < 2:
        return ()
    probabilities = np.arange(1, n_cuts + 1) / (n_cuts + 1) - 1e-9
    indices = np.unique(np.minimum(np.searchsorted(np.cumsum(histogram.shares), probabilities), len(histogram) - 2))
    while len(indices) and not histogram.has_objects(0, indices[0] + 1, min_count):
        indices = indices[1:]
    while len(indices) and not histogram.has_objects(indices[-1] + 1, len(histogram), min_count):
        indices = indices[:-1]
    # A width of an irrational number of objects keeps a mean of integers from being an integer.
    boundaries, pooled_share = np.cumsum(histogram.shares)[indices], min_count * math.pi / 3 / histogram.n_objects
    return tuple(compute_pooled_quantile(histogram.values, histogram.shares, p, pooled_share) for p in boundaries)


def _fit_transform(
    values: Float64Array, histogram: Histogram, column: Column, min_count: int
) -> tuple[float, float, float, float]:
    """Return the median, asinh scale and shift for `standardize_values`, and the resulting standard deviation."""
    if not len(values) or not column.is_scaled:
        return 0.0, 0.0, 0.0, 0.0
    shares, pooled_share = histogram.shares, min_count / histogram.n_objects  # The featurizer stores the median.
    median, asinh_scale = compute_pooled_quantile(values, shares, 0.5, pooled_share), 0.0
    transformed = values - median
    centred = transformed - np.sum(shares * transformed)
    z_sq = divide_or_zero(centred * centred, np.sum(shares * centred * centred))
    if column.width == 1 and np.sum(shares * z_sq * z_sq) > HEAVY_KURTOSIS:
        asinh_scale = compute_asinh_scale(transformed, shares, pooled_share)
        transformed = np.arcsinh(transformed / asinh_scale)
    shift = float(np.sum(shares * transformed))
    return median, asinh_scale, shift, float(np.sqrt(np.sum(shares * (transformed - shift) ** 2)))


def _detect_serial_number(histogram: Histogram, sampled_share: float) -> ColumnReason | None:
    """Return a key reason if no two objects share a value and the integers are nearly consecutive."""
    if len(histogram) < FEW_ROWS or not histogram.is_exclusive.all():
        return None
    if histogram.values[-1] - histogram.values[0] > MAX_COUNTER_SPACING * len(histogram) / sampled_share:
        return None
    return ColumnReason.ROW_COUNTER if len(histogram) == histogram.n_rows else ColumnReason.UNIQUE_TO_OBJECT


def _calibrate_categorical(
    column: Column, histogram: Histogram, n_categories: int, sample: ObjectSample
) -> _ColumnCalibration:
    """Calibrate a categorical column, keeping up to `n_categories` common values that enough objects have."""
    most_common = np.argsort(-histogram.shares, kind="stable")[:n_categories]
    is_shared = [histogram.has_objects(index, index + 1, sample.min_object_count) for index in most_common]
    most_common = most_common[np.array(is_shared, np.bool_)]
    categories = sample.lookup_categories(sample.schema.get_position(column), histogram.example_rows[most_common])
    values = tuple(value for _, value in sorted(zip(-histogram.shares[most_common], categories, strict=True)))
    if values:
        featurizer = ColumnFeaturizer(column, statistic_weights={"mix": 1.0, "shares": 0.0}, values=values)
    else:
        reason = ColumnReason.MOSTLY_RARE_VALUES if len(histogram) else ColumnReason.EMPTY
        featurizer = _create_ignored_featurizer(column, reason)
    statistics = ColumnSampleStatistics(histogram.mode_share, known_share=float(histogram.shares[most_common].sum()))
    is_key = len(histogram) > 1 and histogram.shares[histogram.is_exclusive].sum() > MAX_EXCLUSIVE_SHARE
    return _ColumnCalibration(featurizer, statistics, ColumnReason.UNIQUE_TO_OBJECT if is_key else None)
