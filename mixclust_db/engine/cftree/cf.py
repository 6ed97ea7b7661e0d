"""Clustering features (CFs): summaries of sets of rows that can be added to give the summary of their union.

BIRCH stores sums and sums of squares, which lose precision far from the origin. A `CF` stores the weight, mean and
squared deviations (BETULA: Lang and Schubert, 2020) in source units, plus a non-null weight for each dimension and a
count for each category. A `ScaledCF` is the same after feature scaling, as the methods use it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mixclust_db.engine.utils.arrays import (
    BoolArray,
    Float64Array,
    Int32Array,
    Int64Array,
    divide_or_zero,
    expand_run_indices,
)
from mixclust_db.engine.utils.jit import kernel
from mixclust_db.engine.utils.simd import add_powers
from mixclust_db.engine.utils.threads import run_in_parallel

# The squared length of a category's one-hot vector. It gives a balanced binary column a variance of 1, like a z-score.
ONE_HOT_SQ = 2.0

type Selection = NDArray[Any] | list[int] | slice  # Indices or a boolean mask.


class CF(NamedTuple):
    """m clustering features over d dimensions and V category slots."""

    n: Float64Array  # (m,) the total weight of the rows
    non_null_weight: Float64Array  # (m, d) the weight of the rows that have a value in the dimension
    mean: Float64Array  # (m, d), 0 where no row has a value
    deviation_sq: Float64Array  # (m, d) the weighted sum of squared deviations from the mean
    counts: Float64Array  # (m, V) the weight of the rows with each category

    @staticmethod
    def create_zeros(size: int, n_dimensions: int, n_slots: int) -> CF:
        """Return `size` empty CFs."""
        shape = (size, n_dimensions)
        return CF(np.zeros(size), np.zeros(shape), np.zeros(shape), np.zeros(shape), np.zeros((size, n_slots)))

    @staticmethod
    def from_rows(numbers: Float64Array, slots: Int32Array, weights: Float64Array, n_slots: int) -> CF:
        """Return one CF for each of n rows, given their `numbers` (d, n), `slots` (c, n) and `weights` (n,)."""
        cf = CF.create_zeros(len(weights), len(numbers), n_slots)
        cf.absorb_rows(numbers, slots, weights, np.arange(len(weights), dtype=np.int32))
        return cf

    @staticmethod
    def concatenate(parts: Sequence[CF]) -> CF:
        """Return the CFs of all `parts`, in order."""
        return CF(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    @property
    def size(self) -> int:
        return len(self.n)

    @property
    def variance(self) -> Float64Array:
        """(m, d) the population variance, 0 where no row has a value."""
        return divide_or_zero(self.deviation_sq, self.non_null_weight)

    def take(self, selection: Selection) -> CF:
        """Return the selected CFs."""
        return CF(*(array[selection] for array in self))

    def scale_weights(self, factors: Float64Array) -> CF:
        """Return the CFs with the weights of their rows multiplied by `factors` (m,)."""
        column = factors[:, None]
        return CF(
            n=self.n * factors,
            non_null_weight=self.non_null_weight * column,
            mean=self.mean,
            deviation_sq=self.deviation_sq * column,
            counts=self.counts * column,
        )

    def clear_dimensions(self, is_cleared: BoolArray) -> CF:
        """Return the CFs with no value where `is_cleared`, which is (d,) or (m, d)."""
        non_null_weight, mean, deviation_sq = np.where(is_cleared, 0.0, self[1:4])
        return CF(self.n, non_null_weight, mean, deviation_sq, self.counts)

    def sum_by_group(self, groups: ArrayLike, n_groups: int) -> CF:
        """Return the sum of the CFs in each of `groups` (m,). CFs with a negative group are skipped."""
        sums = CF.create_zeros(n_groups, self.mean.shape[1], self.counts.shape[1])
        _add_cfs(CF(*map(np.ascontiguousarray, self)), np.asarray(groups, np.int64), sums)
        return sums

    def sum_all(self) -> CF:
        """Return the sum of all CFs, with size 1."""
        return self.sum_by_group(np.zeros(self.size, np.int64), 1)

    def absorb_rows(self, numbers: Float64Array, slots: Int32Array, weights: Float64Array, entries: Int32Array) -> None:
        """Add each row to the CF `entries` (n,) in place. Rows with a negative entry are skipped."""
        _add_counts(self, slots, weights, entries)
        run_in_parallel(partial(_add_numbers, self, numbers, weights, entries), len(numbers), len(entries) // 2)


@kernel
def _add_cfs(parts: CF, groups: Int64Array, sums: CF) -> None:
    """Add `parts` to `sums` by `groups`, with Chan's update, under which equal values keep a variance of exactly 0."""
    n, non_null_weight, mean, deviation_sq, counts = sums
    part_n, part_non_null_weight, part_mean, part_deviation_sq, part_counts = parts
    for i in range(len(groups)):
        group = groups[i]
        if group < 0:
            continue
        n[group] += part_n[i]
        for j in range(mean.shape[1]):
            old_weight, added_weight = non_null_weight[group, j], part_non_null_weight[i, j]
            share = added_weight / (old_weight + added_weight) if added_weight > 0 else 0.0
            difference = part_mean[i, j] - mean[group, j]
            non_null_weight[group, j] = old_weight + added_weight
            mean[group, j] += difference * share
            deviation_sq[group, j] += part_deviation_sq[i, j] + difference * difference * old_weight * share
        for slot in range(counts.shape[1]):
            counts[group, slot] += part_counts[i, slot]


