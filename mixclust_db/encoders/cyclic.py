"""Times of day, hours, weekdays, months and angles encoded so that the end of their period cuts no group.

For rows, the period is restarted where the values are sparsest or else where another column jumps, which leaves one
number. A point on a circle needs no cut, but its curvature looks like structure: a uniform hour would be split into
arcs, and hide the real clusters.
The circle is therefore used only inside objects, which average it, and for a declared column that has no cut.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np
lazy from sqlglot import exp

from mixclust_db.encoders.arrow_decoding import decode_numbers
from mixclust_db.encoders.base import (
    ArrowInput,
    ColumnEncoder,
    SourceColumn,
    SqlBuilder,
    SqlInput,
    create_type_change_error,
    get_fitted_source,
)
from mixclust_db.encoders.column_names import split_name
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.engine.explain.formatting import format_duration, format_number
from mixclust_db.engine.schema import SECONDS_PER_DAY, Column
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array
from mixclust_db.options import EncoderSpec

# Values that leave a larger share of the period empty around its origin, as office hours do, have no group to cut
# there, and stay plain numbers. Empirical.
MAX_ORIGIN_GAP = 0.25
# A shorter mean resultant has no meaningful direction. At 0.3 the circular deviation is a quarter of the period.
MIN_RESULTANT_LENGTH = 0.3
# The constants for the cut are empirical. They trade groups cut at the origin against cuts that follow noise.
N_CUT_CANDIDATES = 24
CUT_WINDOW = 1 / 12  # The share of the period, on each side of a cut, whose rows the cut would separate.
MAX_CUT_COST_RATIO = 0.5  # To the cost of the origin or, for a declared column, of the worst cut.
MIN_CUT_Z_SCORE = 3.0  # Of the difference between those costs, taken as Poisson counts.
MIN_JUMP = 0.5  # At a change point, in the share of the rows in which another column is above its mean.
MAX_COMPARED_COLUMNS = 32  # It bounds the time of the search for a change point.
MAX_MAGNITUDE = 1e15  # A larger double has no reliable phase, and counts as missing.

# Words that make a column a duration, a count or a rate, whatever else its name says.
_QUANTITY_WORDS = re.compile(
    r"\b(per|rate|count|cnt|n|num|total|sum|avg|average|mean|since|until|ago|duration|elapsed|length|tenure|age|term"
    r"|spent|wait|waiting|delay|lag|lead|offset|this|past|prev|previous|next|a|each|every|within|diff|delta"
    r"|sales|orders|visits|purchases|calls|days|hours|minutes|months|times|spend|amount)\b"
)


class _NamedCycle(NamedTuple):
    name_pattern: str  # Matches the end of a column's name, with spaces between its words.
    period: float
    origins: tuple[float, ...]  # The first values that the period can have, by preference.
    is_discrete: bool
    noun: str


_ANGLE_NAME = r"(angle|bearing|heading|azimuth|direction|dir|hue|aspect)( deg| degrees| rad| radians)?"
_NAMED_CYCLES = (
    _NamedCycle(r"hour|hr|hour of( the)? day|hourofday|time of day", 24, (0,), False, "an hour of the day"),
    _NamedCycle(r"week ?day|dow|isodow|wday|day ?of ?(the )?week", 7, (0, 1), True, "a day of the week"),
    _NamedCycle(r"(?<!of )(?<!of the )(month|mnth)( of( the)? year| number| no)?", 12, (1, 0), True, "a month"),
    _NamedCycle(r"week ?of ?(the )?year", 53, (1, 0), True, "a week of the year"),
    _NamedCycle(r"doy|day ?of ?(the )?year", 366, (1, 0), True, "a day of the year"),
    _NamedCycle(_ANGLE_NAME, 360, (0, -180), False, "an angle in degrees"),
    _NamedCycle(_ANGLE_NAME, math.tau, (0, -math.pi), False, "an angle in radians"),
)
_ANY_CYCLE_NAME = re.compile(rf"\b({'|'.join(cycle.name_pattern for cycle in _NAMED_CYCLES)})$")


@dataclass(frozen=True)
class CyclicEncoder(ColumnEncoder):
    """A value shifted by whole periods to lie just above `cut` or, without a cut, its phase's cosine and sine."""

    name = "cyclic"
    input_units = ("integer", "number", "time", "timestamp")
    spec_examples = ("cyclic(24)",)

    period: float  # In seconds for a temporal column.
    origin: float = 0.0  # The first value of a period. Like `style`, it affects only the formatting.
    style: Literal["clock", "integer", "number"] = "number"
    cut: float | None = None

    @classmethod
    def declare_column(cls, source: SourceColumn, spec: EncoderSpec) -> Column:
        """Take the period from the argument, which for a temporal column is in hours and defaults to one day."""
        try:
            period = float(spec.argument or (24 if source.is_temporal else ""))
        except ValueError:
            period = math.nan
        if not 1 / MAX_MAGNITUDE < period < MAX_MAGNITUDE:
            raise ValueError("a period above 0")
        if source.is_temporal and period != 24:
            raise ValueError("a period of 24 hours for a time or a timestamp")
        encoder = cls(SECONDS_PER_DAY, style="clock") if source.is_temporal else cls(period)
        return encoder._apply_to(Column(source.name, source.sql_type, "numeric", source.unit))

    @classmethod
    def infer_columns(cls, columns: Sequence[Column], sample: ValueSample) -> Sequence[Column]:
        inferred = super().infer_columns(columns, sample)
        is_plain = (column.role == "numeric" and column.is_number and not column.encoder for column in inferred)
        numbers = sorted(compress(inferred, is_plain), key=lambda column: column.name)
        return [
            column.encoder._fit_column(column, original, numbers, sample) if isinstance(column.encoder, cls) else column
            for column, original in zip(inferred, columns, strict=True)
        ]

    @classmethod
    def infer_column(cls, column: Column, sample: ValueSample) -> Column:
        if column.role != "numeric" or not column.is_scaled or not (column.is_number or column.unit == "time"):
            return column
        name = " ".join(split_name(column.name))
        if column.unit == "time":
            cycles = [_NamedCycle("", SECONDS_PER_DAY, (0,), False, "a time of day")]
        elif not _ANY_CYCLE_NAME.search(name):
            return column
        else:
            cycles = [cycle for cycle in _NAMED_CYCLES if re.search(rf"\b({cycle.name_pattern})$", name)]
        if _QUANTITY_WORDS.search(name) or column.name.lower() in map(str.lower, sample.options.totals):
            return column
        values, _ = _count_values(column, sample)
        for cycle in cycles:
            if (origin := _find_origin(cycle, values)) is not None:
                return replace(cls(cycle.period, origin)._apply_to(column), reason=f"it is {cycle.noun}")
        return column

    def _fit_column(self, column: Column, original: Column, numbers: Sequence[Column], sample: ValueSample) -> Column:
        """Return `column` with a fitted style and cut, or the `original` one if its origin is as good as any cut.

        `numbers` are the plain numeric columns, whose changes over the period show a cut where there is no gap.
        """
        is_declared = sample.get_declaration(column) is not None
        if column is original and not is_declared:  # It comes from an earlier fit.
            return column
        encoder, (values, counts) = self, _count_values(column, sample)
        if self.period in (24, SECONDS_PER_DAY):
            encoder = replace(self, style="clock")
        elif len(values) and _are_integers(values):
            is_one_based = values[0] > 0 and values[-1] == self.period
            encoder = replace(self, style="integer", origin=self.origin or float(is_one_based))
        if sample.object_indices is not None or not len(values):
            return encoder._apply_to(column)
        cut = encoder._find_gap(values, counts, is_declared)
        if cut is None:
            cut = encoder._find_change_point(column, numbers, sample)
        return original if cut is None and not is_declared else replace(encoder, cut=cut)._apply_to(column)

    def _list_cuts(self) -> Float64Array:
        """Return the candidates for `cut`: the origin, and then points between whole hours or days."""
        n_cuts = int(np.clip(self.period, 2, N_CUT_CANDIDATES)) if self.style == "integer" else N_CUT_CANDIDATES
        cuts: Float64Array = self.origin + np.append(-1e-9, np.arange(n_cuts - 1) + 0.5) * self.period / n_cuts
        return cuts

    def _find_change_point(self, column: Column, others: Sequence[Column], sample: ValueSample) -> float | None:
        """Return the cut at which one of the `others` jumps, if it does so clearly more than at the origin."""
        cuts, values = self._list_cuts(), sample.get_numbers(column.name)
        bins = np.searchsorted(cuts, (values - cuts[0]) % self.period + cuts[0], side="right") - 1
        scores = np.zeros(len(cuts))
        for other in others[:MAX_COMPARED_COLUMNS]:
            numbers = sample.get_numbers(other.name)
            is_present = ~np.isnan(numbers + values)
            if not is_present.any():
                continue
            # Counts of the rows above the mean are robust, and independent of the row order.
            is_high = numbers[is_present] > math.fsum(numbers[is_present] / is_present.sum())
            sizes = np.bincount(bins[is_present], minlength=len(cuts))
            shares = np.bincount(bins[is_present], is_high, len(cuts)) / np.maximum(sizes, 1)
            jumps, min_sizes = np.abs(shares - np.roll(shares, 1)), np.minimum(sizes, np.roll(sizes, 1))
            is_significant = jumps * np.sqrt(2 * min_sizes) > MIN_CUT_Z_SCORE  # A share's variance is at most 1 / 4n.
            scores = np.maximum(scores, jumps * is_significant)
        is_clear = scores.max() >= MIN_JUMP and scores[0] <= MAX_CUT_COST_RATIO * scores.max()
        return float(cuts[scores.argmax()]) if is_clear else None

    def _find_gap(self, values: Float64Array, counts: Int64Array, is_declared: bool) -> float | None:
        """Return the cut that separates the fewest of the rows, `counts` at each of `values`, if it is a clear gap."""
        cuts = self._list_cuts()
        phases = np.unique(values % self.period)
        spacing = np.median(np.diff(phases, append=phases[0] + self.period))  # So that a window reaches a value.
        window = max(CUT_WINDOW * self.period, spacing)
        distances = (values - cuts[:, np.newaxis]) % self.period
        after, before = (distances < window) @ counts, (distances >= self.period - window) @ counts
        # The smaller side is what a cut splits off. The sum moves the cut from a group's edge to the gap's middle.
        costs = np.minimum(before, after) + (before + after) / 8
        lowest, reference = costs.min(), costs.max() if is_declared else costs[0]
        is_significant = reference - lowest > MIN_CUT_Z_SCORE * math.sqrt(reference + lowest)
        return float(cuts[costs.argmin()]) if is_significant and lowest <= MAX_CUT_COST_RATIO * reference else None

    def _apply_to(self, column: Column) -> Column:
        if self.cut is None:
            return replace(column, unit="vector", width=2, encoder=self)
        return replace(column, unit="time" if self.period == SECONDS_PER_DAY else "number", width=1, encoder=self)

    def _shift_into_period(self, values: Float64Array) -> Float64Array:
        """Return `values`, shifted by whole periods into the one that starts at `cut`, or at 0 without one."""
        shifted: Float64Array = values - np.floor((values - (self.cut or 0.0)) / self.period) * self.period
        return shifted

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> Float64Array:
        _check_source(column, inputs[0].source)
        values = decode_numbers(inputs[0].values)
        shifted = self._shift_into_period(np.where(np.abs(values) <= MAX_MAGNITUDE, values, np.nan))
        if self.cut is not None:
            return shifted[np.newaxis]
        phases = shifted * (math.tau / self.period)
        return np.array([np.cos(phases), np.sin(phases)])

    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> list[exp.Expr]:
        _check_source(column, inputs[0].source)
        template = "CASE WHEN ABS({0}) <= {1} THEN {0} - FLOOR(({0} - {2}) / {3}) * {3} END"
        value = sql.share_expression(sql.read_value(inputs[0]))
        shifted = sql.build_expression(template, value, MAX_MAGNITUDE, self.cut or 0.0, self.period)
        if self.cut is not None:
            return [shifted]
        phase = sql.share_expression(sql.build_expression("{0} * {1}", shifted, math.tau / self.period))
        return [sql.build_expression("COS({0})", phase), sql.build_expression("SIN({0})", phase)]

    def convert_means(self, means: Float64Array, source: object) -> Float64Array:
        return means if self.cut is None else self._shift_into_period(means)

    def format_value(self, features: Float64Array) -> str:
        """Return a value within its period. The mean of differing points on a circle reads "around 23:40"."""
        if self.cut is not None:
            return self._format_number(features.item(0))
        cosine, sine = features.tolist()
        length = math.hypot(cosine, sine)
        if length < MIN_RESULTANT_LENGTH:
            return "spread over the day" if self.style == "clock" else "spread over the whole cycle"
        text = self._format_number(math.atan2(sine, cosine) / math.tau * self.period)
        return text if length > 1 - 1e-9 else f"around {text}"

    def _format_number(self, value: float) -> str:
        if self.style == "clock":
            return "{:02}:{:02}".format(*divmod(round(value / self.period * 1440) % 1440, 60))
        offset = round(value - self.origin, 0 if self.style == "integer" else 9) % self.period
        return format_number(self.origin + offset)

    def format_difference(self, difference: float) -> str | None:
        return format_duration(difference / self.period * SECONDS_PER_DAY) if self.style == "clock" else None

    def describe_mean(self, name: str, mean: Float64Array, overall_mean: Float64Array) -> str:
        return f"{name} {'' if self.cut is None else 'around '}{self.format_value(mean)}"

    def describe_dimension(self, index: int) -> str:
        """Name the point of the period at which the cosine or the sine is 1."""
        return f"closeness to {self._format_number(index * self.period / 4)}"

    def format_spec(self) -> str:
        is_temporal = self.period == SECONDS_PER_DAY
        return "cyclic" if is_temporal else f"cyclic({self.period:.16g})"


