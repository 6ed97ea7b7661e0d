"""Compute a model's features from a source's columns in SQL, as io/batch_reader.py does from Arrow."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import NamedTuple

from sqlglot import exp

from mixclust_db.encoders.arrow_decoding import MAX_MAGNITUDE
from mixclust_db.encoders.base import SourceColumn, SqlCategory, SqlInput, create_type_change_error
from mixclust_db.encoders.categorical import has_default_categories, is_folded
from mixclust_db.encoders.category_types import get_category_type
from mixclust_db.encoders.registry import get_encoder
from mixclust_db.encoders.structs import iter_fields
from mixclust_db.engine.model import Models
from mixclust_db.engine.schema import Column, ColumnReason, FeatureSchema
from mixclust_db.engine.utils.folding import get_comparison_key
from mixclust_db.errors import MixclustError
from mixclust_db.io.partitions import find_partition_columns
from mixclust_db.io.schema import SourceSchema
from mixclust_db.io.validation import collect_categories, get_source_columns
from mixclust_db.sqlgen.dialects import POSTGRES, Dialect
from mixclust_db.sqlgen.expressions import (
    build_binary,
    build_call,
    build_case,
    build_double,
    build_integer,
    is_not_null,
    join_operands,
)
from mixclust_db.sqlgen.folding import fold_text, trim_text
from mixclust_db.sqlgen.select_builder import SOURCE, SelectBuilder
from mixclust_db.sqlgen.type_guard import check_float_codes, guard_category_type

MIN_MAGNITUDE = 1e-120  # PostgreSQL raises an error when a product underflows, so smaller values count as 0.
# In PostgreSQL, this many categories are matched by their spelling before a value is folded, which otherwise takes a
# sixth of the time to score a row. Empirical: each adds a comparison for the values that have to be folded.
MAX_EXACT_SPELLINGS = 16
_IS_LOOKUP = "mixclust_is_lookup"  # The key in a node's `meta` that marks an element of an already computed array.


def get_reader_key(source: SourceColumn) -> str:
    """Return the key in `Dialect.readers` of the template that reads the value of `source`."""
    if (category_type := get_category_type(source.sql_type)) in ("instant", "boolean"):
        return category_type
    if source.is_number:
        return "decimal" if source.is_decimal else "number"
    return source.unit


def build_column_reference(dialect: Dialect, name: str, *field_names: str, table: str | None = SOURCE) -> exp.Expr:
    """Return the column `name` of the alias `table`, if any, or its nested struct field `field_names`."""
    reference: exp.Expr = exp.Column(this=dialect.build_identifier(name), table=exp.to_identifier(table))
    for field_name in field_names:
        if dialect.struct_field is None:
            raise MixclustError(
                f"The column '{name}' is a struct, whose fields {dialect.name} SQL cannot read with their types; "
                "select them as columns of their own, and fit again."
            )
        reference = dialect.fill_template(dialect.struct_field, reference, dialect.build_identifier(field_name))
    return reference


def read_column(dialect: Dialect, source: SourceColumn, reader_key: str | None = None) -> exp.Expr:
    """Return the column `source` as a string or a double, by the template `reader_key` or else that of its type."""
    return _apply_reader(dialect, SqlInput(source, build_column_reference(dialect, *source.path)), reader_key)


def read_array(dialect: Dialect, name: str) -> exp.Expr:
    """Return the array column `name` of the table aliased SOURCE, indexed as `Dialect.get_element` expects."""
    return dialect.fill_template(dialect.normalized_array or "{0}", build_column_reference(dialect, name))


def _apply_reader(dialect: Dialect, value: SqlInput, reader_key: str | None = None) -> exp.Expr:
    template = dialect.readers.get(reader_key or get_reader_key(value.source))
    if template is None:
        raise MixclustError(
            f"The column '{value.source.name}' is {value.source.shown_type}, which {dialect.name} SQL cannot read; "
            "cast it to a number or text, and fit again."
        )
    return dialect.fill_template(template, value.expression)


def is_within(value: exp.Expr, max_magnitude: float = sys.float_info.max) -> exp.Expr:
    """Return the condition `ABS(value) <= max_magnitude`, which is not true of NaN however a dialect orders it."""
    return build_binary(exp.LTE, build_call("ABS", value), build_double(max_magnitude))


def clip_double(value: exp.Expr) -> exp.Expr:
    """Return the double `value` as the engine holds it: NULL unless it is finite, and safe to square."""
    signed_limit = build_binary(exp.Mul, build_call("SIGN", value), build_double(MAX_MAGNITUDE))
    return build_case(
        [
            (is_within(value, MIN_MAGNITUDE), build_double(0)),
            (is_within(value, MAX_MAGNITUDE), value),
            (is_within(value), signed_limit),
        ]
    )


class EncoderSqlBuilder:
    """The `encoders.base.SqlBuilder` for one feature column. That protocol documents the methods."""

    def __init__(
        self, dialect: Dialect, column: Column, is_type_known: bool, share: Callable[[exp.Expr], exp.Expr] | None
    ) -> None:
        """`share` stores an expression in a working column. Without it, shared expressions are repeated."""
        self._dialect, self._column, self._is_type_known, self._share = dialect, column, is_type_known, share

    def read_value(self, value: SqlInput) -> exp.Expr:
        return _apply_reader(self._dialect, value)

    def trim_text(self, text: exp.Expr) -> exp.Expr:
        return trim_text(self._dialect, text)

    def fold_text(self, text: exp.Expr, known_values: Iterable[str] = ()) -> exp.Expr:
        return fold_text(self._dialect, text, known_values)

    def read_integer_text(self, value: SqlInput) -> exp.Expr:
        text = _apply_reader(self._dialect, value, "integer_text")
        if self._is_type_known:
            return text
        # It may arrive as the decimal 7.00, or as text.
        return self._dialect.fill_template("REGEXP_REPLACE(TRIM({0}), '[.]0+$', '')", text)

    def read_decimal(self, value: SqlInput) -> exp.Expr:
        return self._dialect.fill_template(self._dialect.exact_number, value.expression)

    def read_elements(self, value: SqlInput, count: int) -> list[exp.Expr]:
        dialect, positions = self._dialect, range(1, count + 1)
        if dialect.normalized_array is None:
            return [dialect.cast_to_double(dialect.get_element(value.expression, position)) for position in positions]
        array = self.share_expression(dialect.fill_template(dialect.normalized_array, value.expression))
        elements = [dialect.get_element(array, position) for position in positions]
        for element in elements:
            element.meta[_IS_LOOKUP] = True
        return elements

    def build_expression(self, template: str | Mapping[str, str], *operands: exp.Expr | float | str) -> exp.Expr:
        dialect = self._dialect
        selected = template if isinstance(template, str) else template.get(dialect.name, template.get("default"))
        if selected is None:
            raise MixclustError(
                f"The column '{self._column.name}' uses the encoder '{get_encoder(self._column).name}', which has no "
                f"{dialect.name} SQL; score with predict, or exclude the column and fit again."
            )
        # The parentheses keep the result intact as an operand of any operator.
        return dialect.fill_template(
            f"({selected.replace('{double}', dialect.double)})", *map(self._build_operand, operands)
        )

    def share_expression(self, expression: exp.Expr) -> exp.Expr:
        return self._share(expression) if self._share else expression

    def _build_operand(self, operand: exp.Expr | float | str) -> exp.Expr:
        if isinstance(operand, exp.Expr):
            return operand
        if isinstance(operand, str):
            return self._dialect.build_string(operand)
        # After a minus sign in the template, a bare negative constant would start a comment.
        return exp.Paren(this=build_double(operand)) if operand < 0 else build_double(operand)


class CategoryMatcher(NamedTuple):
    """Compares a categorical feature with the strings of a model's vocabulary."""

    dialect: Dialect
    category: SqlCategory
    # A reference to the unfolded string, and the expression that folds it, if exact spellings are compared first.
    spelling: tuple[exp.Expr, exp.Expr] | None = None

    def build_equality(self, text: str | None) -> exp.Expr:
        """Return the condition that the feature is the category `text`, or that it is missing if `text` is None."""
        if text is None:
            return build_case([(self.has_value, exp.false())], exp.true())
        literal = self.build_literal(text)
        return exp.false() if literal is None else build_binary(exp.EQ, self.category.expression, literal)

    def map_categories(self, results: Iterable[tuple[str, exp.Expr]], unknown: exp.Expr, missing: exp.Expr) -> exp.Expr:
        """Return the entry of `results` for the row's category, `unknown` for any other, and `missing` for none."""
        if self.spelling:
            (unfolded, folded), results = self.spelling, list(results)
            exact = [(self.dialect.build_string(str(text)), result) for text, result in results[:MAX_EXACT_SPELLINGS]]
            fallback = CategoryMatcher(self.dialect, self.category._replace(expression=folded))
            return build_case(exact, fallback.map_categories(results, unknown, missing), operand=unfolded)
        literals = ((self.build_literal(text), result) for text, result in results)
        branches = [(literal, result) for literal, result in literals if literal is not None]
        default = missing if unknown is missing else build_case([(self.has_value, unknown)], missing)
        return build_case(branches, default, operand=self.category.expression)

    @property
    def has_value(self) -> exp.Expr:
        """The condition that the feature is not missing."""
        expression, parse_number, _ = self.category
        return is_not_null(expression) if parse_number is None else is_within(expression)

    def build_literal(self, text: str) -> exp.Expr | None:
        """Return the constant for the category `text`, or None if no value of the column's type has it."""
        text = self.category.convert_text(get_comparison_key(text))
        if self.category.parse_number is None:
            return self.dialect.build_string(text)
        try:
            number = self.category.parse_number(text)
            if not math.isfinite(number):
                return None
        except ValueError, ArithmeticError:
            return None
        return self.dialect.build_decimal(number) if isinstance(number, Decimal) else build_double(number)


