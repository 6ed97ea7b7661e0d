"""`fit` and `cluster`: one scan builds a CF-tree for each partition, and a method clusters its leaf entries."""

from dataclasses import replace
from functools import partial
from typing import Self

import pyarrow as pa

from mixclust_db.engine.model import Models
from mixclust_db.engine.model_builder import NoUsableDataError, assign_ids_by_size, fit_model
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer, SourceRowCounts
from mixclust_db.engine.privacy.anonymization import anonymize_models
from mixclust_db.engine.privacy.policy import PrivacyPolicy, validate_partition_sizes
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.errors import MixclustError
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.model_format import MODEL_SCHEMA
from mixclust_db.io.objects.fit_reader import ObjectFitReader
from mixclust_db.io.schema import SourceSchema, build_feature_schema, infer_encoders
from mixclust_db.operations.base import Call
from mixclust_db.operations.category_alignment import align_previous
from mixclust_db.operations.encoder_changes import SystematicSample, label_sample
from mixclust_db.operations.lineage import (
    add_unusable_partitions_note,
    apply_names,
    match_previous_partitions,
    resolve_k,
    validate_names,
    validate_previous,
)
from mixclust_db.operations.option_inheritance import resolve_refit_options
from mixclust_db.operations.tree_scan import FitReader, MergeableScan, RowFitReader, ScanResults
from mixclust_db.options import CLUSTER_OPTIONS, FIT_OPTIONS, Options


class FitAggregator:
    """The `Aggregator[Models]` of a fit's scan. `backends.base.drive_fit` runs the passes that follow it."""

    def __init__(
        self,
        options: Options,
        schema: SourceSchema,
        previous: Models = (),
        featurizer: ObjectFeaturizer | None = None,
        inferred_schema: FeatureSchema | None = None,
    ) -> None:
        """Validate the fit against the source's `schema`.

        Args:
            options: The result of `resolve_fit_options`.
            schema: The columns of the source.
            previous: The models whose k, cluster ids and names carry over.
            featurizer: For objects, the result of `calibrate_fit_featurizer`, without which aggregators cannot
                merge. By default the first batch calibrates one.
            inferred_schema: For rows, the result of `infer_fit_schema`, which aggregators that merge must share.
                By default the first batch decides the encoders.
        """
        options.validate_for_fit()
        if not previous:
            validate_names(options)
        feature_schema = build_feature_schema(schema, options)
        column_names = [column.name for column in (*feature_schema.numeric, *feature_schema.categorical)]
        validate_previous(previous, options, column_names)
        feature_schema = inferred_schema or feature_schema
        create_reader = partial(_create_reader, feature_schema, schema, options, featurizer, bool(inferred_schema))
        self._scan = MergeableScan(create_reader, schema, resolve_scan_options(options, previous), feature_schema)
        self._options, self._previous, self._schema = options, previous, schema
        self._sample = SystematicSample()  # For `label_sample`.
        self.is_empty = True

    def update(self, batch: pa.StructArray) -> None:
        self.is_empty = False
        self._scan.update(batch)
        if self._previous and not self._options.object_id:
            self._sample.add_chunk(batch)

    def merge(self, other: Self) -> None:
        self.is_empty &= other.is_empty
        self._scan.merge(other._scan)
        self._sample.merge(other._sample)

    def finalize(self) -> Models:
        return fit_partitions(self._scan.finalize(), self._options, self._previous, (self._schema, self._sample.chunks))


def _create_reader(
    feature_schema: FeatureSchema,
    source_schema: SourceSchema,
    options: Options,
    featurizer: ObjectFeaturizer | None,
    is_inferred: bool,
) -> FitReader:
    if options.object_id:
        return ObjectFitReader(feature_schema, source_schema, options, featurizer)
    return RowFitReader(feature_schema, source_schema, options, is_inferred)


