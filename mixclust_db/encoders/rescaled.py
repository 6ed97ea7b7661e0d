"""Numbers whose squares would overflow or underflow, divided by a power of 10."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from sqlglot import exp

from mixclust_db.encoders.arrow_decoding import MAX_MAGNITUDE
from mixclust_db.encoders.base import ArrowInput, ColumnEncoder, SqlBuilder, SqlInput
from mixclust_db.encoders.sample import ValueSample, decode_unclipped_numbers
from mixclust_db.encoders.vector import VectorEncoder
from mixclust_db.engine.schema import Column, Unit
from mixclust_db.engine.utils.arrays import Float64Array

# A column is rescaled if its median magnitude is beyond 10 to this power or its negative. That leaves a wide margin to
# MAX_MAGNITUDE, and to the 1e-100 below which the CF-tree treats a difference as none.
MAX_PLAIN_EXPONENT = 60
EXPONENT_STEP = 50  # Fits of similar data get the same exponent, so that their models can be merged.
MAX_EXPONENT = 300  # The largest multiple of EXPONENT_STEP within the range of a double.
END_ROW_COUNT = 64  # At each end of the sample. Empirical: it rules out an ordinary column of lists cheaply.


@dataclass(frozen=True)
class RescaledEncoder(ColumnEncoder):
    """A number in units of 10 ** `exponent`."""

    name = "rescaled"
    input_units: ClassVar[tuple[Unit, ...]] = ("integer", "number")
    fitted_type_pattern: ClassVar[str] = "DOUBLE"  # No other type has such magnitudes.

    exponent: int

    @property
    def unit_size(self) -> float:
        return float(f"1e{self.exponent}")

    @classmethod
    def infer_columns(cls, columns: Sequence[Column], sample: ValueSample) -> Sequence[Column]:
        """Rescale the plain DOUBLE columns that need it, including those that the options declare numeric."""
        return [
            cls.infer_column(column, sample)
            if column.role == "numeric"
            and column.encoder is None
            and re.fullmatch(cls.fitted_type_pattern, column.sql_type)
            else column
            for column in columns
        ]

    @classmethod
    def infer_column(cls, column: Column, sample: ValueSample) -> Column:
        if summary := sample.summarize_numbers(column.name):
            exponents = np.log10([summary.min_magnitude, summary.max_magnitude or np.inf])
        else:  # If the median is extreme, a sorted column has an extreme value at one end, and any other in most rows.
            values = sample.get_values(column.name)
            exponents = _compute_exponents(
                pa.chunked_array(values[:END_ROW_COUNT].chunks + values[-END_ROW_COUNT:].chunks)
            )
        if len(exponents) and np.abs(exponents).max() <= MAX_PLAIN_EXPONENT:
            return column
        exponents = _compute_exponents(sample.get_values(column.name))
        median = float(np.median(exponents)) if len(exponents) else 0.0
        if abs(median) <= MAX_PLAIN_EXPONENT:
            return column
        exponent = int(np.clip(EXPONENT_STEP * round(median / EXPONENT_STEP), -MAX_EXPONENT, MAX_EXPONENT))
        return replace(column, encoder=cls(exponent), reason=f"its numbers are held in units of 1e{exponent}")

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> Float64Array:
        return self._divide_values(decode_unclipped_numbers(inputs[0].values))[np.newaxis]

    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> list[exp.Expr]:
        return [self._build_division(sql.share_expression(sql.read_value(inputs[0])), sql)]

    def _divide_values(self, values: Float64Array) -> Float64Array:
        clipped = np.where(np.isfinite(values), np.clip(values, -self._max_value, self._max_value), np.nan)
        return clipped / self.unit_size

    def _build_division(self, value: exp.Expr, sql: SqlBuilder) -> exp.Expr:
        """Return `_divide_values` in SQL, with guards, since PostgreSQL raises for an overflow or an underflow."""
        template = (
            "CASE WHEN ABS({0}) <= {1} THEN 0 WHEN ABS({0}) <= {2} THEN {0} / {3} "
            "WHEN ABS({0}) <= {4} THEN SIGN({0}) * {5} END"
        )
        min_value = self.unit_size / MAX_MAGNITUDE
        constants = (min_value, self._max_value, self.unit_size, sys.float_info.max, self._max_value / self.unit_size)
        return sql.build_expression(template, value, *constants)

    @property
    def _max_value(self) -> float:
        return min(MAX_MAGNITUDE * self.unit_size, sys.float_info.max)


class RescaledVectorEncoder(RescaledEncoder):
    """A list of numbers in units of 10 ** `exponent`."""

    name = "rescaled_vector"
    input_units = ("vector",)
    fitted_type_pattern = r"DOUBLE\[\d*\]"

    def measure_column(self, column: Column, chunks: Sequence[pa.StructArray]) -> Column:
        return VectorEncoder().measure_column(column, chunks)

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> Float64Array:
        return self._divide_values(VectorEncoder().encode(column, inputs))

    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> list[exp.Expr]:
        return [self._build_division(element, sql) for element in sql.read_elements(inputs[0], column.width)]


def _compute_exponents(values: pa.ChunkedArray) -> Float64Array:
    """Return the decimal logarithm of the magnitude of each of `values` that is finite and not 0."""
    magnitudes = np.abs(decode_unclipped_numbers(pc.list_flatten(values) if values.type.num_fields else values))
    return np.log10(magnitudes[magnitudes > 0])
