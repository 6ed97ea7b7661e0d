"""Registers the UDFs and the `mixclust` macros on a DuckDB connection."""

import threading
import uuid
from typing import Any

import duckdb
import pyarrow as pa

from mixclust_db.backends.duckdb.macros import build_macro_statements
from mixclust_db.backends.duckdb.model_lookup import add_connection
from mixclust_db.backends.duckdb.templates import quote_identifier, quote_literal, render_template
from mixclust_db.engine.model import Models
from mixclust_db.errors import MixclustError
from mixclust_db.io.scorer import Scorer
from mixclust_db.operations import get_calls
from mixclust_db.udfs.extension import EXTENSION_NAME, RESULT_TYPES
from mixclust_db.udfs.functions import list_udfs
from mixclust_db.udfs.native import install_handlers
from mixclust_db.udfs.state import STATES, QueryId

_REGISTRATION_LOCK = threading.Lock()
_SQL_TYPES = {
    pa.bool_(): "BOOLEAN",
    pa.date32(): "DATE",
    pa.int32(): "INTEGER",
    pa.int64(): "BIGINT",
    pa.float32(): "FLOAT",
    pa.float64(): "DOUBLE",
    pa.string(): "VARCHAR",
    pa.timestamp("us"): "TIMESTAMP",
}


def connect(*arguments: Any, **settings: Any) -> duckdb.DuckDBPyConnection:
    """Open a DuckDB connection on which the `mixclust` calls are available.

    Args:
        *arguments: Passed to `duckdb.connect`, such as the path of a database file.
        **settings: Passed to `duckdb.connect`, such as `read_only` or `config`.

    Returns:
        The connection, after `register`.

    Raises:
        MixclustError: The database file is named `mixclust`.
    """
    return register(duckdb.connect(*arguments, **settings))


def register(connection: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    """Add the `mixclust` macros to the connection's database, in memory. The database file is not changed.

    It is safe to call again, from any cursor or thread.

    Args:
        connection: An open DuckDB connection or cursor.

    Returns:
        The same connection.

    Raises:
        MixclustError: A database file is attached under the name `mixclust`.
    """
    # A cursor has its own transaction, so a rollback by the user removes nothing.
    with _REGISTRATION_LOCK, connection.cursor() as cursor:
        attached = cursor.sql("SELECT path FROM duckdb_databases() WHERE lower(database_name) = 'mixclust'").fetchall()
        if attached and attached[0][0] not in (None, ":memory:"):
            raise MixclustError(
                "The macros need a catalog named 'mixclust', but a database file has that name; "
                "rename the file, or ATTACH it under another name."
            )
        if not _can_execute(cursor, "SELECT mixclust_get_error(NULL) LIMIT 0"):
            _create_functions(cursor)
        if not (attached and _can_execute(cursor, "DESCRIBE FROM mixclust.main.help()")):
            _create_macros(cursor)
        [(database_id,)] = cursor.execute("SELECT mixclust.main._get_catalog()['database_id']").fetchall()
        add_connection(connection, database_id)
    return connection


def get_scored_models(connection: duckdb.DuckDBPyConnection) -> Models:
    """Return the models of the `cluster` or `predict` call that `connection` ran last, before any other call."""
    [(fields,)] = connection.execute("SELECT mixclust.main._get_query_id()").fetchall()
    states = STATES.list_connection_states(QueryId(**fields))
    return [state for state in states if isinstance(state, Scorer)][-1].models


def _can_execute(cursor: duckdb.DuckDBPyConnection, query: str) -> bool:
    """Return whether the catalog has every function that `query` calls."""
    try:
        cursor.execute(query).fetchall()
    except duckdb.CatalogException:
        return False
    return True


def _create_functions(cursor: duckdb.DuckDBPyConnection) -> None:
    install_handlers()
    settings: dict[str, Any] = {"type": "arrow", "null_handling": "special"}
    for udf in list_udfs():
        result_type = duckdb.sqltype(_format_sql_type(udf.result_type))
        cursor.create_function(udf.sql_name, udf.function, None, result_type, side_effects=not udf.is_pure, **settings)


def _create_macros(cursor: duckdb.DuckDBPyConnection) -> None:
    statements = [
        render_template("setup", database=quote_literal(str(uuid.uuid4()))),
        render_template("value_dissimilarity"),
        *_build_native_macros(cursor),
        *map(build_macro_statements, get_calls().values()),
    ]
    cursor.execute(";\n".join(statements))


def _build_native_macros(cursor: duckdb.DuckDBPyConnection) -> list[str]:
    """Return the macros that call the extension, or that return NULL in a database that was opened without it."""
    calls = {name: f"{EXTENSION_NAME}_{name}(handle, fields)" for name in RESULT_TYPES}
    has_extension = _can_execute(cursor, f"SELECT 0 AS handle, 0 AS fields, {', '.join(calls.values())} LIMIT 0")
    return [
        f"CREATE OR REPLACE MACRO mixclust.main._mixclust_{name}(handle, fields) AS {call if has_extension else 'NULL'}"
        for name, call in calls.items()
    ]


def _format_sql_type(arrow_type: pa.DataType) -> str:
    """Return DuckDB's name of `arrow_type`."""
    if pa.types.is_struct(arrow_type):
        fields = (f"{quote_identifier(field.name)} {_format_sql_type(field.type)}" for field in arrow_type)
        return f"STRUCT({', '.join(fields)})"
    if pa.types.is_list(arrow_type):
        return f"{_format_sql_type(arrow_type.value_type)}[]"
    if pa.types.is_map(arrow_type):
        return f"MAP({_format_sql_type(arrow_type.key_type)}, {_format_sql_type(arrow_type.item_type)})"
    return _SQL_TYPES[arrow_type]
