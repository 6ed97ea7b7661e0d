"""Finds where the data of a CSV file starts, and its column names, by comparing its first rows with the rows below.

A row is data if its fields are typical of their columns. Above the data, the first mostly filled row has the names.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import Literal

from mixclust_db.backends.duckdb.csv.value_formats import NULL_MARKERS
from mixclust_db.errors import MixclustError

type Row = list[str]
type FieldType = Literal["date", "number", "word"]

# All are empirical, and trade misread first rows against errors about ambiguity.
MAX_PREAMBLE_ROWS = 50
TYPED_ROW_COUNT = 20  # The last rows of the probe, which give the columns their types.
MIN_NAMED_SHARE = 0.7  # Of the fields of the fullest row above the data. A sparser row has titles or group names.
MIN_ROWS_PER_CATEGORY = 5  # With fewer, a value is often unique in its column.
MIN_LABEL_COUNT = 3  # Fewer atypical fields may be those of an unusual respondent.
MIN_EVIDENCE_ROWS = 10  # Among fewer rows, a data row is often unlike all the others.
MIN_LONG_SERIES_LENGTH = 6  # This many numbers rarely follow a pattern by chance.

_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}.*|\d{4}-\d\d|\d\d?:\d\d.*|\d\d?[ -][A-Za-z]{3,9}[ -]\d{2,4}")
_NUMBER = re.compile(r"[-+−($€£\s]*[.,]?\d[\d.,'\s]*(e[-+]?\d+)?[-%)€\s]*", re.IGNORECASE)
_PLACEHOLDERS = ("Response", "Open-Ended Response")  # SurveyMonkey's labels below a question with a single column.


class _ColumnProfile:
    """The non-missing values of a column in some rows, and their most frequent type."""

    def __init__(self, rows: Sequence[Row], index: int) -> None:
        self.values = [row[index] for row in rows if index < len(row) and row[index].lower() not in NULL_MARKERS]
        types = Counter(map(_classify_field, self.values[-TYPED_ROW_COUNT:]))
        self.field_type = max(types, key=types.__getitem__, default=None)
        self.is_typed = self.field_type in ("date", "number")

    def is_atypical_word(self, word: str) -> bool:
        """Return whether `word` is new to a column of numbers, of dates or of a few categories."""
        is_categorical = 0 < MIN_ROWS_PER_CATEGORY * len(set(self.values)) <= len(self.values)
        return (self.is_typed or is_categorical) and word not in self.values

    def is_atypical_number(self, number: float, margin: float = 0) -> bool:
        """Return whether `number` is beyond the values by `margin` times their range, or is the only integer."""
        values = _parse_numbers(self.values).values()
        low, high = min(values, default=number), max(values, default=number)
        is_only_integer = not margin and number.is_integer() and not any(map(float.is_integer, values))
        return is_only_integer or not low - margin * (high - low) <= number <= high + margin * (high - low)


def find_header(rows: Sequence[Row], width: int, file_name: str) -> tuple[int, Row]:
    """Return the index of the first data row among `rows` of about `width` fields, and the names, which may be empty.

    Raises:
        MixclustError: If a first row of numbers may be either names or data.
    """
    filled_rows = [*filter(any, rows)]
    profiles = [_ColumnProfile(filled_rows[len(filled_rows) // 2 :], index) for index in range(width)]
    data_start = next((i for i, row in enumerate(rows[:MAX_PREAMBLE_ROWS]) if _has_typed_fields(row, profiles)), None)
    # If no better header precedes it, the first row of numbers may itself be the header.
    if data_start is not None and _find_names(rows, data_start + 1, width) == data_start:
        data_start += _is_numeric_header(rows[data_start], [*filter(any, rows[data_start + 1 :])], file_name)
    index = _find_names(rows, data_start, width)
    if index is None:
        return data_start or 0, []

    # Questions that span many columns leave their row sparser than that of the labels below it.
    if index and any(rows[index - 1][:1]) and not rows[index][0] and set(rows[index]) & set(_PLACEHOLDERS):
        index -= 1
    names, data_start = rows[index], index + 1
    while data_start < len(rows) and _is_label_row(rows[data_start], names, [*filter(any, rows[data_start + 1 :])]):
        if "" in rows[data_start]:  # Otherwise it describes the columns, as Qualtrics' further rows do.
            names = _combine_names(names, rows[data_start])
        data_start += 1
    return data_start, names


def _classify_field(field: str) -> FieldType | None:
    """Return the apparent type of `field`, or None if it is a missing value."""
    if field.lower() in NULL_MARKERS:
        return None
    return "date" if _DATE.fullmatch(field) else "number" if _NUMBER.fullmatch(field) else "word"


def _has_typed_fields(row: Row, profiles: Sequence[_ColumnProfile]) -> bool:
    """Return whether `row` has numbers and dates in the columns of those types."""
    matches = [
        field_type == profile.field_type
        for field, profile in zip(row, profiles, strict=False)
        if profile.is_typed and (field_type := _classify_field(field))
    ]
    return bool(matches) and all(matches) and 2 * len(row) > len(profiles)


def _find_names(rows: Sequence[Row], data_start: int | None, width: int) -> int | None:
    """Return the index of the first mostly filled row before `data_start`, which is None in a file of words."""
    preamble = rows[: MAX_PREAMBLE_ROWS if data_start is None else data_start]
    # The first field is not counted: a title fills it, and the header of a data frame's index leaves it empty.
    filled_counts = [sum(map(bool, row[1:] if width > 1 else row)) for row in preamble]
    used_column_count = sum(any(row[column] for row in rows if column < len(row)) for column in range(1, width))
    max_filled_count = max(filled_counts, default=0)
    if not max_filled_count or (data_start is not None and 2 * max_filled_count < used_column_count):
        return None
    if data_start is None and width > 2 and all(rows[0]) and list(map(len, rows[:2])) == [width - 1, width]:
        return 0  # Among words, only its width distinguishes a header that lacks one name from a title.
    return next(index for index, count in enumerate(filled_counts) if count >= MIN_NAMED_SHARE * max_filled_count)


def _is_label_row(row: Row, names: Row, later_rows: Sequence[Row]) -> bool:
    """Return whether `row` continues the header `names`: it has no id, and words that its columns do not have."""
    if not (any(row) and names[0] and later_rows) or {"date", "number"} & set(map(_classify_field, row)):
        return False
    words = {index: field for index, field in enumerate(row) if _classify_field(field)}
    profiles = {index: _ColumnProfile(later_rows, index) for index in {0, *words}}
    new_words = {index: word for index, word in words.items() if word not in profiles[index].values}
    if "" in row and set(new_words.values()) & set(_PLACEHOLDERS):
        return True
    lacks_id = profiles[0].is_typed and 0 in new_words if row[0] else all(later_row[0] for later_row in later_rows)
    labels = {0, *(i for i, word in words.items() if not any(names[i : i + 1]) or profiles[i].is_atypical_word(word))}
    return lacks_id and len(labels) >= max(MIN_LABEL_COUNT, len(words.keys() - new_words.keys() - labels))


def _combine_names(questions: Row, labels: Row) -> Row:
    """Return 'question - label' for each column. A label below an empty field belongs to the preceding question."""
    names, question = [], ""
    for field, label in zip_longest(questions, labels, fillvalue=""):
        question = field or question
        names.append(f"{question} - {label}" if label and label not in _PLACEHOLDERS else field)
    return names


def _is_numeric_header(row: Row, later_rows: Sequence[Row], file_name: str) -> bool:
    """Return whether the numbers in `row` are names: a series that `later_rows` are not, and unlike their values."""
    later_rows = [later_row for later_row in later_rows if later_row != row]  # Concatenated files repeat their header.
    profiles = [_ColumnProfile(later_rows, index) for index in range(len(row))]
    types, numbers = [*map(_classify_field, row)], _parse_numbers(row)
    is_repeated = [row[index] in profiles[index].values for index, kind in enumerate(types) if kind == "word"]
    if "date" in types or (is_repeated and all(is_repeated)):
        return False

    def is_mostly_atypical(margin: float) -> bool:
        return 2 * sum(profiles[index].is_atypical_number(x, margin) for index, x in numbers.items()) > len(numbers)

    series = _classify_series([*numbers.values()])
    later_series = (_classify_series([x for i, x in _parse_numbers(r).items() if i in numbers]) for r in later_rows)
    if series and 2 * sum(other == series for other in later_series) > len(later_rows):
        return False
    has_enough_rows = len(later_rows) >= MIN_EVIDENCE_ROWS
    is_usual = series in ("years", "indices")  # These need less evidence than other series.
    if series == "consecutive years" or (series == "indices" and not row[0]):
        return True
    if series and (len(numbers) >= MIN_LONG_SERIES_LENGTH or ((is_usual or has_enough_rows) and is_mostly_atypical(0))):
        return True
    if is_usual or (0 not in numbers and (series or (has_enough_rows and is_mostly_atypical(1)))):
        raise MixclustError(
            f"In '{file_name}', the row that starts {', '.join(row)[:60]!r} may be a header of numbers or data; "
            "put a letter in one of its numbers if it is the header, or else add a header above it."
        )
    return False


def _parse_numbers(fields: Row) -> dict[int, float]:
    """Return the plain numbers in `fields` by index. A number with digit grouping or a unit is not a name."""
    matches = (re.fullmatch(r"-?\d+([.,]\d+)?", field) for field in fields)
    return {index: float(match[0].replace(",", ".")) for index, match in enumerate(matches) if match}


def _classify_series(numbers: Sequence[float]) -> Literal["consecutive years", "years", "indices", "steps"] | None:
    """Return the pattern of column names that `numbers` follow, or None."""
    steps = {round(after - before, 9) for before, after in pairwise(numbers)}
    if steps and all(number.is_integer() and 1900 <= number < 2100 for number in numbers):
        return "consecutive years" if steps in ({1}, {-1}) else "years"
    if steps == {1} and numbers[0] == 0:
        return "indices"
    return "steps" if len(numbers) > 2 and len(steps) == 1 and steps != {0} else None
