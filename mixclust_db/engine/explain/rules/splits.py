"""Find the split of a set of rows that lowers the Gini impurity most, as in CART (Breiman et al., 1984).

In the shapes below there are d variables, n rows and k classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.explain.rules.thresholds import list_round_values
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT
from mixclust_db.engine.schema import Unit
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int64Array

MAX_LISTED_CATEGORIES = 8  # In one split. It trades fidelity against the length of a condition.
BIN_COUNT = 64  # Empirical. The bins only select the variable; its threshold is then searched among all values.
# What a rounder threshold may lose: 0.002 of the sample's weight, which is about 0.1% of its rows, but from 3% to 15%
# of the split's gain. Empirical: it trades fidelity against digits.
ROUNDING_LOSS, MIN_LOSS_SHARE, MAX_LOSS_SHARE = 0.002, 0.03, 0.15
MISSING_DISCOUNT = 0.01  # On the gain of a variable with missing values, so that an equivalent one without is used.
MIN_STEP_RATIO = 0.1  # A threshold that loses nothing is round enough if its step is this share of the values' range.


class Domain(NamedTuple):
    """The values of a variable: numbers of `unit`, or with `category_count` the codes of categories.

    NaN is missing. The code `category_count` stands for all categories that a condition must not name.
    """

    unit: Unit
    category_count: int | None = None


@dataclass(frozen=True)
class Split:
    """Sends a row left if its value of `variable` is below `threshold`, or else if it is one of `categories`."""

    variable: int
    is_missing_left: bool
    threshold: float = -np.inf
    categories: tuple[int, ...] | None = None

    def is_left(self, values: Float64Array) -> BoolArray:
        """Return whether each of the variable's `values` goes left."""
        if self.categories is None:
            return ~(values >= self.threshold) if self.is_missing_left else values < self.threshold
        is_left = np.isnan(values) if self.is_missing_left else np.zeros(len(values), np.bool_)
        for code in self.categories:
            is_left |= values == code
        return is_left


class SplitFinder:
    """Searches the splits of any subset of the rows `values` (d, n), whose classes are `labels` (n,)."""

    def __init__(self, values: Float64Array, domains: Sequence[Domain], labels: Int64Array, class_count: int) -> None:
        self.values, self.labels, self.class_count, self._domains = values, labels, class_count, domains
        self._numeric = [index for index, domain in enumerate(domains) if domain.category_count is None]
        bins = _assign_bins(values[self._numeric], labels, class_count)
        self._bin_count = int(bins.max(initial=0)) + 1
        offsets = np.arange(len(self._numeric))[:, None] * self._bin_count
        self._cells = np.ascontiguousarray(((bins + offsets) * class_count + labels).T)

    def find_split(self, rows: Int64Array, weights: Float64Array) -> tuple[float, Split] | None:
        """Return the gain and the best split of `rows`, or None. Their `weights` are shares of the whole sample."""
        candidates = [
            self._split_categories(variable, domain.category_count, rows, weights)
            for variable, domain in enumerate(self._domains)
            if domain.category_count is not None
        ]
        if self._numeric:
            candidates.append(self._split_numbers(self._select_numeric_variable(rows, weights), rows, weights))
        min_gain = 1e-9 * weights.sum()  # Above the rounding error.
        return max((found for found in candidates if found and found[0] > min_gain), key=lambda x: x[0], default=None)

    def _select_numeric_variable(self, rows: Int64Array, weights: Float64Array) -> int:
        """Return the numeric variable that has the best split between two of its bins."""
        shape = (len(self._numeric), self._bin_count, self.class_count)
        sums = np.bincount(self._cells[rows].ravel(), weights.repeat(shape[0]), np.prod(shape)).reshape(shape)
        with_missing = sums.cumsum(axis=1)
        left = np.concatenate([with_missing, with_missing - sums[:, :1]], axis=1)
        gains = _compute_gains(np.moveaxis(left, 2, 0).reshape(shape[2], -1), with_missing[0, -1])
        best_gains = gains.reshape(shape[0], -1).max(axis=1) * (1 - MISSING_DISCOUNT * sums[:, 0].any(axis=1))
        # With the tolerance, the order of addition does not decide between equivalent variables.
        return self._numeric[int(np.argmax(best_gains >= best_gains.max() * (1 - 1e-9)))]

    def _split_numbers(self, variable: int, rows: Int64Array, weights: Float64Array) -> tuple[float, Split] | None:
        """Return the split of `variable` at the roundest threshold whose gain is near the maximum."""
        values = self.values[variable, rows]
        order = values.argsort()  # NaN sorts last.
        values = values[order]
        count = int(values.searchsorted(np.nan))
        if not count:
            return None
        classes, labels = _renumber_labels(self.labels[rows[order]], self.class_count)
        below = np.zeros((len(classes), len(rows) + 1))
        below[labels, np.arange(1, len(rows) + 1)] = weights[order]
        below.cumsum(axis=1, out=below)
        total, missing = below[:, -1], below[:, -1] - below[:, count]
        # The positions that separate distinct values. The first one separates only the missing values.
        sizes = np.append(0, np.flatnonzero(values[1:count] != values[: count - 1]) + 1)
        left = below.take(sizes, axis=1)
        gains = _compute_gains(left, total) * _is_large_enough(sizes, len(rows))
        is_missing_left = 2 * left.sum(axis=0) > total.sum()  # Without evidence, NULL goes with the majority.
        if count < len(rows):
            other_gains = _compute_gains(left + missing[:, None], total)
            other_gains *= _is_large_enough(sizes + len(rows) - count, len(rows))
            gains, is_missing_left = np.maximum(gains, other_gains), other_gains > gains
        best = int(gains.argmax())
        if best == 0:
            return float(gains[0]), Split(variable, is_missing_left=True)
        rounded = _round_threshold(values[sizes], gains, self._domains[variable].unit)
        if rounded is None:
            return None
        threshold, index = rounded
        return float(gains[index]), Split(variable, bool(is_missing_left[index]), threshold)

    def _split_categories(
        self, variable: int, category_count: int, rows: Int64Array, weights: Float64Array
    ) -> tuple[float, Split] | None:
        """Return the best split whose left side lists the categories that are most typical of one class."""
        codes = np.fmin(self.values[variable, rows], category_count + 1).astype(np.int64)  # Missing is the last code.
        shape = (category_count + 2, self.class_count)
        sums = np.bincount(codes * shape[1] + self.labels[rows], weights, np.prod(shape)).reshape(shape)
        counts, total = np.bincount(codes, minlength=shape[0]), sums.sum(axis=0)
        present = np.flatnonzero(counts[:category_count])
        category_weights = sums[present].sum(axis=1, keepdims=True)
        # The order by share is optimal for two classes. That by excess weight suits a list that is cut short.
        shares = sums[present] / category_weights
        scores = np.hstack([shares, -shares, (shares - total / total.sum()) * category_weights])
        orders = present[np.argsort(-scores, axis=0, kind="stable")[:MAX_LISTED_CATEGORIES]]
        # The axes are: missing values left or not, the length of the list from 0, and the order.
        left = np.zeros((2, len(orders) + 1, scores.shape[1], shape[1]))
        sizes = np.zeros(left.shape[:-1], np.int64)
        left[:, 1:], sizes[:, 1:] = sums[orders].cumsum(axis=0), counts[orders].cumsum(axis=0)
        left[1] += sums[-1]
        sizes[1] += counts[-1]
        gains = _compute_gains(left.reshape(-1, shape[1]).T, total) * _is_large_enough(sizes.ravel(), len(rows))
        best = int(np.argmax(gains >= gains.max() * (1 - 1e-9)))  # Of equal splits, the one with the shortest list.
        is_missing_left, length, order = np.unravel_index(best, sizes.shape)
        categories = tuple(sorted(orders[:length, order].tolist()))
        return float(gains[best]), Split(variable, bool(is_missing_left), categories=categories)


