"""Drift in one numeric dimension: the most severe result of several comparisons.

Deciles of all rows miss any change that is confined to a minority of the rows. So the values other than the mode
are also compared among themselves, and far values and new repeated values are counted. Those comparisons
contribute only when they are significant, so they add no noise to the PSI of a stable column.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.summary import QUANTILE_SHARES
from mixclust_db.engine.explain.drift.aging import Aging
from mixclust_db.engine.explain.drift.distributions import FitDistribution, SourceDistribution, get_quantile_sample_size
from mixclust_db.engine.explain.drift.psi import (
    EMPTY_BIN_LOG_RATIO,
    MIN_MOVING_PSI,
    PsiResult,
    compute_excess_psi,
    compute_psi,
    find_nearest_cdf,
)
from mixclust_db.engine.explain.formatting import ValueFormatter, format_percent
from mixclust_db.engine.utils.arrays import Float64Array, compute_weighted_quantiles, divide_or_zero

BIN_COUNT = 10
# The additional comparisons each raise a false alarm at most a tenth as often as the deciles, which do once in 10,000.
SUBSET_Z_SCORE, TAIL_P_VALUE = 4.5, 1e-5
NEW_VALUE_P_VALUE = 1e-6  # Lower, because the value is the most frequent of many.
MIN_EXCESS_SHARE = MIN_MOVING_PSI / EMPTY_BIN_LOG_RATIO  # A smaller share is stable whatever the fit held.
TAIL_THRESHOLD_SHARES = np.array([0.0, 0.02, 0.1, 0.25, 0.5, 0.75])  # Of the far values, from the nearest one.
# With fewer stored quantiles than this beside the mode, the leaf entries estimate the other values better.
MIN_SUBSET_QUANTILE_COUNT = 4
# The error allowed for values estimated from leaf entries, as a factor and as a share. These raise no false alarm
# on rare lognormal values with sigma up to 2.
LEAF_VALUE_TOLERANCE, LEAF_SHARE_TOLERANCE = 3.0, 0.2
MAX_FACTOR_RESIDUAL = 0.25  # A factor is reported if it leaves at most this part of the change unexplained.
DATE_SCALES = ("date", "timestamp", "age")


class RareValues(NamedTuple):
    """Estimates of the values other than the mode, as differences from it, and bounds on their CDF at `edges`."""

    quantiles: Float64Array
    edges: Float64Array
    min_cdf: Float64Array
    max_cdf: Float64Array
    size: float


class Comparison(NamedTuple):
    """The result of one comparison, and the text for its `detail`."""

    result: PsiResult
    detail: str


def format_share_change(label: str, fit_share: float, source_share: float) -> str:
    """Return the text for a set of rows, named `label`, whose share changed from `fit_share` to `source_share`."""
    return f"{label}: was {format_percent(fit_share)}, now {format_percent(source_share)}"


@dataclass(frozen=True)
class NumericComparator:
    """Compares one dimension of a source with the fit."""

    fit: FitDistribution
    source: SourceDistribution
    non_null_share: float  # Of the source's rows.
    row_count: float  # The effective sample size of the source, rows without a value included.
    aging: Aging
    formatter: ValueFormatter

    def compare_distributions(self) -> Comparison:
        """Return the most severe comparison. Its `detail` is empty if the mean and deviation describe it best."""
        deciles = self._compare_deciles()
        if not self.source.size or not self.fit.size:
            return deciles
        additional = (*self._compare_non_modal_values(), *self._compare_tails(), *self._compare_new_values())
        significant = (comparison for comparison in additional if comparison.result.status != "stable")
        return max((deciles, *significant), key=lambda comparison: comparison.result.severity)

    def estimate_factor(self) -> float | None:
        """Return the factor that turns the fit's nonzero quantiles into the source's, or None if no factor does.

        It is rounded to a power of ten if the quantiles allow that, or else to two significant digits.
        """
        fitted = self.fit.quantiles[self.fit.quantiles != 0]
        values = self.source.values[self.source.values != 0]
        if not len(fitted) or not len(values) or self.formatter.scale in ("date", "timestamp", "time", "age"):
            return None
        if not 0.5 < (len(values) / len(self.source.values)) / (len(fitted) / len(self.fit.quantiles)) < 2:
            return None  # A factor does not change the share of zeros.
        ascending = np.quantile(values, (np.arange(len(fitted)) + 0.5) / len(fitted), method="inverted_cdf")
        differences = ascending - fitted
        offset_error = np.quantile(np.abs(differences - np.median(differences)), 0.75)
        # A negative factor reverses the order of the quantiles.
        for sign, paired in ((1, ascending), (-1, ascending[::-1])):
            factor = float(np.median(paired / fitted))
            error = np.quantile(np.abs(paired / fitted - factor), 0.75)
            is_uniform = error < MAX_FACTOR_RESIDUAL * min(abs(factor - 1), abs(factor))
            residual = np.quantile(np.abs(paired - factor * fitted), 0.75)
            is_offset = sign > 0 and offset_error < residual
            # A symmetric distribution equals its own negation, so the factor must also account for a difference.
            difference = np.quantile(np.abs(differences), 0.75)
            explains_change = max(residual, np.median(np.abs(fitted)) / BIN_COUNT) < MAX_FACTOR_RESIDUAL * difference
            if sign * factor > 0 and is_uniform and explains_change and not is_offset:
                power_of_ten = sign * 10.0 ** round(math.log10(abs(factor)))
                return power_of_ten if abs(factor - power_of_ten) <= error else float(f"{factor:.2g}")
        return None

    def remove_aging(self, values: Float64Array, random: np.random.Generator) -> Float64Array:
        """Return the source's `values` with the effect of elapsed time undone, and any other change kept.

        Each value becomes the fit's quantile at its rank in the expected distribution. `random` breaks ties.
        """
        _, cdf, expected_cdf = self._compute_cdfs()
        ranks = random.uniform(self.source.compute_cdf_below(values), self.source.compute_cdf(values))
        ranks = np.interp(ranks, [0, *cdf, 1], [0, *expected_cdf, 1])
        mapped = self.fit.quantiles.take((ranks * len(self.fit.quantiles)).astype(np.int64), mode="clip")
        return np.where(np.isnan(values), np.nan, mapped)

    def _compute_cdfs(self) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Return the bins' upper ends, the source's CDF at them, and the nearest CDF that elapsed time explains."""
        edges = compute_edges(self.fit.quantiles)
        if self.aging.days:
            edges = np.union1d(edges, edges + self.aging.days)
        cdf = self.source.compute_cdf(edges)
        return edges, cdf, find_nearest_cdf(cdf, *self.aging.compute_cdf_bounds(self.fit, edges))

    def _compare_deciles(self) -> Comparison:
        """Compare all rows, in the fit's deciles and a bin for missing values."""
        fit = self.fit
        edges, cdf, expected_cdf = self._compute_cdfs()
        max_share = self.aging.compute_max_non_null_share(fit.non_null_share)
        expected_share = min(max(self.non_null_share, fit.non_null_share), max_share)
        expected_shares = np.append(compute_bin_shares(expected_cdf) * expected_share, 1 - expected_share)
        source_shares = np.append(compute_bin_shares(cdf) * self.non_null_share, 1 - self.non_null_share)
        result = compute_psi(expected_shares, source_shares, get_quantile_sample_size(fit.summary), self.row_count)
        if result.top_bin == len(edges) + 1 or not self.source.size:
            return Comparison(result, format_share_change("missing", 1 - fit.non_null_share, source_shares[-1]))
        if result.status == "stable" or self._has_moments_change():
            return Comparison(result, "")
        fitted_share = compute_bin_shares(fit.compute_cdf(edges))[result.top_bin] * fit.non_null_share
        label = format_bin(fit, self.formatter, edges, result.top_bin)
        return Comparison(result, format_share_change(label, fitted_share, source_shares[result.top_bin]))

    def _has_moments_change(self) -> bool:
        """Return whether the mean or the deviation changed enough, by a fifth of a deviation, to show the drift."""
        values, deviation = self.source.compute_quantiles(QUANTILE_SHARES), self.fit.quantiles.std()
        mean_change = abs(values.mean() - self.fit.quantiles.mean())
        deviation_change = 0.0 if self.aging.days else abs(values.std() - deviation)  # Ages spread with time alone.
        return bool(max(mean_change, deviation_change) >= deviation / 5)

    def _compare_non_modal_values(self) -> Iterator[Comparison]:
        """Compare the values that are neither missing nor the mode, if those two take at least a decile."""
        if (non_modal := select_non_modal_values(self.fit)) is None:
            return
        subset, edges, fit_size = non_modal
        mode = subset.excluded_value
        if mode is not None and self.aging.statistic and (mode or self.aging.days):
            return  # Elapsed time moves the mode itself.
        share = 1 - float(np.diff(self.source.compute_cdf(_get_mode_edges(mode))).sum())
        sizes = fit_size, self.source.size * share
        if min(sizes) >= 1:
            cdf = (self.source.compute_cdf(edges) - (mode is not None and edges >= mode) * (1 - share)) / share
            lower, upper = self.aging.compute_cdf_bounds(subset, edges)
            # In a small subset the resolution of the quantiles matters.
            bounds = lower - subset.resolution, upper + subset.resolution
            expected_shares = compute_bin_shares(find_nearest_cdf(cdf, *bounds))
            result = compute_psi(expected_shares, compute_bin_shares(cdf), *sizes, SUBSET_Z_SCORE)
            yield Comparison(result, self._format_median_change(subset.quantiles, mode, result))
        if mode is not None and not self.aging.statistic and (rare := estimate_rare_values(subset)):
            yield from self._compare_rare_values(mode, rare)

    def _compare_rare_values(self, mode: float, rare: RareValues) -> Iterator[Comparison]:
        """Compare the values other than `mode` with the estimates `rare`."""
        values = self.source.values[self.source.values != mode] - mode
        if not len(values):
            return
        cdf = SourceDistribution(values, None).compute_cdf(rare.edges)
        expected_cdf = cdf.clip(rare.min_cdf, rare.max_cdf)
        index = int(np.abs(cdf - expected_cdf).argmax())  # So few rows support only two bins.
        expected_shares = compute_bin_shares(expected_cdf[index : index + 1])
        source_shares = compute_bin_shares(cdf[index : index + 1])
        result = compute_psi(expected_shares, source_shares, rare.size, len(values), SUBSET_Z_SCORE)
        yield Comparison(result, self._format_median_change(rare.quantiles + mode, mode, result))

    def _compare_tails(self) -> Iterator[Comparison]:
        """Count the values that are over twice as far from the median as the outermost quantile on their side."""
        fit, source = self.fit, self.source
        median = fit.quantiles[len(fit.quantiles) // 2]
        for direction, outermost in ((-1, fit.quantiles[0]), (1, fit.quantiles[-1])):
            fence = np.array([2 * outermost - median])
            if direction > 0:
                values = source.values[source.values.searchsorted(fence[0], "right") :]
            else:
                values = source.values[: source.values.searchsorted(fence[0], "left")][::-1]
            adjusted = self.aging.remove_growth(values, direction)
            is_far = direction * (adjusted - fence) > 1e-6 * abs(fence - median) + 1e-12 * abs(fence)
            values, adjusted = values[is_far], adjusted[is_far]
            for index in np.unique((TAIL_THRESHOLD_SHARES * len(values)).astype(np.int64)) if len(values) else ():
                point = values[index : index + 1]
                share = float((1 - source.compute_cdf_below(point) if direction > 0 else source.compute_cdf(point))[0])
                if share < MIN_EXCESS_SHARE:
                    break
                label = self._format_value(point[0])
                if point[0] != values[-1]:
                    label = f"{'at least' if direction > 0 else 'at most'} {label}"
                leaf_bound = fit.compute_max_tail_share(adjusted[index], direction)
                yield self._compare_excess(label, share, fit.resolution, leaf_bound, TAIL_P_VALUE)

    def _compare_new_values(self) -> Iterator[Comparison]:
        """Count the most frequent value that is not among the fit's quantiles, such as a sentinel."""
        if self.formatter.scale in DATE_SCALES or self.aging.statistic:
            return  # Elapsed time alone produces new values.
        fit, source = self.fit, self.source
        # In sorted values, a value with at least MIN_EXCESS_SHARE occurs at two consecutive multiples of `step`.
        step = max(int(MIN_EXCESS_SHARE * len(source.values)) // 2, 1)
        values = np.unique(source.values[:-step:step][source.values[:-step:step] == source.values[step::step]])
        margins = 1e-6 * np.abs(values)  # The precision of FLOAT.
        values = values[fit.compute_cdf(values - margins) == fit.compute_cdf(values + margins)]
        values = values[~np.isin(values, fit.quantiles)]
        if not len(values):
            return
        shares = source.compute_cdf(values) - source.compute_cdf_below(values)
        value = float(values[shares.argmax()])
        is_inside = fit.quantiles[0] < value < fit.quantiles[-1]
        leaf_bound = fit.compute_max_tail_share(value, 1 if value > fit.mean else -1)
        quantile_bound = fit.resolution * (2 if is_inside else 1)
        label = self._format_value(value)
        yield self._compare_excess(label, float(shares.max()), quantile_bound, leaf_bound, NEW_VALUE_P_VALUE)

    def _compare_excess(
        self, label: str, share: float, quantile_bound: float, leaf_bound: float, max_p_value: float
    ) -> Comparison:
        """Compare the source's `share` of the values named `label` with both upper bounds on the fit's share."""
        results = (
            compute_excess_psi(bound, share, size, self.source.size, max_p_value)
            for bound, size in ((quantile_bound, self.fit.sample_size), (leaf_bound, self.fit.size))
        )
        detail = format_share_change(label, min(self.fit.resolution, leaf_bound), share * self.non_null_share)
        # If most rows are affected, the distribution has moved as a whole.
        return Comparison(max(results, key=lambda result: result.severity), detail if share <= 0.5 else "")

    def _format_median_change(self, fitted_values: Float64Array, mode: float | None, result: PsiResult) -> str:
        """Return the text for the values other than `mode`, or an empty string if `result` needs none."""
        if result.status == "stable" or mode is None or not len(fitted_values):
            return ""
        values = self.source.values[self.source.values != mode]
        if len(values) == len(self.source.values):
            return ""  # The mode itself has moved.
        fit_median = self._format_value(np.quantile(fitted_values, 0.5, method="lower"))
        source_median = self._format_value(np.quantile(values, 0.5, method="lower"))
        if fit_median == source_median:
            return ""
        return f"values other than {self._format_value(mode)}: median was {fit_median}, now {source_median}"

    def _format_value(self, value: float) -> str:
        return format_fit_value(self.fit, self.formatter, value)


def find_mode(fit: FitDistribution) -> float | None:
    """Return the most frequent value, if it fills a decile."""
    values, counts = np.unique(fit.quantiles, return_counts=True)
    return float(values[counts.argmax()]) if counts.max() >= len(fit.quantiles) / BIN_COUNT else None


def select_non_modal_values(fit: FitDistribution) -> tuple[FitDistribution, Float64Array, float] | None:
    """Return `fit` without its mode, its edges and its sample size, or None if neither mode nor NULL fills a decile."""
    mode = find_mode(fit)
    if mode is None and fit.non_null_share > 1 - 1 / BIN_COUNT:
        return None
    subset = replace(fit, excluded_value=mode)
    edges = np.union1d(compute_edges(subset.quantiles), _get_mode_edges(mode))
    return subset, edges, fit.sample_size * len(subset.quantiles) / len(fit.quantiles)


def _get_mode_edges(mode: float | None) -> Float64Array:
    return np.array([] if mode is None else [np.nextafter(mode, -np.inf), mode])


def estimate_rare_values(subset: FitDistribution) -> RareValues | None:
    """Estimate the values of `subset` from the leaf entries, or return None if it has enough quantiles or no value."""
    mode = subset.excluded_value
    if mode is None or len(subset.quantiles) >= MIN_SUBSET_QUANTILE_COUNT:
        return None
    # Each entry is read as `mode` and one other value, with the entry's first two moments about `mode`.
    weights, means, variances = subset.get_leaf_moments()
    first_moments, second_moments = means - mode, variances + (means - mode) ** 2
    is_non_modal = np.abs(first_moments) > 1e-12 * abs(mode)
    weights = divide_or_zero(weights * first_moments**2, second_moments) * is_non_modal / weights.sum()
    if (size := subset.size * weights.sum()) < 1:
        return None
    estimates = compute_weighted_quantiles(divide_or_zero(second_moments, first_moments), weights, QUANTILE_SHARES)
    low, high = np.sort([estimates / LEAF_VALUE_TOLERANCE, estimates * LEAF_VALUE_TOLERANCE], axis=0)
    edges = np.unique([0.0, *np.quantile(low, [0.1, 0.5]), *np.quantile(high, [0.5, 0.9])])
    lower, upper = (bound.searchsorted(edges, "right") / len(bound) for bound in (high, low))
    return RareValues(estimates, edges, lower - LEAF_SHARE_TOLERANCE, upper + LEAF_SHARE_TOLERANCE, size)


def format_fit_value(fit: FitDistribution, formatter: ValueFormatter, value: float) -> str:
    """Return `value` in the column's unit."""
    return formatter.format_value(float(value), math.sqrt(fit.summary.overall.variance[0, fit.dimension]))


def format_bin(fit: FitDistribution, formatter: ValueFormatter, edges: Float64Array, index: int) -> str:
    """Return the range of the bin `index`, among the bins whose upper ends are `edges`."""
    bounds = edges[max(index - 1, 0) : index + 1]
    prefix = "" if len(bounds) == 2 else "over " if index else "up to "
    return prefix + " to ".join(dict.fromkeys(format_fit_value(fit, formatter, bound) for bound in bounds))


def compute_edges(quantiles: Float64Array) -> Float64Array:
    """Return the upper ends of bins that hold about equal shares. A value that fills a bin gets its own."""
    step = max(len(quantiles) // BIN_COUNT, 1)
    values, counts = np.unique(quantiles, return_counts=True)
    common = values[counts >= max(step, 2)]
    inner = quantiles[step - 1 : -1 : step] if len(quantiles) > BIN_COUNT else quantiles
    return np.unique([*inner, *common, *np.nextafter(common, -np.inf)])


def compute_bin_shares(cdf: Float64Array) -> Float64Array:
    """Return the shares of the len(cdf) + 1 bins, given the `cdf` at their upper ends."""
    return np.diff(cdf, prepend=0.0, append=1.0).clip(0)
