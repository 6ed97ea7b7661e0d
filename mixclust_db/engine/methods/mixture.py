"""The default method: a mixture of normal and categorical distributions.

`mixture_em` defines the model, and `mixture_search` finds the clusters. This module runs them on the entries that
Phase 2 keeps, and converts the result to a cost model.
"""

from dataclasses import replace

import numpy as np

from mixclust_db.engine.cftree.cf import ScaledCF
from mixclust_db.engine.methods.base import EFFECTIVE_WEIGHTS, FitInput, FitResult
from mixclust_db.engine.methods.distant_groups import find_distant_groups
from mixclust_db.engine.methods.em import Costs, compute_moment_sums
from mixclust_db.engine.methods.leaf_clustering import LeafClusteringInput, compute_category_distances_sq
from mixclust_db.engine.methods.likelihood import Likelihood
from mixclust_db.engine.methods.mixture_em import MAX_PARENTS, Mixture
from mixclust_db.engine.methods.mixture_search import MixtureSearch
from mixclust_db.engine.methods.select_k import MIN_STABILITY, prepare_leaves
from mixclust_db.engine.methods.separation import SMALL_CLUSTER_SHARE
from mixclust_db.engine.model import Model
from mixclust_db.engine.scoring.cost_model import CostModel, restore
from mixclust_db.engine.scoring.kernels import NO_PARENT
from mixclust_db.engine.scoring.outliers import find_outlier_entries
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, divide_or_zero, sum_runs
from mixclust_db.engine.utils.threads import ONE_BLAS_THREAD

__all__ = ["fit", "recentre", "recover_effective_weights", "restore"]

MIN_COST_REDUCTION = 0.5  # In nats per row of one average cluster, to replace `initial_labels`. Empirical.
MAX_SPARE_GAIN = 0.1  # In nats per row. Halving a uniform distribution gains 0.09, and a normal one less.
MIN_GROUP_PURITY = 0.999  # Empirical: EM may stop while a group's cluster still holds the tail of another.
NEWTON_ITERATIONS = 30


def fit(fit_input: FitInput) -> FitResult:
    """Fit the mixture to the leaf entries."""
    with ONE_BLAS_THREAD:  # Setting the limit once is cheaper than setting it for each product.
        data = prepare_leaves(fit_input)
        search = MixtureSearch(data.distinct_statistics, data.k, bool(fit_input.options.partition_by))
        data, search, mixture = _give_spare_clusters_to_groups(data, search, search.find_mixture(data.k))

    if fit_input.initial_labels is not None and data.get_initial_clusters(fit_input.initial_labels) is not None:
        warm = _run_warm_start(search, fit_input.initial_labels[data.inlier_indices])
        # An update ends where one fit on all rows would, unless that result is arbitrary.
        if warm.state.cost < mixture.state.cost + MIN_COST_REDUCTION / data.k and not (
            fit_input.is_update and search.estimate_stability(data.k, search.find_start(data.k)) >= MIN_STABILITY
        ):
            mixture = warm

    mixture = _fill_empty_clusters(mixture)
    labels = mixture.state.labels
    if len(labels) < len(data.leaves):
        leaves = data.duplicates.merge(data.leaves)
        labels = search.estimator.assign_entries(leaves, mixture.regression, mixture.state.costs)
        labels[data.inlier_indices] = mixture.state.labels
    metrics = {
        "objective": mixture.state.cost,
        "log_likelihood": mixture.compute_log_likelihood(),
        "rounds": mixture.n_iterations,
        "set_aside": data.outlier_weight,
    }
    history = {EFFECTIVE_WEIGHTS: data.leaves.column_weights}
    return FitResult(_build_cost_model(data, mixture), labels, metrics=metrics, history=history, notes=data.notes)


