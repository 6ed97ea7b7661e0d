"""The reference date of an object model: the date from which the ages of date columns count.

`sqlgen/reference_date.py` implements `find_last_day` and `is_population_complete` in SQL. Change both together.
A day is a whole number of days since 1970-01-01 in UTC.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.model import Models
from mixclust_db.engine.objects.featurizer import ColumnFeaturizer, ObjectStatistic
from mixclust_db.engine.schema import SECONDS_PER_DAY
from mixclust_db.engine.utils.arrays import Float64Array, compute_weighted_quantiles
from mixclust_db.errors import MixclustError

# The most objects whose dates can be discarded as outliers: the conventional 5% of a trimmed statistic, but at
# least 3 objects, and never more than a quarter of a small table.
MAX_OUTLIER_SHARE, MIN_OUTLIER_LIMIT, MAX_SMALL_TABLE_OUTLIER_SHARE = 0.05, 3, 0.25
# The baseline activity is that of the objects ranked from 1 to 4 times the outlier limit by recency. Older
# objects would misrepresent a table whose activity grows or declines.
BASELINE_RANK_FACTOR = 4
# Activity below a quarter of the baseline is an outlier. Weekends and half days of real order tables exceed that.
ACTIVITY_DIVISOR = 4
MIN_PARTIAL_DAY_OBJECTS = 2  # For a day that has only begun. One object alone could be a mistyped date.

# A later version of a table retains the fitted objects, except for deletions. Those are at most this share, and fewer
# than the objects of a day with regular activity, or else a filter on the last day's objects would be accepted.
MAX_DELETED_SHARE = 0.01
MIN_WINDOW_SHARE = 0.8  # The object count of a moving window varies with the season.
MIN_SUPPORT_OBJECTS = 5  # A day on which this many objects are expected is empty with a probability below 1%.
# A random sample is recognised by its count of objects among the fit's most recent fifth. It may deviate by 3.5
# standard errors plus the resolution of the 200 stored quantiles. A deficit is the sign of a filter on lapsed
# objects, so it is also limited to 15% of the expected count.
RECENT_QUANTILE, MAX_STANDARD_ERRORS, QUANTILE_RESOLUTION, MAX_RECENT_DEFICIT = 0.2, 3.5, 0.0025, 0.15
MIN_SAMPLE_OBJECTS = 50  # The fewest for which 10 recent objects are expected.
_DAY_ROUNDING_TOLERANCE = 1e-6  # In days. A midnight that is restored from an age must not round down.


@dataclass(frozen=True)
class DateHistogram:
    """The objects of a source, counted by their first and last day in one column. Future dates are skipped."""

    last_days: Mapping[int, int] = field(default_factory=dict)
    first_days: Mapping[int, int] = field(default_factory=dict)
    object_count: int = 0  # Objects with any date in the column, including a future one.


@dataclass(frozen=True)
class FittedPopulation:
    """What a model records about its objects, in the date column that determines the reference date."""

    column: ColumnFeaturizer
    affects_labels: bool  # Whether any date column is a feature. If not, every source is accepted.
    object_count: float
    sample_size: float  # The objects that the fit read, which are fewer with the option `sample`.
    row_count: int
    first_day: int
    recent_day: int  # The RECENT_QUANTILE of the objects' last days, counted from the latest.
    recent_share: float  # Of the objects, those whose last day is `recent_day` or later.

    @property
    def reference_seconds(self) -> float:
        """The model's own reference date, in seconds since 1970."""
        assert self.column.as_of is not None
        return self.column.as_of

    @property
    def reference_day(self) -> int:
        """The day that contains the model's own reference date."""
        return math.floor(self.reference_seconds / SECONDS_PER_DAY)

    @property
    def recent_span(self) -> int:
        """The number of days from `recent_day` to the reference day, inclusive."""
        return max(1, self.reference_day - self.recent_day + 1)

    def format_error(self) -> str:
        """Return the message for a source whose reference date cannot be established. It names no column."""
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=self.reference_seconds)
        example = moment.replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00")
        return (
            "The reference date for ages cannot be established, because the source is not the fitted table of "
            f"{self.object_count:,.0f} objects or a later version of it; set as_of to the last day of the whole "
            f"table (it was {example} in the fit)."
        )


