"""Finding and recognising clusters that gaps separate, in the numeric columns.

All clusters share one covariance matrix here, so that neither the scale of a column nor correlation matters. The gain
of a clustering is its classification log-likelihood per row, minus that of one cluster. Cutting a normal or uniform
distribution gains nothing.
"""

import math
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.methods.em import sum_by_label
from mixclust_db.engine.methods.weighted_kmeans import WeightedPoints
from mixclust_db.engine.preprocessing.column_statistics import ColumnStatistics
from mixclust_db.engine.preprocessing.imputation import impute_missing_means
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int64Array, divide_or_zero
from mixclust_db.engine.utils.jit import kernel
from mixclust_db.engine.utils.linear_algebra import compute_principal_axes

# The distance between two means, over the sum of the two standard deviations along the discriminant. It is √3 = 1.73
# for the halves of a uniform distribution, less for those of a normal or skewed one, and 2 at four deviations apart.
MIN_SEPARATION_INDEX = 1.8
# The constants below are empirical.
MAX_DIRECTIONS = 32
ROWS_PER_DIRECTION = 20  # With fewer rows, a discriminant finds gaps by chance.
LOW_WEIGHT_BLUR = 0.02  # The share of its variance that is added to a column of half the highest weight.
MAX_EXTRA_GROUPS = 16  # The number of k-means groups beyond k that are merged again.
MAX_ROUNDS = 4  # Of reassignment, and of repeating a search under the covariance that it found.
SMALL_CLUSTER_SHARE = 0.25  # Of the average size. The end of a tail passes MIN_SEPARATION_INDEX only if it is smaller.
TAIL_START = 0.6  # As a share of the distance from a cluster to a small neighbour, along their discriminant.
MIN_RELATIVE_GAIN = 0.05  # In nats per row of one average cluster: the gain for which a search is repeated.


class ClusterGeometry(NamedTuple):
    """k clusters in the d directions of a `SeparationSpace`."""

    shares: Float64Array  # (k,)
    means: Float64Array  # (k, d)
    covariance: Float64Array  # (d, d) pooled within the clusters


class MergePath(NamedTuple):
    """The result of merging g groups, two at a time. Row i of `parents` and element i of `gains` are for k = i + 1."""

    groups: Int64Array  # (m,) the group of each entry
    parents: Int64Array  # (g, g) a representative of each group's cluster
    gains: Float64Array  # (g,) up to a constant

    def get_labels(self, k: int) -> Int64Array:
        """Return (m,) the labels with `k` clusters, or g if that is lower."""
        return compact_labels(self.parents[min(k, len(self.parents)) - 1])[self.groups]


def compact_labels(labels: np.ndarray) -> Int64Array:
    """Renumber non-negative `labels` so that no label is unused."""
    new_labels: Int64Array = (np.cumsum(np.bincount(labels) > 0) - 1)[labels]
    return new_labels


