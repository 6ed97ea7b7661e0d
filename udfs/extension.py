"""An in-process DuckDB extension, whose scalar functions pass Python the address of each chunk.

An Arrow UDF converts every chunk while it holds the GIL, which takes longer than clustering it. DuckDB's stable C API
avoids that, but a Python connection has no public handle. So this module registers an extension, which DuckDB then
loads into every database that the process opens. It is imported with the package, and must stay quick to import.
"""

import ctypes
import uuid
from collections.abc import Callable
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_char_p, c_int, c_uint32, c_void_p
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from typing import Any

lazy from llvmlite import binding as llvm

type Handler = Callable[
    [int, int], None
]  # Takes the duckdb_data_chunk of the arguments and the result's duckdb_vector.


class TypeId(IntEnum):
    """Values of the enum duckdb_type."""

    BOOLEAN, TINYINT, SMALLINT, INTEGER, BIGINT, UTINYINT, USMALLINT, UINTEGER, UBIGINT, FLOAT, DOUBLE = range(1, 12)
    TIMESTAMP, DATE, TIME, HUGEINT, VARCHAR, DECIMAL = 12, 13, 14, 16, 17, 19
    TIMESTAMP_S, TIMESTAMP_MS, TIMESTAMP_NS, ENUM, STRUCT, TIMESTAMP_TZ, ANY = 20, 21, 22, 23, 25, 31, 34


# A second registration under one name, as after a reload of this module, would make every later `duckdb.connect` fail.
EXTENSION_NAME = f"mixclust_{uuid.uuid4().hex[:8]}"
# Each function takes the arguments (handle, row) of the Arrow UDF `mixclust_<name>`, and has its result type.
RESULT_TYPES: dict[str, int | dict[str, int]] = {
    "update": TypeId.INTEGER,
    "update_unordered": TypeId.INTEGER,
    "predict_clusters": TypeId.INTEGER,
    "score_rows": {"distance": TypeId.DOUBLE, "confidence": TypeId.DOUBLE, "is_outlier": TypeId.BOOLEAN},
}
HANDLERS: dict[str, Handler] = {}  # By name; filled by native.py.

# The callback of every function. A ctypes callback would print an exception and return, leaving the result unset, and
# no `try` covers the start of a Python function, which is where a pending Ctrl-C is raised.
_CALLBACK_IR = """
@format = constant [4 x i8] c"nnn\\00"
@message = constant [18 x i8] c"KeyboardInterrupt\\00"

define void @call_handler(ptr %info, ptr %chunk, ptr %output) {{
  %handler = call ptr {duckdb_scalar_function_get_extra_info}(ptr %info)
  %gil = call i32 {PyGILState_Ensure}()
  %result = call ptr (ptr, ptr, ...) {PyObject_CallFunction}(
    ptr %handler, ptr @format, ptr %info, ptr %chunk, ptr %output)
  %has_raised = icmp eq ptr %result, null
  br i1 %has_raised, label %fail, label %finish
fail:
  call void {PyErr_Clear}()
  call void {duckdb_scalar_function_set_error}(ptr %info, ptr @message)
  br label %finish
finish:
  call void {Py_DecRef}(ptr %result)
  call void {PyGILState_Release}(i32 %gil)
  ret void
}}
"""


class _Descriptor(ctypes.Structure):
    """Layout 1 of duckdb_extension_descriptor."""

    _fields_ = (
        ("version", c_uint32),
        *((name, c_void_p) for name in ("set_error", "internal")),
        *((name, c_char_p) for name in ("name", "extension_version", "api_version")),
        *((name, c_void_p) for name in ("entry_cpp", "entry_capi_v1", "entry_capi_v2")),
    )


class _ExtensionAccess(ctypes.Structure):
    """The start of duckdb_extension_access."""

    _fields_ = (("set_error", c_void_p), ("get_database", CFUNCTYPE(POINTER(c_void_p), c_void_p)))


class _FunctionConstants(dict[str, str]):
    """Maps the name of a C function to its address, as a constant of LLVM."""

    def __missing__(self, name: str) -> str:
        return f"inttoptr (i64 {get_function_address(name)} to ptr)"


@cache
def _load_library() -> ctypes.CDLL:
    """Return DuckDB's shared library, without the cost of importing it."""
    spec = find_spec("_duckdb")
    assert spec is not None, "duckdb is not installed"
    return ctypes.CDLL(spec.origin)


def get_function_address(name: str) -> int:
    """Return the address of a function of DuckDB's or Python's C API."""
    library = _load_library() if name.startswith("duckdb_") else ctypes.pythonapi
    return ctypes.cast(library[name], c_void_p).value or 0


