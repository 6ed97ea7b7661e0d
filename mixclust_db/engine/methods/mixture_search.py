"""The search for the mixture's clusters. It takes no seed.

EM finds only a local optimum, and on real tables the most likely optimum often follows a quirk of one column. So EM
runs from a few starts only. Each is k-means on the leading principal components of one view of the columns, which is a
problem small enough for restarts to find its global optimum.
"""

from enum import Enum, auto
from functools import cached_property, partial

import numpy as np

from mixclust_db.engine.methods.dependence_gain import DependenceGain
from mixclust_db.engine.methods.mixture_em import MAX_ITERATIONS, Mixture, MixtureEstimator
from mixclust_db.engine.methods.separation import SeparationSpace, compact_labels
from mixclust_db.engine.methods.weighted_kmeans import TOLERANCE, KMeansResult, WeightedPoints
from mixclust_db.engine.preprocessing.column_statistics import ColumnStatistics
from mixclust_db.engine.preprocessing.saliency import Saliency, compute_saliency
from mixclust_db.engine.scoring.outliers import MIN_COMPACT_GROUP_WEIGHT
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array
from mixclust_db.engine.utils.linear_algebra import compute_principal_axes
from mixclust_db.engine.utils.statistics import compute_adjusted_rand_index
from mixclust_db.engine.utils.threads import map_in_parallel

# The constants below are empirical.
# The number of k-means runs trades time against stability. The lower one serves where there are many searches, as with
# `partition_by`. It is also the majority at which runs end: that many more have reached the best error than missed it.
MIN_STARTS, MAX_STARTS = 8, 24
SEPARATED_MAJORITY = 3  # It suffices if gaps separate the clusters.
START_BUDGET = 330_000  # Entries times centres, over all runs. At a large k, one run's moves find most of the gain.
MAX_COMPONENTS = 64
MAX_NUMERIC_COLUMNS_PER_CATEGORICAL = 2  # In a mixed table. A view of a few flags would only add unstable candidates.
WHITENING_RIDGE = 0.05  # As a share of the largest variance. It keeps whitening from amplifying noise.
MIN_GAIN = 0.03  # In nats per row. Below it, a mixture is no better than one cluster, or than another mixture.
LIKELIHOOD_WEIGHT = 0.5  # In the score of a mixture. Results change little between 0.25 and 1.
TINY_CLUSTER_SHARE = 0.1  # Of the average size. A cluster below it may be the end of a tail.
MAX_FORGONE_GAIN = 0.5  # In nats per row. Separating two normal clusters six deviations apart gains as much.
CLEAR_SEPARATION = 1.2  # In the unit of `compute_separation`: five standard deviations between two normal clusters.
MIN_SEPARATED_SHARE = 0.9  # Among many clusters, a few may touch.
RESAMPLE_SHAPE = 4.0  # Gamma weights of this shape vary as in an 80% subsample.


class View(Enum):
    """The saliency-weighted columns on whose principal components a start runs."""

    ALL = auto()
    WHITENED_NUMERIC = auto()  # Whitening keeps k-means from cutting the long axis of elongated clusters.
    CATEGORICAL = auto()  # Finds groups of categories beside a continuum of correlated numbers.


