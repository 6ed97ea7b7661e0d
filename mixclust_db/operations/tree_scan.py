"""The scan of `fit` and `update` (BIRCH's Phase 1): Arrow batches in, one CF-tree summary per partition out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa

from mixclust_db import limits
from mixclust_db.encoders.revision import SchemaReviser, find_category_numbers, merge_revisions
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.builder import MAX_ORDER_INDEPENDENT_ROWS, CFTreeBuilder, Routing
from mixclust_db.engine.cftree.category_conversion import convert_row_categories, convert_summary_categories
from mixclust_db.engine.cftree.leaf_sample import choose_sample_size
from mixclust_db.engine.cftree.merge import merge_summaries
from mixclust_db.engine.cftree.rebuild import CFTreeParameters
from mixclust_db.engine.cftree.summary import ScanSummary
from mixclust_db.engine.model import PartitionKey
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer, SourceRowCounts
from mixclust_db.engine.schema import Column, ColumnReason, FeatureSchema
from mixclust_db.engine.utils.arrays import Int64Array, compute_offsets
from mixclust_db.engine.utils.threads import limit_threads
from mixclust_db.errors import MixclustError
from mixclust_db.io.batch_reader import BatchReader, Chunks
from mixclust_db.io.batching import BATCH_VALUES, BackgroundWorker, Batcher, compute_batch_size
from mixclust_db.io.partitions import (
    find_partitions,
    get_partition_sort_key,
    resolve_partition_columns,
    split_rows_by_partition,
)
from mixclust_db.io.schema import SourceSchema, append_used_fields, infer_encoders, infer_list_widths
from mixclust_db.options import Options

FEATURES_PER_OBJECT_COLUMN = 16  # An estimate of the features that a column becomes, to size batches.
# Partitions share a batch, so it is this many times larger. Empirical: it trades speed for memory.
PARTITIONED_BATCH_FACTOR = 16
MIN_PARTITIONED_BATCH_WIDTH = 16  # Caps such a batch at 2**20 rows.
# The first batch holds all rows of a source whose model must not depend on row order, rounded up to 50 chunks of 2048.
MIN_FIRST_BATCH_SIZE = MAX_ORDER_INDEPENDENT_ROWS + 2_400
CATEGORY_MEMORY_FACTOR = 4  # A queued category keeps its string alive, so it counts as this many numbers.
MAX_MERGE_FAN_IN = 16  # The most scans that are held, and merged in one step. It bounds the memory of a worker.
MAX_SHUFFLED_VALUES = 2**24  # 128 MB of rows in the result of one scan.


class ScanResult(NamedTuple):
    """The result of a scan for one partition."""

    summary: ScanSummary
    sample: RowBatch | None = None  # For a method that needs rows; see `MethodSpec.sample_size`.
    featurizer: ObjectFeaturizer | None = None  # For objects.


type ScanResults = dict[PartitionKey, ScanResult]


class FitReader(Protocol):
    """Converts the chunks of a scan to feature rows: one for each source row, or one for each object."""

    @property
    def featurizer(self) -> ObjectFeaturizer | None:
        """The featurizer of the objects read so far, or None for rows."""

    def read(self, chunks: Chunks) -> tuple[FeatureSchema, RowBatch]:
        """Return the rows and their schema, which is the same object for as long as it does not change."""


class RowFitReader:
    """A `FitReader` of source rows. It completes the schema from their values, as with the lengths of lists."""

    featurizer = None

    def __init__(
        self, feature_schema: FeatureSchema, source_schema: SourceSchema, options: Options, is_inferred: bool = False
    ) -> None:
        """`is_inferred` says that `feature_schema` already has its encoders. Otherwise the first batch decides them."""
        self._feature_schema, self._source_schema, self._options = feature_schema, source_schema, options
        self._is_inferred = is_inferred
        self._reader: BatchReader | None = None
        self._reviser = SchemaReviser()

    def read(self, chunks: Chunks) -> tuple[FeatureSchema, RowBatch]:
        if not self._is_inferred:
            self._feature_schema, self._is_inferred = infer_encoders(self._feature_schema, chunks, self._options), True
            rows = self._read_rows(chunks)
            self._reviser.record_rows(self._feature_schema, rows)
            return self._feature_schema, rows
        sample = ValueSample(append_used_fields(self._feature_schema, chunks), self._options)
        self._feature_schema = self._reviser.revise_encoders(infer_list_widths(self._feature_schema, chunks), sample)
        rows = self._read_rows(chunks)
        revised = self._reviser.revise_sentinels(self._feature_schema, sample, rows)
        if revised is not self._feature_schema:
            self._feature_schema = revised
            rows = self._read_rows(chunks)
        return self._feature_schema, rows

    def _read_rows(self, chunks: Chunks) -> RowBatch:
        if self._reader is None or self._reader.schema is not self._feature_schema:
            self._reader = BatchReader(self._feature_schema, self._source_schema, row_weight=self._options.row_weight)
        return self._reader.read(chunks)


def check_partition_count(partition_count: int) -> None:
    """Raise MixclustError if `partition_count` is above the limit."""
    if partition_count > limits.MAX_PARTITIONS:
        raise MixclustError(
            f"partition_by makes more than {limits.MAX_PARTITIONS:,} groups, which is the limit; "
            "use a coarser column, or object_id to cluster the groups themselves."
        )


class TreeScan:
    """Builds one CF-tree for each partition. The caller's thread decodes batches, and a second one inserts them.

    While that one is behind, the caller's thread routes the batches too. Each of the two has half of the threads.
    """

    def __init__(
        self, reader: FitReader, source_schema: SourceSchema, options: Options, feature_schema: FeatureSchema
    ) -> None:
        """Validate the leaf budget and `partition_by`. `feature_schema` is what is known before any row is read."""
        CFTreeParameters.from_options(options, feature_schema)
        self._resolve_partition_columns = partial(
            resolve_partition_columns,
            source_schema,
            partition_by=options.partition_by,
            required_by="partition_by names",
        )
        self._resolve_partition_columns(feature_schema)
        self._reader, self._options = reader, options
        self._worker = BackgroundWorker()
        first_batch_size = get_first_batch_size(feature_schema, options)
        self._batcher = Batcher(self._submit_batch, first_batch_size, _choose_batch_size(feature_schema, options))
        self._unchecked_schema = feature_schema if isinstance(reader, RowFitReader) else None
        self._partition_keys: set[PartitionKey] = set()
        self._is_finishing = False

        # Only the worker's tasks change these, until it has finished.
        self._feature_schema: FeatureSchema | None = None
        self._builders: dict[PartitionKey, CFTreeBuilder] = {}
        self._finished_trees: dict[PartitionKey, list[tuple[ScanSummary, RowBatch | None]]] = {}

    def add_chunk(self, chunk: pa.StructArray) -> None:
        """Add the next rows of the source."""
        if self._unchecked_schema:
            # Raise for lists that are too long now, before a whole batch of them is buffered.
            infer_list_widths(self._unchecked_schema, [chunk])
            self._unchecked_schema = None
        with limit_threads(self._worker.get_thread_share):
            self._batcher.add(chunk)

    def finalize(self) -> ScanResults:
        """Return the result of each partition, in partition order. It is empty if the source had no rows."""
        self._is_finishing = True
        self._batcher.flush()
        self._worker.wait()
        self._finish_trees()
        partition_keys = sorted(self._finished_trees, key=get_partition_sort_key)
        return {key: self._build_result(self._finished_trees[key]) for key in partition_keys}

    def _submit_batch(self, chunks: Chunks) -> None:
        """Decode `chunks`, and queue their insertion."""
        feature_schema, rows = self._reader.read(chunks)
        partition_columns = self._resolve_partition_columns(feature_schema)  # The first batch decides their collation.
        partitions = find_partitions(chunks, partition_columns) if partition_columns else None
        if partitions:
            self._partition_keys.update(partitions[0])
            check_partition_count(len(self._partition_keys))
        routing = None
        if self._worker.is_behind and (builder := self._builders.get(())) and builder.schema is feature_schema:
            routing = builder.route_ahead(rows)
        task = partial(self._insert_rows, feature_schema, rows, partitions, routing)
        if self._is_finishing:  # The last batch runs on this thread, so a small source starts no other.
            self._worker.wait()
            task()
        else:
            self._worker.submit(task, rows.numbers.size + CATEGORY_MEMORY_FACTOR * rows.category_hashes.size)

    def _insert_rows(
        self,
        feature_schema: FeatureSchema,
        rows: RowBatch,
        partitions: tuple[list[PartitionKey], Int64Array] | None,
        routing: Routing | None,
    ) -> None:
        """Insert `rows` into the trees. `partitions` is the result of `find_partitions`."""
        if feature_schema is not self._feature_schema:
            # A list's length is now known, or an encoder changed. Start new trees, which `_build_result` merges.
            self._finish_trees()
            self._feature_schema = feature_schema
        if partitions is None:
            self._get_builder((), feature_schema).add(rows, routing)
            return
        keys, key_indices = partitions
        for key, row_indices in zip(keys, split_rows_by_partition(key_indices, len(keys)), strict=True):
            self._get_builder(key, feature_schema).add(rows.take(row_indices))

    def _get_builder(self, partition_key: PartitionKey, feature_schema: FeatureSchema) -> CFTreeBuilder:
        """Return the partition's tree builder, which is created on first use."""
        if partition_key not in self._builders:
            sample_size = self._options.method_spec.sample_size
            self._builders[partition_key] = CFTreeBuilder(feature_schema, self._options, sample_size)
        return self._builders[partition_key]

    def _finish_trees(self) -> None:
        while self._builders:
            partition_key, builder = self._builders.popitem()
            self._finished_trees.setdefault(partition_key, []).append(builder.finish())

    def _build_result(self, trees: list[tuple[ScanSummary, RowBatch | None]]) -> ScanResult:
        """Return the result of one partition, with its `trees` merged into the final schema."""
        needs_sample, featurizer = self._options.method_spec.sample_size > 0, self._reader.featurizer
        results = [ScanResult(summary, sample if needs_sample else None, featurizer) for summary, sample in trees]
        if self._feature_schema and (len(results) > 1 or results[0].summary.schema is not self._feature_schema):
            return _merge_results(results, self._feature_schema, self._options)._replace(featurizer=featurizer)
        return results[0]


