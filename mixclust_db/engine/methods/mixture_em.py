"""The mixture's model, and its estimation by EM from given labels.

Within a cluster, each dimension is normal around a linear function of up to MAX_PARENTS other dimensions, its parents.
The slopes are the same in all clusters, as in the semi-tied covariances of Gales (1999), and form a sparse Cholesky
factor. So the residuals are computed once, and the model is a diagonal mixture over them. A row that lacks a parent
uses the dimension's marginal distribution.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.cf import CF, ScaledCF
from mixclust_db.engine.methods.em import Costs, EMState, Moments, compute_moment_sums, sum_by_label
from mixclust_db.engine.methods.likelihood import Likelihood
from mixclust_db.engine.preprocessing.column_statistics import ColumnStatistics
from mixclust_db.engine.scoring.kernels import NO_PARENT
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int64Array, divide_or_zero
from mixclust_db.engine.utils.jit import kernel
from mixclust_db.engine.utils.linear_algebra import compute_gram

MAX_REGRESSED_DIMENSIONS = 128  # The covariance matrix of more would dominate the time of a fit.
# The constants below are empirical.
MAX_PARENTS = 3  # More gave no better clusters, and lengthen the scoring SQL.
MIN_PARTIAL_CORRELATION_SQ = 0.02  # A parent explains at least this share of the remaining variance.
RIDGE = 0.02  # Added to the diagonal of the correlation matrix.
MAX_ITERATIONS = 20
REGRESSION_ITERATIONS = (2, 5, 9, 14)  # After these, and on convergence, the slopes are estimated again.
TOLERANCE = 1e-4  # The change of the mean cost at which EM stops.
# Rows of different clusters that share an entry make the clusters seem to overlap, and plain EM would merge them. So
# the inverse temperature is 1 plus this factor times the share of the variance that is within the entries.
INVERSE_TEMPERATURE_SLOPE = 3.0


class Regression(NamedTuple):
    """The regressions of r dimensions on their parents."""

    dimensions: Int64Array  # (r,)
    parents: Int64Array  # (r, MAX_PARENTS), padded with NO_PARENT
    slopes: Float64Array  # (r, MAX_PARENTS), padded with 0

    def split_entries(self, cf: CF) -> tuple[CF, CF]:
        """Return `cf` with the r residuals as further dimensions, twice.

        The first result is for the M-step. The second is for the E-step, so a row that has a residual lacks the
        marginal dimension. Within an entry, the dimensions count as independent.
        """
        if not len(self.dimensions):
            return cf, cf
        m, a = cf.mean.shape
        shape = (m, a + len(self.dimensions))
        non_null_weight, mean, deviation_sq, cost_weight, cost_deviation_sq = np.empty((5, *shape))
        statistics = CF(cf.n, non_null_weight, mean, deviation_sq, cf.counts)
        _fill_residuals(CF(*map(np.ascontiguousarray, cf)), self, statistics, cost_weight, cost_deviation_sq)
        return statistics, statistics._replace(non_null_weight=cost_weight, deviation_sq=cost_deviation_sq)


NO_REGRESSION = Regression(np.zeros(0, np.int64), np.zeros((0, MAX_PARENTS), np.int64), np.zeros((0, MAX_PARENTS)))


class Mixture(NamedTuple):
    """A fitted mixture. The costs in `state` are over the a dimensions and then the r residuals."""

    regression: Regression
    state: EMState
    moments: Moments  # Of the entries, as `state.costs` reads them.
    n_iterations: int

    def compute_log_likelihood(self) -> float:
        """Return the mean log-likelihood of a row."""
        return -self.moments.run_e_step(self.state.costs, 1.0).blended_cost


class MixtureEstimator:
    """Fits mixtures to the entries of `statistics`, with their point mass indicators."""

    def __init__(self, statistics: ColumnStatistics, column_weights: Float64Array | None = None) -> None:
        """`column_weights` (a + b,) replace the weights of the entries."""
        self.statistics, entries = statistics, statistics.entries_with_indicators
        self._n_numeric = len(entries.numeric_weight)
        self.entries = entries if column_weights is None else entries.replace_column_weights(column_weights)
        self._likelihood = Likelihood.from_statistics(statistics, self.entries)
        self._moments = Moments.from_cf(self.entries.cf)
        self._can_regress = 1 < self._n_numeric <= MAX_REGRESSED_DIMENSIONS and not entries.has_final_weights
        unexplained = float(np.sum(statistics.entries.n * statistics.entries.radius_sq)) / statistics.total_weight
        unexplained_share = float(divide_or_zero(unexplained, statistics.overall.radius_sq[0]))
        self._inverse_temperature = 1 + INVERSE_TEMPERATURE_SLOPE * unexplained_share

    @cached_property
    def single_cluster(self) -> Mixture:
        """The mixture with k = 1."""
        return self.run_em(np.zeros(len(self.entries), np.int64), max_iterations=1)

    def run_em(self, labels: Int64Array, max_iterations: int = MAX_ITERATIONS, equal_priors: bool = False) -> Mixture:
        """Run EM from the clusters `labels` (m,), in which a negative label is no cluster.

        EM stops early if the next iteration would leave fewer clusters with an entry.
        """
        # 1. Estimate the first parameters from the labelled entries.
        is_labelled = labels >= 0
        labels = np.unique(np.where(is_labelled, labels, labels.max()), return_inverse=True)[1]
        k, weights = int(labels.max()) + 1, is_labelled[:, None]
        regression = self._fit_regression(labels, is_labelled, k, None)
        likelihood, moments, statistic_sums = self._build_terms(regression)
        sums = sum_by_label(statistic_sums * weights, labels, k)

        mixture, is_regression_current = None, False
        for iteration in range(1, max_iterations + 1):
            # 2. The M-step, and the E-step.
            costs = likelihood.compute_costs(sums, equal_priors)
            state = Moments(statistic_sums, moments.means).run_e_step(costs, self._inverse_temperature)
            if mixture and len(state.nonempty_clusters) < len(mixture.state.nonempty_clusters):
                break
            has_converged = mixture and abs(mixture.state.blended_cost - state.blended_cost) < TOLERANCE
            mixture, sums = Mixture(regression, state, moments, iteration), state.sums
            if iteration == max_iterations or (has_converged and (is_regression_current or not self._can_regress)):
                break

            # 3. From time to time, estimate the slopes again, and sum the new residuals with the same responsibilities.
            is_due = iteration in REGRESSION_ITERATIONS[: None if len(regression.dimensions) else 2]
            is_regression_current = self._can_regress and bool(has_converged or is_due)
            if is_regression_current:
                regression = self._fit_regression(state.labels, np.ones(len(labels), np.bool_), k, sums)
                if len(regression.dimensions) or len(mixture.regression.dimensions):
                    likelihood, moments, statistic_sums = self._build_terms(regression)
                    step = Moments(statistic_sums, mixture.moments.means)
                    sums = step.run_e_step(costs, self._inverse_temperature).sums
                elif has_converged:
                    break
        assert mixture is not None
        return mixture

    def evaluate_labels(self, labels: Int64Array, k: int, regression: Regression) -> Mixture:
        """Return the mixture of the clusters `labels` (m,) with a given `regression`, without running EM."""
        likelihood, moments, statistic_sums = self._build_terms(regression)
        costs = likelihood.compute_costs(sum_by_label(statistic_sums, labels, k))
        return Mixture(regression, moments.run_e_step(costs), moments, 0)

    def assign_entries(self, entries: ScaledCF, regression: Regression, costs: Costs) -> Int64Array:
        """Return the cluster of lowest cost for other `entries` than those of the fit."""
        cf = self.statistics.point_masses._replace(shares=np.ones(1)).append_indicators(entries).cf
        return Moments.from_cf(regression.split_entries(cf)[1]).run_e_step(costs).labels

    def _build_terms(self, regression: Regression) -> tuple[Likelihood, Moments, Float64Array]:
        """Return the likelihood, the moments for the E-step and those for the M-step, with residuals appended."""
        if not len(regression.dimensions):
            return self._likelihood, self._moments, self._moments.sums
        statistics, cost_features = regression.split_entries(self.entries.cf)
        dimensions, likelihood = np.append(np.arange(self._n_numeric), regression.dimensions), self._likelihood
        likelihood = likelihood._replace(
            numeric_weight=likelihood.numeric_weight[dimensions],
            overall_mean=np.append(likelihood.overall_mean, np.zeros(len(regression.dimensions))),
            min_variance=likelihood.min_variance[dimensions],
        )
        return likelihood, Moments.from_cf(cost_features), compute_moment_sums(statistics)

    def _fit_regression(
        self, labels: Int64Array, is_labelled: BoolArray, k: int, soft_sums: Float64Array | None
    ) -> Regression:
        """Select parents and slopes from the pooled covariance of the clusters `labels` (m,).

        With `soft_sums`, the moments weighted by responsibility, it is the covariance that EM's M-step would find.
        """
        if not self._can_regress:
            return NO_REGRESSION
        cf, a, total_weight = self.entries.cf, self._n_numeric, self.statistics.total_weight
        clusters = cf.sum_by_group(np.where(is_labelled, labels, -1), k)
        deviations = (cf.mean - clusters.mean[labels]) * cf.non_null_weight * (is_labelled / np.sqrt(cf.n))[:, None]
        scatter = compute_gram(deviations.T)
        scatter[np.diag_indices(a)] += cf.deviation_sq.sum(axis=0)
        if soft_sums is not None:
            # The total scatter is fixed, so what soft clusters lack between their means is within them.
            n_dimensions = (soft_sums.shape[1] - 1 - cf.counts.shape[1]) // 3
            soft_weights, soft_totals = soft_sums[:, 1 : 1 + a], soft_sums[:, 1 + n_dimensions : 1 + n_dimensions + a]
            scatter += compute_gram((clusters.mean * np.sqrt(clusters.non_null_weight)).T)
            scatter -= compute_gram(divide_or_zero(soft_totals, np.sqrt(soft_weights)).T)
        scale = np.sqrt(clusters.non_null_weight.sum(axis=0))
        covariance = divide_or_zero(scatter, np.outer(scale, scale))
        covariance[np.diag_indices(a)] = (np.abs(np.diag(covariance)) + self.statistics.min_variance) * (1 + RIDGE)

        # The second bound is about the largest squared correlation that BIC attributes to chance.
        min_gain = max(MIN_PARTIAL_CORRELATION_SQ, math.log(total_weight * a) / total_weight)
        parents, slopes = np.full((a, MAX_PARENTS), NO_PARENT), np.zeros((a, MAX_PARENTS))
        _select_parents(covariance, min_gain, parents, slopes)
        dimensions = np.flatnonzero(parents[:, 0] != NO_PARENT)
        return Regression(dimensions, parents[dimensions], slopes[dimensions])


@kernel
def _fill_residuals(
    cf: CF, regression: Regression, extended: CF, cost_weight: Float64Array, cost_deviation_sq: Float64Array
) -> None:
    """Fill the (m, a + r) arrays of `Regression.split_entries` from `cf` (m, a)."""
    n, non_null_weight, mean, deviation_sq, _ = cf
    _, new_weight, new_mean, new_deviation_sq, _ = extended
    dimensions, parents, slopes = regression
    m, a = mean.shape
    variance = np.empty(a)
    for i in range(m):
        for j in range(a):
            variance[j] = deviation_sq[i, j] / non_null_weight[i, j] if non_null_weight[i, j] > 0 else 0.0
            new_weight[i, j] = cost_weight[i, j] = non_null_weight[i, j]
            new_deviation_sq[i, j] = cost_deviation_sq[i, j] = deviation_sq[i, j]
            new_mean[i, j] = mean[i, j]
        for r in range(len(dimensions)):
            j = dimensions[r]
            weight, residual, residual_variance = non_null_weight[i, j], mean[i, j], variance[j]
            for p in range(parents.shape[1]):
                parent = parents[r, p]
                if parent != NO_PARENT:
                    weight *= non_null_weight[i, parent] / n[i]
                    residual -= slopes[r, p] * mean[i, parent]
                    residual_variance += slopes[r, p] * slopes[r, p] * variance[parent]
            new_weight[i, a + r] = cost_weight[i, a + r] = weight
            new_deviation_sq[i, a + r] = cost_deviation_sq[i, a + r] = weight * residual_variance
            new_mean[i, a + r] = residual
            cost_weight[i, j] -= weight
            cost_deviation_sq[i, j] = cost_weight[i, j] * variance[j]


@kernel
def _select_parents(covariance: Float64Array, min_gain: float, parents: Int64Array, slopes: Float64Array) -> None:
    """Fill `parents` and `slopes` (a, P) from `covariance` (a, a).

    The dimensions are ordered as Prim's algorithm builds the Chow-Liu tree, from the most correlated one. Each is then
    regressed on earlier ones by forward selection, while the squared partial correlation exceeds `min_gain`.
    """
    a, max_parents = parents.shape
    priority, partial_covariance, partial_variance = np.empty(a), np.empty(a), np.empty(a)
    factor = np.empty((max_parents, a))  # The rows of a Cholesky factor that is pivoted on the parents.
    for j in range(a):
        # Of two dimensions with equal correlations, the one that varies less within clusters comes first.
        priority[j] = 1e-12 / (1 + covariance[j, j])
        for other in range(a):
            priority[j] += 1e-6 * covariance[j, other] ** 2 / (covariance[j, j] * covariance[other, other])
    for _ in range(a):
        j = 0
        for other in range(a):
            j = other if priority[other] > priority[j] else j
        for other in range(a):
            partial_covariance[other], partial_variance[other] = covariance[j, other], covariance[other, other]
        count = 0
        while count < max_parents:
            parent, best_gain = NO_PARENT, min_gain
            for other in range(a):
                if priority[other] < 0 and partial_variance[other] > 1e-9 * covariance[other, other]:
                    gain = partial_covariance[other] ** 2 / (partial_variance[other] * partial_variance[j])
                    if best_gain < gain < 1:
                        parent, best_gain = other, gain
            if parent == NO_PARENT:
                break
            parents[j, count], deviation = parent, math.sqrt(partial_variance[parent])
            for other in range(a):
                value = covariance[parent, other]
                for earlier in range(count):
                    value -= factor[earlier, parent] * factor[earlier, other]
                factor[count, other] = value / deviation
            for other in range(a):
                partial_covariance[other] -= factor[count, j] * factor[count, other]
                partial_variance[other] -= factor[count, other] ** 2
            count += 1
        for p in range(count - 1, -1, -1):  # Back substitution.
            value = factor[p, j]
            for later in range(p + 1, count):
                value -= factor[p, parents[j, later]] * slopes[j, later]
            slopes[j, p] = value / factor[p, parents[j, p]]
        priority[j] = -1.0  # Marks the dimension as ordered.
        for other in range(a):
            correlation_sq = covariance[j, other] ** 2 / (covariance[j, j] * covariance[other, other])
            if 0 <= priority[other] < correlation_sq:
                priority[other] = correlation_sq
