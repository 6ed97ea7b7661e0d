"""Write the strings of `reasons` directly into Arrow buffers.

Arrow's string kernels would make about twenty passes over a batch, and casting doubles alone costs as much as scoring.
In the shapes below there are n rows and r reasons.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mixclust_db.engine.explain.reasons import RankedReasons
from mixclust_db.engine.utils.arrays import Float64Array, Int32Array, Int64Array
from mixclust_db.engine.utils.jit import inline_kernel, kernel

MIN_SENTENCE_STRENGTH = 0.1  # A weaker reason is in the list but, unless it is the first, not in the sentence.
MAX_FIXED_DECIMALS = 6  # With more, a small number is shorter with an exponent.
_MAX_SCALED_VALUE = 1e15  # A float64 has 15 reliable digits.
_MAX_NUMBER_LENGTH = 17  # 15 digits, a sign and a point.
# The kinds of value. A kind of 0 or more is a number with that many decimals.
CATEGORY, PREFORMATTED = -1, -2
_SPACE, _COMMA, _MINUS, _POINT, _ZERO = b" ,-.0"

type ByteArray = NDArray[np.uint8]


class Strings(NamedTuple):
    """The buffers of an Arrow string array."""

    offsets: Int32Array
    data: ByteArray

    @staticmethod
    def allocate(count: int, byte_count: int) -> Strings:
        return Strings(np.zeros(count + 1, np.int32), np.empty(byte_count, np.uint8))

    @staticmethod
    def from_texts(texts: Sequence[str] | pa.Array) -> Strings:
        """Return a copy of `texts`, a list or an unsliced Arrow array."""
        _, offsets, data = (texts if isinstance(texts, pa.Array) else pa.array(texts, pa.string())).buffers()
        return Strings(np.frombuffer(offsets, np.int32, len(texts) + 1).copy(), np.frombuffer(data, np.uint8).copy())

    def to_arrow(self) -> pa.Array:
        return pa.Array.from_buffers(pa.string(), len(self.offsets) - 1, [None, *map(pa.py_buffer, self)])


class ReasonList(NamedTuple):
    """The reasons of a batch, by row and then by rank."""

    offsets: Int32Array  # (n + 1,)
    row_indices: Int64Array  # (r,)
    attribute_indices: Int64Array  # (r,)
    strengths: Float64Array  # (r,)
    kinds: Int64Array  # (r,)
    values: Int64Array  # (r,) a number times 10 ** decimals, a category's slot, or the index of a preformatted string
    suffix_indices: Int64Array  # (r,) the string that follows the value in the sentence, or -1


def list_reasons(ranked: RankedReasons, numbers: Float64Array, slots: Int32Array, sources: Int64Array) -> ReasonList:
    """Flatten `ranked`, and look up the value of each reason.

    Args:
        ranked: The reasons of n rows.
        numbers: (d, n) their numbers.
        slots: (c, n) the vocabulary slots of their categories.
        sources: (n_attributes, 2) the kind of each attribute, and its index in `numbers` or `slots`.

    Returns:
        The reasons. The preformatted values, and the suffixes of outliers, are each numbered consecutively from 0.
    """
    size = ranked.strengths.size
    row_indices, attribute_indices, *others = np.empty((5, size), np.int64)
    offsets = np.zeros(len(ranked.labels) + 1, np.int32)
    reasons = ReasonList(offsets, row_indices, attribute_indices, np.empty(size), *others)
    _fill_reason_list(ranked, numbers, slots, sources, reasons)
    return ReasonList._make([offsets, *(array[: offsets[-1]] for array in reasons[1:])])


def write_strings(
    reasons: ReasonList, opening_indices: Int64Array, tables: tuple[Strings, Strings, Strings, Strings, Strings]
) -> list[pa.Array]:
    """Return the (r,) attribute names, the (r,) values and the (n,) sentences.

    `tables` holds the openings of sentences, the attribute names, the categories, the preformatted values and the
    suffixes. `opening_indices` (n,) selects each row's opening.
    """
    byte_counts = np.zeros(3, np.int64)
    _count_bytes(reasons, opening_indices, tables, byte_counts)
    counts = (len(reasons.values), len(reasons.values), len(opening_indices))
    names, values, sentences = map(Strings.allocate, counts, byte_counts.tolist(), strict=True)
    _fill_strings(reasons, opening_indices, tables, names, values, sentences)
    return [names.to_arrow(), values.to_arrow(), sentences.to_arrow()]


@kernel
def _fill_reason_list(
    ranked: RankedReasons, numbers: Float64Array, slots: Int32Array, sources: Int64Array, reasons: ReasonList
) -> None:
    """Fill `reasons`, which has capacity for every rank. See `list_reasons`."""
    _, is_outlier, ranked_attributes, ranked_strengths = ranked
    offsets, row_indices, attribute_indices, strengths, kinds, values, suffix_indices = reasons
    count = preformatted_count = suffix_count = 0
    for row in range(len(is_outlier)):
        for rank in range(ranked_strengths.shape[1]):
            if not ranked_strengths[row, rank] > 0:
                break
            attribute = ranked_attributes[row, rank]
            kind, index = sources[attribute, 0], sources[attribute, 1]
            scaled = np.rint(numbers[index, row] * 10**kind) if kind >= 0 else np.inf
            if kind == CATEGORY:
                values[count] = slots[index, row]
            elif abs(scaled) < _MAX_SCALED_VALUE:
                values[count] = int(scaled)
            else:
                kind, values[count] = PREFORMATTED, preformatted_count
                preformatted_count += 1
            row_indices[count], attribute_indices[count], kinds[count] = row, attribute, kind
            strengths[count], suffix_indices[count] = ranked_strengths[row, rank], -1
            if is_outlier[row]:
                suffix_indices[count] = suffix_count
                suffix_count += 1
            count += 1
        offsets[row + 1] = count


@kernel
def _count_bytes(
    reasons: ReasonList, opening_indices: Int64Array, tables: tuple[Strings, ...], byte_counts: Int64Array
) -> None:
    """Fill `byte_counts` (3,) with upper bounds on the sizes of the three results of `write_strings`."""
    (openings, _), (names, _), (categories, _), (preformatted, _), (suffixes, _) = tables
    _, _, attribute_indices, _, kinds, values, _ = reasons
    name_size, value_size, sentence_size = 0, np.int64(preformatted[-1]), np.int64(suffixes[-1])
    for index in range(len(values)):
        name_size += names[attribute_indices[index] + 1] - names[attribute_indices[index]]
        if kinds[index] == CATEGORY:
            value_size += categories[values[index] + 1] - categories[values[index]]
    for row in range(len(opening_indices)):
        sentence_size += openings[opening_indices[row] + 1] - openings[opening_indices[row]]
    value_size += _MAX_NUMBER_LENGTH * len(values)
    byte_counts[0], byte_counts[1] = name_size, value_size
    byte_counts[2] = sentence_size + name_size + value_size + 3 * len(values)  # Each reason has three separators.


@kernel
def _fill_strings(
    reasons: ReasonList,
    opening_indices: Int64Array,
    tables: tuple[Strings, ...],
    names: Strings,
    values: Strings,
    sentences: Strings,
) -> None:
    """Fill the results of `write_strings`."""
    offsets, _, attribute_indices, strengths, kinds, codes, suffix_indices = reasons
    openings, attribute_names, categories, preformatted, suffixes = tables
    name_offsets, name_data = names
    value_offsets, value_data = values
    sentence_offsets, sentence_data = sentences
    for index in range(len(codes)):
        name_offsets[index + 1] = _copy_string(
            attribute_names, attribute_indices[index], name_data, name_offsets[index]
        )
    for index in range(len(codes)):
        if kinds[index] >= 0:
            value_offsets[index + 1] = _write_decimal(codes[index], kinds[index], value_data, value_offsets[index])
        elif kinds[index] == CATEGORY:
            value_offsets[index + 1] = _copy_string(categories, codes[index], value_data, value_offsets[index])
        else:
            value_offsets[index + 1] = _copy_string(preformatted, codes[index], value_data, value_offsets[index])
    for row in range(len(opening_indices)):
        end = _copy_string(openings, opening_indices[row], sentence_data, sentence_offsets[row])
        for index in range(offsets[row], offsets[row + 1]):
            if index > offsets[row]:
                if strengths[index] < MIN_SENTENCE_STRENGTH:
                    break
                sentence_data[end], sentence_data[end + 1] = _COMMA, _SPACE
                end += 2
            end = _copy_string(names, index, sentence_data, end)
            sentence_data[end] = _SPACE
            end = _copy_string(values, index, sentence_data, end + 1)
            if suffix_indices[index] >= 0:
                end = _copy_string(suffixes, suffix_indices[index], sentence_data, end)
        sentence_offsets[row + 1] = end


@inline_kernel
def _copy_string(strings: Strings, index: int, target: ByteArray, start: int) -> int:
    """Copy the string `index` to `target` at `start`, and return the position after it."""
    offsets, data = strings
    first, length = offsets[index], offsets[index + 1] - offsets[index]
    for position in range(length):
        target[np.uint64(start + position)] = data[np.uint64(first + position)]  # Unsigned indices need no wraparound.
    return start + int(length)


@inline_kernel
def _write_decimal(scaled: int, decimals: int, target: ByteArray, start: int) -> int:
    """Write `scaled` / 10 ** `decimals` without trailing zeros to `target` at `start`. Return the position after it."""
    target[start] = _MINUS
    magnitude, ten = np.uint64(abs(scaled)), np.uint64(10)
    while decimals and not magnitude % ten:
        magnitude, decimals = magnitude // ten, decimals - 1
    digit_count, limit = 1, ten
    while limit <= magnitude:
        digit_count, limit = digit_count + 1, limit * ten
    digit_count = max(digit_count, decimals + 1)
    end = position = start + int(scaled < 0) + digit_count + int(decimals > 0)
    for digit in range(digit_count):
        position -= 1
        if digit and digit == decimals:
            target[position] = _POINT
            position -= 1
        target[np.uint64(position)] = magnitude % ten + np.uint64(_ZERO)
        magnitude //= ten
    return end
