"""Cluster-wise stability under resampling (Hennig, 2007), and a test for the density gap around a cluster.

The method is refitted on resamples of a set of evaluation rows, and each refit labels all of them. A resample has a
bounded size (the m-out-of-n bootstrap), because resamples as large as a large table would all be nearly the same.

Resampling alone cannot show that a cluster is real: every refit divides a uniform interval at its middle (Ben-David,
von Luxburg and Pál, 2006). So the status also depends on whether the density falls towards the cluster's boundary.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.batches import RowBatch, ScaledBatch
from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.lifecycle.cluster_matching import build_contingency_table
from mixclust_db.engine.lifecycle.simulation import simulate_sample
from mixclust_db.engine.methods.base import NO_CLUSTER, Clustering, FitInput
from mixclust_db.engine.methods.size_constraint import fit_with_min_share
from mixclust_db.engine.model import Model
from mixclust_db.engine.model_builder import scale_leaves
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int64Array, divide_or_zero

# Hennig (2007), "Cluster-wise assessment of cluster stability", counts a mean Jaccard similarity of 0.75 as a good
# recovery. The documentation of his `fpc::clusterboot` treats a cluster below 0.6 as unreliable.
MIN_STABLE_JACCARD, MIN_WEAK_JACCARD = 0.75, 0.6
# The constants below are empirical. Smaller resamples lose real clusters among columns of noise, and larger ones
# reproduce arbitrary clusters more often.
MIN_RESAMPLE_SIZE, RESAMPLE_ROWS_PER_CLUSTER = 500, 25
# A smaller cluster is oversampled, and its rows get a lower weight. A refit needs 10 draws to find a distant group.
MIN_DRAWS_PER_CLUSTER = 20
# These trade the precision of the result for time.
MIN_EVALUATION_ROWS, MAX_EVALUATION_ROWS, MAX_TOTAL_EVALUATION_ROWS = 1_024, 8_192, 2**17
MIN_REFITS, MAX_REFITS = 3, 20
MAX_TOTAL_REFITS = 200  # Over all partitions.
MAX_TOTAL_TERMS = 1.6e7  # Rows times values in a row times (clusters plus dimensions), over all refits.
BAG_COST_FACTOR = 30  # The cost of comparing objects by their rows, relative to comparing their features.
# The boundary zone is this fraction of a cluster's median margin. There is a gap if the density in the zone is below
# MAX_GAP_DENSITY of that of evenly spread margins, as between two normal clusters over 3.2 standard deviations apart.
BOUNDARY_ZONE, MAX_GAP_DENSITY = 1 / 3, 0.75

STATUS_DESCRIPTIONS = {
    "stable": "refits reproduce it, and a gap separates it from its neighbours",
    "unseparated": "refits reproduce it, but its boundary runs through dense data",
    "weak": "refits reproduce only part of it",
    "unstable": "refits often split it or merge it with others",
}


class ClusterStability(NamedTuple):
    """The result for one cluster. Both fields are None if no evaluation row belongs to it."""

    stability: float | None
    status: str | None


def choose_evaluation_size(model: Model, partition_count: int) -> int:
    """Return the number of evaluation rows for `model`, which is one of `partition_count`."""
    size = np.clip(MAX_TOTAL_EVALUATION_ROWS // partition_count, MIN_EVALUATION_ROWS, MAX_EVALUATION_ROWS)
    return max(int(size), RESAMPLE_ROWS_PER_CLUSTER * model.k)


def estimate_stability_from_tree(model: Model, partition_count: int) -> list[ClusterStability]:
    """Return `estimate_stability` for rows that are simulated from the leaf entries of `model`."""
    # With more draws than rows, a resample would repeat fewer of them than one of the source, and vary less.
    size = min(choose_evaluation_size(model, partition_count), model.summary.n_rows)
    rows = simulate_sample(model.summary, model.scaler, model.options, size).rows
    return estimate_stability(model, rows, model.summary.n_rows, partition_count)


def estimate_stability(model: Model, rows: RowBatch, row_count: int, partition_count: int) -> list[ClusterStability]:
    """Return the stability of each cluster of `model`, by label.

    Args:
        model: The model of one partition.
        rows: The evaluation rows.
        row_count: The number of source rows that they represent.
        partition_count: The number of models that share the time budget.
    """
    labels = model.assign_labels(rows)
    usable = np.flatnonzero((labels != NO_CLUSTER) & (rows.row_weights > 0))
    if not len(usable):
        return [ClusterStability(None, None)] * model.k
    if model.k == 1:
        return [ClusterStability(1.0, "stable")]
    rows, usable_labels = rows.take(usable), labels[usable].astype(np.int64)
    points = model.scaler.transform_rows(rows)
    similarities = _compute_mean_similarities(model, rows, points, usable_labels, row_count, partition_count)
    costs = model.clustering.compute_costs(points)
    if model.options.method_spec.needs_object_rows:
        # These costs are logarithms of dissimilarities, which may be 0. The odds give bounded margins.
        costs = -np.exp(costs.min(axis=0) - costs)
    has_gaps = _find_gaps(costs, usable_labels, rows.row_weights)
    sizes = np.bincount(usable_labels, minlength=model.k)
    return [
        ClusterStability(similarity, _classify_cluster(similarity, has_gap)) if size else ClusterStability(None, None)
        for similarity, has_gap, size in zip(similarities.tolist(), has_gaps.tolist(), sizes.tolist(), strict=True)
    ]


def _classify_cluster(similarity: float, has_gap: bool) -> str:
    if similarity >= MIN_STABLE_JACCARD:
        return "stable" if has_gap else "unseparated"
    return "weak" if similarity >= MIN_WEAK_JACCARD else "unstable"


def _compute_mean_similarities(
    model: Model, rows: RowBatch, points: ScaledBatch, labels: Int64Array, row_count: int, partition_count: int
) -> Float64Array:
    """Return (k,) the mean over the refits of each cluster's highest Jaccard similarity with a refitted cluster."""
    k, weights = model.k, rows.row_weights
    # As in a fit, a row weight above 1 counts as that many rows.
    resample_size = min(max(row_count, weights.sum()), max(MIN_RESAMPLE_SIZE, RESAMPLE_ROWS_PER_CLUSTER * k))
    expected_counts = resample_size * weights / weights.sum()
    min_draws = min(MIN_DRAWS_PER_CLUSTER, resample_size / k)
    oversampling = np.maximum(divide_or_zero(np.full(k, min_draws), np.bincount(labels, expected_counts, k)), 1)[labels]

    term_count = resample_size * (k + len(points.z)) * (len(points.z) + model.scaler.offsets[-1])
    term_count *= BAG_COST_FACTOR if model.options.method_spec.needs_object_rows else 1
    affordable_count = min(MAX_TOTAL_REFITS, MAX_TOTAL_TERMS / max(term_count, 1)) / partition_count
    refit_count = int(np.clip(affordable_count, MIN_REFITS, MAX_REFITS))
    template = FitInput(
        scale_leaves(model.summary, model.scaler),
        model.scaler,
        replace(model.options, k=k),
        featurizer=model.featurizer,
    )
    random, similarities = np.random.default_rng(model.options.effective_seed), list[Float64Array]()
    while len(similarities) < refit_count:
        # The Poisson bootstrap, which draws each row independently.
        counts = random.poisson(expected_counts * oversampling) * (oversampling.max() / oversampling)
        if not len(drawn := random.permutation(np.flatnonzero(counts))):
            continue
        clustering = _refit_method(model, template, replace(rows.take(drawn), weights=counts[drawn]))
        refit_labels = np.maximum(clustering.assign_labels(points), 0).astype(np.int64)
        overlap = build_contingency_table(labels, refit_labels, weights, (k, clustering.k))
        union = overlap.sum(axis=0) + overlap.sum(axis=1)[:, None] - overlap
        similarities.append(divide_or_zero(overlap, union).max(axis=1))
    mean_similarities: Float64Array = np.minimum(np.mean(similarities, axis=0), 1)
    return mean_similarities


