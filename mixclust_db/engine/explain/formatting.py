"""Format feature values for descriptions, profiles and reasons, in the unit of their column."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from mixclust_db.engine.schema import SECONDS_PER_DAY, FeatureFormatter, Unit
from mixclust_db.engine.utils.arrays import Float64Array

Scale = Unit | Literal["age"]  # An age is a number of days before the reference date.

DAY = float(SECONDS_PER_DAY)
TEMPORAL: tuple[Unit, ...] = ("date", "timestamp", "time", "interval")
MAX_CATEGORY_LENGTH = 40
BLANK_LABEL, CHECKBOX_LABELS = "(blank)", ("unchecked", "checked")
# The name of each unit of time, its length in seconds, and the smallest amount that is written in it.
_TIME_UNITS = (("year", 365.25 * DAY, 3), ("day", DAY, 1), ("hour", 3600.0, 1), ("minute", 60.0, 1))
# The minimum percentage for each word, as the user docs state it.
_FREQUENCY_WORDS = ((60, "mostly"), (25, "often"), (10, "sometimes"), (0, "rarely"))
_MAX_EPOCH_SECONDS = 9e15  # Beyond any date that DuckDB holds, and within NumPy's range.


@dataclass(frozen=True)
class ValueFormatter:
    """Formats one column's values: as its `encoder` does where that has a text for them, and otherwise by `scale`."""

    scale: Scale
    encoder: FeatureFormatter | None = None
    unit_size: float = 1.0  # The factor that converts a feature to the unit of the source column.

    @property
    def _formats_scalars(self) -> bool:
        """Whether single numbers go to the encoder. One element of a block has no meaning to it."""
        return self.encoder is not None and self.scale != "vector"

    def format_encoded(self, features: Float64Array) -> str | None:
        """Return the encoder's text for the `features` (width,) of a row or a mean, or None if there is none."""
        if self.encoder is None or np.isnan(features).any():
            return None
        return self.encoder.format_value(features)

    def format_value(self, value: float, spread: float = 0.0, digits: int = 3) -> str:
        """Return the text for one number. See `format_number` for `spread` and `digits`."""
        text = self.format_encoded(np.array([value])) if self._formats_scalars else None
        return text or format_value(float(value) * self.unit_size, self.scale, float(spread) * self.unit_size, digits)

    def format_difference(self, difference: float) -> str:
        """Return the text for a difference between two values, or for their standard deviation."""
        text = self.encoder.format_difference(difference) if self.encoder and self._formats_scalars else None
        return text or format_difference(float(difference) * self.unit_size, self.scale)

    def describe_mean(self, name: str, mean: Float64Array, overall_mean: Float64Array) -> str | None:
        """Return the encoder's phrase for a cluster's `mean` (width,), or None if there is none."""
        return self.encoder.describe_mean(name, mean, overall_mean) if self.encoder else None


def format_number(value: float, spread: float = 0.0, digits: int = 3) -> str:
    """Round `value` to `digits` significant digits, or to more where the column's standard deviation `spread` is small.

    The extra digits keep years and latitudes distinguishable. The integer part is rounded only if `digits` is below 3.
    """
    if not value or abs(value) < 1e-9 * min(spread, 1e3):
        return "0"
    if math.isinf(value):  # A total beyond the range of a double.
        return str(value)
    exponent = math.floor(math.log10(abs(value)))
    leading_exponent = min(exponent, math.floor(math.log10(spread * 3))) if 0 < spread < abs(value) / 3 else exponent
    decimals = min(digits - 1 - leading_exponent, 14 - exponent)  # A float64 has 15 reliable digits.
    if not -7 < exponent < 15:
        return f"{value:.{decimals + exponent + 1}g}"
    may_be_year = abs(value) < 10_000 and 0 < spread < 100
    separator = "" if may_be_year else ","
    rounded = round(value, decimals) if digits < 3 else value
    text = f"{rounded:{separator}.{max(decimals, 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def format_duration(seconds: float, spread: float = 0.0, digits: int = 3) -> str:
    """Return `seconds` in the largest suitable unit of time, such as "3.5 days". `spread` selects the unit of 0."""
    if not seconds and spread >= DAY:
        return "0 days"
    unit_name, unit_seconds = choose_time_unit(seconds)
    amount = seconds / unit_seconds
    integer_digits = len(f"{abs(amount):.0f}")  # From ten on, whole units: "214 days", but "3.5 days".
    return format_quantity(format_number(amount, digits=max(digits - 1, 2, integer_digits)), unit_name)


def choose_time_unit(seconds: float) -> tuple[str, float]:
    """Return the name and the length in seconds of the unit in which to write a duration of `seconds`."""
    for name, length, min_amount in _TIME_UNITS:
        if abs(seconds) >= min_amount * length:
            return name, length
    return "second", 1


def format_quantity(amount: str, noun: str) -> str:
    """Return `amount` followed by `noun`, in the plural unless `amount` is "1"."""
    return f"{amount} {noun}{'' if amount == '1' else 's'}"


def join_words(words: Sequence[str], conjunction: str) -> str:
    """Return `words` as a list in prose, such as "a, b or c" for the `conjunction` "or"."""
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def format_value(value: float, scale: Scale, spread: float = 0.0, digits: int = 3) -> str:
    """Return the text for a feature `value` on `scale`. Dates and times are written so that SQL can cast them."""
    if scale == "age":
        return f"{format_duration(abs(value) * DAY, spread * DAY, digits)} {'ago' if value >= 0 else 'ahead'}"
    if scale == "interval":
        return format_duration(value, spread, digits)
    if scale not in TEMPORAL:
        return format_number(value, spread, digits)
    seconds = value + DAY / 2 if scale == "date" else value  # Round a date to the nearest day.
    seconds = min(max(seconds, -_MAX_EPOCH_SECONDS), _MAX_EPOCH_SECONDS)
    date, _, time = str(np.datetime64(round(seconds), "s")).partition("T")
    return {"date": date, "time": time}.get(scale, f"{date} {time}")


def format_difference(difference: float, scale: Scale) -> str:
    """Return the text for a difference between two values on `scale`, or for their standard deviation."""
    if scale == "age":
        return format_duration(difference * DAY)
    return format_duration(difference) if scale in TEMPORAL else format_number(difference)


def format_percent(share: float) -> str:
    """Return `share` as a whole percentage, with "<1%" and ">99%" where rounding would give 0% or 100%."""
    if 1e-9 < share <= 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def get_frequency_word(share: float) -> str:
    """Return the word for a `share` from 0 to 1. Shares that round to the same percentage have the same word."""
    if not 1e-9 < share < 1 - 1e-9:
        return "always" if share > 0.5 else "never"
    return next(word for min_percentage, word in _FREQUENCY_WORDS if round(100 * share) >= min_percentage)


def format_category(value: str) -> str:
    """Return a category on one line of at most MAX_CATEGORY_LENGTH characters."""
    return truncate_text(str(value), MAX_CATEGORY_LENGTH) or BLANK_LABEL


@lru_cache(maxsize=4096)
def truncate_text(text: str, max_length: int) -> str:
    """Return `text` with whitespace and control characters collapsed, shortened to `max_length` with an ellipsis."""
    printable = "".join(character if character >= " " else " " for character in text[: 10 * max_length])
    line = " ".join(printable.split())
    return line if len(line) <= max_length else line[: max_length - 1] + "…"
