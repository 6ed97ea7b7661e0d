"""The UDFs. Each converts its Arrow arguments, calls the planner, a step or a row function, and converts the result.

Three generic ones drive every aggregator: `mixclust_create_state` runs a step and returns a handle to its result,
`mixclust_update` passes the aggregator a chunk, and `mixclust_finalize_*` runs a call's last step and returns its rows.
"""

import json
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mixclust_db.backends.duckdb.macros import build_call_query
from mixclust_db.backends.duckdb.model_lookup import Catalog
from mixclust_db.backends.duckdb.objects.store import ObjectStore
from mixclust_db.backends.duckdb.query_builder import get_result_udf_name
from mixclust_db.backends.duckdb.udf_registry import ROW_FUNCTIONS, STEPS, RowFunction
from mixclust_db.engine.utils.threads import ONE_BLAS_THREAD, limit_threads
from mixclust_db.errors import MixclustError
from mixclust_db.io.arrow_utils import build_list_array, get_struct_fields
from mixclust_db.io.model_writer import write_models
from mixclust_db.operations import get_calls
from mixclust_db.operations.value_dissimilarity import compare_lists
from mixclust_db.options import Options
from mixclust_db.udfs.state import STATES, QueryId


class Udf(NamedTuple):
    sql_name: str
    function: Callable[..., Any]
    result_type: pa.DataType
    is_pure: bool = False


@cache
def list_udfs() -> list[Udf]:
    """Return all UDFs. The cache keeps them alive, which DuckDB does not once the registering cursor is closed."""
    udfs = [
        _create_checked_udf("mixclust_plan", _plan_query, pa.string(), is_pure=True),
        _create_checked_udf("mixclust_create_state", _create_state, pa.int64()),
        Udf("mixclust_update", partial(_update_aggregator, True), pa.int32()),
        Udf("mixclust_update_unordered", partial(_update_aggregator, False), pa.int32()),
        Udf("mixclust_get_error", _get_error, pa.string()),
        _create_checked_udf("mixclust_compare_lists", compare_lists, pa.float64(), is_pure=True),
        *map(_create_row_udf, ROW_FUNCTIONS.values()),
    ]
    table_calls = (call for call in get_calls().values() if call.schema and not call.row_function)
    for sql_name, schema in {get_result_udf_name(call): call.schema for call in table_calls}.items():
        row_type = pa.struct(schema)
        udfs.append(_create_checked_udf(sql_name, partial(_finalize_call, row_type), pa.list_(row_type)))
    return udfs


def _create_checked_udf(
    sql_name: str, function: Callable[..., pa.Array], result_type: pa.DataType, is_pure: bool = False
) -> Udf:
    """Return a UDF whose value is a struct of `result` and `error`, for `_unwrap_result` in sql/setup.sql."""
    outcome_type = pa.struct({"result": result_type, "error": pa.string()})

    def run_udf(*arguments: pa.ChunkedArray) -> pa.Array:
        row_count = len(arguments[0])
        try:
            fields = [function(*map(_combine_chunks, arguments)), pa.nulls(row_count, pa.string())]
        except MixclustError as error:
            fields = [pa.nulls(row_count, result_type), pa.repeat(_format_error(error), row_count)]
        return pa.StructArray.from_arrays(fields, type=outcome_type)

    return Udf(sql_name, run_udf, outcome_type, is_pure)


def _plan_query(
    call_name: pa.Array, arguments: pa.Array, enclosing_call: pa.Array, catalog: pa.Array, unsupported_setting: pa.Array
) -> pa.Array:
    """Return the text of a call's query. Each argument has one row."""
    if setting := unsupported_setting[0].as_py():
        raise MixclustError(f"The calls cannot run while {setting} is on; run SET {setting} = false first.")
    call = get_calls()[call_name[0].as_py()]
    query = build_call_query(call, arguments[0].as_py() or {}, Catalog(**catalog[0].as_py()), enclosing_call[0].as_py())
    return pa.repeat(query, 1)


def _create_state(
    query_ids: pa.Array, step_name: pa.Array, options: pa.Array, thread_count: pa.Array, inputs: pa.StructArray
) -> pa.Array:
    """Run a step, and return a handle to its result. If it fails, free all states of the query."""
    query_id = QueryId(**query_ids[0].as_py())
    STATES.free_earlier_queries(query_id)
    try:
        if len(query_ids) > 1:
            raise MixclustError(
                "DuckDB would run this call once for each outer row of a correlated subquery or LATERAL join; "
                "put it, or the view that holds it, in a CTE before that: WITH scored AS MATERIALIZED (FROM ...)."
            )
        state = _run_step(step_name, options, thread_count, inputs)
    except BaseException as error:
        STATES.free_query(query_id, error)
        raise
    return pa.repeat(STATES.add_state(query_id, state, thread_count[0].as_py()), 1)


