"""Removing the skew of dimensions by a shifted logarithm, for the selection of k.

A mixture of normal distributions gains from every further cluster in a skewed dimension, and a shared covariance does
not suit clusters whose width grows with their mean.
"""

import math
from dataclasses import replace

import numpy as np

from mixclust_db.engine.preprocessing.column_statistics import MIN_RELATIVE_VARIANCE, ColumnStatistics
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, divide_or_zero

# The distances of the logarithm's origin below the lowest value, in standard deviations: from strong to almost linear.
ORIGIN_DISTANCES = np.geomspace(0.005, 20, 13)


def remove_skew(statistics: ColumnStatistics, labels: Int64Array) -> ColumnStatistics:
    """Return the statistics of the entries after each skewed dimension z has become log(z - origin), at equal variance.

    The origin maximizes the likelihood of normal clusters `labels` (m,) of equal variance (Box and Cox, 1964). If no
    dimension gains more than BIC's penalty, the result is `statistics` itself. Discrete dimensions do not change.
    """
    entries, cf = statistics.entries, statistics.entries.cf
    if entries.has_final_weights:
        return statistics
    mean, deviation_sq, quantiles = cf.mean.copy(), cf.deviation_sq.copy(), statistics.quantiles.copy()
    for j in np.flatnonzero(~statistics.has_frequent_value):
        rows = np.flatnonzero(cf.non_null_weight[:, j])
        weights = cf.non_null_weight[rows, j]
        if len(rows) < 2:
            continue
        # Negating a dimension whose tail is on the left lets the same transform apply.
        sign = 1 if np.average((mean[rows, j] - statistics.overall.cf.mean[0, j]) ** 3, weights=weights) > 0 else -1
        values, variances = sign * mean[rows, j], deviation_sq[rows, j] / weights
        origins = values.min() - ORIGIN_DISTANCES * math.sqrt(statistics.variance[j])
        shifted, shares = values - origins[:, None], weights / weights.sum()
        logs, log_variances = np.log(shifted), np.log1p(variances / shifted**2)
        gains = np.log(
            _compute_pooled_variance(values[None], variances[None], shares, labels[rows])
            / _compute_pooled_variance(logs, log_variances, shares, labels[rows])
        )
        gains = gains / 2 - logs @ shares
        if gains[best := int(gains.argmax())] > math.log(statistics.total_weight) / statistics.total_weight:
            centre = logs[best] @ shares
            scale = math.sqrt(((logs[best] - centre) ** 2 + log_variances[best]) @ shares / statistics.variance[j])
            mean[rows, j] = sign * (logs[best] - centre) / scale
            deviation_sq[rows, j] = weights * log_variances[best] / scale**2
            quantiles[j] = (
                sign * (np.log(np.maximum(sign * quantiles[j], values.min()) - origins[best]) - centre) / scale
            )
    if np.array_equal(mean, cf.mean):
        return statistics
    return ColumnStatistics(replace(entries, cf=cf._replace(mean=mean, deviation_sq=deviation_sq), quantiles=quantiles))


def _compute_pooled_variance(
    means: Float64Array, variances: Float64Array, shares: Float64Array, labels: Int64Array
) -> Float64Array:
    """Return (t,) the positive variance within the clusters `labels` (m,), for t versions (t, m) of a dimension."""
    memberships = np.eye(labels.max() + 1)[labels] * shares[:, None]
    deviations = means - divide_or_zero(means @ memberships, memberships.sum(axis=0))[:, labels]
    return np.asarray((deviations**2 + variances) @ shares + MIN_RELATIVE_VARIANCE * means.var(axis=1) + 1e-300)
