"""Generalization: rounding the statistics that would otherwise be the values of a few rows."""

import math
from dataclasses import replace

import numpy as np

from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.leaf_sample import NO_ENTRY
from mixclust_db.engine.cftree.summary import ScanSummary
from mixclust_db.engine.methods.base import Clustering
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT
from mixclust_db.engine.schema import SECONDS_PER_DAY
from mixclust_db.engine.scoring.cost_model import CostModel
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, divide_or_zero
from mixclust_db.engine.utils.jit import inline_kernel, kernel

# The precision of a mean of too few values, in standard deviations. It is about the smallest difference that
# descriptions mention.
ROUNDING_STEP = 0.25


def find_sparse_means(row_counts: CF) -> BoolArray:
    """Return (k, d) where a cluster has too few values, although it has enough rows. `row_counts` has unit weights."""
    value_counts = row_counts.non_null_weight
    return (value_counts > 0) & (value_counts < MIN_ROW_COUNT) & (row_counts.n[:, None] >= MIN_ROW_COUNT)


def round_sparse_means(cf: CF, is_sparse: BoolArray, summary: ScanSummary) -> CF:
    """Return `cf` with the means `is_sparse` (m, d) rounded, and with the variance of that rounding."""
    if not is_sparse.any():
        return cf
    steps = ROUNDING_STEP * np.sqrt(summary.overall.variance[0])
    is_sparse = is_sparse & (steps > 0) & (cf.non_null_weight > 0)
    steps = 2 ** np.floor(np.log2(np.where(steps > 0, steps, 1.0)))  # A power of 2 keeps common integers exact.
    return cf._replace(
        mean=np.where(is_sparse, np.rint(cf.mean / steps) * steps, cf.mean),
        deviation_sq=np.where(is_sparse, cf.non_null_weight * steps**2 / 12, cf.deviation_sq),
    )


def round_sparse_centres(clustering: Clustering, is_sparse: BoolArray) -> Clustering:
    """Return `clustering` with the centres `is_sparse` (k, a) rounded, at most to the cluster's own deviation."""
    if not isinstance(clustering, CostModel) or not is_sparse.any():
        return clustering

    def round_centres(centres: Float64Array, precision: Float64Array) -> Float64Array:
        steps = 1 / np.sqrt(np.maximum(2 * precision, ROUNDING_STEP**-2))
        return np.where(is_sparse, np.rint(centres / steps) * steps, centres)

    centre = round_centres(clustering.centre, clustering.precision)
    residual_terms = clustering.residual_terms.copy()
    if clustering.parents.size:
        residual_terms[0] = round_centres(residual_terms[0], residual_terms[1])
    return replace(clustering, centre=centre, residual_terms=residual_terms)


def generalize_quantiles(summary: ScanSummary) -> Float64Array:
    """Return the quantiles (d, Q) of `summary`, in which only values that MIN_ROW_COUNT rows share are exact."""
    quantiles, value_counts = summary.quantiles.copy(), summary.row_counts.non_null_weight.sum(axis=0)
    max_tie_counts = np.full(quantiles.shape, np.inf)
    if summary.unweighted_leaves is not None and (sample := summary.leaf_sample):
        # One heavy row can fill many quantiles, so ties are counted in the sample, which may be simulated.
        draw_counts = np.bincount(sample.entries - NO_ENTRY, minlength=summary.leaves.size + 1)
        row_counts = divide_or_zero(np.append(0.0, summary.row_counts.n), draw_counts)[sample.entries - NO_ENTRY]
        for j, values in enumerate(sample.rows.numbers):
            order = np.argsort(values)
            starts, stops = (values[order].searchsorted(quantiles[j], side) for side in ("left", "right"))
            cumulative_counts = np.append(0.0, row_counts[order].cumsum())
            max_tie_counts[j] = np.rint(cumulative_counts[stops] - cumulative_counts[starts])
    _generalize_quantiles(quantiles, value_counts, max_tie_counts)
    return quantiles


@inline_kernel
def _round_to_precision(value: float, precision: float) -> float:
    """Round `value` to the largest of 1, 2 or 5 times a power of ten that is at most `precision`."""
    if not 1e-300 < precision < 1e300:
        return value
    step = math.pow(10.0, np.floor(math.log10(precision)))
    step *= 5 if precision >= 5 * step else 2 if precision >= 2 * step else 1
    rounded = np.rint(value / step) * step
    return value if abs(rounded - value) <= 1e-9 * step else float(rounded)