def recentre(clusters: ScaledCF, leaves: ScaledCF, leaf_labels: Int64Array) -> CostModel:
    """Return the mixture whose components have the statistics `clusters`; see `RefinableMethod`.

    A pass sums no products of columns, so the slopes, the point masses and the ratio of each residual variance to the
    marginal one come from the leaf entries.
    """
    k = len(clusters)
    # A cluster that consists of outliers is a distant group, which keeps its entries.
    is_outlier = find_outlier_entries(leaves, min(k, len(leaves)))
    data = LeafClusteringInput(leaves, k, is_outlier & np.isin(leaf_labels, leaf_labels[~is_outlier]))
    search, a = MixtureSearch(data.distinct_statistics, k), len(data.duplicates.originals)
    labels = leaf_labels[data.inlier_indices]
    regression = search.estimator.run_em(labels, max_iterations=1).regression
    mixture = search.estimator.evaluate_labels(labels, k, regression)
    old, distinct_clusters = mixture.state.costs, data.duplicates.merge(clusters)
    if data.outlier_weight:
        distinct_clusters = _remove_outlier_effects(distinct_clusters, data, leaf_labels)
    new = Likelihood.from_statistics(search.statistics, search.statistics.entries).compute_costs(
        compute_moment_sums(distinct_clusters.cf), equal_priors=not search.has_structure(mixture)
    )

    dimensions, shift = np.append(np.arange(a), regression.dimensions), new.centre - old.centre[:, :a]
    residual_shift = shift[:, regression.dimensions] - (shift[:, regression.parents] * regression.slopes).sum(axis=2)
    costs = Costs(
        bias=new.bias,
        centre=np.hstack([new.centre, old.centre[:, a:] + residual_shift]),
        precision=old.precision * divide_or_zero(new.precision, old.precision[:, :a])[:, dimensions],
        offset=old.offset + (new.offset - old.offset[:, :a])[:, dimensions],
        category_cost=np.hstack([new.category_cost, old.category_cost[:, new.category_cost.shape[1] :]]),
    )
    state = mixture.moments.run_e_step(Costs(*map(np.ascontiguousarray, costs)))
    cost_model = _build_cost_model(data, mixture._replace(state=mixture.moments.fill_empty_clusters(state)))
    return replace(cost_model, category_distance_sq=compute_category_distances_sq(clusters))


def recover_effective_weights(model: Model) -> Float64Array:
    """Return the column weights of a format 1 model, as the factors that make its terms normalised log-densities."""
    cost_model, offsets = model.clustering, model.scaler.offsets
    assert isinstance(cost_model, CostModel)
    # offset = weight / 2 · log(π · weight / precision) may have two roots. The weight is at most the scaler's, so
    # the one that suits all clusters is found on a grid, and then refined by Newton's method.
    precision, offset = cost_model.precision, cost_model.offset
    grid = np.geomspace(1e-3, 1, 200)[:, None, None] * model.scaler.numeric_weight[model.scaler.used_dimensions]
    errors = np.abs(np.log(np.pi * grid / precision) / 2 - offset / grid).sum(axis=1)
    numeric = np.take_along_axis(grid[:, 0], errors.argmin(axis=0)[None], axis=0)[0]
    # The shares exp(-category_cost / weight) add up to 1.
    category_cost, inverse_weights = cost_model.category_cost[0], np.zeros(len(offsets) - 1)
    for _ in range(NEWTON_ITERATIONS):
        log_variance = np.log(np.pi * numeric / precision)
        slope, error = (log_variance + 1) / 2, numeric * log_variance / 2 - offset
        numeric = np.abs(numeric - (slope * error).sum(axis=0) / (slope**2).sum(axis=0))
        shares = np.exp(-category_cost * np.repeat(inverse_weights, np.diff(offsets)))
        inverse_weights += (sum_runs(shares, offsets) - 1) / np.maximum(
            sum_runs(shares * category_cost, offsets), 1e-300
        )
    default_weights = model.scaler.categorical_weight[model.scaler.used_categorical]
    return np.append(numeric, np.divide(1, inverse_weights, out=default_weights.copy(), where=inverse_weights > 0))


def _remove_outlier_effects(clusters: ScaledCF, data: LeafClusteringInput, leaf_labels: Int64Array) -> ScaledCF:
    """Return `clusters`, which a pass summed over all rows, without the effect of Phase 2's outliers on the dimensions.

    Each mean and variance changes as it does when the outliers are removed from the leaf entries.
    """
    leaves, k = data.duplicates.merge(data.leaves).cf, len(clusters)
    with_outliers = leaves.sum_by_group(leaf_labels, k)
    without_outliers = leaves.sum_by_group(np.where(data.is_outlier, -1, leaf_labels), k)
    ratio = np.where(with_outliers.variance > 0, divide_or_zero(without_outliers.variance, with_outliers.variance), 1)
    mean = clusters.cf.mean + without_outliers.mean - with_outliers.mean
    return replace(clusters, cf=clusters.cf._replace(mean=mean, deviation_sq=clusters.cf.deviation_sq * ratio))


def _run_warm_start(search: MixtureSearch, labels: Int64Array) -> Mixture:
    """Run EM from `labels`, and keep the clusters from collapsing."""
    return search.balance_clusters(search.estimator.run_em(labels), labels)


