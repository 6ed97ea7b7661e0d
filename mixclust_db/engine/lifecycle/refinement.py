"""Phase 4: recompute the centres from sums over the rows of each cluster.

Each row contributes one value to each of its *terms*. A pass computes the weighted count, sum and sum of squares
for every cluster and term. With d numeric dimensions, of which t are asinh-transformed, the terms are:

    0                the row itself
    1 .. d           each numeric value minus its cluster's mean, which keeps the squares precise
    d + 1 .. d + t   each asinh-transformed value, as z minus the cluster's previous mean of z
    d + t + 1 ..     for each categorical column, the model's known values and then one term for all others

The models of all partitions share the terms, and their K clusters are numbered consecutively from 0.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.lifecycle.simulation import attach_simulated_sample
from mixclust_db.engine.methods import get_method
from mixclust_db.engine.methods.base import RefinableMethod
from mixclust_db.engine.methods.size_constraint import SizeConstraint
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.model_builder import rescale_to_row_units, scale_leaves
from mixclust_db.engine.preprocessing.asinh_transform import standardize_values
from mixclust_db.engine.preprocessing.vocabulary import MISSING, UNKNOWN, CategoryIndex, shift_hashes
from mixclust_db.engine.privacy.generalization import find_sparse_means, round_sparse_centres, round_sparse_means
from mixclust_db.engine.privacy.row_counts import estimate_row_counts
from mixclust_db.engine.scoring.cost_model import NO_DETAILS, CostModel
from mixclust_db.engine.scoring.stacked_model import StackedCostModel
from mixclust_db.engine.utils.arrays import (
    Float64Array,
    Int32Array,
    Int64Array,
    compute_offsets,
    divide_or_zero,
    find_run_offsets,
)
from mixclust_db.engine.utils.hashing import hash_strings
from mixclust_db.engine.utils.jit import kernel
from mixclust_db.engine.utils.sorting import order_by_label
from mixclust_db.errors import MixclustError, format_names
from mixclust_db.method_registry import METHOD_SPECS

N_SUMS = 3  # The weight, the sum of the values and the sum of their squares.


class PartialSums(NamedTuple):
    """The sums of a batch of rows, as a sparse table in which each pair of a cluster and a term is unique."""

    cluster: Int32Array  # (n_entries,)
    term: Int32Array  # (n_entries,)
    sums: Float64Array  # (N_SUMS, n_entries)


class _ClusterRuns(NamedTuple):
    """The rows that have a cluster, sorted into one run per non-empty cluster."""

    rows: Int64Array  # (n_rows,)
    offsets: Int64Array  # (n_runs + 1,)
    clusters: Int32Array  # (n_runs,)
    weights: Float64Array  # (n_rows,) in the order of `rows`


class RefinementPass:
    """One pass of Phase 4 over the models of all partitions.

    Attributes:
        first_clusters: The number of each model's first cluster, and then K.
        asinh_dimensions: (t,) the dimensions that any of the models asinh-transforms.
        first_terms: The first term of each categorical column, and then the number of terms.
    """

    def __init__(self, models: Models, recentre: bool = True) -> None:
        """Prepare a pass. If `recentre` is false, it only summarises the clusters and changes no label.

        Raises:
            MixclustError: If the models' method has no Phase 4.
        """
        options = models[0].options
        if not options.method_spec.supports_refine:
            refinable = [name for name, spec in METHOD_SPECS.items() if spec.supports_refine]
            raise MixclustError(
                f"Method '{options.method_name}' has no centres to recompute; "
                f"fit it again, or use one of {format_names(refinable)}."
            )
        self.models, self._recentre = models, recentre
        self.first_clusters = compute_offsets([model.k for model in models])
        self.asinh_dimensions = np.unique(np.concatenate([_find_asinh_dimensions(model) for model in models]))
        n_slots = np.array([np.diff(model.summary.vocabulary.offsets) for model in models])
        n_numeric_terms = models[0].schema.n_dimensions + len(self.asinh_dimensions)
        self.first_terms = 1 + n_numeric_terms + compute_offsets(n_slots.max(axis=0))
        self._rare_terms = self._expand_to_clusters(self.first_terms[:-1] + n_slots - 1)

    @cached_property
    def origins(self) -> Float64Array:
        """(K, d + t) the value that is subtracted from each numeric term in each cluster."""
        origins = []
        for model in self.models:
            z = np.zeros_like(model.clusters.mean)
            z[:, model.scaler.used_dimensions] = model.scaler.transform_cf(model.clusters).cf.mean
            origins.append(np.hstack([model.clusters.mean, z[:, self.asinh_dimensions]]))
        return np.ascontiguousarray(np.vstack(origins))

    def compute_partial_sums(self, rows: RowBatch, model_indices: Int64Array | None) -> PartialSums:
        """Assign `rows` to clusters, and sum their terms.

        `model_indices` (n_rows,) is the index of each row's model, in ascending order, or None without `partition_by`.
        """
        clusters = self._cost_model.score(rows, model_indices, NO_DETAILS) if len(rows) else np.empty(0, np.int32)
        hashes, n_categorical = rows.category_hashes, len(rows.category_hashes)
        if model_indices is not None:
            clusters = np.where(clusters < 0, -1, clusters + self.first_clusters[model_indices]).astype(np.int32)
            hashes = shift_hashes(hashes, model_indices * n_categorical)
        terms = self._term_index.lookup_slots(hashes, np.arange(n_categorical), np.full(n_categorical, UNKNOWN))

        order, cluster_offsets = order_by_label(clusters, len(self.origins))
        run_offsets = cluster_offsets[find_run_offsets(cluster_offsets)[:-1]]  # Without the empty clusters.
        runs = _ClusterRuns(order, run_offsets, clusters[order[run_offsets[:-1]]], rows.row_weights[order])

        capacity = len(runs.clusters) * (1 + self.origins.shape[1]) + n_categorical * len(order)
        output = PartialSums(np.empty(capacity, np.int32), np.empty(capacity, np.int32), np.empty((N_SUMS, capacity)))
        size = _sum_numeric_terms(rows.numbers, self.asinh_dimensions, self._transforms, self.origins, runs, output)
        size = _sum_categorical_terms(terms, self._rare_terms, self.first_terms[-1], runs, output, size)
        return PartialSums(output.cluster[:size], output.term[:size], output.sums[:, :size])

    def add_partial_sums(self, parts: Iterable[PartialSums] = (), totals: Float64Array | None = None) -> Float64Array:
        """Add `parts` to `totals` (N_SUMS, K, n_terms) in place and return it. None stands for a new array of zeros."""
        if totals is None:
            totals = np.zeros((N_SUMS, self.first_clusters[-1], self.first_terms[-1]))
        for cluster, term, sums in parts:
            totals[:, cluster, term] += sums
        return totals

    def build_models(self, totals: Float64Array) -> Models:
        """Return the refined models, with the same ids, given the result `totals` of `add_partial_sums`.

        Raises:
            MixclustError: If no row was assigned to a cluster.
        """
        if not totals.any():
            raise MixclustError("The source is empty or has no usable value, so there is nothing to refine with.")
        boundaries = self.first_clusters[1:-1]
        model_totals, model_origins = np.split(totals, boundaries, axis=1), np.split(self.origins, boundaries)
        return tuple(map(self._build_model, self.models, model_totals, model_origins, strict=True))

    def _build_model(self, model: Model, totals: Float64Array, origins: Float64Array) -> Model:
        """Refine one model, given the rows of `totals` and `origins` for its clusters."""
        n_dimensions, term_weights = model.schema.n_dimensions, totals[0]
        non_null_weight, value_sum, value_sum_sq = totals[:, :, 1 : self.first_terms[0]]
        shift = divide_or_zero(value_sum, non_null_weight)
        mean = np.where(non_null_weight > 0, origins + shift, 0.0)
        deviation_sq = np.maximum(value_sum_sq - shift * value_sum, 0)
        observed = CF(
            n=term_weights[:, 0],
            non_null_weight=non_null_weight[:, :n_dimensions],
            mean=mean[:, :n_dimensions],
            deviation_sq=deviation_sq[:, :n_dimensions],
            counts=term_weights[:, self._get_slot_terms(model)],
        )
        is_empty, is_sparse = observed.n == 0, np.zeros(observed.mean.shape, np.bool_)
        if model.summary.min_row_count > 1:
            is_sparse = find_sparse_means(estimate_row_counts(observed, model.summary))
            # A dimension that the fit left empty has no deviation to round by.
            observed = observed.clear_dimensions(is_sparse & (model.summary.overall.non_null_weight == 0))
            observed = round_sparse_means(observed, is_sparse, model.summary)
        if not self._recentre:
            return model if is_empty.all() else replace(model, clusters=observed, sizes_estimated=False)

        # An empty cluster keeps its previous CF or, if that is empty too, takes the sum of its leaf entries.
        leaf_sums = model.summary.leaves.sum_by_group(model.leaf_clusters, model.k)
        alternatives = CF.concatenate([observed, model.clusters, leaf_sums])
        choice = is_empty * (1 + (model.clusters.n == 0))
        clusters = alternatives.take(np.arange(model.k) + model.k * choice)

        # `transform_cf` only approximates the moments of asinh-transformed values, and the pass has the exact ones.
        scaled, asinh_dimensions = model.scaler.transform_cf(clusters), _find_asinh_dimensions(model)
        in_scaled = np.ix_(~is_empty, np.searchsorted(model.scaler.used_dimensions, asinh_dimensions))
        in_terms = np.ix_(~is_empty, n_dimensions + np.searchsorted(self.asinh_dimensions, asinh_dimensions))
        scaled.cf.mean[in_scaled], scaled.cf.deviation_sq[in_scaled] = mean[in_terms], deviation_sq[in_terms]

        scaled = replace(scaled, cf=rescale_to_row_units(scaled.cf, model.summary))
        leaves = scale_leaves(model.summary, model.scaler)
        method = cast(RefinableMethod, get_method(model.options.method_name))
        clustering = method.recentre(scaled, leaves, model.leaf_clusters)
        clustering = round_sparse_centres(clustering, is_sparse[:, model.scaler.used_dimensions])
        empty_notes = [
            f"Cluster {cluster_id} got no row in a Phase 4 pass and was kept as it was."
            for cluster_id in model.ids[is_empty]
        ]
        if min_share := model.options.min_share:
            sample = attach_simulated_sample(model).leaf_sample
            assert sample is not None
            constraint = SizeConstraint.from_sample(sample, model.scaler, min_share, model.k)
            clustering = constraint.adjust_biases(cast(CostModel, clustering)) or model.clustering
        notes = tuple(dict.fromkeys([*model.notes, *empty_notes]))
        return replace(model, clustering=clustering, clusters=clusters, notes=notes, sizes_estimated=True)

    def _get_slot_terms(self, model: Model) -> Int64Array:
        """Return the term of each slot of the model's vocabulary."""
        vocabulary = model.summary.vocabulary
        return np.asarray(np.arange(vocabulary.size) + (self.first_terms - vocabulary.offsets)[vocabulary.column_index])

    def _expand_to_clusters[Scalar: np.generic](self, by_model: NDArray[Scalar]) -> NDArray[Scalar]:
        """Repeat each model's row of `by_model` for each of its clusters."""
        return np.repeat(by_model, np.diff(self.first_clusters), axis=0)

    @cached_property
    def _cost_model(self) -> StackedCostModel:
        cost_models = [cast(CostModel, model.clustering) for model in self.models]
        return StackedCostModel(cost_models, [model.scaler for model in self.models])

    @cached_property
    def _transforms(self) -> Float64Array:
        """(K, t, 4) as in `FeatureScaler.transforms`. A model ignores the terms that it does not asinh-transform."""
        transforms = np.zeros((len(self.models), self.models[0].schema.n_dimensions, 4))
        for model_transforms, model in zip(transforms, self.models, strict=True):
            model_transforms[model.scaler.used_dimensions] = model.scaler.transforms
        return self._expand_to_clusters(transforms.take(self.asinh_dimensions, axis=1))

    @cached_property
    def _term_index(self) -> CategoryIndex:
        """The term of each known category. Categorical column j of model i is column `i * n_categorical + j`."""
        values, columns, terms = list[str](), [], []
        for model_index, model in enumerate(self.models):
            vocabulary = model.summary.vocabulary
            values += [value for column_values in vocabulary.values for value in column_values]
            columns.append(model_index * len(vocabulary.values) + vocabulary.column_index[vocabulary.known_slots])
            terms.append(self._get_slot_terms(model)[vocabulary.known_slots])
        return CategoryIndex(hash_strings(values), np.concatenate(columns), np.concatenate(terms))


