"""Runs a SQL call on data frames and models, by registering them as temporary views."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Self

import pyarrow as pa
from duckdb import DuckDBPyConnection, DuckDBPyRelation

from mixclust_db.backends.duckdb.catalog import register_temporarily
from mixclust_db.backends.duckdb.client import build_call_sql, fill_object_id, parse_call_options, translate_errors
from mixclust_db.backends.duckdb.model_lookup import declare_model
from mixclust_db.backends.duckdb.templates import join_with_commas, quote_identifier
from mixclust_db.connection import connect, register
from mixclust_db.engine.model import Models
from mixclust_db.engine.utils.signals import run_without_signals
from mixclust_db.errors import MixclustError
from mixclust_db.io.dataframes import (
    Data,
    FrameLibrary,
    append_columns,
    convert_unsupported_types,
    detect_frame_library,
    materialize_data,
    to_frame,
    validate_frame_library,
)
from mixclust_db.io.model_reader import read_models
from mixclust_db.io.scorer import get_output_names
from mixclust_db.operations import get_calls
from mixclust_db.operations.option_inheritance import resolve_refit_options

_MODEL_ARGUMENTS = ("model", "previous")
_NEEDS_CALLING_THREAD_QUERY = "SELECT current_setting('threads') = 1 OR current_setting('python_scan_all_frames')"

_thread_state = threading.local()


class ModelTable:
    """The state of a `Model`: its table, and the type of frame that it returns."""

    def __init__(self, rows: pa.Table, frames: FrameLibrary = "arrow") -> None:
        if not isinstance(rows, pa.Table):
            raise MixclustError(
                f"Model takes an Arrow table, but got a {type(rows).__name__}; use to_arrow_table(), or Model.load."
            )
        self.rows = rows
        self.frames = validate_frame_library(frames)

    @cached_property
    def _models(self) -> Models:
        """The decoded models, one for each partition."""
        return read_models(self.rows, "The model")

    def __reduce__(self) -> tuple[type[Self], tuple[pa.Table, FrameLibrary]]:
        return type(self), (self.rows, self.frames)  # The table is the only format that later releases can read.

    def _scan_source(self, call: str, data: Data, connection: DuckDBPyConnection | None, **options: Any) -> pa.Table:
        """Run a `call` that reads the model and the source `data`."""
        return run_call(call, connection, model=self, source=data, **fill_object_id(self._models, options))


def get_thread_connection() -> DuckDBPyConnection:
    """Return this thread's in-memory connection. Threads do not share one, since it runs one query at a time."""
    if not hasattr(_thread_state, "connection"):
        _thread_state.connection = connect()
        _thread_state.connection.execute("SET enable_progress_bar = false")
    connection: DuckDBPyConnection = _thread_state.connection
    return connection


def load_into_memory(data: Data) -> Data:
    """Return `data` as a frame that can be scanned repeatedly."""
    return data.to_arrow_table() if isinstance(data, DuckDBPyRelation) else materialize_data(data)


@contextmanager
def bind_arguments(
    connection: DuckDBPyConnection | None, arguments: Mapping[str, Any]
) -> Iterator[tuple[DuckDBPyConnection, dict[str, Any]]]:
    """Yield the connection to use, and `arguments` with each frame or model replaced by a temporary view's name."""
    with translate_errors(), ExitStack() as cleanup:
        con = register(connection) if connection else get_thread_connection()
        bound_arguments = dict(arguments)
        for name in ("source", *_MODEL_ARGUMENTS):
            value = arguments.get(name)
            if value is None or isinstance(value, str | os.PathLike):
                continue
            if isinstance(value, ModelTable):
                table = value.rows
            elif connection and isinstance(value, DuckDBPyRelation):
                table = value
            else:
                table = convert_unsupported_types(load_into_memory(value))
            bound_arguments[name] = cleanup.enter_context(register_temporarily(con, table, name))
            if name == "previous" and isinstance(value, ModelTable):
                cleanup.enter_context(declare_model(bound_arguments[name], value._models[0].options))
        if models := arguments.get("models"):
            views = (register_temporarily(con, model.rows, "model") for model in models)
            bound_arguments["models"] = [*map(cleanup.enter_context, views)]
        yield con, bound_arguments


def run_call(call: str, connection: DuckDBPyConnection | None, select_list: str = "*", /, **arguments: Any) -> pa.Table:
    """Run the SQL `call` with `arguments`, and return the columns in `select_list`."""
    with bind_arguments(connection, arguments) as (con, bound_arguments):
        query = f"SELECT {select_list} FROM {build_call_sql(call, **bound_arguments)}"

        def fetch_result() -> pa.Table:
            return con.sql(query).to_arrow_table()

        if connection and con.execute(_NEEDS_CALLING_THREAD_QUERY).fetchall()[0][0]:
            return fetch_result()
        # Without `con.interrupt`, DuckDB's other threads would finish their scans after Ctrl-C.
        return run_without_signals(fetch_result, stop=con.interrupt)


def label_data(call: str, data: Data, connection: DuckDBPyConnection | None, /, **arguments: Any) -> Any:
    """Run `cluster`, `predict` or `reasons` on `data`, and return a frame of the same type."""
    given = {name: value for name, value in arguments.items() if name not in _MODEL_ARGUMENTS}
    options = parse_call_options(call, given)
    if previous := arguments.get("previous"):
        options = resolve_refit_options(options, previous._models[0].options)
    if options.object_id or connection or isinstance(data, str | os.PathLike):
        return to_frame(run_call(call, connection, source=data, **arguments), detect_frame_library(data))

    # DuckDB returns only the added columns, in row order, so that the frame's own columns keep their types.
    with translate_errors():
        frame = load_into_memory(data)
    schema = get_calls()[call].schema
    output_columns = join_with_commas(map(quote_identifier, get_output_names(options, schema.names if schema else ())))
    return append_columns(frame, run_call(call, None, output_columns, source=frame, **arguments))
