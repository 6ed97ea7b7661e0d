"""Statistics of single columns before clustering: variance, resolution, point masses and duplicates."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.cf import CF, ScaledCF
from mixclust_db.engine.cftree.summary import QUANTILE_SHARES
from mixclust_db.engine.preprocessing.column_selection import match_dimensions
from mixclust_db.engine.utils.arrays import (
    BoolArray,
    Float64Array,
    Int64Array,
    compute_weighted_quantiles,
    divide_or_zero,
)

N_QUANTILES = len(QUANTILE_SHARES)
MIN_RELATIVE_VARIANCE = 1e-9  # As a share of the column's variance. It keeps precisions finite.
ROUNDING_ERROR = 1e-6  # In standard deviations: a few times the error of a value that was stored as float32.
MIN_RELATIVE_STEP = 1e-9  # In standard deviations. Closer values are one value, computed in another order.
# The constants below are empirical.
MAX_DUPLICATE_DIFFERENCE = 2e-3  # In standard deviations. It admits a copy that was converted and rounded.
MAX_UNGRIDDED_ENTRIES = 10  # So few distinct rows are treated as clusters, not as points of a grid.
MIN_MASS_SHARE = 0.1  # A point mass holds at least this share of a column's values,
MIN_MASS_RATIO = 3  # and more than this many times the share of any other value,
MIN_MASS_COLUMN_STEPS = 5  # in a column with at least this many other values.


class PointMasses(NamedTuple):
    """The p dimensions in which many rows have the lowest value, such as a spend of 0."""

    dimensions: Int64Array  # (p,)
    limits: Float64Array  # (p,) a value below the limit belongs to the point mass
    shares: Float64Array  # (p,) of the column's values

    def append_indicators(self, entries: ScaledCF) -> ScaledCF:
        """Return `entries` with one more categorical column for each point mass: in the mass, and above it.

        The counts are exact for an entry of equal values. Otherwise, mean² / (mean² + variance) is a lower bound on
        the share above the mass (Cauchy-Schwarz), and these bounds are scaled to add up to the column's share.
        """
        if not len(self.dimensions):
            return entries
        cf = entries.cf
        weights, variance = cf.non_null_weight[:, self.dimensions], cf.variance[:, self.dimensions]
        excess_sq = np.maximum(cf.mean[:, self.dimensions] - self.limits, 0) ** 2
        above = divide_or_zero(excess_sq, excess_sq + variance)
        for _ in range(3 if variance.any() else 0):
            factor = divide_or_zero((1 - self.shares) * weights.sum(axis=0), (above * weights).sum(axis=0))
            above = np.minimum(above * np.maximum(factor, 1), 1)
        counts = np.stack([weights * (1 - above), weights * above], axis=2).reshape(len(entries), -1)
        return replace(
            entries,
            cf=cf._replace(counts=np.hstack([cf.counts, counts])),
            offsets=np.append(entries.offsets, entries.offsets[-1] + 2 * np.arange(1, len(self.dimensions) + 1)),
            categorical_weight=np.append(entries.categorical_weight, entries.numeric_weight[self.dimensions]),
        )


class ColumnStatistics:
    """Statistics of the a dimensions of m leaf entries."""

    def __init__(self, entries: ScaledCF) -> None:
        self.entries = entries
        self.overall = entries.sum_by_group(np.zeros(len(entries), np.int64), 1)
        self.total_weight = float(self.overall.n[0])
        variance = self.overall.cf.variance[0]
        self.variance: Float64Array = np.where(variance > 0, variance, 1.0)

    @cached_property
    def quantiles(self) -> Float64Array:
        """(a, N_QUANTILES) the quantiles of the rows, or of the entries' means if those are not known."""
        if self.entries.quantiles is not None:
            return self.entries.quantiles
        columns = zip(self.entries.cf.mean.T, self.entries.cf.non_null_weight.T, strict=True)
        quantiles = [compute_weighted_quantiles(means, weights, QUANTILE_SHARES) for means, weights in columns]
        return np.reshape(quantiles, (-1, N_QUANTILES))

    @cached_property
    def _sorted_steps(self) -> Float64Array:
        steps = np.diff(self.quantiles, axis=1)
        return np.sort(steps * (steps > MIN_RELATIVE_STEP * np.sqrt(self.variance)[:, None]), axis=1)

    @cached_property
    def _step_counts(self) -> Int64Array:
        return np.asarray(np.count_nonzero(self._sorted_steps, axis=1))

    @cached_property
    def median_step(self) -> Float64Array:
        """(a,) the median difference between adjacent distinct quantiles."""
        return self._sorted_steps[np.arange(len(self.quantiles)), -1 - self._step_counts // 2]

    @cached_property
    def min_variance(self) -> Float64Array:
        """(a,) the variance of the rounding error of a discrete dimension, step² / 12; otherwise almost 0."""
        is_discrete = self._step_counts < min(N_QUANTILES, self.total_weight) / 2
        is_grid = is_discrete & (len(self.entries) > MAX_UNGRIDDED_ENTRIES)
        return is_grid * self.median_step**2 / 12 + MIN_RELATIVE_VARIANCE * self.variance

    @cached_property
    def has_frequent_value(self) -> BoolArray:
        """(a,) whether any value has the share of a point mass."""
        count = int(MIN_MASS_SHARE * N_QUANTILES)
        return np.asarray((self.quantiles[:, count:] == self.quantiles[:, :-count]).any(axis=1))

    @cached_property
    def point_masses(self) -> PointMasses:
        """The point masses. A few lower values, such as refunds below a spend of 0, count as a part of one."""
        dimensions, limits, shares = [], [], []
        # In the features of objects, equal values come from small row counts, and say nothing more about an object.
        is_candidate = self.has_frequent_value & (self._step_counts >= MIN_MASS_COLUMN_STEPS)
        for j in np.flatnonzero(is_candidate & (not self.entries.has_final_weights)):
            values, counts = np.unique(self.quantiles[j], return_counts=True)
            mode = int(counts.argmax())
            is_lowest = counts[:mode].sum() < MIN_MASS_SHARE * N_QUANTILES / 2
            if is_lowest and counts[mode] > MIN_MASS_RATIO * np.delete(counts, mode).max():
                dimensions.append(j)
                # A model stores the limit, so the gap is rounded, or it would reveal the next row's value.
                limits.append(values[mode] + ROUNDING_ERROR * 2 ** np.floor(np.log2(values[mode + 1] - values[mode])))
                shares.append(counts[: mode + 1].sum() / N_QUANTILES)
        return PointMasses(np.array(dimensions, np.int64), np.array(limits), np.array(shares))

    @cached_property
    def entries_with_indicators(self) -> ScaledCF:
        """The entries with the indicators of `point_masses` as their last categorical columns."""
        return self.point_masses.append_indicators(self.entries)


class Duplicates(NamedTuple):
    """The mapping from a dimensions to the u distinct ones among them."""

    originals: Int64Array  # (u,) the first dimension of each set of duplicates
    indices: Int64Array  # (a,) the index in `originals` of each dimension
    signs: Float64Array  # (a,) -1 for a negated duplicate

    @staticmethod
    def from_entries(entries: ScaledCF) -> Duplicates:
        """Compare the z-scores of `entries`, more strictly than for sharing a weight, since a copy is dropped."""
        z = entries.cf.mean
        first = np.arange(z.shape[1]) if entries.has_final_weights else match_dimensions(z, MAX_DUPLICATE_DIFFERENCE)
        signs = np.where(np.einsum("ij,ij->j", z, z[:, first]) < 0, -1.0, 1.0)
        originals, indices = np.unique(first, return_inverse=True)
        return Duplicates(originals, indices, signs)

    def merge(self, entries: ScaledCF) -> ScaledCF:
        """Return `entries` with one dimension for each set of duplicates, which has their total weight."""
        if len(self.originals) == len(self.indices):
            return entries
        cf = entries.cf
        non_null_weight, mean, deviation_sq = (array.take(self.originals, axis=1) for array in cf[1:4])
        return replace(
            entries,
            cf=CF(cf.n, non_null_weight, mean, deviation_sq, cf.counts),
            numeric_weight=np.bincount(self.indices, entries.numeric_weight).astype(np.float64),
            quantiles=None if entries.quantiles is None else entries.quantiles[self.originals],
        )
