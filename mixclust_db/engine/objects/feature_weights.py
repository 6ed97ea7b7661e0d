"""Weight the features of objects by how informative their source columns are.

The scaler gives every feature the same variance, which would inflate uninformative ones. So a column gets less
weight if it is nearly constant, has mostly rare values, resembles another column, or differs between objects only
as much as sampling noise explains.

The constants are empirical, unless a comment derives them. A block is a (width, n_objects) array of one feature.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.objects.feature_extraction import MAX_CUTS, FeatureExtractor
from mixclust_db.engine.objects.featurizer import ColumnFeaturizer, ObjectFeaturizer, ObjectStatistic
from mixclust_db.engine.objects.object_rows import ObjectRows
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT
from mixclust_db.engine.schema import ColumnReason, FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, compute_offsets, divide_or_zero

# Weights relative to a numeric column: of a categorical column, of a date's "oldest", and of the row count.
CATEGORY_WEIGHT, OLDEST_WEIGHT, COUNT_WEIGHT = 0.7, 0.5, 1.5
# The shares of a numeric column's weight for "deviation" and, at least, for "mean". "below" has the remainder.
DEVIATION_SHARE, MIN_MEAN_SHARE = 0.1, 0.1

# Each factor of a column's weight rises from 0 to 1, and saturates at these values:
NON_MODE_SATURATION = 0.25  # the share of its values that differ from the mode,
KNOWN_SATURATION = 0.5  # the share of its values that are not rare,
SIGNAL_SATURATION = 0.4  # the share of its variance between objects that sampling noise does not explain,
COUNT_CORRELATION_SATURATION = 0.1  # and its squared correlation with the row count, which also rules out noise.
MIN_SIGNAL_FACTOR = 0.04
MAX_REPORTED_WEIGHT = 0.6  # A lower weight gets a reason in `features`.

SIMILARITY_POWER = 3  # Columns share their weight by this power of their similarity, so only close ones do.
DUPLICATE_SIMILARITY = 0.9995
SIMILARITY_BATCH_SIZE = 64  # Columns per matrix product, which bounds its memory.
# Comparing all pairs of features is quadratic, so a wide table uses fewer objects. The budget is in multiplications.
COMPARISON_BUDGET, MIN_COMPARED_OBJECTS = 1e10, 128
MIN_OBJECTS = 8  # Among fewer objects, columns agree by chance.
ROUNDING_TOLERANCE = 1e-9

# A column gets "shape" if the objects' values overlap up to this concentration, the median object has enough rows to
# show a shape, and two groups explain this share of its variance. They explain 2/π of a normal distribution's, and 3/4
# of a uniform one's.
MAX_SHAPE_CONCENTRATION, MIN_SHAPE_ROWS, MIN_SHAPE_BIMODALITY = 0.06, 20, 0.78
MIN_SHAPE_OBJECTS = 30
SHAPE_WEIGHT = 2.0

type ColumnFeatures = Mapping[ObjectStatistic, Float64Array]  # The block of each statistic of one source column.


class ColumnSampleStatistics(NamedTuple):
    """Statistics of a source column over the sampled rows."""

    mode_share: float  # The share of the most common value.
    known_share: float = 1.0  # Of a categorical column: the share of the values that are not rare.
    spread: float = 0.0  # Of a numeric column: a typical difference between values.
    cuts: tuple[float, ...] = ()  # Of a numeric column: its quantiles.


def assign_feature_weights(
    featurizer: ObjectFeaturizer,
    object_rows: ObjectRows,
    source_schema: FeatureSchema,
    statistics: Mapping[str, ColumnSampleStatistics],
) -> ObjectFeaturizer:
    """Return `featurizer` with a weight for each feature. An unscaled featurizer is returned unchanged.

    Args:
        featurizer: The calibrated featurizer.
        object_rows: The sampled objects.
        source_schema: The columns of `object_rows`.
        statistics: The statistics of each used source column, by name.
    """
    if not featurizer.is_scaled:
        return featurizer
    n_objects = max(MIN_COMPARED_OBJECTS, int(COMPARISON_BUDGET / featurizer.schema.n_dimensions**2))
    sample = object_rows.take_first(n_objects)
    row_counts = sample.sizes
    features = _extract_sample_features(featurizer, statistics, sample, source_schema)
    used = {name: column for name, column in featurizer.by_name.items() if column.statistic_weights}
    weighted_names = [name for name in used if used[name].column.weight]
    distributions = {
        name: _subtract_means(features[name][statistic])
        for name in weighted_names
        for statistic in used[name].statistic_weights.keys() & {"below", "mix"}
    }
    similar_counts, duplicates = _find_similar_columns(distributions)
    count_dependence = {name: _measure_count_dependence(features[name], row_counts, len(features)) for name in features}

    def assign_column_weights(name: str) -> ColumnFeaturizer:
        weight, reason = _compute_column_weight(statistics[name], features[name], row_counts, count_dependence[name])
        if name in duplicates:
            weight, reason = 0.0, ColumnReason.DUPLICATE.format(name=duplicates[name])
        original = used[name]
        weights = _split_weight(original, features[name], statistics[name], weight / similar_counts.get(name, 1.0))
        rounded = {statistic: _round_weight(weights[statistic]) for statistic in original.statistic_weights}
        if weight and _has_shape_groups(features[name], row_counts):
            rounded["shape"], reason = SHAPE_WEIGHT, None
        column = replace(original.column, reason=reason or original.column.reason)
        return replace(original, column=column, statistic_weights=rounded)

    columns = (assign_column_weights(name) if name in used else column for name, column in featurizer.by_name.items())
    max_dependence = max((count_dependence[name] for name in weighted_names), default=0.0)
    count_weight = _round_weight(_compute_count_weight(row_counts, max_dependence))
    return replace(featurizer, columns=tuple(columns), count_weight=count_weight)


def _extract_sample_features(
    featurizer: ObjectFeaturizer,
    statistics: Mapping[str, ColumnSampleStatistics],
    object_rows: ObjectRows,
    source_schema: FeatureSchema,
) -> dict[str, ColumnFeatures]:
    """Return the features of each used column. Dates get "below" for their weight, and numbers may get "shape"."""
    columns, has_shapes = dict(featurizer.by_name), np.median(object_rows.sizes) >= MIN_SHAPE_ROWS
    for name, column in columns.items():
        if column.statistic_weights and (cuts := statistics[name].cuts):
            weights: dict[ObjectStatistic, float] = {**column.statistic_weights, "below": 0.0}
            if has_shapes and "mean" in weights and len(cuts) == MAX_CUTS:
                weights["shape"] = 0.0
            columns[name] = replace(column, cuts=cuts, statistic_weights=weights)
    extended = replace(featurizer, columns=tuple(columns.values()))
    features = FeatureExtractor(extended, source_schema).extract_features(object_rows)
    return {
        name: {statistic: features[dimensions] for statistic, dimensions in slices.items()}
        for name, slices in extended.slices.items()
        if slices
    }


def _compute_column_weight(
    statistics: ColumnSampleStatistics, features: ColumnFeatures, row_counts: Int64Array, count_dependence: float
) -> tuple[float, str | None]:
    """Return a column's weight regardless of other columns, and the main reason if the weight is low."""
    shares = features.get("below", features.get("shares"))
    if shares is None:
        return 1.0, None
    signal = _scale_to_unit_interval(_measure_signal(shares, row_counts), SIGNAL_SATURATION)
    factors = {
        ColumnReason.NEARLY_CONSTANT: _scale_to_unit_interval(1 - statistics.mode_share, NON_MODE_SATURATION),
        ColumnReason.MOSTLY_RARE_VALUES: _scale_to_unit_interval(statistics.known_share, KNOWN_SATURATION) ** 2,
        ColumnReason.RANDOM_VARIATION: max(MIN_SIGNAL_FACTOR, count_dependence, signal),
    }
    weight, main_reason = math.prod(factors.values()), min(factors, key=factors.__getitem__)
    return weight, f"{main_reason}, so it weighs less" if 0 < weight < MAX_REPORTED_WEIGHT else None


