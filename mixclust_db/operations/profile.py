"""The `profile` call: the statistics of each column in each cluster, from the model or from a scan of a source."""

from dataclasses import replace
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa

from mixclust_db.engine.explain.profiles import (
    MAX_QUARTILE_VALUES,
    Profile,
    RowStatistics,
    compute_model_profiles,
    compute_source_profiles,
)
from mixclust_db.engine.model import Model, Models, PartitionKey
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.objects.fit_reader import ObjectFitReader
from mixclust_db.io.objects.reader import ObjectReader
from mixclust_db.io.schema import SourceSchema, build_feature_schema
from mixclust_db.io.unclipped_reader import UnclippedReader
from mixclust_db.operations.base import Call, build_model_listing, validate_optional_source
from mixclust_db.operations.model_scan import ModelScan
from mixclust_db.options import SOURCE_OPTIONS, Options

_CATEGORY_TYPE = pa.struct({"value": pa.string(), "share": pa.float64(), "overall_share": pa.float64()})
PROFILE_SCHEMA = pa.schema(
    {
        "cluster": pa.int32(),
        **dict.fromkeys(("name", "column_name", "role"), pa.string()),
        "importance": pa.float64(),
        **dict.fromkeys(("summary", "overall", "typical"), pa.string()),
        **dict.fromkeys(("mean", "spread", "overall_mean", "q1", "median", "q3", "share_of_total"), pa.float64()),
        "top_categories": pa.list_(_CATEGORY_TYPE),
        "missing_share": pa.float64(),
        "partition": pa.string(),
    }
)


def list_model_profile(options: Options, models: Models) -> pa.Table:
    """Return one row per cluster and attribute, from the stored CFs."""
    return build_model_listing(
        PROFILE_SCHEMA, models, lambda model: _build_profile_columns(model, compute_model_profiles(model))
    )


class ProfileAggregator(ModelScan[pa.Table]):
    """Computes statistics of every source column by cluster, whether or not the fit used the column."""

    def __init__(
        self, models: Models, schema: SourceSchema, options: Options, featurizer: ObjectFeaturizer | None = None
    ) -> None:
        """Create the aggregator. For objects, the first batch calibrates `featurizer` unless it is given.

        Aggregators of objects can merge only if they were given the result of one `calibrate_featurizer`.
        """
        super().__init__(models, schema, options)
        self._source_schema, self._options = schema, options
        self._feature_schema = _build_profile_schema(models[0], schema, options, self._row_weight)
        self.extra_column_names = self._feature_schema.input_names
        self.featurizer = featurizer or models[0].featurizer
        self._reader: UnclippedReader | ObjectReader | None = None
        if featurizer:
            self._reader = ObjectReader(featurizer, schema, options)
        self._statistics = self._create_statistics()

    def _merge_statistics(self, other: Self) -> None:
        if other._reader is None:  # It has no rows.
            return
        if self._reader is None:
            self.featurizer, self._reader, self._statistics = other.featurizer, other._reader, other._statistics
            return
        if self.featurizer != other.featurizer:
            raise ValueError("Profiles of objects can merge only if they were created with the same featurizer.")
        for partition_key, statistics in self._statistics.items():
            statistics.merge(other._statistics[partition_key])

    def _build_result(self) -> pa.Table:
        def build_columns(model: Model) -> dict[str, Any]:
            profiles = compute_source_profiles(model, self._statistics[model.partition_key], self.featurizer)
            return _build_profile_columns(model, profiles)

        return build_model_listing(PROFILE_SCHEMA, self.models, build_columns)

    def calibrate_featurizer(self, sample: Chunks) -> ObjectFeaturizer | None:
        """Return the `featurizer` for aggregators of objects that will be merged, from a `sample` of the objects."""
        if sample:
            self._create_reader(sample)
        return self.featurizer

    def _create_statistics(self) -> dict[PartitionKey, RowStatistics]:
        """Return empty statistics for each partition, which share the memory budget in proportion to their rows."""
        feature_schema = self.featurizer.schema if self.featurizer else self._feature_schema
        values_per_row = MAX_QUARTILE_VALUES / sum(model.summary.n_rows for model in self.models)
        return {
            model.partition_key: RowStatistics(feature_schema, model.k, int(values_per_row * model.summary.n_rows))
            for model in self.models
        }

    def _create_reader(self, chunks: Chunks) -> UnclippedReader | ObjectReader:
        """Return a reader of all profiled columns. For objects, calibrate `featurizer` on `chunks` first."""
        if not isinstance(self._scorer.reader, ObjectReader):
            return UnclippedReader(self._feature_schema, self._source_schema, row_weight=self._row_weight)
        fit_reader = ObjectFitReader(
            self._feature_schema, self._source_schema, Options(object_id=self._options.object_id), is_descriptive=True
        )
        fit_reader.read(chunks)
        assert fit_reader.featurizer is not None
        model_featurizer = self._scorer.reader.get_extractor(chunks).featurizer
        self.featurizer = _build_profile_featurizer(fit_reader.featurizer, model_featurizer)
        self._statistics = self._create_statistics()
        return ObjectReader(self.featurizer, self._source_schema, self._options)

    def _process_batch(self, chunks: Chunks) -> None:
        self._reader = self._reader or self._create_reader(chunks)
        all_rows = self._reader.read(chunks)
        for model, rows, row_indices in self._scorer.iter_partitions(chunks):
            rank_by_label = np.append(np.argsort(model.id_order), -1).astype(np.int32)
            clusters = rank_by_label[model.assign_labels(rows)]
            partition_rows = all_rows if isinstance(row_indices, slice) else all_rows.take(row_indices)
            self._statistics[model.partition_key].add(partition_rows, clusters)