def _check_source(column: Column, source: SourceColumn) -> None:
    """Raise if `source` holds numbers where the fit saw times, or the reverse, since their periods differ."""
    if source.is_temporal != get_fitted_source(column).is_temporal:
        raise create_type_change_error(column, source)


def _count_values(column: Column, sample: ValueSample) -> tuple[Float64Array, Int64Array]:
    """Return the distinct finite values of `column` in ascending order, and the number of rows with each."""
    values = sample.get_numbers(column.name)
    return np.unique(values[~np.isnan(values)], return_counts=True)


def _are_integers(values: Float64Array) -> bool:
    return bool((values == np.rint(values)).all())


def _find_origin(cycle: _NamedCycle, values: Float64Array) -> float | None:
    """Return the origin at which the ascending `values` lie within one period of `cycle` and reach both its ends."""
    if len(values) < 3 or (cycle.period == math.tau if _are_integers(values) else cycle.is_discrete):
        return None
    # A discrete period ends one step after its last value.
    span = values[-1] - values[0] + cycle.is_discrete
    if span < (1 - MAX_ORIGIN_GAP) * cycle.period:
        return None
    tolerance = 1e-3 * cycle.period  # Allows for a rounded value of pi.
    for origin in cycle.origins:
        if origin - tolerance <= values[0] and values[-1] + cycle.is_discrete <= origin + cycle.period + tolerance:
            return float(origin)
    return None
