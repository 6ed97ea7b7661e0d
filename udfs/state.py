"""The Python state of running queries, which SQL refers to by integer handles.

DuckDB does not report that a query has failed, was interrupted or has scored its last row. So a state is freed when
the next step takes it, or when its connection starts another query. Only a closed connection or cursor leaves states
behind. When those accumulate, DuckDB is asked which connections are open, and the states of the others are freed.
"""

import threading
from collections import OrderedDict
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import pyarrow as pa

from mixclust_db.backends.duckdb.model_lookup import list_open_connections
from mixclust_db.engine.utils.threads import limit_threads
from mixclust_db.errors import MixclustError
from mixclust_db.udfs.gil import MIN_CHUNK_COUNT, retain_thread_state
from mixclust_db.udfs.scoring import VectorScorer
from mixclust_db.udfs.vectors import RowBuffer

# The most recently used states are always kept, and closed connections are looked up each time the registry has grown
# by this many. Empirical: it trades the memory of abandoned states against the cost of lookups.
RECENT_STATE_COUNT = 16
MAX_ERROR_COUNT = 256  # An error is needed only until the other threads of its query have stopped.


class QueryId(NamedTuple):
    """Identifies a query in this process, as `_get_query_id` in sql/setup.sql returns it."""

    database_id: str
    connection_id: int
    query_number: int

    @property
    def connection(self) -> tuple[str, int]:
        return self.database_id, self.connection_id


@dataclass
class StateEntry:
    """A state, and what the UDFs have learnt about the chunks that it receives."""

    query_id: QueryId
    state: Any
    thread_count: int  # DuckDB's setting `threads`.
    use_count: int = 0
    example_chunk: pa.StructArray | None = None  # One that an Arrow UDF has processed.
    needs_python: bool = False  # Whether native.py has found that it can process no chunk.
    vector_scorer: VectorScorer | None = None
    row_buffers: dict[int, RowBuffer] = field(default_factory=dict)  # Those of native.py, by thread.
    _update_lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_long_scan(self) -> bool:
        return self.use_count > MIN_CHUNK_COUNT

    def update_aggregator(self, chunk: pa.StructArray, is_ordered: bool) -> None:
        """Pass `chunk` to the state, which is an aggregator. Unless `is_ordered`, several threads may do so at once."""
        with self._update_lock if is_ordered else nullcontext(), limit_threads(self.thread_count):
            self.state.update(chunk)

    def flush(self) -> None:
        """Pass the state the rows that were collected for it. Its scan must have ended."""
        while self.row_buffers:
            buffer = self.row_buffers.popitem()[1]
            if buffer.row_count:
                self.state.update(buffer.to_arrow())


class StateRegistry:
    """Maps handles to states. It is thread-safe."""

    def __init__(self) -> None:
        self._entries: OrderedDict[int, StateEntry] = OrderedDict()  # The least recently used first.
        self._errors: OrderedDict[int, str] = OrderedDict()  # The message of the error that freed each handle.
        self._handles = count(1)
        self._cleanup_threshold = 2 * RECENT_STATE_COUNT
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._entries)

    def add_state(self, query_id: QueryId, state: Any, thread_count: int = 1) -> int:
        """Store `state`, and return its handle."""
        with self._lock:
            handle = next(self._handles)
            self._entries[handle] = StateEntry(query_id, state, thread_count)
        if len(self._entries) > self._cleanup_threshold:
            self._free_closed_connections()
        return handle

    def get_entry(self, handle: int) -> StateEntry:
        """Return the entry of `handle`. Raises the error of `get_error` if it was freed."""
        with self._lock:
            if handle not in self._entries:
                raise self.get_error(handle)
            self._entries.move_to_end(handle)
            entry = self._entries[handle]
            entry.use_count += 1
        if entry.is_long_scan:
            retain_thread_state()
        return entry

    def get_error(self, handle: int) -> MixclustError:
        """Return the error that explains why `handle` has no state."""
        default = f"Query state {handle} was freed, because its connection was closed or reused; run the query again."
        return MixclustError(self._errors.get(handle, default))

    def list_connection_states(self, query_id: QueryId) -> list[Any]:
        """Return the states that the latest call has left on the connection of `query_id`."""
        with self._lock:
            return [entry.state for entry in self._entries.values() if entry.query_id.connection == query_id.connection]

    def remove_state(self, handle: int) -> Any:
        """Free `handle`, and return its state."""
        with self._lock:
            entry = self.get_entry(handle)
            self.free_state(handle)
        entry.flush()
        return entry.state

    def free_state(self, handle: int, error: BaseException | None = None) -> None:
        """Free `handle`. Other threads of a failed query may still ask for it, and then get the same `error`."""
        with self._lock:
            if self._entries.pop(handle, None) and isinstance(error, MixclustError):
                self._errors[handle] = str(error)
                if len(self._errors) > MAX_ERROR_COUNT:
                    self._errors.popitem(last=False)

    def free_query(self, query_id: QueryId, error: BaseException | None = None) -> None:
        """Free all states of a query."""
        with self._lock:
            for handle, entry in list(self._entries.items()):
                if entry.query_id == query_id:
                    self.free_state(handle, error)

    def free_earlier_queries(self, query_id: QueryId) -> None:
        """Free the states of other queries on the same connection, which runs one query at a time."""
        with self._lock:
            for handle, entry in list(self._entries.items()):
                if entry.query_id.connection == query_id.connection and entry.query_id != query_id:
                    self.free_state(handle)

    def _free_closed_connections(self) -> None:
        """Free the states of closed connections, except for the most recently used states."""
        with self._lock:
            candidates = [(handle, entry.query_id) for handle, entry in self._entries.items()][:-RECENT_STATE_COUNT]
        database_ids = {query_id.database_id for _, query_id in candidates}
        open_ids_by_database = {database_id: list_open_connections(database_id) for database_id in database_ids}
        for handle, query_id in candidates:
            open_ids = open_ids_by_database[query_id.database_id]
            if open_ids is not None and query_id.connection_id not in open_ids:
                self.free_state(handle)
        self._cleanup_threshold = max(len(self._entries), RECENT_STATE_COUNT) + RECENT_STATE_COUNT


STATES = StateRegistry()