def _assign_bins(values: Float64Array, labels: Int64Array, class_count: int) -> Int64Array:
    """Return the bin of each of `values` (d, n), 0 if it is missing. Each class adds edges, however small it is."""
    probabilities = np.linspace(0, 1, max(BIN_COUNT // class_count, 2))
    edges_by_class = [np.empty((len(values), 0))]
    for label in np.flatnonzero(np.bincount(labels)):
        ordered = np.sort(values[:, labels == label], axis=1)
        last_indices = np.maximum((ordered == ordered).sum(axis=1, keepdims=True) - 1, 0)
        quantiles = np.take_along_axis(ordered, (last_indices * probabilities).astype(np.int64), axis=1)
        edges_by_class += [quantiles, np.nextafter(quantiles[:, -1:], np.inf)]
    bins = np.zeros(values.shape, np.int64)
    for index, edges in enumerate(np.hstack(edges_by_class)):
        distinct_edges = np.unique(edges[edges == edges])
        bins[index] = distinct_edges.searchsorted(values[index], side="right") * (values[index] == values[index])
    return bins


def _renumber_labels(labels: Int64Array, class_count: int) -> tuple[Int64Array, Int64Array]:
    """Return the classes that occur in `labels`, and each label as an index into them."""
    is_present = np.bincount(labels, minlength=class_count) > 0
    return np.flatnonzero(is_present), (is_present.cumsum() - 1)[labels]


def _compute_gains(left: Float64Array, total: Float64Array) -> Float64Array:
    """Return the decrease of weighted impurity for m splits, given the class weights `left` (k, m) and `total` (k,)."""
    weight, left_weight = total.sum(), left.sum(axis=0)
    excess = left - (total / weight)[:, None] * left_weight
    # The lower bound keeps the rounding error of an empty side from being magnified.
    size_product = np.maximum(left_weight * (weight - left_weight), 1e-12 * weight**2)
    gains: Float64Array = np.einsum("ij,ij->j", excess, excess) * weight / size_product
    return gains


def _is_large_enough(left_sizes: Int64Array, row_count: int) -> BoolArray:
    return (left_sizes >= MIN_ROW_COUNT) & (left_sizes <= row_count - MIN_ROW_COUNT)


def _round_threshold(distinct: Float64Array, gains: Float64Array, unit: Unit) -> tuple[float, int] | None:
    """Return a round threshold and the number of sorted `distinct` values below it, which indexes `gains`."""
    best = int(gains.argmax())
    low, high = distinct[best - 1 : best + 1].tolist()
    if np.isinf(low) and np.isinf(high):
        centre = 0.0
    else:
        centre = high if np.isinf(low) else low if np.isinf(high) else low / 2 + high / 2
    steps, thresholds = np.array(list_round_values(centre, unit)).T
    indices = np.asarray(distinct.searchsorted(thresholds))
    candidate_gains = np.append(gains, 0.0)[indices] * (indices > 0)
    if not candidate_gains.max() > 0:
        return None
    first_quartile, third_quartile = distinct[[len(distinct) // 4, 3 * len(distinct) // 4]].tolist()
    is_lossless = (indices == best) & (steps >= MIN_STEP_RATIO * (third_quartile - first_quartile))
    max_gain = candidate_gains.max()
    is_near = candidate_gains >= max_gain - np.clip(ROUNDING_LOSS, MIN_LOSS_SHARE * max_gain, MAX_LOSS_SHARE * max_gain)
    selected = int(np.argmax(is_lossless if is_lossless.any() else is_near))
    return float(thresholds[selected]), int(indices[selected])
