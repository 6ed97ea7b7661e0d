"""Building the vocabulary of frequent categories during a scan, in bounded memory."""

from collections.abc import Mapping

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, HashArray, Int32Array, Int64Array
from mixclust_db.engine.utils.jit import kernel

# All are empirical. They trade the resolution of high-cardinality columns against the size of each CF and scan time.
MIN_CATEGORY_SHARE = 0.0005  # A column with more values than slots keeps only those with this share of its rows.
TOTAL_SLOTS, MIN_SLOTS_PER_COLUMN, MAX_SLOTS_PER_COLUMN = 2048, 32, 255
CANDIDATES_PER_SLOT = 8  # Values outside the vocabulary are counted too, so that they can enter it later.


def compute_slots_per_column(n_columns: int) -> int:
    """Return the maximum number of known values of each of `n_columns` categorical columns."""
    return min(max(TOTAL_SLOTS // max(n_columns, 1), MIN_SLOTS_PER_COLUMN), MAX_SLOTS_PER_COLUMN)


def select_most_common(counts: Mapping[str, float], max_values: int) -> tuple[str, ...]:
    """Return at most `max_values` keys of `counts`, by descending count and then alphabetically."""
    return tuple(sorted(counts, key=lambda value: (-counts[value], value))[:max_values])


class FrequentValueCounter:
    """Counts the frequent values of c categorical columns, so that a value that appears late can still get a slot.

    Attributes:
        vocabulary: The most frequent values so far. It is replaced, not mutated, when they change.
        singleton_counts: (c,) the number of rows whose value was unknown and occurred once in its batch.
    """

    def __init__(self, n_columns: int) -> None:
        self.vocabulary = Vocabulary(((),) * n_columns)
        self.singleton_counts = np.zeros(n_columns)
        self._max_values = compute_slots_per_column(n_columns)
        self._slot_counts = np.zeros(self.vocabulary.size)
        self._candidate_counts: list[dict[str, float]] = [{} for _ in range(n_columns)]
        self._has_overflowed = [False] * n_columns

    def add_batch(self, rows: RowBatch) -> Int32Array:
        """Count `rows`, update `vocabulary`, and return the rows' slots (c, n) in the updated vocabulary."""
        slots = self.vocabulary.lookup_slots(rows.category_hashes)
        batch_counts = np.zeros(self.vocabulary.size)
        if slots.size:
            _count_slots(slots.ravel(), batch_counts)
        self._slot_counts += batch_counts
        rare_slots = self.vocabulary.rare_slots
        columns_with_unknown_values = np.flatnonzero(batch_counts[rare_slots])
        if not len(columns_with_unknown_values):
            return slots
        values = list(self.vocabulary.values)
        for column in columns_with_unknown_values.tolist():
            is_unknown = slots[column] == rare_slots[column]
            values[column] = self._select_values(column, self._count_unknown_values(rows, column, is_unknown))
        if tuple(values) == self.vocabulary.values:
            return slots
        for column in range(len(values)):
            self._copy_slot_counts(column)
        self._set_vocabulary(tuple(values))
        return self.vocabulary.lookup_slots(rows.category_hashes)

    def merge(self, other: FrequentValueCounter) -> None:
        """Add the counts of `other`, which counted other rows of the same columns, and update `vocabulary`."""
        for column, counts in enumerate(self._candidate_counts):
            self._copy_slot_counts(column)
            other._copy_slot_counts(column)
            other_counts = other._candidate_counts[column]
            # A value that both counters have seen is no singleton.
            shared_count = sum(count == 1 and value in counts for value, count in other_counts.items())
            self.singleton_counts[column] += max(other.singleton_counts[column] - shared_count, 0)
            self._has_overflowed[column] |= other._has_overflowed[column]
            for value, count in other_counts.items():
                counts[value] = counts.get(value, 0) + count
        self._set_vocabulary(self.vocabulary.values)
        self._set_vocabulary(tuple(self._select_values(column, {}) for column in range(len(self._candidate_counts))))

    def _set_vocabulary(self, values: tuple[tuple[str, ...], ...]) -> None:
        """Replace `vocabulary` by `values`, and take the count of each slot from the candidates."""
        self.vocabulary = Vocabulary(values)
        self._slot_counts = np.zeros(self.vocabulary.size)
        self._slot_counts[self.vocabulary.known_slots] = [
            counts[value]
            for counts, known_values in zip(self._candidate_counts, values, strict=True)
            for value in known_values
        ]

    def _count_unknown_values(self, rows: RowBatch, column: int, is_unknown: BoolArray) -> dict[str, float]:
        """Return the counts of the values of `column` where `is_unknown`; after an overflow, only of frequent ones."""
        unknown_count = int(np.count_nonzero(is_unknown))
        buckets = np.zeros(2 << unknown_count.bit_length(), np.int32)
        first_rows, counts = np.empty((2, unknown_count), np.int64)
        distinct_count = _count_hashes(rows.category_hashes[column], is_unknown, buckets, first_rows, counts)
        first_rows, counts = first_rows[:distinct_count], counts[:distinct_count]
        self.singleton_counts[column] += np.count_nonzero(counts == 1)
        self._has_overflowed[column] |= distinct_count + len(self.vocabulary.values[column]) > self._max_values
        if self._has_overflowed[column]:
            is_frequent = counts >= max(2, MIN_CATEGORY_SHARE * len(rows))
            first_rows, counts = first_rows[is_frequent], counts[is_frequent]
        if not len(counts):
            return {}
        assert rows.lookup_categories is not None
        return dict(zip(rows.lookup_categories(column, first_rows), counts.tolist(), strict=True))

    def _select_values(self, column: int, new_counts: Mapping[str, float]) -> tuple[str, ...]:
        """Add `new_counts` to the candidates of `column`, and return the values that should have a slot."""
        known_values, counts = self.vocabulary.values[column], self._candidate_counts[column]
        for value, count in new_counts.items():
            counts[value] = counts.get(value, 0) + count
        self._copy_slot_counts(column)
        # Hysteresis: double the counts of known values, so that near-ties do not change the vocabulary on every batch.
        priorities = counts | {value: 2 * counts[value] for value in known_values}
        candidates = select_most_common(priorities, CANDIDATES_PER_SLOT * self._max_values)
        self._candidate_counts[column] = {value: counts[value] for value in candidates}
        selected = candidates[: self._max_values]
        return known_values if set(selected) == set(known_values) else selected

    def _copy_slot_counts(self, column: int) -> None:
        """Copy the counts of the known values of `column` to its candidates."""
        start, known_values = self.vocabulary.offsets[column], self.vocabulary.values[column]
        counts = self._slot_counts[start : start + len(known_values)]
        self._candidate_counts[column].update(zip(known_values, counts, strict=True))


@kernel
def _count_slots(slots: Int32Array, counts: Float64Array) -> None:
    """Increment `counts` (V,) for each of `slots` (n,) that is not negative."""
    for slot in slots:
        if slot >= 0:
            counts[np.uint32(slot)] += 1


@kernel
def _count_hashes(
    hashes: HashArray, is_counted: BoolArray, buckets: Int32Array, first_rows: Int64Array, counts: Int64Array
) -> int:
    """Write the first row and the count of each distinct one of `hashes` (n,) that `is_counted`; return their number.

    `buckets` is a hash table of zeros, whose size is a power of 2 above that number. It gets 1-based output indices.
    """
    mask, distinct_count = np.uint64(len(buckets) - 1), 0
    for row in range(len(hashes)):
        if not is_counted[row]:
            continue
        bucket = (hashes[row] >> np.uint64(32)) & mask
        while buckets[bucket] and hashes[first_rows[buckets[bucket] - 1]] != hashes[row]:
            bucket = (bucket + np.uint64(1)) & mask
        if not buckets[bucket]:
            first_rows[distinct_count], counts[distinct_count] = row, 0
            distinct_count += 1
            buckets[bucket] = distinct_count
        counts[buckets[bucket] - 1] += 1
    return distinct_count
