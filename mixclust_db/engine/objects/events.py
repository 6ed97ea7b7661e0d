"""The features of an object's events, such as a customer's orders, each of which has one or more rows.

    events         the number of events
    event_rows     their mean number of rows
    event_gap      the mean time from one event to the next
    event_value    the object's net total per event
    return_share   the returned share of the purchased value, at most 1
    decayed_events, decayed_total
                   the number of events and the net total, times exp(-decay_rate · days since the newest row)

The decay approximates the probability that the object is still active, as in the Pareto/NBD model (Schmittlein,
Morrison and Colombo, 1987). A row with a negative value is a return. It lowers the net total, and is in no event.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from mixclust_db.engine.objects.object_rows import ObjectRows
from mixclust_db.engine.schema import ROW_COUNT_FEATURE, Column, FeatureSchema, Unit
from mixclust_db.engine.utils.arrays import Float64Array, HashArray, Int64Array
from mixclust_db.engine.utils.jit import inline_kernel, kernel

EventStatistic = Literal[
    "events", "event_rows", "event_gap", "event_value", "return_share", "decayed_events", "decayed_total"
]
# `compute_event_statistics` returns a row for each of these, except for the decayed ones at the end.
EVENT_STATISTICS: tuple[EventStatistic, ...] = get_args(EventStatistic)
DECAYED_STATISTICS = ("decayed_events", "decayed_total")
MAX_DECAY_EXPONENT = 30.0  # PostgreSQL raises an error on underflow.

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, for Fibonacci hashing.
FIXED_POINT_ONE = 2.0**62  # The scale of fixed-point sums, which stay within an int64.


@dataclass(frozen=True)
class EventFeaturizer:
    """How the rows of an object form events, and the weight of each feature of those events."""

    id_column: Column | None  # Rows with one value in it form an event. Without it, or with NULL, each row is one.
    date_name: str | None  # The source column with the time of an event.
    value_name: str | None  # The source column, from `totals`, with the value of a row.
    return_name: str | None = None  # The source column whose negative values are returns.
    noun: str = "event"  # What descriptions call an event, such as "order".
    value_scale: float = 0.0  # The `Column.log_scale` of values: half the typical magnitude of an event's value.
    decay_rate: float = 0.0  # Per day.
    is_scaled: bool = True
    statistic_weights: Mapping[EventStatistic, float] = field(default_factory=dict)

    def list_input_names(self, statistic: str | None) -> list[str]:
        """Return the source columns that the feature for `statistic` is computed from."""
        names = [
            self.id_column.name if self.id_column and statistic not in ("return_share", "decayed_total") else None,
            self.date_name if statistic in ("event_gap", *DECAYED_STATISTICS) else None,
            self.value_name if statistic in ("event_value", "decayed_total") else None,
            self.return_name if statistic != "decayed_total" else None,
        ]
        return [name for name in names if name]

    def compute_decay(self, days: Float64Array) -> Float64Array:
        """Return the factor of the decayed statistics for objects whose newest row is `days` old."""
        return np.exp(-np.clip(self.decay_rate * days, 0, MAX_DECAY_EXPONENT))

    @cached_property
    def features(self) -> tuple[Column, ...]:
        """The feature columns. Counts have the source column ROW_COUNT_FEATURE, which no source needs."""
        return tuple(map(self._build_feature, self.statistic_weights))

    def _build_feature(self, statistic: EventStatistic) -> Column:
        is_value = statistic in ("event_value", "decayed_total")
        sources = {"event_gap": self.date_name, "decayed_events": self.date_name, "return_share": self.return_name}
        source_name = self.value_name if is_value else sources.get(statistic)
        counts = {"events": "n_events", "event_rows": "rows_per_event"}
        types: dict[str, tuple[str, Unit]] = {"events": ("BIGINT", "integer"), "event_gap": ("INTERVAL", "interval")}
        sql_type, unit = types.get(statistic, ("DOUBLE", "number"))
        return Column(
            name=counts.get(statistic) or f"{statistic}({source_name})",
            sql_type=sql_type,
            role="numeric",
            unit=unit,
            weight=self.statistic_weights[statistic],
            is_scaled=self.is_scaled,
            source_column=source_name or ROW_COUNT_FEATURE,
            statistic=statistic,
            log_scale=self.value_scale if is_value else float(statistic in ("events", "event_rows", "decayed_events")),
        )


def get_row_keys(object_rows: ObjectRows, schema: FeatureSchema, column: Column) -> HashArray:
    """Return (n_rows,) a hash of each row's value in the scalar `column` of `schema`, or 0 where it is missing."""
    if column.role == "categorical":
        hashes: HashArray = object_rows.category_hashes[schema.get_position(column)]
        return hashes
    values = object_rows.numbers[schema.get_slice(column).start] + 0.0  # The addition turns -0.0 into 0.0.
    return np.where(values == values, values.view(np.uint64) * _HASH_MULTIPLIER | np.uint64(1), np.uint64(0))


