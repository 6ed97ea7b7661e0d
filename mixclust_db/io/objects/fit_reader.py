"""Read the objects of a fit. The first objects calibrate the featurizer, so they must be a uniform sample."""

from dataclasses import replace

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.objects.calibration import ObjectSample, calibrate_featurizer
from mixclust_db.engine.objects.event_calibration import EventOptions, add_event_features
from mixclust_db.engine.objects.featurizer import (
    ObjectFeaturizer,
    SourceRowCounts,
    format_feature_name,
    list_weightable_features,
)
from mixclust_db.engine.objects.object_rows import ObjectRows
from mixclust_db.engine.objects.reference_date import FittedPopulation, find_reference_seconds
from mixclust_db.engine.schema import ROW_COUNT_FEATURE, Column, ColumnReason, FeatureSchema
from mixclust_db.engine.utils.arrays import compute_offsets
from mixclust_db.errors import MixclustError, format_suggestion
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.objects.chunks import (
    ROW_COUNT_FIELD,
    ObjectRowReader,
    SourceSummary,
    concatenate_object_sizes,
    flatten_objects,
    get_object_sizes,
)
from mixclust_db.io.objects.feature_cache import store_features
from mixclust_db.io.objects.reader import ObjectReader, parse_epoch_seconds
from mixclust_db.io.schema import SourceSchema, infer_encoders
from mixclust_db.options import Options

# The calibration sample is the first objects that contain SAMPLE_VALUES values, within the bounds on its object count.
# Empirical: they trade the accuracy of cut points and weights against the time of calibration.
SAMPLE_VALUES = 2**19
MIN_SAMPLED_OBJECTS, MAX_SAMPLED_OBJECTS = 2_048, 32_768
# A source within this many values and MAX_SAMPLED_OBJECTS is used whole, so that its ids do not affect the model.
SMALL_VALUES = 2**22


