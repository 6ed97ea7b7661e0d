"""The feature columns of a model, and their positions in the engine's arrays."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from typing import Literal, Protocol

import numpy as np

from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, compute_offsets, expand_run_indices

Role = Literal["numeric", "categorical", "ignored"]
Unit = Literal["number", "integer", "date", "timestamp", "time", "interval", "vector", "text", "other"]
# What two strings may differ in and still be one category: "folded" in letter case and surrounding spaces,
# "case_sensitive" in surrounding spaces, and "exact", which only models of format 1 have, in nothing.
Collation = Literal["folded", "case_sensitive", "exact"]

SECONDS_PER_DAY = 86_400
ROW_COUNT_FEATURE = "n_rows"  # The feature that counts the rows of an object.
# The width assumed for a list until its length is known, to size batches. Empirical: a typical embedding.
ASSUMED_LIST_WIDTH = 512


class ColumnReason(StrEnum):
    """Why a column is ignored, weighs less, or has a role that its type does not explain.

    The values are stored in models and shown by `features`, so they never change. Those with a field are templates for
    `str.format`. A stored reason is read back as a plain string, so compare with `==` or `in`, not with `is`.
    """

    # From the options and the column's type.
    EXCLUDED = "it is excluded"
    NOT_INCLUDED = "it is not in include"
    PARTITION_KEY = "it is in partition_by"
    OBJECT_ID = "it is the object id"
    EVENT_ID = "it is the event id"
    ROW_WEIGHT = "it is the row weight"
    ZERO_WEIGHT = "its weight is 0"
    DECLARED = "it is in encoders"
    UNSUPPORTED_TYPE = "its type, {sql_type}, cannot be clustered"
    STRUCT = "its fields are columns of their own"
    KEY_NAME = "it is an integer named like a key"
    # From the values.
    CASE_SENSITIVE_CODES = "it has codes that differ only in letter case"
    NUMBERS_AS_TEXT = "it holds numbers as text"
    RAGGED_LISTS = "its lists differ in length"
    EMPTY = "it has no values"
    FEW_VALUES = "it has fewer than 5 values"
    CONSTANT = "it is constant"
    ROW_COUNTER = "it is a row counter"
    MOSTLY_UNIQUE = "its values are mostly unique, like a key"
    HIGH_CARDINALITY = "it has too many different values, like a key"
    DUPLICATE_SHARING_WEIGHT = "it repeats '{name}', so they share one weight"
    # From the values within objects.
    DUPLICATE = "it repeats '{name}'"
    UNIQUE_TO_OBJECT = "each of its values belongs to one object, like an invoice number"
    NEARLY_CONSTANT = "it is nearly constant"
    MOSTLY_RARE_VALUES = "most of its values are rare"
    RANDOM_VARIATION = "objects differ in it mostly by chance"
    SECONDARY_TO_EVENTS = "recency, frequency and value take precedence, unless weights names it"
    SAME_IN_EVERY_OBJECT = "it is the same in every object"

    def matches(self, reason: str | None) -> bool:
        """Return whether `reason` is this reason, with any value in the field of a template."""
        prefix, has_field, rest = self.partition("{")
        if not has_field or reason is None:
            return reason == self
        return reason.startswith(prefix) and reason.endswith(rest.partition("}")[2])


def explains_object_weight(reason: str | None) -> bool:
    """Return whether `reason` says why a column of objects weighs less or nothing, and not how it is encoded."""
    causes = (ColumnReason.NEARLY_CONSTANT, ColumnReason.MOSTLY_RARE_VALUES, ColumnReason.RANDOM_VARIATION)
    prefixes = (*causes, ColumnReason.SECONDARY_TO_EVENTS)
    return ColumnReason.DUPLICATE.matches(reason) or (reason or "").startswith(prefixes)


class UnitProperties:
    """What the `unit` of a source column or a feature column implies. Code outside encoders/ tests these."""

    unit: Unit

    @property
    def is_number(self) -> bool:
        """Whether the values are plain numbers, with or without a fraction."""
        return self.unit in ("integer", "number")

    @property
    def is_integer(self) -> bool:
        """Whether the type allows only whole numbers."""
        return self.unit == "integer"

    @property
    def is_summable(self) -> bool:
        """Whether a sum of the values has a meaning, as for numbers and durations."""
        return self.is_number or self.unit == "interval"

    @property
    def is_date(self) -> bool:
        """Whether the values are dates or timestamps, which have an age at a reference date."""
        return self.unit in ("date", "timestamp")

    @property
    def is_temporal(self) -> bool:
        """Whether the engine holds the values as seconds."""
        return self.is_date or self.unit in ("time", "interval")

    @property
    def is_vector(self) -> bool:
        """Whether a value is a block of numbers that are scaled and reported together."""
        return self.unit == "vector"


class FeatureFormatter(Protocol):
    """Formats the features of a column. None stands for the default text of the unit."""

    def format_value(self, features: Float64Array) -> str | None:
        """Return the text for the `features` (width,) of a row or a mean."""

    def format_difference(self, difference: float) -> str | None:
        """Return the text for a difference or a standard deviation of one number."""

    def describe_mean(self, name: str, mean: Float64Array, overall_mean: Float64Array) -> str | None:
        """Return the phrase for a cluster's `mean` (width,) of the column `name`."""


