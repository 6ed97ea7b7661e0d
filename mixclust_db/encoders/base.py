"""The interface of a column encoder, and the types that it takes and returns.

An encoder turns one or several source columns into one feature column: a category, a number or a block of numbers.
To add one, subclass `ColumnEncoder` in a new module and list the class in `registry.ENCODERS`. It then applies to rows
and to the rows inside objects. A fit calls its methods in this order:

1. `create_column` sees a source column's name and type, before any row is read. For a column in the option
   `encoders`, `declare_column` is called instead.
2. `infer_columns` sees the values of the first batch, and fits the encoder's parameters.
3. `encode` converts every batch. `to_sql` computes the same features in exported SQL.
4. `format_value`, `format_difference` and `describe_mean` write the features for descriptions, profiles and reasons.

Encoder modules are imported by every call, so they import sqlglot only with `lazy import`. Most need none of it, since
`SqlBuilder.build_expression` takes SQL text.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import pyarrow as pa
lazy from sqlglot import exp

from mixclust_db.encoders.arrow_decoding import RangeCategories
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.engine.schema import Column, Unit, UnitProperties
from mixclust_db.engine.utils.arrays import Float64Array
from mixclust_db.errors import MixclustError
from mixclust_db.options import EncoderSpec

MAX_SHOWN_TYPE_LENGTH = 60  # The name of an ENUM or STRUCT type lists all of its members.

_INTEGER_TYPE = r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)"
# A bare DECIMAL is PostgreSQL's unbounded numeric.
_NUMBER_TYPE = rf"({_INTEGER_TYPE}|FLOAT|DOUBLE|DECIMAL(\(\d+, ?\d+\))?)"
_UNIT_BY_TYPE_PATTERN: dict[str, Unit] = {
    _INTEGER_TYPE: "integer",
    _NUMBER_TYPE: "number",
    _NUMBER_TYPE + r"\[\d*\]": "vector",
    "DATE": "date",
    "TIMESTAMP(_S|_MS|_NS| WITH TIME ZONE|TZ_NS)?": "timestamp",
    "TIME(_NS| WITH TIME ZONE)?": "time",
    "INTERVAL": "interval",
    r"VARCHAR( COLLATE \S+)?|BOOLEAN|UUID|ENUM\(.*\)|\"NULL\"": "text",
}


class _NameAndType(NamedTuple):
    name: str
    sql_type: str


class SourceColumn(_NameAndType, UnitProperties):
    """A column of a source table. `sql_type` is spelled as in DuckDB on every backend."""

    @cached_property
    def unit(self) -> Unit:  # type: ignore[override]
        """The family of `sql_type`, or "other" for a type such as BLOB or STRUCT."""
        patterns = _UNIT_BY_TYPE_PATTERN.items()
        return next((unit for pattern, unit in patterns if re.fullmatch(pattern, self.sql_type, re.DOTALL)), "other")

    @cached_property
    def path(self) -> tuple[str, ...]:
        """The name of the table's column and, for a field of a struct, the field's name at each depth."""
        return (self.name,)

    @property
    def is_struct(self) -> bool:
        return self.sql_type.startswith("STRUCT(") and self.sql_type.endswith(")")

    @property
    def is_decimal(self) -> bool:
        return self.is_number and self.sql_type.startswith("DECIMAL")

    @property
    def shown_type(self) -> str:
        """`sql_type`, truncated for a message."""
        return self.sql_type[:MAX_SHOWN_TYPE_LENGTH]


class ArrowInput(NamedTuple):
    """A source column and its values in one chunk."""

    source: SourceColumn
    values: pa.Array


class SqlInput(NamedTuple):
    """A source column and the SQL expression that selects it."""

    source: SourceColumn
    expression: "exp.Expr"  # noqa: UP037  # NamedTuple evaluates annotations, which would import sqlglot.


class SqlCategory(NamedTuple):
    """A categorical feature in SQL, which is compared with the strings of a model's vocabulary."""

    expression: "exp.Expr"  # noqa: UP037  # NULL where the value is missing.
    # None if `expression` is a string. If it is a number: converts a vocabulary string to the number to compare with,
    # and raises ValueError or ArithmeticError for a string that no value of the column has.
    parse_number: Callable[[str], float | Decimal] | None = None
    # Converts a vocabulary string to that of the same value in the source's type, before `parse_number` is applied.
    convert_text: Callable[[str], str] = str