class MixtureSearch:
    """Fits mixtures of up to `max_k` clusters to the entries of `statistics`."""

    def __init__(self, statistics: ColumnStatistics, max_k: int, is_partition: bool = False) -> None:
        self.statistics, self.entries = statistics, statistics.entries_with_indicators
        self._max_starts = MIN_STARTS if is_partition else MAX_STARTS
        self._n_components = min(2 * max_k, MAX_COMPONENTS)
        n_numeric, n_categorical = len(self.entries.numeric_weight), len(statistics.entries.categorical_weight)
        has_both_kinds = 0 < n_numeric <= MAX_NUMERIC_COLUMNS_PER_CATEGORICAL * n_categorical
        self._is_mixed = has_both_kinds and not self.entries.has_final_weights
        self._separated_shares: dict[bytes, float] = {}

    @cached_property
    def saliency(self) -> Saliency:
        return compute_saliency(self.statistics)

    @cached_property
    def estimator(self) -> MixtureEstimator:
        return MixtureEstimator(self.statistics)

    @cached_property
    def space(self) -> SeparationSpace | None:
        """The space in which gaps are sought, or None if no dimension suits it."""
        n_numeric = len(self.entries.numeric_weight)
        space = SeparationSpace(self.statistics, self.saliency.factors[:n_numeric]) if n_numeric else None
        return space if space and space.n_directions else None

    def find_mixture(self, k: int) -> Mixture:
        """Return a mixture of `k` clusters, or of fewer if too few entries differ."""
        if k == 1:
            return self.estimator.single_cluster
        start, mixture = self._fit_view(k, View.ALL)
        if self._is_mixed and not self._has_gaps(mixture.state.labels):
            start, mixture = self._compare_views(k, start, mixture)
        return self._find_separated_mixture(mixture, k) or self.balance_clusters(mixture, start)

    def _fit_view(self, k: int, view: View) -> tuple[Int64Array, Mixture]:
        """Return the start in `view`, and the mixture that EM reaches from it."""
        start = self.find_start(k, view, MAX_STARTS if view is View.ALL else MAX_STARTS // 2)
        return start, self.estimator.run_em(start)

    def _compare_views(self, k: int, start: Int64Array, mixture: Mixture) -> tuple[Int64Array, Mixture]:
        """Return the result of `_fit_view` with the best score, given that of View.ALL."""
        views = [View.WHITENED_NUMERIC, View.CATEGORICAL]
        results = [(start, mixture), *map_in_parallel(partial(self._fit_view, k), views, self.estimate_fit_cost(k))]
        # Uneven categories that explain no dependence would win by their low entropy alone.
        if self._dependence_gain.compute_gain(results[-1][1].state.labels) <= 0:
            results.pop()
        # A view may have fewer than k distinct points, and must not win by leaving clusters almost empty.
        sizes = [np.bincount(result.state.labels, self.entries.n, k).min() for _, result in results]
        min_size = min(sizes[0], TINY_CLUSTER_SHARE * self.statistics.total_weight / k)
        scores = np.where(np.less(sizes, min_size), -np.inf, [self._compute_score(result) for _, result in results])
        scores[0] += MIN_GAIN
        return results[int(np.argmax(np.round(scores, 6)))]

    def _compute_score(self, mixture: Mixture) -> float:
        """Return the dependence gain of `mixture` plus a part of its own log-likelihood, in nats per row.

        The first overlooks gaps, which ranks close, and the second rewards fitting the shape of one column. Only in a
        mixed table does the first count.
        """
        gain = self._dependence_gain.compute_gain(mixture.state.labels) if self._is_mixed else 0
        return gain - LIKELIHOOD_WEIGHT * mixture.state.cost

    @cached_property
    def _dependence_gain(self) -> DependenceGain:
        return DependenceGain(self.statistics)

    def estimate_fit_cost(self, k: int) -> int:
        """Return the `values_per_item` of a task that finds a start or runs EM."""
        return self.entries.centres.size * k * MAX_ITERATIONS

    def balance_clusters(self, mixture: Mixture, start: Int64Array) -> Mixture:
        """Return `mixture`, which EM reached from `start` (m,), or a replacement in which no cluster has collapsed.

        Where clusters divide rows that have no structure, the largest one absorbs the others.
        """
        if not self._has_gaps(mixture.state.labels) and not self.has_structure(mixture):
            return self.estimator.run_em(start, equal_priors=True)
        labels, weights = mixture.state.labels, self.entries.n
        sizes, start_sizes = np.bincount(labels, weights), np.bincount(start + 1, weights)[1:]
        if len(sizes) != len(start_sizes) or not sizes.all():
            return mixture
        is_collapsed = sizes < TINY_CLUSTER_SHARE * np.minimum(start_sizes, sizes.mean())
        if is_collapsed.any():
            is_tail = self.space.detect_tail_clusters(labels) if self.space else False
            is_collapsed &= is_tail | (sizes < MIN_COMPACT_GROUP_WEIGHT)
        if not len(collapsed := np.flatnonzero(is_collapsed)):
            return mixture
        labels = np.where(np.isin(labels, collapsed), -1, labels)
        remaining = self.estimator.run_em(labels, max_iterations=1)
        if remaining.compute_log_likelihood() < mixture.compute_log_likelihood() - MIN_GAIN:
            return mixture
        for cluster in collapsed:
            largest = np.bincount(labels + 1, weights)[1:].argmax()
            labels[self._select_half(np.flatnonzero(labels == largest))] = cluster
        balanced = self.estimator.run_em(labels, max_iterations=1)
        return balanced if len(balanced.state.nonempty_clusters) == len(sizes) else mixture

    def _select_half(self, indices: Int64Array) -> Int64Array:
        """Return those of the entries `indices` that lie above their mean on their first principal axis."""
        weights, points = self.entries.n[indices], self.components[indices]
        centred = points - np.average(points, axis=0, weights=weights)
        axes = compute_principal_axes(centred * np.sqrt(weights / weights.sum())[:, None], 1)[1]
        return indices[(centred @ axes).sum(axis=1) > 0]

    def has_structure(self, mixture: Mixture) -> bool:
        """Return whether `mixture` is more likely than one cluster, by more than overfitting explains."""
        gain = mixture.compute_log_likelihood() - self.estimator.single_cluster.compute_log_likelihood()
        overfitting = (mixture.state.costs.k - 1) * self.entries.numeric_weight.sum() / self.statistics.total_weight
        return bool(gain > MIN_GAIN + overfitting)

    def find_start(self, k: int, view: View = View.ALL, max_starts: int = MAX_STARTS) -> Int64Array:
        """Return (m,) the labels of the best k-means result on the leading components of `view`."""
        points, ranks = self._build_points(k, view)
        max_starts = min(max_starts, self._count_starts(k))
        runs, n_missing = list[KMeansResult](), SEPARATED_MAJORITY
        while n_missing > 0 and len(runs) < max_starts:
            # A batch is the fewest runs that could end the search, so it does not depend on the number of threads.
            randoms = [np.random.default_rng(seed) for seed in range(len(runs), max_starts)[:n_missing]]
            runs += map_in_parallel(partial(points.run_kmeans, k), randoms, points.estimate_iteration_cost(k))
            # Comparing in float32 keeps rounding errors from deciding between equal results.
            best = min(runs, key=lambda run: np.float32(run.error))
            labels = compact_labels(best.labels[ranks])
            majority = sum(1 if run.error <= best.error * (1 + TOLERANCE) else -1 for run in runs)
            n_missing = 0 if majority >= SEPARATED_MAJORITY and self._has_gaps(labels) else MIN_STARTS - majority
        if labels.max() + 1 < k:
            # Entries may coincide on the components and differ elsewhere, such as in their missing values.
            spare = np.delete(np.arange(len(labels)), np.unique(labels, return_index=True)[1])[: k - labels.max() - 1]
            labels[spare] = labels.max() + 1 + np.arange(len(spare))
        return labels

    def _count_starts(self, k: int) -> int:
        """Return the number of k-means runs that a search for `k` clusters may use."""
        return max(min(self._max_starts, START_BUDGET // (k * len(self.entries))), 1)

    def estimate_stability(self, k: int, start: Int64Array) -> float:
        """Return the mean adjusted Rand index between `start` and k-means results on randomly reweighted entries."""
        points, ranks = self._build_points(k, View.ALL)
        random, indices = np.random.default_rng(1), []
        for _ in range(min(self._max_starts // 2, MIN_STARTS)):
            resampled = points._replace(weights=points.weights * random.gamma(RESAMPLE_SHAPE, size=len(ranks)))
            labels = resampled.run_kmeans(k, random).labels[ranks]
            indices.append(compare_labels(start, labels.astype(np.int64), self.entries.n))
        return float(np.mean(indices))

    def compute_separated_share(self, labels: Int64Array) -> float:
        """Return the share of the clusters `labels` (m,) that a clear gap separates from all others."""
        if self.space and (key := labels.tobytes()) not in self._separated_shares:
            self._separated_shares[key] = float(np.mean(self.space.compute_separation(labels) > CLEAR_SEPARATION))
        return self._separated_shares.get(labels.tobytes(), 0.0)

    def _has_gaps(self, labels: Int64Array) -> bool:
        """Return whether most of the clusters `labels` (m,) are separated."""
        return self.compute_separated_share(labels) > 0.5

    def _find_separated_mixture(self, mixture: Mixture, k: int) -> Mixture | None:
        """Return a mixture whose clusters gaps separate, which is `mixture` itself if they do so there, or None."""
        space, labels = self.space, mixture.state.labels
        if space is None:
            return None
        has_converged = mixture.n_iterations < MAX_ITERATIONS
        if self.compute_separated_share(labels) == 1 and has_converged and not space.detect_tail_clusters(labels).any():
            return mixture
        # In a mixed table, View.WHITENED_NUMERIC has taken the place of the whitened starts.
        n_starts = 0 if self._is_mixed or self._has_gaps(labels) else min(self._count_starts(k) // 2, MIN_STARTS)
        candidate = space.search_clusters(labels, k, n_starts)
        if (
            candidate is labels
            or candidate.max() + 1 < k
            or self.compute_separated_share(candidate) < MIN_SEPARATED_SHARE
            or space.detect_tail_clusters(candidate).any()
            or space.compute_gain(candidate) <= space.compute_gain(labels)
        ):
            return None
        separated = self.estimator.run_em(candidate)
        is_better = self._compute_score(separated) > self._compute_score(mixture)
        return separated if is_better and not self._trades_clusters_for_outliers(separated, mixture) else None

    def _trades_clusters_for_outliers(self, separated: Mixture, mixture: Mixture) -> bool:
        """Return whether `separated` has tiny clusters, and its other rows need the clusters that `mixture` gives them.

        Isolating the rare values of a nearly constant column raises the likelihood more than any real structure does.
        """
        labels, k = separated.state.labels, mixture.state.costs.k
        sizes = np.bincount(labels, self.entries.n)
        is_tiny = (sizes < TINY_CLUSTER_SHARE * sizes.mean())[labels]
        if not is_tiny.any():
            return False
        both = self.estimator.run_em(
            compact_labels(np.where(is_tiny, k + labels, mixture.state.labels)), max_iterations=1
        )
        return both.compute_log_likelihood() > separated.compute_log_likelihood() + MAX_FORGONE_GAIN

    @cached_property
    def components(self) -> Float64Array:
        """(m, c) the entries on the principal axes of View.ALL."""
        return self._compute_components(View.ALL)

    def _compute_components(self, view: View) -> Float64Array:
        """Return (m, c) the entries on the principal axes of `view`."""
        entries, n_numeric = self.entries, len(self.entries.numeric_weight)
        factors = np.append(self.saliency.factors[:n_numeric], self.saliency.factors[n_numeric:][entries.column_index])
        columns = {View.WHITENED_NUMERIC: np.s_[:n_numeric], View.CATEGORICAL: np.s_[n_numeric:]}.get(view, np.s_[:])
        shares, centres = entries.n / self.statistics.total_weight, entries.centres[:, columns]
        centred = (centres - np.einsum("i,ij->j", shares, centres)) * np.sqrt(factors[columns])
        variances, axes = compute_principal_axes(centred * np.sqrt(shares)[:, None], self._n_components)
        if not len(variances):
            return np.zeros((len(entries), 1))
        # Half whitening keeps many correlated columns from taking all clusters. In a mixed table the other views do.
        is_unwhitened = entries.has_final_weights or self._is_mixed
        exponent = 1 / 2 if view is View.WHITENED_NUMERIC else 0 if is_unwhitened else 1 / 4
        return np.asarray(centred @ (axes / (variances + WHITENING_RIDGE * variances[0]) ** exponent))

    def _build_points(self, k: int, view: View) -> tuple[WeightedPoints, Int64Array]:
        """Return the entries on the components of `view` for `k`, and the index of each entry among these points.

        The points are sorted by norm, so that the seeds of k-means do not depend on the order of the columns.
        """
        components = self.components if view is View.ALL else self._compute_components(view)
        vectors = components[:, : 2 * k if self.entries.has_final_weights else k + 1]
        order = np.argsort(np.einsum("ij,ij->i", vectors, vectors).astype(np.float32), kind="stable")
        return WeightedPoints.from_vectors(vectors[order], self.entries.n[order]), np.argsort(order)


def compare_labels(first: Int64Array, second: Int64Array, weights: Float64Array) -> float:
    """Return the adjusted Rand index of two labellings of entries with `weights`, in the limit of many rows."""
    shares = weights / weights.sum()
    in_both, in_first, in_second = (
        np.sum(np.bincount(labels, shares) ** 2) for labels in (first * (second.max() + 1) + second, first, second)
    )
    return float(compute_adjusted_rand_index(in_both, in_first, in_second, n_pairs=1))
