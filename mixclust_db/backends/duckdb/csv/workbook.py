"""Converts one sheet of an Excel workbook to CSV, so that it gets the same structure detection and type inference."""

import os
from pathlib import Path

import fastexcel
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mixclust_db.errors import MixclustError, OptionReference, format_names, format_suggestion

MAX_INTEGER_MAGNITUDE = 1e18  # Larger numbers may overflow a BIGINT, and their digits would be typed as a code.
# fastexcel renders a time of day as a timestamp on this date, and a duration of a day or more on a later one.
_TIME_PREFIX = "1899-12-31 "


def convert_sheet(path: str, sheet: str | None, csv_path: Path) -> str:
    """Write the `sheet` of the workbook at `path` to `csv_path`, separated by commas, and return that path.

    Raises:
        MixclustError: If the workbook cannot be read, has no such `sheet`, or has several and `sheet` is None.
    """
    file_name = os.path.basename(path)
    try:
        reader = fastexcel.read_excel(path)
        sheet = _find_only_sheet(reader, file_name) if sheet is None else sheet
        if sheet not in reader.sheet_names:
            suggestion = format_suggestion(sheet, reader.sheet_names, "sheets")
            raise MixclustError(f"'{file_name}' has no sheet '{sheet}'. {suggestion}")
        # fastexcel gives a column one type. Strings round numbers to 9 decimals, floats also parse text cells, and
        # only Booleans are NULL for every text cell.
        texts, numbers, booleans = (
            reader.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype, eager=True).columns
            for dtype in ("string", "float", "boolean")
        )
    except fastexcel.FastExcelError as error:
        cause = str(error).partition("\n")[0]
        raise MixclustError(
            f"'{file_name}' cannot be read as a workbook ({cause}); save it again as .xlsx, without a password."
        ) from None
    if not texts:
        raise MixclustError(f"The source is empty: the sheet '{sheet}' of '{file_name}' has no header and no rows.")
    has_comma_numbers = any(_has_match(column, r"^\W*\d[\d.]*,\d") for column in texts)
    columns = [
        _format_dates(_format_numbers(*cells, has_comma_numbers))
        for cells in zip(texts, numbers, booleans, strict=True)
    ]
    table = pa.Table.from_arrays(columns, names=[""] * len(columns))
    pyarrow.csv.write_csv(table, csv_path, pyarrow.csv.WriteOptions(include_header=False))
    return str(csv_path)


def _find_only_sheet(reader: fastexcel.ExcelReader, file_name: str) -> str:
    """Return the name of the only visible sheet with cells, or raise MixclustError if there are several."""
    if len(reader.sheet_names) == 1:
        return reader.sheet_names[0]
    sheets = (reader.load_sheet(name, header_row=None, dtypes="string") for name in reader.sheet_names)
    sizes = {sheet.name: sheet.width * sheet.height for sheet in sheets if sheet.visible == "visible" and sheet.width}
    if len(sizes) > 1:
        option = OptionReference("sheet", max(sizes, key=sizes.__getitem__))
        raise MixclustError(t"'{file_name}' has the sheets {format_names(sizes)}; select one, as in {option}.")
    return next(iter(sizes or reader.sheet_names), "")


def _has_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())


def _format_numbers(texts: pa.Array, numbers: pa.Array, booleans: pa.Array, has_comma_numbers: bool) -> pa.Array:
    """Return `texts` with each numeric cell at full precision.

    With `has_comma_numbers`, 1.234 becomes 1.2340, which text cells with decimal commas cannot turn into 1234.
    """
    is_integer = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), MAX_INTEGER_MAGNITUDE))
    is_inexact = pc.and_(pc.is_valid(booleans), pc.invert(is_integer)).fill_null(False)
    exact_texts = numbers.cast(pa.string())
    if has_comma_numbers:
        exact_texts = pc.replace_substring_regex(exact_texts, r"\.\d{3}$", r"\00")
    return pc.if_else(is_inexact, exact_texts, texts)


def _format_dates(texts: pa.Array) -> pa.Array:
    """Return `texts` with times of day and dates in place of the timestamps that fastexcel renders for them."""
    if not _has_match(texts, r"^1900-\d\d-\d\d "):
        texts = pc.replace_substring_regex(texts, f"^{_TIME_PREFIX}", "")
    return pc.replace_substring_regex(texts, r"^(\d{4}-\d\d-\d\d) 00:00:00$", r"\1")
