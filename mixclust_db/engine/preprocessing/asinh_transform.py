"""The transform t(x) = asinh((x - median) / asinh_scale), which compresses heavy tails, for rows and for CFs."""

import math

import numpy as np

from mixclust_db.engine.cftree.summary import ScanSummary
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT, choose_min_row_count
from mixclust_db.engine.utils.arrays import Float64Array, divide_or_zero
from mixclust_db.engine.utils.jit import inline_kernel, kernel
from mixclust_db.engine.utils.statistics import compute_pooled_quantile

# A dimension above this kurtosis is heavy-tailed. Empirical: a normal distribution has 3, an exponential one 9.
HEAVY_KURTOSIS = 10.0
# An update changes a transform only if the kurtosis is past HEAVY_KURTOSIS by this factor, since that can change all
# clusters. Empirical: it trades flips from the noise of simulated rows against agreement with one fit on all rows.
KURTOSIS_HYSTERESIS = 1.25
# In medians of the non-zero deviations from the median. Empirical: t stays nearly linear for typical values.
ASINH_SCALE_FACTOR = 2.0
MIN_DISTINCT_QUANTILES = 5  # If fewer quantiles differ from the median, the leaf entries give the scale. Empirical.
MAX_ASINH_INPUT = 1e60  # Larger inputs are clipped, so that their fourth powers are finite.
MAX_Z = 1e140  # Scaled values are clipped, so that their squares and thus all costs are finite.
_SQRT_HALF_BITS = np.float64(math.sqrt(0.5)).view(np.int64)
_LOG_2 = math.log(2)


def fit_asinh_transform(summary: ScanSummary) -> tuple[Float64Array, Float64Array]:
    """Return the median (d,) and the asinh scale (d,) of each dimension. The scale is 0 unless it is heavy-tailed."""
    leaves = summary.leaves
    median = _estimate_median(summary)
    asinh_scale = np.zeros(len(median))
    kurtosis = _estimate_kurtosis(summary)
    if summary.was_heavy_tailed is not None:
        kurtosis *= np.where(summary.was_heavy_tailed, KURTOSIS_HYSTERESIS, 1 / KURTOSIS_HYSTERESIS)
    for j in np.flatnonzero(kurtosis > HEAVY_KURTOSIS):
        deviations = summary.quantiles[j] - median[j]
        if np.count_nonzero(deviations) < MIN_DISTINCT_QUANTILES:
            deviations = leaves.mean[leaves.non_null_weight[:, j] > 0, j] - median[j]
        value_count = min(len(deviations), summary.n_rows - summary.null_counts[j])
        asinh_scale[j] = compute_asinh_scale(deviations, np.ones(len(deviations)), MIN_ROW_COUNT / max(value_count, 1))
    return median, asinh_scale