class ObjectFitReader:
    """Converts chunks of objects to batches of features, and counts their source rows."""

    def __init__(
        self,
        feature_schema: FeatureSchema,
        source_schema: SourceSchema,
        options: Options,
        featurizer: ObjectFeaturizer | None = None,
        include_object_rows: bool = False,
        population: FittedPopulation | None = None,
        is_descriptive: bool = False,
    ) -> None:
        """Validate the options for objects.

        Args:
            feature_schema: The roles and weights of the source columns. It is unused if `featurizer` is given.
            source_schema: The source's columns and types.
            options: The options of the call.
            featurizer: An existing featurizer, or None to calibrate one on the first batch.
            include_object_rows: Whether batches include the objects' rows even if the method does not need them.
            population: If given, the source may advance the reference date of `featurizer`.
            is_descriptive: Whether the calibration skips events and item embeddings.

        Raises:
            MixclustError: If `totals`, `weights`, `row_weight` or `as_of` does not apply to these columns.
        """
        self._source_schema, self._options, self._population = source_schema, options, population
        self._include_object_rows = include_object_rows or options.method_spec.needs_object_rows
        self._featurizer, self._is_descriptive = featurizer, is_descriptive or options.method_spec.needs_object_rows
        self._row_counts = featurizer.row_counts if featurizer else SourceRowCounts()
        self._reader = self._create_reader(featurizer) if featurizer else None
        if featurizer is None:
            self._totals = source_schema.resolve_names(options.totals, "totals")
            self._feature_schema = _add_total_columns(feature_schema, self._totals, options)
            self._event_name = source_schema.find(options.event_id, "event_id names").name if options.event_id else None
            self._feature_schema = _reserve_event_column(self._feature_schema, self._event_name, options)
            self._user_weights = _resolve_user_weights(self._feature_schema, self._totals, options)
            _validate_options(self._feature_schema, options)

    @property
    def featurizer(self) -> ObjectFeaturizer | None:
        """The featurizer with the row counts so far, or None before calibration."""
        return self._featurizer and replace(self._featurizer, row_counts=self._row_counts)

    def read(self, chunks: Chunks) -> tuple[FeatureSchema, RowBatch]:
        """Return the schema of the features, and one row of them for each object in `chunks`."""
        reader = self._reader = self._reader or self._create_reader(self._calibrate_featurizer(chunks))
        self._featurizer = reader.get_extractor(chunks).featurizer
        chunk_counts: list[SourceRowCounts] = []
        rows = reader.read(
            chunks, lambda object_rows: chunk_counts.append(_count_rows(object_rows, reader.row_reader.schema))
        )
        store_features(chunks[0], self._featurizer, rows.numbers)
        n_without_id = sum(
            int((chunk.field(ROW_COUNT_FIELD).to_numpy() - get_object_sizes(chunk)).sum()) for chunk in chunks
        )
        self._row_counts = sum(chunk_counts, self._row_counts + SourceRowCounts(n_without_id, n_without_id))
        return reader.schema, rows

    def _create_reader(self, featurizer: ObjectFeaturizer) -> ObjectReader:
        return ObjectReader(
            featurizer,
            self._source_schema,
            self._options,
            include_object_rows=self._include_object_rows,
            population=self._population,
        )

    def _is_unread_event_id(self, column: Column) -> bool:
        return column.name == self._event_name and column.role == "ignored"

    def _read_sample(self, chunks: Chunks, n_source_objects: int) -> ObjectSample:
        """Read the calibration sample from the first objects of `chunks`."""
        chunks = _select_sample_chunks(chunks, self._feature_schema.width)
        partition_names = self._source_schema.resolve_names(self._options.partition_by, "partition_by")
        source_rows = flatten_objects(chunks, [*self._feature_schema.input_names, *partition_names])
        sizes = concatenate_object_sizes(chunks)
        object_indices = np.repeat(np.arange(len(sizes)), sizes)
        columns = infer_encoders(self._feature_schema, source_rows, self._options, object_indices).columns
        weighted = (
            replace(column, weight=column.weight * self._user_weights.get(column.name, 1.0)) for column in columns
        )
        schema = FeatureSchema(tuple(_create_key_column(c) if self._is_unread_event_id(c) else c for c in weighted))
        object_rows, lookup_categories = ObjectRowReader(schema, self._source_schema).read(chunks)
        object_rows = replace(object_rows, offsets=np.unique(object_rows.offsets))  # Drops the object of NULL ids.
        if not len(object_rows):
            id_name = self._options.object_id[0]
            raise MixclustError(f"object_id '{id_name}' is NULL in every row, so there are no objects.")
        return ObjectSample(object_rows, schema, lookup_categories, len(object_rows) / n_source_objects)

    def _calibrate_featurizer(self, chunks: Chunks) -> ObjectFeaturizer:
        """Calibrate a featurizer on the first batch `chunks`, and choose its reference date."""
        source_summary, options = SourceSummary.from_chunk(chunks[0]), self._options
        sample = self._read_sample(chunks, source_summary.n_objects)
        date_names = [column.name for column in sample.schema.numeric if column.is_date]

        def find_reference_date(names: list[str]) -> float:
            if options.as_of:
                return parse_epoch_seconds(options.as_of)
            return find_reference_seconds([source_summary.get_histogram(name) for name in names], source_summary.today)

        def calibrate_at_date(seconds: float) -> ObjectFeaturizer:
            as_of, embeds_items = dict.fromkeys(date_names, seconds), options.scale and not self._is_descriptive
            featurizer = calibrate_featurizer(sample, self._totals, as_of, options.scale, embeds_items)
            if options.event_id != "" and not self._is_descriptive:
                id_column = next((column for column in sample.schema.columns if column.name == self._event_name), None)
                event_options = EventOptions(id_column, self._totals, self._user_weights)
                featurizer = add_event_features(featurizer, sample.object_rows, sample.schema, event_options)
            return _apply_user_weights(featurizer, self._user_weights)

        # The weights are known only after calibration, and a column without weight must not set the date.
        initial_date = find_reference_date(date_names)
        featurizer = calibrate_at_date(initial_date)
        weighted_names = [name for name in date_names if any(featurizer.by_name[name].statistic_weights.values())]
        final_date = find_reference_date(weighted_names or date_names)
        return featurizer if final_date == initial_date else calibrate_at_date(final_date)


