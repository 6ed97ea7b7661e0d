"""Simulating the rows of a stored model, which holds only the moments and category counts of its leaf entries.

The draws of an entry have its moments and its counts. A CF has no covariances, so the columns vary together within an
entry as they do between neighbouring entries. That keeps duplicate columns equal, and needs no further stored value.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.leaf_sample import LeafSample, choose_sample_size
from mixclust_db.engine.cftree.levels import split_until_fit
from mixclust_db.engine.cftree.rebuild import CFTreeParameters, to_float32
from mixclust_db.engine.cftree.summary import ScanSummary
from mixclust_db.engine.methods.base import NO_CLUSTER
from mixclust_db.engine.model import Model
from mixclust_db.engine.preprocessing.scaler import FeatureScaler, apply_asinh_to_cf
from mixclust_db.engine.utils.arrays import Float64Array, Int32Array, Int64Array, compute_offsets, divide_or_zero
from mixclust_db.engine.utils.hashing import hash_strings
from mixclust_db.engine.utils.jit import inline_kernel, kernel
from mixclust_db.options import Options

RARE_HASH = 1  # A category hash that is valid (odd) and belongs to no known value.
# The constants below are empirical, and trade time against the noise of the simulation.
MAX_DRAWS_PER_ROW = 8
RAKING_ITERATIONS, RAKING_TOLERANCE = 30, 5e-4
NEIGHBOURHOOD_SIZE = 8  # The residual of an entry is its difference from the mean of up to this many neighbours.
RESIDUALS_PER_DRAW = 8  # A random combination of so many residuals is nearly normal.
BLOCK_SIZE = 32  # Each block of up to this many draws of an entry has the entry's moments.
_TIE_BREAK_SCALE = 1e-9  # Relative to the deviation of the residuals.


class _Noise(NamedTuple):
    """The random numbers for n draws, which all columns share."""

    entries: Int64Array  # (n, RESIDUALS_PER_DRAW) whose residuals a draw combines
    coefficients: Float64Array  # (n, RESIDUALS_PER_DRAW)
    uniforms: Float64Array  # (2n,)


def attach_simulated_sample(model: Model) -> ScanSummary:
    """Return the summary of a stored model with a simulated sample that reproduces the model's own sizes."""
    summary = model.summary
    sample = simulate_sample(summary, model.scaler, model.options)
    # After a refinement pass over other rows, the cluster sizes no longer add up to the leaf entries.
    has_matching_sizes = math.isclose(model.clusters.n.sum(), summary.overall.n[0], rel_tol=1e-3)
    if has_matching_sizes and not model.options.method_spec.needs_object_rows:
        labels = model.assign_labels(sample.rows)
        labels, weights = np.maximum(labels, 0), sample.rows.row_weights * (labels != NO_CLUSTER)
        # Raking: scale the weights to the known totals of the clusters and of the entries in turn.
        for _ in range(RAKING_ITERATIONS):
            for groups, totals in ((labels, model.clusters.n), (sample.entries, summary.leaves.n)):
                weights *= divide_or_zero(totals, np.bincount(groups, weights, len(totals)))[groups]
            if (
                np.abs(np.bincount(labels, weights, model.k) - model.clusters.n).sum()
                < RAKING_TOLERANCE * weights.sum()
            ):
                break
        sample = sample._replace(rows=replace(sample.rows, weights=weights))
    return replace(summary, leaf_sample=sample)


