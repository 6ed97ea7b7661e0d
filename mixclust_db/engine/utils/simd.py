"""SIMD intrinsics on vectors of LANES float32 or float64 values, which stay in registers during a kernel's loop.

numba would keep such accumulators in memory. LLVM lowers the vectors to the widest instructions that the CPU has.
Each operation has a `_define_` function that generates its LLVM code, and a NumPy equivalent that documents it and
runs if the JIT is disabled. A `table` is a contiguous array of any shape, read as consecutive vectors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, register_model
from numpy.typing import DTypeLike, NDArray

from mixclust_db.engine.utils.jit import replace_with_intrinsic

LANES = 32  # Several registers wide, so that independent instructions hide each other's latency.
NARROW_LANES = 16  # For a loop with several accumulators, which at LANES would not fit in AVX2's registers.
TAG_COUNT = 64  # See `tag_lanes`. It leaves a float32 18 bits of precision.
CACHE_LINE_BYTES = 64
_INT32 = ir.IntType(32)
_ALLOW_FMA = ["contract"]

type Vector = NDArray[np.floating[Any]]


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return zeros that start on a cache line. A vector that straddles cache lines takes longer to load."""
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    padding = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[padding : padding + byte_count].view(dtype).reshape(shape)


class _VectorType(types.Type):  # type: ignore[misc]
    """The numba type of a vector."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        super().__init__(f"mixclust_vector_{dtype}_{lanes}")
        self.dtype, self.lanes = dtype, lanes


def _get_llvm_type(vector: _VectorType) -> Any:
    return ir.VectorType(ir.FloatType() if vector.dtype == types.float32 else ir.DoubleType(), vector.lanes)


register_model(_VectorType)(lambda manager, vector: models.PrimitiveModel(manager, vector, _get_llvm_type(vector)))


def _emit_shuffle(builder: Any, vector: Any, indices: Sequence[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, len(indices)), list(indices)))


def _emit_broadcast(builder: Any, value: Any, llvm_type: Any) -> Any:
    vector = builder.insert_element(ir.Constant(llvm_type, None), value, _INT32(0))
    return _emit_shuffle(builder, vector, [0] * llvm_type.count)


def _emit_pointer(context: Any, builder: Any, vector: _VectorType, table_type: Any, table: Any, index: Any) -> Any:
    data = context.make_array(table_type)(context, builder, table).data
    return builder.gep(builder.bitcast(data, _get_llvm_type(vector).as_pointer()), [index])


def _emit_minimum(builder: Any, vector: Any, compare: Any) -> Any:
    while half := vector.type.count // 2:
        left, right = _emit_shuffle(builder, vector, range(half)), _emit_shuffle(builder, vector, range(half, 2 * half))
        vector = builder.select(compare("<", left, right), left, right)
    return builder.extract_element(vector, _INT32(0))


def _create_load(lanes: int) -> Callable[..., Any]:
    """Return the definition of an intrinsic that loads a vector of `lanes` values."""

    def define_load(typing_context: Any, table: Any, index: Any) -> Any:
        vector = _VectorType(table.dtype, lanes)

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(_emit_pointer(context, builder, vector, table, *arguments), align=4)

        return vector(table, types.int64), generate_code

    return define_load


@replace_with_intrinsic(_create_load(LANES))
def load(table: Vector, index: int) -> Vector:
    """Return vector `index` of `table`."""
    return table.ravel()[index * LANES : (index + 1) * LANES].copy()


@replace_with_intrinsic(_create_load(NARROW_LANES))
def load_narrow(table: Vector, index: int) -> Vector:
    """Return vector `index` of `table`, whose vectors have NARROW_LANES values."""
    return table.ravel()[index * NARROW_LANES : (index + 1) * NARROW_LANES].copy()


def _define_store(typing_context: Any, table: Any, index: Any, values: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _emit_pointer(context, builder, values, table, *arguments[:2]), align=4)
        return context.get_dummy_value()

    return types.none(table, types.int64, values), generate_code


@replace_with_intrinsic(_define_store)
def store(table: Vector, index: int, values: Vector) -> None:
    """Set vector `index` of `table` to `values`."""
    table.ravel()[index * len(values) : (index + 1) * len(values)] = values


def _create_broadcast(lanes: int) -> Callable[..., Any]:
    """Return the definition of an intrinsic that repeats a value `lanes` times."""

    def define_broadcast(typing_context: Any, value: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _emit_broadcast(builder, arguments[0], _get_llvm_type(signature.return_type))

        return _VectorType(value, lanes)(value), generate_code

    return define_broadcast


@replace_with_intrinsic(_create_broadcast(LANES))
def broadcast(value: float) -> Vector:
    """Return a vector with `value` in every lane."""
    return np.full(LANES, value)


@replace_with_intrinsic(_create_broadcast(NARROW_LANES))
def broadcast_narrow(value: float) -> Vector:
    """Return a vector with `value` in each of NARROW_LANES lanes."""
    return np.full(NARROW_LANES, value)


def _create_binary_operation(instruction: str) -> Callable[..., Any]:
    """Return the definition of an intrinsic that applies the LLVM `instruction` to two vectors."""

    def define_operation(typing_context: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=_ALLOW_FMA)

        return left(left, left), generate_code

    return define_operation


add = replace_with_intrinsic(_create_binary_operation("fadd"))(np.add)
subtract = replace_with_intrinsic(_create_binary_operation("fsub"))(np.subtract)
multiply = replace_with_intrinsic(_create_binary_operation("fmul"))(np.multiply)


def _define_select_if_less(typing_context: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return left(left, left, left, left), generate_code


@replace_with_intrinsic(_define_select_if_less)
def select_if_less(left: Vector, right: Vector, if_true: Vector, if_false: Vector) -> Vector:
    """Return `if_true` in the lanes where `left < right`, which is false for NaN, and `if_false` in the others."""
    return np.where(left < right, if_true, if_false)


def _define_reduce_min(typing_context: Any, values: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_minimum(builder, arguments[0], builder.fcmp_ordered)

    return values.dtype(values), generate_code


@replace_with_intrinsic(_define_reduce_min)
def reduce_min(values: Vector) -> np.floating[Any]:
    """Return the minimum of `values`, which must not hold NaN."""
    return values.min()


def _define_tag_lanes(typing_context: Any, values: Any, first_tag: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        llvm_type = ir.VectorType(_INT32, values.lanes)
        bits = builder.and_(_emit_bits(builder, arguments[0]), ir.Constant(llvm_type, -TAG_COUNT))
        tags = _emit_broadcast(builder, builder.trunc(arguments[1], _INT32), llvm_type)
        tags = builder.add(tags, ir.Constant(llvm_type, list(range(values.lanes))))
        return builder.bitcast(builder.or_(bits, tags), arguments[0].type)

    return values(values, types.int64), generate_code


@replace_with_intrinsic(_define_tag_lanes)
def tag_lanes(values: Vector, first_tag: int) -> Vector:
    """Return float32 `values` with their lowest bits replaced by `first_tag` plus the lane, which is below TAG_COUNT.

    A minimum of such values then tells which one it is.
    """
    tags = np.arange(first_tag, first_tag + len(values), dtype=np.int32)
    return (values.view(np.int32) & -TAG_COUNT | tags).view(np.float32)


def _emit_bits(builder: Any, vector: Any) -> Any:
    return builder.bitcast(vector, ir.VectorType(_INT32, vector.type.count))


def _define_select_min_bits(typing_context: Any, left: Any, right: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second = (_emit_bits(builder, argument) for argument in arguments)
        return builder.bitcast(
            builder.select(builder.icmp_signed("<", first, second), first, second), arguments[0].type
        )

    return left(left, left), generate_code


@replace_with_intrinsic(_define_select_min_bits)
def select_min_bits(left: Vector, right: Vector) -> Vector:
    """Return the minimum in each lane of non-negative float32 vectors. They sort as their bits do, tags included."""
    return np.minimum(left.view(np.int32), right.view(np.int32)).view(np.float32)


def _define_reduce_min_bits(typing_context: Any, values: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_minimum(builder, _emit_bits(builder, arguments[0]), builder.icmp_signed)

    return types.int32(values), generate_code


@replace_with_intrinsic(_define_reduce_min_bits)
def reduce_min_bits(values: Vector) -> np.int32:
    """Return the bits of the minimum of non-negative float32 `values`."""
    return np.int32(values.view(np.int32).min())


def _define_prevent_unrolling(typing_context: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True).attributes.add("convergent")
        return context.get_dummy_value()

    return types.none(), generate_code


@replace_with_intrinsic(_define_prevent_unrolling)
def prevent_unrolling() -> None:
    """Keep LLVM from unrolling the enclosing loop, which with many accumulators would spill registers on AVX2."""


def _define_add_powers(typing_context: Any, sums: Any, index: Any, weight: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        llvm_type = ir.VectorType(ir.DoubleType(), 4)
        data = context.make_array(sums)(context, builder, arguments[0]).data
        pointer = builder.bitcast(builder.gep(data, [arguments[1]]), llvm_type.as_pointer())
        weights, values = (_emit_broadcast(builder, argument, llvm_type) for argument in arguments[2:])

        def emit_multiply_add(left: Any, right: Any, addend: Any) -> Any:
            return builder.fadd(builder.fmul(left, right, flags=_ALLOW_FMA), addend, flags=_ALLOW_FMA)

        # Horner's rule gives (0, 1, value, value²).
        _, constant, linear, square = (ir.Constant(llvm_type, row) for row in np.eye(4).tolist())
        powers = emit_multiply_add(values, emit_multiply_add(values, square, linear), constant)
        builder.store(emit_multiply_add(weights, powers, builder.load(pointer, align=8)), pointer, align=8)
        return context.get_dummy_value()

    return types.none(sums, types.int64, types.float64, types.float64), generate_code


@replace_with_intrinsic(_define_add_powers)
def add_powers(sums: Vector, index: int, weight: float, value: float) -> None:
    """Add `weight` times (0, 1, `value`, `value`²) to `sums[index : index + 4]`, with one load and one store."""
    sums[index : index + 4] += weight * np.array([0, 1, value, value * value])
