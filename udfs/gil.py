"""Keep the Python thread state of DuckDB's threads between UDF calls.

Python creates a thread state when a thread that it did not start calls into it, and frees that state on return. That
maps and unmaps memory for every chunk, which costs about a tenth of the time of `predict`.
"""

import ctypes
import threading

# A retained state costs a few kilobytes for good, so only a query of more chunks than this retains one.
MIN_CHUNK_COUNT = 8

_thread = threading.local()


def retain_thread_state() -> None:
    """Add a reference to the calling thread's state, once, so that it outlives the current UDF call."""
    if not hasattr(_thread, "is_retained"):
        _thread.is_retained = True
        ctypes.pythonapi.PyGILState_Ensure()