def _measure_signal(shares: Float64Array, row_counts: Int64Array) -> float:
    """Return, from 0 to 1, how much the objects differ from random samples of a single distribution.

    A share p of n random rows has the estimated variance p(1 - p) / (n - 1). A much lower variance is a signal too.
    """
    has_several_rows = (row_counts > 1) & (shares[0] == shares[0])
    if np.count_nonzero(has_several_rows) < MIN_OBJECTS:
        return 1.0
    shares, row_counts = shares[:, has_several_rows], row_counts[has_several_rows]
    observed = _compute_total_variance(shares)
    expected = float(np.mean(np.sum(shares * (1 - shares), axis=0) / (row_counts - 1)))
    return 1 - float(divide_or_zero(min(observed, expected), max(observed, expected)))


def _measure_count_dependence(features: ColumnFeatures, row_counts: Int64Array, n_columns: int) -> float:
    """Return, from 0 to 1, how strongly a column's distribution correlates with the logarithm of the row count."""
    shares = features.get("below", features.get("shares"))
    if shares is None:
        return 0.0
    log_counts, shares = _subtract_means(np.log(row_counts[None] * 1.0))[0], _subtract_means(shares)
    covariance = _compute_inner_products(shares, log_counts[None])[:, 0]
    correlation_sq = divide_or_zero(covariance**2, (shares**2).sum(axis=1) * (log_counts**2).sum())
    # The largest of m squared standard normal values is about 2 log(2m).
    max_by_chance = 2 * math.log(2 * n_columns * len(shares)) / len(row_counts)
    return _scale_to_unit_interval(correlation_sq.max() - max_by_chance, COUNT_CORRELATION_SATURATION)


