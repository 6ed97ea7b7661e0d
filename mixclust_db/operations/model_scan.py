"""The base class of aggregators that score a source with a stored model, such as those of `profile` and `drift`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import pyarrow as pa

from mixclust_db.engine.model import Models
from mixclust_db.io.batch_reader import BatchReader, Chunks
from mixclust_db.io.batching import Batcher, compute_batch_size
from mixclust_db.io.schema import SourceSchema
from mixclust_db.io.scorer import Scorer, get_used_columns
from mixclust_db.options import Options

# Partitions share a batch, so it grows with their number, up to this factor. Empirical: it trades speed for memory.
MAX_BATCH_SIZE_FACTOR = 8


class ModelScan[Result](ABC):
    """An `Aggregator[Result]` that buffers its rows, and calls `_process_batch` with batches of a fixed size.

    `_row_weight` is the weight column of the fit, if the source has it. With `reads_weights`, the batches of `_scorer`
    carry it.
    """

    # The source columns that it reads besides those of the fit. A remote backend transfers no other column.
    extra_column_names: Sequence[str] = ()

    def __init__(self, models: Models, schema: SourceSchema, options: Options, reads_weights: bool = False) -> None:
        self.models = models
        self._scorer = Scorer(models, schema, options)
        row_weight = models[0].options.row_weight
        self._row_weight = row_weight if row_weight and schema.get(row_weight) else None
        if reads_weights and self._row_weight:
            self._scorer.reader = BatchReader(models[0].schema, schema, get_used_columns(models), self._row_weight)
        width = models[0].schema.n_dimensions + len(schema.columns)
        batch_size = compute_batch_size(width) * min(len(models), MAX_BATCH_SIZE_FACTOR)
        self._batcher = Batcher(self._process_batch, batch_size, batch_size)

    def update(self, batch: pa.StructArray) -> None:
        self._batcher.add(batch)

    def merge(self, other: Self) -> None:
        self._batcher.flush()
        other._batcher.flush()
        self._merge_statistics(other)

    def finalize(self) -> Result:
        self._batcher.flush()
        return self._build_result()

    def __getstate__(self) -> dict[str, Any]:
        self._batcher.flush()  # A worker sends statistics, not its buffered rows.
        return self.__dict__

    @abstractmethod
    def _process_batch(self, chunks: Chunks) -> None:
        """Add the rows of `chunks` to the statistics."""

    @abstractmethod
    def _merge_statistics(self, other: Self) -> None:
        """Add the statistics of `other`. Neither aggregator has buffered rows."""

    @abstractmethod
    def _build_result(self) -> Result:
        """Return the result from the statistics of all rows."""
