"""Statistical formulas that several parts of the engine share."""

import math

import numpy as np

from mixclust_db.engine.utils.arrays import Float64Array


def compute_pooled_quantile(
    sorted_values: Float64Array, weights: Float64Array, share: float, pooled_share: float
) -> float:
    """Return the mean of the quantile function of `sorted_values` over an interval around the probability `share`.

    The interval is `pooled_share` wide, or reaches the nearer end. So the result is one of the values only if that
    value fills the interval.
    """
    half_width = min(pooled_share / 2, share, 1 - share)
    cumulative = np.append(0.0, np.cumsum(weights)) / weights.sum()
    start, stop = np.searchsorted(cumulative, [share - half_width, share + half_width])
    rows = slice(max(start - 1, 0), stop + 1)
    sorted_values, bounds = sorted_values[rows], cumulative[rows].clip(share - half_width, share + half_width)
    pooled = np.flatnonzero(np.diff(bounds))
    origin = sorted_values[pooled[0]]
    return float(origin + np.average(sorted_values[pooled] - origin, weights=np.diff(bounds)[pooled]))


def compute_adjusted_rand_index(in_both: float, in_first: float, in_second: float, n_pairs: float) -> float:
    """Return the adjusted Rand index (Hubert and Arabie, 1985) of two clusterings, or 0 where it is undefined.

    Args:
        in_both: The number of pairs of rows that share a cluster in both clusterings.
        in_first: The number of pairs that share a cluster in the first.
        in_second: The number of pairs that share a cluster in the second.
        n_pairs: The number of all pairs, or 1 if the other arguments are fractions of it.
    """
    expected = in_first * in_second
    denominator = (in_first + in_second) * n_pairs - 2 * expected
    return 2 * (in_both * n_pairs - expected) / denominator if denominator > 0 else 0.0


def count_seeding_trials(k: int) -> int:
    """Return the number of candidates for each centre in greedy k-means++, which is that of scikit-learn."""
    return 2 + int(math.log(k))
