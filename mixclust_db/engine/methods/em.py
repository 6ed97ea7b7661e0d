"""EM on leaf entries, represented as moment vectors: a mean cost is then a dot product, and a cluster is a sum.

The moments of a set of rows are the weighted sums of 1, [has j], z_j, z_j² and [has category v]. With a dimensions and
V categories, that is 1 + 3a + V terms. An array named `sums` has one such vector for each of m entries or k clusters.
"""

import math
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.distances.euclidean import pack_blocks
from mixclust_db.engine.utils import simd
from mixclust_db.engine.utils.arrays import Float64Array, Int32Array, Int64Array
from mixclust_db.engine.utils.jit import kernel, vector_kernel
from mixclust_db.engine.utils.simd import LANES

MAX_EXCESS_COST = 12.0  # A responsibility below exp(-12), relative to the best cluster's, is treated as 0.
HARD_ASSIGNMENT = 1e100  # The inverse temperature at which each entry belongs only to its lowest-cost cluster.


class Costs(NamedTuple):
    """The first five arrays of a `CostModel`, in C order."""

    bias: Float64Array
    centre: Float64Array
    precision: Float64Array
    offset: Float64Array
    category_cost: Float64Array

    @property
    def k(self) -> int:
        return len(self.bias)


class EMState(NamedTuple):
    """The assignment of the entries under `costs`."""

    costs: Costs
    labels: Int64Array  # (m,) each entry's lowest-cost cluster
    sizes: Float64Array  # (k,) the weight of the entries with each label
    sums: Float64Array  # (k, terms) the moments of each cluster, weighted by responsibility
    cost: float  # The mean over the rows of the lowest cost.
    blended_cost: float  # The mean of -log Σ exp(-cost), at the step's inverse temperature.

    @property
    def nonempty_clusters(self) -> Int64Array:
        return self.sizes.nonzero()[0]


def compute_moment_sums(cf: CF) -> Float64Array:
    """Return (m, terms) the moments of each entry."""
    n, non_null_weight, mean, deviation_sq, counts = cf
    parts = [n[:, None], non_null_weight, non_null_weight * mean, non_null_weight * mean**2 + deviation_sq, counts]
    return np.ascontiguousarray(np.concatenate(parts, axis=1))


class Moments(NamedTuple):
    """The moments of m entries. The E-step computes costs from `means`, and adds up `sums`, which may differ."""

    sums: Float64Array  # (m, terms)
    means: Float64Array  # The block table of `sums` divided by each entry's weight.

    @staticmethod
    def from_cf(cf: CF) -> Moments:
        sums = compute_moment_sums(cf)
        return Moments(sums, pack_blocks(sums / cf.n[:, None]))

    def run_e_step(self, costs: Costs, inverse_temperature: float = HARD_ASSIGNMENT) -> EMState:
        """Assign the entries to the clusters with responsibilities proportional to exp(-inverse_temperature · cost)."""
        coefficients = _compute_coefficients(costs)
        labels, sizes, sums = (
            np.empty(len(self.sums), np.int64),
            np.zeros(costs.k),
            np.zeros((costs.k, self.sums.shape[1])),
        )
        cost, log_odds = _assign_entries(self.sums, self.means, coefficients, inverse_temperature, labels, sizes, sums)
        return EMState(costs, labels, sizes, sums, cost, cost - log_odds / inverse_temperature)

    def fill_empty_clusters(self, state: EMState) -> EMState:
        """Lower the bias of each empty cluster until it is the best for some entry, as in an auction algorithm.

        A cluster stays empty only if it has the same costs as another.
        """
        for _ in range(8 * (state.costs.k - len(state.nonempty_clusters)) + 8):
            if state.sizes.all():
                break
            coefficients, bias = _compute_coefficients(state.costs), state.costs.bias.copy()
            means = self.sums / self.sums[:, :1]
            min_costs = np.einsum("it,it->i", means, coefficients[state.labels])
            for c in np.flatnonzero(state.sizes == 0):
                margins = np.unique(np.einsum("it,t->i", means, coefficients[c]) - min_costs)
                bias[c] -= margins[:2].mean()
            state = self.run_e_step(state.costs._replace(bias=bias))
        return state