class SqlBuilder(Protocol):
    """Builds the expressions of `ColumnEncoder.to_sql` in one SQL dialect."""

    def read_value(self, value: SqlInput) -> exp.Expr:
        """Return a number as a double, a temporal value as a double in seconds, and any other scalar as a string."""

    def trim_text(self, text: exp.Expr) -> exp.Expr:
        """Return the string `text` without the surrounding spaces that `fold_string` removes."""

    def fold_text(self, text: exp.Expr, known_values: Iterable[str] = ()) -> exp.Expr:
        """Return `fold_string` of the string `text`, for a comparison with `fold_string` of `known_values`.

        Some databases have no lower case outside ASCII, so there only the letters of `known_values` are folded.
        """

    def read_integer_text(self, value: SqlInput) -> exp.Expr:
        """Return an integer as its digits."""

    def read_decimal(self, value: SqlInput) -> exp.Expr:
        """Return a decimal in a form that is compared without rounding."""

    def read_elements(self, value: SqlInput, count: int) -> list[exp.Expr]:
        """Return the first `count` elements of a list of numbers as doubles, NULL beyond its end."""

    def build_expression(self, template: str | Mapping[str, str], *operands: exp.Expr | float | str) -> exp.Expr:
        """Return `template` with {0}, {1}, ... replaced by `operands`, and {double} by the 64-bit float type.

        A float or string operand becomes a safely quoted constant. A mapping holds a template for each dialect's name,
        and optionally one for "default". For a dialect that it lacks, a MixclustError names the column.
        """

    def share_expression(self, expression: exp.Expr) -> exp.Expr:
        """Return a reference to `expression`, so that it is computed once per row however many features use it."""


