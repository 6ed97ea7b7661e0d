"""Group rows by object id, in one pass over a source and in bounded memory.

Rows arrive in any order and from any thread. Each run of rows is sorted into buckets by a hash of the id. At the end,
adjacent buckets form segments that fit in the CPU cache, and each segment is sorted by id. That is twice as fast as
DuckDB's `list` aggregate, which also cannot spill to disk.

An id column arrives as the macro `_key` passes it: as BIGINT, or as a struct of its string `text` and, if DuckDB
compares it in another form (by a collation, for example), that form `plain`.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixclust_db.backends.duckdb.objects.spill_buffer import BufferEntry, SpillBuffer
from mixclust_db.backends.duckdb.objects.store import ObjectStore, Segment, build_identities
from mixclust_db.encoders.registry import is_supported_type
from mixclust_db.encoders.structs import append_struct_fields
from mixclust_db.engine.objects.reference_date import DateHistogram
from mixclust_db.engine.schema import SECONDS_PER_DAY, Column, FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array, HashArray, Int32Array, Int64Array
from mixclust_db.engine.utils.hashing import hash_utf8_buffer, update_hashes
from mixclust_db.engine.utils.sorting import compute_counting_order, label_hashes
from mixclust_db.engine.utils.threads import map_in_parallel
from mixclust_db.errors import MixclustError
from mixclust_db.io.arrow_utils import build_list_array, get_struct_fields
from mixclust_db.io.batch_reader import BatchReader, Chunks
from mixclust_db.io.objects.chunks import ROW_COUNT_FIELD, SourceSummary
from mixclust_db.io.permutation import permute_rows
from mixclust_db.io.schema import SourceSchema

BUCKET_BITS = 8
N_BUCKETS = 2**BUCKET_BITS
NULL_BUCKET = N_BUCKETS  # An additional bucket for the rows without an id.
RUN_BYTES = SEGMENT_BYTES = 2**23  # Empirical: they trade CPU cache misses against the overhead of each call.


class Clock(NamedTuple):
    """DuckDB's current time and date, in seconds since 1970."""

    now: float
    today: float


class _Run(NamedTuple):
    """Rows that have an id, sorted by bucket."""

    rows: BufferEntry
    bucket_offsets: Int64Array  # (N_BUCKETS + 1,)
    bytes_per_row: float


