"""Columns with two values as one category, whatever their spelling: BOOLEAN, 0/1, yes/no, a checkbox or two codes."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
lazy from sqlglot import exp

from mixclust_db.encoders.arrow_decoding import MAX_MAGNITUDE, RangeCategories, is_number_type
from mixclust_db.encoders.base import (
    ArrowInput,
    ColumnEncoder,
    SourceColumn,
    SqlBuilder,
    SqlCategory,
    SqlInput,
    create_type_change_error,
    get_fitted_source,
)
from mixclust_db.encoders.folding import has_case_sensitive_codes
from mixclust_db.encoders.sample import ValueSample, decode_unclipped_numbers
from mixclust_db.encoders.sentinel import (
    build_sentinel_condition,
    describe_sentinels,
    find_sentinels,
    is_candidate,
    mask_sentinels,
)
from mixclust_db.encoders.words import WordLookup, build_word_lookup, count_words, list_some_words
from mixclust_db.engine.explain.formatting import BLANK_LABEL, CHECKBOX_LABELS
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT
from mixclust_db.engine.schema import Column
from mixclust_db.engine.utils.arrays import Float64Array
from mixclust_db.engine.utils.folding import fold_string

type States = NDArray[np.int8]

FALSE, TRUE, OTHER, MISSING = range(4)  # The state of a value.
OTHER_LABEL = "(neither)"
NUMBER_TOLERANCE = 1e-3  # Of the difference between the two numbers. It allows for a cast to FLOAT or DECIMAL.
MAX_DISTINCT_NUMBERS = 4  # Two values and two sentinels.

_WORD_PAIRS = (("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"), ("off", "on"))
_DIGIT_PAIRS = (("0", "1"), ("0.0", "1.0"), ("0.00", "1.00"))
# Raise the message {0}. Without a function for it, a cast fails, which the value {1} keeps from being evaluated early.
_RAISE_TEMPLATES = {
    **dict.fromkeys(("duckdb", "bigquery"), "ERROR({0})"),
    **dict.fromkeys(("spark", "databricks"), "RAISE_ERROR({0})"),
    "default": "CAST(CAST({0} || ' Found: ' || CAST({1} AS VARCHAR) AS INTEGER) AS VARCHAR)",
}
_PAIR_BY_WORD = {word: pair for pair in (*_WORD_PAIRS, *_DIGIT_PAIRS) for word in pair}
STATE_BY_WORD = {word: pair.index(word) for word, pair in _PAIR_BY_WORD.items()}  # The standard spellings.


@dataclass(frozen=True)
class FlagEncoder(ColumnEncoder):
    """Maps every spelling of false and true to the two `labels`, which are the spelling of the fit.

    A label that is not a standard spelling is stored in the model, so it must occur in MIN_ROW_COUNT rows.
    Any other string stays a category of its own, and any number other than `numbers` is OTHER_LABEL.
    """

    name = "flag"
    input_units = ("text", "integer", "number")

    labels: tuple[str, str] = ("false", "true")
    numbers: tuple[float, float] = (0.0, 1.0)
    is_checkbox: bool = False  # Whether NULL and an empty string are false, and not missing.
    sentinels: tuple[float, ...] = ()
    checked_text: str | None = None  # The value of a checkbox that is labelled CHECKBOX_LABELS.

    @classmethod
    def infer_column(cls, column: Column, sample: ValueSample) -> Column:
        if column.sql_type == "BOOLEAN":
            values = sample.get_values(column.name)
            is_checkbox = bool(values.null_count and pc.all(values.cast(pa.bool_())).as_py())
            encoder = cls((BLANK_LABEL, "true"), is_checkbox=True) if is_checkbox else cls()
        elif column.unit == "text" and (text_encoder := cls._fit_strings(column, sample)):
            encoder = text_encoder
        elif sample.is_plain_number(column) and (number_encoder := cls._fit_numbers(column, sample)):
            encoder = number_encoder
        else:
            return column
        return replace(column, role="categorical", unit="text", encoder=encoder, reason=encoder._format_reason(column))

    @classmethod
    def _fit_strings(cls, column: Column, sample: ValueSample) -> Self | None:
        some_words = list_some_words(sample, column.name)
        if len(some_words) > 1 and not some_words <= _PAIR_BY_WORD.keys():
            return None
        words = count_words(sample, column.name, max_count=2)
        if not words:
            return None
        word, (spelling, count) = min(words.items())
        pair = _PAIR_BY_WORD.get(word)
        if len(words) == 1 and count < sample.row_count and not (pair and word == pair[FALSE]):
            has_codes = word != "x" and has_case_sensitive_codes(sample.count_strings(column.name))
            is_filled = pc.not_equal(pc.utf8_trim_whitespace(sample.get_values(column.name).cast(pa.string())), "")
            is_rare = count < MIN_ROW_COUNT or sample.has_few_objects(is_filled.fill_null(False).to_numpy())
            is_label = pair is not None or not (is_rare or has_codes)
            if is_label and not pair and fold_string(column.name).endswith(word):  # As in "Desserts - Cookies".
                return cls(CHECKBOX_LABELS, is_checkbox=True, checked_text=spelling)
            return cls((BLANK_LABEL, spelling), is_checkbox=True) if is_label else None
        if pair is None or not words.keys() <= set(pair) or (len(words) == 1 and sample.is_complete):
            return None
        false_label, true_label = (words[word].spelling if word in words else word for word in pair)
        return cls((false_label, true_label))

    @classmethod
    def _fit_numbers(cls, column: Column, sample: ValueSample) -> Self | None:
        summary = sample.summarize_numbers(column.name)
        if (summary.distinct_count if summary else len(sample.get_head(column.name))) > MAX_DISTINCT_NUMBERS:
            return None
        numbers = sample.get_numbers(column.name)
        values, counts = np.unique(numbers[numbers == numbers], return_counts=True)
        sentinels = find_sentinels(numbers, column) if 2 < len(values) <= MAX_DISTINCT_NUMBERS else ()
        is_kept = ~np.isnan(mask_sentinels(values, sentinels))
        distinct, counts = values[is_kept].tolist(), counts[is_kept]
        if len(distinct) <= 2 and any(sample.has_few_objects(numbers == value) for value in {*distinct} - {0, 1}):
            return None
        digits = 7 if column.sql_type == "FLOAT" else 15
        labels = [_format_label(value, digits) for value in distinct]
        if len(distinct) == 1 and MIN_ROW_COUNT <= counts[0] < len(numbers):
            # Beside NULL, 0 and a placeholder such as -999 do not mean "checked". Some databases write true as -1.
            (value,) = distinct
            if value and not (value < -9 and is_candidate(values, False).all()):
                return cls((BLANK_LABEL, labels[0]), (0.0, value), is_checkbox=True)
        # In a table that is sorted by a flag, the first batch may hold only one of its values.
        if distinct == [0, 1] or (distinct in ([0], [1]) and not sample.is_complete):
            return cls(("0", "1"), sentinels=sentinels)
        # Without scaling, the difference between the two values is the column's weight.
        if len(distinct) != 2 or counts.min() < MIN_ROW_COUNT or not column.is_scaled:
            return None
        if labels[FALSE] == labels[TRUE]:
            return None
        return cls((labels[FALSE], labels[TRUE]), (distinct[0], distinct[1]), sentinels=sentinels)

    def _format_reason(self, column: Column) -> str | None:
        """Return the reason that `features` shows."""
        if self.is_checkbox:
            return "it has one value or none, like a checkbox"
        if column.sql_type == "BOOLEAN":
            return None
        reason = f"it has two values, {self.labels[FALSE]} and {self.labels[TRUE]}"
        return f"{reason}, and {describe_sentinels(self.sentinels, column)}" if self.sentinels else reason

    def revise_column(self, column: Column, sample: ValueSample) -> Column:
        """Return `column` as a quantity if it was fitted on numbers, and `sample` has a third one."""
        source = get_fitted_source(column)
        if not source.is_number:
            return column
        numbers = mask_sentinels(sample.get_numbers(column.name), self.sentinels)
        if not ((numbers != self.numbers[FALSE]) & (numbers != self.numbers[TRUE]) & (numbers == numbers)).any():
            return column
        return replace(column, role="numeric", unit=source.unit, encoder=None, reason=None)

    def get_category_numbers(self) -> dict[str, float]:
        """Return the number that each category stands for. An unchecked checkbox has none."""
        return {label: number for label, number in zip(self.labels, self.numbers, strict=True) if label != BLANK_LABEL}

    @property
    def spellings(self) -> tuple[str, str]:
        """False and true as the source of the fit wrote them."""
        return self.labels if self.checked_text is None else (BLANK_LABEL, self.checked_text)

    @cached_property
    def _state_by_word(self) -> dict[str, int]:
        pairs = (*_WORD_PAIRS, *(_DIGIT_PAIRS if self.numbers == (0, 1) else ()), map(fold_string, self.spellings))
        return {word: state for pair in pairs for state, word in enumerate(pair)} | {"": self._null_state}

    @property
    def _null_state(self) -> int:
        return FALSE if self.is_checkbox else MISSING

    @cached_property
    def _bounds(self) -> tuple[float, float, float, float]:
        """The smallest and the largest number that is false, and then those that are true."""
        low, high = self.numbers
        radius = abs(NUMBER_TOLERANCE * high - NUMBER_TOLERANCE * low)
        return low - radius, low + radius, high - radius, high + radius

    @cached_property
    def _label_array(self) -> pa.StringArray:
        return pa.array([*self.labels, OTHER_LABEL, None], pa.string())

    @cached_property
    def _lookup(self) -> WordLookup:
        return WordLookup(self._state_by_word, self.spellings)

    @cached_property
    def _word_states(self) -> States:
        """The state for each result of `_lookup`."""
        return np.array([*self._state_by_word.values(), OTHER], np.int8)

    def decode_states(self, values: pa.Array) -> States:
        """Return FALSE, TRUE, OTHER or MISSING for each of `values`."""
        if pa.types.is_boolean(values.type):
            return np.asarray(values.cast(pa.int8()).fill_null(self._null_state))
        if is_number_type(values.type):
            return self._classify_numbers(mask_sentinels(decode_unclipped_numbers(values), self.sentinels))
        return self._word_states.take(self._lookup.find_positions(values))

    def _classify_numbers(self, numbers: Float64Array) -> States:
        min_false, max_false, min_true, max_true = self._bounds
        is_false = ((numbers >= min_false) & (numbers <= max_false)).view(np.int8)
        is_true = ((numbers >= min_true) & (numbers <= max_true)).view(np.int8)
        states: States = OTHER + (FALSE - OTHER) * is_false + (TRUE - OTHER) * is_true  # Faster than masked writes.
        states[numbers != numbers] = self._null_state
        return states

    def get_range_categories(self, column: Column, source: SourceColumn) -> RangeCategories | None:
        labels = (*self.labels, OTHER_LABEL, self.labels[FALSE] if self.is_checkbox else None)
        if source.sql_type == "BOOLEAN":
            return RangeCategories((0, 0, 1, 1), labels)
        is_clipped = max(map(abs, self._bounds)) >= MAX_MAGNITUDE
        if source.is_number and not self.sentinels and not is_clipped and not _has_other_type(column, source):
            return RangeCategories(self._bounds, labels)
        return None

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> pa.StringArray:
        ((source, values),) = inputs
        states = self.decode_states(values)
        categories = self._label_array.take(pa.array(states))
        if not (is_other := states == OTHER).any():
            return categories
        if _has_other_type(column, source):
            raise create_type_change_error(column, source, str(values[int(is_other.argmax())]))
        return categories if source.is_number else pc.if_else(is_other, values.cast(pa.string()), categories)

    def build_state_sql(self, value: SqlInput, sql: SqlBuilder) -> exp.Expr:
        """Return what `decode_states` does, as a double."""
        if not value.source.is_number:
            return build_word_lookup(value, sql, self._state_by_word, OTHER)
        number = sql.share_expression(sql.read_value(value))
        is_sentinel = build_sentinel_condition(number, sql, self.sentinels)
        template = (
            f"CASE WHEN {{1}} THEN {self._null_state} WHEN {{0}} BETWEEN {{2}} AND {{3}} THEN {FALSE} "
            f"WHEN {{0}} BETWEEN {{4}} AND {{5}} THEN {TRUE} WHEN ABS({{0}}) <= {{6}} THEN {OTHER} "
            f"ELSE {self._null_state} END"
        )
        return sql.build_expression(template, number, is_sentinel, *self._bounds, sys.float_info.max)

    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> SqlCategory:
        (value,) = inputs
        other = OTHER_LABEL if value.source.is_number else sql.read_value(value)
        if _has_other_type(column, value.source):
            message = str(create_type_change_error(column, value.source))
            other = sql.build_expression(_RAISE_TEMPLATES, message, value.expression)
        template = f"CASE {{0}} WHEN {FALSE} THEN {{1}} WHEN {TRUE} THEN {{2}} WHEN {OTHER} THEN {{3}} END"
        return SqlCategory(sql.build_expression(template, self.build_state_sql(value, sql), *self.labels, other))


def _format_label(value: float, digits: int) -> str:
    """Return `value` with at most `digits` significant digits, and with an exponent only if it is extreme."""
    text = f"{value + 0.0:.{digits}g}"
    return format(Decimal(text), "f") if 1e-9 < abs(value) < 1e15 else text


def _has_other_type(column: Column, source: SourceColumn) -> bool:
    """Return whether a value of `source` that is no flag shows a changed type, and not a new category."""
    return source.sql_type != "BOOLEAN" and (
        column.sql_type == "BOOLEAN" or source.is_number != get_fitted_source(column).is_number
    )