class SeparationSpace:
    """The entries of `statistics` on the leading principal axes of their dimensions.

    Dimensions with a point mass are left out, because the gap beside one is seldom a gap between clusters.

    Attributes:
        n_directions: d. If it is 0, no method may be called.
    """

    def __init__(self, statistics: ColumnStatistics, saliency: Float64Array) -> None:
        """`saliency` (a,) decides which directions are kept, if there are too many."""
        entries = impute_missing_means(statistics.entries)
        self._total_weight, self._shares = statistics.total_weight, entries.n / statistics.total_weight
        weights = entries.numeric_weight * ~(statistics.has_frequent_value & entries.has_final_weights)
        weights[statistics.point_masses.dimensions] = 0
        max_directions = int(min(MAX_DIRECTIONS, max(2, self._total_weight // ROWS_PER_DIRECTION)))
        scale = np.sqrt(weights * (saliency if len(weights) > max_directions else 1) / statistics.variance)
        centred = entries.cf.mean - np.einsum("i,ij->j", self._shares, entries.cf.mean)
        axes = compute_principal_axes(centred * scale * np.sqrt(self._shares)[:, None], max_directions)[1]

        self._loadings = axes * scale[:, None]  # (a, d)
        self._points = centred @ self._loadings  # (m, d)
        self.n_directions = axes.shape[1]
        blur = LOW_WEIGHT_BLUR * (divide_or_zero(entries.column_weights.max(), entries.numeric_weight) - 1)
        min_variance = statistics.min_variance + np.maximum(blur, 0) * statistics.variance
        self._entry_variances = entries.cf.variance + min_variance  # (m, a)
        self._weighted_points = np.column_stack([self._shares, self._points * self._shares[:, None]])
        within_entries = np.einsum("i,ij->j", self._shares, self._entry_variances)
        self._covariance = self._weighted_points[:, 1:].T @ self._points
        self._covariance += (self._loadings.T * within_entries) @ self._loadings

    def compute_gain(self, labels: Int64Array) -> float:
        """Return the gain of the clusters `labels` (m,), in nats per row."""
        shares, _, covariance = self._describe_clusters(labels)
        log_ratio = np.linalg.slogdet(self._covariance)[1] - np.linalg.slogdet(covariance)[1]
        return float(log_ratio / 2 + shares @ np.log(shares + (shares == 0)))

    def compute_separation(self, labels: Int64Array) -> Float64Array:
        """Return each non-empty cluster's lowest separation index, over the index that chance may give. 1 is a gap."""
        labels = compact_labels(labels)
        shares, means, covariance = self._describe_clusters(labels)
        k, row_counts = len(shares), shares * self._total_weight
        if k == 1:
            return np.zeros(1)
        # Element (c, other) is for the rows of c, along the discriminant of c against the other.
        directions = np.linalg.solve(covariance, means.T)
        scores = (self._points - means[labels]) @ directions
        differences = scores[np.arange(len(labels)), labels, None] - scores
        variances = sum_by_label(differences**2 * self._shares[:, None], labels, k)
        within_entries = sum_by_label(self._entry_variances * self._shares[:, None], labels, k)
        coefficients = (self._loadings @ directions).T
        for c in range(k):
            variances[c] += (coefficients[c] - coefficients) ** 2 @ within_entries[c]
        deviations, products = np.sqrt(variances / shares[:, None]), means @ directions
        half_distances = np.diag(products)[:, None] - products
        index = divide_or_zero(half_distances + half_distances.T, deviations + deviations.T)

        # Fitting d coefficients inflates the index, and so does a deviation that is estimated from few rows.
        inflation = np.sqrt(self.n_directions / np.add.outer(row_counts, row_counts))
        inflation += 2 / np.minimum.outer(row_counts, row_counts)
        index /= MIN_SEPARATION_INDEX * (1 + inflation)
        np.fill_diagonal(index, np.inf)
        return np.asarray(index.min(axis=1))

    def detect_tail_clusters(self, labels: Int64Array) -> BoolArray:
        """Return for each non-empty cluster of `labels` (m,) whether it is only the end of a neighbour's tail.

        That is so if it is small, and its nearest larger neighbour has more rows beyond TAIL_START.
        """
        labels = compact_labels(labels)
        shares, means, covariance = self._describe_clusters(labels)
        is_tail = np.zeros(len(shares), np.bool_)
        for cluster in np.flatnonzero(shares < SMALL_CLUSTER_SHARE * shares.mean()):
            differences = means[cluster] - means
            directions = np.linalg.solve(covariance, differences.T).T
            distances_sq = np.einsum("cd,cd->c", differences, directions)
            nearest = int(np.where(shares > shares[cluster], distances_sq, np.inf).argmin())
            is_beyond = (self._points - means[nearest]) @ directions[nearest] > TAIL_START * distances_sq[nearest]
            is_tail[cluster] = self._shares[is_beyond & (labels == nearest)].sum() > shares[cluster]
        return is_tail

    def search_clusters(self, labels: Int64Array, k: int, n_starts: int) -> Int64Array:
        """Return the clustering of highest gain that is found from `labels` (m,) and from `n_starts` other starts."""
        # 1. In whitened coordinates, k-means is not drawn to the long axis of elongated clusters.
        random = np.random.default_rng(0)
        if n_starts:
            points = self._whiten_points(self._covariance)
            starts = (points.run_lloyd(points.initialize_centres(k, random)).labels for _ in range(n_starts))
            candidates = [labels, *map(self.reassign_entries, starts)]
            # Rounding keeps rounding errors from deciding between equal clusterings.
            labels = max(candidates, key=lambda candidate: round(self.compute_gain(candidate), 6))

        # 2. Finding too many groups and merging them keeps large clusters whole, and small ones apart.
        gain, n_groups = self.compute_gain(labels), min(k + min(k + 2, MAX_EXTRA_GROUPS), len(labels))
        for _ in range(MAX_ROUNDS):
            points = self._whiten_points(self._describe_clusters(labels).covariance)
            result = points.run_lloyd(points.initialize_centres(n_groups, random))
            # Where few groups are spare, seeding alone leaves some clusters without one.
            groups = (points.run_split_merge(result) if n_groups < 2 * k else result).labels
            candidate = self.reassign_entries(self._merge_groups(groups, k).get_labels(k))
            candidate_gain = self.compute_gain(candidate)
            if candidate.max() + 1 < k or candidate_gain < gain + MIN_RELATIVE_GAIN / k:
                break
            labels, gain = candidate, candidate_gain
        return labels

    def search_merge_path(self, n_groups: int) -> MergePath:
        """Return the merges of up to `n_groups` k-means groups, under the covariance of the best clustering found.

        The gains of the result are net of BIC's penalty.
        """
        points = WeightedPoints.from_vectors(self._points, self._shares)
        cluster_penalty = (self.n_directions + 1) * math.log(self._total_weight) / (2 * self._total_weight)
        best_path, best_gain = None, -np.inf
        for _ in range(MAX_ROUNDS):
            groups = points.run_lloyd(points.initialize_centres(n_groups, np.random.default_rng(0))).labels
            path = self._merge_groups(groups, 1)
            path = path._replace(gains=path.gains - cluster_penalty * np.arange(len(path.gains)))
            k = int(path.gains.argmax()) + 1
            labels = self.reassign_entries(path.get_labels(k))
            gain = self.compute_gain(labels) - cluster_penalty * k
            if best_path and gain < best_gain + MIN_RELATIVE_GAIN / k:
                break
            best_path, best_gain = path, gain
            points = self._whiten_points(self._describe_clusters(labels).covariance)
        assert best_path is not None
        return best_path

    def reassign_entries(self, labels: np.ndarray) -> Int64Array:
        """Improve `labels` (m,) by a few iterations of classification EM, which leave no cluster empty."""
        labels = compact_labels(labels)
        for _ in range(MAX_ROUNDS):
            shares, means, covariance = self._describe_clusters(labels)
            directions = np.linalg.solve(covariance, means.T)
            intercepts = np.log(shares) - np.einsum("cd,dc->c", means, directions) / 2
            new_labels = (self._points @ directions + intercepts).argmax(axis=1)
            if np.array_equal(new_labels, labels) or not np.bincount(new_labels, minlength=len(shares)).all():
                break
            labels = new_labels
        return labels

    def _describe_clusters(self, labels: Int64Array) -> ClusterGeometry:
        sums = sum_by_label(self._weighted_points, labels, int(labels.max()) + 1)
        means = divide_or_zero(sums[:, 1:], sums[:, :1])
        return ClusterGeometry(sums[:, 0].copy(), means, self._covariance - sums[:, 1:].T @ means)

    def _whiten_points(self, covariance: Float64Array) -> WeightedPoints:
        return WeightedPoints.from_vectors(self._points @ _compute_whitening(covariance), self._shares)

    def _merge_groups(self, groups: np.ndarray, k: int) -> MergePath:
        """Merge the `groups` (m,) until `k` remain. The path is undefined for fewer."""
        groups = compact_labels(groups)
        shares, means, covariance = self._describe_clusters(groups)
        path = MergePath(groups, np.zeros((len(shares), len(shares)), np.int64), np.zeros(len(shares)))
        _fill_merge_path(shares, means @ _compute_whitening(covariance), min(k, len(shares)), path.parents, path.gains)
        return path


def _compute_whitening(covariance: Float64Array) -> Float64Array:
    """Return the matrix that maps row vectors with `covariance` to ones with the identity."""
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray(axes / np.sqrt(np.maximum(variances, 1e-14 * variances[-1])))


@kernel
def _fill_merge_path(
    shares: Float64Array, means: Float64Array, k: int, parents: Int64Array, gains: Float64Array
) -> None:
    """Fill the arrays of a `MergePath` by merging the pair that loses the least gain. It changes `shares` and `means`.

    The covariance of `means` (g, d) within the groups is the identity. A merge adds a rank-one matrix to it, which
    multiplies its determinant by 1 + scatter, after which the means are whitened again.
    """
    g, d = means.shape
    direction, entropy_factor = np.empty(d), np.empty((g, g))
    for i in range(g):
        parents[g - 1, i] = i
    kept = -1
    for size in range(g, k, -1):
        current, changed = parents[size - 1], kept
        lowest, kept, removed, merged_scatter = np.inf, 0, 0, 0.0
        for i in range(g):
            for j in range(i if current[i] == i else 0):
                if current[j] != j:
                    continue
                total, distance_sq = shares[i] + shares[j], 0.0
                if changed in (-1, i, j):
                    entropy = shares[i] * math.log(total / shares[i]) + shares[j] * math.log(total / shares[j])
                    entropy_factor[i, j] = math.exp(-2 * entropy)
                for axis in range(d):
                    distance_sq += (means[i, axis] - means[j, axis]) ** 2
                scatter = distance_sq * shares[i] * shares[j] / total
                if (1 + scatter) * entropy_factor[i, j] < lowest:
                    lowest, kept, removed, merged_scatter = (1 + scatter) * entropy_factor[i, j], j, i, scatter
        gains[size - 2] = gains[size - 1] - math.log(lowest) / 2
        shares[kept] += shares[removed]
        norm_sq = 1e-300
        for axis in range(d):
            direction[axis] = means[removed, axis] - means[kept, axis]
            means[kept, axis] += direction[axis] * shares[removed] / shares[kept]
            norm_sq += direction[axis] ** 2
        for i in range(g):
            parents[size - 2, i] = kept if current[i] == removed else current[i]
            projection = 0.0
            for axis in range(d):
                projection += means[i, axis] * direction[axis]
            for axis in range(d):
                means[i, axis] -= (1 - 1 / math.sqrt(1 + merged_scatter)) * projection / norm_sq * direction[axis]