def _select_sample_chunks(chunks: Chunks, row_width: int) -> Chunks:
    """Return the first objects of `chunks`, as many as the calibration sample takes."""
    cumulative_values = row_width * np.cumsum(concatenate_object_sizes(chunks))
    if len(cumulative_values) <= MAX_SAMPLED_OBJECTS and cumulative_values[-1] <= SMALL_VALUES:
        return chunks
    size = int(np.clip(np.searchsorted(cumulative_values, SAMPLE_VALUES), MIN_SAMPLED_OBJECTS, MAX_SAMPLED_OBJECTS))
    starts = compute_offsets([len(chunk) for chunk in chunks])
    return [chunk.slice(0, size - start) for chunk, start in zip(chunks, starts, strict=False) if start < size]


def _count_rows(object_rows: ObjectRows, schema: FeatureSchema) -> SourceRowCounts:
    """Count the rows of `object_rows`, and the missing values in each column of `schema`."""
    by_dimension = RowBatch(object_rows.numbers, object_rows.category_hashes).count_missing()
    by_column = [*by_dimension[schema.offsets[:-1]], *by_dimension[schema.n_dimensions :]]
    columns = (*schema.numeric, *schema.categorical)
    null_counts = {column.name: int(count) for column, count in zip(columns, by_column, strict=True) if count}
    return SourceRowCounts(n_rows=int(object_rows.offsets[-1]), n_without_id=0, null_counts=null_counts)


def _validate_options(schema: FeatureSchema, options: Options) -> None:
    """Raise an error for an option that would have no effect on objects with the columns of `schema`."""
    if options.row_weight:
        raise MixclustError(
            f"row_weight ('{options.row_weight}') does not apply with object_id, where every object has the same "
            "weight; remove it, or name the column in totals."
        )
    if options.as_of and not any(column.is_date for column in schema.numeric):
        raise MixclustError("as_of has no effect, because no date or timestamp column is used; remove it.")
    for name in ("totals", "event_id"):
        if getattr(options, name) and options.method_spec.needs_object_rows:
            raise MixclustError(
                f"{name} has no effect with method '{options.method}', which compares individual values; remove it."
            )


def _reserve_event_column(schema: FeatureSchema, event_name: str | None, options: Options) -> FeatureSchema:
    """Return `schema` with the column `event_name` ignored as a feature, unless it is a date."""

    def reserve_column(column: Column) -> Column:
        if column.name.lower() in map(str.lower, (*options.object_id, *options.totals)):
            raise MixclustError(
                f"event_id names '{column.name}', which is also in object_id or totals; "
                "name the column whose rows form one order or visit."
            )
        if column.is_vector or column.unit == "other":
            raise MixclustError(f"event_id names '{column.name}', but it is {column.sql_type[:60]}; cast it to text.")
        if column.is_date and column.role == "numeric":
            return column
        return replace(column, role="ignored", reason=ColumnReason.EVENT_ID, encoder=None)

    return FeatureSchema(tuple(reserve_column(c) if c.name == event_name else c for c in schema.columns))


def _create_key_column(column: Column) -> Column:
    """Return the ignored event id `column` as a category, so that it is read."""
    return replace(column, role="categorical", collation="exact", is_forced=False)


