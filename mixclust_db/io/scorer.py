"""Score Arrow chunks against the models of a model table."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import cast

import numpy as np
import pyarrow as pa

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.methods.base import RowScores
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.scoring.cost_model import NO_DETAILS, CostModel, to_row_scores
from mixclust_db.engine.scoring.kernels import CONFIDENCE, MAX_COST_DIFFERENCE, N_DETAILS
from mixclust_db.engine.scoring.stacked_model import StackedCostModel
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int32Array, Int64Array
from mixclust_db.engine.utils.sorting import order_by_label
from mixclust_db.io.batch_reader import BatchReader, Chunks
from mixclust_db.io.objects.reader import ObjectReader, create_object_reader
from mixclust_db.io.partitions import (
    find_comparison_keys,
    resolve_partition_columns,
    split_rows_by_partition,
    to_comparison_key,
)
from mixclust_db.io.schema import SourceSchema
from mixclust_db.io.validation import check_codes, check_model_kind
from mixclust_db.options import Options

ROW_SCORES_TYPE = pa.struct({"distance": pa.float64(), "confidence": pa.float64(), "is_outlier": pa.bool_()})


def get_output_names(options: Options, extra: Sequence[str] = ()) -> list[str]:
    """Return the names of the output columns of `predict`, followed by `extra`, each with the option `prefix`."""
    return [options.prefix + name for name in (*options.outputs, *extra)]


def get_used_columns(models: Models) -> set[str]:
    """Return the names of the feature columns that affect the labels of any of `models`."""
    schema = models[0].schema
    names: set[str] = set()
    for model in models:
        numeric_positions = np.unique(schema.column_index[model.scaler.used_dimensions])
        names.update(schema.numeric[position].name for position in numeric_positions)
        names.update(schema.categorical[position].name for position in model.scaler.used_categorical)
    return names


class Scorer:
    """Reads and scores the chunks of one source. It is thread-safe."""

    def __init__(self, models: Models, schema: SourceSchema, options: Options, all_columns: bool = False) -> None:
        """Check the source's `schema` and `options` against `models`.

        By default it reads only the columns that affect labels. With `all_columns` it reads all that the fit did,
        including the row weight.
        """
        check_model_kind(models, options)
        check_codes(models, schema)
        first = models[0]
        self.models, self.options = models, options
        self._model_indices = {to_comparison_key(model.partition_key): index for index, model in enumerate(models)}
        self.partition_columns = resolve_partition_columns(
            schema, first.schema, first.options.partition_by, "The model is partitioned by"
        )
        needed = None if all_columns else get_used_columns(models)
        self.reader: BatchReader | ObjectReader
        if first.featurizer is None:
            self.reader = BatchReader(first.schema, schema, needed, first.options.row_weight if all_columns else None)
        else:
            self.reader = create_object_reader(models, schema, options, needed)

    def iter_partitions(self, chunks: Chunks) -> Iterator[tuple[Model, RowBatch, Int64Array | slice]]:
        """Yield each model, its rows of `chunks` and their indices. Rows of an unknown partition are skipped."""
        rows = self.reader.read(chunks)
        if not self.partition_columns:
            yield self.models[0], rows, slice(None)
            return
        keys, key_indices = find_comparison_keys(chunks, self.partition_columns)
        for key, row_indices in zip(keys, split_rows_by_partition(key_indices, len(keys)), strict=True):
            if key in self._model_indices:
                yield self.models[self._model_indices[key]], rows.take(row_indices), row_indices

    def find_model_indices(self, chunks: Chunks) -> Int64Array:
        """Return the index in `models` for each row, or -1 for a row of an unknown partition."""
        keys, key_indices = find_comparison_keys(chunks, self.partition_columns)
        return np.array([self._model_indices.get(key, -1) for key in keys], np.int64)[key_indices]

    def sort_rows_by_model(self, chunks: Chunks) -> tuple[Int64Array, Int64Array]:
        """Return the indices of the rows that have a model, sorted by model, and the model index of each."""
        model_indices = self.find_model_indices(chunks)
        row_indices = order_by_label(model_indices, len(self.models))[0]
        return row_indices, model_indices[row_indices]

    def predict_clusters(self, chunk: pa.StructArray) -> Int32Array:
        """Return the cluster id of each row, or 0 for none."""
        return self._score_chunk(chunk, NO_DETAILS)

    def score_rows(self, chunk: pa.StructArray) -> tuple[BoolArray, RowScores]:
        """Return which rows have a cluster, and their distance, confidence and outlier flag."""
        details = np.zeros((N_DETAILS, len(chunk)))
        return self._score_chunk(chunk, details) > 0, to_row_scores(details)

    def compute_probabilities(self, chunk: pa.StructArray) -> tuple[Int32Array, Float64Array]:
        """Return the cluster id of each row, and (n_rows, K) its probabilities by label. K is the largest k."""
        details = np.full((N_DETAILS + max(model.k for model in self.models), len(chunk)), np.finfo(np.float64).max)
        ids, costs = self._score_chunk(chunk, details), details[N_DETAILS:]
        excess = costs - costs.min(axis=0)
        odds = np.exp(-excess, out=np.zeros_like(excess), where=excess < MAX_COST_DIFFERENCE)
        return ids, (odds * details[CONFIDENCE]).T

    def _score_chunk(self, chunk: pa.StructArray, details: Float64Array) -> Int32Array:
        """Return the cluster ids, and fill `details` (N_DETAILS, n_rows) unless it is NO_DETAILS."""
        stacked_model = self.stacked_model
        if stacked_model is None:
            return self._score_each_model(chunk, details)
        rows = self.reader.read([chunk])
        if not self.partition_columns:
            return stacked_model.score(rows, None, details)
        row_indices, model_indices = self.sort_rows_by_model([chunk])
        ids = np.zeros(len(chunk), np.int32)
        if len(row_indices):
            sorted_details = details.take(row_indices, axis=1) if details.size else details
            ids[row_indices] = stacked_model.score(rows.take(row_indices), model_indices, sorted_details)
            if details.size:
                details[:, row_indices] = sorted_details
        return ids

    def _score_each_model(self, chunk: pa.StructArray, details: Float64Array) -> Int32Array:
        """Score through the `Clustering` protocol, one partition at a time."""
        ids = np.zeros(len(chunk), np.int32)
        for model, rows, row_indices in self.iter_partitions([chunk]):
            scaled_rows = model.scaler.transform_rows(rows)
            labels = model.clustering.assign_labels(scaled_rows)
            ids[row_indices] = model.id_by_label[labels]
            if details.size:
                details[: len(RowScores._fields), row_indices] = model.clustering.score_rows(scaled_rows, labels)
            if len(details) > N_DETAILS:
                details[N_DETAILS : N_DETAILS + model.k, row_indices] = model.clustering.compute_costs(scaled_rows)
        return ids

    @cached_property
    def stacked_model(self) -> StackedCostModel | None:
        """All partitions' cost models in one, or None for a method that has no cost model."""
        if not self.models[0].options.method_spec.supports_sql:
            return None
        return StackedCostModel(
            [cast(CostModel, model.clustering) for model in self.models],
            [model.scaler for model in self.models],
            [model.ids for model in self.models],
        )
