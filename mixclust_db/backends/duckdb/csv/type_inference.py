"""Infers the type of each column of a CSV file from all of its rows.

A sample proposes candidate formats, and one scan tries them on every field. A field that a candidate cannot parse is
added to the sample, and the candidates of its column are selected again.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import duckdb

from mixclust_db.backends.duckdb.csv.raw_rows import RawRows, read_raw_rows, validate_totals_row
from mixclust_db.backends.duckdb.csv.structure import CsvStructure
from mixclust_db.backends.duckdb.csv.value_formats import (
    CANONICAL_INTEGER,
    CONFLICTING_FORMATS,
    LEADING_ZERO_PATTERN,
    VALUE_FORMATS,
    ValueFormat,
    build_null_check,
    extract_unit,
    parse_string,
)
from mixclust_db.backends.duckdb.templates import Sql, join_with_commas, quote_identifier, quote_literal
from mixclust_db.encoders.code import has_code_name
from mixclust_db.errors import MixclustError

_CODE_VALUE = re.compile(r"(?=.*[A-Z])(?=.*\d)[-A-Za-z\d/_]+|\d+-\d+")


class SampledValue(NamedTuple):
    """A distinct non-missing value of a column."""

    text: str
    frequency: int
    unit: str
    is_parsable: Sequence[bool]  # By each of VALUE_FORMATS.


@dataclass
class CsvColumn:
    """The sampled values of a column, and the format inferred from them."""

    raw_name: str  # c0, c1...
    name: str  # From the header, or ''.
    values: list[SampledValue] = field(default_factory=list)
    verified_formats: set[ValueFormat] = field(default_factory=set)  # They parse every row.
    value_format: ValueFormat | None = None  # Set after all rows are checked. None for a string column.
    ambiguity: str | None = None  # Why it stays a string column although it looks like numbers or dates.

    @property
    def unit(self) -> str:
        """The first unit among the values, or ''."""
        return next((value.unit for value in self.values if value.unit), "")

    def build_expression(self, as_string: bool = False) -> Sql:
        """Return SQL for the column's typed value or, with `as_string`, its text."""
        if self.value_format and not as_string:
            return self.value_format.build_conversion(self.raw_name)
        # Among codes such as 'DE' or 'EMEA', 'NA' is Namibia or North America.
        has_only_codes = all(re.fullmatch("[A-Z]{2,5}", value.text) for value in self.values)
        return parse_string(self.raw_name, keep_na=has_only_codes)

    def is_lossy(self, *kinds: str) -> bool:
        """Return whether the format is one of `kinds`, and a parsed value may not determine its original text."""
        value_format = self.value_format
        return value_format is not None and value_format.kind in kinds and value_format is not CANONICAL_INTEGER

    def find_unparsable_values(self, value_format: ValueFormat) -> list[SampledValue]:
        """Return the sampled values that `value_format` cannot parse, or that have another unit than the column."""
        index, units = VALUE_FORMATS.index(value_format), ("", self.unit)
        return [value for value in self.values if not (value.is_parsable[index] and value.unit in units)]

    def find_candidate_formats(self) -> list[ValueFormat]:
        """Return the first format that parses every sampled value, and a conflicting one if that does too."""
        matching = (candidate for candidate in VALUE_FORMATS if not self.find_unparsable_values(candidate))
        first = next(matching, None)
        if first is None:
            return []
        conflicting = [candidate for candidate in matching if candidate.name == CONFLICTING_FORMATS.get(first.name)]
        can_differ = first.kind == "dates" or any(re.search("[.,]", value.text) for value in self.values)
        return [first, *conflicting[:1]] if can_differ else [first]


@dataclass
class CsvSchema:
    """The raw rows of a set of files, and their typed columns by name."""

    rows: RawRows
    columns: Mapping[str, CsvColumn]
    _collisions: dict[str, Sequence[str]] = field(default_factory=dict)

    def build_select(self, string_columns: Collection[str]) -> Sql:
        """Return a parenthesized SELECT of the typed rows, in which `string_columns` keep their text."""
        select_list = join_with_commas(
            f"{column.build_expression(as_string=name in string_columns)} AS {quote_identifier(name)}"
            for name, column in self.columns.items()
        )
        raw_columns = join_with_commas(self.rows.file_columns)
        return Sql(f"(SELECT {select_list}, * EXCLUDE ({raw_columns}) FROM {self.rows.table_sql})")

    def find_collision(self, name: str) -> Sequence[str]:
        """Scan column `name` for two texts with the same parsed value, such as 1.1 and 1.10. Return () if none."""
        column = self.columns[name]
        if name not in self._collisions and column.is_lossy("numbers", "dates"):
            text, value = column.build_expression(as_string=True), column.build_expression()
            query = (
                f"SELECT min({text}) AS min_text, max({text}) AS max_text FROM {self.rows.table_sql} "
                f"WHERE {value} IS NOT NULL GROUP BY {value} HAVING min_text <> max_text ORDER BY min_text LIMIT 1"
            )
            with _open_private_connection() as con:
                self._collisions[name] = con.execute(query).fetchone() or ()
        return self._collisions.get(name, ())


