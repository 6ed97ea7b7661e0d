"""Reorder the rows of Arrow arrays. For large ones without NULLs, kernels are faster than Arrow's `take`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixclust_db.engine.utils.arrays import Int32Array
from mixclust_db.engine.utils.jit import kernel
from mixclust_db.engine.utils.memory import copy_memory

_BLOCK_BYTES = 16  # A copy of constant size needs no call.
MIN_KERNEL_ROWS = 50_000  # For fewer, loading the kernel takes longer than it saves.


def permute_rows(columns: Iterable[pa.Array], order: Int32Array) -> list[pa.Array]:
    """Return `column.take(order)` for each of `columns`. `order` (n,) must be a permutation of their n rows."""
    if len(order) < MIN_KERNEL_ROWS:
        return [pc.take(values, order, boundscheck=False) for values in columns]
    positions = np.empty_like(order)
    _scatter_values(np.arange(len(order), dtype=np.int32), order, positions)
    return [_permute_column(values, order, positions) for values in columns]


def _permute_column(values: pa.Array, order: Int32Array, positions: Int32Array) -> pa.Array:
    if not values.null_count and values.type == pa.string():
        return _gather_strings(values, order)
    if values.null_count or not pa.types.is_primitive(values.type) or values.type.bit_width not in (32, 64):
        return pc.take(values, order, boundscheck=False)
    # Reading in order and writing at random takes half as long as the reverse.
    dtype, target = np.dtype(f"i{values.type.byte_width}"), pa.allocate_buffer(values.type.byte_width * len(values))
    source = np.frombuffer(
        memoryview(values.buffers()[1]).toreadonly(), dtype, len(values), dtype.itemsize * values.offset
    )
    _scatter_values(source, positions, np.frombuffer(target, dtype))
    return pa.Array.from_buffers(values.type, len(values), [None, target])


@kernel
def _scatter_values(values: NDArray[Any], positions: Int32Array, target: NDArray[Any]) -> None:
    for row in range(len(values)):
        target[np.uint32(positions[row])] = values[row]


def _gather_strings(values: pa.StringArray, indices: Int32Array) -> pa.StringArray:
    _, offset_buffer, source = values.buffers()
    offsets = np.frombuffer(memoryview(offset_buffer).toreadonly(), np.int32, len(values) + 1, 4 * values.offset)
    target_offsets = pa.allocate_buffer(4 * len(indices) + 4)
    target = pa.allocate_buffer(int(offsets[-1] - offsets[0]) + _BLOCK_BYTES)
    _copy_strings(source.address, offsets, indices, target.address, np.frombuffer(target_offsets, np.int32))
    return pa.StringArray.from_buffers(len(indices), target_offsets, target)


@kernel
def _copy_strings(
    source: int, offsets: Int32Array, indices: Int32Array, target: int, target_offsets: Int32Array
) -> None:
    """Copy the strings `indices` (n,) from the address `source` to `target`, and fill `target_offsets` (n + 1,)."""
    end = target_offsets[0] = 0
    last_block_start = offsets[-1] - _BLOCK_BYTES
    for row in range(len(indices)):
        start = offsets[np.uint32(indices[row])]
        size = offsets[np.uint32(indices[row] + 1)] - start
        has_block = start <= last_block_start
        if has_block:
            copy_memory(target + end, source + start, _BLOCK_BYTES)
        if size > _BLOCK_BYTES or not has_block:
            copy_memory(target + end, source + start, size)
        end += size
        target_offsets[row + 1] = end
