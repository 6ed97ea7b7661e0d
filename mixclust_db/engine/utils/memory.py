"""Intrinsics that access memory by address, so that kernels can use Arrow buffers without a copy."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from mixclust_db.engine.utils.jit import replace_with_intrinsic


def _define_to_pointer(typing_context: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate_code


@replace_with_intrinsic(_define_to_pointer)
def to_pointer(address: int) -> ctypes.c_void_p:
    """Convert `address` to a pointer for `numba.carray`."""
    return ctypes.c_void_p(int(address))


def _create_unaligned_load(bit_count: int, result_type: Any) -> Callable[..., Any]:
    """Return the definition of an intrinsic that loads `bit_count` bits and zero-extends them to `result_type`."""

    def define_load(typing_context: Any, address: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], ir.IntType(bit_count).as_pointer())
            return builder.zext(builder.load(pointer, align=1), ir.IntType(64))

        return result_type(types.int64), generate_code

    return define_load


@replace_with_intrinsic(_create_unaligned_load(8, types.uint64))
def load_byte(address: int) -> np.uint64:
    """Return the unsigned byte at `address`."""
    return np.uint64(ctypes.c_uint8.from_address(int(address)).value)


@replace_with_intrinsic(_create_unaligned_load(32, types.uint64))
def load_4_bytes(address: int) -> np.uint64:
    """Return the unsigned 32-bit integer at `address`."""
    return np.uint64(ctypes.c_uint32.from_address(int(address)).value)


@replace_with_intrinsic(_create_unaligned_load(64, types.uint64))
def load_8_bytes(address: int) -> np.uint64:
    """Return the unsigned 64-bit integer at `address`."""
    return np.uint64(ctypes.c_uint64.from_address(int(address)).value)


@replace_with_intrinsic(_create_unaligned_load(64, types.int64))
def load_integer(address: int) -> np.int64:
    """Return the signed 64-bit integer at `address`."""
    return np.int64(ctypes.c_int64.from_address(int(address)).value)


def _define_copy_memory(typing_context: Any, target: Any, source: Any, byte_count: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), generate_code


@replace_with_intrinsic(_define_copy_memory)
def copy_memory(target: int, source: int, byte_count: int) -> None:
    """Copy `byte_count` bytes from the address `source` to `target`. The ranges must not overlap."""
    ctypes.memmove(int(target), int(source), int(byte_count))


def _define_call_address(typing_context: Any, address: Any, first: Any, second: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        return builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), arguments[1:])

    return types.int64(types.int64, types.int64, types.int64), generate_code


@replace_with_intrinsic(_define_call_address)
def call_address(address: int, first: int, second: int) -> int:
    """Return the result of the C function at `address`, which takes one or two 64-bit arguments."""
    return int(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(int(address))(int(first), int(second)))
