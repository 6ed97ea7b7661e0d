"""The steps that the methods on leaf entries share: Phase 2 before clustering, and the cost model after it."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mixclust_db.engine.batches import ScaledBatch
from mixclust_db.engine.cftree.cf import ScaledCF
from mixclust_db.engine.methods.base import FitResult
from mixclust_db.engine.methods.em import Costs, EMState, Moments
from mixclust_db.engine.methods.likelihood import Likelihood
from mixclust_db.engine.preprocessing.column_statistics import ColumnStatistics, Duplicates
from mixclust_db.engine.preprocessing.vocabulary import UNKNOWN
from mixclust_db.engine.scoring.cost_model import CostModel
from mixclust_db.engine.scoring.outliers import find_outlier_entries, fit_outlier_parameters
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int32Array, Int64Array, sum_runs


class LeafClusteringInput:
    """The leaf entries to be assigned to k clusters. `inliers` are those that Phase 2 keeps."""

    def __init__(
        self, leaves: ScaledCF, k: int, is_outlier: BoolArray | None = None, notes: tuple[str, ...] = ()
    ) -> None:
        """`is_outlier` (m,) replaces the result of Phase 2. `notes` are passed on to the result."""
        self.leaves, self.k, self.notes = leaves, min(k, len(leaves)), notes
        self.is_outlier = find_outlier_entries(leaves, self.k) if is_outlier is None else is_outlier
        self.outlier_weight = float(leaves.n[self.is_outlier].sum())
        self.inlier_indices = np.flatnonzero(~self.is_outlier)
        self.inliers = leaves if len(self.inlier_indices) == len(leaves) else leaves.take(self.inlier_indices)
        self.column_statistics = ColumnStatistics(self.inliers)

    @cached_property
    def moments(self) -> Moments:
        return Moments.from_cf(self.inliers.cf)

    @cached_property
    def duplicates(self) -> Duplicates:
        return Duplicates.from_entries(self.inliers)

    @cached_property
    def distinct_statistics(self) -> ColumnStatistics:
        """The statistics of `inliers` after duplicate dimensions are merged."""
        distinct = self.duplicates.merge(self.inliers)
        return self.column_statistics if distinct is self.inliers else ColumnStatistics(distinct)

    def sum_by_label(self, labels: Int64Array | Int32Array) -> ScaledCF:
        """Return the CFs of the non-empty groups of `inliers`. Entries with a negative label are skipped."""
        groups = self.inliers.sum_by_group(labels, int(labels.max()) + 1)
        return groups.take(groups.n > 0)

    def get_initial_clusters(self, initial_labels: Int64Array | None) -> ScaledCF | None:
        """Return the clusters of `FitInput.initial_labels`, or None unless all k are non-empty."""
        if initial_labels is None or initial_labels[self.inlier_indices].max() < 0:
            return None
        groups = self.sum_by_label(initial_labels[self.inlier_indices])
        return groups if len(groups) == self.k else None

    def build_cost_model(self, costs: Costs, labels: Int64Array) -> CostModel:
        """Complete `costs` with distances and outlier parameters, given the `labels` of `inliers`."""
        clusters = self.inliers.sum_by_group(labels, costs.k)
        likelihood = Likelihood.from_statistics(self.column_statistics, self.inliers)
        return CostModel.from_arrays(
            **costs._asdict(),
            numeric_weight=self.inliers.numeric_weight,
            category_distance_sq=compute_category_distances_sq(clusters),
            **fit_outlier_parameters(self.inliers, labels, costs.centre, likelihood),
        )

    def build_result(self, state: EMState, **metrics: float) -> FitResult:
        """Return a result without empty clusters, in which every entry, outliers too, has its lowest-cost label."""
        state = self.moments.fill_empty_clusters(state)
        if len(state.nonempty_clusters) < state.costs.k:
            state = self.moments.run_e_step(Costs(*(array[state.nonempty_clusters] for array in state.costs)))
        labels = (
            state.labels
            if self.inliers is self.leaves
            else Moments.from_cf(self.leaves.cf).run_e_step(state.costs).labels
        )
        return FitResult(
            self.build_cost_model(state.costs, state.labels),
            labels,
            metrics={**metrics, "set_aside": self.outlier_weight},
            notes=self.notes,
        )

    def build_refined_cost_model(self, costs: Costs, clusters: ScaledCF) -> CostModel:
        """Return the cost model for the `costs` that Phase 4 has derived from `clusters`."""
        state = self.moments.fill_empty_clusters(self.moments.run_e_step(costs))
        return replace(
            self.build_cost_model(state.costs, state.labels),
            category_distance_sq=compute_category_distances_sq(clusters),
        )


def convert_leaves_to_rows(leaves: ScaledCF) -> ScaledBatch:
    """Return one weighted row of means and modes for each leaf entry."""
    z = np.where(leaves.cf.non_null_weight > 0, leaves.cf.mean, np.nan).T
    slots = np.full((len(leaves.categorical_weight), len(leaves)), UNKNOWN, np.int32)
    for j, (start, stop) in enumerate(zip(leaves.offsets[:-1], leaves.offsets[1:], strict=True)):
        if stop > start:
            mode = start + leaves.cf.counts[:, start:stop].argmax(axis=1)
            slots[j] = np.where(leaves.categorical_non_null_weight[:, j] > 0, mode, UNKNOWN)
    return ScaledBatch(np.ascontiguousarray(z), slots, leaves.n)


def compute_category_distances_sq(clusters: ScaledCF) -> Float64Array:
    """Return (k, V) the squared distance from each category's one-hot vector to each cluster's shares."""
    norms_sq = sum_runs(clusters.shares**2, clusters.offsets)[:, clusters.column_index]
    return np.ascontiguousarray(clusters.one_hot_weight * np.maximum(norms_sq + 1 - 2 * clusters.shares, 0))


def compute_within_error(clusters: ScaledCF) -> float:
    """Return the mean squared distance of a row from its cluster's centre."""
    return float(np.sum(clusters.n * clusters.radius_sq) / clusters.n.sum())


def compute_nearest_centre_costs(clusters: ScaledCF) -> Costs:
    """Return costs that are squared distances, scaled so that exp(-cost) has the variance of `clusters`."""
    k, n_numeric = clusters.cf.mean.shape
    total_weight = clusters.numeric_weight.sum() + clusters.categorical_weight.sum()
    total_error = compute_within_error(clusters.sum_by_group(np.zeros(k, np.int64), 1))
    unit = 2 * max(compute_within_error(clusters), 1e-9 * total_error) / total_weight if total_error else 1.0
    return Costs(
        bias=np.zeros(k),
        centre=clusters.cf.mean,
        precision=np.tile(clusters.numeric_weight / unit, (k, 1)),
        offset=np.zeros((k, n_numeric)),
        category_cost=compute_category_distances_sq(clusters) / unit,
    )
