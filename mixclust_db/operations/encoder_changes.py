"""Make a previous model comparable with a new one in which some columns have other encoders.

The features of two encoders cannot be converted into each other in general. So the previous model labels a sample of
the new rows, and each of its leaf entries gets its cluster's distribution of the new features in that sample.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.merge import align_summary, merge_vocabularies
from mixclust_db.engine.model import Model, Models, PartitionKey
from mixclust_db.engine.preprocessing.scaler import fit_scalers
from mixclust_db.engine.schema import Column, FeatureSchema
from mixclust_db.engine.utils.arrays import Int32Array, divide_or_zero
from mixclust_db.errors import MixclustError
from mixclust_db.io.batch_reader import BatchReader, Chunks
from mixclust_db.io.schema import SourceSchema
from mixclust_db.io.scorer import Scorer
from mixclust_db.operations.category_alignment import convert_partition_key
from mixclust_db.options import Options

MAX_SAMPLED_VALUES = 2**19  # Empirical: it trades the rows for each cluster and partition against memory.
MIN_SAMPLED_ROWS = 2_048

type LabelledRows = tuple[RowBatch, Int32Array]  # Rows in the new features, and their labels in the previous model.


class SystematicSample:
    """Every `stride`-th row of a scan. The stride doubles whenever the sample is full."""

    def __init__(self) -> None:
        self.chunks: list[pa.StructArray] = []
        self._stride, self._row_count = 1, 0

    def add_chunk(self, chunk: pa.StructArray) -> None:
        """Add the next rows of the scan."""
        indices = np.arange(-self._row_count % self._stride, len(chunk), self._stride)
        self._row_count += len(chunk)
        if len(indices):
            self.chunks.append(chunk.take(indices))
        if self._row_count > self._stride * max(MAX_SAMPLED_VALUES // chunk.type.num_fields, MIN_SAMPLED_ROWS):
            self._double_stride()

    def merge(self, other: SystematicSample) -> None:
        """Add the rows of `other`, the sample of another scan, at the larger of the two strides."""
        while self._stride != other._stride:
            min(self, other, key=lambda sample: sample._stride)._double_stride()
        self.chunks += other.chunks
        self._row_count += other._row_count
        if self.chunks:
            self.add_chunk(self.chunks[0].slice(0, 0))

    def _double_stride(self) -> None:
        self._stride *= 2
        if self.chunks:
            rows = pa.concat_arrays(self.chunks)
            self.chunks = [rows.take(np.arange(0, len(rows), 2))]


def label_sample(
    previous: Models, model: Model, source_schema: SourceSchema, sample: Chunks
) -> dict[PartitionKey, LabelledRows]:
    """Return the rows of `sample` in the features of the new `model` and with their `previous` labels, by partition.

    The result is empty if no encoder has changed, or if `previous` cannot score the source.
    """
    if not sample or not _find_changed_columns(previous[0].schema, model.schema):
        return {}
    new_rows, labelled = BatchReader(model.schema, source_schema).read(sample), {}
    with suppress(MixclustError):  # A column is missing or has a type that `previous` cannot read.
        partitions = Scorer(previous, source_schema, Options()).iter_partitions(sample)
        # Of several partitions that now have one key, the largest is matched, as in `align_previous`.
        for old, rows, indices in sorted(partitions, key=lambda partition: partition[0].summary.n_rows):
            labels = old.assign_labels(rows)
            key = convert_partition_key(model, old.partition_key)
            labelled[key] = new_rows.take(np.arange(len(new_rows))[indices]), labels
    return labelled


def convert_changed_columns(previous: Model, model: Model, labelled: LabelledRows | None) -> Model:
    """Return `previous` with a summary that `compare_clusters` can compare with that of `model`.

    Without `labelled` rows, a column whose encoder has changed is left out, unless it is one number in both models.
    For such a column the comparison finds the change of unit itself.
    """
    schema, old_summary = model.schema, previous.summary
    changed = _find_changed_columns(previous.schema, schema)
    if labelled is None:
        changed = [column for column in changed if column.role == "categorical" or column.width > 1]
    if not changed or previous.featurizer:
        return previous

    # `align_summary` matches columns by name, so an empty name drops the old version of a column.
    names = {column.name.lower() for column in changed}
    old_columns = (
        replace(column, name="") if column.name.lower() in names else column for column in previous.schema.columns
    )
    old_summary = replace(old_summary, schema=FeatureSchema(tuple(old_columns)))
    vocabulary = merge_vocabularies([old_summary, model.summary], schema)
    summary = align_summary(old_summary, schema, vocabulary)
    if labelled is not None:
        rows, labels = labelled
        clusters = CF.create_zeros(previous.k, schema.n_dimensions, vocabulary.size)
        clusters.absorb_rows(rows.numbers, vocabulary.lookup_slots(rows.category_hashes), rows.row_weights, labels)
        entries = clusters.take(previous.leaf_clusters)
        entries = entries.scale_weights(divide_or_zero(summary.leaves.n, entries.n))
        is_dimension = np.array([column in changed for column in schema.numeric], bool)[schema.column_index]
        is_categorical = np.array([column in changed for column in schema.categorical], bool)
        masks = (np.array(False), is_dimension, is_dimension, is_dimension, is_categorical[vocabulary.column_index])
        null_counts = model.summary.null_counts * summary.n_rows / model.summary.n_rows
        summary = replace(
            summary,
            leaves=CF(
                *(np.where(mask, new, old) for mask, new, old in zip(masks, entries, summary.leaves, strict=True))
            ),
            quantiles=np.where(is_dimension[:, None], model.summary.quantiles, summary.quantiles),
            null_counts=np.where(np.append(is_dimension, is_categorical), null_counts, summary.null_counts),
        )
    return replace(previous, summary=summary, scaler=fit_scalers(summary)[0])


def _find_changed_columns(old: FeatureSchema, new: FeatureSchema) -> list[Column]:
    """Return the features of `new` whose source columns `old` reads too, but with another encoder."""

    def get_encoding(column: Column) -> tuple[object, ...]:
        return column.name.lower(), column.role, column.width, column.encoder, column.inputs

    old_encodings, old_inputs = set(map(get_encoding, old.columns)), set(map(str.lower, old.input_names))
    return [
        column
        for column in (*new.numeric, *new.categorical)
        if get_encoding(column) not in old_encodings and not old_inputs.isdisjoint(map(str.lower, column.input_names))
    ]
