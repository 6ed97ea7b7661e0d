"""Round numbers, dates and times near a value, as candidates for the threshold of a split."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from mixclust_db.engine.schema import SECONDS_PER_DAY, Unit

MAX_DIGITS = 14  # A float64 has 15 reliable digits.
MAX_THRESHOLD = 1e308  # The largest power of 10 that a double holds.
_CALENDAR_STEPS: dict[Literal["Y", "M"], float] = {"Y": 365.25 * SECONDS_PER_DAY, "M": 30.0 * SECONDS_PER_DAY}
_CLOCK_STEPS = (SECONDS_PER_DAY, 3600, 900, 60, 1)
# In seconds, the values that a SQL literal can hold. Dates are limited to the years 1 to 9999.
_DATE_RANGE = (-62_135_596_800, 253_402_300_799)
_RANGES = {"date": _DATE_RANGE, "timestamp": _DATE_RANGE, "time": (0, SECONDS_PER_DAY - 1), "interval": (-1e12, 1e12)}


def list_round_values(value: float, unit: Unit) -> list[tuple[float, float]]:
    """Return (step, multiple of the step) on both sides of `value`, by descending step and then nearest first."""
    low, high = _RANGES.get(unit, (-MAX_THRESHOLD, MAX_THRESHOLD))
    value = min(max(value, low), high)
    brackets = _iter_temporal_brackets(value, unit) if unit in _RANGES else _iter_decimal_brackets(value, unit)
    return [
        (step, candidate)
        for step, below, above in brackets
        for candidate in ((below, above) if value - below < above - value else (above, below))
        if low <= candidate <= high
    ]


def _iter_decimal_brackets(value: float, unit: Unit) -> Iterator[tuple[float, float, float]]:
    """Yield each step of ..., 10, 5, 1, 0.5, ... and its multiples below and above `value`."""
    first_exponent = math.floor(math.log10(max(abs(value), 1 / MAX_THRESHOLD))) + 1
    first_exponent = min(first_exponent, 307)  # The step has to be finite.
    if unit == "integer":
        first_exponent = max(first_exponent, 0)
    for exponent in range(first_exponent, first_exponent - MAX_DIGITS, -1):
        if unit == "integer" and exponent < 0:
            return
        for factor in (5, 1):
            step = factor * 10.0**exponent
            multiple = math.floor(value / step) * factor
            # Parsing gives the double that SQL reads from the literal, which a product may miss.
            yield step, float(f"{multiple}e{exponent}"), float(f"{multiple + factor}e{exponent}")


def _iter_temporal_brackets(seconds: float, unit: Unit) -> Iterator[tuple[float, float, float]]:
    """Yield each step from a year to a second that `unit` has, and its multiples below and above `seconds`."""
    if unit in ("date", "timestamp"):
        for code, length in _CALENDAR_STEPS.items():
            start = np.datetime64(math.floor(seconds), "s").astype(f"datetime64[{code}]")
            bounds = np.array([start, start + np.timedelta64(1, code)]).astype("datetime64[s]").astype(np.int64)
            yield length, float(bounds[0]), float(bounds[1])
    for step in _CLOCK_STEPS[:1] if unit == "date" else _CLOCK_STEPS:
        below = seconds // step * step
        yield step, below, below + step