@kernel
def _add_counts(cf: CF, slots: Int32Array, weights: Float64Array, entries: Int32Array) -> None:
    """Add the `weights` (n,) of the rows to `cf.n`, and to `cf.counts` at their `slots` (c, n)."""
    n, counts = cf.n, cf.counts
    for row in range(len(entries)):
        if entries[row] >= 0:
            n[np.uint32(entries[row])] += weights[row]
    for column in range(len(slots)):
        for row in range(len(entries)):
            if entries[row] >= 0 and slots[column, row] >= 0:
                counts[np.uint32(entries[row]), np.uint32(slots[column, row])] += weights[row]


@kernel
def _add_numbers(
    cf: CF, numbers: Float64Array, weights: Float64Array, entries: Int32Array, start: int, stop: int
) -> None:
    """Add the dimensions `start:stop` of `numbers` (d, n) to `cf`.

    Sums are taken relative to an origin near the values: the entry's mean, or its first value if it is empty.
    """
    _, non_null_weight, mean, deviation_sq, _ = cf
    # Four values for each entry, aligned to 32 bytes: the origin, the weight, the sum and the sum of squares.
    sums = np.empty(4 * len(mean) + 4)
    sums = sums[-np.int64(sums.ctypes.data) % 32 // 8 :]
    for j in range(start, stop):
        for i in range(len(mean)):
            sums[4 * i] = mean[i, j] if non_null_weight[i, j] > 0 else np.nan
            sums[4 * i + 1] = sums[4 * i + 2] = sums[4 * i + 3] = 0.0
        values = numbers[j]
        for row in range(len(entries)):
            if entries[row] < 0:
                continue
            index, weight = 4 * np.int64(np.uint32(entries[row])), weights[row]
            difference = values[row] - sums[index]
            if difference != difference:  # The value is missing, or the entry has no origin yet.
                if values[row] != values[row]:
                    continue
                sums[index], difference = values[row], 0.0
            add_powers(sums, index, weight, difference)
        for i in range(len(mean)):
            if sums[4 * i + 1] > 0:
                non_null_weight[i, j] += sums[4 * i + 1]
                shift = sums[4 * i + 2] / non_null_weight[i, j]
                mean[i, j] = sums[4 * i] + shift
                increase = sums[4 * i + 3] - shift * sums[4 * i + 2]
                deviation_sq[i, j] += increase if increase > 0 else 0.0


class _Geometry(NamedTuple):
    """The derived arrays of a `ScaledCF`; see its properties."""

    categorical_non_null_weight: Float64Array
    shares: Float64Array
    centres: Float64Array
    radius_sq: Float64Array


@dataclass(frozen=True)
class ScaledCF:
    """m CFs over a z-scored dimensions, and V categories of b categorical columns.

    The weight of a column multiplies its term in a squared distance or a log-likelihood.
    """

    cf: CF
    offsets: Int64Array  # (b + 1,) column j has the categories offsets[j]:offsets[j + 1]
    numeric_weight: Float64Array  # (a,)
    categorical_weight: Float64Array  # (b,)
    has_final_weights: bool = False  # Whether the weights already discount correlated columns, as for objects.
    quantiles: Float64Array | None = None  # (a, Q) the z-scored quantiles of all rows, if these are leaf entries

    def __len__(self) -> int:
        return self.cf.size

    @property
    def n(self) -> Float64Array:
        return self.cf.n

    @property
    def column_weights(self) -> Float64Array:
        """(a + b,) the weights of the dimensions, and then of the categorical columns."""
        return np.append(self.numeric_weight, self.categorical_weight)

    def replace_column_weights(self, weights: Float64Array) -> ScaledCF:
        """Return these CFs with other `column_weights`."""
        n_numeric = len(self.numeric_weight)
        return replace(self, numeric_weight=weights[:n_numeric], categorical_weight=weights[n_numeric:])

    @cached_property
    def column_index(self) -> Int64Array:
        """(V,) the column of each category."""
        return expand_run_indices(self.offsets)

    @cached_property
    def _geometry(self) -> _Geometry:
        size, n_categories = self.cf.counts.shape
        geometry = _Geometry(
            categorical_non_null_weight=np.empty((size, len(self.categorical_weight))),
            shares=np.empty((size, n_categories)),
            centres=np.empty((size, len(self.numeric_weight) + n_categories)),
            radius_sq=np.empty(size),
        )
        weights = np.concatenate([self.numeric_weight, self.one_hot_weight])
        cf = CF(*map(np.ascontiguousarray, self.cf))
        _fill_geometry(cf, self.offsets, weights, np.sqrt(weights), np.zeros(n_categories), geometry)
        return geometry

    @property
    def categorical_non_null_weight(self) -> Float64Array:
        """(m, b) the weight of the rows that have a known value."""
        return self._geometry.categorical_non_null_weight

    @property
    def shares(self) -> Float64Array:
        """(m, V) each category's share of its column, or the overall share where a CF has no value."""
        return self._geometry.shares

    @property
    def one_hot_weight(self) -> Float64Array:
        """(V,) the weight of each category's coordinate in a squared distance."""
        return ONE_HOT_SQ * self.categorical_weight[self.column_index]

    @property
    def centres(self) -> Float64Array:
        """(m, a + V) vectors whose Euclidean distances are D0. A missing dimension is 0, the overall mean."""
        return self._geometry.centres

    @property
    def radius_sq(self) -> Float64Array:
        """(m,) the mean squared distance of a CF's rows from its centre, skipping missing values."""
        return self._geometry.radius_sq

    def take(self, selection: Selection) -> ScaledCF:
        """Return the selected CFs."""
        return replace(self, cf=self.cf.take(selection))

    def sum_by_group(self, groups: ArrayLike, n_groups: int) -> ScaledCF:
        """Return the sum of the CFs in each of `groups` (m,). CFs with a negative group are skipped."""
        return replace(self, cf=self.cf.sum_by_group(groups, n_groups))


@kernel
def _fill_geometry(
    cf: CF,
    offsets: Int64Array,
    weights: Float64Array,
    sqrt_weights: Float64Array,
    category_totals: Float64Array,
    geometry: _Geometry,
) -> None:
    """Fill `geometry`. `weights` and `sqrt_weights` are (a + V,). `category_totals` (V,) is zeroed scratch space."""
    n, _, mean, deviation_sq, counts = cf
    non_null_weight, shares, centres, radius_sq = geometry
    (m, a), b = mean.shape, non_null_weight.shape[1]
    column_totals = np.zeros(b)
    for i in range(m):
        for j in range(b):
            known_weight = 0.0
            for v in range(np.uint64(offsets[j]), np.uint64(offsets[j + 1])):
                known_weight += counts[i, v]
                category_totals[v] += counts[i, v]
            non_null_weight[i, j] = known_weight
            column_totals[j] += known_weight
    for i in range(m):
        total_deviation_sq = 0.0
        for j in range(a):
            centres[i, j] = mean[i, j] * sqrt_weights[j]
            total_deviation_sq += deviation_sq[i, j] * weights[j]
        for j in range(b):
            known_weight, column_total = non_null_weight[i, j], column_totals[j] if column_totals[j] > 0 else 1.0
            for v in range(np.uint64(offsets[j]), np.uint64(offsets[j + 1])):
                share = counts[i, v] / known_weight if known_weight > 0 else category_totals[v] / column_total
                coordinate = np.uint64(a) + v
                shares[i, v], centres[i, coordinate] = share, share * sqrt_weights[coordinate]
                total_deviation_sq += counts[i, v] * (1 - share) * weights[coordinate]
        radius_sq[i] = total_deviation_sq / n[i] if n[i] > 0 else 0.0
