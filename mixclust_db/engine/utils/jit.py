"""Decorators that compile kernels with numba: on first use, without the GIL, and cached on disk.

With NUMBA_DISABLE_JIT=1, kernels and intrinsics run as plain Python, for debuggers and coverage tools.

`_FastLoadingCache` and `_attach_cache` use private parts of numba, so pyproject.toml bounds its version.
"""

import gc
import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, cast

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from mixclust_db.engine.utils.signals import run_without_signals

# Sums may be reordered and fused so that loops vectorise. NaN and infinity keep their meaning.
_FASTMATH_FLAGS = {"reassoc", "contract", "arcp", "nsz"}
_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# To return an array, numba calls into Python, and crashes if a signal such as Ctrl-C is handled at that moment.
_ALLOWED_RETURN_TYPES = (None, bool, int, float, tuple[float, float])


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It must write arrays to output arguments, and may return only scalars."""
    return cast(Function, _compile_kernel(function))


def vector_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile like `kernel`, and allow sums to be reordered. The order depends on the CPU, but not on the run."""
    return cast(Function, _compile_kernel(function, fastmath=_FASTMATH_FLAGS))


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small function that only kernels call. It is inlined into them, and cached as a part of them."""
    compile_function = numba.njit(fastmath=_FASTMATH_FLAGS, no_cpython_wrapper=True, forceinline=True, **_JIT_OPTIONS)
    return cast(Function, compile_function(function))


def replace_with_intrinsic(definition: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that replaces a Python function by the numba intrinsic `definition`, if the JIT is enabled."""
    return lambda function: function if numba.config.DISABLE_JIT else intrinsic(definition)


def _compile_kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Return the dispatcher of `function`, which compiles or loads it on the first call."""
    assert function.__annotations__["return"] in _ALLOWED_RETURN_TYPES, f"{function.__name__} may return only scalars"
    if numba.config.DISABLE_JIT:
        return np.errstate(all="ignore")(function)  # Compiled code does not warn of overflow or NaN either.
    dispatcher = numba.njit(**options, **_JIT_OPTIONS)(function)
    # An interrupt during compilation or loading would leave numba's locks held and its registries incomplete.
    compile_signature = dispatcher.compile
    dispatcher.compile = lambda signature: run_without_signals(partial(compile_signature, signature))
    _attach_cache(dispatcher)
    return dispatcher


def _attach_cache(dispatcher: Any) -> None:
    """Cache the machine code of `dispatcher` on disk, under a key that covers all sources of the engine."""
    # numba invalidates a kernel only when its own file changes, not when an inlined function does. Cache files are
    # named after the function, so the suffix prevents loading code that another version compiled.
    dispatcher.py_func.__qualname__ += f"_{compute_engine_digest()}"
    with suppress(RuntimeError):  # No cache directory is writable, so each process compiles for itself.
        dispatcher._cache = _FastLoadingCache(dispatcher.py_func)


@cache
def compute_engine_digest() -> str:
    """Return a short hash of the engine's source files, whether they are in a directory or in a zip file."""
    return hashlib.sha256(b"".join(_iter_sources(files("mixclust_db.engine")))).hexdigest()[:8]


def _iter_sources(directory: Traversable) -> Iterator[bytes]:
    """Yield the content of each Python file under `directory`, in a fixed order."""
    for path in sorted(directory.iterdir(), key=lambda path: path.name):
        if path.name.endswith(".py"):
            yield path.read_bytes()
        elif path.name != "__pycache__" and path.is_dir():
            yield from _iter_sources(path)


class _FastLoadingCache(FunctionCache):  # type: ignore[misc]
    """Loads machine code without `context.refresh()`, which imports all of numba's lowerings and scipy.linalg.

    With numba 0.68, that saves about 0.3 of the 1.4 CPU seconds from process start to a first result.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """Prints a notice at the first compilation, and pauses the garbage collector during each one.

    It needs no lock, because numba compiles on one thread at a time.
    """

    def __init__(self) -> None:
        self._has_printed_notice = False
        self._outermost_dispatcher: Any = None

    def on_start(self, compile_event: Any) -> None:
        dispatcher = compile_event.data["dispatcher"]
        if not dispatcher.py_func.__module__.startswith("mixclust_db"):
            return
        if not self._has_printed_notice:
            self._has_printed_notice = True
            print("mixclust: compiling what this call needs; later runs reuse it.", file=sys.stderr)
        if gc.isenabled():  # Garbage collection makes compilation about a sixth slower.
            gc.disable()
            self._outermost_dispatcher = dispatcher

    def on_end(self, compile_event: Any) -> None:
        if compile_event.data["dispatcher"] is self._outermost_dispatcher:
            self._outermost_dispatcher = None
            gc.enable()


event.register("numba:compile", _CompilationListener())
