"""Decode the fields of Arrow struct arrays into the engine's arrays, in one kernel call.

The kernel reads Arrow's C data interface, because a Python call for every column of every 2,048-row chunk would cost
more than the clustering. Numbers and temporal values become float64, and strings become 64-bit hashes.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numba import carray

from mixclust_db.engine.schema import SECONDS_PER_DAY
from mixclust_db.engine.utils.arrays import Float64Array, HashArray, Int64Array
from mixclust_db.engine.utils.hashing import hash_folded_buffer, hash_strings, hash_utf8_buffer
from mixclust_db.engine.utils.jit import inline_kernel, kernel
from mixclust_db.engine.utils.memory import load_byte, load_integer, to_pointer
from mixclust_db.engine.utils.threads import run_in_parallel

# The physical types of the kernel. The last three are hashed; a value of BYTES has `multiplier` bytes.
FLOAT64, FLOAT32, INT64, INT32, DECIMAL128, BOOLEAN, STRING, FOLDED_STRING, BYTES = range(9)
MAX_MAGNITUDE = 1e140  # Larger values are clipped, so that weighted sums of squares stay below the float64 maximum.
UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
DAYS_PER_MONTH = 30.0  # As in DuckDB's and PostgreSQL's comparison of intervals.
# The byte offsets of the members of struct ArrowArray.
_NULL_COUNT, _OFFSET, _N_BUFFERS, _BUFFERS, _CHILDREN = 8, 16, 24, 40, 48
# The columns of the `buffers` of `decode_buffers`: three addresses, and the index of the first row.
VALIDITY, DATA, CHARACTERS, OFFSET = range(4)
N_BUFFER_FIELDS = 4

_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class RangeCategories(NamedTuple):
    """A mapping from numbers to categories by two closed ranges, which the kernel applies."""

    bounds: tuple[float, float, float, float]  # The minimum and maximum of the first range, and then of the second.
    labels: tuple[str, str, str, str | None]  # For the first range, the second, any other number, and NULL.

    def compute_hashes(self) -> list[int]:
        """Return the hash of each label as a signed integer, or 0 for None."""
        hashes = hash_strings([label or "" for label in self.labels]).view(np.int64).tolist()
        return [0 if label is None else value for label, value in zip(self.labels, hashes, strict=True)]


class FieldFormat(NamedTuple):
    """How the kernel reads an Arrow type. A number is `stored value * multiplier / divisor`."""

    physical_type: int
    multiplier: float = 1.0
    divisor: float = 1.0
    infinity: float = np.inf  # The stored magnitude from which a value is missing, as for DATE 'infinity'.
    categories: RangeCategories | None = None  # If set, the number is decoded to a category hash.


def is_number_type(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is an integer, floating-point, decimal or boolean type."""
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(arrow_type) for check in checks)


def get_numeric_format(arrow_type: pa.DataType) -> FieldFormat | None:
    """Return how the kernel reads `arrow_type` as a number, or None if it needs `cast_to_float64` first."""
    primitive_types = {pa.float64(): FLOAT64, pa.float32(): FLOAT32, pa.int64(): INT64, pa.int32(): INT32}
    if arrow_type in primitive_types:
        return FieldFormat(primitive_types[arrow_type])
    if arrow_type == pa.bool_():
        return FieldFormat(BOOLEAN)
    if pa.types.is_decimal128(arrow_type):
        return FieldFormat(DECIMAL128, divisor=10.0**arrow_type.scale)
    if pa.types.is_date32(arrow_type):
        return FieldFormat(INT32, multiplier=SECONDS_PER_DAY, infinity=2.0**31 - 1)
    if pa.types.is_temporal(arrow_type) and hasattr(arrow_type, "unit"):
        physical_type = INT64 if arrow_type.bit_width == 64 else INT32
        return FieldFormat(physical_type, divisor=UNITS_PER_SECOND[arrow_type.unit], infinity=2.0**63)
    return None


def cast_to_float64(values: pa.Array) -> pa.Array:
    """Return `values` of a type without a numeric format as float64. An interval becomes seconds."""
    if values.type != pa.month_day_nano_interval():
        return values.cast(pa.float64(), safe=False)
    layout = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
    parts = np.frombuffer(values.buffers()[1], layout, len(values), layout.itemsize * values.offset)
    seconds = (parts["months"] * DAYS_PER_MONTH + parts["days"]) * SECONDS_PER_DAY + parts["nanoseconds"] / 1e9
    return pa.array(seconds, mask=values.is_null().to_numpy(zero_copy_only=False))