def sum_by_label(parts: Float64Array, labels: Int64Array | Int32Array, k: int) -> Float64Array:
    """Return (k, terms) the sum of the `parts` (m, terms) with each label."""
    sums = np.zeros((k, parts.shape[1]))
    _add_by_label(parts, np.asarray(labels, np.int64), sums)
    return sums


@kernel
def _add_by_label(parts: Float64Array, labels: Int64Array, sums: Float64Array) -> None:
    """Add `parts` (m, terms) to the rows `labels` (m,) of `sums`."""
    for i in range(len(labels)):
        target = labels[i]
        for term in range(parts.shape[1]):
            sums[target, term] += parts[i, term]


def _compute_coefficients(costs: Costs) -> Float64Array:
    """Return (k, terms) the coefficient of each moment in each cluster's cost."""
    bias, centre, precision, offset, category_cost = costs
    weighted_centre = precision * centre
    parts = [bias[:, None], weighted_centre * centre + offset, -2 * weighted_centre, precision, category_cost]
    return np.ascontiguousarray(np.concatenate(parts, axis=1))


@vector_kernel
def _assign_entries(
    parts: Float64Array,
    means: Float64Array,
    coefficients: Float64Array,
    inverse_temperature: float,
    labels: Int64Array,
    sizes: Float64Array,
    sums: Float64Array,
) -> tuple[float, float]:
    """Fill `labels`, and add to `sizes` and `sums`. Return the mean lowest cost and the mean log odds."""
    m, (k, terms) = len(parts), coefficients.shape
    cost, min_costs, best = np.empty((k, LANES)), np.empty(LANES), np.empty(LANES)
    shares, clusters = np.empty(k), np.empty(k, np.int64)
    total = total_cost = total_log_odds = 0.0
    for block in range((m + LANES - 1) // LANES):
        min_cost, best_cluster = simd.broadcast(np.inf), simd.broadcast(0.0)
        for c in range(k):
            cluster_cost = simd.broadcast(0.0)
            for term in range(terms):
                factor = simd.broadcast(coefficients[c, term])
                cluster_cost = simd.add(cluster_cost, simd.multiply(factor, simd.load(means, block * terms + term)))
            simd.store(cost, c, cluster_cost)
            best_cluster = simd.select_if_less(cluster_cost, min_cost, simd.broadcast(np.float64(c)), best_cluster)
            min_cost = simd.select_if_less(cluster_cost, min_cost, cluster_cost, min_cost)
        simd.store(min_costs, 0, min_cost)
        simd.store(best, 0, best_cluster)
        for i in range(LANES if block < m // LANES else m % LANES):
            entry, label = np.uint64(block * LANES + i), np.int64(best[i])
            count, odds, shares[0], clusters[0], labels[entry] = 1, 1.0, 1.0, label, label
            for c in range(k if inverse_temperature < HARD_ASSIGNMENT else 0):
                excess = inverse_temperature * (cost[c, i] - min_costs[i])
                if excess < MAX_EXCESS_COST and c != label:
                    shares[count], clusters[count] = math.exp(-excess), c
                    odds += shares[count]
                    count += 1
            sizes[label] += parts[entry, 0]
            total += parts[entry, 0]
            total_cost += parts[entry, 0] * min_costs[i]
            total_log_odds += parts[entry, 0] * math.log(odds) if count > 1 else 0.0
            for index in range(count):
                share, target = shares[index] / odds, np.uint64(clusters[index])
                for term in range(parts.shape[1]):
                    sums[target, term] += share * parts[entry, term]
    return total_cost / total, total_log_odds / total
