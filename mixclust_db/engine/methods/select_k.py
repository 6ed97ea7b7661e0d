"""Selecting k from the leaf entries.

k is the number of clusters that gaps separate, if there are such. Otherwise it is 1 if no column is salient, the k at
which the likelihood levels off if it does, and else the most stable k that a person can use. The likelihood
is that of the entries after `remove_skew`, and gaps are sought both before and after it.
"""

import math
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.cf import CF, ScaledCF
from mixclust_db.engine.methods.base import FitInput
from mixclust_db.engine.methods.leaf_clustering import LeafClusteringInput
from mixclust_db.engine.methods.mixture_em import Mixture, MixtureEstimator
from mixclust_db.engine.methods.mixture_search import (
    MIN_GAIN,
    MIN_SEPARATED_SHARE,
    MIN_STARTS,
    TINY_CLUSTER_SHARE,
    MixtureSearch,
)
from mixclust_db.engine.methods.separation import SeparationSpace
from mixclust_db.engine.methods.weighted_kmeans import KMeansResult, WeightedPoints
from mixclust_db.engine.preprocessing.imputation import impute_missing_means
from mixclust_db.engine.preprocessing.skew import remove_skew
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, compute_offsets, divide_or_zero, sum_runs
from mixclust_db.engine.utils.linear_algebra import compute_gram
from mixclust_db.engine.utils.threads import map_in_parallel
from mixclust_db.options import Options

MIN_USABLE_K, MAX_USABLE_K = 3, 10  # The range for data without separate clusters.
# The constants below are empirical.
MAX_CANDIDATE_K, MAX_PARTITION_CANDIDATE_K = 120, 20  # With `partition_by` there may be thousands of fits.
GROUPS_PER_CANDIDATE = 1.25  # The number of k-means groups that are merged, relative to the largest k.
PATH_COST_BUDGET = 2.5e8  # The cost of one k-means iteration, summed over all k.
MIN_ROWS_PER_CLUSTER = 4  # On average. Fewer rows give no reliable variance.
LOOKAHEAD = 3  # The number of larger k with which a bend is compared.
MIN_SHARP_BEND = 2.0
CLUSTER_PENALTY = 0.04  # The share of the best gain, or the stability, that each further cluster must add.
PLATEAU_GAIN_SHARE = 0.9  # The share of the best gain at which the likelihood counts as level.
MIN_BIPARTITION_GAIN_SHARE = 0.6  # Below it, one gap in a table does not make k = 2.
MIN_STABILITY = 0.8
# A small cluster needs a wider gap, because a long tail has narrow ones by chance.
SMALL_CLUSTER_SEPARATION = 1.5


class KSelection(NamedTuple):
    """The chosen number of clusters."""

    k: int
    is_arbitrary: bool = False  # Whether k is only a usable number of parts of data without separate groups.

    @property
    def notes(self) -> tuple[str, ...]:
        if self.is_arbitrary:
            return (f"The data has no separate groups; k is {self.k} because that divides it most stably.",)
        return ("The data has no separate groups, so k is 1; give k to divide it anyway.",) if self.k == 1 else ()


class KCriteria(NamedTuple):
    """The criteria for each candidate k. Element i of `gain`, `bend` and `labels` is for k = i + 1."""

    gain: Float64Array
    bend: Float64Array  # The error reduction at k, divided by the largest of the next ones; NaN at the ends.
    chosen: int
    inlier_indices: Int64Array  # The leaf entries that Phase 2 keeps.
    labels: list[Int64Array]  # Their labels at each k.

    def compute_within_errors(self, leaves: ScaledCF) -> Float64Array:
        """Return for each k the lowest within-cluster error of a clustering with at most k clusters."""
        inliers, sizes = leaves.cf.take(self.inlier_indices), range(1, len(self.labels) + 1)
        clusters = replace(leaves, cf=CF.concatenate(list(map(inliers.sum_by_group, self.labels, sizes, strict=True))))
        errors = sum_runs(clusters.n * clusters.radius_sq, compute_offsets(sizes)) / inliers.n.sum()
        return np.minimum.accumulate(errors)


