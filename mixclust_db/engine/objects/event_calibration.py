"""Find the events in a sample of objects, and weight the features of a table of event histories.

Where objects differ in how often they have events, the clusters should follow recency, frequency and value, and not
whichever other columns the table has. The constants are empirical, unless a comment derives them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.objects.event_names import KEY_REASONS, infer_event_noun, is_event_name, is_purchased_name
from mixclust_db.engine.objects.events import (
    EVENT_STATISTICS,
    EventFeaturizer,
    EventStatistic,
    compute_event_statistics,
    get_row_keys,
)
from mixclust_db.engine.objects.feature_weights import compute_typical_magnitude
from mixclust_db.engine.objects.featurizer import ColumnFeaturizer, ObjectFeaturizer, format_feature_name
from mixclust_db.engine.objects.object_rows import ObjectRows
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT
from mixclust_db.engine.schema import SECONDS_PER_DAY, Column, ColumnReason, FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array, expand_run_indices, find_run_offsets
from mixclust_db.engine.utils.statistics import compute_pooled_quantile

# A key groups rows into events if this share of its groups of several rows spans at most MAX_EVENT_SECONDS.
MIN_SIMULTANEOUS_SHARE, MAX_EVENT_SECONDS = 0.9, 3_600
MIN_ROWS_PER_TIME = 1.25  # From this mean on, the rows of an object that have one date form one event.
MAX_RETURN_SHARE = 0.25  # Of the rows. More negative values are debits or differences, not returns.
MIN_OVERDISPERSION = 0.3  # The share of the variance of the event counts that equal Poisson rates do not explain.

# Selected by how well the clusters explain later spend, in two public sales tables and in simulated Pareto/NBD ones.
DECAY_GAPS = 2.5  # The decay time, in typical gaps between events.
MIN_ACTIVE_SHARE = 0.2  # At least this share of the objects has a row within the decay time, even if events are bursts.
# The plain recency, frequency and total separate objects of equal decayed ones, and are what descriptions state.
PLAIN_WEIGHT, TENURE_WEIGHT = 0.1, 0.05
EVENT_WEIGHTS: dict[EventStatistic, float] = {
    "events": PLAIN_WEIGHT,
    "event_rows": 0.02,
    "event_gap": 0.02,
    "event_value": 0.03,
    "return_share": 0.02,
}
# All other columns together get at most SECONDARY_WEIGHT, and each at most SECONDARY_FACTOR of its usual weight.
SECONDARY_WEIGHT, SECONDARY_FACTOR = 0.1, 0.05


class EventOptions(NamedTuple):
    """The options of a fit that affect its events. Names are spelled as in the source."""

    id_column: Column | None  # From `event_id`, with a role other than "ignored".
    totals: Sequence[str]
    user_weights: Mapping[str, float]  # The option `weights`, by column or feature.


def add_event_features(
    featurizer: ObjectFeaturizer, object_rows: ObjectRows, schema: FeatureSchema, options: EventOptions
) -> ObjectFeaturizer:
    """Return `featurizer` with the features of events, or unchanged if the objects have no evident events.

    Args:
        featurizer: A featurizer with calibrated weights.
        object_rows: The sampled objects.
        schema: The columns of `object_rows`, including `options.id_column`.
        options: The options of the fit.
    """
    events = _find_events(featurizer, object_rows, schema, options)
    if events is None:
        return featurizer
    statistics = dict(zip(EVENT_STATISTICS, compute_event_statistics(events, object_rows, schema), strict=False))
    is_applicable = {
        "event_rows": events.id_column is not None,
        "event_gap": events.date_name is not None,
        "return_share": (statistics["return_share"] > 0).any(),
        "event_value": events.value_name is not None,
    }
    weights = {name: weight for name, weight in EVENT_WEIGHTS.items() if is_applicable.get(name, True)}
    events = replace(events, value_scale=compute_typical_magnitude(statistics["event_value"]) / 2)

    columns = [_mark_id_column(column, events) for column in featurizer.columns]
    if not featurizer.is_scaled:
        weights = {name: float(name == "events") for name in weights}
    elif events.date_name and _is_overdispersed(events, object_rows, schema):
        decay_rate = _compute_decay_rate(featurizer.by_name[events.date_name], statistics, object_rows, schema, options)
        events = replace(events, decay_rate=decay_rate)
        columns = _weight_history_columns(columns, events, options)
        weights["decayed_events" if decay_rate else "events"] = 1.0
        if decay_rate and events.value_name:
            weights["decayed_total"] = 1 / len(options.totals)
    else:
        weights["events"] = featurizer.count_weight
    return replace(
        featurizer, columns=tuple(columns), count_weight=0.0, events=replace(events, statistic_weights=weights)
    )


def _find_events(
    featurizer: ObjectFeaturizer, object_rows: ObjectRows, schema: FeatureSchema, options: EventOptions
) -> EventFeaturizer | None:
    """Return the columns that define the events, or None if there are none."""
    totals = [featurizer.by_name[name].column for name in options.totals]
    # An amount of money is rarely an integer, and a quantity usually is.
    values = sorted((column for column in totals if column.is_number), key=lambda column: column.is_integer)
    value_column = values[0] if values else None
    date_column, id_column = _find_event_date(featurizer, object_rows, schema), options.id_column
    if id_column is None:
        if date_column is None or not featurizer.is_scaled:
            return None
        read_columns = (*schema.numeric, *schema.categorical)
        keys = [column for column in read_columns if featurizer.by_name[column.name].column.reason in KEY_REASONS]
        id_column = _find_grouping_key(keys, date_column, object_rows, schema)
        if id_column is None:
            if value_column is None:
                return None
            has_event_key = any(is_event_name(key.name) for key in keys)
            if not has_event_key and _has_simultaneous_rows(date_column, object_rows, schema):
                id_column = date_column

    if id_column and not featurizer.by_name[id_column.name].statistic_weights:
        # Without stored categories, SQL could not fold the case of an id as the engine does.
        id_column = replace(id_column, collation="exact")
    return EventFeaturizer(
        id_column=id_column,
        date_name=date_column.name if date_column else None,
        value_name=value_column.name if value_column else None,
        return_name=_find_return_name(featurizer, value_column, object_rows, schema),
        is_scaled=featurizer.is_scaled,
        noun=infer_event_noun([column.name for column in (id_column, date_column) if column], featurizer.by_name),
    )


def _get_numbers(column: Column, object_rows: ObjectRows, schema: FeatureSchema) -> Float64Array:
    numbers: Float64Array = object_rows.numbers[schema.get_slice(column).start]
    return numbers


def _find_event_date(featurizer: ObjectFeaturizer, object_rows: ObjectRows, schema: FeatureSchema) -> Column | None:
    """Return the used date column that varies within the most objects, or None if none varies."""
    candidates = []
    for column in schema.numeric:
        if column.weight and featurizer.by_name[column.name].statistic_weights.get("newest"):
            dates, starts = _get_numbers(column, object_rows, schema), object_rows.offsets[:-1]
            if count := np.count_nonzero(np.fmin.reduceat(dates, starts) < np.fmax.reduceat(dates, starts)):
                candidates.append((-count, column.name, column))
    return min(candidates)[2] if candidates else None


def _find_grouping_key(
    keys: Sequence[Column], date_column: Column, object_rows: ObjectRows, schema: FeatureSchema
) -> Column | None:
    """Return the one of `keys` that forms the fewest groups of simultaneous rows, or None if none forms any."""
    dates, candidates = _get_numbers(date_column, object_rows, schema), []
    for column in keys:
        hashes = get_row_keys(object_rows, schema, column)
        rows = np.flatnonzero((hashes != 0) & (dates == dates))
        if 2 * len(rows) < len(dates):
            continue
        rows = rows[np.argsort(hashes[rows])]
        offsets = find_run_offsets(hashes[rows])
        starts = offsets[:-1]
        spans = np.maximum.reduceat(dates[rows], starts) - np.minimum.reduceat(dates[rows], starts)
        spans = spans[np.diff(offsets) > 1]
        if len(spans) and np.mean(spans <= MAX_EVENT_SECONDS) >= MIN_SIMULTANEOUS_SHARE:
            candidates.append((len(starts), column.name, column))
    return min(candidates)[2] if candidates else None


def _find_return_name(
    featurizer: ObjectFeaturizer, value_column: Column | None, object_rows: ObjectRows, schema: FeatureSchema
) -> str | None:
    """Return `value_column` or a used quantity or amount, if few of its values are negative. One with some is first."""
    named = [c for c in schema.numeric if c.is_number and c.weight and is_purchased_name(c.name)]
    candidates = []
    for column in [*filter(None, [value_column]), *named]:
        numbers = _get_numbers(column, object_rows, schema)
        count, is_value = np.count_nonzero(numbers < 0), column is value_column
        is_read = bool(featurizer.by_name[column.name].statistic_weights)
        if is_read and count <= MAX_RETURN_SHARE * np.count_nonzero(numbers == numbers):
            candidates.append((not count, not is_value, column.is_integer, column.name))
    return min(candidates)[-1] if candidates else None


def _compute_decay_rate(
    date: ColumnFeaturizer,
    statistics: Mapping[EventStatistic, Float64Array],
    object_rows: ObjectRows,
    schema: FeatureSchema,
    options: EventOptions,
) -> float:
    """Return the decay per day, times the user's weight of recency. It is 0 if too few objects have a gap."""
    gap_days = compute_typical_magnitude(statistics["event_gap"]) / SECONDS_PER_DAY
    last_dates = np.fmax.reduceat(_get_numbers(date.column, object_rows, schema), object_rows.offsets[:-1])
    ages = np.sort(date.convert_dates_to_ages(last_dates[last_dates == last_dates]))
    active_days = compute_pooled_quantile(ages, np.ones(len(ages)), MIN_ACTIVE_SHARE, MIN_ROW_COUNT / len(ages))
    user_weight = options.user_weights.get(format_feature_name(date.column.name, "newest"), date.column.weight)
    return user_weight / max(DECAY_GAPS * gap_days, active_days) if gap_days else 0.0


