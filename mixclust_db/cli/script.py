"""The implementation of `mixclust sql`, which runs the user's own statements."""

import os
import re
import sys
from itertools import pairwise
from pathlib import Path

import duckdb
import pyarrow as pa

from mixclust_db.backends.duckdb.client import validate_option_names
from mixclust_db.backends.duckdb.templates import quote_literal
from mixclust_db.cli.output import Output, write_document
from mixclust_db.cli.session import Session
from mixclust_db.errors import MixclustError
from mixclust_db.operations import get_calls

MAX_DISPLAYED_ROWS = 100
_MACRO_MISMATCH_ERROR = re.compile(r'Macro "?(\w+)"?\(\) does not support the supplied arguments')


def run_script(session: Session, argument: str, output: Output) -> None:
    """Run the statements that `argument` holds or names. A file gets the last result, and stdout gets every result."""
    script = _read_script(argument)
    session.inputs += [argument, script]
    output.validate_destination(session)
    statements = session.con.extract_statements(script)
    if not statements:
        raise MixclustError('There is no statement to run; try: mixclust sql "FROM mixclust.help()"')
    for statement in statements:
        try:
            _write_result(session, statement, output, should_write=statement is statements[-1] or not output.file)
        except duckdb.BinderException as error:
            if match := _MACRO_MISMATCH_ERROR.search(str(error)):
                _validate_option_names(statement.query, match[1].lower())
            raise


def _write_result(session: Session, statement: duckdb.Statement, output: Output, should_write: bool) -> None:
    """Run `statement`, and with `should_write` write its rows to `output`."""
    if statement.type == duckdb.StatementType.SELECT and should_write:
        query = f"FROM query({quote_literal(statement.query)})"
        output.write_rows(session, query, "Running", max_rows=MAX_DISPLAYED_ROWS)
        return
    with session.show_progress("Running"):
        rows = _run_statement(session, statement)
    if rows is None:
        if should_write and output.file:
            raise MixclustError(f"The statements ran, but the last one returns no rows to write to '{output.file}'.")
    elif statement.type == duckdb.StatementType.EXPLAIN and not output.path:
        write_document(session, "".join(rows.column(1).to_pylist()), "-", "the plan")
    elif should_write:
        query = f"FROM {session.register_table(rows, 'result')}"
        output.write_rows(session, query, "Running", max_rows=MAX_DISPLAYED_ROWS)


def _validate_option_names(query: str, call: str) -> None:
    """Raise MixclustError if `query` passes `call` an unknown option. DuckDB's own error does not name it."""
    encoded = query.encode()  # The offsets count bytes.
    offsets = [offset for offset, _ in duckdb.tokenize(query)]
    tokens = [encoded[start:end].decode().strip().strip('"').lower() for start, end in pairwise([*offsets, None])]
    open_calls = []
    for previous, token in pairwise(tokens):
        if token == "(":
            open_calls.append(previous)
        elif token == ")" and open_calls:
            open_calls.pop()
        elif token in (":=", "=>") and open_calls[-1:] == [call] and call in get_calls():
            validate_option_names(call, [previous])


def _run_statement(session: Session, statement: duckdb.Statement) -> pa.Table | None:
    """Run `statement` and return its rows, or None if it returns only a status."""
    result = session.con.sql(statement)
    rows = None if result is None else result.to_arrow_table()
    is_status = rows is not None and rows.column_names in (["Count"], ["Success"])
    return None if is_status and statement.type != duckdb.StatementType.SELECT else rows


def _read_script(argument: str) -> str:
    """Return the SQL in stdin for '-', in the file that `argument` names, or else in `argument` itself."""
    if argument != "-" and (os.path.isdir(argument) or not os.path.exists(argument)):
        if argument.lower().endswith(".sql") and " " not in argument:
            raise MixclustError(f"There is no file '{argument}'.")
        return argument
    try:
        return (sys.stdin.buffer.read() if argument == "-" else Path(argument).read_bytes()).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise MixclustError(f"'{argument}' is not UTF-8 text; save it again as UTF-8.") from None