def _build_profile_schema(
    model: Model, source_schema: SourceSchema, options: Options, row_weight: str | None
) -> FeatureSchema:
    """Return the schema of all source columns. A column that `model` has keeps its fitted name and role."""
    fitted_schema = model.featurizer.input_schema if model.featurizer else model.schema
    fitted_by_name = {column.name.lower(): column for column in (*fitted_schema.numeric, *fitted_schema.categorical)}
    read_options = Options(partition_by=model.options.partition_by, object_id=options.object_id, row_weight=row_weight)
    # Features with inputs of other names, such as one made of several columns, replace those inputs.
    derived = [fitted for fitted in fitted_by_name.values() if fitted.inputs and source_schema.has_inputs(fitted)]
    replaced_names = {name.lower() for fitted in derived for name in fitted.inputs}
    columns = [replace(fitted, is_forced=True) for fitted in derived]
    for column in build_feature_schema(source_schema, read_options).columns:
        if column.name.lower() in replaced_names:
            continue
        if (fitted := fitted_by_name.get(column.name.lower())) and column.role != "ignored":
            template = fitted if fitted.role == "categorical" or fitted.is_vector or fitted.encoder else column
            columns.append(replace(template, name=fitted.name, is_forced=True))
        elif column.width:  # Skips a new list column, whose length is unknown.
            columns.append(column)
    return FeatureSchema(tuple(columns))


def _build_profile_featurizer(calibrated: ObjectFeaturizer, fitted: ObjectFeaturizer) -> ObjectFeaturizer:
    """Return `calibrated` with a total for each additive column, and with the ages, events and items of `fitted`."""
    clamped_names = {name for name, featurizer in fitted.by_name.items() if featurizer.clamps_ages}
    columns = []
    for featurizer in calibrated.columns:
        original = fitted.by_name.get(featurizer.column.name)
        if original and original.items:
            columns.append(original)
            continue
        weights, clamps_ages = featurizer.statistic_weights, featurizer.column.name in clamped_names
        if "mean" in weights and featurizer.column.is_summable:
            weights = {**weights, "total": 0.0}
        if original and "shape" in original.statistic_weights and "mean" in weights:
            weights = {**weights, "shape": 0.0}
        columns.append(replace(featurizer, statistic_weights=weights, clamps_ages=clamps_ages))
    as_of = {name: featurizer.as_of for name, featurizer in fitted.by_name.items() if featurizer.as_of is not None}
    events = fitted.events
    if events:
        id_column = events.id_column
        if id_column and not fitted.by_name[id_column.name].statistic_weights:
            columns = [fitted.by_name[id_column.name] if c.column.name == id_column.name else c for c in columns]
        names = {featurizer.column.name for featurizer in columns}
        available = {name: 0.0 for name in events.statistic_weights if names.issuperset(events.list_input_names(name))}
        events = replace(events, statistic_weights=available)
    return replace(calibrated, columns=tuple(columns), events=events).replace_reference_dates(as_of)


def _build_profile_columns(model: Model, profiles: list[Profile]) -> dict[str, Any]:
    """Return the output columns of `profiles`, sorted by cluster id and then by descending importance."""
    ids, nulls = sorted(model.ids.tolist()), [None] * model.k
    columns: Profile = {"cluster": ids * len(profiles), "name": [*map(model.names.get, ids)] * len(profiles)}
    for name in PROFILE_SCHEMA.names:
        if name not in ("cluster", "name", "partition"):
            columns[name] = list(chain.from_iterable(profile.get(name, nulls) for profile in profiles))
    order = np.lexsort(([-(importance or 0) for importance in columns["importance"]], columns["cluster"])).tolist()
    return {name: [values[index] for index in order] for name, values in columns.items()}


CALLS = (
    Call(
        name="profile",
        arguments=("model",),
        options=("source", *SOURCE_OPTIONS),
        summary="Each cluster's typical values, column by column. With source it is exact, and covers every column.",
        example="FROM mixclust.profile('segments', source := 'customers')",
        schema=PROFILE_SCHEMA,
        function=list_model_profile,
        aggregator=ProfileAggregator,
        validate=validate_optional_source,
    ),
)