def _has_simultaneous_rows(date_column: Column, object_rows: ObjectRows, schema: FeatureSchema) -> bool:
    """Return whether an object typically has several rows with one date."""
    keys = get_row_keys(object_rows, schema, date_column)
    object_keys = (keys ^ expand_run_indices(object_rows.offsets).astype(np.uint64) << np.uint64(1))[keys != 0]
    return len(object_keys) >= MIN_ROWS_PER_TIME * len(np.unique(object_keys))


def _is_overdispersed(events: EventFeaturizer, object_rows: ObjectRows, schema: FeatureSchema) -> bool:
    """Return whether the counts, less the first event that every object has, vary more than Poisson counts do."""
    # Returns count here, so that objects do not differ in frequency only by the signs of their values.
    event_counts = compute_event_statistics(replace(events, return_name=None), object_rows, schema)[0]
    return bool((1 - MIN_OVERDISPERSION) * event_counts.var() > max(event_counts.mean() - 1, 0))


def _mark_id_column(featurizer: ColumnFeaturizer, events: EventFeaturizer) -> ColumnFeaturizer:
    """Return `featurizer` with the reason EVENT_ID if it is the otherwise ignored id of `events`."""
    column = featurizer.column
    if events.id_column and events.id_column.name == column.name and column.role == "ignored":
        return ColumnFeaturizer(replace(column, reason=ColumnReason.EVENT_ID))
    return featurizer