class FeatureEncoder(FeatureFormatter, Protocol):
    """The part of `encoders.base.ColumnEncoder` that the engine uses."""

    @property
    def unit_size(self) -> float:
        """The factor that converts a numeric feature to the unit of the source column."""

    def get_dimension_keys(self, width: int) -> Sequence[Hashable]:
        """Return a key for each dimension, by which it is matched with those of another fit of the same column."""

    def describe_dimension(self, index: int) -> str | None:
        """Return what the dimension `index` of a block measures, or None if it has only its number."""

    def convert_means(self, means: Float64Array, source: object) -> Float64Array:
        """Return `means` (width, n) of the matching dimensions of the encoder `source` as features of this one."""


@dataclass(frozen=True)
class Column(UnitProperties):
    """One feature column: a category, a number or a block of numbers. Column selection may still ignore it.

    Dates and timestamps are held as seconds since 1970, times and intervals as seconds.
    """

    name: str
    sql_type: str  # The type of the source column, as DuckDB spells it.
    role: Role
    unit: Unit
    reason: str | None = None  # A `ColumnReason`, or an encoder's explanation of why it was inferred.
    width: int = 1  # The number of dimensions; 0 until a list's length is known.
    weight: float = 1.0  # At 0 the column is summarised for profiles, but affects no label.
    is_forced: bool = False  # Named in `include`, so never ignored as a key.
    is_scaled: bool = True  # False leaves the values unstandardized.
    source_column: str | None = None  # For a feature of an object: the column that it aggregates.
    statistic: str | None = None  # For a feature of an object: the aggregate, such as "mean".
    log_scale: float = 0.0  # If above 0, the scaler transforms the values to asinh(x / log_scale).
    encoder: FeatureEncoder | None = None  # A fitted `ColumnEncoder`; None for the default of `role` and `unit`.
    inputs: tuple[str, ...] = ()  # The source columns that `encoder` reads, unless that is just the column `name`.
    collation: Collation = "folded"  # For strings that the default encoder reads as categories or partitions.

    @property
    def unit_size(self) -> float:
        """The factor that converts a numeric feature to the unit of the source column."""
        return self.encoder.unit_size if self.encoder else 1.0

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the source columns that the encoder reads."""
        return self.inputs or (self.name,)


@dataclass(frozen=True)
class FeatureSchema:
    """The columns of a model. In order, numeric ones fill `RowBatch.numbers` and categorical ones `category_hashes`."""

    columns: tuple[Column, ...]

    @cached_property
    def numeric(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.role == "numeric")

    @cached_property
    def categorical(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.role == "categorical")

    @cached_property
    def offsets(self) -> Int64Array:
        """The first dimension of each numeric column, followed by `n_dimensions`."""
        return compute_offsets([column.width for column in self.numeric])

    @cached_property
    def n_dimensions(self) -> int:
        """The sum of the widths of the numeric columns."""
        return int(self.offsets[-1])

    @property
    def width(self) -> int:
        """The number of values in a row: numeric dimensions plus categorical columns."""
        return self.n_dimensions + len(self.categorical)

    @property
    def estimated_width(self) -> int:
        """`width`, with ASSUMED_LIST_WIDTH for each list of unknown length."""
        return sum(column.width or ASSUMED_LIST_WIDTH for column in self.numeric) + len(self.categorical)

    @cached_property
    def has_object_features(self) -> bool:
        return any(column.source_column for column in self.numeric)

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        """The distinct names of the source columns that the numeric and categorical columns are encoded from."""
        names = (name for column in (*self.numeric, *self.categorical) for name in column.input_names)
        return tuple(dict.fromkeys(names))

    @cached_property
    def column_index(self) -> Int64Array:
        """For each dimension, its column's index in `numeric`."""
        return expand_run_indices(self.offsets)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {
            column.name: position
            for columns in (self.numeric, self.categorical)
            for position, column in enumerate(columns)
        }

    def get_position(self, column: Column) -> int:
        """Return the index of `column` in `numeric` or in `categorical`."""
        return self._positions[column.name]

    @cached_property
    def _slices(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(self.offsets.tolist())]

    def get_slice(self, column: Column) -> slice:
        """Return the dimensions of the numeric `column`."""
        return self._slices[self._positions[column.name]]

    def expand_to_dimensions(self, attribute: str) -> Float64Array:
        """Return the field named `attribute` of the numeric columns, repeated to shape (n_dimensions,)."""
        return np.array([getattr(column, attribute) for column in self.numeric], float)[self.column_index]
