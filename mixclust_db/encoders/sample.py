"""The rows from which a fit infers its encoders, and the summaries that rule out most kinds of column cheaply."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mixclust_db.encoders.arrow_decoding import decode_numbers
from mixclust_db.encoders.string_counts import StringCounts
from mixclust_db.engine.cftree.builder import choose_max_sorted_rows
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT
from mixclust_db.engine.schema import Column
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int64Array
from mixclust_db.options import EncoderSpec, Options

# Empirical sizes of the parts of a `ValueSample`, which trade the cost of screening against that of a full check.
HEAD_ROW_COUNT, PROBE_SLICE_COUNT, PROBE_SLICE_SIZE = 16, 4, 512
MAX_BLOCK_VALUES = 2**17  # 1 MB, so that the columns that are summarised together stay in the CPU's cache.
TAIL_SHARE = 0.001  # Empirical: at each end of a column, this share of the values may be stray ones.


class NumberSummary(NamedTuple):
    """What the sorted values of a column in `ValueSample.probe` show."""

    distinct_count: int
    min_magnitude: float  # Of the values other than 0, or infinity if there are none.
    max_magnitude: float
    repeats_in_tail: bool  # Whether two adjacent values within TAIL_SHARE of an end are equal as float32 rounds them.


@dataclass(frozen=True)
class ValueSample:
    """The first batch of a fit. With `object_id`, it holds the rows inside the first objects."""

    chunks: Sequence[pa.StructArray]
    options: Options
    object_indices: Int64Array | None = None  # With `object_id`: the object that each row belongs to.
    _string_counts: dict[str, StringCounts] = field(default_factory=dict)

    @cached_property
    def row_count(self) -> int:
        return sum(map(len, self.chunks))

    @property
    def is_complete(self) -> bool:
        """Whether the sample is small enough to be the whole source, so that its row order must not matter."""
        return self.row_count <= choose_max_sorted_rows(self.options)

    @cached_property
    def probe(self) -> ValueSample:
        """The sample itself if it is complete, or else a few evenly spaced slices of its rows."""
        if self.is_complete:
            return ValueSample(self.chunks, self.options)
        starts = np.linspace(0, self.row_count - PROBE_SLICE_SIZE, PROBE_SLICE_COUNT).astype(int).tolist()
        slices = [chunk for start in starts for chunk in self._rows.slice(start, PROBE_SLICE_SIZE).chunks]
        return ValueSample(slices, self.options)

    @cached_property
    def _rows(self) -> pa.ChunkedArray:
        return pa.chunked_array(self.chunks)

    @cached_property
    def _values_by_name(self) -> dict[str, pa.ChunkedArray]:
        return {}  # Filled on demand, because `flatten` aborts the process on a UNION column.

    def get_values(self, name: str) -> pa.ChunkedArray:
        """Return the values of the source column `name`, which must not be an ignored one."""
        if name not in self._values_by_name:
            self._values_by_name[name] = pa.chunked_array([chunk.field(name) for chunk in self.chunks])
        return self._values_by_name[name]

    def get_numbers(self, name: str) -> Float64Array:
        """Return the numbers or seconds of the source column `name`, with NaN where they are missing."""
        return decode_unclipped_numbers(self.get_values(name))

    def has_few_objects(self, is_selected: BoolArray) -> bool:
        """Return whether the rows `is_selected` belong to too few objects for a model to store their value."""
        return self.object_indices is not None and len(np.unique(self.object_indices[is_selected])) < MIN_ROW_COUNT

    def get_head(self, name: str) -> set[object]:
        """Return the distinct values of the first rows. They may rule out a kind, but never decide for one."""
        return {*self.get_values(name)[:HEAD_ROW_COUNT].to_pylist()} - {None}

    def count_strings(self, name: str) -> StringCounts:
        """Return the distinct strings of the source column `name`."""
        if name not in self._string_counts:
            self._string_counts[name] = StringCounts.from_strings(self.get_values(name))
        return self._string_counts[name]

    def summarize_numbers(self, name: str) -> NumberSummary | None:
        """Return the summary of the source column `name`, or None unless it holds integers or floats."""
        return self._number_summaries.get(name)

    @cached_property
    def _number_summaries(self) -> dict[str, NumberSummary]:
        probe = self.probe
        summaries: dict[str, NumberSummary] = {}
        if not probe.row_count:
            return {}
        names = [item.name for item in self._rows.type if _is_primitive_number(item.type)]
        for block in batched(names, 1 + MAX_BLOCK_VALUES // probe.row_count, strict=False):
            summaries |= dict(zip(block, _summarize_rows(np.array([*map(probe.get_numbers, block)])), strict=True))
        return summaries

    def is_plain_number(self, column: Column) -> bool:
        """Return whether `column` is one number that may become a category, which a column in `totals` may not."""
        if column.role != "numeric" or not column.is_number:
            return False
        return column.name.lower() not in map(str.lower, self.options.totals)

    @cached_property
    def _declared_encoders(self) -> dict[str, EncoderSpec]:
        return self.options.declared_encoders

    def get_declaration(self, column: Column) -> EncoderSpec | None:
        """Return the encoder that the options declare for `column`, or None."""
        return self._declared_encoders.get(column.name.lower())

    def is_inferable(self, column: Column) -> bool:
        """Return whether `column` is used, and neither an option nor an earlier encoder has decided its kind."""
        is_undecided = column.role != "ignored" and column.encoder is None
        return is_undecided and not (self._declared_encoders and self.get_declaration(column))


def decode_unclipped_numbers(values: pa.Array | pa.ChunkedArray) -> Float64Array:
    """Return what `decode_numbers` does, but with the numbers beyond MAX_MAGNITUDE as they are."""
    if not _is_primitive_number(values.type):
        return decode_numbers(values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values)
    numbers = np.asarray(values.to_numpy(zero_copy_only=False), np.float64)
    is_infinite = np.isinf(numbers)
    return np.where(is_infinite, np.nan, numbers) if is_infinite.any() else numbers


def _is_primitive_number(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(arrow_type) or pa.types.is_integer(arrow_type))


def _summarize_rows(numbers: Float64Array) -> list[NumberSummary]:
    """Return the summary of each row of `numbers` (n_columns, n_values), which is sorted in place."""
    numbers.sort()
    last_indices = np.count_nonzero(numbers == numbers, axis=1, keepdims=True) - 1
    distinct_counts = np.count_nonzero(numbers[:, 1:] > numbers[:, :-1], axis=1) + (last_indices[:, 0] >= 0)
    steps = np.arange(int(TAIL_SHARE * numbers.shape[1]) + 2)
    tails = np.take_along_axis(numbers, np.hstack([steps.clip(0, last_indices), (last_indices - steps).clip(0)]), 1)
    repeats = np.isclose(tails[:, 1:] / 2, tails[:, :-1] / 2, rtol=1e-6, atol=0).any(axis=1)
    magnitudes = np.abs(numbers)
    min_magnitudes = np.min(magnitudes, axis=1, where=magnitudes > 0, initial=np.inf)
    max_magnitudes = np.fmax.reduce(np.abs(tails), axis=1, initial=0)
    fields = (distinct_counts, min_magnitudes, max_magnitudes, repeats)
    return [*map(NumberSummary, *(values.tolist() for values in fields), strict=True)]