def _weight_history_columns(
    columns: Sequence[ColumnFeaturizer], events: EventFeaturizer, options: EventOptions
) -> list[ColumnFeaturizer]:
    """Return `columns` with the weights of recency, tenure and totals, and a small one for all other features."""

    def is_secondary(featurizer: ColumnFeaturizer) -> bool:
        column = featurizer.column
        is_requested = column.name in options.user_weights or (column.is_forced and featurizer.items is not None)
        return bool(column.weight) and column.name != events.date_name and not is_requested

    secondary_weight = sum(
        weight * math.sqrt(featurizer.get_width(statistic))
        for featurizer in columns
        if is_secondary(featurizer) and not featurizer.items
        for statistic, weight in featurizer.statistic_weights.items()
        if statistic != "total"
    )
    factor = SECONDARY_WEIGHT / max(secondary_weight, SECONDARY_WEIGHT / SECONDARY_FACTOR)
    plain_weight = PLAIN_WEIGHT if events.decay_rate else 1.0

    def assign_weights(featurizer: ColumnFeaturizer) -> ColumnFeaturizer:
        column, weights = featurizer.column, dict(featurizer.statistic_weights)
        if is_secondary(featurizer) and any(weights.values()):
            # An item list would make the scoring SQL much longer, for hardly any effect.
            weights = {name: 0.0 if featurizer.items else weight * factor for name, weight in weights.items()}
            column = replace(column, reason=None if "total" in weights else ColumnReason.SECONDARY_TO_EVENTS)
        if featurizer.statistic_weights.get("total"):
            weights["total"] = (plain_weight if column.name == events.value_name else 1.0) / len(options.totals)
        if column.name == events.date_name:
            tenure_weight = min(TENURE_WEIGHT, weights["oldest"] / weights["newest"])  # It is lower within one cohort.
            column, weights = replace(column, reason=None), {"newest": plain_weight, "oldest": tenure_weight}
        log_scale = events.value_scale if column.name == events.value_name else featurizer.total_log_scale
        return replace(featurizer, column=column, statistic_weights=weights, total_log_scale=log_scale)

    return [*map(assign_weights, columns)]