@cache
def bind_function(name: str, argument_count: int) -> Callable[..., Any]:
    """Return the function `duckdb_<name>`, whose arguments and result are integers or pointers. It keeps the GIL."""
    return ctypes.PYFUNCTYPE(c_void_p, *[c_void_p] * argument_count)(get_function_address(f"duckdb_{name}"))


def call_function(name: str, *arguments: Any) -> Any:
    """Call `duckdb_<name>`; see `bind_function`."""
    return bind_function(name, len(arguments))(*arguments)


def _retain_forever[Value](value: Value) -> Value:
    """Return `value`, which is never freed from now on, because DuckDB holds its address."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@cache
def _compile_callback() -> int:
    """Return the address of the machine code of _CALLBACK_IR."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly(_CALLBACK_IR.format_map(_FunctionConstants()), llvm.create_context())
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = _retain_forever(llvm.create_mcjit_compiler(module, machine))
    engine.finalize_object()
    address: int = engine.get_function_address("call_handler")
    return address


@cache
def _create_type(name: str) -> int:
    """Return the duckdb_logical_type of the result of the function `name`."""
    result_type = RESULT_TYPES[name]
    if isinstance(result_type, int):
        return _create_simple_type(result_type)
    types = (c_void_p * len(result_type))(*map(_create_simple_type, result_type.values()))
    names = (c_char_p * len(result_type))(*map(str.encode, result_type))
    return int(call_function("create_struct_type", types, names, len(result_type)))


@cache
def _create_simple_type(type_id: int) -> int:
    return int(call_function("create_logical_type", type_id))


@cache
def _create_dispatcher(name: str) -> Callable[[int, int, int], None]:
    """Return a function that calls `HANDLERS[name]`, and reports its exception as an Arrow UDF would."""

    def call_handler(info: int, chunk: int, output: int) -> None:
        try:
            HANDLERS[name](chunk, output)
        except BaseException as error:
            message = f"Python exception occurred while executing the UDF: {type(error).__name__}: {error}"
            call_function("scalar_function_set_error", info, message.encode(errors="backslashreplace"))

    return _retain_forever(call_handler)


def _register_function(connection: c_void_p, name: str) -> None:
    """Add the function `<EXTENSION_NAME>_<name>` to the database of `connection`."""
    function = c_void_p(call_function("create_scalar_function"))
    call_function("scalar_function_set_name", function, f"{EXTENSION_NAME}_{name}".encode())
    call_function("scalar_function_add_parameter", function, _create_simple_type(TypeId.BIGINT))
    call_function("scalar_function_add_parameter", function, _create_simple_type(TypeId.ANY))
    call_function("scalar_function_set_return_type", function, _create_type(name))
    call_function("scalar_function_set_volatile", function)
    call_function("scalar_function_set_special_handling", function)
    call_function("scalar_function_set_extra_info", function, id(_create_dispatcher(name)), None)
    call_function("scalar_function_set_function", function, _compile_callback())
    call_function("register_scalar_function", connection, function)
    call_function("destroy_scalar_function", byref(function))


def _load_extension(info: int, access: Any) -> bool:
    """Register the functions in a database that is being opened. It may not use mixclust, so this must not fail."""
    connection = c_void_p()
    call_function("connect", access.contents.get_database(info)[0], byref(connection))
    try:
        with suppress(Exception):
            for name in RESULT_TYPES:
                _register_function(connection, name)
    finally:
        call_function("disconnect", byref(connection))
    return True


_NAME = _retain_forever(EXTENSION_NAME.encode())
_ENTRY_POINT = _retain_forever(CFUNCTYPE(c_bool, c_void_p, POINTER(_ExtensionAccess))(_load_extension))


def _describe_extension(pointer: Any) -> int:
    descriptor = pointer.contents
    descriptor.version, descriptor.name, descriptor.entry_capi_v1 = 1, _NAME, ctypes.cast(_ENTRY_POINT, c_void_p)
    return 0


@cache
def register_extension() -> None:
    """Make DuckDB load the extension from now on. Databases without it use the Arrow UDFs for every chunk."""
    # A Spark executor needs no DuckDB, and which symbols a wheel exports is up to its build.
    if find_spec("_duckdb") and hasattr(_load_library(), "duckdb_register_static_extension"):
        describe = CFUNCTYPE(c_int, POINTER(_Descriptor))(_describe_extension)
        call_function("register_static_extension", _retain_forever(describe))