def _give_spare_clusters_to_groups(
    data: LeafClusteringInput, search: MixtureSearch, mixture: Mixture
) -> tuple[LeafClusteringInput, MixtureSearch, Mixture]:
    """Make each compact, distant group a cluster, as long as the other entries hardly need one."""
    if search.compute_separated_share(mixture.state.labels) == 1:  # No cluster is spare.
        return data, search, mixture
    if not (groups := find_distant_groups(data, mixture.state.labels)):
        return data, search, mixture
    has_cluster = [_has_own_cluster(data, mixture, group) for group in groups]
    n_groups, sizes = sum(has_cluster), np.bincount(mixture.state.labels, data.inliers.n, data.k)
    # If a group is the only structure, EM lets one of the other clusters absorb the rest.
    has_collapsed = np.count_nonzero(sizes < SMALL_CLUSTER_SHARE * sizes.mean()) > n_groups
    if n_groups >= data.k - 1 or (n_groups == len(groups) and not has_collapsed):
        return data, search, mixture

    # 1. Cluster the other entries, with one cluster fewer for each further group.
    is_excluded = data.is_outlier.copy()
    is_excluded[np.concatenate(groups)] = True
    others, other_search, other_mixture = data, search, mixture
    if (is_excluded != data.is_outlier).any():
        others = LeafClusteringInput(data.leaves, data.k, is_excluded)
        other_search = MixtureSearch(others.distinct_statistics, data.k)
        other_mixture = other_search.find_mixture(min(data.k - n_groups, len(others.inliers)))
    min_log_likelihood = other_mixture.compute_log_likelihood() - MAX_SPARE_GAIN
    while n_groups < min(len(groups), data.k - 1):
        smaller = other_search.find_mixture(min(data.k - n_groups - 1, len(others.inliers)))
        if smaller.compute_log_likelihood() < min_log_likelihood:
            break
        other_mixture, n_groups = smaller, n_groups + 1
    if not n_groups or other_mixture.state.costs.k + n_groups < data.k:
        return data, search, mixture

    # 2. Add the groups. Further EM iterations would again merge clusters that have no structure.
    labels = np.full(len(data.leaves), -1)
    labels[others.inlier_indices] = other_mixture.state.labels
    for rank, index in enumerate(np.argsort(np.logical_not(has_cluster), kind="stable")[:n_groups], 1):
        labels[groups[index]] = data.k - rank
    data = LeafClusteringInput(data.leaves, data.k, data.is_outlier & (labels < 0), data.notes)
    search = MixtureSearch(data.distinct_statistics, data.k)
    labels = labels[data.inlier_indices]
    if other_search.has_structure(other_mixture):
        return data, search, _run_warm_start(search, labels)
    return data, search, search.estimator.run_em(labels, max_iterations=1)


def _has_own_cluster(data: LeafClusteringInput, mixture: Mixture, group: Int64Array) -> bool:
    """Return whether the leaf entries `group` have MIN_GROUP_PURITY of the weight of a cluster of `mixture`."""
    labels, weights = mixture.state.labels, data.inliers.n
    group_weights = np.bincount(labels, weights * np.isin(data.inlier_indices, group))
    return bool((group_weights > MIN_GROUP_PURITY * np.bincount(labels, weights)).any())


def _fill_empty_clusters(mixture: Mixture) -> Mixture:
    """Return `mixture` with an entry in every cluster. A cluster that cannot get one is removed."""
    state = mixture.moments.fill_empty_clusters(mixture.state)
    if len(state.nonempty_clusters) < state.costs.k:
        state = mixture.moments.run_e_step(Costs(*(array[state.nonempty_clusters] for array in state.costs)))
    return mixture._replace(state=state)


def _build_cost_model(data: LeafClusteringInput, mixture: Mixture) -> CostModel:
    """Convert `mixture`, which is over the distinct dimensions, to a cost model over all dimensions."""
    (originals, indices, signs), regression = data.duplicates, mixture.regression
    bias, centre, precision, offset, category_cost = mixture.state.costs
    weights, n_categories = data.leaves.numeric_weight, data.leaves.offsets[-1]
    weight_shares = divide_or_zero(weights, data.distinct_statistics.entries.numeric_weight[indices])

    def select_terms(columns: Int64Array) -> tuple[Float64Array, Float64Array, Float64Array]:
        return centre[:, columns] * signs, precision[:, columns] * weight_shares, offset[:, columns] * weight_shares

    costs = Costs(bias, *select_terms(indices), category_cost[:, :n_categories])
    cost_model = data.build_cost_model(costs, mixture.state.labels)
    if len(regression.dimensions):
        columns = np.arange(len(originals))
        columns[regression.dimensions] = len(originals) + np.arange(len(regression.dimensions))
        parents, slopes = np.full((len(originals), MAX_PARENTS), NO_PARENT), np.zeros((len(originals), MAX_PARENTS))
        parents[regression.dimensions] = np.append(originals, NO_PARENT)[regression.parents]
        slopes[regression.dimensions] = regression.slopes
        cost_model = replace(
            cost_model,
            parents=parents[indices].astype(np.float64),
            slopes=slopes[indices] * signs[:, None],
            residual_terms=np.stack(select_terms(columns[indices])),
        )
    if len((masses := data.distinct_statistics.point_masses).dimensions):
        cost_model = replace(
            cost_model,
            mass_dimensions=originals[masses.dimensions].astype(np.float64),
            mass_limits=masses.limits,
            mass_cost=np.ascontiguousarray(category_cost[:, n_categories:].reshape(len(bias), -1, 2)),
        )
    return cost_model
