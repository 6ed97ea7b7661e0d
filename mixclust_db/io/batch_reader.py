"""Read Arrow chunks as a `RowBatch`, with each column's encoder.

Columns that need no conversion are decoded together by one kernel call. Only the others call `ColumnEncoder.encode`.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate
from operator import methodcaller
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mixclust_db.encoders.arrow_decoding import (
    FLOAT64,
    FOLDED_STRING,
    MAX_MAGNITUDE,
    STRING,
    FieldFormat,
    RangeCategories,
    cast_to_float64,
    decode_chunks,
    get_numeric_format,
    is_number_type,
    pack_field_formats,
)
from mixclust_db.encoders.base import ArrowInput, SourceColumn, create_type_change_error
from mixclust_db.encoders.categorical import NUMBER_AS_TEXT, is_folded
from mixclust_db.encoders.folding import count_spellings, select_spelling
from mixclust_db.encoders.registry import get_encoder
from mixclust_db.encoders.structs import append_struct_fields
from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.schema import Column, FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, compute_offsets
from mixclust_db.errors import MixclustError
from mixclust_db.io.arrow_utils import get_struct_fields
from mixclust_db.io.schema import SourceSchema

Chunks = Sequence[pa.StructArray]  # Consecutive rows of a source, with one field for each column.
type _StringReader = Callable[[pa.StructArray], pa.Array]

MAX_ROW_WEIGHT = 1e15  # Exclusive. Below it, float64 still counts whole weights exactly.
MIN_POOLED_VALUES = 2**19  # Empirical: for smaller arrays, NumPy's allocator is as fast as Arrow's pool.
MAX_EXAMINED_VALUES = 200  # The values searched for an example in a type error.


class BatchReader:
    """Reads the feature columns of a model from a source, matching columns by name."""

    def __init__(
        self,
        feature_schema: FeatureSchema,
        source_schema: SourceSchema,
        needed: Collection[str] | None = None,
        row_weight: str | None = None,
    ) -> None:
        """Check that the source has the inputs of the features named in `needed` (by default, of all).

        The other features are left uninitialized in the batches. `row_weight` names the column of row weights.
        """
        self.schema = feature_schema
        self._sources = {
            column: source_schema.find_inputs(column)
            for column in (*feature_schema.numeric, *feature_schema.categorical)
            if needed is None or column.name in needed
        }
        self._row_weight = source_schema.find(row_weight, "row_weight names").name if row_weight else None
        self._plan: DecodePlan | None = None
        names = (*feature_schema.input_names, self._row_weight or "")
        self.reads_struct_fields = any(len(source.path) > 1 for source in map(source_schema.get, names) if source)

    def get_decode_plan(self, chunk: pa.StructArray) -> DecodePlan:
        """Return the plan for the Arrow type of the first `chunk`, which all later chunks must share."""
        if self._plan is None:
            self._plan = DecodePlan(chunk.type, self.schema, self._sources, self._row_weight)
        return self._plan

    def read(self, chunks: Chunks) -> RowBatch:
        """Return the features of all rows of `chunks`."""
        if self.reads_struct_fields:
            chunks = [*map(append_struct_fields, chunks)]
        plan = self.get_decode_plan(chunks[0])
        n_rows = sum(map(len, chunks))
        # The row weight is decoded as one more dimension.
        numbers = allocate_from_pool(self.schema.n_dimensions + bool(self._row_weight), n_rows, np.float64)
        category_hashes = allocate_from_pool(len(self.schema.categorical), n_rows, np.uint64)
        extended = [plan.append_converted_fields(chunk) for chunk in chunks] if plan.conversions else chunks
        decode_chunks(extended, plan.fields, plan.factors, numbers, category_hashes)
        for dimensions, encode in plan.numeric_encoders:
            for chunk, start in zip(chunks, accumulate(map(len, chunks), initial=0), strict=False):
                numbers[dimensions, start : start + len(chunk)] = _clip_features(encode(chunk))
        # Without categories the chunks are not retained, so this thread frees them and can reuse their memory.
        lookup_categories = _CategoryLookup(extended if plan.string_readers else (), plan.string_readers, self.schema)
        if self._row_weight:
            _validate_row_weights(numbers[-1], self._row_weight)
            return RowBatch(numbers[:-1], category_hashes, numbers[-1], lookup_categories)
        return RowBatch(numbers, category_hashes, None, lookup_categories)


class PythonColumn(NamedTuple):
    """A column that the kernel cannot decode from its own fields."""

    field_indices: list[int]
    is_categorical: bool
    rows: slice  # In `RowBatch.category_hashes` or `RowBatch.numbers`.


class DecodePlan:
    """How the fields of chunks of one Arrow type become features.

    Attributes:
        fields, factors: The arguments of `decode_buffers`. Field indices past a chunk's own refer to `conversions`.
        entries: The same as the argument of `pack_field_formats`.
        python_columns: The columns that need one of the following two.
        conversions: Functions from a chunk to an array that is appended to it as a field for the kernel.
        numeric_encoders: The dimensions that the kernel does not fill, each with the function that computes them.
        string_readers: By position, the function that returns the strings of each categorical column in a chunk.
    """

    def __init__(
        self,
        arrow_type: pa.StructType,
        feature_schema: FeatureSchema,
        sources_by_column: dict[Column, list[SourceColumn]],
        row_weight: str | None,
    ) -> None:
        self._arrow_type = arrow_type
        self.entries: list[tuple[int, int, FieldFormat]] = []
        self.conversions: list[Callable[[pa.StructArray], pa.Array]] = []
        self.numeric_encoders: list[tuple[slice, Callable[[pa.StructArray], Float64Array]]] = []
        self.string_readers: dict[int, _StringReader] = {}
        self.python_columns: list[PythonColumn] = []
        for column, sources in sources_by_column.items():
            field_indices = [self._find_field_index(source.name) for source in sources]
            function_count = len(self.conversions) + len(self.numeric_encoders)
            self._add_column(column, sources, field_indices, feature_schema)
            if len(self.conversions) + len(self.numeric_encoders) == function_count:
                continue
            if column.role == "categorical":
                position = feature_schema.get_position(column)
                self.python_columns.append(PythonColumn(field_indices, True, slice(position, position + 1)))
            else:
                self.python_columns.append(PythonColumn(field_indices, False, feature_schema.get_slice(column)))
        if row_weight:
            self._add_numeric_field(self._find_field_index(row_weight), feature_schema.n_dimensions)
        self.fields, self.factors = pack_field_formats(self.entries)

    def append_converted_fields(self, chunk: pa.StructArray) -> pa.StructArray:
        """Return `chunk` with the results of `conversions` after its own fields."""
        fields = [*get_struct_fields(chunk), *(convert(chunk) for convert in self.conversions)]
        return pa.StructArray.from_arrays(fields, [""] * len(fields))

    def _add_column(
        self, column: Column, sources: list[SourceColumn], field_indices: list[int], feature_schema: FeatureSchema
    ) -> None:
        encoder = get_encoder(column)
        is_readable = all(map(encoder.can_read, sources))
        is_passthrough = is_readable and encoder.is_passthrough(column, sources[0])
        encode = partial(_encode_chunk if is_readable else _encode_as_missing, column, sources, field_indices)
        # A driver may pass an exact number as a string.
        is_numeric = is_readable and is_number_type(self._arrow_type[field_indices[0]].type)
        if is_numeric and (categories := encoder.get_range_categories(column, sources[0])):
            position = feature_schema.get_position(column)
            self.string_readers[position] = encode
            self._add_numeric_field(field_indices[0], position, categories)
        elif column.role == "categorical":
            position, field_index = feature_schema.get_position(column), field_indices[0]
            if not (is_passthrough and self._arrow_type[field_index].type == pa.string()):
                field_index = self._add_conversion(encode)
            self.string_readers[position] = methodcaller("field", field_index)
            self.entries.append((field_index, position, FieldFormat(FOLDED_STRING if is_folded(column) else STRING)))
        elif is_passthrough:
            self._add_numeric_field(field_indices[0], feature_schema.get_slice(column).start)
        else:
            self.numeric_encoders.append((feature_schema.get_slice(column), encode))

    def _add_numeric_field(self, field_index: int, dimension: int, categories: RangeCategories | None = None) -> None:
        field_format = get_numeric_format(self._arrow_type[field_index].type)
        if field_format is None:
            field_index, field_format = self._add_conversion(partial(_cast_field, field_index)), FieldFormat(FLOAT64)
        self.entries.append((field_index, dimension, field_format._replace(categories=categories)))

    def _add_conversion(self, convert: Callable[[pa.StructArray], pa.Array]) -> int:
        """Return the index of the field that `convert` will append."""
        self.conversions.append(convert)
        return int(self._arrow_type.num_fields + len(self.conversions) - 1)

    def _find_field_index(self, name: str) -> int:
        field_index: int = self._arrow_type.get_field_index(name)
        if field_index < 0:  # The kernel does not check bounds.
            raise MixclustError(f"The column '{name}' was not found among the rows; spell it as the source does.")
        return field_index


def _cast_field(field_index: int, chunk: pa.StructArray) -> pa.Array:
    return cast_to_float64(chunk.field(field_index))


def _encode_chunk(
    column: Column, sources: Sequence[SourceColumn], field_indices: Sequence[int], chunk: pa.StructArray
) -> Float64Array | pa.StringArray:
    """Return the features of `column`, whose `sources` are the fields of `chunk` at `field_indices`."""
    inputs = [ArrowInput(source, chunk.field(index)) for source, index in zip(sources, field_indices, strict=True)]
    return get_encoder(column).encode(column, inputs)


def _encode_as_missing(
    column: Column, sources: Sequence[SourceColumn], field_indices: Sequence[int], chunk: pa.StructArray
) -> Float64Array | pa.StringArray:
    """Return missing features if each source of an unreadable type is entirely NULL in `chunk`, or else raise."""
    for source, index in zip(sources, field_indices, strict=True):
        values = chunk.field(index)
        if values.null_count < len(values) and not get_encoder(column).can_read(source):
            # A value that is not a number shows best why a numeric column was read as text.
            examples = [str(value) for value in values.drop_null()[:MAX_EXAMINED_VALUES].to_pylist()]
            example = next((text for text in examples if not re.fullmatch(NUMBER_AS_TEXT, text)), examples[0])
            raise create_type_change_error(column, source, example)
    if column.role == "categorical":
        return pa.nulls(len(chunk), pa.string())
    return np.full((column.width, len(chunk)), np.nan)


def _clip_features(features: Float64Array) -> Float64Array:
    """Return `features` as the kernel would decode them: clipped to MAX_MAGNITUDE, with NaN for infinity."""
    if np.abs(features).max(initial=0) <= MAX_MAGNITUDE:
        return features
    return np.where(np.isfinite(features), np.clip(features, -MAX_MAGNITUDE, MAX_MAGNITUDE), np.nan)


def allocate_from_pool[Scalar: (np.float64, np.uint64)](
    n_features: int, n_rows: int, dtype: type[Scalar]
) -> NDArray[Scalar]:
    """Return an uninitialized (n_features, n_rows) array.

    A large one comes from Arrow's memory pool, which reuses a freed batch's pages where NumPy would fault in new ones.
    """
    size = n_features * n_rows
    buffer = pa.allocate_buffer(8 * size) if size >= MIN_POOLED_VALUES else None
    return np.ndarray((n_features, n_rows), dtype, buffer)


def _validate_row_weights(weights: Float64Array, column_name: str) -> None:
    invalid_weights = weights[~((weights >= 0) & (weights < MAX_ROW_WEIGHT))]
    if len(invalid_weights):
        raise create_weight_error(column_name, invalid_weights[0])


def create_weight_error(column_name: str, weight: float) -> MixclustError:
    """Return the error for an invalid `weight` in the `row_weight` column."""
    shown = "NULL or not finite" if np.isnan(weight) else f"{weight:g}"
    return MixclustError(
        f"row_weight must be a number that is not negative and below 1e15, but '{column_name}' is {shown} in some row; "
        "filter such rows out or coalesce them."
    )


class _CategoryLookup:
    """The `CategoryLookup` of one batch. A folded category is returned in its most frequent spelling there."""

    def __init__(self, chunks: Chunks, string_readers: dict[int, _StringReader], feature_schema: FeatureSchema) -> None:
        self._chunks, self._string_readers, self._feature_schema = chunks, string_readers, feature_schema
        self._spellings: dict[int, dict[str, Counter[str]]] = {}

    def __call__(self, position: int, rows: Int64Array) -> list[str]:
        """Return the strings of the categorical column at `position`, in `rows` counted across the chunks."""
        chunks, read_strings = self._chunks, self._string_readers[position]
        offsets = compute_offsets([len(chunk) for chunk in chunks])
        chunk_indices = np.searchsorted(offsets, rows, side="right") - 1
        locations = zip(chunk_indices.tolist(), (rows - offsets[chunk_indices]).tolist(), strict=True)
        strings_by_chunk = {index: read_strings(chunks[index]) for index in set(chunk_indices.tolist())}
        strings = [strings_by_chunk[chunk_index][row].as_py() for chunk_index, row in locations]
        if not is_folded(self._feature_schema.categorical[position]):
            return strings
        if position not in self._spellings:
            self._spellings[position] = count_spellings(pa.chunked_array(map(read_strings, chunks)))
        return [select_spelling(text, self._spellings[position]) for text in strings]
