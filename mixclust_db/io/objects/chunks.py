"""Arrow chunks with one row per object, as every backend produces them.

A chunk has the id columns, one list for each other source column, ROW_COUNT_FIELD and SOURCE_SUMMARY_FIELD.
The source rows with a NULL id form one object, whose lists are empty or NULL. The chunks of the DuckDB backend
also have `feature_cache.CACHE_KEY_FIELD`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixclust_db.engine.batches import CategoryLookup
from mixclust_db.engine.objects.object_rows import ObjectRows
from mixclust_db.engine.objects.reference_date import DateHistogram
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.engine.utils.arrays import BoolArray, Int64Array, compute_offsets
from mixclust_db.io.arrow_utils import build_list_array
from mixclust_db.io.batch_reader import BatchReader, Chunks
from mixclust_db.io.schema import SourceSchema

ROW_COUNT_FIELD = "_mixclust_rows"
SOURCE_SUMMARY_FIELD = "_mixclust_source_summary"


class SourceSummary(NamedTuple):
    """Statistics of the whole source, which every chunk contains."""

    n_objects: int
    row_count: int  # Of the rows with an id.
    dates: dict[str, DateHistogram]  # By lower-case column name.
    today: float  # In seconds since 1970.

    @staticmethod
    def from_chunk(chunk: pa.StructArray) -> SourceSummary:
        """Parse the SOURCE_SUMMARY_FIELD of a non-empty `chunk`."""
        n_objects, row_count, dates, today = json.loads(chunk.field(SOURCE_SUMMARY_FIELD)[0].as_py())
        histograms = {name: DateHistogram(dict(last), dict(first), count) for name, last, first, count in dates}
        return SourceSummary(n_objects, row_count, histograms, today)

    def to_json(self) -> str:
        """Return the string that `build_summary_field` takes."""
        dates = [
            (name, [*histogram.last_days.items()], [*histogram.first_days.items()], histogram.object_count)
            for name, histogram in self.dates.items()
        ]
        return json.dumps([self.n_objects, self.row_count, dates, self.today])

    def get_histogram(self, column_name: str) -> DateHistogram:
        """Return the histogram of a date column, which is empty if the source lacks the column."""
        return self.dates.get(column_name.lower(), DateHistogram())


def build_summary_field(summary_json: str, length: int) -> pa.Array:
    """Return the SOURCE_SUMMARY_FIELD for `length` objects, as a dictionary array that stores the string once."""
    return pa.DictionaryArray.from_arrays(np.zeros(length, np.int8), pa.array([summary_json]))


def build_object_chunk(columns: Mapping[str, pa.Array], row_counts: pa.Array, summary_json: str) -> pa.StructArray:
    """Return a chunk from `columns` (the ids, and then the lists), each object's row count and a serialized summary."""
    summaries = build_summary_field(summary_json, len(row_counts))
    return pa.StructArray.from_arrays(
        [*columns.values(), row_counts, summaries], [*columns, ROW_COUNT_FIELD, SOURCE_SUMMARY_FIELD]
    )


def is_object_chunk(chunk: pa.StructArray) -> bool:
    """Return whether the rows of `chunk` are objects."""
    return bool(chunk.type.get_field_index(ROW_COUNT_FIELD) >= 0)


def count_values(chunk: pa.StructArray) -> Int64Array:
    """Estimate the number of values in all lists of each object."""
    return get_object_sizes(chunk) * max(1, int(chunk.type.get_field_index(ROW_COUNT_FIELD)) - 1)


def get_object_sizes(chunk: pa.StructArray) -> Int64Array:
    """Return the length of each object's lists, which is 0 for the object of NULL ids."""
    sizes: Int64Array = chunk.field(ROW_COUNT_FIELD).to_numpy()
    ids = chunk.field(0)
    return sizes * ids.is_valid().to_numpy(zero_copy_only=False) if ids.null_count else sizes


def concatenate_object_sizes(chunks: Chunks) -> Int64Array:
    """Return `get_object_sizes` for the objects of all `chunks`."""
    return np.concatenate([get_object_sizes(chunk) for chunk in chunks])


def flatten_objects(chunks: Chunks, names: Sequence[str]) -> Chunks:
    """Return the source rows of the objects in `chunks`, with the columns `names`."""
    return [pa.StructArray.from_arrays([_flatten_column(chunk, name) for name in names], names) for chunk in chunks]


def _flatten_column(chunk: pa.StructArray, name: str) -> pa.Array:
    """Return the value of each source row in the column `name`, which may be an id."""
    values = chunk.field(name)
    if pa.types.is_list(values.type):
        return _flatten_lists(values)
    return values.take(np.repeat(np.arange(len(chunk)), get_object_sizes(chunk)))


def filter_object_rows(chunk: pa.StructArray, is_kept: BoolArray, kept_sizes: Int64Array) -> pa.StructArray:
    """Return the objects of `chunk` with only the source rows marked in `is_kept`, and without those that have none.

    `kept_sizes` is the number of marked rows of each object.
    """
    row_indices, object_indices = pa.array(np.flatnonzero(is_kept)), pa.array(np.flatnonzero(kept_sizes))
    sizes = kept_sizes[kept_sizes > 0]
    fields = {}
    for name in chunk.type.names[: chunk.type.get_field_index(ROW_COUNT_FIELD)]:
        if pa.types.is_list((field := chunk.field(name)).type):
            fields[name] = build_list_array(pc.take(_flatten_lists(field), row_indices, boundscheck=False), sizes)
        else:
            fields[name] = field.take(object_indices)
    fields |= {ROW_COUNT_FIELD: sizes, SOURCE_SUMMARY_FIELD: chunk.field(SOURCE_SUMMARY_FIELD)[: len(sizes)]}
    return pa.StructArray.from_arrays([*fields.values()], [*fields])


def _flatten_lists(lists: pa.ListArray) -> pa.Array:
    """Return `lists.flatten()` as a slice. That is much faster, and valid because NULL lists have length 0 here."""
    offsets = np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1, 4 * lists.offset)
    return lists.values.slice(offsets[0], offsets[-1] - offsets[0])


class ObjectRowReader:
    """Reads the columns of `schema` from the source rows of objects."""

    def __init__(self, schema: FeatureSchema, source_schema: SourceSchema) -> None:
        self.schema = schema
        self._batch_reader = BatchReader(schema, source_schema)
        self._names = [source_schema.find(name, "The model needs").name for name in schema.input_names]

    def read(self, chunks: Chunks) -> tuple[ObjectRows, CategoryLookup]:
        """Return the rows of the objects in `chunks`, and the function that looks up their category strings."""
        rows = self._batch_reader.read(flatten_objects(chunks, self._names))
        assert rows.lookup_categories is not None
        offsets = compute_offsets(concatenate_object_sizes(chunks))
        # If the schema has no column, the empty arrays do not have the right row count yet.
        numbers = rows.numbers.reshape(len(rows.numbers), offsets[-1])
        category_hashes = rows.category_hashes.reshape(len(rows.category_hashes), offsets[-1])
        return ObjectRows(numbers, category_hashes, offsets), rows.lookup_categories