def infer_schema(paths: Sequence[str], structure: CsvStructure) -> CsvSchema:
    """Infer the column types of the files at `paths`, which share `structure`.

    Raises:
        duckdb.Error: If a file is not regular CSV in UTF-8.
        MixclustError: If the header has too few names, or a last row labelled as totals holds none.
    """
    file_name = os.path.basename(paths[0])
    with _open_private_connection() as con:
        rows = read_raw_rows(con, paths, structure)
        columns = [CsvColumn(f"c{index}", name) for index, name in enumerate(structure.names)]
        _add_values(con, columns, "sampled UNPIVOT (text FOR raw_name IN (COLUMNS(*)))")
        while not rows.is_fully_sampled and (counterexamples := _find_counterexamples(con, rows, columns)):
            _add_values(con, columns, f"(VALUES {join_with_commas(counterexamples)}) AS t(raw_name, text)")
        if any(column.values for column in columns[structure.header_width :]):
            raise MixclustError(
                f"The header of '{file_name}' has {structure.header_width} names, but its rows have {len(columns)} "
                "fields; add the missing names, at the start if the rows begin with row names."
            )

        detected_formats = _detect_unambiguous_formats(columns)
        for column in columns:
            column.value_format = _select_format(column.find_candidate_formats(), detected_formats, structure.separator)
            column.ambiguity = None if column.value_format else _describe_ambiguity(column)
        if rows.totals_row:
            validate_totals_row(con, rows, {column.raw_name: column.value_format for column in columns}, file_name)

    columns = [column for column in columns if column.name or column.values] or columns
    return CsvSchema(rows, dict(zip(_make_unique_names(columns), columns, strict=True)))


def _open_private_connection() -> duckdb.DuckDBPyConnection:
    """Open a new in-memory database, since a UDF that queries its own database deadlocks."""
    return duckdb.connect().execute("SET enable_progress_bar = false")


def _add_values(con: duckdb.DuckDBPyConnection, columns: Sequence[CsvColumn], table_sql: str) -> None:
    """Append the values in `table_sql`, a table of `raw_name` and `text`, to the samples of `columns`."""
    checks = join_with_commas(f"{value_format.parse('text')} IS NOT NULL" for value_format in VALUE_FORMATS)
    # One cheap test lets plain words skip all the formats.
    may_be_typed = "regexp_matches(text, '(?i)\\pN|inf|true|false')"
    columns_by_raw_name = {column.raw_name: column for column in columns}
    for raw_name, text, frequency, unit, is_parsable in con.execute(
        f"SELECT raw_name, trim(text), n, {extract_unit('text')}, CASE WHEN {may_be_typed} THEN [{checks}] END "
        f"FROM (SELECT raw_name, text, count(*) AS n FROM {table_sql} GROUP BY ALL) "
        f"WHERE NOT {build_null_check('text')} ORDER BY n DESC, text"
    ).fetchall():
        is_parsable = is_parsable or [False] * len(VALUE_FORMATS)
        has_unit = any(value_format.has_unit for value_format in compress(VALUE_FORMATS, is_parsable))
        value = SampledValue(text, frequency, unit if unit and has_unit else "", is_parsable)
        columns_by_raw_name[raw_name].values.append(value)


def _find_counterexamples(con: duckdb.DuckDBPyConnection, rows: RawRows, columns: Sequence[CsvColumn]) -> list[str]:
    """Try each unverified candidate format on all rows, and mark those that pass as verified.

    Returns one SQL tuple of (raw_name, text) for each candidate that fails.
    """
    candidates = [
        (column, value_format)
        for column in columns
        for value_format in column.find_candidate_formats()
        if value_format not in column.verified_formats
    ]
    if not candidates:
        return []
    aggregates = join_with_commas(_build_failure_aggregate(*candidate) for candidate in candidates)
    [texts] = con.execute(f"SELECT {aggregates} FROM {rows.table_sql}").fetchall()
    counterexamples = []
    for (column, value_format), text in zip(candidates, texts, strict=True):
        if text is None:
            column.verified_formats.add(value_format)
        else:
            counterexamples.append(f"('{column.raw_name}', decode(unhex('{text.encode().hex()}')))")
    return counterexamples