def get_first_batch_size(feature_schema: FeatureSchema, options: Options) -> int:
    """Return the number of rows or objects in the first batch, which decides the encoders."""
    return max(MIN_FIRST_BATCH_SIZE, _choose_batch_size(feature_schema, options))


def _choose_batch_size(feature_schema: FeatureSchema, options: Options) -> int:
    """Return the number of rows or objects in each batch after the first."""
    width = feature_schema.estimated_width
    if options.object_id and not feature_schema.has_object_features:
        width *= FEATURES_PER_OBJECT_COLUMN
    batch_size = compute_batch_size(width)
    if options.partition_by:
        return max(batch_size, PARTITIONED_BATCH_FACTOR * BATCH_VALUES // max(width, MIN_PARTITIONED_BATCH_WIDTH))
    return batch_size


class MergeableScan:
    """An `Aggregator[ScanResults]`: a `TreeScan`, and the results of other scans that were merged into it.

    Each merge of CF-trees loses detail, so `merge` only collects results, and up to MAX_MERGE_FAN_IN are merged in
    one step. Pickling finishes the tree and the pending merges, so that a worker sends one summary.
    """

    def __init__(
        self,
        create_reader: Callable[[], FitReader],
        source_schema: SourceSchema,
        options: Options,
        feature_schema: FeatureSchema,
    ) -> None:
        """Take the arguments of `TreeScan`, with a picklable factory in place of the reader."""
        self._create_reader, self._options = create_reader, options
        self._source_schema, self._feature_schema = source_schema, feature_schema
        self._scan: TreeScan | None = self._create_scan()
        self._pending: list[ScanResults] = []

    def update(self, batch: pa.StructArray) -> None:
        self._scan = self._scan or self._create_scan()
        self._scan.add_chunk(batch)

    def merge(self, other: Self) -> None:
        self._finish_scan()
        self._pending.append(other._merge_pending())
        if len(self._pending) >= MAX_MERGE_FAN_IN:
            self._merge_pending()

    def finalize(self) -> ScanResults:
        """Return the result of each partition, in partition order. It is empty if the source had no rows."""
        return self._scan.finalize() if self._scan and not self._pending else self._merge_pending()

    def __getstate__(self) -> dict[str, Any]:
        self._merge_pending()
        return self.__dict__

    def _create_scan(self) -> TreeScan:
        return TreeScan(self._create_reader(), self._source_schema, self._options, self._feature_schema)

    def _finish_scan(self) -> None:
        """Move the result of the running scan, if there is one, to the pending results."""
        if self._scan:
            self._pending.append(_truncate_leaf_samples(self._scan.finalize(), self._options))
            self._scan = None

    def _merge_pending(self) -> ScanResults:
        """Reduce the running scan and the pending results to one result, and return it."""
        self._finish_scan()
        if len(self._pending) > 1:
            self._pending = [_truncate_leaf_samples(_merge_scans(self._pending, self._options), self._options)]
        return self._pending[0]


def _merge_scans(scans: Sequence[ScanResults], options: Options) -> ScanResults:
    """Merge the results of scans of different rows, partition by partition."""
    results_by_partition = defaultdict(list)
    for scan in scans:
        for partition_key, result in scan.items():
            results_by_partition[partition_key].append(result)
    check_partition_count(len(results_by_partition))
    if not results_by_partition:
        return {}

    # All partitions of one scan have the same schema and featurizer.
    first_results = [next(iter(scan.values())) for scan in scans if scan]
    column_versions = zip(*(result.summary.schema.columns for result in first_results), strict=True)
    schema = FeatureSchema(tuple(map(_merge_column_versions, column_versions)))
    featurizer = _merge_row_counts([result.featurizer for result in first_results if result.featurizer])

    merged = {}
    for partition_key in sorted(results_by_partition, key=get_partition_sort_key):
        results = results_by_partition[partition_key]
        if len(results) == 1 and results[0].summary.schema.columns == schema.columns:
            merged[partition_key] = results[0]._replace(featurizer=featurizer)
        else:
            merged[partition_key] = _merge_results(results, schema, options)._replace(featurizer=featurizer)
    return merged


def _merge_results(results: Sequence[ScanResult], schema: FeatureSchema, options: Options) -> ScanResult:
    """Merge `results` of different rows of one partition into `schema`, without a featurizer."""
    summaries = [
        convert_summary_categories(summary, schema, numbers)
        if (numbers := find_category_numbers(summary.schema, schema))
        else summary
        for summary, _, _ in results
    ]
    return ScanResult(merge_summaries(summaries, schema, options), _merge_samples(results, schema, options))


def _merge_column_versions(versions: Sequence[Column]) -> Column:
    """Reconcile what scans inferred from the values of a column: a list's length, or that strings hold numbers."""
    versions = merge_revisions(versions)
    if len({(column.encoder, column.collation) for column in versions}) > 1:
        raise ValueError("Scans can merge only if they have the same encoders; create them with one inferred_schema.")
    merged = max(versions, key=lambda column: (column.role == "ignored", column.width, column.reason is not None))
    if merged.role != "ignored" and len({column.width for column in versions} - {0}) > 1:
        return replace(merged, role="ignored", reason=ColumnReason.RAGGED_LISTS, is_forced=False)
    return merged


def _merge_row_counts(featurizers: Sequence[ObjectFeaturizer]) -> ObjectFeaturizer | None:
    """Return the featurizer that the scans share, with the sum of their row counts. None for scans of rows."""
    if not featurizers:
        return None
    row_counts = sum((featurizer.row_counts for featurizer in featurizers), SourceRowCounts())
    first, *others = (replace(featurizer, row_counts=row_counts) for featurizer in featurizers)
    if any(other != first for other in others):
        raise ValueError("Scans of objects can merge only if they were created with the same featurizer.")
    return first


def _merge_samples(results: Sequence[ScanResult], schema: FeatureSchema, options: Options) -> RowBatch | None:
    """Return a shuffled sample in `schema`, to which each scan contributes in proportion to its row count."""
    sampled = [(result.summary, result.sample) for result in results if result.sample is not None]
    if not sampled:
        return None
    offsets = compute_offsets([summary.n_rows for summary, _ in sampled])
    fraction = min(1.0, options.method_spec.sample_size / offsets[-1])
    batches = []
    for (summary, sample), row_count in zip(sampled, np.diff(np.rint(offsets * fraction)), strict=True):
        # A sample is in random order, so its first rows are a sample too.
        rows = sample.take(np.arange(min(int(row_count), len(sample))))
        numbers = find_category_numbers(summary.schema, schema)
        batches.append(convert_row_categories(rows, summary.schema, schema, numbers))
    merged = RowBatch.concatenate(batches)
    return merged.take(np.random.default_rng(options.effective_seed).permutation(len(merged)))


def _truncate_leaf_samples(results: ScanResults, options: Options) -> ScanResults:
    """Return `results` with all of their rows if a single scan would hold as many, and otherwise with a sample."""
    row_count = sum(result.summary.n_rows for result in results.values())
    width = max((result.summary.schema.width for result in results.values()), default=0)
    if row_count <= MAX_ORDER_INDEPENDENT_ROWS and row_count * width <= MAX_SHUFFLED_VALUES:
        return results
    sample_size, limited = choose_sample_size(width, bool(options.partition_by)), {}
    for partition_key, result in results.items():
        sample = result.summary.leaf_sample
        # The seed differs between merge levels, so that their draws are independent.
        sample = sample and sample.subsample(sample_size, options.effective_seed + row_count)
        limited[partition_key] = result._replace(summary=replace(result.summary, leaf_sample=sample))
    return limited
