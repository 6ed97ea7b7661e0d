"""Detects the structure of a CSV file from its first lines: the separator, the lines to skip and the column names.

DuckDB's sniffer is not used, because it takes a title for the header, and reads a file with one irregular line as a
single column.
"""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple, TextIO

import pyarrow as pa

from mixclust_db.backends.duckdb.csv.header import Row, find_header
from mixclust_db.errors import MixclustError, OptionReference

SEPARATORS = ("\t", ";", ",", "|")  # In order of preference on a tie, since a comma may be a decimal comma.
# How much of a file is inspected. Empirical: more costs start-up time.
PROBE_CHARACTER_COUNT, PROBE_ROW_COUNT = 1 << 20, 200

_LINE_ENDING = re.compile(r"\r\n?|\n")

csv.field_size_limit(max(csv.field_size_limit(), 2_000_000))  # DuckDB's limit on a line.


class CsvStructure(NamedTuple):
    """The settings with which to read a file."""

    separator: str
    skipped_row_count: int  # Rows before the first row of data.
    names: tuple[str, ...]  # '' where the header has none.
    header_width: int  # If the header is shorter than the rows, their remaining fields must be empty.
    has_uniform_line_endings: bool  # Otherwise DuckDB may skip every row, and raise no error.
    mean_row_bytes: int


@contextmanager
def open_text(path: str, encoding: str | None) -> Iterator[TextIO]:
    """Open a file that may be compressed, and raise MixclustError if `encoding`, by default UTF-8, cannot decode it."""
    file_name, option = os.path.basename(path), OptionReference("encoding", "cp1252")
    try:
        stream = io.TextIOWrapper(pa.input_stream(path), encoding=encoding or "utf-8-sig", newline="")
    except LookupError, ValueError:
        raise MixclustError(
            f"encoding must be a text encoding such as 'cp1252' or 'utf-16', but it is {encoding!r}."
        ) from None
    try:
        with stream:
            yield stream
    except UnicodeError:
        raise MixclustError(
            f"'{file_name}' is not {encoding!r} text; set encoding to the one in which it was saved."
            if encoding
            else t"'{file_name}' is not UTF-8 text; name its encoding, as in {option} for Excel on Western Windows "
            t"('utf-16' for its Unicode Text), or save it again as \"CSV UTF-8\"."
        ) from None


def detect_structure(path: str, encoding: str | None, separator: str | None) -> CsvStructure:
    """Detect the structure of the file at `path`, including its `separator` if that is None.

    Raises:
        MixclustError: If the file is empty or not in `encoding`, or its header is ambiguous.
    """
    with open_text(path, encoding) as stream:
        text = stream.read(PROBE_CHARACTER_COUNT).removeprefix("\N{BYTE ORDER MARK}")
    if not text.strip():
        raise MixclustError(f"The source is empty: '{os.path.basename(path)}' has no header and no rows.")
    separator = separator or _detect_separator(text)
    rows = _split_rows(text, separator)
    width_counts = Counter(len(row) for row in rows if any(row))
    width = max(width_counts, key=lambda width: (width_counts[width], width), default=1)
    data_start, header = find_header(rows, width, os.path.basename(path))
    if data_start and _has_row_names(text, rows[data_start - 1], rows[data_start:], width):
        header = ["", *rows[data_start - 1]]
    names = [unicodedata.normalize("NFC", name) for name in header] + [""] * (width - len(header))
    # DuckDB adopts the first line ending, even if it is inside quotes. The probe may end between a CR and its LF.
    unquoted = re.sub(r'"[^"]*"', "", text.rstrip("\r"))
    line_endings = {*_LINE_ENDING.findall(text)[:1], *_LINE_ENDING.findall(unquoted)}
    return CsvStructure(
        separator=separator,
        skipped_row_count=data_start,
        names=tuple(names),
        header_width=len(header) or width,
        has_uniform_line_endings=len(line_endings) < 2,
        mean_row_bytes=len(text) // (1 + text.count("\n")) + 1,
    )


def _split_rows(text: str, separator: str) -> list[Row]:
    """Parse the first rows of `text` with `separator`, and strip their fields."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return [[field.strip() for field in row] for row in islice(reader, PROBE_ROW_COUNT)]


def _detect_separator(text: str) -> str:
    """Return the separator that splits `text` most regularly, or a tab if it has a single column."""
    splits = {separator: [*filter(any, _split_rows(text, separator))] for separator in SEPARATORS}
    separator = max(SEPARATORS, key=lambda separator: _score_split(splits[separator]))
    if not _score_split(splits[separator]):
        return "\t"
    header, *data_rows = splits[separator]
    is_numeric = all(re.fullmatch(r"-?[\d.]+(,\d+)?", ",".join(row)) for row in data_rows)
    is_decimal_comma = separator == "," and len(header) == 1 and is_numeric and not re.search(r'\d",', text)
    return "\t" if is_decimal_comma else separator


def _score_split(rows: Sequence[Row]) -> float:
    """Score from 0 to 2 how regularly a separator has split `rows`. It is 0 if most rows have a single field."""
    widths = [len(row) for row in rows if len(row) > 1]
    if not widths or 2 * len(widths) < len(rows):
        return 0.0
    return (len(widths) + max(Counter(widths).values())) / len(rows)


def _has_row_names(text: str, header: Row, data_rows: Sequence[Row], width: int) -> bool:
    """Return whether each row starts with a unique quoted name that has no header field, as R's write.table writes."""
    full_rows = [row for row in data_rows if len(row) == width]
    if len(header) != width - 1 or not any(header) or not any(row[-1] for row in full_rows):
        return False
    row_names = {row[0] for row in full_rows}
    quoted_first_fields = set(re.findall(r'(?:^|[\r\n])"([^"]*)"', text))
    # Quotes indicate row names only if they were not needed to protect a separator.
    is_always_quoted = header[0] in quoted_first_fields or all(map(str.isdecimal, row_names))
    return len(row_names) == len(full_rows) and row_names <= quoted_first_fields and is_always_quoted
