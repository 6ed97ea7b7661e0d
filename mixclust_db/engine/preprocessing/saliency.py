"""Saliency: the evidence, before any clustering, that a column takes part in a cluster structure.

Clusters make columns depend on each other, or give a column several modes. A column of noise shows neither, however
skewed it is.
"""

import math
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.cf import CF, ScaledCF
from mixclust_db.engine.preprocessing.column_statistics import ColumnStatistics
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int64Array, divide_or_zero, sum_runs
from mixclust_db.engine.utils.jit import kernel
from mixclust_db.engine.utils.linear_algebra import compute_gram

FALSE_POSITIVE_RATE = 0.03  # An upper bound on the chance that independent columns pass the test for dependence.
MAX_COMPARED_FEATURES = 1536  # Comparing all pairs of more would dominate the time and memory of a fit.
MAX_COMPARED_CATEGORIES = 32  # The most frequent ones of each column, for the same reason.
# The constants below are empirical. Results change little when one is halved or doubled.
HALF_SALIENCY_SUPPORT = 0.5  # The support at which a column has half of the highest possible saliency.
MIN_SUPPORT = 0.01
MAX_DEPENDENCE = 0.99  # Above it, two columns are the same information, which is no evidence of clusters.
MAX_DENSITY_BINS = 25
FULL_VALLEY_MASS = 0.3  # It gives the support 1. From a third of it on, a column counts as multimodal.


class Saliency(NamedTuple):
    """The evidence for the a dimensions and then the categorical columns of `entries_with_indicators`."""

    factors: Float64Array  # Between 0 and 1.
    is_relevant: BoolArray  # Whether the column significantly depends on another, or is multimodal.


def compute_saliency(statistics: ColumnStatistics) -> Saliency:
    """Return the saliency of each column. Object features, which are weighted already, all count as salient."""
    entries = statistics.entries_with_indicators
    weights, n_numeric = entries.column_weights, len(entries.numeric_weight)
    n_features = 2 * n_numeric + np.minimum(np.diff(entries.offsets), MAX_COMPARED_CATEGORIES).sum()
    if entries.has_final_weights or n_features > MAX_COMPARED_FEATURES or not weights.all():
        return Saliency(np.ones(len(weights)), np.ones(len(weights), np.bool_))

    dependence, is_significant = compute_dependence(entries)
    masses = statistics.point_masses.dimensions
    indicators = np.arange(len(weights) - len(masses), len(weights))
    dependence[masses, indicators] = dependence[indicators, masses] = 1.0
    is_significant &= dependence < MAX_DEPENDENCE

    valley_mass = np.zeros(len(weights))
    _fill_valley_masses(
        np.ascontiguousarray(statistics.quantiles),
        statistics.median_step,
        statistics.overall.cf.non_null_weight[0],
        valley_mass[:n_numeric],
    )
    valley_mass[masses] = 0

    # The second factor discounts near duplicates, and the weights make exact duplicates count once.
    support = np.einsum("ij,j->i", dependence * (1 - dependence**2), np.minimum(weights / _get_typical(weights), 1))
    # Beyond clear evidence, the valley mass of a column with irregular steps varies with the sample of its quantiles.
    support += np.minimum(valley_mass / FULL_VALLEY_MASS, 1) + MIN_SUPPORT
    factors = support / (support + HALF_SALIENCY_SUPPORT)
    # A column to which the user gave an unusually high weight needs no evidence.
    requested = 1 - divide_or_zero(_get_typical(weights), weights)
    return Saliency(
        np.maximum(factors / factors.max(), requested),
        is_significant.any(axis=1) | (valley_mass > FULL_VALLEY_MASS / 3) | (requested > 0.5),
    )


def _get_typical(weights: Float64Array) -> float:
    """Return the median of `weights`, in which columns that share a weight count in proportion to their share."""
    return float(np.quantile(weights, 0.5, weights=np.minimum(weights, weights.mean()), method="inverted_cdf"))


def compute_dependence(entries: ScaledCF) -> tuple[Float64Array, BoolArray]:
    """Return (a + b, a + b) the dependence of each pair of columns beyond chance, and whether it is significant.

    Dependence is the RV coefficient (Robert and Escoufier, 1976), which is 1 for duplicates. A dimension is represented
    by orthonormal linear and quadratic functions of its rank, and a categorical column by its one-hot vector.
    """
    cf, total_weight, n_numeric = entries.cf, entries.n.sum(), len(entries.numeric_weight)
    column_index, counts = entries.column_index, cf.counts.sum(axis=0)
    shares = divide_or_zero(counts, sum_runs(counts, entries.offsets)[column_index])
    is_compared = np.arange(len(shares)) - entries.offsets[column_index] < MAX_COMPARED_CATEGORIES
    column_index, shares = column_index[is_compared], shares[is_compared]
    residuals = cf.counts[:, is_compared] - entries.categorical_non_null_weight[:, column_index] * shares
    features = np.vstack([compute_rank_features(cf), divide_or_zero(residuals, np.sqrt(shares)).T])
    products = compute_gram(features / np.sqrt(entries.n * total_weight))

    category_offsets = np.searchsorted(column_index, np.arange(len(entries.offsets)))
    offsets = np.append(2 * np.arange(n_numeric), 2 * n_numeric + category_offsets)
    shared = sum_runs(sum_runs(products**2, offsets).T, offsets)
    norms, traces = np.sqrt(np.diag(shared)), sum_runs(np.diag(products), offsets)
    chance = np.outer(traces, traces) / min(total_weight, len(entries) if cf.deviation_sq.any() else np.inf)
    norm_products = np.outer(norms, norms)
    is_duplicate = shared > MAX_DEPENDENCE * norm_products
    dependence = np.where(is_duplicate, 1.0, divide_or_zero(np.maximum(shared - chance, 0), norm_products))

    # Under independence, shared / chance is about χ² / df. The bound is that of Laurent and Massart (2000).
    degrees_of_freedom = np.maximum(divide_or_zero(np.outer(traces, traces), norm_products) ** 2, 1)
    exponent = math.log(len(norms) ** 2 / FALSE_POSITIVE_RATE) / degrees_of_freedom
    return dependence, shared > chance * (1 + 2 * np.sqrt(exponent) + 2 * exponent)