def _refit_method(model: Model, template: FitInput, rows: RowBatch) -> Clustering:
    """Run Phase 3 as `template` describes it, with each of `rows` as a leaf entry."""
    vocabulary, points = model.summary.vocabulary, model.scaler.transform_rows(rows)
    entries = CF.from_rows(
        rows.numbers, vocabulary.lookup_slots(rows.category_hashes), rows.row_weights, vocabulary.size
    )
    leaves = replace(template.leaves, cf=model.scaler.transform_cf(entries).cf)
    sample = points if model.options.method_spec.sample_size else None
    return fit_with_min_share(replace(template, leaves=leaves, sample=sample)).clustering


def _find_gaps(costs: Float64Array, labels: Int64Array, weights: Float64Array) -> BoolArray:
    """Return (k,) whether the density falls towards each cluster's boundary, given the `costs` (k, n) of the rows.

    A row's margin is its second-lowest cost minus its lowest. The margins of a narrow cluster inside a wider one pile
    up at their maximum without any gap, so the density must also fall on the side of the main neighbour.
    """
    k, row_indices = len(costs), np.arange(len(labels))
    costs -= costs[labels, row_indices]
    costs[labels, row_indices] = np.inf
    margins, neighbours, has_gaps = costs.min(axis=0), costs.argmin(axis=0), np.zeros(k, np.bool_)
    for cluster in np.unique(labels):
        members = np.flatnonzero(labels == cluster)
        outer_half = members[margins[members] <= np.median(margins[members])]
        neighbour_members = labels == np.bincount(neighbours[outer_half], weights[outer_half]).argmax()
        sides = [(margins[members], weights[members]), (costs[cluster, neighbour_members], weights[neighbour_members])]
        has_gaps[cluster] = all(_has_sparse_boundary(*side) for side in sides if len(side[0]))
    return has_gaps


def _has_sparse_boundary(margins: Float64Array, weights: Float64Array) -> bool:
    """Return whether clearly fewer rows have small `margins` than if the margins were evenly spread."""
    median = np.quantile(margins, 0.5, weights=weights, method="inverted_cdf")
    zone_share = weights[margins <= BOUNDARY_ZONE * median].sum() / weights.sum()
    return bool(zone_share < MAX_GAP_DENSITY * BOUNDARY_ZONE / 2)