def _measure_concentration(below: Float64Array) -> float:
    """Return, from 0 to 1, the share of the variance of the rows' indicators for `below` that is between objects."""
    mean_shares = _compute_means(below)
    return float(divide_or_zero(_compute_total_variance(below), np.sum(mean_shares * (1 - mean_shares))))


def _has_shape_groups(features: ColumnFeatures, row_counts: Int64Array) -> bool:
    """Return whether the objects' values overlap, and yet their shapes form groups that the row count does not."""
    if "shape" not in features or _measure_concentration(features["below"]) > MAX_SHAPE_CONCENTRATION:
        return False
    has_shape = np.isfinite(features["shape"][0])
    if np.count_nonzero(has_shape) < MIN_SHAPE_OBJECTS:
        return False
    # The range grows with the row count, so remove the linear effect of its logarithm.
    shapes, log_counts = _subtract_means(np.vstack([features["shape"][0], np.log(row_counts)])[:, has_shape])
    slope = divide_or_zero(np.sum(shapes * log_counts), np.sum(log_counts**2) + ROUNDING_TOLERANCE)
    shapes = np.sort(shapes - slope * log_counts)
    sizes = np.arange(1, len(shapes))
    between = np.cumsum(shapes)[:-1] ** 2 * len(shapes) / (sizes * sizes[::-1])  # For a split after each object.
    return bool(between.max() > MIN_SHAPE_BIMODALITY * np.sum(shapes**2) + ROUNDING_TOLERANCE)


def _compute_count_weight(row_counts: Int64Array, count_dependence: float) -> float:
    """Return the weight of the row count, which is full if it is overdispersed and a column depends on it."""
    overdispersion = 1 - row_counts.mean() / row_counts.var() if row_counts.var() else 0.0  # 0 for Poisson counts.
    signal = _scale_to_unit_interval(overdispersion, SIGNAL_SATURATION)
    return COUNT_WEIGHT * max(MIN_SIGNAL_FACTOR, signal * count_dependence)


def _split_weight(
    featurizer: ColumnFeaturizer, features: ColumnFeatures, statistics: ColumnSampleStatistics, weight: float
) -> dict[ObjectStatistic, float]:
    """Distribute a column's `weight` over its statistics. The scaler counts a feature of width w as √w columns."""
    if featurizer.items:  # The dimensions that are 0 for every item get no weight.
        is_used = featurizer.items.vectors.any(axis=0)
        return {"items": weight * math.sqrt(len(is_used)) / np.count_nonzero(is_used)}
    if "mix" in features:
        return {"mix": weight * CATEGORY_WEIGHT / math.sqrt(len(featurizer.values)), "shares": 0.0}
    if "newest" in features:
        # Both are in days. Within one cohort the first dates hardly differ, and scaling must not inflate them.
        newest_variance = _compute_total_variance(features["newest"])
        oldest_variance = _compute_total_variance(features["oldest"])
        variance_ratio = oldest_variance / newest_variance if oldest_variance < newest_variance else 1.0
        return {"newest": weight, "oldest": weight * OLDEST_WEIGHT * variance_ratio}
    if "below" not in features:
        return {"mean": 1.0, "deviation": DEVIATION_SHARE, "total": 1.0}
    # If each object's values are concentrated at one point, the mean describes it better than shares of 0 or 1 do.
    concentration = _measure_concentration(features["below"])
    below_share = (1 - MIN_MEAN_SHARE - DEVIATION_SHARE) * max(0.0, 1 - concentration**3 - ROUNDING_TOLERANCE)
    weights: dict[ObjectStatistic, float] = {
        "below": weight * below_share / math.sqrt(len(featurizer.cuts)),
        "mean": weight * (1 - DEVIATION_SHARE - below_share),
        "deviation": weight * DEVIATION_SHARE,
        "total": 1.0,
    }
    for statistic in features.keys() & {"mean", "deviation", "total"}:
        if 0 < math.sqrt(_compute_total_variance(features[statistic])) < ROUNDING_TOLERANCE * statistics.spread:
            weights[statistic] = 0.0  # Scaling would inflate rounding errors.
    return weights


