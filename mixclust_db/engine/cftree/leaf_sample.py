"""A sample of the rows in a CF-tree, each with its leaf entry. It shows how a scorer splits the entries."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.utils.arrays import Float64Array, Int32Array, Int64Array

NO_ENTRY = -1  # The entry of a row that has no usable value.
# The standard error of a share is at most 0.5 / sqrt(size), which is 0.39%. Stratification by entry lowers it.
MAX_SAMPLE_SIZE = 16_384
# The size for each partition, and for wide rows. It equals the number of rows that the tree builder buffers for them.
MIN_SAMPLE_SIZE = 8_192
MAX_SAMPLE_VALUES = 2**19  # 4 MB. Empirical: a larger sample slows a wide fit.
MAX_CANDIDATE_RATIO = 1.25  # The threshold is lowered when this many times the sample's size are below it.
MAX_HELD_SAMPLES = 4  # Rows that have left the sample are dropped when all rows are this many times its size.


class LeafSample(NamedTuple):
    """n rows, each weighted by the total weight of the source rows that it represents."""

    rows: RowBatch
    entries: Int64Array  # (n,) the index of each row's leaf entry, or NO_ENTRY
    is_complete: bool  # Whether these are all source rows, with their own weights.
    labels: Int32Array | None = None  # (n,) the cluster index of each row, once Phase 3 has run

    def map_entries(self, mapping: Int64Array) -> LeafSample:
        """Return the sample after each leaf entry i has become part of the entry `mapping[i]`."""
        return self._replace(entries=np.append(mapping, NO_ENTRY)[self.entries])

    def subsample(self, size: int, seed: int) -> LeafSample:
        """Return a sample of at most `size` of these rows."""
        if len(self.rows) <= size:
            return self
        sampler = LeafSampler(size, seed)
        sampler.add_rows(self.rows, self.entries)
        return sampler.get_sample() or self


def choose_sample_size(width: int, is_partitioned: bool) -> int:
    """Return the number of rows of `width` values to sample from a source that is too large to hold."""
    size = MIN_SAMPLE_SIZE if is_partitioned else MAX_SAMPLE_VALUES // max(width, 1)
    return min(max(size, MIN_SAMPLE_SIZE), MAX_SAMPLE_SIZE)


def concatenate_samples(samples: Sequence[LeafSample], entry_counts: Sequence[int]) -> LeafSample:
    """Return the sample of the stacked leaf entries of several trees, which have `entry_counts` entries."""
    offsets = np.cumsum([0, *entry_counts])
    entries = [
        np.where(sample.entries == NO_ENTRY, NO_ENTRY, sample.entries + offset)
        for sample, offset in zip(samples, offsets, strict=False)
    ]
    rows = RowBatch.concatenate([replace(sample.rows, weights=sample.rows.row_weights) for sample in samples])
    return LeafSample(rows, np.concatenate(entries), all(sample.is_complete for sample in samples))


class LeafSampler:
    """Priority sampling (Duffield, Lund and Thorup) of a stream: it keeps the rows of lowest uniform / weight."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self._random = np.random.default_rng([seed, size, 1])
        self._rows: list[RowBatch] = []
        self._entries: list[Int64Array] = []
        self._ranks: list[Float64Array] = []
        self._row_count = 0  # Of those with a rank below the threshold.
        self._threshold = np.inf  # Every row with a lower rank is in the sample.

    def add_rows(self, rows: RowBatch, entries: Int64Array | Int32Array, skip_negative: bool = False) -> None:
        """Offer `rows`, which joined `entries` (n,). With `skip_negative`, rows with a negative entry are ignored."""
        if rows.weights is None and self._threshold < 1:
            # Drawing only the rows below the threshold makes the cost independent of the length of the stream.
            count = self._random.binomial(len(rows), self._threshold)
            indices = np.sort(self._random.choice(len(rows), count, replace=False, shuffle=False))
            ranks = self._random.random(count) * self._threshold
        else:
            ranks = self._random.random(len(rows)) / rows.row_weights
            indices = np.flatnonzero(ranks <= self._threshold)
            ranks = ranks[indices]
        if skip_negative:
            is_absorbed = entries[indices] >= 0
            indices, ranks = indices[is_absorbed], ranks[is_absorbed]
        if not len(indices):
            return
        self._ranks.append(ranks)
        self._row_count += len(ranks)
        self._lower_threshold(MAX_CANDIDATE_RATIO * self.size)
        is_kept = ranks < self._threshold
        if not is_kept.all():
            indices, self._ranks[-1] = indices[is_kept], ranks[is_kept]
        self._rows.append((rows if len(indices) == len(rows) else rows.take(indices)).drop_category_lookup())
        self._entries.append(entries[indices].astype(np.int64))
        if sum(map(len, self._ranks)) > MAX_HELD_SAMPLES * self.size:
            self._reduce_batches()

    def _lower_threshold(self, max_row_count: float) -> None:
        """If more than `max_row_count` ranks are below the threshold, lower it so that `size` are."""
        if self._row_count > max_row_count:
            ranks = np.concatenate(self._ranks)
            self._threshold, self._row_count = float(np.partition(ranks, self.size)[self.size]), self.size

    def map_entries(self, mapping: Int64Array) -> None:
        """Record that each leaf entry i has become part of the entry `mapping[i]`."""
        lookup = np.append(mapping, NO_ENTRY)
        self._entries = [lookup[entries] for entries in self._entries]

    def get_sample(self) -> LeafSample | None:
        """Return the sample with unbiased weights, or None if no row was offered."""
        if not self._rows:
            return None
        self._reduce_batches()
        rows, is_complete = self._rows[0], bool(self._threshold == np.inf)
        if not is_complete:
            rows = replace(rows, weights=np.maximum(rows.row_weights, 1 / self._threshold))
        return LeafSample(rows, self._entries[0], is_complete)

    def _reduce_batches(self) -> None:
        """Concatenate the batches, without the rows that are not in the sample."""
        self._lower_threshold(self.size)
        masks = [ranks < self._threshold for ranks in self._ranks]
        batches = [
            batch if mask.all() else batch.take(np.flatnonzero(mask))
            for batch, mask in zip(self._rows, masks, strict=True)
        ]
        is_kept = np.concatenate(masks)
        self._rows = [RowBatch.concatenate(batches)]
        self._entries, self._ranks = [np.concatenate(self._entries)[is_kept]], [np.concatenate(self._ranks)[is_kept]]
