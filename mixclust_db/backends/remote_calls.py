"""Runs any declared call on a model, and on the source of a `Backend`, from the call's declaration alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from mixclust_db.backends.base import Backend, build_model_scan_request
from mixclust_db.backends.duckdb.client import parse_call_options
from mixclust_db.engine.model import Models
from mixclust_db.errors import MixclustError, format_names
from mixclust_db.operations import get_calls
from mixclust_db.operations.model_scan import ModelScan
from mixclust_db.options import FILE_OPTIONS, Options, resolve_object_id

_TABLE_ARGUMENTS = ("source", "model")  # The interfaces take these as parameters of their own.


def parse_remote_options(call_name: str, arguments: Mapping[str, Any]) -> Options:
    """Parse the Python `arguments` of a call whose source is no file, and reject the options for files."""
    for name in FILE_OPTIONS:
        if arguments.get(name) is not None:
            raise MixclustError(f"{name} applies to a file, but the source of {call_name} is a table; remove it.")
    return parse_call_options(call_name, arguments, unsupported_names=(*FILE_OPTIONS, *_TABLE_ARGUMENTS))


def format_option_names(call_name: str) -> str:
    """Return the options that `parse_remote_options` accepts for a call, as text for a docstring."""
    options = get_calls()[call_name].options
    return format_names(name for name in options if name not in (*FILE_OPTIONS, *_TABLE_ARGUMENTS))


def run_model_call(call_name: str, models: Models, backend: Backend | None, options: Options) -> pa.Table | Models:
    """Return the result of a call on `models`: that of its aggregator on `backend`, or without one of its function."""
    call = get_calls()[call_name]
    if backend is None:
        if call.function is None:
            raise MixclustError(f"{call_name} reads a table, but none was given; add it after the model.")
        if call.validate:
            call.validate(options)
        return call.function(options, models)

    source_name, dialect_name = backend.get_sql_reference()
    options = replace(resolve_object_id(options, models[0].options), source=source_name)
    if "dialect" not in options.get_explicit_values():
        options = replace(options, dialect=dialect_name)
    assert call.aggregator is not None
    schema = backend.get_schema()
    result: Any = partial(call.aggregator, models, schema, options)
    aggregator = result()  # Validate before the scan starts.
    extra_names = aggregator.extra_column_names if isinstance(aggregator, ModelScan) else ()
    request = build_model_scan_request(models, schema, options, extra_names)
    for _ in range(call.scan_count):  # The result of each scan but the last creates the next aggregator.
        result = backend.run_model_scan(result, request)
    final_result: pa.Table | Models = result
    return final_result


def bind_model_calls(models: Models, backend: Backend) -> Callable[..., pa.Table]:
    """Return a function that takes a call's name and its Python options, and runs it on `models` and `backend`."""
    return lambda name, **options: run_model_call(name, models, backend, parse_remote_options(name, options))