def pack_field_formats(entries: Sequence[tuple[int, int, FieldFormat]]) -> tuple[Int64Array, Float64Array]:
    """Return the `fields` and `factors` of `decode_buffers` for `entries` of (field index, output row, format)."""
    fields, factors = np.zeros((len(entries), 7), np.int64), np.zeros((len(entries), 7))
    for index, (field_index, row, (physical_type, multiplier, divisor, infinity, categories)) in enumerate(entries):
        fields[index, :3], factors[index, :3] = (field_index, physical_type, row), (multiplier, divisor, infinity)
        if categories:
            fields[index, 3:], factors[index, 3:] = categories.compute_hashes(), categories.bounds
    return fields, factors


def decode_numbers(values: pa.Array) -> Float64Array:
    """Return numbers, booleans or temporal `values` (in seconds) as float64, with NaN for NULL and infinity."""
    field_format = get_numeric_format(values.type)
    if field_format is None:
        values, field_format = cast_to_float64(values), FieldFormat(FLOAT64)
    numbers, no_hashes = np.empty((1, len(values))), np.empty((0, len(values)), np.uint64)
    chunk = pa.StructArray.from_arrays([values], ["value"])
    decode_chunks([chunk], *pack_field_formats([(0, 0, field_format)]), numbers, no_hashes)
    return numbers.ravel()