class SourceColumns:
    """The columns of a source: those of its schema if that is known, or else those that the fit saw."""

    def __init__(self, dialect: Dialect, models: Models, source_schema: SourceSchema | None) -> None:
        self.dialect, self.is_known = dialect, source_schema is not None
        self._categories, fitted_columns = collect_categories(models), get_source_columns(models[0]).columns
        structs = (SourceColumn(c.name, c.sql_type) for c in fitted_columns if c.reason == ColumnReason.STRUCT)
        field_names = {field.name for struct in structs for field in iter_fields(struct)}
        self.schema = source_schema or SourceSchema(
            (dialect.resolve_source_name(column.name), column.sql_type)
            for column in fitted_columns
            if not column.inputs and column.name not in field_names
        )

    def resolve_name(self, name: str, required_by: str) -> str:
        """Return the spelling of the column `name`, which the fit need not have seen."""
        if self.is_known or self.schema.get(name):
            return self.schema.find(name, required_by).name
        return self.dialect.resolve_source_name(name)

    def encode_numbers(self, column: Column, share: Callable[[exp.Expr], exp.Expr] | None = None) -> list[exp.Expr]:
        """Return a double, which may be NaN or infinite, for each dimension of the numeric `column`."""
        numbers = self._encode_column(column, share)
        assert isinstance(numbers, list)
        return numbers

    def encode_category(self, column: Column, share: Callable[[exp.Expr], exp.Expr], folds: bool = True) -> SqlCategory:
        """Return the categorical feature or the partition column `column`, without `fold_category` unless `folds`."""
        category = self._encode_column(column, share)
        assert isinstance(category, SqlCategory)
        if not has_default_categories(column):
            return category
        (source,), categories = self.schema.find_inputs(column), self._categories.get(column.name, ())
        expression = category.expression
        if folds and self.needs_folding(column):
            expression = self.fold_category(column, expression)
        if self.is_known:
            check_float_codes(column, categories, source)
        else:
            reference = build_column_reference(self.dialect, *source.path)
            expression = guard_category_type(self.dialect, column, categories, reference, expression)
        return category._replace(expression=expression)

    def needs_folding(self, column: Column) -> bool:
        """Return whether the categories of `column` are the source's strings, compared after folding."""
        if not (has_default_categories(column) and is_folded(column)):
            return False
        return get_category_type(self.schema.find_inputs(column)[0].sql_type) == "text"

    def fold_category(self, column: Column, text: exp.Expr) -> exp.Expr:
        """Return `text`, folded for a comparison with the categories of `column`."""
        return fold_text(self.dialect, text, self._categories.get(column.name, ()))

    def _encode_column(
        self, column: Column, share: Callable[[exp.Expr], exp.Expr] | None
    ) -> list[exp.Expr] | SqlCategory:
        encoder, inputs = get_encoder(column), []
        for source in self.schema.find_inputs(column):
            if not encoder.can_read(source):
                raise create_type_change_error(column, source)
            reference = build_column_reference(self.dialect, *source.path)
            if not self.is_known and source.unit == "text" and encoder.requires_text:
                reference = guard_category_type(self.dialect, column, None, reference, reference)
            inputs.append(SqlInput(source, reference))
        return encoder.to_sql(column, inputs, EncoderSqlBuilder(self.dialect, column, self.is_known, share))


