"""How the features of objects change with elapsed time alone, when their behaviour stays the same.

A source may hold a rolling window or full histories, of a closed cohort or of a population that gains objects.
So no single distribution is expected. Each feature gets an interval for its CDF, from the fit's distribution to
the fully aged one, and only the part of the source's CDF outside that interval is drift.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mixclust_db.engine.explain.drift.distributions import FitDistribution, SourceDistribution
from mixclust_db.engine.model import Model
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer
from mixclust_db.engine.schema import SECONDS_PER_DAY
from mixclust_db.engine.utils.arrays import Float64Array, divide_or_zero

# The quantiles of the oldest row's age that measure the length of the histories. The maximum could be an outlier.
HISTORY_SHARES = np.array([0.5, 0.9, 0.99])
DENSITY_BIN_COUNT = 10  # Deciles, as for the PSI: finer bins would bias a running minimum of the density.
# For each statistic that changes with the length of a history, the one that it behaves like.
GROWING_STATISTICS = {
    **dict.fromkeys(("count", "events"), "count"),
    **dict.fromkeys(("total", "event_gap"), "total"),  # A longer history has room for longer gaps.
    **dict.fromkeys(("mean", "event_rows", "event_value", "items"), "mean"),
    **dict.fromkeys(("deviation", "return_share"), "deviation"),
}


@dataclass(frozen=True)
class Aging:
    """The effect of elapsed time on one dimension. The default is no effect."""

    statistic: str | None = None  # The object statistic that the dimension holds, such as "oldest" or "count".
    days: float = 0.0  # The maximum increase of an age.
    growth: float = 1.0  # The mean length of an object's history, as a multiple of the fit's.
    new_object_share: float = 0.0  # The share of the source's objects that were first seen in the last `days`.

    def compute_cdf_bounds(self, fit: FitDistribution, points: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the lowest and highest CDF at `points` that elapsed time explains, given the distribution `fit`."""
        unchanged = fit.compute_cdf(points)
        candidates = [unchanged]
        if self.statistic == "oldest":
            candidates.append(fit.compute_cdf(points - self.days))
        elif self.statistic == "newest":
            # Objects that were active keep their ages, and new objects lower their share. Only the others age.
            inactive = fit.compute_cdf(points - self.days) - compute_active_cdf(fit, points - self.days)
            steady = (1 - self.new_object_share) * (compute_active_cdf(fit, points) + inactive)
            candidates.append(np.clip(steady, fit.compute_cdf(points - self.days), unchanged))
        elif self.statistic == "count":
            candidates.append(fit.compute_cdf(np.floor(points) / self.growth))
        elif self.statistic == "total":
            candidates.append(fit.compute_cdf(points / self.growth))
        elif self.statistic in ("mean", "deviation"):
            # A statistic of more rows has less sampling error.
            candidates.append(fit.compute_cdf(fit.mean + (points - fit.mean) * np.sqrt(self.growth)))
            if self.statistic == "deviation":  # It stays low only if it is low in every part of a longer history.
                candidates.append(unchanged**self.growth)
        return np.min(candidates, axis=0), np.max(candidates, axis=0)

    def compute_max_non_null_share(self, fitted_share: float) -> float:
        """Return the highest share of objects with a value that time explains: a second row gives a deviation."""
        return float(1 - (1 - fitted_share) ** self.growth) if self.growth > 1 else fitted_share

    def remove_growth(self, values: Float64Array, direction: int) -> Float64Array:
        """Return `values` less the most that time has moved them up (`direction` 1) or down (-1)."""
        if self.statistic in ("oldest", "newest") and direction > 0:
            return values - self.days
        if self.statistic in ("count", "total"):
            return np.where(direction * values > 0, values / self.growth, values)
        return values


def compute_active_cdf(fit: FitDistribution, points: Float64Array) -> Float64Array:
    """Return the share of the fit's objects that are in steady activity and whose newest row is at most `points` old.

    Under steady activity the density of that age never rises with the age. The mass above the running minimum of
    the density is a past cohort that has left.
    """
    quantile_count = len(fit.quantiles)
    indices = np.linspace(0, quantile_count - 1, DENSITY_BIN_COUNT + 1).astype(np.int64)
    widths, masses = np.diff(fit.quantiles[indices]), np.diff(indices)
    inverse_densities = widths / masses
    active_shares = np.where(
        widths > 0, divide_or_zero(inverse_densities, np.maximum.accumulate(inverse_densities)), 1.0
    )
    cumulative = np.cumsum([0.0, 1.0, *np.repeat(active_shares, masses)]) / quantile_count
    active_cdf: Float64Array = cumulative[fit.quantiles.searchsorted(points, "right")]
    return active_cdf


def estimate_aging(
    model: Model, featurizer: ObjectFeaturizer, sources: Mapping[int, SourceDistribution]
) -> dict[int, Aging]:
    """Return the effect of the time between the reference dates of `model` and of `featurizer`, by dimension.

    `sources` has the source's distribution of each dimension that was read. Dimensions with no effect are omitted.
    """
    fitted_featurizer = model.require_featurizer()
    agings, growth = {}, 1.0
    for name, fitted in fitted_featurizer.by_name.items():
        as_of = featurizer.by_name[name].as_of
        if fitted.as_of is None or as_of is None or as_of <= fitted.as_of:
            continue
        oldest, newest = (fitted_featurizer.slices[name][statistic].start for statistic in ("oldest", "newest"))
        if oldest not in sources or not sources[oldest].size:
            continue
        elapsed_days = (as_of - fitted.as_of) / SECONDS_PER_DAY
        source, quantiles = sources[oldest], model.summary.quantiles[oldest]
        agings[oldest] = Aging("oldest", elapsed_days)
        if np.array_equal(quantiles, model.summary.quantiles[newest]):  # One date per object, such as a birth date.
            agings[newest] = agings[oldest]
            continue
        # A rolling window adds no history, however much time has elapsed.
        differences = source.compute_quantiles(HISTORY_SHARES) - np.quantile(quantiles, HISTORY_SHARES)
        added_days = float(np.clip(differences.max(), 0, elapsed_days))
        if added_days:
            new_object_share = float(source.compute_cdf_below(np.array([added_days]))[0])
            agings[newest] = Aging("newest", added_days, new_object_share=new_object_share)
            if (mean_age := float(quantiles.mean())) > 0:
                growth = max(growth, min(float(source.values.mean()), mean_age + added_days) / mean_age)
    for column in model.schema.numeric if growth > 1 else ():
        if statistic := GROWING_STATISTICS.get(column.statistic or ""):
            span = model.schema.get_slice(column)
            agings |= dict.fromkeys(range(span.start, span.stop), Aging(statistic, growth=growth))
    return agings