def _estimate_median(summary: ScanSummary) -> Float64Array:
    """Return (d,) the medians. A model stores them, so one that too few rows share is a mean of the central values."""
    quantiles, size = summary.quantiles, summary.quantiles.shape[1]
    median = quantiles[:, size // 2]
    if max(summary.min_row_count, choose_min_row_count(summary.n_rows)) == 1:
        return median.copy()
    rows_per_quantile = np.maximum(summary.n_rows - summary.null_counts[: len(median), None], 1) / size
    deviations = quantiles - median[:, None]
    is_shared = ((deviations == 0).sum(axis=1) - 1) * rows_per_quantile[:, 0] + 1 >= MIN_ROW_COUNT
    is_central = np.abs(np.arange(size) - size // 2) <= MIN_ROW_COUNT / 2 / np.minimum(rows_per_quantile, 1)
    return np.where(is_shared, median, median + (deviations * is_central).sum(axis=1) / is_central.sum(axis=1))


def _estimate_kurtosis(summary: ScanSummary) -> Float64Array:
    """Return (d,) the kurtosis of each dimension, assuming that the rows of each leaf entry are normal."""
    leaves, overall = summary.leaves, summary.overall
    between = divide_or_zero((leaves.mean - overall.mean) ** 2, overall.variance) * (leaves.non_null_weight > 0)
    within = divide_or_zero(leaves.variance, overall.variance)
    fourth_moments = leaves.non_null_weight * (between * (between + 6 * within) + 3 * within * within)
    return divide_or_zero(fourth_moments.sum(axis=0), overall.non_null_weight[0])


def compute_asinh_scale(deviations: Float64Array, weights: Float64Array, pooled_share: float) -> float:
    """Return the asinh scale for weighted `deviations` from the median, or 0 if all of them are 0.

    A model stores it, so it is a geometric mean over `pooled_share` of the weight, and not one row's deviation.
    """
    nonzero = np.flatnonzero(deviations)
    if not len(nonzero):
        return 0.0
    order = nonzero[np.argsort(np.abs(deviations[nonzero]), kind="stable")]
    pooled_share *= weights.sum() / weights[order].sum()
    log_median = compute_pooled_quantile(np.log(np.abs(deviations[order])), weights[order], 0.5, pooled_share)
    return ASINH_SCALE_FACTOR * math.exp(log_median)


def transform_moments(
    mean: Float64Array, variance: Float64Array, median: Float64Array, asinh_scale: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return the mean and variance (m, d) of t(x), given those of x. Where `asinh_scale` is 0, t(x) = x - median.

    If t is normal with variance log(w), then u = sinh(t) has mean √w·sinh(E t) and
    2·var(u) = (w + mean²)² - (1 + mean²)². Solving for w is exact for a single row.
    """
    mean, variance = mean - median, variance.copy()
    heavy = np.flatnonzero(asinh_scale)
    if len(heavy):
        u = np.clip(mean[:, heavy] / asinh_scale[heavy], -MAX_ASINH_INPUT, MAX_ASINH_INPUT)
        u_variance = np.minimum(np.sqrt(variance[:, heavy]) / asinh_scale[heavy], MAX_ASINH_INPUT) ** 2
        w_minus_one = 2 * u_variance / (np.sqrt((1 + u * u) ** 2 + 2 * u_variance) + 1 + u * u)
        mean[:, heavy], variance[:, heavy] = np.arcsinh(u / np.sqrt(1 + w_minus_one)), np.log1p(w_minus_one)
    return mean, variance


@inline_kernel
def _compute_asinh(x: float) -> float:
    """Return asinh(x) to double precision with arithmetic that vectorises, which the library function does not."""
    magnitude = MAX_ASINH_INPUT if abs(x) > MAX_ASINH_INPUT else abs(x)
    # asinh(x) = log(x + √(x² + 1)). Split the argument into 2^exponent · mantissa, with the mantissa in [√½, √2).
    bits = np.float64(magnitude + math.sqrt(magnitude * magnitude + 1)).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    # log(mantissa) = 2 atanh(s), whose series is in powers of q = s².
    s = (mantissa - 1) / (mantissa + 1)
    q = s * s
    series = 1 / 11 + q * (1 / 13 + q * (1 / 15 + q * (1 / 17 + q / 19)))
    series = 1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9 + q * series))))
    return math.copysign(exponent * _LOG_2 + 2 * s * series, x) if x == x else x


@kernel
def standardize_values(values: Float64Array, transform: Float64Array, z: Float64Array) -> None:
    """Fill `z` (n,) with (t(`values`) - shift) * gain, where `transform` is (median, asinh_scale, shift, gain)."""
    median, asinh_scale, shift, gain = transform[0], transform[1], transform[2], transform[3]
    if asinh_scale > 0:
        for i in range(len(values)):
            z[i] = (_compute_asinh((values[i] - median) / asinh_scale) - shift) * gain
    else:
        for i in range(len(values)):
            scaled = (values[i] - median - shift) * gain
            z[i] = MAX_Z if scaled > MAX_Z else -MAX_Z if scaled < -MAX_Z else scaled
