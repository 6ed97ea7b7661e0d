"""Array type aliases, and small array operations that several parts of the engine share.

A run is a range of consecutive elements. `offsets` (r + 1,) delimit r runs: run i is `offsets[i]:offsets[i + 1]`.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Float64Array = NDArray[np.float64]
Float32Array = NDArray[np.float32]
Int64Array = NDArray[np.int64]
Int32Array = NDArray[np.int32]
HashArray = NDArray[np.uint64]
BoolArray = NDArray[np.bool_]


def divide_or_zero(numerator: Any, denominator: Any) -> Float64Array:
    """Return `numerator / denominator` with broadcasting, and 0 where `denominator` is not positive."""
    is_positive = np.greater(denominator, 0)
    if np.count_nonzero(is_positive) == is_positive.size:
        return np.asarray(np.divide(numerator, denominator), np.float64, order="C")
    quotient = np.zeros(np.broadcast(numerator, denominator).shape)
    np.divide(numerator, denominator, out=quotient, where=is_positive)
    return quotient


def compute_offsets(sizes: Any) -> Int64Array:
    """Return the offsets of consecutive runs with the lengths `sizes`."""
    padded_sizes = np.zeros(len(sizes) + 1, np.int64)
    padded_sizes[1:] = sizes
    return padded_sizes.cumsum()


def expand_run_indices(offsets: Int64Array) -> Int64Array:
    """Return the index of the run that contains each element."""
    return np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])


def iter_run_overlaps(offsets: list[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield the index of each run that overlaps `start:stop`, and the bounds of the overlap relative to that run."""
    for run in range(bisect_right(offsets, start) - 1, bisect_right(offsets, stop - 1)):
        yield run, max(start - offsets[run], 0), min(stop, offsets[run + 1]) - offsets[run]


def find_run_offsets(values: NDArray[Any]) -> Int64Array:
    """Return the offsets of the runs of equal `values`."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])


def sum_runs(values: Float64Array, offsets: Int64Array) -> Float64Array:
    """Sum each run along the last axis of `values`. An empty run sums to 0."""
    is_nonempty = offsets[1:] > offsets[:-1]
    if 0 < np.count_nonzero(is_nonempty) == len(is_nonempty):
        return np.add.reduceat(values, offsets[:-1], axis=-1, dtype=np.float64)
    sums = np.zeros((*values.shape[:-1], len(is_nonempty)))
    if offsets[-1]:
        sums[..., is_nonempty] = np.add.reduceat(values, offsets[:-1][is_nonempty], axis=-1)
    return sums


def compute_sort_keys(matrix: NDArray[np.floating[Any]]) -> NDArray[np.bytes_]:
    """Return one byte string per row of `matrix` that sorts as the row does lexicographically, with NaN as infinity.

    Unlike an order by hash, an order by value is invariant under a change of unit.
    """
    if not matrix.shape[1]:
        return np.zeros(len(matrix), "S1")
    item_size = matrix.itemsize
    # Adding 0 turns -0.0 into 0.0.
    normalized = np.where(np.isnan(matrix), matrix.dtype.type(np.inf), matrix + matrix.dtype.type(0))
    # Flipping the sign bit, and all bits of a negative value, makes the big-endian bytes sort as the floats do.
    bits = np.ascontiguousarray(normalized).view(f"i{item_size}")
    bits ^= (bits >> (8 * item_size - 1)) | np.iinfo(bits.dtype).min
    return bits.astype(f">i{item_size}").view(f"S{item_size * matrix.shape[1]}").ravel()


def compute_weighted_quantiles(
    values: Float64Array, weights: Float64Array | None, probabilities: Float64Array
) -> Float64Array:
    """Return the inverted-CDF quantiles of the non-NaN `values` at `probabilities`, or zeros if there are none."""
    if weights is None:
        sorted_values = np.sort(values)
        sorted_values = sorted_values[: sorted_values.searchsorted(np.nan)]
        indices = np.ceil(probabilities * len(sorted_values)).astype(np.int64) - 1
    else:
        valid_indices = np.flatnonzero((values == values) & (weights > 0))
        order = valid_indices[values[valid_indices].argsort(kind="stable")]
        sorted_values, cumulative_weights = values[order], weights[order].cumsum()
        indices = cumulative_weights.searchsorted(probabilities * cumulative_weights[-1:].sum())
    return sorted_values.take(indices, mode="clip") if len(sorted_values) else np.zeros(len(probabilities))
