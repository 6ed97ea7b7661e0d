"""The definition of the features that summarise the rows of an object.

A feature is one statistic of one source column, and is named like `mean(amount)`:

    mean, deviation, total   of a numeric column
    below                    the share of its values below each cut point
    shape                    its deviation over its range, which is higher if it is uniform than if it is normal
    newest, oldest           the age in days of a date column's latest and earliest value
    shares                   the share of each known category, and then of all others
    mix                      the square root of each known category's share among the known ones
    items                    for a column with many categories, the embedding of `items.py` instead of those two
    count                    the object's row count, which is named `n_rows`

`events.py` has the features of the events that the rows form.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from mixclust_db.engine.objects.event_names import infer_row_noun
from mixclust_db.engine.objects.events import EventFeaturizer
from mixclust_db.engine.objects.items import RANK, ItemEmbedding
from mixclust_db.engine.objects.object_rows import ObjectRows
from mixclust_db.engine.preprocessing.asinh_transform import standardize_values
from mixclust_db.engine.schema import ROW_COUNT_FEATURE, SECONDS_PER_DAY, Column, FeatureSchema, Unit
from mixclust_db.engine.utils.arrays import Float64Array

ObjectStatistic = Literal[
    "count", "below", "mean", "deviation", "shape", "total", "newest", "oldest", "mix", "shares", "items"
]


def format_feature_name(column_name: str, statistic: str) -> str:
    """Return the name of a feature, such as `mean(amount)`."""
    return f"{statistic}({column_name})"


def list_weightable_features(total_names: Iterable[str], date_names: Iterable[str]) -> list[str]:
    """Return the names of the features that the option `weights` accepts besides source columns."""
    return [
        *(format_feature_name(name, "total") for name in total_names),
        *(format_feature_name(name, statistic) for name in date_names for statistic in ("newest", "oldest")),
        ROW_COUNT_FEATURE,
    ]


@dataclass(frozen=True)
class ColumnFeaturizer:
    """The calibrated features of one source column."""

    column: Column  # Its weight is the user's.
    statistic_weights: Mapping[ObjectStatistic, float] = field(default_factory=dict)  # Empty for an ignored column.
    cuts: tuple[float, ...] = ()  # The cut points of "below".
    values: tuple[str, ...] = ()  # The categories of "mix", "shares" or "items", by descending frequency.
    as_of: float | None = None  # For a date: the reference date, in seconds since 1970.
    transform: tuple[float, ...] = ()  # For `standardize_rows`: each dimension's median, asinh scale, shift and gain.
    clamps_ages: bool = False  # For a date: whether one after `as_of` has age 0 instead of a negative age.
    total_log_scale: float = 0.0  # The `Column.log_scale` of "total".
    items: ItemEmbedding | None = None

    def get_width(self, statistic: ObjectStatistic) -> int:
        """Return the number of dimensions of the feature for `statistic`."""
        widths = {"below": len(self.cuts), "mix": len(self.values), "shares": len(self.values) + 1, "items": RANK}
        return widths.get(statistic, self.column.width)

    def build_feature(self, statistic: ObjectStatistic) -> Column:
        """Return the feature column for `statistic`."""
        column = self.column
        unit: Unit = "number"
        if statistic in ("below", "mix", "shares", "items") or column.is_vector:
            unit = "vector"
        elif column.is_temporal and not column.is_date and statistic != "shape":  # A time of day or a duration.
            unit = column.unit if statistic == "mean" else "interval"
        # The encoder only formats a feature, and converts its unit.
        is_rescaled = column.unit_size != 1 and statistic in ("deviation", "total", "event_value")
        return Column(
            name=format_feature_name(column.name, statistic),
            sql_type=column.sql_type if unit == column.unit else "INTERVAL" if unit == "interval" else "DOUBLE",
            role="numeric",
            unit=unit,
            width=self.get_width(statistic),
            weight=self.statistic_weights[statistic],
            is_scaled=column.is_scaled,
            source_column=column.name,
            statistic=statistic,
            log_scale=self.total_log_scale if statistic == "total" else 0.0,
            encoder=column.encoder if statistic == "mean" or is_rescaled else None,
        )

    def convert_dates_to_ages(self, values: Float64Array) -> Float64Array:
        """Convert the `values` of a date column to ages in days. Those of other columns are returned unchanged."""
        if self.as_of is None:
            return values
        ages = (self.as_of - values) / SECONDS_PER_DAY
        return np.maximum(ages, 0.0) if self.clamps_ages else ages


@dataclass(frozen=True)
class SourceRowCounts:
    """Counts of source rows, which cannot be derived from a summary of objects."""

    n_rows: int = 0
    n_without_id: int = 0
    null_counts: Mapping[str, int] = field(default_factory=dict)  # By source column, among the rows with an id.

    def __add__(self, other: SourceRowCounts) -> SourceRowCounts:
        names = {**self.null_counts, **other.null_counts}
        null_counts = {name: self.null_counts.get(name, 0) + other.null_counts.get(name, 0) for name in names}
        return SourceRowCounts(self.n_rows + other.n_rows, self.n_without_id + other.n_without_id, null_counts)


@dataclass(frozen=True)
class ObjectFeaturizer:
    """The features of all source columns. Summaries can be merged if their featurizers are equal."""

    columns: tuple[ColumnFeaturizer, ...]  # One for each source column, including ignored ones.
    count_weight: float  # The weight of ROW_COUNT_FEATURE.
    is_scaled: bool = True
    row_counts: SourceRowCounts = field(default_factory=SourceRowCounts, compare=False)
    events: EventFeaturizer | None = None

    @cached_property
    def by_name(self) -> dict[str, ColumnFeaturizer]:
        """`columns` by the name of the source column."""
        return {featurizer.column.name: featurizer for featurizer in self.columns}

    @cached_property
    def source_schema(self) -> FeatureSchema:
        """The source columns."""
        return FeatureSchema(tuple(featurizer.column for featurizer in self.columns))

    @cached_property
    def input_schema(self) -> FeatureSchema:
        """`source_schema`, in which the event id is not ignored, because it has to be read."""
        id_column = self.events.id_column if self.events else None
        columns = self.source_schema.columns
        return FeatureSchema(tuple(id_column if id_column and id_column.name == c.name else c for c in columns))

    def list_input_names(self, feature: Column) -> list[str]:
        """Return the names of the columns of `input_schema` that `feature` is computed from."""
        if self.events and feature.statistic in self.events.statistic_weights:
            return self.events.list_input_names(feature.statistic)
        return [] if feature.statistic == "count" else [str(feature.source_column)]

    @cached_property
    def schema(self) -> FeatureSchema:
        """The features of each source column, or the column itself if it is ignored; of events; and the row count."""
        features: list[Column] = []
        for featurizer in self.columns:
            features += [*map(featurizer.build_feature, featurizer.statistic_weights)] or [featurizer.column]
        row_count = Column(
            name=ROW_COUNT_FEATURE,
            sql_type="BIGINT",
            role="numeric",
            unit="integer",
            weight=self.count_weight,
            is_scaled=self.is_scaled,
            source_column=ROW_COUNT_FEATURE,
            statistic="count",
        )
        return FeatureSchema((*features, *(self.events.features if self.events else ()), row_count))

    @cached_property
    def compared_schema(self) -> FeatureSchema:
        """The source columns that are used by a method that compares the rows of objects directly."""
        columns = self.source_schema.columns
        return FeatureSchema(tuple(column for column in columns if column.role != "ignored" and column.weight))

    @cached_property
    def slices(self) -> dict[str, dict[ObjectStatistic, slice]]:
        """The dimensions of `schema`, by source column and statistic."""
        return {
            name: {
                statistic: self.schema.get_slice(featurizer.build_feature(statistic))
                for statistic in featurizer.statistic_weights
            }
            for name, featurizer in self.by_name.items()
        }

    @cached_property
    def row_noun(self) -> str:
        """What descriptions call a source row, such as "order line"."""
        if self.events:
            return f"{self.events.noun} line" if self.events.id_column else self.events.noun
        return infer_row_noun(self.source_schema.columns)

    @property
    def notes(self) -> tuple[str, ...]:
        """The model's notes about its source rows."""
        counts = self.row_counts
        note = f"{counts.n_without_id:,} of {counts.n_rows:,} source rows have a NULL object id and no cluster."
        return (note,) if counts.n_without_id else ()

    def replace_reference_dates(self, as_of: Mapping[str, float]) -> ObjectFeaturizer:
        """Return a copy with the reference dates `as_of`, given by column name in seconds since 1970."""
        columns = (
            replace(featurizer, as_of=as_of.get(featurizer.column.name, featurizer.as_of))
            for featurizer in self.columns
        )
        return replace(self, columns=tuple(columns))

    def advance_dates(self, seconds: float) -> ObjectFeaturizer:
        """Return a copy with the reference date of every date column `seconds` later."""
        dates = {name: featurizer.as_of for name, featurizer in self.by_name.items()}
        return self.replace_reference_dates({name: date + seconds for name, date in dates.items() if date is not None})

    @cached_property
    def decayed_dimensions(self) -> dict[int, int]:
        """The dimension of each decayed statistic of the events, and that of the statistic before the decay."""
        if not (events := self.events):
            return {}
        dimensions = {feature.statistic: self.schema.get_slice(feature).start for feature in events.features}
        plain = {"decayed_events": dimensions["events"]}
        if events.value_name:
            plain["decayed_total"] = self.slices[events.value_name]["total"].start
        return {dimensions[statistic]: plain[statistic] for statistic in plain if statistic in dimensions}

    def get_recency(self, features: Float64Array) -> Float64Array:
        """Return (n,) the days since each object's newest row in the date column of the events, from `features`."""
        assert self.events is not None
        days: Float64Array = features[self.slices[str(self.events.date_name)]["newest"].start]
        return days

    def update_decayed_features(self, features: Float64Array) -> None:
        """Compute the decayed statistics in `features` (n_dimensions, n) from its other dimensions."""
        if self.events and self.decayed_dimensions:
            with np.errstate(invalid="ignore", over="ignore"):  # Features that were not read are uninitialised.
                decay = self.events.compute_decay(self.get_recency(features))
                features[list(self.decayed_dimensions)] = features[list(self.decayed_dimensions.values())] * decay

    def standardize_rows(self, object_rows: ObjectRows, source_schema: FeatureSchema) -> ObjectRows:
        """Convert `object_rows` from `source_schema` to `compared_schema`, with z-scores of values and of ages."""
        z = np.empty((self.compared_schema.n_dimensions, object_rows.numbers.shape[1]))
        for column in self.compared_schema.numeric:
            featurizer = self.by_name[column.name]
            values = object_rows.numbers[source_schema.get_slice(column)]
            column_z = z[self.compared_schema.get_slice(column)]
            for j, transform in enumerate(np.reshape(featurizer.transform, (-1, 4))):
                standardize_values(featurizer.convert_dates_to_ages(values[j]), transform, column_z[j])
        indices = [source_schema.get_position(column) for column in self.compared_schema.categorical]
        return ObjectRows(z, object_rows.category_hashes[np.array(indices, np.int64)], object_rows.offsets)