class RowFeatures:
    """The features of a source of rows. Each is added to `builder` on first use, and computed once per row."""

    def __init__(self, builder: SelectBuilder, columns: SourceColumns, relation: str) -> None:
        self.builder, self.columns, self._relation = builder, columns, relation
        self._encoded_numbers: dict[str, list[exp.Expr]] = {}
        self._numbers: dict[tuple[str, int], exp.Expr] = {}
        self._categories: dict[str, CategoryMatcher] = {}
        self._shared_count = 0

    def render_relation(self) -> str:
        """Return the relation that `builder` selects from. Call it after requesting all features."""
        return self._relation

    def list_passed_columns(self) -> list[str] | None:
        """Return the names of the columns that precede the outputs, or None to pass all without naming them."""
        if self.builder.is_packed or not self.columns.is_known:
            return None
        return [column.name for column in self.columns.schema.columns]

    def get_number(self, column: Column, index: int = 0) -> exp.Expr:
        """Return a reference to the number at `index` within the numeric `column`."""
        if (column.name, index) not in self._numbers:
            number = self._build_number(column, index)
            if number.meta.get(_IS_LOOKUP):  # As cheap as a reference.
                return number
            name = f"x{len(self._numbers) + 1}"
            self._numbers[column.name, index] = self.builder.add_feature_column(name, number, is_double=True)
        return self._numbers[column.name, index]

    def get_dimension(self, feature_schema: FeatureSchema, dimension: int) -> exp.Expr:
        """Return a reference to the number at `dimension` of `feature_schema`."""
        column = feature_schema.numeric[feature_schema.column_index[dimension]]
        return self.get_number(column, int(dimension) - feature_schema.get_slice(column).start)

    def get_category(self, column: Column) -> CategoryMatcher:
        """Return the matcher for the categorical feature or the partition column `column`."""
        if column.name not in self._categories:
            category = self.columns.encode_category(column, self._share_expression)
            reference = self.builder.add_feature_column(f"v{len(self._categories) + 1}", category.expression)
            matcher = CategoryMatcher(self.builder.dialect, category._replace(expression=reference))
            if self.builder.dialect is POSTGRES and self.columns.needs_folding(column):
                unfolded = self.columns.encode_category(column, self._share_expression, folds=False).expression
                unfolded = self._share_expression(unfolded)
                matcher = matcher._replace(spelling=(unfolded, self.columns.fold_category(column, unfolded)))
            self._categories[column.name] = matcher
        return self._categories[column.name]

    def build_model_index(self, models: Models) -> exp.Expr:
        """Return the index in `models` for a row's `partition_by` values, or NULL for an unknown partition."""
        columns = find_partition_columns(models[0].schema, models[0].options.partition_by)
        matchers = [*map(self.get_category, columns)]
        branches = []
        for index, model in enumerate(models):
            conditions = list(map(CategoryMatcher.build_equality, matchers, model.partition_key, strict=True))
            branches.append((join_operands(exp.And, conditions), build_integer(index)))
        return build_case(branches)

    def _build_number(self, column: Column, index: int) -> exp.Expr:
        if column.name not in self._encoded_numbers:
            self._encoded_numbers[column.name] = self.columns.encode_numbers(column, self._share_expression)
        return self._encoded_numbers[column.name][index]

    def _share_expression(self, expression: exp.Expr) -> exp.Expr:
        self._shared_count += 1
        return self.builder.add_feature_column(f"shared{self._shared_count}", expression)
