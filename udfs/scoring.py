"""Score the vectors of a DuckDB chunk in one kernel call, which releases the GIL for the other threads."""

import threading
from typing import Any, Self

import numpy as np
import pyarrow as pa

from mixclust_db.encoders.arrow_decoding import decode_buffers
from mixclust_db.engine.scoring.kernels import score_rows
from mixclust_db.engine.scoring.stacked_model import StackedCostModel, fill_slots
from mixclust_db.engine.utils.arrays import Float64Array, Int32Array, Int64Array
from mixclust_db.engine.utils.jit import kernel
from mixclust_db.io.batch_reader import BatchReader
from mixclust_db.io.batching import DUCKDB_CHUNK_ROWS
from mixclust_db.io.scorer import Scorer
from mixclust_db.io.value_table import ValueTable, look_up_features
from mixclust_db.udfs.vectors import COPIED, RowBuffer, RowLayout, copy_vectors, get_vector_functions, plan_layout

# Beyond either limit, a column has too many distinct values for the `ValueTable` to repay its growth. Empirical.
MAX_TABLE_VALUES, MAX_TABLE_UPDATES = 16_384, 64
_UNKNOWN_VALUE = -2


class VectorScorer:
    """Does the work of a `Scorer` of rows with one cost model. It is thread-safe."""

    def __init__(self, table: ValueTable, layout: RowLayout, model: StackedCostModel, n_dimensions: int) -> None:
        self._table, self._layout = table, layout
        self._arguments: tuple[Any, ...] = (table.fields, table.factors, n_dimensions, table.n_hashes, *model.arrays)
        self._buffers: dict[int, RowBuffer] = {}  # By thread.
        self._lock, self._update_count, self._lacks_value = threading.Lock(), 0, False

    @classmethod
    def from_scorer(cls, scorer: Scorer, vector: int, example: pa.StructArray) -> Self | None:
        """Return a scorer of struct vectors like `vector`, or None if the model or a column needs Python.

        `example` is a chunk of the same scan as the Arrow UDF received it.
        """
        reader, model = scorer.reader, scorer.stacked_model
        if model is None or scorer.partition_columns or not isinstance(reader, BatchReader):
            return None
        if (table := ValueTable.from_reader(reader, example)) is None:
            return None
        layout = plan_layout(vector, example, needed=set(table.fields[:, 0].tolist()))
        return layout and cls(table, layout, model, reader.schema.n_dimensions)

    def score(self, vector: int, ids: Int32Array, details: Float64Array, declined_chunk: pa.StructArray) -> bool:
        """Fill `ids` and `details` as `Scorer` does, or return False if the chunk needs Python.

        `declined_chunk` is the latest one that did. It has the values that the table lacked.
        """
        if self._lacks_value:
            self._update_table(declined_chunk)
        if (buffer := self._buffers.get(thread_id := threading.get_ident())) is None:
            buffer = self._buffers[thread_id] = RowBuffer(self._layout, DUCKDB_CHUNK_ROWS)
        source = (get_vector_functions(), vector, self._layout.fields, buffer.table, self._table.arrays)
        while (status := _copy_and_score(*source, ids, details, *self._arguments)) >= 0:
            if not buffer.grow_strings(status):
                return False
        self._lacks_value |= status == _UNKNOWN_VALUE
        return status == COPIED

    def _update_table(self, chunk: pa.StructArray) -> None:
        with self._lock:
            if self._lacks_value and self._update_count < MAX_TABLE_UPDATES and len(self._table) < MAX_TABLE_VALUES:
                self._update_count += 1
                self._table.add_chunk(chunk)
            self._lacks_value = False


@kernel
def _copy_and_score(
    functions: Int64Array,
    vector: int,
    vector_fields: Int64Array,
    buffers: Int64Array,
    value_table: tuple[Any, ...],
    ids: Int32Array,
    details: Float64Array,
    fields: Int64Array,
    factors: Float64Array,
    n_dimensions: int,
    n_hashes: int,
    lookup: tuple[Any, ...],
    stack: tuple[Any, ...],
    id_by_label: Int32Array,
) -> int:
    """Copy, decode and score the rows of `vector`. The kernels that it calls document the arguments.

    Returns the result of `copy_vectors`, or _UNKNOWN_VALUE.
    """
    runs = np.zeros((1, 3), np.int64)  # One run: model 0, from row 0 to the last row.
    runs[0, 2], start = len(ids), runs[0, 1]
    status = copy_vectors(functions, vector, len(ids), start, vector_fields, buffers)
    if status != COPIED:
        return status
    numbers, hashes = np.empty((n_dimensions, len(ids))), np.empty((n_hashes, len(ids)), np.uint64)
    decode_buffers(buffers, len(ids), fields, factors, start, numbers, hashes)
    if not look_up_features(numbers, hashes, value_table):
        return _UNKNOWN_VALUE
    slots = np.empty((len(lookup[0]), len(ids)), np.int32)
    fill_slots(hashes, runs, lookup, slots)
    score_rows(numbers, slots, stack, runs, ids, details)
    for row in range(len(ids)):
        ids[row] = id_by_label[0, ids[row]]
    return COPIED
