"""Builds the SQL of a call from Python values, and translates DuckDB errors to `MixclustError`."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

import duckdb
import numpy as np

from mixclust_db.backends.duckdb.templates import Sql, join_with_commas, quote_identifier, quote_literal
from mixclust_db.engine.model import Models
from mixclust_db.errors import MixclustError, format_suggestion, restore_error
from mixclust_db.operations import get_calls
from mixclust_db.options import Options

# DuckDB reports Ctrl-C as error text, whether it arrives in its own loop, in a UDF or while it scans a frame.
_INTERRUPT_ERROR = re.compile(r"Query interrupted$|(.*(UDF|failed): |[\w ]+: )?KeyboardInterrupt(:|$)")
_MIXCLUST_ERROR = re.compile(r"mixclust: (.*)", re.DOTALL)
_RECURSIVE_MACRO_ERROR = re.compile(r'recursively expand table macro "(\w+)"')
# DuckDB appends the generated query, or the settings of its reader, to its message.
_ERROR_DETAILS = re.compile(r"\n\s*(LINE \d+:|Possible (fixes|Solution)|The search space|Stack Trace).*", re.DOTALL)


def parse_call_options(call: str, arguments: Mapping[str, Any], unsupported_names: Collection[str] = ()) -> Options:
    """Parse the Python `arguments` of `call`, raising the errors that SQL would. A value of None is omitted."""
    given = {name: _to_builtin(value) for name, value in arguments.items() if value is not None}
    validate_option_names(call, given, unsupported_names)
    return Options.parse(given)


def validate_option_names(call: str, names: Collection[str], unsupported_names: Collection[str] = ()) -> None:
    """Raise MixclustError if `call` lacks one of the options `names`, or it is in `unsupported_names`."""
    declared_names = (*get_calls()[call].arguments, *get_calls()[call].options)
    parameter_names = [name for name in declared_names if name not in unsupported_names]
    for name in sorted(set(names).difference(parameter_names)):
        raise MixclustError(f"{call} has no option '{name}'. {format_suggestion(name, parameter_names, 'options')}")


def build_call_sql(call: str, /, **arguments: Any) -> Sql:
    """Return the table expression for `call`, such as `mixclust.fit("source" := 't', "k" := 3)`."""
    values = parse_call_options(call, arguments).get_explicit_values()
    given = (name for name, value in arguments.items() if value is not None)
    named_arguments = join_with_commas(f"{quote_identifier(name)} := {_format_literal(values[name])}" for name in given)
    return Sql(f"mixclust.main.{quote_identifier(call)}({named_arguments})")


def fill_object_id(models: Models, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scoring `options`, with the `object_id` of the fit unless they give another."""
    object_id = options.get("object_id")
    return {**options, "object_id": models[0].options.object_id if object_id is None else object_id}


def _to_builtin(value: Any) -> Any:
    """Convert NumPy values, pandas indexes, sets and paths to the built-in types that options accept."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.datetime64):  # With nanosecond precision, `tolist` returns an integer.
        return str(value)
    if isinstance(value, Mapping):
        return {_to_builtin(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else value


def _format_literal(value: Any) -> str:
    """Format a parsed option value as a SQL literal."""
    if isinstance(value, str):
        return quote_literal(value)
    if isinstance(value, Mapping):
        entries = join_with_commas(f"{_format_literal(key)}: {_format_literal(item)}" for key, item in value.items())
        return f"MAP {{{entries}}}"
    if isinstance(value, tuple):
        return f"[{join_with_commas(map(_format_literal, value))}]"
    return f"{value!r}::DOUBLE" if isinstance(value, float) else repr(value)


@contextmanager
def translate_errors() -> Iterator[None]:
    """Reraise DuckDB errors as `MixclustError`, without the generated SQL, and Ctrl-C as `KeyboardInterrupt`."""
    try:
        yield
    except (duckdb.Error, RuntimeError) as error:
        if _INTERRUPT_ERROR.match(str(error)):
            raise KeyboardInterrupt from None
        if isinstance(error, duckdb.InterruptException) or not isinstance(error, duckdb.Error):
            raise
        message = _ERROR_DETAILS.sub("", str(error)).strip()
        if match := _MIXCLUST_ERROR.search(message):
            raise restore_error(match[1]) from None
        if match := _RECURSIVE_MACRO_ERROR.search(message):
            raise MixclustError(
                f"An argument reads a view that calls {match[1]}, and DuckDB cannot expand a macro inside itself; "
                "store the view in a table first."
            ) from None
        raise MixclustError(re.sub(r"\s*\n\s*", " ", message)) from error
