"""Copy the vectors of DuckDB chunks into Arrow buffers, with one kernel call for each chunk and without the GIL.

DuckDB's own export allocates every array of every chunk, and Python would then have to import each of them.
"""

from ctypes import byref, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numba import carray

from mixclust_db.encoders.arrow_decoding import CHARACTERS, DATA, N_BUFFER_FIELDS, VALIDITY, load_bit
from mixclust_db.engine.utils.arrays import Int64Array
from mixclust_db.engine.utils.jit import inline_kernel, kernel
from mixclust_db.engine.utils.memory import call_address, copy_memory, load_4_bytes, load_byte, load_integer, to_pointer
from mixclust_db.io.arrow_utils import has_fixed_width
from mixclust_db.udfs.extension import TypeId, call_function, get_function_address

MAX_STRING_BYTES = 2**30  # For one column. Arrow's offsets have 32 bits.
INITIAL_BYTES_PER_STRING = 12
COPIED = -1
# A duckdb_string_t is a 4-byte length, and then either the string or a 4-byte prefix and the string's address.
_STRING_STRUCT_BYTES, _MAX_INLINE_BYTES = 16, 12
# How a vector is copied.
_SKIP, _BORROW, _STRUCT, _BYTES, _BOOLEAN, _DECIMAL, _STRING = range(7)
# Columns of `RowBuffer.table` that follow those of `decode_buffers`.
_BITMAP, _CHARACTER_CAPACITY, _VECTOR = range(N_BUFFER_FIELDS, N_BUFFER_FIELDS + 3)
_BYTE_WIDTHS = {
    **dict.fromkeys((TypeId.TINYINT, TypeId.UTINYINT), 1),
    **dict.fromkeys((TypeId.SMALLINT, TypeId.USMALLINT), 2),
    **dict.fromkeys((TypeId.INTEGER, TypeId.UINTEGER, TypeId.FLOAT, TypeId.DATE), 4),
    **dict.fromkeys((TypeId.BIGINT, TypeId.UBIGINT, TypeId.DOUBLE, TypeId.TIME, TypeId.TIMESTAMP_TZ), 8),
    **dict.fromkeys((TypeId.TIMESTAMP, TypeId.TIMESTAMP_S, TypeId.TIMESTAMP_MS, TypeId.TIMESTAMP_NS), 8),
    TypeId.HUGEINT: 16,
}


class RowLayout(NamedTuple):
    """The n fields of a struct vector: first its own, and then those of the structs among them."""

    fields: Int64Array  # (n, 4) the index of the parent or -1, the index in it, the kind of copy and the value's bytes
    examples: list[pa.Array]  # (n,) each field as the Arrow UDF received it
    row_type: pa.StructType


def plan_layout(vector: int, example: pa.StructArray, needed: set[int] | None = None) -> RowLayout | None:
    """Return how to copy the struct `vector` to arrays like `example`, or None if a field's type is not supported.

    With `needed`, the indices of some fields, it is a layout for one chunk: it skips the other fields, and uses
    DuckDB's memory where the values need no conversion.
    """
    pending = [(-1, index, vector, example) for index in range(example.type.num_fields)]
    fields: list[tuple[int, int, int, int]] = []
    examples = []
    for parent, index, parent_vector, parent_example in pending:
        child, child_example = (
            call_function("struct_vector_get_child", parent_vector, index),
            parent_example.field(index),
        )
        is_needed = needed is None or parent >= 0 or index in needed
        copy = _plan_copy(child, child_example.type) if is_needed else (_SKIP, 0)
        if copy is None:
            return None
        if copy[0] == _BYTES and needed is not None:
            copy = _BORROW, 0
        if copy[0] == _STRUCT:
            pending += [(len(fields), i, child, child_example) for i in range(child_example.type.num_fields)]
        fields.append((parent, index, *copy))
        examples.append(child_example)
    return RowLayout(np.array(fields, np.int64), examples, example.type)


def _plan_copy(vector: int, arrow_type: pa.DataType) -> tuple[int, int] | None:
    """Return the kind of copy that makes `arrow_type` of `vector`, and the bytes of each value or offset."""
    logical_type = c_void_p(call_function("vector_get_column_type", vector))
    type_id = storage_id = _get_type_id("get_type_id", logical_type)
    if type_id in (TypeId.DECIMAL, TypeId.ENUM):
        storage_id = _get_type_id(f"{TypeId(type_id).name.lower()}_internal_type", logical_type)
    call_function("destroy_logical_type", byref(logical_type))
    if byte_width := _BYTE_WIDTHS.get(storage_id):
        if pa.types.is_decimal128(arrow_type):
            return _BYTES if byte_width == 16 else _DECIMAL, byte_width
        return (_BYTES, byte_width) if has_fixed_width(arrow_type) and arrow_type.byte_width == byte_width else None
    if type_id == TypeId.STRUCT and pa.types.is_struct(arrow_type):
        return _STRUCT, 0
    if type_id == TypeId.BOOLEAN and arrow_type == pa.bool_():
        return _BOOLEAN, 1
    return (_STRING, 4) if type_id == TypeId.VARCHAR and arrow_type == pa.string() else None


