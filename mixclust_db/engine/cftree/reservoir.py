"""A uniform sample of a stream of rows, in bounded memory."""

from collections.abc import Callable

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array

MAX_BUFFERED_BATCHES = 64  # Bounds the overhead of the many tiny batches that a long stream produces.


class ReservoirSampler:
    """Gives each row a uniform random rank, and keeps the rows of lowest rank. It is deterministic for a stream."""

    def __init__(self, size: int, seed: int, shuffled: bool = True) -> None:
        """Keep at most `size` rows. Any prefix of a `shuffled` sample is uniform too, but shuffling costs a sort."""
        self._size, self._shuffled = size, shuffled
        self._random = np.random.default_rng([seed, size])
        self._batches: list[RowBatch] = []
        self._ranks: list[Float64Array] = []
        self._is_reduced = False
        self._threshold = 1.0  # Every row with a lower rank is in the sample.

    def add(self, rows: RowBatch) -> None:
        """Add the next batch of the stream."""
        self.add_lazily(len(rows), rows.take)

    def add_lazily(self, row_count: int, take_rows: Callable[[Int64Array], RowBatch]) -> None:
        """Add the next `row_count` rows of the stream. `take_rows` builds those that are drawn, given their indices."""
        # Drawing only the rows below the threshold makes the cost independent of the length of the stream.
        count = int(self._random.binomial(row_count, self._threshold))
        ranks = self._random.random(count) * self._threshold
        if count > self._size:
            ranks = self._random.permutation(np.partition(ranks, self._size)[: self._size])
            self._threshold = float(ranks.max())
        indices = np.sort(self._random.choice(row_count, len(ranks), replace=False))
        self._batches.append(take_rows(indices).drop_category_lookup())
        self._ranks.append(ranks)
        self._is_reduced = False
        if sum(map(len, self._ranks)) > 2 * self._size or len(self._batches) > MAX_BUFFERED_BATCHES:
            self._reduce_batches()

    def merge(self, other: ReservoirSampler) -> None:
        """Add the stream of `other`, which has the same `size`. The result is a uniform sample of both streams."""
        if not other._batches:
            return
        rows = other.get_sample()
        # Samplers with the same seed draw the same ranks, so draw independent ranks from the same distribution.
        self._batches.append(rows)
        self._ranks.append(self._random.random(len(rows)) * other._threshold)
        self._reduce_batches()

    def get_sample(self) -> RowBatch:
        """Return the sample. At least one batch must have been added."""
        if not self._is_reduced:
            self._reduce_batches()
        return self._batches[0]

    def _reduce_batches(self) -> None:
        """Concatenate the batches, and lower the threshold until at most `size` rows remain."""
        ranks, rows = np.concatenate(self._ranks), RowBatch.concatenate(self._batches)
        if len(ranks) > self._size:
            self._threshold = float(np.partition(ranks, self._size - 1)[self._size - 1])
        if self._shuffled or len(ranks) > self._size:
            indices = np.argsort(ranks)[: self._size] if self._shuffled else np.flatnonzero(ranks <= self._threshold)
            ranks, rows = ranks[indices], rows.take(indices)
        self._batches, self._ranks, self._is_reduced = [rows], [ranks], True
