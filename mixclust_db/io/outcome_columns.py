"""Read an outcome column as numbers, and infer from all of its values whether it is a flag or an amount."""

from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
import pyarrow as pa

from mixclust_db.encoders.base import SourceColumn
from mixclust_db.encoders.flag import STATE_BY_WORD
from mixclust_db.encoders.sample import decode_unclipped_numbers
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, compute_offsets
from mixclust_db.engine.utils.folding import fold_string
from mixclust_db.errors import MixclustError, format_names

type Statistic = Literal["mean", "rate", "mean of totals", "mean of values", "rate of any"]

_NUMBER_BY_WORD = {"": np.nan, **STATE_BY_WORD}
# With fewer objects of several rows, an amount can be constant within each by chance.
MIN_REPEATING_OBJECTS = 5


@dataclass
class OutcomeColumn:
    """An outcome, and what the values read so far say about its kind."""

    source: SourceColumn
    is_total: bool  # Whether the model lists it in `totals`, which makes it an amount.
    has_zero: bool = False
    has_one: bool = False
    has_other_number: bool = False
    words: set[str] = field(default_factory=set)  # The distinct strings, folded.
    repeating_object_count: int = 0  # The objects that have several values.
    varies_within_object: bool = False

    def __post_init__(self) -> None:
        if not (self.source.is_number or self.source.unit == "text"):
            raise MixclustError(
                f"columns names '{self.source.name}', which is {self.source.shown_type}; an outcome must be a number "
                "or a flag, so derive one in a SELECT."
            )

    @property
    def is_flag(self) -> bool:
        """Whether every value is false or true."""
        return not (self.has_other_number or (self.is_total and self.source.is_number))

    @property
    def is_checkbox(self) -> bool:
        """Whether it is a flag that is either true or missing, so that a missing value means false."""
        return self.is_flag and self.has_one and not self.has_zero

    def get_statistic(self, has_objects: bool) -> Statistic:
        """Return what is averaged. An amount that every object repeats in all its rows is an attribute of it."""
        if not has_objects:
            return "rate" if self.is_flag else "mean"
        if self.is_flag:
            return "rate of any"
        is_repeated = not self.varies_within_object and self.repeating_object_count >= MIN_REPEATING_OBJECTS
        return "mean of values" if is_repeated and not self.is_total else "mean of totals"

    def merge(self, other: Self) -> None:
        """Add what `other` has seen in other rows of the same column."""
        self.has_zero |= other.has_zero
        self.has_one |= other.has_one
        self.has_other_number |= other.has_other_number
        self.repeating_object_count += other.repeating_object_count
        self.varies_within_object |= other.varies_within_object
        self._add_words(other.words)

    def read_rows(self, values: pa.Array) -> Float64Array:
        """Return `values` as numbers, with 1 for true and NaN for a missing value."""
        if self.source.is_number or pa.types.is_boolean(values.type):
            numbers = decode_unclipped_numbers(values)
        else:
            encoded = values.cast(pa.string()).dictionary_encode(null_encoding="encode")
            words = [fold_string(text or "") for text in encoded.dictionary.to_pylist()]
            self._add_words(set(words) - {""})
            word_numbers = np.array([_NUMBER_BY_WORD.get(word, 1.0) for word in words], np.float64)
            numbers = word_numbers[np.asarray(encoded.indices)]
        if not self.has_other_number:
            zero_count, one_count = np.count_nonzero(numbers == 0), np.count_nonzero(numbers == 1)
            self.has_zero |= bool(zero_count)
            self.has_one |= bool(one_count)
            self.has_other_number = bool(zero_count + one_count < np.count_nonzero(numbers == numbers))
        return numbers

    def read_objects(self, values: pa.Array, sizes: Int64Array) -> Float64Array:
        """Return (2, n) the total and the maximum of each of n objects, which have `sizes` consecutive `values`."""
        numbers, results = self.read_rows(values), np.full((2, len(sizes)), np.nan)
        if len(numbers):
            starts = compute_offsets(sizes)[:-1][sizes > 0]
            counts = np.add.reduceat(numbers == numbers, starts, dtype=np.int64)
            totals, maxima = np.add.reduceat(np.nan_to_num(numbers), starts), np.fmax.reduceat(numbers, starts)
            results[:, sizes > 0] = np.where(counts > 0, totals, np.nan), maxima
            self.repeating_object_count += int(np.count_nonzero(counts > 1))
            self.varies_within_object |= bool((np.fmin.reduceat(numbers, starts) < maxima).any())
        return results

    def _add_words(self, words: set[str]) -> None:
        """Record `words`. Raises unless all are spellings of false and true, or there is one, as in a checkbox."""
        self.words |= words
        if len(self.words) > 1 and (unknown := sorted(self.words - _NUMBER_BY_WORD.keys())):
            raise MixclustError(
                f"columns names '{self.source.name}', which has text such as {format_names([unknown[0][:40]])}; an "
                "outcome must be a number or a flag, so cast it, or compare it with a value in a SELECT."
            )
