"""Outlier detection: the leaf entries that Phase 2 excludes, and the score thresholds that flag rows."""

import math

import numpy as np

from mixclust_db.engine.cftree.cf import ScaledCF
from mixclust_db.engine.methods.likelihood import VARIANCE_SHRINKAGE, Likelihood
from mixclust_db.engine.methods.weighted_kmeans import WeightedPoints
from mixclust_db.engine.utils.arrays import (
    BoolArray,
    Float64Array,
    Int64Array,
    compute_weighted_quantiles,
    divide_or_zero,
    sum_runs,
)
from mixclust_db.engine.utils.linear_algebra import compute_gram

FENCE_FACTOR = 3.0  # Tukey's factor for extreme outliers. For a normal score, the fence is at about 5 deviations.
OUTLIER_Z_SCORE = 3.3  # One row in 2,000 of a normal cluster exceeds the threshold.
# The constants of Phase 2 are empirical. They trade excluding small real clusters against giving outliers a cluster.
SPARSE_GROUP_SHARE = 0.03  # A group is sparse below this share of the average cluster's weight.
MIN_ISOLATION_SQ = 9.0  # The squared distance to the nearest dense group, in squared radii of that group.
MAX_OUTLIER_PASSES = 3
MIN_COMPACT_GROUP_WEIGHT = 10.0  # Fewer outliers are no cluster, however close they are to each other.


def compute_upper_fence(scores: Float64Array, weights: Float64Array | None, min_spread: float) -> float:
    """Return Tukey's upper fence from the median and the ninth decile, which suit skewed scores better than quartiles.

    `min_spread` is a lower bound on the difference between the two.
    """
    median, decile = compute_weighted_quantiles(scores, weights, np.array([0.5, 0.9]))
    return float(decile + FENCE_FACTOR * max(decile - median, min_spread))


def find_outlier_entries(entries: ScaledCF, k: int) -> BoolArray:
    """Run Phase 2: return (m,) which entries are in groups too sparse for a cluster and far from every dense group."""
    is_outlier, total_weight = np.zeros(len(entries), np.bool_), float(entries.n.sum())
    min_dense_weight = min(SPARSE_GROUP_SHARE * total_weight / k, math.sqrt(total_weight) / 2)
    if entries.n.min() >= min_dense_weight or not len(entries.numeric_weight):
        return is_outlier
    random = np.random.default_rng(0)
    # Each pass finds the farthest outliers, which mask nearer ones.
    for _ in range(MAX_OUTLIER_PASSES):
        inlier_indices = np.flatnonzero(~is_outlier)
        inliers = entries.take(inlier_indices) if is_outlier.any() else entries
        new_outliers = inlier_indices[_find_isolated_entries(inliers, k, min_dense_weight, random)]
        if not len(new_outliers) or len(inlier_indices) - len(new_outliers) < 2 * k:
            break
        is_outlier[new_outliers] = True
    return is_outlier


def _find_isolated_entries(
    entries: ScaledCF, k: int, min_dense_weight: float, random: np.random.Generator
) -> BoolArray:
    """Partition `entries` into more than `k` groups, and return (m,) which are both in a sparse one and isolated."""
    points = WeightedPoints.from_vectors(entries.centres, entries.n)
    groups = points.run_lloyd(points.initialize_centres(k + min(k, 12) + 4, random), max_iterations=1)
    group_weights = np.bincount(groups.labels, entries.n, groups.k)
    is_dense = group_weights >= min_dense_weight
    is_sparse_entry: BoolArray = ~is_dense[groups.labels]
    if not is_sparse_entry.any() or not is_dense.any():
        return np.zeros(len(entries), np.bool_)

    errors = entries.n * (groups.nearest_sq + entries.radius_sq / points.unit**2)
    radius_sq = divide_or_zero(np.bincount(groups.labels, errors, groups.k), group_weights)[is_dense]
    radius_sq = np.maximum(radius_sq, np.average(radius_sq, weights=group_weights[is_dense]))
    nearest_dense = points.run_lloyd(groups.centres[is_dense], max_iterations=0)
    is_isolated: BoolArray = nearest_dense.nearest_sq > MIN_ISOLATION_SQ * radius_sq[nearest_dense.labels]
    # A small real cluster may have been split into several sparse groups, so add up each group's neighbours.
    for group in np.unique(groups.labels[is_sparse_entry & is_isolated]):
        distances_sq = ((groups.centres - groups.centres[group]) ** 2).sum(axis=1)
        if group_weights[distances_sq < distances_sq[is_dense].min() / 4].sum() >= min_dense_weight:
            is_sparse_entry &= groups.labels != group
    return is_sparse_entry & is_isolated