def schedule_scans(passes: int) -> list[bool]:
    """Return the argument `recentre` of `RefinementPass` for each scan of the source.

    Moving the centres changes labels, so a last scan only counts the rows of each cluster.
    """
    return [True] * passes + [False] if passes else []


def _find_asinh_dimensions(model: Model) -> Int64Array:
    """Return the used dimensions that `model` asinh-transforms."""
    used_dimensions = model.scaler.used_dimensions
    return used_dimensions[model.scaler.asinh_scale[used_dimensions] > 0]


@kernel
def _sum_numeric_terms(
    numbers: Float64Array,
    asinh_dimensions: Int64Array,
    transforms: Float64Array,
    origins: Float64Array,
    runs: _ClusterRuns,
    output: PartialSums,
) -> int:
    """Write the terms 0 .. d + t of `numbers` (d, n_rows) to `output`, and return the number of entries."""
    (rows, offsets, clusters, weights), (output_cluster, output_term, sums) = runs, output
    d, size, values = len(numbers), 0, np.zeros(len(rows))
    for term in range(1 + d + len(asinh_dimensions)):
        if term:
            column = numbers[term - 1 if term <= d else asinh_dimensions[term - 1 - d]]
            for i in range(len(rows)):
                values[i] = column[np.uint64(rows[i])]
        for run, cluster in enumerate(clusters):
            if term > d:
                run_values = values[offsets[run] : offsets[run + 1]]
                standardize_values(run_values, transforms[cluster, term - 1 - d], run_values)
            origin = origins[cluster, term - 1] if term else 0.0
            non_null_weight = total = total_sq = 0.0
            for i in range(np.uint64(offsets[run]), np.uint64(offsets[run + 1])):
                difference = values[i] - origin
                difference, weight = (difference, weights[i]) if difference == difference else (0.0, 0.0)
                non_null_weight += weight
                total += weight * difference
                total_sq += weight * difference * difference
            output_cluster[size], output_term[size] = cluster, term
            sums[0, size], sums[1, size], sums[2, size] = non_null_weight, total, total_sq
            size += 1
    return size


@kernel
def _sum_categorical_terms(
    terms: Int32Array, rare_terms: Int64Array, n_terms: int, runs: _ClusterRuns, output: PartialSums, size: int
) -> int:
    """Append the weights of `terms` (n_categorical, n_rows) to the `size` entries of `output`; return the new size.

    `rare_terms` (K, n_categorical) gives the term of an UNKNOWN value.
    """
    (rows, offsets, clusters, weights), (output_cluster, output_term, sums) = runs, output
    latest_entry = np.full(n_terms, -1)
    for j in range(len(terms)):
        for run, cluster in enumerate(clusters):
            first_entry = size
            for i in range(offsets[run], offsets[run + 1]):
                term = terms[j, rows[i]]
                if term == MISSING:
                    continue
                if term == UNKNOWN:
                    term = rare_terms[cluster, j]
                if latest_entry[term] < first_entry:  # The first occurrence in this cluster.
                    latest_entry[term], output_cluster[size], output_term[size] = size, cluster, term
                    sums[0, size] = sums[1, size] = sums[2, size] = 0.0
                    size += 1
                sums[0, latest_entry[term]] += weights[i]
    return size
