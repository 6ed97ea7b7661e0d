"""Moments of numbers over the whole range of a double, whose squares may overflow or underflow."""

from dataclasses import dataclass

import numpy as np

from mixclust_db.engine.cftree.cf import CF, Selection
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int32Array

MAX_PLAIN_EXPONENT = 330  # Between 2⁻³³⁰ and 2³³⁰, about 1e±100, weighted sums of squares stay within a double.


@dataclass
class WideRangeCF:
    """The CFs of k groups. Each of the d dimensions of each group is held in a unit that is a power of 2."""

    cf: CF
    magnitudes: Float64Array  # (k, d) an upper bound on the absolute values, which determines the unit

    @staticmethod
    def create_zeros(size: int, n_dimensions: int, n_slots: int) -> WideRangeCF:
        """Return `size` empty CFs."""
        return WideRangeCF(CF.create_zeros(size, n_dimensions, n_slots), np.zeros((size, n_dimensions)))

    @property
    def mean(self) -> Float64Array:
        """(k, d) in the source's units."""
        return np.ldexp(self.cf.mean, _choose_exponents(self.magnitudes))

    @property
    def deviation(self) -> Float64Array:
        """(k, d) the population standard deviation, in the source's units."""
        return np.ldexp(np.sqrt(self.cf.variance), _choose_exponents(self.magnitudes))

    @property
    def is_rescaled(self) -> BoolArray:
        """(d,) whether the unit of `to_common_unit` differs from the source's."""
        return _choose_exponents(self.magnitudes.max(axis=0)).astype(np.bool_)

    def absorb_rows(self, numbers: Float64Array, slots: Int32Array, weights: Float64Array, groups: Int32Array) -> None:
        """Add rows in the source's units, as `CF.absorb_rows` does."""
        maxima = np.maximum(np.fmax.reduce(numbers, axis=1, initial=0), -np.fmin.reduce(numbers, axis=1, initial=0))
        is_extreme = _choose_exponents(maxima) != 0
        # An ordinary dimension needs no maximum by group.
        magnitudes = np.maximum(self.magnitudes, np.where(is_extreme, 0, maxima))
        for dimension in np.flatnonzero(is_extreme):
            np.fmax.at(magnitudes[:, dimension], groups[groups >= 0], np.abs(numbers[dimension, groups >= 0]))
        self.cf, self.magnitudes = self._convert_units(magnitudes), magnitudes
        exponents = _choose_exponents(magnitudes)
        if exponents.any():
            numbers = np.ldexp(numbers, -exponents.T[:, groups] * (groups >= 0), order="C")
        self.cf.absorb_rows(numbers, slots, weights, groups)

    def merge(self, other: WideRangeCF) -> None:
        """Add `other`, which has the same groups, dimensions and slots."""
        magnitudes, size = np.maximum(self.magnitudes, other.magnitudes), self.cf.size
        both = CF.concatenate([self._convert_units(magnitudes), other._convert_units(magnitudes)])
        self.cf, self.magnitudes = both.sum_by_group(np.tile(np.arange(size), 2), size), magnitudes

    def take(self, selection: Selection) -> WideRangeCF:
        """Return the selected groups."""
        return WideRangeCF(self.cf.take(selection), self.magnitudes[selection])

    def to_common_unit(self) -> CF:
        """Return the CFs in one unit for each dimension, in which groups can be compared and added."""
        return self._convert_units(self.magnitudes.max(axis=0))

    def append_total(self) -> WideRangeCF:
        """Return the k groups, followed by their sum."""
        cf = CF.concatenate([self.cf, self.to_common_unit().sum_all()])
        return WideRangeCF(cf, np.vstack([self.magnitudes, self.magnitudes.max(axis=0)]))

    def _convert_units(self, magnitudes: Float64Array) -> CF:
        """Return `cf` in the units of `magnitudes`, which are at least the current ones."""
        shift = _choose_exponents(self.magnitudes) - _choose_exponents(magnitudes)
        mean, deviation_sq = np.ldexp(self.cf.mean, shift), np.ldexp(self.cf.deviation_sq, 2 * shift)
        return self.cf._replace(mean=mean, deviation_sq=deviation_sq)


def _choose_exponents(magnitudes: Float64Array) -> Int32Array:
    """Return the binary exponent of the unit for each of `magnitudes`, which is 0 for an ordinary one."""
    exponents = np.frexp(magnitudes)[1]
    return np.where(np.abs(exponents) > MAX_PLAIN_EXPONENT, exponents, 0)
