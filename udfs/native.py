"""The handlers of the functions in extension.py. Each does the work of an Arrow UDF, or leaves a chunk to it.

A query calls `coalesce(native function, Arrow UDF)`, and a handler declines a chunk by returning NULL for all rows.
The first chunks of a scan go to the Arrow UDF, which records their Arrow type and prepares the state. After that,
kernels collect the chunks into large Arrow arrays for an aggregator, or score them.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from mixclust_db.engine.scoring.cost_model import NO_DETAILS, to_row_scores
from mixclust_db.engine.scoring.kernels import N_DETAILS
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int32Array
from mixclust_db.errors import MixclustError
from mixclust_db.io.batching import DUCKDB_CHUNK_ROWS, compute_batch_size
from mixclust_db.udfs.extension import HANDLERS, bind_function, call_function
from mixclust_db.udfs.scoring import VectorScorer
from mixclust_db.udfs.state import STATES, StateEntry
from mixclust_db.udfs.vectors import RowBuffer, plan_layout

MAX_COLLECTED_STRING_BYTES = 2**24  # For one column. It bounds the memory of a scan of long strings.
# For each thread of an unordered scan. Such a buffer fills a run of the object grouper, which then concatenates none.
UNORDERED_BUFFER_VALUES = 2**21

# Takes the state, the struct vector of the rows, their number and the result vector. Returns False to decline.
type _ChunkProcessor = Callable[[StateEntry, int, int, int], bool]

_get_chunk_size, _get_argument = bind_function("data_chunk_get_size", 1), bind_function("data_chunk_get_vector", 2)
_get_data, _get_child = bind_function("vector_get_data", 1), bind_function("struct_vector_get_child", 2)


@cache
def install_handlers() -> None:
    """Make the functions of the extension callable."""
    processors: dict[str, _ChunkProcessor] = {
        "update": partial(_update_aggregator, True),
        "update_unordered": partial(_update_aggregator, False),
        "predict_clusters": _predict_clusters,
        "score_rows": _score_rows,
    }
    HANDLERS.update({name: partial(_handle_chunk, process) for name, process in processors.items()})


def _handle_chunk(process: _ChunkProcessor, chunk: int, output: int) -> None:
    """Pass the arguments (handle, row) in `chunk` to `process`, or set `output` to NULL."""
    row_count = _get_chunk_size(chunk)
    if not row_count:
        return
    handle = ctypes.c_int64.from_address(_get_data(_get_argument(chunk, 0))).value
    try:
        entry = STATES.get_entry(handle)
        is_ready = entry.is_long_scan and entry.example_chunk is not None and not entry.needs_python
        if is_ready and process(entry, _get_argument(chunk, 1), row_count, output):
            return
    except BaseException as error:
        STATES.free_state(handle, error)
        if not isinstance(error, MixclustError):  # The Arrow UDF reports it.
            raise
    _write_validity(output, np.zeros(row_count, bool))


def _update_aggregator(is_ordered: bool, entry: StateEntry, vector: int, row_count: int, output: int) -> bool:
    """Collect the rows, and update the aggregator when a buffer is full. `StateEntry.flush` passes on the last ones."""
    key = 0 if is_ordered else threading.get_ident()  # An ordered scan can move from one thread to another.
    if (buffer := entry.row_buffers.get(key)) is None:
        layout = plan_layout(vector, entry.example_chunk)
        if layout is None:
            entry.needs_python = True
            return False
        width = max(len(layout.fields) - 1, 1)  # Without the handle.
        capacity = compute_batch_size(width) if is_ordered else max(UNORDERED_BUFFER_VALUES // width, DUCKDB_CHUNK_ROWS)
        buffer = entry.row_buffers[key] = RowBuffer(layout, capacity)
    if buffer.string_bytes > MAX_COLLECTED_STRING_BYTES or not buffer.append(vector, row_count):
        full_buffer, buffer = buffer, RowBuffer(buffer.layout, buffer.capacity)
        entry.row_buffers[key] = buffer
        if full_buffer.row_count:
            entry.update_aggregator(full_buffer.to_arrow(), is_ordered)
        if not buffer.append(vector, row_count):
            return False
    _view_memory(_get_data(output), row_count, np.int32).fill(0)
    return True


def _predict_clusters(entry: StateEntry, vector: int, row_count: int, output: int) -> bool:
    return _score_chunk(entry, vector, _view_memory(_get_data(output), row_count, np.int32), NO_DETAILS)


def _score_rows(entry: StateEntry, vector: int, row_count: int, output: int) -> bool:
    ids, details = np.empty(row_count, np.int32), np.empty((N_DETAILS, row_count))
    if not _score_chunk(entry, vector, ids, details):
        return False
    has_unlabelled_rows = np.count_nonzero(ids) < row_count
    for index, values in enumerate(to_row_scores(details)):
        field = _get_child(output, index)
        _view_memory(_get_data(field), row_count, values.dtype.type)[:] = values
        if has_unlabelled_rows:
            _write_validity(field, ids > 0)
    return True


def _score_chunk(entry: StateEntry, vector: int, ids: Int32Array, details: Float64Array) -> bool:
    scorer = entry.vector_scorer or VectorScorer.from_scorer(entry.state, vector, entry.example_chunk)
    entry.vector_scorer, entry.needs_python = scorer, scorer is None
    return scorer is not None and scorer.score(vector, ids, details, entry.example_chunk)


def _view_memory(address: int, count: int, dtype: Any) -> Any:
    """Return the `count` values at `address` as a writable array."""
    return np.frombuffer(_create_buffer_type(count, dtype).from_address(address), dtype)


@cache
def _create_buffer_type(count: int, dtype: Any) -> Any:
    return ctypes.c_char * (count * np.dtype(dtype).itemsize)


def _write_validity(vector: int, is_valid: BoolArray) -> None:
    """Set the rows of `vector` to NULL where `is_valid` is False."""
    bitmap = np.packbits(is_valid, bitorder="little")
    call_function("vector_ensure_validity_writable", vector)
    _view_memory(call_function("vector_get_validity", vector), len(bitmap), np.uint8)[:] = bitmap
