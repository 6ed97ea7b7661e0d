"""Copies a file that DuckDB's strict reader rejects to regular UTF-8 CSV, or reports its first malformed line."""

import csv
import io
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from mixclust_db.backends.duckdb.csv.header import Row
from mixclust_db.backends.duckdb.csv.raw_rows import BLANK_CHARACTERS, TOTALS_LABEL
from mixclust_db.backends.duckdb.csv.structure import CsvStructure, open_text
from mixclust_db.errors import MixclustError

_COMMENT_LINE = re.compile(r"\s*(#|```|\(\d+ rows?).*")


def write_regular_copy(path: str, encoding: str | None, structure: CsvStructure, copy_path: Path) -> str:
    """Write a line of placeholders and the data rows of the file at `path` to `copy_path`, and return that path.

    Raises:
        MixclustError: If the file is not in `encoding`, or a row is malformed.
    """
    with io.TextIOWrapper(pa.output_stream(copy_path), encoding="utf-8", newline="") as copy:
        writer = csv.writer(copy, delimiter=structure.separator, lineterminator="\n")
        writer.writerow("c" * len(structure.names))
        writer.writerows(_iter_data_rows(path, encoding, structure))
    return str(copy_path)


def _iter_data_rows(path: str, encoding: str | None, structure: CsvStructure) -> Iterator[Row]:
    """Yield the rows of the file without its preamble, blank lines, comments and trailing separators."""
    width, file_name = len(structure.names), os.path.basename(path)
    min_width = max((position for position, name in enumerate(structure.names, 1) if name), default=width)
    with open_text(path, encoding) as stream:
        # A title may have stray quotes, which only the reader of the data rows rejects.
        preamble = csv.reader(stream, delimiter=structure.separator, skipinitialspace=True)
        list(islice(preamble, structure.skipped_row_count))
        reader = csv.reader(stream, delimiter=structure.separator, skipinitialspace=True, strict=True)
        line_number, error = preamble.line_num + 1, None
        try:
            for row in reader:
                if len(row) == width or not _is_skipped(row):
                    if error:
                        raise error
                    if len(row) < min_width or "".join(row[width:]).strip():
                        error = _create_width_error(file_name, line_number, row, structure)
                        if len(row) > width or not _may_hold_totals(row):  # Only a last row of totals may be short.
                            raise error
                    yield row[:width] + [""] * (width - len(row))
                line_number = preamble.line_num + reader.line_num + 1
        except csv.Error:
            raise MixclustError(
                f"In '{file_name}', line {line_number} has a quote that is not closed at the end of its field, "
                "or a field of over 2 MB; close the quote, write it twice inside quotes, or shorten the field."
            ) from None


def _is_skipped(row: Row) -> bool:
    """Return whether `row` is blank, a rule of dashes or a comment."""
    return not "".join(row).strip(BLANK_CHARACTERS) or (len(row) == 1 and bool(_COMMENT_LINE.fullmatch(row[0])))


def _may_hold_totals(row: Row) -> bool:
    return bool(re.fullmatch(TOTALS_LABEL, next(filter(None, row), "")) and re.search(r"\d", "".join(row)))


def _create_width_error(file_name: str, line_number: int, row: Row, structure: CsvStructure) -> MixclustError:
    width = len(structure.names)
    if len(row) > width:
        cause = f"has more fields than the {width} columns; put quotes around values that contain the separator"
    elif len(row) == 1 and width > 2:
        cause = f"has one field, but the table has {width} columns; remove that line"
    else:
        cause = f"has fewer fields than the {width} columns; add a separator for each missing value, at its position"
    text = structure.separator.join(row)[:60]
    return MixclustError(f"In '{file_name}', line {line_number}, which starts {text!r}, {cause}.")