def simulate_sample(summary: ScanSummary, scaler: FeatureScaler, options: Options, size: int = 0) -> LeafSample:
    """Return about `size` weighted rows that are drawn from the leaf entries of `summary`. It takes no seed.

    By default there is one draw for each source row, within the size of a scan's sample, or as many as a tree holds.
    """
    leaves, vocabulary, row_counts = summary.leaves, summary.vocabulary, summary.row_counts.n
    if not size:
        max_leaves = CFTreeParameters.from_options(options, summary.schema).max_leaves
        size = min(
            choose_sample_size(summary.schema.width, bool(options.partition_by)), max(max_leaves, summary.n_rows)
        )
    draws_per_row = size / summary.n_rows if size < summary.n_rows else min(size // summary.n_rows, MAX_DRAWS_PER_ROW)
    draw_counts = np.rint(draws_per_row * (summary.n_rows - summary.n_unlabelled) * leaves.n / leaves.n.sum())
    draw_counts = np.maximum(draw_counts, np.where(row_counts == 1, 1, 2)).astype(np.int64)  # One draw has no variance.
    entries, random = np.repeat(np.arange(leaves.size), draw_counts), np.random.default_rng(0)
    shape = (len(entries), RESIDUALS_PER_DRAW)
    noise = _Noise(random.integers(leaves.size, size=shape), random.standard_normal(shape), random.random(2 * shape[0]))

    transformed = apply_asinh_to_cf(leaves, scaler.median, scaler.asinh_scale)
    scaled = scaler.transform_cf(leaves)
    nodes = split_until_fit(to_float32(scaled.centres), NEIGHBOURHOOD_SIZE)
    neighbours = transformed.sum_by_group(nodes, int(nodes.max()) + 1).take(nodes)
    # Long residuals are shortened to the median, or one neighbourhood that spans a gap would decide the correlations.
    distances = np.linalg.norm(scaled.centres - scaled.sum_by_group(nodes, int(nodes.max()) + 1).centres[nodes], axis=1)
    gains = divide_or_zero(np.ones(leaves.size), np.maximum(distances, np.median(distances)))[:, None]
    residuals = _standardize_residuals(gains * (transformed.mean - neighbours.mean) * (leaves.non_null_weight > 0))

    # Each dimension has one state, which is to have a value, and each categorical column has one for each slot.
    d, blocks = summary.schema.n_dimensions, _split_into_blocks(draw_counts)
    shares, neighbour_shares = (
        np.hstack([cf.non_null_weight, cf.counts]) / cf.n[:, None] for cf in (leaves, neighbours)
    )
    states = np.full((d + len(vocabulary.values), len(entries)), -1, np.int32)
    offsets = np.append(np.arange(d), d + vocabulary.offsets)
    state_residuals = _standardize_residuals(gains * (shares - neighbour_shares))
    _draw_states(np.ascontiguousarray(shares.T), state_residuals, offsets, blocks, entries, noise, states)
    numbers, slots = np.empty((d, len(entries))), np.maximum(states[d:] - d, -1)
    _draw_numbers(transformed, residuals, states, blocks, entries, noise, numbers)

    slot_hashes = np.append(np.full(vocabulary.size, RARE_HASH, np.uint64), np.uint64(0))
    slot_hashes[vocabulary.known_slots] = hash_strings([value for values in vocabulary.values for value in values])
    numbers = _convert_to_source_units(numbers, summary, scaler, entries)
    return LeafSample(RowBatch(numbers, slot_hashes[slots], (leaves.n / draw_counts)[entries]), entries, False)


def _standardize_residuals(residuals: Float64Array) -> Float64Array:
    """Return (D, m) the columns of `residuals` (m, D) with a mean square of 1, or as zeros."""
    return np.ascontiguousarray(divide_or_zero(residuals, np.sqrt((residuals**2).mean(axis=0))).T)


def _split_into_blocks(draw_counts: Int64Array) -> Int64Array:
    """Return the offsets of blocks of nearly equal size, at most BLOCK_SIZE, within each entry's `draw_counts` (m,)."""
    block_counts = -(-draw_counts // BLOCK_SIZE)
    entries = np.repeat(np.arange(len(draw_counts)), block_counts)
    ranks = np.arange(len(entries)) - compute_offsets(block_counts)[entries]
    return compute_offsets((draw_counts[entries] + ranks) // block_counts[entries])


def _convert_to_source_units(
    numbers: Float64Array, summary: ScanSummary, scaler: FeatureScaler, entries: Int64Array
) -> Float64Array:
    """Invert the transform of `numbers` (d, n), and apply each column's resolution and the bounds that rows share."""
    leaves, quantiles, heavy = summary.leaves, summary.quantiles, np.flatnonzero(scaler.asinh_scale)
    numbers[heavy] = scaler.asinh_scale[heavy, None] * np.sinh(numbers[heavy])
    numbers += scaler.median[:, None]
    np.rint(numbers, out=numbers, where=(quantiles == np.rint(quantiles)).all(axis=1, keepdims=True))
    means = leaves.mean.T[:, entries]
    low = np.where(quantiles[:, :1] == quantiles[:, 1:2], quantiles[:, :1], -np.inf)
    high = np.where(quantiles[:, -1:] == quantiles[:, -2:-1], quantiles[:, -1:], np.inf)
    # An entry without variance, or with a mean beyond a bound, contradicts the quantiles and takes precedence.
    np.clip(numbers, np.where(means < low, -np.inf, low), np.where(means > high, np.inf, high), out=numbers)
    return np.where((leaves.deviation_sq == 0).T[:, entries] & ~np.isnan(numbers), means, numbers)


@inline_kernel
def _compute_noise_offset(residuals: Float64Array, n: int) -> int:
    """Return an offset below `n` that selects a state's uniforms by its `residuals` (m,), so that duplicates agree."""
    fingerprint = 0.0
    for i in range(len(residuals)):
        fingerprint += residuals[i] * (i + math.pi)
    return int(math.exp(5) * abs(fingerprint)) % n


@inline_kernel
def _compute_score(residuals: Float64Array, noise: _Noise, draw: int, offset: int) -> float:
    """Return the combination of `residuals` (m,) for `draw`. `offset`, below n, selects its tie-break."""
    score = _TIE_BREAK_SCALE * noise.uniforms[draw + offset]
    for term in range(RESIDUALS_PER_DRAW):
        score += noise.coefficients[draw, term] * residuals[noise.entries[draw, term]]
    return float(score)


@kernel
def _draw_numbers(
    leaves: CF,
    residuals: Float64Array,
    states: Int32Array,
    blocks: Int64Array,
    entries: Int64Array,
    noise: _Noise,
    numbers: Float64Array,
) -> None:
    """Fill `numbers` (d, n), with NaN where `states` is -1, so that each of `blocks` has the moments of its entry.

    `residuals` is (d, m), and `entries` (n,).
    """
    for j in range(len(numbers)):
        values, offset = numbers[j], j * BLOCK_SIZE % len(entries)
        for block in range(len(blocks) - 1):
            i, count, mean, deviation_sq = entries[blocks[block]], 0, 0.0, 0.0
            for draw in range(blocks[block], blocks[block + 1]):
                values[draw] = np.nan
                if states[j, draw] >= 0:
                    values[draw] = _compute_score(residuals[j], noise, draw, offset)
                    count, difference = count + 1, values[draw] - mean
                    mean += difference / count
                    deviation_sq += difference * (values[draw] - mean)
            gain = 0.0
            if deviation_sq > 0:
                gain = math.sqrt(leaves.deviation_sq[i, j] / leaves.non_null_weight[i, j]) * math.sqrt(
                    count / deviation_sq
                )
            for draw in range(blocks[block], blocks[block + 1]):
                values[draw] = leaves.mean[i, j] + gain * (values[draw] - mean)


@kernel
def _draw_states(
    shares: Float64Array,
    residuals: Float64Array,
    offsets: Int64Array,
    blocks: Int64Array,
    entries: Int64Array,
    noise: _Noise,
    states: Int32Array,
) -> None:
    """Give each of S states to its entry's share of each of `blocks`: to the free draws with the highest scores.

    `shares` and `residuals` are (S, m), and `entries` is (n,). Column j of `states` (columns, n), which starts as -1,
    has the states `offsets[j]:offsets[j + 1]`.
    """
    scores, remainders = np.empty(BLOCK_SIZE), np.empty(len(blocks) - 1)
    for j in range(len(states)):
        for state in range(offsets[j], offsets[j + 1]):
            offset = _compute_noise_offset(residuals[state], len(entries))
            for block in range(len(blocks) - 1):
                start, size = blocks[block], blocks[block + 1] - blocks[block]
                if state == offsets[j]:  # Systematic rounding from a random start keeps each expected count.
                    remainders[block] = 1e-6 + (1 - 2e-6) * noise.uniforms[start + offset]
                remainders[block] += shares[state, entries[start]] * size
                count = int(remainders[block])
                remainders[block] -= count
                for index in range(size if count else 0):
                    scores[index] = -np.inf
                    if count >= size:
                        states[j, start + index] = state
                    elif states[j, start + index] < 0:
                        scores[index] = _compute_score(residuals[state], noise, start + index, offset)
                for _ in range(count if count < size else 0):
                    best = 0
                    for index in range(size):
                        best = index if scores[index] > scores[best] else best
                    states[j, start + best], scores[best] = state, -np.inf
