"""The dependence gain of a clustering: how much of the dependence between the columns its clusters explain.

It is the classification log-likelihood per row, minus that of one cluster, in a model where the ranks of the dimensions
are normal with one full covariance matrix. Unlike the mixture's likelihood, it does not reward a split that only fits
the skew, the tail or the point mass of one column. Nor does it reward slicing a linear correlation.
"""

import numpy as np

from mixclust_db.engine.methods.em import sum_by_label
from mixclust_db.engine.methods.mixture_em import RIDGE
from mixclust_db.engine.methods.separation import MAX_DIRECTIONS
from mixclust_db.engine.preprocessing.column_statistics import ColumnStatistics
from mixclust_db.engine.preprocessing.saliency import compute_rank_features
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, divide_or_zero, sum_runs
from mixclust_db.engine.utils.linear_algebra import compute_principal_axes


class DependenceGain:
    """Computes the gain of clusterings of the entries of `statistics`."""

    def __init__(self, statistics: ColumnStatistics) -> None:
        entries = self._entries = statistics.entries_with_indicators
        shares, cf = entries.n / statistics.total_weight, entries.cf
        ranks = compute_rank_features(cf)[::2].T / cf.n[:, None]
        ranks[:, statistics.point_masses.dimensions] = 0  # Their indicators represent them.
        ranks *= np.sqrt(np.minimum(entries.numeric_weight, 1))
        variances, axes = compute_principal_axes(ranks * np.sqrt(shares)[:, None], MAX_DIRECTIONS)
        within_entries = np.einsum("i,ij->j", shares, cf.variance) + statistics.min_variance + RIDGE
        points = ranks @ (axes / np.sqrt(variances + within_entries @ axes**2))
        self._parts = np.column_stack([shares, points * shares[:, None], cf.counts / statistics.total_weight])
        self._n_directions = len(variances)

    def compute_gain(self, labels: Int64Array) -> float:
        """Return the gain of the clusters `labels` (m,), in nats per row."""
        sums = sum_by_label(self._parts, labels, int(labels.max()) + 1)
        shares, totals, counts = np.split(sums, [1, 1 + self._n_directions], axis=1)
        within = np.eye(self._n_directions) - totals.T @ divide_or_zero(totals, shares)
        information = self._sum_log_shares(counts) - self._sum_log_shares(counts.sum(axis=0, keepdims=True))
        return float(information - np.linalg.slogdet(within)[1] / 2 + np.sum(shares * np.log(shares + (shares == 0))))

    def _sum_log_shares(self, counts: Float64Array) -> float:
        """Return the weighted log-likelihood of the categories of the clusters `counts` (k, V)."""
        column_index = self._entries.column_index
        shares = divide_or_zero(counts, sum_runs(counts, self._entries.offsets)[:, column_index])
        return float(np.sum(self._entries.categorical_weight[column_index] * counts * np.log(shares + (shares == 0))))
