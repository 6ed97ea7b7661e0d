"""Detecting from their values the columns that carry no information: empty, constant, key and duplicate columns.

Shapes use d for the numeric dimensions, c for the categorical columns, m for the leaf entries and V for the slots.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.summary import ScanSummary
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.schema import ColumnReason
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int64Array, divide_or_zero, sum_runs
from mixclust_db.engine.utils.jit import kernel

KEY_REASONS = (ColumnReason.MOSTLY_UNIQUE, ColumnReason.HIGH_CARDINALITY)
CONSTANT_TOLERANCE = 4e-16  # The standard deviation, relative to the mean, that float64 rounding explains.

# The thresholds below are empirical. They trade undetected keys and duplicates against ignoring real features.
FEW_ROWS = 20  # Below this many rows, values are unique or consecutive by chance.
MAX_COUNTER_SPACING = 1.25  # The mean step between the values of a row counter. It allows for 20% of deleted rows.
MIN_KEY_UNIQUENESS = 0.5  # A categorical column is a key if more than this share of its values occur only once,
MAX_RARE_SHARE = 0.9  # or if more than this share of its values are outside the vocabulary.
MIN_DUPLICATE_SAMPLE_SIZE = 8  # Among fewer distinct rows, columns are equal by chance.
DUPLICATE_TOLERANCE = 0.02  # The RMS difference of two z-scored columns that rounding, such as to cents, explains.


class ColumnSelection(NamedTuple):
    """Which dimensions and categorical columns are usable, and why the others are not."""

    reasons: dict[str, str]  # Why a column is ignored, by name.
    is_informative: BoolArray  # (d + c,) it varies and is not a key
    is_constant_or_empty: BoolArray  # (d + c,) in the rows so far; later rows may change that


def select_columns(summary: ScanSummary) -> ColumnSelection:
    """Classify each dimension and categorical column of `summary` as informative, constant, empty or a key."""
    schema, vocabulary, overall = summary.schema, summary.vocabulary, summary.overall
    n_dimensions, counts = schema.n_dimensions, overall.counts[0]
    non_null_counts = summary.n_rows - summary.null_counts
    non_null_weight = np.concatenate([overall.non_null_weight[0], sum_runs(counts, vocabulary.offsets)])
    rare_share = divide_or_zero(counts[vocabulary.rare_slots], non_null_weight[n_dimensions:])

    has_one_number = np.sqrt(overall.variance[0]) <= CONSTANT_TOLERANCE * np.abs(overall.mean[0])
    has_one_category = (sum_runs((counts > 0) * 1.0, vocabulary.offsets) == 1) & (rare_share == 0)
    is_constant_or_empty = np.concatenate([has_one_number, has_one_category]) | (non_null_weight == 0)

    is_forced = np.append(schema.expand_to_dimensions("is_forced"), [column.is_forced for column in schema.categorical])
    is_counter = _detect_row_counters(summary, non_null_counts[:n_dimensions])
    is_unique = detect_unique_columns(summary.uniqueness[n_dimensions:], non_null_counts[n_dimensions:])
    is_key = np.concatenate([is_counter, is_unique | (rare_share > MAX_RARE_SHARE)])
    is_key &= ~is_constant_or_empty & (is_forced == 0)
    if (is_key | is_constant_or_empty).all():
        # If no column would remain, keep the counters. Among few rows, keep the categorical keys too.
        is_key[: len(is_key) if summary.n_rows < FEW_ROWS else n_dimensions] = False

    reasons: dict[str, str] = {}
    slices = [*map(schema.get_slice, schema.numeric), *(slice(j, j + 1) for j in range(n_dimensions, len(is_key)))]
    constant_flags, key_flags = is_constant_or_empty.tolist(), is_key.tolist()  # Short lists slice faster than arrays.
    for column, indices in zip((*schema.numeric, *schema.categorical), slices, strict=True):
        if all(constant_flags[indices]):
            was_cleared = summary.min_row_count > 1 and non_null_counts[indices].any()  # By the privacy policy.
            empty_reason = ColumnReason.FEW_VALUES if was_cleared else ColumnReason.EMPTY
            reasons[column.name] = ColumnReason.CONSTANT if non_null_weight[indices].any() else empty_reason
        elif not any(key_flags[indices]):
            continue
        elif indices.start < n_dimensions:
            reasons[column.name] = ColumnReason.ROW_COUNTER
        elif is_unique[indices.start - n_dimensions]:
            reasons[column.name] = ColumnReason.MOSTLY_UNIQUE
        else:
            reasons[column.name] = ColumnReason.HIGH_CARDINALITY
    return ColumnSelection(reasons, ~is_constant_or_empty & ~is_key, is_constant_or_empty)


def detect_unique_columns(uniqueness: Float64Array, value_counts: Float64Array) -> BoolArray:
    """Return which categorical columns are keys, given the share of their `value_counts` values that occur once."""
    return (uniqueness > MIN_KEY_UNIQUENESS) & (value_counts > 2)


def _detect_row_counters(summary: ScanSummary, non_null_counts: Float64Array) -> BoolArray:
    """Return (d,) which dimensions hold distinct integers about as dense as 1..n, whose variance is n² / 12."""
    is_distinct: BoolArray = summary.uniqueness[: len(non_null_counts)] == 1
    is_dense: BoolArray = summary.overall.variance[0] <= (MAX_COUNTER_SPACING * non_null_counts) ** 2 / 12
    return is_distinct & is_dense & (non_null_counts >= FEW_ROWS)


def find_duplicate_dimensions(z: Float64Array, candidates: Int64Array) -> Int64Array:
    """Return (d,) the first of the `candidates` that each dimension equals up to its sign, or else its own index.

    `z` (m, d) holds the z-scored means of the leaf entries.
    """
    originals = np.arange(z.shape[1])
    if len(z) >= MIN_DUPLICATE_SAMPLE_SIZE:
        originals[candidates] = candidates[match_dimensions(z[:, candidates], DUPLICATE_TOLERANCE)]
    return originals


def match_dimensions(z: Float64Array, tolerance: float) -> Int64Array:
    """Return (d,) the first dimension of `z` (m, d) that each equals, up to its sign and a relative RMS `tolerance`."""
    columns, originals = np.ascontiguousarray(z.T), np.arange(z.shape[1])
    if len(columns) > 1:
        _match_columns(columns, tolerance**2 * np.einsum("ji,ji->j", columns, columns), originals)
    return originals


@kernel
def _match_columns(columns: Float64Array, tolerance_sq: Float64Array, originals: Int64Array) -> None:
    """Set `originals` (d,) for each of `columns` (d, m) that is within `tolerance_sq` (d,) of ± an earlier one."""
    for j in range(len(columns)):
        for earlier in range(j):
            if originals[earlier] != earlier:
                continue
            difference_sq = sum_sq = 0.0
            for i in range(columns.shape[1]):
                difference_sq += (columns[j, i] - columns[earlier, i]) ** 2
                sum_sq += (columns[j, i] + columns[earlier, i]) ** 2
                if difference_sq > tolerance_sq[j] and sum_sq > tolerance_sq[j]:
                    break
            if difference_sq < tolerance_sq[j] or sum_sq < tolerance_sq[j]:
                originals[j] = earlier
                break


def find_duplicate_categorical(counts: Float64Array, vocabulary: Vocabulary, candidates: Int64Array) -> Int64Array:
    """Return (c,) the first of the `candidates` that each column equals up to renaming values, or else its own index.

    `counts` (m, V) holds the category counts of the leaf entries.
    """
    originals = np.arange(len(vocabulary.values))
    if len(counts) < MIN_DUPLICATE_SAMPLE_SIZE or len(candidates) < 2:
        return originals
    # Two categories have the same random projection if they have the same count in every entry.
    projection = _get_random_vector(1 << len(counts).bit_length())[: len(counts)]
    fingerprints = np.einsum("i,iv->v", projection, counts)
    column_by_signature: dict[bytes, int] = {}
    for j in candidates:
        signature = np.sort(fingerprints[vocabulary.offsets[j] : vocabulary.offsets[j + 1]]).astype(np.float32)
        originals[j] = column_by_signature.setdefault(signature[signature > 0].tobytes(), j)
    return originals


@cache
def _get_random_vector(size: int) -> Float64Array:
    return np.random.default_rng(0).random(size)