def _update_aggregator(is_ordered: bool, rows: pa.ChunkedArray) -> pa.Array | pa.Table:
    """Pass a chunk to its aggregator, under a lock if `is_ordered`. Return 0 for each row, or NULL on an error."""
    chunk = _combine_chunks(rows)
    handle = _get_handle(chunk, "_mixclust_handle")
    try:
        entry = STATES.get_entry(handle)
        entry.update_aggregator(chunk, is_ordered)
        entry.example_chunk = chunk
    except BaseException as error:
        STATES.free_state(handle, error)
        if not isinstance(error, MixclustError):
            raise
        return pa.nulls(len(chunk), pa.int32())
    return _get_zeros(len(chunk))


def _finalize_call(row_type: pa.StructType, *step_arguments: pa.Array) -> pa.Array:
    """Run the last step of a call, and return its table, or the table of its models, as one list of `row_type`."""
    result = _run_step(*step_arguments)
    table = result if isinstance(result, pa.Table) else write_models(result)
    columns = [_combine_chunks(column) for column in table.columns]
    return build_list_array(pa.StructArray.from_arrays(columns, type=row_type), [len(table)])


def _create_row_udf(row_function: RowFunction) -> Udf:
    """Return the UDF of `row_function`. On an error it returns NULLs, and `mixclust_get_error` has the message."""
    sql_name, function, result_type = row_function
    schema = pa.schema({"result": result_type})

    def run_udf(rows: pa.ChunkedArray) -> pa.Array | pa.Table:
        chunk = _combine_chunks(rows)
        handle = _get_handle(chunk, "_mixclust_handle")
        try:
            entry = STATES.get_entry(handle)
            with limit_threads(entry.thread_count):
                results = [function(entry.state, batch) for batch in _resolve_objects(chunk)]
            entry.example_chunk = chunk
        except MixclustError as error:
            STATES.free_state(handle, error)
            return pa.nulls(len(chunk), result_type)
        # DuckDB would wrap an array in a table too, but more slowly.
        return pa.Table.from_arrays([pa.concat_arrays(results) if len(results) > 1 else results[0]], schema=schema)

    return Udf(sql_name, run_udf, result_type)


def _get_error(handles: pa.ChunkedArray) -> pa.Array:
    return pa.repeat(_format_error(STATES.get_error(handles[0].as_py())), len(handles))


def _run_step(step_name: pa.Array, options: pa.Array, thread_count: pa.Array, inputs: pa.StructArray) -> Any:
    """Run a step on the arguments that `QueryBuilder` wrote. The first input is only a state to free."""
    with limit_threads(thread_count[0].as_py()), ONE_BLAS_THREAD:
        _, *values = map(_convert_input, inputs.flatten())
        return STEPS[step_name[0].as_py()].function(Options.parse(json.loads(options[0].as_py())), *values)


def _convert_input(value: pa.Array) -> Any:
    """Convert a step input: a struct of `handle` (which is freed) or of `shared` to a state, and rows to a table."""
    if pa.types.is_struct(value.type) and value.type.names == ["handle"]:
        return STATES.remove_state(_get_handle(value, "handle"))
    if pa.types.is_struct(value.type) and value.type.names == ["shared"]:
        return STATES.get_entry(_get_handle(value, "shared")).state
    if pa.types.is_list(value.type) and pa.types.is_struct(value.type.value_type):
        return pa.Table.from_arrays(get_struct_fields(value.flatten()), value.type.value_type.names)
    return value[0].as_py()


def _resolve_objects(chunk: pa.StructArray) -> Iterable[pa.StructArray]:
    """Return a chunk of rows as it is, and look up a chunk of object indices (see sql/object_indices.sql)."""
    if chunk.type.get_field_index("_mixclust_objects") < 0:
        return (chunk,)
    objects: ObjectStore = STATES.get_entry(_get_handle(chunk, "_mixclust_objects")).state
    return objects.iter_chunks(chunk.field("_mixclust_object").to_numpy())


def _get_handle(chunk: pa.StructArray, field_name: str) -> int:
    """Return the handle in a field that has the same value in every row."""
    handle: int = chunk.field(field_name)[0].as_py()
    return handle


@cache
def _get_zeros(row_count: int) -> pa.Table:
    """Return a cached table of zeros, the result that DuckDB imports fastest."""
    return pa.table({"result": np.zeros(row_count, np.int32)})


def _combine_chunks(array: pa.ChunkedArray) -> pa.Array:
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def _format_error(error: MixclustError) -> str:
    return f"mixclust: {error}"