@dataclass(frozen=True)
class ColumnEncoder(ABC):
    """Converts source columns to one feature column, from Arrow and in SQL, and formats its values.

    A subclass is a frozen dataclass whose fields are its fitted parameters: strings, numbers and tuples of them. It
    claims a feature column by setting `Column.encoder` to an instance, which the model then stores by `name` and
    parameters. Models can be merged only where their encoders are equal. `Column.encoder` is None for the default
    encoders, which have no parameters and follow from the column's role and unit.

    The feature column's `role`, `unit` and `width` describe the output: ("categorical", "text", 1) for a category,
    ("numeric", "number", 1) for a number, and ("numeric", "vector", width) for a block.
    """

    name: ClassVar[str]  # Stored in models, so it never changes.
    input_units: ClassVar[tuple[Unit, ...]] = ()  # The units of the source columns that it can read.
    # One example for each keyword that selects it in the option `encoders`, such as "cyclic(24)".
    spec_examples: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def can_read(cls, source: SourceColumn) -> bool:
        """Return whether `source` has a type that this encoder converts. It may differ from the type in the fit."""
        return source.unit in cls.input_units

    @classmethod
    def create_column(cls, source: SourceColumn) -> Column | None:
        """Return the feature column for `source` if its name and type select this encoder, or else None.

        Backends read only the columns that some encoder selects here. An encoder for a type that no other reads must
        therefore return a column, even a provisional one that `infer_columns` replaces.
        """
        return None

    @classmethod
    def declare_column(cls, source: SourceColumn, spec: EncoderSpec) -> Column:
        """Return the feature column for a `source` that `can_read` accepts, and whose `spec` selects this class.

        Override it to parse `spec.argument`, and raise ValueError with what is expected, such as "a period above 0",
        if that is invalid. To fit parameters too, test `ValueSample.get_declaration` in `infer_columns`.
        """
        column = cls.create_column(source)
        if column is None or spec.argument is not None:
            raise ValueError("no argument")
        return column

    @classmethod
    def infer_columns(cls, columns: Sequence[Column], sample: ValueSample) -> Sequence[Column]:
        """Return all `columns` of the model, with those that `sample` shows to be of this kind replaced.

        Override it to combine several source columns into one feature, or to split one into several. Each new feature
        gets a name of its own and lists its source columns in `Column.inputs`. Those stay in the result, ignored and
        with a reason.
        """
        return [cls.infer_column(column, sample) if sample.is_inferable(column) else column for column in columns]

    @classmethod
    def infer_column(cls, column: Column, sample: ValueSample) -> Column:
        """Return `column` with a fitted encoder and a reason if `sample` shows it to be of this kind, or unchanged."""
        return column

    def measure_column(self, column: Column, chunks: Sequence[pa.StructArray]) -> Column:
        """Return `column` with the width that a fit's next `chunks` imply, or the same object if nothing changes."""
        return column

    def revise_column(self, column: Column, sample: ValueSample) -> Column:
        """Return `column` corrected for `sample`, a later batch of a fit of rows, or else the same object."""
        return column

    def is_passthrough(self, column: Column, source: SourceColumn) -> bool:
        """Return whether the feature is the value of `source` itself, so that a kernel can read it without `encode`."""
        return False

    def get_range_categories(self, column: Column, source: SourceColumn) -> RangeCategories | None:
        """Return a mapping that equals `encode` for numbers and booleans, so that a kernel can apply it, or None."""
        return None

    @abstractmethod
    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> Float64Array | pa.StringArray:
        """Return the features of n rows. Several threads may call it at once.

        Args:
            column: The feature column.
            inputs: One for each of `column.input_names`, with a SQL type that `can_read` accepts. Their Arrow types
                depend on the backend, so read them with `decode_numbers` or `to_category_strings`.

        Returns:
            For a numeric column an array of shape (column.width, n), in which NaN and infinity count as missing. For a
            categorical column an Arrow string array, with NULL where the value is missing.
        """

    @abstractmethod
    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> list[exp.Expr] | SqlCategory:
        """Return what `encode` does as SQL: `column.width` doubles for a numeric column, or else one category."""

    @property
    def requires_text(self) -> bool:
        """Whether a column of strings that changes to any other type would lose all of its values."""
        return False

    @property
    def unit_size(self) -> float:
        """The factor that converts a numeric feature to the unit of the source column."""
        return 1.0

    def format_value(self, features: Float64Array) -> str | None:
        """Return the text for the numeric `features` (width,) of a row or a mean, or None to format them by unit."""
        return None

    def format_difference(self, difference: float) -> str | None:
        """Return the text for a difference or a standard deviation of one number, or None to format it by unit."""
        return None

    def describe_mean(self, name: str, mean: Float64Array, overall_mean: Float64Array) -> str | None:
        """Return the phrase for a cluster's `mean` (width,) of the column `name`, or None to compare it as usual."""
        return None

    def get_dimension_keys(self, width: int) -> Sequence[Hashable]:
        """Return a key for each dimension, by which it is matched with those of another fit of the same column."""
        return [(width, index) for index in range(width)]

    def describe_dimension(self, index: int) -> str | None:
        """Return what the dimension `index` of a block measures, or None if it has only its number."""
        return None

    def convert_means(self, means: Float64Array, source: object) -> Float64Array:
        """Return `means` (width, n) of the matching dimensions of the encoder `source` as features of this one."""
        return means

    def format_spec(self) -> str:
        """Return the text that `features` shows. If the encoder has a keyword, it is valid in the option `encoders`."""
        return self.name

    def get_parameters(self) -> dict[str, Any]:
        """Return the fitted parameters as JSON values."""
        return asdict(self)

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        """Return the encoder whose `get_parameters` gave `parameters`, after a round trip through JSON."""
        return cls(**{name: _convert_lists_to_tuples(value) for name, value in parameters.items()})


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def get_fitted_source(column: Column) -> SourceColumn:
    """Return the source column of the feature `column`, with the type that it had in the fit."""
    return SourceColumn(column.name, column.sql_type)


def create_type_change_error(column: Column, source: SourceColumn, example: str | None = None) -> MixclustError:
    """Return the error for a `source` whose type the encoder of `column` cannot read, showing an `example` value."""
    found = f"{source.shown_type} in this source"
    if example is not None:
        found += f", with values such as '{example[:40]}'"
    fitted_type = column.sql_type[:MAX_SHOWN_TYPE_LENGTH]
    name = source.name if column.inputs else column.name
    return MixclustError(f"The column '{name}' was {fitted_type} in the fit, but it is {found}; cast it.")
