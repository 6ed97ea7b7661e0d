"""`update`: adds new rows to a stored model in one scan, without reading the old rows."""

from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.lifecycle.featurizer_alignment import move_reference_date
from mixclust_db.engine.lifecycle.incremental import update_model
from mixclust_db.engine.model import Models
from mixclust_db.engine.model_builder import NoUsableDataError, fit_model
from mixclust_db.engine.objects.featurizer import SourceRowCounts
from mixclust_db.engine.objects.reference_date import summarize_population
from mixclust_db.engine.privacy.anonymization import anonymize_models
from mixclust_db.engine.privacy.policy import validate_partition_sizes
from mixclust_db.engine.privacy.row_counts import choose_min_row_count
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.errors import MixclustError, OptionReference
from mixclust_db.io.batch_reader import BatchReader, Chunks
from mixclust_db.io.model_format import MODEL_SCHEMA
from mixclust_db.io.objects.fit_reader import ObjectFitReader
from mixclust_db.io.partitions import get_partition_sort_key
from mixclust_db.io.schema import SourceSchema
from mixclust_db.io.scorer import get_used_columns
from mixclust_db.io.validation import check_codes, check_model_kind
from mixclust_db.operations.base import Call
from mixclust_db.operations.lineage import add_unusable_partitions_note, record_absent_partitions
from mixclust_db.operations.recluster import validate_summary_method
from mixclust_db.operations.sampling import validate_unsampled
from mixclust_db.operations.tree_scan import FitReader, MergeableScan, check_partition_count
from mixclust_db.options import Options


class UpdateAggregator:
    """The `Aggregator[Models]` that summarizes new rows, and merges the summary into the stored models."""

    def __init__(self, models: Models, schema: SourceSchema, options: Options) -> None:
        validate_summary_method(models[0].options, "update")
        validate_unsampled(models, "update")
        _validate_object_options(models, options)
        check_codes(models, schema)
        # A new partition gets the k that was requested for all partitions, if there is one.
        k = models[0].options.k if len({model.options.k for model in models}) == 1 else None
        self._models, self._fit_options = models, replace(models[0].options, k=k, passes=None)
        create_reader = partial(_create_reader, models, schema, options)
        self._scan = MergeableScan(create_reader, schema, self._fit_options, models[0].schema)

    def update(self, batch: pa.StructArray) -> None:
        self._scan.update(batch)

    def merge(self, other: Self) -> None:
        self._scan.merge(other._scan)

    def finalize(self) -> Models:
        """Return the updated models. A partition without new rows keeps its clusters, and a new one is fitted."""
        results = self._scan.finalize()
        if not results:
            return self._models
        models = {model.partition_key: model for model in self._models}
        check_partition_count(len(models.keys() | results.keys()))

        # New objects can advance the reference date, which all partitions share.
        featurizer = next(iter(results.values())).featurizer
        if featurizer:
            stored_counts = self._models[0].require_featurizer().row_counts
            featurizer = replace(featurizer, row_counts=stored_counts + featurizer.row_counts)
            models = {key: move_reference_date(model, featurizer) for key, model in models.items()}

        summaries = (*(model.summary for model in self._models), *(result.summary for result in results.values()))
        min_row_count = choose_min_row_count(sum(summary.n_rows for summary in summaries))
        unusable_keys = []
        for key, (summary, sample, _) in results.items():
            summary = replace(summary, schema=self._models[0].schema, min_row_count=min_row_count)
            if key in models:
                models[key] = update_model(models[key], summary)
                continue
            try:
                models[key] = replace(fit_model(summary, self._fit_options, sample, featurizer), partition_key=key)
            except NoUsableDataError:
                unusable_keys.append(key)
        updated = tuple(models[key] for key in sorted(models, key=get_partition_sort_key))
        validate_partition_sizes([model.summary for model in updated], self._fit_options)
        updated = anonymize_models(updated, self._models)
        return add_unusable_partitions_note(record_absent_partitions(updated, self._models), unusable_keys)


def _validate_object_options(models: Models, options: Options) -> None:
    """Raise MixclustError unless `new_objects` and `object_id` are set exactly if the models cluster objects."""
    if models[0].options.object_id and not options.new_objects:
        raise MixclustError(
            t"This is a model of objects, and an object that it already holds would count twice; fit all rows again "
            t"with {OptionReference('previous', 'this_model')}, or add {OptionReference('new_objects', True)} "
            t"if the model holds none of these objects."
        )
    if options.new_objects and not models[0].options.object_id:
        raise MixclustError("new_objects applies to objects, but this is a model of rows; remove it.")
    check_model_kind(models, options)


def _create_reader(models: Models, schema: SourceSchema, options: Options) -> FitReader:
    """Return a reader of the new rows. For objects it counts only those, so that the counts of merged scans add up."""
    if models[0].featurizer is None:
        return _StoredSchemaReader(models, schema)
    featurizer = replace(models[0].featurizer, row_counts=SourceRowCounts())
    return ObjectFitReader(models[0].schema, schema, options, featurizer, population=summarize_population(models))


class _StoredSchemaReader:
    """A `FitReader` of rows in a stored model's schema. An unused column that the source lacks is read as missing."""

    featurizer = None

    def __init__(self, models: Models, source_schema: SourceSchema) -> None:
        feature_schema, used_names = models[0].schema, get_used_columns(models)
        # In a few rows any column can look like a key, which the scan would then leave out of its distances.
        self._feature_schema = FeatureSchema(
            tuple(replace(column, is_forced=column.name in used_names) for column in feature_schema.columns)
        )
        columns = (*feature_schema.numeric, *feature_schema.categorical)
        read_names = used_names | {
            column.name for column in columns if source_schema.has_inputs(column) and column.width
        }
        self._reader = BatchReader(feature_schema, source_schema, read_names, models[0].options.row_weight)
        is_absent = np.array([column.name not in read_names for column in columns], bool)
        self._is_absent_dimension = is_absent[feature_schema.column_index]
        self._is_absent_categorical = is_absent[len(feature_schema.numeric) :]

    def read(self, chunks: Chunks) -> tuple[FeatureSchema, RowBatch]:
        rows = self._reader.read(chunks)
        rows.numbers[self._is_absent_dimension] = np.nan
        rows.category_hashes[self._is_absent_categorical] = 0
        return self._feature_schema, rows


CALLS = (
    Call(
        name="update",
        arguments=("model", "source"),
        options=("object_id", "new_objects", "as_of"),
        summary="The model with the rows of the source added, and the same ids. The old rows are not read.",
        example="CREATE OR REPLACE TABLE segments AS FROM mixclust.update('segments', 'new_customers')",
        schema=MODEL_SCHEMA,
        aggregator=UpdateAggregator,
    ),
)
