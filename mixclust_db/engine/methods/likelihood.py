"""The mixture's normal and categorical distributions, with each cluster's parameters shrunk toward pooled ones."""

from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.cf import ScaledCF
from mixclust_db.engine.methods.em import Costs
from mixclust_db.engine.preprocessing.column_statistics import ColumnStatistics
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, divide_or_zero, sum_runs

# The weight of the pooled variance in a cluster's. Empirical: it stops a mostly constant column defining a cluster.
VARIANCE_SHRINKAGE = 0.3
MIN_PROBABILITY = 1e-12  # Keeps logarithms finite.


class Likelihood(NamedTuple):
    """The weights and priors that turn the moments of clusters (see `em`) into distributions."""

    offsets: Int64Array  # (b + 1,) as in `ScaledCF`
    column_index: Int64Array  # (V,)
    numeric_weight: Float64Array  # (a,)
    category_weight: Float64Array  # (V,) the weight of each category's column
    overall_mean: Float64Array  # (a,)
    overall_shares: Float64Array  # (V,)
    min_variance: Float64Array  # (a,)
    shrinkage: float  # The weight of the pooled variance in a cluster's.

    @staticmethod
    def from_statistics(statistics: ColumnStatistics, entries: ScaledCF) -> Likelihood:
        """Take the priors of the dimensions from `statistics`, and the categories and weights from `entries`."""
        counts = entries.cf.counts.sum(axis=0)
        shares = divide_or_zero(counts, sum_runs(counts, entries.offsets)[entries.column_index])
        return Likelihood(
            entries.offsets,
            entries.column_index,
            entries.numeric_weight,
            entries.categorical_weight[entries.column_index],
            statistics.overall.cf.mean[0],
            np.maximum(shares, MIN_PROBABILITY),
            statistics.min_variance,
            # Objects of few rows scatter more than others, which says nothing about their clusters.
            1.0 if entries.has_final_weights else VARIANCE_SHRINKAGE,
        )

    def compute_costs(self, sums: Float64Array, equal_priors: bool = False) -> Costs:
        """Return the negative log-likelihood of a row in each of the clusters `sums` (k, terms)."""
        a, sizes = len(self.min_variance), sums[:, 0]
        weights, totals, squares = (sums[:, 1 + part * a : 1 + (part + 1) * a] for part in range(3))
        mean, counts = divide_or_zero(totals, weights), sums[:, 1 + 3 * a :]
        variance = self.compute_variances(np.maximum(squares - totals * mean, 0), weights, self.shrinkage)
        priors = np.full(len(sizes), 1 / len(sizes)) if equal_priors else sizes / sizes.sum()
        return Costs(
            bias=-np.log(np.maximum(priors, MIN_PROBABILITY)),
            centre=np.where(weights > 0, mean, self.overall_mean),
            precision=self.numeric_weight / 2 / variance,
            offset=self.numeric_weight / 2 * np.log(2 * np.pi * variance),
            category_cost=-self.category_weight * np.log(self.compute_shares(counts)),
        )

    def compute_variances(self, deviation_sq: Float64Array, weights: Float64Array, shrinkage: float) -> Float64Array:
        """Return (k, a) the clusters' variances with a prior of one row, shrunk toward the pooled variance."""
        pooled = divide_or_zero(deviation_sq.sum(axis=0), weights.sum(axis=0))
        return (1 - shrinkage) * (deviation_sq + pooled) / (weights + 1) + (shrinkage * pooled + self.min_variance)

    def compute_shares(self, counts: Float64Array) -> Float64Array:
        """Return (k, V) each category's share of a cluster, with a prior of one row at the overall share."""
        return (counts + self.overall_shares) / (sum_runs(counts, self.offsets).take(self.column_index, axis=1) + 1)
