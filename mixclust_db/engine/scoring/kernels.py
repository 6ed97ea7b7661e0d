"""The kernels that evaluate the formulas of `cost_model`.

They take a stack of cost models, so that one call scores the rows of many partitions. Shapes use these letters:
g models, K clusters (the maximum over the models), n rows, d source dimensions, a used dimensions, b used categorical
columns and V categories. A block is LANES consecutive rows, which are scored as one SIMD vector.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mixclust_db.engine.methods.base import NO_CLUSTER
from mixclust_db.engine.preprocessing.asinh_transform import standardize_values
from mixclust_db.engine.preprocessing.vocabulary import MISSING
from mixclust_db.engine.utils import simd
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int32Array, Int64Array
from mixclust_db.engine.utils.jit import inline_kernel, kernel
from mixclust_db.engine.utils.simd import LANES

# The first axis of the `details` output of `score_rows`. Any further rows receive the cost of each cluster.
DISTANCE, CONFIDENCE, IS_OUTLIER, SECOND_BEST_CLUSTER = range(4)
N_DETAILS = 4
# The last axis of `CostModelArrays.numeric_terms`.
RESIDUAL_CENTRE, RESIDUAL_PRECISION, RESIDUAL_OFFSET, CENTRE, PRECISION, OFFSET = range(6)
MASS_COST, NUMERIC_WEIGHT, OUTLIER_PRECISION = range(6, 9)
N_NUMERIC_TERMS = 9
NO_PARENT = -1
# The second axis of `CostModelArrays.category_terms`.
CATEGORY_COST, CATEGORY_DISTANCE_SQ, OUTLIER_CATEGORY_COST = range(3)

MAX_COST_DIFFERENCE = 36.0  # exp(-36) is about the float64 epsilon, so it does not change a sum of at least 1.
_PART_COUNT = LANES // simd.NARROW_LANES  # The narrow vectors of a block.
TILE_ROW_COUNT = 8 * LANES  # Rows that are standardized at once. Empirical: loop overhead against cache use.


class CostModelArrays(NamedTuple):
    """g cost models over the same a dimensions, padded to K clusters and V categories."""

    cluster_counts: Int64Array  # (g,)
    dimensions: Int64Array  # (a,) indices among the d source dimensions
    transforms: Float64Array  # (g, a, 4); a gain of NaN marks a dimension that the model does not use
    cluster_terms: Float64Array  # (g, K, 2) the bias plus all residual offsets, and the outlier threshold
    numeric_terms: Float64Array  # (g, K, a, N_NUMERIC_TERMS), from `CostModel.get_numeric_terms`
    category_terms: Float64Array  # (g, 3, K, V)
    parents: Int64Array  # (g, a, P) indices among the a dimensions, or NO_PARENT. P is 0 if no model has any.
    slopes: Float64Array  # (g, a, P)
    mass_limits: Float64Array  # (g, a), -inf for a dimension without a point mass; (g, 0) if no model has any


@kernel
def score_rows(
    numbers: Float64Array,
    slots: Int32Array,
    stack: tuple[Any, ...],
    runs: Int64Array,
    labels: Int32Array,
    details: Float64Array,
) -> None:
    """Fill `labels` (n,) and, unless it is empty, `details` (N_DETAILS, n) for `numbers` (d, n) and `slots` (b, n).

    Each row of `runs` (r, 3) holds a model index and the start and stop of its rows. `stack` is a `CostModelArrays`
    as a plain tuple, which numba dispatches on faster.
    """
    cluster_counts, dimensions, transforms, cluster_terms, numeric_terms, category_terms, parents, slopes, limits = (
        stack
    )
    a, n_cost_vectors = len(dimensions), cluster_terms.shape[1] + 4
    n_vectors = n_cost_vectors + a
    # One buffer, aligned to 64 bytes: `cost` has a vector for each cluster and four for results, `residuals` has one
    # for each dimension, and z is (blocks, a, LANES).
    scratch = np.empty((a * TILE_ROW_COUNT // LANES + n_vectors + 1) * LANES)
    padding = -np.int64(scratch.ctypes.data) % 64 // 8
    cost, residuals = scratch[padding:], scratch[padding + n_cost_vectors * LANES :]
    z, column_z = scratch[padding + n_vectors * LANES :], np.zeros(TILE_ROW_COUNT)
    for run in range(len(runs)):
        model, k = runs[run, 0], cluster_counts[runs[run, 0]]
        for start in range(runs[run, 1], runs[run, 2], TILE_ROW_COUNT):
            stop = start + TILE_ROW_COUNT if start + TILE_ROW_COUNT < runs[run, 2] else runs[run, 2]
            for j in range(a):
                standardize_values(numbers[dimensions[j]][start:stop], transforms[model, j], column_z)
                for block in range((stop - start + LANES - 1) // LANES):
                    simd.store(z, block * a + j, simd.load(column_z, block))
            for first_row in range(start, stop, LANES):
                n_rows = LANES if first_row + LANES < stop else stop - first_row
                block_z = z[(first_row - start) * a :]
                is_complete = _is_complete_block(block_z, a)
                if parents.shape[2]:
                    _compute_block_residuals(block_z, parents[model], slopes[model], residuals)
                _compute_block_costs(
                    block_z,
                    residuals if parents.shape[2] else block_z,
                    limits[model],
                    is_complete,
                    slots,
                    first_row,
                    n_rows,
                    k,
                    cluster_terms[model],
                    numeric_terms[model],
                    category_terms[model, CATEGORY_COST],
                    cost,
                )
                _find_best_clusters(cost, k)
                for lane in range(n_rows):
                    labels[np.uint64(first_row + lane)] = np.int32(cost[np.uint64(k * LANES + lane)])
                if not (is_complete and a > 0):
                    for lane in range(n_rows):
                        if not _has_value(block_z, a, lane, slots, first_row + lane):
                            labels[first_row + lane] = NO_CLUSTER
                if details.size:
                    _fill_block_details(
                        block_z,
                        slots,
                        first_row,
                        n_rows,
                        k,
                        cluster_terms[model],
                        numeric_terms[model],
                        category_terms[model],
                        cost,
                        details,
                    )


@inline_kernel
def _is_complete_block(z: Float64Array, a: int) -> bool:
    """Return whether the block `z` (a, LANES) has no NaN."""
    infinity, flags = simd.broadcast(np.inf), simd.broadcast(1.0)
    for j in range(a):
        flags = simd.select_if_less(simd.load(z, j), infinity, flags, simd.broadcast(0.0))
    return bool(simd.reduce_min(flags) > 0)


@inline_kernel
def _compute_block_residuals(
    z: Float64Array, parents: Int64Array, slopes: Float64Array, residuals: Float64Array
) -> None:
    """Fill `residuals` (a, LANES) for the block `z`. A residual is NaN if the dimension or a parent is."""
    for j in range(len(parents)):
        residual = simd.load(z, j)
        for p in range(parents.shape[1]):
            if parents[j, p] != NO_PARENT:
                prediction = simd.multiply(simd.broadcast(slopes[j, p]), simd.load(z, parents[j, p]))
                residual = simd.subtract(residual, prediction)
        simd.store(residuals, j, residual)


@inline_kernel
def _compute_weighted_square(values: Any, centre: float, precision: float) -> Any:
    """Return precision · (values - centre)² for a vector."""
    difference = simd.subtract(values, simd.broadcast(centre))
    return simd.multiply(simd.multiply(difference, simd.broadcast(precision)), difference)


@inline_kernel
def _compute_block_costs(
    z: Float64Array,
    residuals: Float64Array,
    mass_limits: Float64Array,
    is_complete: bool,
    slots: Int32Array,
    first_row: int,
    n_rows: int,
    k: int,
    cluster_terms: Float64Array,
    terms: Float64Array,
    category_cost: Float64Array,
    cost: Float64Array,
) -> None:
    """Fill the first k vectors of `cost` with the cost of each cluster for a block."""
    # The loop over clusters takes no slice of an array, because numba would count a reference for each.
    infinity = simd.broadcast(np.inf)
    for cluster in range(k):
        sums = simd.broadcast(cluster_terms[cluster, 0])
        if len(slots):
            simd.store(cost, cluster, sums)
            for j in range(len(slots)):
                for lane in range(n_rows):
                    slot = slots[j, np.uint64(first_row + lane)]
                    if slot >= 0:
                        cost[np.uint64(cluster * LANES + lane)] += category_cost[cluster, np.uint32(slot)]
            sums = simd.load(cost, cluster)
        for j in range(terms.shape[1] if is_complete else 0):
            centre, precision = terms[cluster, j, RESIDUAL_CENTRE], terms[cluster, j, RESIDUAL_PRECISION]
            sums = simd.add(sums, _compute_weighted_square(simd.load(residuals, j), centre, precision))
        for j in range(0 if is_complete else terms.shape[1]):
            centre, precision = terms[cluster, j, RESIDUAL_CENTRE], terms[cluster, j, RESIDUAL_PRECISION]
            term = _compute_weighted_square(simd.load(residuals, j), centre, precision)
            # The initial sum includes every residual offset, which a row without the residual subtracts again.
            skipped = simd.broadcast(-terms[cluster, j, RESIDUAL_OFFSET])
            marginal = _compute_weighted_square(
                simd.load(z, j), terms[cluster, j, CENTRE], terms[cluster, j, PRECISION]
            )
            marginal = simd.add(
                marginal, simd.broadcast(terms[cluster, j, OFFSET] - terms[cluster, j, RESIDUAL_OFFSET])
            )
            fallback = simd.select_if_less(simd.load(z, j), infinity, marginal, skipped)
            sums = simd.add(sums, simd.select_if_less(simd.load(residuals, j), infinity, term, fallback))
        for j in range(len(mass_limits)):
            if mass_limits[j] > -np.inf:
                in_mass = simd.add(sums, simd.broadcast(terms[cluster, j, MASS_COST]))
                sums = simd.select_if_less(simd.load(z, j), simd.broadcast(mass_limits[j]), in_mass, sums)
        simd.store(cost, cluster, sums)


@inline_kernel
def _find_best_clusters(cost: Float64Array, k: int) -> None:
    """Fill vector k of `cost` with the best cluster, and vector k + 1 with its cost, a few rows at a time."""
    for part in range(_PART_COUNT):
        min_cost, best_cluster = simd.broadcast_narrow(np.inf), simd.broadcast_narrow(0.0)
        for cluster in range(k):
            sums = simd.load_narrow(cost, cluster * _PART_COUNT + part)
            best_cluster = simd.select_if_less(sums, min_cost, simd.broadcast_narrow(np.float64(cluster)), best_cluster)
            min_cost = simd.select_if_less(sums, min_cost, sums, min_cost)
        simd.store(cost, k * _PART_COUNT + part, best_cluster)
        simd.store(cost, (k + 1) * _PART_COUNT + part, min_cost)


@inline_kernel
def _has_value(z: Float64Array, a: int, lane: int, slots: Int32Array, row: int) -> bool:
    """Return whether a row, which is `lane` of the block `z`, has a value in any used column."""
    for j in range(a):
        if not math.isnan(z[j * LANES + lane]):
            return True
    for j in range(len(slots)):  # noqa: SIM110 (numba has no any() over a generator)
        if slots[j, row] != MISSING:
            return True
    return False


@inline_kernel
def _compute_negative_exp(x: Any) -> Any:
    """Return exp(-x) to about 1e-13 for a narrow vector in [0, MAX_COST_DIFFERENCE].

    It evaluates the Taylor series at -x / 256, and squares the result eight times.
    """
    reduced, value = simd.multiply(x, simd.broadcast_narrow(-1 / 256)), simd.broadcast_narrow(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        value = simd.add(simd.multiply(value, reduced), simd.broadcast_narrow(coefficient))
    for _ in range(8):
        value = simd.multiply(value, value)
    return value


@inline_kernel
def _compare_clusters(cost: Float64Array, k: int) -> None:
    """Fill vector k + 2 of `cost` with Σ exp(lowest cost - cost), and vector k + 3 with the second-best cluster."""
    zero, infinity = simd.broadcast_narrow(0.0), simd.broadcast_narrow(np.inf)
    for part in range(_PART_COUNT):
        best_cluster = simd.load_narrow(cost, k * _PART_COUNT + part)
        min_cost = simd.load_narrow(cost, (k + 1) * _PART_COUNT + part)
        second_cluster, min_excess, odds = best_cluster, infinity, zero
        for cluster in range(k):
            label = simd.broadcast_narrow(np.float64(cluster))
            label_difference = simd.subtract(label, best_cluster)
            excess = simd.subtract(simd.load_narrow(cost, cluster * _PART_COUNT + part), min_cost)
            # An infinite excess excludes the best cluster itself.
            excess = simd.select_if_less(zero, simd.multiply(label_difference, label_difference), excess, infinity)
            second_cluster = simd.select_if_less(excess, min_excess, label, second_cluster)
            min_excess = simd.select_if_less(excess, min_excess, excess, min_excess)
        simd.store(cost, (k + 3) * _PART_COUNT + part, second_cluster)
        for cluster in range(k):  # A loop of its own, for which the registers suffice.
            excess = simd.subtract(simd.load_narrow(cost, cluster * _PART_COUNT + part), min_cost)
            if not simd.reduce_min(excess) >= MAX_COST_DIFFERENCE:
                term = _compute_negative_exp(excess)
                odds = simd.add(
                    odds, simd.select_if_less(excess, simd.broadcast_narrow(MAX_COST_DIFFERENCE), term, zero)
                )
        simd.store(cost, (k + 2) * _PART_COUNT + part, odds)


@inline_kernel
def _fill_block_details(
    z: Float64Array,
    slots: Int32Array,
    first_row: int,
    n_rows: int,
    k: int,
    cluster_terms: Float64Array,
    numeric_terms: Float64Array,
    category_terms: Float64Array,
    cost: Float64Array,
    details: Float64Array,
) -> None:
    """Fill `details` for a block whose `cost` has been filled by `_compute_block_costs`."""
    _compare_clusters(cost, k)
    for lane in range(n_rows):
        row, cluster = first_row + lane, int(cost[k * LANES + lane])
        distance_sq = outlier_score = 0.0
        for j in range(numeric_terms.shape[1]):
            difference = z[j * LANES + lane] - numeric_terms[cluster, j, CENTRE]
            if difference == difference:
                distance_sq += numeric_terms[cluster, j, NUMERIC_WEIGHT] * difference * difference
                outlier_score += numeric_terms[cluster, j, OUTLIER_PRECISION] * difference * difference
        for j in range(len(slots)):
            if slots[j, row] >= 0:
                distance_sq += category_terms[CATEGORY_DISTANCE_SQ, cluster, slots[j, row]]
                outlier_score += category_terms[OUTLIER_CATEGORY_COST, cluster, slots[j, row]]
        details[DISTANCE, row] = math.sqrt(distance_sq)
        details[CONFIDENCE, row] = 1 / cost[(k + 2) * LANES + lane]
        details[IS_OUTLIER, row] = outlier_score > cluster_terms[cluster, 1]
        details[SECOND_BEST_CLUSTER, row] = cost[(k + 3) * LANES + lane]
    if len(details) > N_DETAILS:
        for cluster in range(k):
            for lane in range(n_rows):
                details[N_DETAILS + cluster, first_row + lane] = cost[cluster * LANES + lane]


@kernel
def add_column_terms(
    numbers: Float64Array,
    slots: Int32Array,
    stack: tuple[Any, ...],
    runs: Int64Array,
    labels: Int32Array,
    second_labels: Int32Array,
    is_outlier: BoolArray,
    targets: Int64Array,
    sums: Float64Array,
) -> None:
    """Add the term of each used dimension and categorical column to row `targets[j]` of `sums` (t, n).

    Where `is_outlier` (n,), the term is that of the outlier score in the cluster `labels` (n,). Elsewhere it is the
    cost in the cluster `second_labels` (n,) minus that in `labels`. A missing value or NO_CLUSTER adds nothing.
    `targets` is (a + b,), and the first four arguments are those of `score_rows`.
    """
    _, dimensions, transforms, _, numeric_terms, category_terms, parents, slopes, mass_limits = stack
    z, residuals, parent_z = np.empty(len(labels)), np.empty(len(labels)), np.empty(len(labels))
    for run in range(len(runs)):
        model, start, stop = runs[run, 0], runs[run, 1], runs[run, 2]
        for j in range(len(dimensions)):
            standardize_values(numbers[dimensions[j]][start:stop], transforms[model, j], z[start:stop])
            for row in range(start, stop):
                residuals[row] = z[row]
            for p in range(parents.shape[2]):
                parent = parents[model, j, p]
                if parent != NO_PARENT:
                    values = numbers[dimensions[parent]][start:stop]
                    standardize_values(values, transforms[model, parent], parent_z[start:stop])
                    for row in range(np.uint64(start), np.uint64(stop)):
                        residuals[row] -= slopes[model, j, p] * parent_z[row]
            terms, target = numeric_terms[model, :, j], sums[targets[j]]
            mass_limit = mass_limits[model, j] if mass_limits.shape[1] else -np.inf
            for row in range(np.uint64(start), np.uint64(stop)):
                if labels[row] < 0 or z[row] != z[row]:
                    continue
                best, second = np.uint32(labels[row]), np.uint32(second_labels[row])
                if is_outlier[row]:
                    target[row] += terms[best, OUTLIER_PRECISION] * (z[row] - terms[best, CENTRE]) ** 2
                    continue
                # The centre, the precision and the offset are adjacent.
                has_residual = residuals[row] == residuals[row]
                value, first = (residuals[row], RESIDUAL_CENTRE) if has_residual else (z[row], CENTRE)
                best_cost = terms[best, first + 1] * (value - terms[best, first]) ** 2 + terms[best, first + 2]
                second_cost = terms[second, first + 1] * (value - terms[second, first]) ** 2 + terms[second, first + 2]
                target[row] += second_cost - best_cost
                if z[row] < mass_limit:
                    target[row] += terms[second, MASS_COST] - terms[best, MASS_COST]
        cost, outlier_cost = category_terms[model, CATEGORY_COST], category_terms[model, OUTLIER_CATEGORY_COST]
        for j in range(len(slots)):
            target = sums[targets[len(dimensions) + j]]
            for row in range(np.uint64(start), np.uint64(stop)):
                slot, label = slots[j, row], labels[row]
                if slot >= 0 and label >= 0:
                    margin = cost[second_labels[row], slot] - cost[label, slot]
                    target[row] += outlier_cost[label, slot] if is_outlier[row] else margin
