"""Strings, booleans and codes as categories. A category is identified by one canonical string.

category_types.py defines that string for each SQL type, and `Column.collation` says which strings are equal.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from sqlglot import exp

from mixclust_db.encoders.base import (
    ArrowInput,
    ColumnEncoder,
    SourceColumn,
    SqlBuilder,
    SqlCategory,
    SqlInput,
    create_type_change_error,
)
from mixclust_db.encoders.category_types import (
    FALSE_WORDS,
    MAX_EXACT_INTEGER,
    MIDNIGHT,
    NUMBER_TYPES,
    TRUE_WORDS,
    ZERO_FRACTION,
    CategoryType,
    are_comparable,
    convert_category,
    get_category_type,
)
from mixclust_db.encoders.column_names import has_identifier_name, has_key_name
from mixclust_db.encoders.folding import has_case_sensitive_codes, trim_strings
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.encoders.string_counts import StringCounts
from mixclust_db.engine.schema import Collation, Column, ColumnReason
from mixclust_db.engine.utils.folding import SPACES, FoldedString
from mixclust_db.options import EncoderSpec

NUMBER_AS_TEXT = r"\s*[-+]?[$€£]?\s?\d[\d., ]*[%€]?\s*"
MAX_PLAIN_SCALE = 6  # Above this scale, Arrow writes a decimal below 1e-6 with an exponent, as in 0E-10 or 1.000E-7.
# Empirical thresholds for the note that a string column holds numbers. They trade missed notes against false ones.
MAX_CODE_COUNT = 20  # Up to this many distinct numbers are probably codes or grades.
MIN_NUMBER_SHARE = 0.9  # Of the distinct values.

_COLLATION_BY_ARGUMENT: dict[str, Collation] = {"case_sensitive": "case_sensitive", "ignore_case": "folded"}


class CategoricalEncoder(ColumnEncoder):
    """The default for strings and for integers named like keys, and the encoder of the columns in `categorical`."""

    name = "categorical"
    input_units = ("text", "integer", "number", "date", "timestamp", "time")
    spec_examples = ("categorical",)

    @classmethod
    def create_column(cls, source: SourceColumn) -> Column | None:
        if source.unit == "text":
            return Column(source.name, source.sql_type, "categorical", source.unit)
        if source.is_integer and has_key_name(source.name):
            return Column(source.name, source.sql_type, "categorical", source.unit, ColumnReason.KEY_NAME)
        return None

    @classmethod
    def declare_column(cls, source: SourceColumn, spec: EncoderSpec) -> Column:
        argument = "ignore_case" if spec.argument is None else spec.argument.strip().lower()
        if argument not in _COLLATION_BY_ARGUMENT:
            raise ValueError("no argument, case_sensitive or ignore_case")
        collation = _COLLATION_BY_ARGUMENT[argument]
        return Column(source.name, source.sql_type, "categorical", source.unit, collation=collation)

    @classmethod
    def infer_columns(cls, columns: Sequence[Column], sample: ValueSample) -> Sequence[Column]:
        """Also infer the collation of each categorical or partition column of strings."""
        return [_infer_collation(column, sample) for column in super().infer_columns(columns, sample)]

    @classmethod
    def infer_column(cls, column: Column, sample: ValueSample) -> Column:
        """Add a reason, which a model of rows reports in a note, to a string column that holds measurements."""
        is_candidate = column.sql_type == "VARCHAR" and not (has_key_name(column.name) or sample.options.object_id)
        is_candidate = is_candidate and _contains_mostly_numbers(sample.count_strings(column.name))
        if is_candidate and not has_identifier_name(column.name):
            return replace(column, reason=ColumnReason.NUMBERS_AS_TEXT)
        return column

    def is_passthrough(self, column: Column, source: SourceColumn) -> bool:
        is_text = get_category_type(column.sql_type) == "text" and source.unit == "text"
        return is_text and column.collation != "case_sensitive"

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> pa.StringArray:
        """Return the canonical strings for the type that the fit saw. The reader folds them if `is_folded`."""
        source, values = inputs[0]
        fitted_type, source_type = get_category_type(column.sql_type), get_category_type(source.sql_type)
        strings = to_category_strings(values)
        if values.type == pa.string() and source.unit != "text":  # An object id in DuckDB, or a PostgreSQL numeric.
            strings = _convert_strings(strings, source_type, source_type)
        if not are_comparable(fitted_type, source_type) and strings.null_count < len(strings):
            raise create_type_change_error(column, source)
        if fitted_type == "text":
            return trim_strings(strings) if column.collation == "case_sensitive" else strings
        return strings if source_type == fitted_type else _convert_strings(strings, source_type, fitted_type)

    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> SqlCategory:
        """Compare floats, decimals and dates as numbers, because each database formats them differently.

        Decimals are compared exactly, unless the fit saw floats.
        """
        (value,) = inputs
        fitted_type, source_type = get_category_type(column.sql_type), get_category_type(value.source.sql_type)
        is_time_as_text = source_type == "text" and fitted_type in ("timestamp", "instant", "time")
        if is_time_as_text or not are_comparable(fitted_type, source_type):
            raise create_type_change_error(column, value.source)
        convert = partial(convert_category, category_type=source_type)
        if source_type == "boolean" or (source_type, fitted_type) == ("text", "boolean"):
            return SqlCategory(
                _normalize_boolean(sql.read_value(value), sql), None, partial(convert_category, category_type="boolean")
            )
        if source_type == "text":
            return SqlCategory(_normalize_text(column, sql.read_value(value), sql))
        if source_type == "integer":
            return SqlCategory(sql.read_integer_text(value), None, convert)
        if source_type == "decimal" and fitted_type not in ("float", "double"):
            return SqlCategory(sql.read_decimal(value), Decimal, convert)
        return SqlCategory(sql.read_value(value), partial(_parse_category_number, value.source), convert)


def has_default_categories(column: Column) -> bool:
    """Return whether `CategoricalEncoder` reads `column`, as it does any ignored column that is a partition key."""
    return column.role != "numeric" and (column.encoder is None or type(column.encoder) is CategoricalEncoder)


def is_folded(column: Column) -> bool:
    """Return whether the categories or partition keys of `column` are `FoldedString`s."""
    is_text = has_default_categories(column) and get_category_type(column.sql_type) == "text"
    return is_text and column.collation == "folded"


def apply_collation(column: Column, categories: Iterable[str]) -> tuple[str, ...]:
    """Return the stored `categories` of `column` as strings that compare as its collation requires."""
    return tuple(map(FoldedString, categories) if is_folded(column) else categories)


def convert_categories(column: Column, categories: Iterable[str]) -> tuple[str, ...]:
    """Return `categories` of any type and collation as those of `column`. Some of the results may be equal."""
    category_type = get_category_type(column.sql_type)
    converted = (convert_category(str(category), category_type) for category in categories)
    return apply_collation(column, (text if column.collation == "exact" else text.strip(SPACES) for text in converted))


def to_category_strings(values: pa.Array) -> pa.StringArray:
    """Return the canonical string of each value, so that 7, 7.0 and '7' are one category. NaN becomes NULL."""
    if pa.types.is_floating(values.type):
        return _format_floats(values)
    if pa.types.is_timestamp(values.type) or pa.types.is_time(values.type):
        encoded = values.dictionary_encode()
        distinct = encoded.dictionary
        if pa.types.is_timestamp(values.type):
            distinct = distinct.cast(pa.timestamp(values.type.unit))  # Arrow stores a zoned timestamp in UTC.
        strings = pc.replace_substring_regex(distinct.cast(pa.string()), ZERO_FRACTION, r"\1")
        return pc.replace_substring_regex(strings, MIDNIGHT, "").take(encoded.indices)
    if not pa.types.is_decimal(values.type) or not values.type.scale:
        return values.cast(pa.string())
    strings = _strip_trailing_zeros(values.cast(pa.string()))
    return strings if values.type.scale <= MAX_PLAIN_SCALE else _expand_exponents(strings)


def _format_floats(values: pa.Array) -> pa.StringArray:
    """Return the canonical strings of floats. Arrow would write a whole number from 1e10 with an exponent."""
    numbers = values.to_numpy(zero_copy_only=False)
    is_whole = (np.abs(numbers) < MAX_EXACT_INTEGER) & (np.rint(numbers) == numbers)
    strings = pa.array(np.where(is_whole, numbers, 0).astype(np.int64), mask=~is_whole).cast(pa.string())
    is_other = np.isfinite(numbers) & ~is_whole
    if not is_other.any():
        return strings
    return pc.replace_with_mask(strings, is_other, _expand_exponents(values.filter(is_other).cast(pa.string())))


def _expand_exponents(strings: pa.StringArray) -> pa.StringArray:
    """Return the numbers `strings` with those such as 1.000E-7 in plain digits."""
    has_exponent = pc.match_substring(strings, "e", ignore_case=True).fill_null(False)
    expanded = _map_distinct(strings.filter(has_exponent), partial(convert_category, category_type="decimal"))
    return pc.replace_with_mask(strings, has_exponent, expanded)


def _strip_trailing_zeros(strings: pa.StringArray) -> pa.StringArray:
    """Return `strings` with '7.50' as '7.5' and '7.00' as '7'."""
    return pc.replace_substring_regex(strings, r"^(-?\d+)(?:(\.\d*[1-9])0+|\.0+)$", r"\1\2")


def _convert_strings(strings: pa.StringArray, source_type: CategoryType, target_type: CategoryType) -> pa.StringArray:
    """Return `convert_category` of `strings`, which are values of `source_type`."""
    if {source_type, target_type} <= {"integer", "decimal"}:  # Codes can be many, so these avoid Python.
        return strings if source_type == "integer" else _strip_trailing_zeros(strings)
    return _map_distinct(strings, partial(convert_category, category_type=target_type))


def _map_distinct(strings: pa.StringArray, convert: Callable[[str], str]) -> pa.StringArray:
    """Apply `convert` to `strings`, once for each distinct one."""
    encoded = strings.dictionary_encode()
    return pa.array(map(convert, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _infer_collation(column: Column, sample: ValueSample) -> Column:
    """Return `column` with the collation "case_sensitive" if it has codes that differ only in case."""
    is_partition = column.name.lower() in map(str.lower, sample.options.partition_by)
    declaration = sample.get_declaration(column)
    if (
        not is_folded(column)
        or not (is_partition or column.role == "categorical")
        or (declaration and declaration.argument)
    ):
        return column
    if not has_case_sensitive_codes(sample.count_strings(column.name)):
        return column
    return replace(column, collation="case_sensitive", reason=column.reason or ColumnReason.CASE_SENSITIVE_CODES)


def _normalize_text(column: Column, text: exp.Expr, sql: SqlBuilder) -> exp.Expr:
    """Return the string `text` as a category of `column`, except for the folding that depends on its categories."""
    fitted_type = get_category_type(column.sql_type)
    if fitted_type in NUMBER_TYPES:
        return _strip_zeros(sql.trim_text(text), sql)
    if fitted_type == "date":
        return sql.build_expression("REPLACE({0}, ' 00:00:00', '')", sql.trim_text(text))
    return sql.trim_text(text) if column.collation == "case_sensitive" else text


def _normalize_boolean(text: exp.Expr, sql: SqlBuilder) -> exp.Expr:
    """Return `convert_category` of `text` for a boolean, which may arrive as a number or in another spelling."""
    branches = " ".join(f"WHEN '{word}' THEN '{words[0]}'" for words in (TRUE_WORDS, FALSE_WORDS) for word in words)
    other_spellings = f"CASE REGEXP_REPLACE({{1}}, '[.]0+$', '') {branches} ELSE {{0}} END"
    template = f"CASE WHEN {{0}} IN ('true', 'false') THEN {{0}} ELSE {other_spellings} END"
    return sql.build_expression(template, text, sql.fold_text(text))


def _strip_zeros(text: exp.Expr, sql: SqlBuilder) -> exp.Expr:
    """Return the string `text` without zeros at the end of a fraction. Dialects differ in regular expressions."""
    template = "CASE WHEN {0} LIKE '%.%0' THEN REGEXP_REPLACE(REGEXP_REPLACE({0}, '0+$', ''), '[.]$', '') ELSE {0} END"
    return sql.build_expression(template, sql.share_expression(text))


def _parse_category_number(source: SourceColumn, text: str) -> float:
    """Return the double that `SqlBuilder.read_value` gives for the value of `source` whose category is `text`."""
    if source.is_number:
        return float(np.float32(text)) if source.sql_type == "FLOAT" else float(text)
    timestamp = datetime.fromisoformat(f"1970-01-01 {text}" if source.unit == "time" else text)
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()


def _contains_mostly_numbers(strings: StringCounts) -> bool:
    """Return whether `strings` have many distinct values, nearly all of which are formatted numbers."""
    if len(strings.values) <= MAX_CODE_COUNT:
        return False
    is_number = pc.match_substring_regex(strings.values, f"^{NUMBER_AS_TEXT}$")
    return bool(is_number.true_count > MIN_NUMBER_SHARE * len(is_number))