@kernel
def _generalize_quantiles(quantiles: Float64Array, value_counts: Float64Array, max_tie_counts: Float64Array) -> None:
    """Replace each row of `quantiles` (d, Q) by a piecewise linear function through knots.

    A value that enough rows share is a knot at both ends of its run. The other quantiles form blocks of at least
    MIN_ROW_COUNT rows. The median of a block is a knot, rounded to the distance that so many rows span.

    Args:
        quantiles: (d, Q) sorted along Q, and overwritten.
        value_counts: (d,) the number of rows that have a value.
        max_tie_counts: (d, Q) an upper bound on the number of rows that equal each quantile.
    """
    size = quantiles.shape[1]
    positions, knots, spans = np.empty(size + 2, np.int64), np.empty(size + 2), np.empty(size + 2)
    for j in range(len(quantiles)):
        values, rows_per_quantile = quantiles[j], value_counts[j] / size
        if values[0] == values[-1] or rows_per_quantile == 0:
            continue
        unit, is_whole, first, last = float(SECONDS_PER_DAY), True, values[0], values[-1]
        for value in values:
            unit = unit if np.rint(value / unit) * unit == value else 1.0
            is_whole &= np.rint(value) == value

        # 1. The knots, from index 1. `spans` is 0 for an exact knot, and otherwise the range of its block.
        count = start = block_start = 0
        while start < size:
            stop = start + 1
            while stop < size and values[stop] == values[start]:
                stop += 1
            tie_count = (stop - start - 1) * rows_per_quantile + 1
            if tie_count >= MIN_ROW_COUNT and max_tie_counts[j, start] >= MIN_ROW_COUNT:
                for position in (start, stop - 1):
                    count += 1
                    positions[count], knots[count], spans[count] = position, values[start], 0.0
                block_start = stop
            elif (stop - block_start) * rows_per_quantile >= MIN_ROW_COUNT - 1e-9:
                count += 1
                positions[count] = (block_start + stop - 1) // 2
                knots[count], spans[count] = values[positions[count]], last - first
                block_start = stop
            start = stop
        if count == 0:
            count, positions[1], knots[1], spans[1] = 1, size // 2, values[size // 2], last - first

        # 2. Rounding, by the lower slope beside a knot, so that a gap between groups of rows does not coarsen it.
        slope = 0.0
        for i in range(1, count + 1):
            if spans[i] > 0:
                slope = spans[i] / size if count == 1 else np.inf
                for other in (i - 1, i + 1):
                    if 1 <= other <= count:
                        candidate = (values[positions[other]] - knots[i]) / (positions[other] - positions[i])
                        slope = candidate if candidate < slope else slope
                knots[i] = unit * _round_to_precision(knots[i] / unit, slope * MIN_ROW_COUNT / rows_per_quantile / unit)

        # 3. The ends continue the outermost slope, but do not cross 0 if the values do not.
        low_slope = high_slope = slope
        if count > 1:
            low_slope = (knots[2] - knots[1]) / (positions[2] - positions[1])
            high_slope = (knots[count] - knots[count - 1]) / (positions[count] - positions[count - 1])
        positions[0], positions[count + 1] = -1, size
        knots[0] = knots[1] - low_slope * (positions[1] + 1)
        knots[count + 1] = knots[count] + high_slope * (size - positions[count])
        knots[0] = 0.0 if knots[0] < 0 <= first else knots[0]
        knots[count + 1] = 0.0 if last <= 0 < knots[count + 1] else knots[count + 1]
        for i in range(count + 1):
            for position in range(positions[i] + 1, positions[i + 1]):
                share = (position - positions[i]) / (positions[i + 1] - positions[i])
                value = knots[i] + share * (knots[i + 1] - knots[i])
                values[position] = np.rint(value / unit) * unit if is_whole else value
            if i < count:
                values[positions[i + 1]] = knots[i + 1]
        for position in range(1, size):
            values[position] = values[position - 1] if values[position] < values[position - 1] else values[position]