def _get_type_id(function_name: str, logical_type: c_void_p) -> Any:
    return (call_function(function_name, logical_type) or 0) & 0xFFFFFFFF  # The upper half of an enum is undefined.


class RowBuffer:
    """Arrow buffers for up to `capacity` rows. One thread at a time uses it.

    Attributes:
        table: (n_fields, N_BUFFER_FIELDS + 3) the addresses of the buffers, for `decode_buffers` and `copy_vectors`.
        string_bytes: The capacity of the largest string column.
    """

    def __init__(self, layout: RowLayout, capacity: int) -> None:
        self.layout, self.capacity, self.row_count, self.string_bytes = layout, capacity, 0, 0
        kinds, byte_widths = layout.fields[:, 2], layout.fields[:, 3]
        data_sizes = (capacity + 1) * np.where(kinds == _DECIMAL, 16, byte_widths)
        sizes = (np.column_stack([data_sizes, np.full(len(kinds), capacity // 8 + 1)]).ravel() + 63) // 64 * 64
        self._memory = pa.allocate_buffer(int(sizes.sum()))  # Arrow's pool reuses the pages of earlier buffers.
        self._ranges = np.column_stack([np.cumsum(sizes) - sizes, sizes]).reshape(-1, 2, 2)
        self.table = np.zeros((len(kinds), _VECTOR + 1), np.int64)
        self.table[:, [DATA, _BITMAP]] = self._memory.address + self._ranges[:, :, 0]
        self._characters: dict[int, pa.Buffer] = {}
        for field in np.flatnonzero(kinds == _STRING).tolist():
            self.grow_strings(field)

    def grow_strings(self, field: int) -> bool:
        """Enlarge the buffer of the string column `field`, and return False if it has reached MAX_STRING_BYTES."""
        old = self._characters.get(field)
        size = INITIAL_BYTES_PER_STRING * self.capacity if old is None else 4 * old.size
        if size > MAX_STRING_BYTES:
            return False
        new = self._characters[field] = pa.allocate_buffer(size)
        if old is not None:
            memoryview(new)[: old.size] = memoryview(old)
        self.table[field, [CHARACTERS, _CHARACTER_CAPACITY]] = new.address, size
        self.string_bytes = max(self.string_bytes, size)
        return True

    def append(self, vector: int, row_count: int) -> bool:
        """Append the rows of the struct `vector`, and return False if they do not fit."""
        if self.row_count + row_count > self.capacity:
            return False
        arguments = (get_vector_functions(), vector, row_count, self.row_count, self.layout.fields, self.table)
        while (full_field := copy_vectors(*arguments)) >= 0:
            if not self.grow_strings(full_field):
                return False
        self.row_count += row_count
        return True

    def to_arrow(self) -> pa.StructArray:
        """Return the rows, which share the memory of this buffer."""
        children: dict[int, list[pa.Array]] = {}
        has_nulls, ranges = self.table[:, VALIDITY].tolist(), self._ranges.tolist()
        for field, (parent, _, kind, _) in reversed(list(enumerate(self.layout.fields.tolist()))):
            example, (data_range, bitmap_range) = self.layout.examples[field], ranges[field]
            buffers = [self._memory.slice(*bitmap_range) if has_nulls[field] else None]
            if kind != _STRUCT:
                buffers.append(self._memory.slice(*data_range))
            if kind == _STRING:
                buffers.append(self._characters[field])
            if isinstance(example, pa.DictionaryArray):
                array = pa.DictionaryArray.from_buffers(example.type, self.row_count, buffers, example.dictionary)
            else:
                array = pa.Array.from_buffers(example.type, self.row_count, buffers, children=children.get(field))
            children.setdefault(parent, []).insert(0, array)
        return pa.Array.from_buffers(self.layout.row_type, self.row_count, [None], children=children[-1])


@cache
def get_vector_functions() -> Int64Array:
    """Return the `functions` of `copy_vectors`."""
    names = ("struct_vector_get_child", "vector_get_data", "vector_get_validity")
    return np.array([get_function_address(f"duckdb_{name}") for name in names])


@kernel
def copy_vectors(
    functions: Int64Array, vector: int, row_count: int, start: int, fields: Int64Array, table: Int64Array
) -> int:
    """Copy `row_count` rows of the struct `vector` to the buffers of `table`, from row `start` on.

    `fields` is `RowLayout.fields`. Returns COPIED, or the index of a string field whose buffer is too small.
    """
    get_child, get_data, get_validity = functions[0], functions[1], functions[2]
    for field in range(len(fields)):
        parent, kind, byte_width, buffers = fields[field, 0], fields[field, 2], fields[field, 3], table[field]
        if kind == _SKIP:
            continue
        buffers[_VECTOR] = call_address(get_child, vector if parent < 0 else table[parent, _VECTOR], fields[field, 1])
        validity = call_address(get_validity, buffers[_VECTOR], 0)
        _copy_validity(validity, row_count, start, buffers)
        data = 0 if kind == _STRUCT else call_address(get_data, buffers[_VECTOR], 0)
        if kind == _BORROW:
            buffers[DATA] = data
        elif kind == _BYTES:
            copy_memory(buffers[DATA] + start * byte_width, data, row_count * byte_width)
        elif kind == _BOOLEAN:
            bitmap = carray(to_pointer(buffers[DATA]), (start + row_count + 7) >> 3, np.uint8)
            for row in range(row_count):
                _store_bit(bitmap, start + row, load_byte(data + row) & np.uint64(1))
        elif kind == _DECIMAL:
            _widen_integers(data, byte_width, carray(to_pointer(buffers[DATA] + 16 * start), (row_count, 2), np.int64))
        elif kind == _STRING and not _copy_strings(data, validity, row_count, start, buffers):
            return field
    return COPIED


@inline_kernel
def _store_bit(bitmap: Any, index: int, bit: np.uint64) -> None:
    """Set the bit `index` of `bitmap`, and clear the later bits of its byte."""
    shift = np.uint64(index & 7)
    bitmap[index >> 3] = bitmap[index >> 3] & (np.uint64(1) << shift) - np.uint64(1) | bit << shift


@inline_kernel
def _copy_validity(validity: int, row_count: int, start: int, buffers: Int64Array) -> None:
    """Append to the bitmap of a field. `buffers[VALIDITY]` is 0, like `validity`, for as long as it needs none."""
    if start == 0:
        buffers[VALIDITY] = 0
    if not (validity or buffers[VALIDITY]):
        return
    bitmap = carray(to_pointer(buffers[_BITMAP]), (start + row_count + 7) >> 3, np.uint8)
    if not buffers[VALIDITY]:
        buffers[VALIDITY] = buffers[_BITMAP]
        for index in range((start + 7) >> 3):
            bitmap[index] = 0xFF
    if validity and not start & 7:
        copy_memory(buffers[_BITMAP] + (start >> 3), validity, (row_count + 7) >> 3)
        return
    for row in range(row_count):
        _store_bit(bitmap, start + row, load_bit(validity, row) if validity else np.uint64(1))


@inline_kernel
def _widen_integers(data: int, byte_width: int, words: Int64Array) -> None:
    """Fill `words` (n, 2) with the low and high halves of the integers of 2, 4 or 8 bytes at `data`."""
    count = len(words)
    shorts, integers = carray(to_pointer(data), count, np.int16), carray(to_pointer(data), count, np.int32)
    for row in range(count):
        value = shorts[row] if byte_width == 2 else integers[row] if byte_width == 4 else load_integer(data + 8 * row)
        words[row, 0], words[row, 1] = value, value >> 63


@inline_kernel
def _copy_strings(data: int, validity: int, row_count: int, start: int, buffers: Int64Array) -> bool:
    """Append the duckdb_string_t values at `data`, and return False if their characters do not fit."""
    offsets = carray(to_pointer(buffers[DATA] + 4 * start), row_count + 1, np.int32)
    if start == 0:
        offsets[0] = 0
    end, characters, limit = np.int64(offsets[0]), buffers[CHARACTERS], buffers[_CHARACTER_CAPACITY] - _MAX_INLINE_BYTES
    for row in range(row_count):
        address = data + _STRING_STRUCT_BYTES * row
        size = 0 if validity and not load_bit(validity, row) else np.int64(load_4_bytes(address))
        if end + size > limit:
            return False
        copy_memory(characters + end, address + 4, _MAX_INLINE_BYTES)  # A copy of constant size needs no call.
        if size > _MAX_INLINE_BYTES:
            copy_memory(characters + end, load_integer(address + 8), size)
        end += size
        offsets[row + 1] = end
    return True
