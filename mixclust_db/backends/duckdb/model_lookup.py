"""What the planner can learn about a call's tables at bind time, through a cursor of a registered connection.

The connection that runs the call is locked while it binds, and DuckDB accepts no subquery as an argument of
`query`. A cursor sees only committed tables, views and files: no CTE, temp table, data frame or uncommitted change.
So a result of this module is a prediction, which the planned query must verify.
"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import duckdb

from mixclust_db.backends.duckdb.templates import Sql, quote_literal
from mixclust_db.errors import MixclustError
from mixclust_db.options import Options

# A lookup takes milliseconds, or seconds on a remote file. The limit ends a wait for a lock that the calling
# query holds indirectly: FORCE CHECKPOINT blocks new transactions until the open ones end.
LOOKUP_TIMEOUT_SECONDS = 10.0

# The database id of each registered connection. Weak references keep no database, or its file lock, alive.
_DATABASE_IDS: WeakKeyDictionary[duckdb.DuckDBPyConnection, str] = WeakKeyDictionary()
_DATABASE_IDS_LOCK = threading.Lock()
_DECLARED_OPTIONS: dict[str, Options] = {}
_LOOKUP_THREAD = threading.local()

# Receives each call that a lookup binds: the name of its table macro (None if it was expanded in SELECT text) and
# the options of its model. It returns True to abort the lookup's query.
type CallObserver = Callable[[str | None, Options], bool]


def add_connection(connection: duckdb.DuckDBPyConnection, database_id: str) -> None:
    """Let lookups in the database `database_id` use cursors of `connection`, for as long as it is open."""
    with _DATABASE_IDS_LOCK:
        _DATABASE_IDS[connection] = database_id


@contextmanager
def declare_model(table_name: str, options: Options) -> Iterator[None]:
    """Tell the planner the stored `options` of a model that is registered under the unique `table_name`."""
    _DECLARED_OPTIONS[table_name] = options
    try:
        yield
    finally:
        del _DECLARED_OPTIONS[table_name]


def get_call_observer() -> CallObserver | None:
    """Return the observer of the lookup that runs on this thread, or None if the user's own query is binding."""
    return getattr(_LOOKUP_THREAD, "observer", None)


@dataclass(frozen=True)
class Catalog:
    """The database and settings of the connection that binds a call, as `_get_catalog` in sql/setup.sql gives them."""

    database_id: str
    search_path: str
    may_read_files: bool
    thread_count: int

    def read_model_options(self, argument_text: str, table: Sql) -> Options | None:
        """Return the stored options of the model in `table`, or None if a cursor cannot read it.

        `argument_text` is the argument that `table` was made from. If `table` is computed by a call, such as a view
        over `fit`, that call is only planned, not run, and the result is its options.
        """
        if argument_text in _DECLARED_OPTIONS:
            return _DECLARED_OPTIONS[argument_text]
        results: list[Options] = []

        def record_call(name: str | None, options: Options) -> bool:
            results.append(options)
            return True

        def read_header(cursor: duckdb.DuckDBPyConnection) -> None:
            # All partitions of a model have the same options, except for k.
            query = f"SELECT details FROM {table} WHERE kind = 'header' AND format_version IS NOT NULL LIMIT 1"
            for (details,) in cursor.execute(query).fetchall():
                # The query reports a damaged model when it reads the whole table.
                with suppress(ValueError, TypeError, KeyError, AttributeError, MixclustError):
                    results.append(Options.parse(json.loads(details)["options"]))

        self.run_lookup(table, read_header, record_call)
        return results[0] if results else None

    def run_lookup(
        self, table: Sql, lookup: Callable[[duckdb.DuckDBPyConnection], None], observer: CallObserver
    ) -> None:
        """Call `lookup` with a new cursor, on a thread of its own. A DuckDB error or a timeout ends it silently.

        `table` is what the lookup reads. It is skipped within a lookup of the same table, as in a cyclic view.
        """
        enclosing_tables = getattr(_LOOKUP_THREAD, "tables", ())
        cursor = None if table in enclosing_tables else _open_cursor(self.database_id)
        if cursor is None:
            return

        def run_query() -> None:
            _LOOKUP_THREAD.observer, _LOOKUP_THREAD.tables = observer, (*enclosing_tables, table)
            if self.search_path:
                cursor.execute(f"SET search_path = {quote_literal(self.search_path)}")
            lookup(cursor)

        _run_with_timeout(cursor, run_query)


def list_open_connections(database_id: str) -> set[int] | None:
    """Return the ids of the open connections and cursors of a database, or None if the lookup fails."""
    cursor = _open_cursor(database_id)
    if cursor is None:
        return set()
    results: list[set[int]] = []

    def run_query() -> None:
        rows = cursor.execute("SELECT DISTINCT connection_id FROM duckdb_live_query_metrics()").fetchall()
        results.append({connection_id for (connection_id,) in rows})

    _run_with_timeout(cursor, run_query)
    return results[0] if results else None


def _open_cursor(database_id: str) -> duckdb.DuckDBPyConnection | None:
    """Return a new cursor of a database, or None if all of its registered connections are closed."""
    with _DATABASE_IDS_LOCK:
        connections = [connection for connection, key in _DATABASE_IDS.items() if key == database_id]
    for connection in connections:
        with suppress(duckdb.Error):
            return connection.cursor()
    return None


def _run_with_timeout(cursor: duckdb.DuckDBPyConnection, run_query: Callable[[], None]) -> None:
    """Call `run_query` on a new thread, and close `cursor`. A DuckDB error or a timeout ends it silently."""

    def run_and_close() -> None:
        with suppress(duckdb.Error), cursor:
            run_query()

    thread = threading.Thread(target=run_and_close, name="mixclust-lookup", daemon=True)
    thread.start()
    try:
        thread.join(LOOKUP_TIMEOUT_SECONDS)
    finally:
        if thread.is_alive():
            with suppress(duckdb.Error):
                cursor.interrupt()