def resolve_fit_options(options: Options, schema: SourceSchema, previous: Models = ()) -> Options:
    """Return the given `options` of a fit, completed with those that it inherits from `previous`."""
    if not previous:
        return options
    # Only DuckDB names the previous model in the options. Later steps test whether the option is set.
    options = replace(options, previous=options.previous or "previous")
    return resolve_refit_options(options, previous[0].options, schema)


def resolve_scan_options(options: Options, previous: Models) -> Options:
    """Return `options` with the largest k that a partition inherits, since the leaf budget depends on k."""
    return resolve_k(options, max(previous, key=lambda model: model.k, default=None))


def infer_fit_schema(options: Options, schema: SourceSchema, sample: Chunks) -> FeatureSchema:
    """Return the encoded columns that all aggregators of a distributed fit of rows share, from a `sample` of rows."""
    return infer_encoders(build_feature_schema(schema, options), sample, options)


def calibrate_fit_featurizer(options: Options, schema: SourceSchema, sample: Chunks) -> ObjectFeaturizer:
    """Return the featurizer that all aggregators of a distributed fit share, from a uniform `sample` of objects."""
    reader = ObjectFitReader(build_feature_schema(schema, options), schema, options)
    reader.read(sample)
    assert reader.featurizer is not None
    return replace(reader.featurizer, row_counts=SourceRowCounts())


def fit_partitions(
    results: ScanResults,
    options: Options,
    previous: Models = (),
    sample_rows: tuple[SourceSchema, Chunks] | None = None,
    stored: Models = (),
) -> Models:
    """Run Phase 3 on each partition's scan result, and apply the ids and names of `previous` and of `options`.

    A partition without usable values gets no model. Raises MixclustError if that leaves none.
    `sample_rows`, a schema and some rows of the source, let clusters be matched through columns whose encoders differ
    from `previous`. `stored` holds the stored models, if any, whose summaries are in `results`.
    """
    if not results:
        raise MixclustError("The source is empty, so there is nothing to cluster.")
    first = next(iter(results.values()))
    aligned = align_previous(previous, first.featurizer.source_schema if first.featurizer else first.summary.schema)
    previous_by_key = {model.partition_key: model for model in aligned}
    summaries = [result.summary for result in results.values()]
    validate_partition_sizes(summaries, options)
    policy = PrivacyPolicy.from_summaries(summaries)
    models, errors = [], {}
    for partition_key, (scanned, rows, featurizer) in results.items():
        summary = replace(policy.filter_summary(scanned), min_row_count=policy.min_row_count)
        sample = None if rows is None else policy.filter_rows(rows, scanned.schema)
        try:
            model = fit_model(summary, resolve_k(options, previous_by_key.get(partition_key)), sample, featurizer)
        except NoUsableDataError as error:
            errors[partition_key] = error
        else:
            models.append(replace(model, partition_key=partition_key))
    if not models:
        raise next(iter(errors.values()))
    labelled = label_sample(previous, models[0], *sample_rows) if sample_rows else None
    matched = anonymize_models(match_previous_partitions(tuple(models), aligned, labelled), stored)
    return apply_names(add_unusable_partitions_note(matched, errors), options.names, previous)


def renumber_after_passes(models: Models, options: Options) -> Models:
    """Return `models` with ids by descending size, which Phase 4 can change. Ids inherited from `previous` stay."""
    if options.previous is not None:
        return models
    return tuple(replace(model, ids=assign_ids_by_size(model.clusters, model.scaler)) for model in models)


CALLS = (
    Call(
        name="cluster",
        arguments=("source",),
        options=CLUSTER_OPTIONS,
        summary="Every row (or object) of the source with its cluster: fit, then predict.",
        example="FROM mixclust.cluster('customers', k := 5)",
    ),
    Call(
        name="fit",
        arguments=("source",),
        options=FIT_OPTIONS,
        summary="A model, as rows to store in a table. It reads the source once.",
        example="CREATE TABLE segments AS FROM mixclust.fit('customers', k := 5)",
        schema=MODEL_SCHEMA,
    ),
)