def prepare_leaves(fit_input: FitInput) -> LeafClusteringInput:
    """Run Phase 2 on the leaf entries for `options.k`, or for the selected k if that is None."""
    if fit_input.options.k:
        return LeafClusteringInput(fit_input.leaves, fit_input.options.k)
    selection = KSelector(fit_input.leaves, fit_input.options).choose_k()
    return LeafClusteringInput(fit_input.leaves, selection.k, notes=selection.notes)


def select_k(entries: ScaledCF, options: Options) -> int:
    """Return the number of clusters for `entries`."""
    return KSelector(entries, options).choose_k().k


def compute_k_criteria(leaves: ScaledCF, options: Options) -> KCriteria:
    """Cluster `leaves` for each candidate k, and return the criteria and the chosen k."""
    return KSelector(leaves, options).compute_criteria()


class KSelector:
    """Computes each criterion for k when the rule first needs it."""

    def __init__(self, leaves: ScaledCF, options: Options) -> None:
        self._data, self._options = LeafClusteringInput(leaves, MAX_USABLE_K // 2), options
        statistics, is_partition = self._data.distinct_statistics, bool(options.partition_by)
        self._max_k = min(
            MAX_PARTITION_CANDIDATE_K if is_partition else MAX_CANDIDATE_K,
            len(self._data.inliers),
            max(1, int(statistics.total_weight / MIN_ROWS_PER_CLUSTER)),
        )
        self._search = MixtureSearch(statistics, MAX_USABLE_K, is_partition)
        labels = self._find_separated_labels(self._search.space)
        self._statistics = remove_skew(statistics, labels) if labels.max() < MAX_USABLE_K else statistics
        if self._statistics is not statistics:
            self._search = MixtureSearch(self._statistics, MAX_USABLE_K, is_partition)
            labels = max(labels, self._find_separated_labels(self._search.space), key=np.max)
        self._separated_labels = labels

    def choose_k(self) -> KSelection:
        """Apply the rule that the module docstring states."""
        separated_k = int(self._separated_labels.max()) + 1
        n_numeric, is_relevant = len(self._statistics.variance), self._search.saliency.is_relevant
        # Gaps are sought in the numeric columns only, so categorical ones may divide those clusters further.
        has_categories = is_relevant[n_numeric : n_numeric + len(self._data.leaves.categorical_weight)].any()
        if not is_relevant.any() or separated_k > MAX_USABLE_K or (separated_k > 2 and not has_categories):
            return KSelection(separated_k)
        if self._usable_gains.max() < MIN_GAIN + self._compute_unmodelled_correlation_gain():
            return KSelection(separated_k)

        gain_shares = self._usable_gains / self._usable_gains.max()
        plateau_k = int(np.argmax(gain_shares - CLUSTER_PENALTY * np.arange(len(gain_shares)))) + 1
        if plateau_k == MAX_USABLE_K and has_categories and (bend_k := self._find_sharp_bend()):
            return KSelection(bend_k)
        has_plateau = gain_shares[plateau_k - 1] >= PLATEAU_GAIN_SHARE
        has_plateau = has_plateau and self._estimate_stability(plateau_k) >= MIN_STABILITY
        if separated_k > 2 or (separated_k == 2 and gain_shares[1] >= MIN_BIPARTITION_GAIN_SHARE):
            return KSelection(max(separated_k, plateau_k) if has_plateau and has_categories else separated_k)
        if plateau_k < MIN_USABLE_K and gain_shares[plateau_k - 1] >= 1 - CLUSTER_PENALTY:
            return KSelection(plateau_k)
        if has_plateau and plateau_k >= MIN_USABLE_K:
            return KSelection(plateau_k)
        candidates = range(MIN_USABLE_K, len(gain_shares) + 1)
        return KSelection(self._find_most_stable_k(candidates), is_arbitrary=True)

    def compute_criteria(self) -> KCriteria:
        """Return the criteria for every candidate k."""
        chosen = self.choose_k().k
        labels = [result.labels.astype(np.int64) for result in self._kmeans_path]
        # The path may end early for a wide table, and does not follow the covariance within the clusters.
        labels += [self._search.find_start(k) for k in range(len(labels) + 1, chosen)]
        if chosen > len(labels):
            labels.append(self._separated_labels)
        regression, gains = self._usable_mixtures[-1].regression, self._usable_gains.tolist()
        for k in range(len(gains) + 1, len(labels) + 1):
            start = self._separated_labels if k == self._separated_labels.max() + 1 else labels[k - 1]
            gains.append(self._compute_gain(self._estimator.evaluate_labels(start, k, regression)))
        bends = np.append(self._bends, np.full(len(labels) - len(self._bends), np.nan))
        return KCriteria(np.array(gains[: len(labels)]), bends, chosen, self._data.inlier_indices, labels)

    def _find_separated_labels(self, space: SeparationSpace | None) -> Int64Array:
        """Return (m,) the clustering of highest gain that gaps separate in `space`, or one cluster."""
        labels = np.zeros(len(self._data.inliers), np.int64)
        if space is None or self._max_k == 1:
            return labels
        path = space.search_merge_path(min(int(GROUPS_PER_CANDIDATE * self._max_k), len(labels)))
        # Skewed or unequal clusters gain from being split, so walk down from the highest gain.
        k = min(int(path.gains.argmax()) + 1, self._max_k)
        while k > 1:
            candidate = space.reassign_entries(path.get_labels(k))
            sizes = np.bincount(candidate, self._data.inliers.n)
            required = np.where(sizes < TINY_CLUSTER_SHARE * sizes.mean(), SMALL_CLUSTER_SEPARATION, 1)
            n_touching = int(np.count_nonzero(space.compute_separation(candidate) <= required))
            if not n_touching or (k > MAX_USABLE_K and n_touching <= (1 - MIN_SEPARATED_SHARE) * k):
                return candidate
            k -= max(n_touching // 4, 1)  # One merge resolves about two touching clusters.
        return labels

    @cached_property
    def _estimator(self) -> MixtureEstimator:
        """The estimator over the relevant columns, so that neither skewed nor sparse noise gains from a cluster."""
        weights, is_relevant = self._search.entries.column_weights, self._search.saliency.is_relevant
        # A column with a weight above 1 would gain from every split on it.
        return MixtureEstimator(self._statistics, np.minimum(weights, 1) * (is_relevant | ~is_relevant.any()))

    @cached_property
    def _starts(self) -> list[Int64Array]:
        candidates = range(1, min(MAX_USABLE_K, self._max_k) + 1)
        find_start = partial(self._search.find_start, max_starts=MIN_STARTS)
        return map_in_parallel(find_start, candidates, self._search.components.size * MAX_USABLE_K**2)

    @cached_property
    def _usable_mixtures(self) -> list[Mixture]:
        separated_k = self._separated_labels.max() + 1
        starts = [self._separated_labels if k == separated_k else start for k, start in enumerate(self._starts, 1)]
        return map_in_parallel(self._estimator.run_em, starts, self._search.estimate_fit_cost(len(starts) // 2))

    @cached_property
    def _usable_gains(self) -> Float64Array:
        return np.array(list(map(self._compute_gain, self._usable_mixtures)))

    @cached_property
    def _single_log_likelihood(self) -> float:
        return self._usable_mixtures[0].compute_log_likelihood()

    def _compute_gain(self, mixture: Mixture) -> float:
        """Return the log-likelihood per row of `mixture` minus that of one cluster, net of BIC's penalty."""
        entries, total_weight = self._estimator.entries, self._statistics.total_weight
        n_parameters = 1 + 2 * entries.numeric_weight.sum()
        n_parameters += entries.categorical_weight @ np.maximum(np.diff(entries.offsets) - 1, 0)
        penalty = (mixture.state.costs.k - 1) * n_parameters * math.log(max(total_weight, 2)) / (2 * total_weight)
        return float(mixture.compute_log_likelihood() - self._single_log_likelihood - penalty)

    def _compute_unmodelled_correlation_gain(self) -> float:
        """Return the gain of one normal distribution with a full covariance over the mixture's single cluster.

        Slicing a cloud recovers some of the correlation that the limit on parents omits, which is no sign of clusters.
        """
        entries, regression = self._estimator.entries, self._usable_mixtures[0].regression
        dimensions, cf = np.arange(len(entries.numeric_weight)), regression.split_entries(entries.cf)[0]
        if not len(regression.dimensions):
            return 0.0
        dimensions[regression.dimensions] = len(dimensions) + np.arange(len(regression.dimensions))
        overall = cf.sum_all()
        scale = np.sqrt(cf.n[:, None] * overall.deviation_sq)
        scores = divide_or_zero((cf.mean - overall.mean) * cf.non_null_weight, scale)[:, dimensions]
        correlations = compute_gram(scores.T)
        np.fill_diagonal(correlations, 1 + 1e-9)
        chance = len(dimensions) ** 2 / (4 * self._statistics.total_weight)
        return max(float(-np.linalg.slogdet(correlations)[1] / 2 - chance), 0.0)

    def _find_most_stable_k(self, candidates: range) -> int:
        """Return the k of highest stability, net of CLUSTER_PENALTY for each cluster."""
        best_k, best_score = candidates.start, -np.inf
        for k in candidates:
            if 1 - CLUSTER_PENALTY * k <= best_score:
                break
            if (score := self._estimate_stability(k) - CLUSTER_PENALTY * k) > best_score:
                best_k, best_score = k, score
        return best_k

    def _estimate_stability(self, k: int) -> float:
        return self._search.estimate_stability(k, self._starts[k - 1])

    @cached_property
    def _kmeans_path(self) -> list[KMeansResult]:
        """A k-means result for each k, as far as the budget allows."""
        entries = impute_missing_means(self._search.entries if self._is_likelihood_based else self._data.inliers)
        if self._is_likelihood_based:
            entries = entries.replace_column_weights(entries.column_weights * self._search.saliency.factors)
        points = WeightedPoints.from_vectors(entries.centres, entries.n)
        affordable_k = int(math.sqrt(2 * PATH_COST_BUDGET / points.estimate_iteration_cost(1)))
        max_k = min(self._max_k, max(MAX_PARTITION_CANDIDATE_K, affordable_k))
        return _compute_kmeans_path(points, max_k, np.random.default_rng(0))

    @property
    def _is_likelihood_based(self) -> bool:
        return self._options.method_spec.is_likelihood_based

    @cached_property
    def _bends(self) -> Float64Array:
        return _compute_bends(np.array([result.error for result in self._kmeans_path]))

    def _find_sharp_bend(self) -> int | None:
        """Return the k above the usable range with the sharpest bend, if that is sharp."""
        bends = np.nan_to_num(self._bends[MAX_USABLE_K:])
        return int(bends.argmax()) + MAX_USABLE_K + 1 if bends.max(initial=0) >= MIN_SHARP_BEND else None


def _compute_kmeans_path(points: WeightedPoints, max_k: int, random: np.random.Generator) -> list[KMeansResult]:
    """Return a k-means result for each k from 1 to `max_k`, or to the number of distinct vectors."""
    path = [points.run_lloyd(points.initialize_centres(max_k, random), max_iterations=5)]
    while path[-1].k > 1:
        path.append(points.remove_centres(path[-1], 1, max_iterations=3))
    path.reverse()
    for i in range(1, max_k):
        if i <= MAX_USABLE_K or path[i].error >= path[i - 1].error:
            path[i] = min(path[i], points.add_centres(path[i - 1], 1), key=lambda result: result.error)
    return list(takewhile(lambda result: np.count_nonzero(np.bincount(result.labels)) == result.k, path))


def _compute_bends(errors: Float64Array) -> Float64Array:
    """Return `KCriteria.bend` for the k-means `errors` at each k."""
    reductions, bends = errors[:-1] - errors[1:], np.full(len(errors), np.nan)
    if (n := len(reductions) - LOOKAHEAD) > 0:
        later_reductions = np.max([reductions[step : step + n] for step in range(1, LOOKAHEAD + 1)], axis=0)
        bends[1 : 1 + n] = divide_or_zero(reductions[:n], np.maximum(later_reductions, 1e-9 * errors[0]))
    return bends