def compute_event_statistics(events: EventFeaturizer, object_rows: ObjectRows, schema: FeatureSchema) -> Float64Array:
    """Return (5, n_objects) the first EVENT_STATISTICS. Those whose inputs `schema` lacks are meaningless."""
    columns = {column.name: column for column in (*schema.numeric, *schema.categorical)}
    id_column = columns.get(events.id_column.name) if events.id_column else None
    keys = get_row_keys(object_rows, schema, id_column) if id_column else np.empty(0, np.uint64)
    dates, values, returns = (
        object_rows.numbers[schema.get_slice(columns[name]).start] if name in columns else np.empty(0)
        for name in (events.date_name or "", events.value_name or "", events.return_name or "")
    )
    statistics = np.empty((5, len(object_rows)))
    table = np.empty(4 * int(object_rows.sizes.max(initial=0)) + 4 if id_column else 0, np.uint64)
    _summarize_events(keys, dates, values, returns, object_rows.offsets, table, statistics)
    return statistics


@inline_kernel
def _sum_by_sign(values: Float64Array) -> tuple[float, float]:
    """Return the sums of the magnitudes of the positive and of the negative `values`, or NaN if all are missing."""
    max_magnitude = -1.0
    for value in values:
        max_magnitude = abs(value) if abs(value) > max_magnitude else max_magnitude
    # The sums are in fixed point, because integer addition does not depend on the order of the rows.
    unit = max_magnitude * len(values) / FIXED_POINT_ONE if max_magnitude > 1e-200 else 1.0
    positive, negative = np.int64(0), np.int64(0)
    for value in values:
        if value > 0:
            positive += np.int64(value / unit)
        elif value < 0:
            negative += np.int64(-value / unit)
    return (float(positive * unit), float(negative * unit)) if max_magnitude >= 0 else (np.nan, np.nan)


@kernel
def _summarize_events(
    keys: HashArray,
    dates: Float64Array,
    values: Float64Array,
    returns: Float64Array,
    offsets: Int64Array,
    table: HashArray,
    statistics: Float64Array,
) -> None:
    """Fill `statistics` (5, n) from `keys`, `dates`, `values` and `returns`, each (n_rows,) or empty.

    `table` is scratch space for a hash set, with four buckets per row of the largest object.
    """
    for i in range(len(offsets) - 1):
        start, stop = offsets[i], offsets[i + 1]
        bits = 1
        while 1 << bits < 2 * (stop - start):
            bits += 1
        for bucket in range(1 << bits if len(keys) else 0):
            table[bucket] = 0
        event_count, row_count, first_date, last_date = 0, 0, np.inf, -np.inf
        for row in range(start, stop):
            if len(returns) and returns[row] < 0:
                continue
            row_count += 1
            if len(dates):
                first_date = dates[row] if dates[row] < first_date else first_date
                last_date = dates[row] if dates[row] > last_date else last_date
            if not (len(keys) and keys[row]):
                event_count += 1
                continue
            bucket = int(np.int64(keys[row] * _HASH_MULTIPLIER >> np.uint64(64 - bits)))
            while table[bucket] and table[bucket] != keys[row]:
                bucket = (bucket + 1) & ((1 << bits) - 1)
            event_count += table[bucket] == 0
            table[bucket] = keys[row]

        credit, debit = _sum_by_sign(values[start:stop])
        purchased, returned = _sum_by_sign(returns[start:stop])
        has_gap = event_count > 1 and last_date >= first_date
        statistics[0, i] = event_count if stop > start else np.nan
        statistics[1, i] = row_count / event_count if event_count else np.nan
        statistics[2, i] = (last_date - first_date) / (event_count - 1) if has_gap else np.nan
        statistics[3, i] = (credit - debit) / event_count if event_count else np.nan
        statistics[4, i] = returned / max(purchased, returned) if purchased + returned > 0 else np.nan