class ObjectGrouper:
    """Collects chunks of rows from several threads, and groups them into an `ObjectStore`."""

    def __init__(self, id_names: list[str], schema: SourceSchema, buffer: SpillBuffer, clock: Clock) -> None:
        """Prepare to group the rows of `schema` by the columns `id_names`, keeping them in `buffer`.

        Raises:
            MixclustError: If the source has no column that SQL would resolve a name in `id_names` to.
        """
        for name in id_names:
            source_name = schema.find(name, "object_id names").name
            if source_name.encode().lower() != name.encode().lower():  # SQL ignores the case of ASCII letters only.
                raise MixclustError(
                    f"object_id names '{name}', but the source spells it '{source_name}'; use that spelling."
                )
        self._id_names, self._schema, self._buffer, self._clock = id_names, schema, buffer, clock
        self._unsupported_names = {column.name for column in schema.columns_and_fields if not is_supported_type(column)}
        self._lock = threading.Lock()
        self._pending_chunks: list[pa.StructArray] = []
        self._pending_bytes = self._n_without_id = 0
        self._runs: list[_Run] = []
        self._date_histograms: dict[str, DateHistogram] = {}
        self._row_type = pa.struct([])

    def update(self, chunk: pa.StructArray) -> None:
        """Add a chunk of rows, whose first fields are the ids."""
        if self._unsupported_names:
            chunk = self._mask_unsupported_columns(append_struct_fields(chunk))
        with self._lock:
            self._pending_chunks.append(chunk)
            self._pending_bytes += chunk.nbytes
            if self._pending_bytes < RUN_BYTES:
                return
            chunks, self._pending_chunks, self._pending_bytes = self._pending_chunks, [], 0
        self._add_run(chunks)

    def finalize(self) -> ObjectStore:
        """Return the objects of all added rows. The rows without an id form the last object."""
        if self._pending_chunks:
            self._add_run(self._pending_chunks)
        segments = self._build_segments() if self._runs else []
        summary = SourceSummary(
            n_objects=sum(segment.size for segment in segments),
            row_count=sum(int(run.bucket_offsets[-1]) for run in self._runs),
            dates=self._date_histograms,
            today=self._clock.today,
        )
        if self._n_without_id:
            null_ids = [pa.nulls(1, pa.string())] * len(self._id_names)
            no_values = pa.nulls(0, self._row_type).flatten()[len(self._id_names) :]
            segments.append(self._store_segment(null_ids, no_values, np.array([0]), np.array([self._n_without_id])))
        # The feature cache may use the memory that the runs now release.
        cache_bytes = sum(run.rows.get_total_buffer_size() for run in self._runs if isinstance(run.rows, pa.Array))
        return ObjectStore(segments, self._buffer, summary, cache_bytes)

    def _mask_unsupported_columns(self, chunk: pa.StructArray) -> pa.StructArray:
        """Replace the values of types that cannot be clustered, such as BLOB. Readers only count their NULLs."""
        fields = [
            pc.if_else(field.is_valid(), "…", None) if name in self._unsupported_names else field
            for name, field in zip(chunk.type.names, get_struct_fields(chunk), strict=True)
        ]
        return pa.StructArray.from_arrays(fields, chunk.type.names)

    def _add_run(self, chunks: Chunks) -> None:
        """Sort the rows of `chunks` by bucket, and store those that have an id."""
        names, n_ids = chunks[0].type.names, len(self._id_names)
        names = [*names[:n_ids], *(name for name in names[n_ids:] if not name.startswith("_mixclust_"))]
        columns = _iter_columns(chunks, names)
        id_columns = list(islice(columns, n_ids))
        keys = [_to_comparison_keys(column) for column in id_columns]
        buckets = (_hash_keys(keys) >> np.uint64(64 - BUCKET_BITS)).astype(np.int32)
        for key in keys:
            if key.null_count:
                buckets[key.is_null().to_numpy(zero_copy_only=False)] = NULL_BUCKET
        order, offsets = compute_counting_order(buckets, N_BUCKETS + 1)
        rows = pa.StructArray.from_arrays(permute_rows(chain(id_columns, columns), order), names)[
            : offsets[NULL_BUCKET]
        ]
        self._runs.append(_Run(self._buffer.store_rows(rows), offsets[:-1], rows.nbytes / max(len(rows), 1)))
        with self._lock:
            self._row_type = rows.type
            self._n_without_id += len(buckets) - len(rows)

    def _build_segments(self) -> list[Segment]:
        """Split the buckets into ranges of about SEGMENT_BYTES, and group the rows of each range."""
        byte_offsets = np.sum([run.bucket_offsets * run.bytes_per_row for run in self._runs], axis=0)
        boundaries = [0, *np.flatnonzero(np.diff(byte_offsets[:-1] // SEGMENT_BYTES)) + 1, N_BUCKETS]
        ranges = [(start, stop) for start, stop in pairwise(boundaries) if byte_offsets[stop] > byte_offsets[start]]

        def group_buckets(bucket_range: tuple[int, int]) -> Segment:
            chunks = [self._buffer.read_rows(run.rows, *run.bucket_offsets[[*bucket_range]]) for run in self._runs]
            return self._group_rows(chunks)

        return map_in_parallel(group_buckets, ranges, SEGMENT_BYTES)

    def _group_rows(self, chunks: Chunks) -> Segment:
        """Group the rows of `chunks` into objects, ordered by the hashes of their ids."""
        columns = _iter_columns(chunks, self._row_type.names)
        id_columns = list(islice(columns, len(self._id_names)))
        keys = [_to_comparison_keys(column) for column in id_columns]
        labels, example_rows = _label_keys(keys)
        by_hash = np.argsort(_hash_keys([key.take(example_rows) for key in keys]))
        object_indices = np.argsort(by_hash).astype(np.int32).take(labels)
        order, offsets = compute_counting_order(object_indices, len(example_rows))
        id_strings = [_to_id_strings(column.take(example_rows[by_hash])) for column in id_columns]
        values = permute_rows(columns, order)
        self._update_date_histograms(values, offsets)
        return self._store_segment(id_strings, values, np.diff(offsets), np.diff(offsets))

    def _update_date_histograms(self, values: list[pa.Array], offsets: Int64Array) -> None:
        """Count objects by their first and last day. Object i has the rows `offsets[i]:offsets[i + 1]` of `values`."""
        names = self._row_type.names[len(self._id_names) :]
        sources = [source for source in map(self._schema.get, names) if source and source.is_date]
        if not sources:
            return
        dates = FeatureSchema(tuple(Column(source.name, source.sql_type, "numeric", source.unit) for source in sources))
        numbers = BatchReader(dates, self._schema).read([pa.StructArray.from_arrays(values, names)]).numbers
        for column, seconds in zip(dates.columns, numbers, strict=True):
            first, last = np.fmin.reduceat(seconds, offsets[:-1]), np.fmax.reduceat(seconds, offsets[:-1])
            object_count, now = int(np.count_nonzero(first == first)), self._clock.now
            if (last > now).any():  # Skip future dates.
                first[first > now] = np.nan
                last = np.fmax.reduceat(np.where(seconds <= now, seconds, np.nan), offsets[:-1])
            last_days, first_days = _count_by_day(last), _count_by_day(first)
            with self._lock:
                previous = self._date_histograms.get(column.name.lower(), DateHistogram())
                last_days.update(previous.last_days)
                first_days.update(previous.first_days)
                object_count += previous.object_count
                self._date_histograms[column.name.lower()] = DateHistogram(last_days, first_days, object_count)

    def _store_segment(
        self, id_strings: list[pa.Array], values: list[pa.Array], list_sizes: Int64Array, row_counts: Int64Array
    ) -> Segment:
        """Store objects, given their ids and the columns `values` of their rows in the same order."""
        names = [*self._id_names, *self._row_type.names[len(id_strings) :], ROW_COUNT_FIELD]
        lists = [build_list_array(column, list_sizes) for column in values]
        objects = pa.StructArray.from_arrays([*id_strings, *lists, row_counts], names)
        return Segment(
            objects=self._buffer.store_rows(objects),
            identities=self._buffer.store_rows(build_identities(id_strings, row_counts)),
            size=len(objects),
        )


def _count_by_day(seconds: Float64Array) -> Counter[int]:
    """Count the values of `seconds` other than NaN by their day."""
    days, counts = np.unique(np.floor(seconds[seconds == seconds] / SECONDS_PER_DAY), return_counts=True)
    return Counter(dict(zip(map(int, days.tolist()), counts.tolist(), strict=True)))


def _iter_columns(chunks: Chunks, names: list[str]) -> Iterator[pa.Array]:
    """Yield the columns `names`, each concatenated on demand so that it is in the CPU cache for random access."""
    # `flatten` would abort on a union, but `_mask_unsupported_columns` has replaced those.
    columns = dict(zip(chunks[0].type.names, pa.chunked_array(chunks).flatten(), strict=True))
    return (columns[name].combine_chunks() if len(chunks) > 1 else columns[name].chunk(0) for name in names)


def _to_comparison_keys(ids: pa.Array) -> pa.Array:
    """Return integers or strings that are equal where DuckDB considers `ids` equal, and NULL where an id is."""
    if not pa.types.is_struct(ids.type):
        return ids
    text, plain = ids.field("text"), ids.field("plain")
    return (text if plain.null_count == len(plain) else pc.coalesce(plain, text)).cast(pa.string())


def _to_id_strings(ids: pa.Array) -> pa.Array:
    """Return strings that DuckDB casts back to `ids`."""
    return (ids.field("text") if pa.types.is_struct(ids.type) else ids).cast(pa.string())


def _hash_keys(keys: Sequence[pa.Array]) -> HashArray:
    """Hash each row of the columns `keys`. The hash of a row with a NULL is undefined."""
    hashes = np.zeros(len(keys[0]), np.uint64)
    for key in keys:
        if pa.types.is_string(key.type):
            _, offset_buffer, data_buffer = key.buffers()
            offsets = np.frombuffer(offset_buffer, np.int32, len(key) + 1, 4 * key.offset).copy()
            words = np.empty(len(key), np.uint64)
            hash_utf8_buffer(data_buffer.address, offsets, words)
        else:
            words = np.frombuffer(key.buffers()[1], np.uint64, len(key), 8 * key.offset)
        update_hashes(hashes, words)
    return hashes


def _label_keys(keys: Sequence[pa.Array]) -> tuple[Int32Array, Int32Array]:
    """Return a label for each row, equal for rows with equal `keys`, and an example row for each label."""
    # The hash of one integer is a bijection, so labelling integer codes one column at a time has no collisions.
    codes = [key.dictionary_encode().indices.cast(pa.int64()) if pa.types.is_string(key.type) else key for key in keys]
    labels, example_rows = label_hashes(_hash_keys(codes[:1]))
    for column in codes[1:]:
        label_pairs = labels.astype(np.int64) << 32 | label_hashes(_hash_keys([column]))[0]
        labels, example_rows = label_hashes(_hash_keys([pa.array(label_pairs)]))
    return labels, example_rows
