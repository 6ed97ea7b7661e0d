"""Numbers and dates in which a placeholder, such as -999 or 9999-12-31, stands for a missing value.

A value is a sentinel if it is a conventional placeholder, is repeated, and lies far from the other values. A mass at
zero and a distant group of varying values therefore stay as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from typing import ClassVar

import numpy as np
lazy from sqlglot import exp

from mixclust_db.encoders.arrow_decoding import decode_numbers
from mixclust_db.encoders.base import ArrowInput, ColumnEncoder, SqlBuilder, SqlInput
from mixclust_db.encoders.sample import TAIL_SHARE, ValueSample
from mixclust_db.engine.explain.formatting import format_value
from mixclust_db.engine.schema import SECONDS_PER_DAY, Column, Unit
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array

RELATIVE_TOLERANCE = 1e-7  # Above the rounding error of a FLOAT.
DATE_TOLERANCE = 2.0 * SECONDS_PER_DAY  # Covers any time of day in any time zone.
# The thresholds below are empirical. They trade undetected placeholders against discarding real extreme values.
MIN_REPEATS = 2
MIN_NUMBER_GAP, MIN_DATE_GAP = 1.0, 0.25  # The distance from the range of the other values, relative to its width.
# A tail is long if its end is this many times as far from the median as the 90th percentile. The gap beyond it must be
# as many times larger, since 99,999 there is more likely an upper limit on real amounts.
LONG_TAIL_RATIO = 5.0
MIN_DISTINCT_POSITIVE = 10  # -1 and -9 are placeholders only beside this many positive values. Fewer may be a scale.
MAX_PRICE_POINT_SHARE = 0.5  # If more of the other values end in 9, as 49 and 9.99 do, then 999 is a price too.

_NINES = [*(10**digits - offset for digits in range(2, 8) for offset in (1, 2)), 10**8 - 1, 10**9 - 1, 10**10 - 1]
_DECIMAL_NINES = [10**digits - fraction for digits in range(2, 5) for fraction in (0.1, 0.01)]
_INTEGER_LIMITS = [2**15 - 1, -(2**15), 2**16 - 1, 2**31 - 1, -(2**31), 2**32 - 1, 2**63 - 1, -(2**63)]
_NUMBERS = np.unique(
    [-1.0, -9.0, *(sign * value for value in (*_NINES, *_DECIMAL_NINES) for sign in (1, -1)), *_INTEGER_LIMITS]
)
# The limits and the epochs of common databases and spreadsheets, and the usual dates for "no end".
_DATE_TEXTS = (
    "0001-01-01 1000-01-01 1601-01-01 1753-01-01 1800-01-01 1900-01-01 1901-01-01 1970-01-01 2099-01-01 2099-12-31 "
    "2199-12-31 2262-04-11 2999-01-01 2999-12-31 4712-12-31 9000-01-01 9999-01-01 9999-09-09 9999-12-31"
)
_DATES = np.array([datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() for text in _DATE_TEXTS.split()])


@dataclass(frozen=True)
class SentinelEncoder(ColumnEncoder):
    """A number, in which each of `sentinels` is missing."""

    name = "sentinel"
    input_units: ClassVar[tuple[Unit, ...]] = ("integer", "number")

    sentinels: tuple[float, ...]

    @classmethod
    def infer_column(cls, column: Column, sample: ValueSample) -> Column:
        if not can_hold_sentinels(column) or column.unit not in cls.input_units:
            return column
        # A sentinel is repeated, and only stray values lie beyond it.
        summary = sample.summarize_numbers(column.name)
        if summary and not summary.repeats_in_tail:
            return column
        if not sample.is_complete and not find_sentinels(sample.probe.get_numbers(column.name), column, False):
            return column
        return add_sentinels(column, find_sentinels(sample.get_numbers(column.name), column, sample.is_complete))

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> Float64Array:
        return mask_sentinels(decode_numbers(inputs[0].values), self.sentinels, column.is_date)[np.newaxis]

    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> list[exp.Expr]:
        number = sql.share_expression(sql.read_value(inputs[0]))
        is_sentinel = build_sentinel_condition(number, sql, self.sentinels, column.is_date)
        return [sql.build_expression("CASE WHEN {0} THEN NULL ELSE {1} END", is_sentinel, number)]


class DateSentinelEncoder(SentinelEncoder):
    """A date or a timestamp, in which each of `sentinels` is missing."""

    name = "date_sentinel"
    input_units = ("date", "timestamp")


def can_hold_sentinels(column: Column) -> bool:
    """Return whether `column` is a number or a date that no other kind of encoder reads."""
    is_plain = column.encoder is None or isinstance(column.encoder, SentinelEncoder)
    return is_plain and column.role == "numeric" and (column.is_number or column.is_date)


def add_sentinels(column: Column, sentinels: Sequence[float]) -> Column:
    """Return `column` with `sentinels` missing too, or the same object if they already are."""
    known = column.encoder.sentinels if isinstance(column.encoder, SentinelEncoder) else ()
    combined = tuple(sorted({*known, *sentinels}))
    if combined == known:
        return column
    encoder = DateSentinelEncoder(combined) if column.is_date else SentinelEncoder(combined)
    return replace(column, encoder=encoder, reason=describe_sentinels(combined, column))


def describe_sentinels(sentinels: Sequence[float], column: Column) -> str:
    """Return the reason that `features` shows."""
    texts = [format_value(value, "date") if column.is_date else f"{value:.15g}" for value in sentinels]
    return f"{' and '.join(texts)} count{'s' if len(texts) == 1 else ''} as missing"


def find_sentinels(numbers: Float64Array, column: Column, is_complete: bool = True) -> tuple[float, ...]:
    """Return the sentinels among the `numbers` of `column`. Unless `is_complete`, the column has other rows too."""
    values = np.sort(numbers)
    values = values[: values.searchsorted(np.nan)]
    candidates = _DATES if column.is_date else _NUMBERS
    lower, upper = _get_candidate_bounds(column.is_date)
    starts, stops = values.searchsorted(lower), values.searchsorted(upper, side="right")
    indices = np.flatnonzero(stops - starts >= MIN_REPEATS)
    if not len(indices):
        return ()
    others = values[~np.isnan(mask_sentinels(values, candidates[indices].tolist(), column.is_date))]
    if not len(others):  # As in the first rows of a table that is sorted by this column.
        return () if is_complete else tuple(value for value in candidates[indices].tolist() if value <= -999)
    return tuple(
        value
        for value, count in zip(candidates[indices].tolist(), (stops - starts)[indices].tolist(), strict=True)
        if _is_placeholder(value, count, others, column.is_date)
    )


def _is_placeholder(value: float, count: int, others: Float64Array, is_date: bool) -> bool:
    """Return whether `value`, which occurs `count` times, does not belong with the sorted `others`."""
    if others[0] == others[-1]:  # Without a range, a distance has no scale, so only a date counts.
        return is_date
    if not is_date and value < 0 <= others[0]:
        return bool(value < -9 or (others[0] > 0 and len(np.unique(others)) >= MIN_DISTINCT_POSITIVE))
    tail_count = min(int(TAIL_SHARE * len(others)), count // 2)
    low, high = others[tail_count], others[-1 - tail_count]
    gap = max(low - value, value - high)
    if is_date:
        return bool(gap > MIN_DATE_GAP * (high - low))
    median, upper_decile = others[len(others) // 2], others[len(others) * 9 // 10]
    is_beyond_long_tail = value > high and high - median > LONG_TAIL_RATIO * (upper_decile - median)
    min_gap = MIN_NUMBER_GAP * (high - low) * (LONG_TAIL_RATIO if is_beyond_long_tail else 1)
    return bool(0 < min_gap < gap and abs(value) > 9 and not (value > 0 and _are_price_points(others)))


def _are_price_points(values: Float64Array) -> bool:
    cents = np.rint(100 * values)
    return bool(np.mean((cents % 100 == 99) | (cents % 1000 == 900)) > MAX_PRICE_POINT_SHARE)


def is_candidate(numbers: Float64Array, is_date: bool) -> BoolArray:
    """Return which `numbers` are a conventional placeholder of a date, or else of a number."""
    lower, upper = _get_candidate_bounds(is_date)
    return lower.searchsorted(numbers, side="right") > upper.searchsorted(numbers)


@cache
def _get_candidate_bounds(is_date: bool) -> tuple[Float64Array, Float64Array]:
    return _compute_bounds(_DATES if is_date else _NUMBERS, is_date)


def _compute_bounds(sentinels: Float64Array, is_date: bool) -> tuple[Float64Array, Float64Array]:
    """Return the smallest and the largest value that matches each of `sentinels`."""
    tolerance = DATE_TOLERANCE if is_date else RELATIVE_TOLERANCE * np.abs(sentinels)
    return sentinels - tolerance, sentinels + tolerance


def mask_sentinels(numbers: Float64Array, sentinels: Sequence[float], is_date: bool = False) -> Float64Array:
    """Return `numbers` with NaN in place of `sentinels`."""
    if not sentinels:
        return numbers
    for lower, upper in zip(*_compute_bounds(np.array(sentinels), is_date), strict=True):
        numbers = np.where((numbers >= lower) & (numbers <= upper), np.nan, numbers)
    return numbers


def build_sentinel_condition(
    number: exp.Expr, sql: SqlBuilder, sentinels: Sequence[float], is_date: bool = False
) -> exp.Expr:
    """Return the condition that the double `number` is one of `sentinels`."""
    bounds = np.column_stack(_compute_bounds(np.array(sentinels), is_date)).ravel().tolist()
    conditions = [f"{{0}} BETWEEN {{{index}}} AND {{{index + 1}}}" for index in range(1, len(bounds), 2)]
    return sql.build_expression(" OR ".join(conditions) or "1 = 0", number, *bounds)