def find_compact_groups(entries: ScaledCF, is_outlier: BoolArray) -> list[Int64Array]:
    """Return the indices of each group of outliers that is as isolated as Phase 2 requires, the heaviest first."""
    indices, groups = np.flatnonzero(is_outlier), []
    if entries.n[indices].sum() < MIN_COMPACT_GROUP_WEIGHT:
        return []
    centres = entries.centres[indices] - np.average(entries.centres, axis=0, weights=entries.n * ~is_outlier)
    products, weights = compute_gram(centres), entries.n[indices]
    norms_sq = np.diag(products)
    is_neighbour = MIN_ISOLATION_SQ * (norms_sq[:, None] + norms_sq - 2 * products) < norms_sq[:, None]
    while (group_weights := (is_neighbour * weights).sum(axis=1)).max() >= MIN_COMPACT_GROUP_WEIGHT:
        is_member = is_neighbour[group_weights.argmax()].copy()
        groups.append(indices[is_member])
        is_neighbour[is_member], is_neighbour[:, is_member] = False, False
    return groups


def fit_outlier_parameters(
    entries: ScaledCF, labels: Int64Array, centre: Float64Array, likelihood: Likelihood
) -> dict[str, Float64Array]:
    """Return the `outlier_` fields of a `CostModel` whose clusters have this `centre` (k, a) and these `labels` (m,).

    The outlier score is twice the log-likelihood ratio of the cluster's most typical row to the row. The threshold is
    that of a normal cluster, raised to the upper fence of the entries' scores if the data has heavier tails. A second
    pass excludes the entries that the first flagged, so that outliers do not mask themselves by widening a cluster.
    """
    parameters, is_outlier = _estimate_outlier_parameters(entries, labels, labels, centre, likelihood)
    if not is_outlier.any():
        return parameters
    return _estimate_outlier_parameters(entries, labels, np.where(is_outlier, -1, labels), centre, likelihood)[0]


def _estimate_outlier_parameters(
    entries: ScaledCF, labels: Int64Array, inlier_labels: Int64Array, centre: Float64Array, likelihood: Likelihood
) -> tuple[dict[str, Float64Array], BoolArray]:
    """Return the parameters for the clusters of `inlier_labels`, and (m,) which entries exceed their threshold."""
    k = len(centre)
    clusters, column_index = entries.sum_by_group(inlier_labels, k), entries.column_index

    # The numeric terms use the larger of the shrunk and the unshrunk variance.
    variances = (
        likelihood.compute_variances(clusters.cf.deviation_sq, clusters.cf.non_null_weight, shrinkage)
        for shrinkage in (VARIANCE_SHRINKAGE, 0)
    )
    precision = entries.numeric_weight / np.maximum(*variances)

    # The categorical terms compare each category with the cluster's most frequent one.
    shares = likelihood.compute_shares(clusters.cf.counts)
    max_shares = np.zeros((len(entries.categorical_weight), k))
    np.maximum.at(max_shares, column_index, shares.T)
    category_cost = 2 * entries.categorical_weight[column_index] * np.log(max_shares[column_index].T / shares)

    # The mean and variance of the score within a cluster. Columns that share a weight are perfectly correlated, so
    # their terms vary as much as those of one column.
    weights, category_means = entries.numeric_weight, sum_runs(shares * category_cost, entries.offsets)
    category_variances = sum_runs(shares * category_cost**2, entries.offsets) - category_means**2
    score_mean = weights.sum() + category_means.sum(axis=1)
    score_variance = 2 * (weights * np.maximum(weights, 1)).sum() + category_variances.sum(axis=1)
    threshold = _estimate_gamma_quantile(np.maximum(score_mean, 1), np.maximum(score_variance, 2))

    # The mean score of each entry's rows, relative to that threshold.
    cf = entries.cf
    squared_errors = cf.non_null_weight * (cf.mean - centre[labels]) ** 2 + cf.deviation_sq
    numeric_scores = np.einsum("ij,ij->i", squared_errors, precision[labels])
    category_scores = np.einsum("iv,iv->i", cf.counts, category_cost[labels])
    relative_scores = (numeric_scores + category_scores) / (entries.n * threshold[labels])
    inflation = max(1.0, compute_upper_fence(relative_scores, entries.n, 0.0))
    parameters = {
        "outlier_precision": precision,
        "outlier_category_cost": category_cost,
        "outlier_threshold": threshold * inflation,
    }
    return parameters, relative_scores > inflation


def _estimate_gamma_quantile(mean: Float64Array, variance: Float64Array) -> Float64Array:
    """Return the quantile at OUTLIER_Z_SCORE of a gamma distribution, by Wilson and Hilferty's approximation."""
    cube_root_variance = np.minimum(variance / (9 * mean**2), 0.5)
    quantile: Float64Array = mean * (1 - cube_root_variance + OUTLIER_Z_SCORE * np.sqrt(cube_root_variance)) ** 3
    return quantile