class LastDay(NamedTuple):
    """The end of a source's regular activity."""

    day: int
    min_regular_count: float  # The fewest objects for which a day counts as regular.


def find_last_day(last_days: Mapping[int, int]) -> LastDay | None:
    """Return the last day of regular activity, or None if `last_days` (objects by their last day) is empty.

    Among the most recent objects, a day is an outlier if it has too few objects for the baseline, or if it follows a
    gap that is too long for the objects after it.
    """
    if not last_days:
        return None
    days = np.array(sorted(last_days), float)
    counts = np.array([last_days[int(day)] for day in days], float)
    ranks = np.cumsum(counts[::-1])[::-1]  # Objects whose last day is this one or later.
    limit = min(max(MIN_OUTLIER_LIMIT, MAX_OUTLIER_SHARE * ranks[0]), MAX_SMALL_TABLE_OUTLIER_SHARE * ranks[0])
    in_baseline = (ranks > limit) & (ranks - counts < BASELINE_RANK_FACTOR * limit)
    baseline_count, baseline_span = counts[in_baseline].sum(), np.ptp(days[in_baseline]) + 1

    is_regular = (ranks > limit) | (ACTIVITY_DIVISOR * counts * in_baseline.sum() >= baseline_count)
    days, ranks = days[is_regular], ranks[is_regular]
    gaps = np.diff(days, prepend=days[0]) - 1
    is_isolated = (ranks <= limit) & (ACTIVITY_DIVISOR * ranks * baseline_span < baseline_count * gaps)
    last_day = int(days[np.cumsum(is_isolated) == 0][-1])
    last_day += last_days.get(last_day + 1, 0) >= MIN_PARTIAL_DAY_OBJECTS
    return LastDay(last_day, baseline_count / (ACTIVITY_DIVISOR * in_baseline.sum()))


def is_population_complete(fitted: FittedPopulation, source: DateHistogram, row_count: int, end: LastDay) -> bool:
    """Return whether a source of `row_count` rows that ends at `end` shows the end of the whole table."""
    count, elapsed_days = source.object_count, end.day - fitted.reference_day
    existing_count = sum(n for day, n in source.first_days.items() if day <= fitted.reference_day)
    retained_count = count if elapsed_days <= 0 or row_count == fitted.row_count else existing_count
    max_deleted_count = min(MAX_DELETED_SHARE * fitted.object_count, max(MIN_OUTLIER_LIMIT, end.min_regular_count))
    if fitted.object_count - retained_count <= max_deleted_count:
        return True
    if elapsed_days > 0:  # A moving window: its start has advanced too.
        return (
            count >= MIN_WINDOW_SHARE * fitted.object_count
            and 2 * (min(source.first_days) - fitted.first_day) >= elapsed_days
            and (existing_count > 0 or max(source.last_days.get(end.day - i, 0) for i in (0, 1)) >= MIN_SUPPORT_OBJECTS)
        )
    # A random sample of the fitted table: it ends with that table, or earlier by no more than chance explains.
    recent_count = sum(n for day, n in source.last_days.items() if day >= fitted.recent_day)
    expected_count = count * fitted.recent_share
    error = MAX_STANDARD_ERRORS * math.sqrt(expected_count * (1 - fitted.recent_share))
    # The finite population correction: a sample that has nearly all objects cannot lack many recent ones.
    correction = math.sqrt(max(0.0, 1 - count * fitted.sample_size / fitted.object_count**2))
    max_deficit = min(error * correction + QUANTILE_RESOLUTION * count, MAX_RECENT_DEFICIT * expected_count)
    return (
        count >= MIN_SAMPLE_OBJECTS
        and max(source.last_days) <= fitted.reference_day
        and -elapsed_days * expected_count <= MIN_SUPPORT_OBJECTS * fitted.recent_span
        and -max_deficit <= recent_count - expected_count <= error + QUANTILE_RESOLUTION * count
    )