def _add_total_columns(schema: FeatureSchema, totals: list[str], options: Options) -> FeatureSchema:
    """Make each column in `totals` numeric. An ignored one gets weight 0, so that only its total has an effect."""
    key_names = {name.lower() for name in (*options.object_id, *options.partition_by)}

    def convert_column(column: Column) -> Column:
        if column.name.lower() in key_names or column.role == "categorical":
            cause = column.reason or "it is categorical"
            raise MixclustError(f"totals names '{column.name}', but {cause}; name a numeric column.")
        if not column.is_summable:
            raise MixclustError(f"totals must name numeric columns, but '{column.name}' is {column.sql_type[:60]}.")
        return replace(column, role="numeric", weight=float(column.role == "numeric"), reason=None)

    return FeatureSchema(
        tuple(convert_column(column) if column.name in totals else column for column in schema.columns)
    )


def _resolve_user_weights(schema: FeatureSchema, totals: list[str], options: Options) -> dict[str, float]:
    """Return the option `weights` by the exact name of a source column, or of a feature with a weight of its own."""
    date_names = [column.name for column in schema.numeric if column.is_date]
    valid_names = [*(column.name for column in schema.columns), *list_weightable_features(totals, date_names)]
    exact_names = {name.lower(): name for name in valid_names}
    ignored_reasons = {column.name: column.reason for column in schema.columns if column.role == "ignored"}
    weights = {}
    for name, weight in (options.weights or {}).items():
        if name.lower() not in exact_names:
            hint = format_suggestion(name, valid_names, "columns and features")
            raise MixclustError(f"weights names '{name}', which is neither a column nor a feature of objects. {hint}")
        exact_name = exact_names[name.lower()]
        if weight and exact_name in ignored_reasons and exact_name != ROW_COUNT_FEATURE:
            raise MixclustError(f"weights names '{exact_name}', but {ignored_reasons[exact_name]}.")
        weights[exact_name] = weight
    return weights


def _apply_user_weights(featurizer: ObjectFeaturizer, user_weights: dict[str, float]) -> ObjectFeaturizer:
    """Multiply each feature's weight by its own user weight or, except for a total, by that of its column."""
    columns = []
    for column_featurizer in featurizer.columns:
        column, weights = column_featurizer.column, {}
        for statistic, weight in column_featurizer.statistic_weights.items():
            default = 1.0 if statistic == "total" else column.weight
            weights[statistic] = weight * user_weights.get(format_feature_name(column.name, statistic), default)
        columns.append(replace(column_featurizer, statistic_weights=weights))
    weighted = replace(featurizer, columns=tuple(columns))
    if events := featurizer.events:
        total_weight = user_weights.get(format_feature_name(str(events.value_name), "total"), 1.0)
        factors = {
            "event_rows": float(user_weights.get(ROW_COUNT_FEATURE) != 0),
            "event_gap": user_weights.get(str(events.date_name), 1.0),
            "decayed_total": total_weight,
        }
        for event_statistic, name in (("event_value", events.value_name), ("return_share", events.return_name)):
            if name:
                factors[event_statistic] = featurizer.by_name[name].column.weight
                factors[event_statistic] *= user_weights.get(format_feature_name(name, "total"), 1.0)
        if events.decay_rate:  # The decayed count has weight 1, so the user's weight replaces that.
            factors["events"] = factors["decayed_events"] = user_weights.get(ROW_COUNT_FEATURE, 1.0)
        event_weights = {name: weight * factors.get(name, 1.0) for name, weight in events.statistic_weights.items()}
        if not events.decay_rate:
            event_weights["events"] = user_weights.get(ROW_COUNT_FEATURE, event_weights["events"])
        weighted = replace(weighted, events=replace(events, statistic_weights=event_weights))
    else:
        weighted = replace(weighted, count_weight=user_weights.get(ROW_COUNT_FEATURE, featurizer.count_weight))
    if not any(feature.weight for feature in weighted.schema.numeric):
        raise MixclustError("weights sets every feature of the objects to 0; give at least one a weight above 0.")
    return weighted
