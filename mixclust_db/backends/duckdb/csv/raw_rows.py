"""Reads the data rows of regular CSV files as strings, without blank rows and a last row of totals."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import duckdb

from mixclust_db.backends.duckdb.csv.structure import CsvStructure
from mixclust_db.backends.duckdb.csv.value_formats import VALUE_FORMATS, ValueFormat
from mixclust_db.backends.duckdb.templates import join_with_commas, quote_literal
from mixclust_db.errors import MixclustError

# Empirical. Type inference tries every format on each sampled field, and a smaller sample needs more full scans.
SAMPLE_FIELD_COUNT, MIN_SAMPLE_ROWS = 8_000, 20
# Both are empirical, and trade dropping a data row against rejecting a true row of totals.
MAX_RELATIVE_ROUNDING_ERROR = 0.01
MIN_CONCLUSIVE_DIGITS = 3  # A shorter number, such as a rating, may equal a sum by chance.

BLANK_CHARACTERS = " \t\x1a-="
TOTALS_LABEL = r"(?i)\s*((grand )?totals?|sum|summe|gesamt|gesamtergebnis|totaal|totale):?\s*"


class RawRows(NamedTuple):
    """The data rows of the files, with string columns named c0, c1..."""

    table_sql: str  # A table expression.
    file_columns: Sequence[str]  # The columns that come from the files, and not from directories like year=2024.
    is_fully_sampled: bool
    totals_row: Sequence[str]  # The last row, if it is labelled as totals. It is not in `table_sql`.


def read_raw_rows(con: duckdb.DuckDBPyConnection, paths: Sequence[str], structure: CsvStructure) -> RawRows:
    """Scan the files, and create the view `sampled` in `con` with a sample that does not depend on row order.

    Raises:
        duckdb.Error: If a file is not regular CSV in UTF-8.
    """
    columns = [f"c{index}" for index in range(len(structure.names))]
    column_list = join_with_commas(columns)
    estimated_row_count = sum(map(os.path.getsize, paths)) // structure.mean_row_bytes
    sample_interval = 1 + estimated_row_count // max(SAMPLE_FIELD_COUNT // len(columns), MIN_SAMPLE_ROWS)
    path_list = join_with_commas(quote_literal(glob.escape(path)) for path in paths)
    column_types = join_with_commas(f"'{column}': 'VARCHAR'" for column in columns)
    scan = (
        f"read_csv([{path_list}], auto_detect := false, header := false, skip := {structure.skipped_row_count}, "
        f"delim := {quote_literal(structure.separator)}, quote := '\"', escape := '\"', nullstr := chr(1), "
        f"strict_mode := true, columns := {{{column_types}}})"
    )
    # The cheap test of the first field lets most rows skip the concatenation.
    has_no_value = f"trim(concat({column_list}), {quote_literal(BLANK_CHARACTERS)}) = ''"
    is_blank = f"CASE WHEN c0 < '0' OR starts_with(c0, '=') OR c0 IS NULL THEN {has_no_value} ELSE false END"
    label = join_with_commas(f"nullif({column}, '')" for column in columns[:3])
    is_totals = f"regexp_full_match(coalesce({label}, ''), {quote_literal(TOTALS_LABEL)})"
    con.execute(
        f"CREATE TABLE collected AS FROM {scan} "
        f"WHERE {is_blank} OR {is_totals} OR hash({column_list}) % {sample_interval} = 0"
    )

    filters = [f"NOT {is_blank}"] if con.execute(f"FROM collected WHERE {is_blank} LIMIT 1").fetchall() else ["true"]
    labelled_rows = con.execute(f"SELECT {column_list} FROM collected WHERE {is_totals} LIMIT 2").fetchall()
    totals_row: Sequence[str] = ()
    if len(labelled_rows) == 1 and re.search(r"\d", "".join(labelled_rows[0])):
        numbered_rows = f"(SELECT *, row_number() OVER () AS position FROM {scan} WHERE {filters[0]})"
        [(is_last,)] = con.execute(f"SELECT arg_max({is_totals}, position) FROM {numbered_rows}").fetchall()
        if is_last:
            totals_row = labelled_rows[0]
            filters.append(f"NOT {is_totals}")
    is_data = " AND ".join(filters)
    con.execute(f"CREATE VIEW sampled AS SELECT {column_list} FROM collected WHERE {is_data}")
    return RawRows(f"(FROM {scan} WHERE {is_data})", columns, sample_interval == 1, totals_row)


def validate_totals_row(
    con: duckdb.DuckDBPyConnection, rows: RawRows, formats: Mapping[str, ValueFormat | None], file_name: str
) -> None:
    """Raise MixclustError unless most numbers in `rows.totals_row` are column sums, or one conclusively is.

    "Total" may also be a data value, and the other numbers may be averages. `formats` is by raw column name.
    """
    texts, aggregates = [], []
    for (column, value_format), text in zip(formats.items(), rows.totals_row, strict=True):
        if text and value_format and value_format.kind == "numbers":
            # A total may have digit grouping, decimals or a unit that the values above it lack.
            candidates = [value_format, *(other for other in VALUE_FORMATS if other.has_unit)]
            readings = join_with_commas(candidate.parse(quote_literal(text)) for candidate in candidates)
            value = f"({value_format.build_conversion(column)})::DOUBLE"
            texts.append(text)
            aggregates.append(f"[sum({value}), max(abs({value})), count({value}), {readings}]")
    [results] = (
        con.execute(f"SELECT {join_with_commas(aggregates)} FROM {rows.table_sql}").fetchall() if texts else [()]
    )

    matches = []
    for text, (column_sum, max_magnitude, value_count, *totals) in zip(texts, results, strict=True):
        total = min((x for x in totals if x is not None), key=lambda x: abs(x - (column_sum or 0)), default=None)
        if total is not None and value_count and (total or max_magnitude):
            rounding_error = min((value_count + 1) / 2, MAX_RELATIVE_ROUNDING_ERROR * abs(total))
            matches.append(abs(total - column_sum) <= rounding_error + 1e-9 * value_count * max_magnitude)
            if matches[-1] and abs(total) != max_magnitude and len(re.findall(r"\d", text)) >= MIN_CONCLUSIVE_DIGITS:
                return
    if 2 * sum(matches) <= len(matches):
        cause = "is not the sum of the other rows" if matches else "has no number by which to check that"
        raise MixclustError(
            f"The last row of '{file_name}' is labelled {next(filter(None, rows.totals_row))!r}, but {cause}; "
            "remove it if it holds totals, or move it up if it is data."
        )