def compute_elapsed_seconds(
    fitted: FittedPopulation, source: DateHistogram, row_count: int, new_objects: bool = False
) -> float:
    """Return how far the source's reference date is after the model's, or raise an error that names `as_of`.

    With `new_objects` the source is an addition to the fitted objects, so it is not expected to contain them.
    """
    end = find_last_day(source.last_days)
    if end is None:
        return 0.0
    elapsed_seconds = max(0.0, end.day * SECONDS_PER_DAY - fitted.reference_seconds)
    if new_objects:
        is_established = not elapsed_seconds or source.object_count >= MIN_SUPPORT_OBJECTS
    else:
        is_established = is_population_complete(fitted, source, row_count, end)
    if fitted.affects_labels and not is_established:
        raise MixclustError(fitted.format_error())
    return elapsed_seconds


def find_reference_seconds(histograms: Sequence[DateHistogram], today: float) -> float:
    """Return the reference date of a fit: the latest last day of its date columns, or `today` if they have none."""
    ends = [find_last_day(histogram.last_days) for histogram in histograms]
    return max((float(end.day * SECONDS_PER_DAY) for end in ends if end), default=today)


def summarize_population(models: Models) -> FittedPopulation | None:
    """Return the population of `models`, or None if they have no dates.

    Of several date columns it takes the one with the latest median, among those that affect labels and have a date in
    at least half as many objects as any other.
    """
    featurizer, schema = models[0].require_featurizer(), models[0].schema
    used_dimensions = np.unique(np.concatenate([model.scaler.used_dimensions for model in models]))
    used_names = {schema.numeric[index].source_column for index in schema.column_index[used_dimensions]}
    if models[0].options.method_spec.needs_object_rows:
        used_names |= {column.name for column in featurizer.compared_schema.columns}
    candidates = []
    for column_featurizer in featurizer.columns:
        if column_featurizer.as_of is None or "newest" not in column_featurizer.statistic_weights:
            continue
        last_days, weights = _collect_day_quantiles(models, column_featurizer, "newest")
        if not len(last_days):
            continue
        median_day, recent_day = compute_weighted_quantiles(last_days, weights, np.array([0.5, 1 - RECENT_QUANTILE]))
        population = FittedPopulation(
            column=column_featurizer,
            affects_labels=column_featurizer.column.name in used_names,
            object_count=_estimate_min_population(weights.sum(), models[0].options.sample or 1.0),
            sample_size=float(weights.sum()),
            row_count=featurizer.row_counts.n_rows - featurizer.row_counts.n_without_id,
            first_day=int(_collect_day_quantiles(models, column_featurizer, "oldest")[0].min()),
            recent_day=int(recent_day),
            recent_share=min(1.0, float(weights[last_days >= int(recent_day)].sum() / weights.sum())),
        )
        candidates.append((population, median_day))
    candidates = [pair for pair in candidates if pair[0].affects_labels] or candidates
    max_count = max((population.object_count for population, _ in candidates), default=0)
    candidates = [pair for pair in candidates if 2 * pair[0].object_count >= max_count]
    return max(candidates, key=lambda pair: pair[1])[0] if candidates else None


def _estimate_min_population(sample_size: float, fraction: float) -> float:
    """Return a lower bound on the object count of a table, of which a sample of `fraction` has `sample_size`."""
    lower_bound = (sample_size - MAX_STANDARD_ERRORS * math.sqrt(sample_size * (1 - fraction))) / fraction
    return float(round(max(lower_bound, sample_size)))


def _collect_day_quantiles(
    models: Models, column: ColumnFeaturizer, statistic: ObjectStatistic
) -> tuple[Float64Array, Float64Array]:
    """Return the stored quantiles of an age in all partitions as days, and the object count that each stands for."""
    index = models[0].schema.get_slice(column.build_feature(statistic)).start
    ages = np.array([model.summary.quantiles[index] for model in models])
    counts = np.array([model.summary.overall.non_null_weight[0, index] for model in models])
    weights = np.broadcast_to(counts[:, None] / ages.shape[1], ages.shape)
    is_known = np.isfinite(ages) & (weights > 0)
    days = (column.as_of or 0.0) / SECONDS_PER_DAY - ages[is_known]
    return np.floor(days + _DAY_ROUNDING_TOLERANCE), weights[is_known]