def compute_rank_features(cf: CF) -> Float64Array:
    """Return (2a, m) the linear and the quadratic function of each dimension's rank, times the non-null weight."""
    means, features = np.ascontiguousarray(cf.mean.T), np.zeros((2 * cf.mean.shape[1], cf.size))
    _fill_rank_features(means, np.array(cf.non_null_weight.T, order="C"), np.argsort(means, axis=1), features)
    return features


@kernel
def _fill_rank_features(means: Float64Array, weights: Float64Array, order: Int64Array, features: Float64Array) -> None:
    """Fill rows 2j and 2j + 1 of `features` (2a, m) with the functions of the rank in dimension j, times `weights`.

    `means`, their `weights` and their sort `order` are (a, m). Equal means share their middle rank.
    """
    a, m = means.shape
    for j in range(a):
        linear, quadratic, total = features[2 * j], features[2 * j + 1], 0.0
        for i in range(m):
            total += weights[j, i]
        start, weight_below = 0, 0.0
        second_moment = third_moment = fourth_moment = 0.0
        while start < m and total > 0:
            stop, share = start, 0.0
            while stop < m and not means[j, order[j, stop]] - means[j, order[j, start]] > 1e-9:
                share += weights[j, order[j, stop]] / total
                stop += 1
            rank = 2 * weight_below + share - 1
            for index in range(start, stop):
                linear[order[j, index]] = rank
            second_moment += share * rank * rank
            third_moment += share * rank * rank * rank
            fourth_moment += share * rank * rank * rank * rank
            start, weight_below = stop, weight_below + share
        slope = third_moment / second_moment if second_moment > 1e-12 else 0.0
        residual_variance = fourth_moment - second_moment * second_moment - slope * third_moment
        linear_scale = 1 / math.sqrt(second_moment) if second_moment > 1e-12 else 0.0
        quadratic_scale = 1 / math.sqrt(residual_variance) if residual_variance > 1e-9 else 0.0
        for i in range(m):
            quadratic[i] = (linear[i] * (linear[i] - slope) - second_moment) * quadratic_scale * weights[j, i]
            linear[i] *= linear_scale * weights[j, i]


@kernel
def _fill_valley_masses(
    quantiles: Float64Array, steps: Float64Array, row_counts: Float64Array, masses: Float64Array
) -> None:
    """Fill `masses` (a,) with the probability mass, up to 1, that would make each dimension's density unimodal.

    The density is a histogram with equally many of the `quantiles` (a, Q) in each bin. Equal values are spread over
    `steps` (a,). Twice the relative standard error of a bin's width is subtracted.
    """
    a, size = quantiles.shape
    values, widths = np.empty(size), np.empty(MAX_DENSITY_BINS)
    for j in range(a):
        start = 0
        for stop in range(1, size + 1):
            if stop == size or quantiles[j, stop] != quantiles[j, start]:
                for i in range(start, stop):
                    values[i] = quantiles[j, i] + steps[j] * ((i - start + 0.5) / (stop - start) - 0.5)
                start = stop
        # The quantiles of a large table come from a sample, which has about this many rows for each.
        row_count = row_counts[j] if row_counts[j] < 30 * size else 30.0 * size
        n_bins = int(math.sqrt(row_count) / 1.5)
        n_bins = 4 if n_bins < 4 else MAX_DENSITY_BINS if n_bins > MAX_DENSITY_BINS else n_bins
        narrowest = 0
        for i in range(n_bins):
            low, high = (size - 1) * i // n_bins, (size - 1) * (i + 1) // n_bins
            widths[i] = (abs(values[high] - values[low]) + 1e-12) / (high - low)
            narrowest = i if widths[i] < widths[narrowest] else narrowest
        # From each end to the mode, a unimodal density never falls, so its bins never widen.
        mass = 0.0
        for end, direction in ((0, 1), (n_bins - 1, -1)):
            level = widths[end]
            for i in range(end, narrowest, direction):
                level = widths[i] if widths[i] < level else level
                mass += (widths[i] / level - 1) / n_bins
        mass -= 2 * math.sqrt(n_bins / (row_count + 1))
        masses[j] = 0.0 if mass < 0 else 1.0 if mass > 1 else mass