def _find_similar_columns(distributions: Mapping[str, Float64Array]) -> tuple[dict[str, float], dict[str, str]]:
    """Compare the centred blocks `distributions` by their RV coefficient (Robert and Escoufier, 1976).

    Returns:
        The effective number of columns that are similar to each column, including itself; and for each duplicate,
        the earlier column that it repeats.
    """
    names = [name for name, block in distributions.items() if np.abs(block).max(initial=0) > ROUNDING_TOLERANCE]
    if len(names) < 2 or distributions[names[0]].shape[1] < MIN_OBJECTS:
        return {}, {}
    blocks = [distributions[name] for name in names]
    blocks = [block / np.linalg.norm(_compute_inner_products(block, block)) ** 0.5 for block in blocks]
    stacked, offsets = np.vstack(blocks), compute_offsets([len(block) for block in blocks])
    similar_counts, originals = np.zeros(len(names)), np.arange(len(names))
    for start in range(0, len(names), SIMILARITY_BATCH_SIZE):
        # The coefficient of two normalised blocks is the sum of the squared products of their dimensions.
        stop = min(start + SIMILARITY_BATCH_SIZE, len(names))
        products_sq = _compute_inner_products(stacked[offsets[start] : offsets[stop]], stacked[: offsets[stop]]) ** 2
        row_sums = np.add.reduceat(products_sq, offsets[start:stop] - offsets[start], axis=0)
        for j, similarities in enumerate(np.add.reduceat(row_sums, offsets[:stop], axis=1), start):
            to_earlier = similarities[:j] * (originals[:j] == np.arange(j))  # Without the duplicates.
            if to_earlier.max(initial=0) > DUPLICATE_SIMILARITY:
                originals[j] = to_earlier.argmax()
            else:
                similar_counts[:j] += to_earlier**SIMILARITY_POWER
                similar_counts[j] += 1 + (to_earlier**SIMILARITY_POWER).sum()
    duplicates = {name: names[j] for name, j in zip(names, originals, strict=True) if names[j] != name}
    return dict(zip(names, np.maximum(similar_counts, 1).tolist(), strict=True)), duplicates


def compute_typical_magnitude(values: Float64Array) -> float:
    """Return the geometric mean of the middle half of the non-zero magnitudes of `values`, one for each object.

    A model stores it, so it pools at least MIN_ROW_COUNT values, and is 0 if there are fewer.
    """
    magnitudes = np.sort(np.abs(values[np.abs(values) > 0]))
    trimmed_count = min(len(magnitudes) // 4, (len(magnitudes) - MIN_ROW_COUNT) // 2)
    if trimmed_count < 0:
        return 0.0
    return float(np.exp(np.log(magnitudes[trimmed_count : len(magnitudes) - trimmed_count]).mean()))


def _scale_to_unit_interval(value: float, saturation: float) -> float:
    return min(1.0, max(0.0, float(value) / saturation))


def _round_weight(weight: float) -> float:
    """Round to four digits, which removes summation errors that depend on the thread count."""
    return float(f"{weight:.4g}")


def _compute_means(block: Float64Array) -> Float64Array:
    """Return the mean of each dimension, over the objects that have a value."""
    return divide_or_zero(np.nansum(block, axis=1), np.count_nonzero(block == block, axis=1))


def _subtract_means(block: Float64Array) -> Float64Array:
    """Centre each dimension, and replace NaN with 0."""
    return np.nan_to_num(block - _compute_means(block)[:, None])


def _compute_total_variance(block: Float64Array) -> float:
    """Return the sum of the dimensions' variances, over the objects that have a value."""
    return float(divide_or_zero(np.sum(_subtract_means(block) ** 2), np.count_nonzero(block[0] == block[0])))


def _compute_inner_products(left: Float64Array, right: Float64Array) -> Float64Array:
    """Return `left @ right.T`. Only a large product uses BLAS, whose idle threads busy-wait on shared cores."""
    products: Float64Array = np.einsum("ij,kj->ik", left, right, optimize=left.size * len(right) > 3e7)
    return products