def _build_failure_aggregate(column: CsvColumn, value_format: ValueFormat) -> str:
    """Return SQL for the smallest non-missing text of `column` that `value_format` cannot parse."""
    text = column.raw_name
    is_parsable = f"{value_format.parse(text)} IS NOT NULL"
    if value_format.has_unit:
        is_parsable += f" AND {extract_unit(text)} IN ('', {quote_literal(column.unit)})"
    return f"min(CASE WHEN {is_parsable} THEN NULL WHEN NOT {build_null_check(text)} THEN {text} END)"


def _detect_unambiguous_formats(columns: Sequence[CsvColumn]) -> set[str]:
    """Return the names of the formats that are the only candidate of a column with separators between digits."""
    return {
        candidates[0].name
        for column in columns
        if any(re.search(r"\d[-.,/]\d", value.text) for value in column.values)
        and len(candidates := column.find_candidate_formats()) == 1
    }


def _select_format(candidates: Sequence[ValueFormat], detected_formats: set[str], separator: str) -> ValueFormat | None:
    """Select among conflicting `candidates` by the other columns or, for numbers, by the file's `separator`."""
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    detected = [candidate for candidate in candidates if candidate.name in detected_formats]
    if len(detected) == 1:
        return detected[0]
    # Files with decimal commas are usually separated by semicolons, and never by commas.
    first = candidates[0]
    is_conventional = separator == "," or (not first.has_unit and separator != ";")
    return first if first.kind == "numbers" and is_conventional else None


def _describe_ambiguity(column: CsvColumn) -> str | None:
    """Return why a string `column` may be meant as numbers or dates, with a hint, or None if it is plain text."""
    if candidates := column.find_candidate_formats():
        if candidates[0].kind == "dates":
            return (
                f"has dates such as {column.values[0].text!r}, and none shows whether the day or the month "
                "comes first; write them as YYYY-MM-DD"
            )
        example = next(value.text for value in column.values if re.search("[.,]", value.text))
        return (
            f"has numbers such as {example!r}, and none shows whether the separator is for decimals or for thousands; "
            "write them without grouping, or with another number of decimals"
        )
    if zero_padded := _find_zero_padded_decimal(column):
        return (
            f"has values such as {zero_padded!r}, which may be numbers or codes; "
            "remove the leading zeros if they are numbers"
        )

    typed_formats = [candidate for candidate in VALUE_FORMATS if candidate.kind in ("numbers", "dates")]
    best = min(typed_formats, key=lambda candidate: _count_rows(column.find_unparsable_values(candidate)))
    unparsable = column.find_unparsable_values(best)
    has_mostly_typed_rows = 2 * _count_rows(unparsable) <= _count_rows(column.values)
    # Most rows may say 'unknown' while the many other distinct values are measurements.
    has_mostly_typed_values = len(column.values) > 10 * len(unparsable)
    if not (has_mostly_typed_rows or has_mostly_typed_values):
        return None
    if best.kind == "numbers" and _is_code_column(column, unparsable):
        return None
    example = next(value.text for value in column.values if value not in unparsable[:50])
    return f"holds {best.kind} such as {example!r}, but also {unparsable[0].text[:60]!r}; correct or empty such fields"


def _count_rows(values: Iterable[SampledValue]) -> int:
    return sum(value.frequency for value in values)


def _find_zero_padded_decimal(column: CsvColumn) -> str | None:
    """Return a value with a leading zero, if all values are decimals with the same number of fractional digits."""
    matches = [re.fullmatch(r"-?\d+[.,](\d+)", value.text) for value in column.values]
    if not all(matches) or len({len(match[1]) for match in matches if match}) > 1:
        return None
    return next((value.text for value in column.values if re.fullmatch(LEADING_ZERO_PATTERN, value.text)), None)


def _is_code_column(column: CsvColumn, unparsable: Sequence[SampledValue]) -> bool:
    """Return whether a mostly numeric column holds codes, such as diagnoses, invoice numbers or postcodes."""
    if any(re.fullmatch(LEADING_ZERO_PATTERN, value.text) for value in unparsable):
        return True
    numeric_texts = {value.text for value in column.values} - {value.text for value in unparsable}
    if not all(text.isdecimal() for text in numeric_texts):
        return False
    lengths = set(map(len, numeric_texts))
    has_fixed_length = len(lengths) == 1 and min(lengths) >= 4
    has_code_value = any(_CODE_VALUE.fullmatch(value.text) for value in unparsable)
    return (has_fixed_length and has_code_value) or has_code_name(column.name)


def _make_unique_names(columns: Sequence[CsvColumn]) -> list[str]:
    """Return the column names, with missing and duplicate ones replaced as DuckDB would replace them."""
    names: dict[str, str] = {}
    for column in columns:
        base_name = name = column.name or f"column{column.raw_name.removeprefix('c')}"
        duplicate_count = 0
        while name.lower() in names:
            duplicate_count += 1
            name = f"{base_name}_{duplicate_count}"
        names[name.lower()] = name
    return list(names.values())