def decode_chunks(
    chunks: Sequence[pa.StructArray],
    fields: Int64Array,
    factors: Float64Array,
    numbers: Float64Array,
    category_hashes: HashArray,
) -> None:
    """Decode consecutive `chunks` into `numbers` and `category_hashes`. See `decode_buffers` for the arguments."""
    if not len(fields):
        return
    capsules = [chunk.__arrow_c_array__()[1] for chunk in chunks]
    addresses = np.array([_get_capsule_pointer(capsule, b"arrow_array") for capsule in capsules])
    buffers = np.zeros((len(chunks), chunks[0].type.num_fields, N_BUFFER_FIELDS), np.int64)
    _find_buffers(addresses, fields, buffers)

    def decode_fields(start: int, stop: int) -> None:
        formats, first_row = (fields[start:stop], factors[start:stop]), 0
        for chunk_buffers, length in zip(buffers, map(len, chunks), strict=True):
            decode_buffers(chunk_buffers, length, *formats, first_row, numbers, category_hashes)
            first_row += length

    run_in_parallel(decode_fields, len(fields), numbers.shape[1] // 2)


@kernel
def _find_buffers(addresses: Int64Array, fields: Int64Array, buffers: Int64Array) -> None:
    """Fill the `buffers` (n, n_children, N_BUFFER_FIELDS) of `fields` for the struct ArrowArrays at n `addresses`."""
    for chunk in range(len(addresses)):
        for field in range(len(fields)):
            address, index = addresses[chunk], fields[field, 0]
            child = load_integer(load_integer(address + _CHILDREN) + 8 * index)
            for buffer in range(load_integer(child + _N_BUFFERS)):
                buffers[chunk, index, buffer] = load_integer(load_integer(child + _BUFFERS) + 8 * buffer)
            buffers[chunk, index, VALIDITY] *= load_integer(child + _NULL_COUNT) != 0
            buffers[chunk, index, OFFSET] = load_integer(address + _OFFSET) + load_integer(child + _OFFSET)


@kernel
def decode_buffers(
    buffers: Int64Array,
    length: int,
    fields: Int64Array,
    factors: Float64Array,
    start: int,
    numbers: Float64Array,
    category_hashes: HashArray,
) -> None:
    """Decode `length` rows of Arrow arrays into the outputs, from row `start` on.

    Args:
        buffers: (n_arrays, at least N_BUFFER_FIELDS) the buffers of each array. VALIDITY is 0 if it has no NULL.
        length: The number of rows.
        fields: (n_fields, 7): an array's index, its physical type, its index in `numbers` or `category_hashes`, and
            the hashes of its `RangeCategories`, or zeros.
        factors: (n_fields, 7): the multiplier, divisor, infinity and category bounds of each field's `FieldFormat`.
        start: The index in the outputs of the first row.
        numbers: (n_dimensions, n_rows) output, NaN where missing.
        category_hashes: (n_categorical, n_rows) output, 0 where missing.
    """
    for field in range(len(fields)):
        array, physical_type, target = buffers[fields[field, 0]], fields[field, 1], fields[field, 2]
        validity, data, offset = array[VALIDITY], array[DATA], array[OFFSET]
        if physical_type >= STRING:
            string_offsets = carray(to_pointer(data + 4 * offset), length + 1, np.int32)
            characters, hashes = array[CHARACTERS], category_hashes[target, start : start + length]
            if physical_type == BYTES:
                byte_width = int(factors[field, 0])
                string_offsets, characters = np.empty(length + 1, np.int32), data + byte_width * offset
                for row in range(length + 1):
                    string_offsets[row] = byte_width * row
            if physical_type == FOLDED_STRING:
                hash_folded_buffer(characters, string_offsets, hashes)
            else:
                hash_utf8_buffer(characters, string_offsets, hashes)
            if validity:
                for row in range(length):
                    hashes[row] *= load_bit(validity, offset + row)
            continue
        is_category = fields[field, 3] != 0
        values = np.empty(length) if is_category else numbers[target, start : start + length]
        _read_numbers(physical_type, data, offset, factors[field], values)
        if validity:
            for row in range(length):
                values[row] = values[row] if load_bit(validity, offset + row) else np.nan
        if is_category:
            _hash_ranges(values, factors[field], fields[field], category_hashes[target, start : start + length])


@inline_kernel
def load_bit(bitmap: int, index: int) -> np.uint64:
    """Return the bit `index` of the Arrow bitmap at the address `bitmap`."""
    return np.uint64((load_byte(bitmap + (index >> 3)) >> np.uint64(index & 7)) & np.uint64(1))


@inline_kernel
def _hash_ranges(values: Float64Array, factors: Float64Array, field: Int64Array, hashes: HashArray) -> None:
    """Fill `hashes` (n,) with the category of each of `values` (n,). `factors` and `field` describe one field."""
    min_first, max_first, min_second, max_second = factors[3], factors[4], factors[5], factors[6]
    first, second, other, missing = field[3], field[4], field[5], field[6]
    for row in range(len(values)):
        value = values[row]
        result = other if value == value else missing
        result = first if (value >= min_first) & (value <= max_first) else result
        hashes[row] = np.int64(second if (value >= min_second) & (value <= max_second) else result).view(np.uint64)


@inline_kernel
def _read_numbers(physical_type: int, data: int, offset: int, factors: Float64Array, out: Float64Array) -> None:
    """Fill `out` from the values buffer at the address `data`, starting at element `offset`."""
    length = len(out)
    if physical_type == FLOAT64:
        _copy_clipped(carray(to_pointer(data + 8 * offset), length, np.float64), factors, out)
    elif physical_type == FLOAT32:
        _copy_clipped(carray(to_pointer(data + 4 * offset), length, np.float32), factors, out)
    elif physical_type == INT64:
        _copy_clipped(carray(to_pointer(data + 8 * offset), length, np.int64), factors, out)
    elif physical_type == INT32:
        _copy_clipped(carray(to_pointer(data + 4 * offset), length, np.int32), factors, out)
    elif physical_type == BOOLEAN:
        for row in range(length):
            out[row] = load_bit(data, offset + row)
    else:
        for row in range(length):
            low, high = load_integer(data + 16 * (offset + row)), load_integer(data + 16 * (offset + row) + 8)
            # `low` is loaded as a signed integer, so its sign bit carries into `high`.
            out[row] = np.float64(high - (low >> 63)) * 2.0**64 + low
    divisor = factors[1]
    if divisor != 1:
        for row in range(length):
            out[row] /= divisor


@inline_kernel
def _copy_clipped(values: Any, factors: Float64Array, out: Float64Array) -> None:
    """Write `values`, clipped to MAX_MAGNITUDE and multiplied, to `out`. An infinite value becomes NaN."""
    multiplier, infinity = factors[0], factors[2]
    for row in range(len(out)):
        value = np.float64(values[row])
        clipped = MAX_MAGNITUDE if value > MAX_MAGNITUDE else -MAX_MAGNITUDE if value < -MAX_MAGNITUDE else value
        out[row] = clipped * multiplier if abs(value) < infinity else np.nan
