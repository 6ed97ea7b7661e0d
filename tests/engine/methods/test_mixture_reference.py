"""The mixture's EM, saliency and separation, against plain implementations."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import entropy, rankdata, zscore
from sklearn.metrics import mutual_info_score

from mixclust_db.engine.methods.dependence_gain import DependenceGain
from mixclust_db.engine.methods.em import Moments, compute_moment_sums
from mixclust_db.engine.methods.likelihood import Likelihood
from mixclust_db.engine.methods.mixture_em import RIDGE, MixtureEstimator
from mixclust_db.engine.methods.separation import MIN_SEPARATION_INDEX, SeparationSpace
from mixclust_db.engine.preprocessing.column_statistics import ColumnStatistics, Duplicates
from mixclust_db.engine.preprocessing.saliency import compute_dependence, compute_saliency
from mixclust_db.engine.preprocessing.skew import remove_skew
from mixclust_db.engine.utils.linear_algebra import compute_principal_axes
from tests.helpers import ari
from tests.reference import mixture as reference

SEEDS = range(4)


def create_statistics(z):
    return ColumnStatistics(reference.create_entries(z, np.zeros((len(z), 0), int)))


def create_likelihood(entries):
    return Likelihood.from_statistics(ColumnStatistics(entries), entries)


def list_regressions(regression):
    return {
        j: {parent: slope for parent, slope in zip(parents, slopes, strict=True) if parent >= 0}
        for j, parents, slopes in zip(*regression, strict=True)
    }


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("n_numeric", "n_categorical"), [(3, 2), (1, 0), (0, 4)])
def test_em_on_entries_matches_em_on_rows(seed, n_numeric, n_categorical):
    z, codes = reference.create_random_rows(seed, 300, n_numeric, n_categorical, correlation=0.6)
    statistics, labels = ColumnStatistics(reference.create_entries(z, codes)), np.arange(300) % 3
    shares = np.eye(3)[labels]
    for n_iterations in range(1, 4):
        mixture = MixtureEstimator(statistics).run_em(labels, n_iterations)
        assert len(mixture.regression.dimensions) == max(n_numeric - 1, 0)
        if mixture.n_iterations < n_iterations:
            break
        cost = reference.compute_costs(z, codes, shares, statistics.min_variance, list_regressions(mixture.regression))
        assert cost[np.arange(300), mixture.state.labels] == pytest.approx(cost.min(axis=1), abs=1e-4)
        assert mixture.compute_log_likelihood() == pytest.approx(np.log(np.exp(-cost).sum(axis=1)).mean(), abs=1e-4)
        shares = reference.compute_posterior(cost)


@pytest.mark.parametrize("seed", SEEDS)
def test_slopes_are_ridge_regressions_within_clusters(seed):
    z, _ = reference.create_random_rows(seed, 400, 6, 0, missing_share=0, correlation=0.7)
    labels = (z[:, 0] > z[:, 1]).astype(np.int64)
    covariance = np.cov((z - np.array([z[labels == c].mean(axis=0) for c in (0, 1)])[labels]).T)
    covariance += RIDGE * np.diag(np.diag(covariance))
    regressions = list_regressions(MixtureEstimator(create_statistics(z)).run_em(labels, 1).regression)
    assert max(map(len, regressions.values())) == 3
    graph = np.zeros((6, 6))
    for j, slopes in regressions.items():
        parents = list(slopes)
        expected = np.linalg.solve(covariance[np.ix_(parents, parents)], covariance[parents, j])
        assert list(slopes.values()) == pytest.approx(expected, rel=1e-5)
        graph[j, parents] = 1
    assert not np.linalg.matrix_power(graph, 6).any(), "the parents form a cycle"


@pytest.mark.parametrize("seed", SEEDS)
def test_entry_cost_equals_mean_row_cost(seed):
    z, codes = reference.create_random_rows(seed)
    rows, entry = reference.create_entries(z, codes), np.arange(80) // 8
    likelihood = create_likelihood(rows)
    costs = likelihood.compute_costs(compute_moment_sums(rows.sum_by_group(entry % 2, 2).cf))
    expected = (
        reference.compute_costs(z, codes, np.eye(2)[entry % 2], likelihood.min_variance).reshape(10, 8, 2).mean(axis=1)
    )
    actual = Moments.from_cf(rows.sum_by_group(entry, 10).cf).run_e_step(costs)
    assert actual.labels.tolist() == expected.argmin(axis=1).tolist()
    assert actual.cost == pytest.approx(expected.min(axis=1).mean())


def test_empty_clusters_are_filled():
    entries = reference.create_entries(*reference.create_random_rows(0, missing_share=0))
    costs = create_likelihood(entries).compute_costs(compute_moment_sums(entries.sum_by_group(np.arange(80) % 6, 6).cf))
    moments = Moments.from_cf(entries.cf)
    unbalanced = moments.run_e_step(costs._replace(bias=costs.bias + 50 * np.arange(6)))
    assert len(unbalanced.nonempty_clusters) == 1
    assert len(moments.fill_empty_clusters(unbalanced).nonempty_clusters) == 6


@pytest.mark.parametrize("seed", SEEDS)
def test_merge_path_matches_exhaustive_search(seed):
    z, _ = reference.create_random_rows(seed, 120, 3, 0, missing_share=0, correlation=0.5)
    space = SeparationSpace(create_statistics(z), np.ones(3))
    path = space.search_merge_path(7)
    labels = path.groups
    for k in range(6, 1, -1):
        merged = (np.where(labels == first, second, labels) for first, second in combinations(np.unique(labels), 2))
        labels = max(merged, key=lambda candidate: reference.compute_classification_gain(z, candidate))
        assert ari(labels, path.get_labels(k)) == 1
        assert space.compute_gain(path.get_labels(k)) == pytest.approx(
            reference.compute_classification_gain(z, labels), abs=1e-6
        )


def test_separation_is_mean_distance_over_sum_of_deviations():
    random = np.random.default_rng(0)
    labels = np.arange(2000) % 2
    x = random.normal(size=2000) * (1 + labels) + 9 * labels
    index = (x[1::2].mean() - x[::2].mean()) / (x[1::2].std() + x[::2].std())
    expected = index / (MIN_SEPARATION_INDEX * (1 + 2000**-0.5 + 2 / 1000))
    assert SeparationSpace(create_statistics(x[:, None]), np.ones(1)).compute_separation(labels) == pytest.approx(
        expected
    )


def test_dependence_is_rv_coefficient_beyond_chance():
    z, codes = reference.create_random_rows(0, 500, 2, 2, missing_share=0)
    blocks = []
    for ranks in rankdata(z, axis=0).T:
        blocks.append(np.linalg.qr(np.vander(ranks, 3, increasing=True))[0][:, 1:] * np.sqrt(500))
    for one_hot in np.eye(3)[codes.T]:
        blocks.append((one_hot - one_hot.mean(axis=0)) / np.sqrt(one_hot.mean(axis=0)))
    dependence, is_significant = compute_dependence(reference.create_entries(z, codes))
    for i, j in combinations(range(4), 2):
        assert dependence[i, j] == pytest.approx((np.sum((blocks[i].T @ blocks[j] / 500) ** 2) - 4 / 500) / 2)
    assert is_significant.all()


@pytest.mark.parametrize("seed", SEEDS)
def test_dependence_gain_is_information_on_ranks_and_categories(seed):
    z, codes = reference.create_random_rows(seed, 300, 3, 2, missing_share=0, correlation=0.5)
    labels, ranks = (z[:, 0] > 0).astype(np.int64) + (codes[:, 0] > 0), zscore(rankdata(z, axis=0))
    residuals = ranks - np.array([ranks[labels == c].mean(axis=0) for c in range(3)])[labels]
    total, within = (np.linalg.det(x.T @ x / 300 + RIDGE * np.eye(3)) for x in (ranks, residuals))
    information = sum(mutual_info_score(labels, column) for column in codes.T)
    expected = np.log(total / within) / 2 + information - entropy(np.bincount(labels))
    gain = DependenceGain(ColumnStatistics(reference.create_entries(z, codes)))
    assert gain.compute_gain(labels) == pytest.approx(expected, abs=1e-6)


def test_skew_is_removed_only_within_clusters():
    random = np.random.default_rng(0)
    labels, noise = (random.random(3000) < 0.1).astype(np.int64), random.normal(size=(3000, 3))
    statistics = create_statistics(np.column_stack([np.exp(0.5 * noise[:, :2]) * [1, -1], 8 * labels + noise[:, 2]]))
    actual = remove_skew(statistics, labels).entries.cf.mean
    assert np.corrcoef(actual[:, 0], noise[:, 0])[0, 1] > 0.995
    assert np.corrcoef(actual[:, 1], noise[:, 1])[0, 1] < -0.995
    assert (actual[:, 2] == statistics.entries.cf.mean[:, 2]).all()


def test_only_dependent_and_multimodal_columns_are_salient():
    random = np.random.default_rng(0)
    shared = random.normal(size=2000)
    salient = [
        shared,
        shared**2 + random.normal(size=2000),
        6 * random.integers(2, size=2000) + random.normal(size=2000),
    ]
    sparse = random.lognormal(size=2000) * (random.random(2000) < 0.3)
    noise = [random.random(2000), random.lognormal(size=2000), random.poisson(2, 2000), sparse]
    factors, is_relevant = compute_saliency(create_statistics(np.column_stack(salient + noise)))
    assert is_relevant.tolist() == [True] * 3 + [False] * 5  # The last column is the indicator of the point mass.
    assert factors[:3].min() > 5 * factors[3:].max()


def test_point_mass_share_is_estimated_from_mixed_entries():
    random = np.random.default_rng(0)
    spend = np.sort(random.gamma(3, size=4000) * (random.random(4000) < 0.4))
    rows = create_statistics(spend[:, None])
    entries = replace(rows.entries.sum_by_group(np.arange(4000) // 400, 10), quantiles=rows.quantiles)
    assert rows.entries_with_indicators.cf.counts[:, 1].tolist() == (spend > 0).tolist()
    actual = ColumnStatistics(entries).entries_with_indicators.cf.counts[:, 1]
    assert actual == pytest.approx((spend > 0).reshape(10, 400).sum(axis=1), abs=25)


def test_duplicates_are_found_with_their_signs():
    x, y = np.random.default_rng(0).normal(size=(2, 100))
    duplicates = Duplicates.from_entries(create_statistics(np.column_stack([x, y, -x, y + 1e-2 * x, y])).entries)
    assert [array.tolist() for array in duplicates] == [[0, 1, 3], [0, 1, 0, 2, 1], [1, 1, -1, 1, 1]]


@pytest.mark.parametrize("shape", [(300, 20), (20, 300), (400, 300)])
def test_principal_axes_match_svd(shape):
    matrix = np.random.default_rng(0).normal(size=shape) * 0.8 ** np.arange(shape[1])
    variances, axes = compute_principal_axes(matrix, 5)
    _, deviations, rotation = np.linalg.svd(matrix, full_matrices=False)
    assert variances == pytest.approx(deviations[:5] ** 2)
    assert np.abs(rotation[:5] @ axes) == pytest.approx(np.eye(5), abs=1e-5)


def test_rounding_errors_do_not_change_the_resolution_of_a_column():
    random = np.random.default_rng(0)
    z = random.integers(5, size=(300, 1)).astype(float)
    for values in (z, z + random.normal(size=z.shape) * 1e-13):
        statistics = ColumnStatistics(reference.create_entries(values, np.zeros((300, 0), int)))
        np.testing.assert_allclose(statistics.min_variance, 1 / 12, rtol=1e-6)
