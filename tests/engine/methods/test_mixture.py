"""The default method: the clusters that it recovers, its invariances, and its agreement with updates and SQL."""

import numpy as np
import pytest

from mixclust_db.io.model_reader import read_models
from tests.helpers import ari, fetch_column, fetch_labels, load_table

TRIANGLE = np.array([[0, 0], [6, 0], [3, 5.2]])


@pytest.fixture
def random():
    return np.random.default_rng(0)


def load_matrix(con, *blocks):
    load_table(con, {f"x{j}": column for j, column in enumerate(np.column_stack(blocks).T)})


def create_triangle(random, n):
    """Return three round clusters, six standard deviations apart, and their labels."""
    truth = random.integers(3, size=n)
    return TRIANGLE[truth] + random.normal(size=(n, 2)), truth


def create_customers(random, n):
    """Return mixed columns with correlation, skew, a point mass and NULLs, and without separate groups."""
    wealth, age = random.normal(size=(2, n))
    return {
        "income": np.exp(wealth + 0.5 * random.normal(size=n)),
        "age": np.round(45 + 12 * age + 3 * wealth),
        "tenure": np.where(random.random(n) < 0.1, np.nan, 5 + age + random.normal(size=n)),
        "spend": np.exp(0.5 * wealth + random.normal(size=n)) * (wealth + random.normal(size=n) > 0),
        "plan": np.clip(np.round(wealth + random.normal(size=n)), -1, 1).astype(str),
        "owner": np.ma.masked_where(random.random(n) < 0.1, age + random.normal(size=n) > 0),
    }


def assert_recovered_with_and_without_k(con, truth, minimum=0.95):
    assert ari(truth, fetch_labels(con, f"cluster('t', k := {truth.max() + 1})")) > minimum
    assert ari(truth, fetch_labels(con, "cluster('t')")) > minimum


@pytest.mark.parametrize("noise", ["uniform", "normal", "skewed", "sparse", "correlated"])
def test_noise_columns_hide_no_cluster(con, random, noise):
    points, truth = create_triangle(random, n := 4000)
    columns = {
        "uniform": random.random((n, 5)),
        "normal": random.normal(size=(n, 20)),
        "skewed": random.lognormal(size=(n, 5)),
        "sparse": random.lognormal(size=(n, 3)) * (random.random((n, 3)) < 0.4),
        "correlated": random.normal(size=(n, 1)) + 0.5 * random.normal(size=(n, 6)),
    }
    load_matrix(con, points, columns[noise])
    assert_recovered_with_and_without_k(con, truth)


@pytest.mark.parametrize(("k", "n_columns"), [(2, 2), (3, 2), (2, 8)])
def test_parallel_elongated_clusters_are_recovered(con, random, k, n_columns):
    truth = random.integers(k, size=1500)
    values = 2 * random.normal(size=(1500, 1)) + 0.5 * random.normal(size=(1500, n_columns))
    values[:, 0] += 5 * truth
    load_matrix(con, values)
    assert_recovered_with_and_without_k(con, truth)


def test_skew_does_not_raise_k(con, random):
    truth = random.integers(3, size=3000)
    load_matrix(con, 5 * TRIANGLE[truth] + random.lognormal(0, 0.6, (3000, 2)))
    assert_recovered_with_and_without_k(con, truth)


@pytest.mark.parametrize("deviation", [0.3, 0.45])
def test_lognormal_clusters_are_counted(con, random, deviation):
    points, truth = create_triangle(random, 3000)
    load_matrix(con, np.exp(deviation * (points + 0.2 * TRIANGLE[truth])))
    assert_recovered_with_and_without_k(con, truth, 0.8)


@pytest.mark.parametrize("sign", [1, -1])
def test_correlated_lognormal_noise_is_one_cluster(con, random, sign):
    load_matrix(con, sign * np.exp(0.3 * (random.normal(size=(3000, 3)) + random.normal(size=(3000, 1)))))
    assert fetch_labels(con, "cluster('t')").max() == 1


def test_categorical_clusters_are_found_beside_correlated_numbers(con, random):
    truth = random.integers(2, size=600)
    numbers = np.exp(0.3 * (random.normal(size=(600, 1)) + 0.4 * random.normal(size=(600, 5))))
    flags = (truth[:, None] ^ (random.random((600, 3)) < 0.05)).astype(str)
    load_table(con, {f"x{j}": x for j, x in enumerate(numbers.T)} | {f"c{j}": c for j, c in enumerate(flags.T)})
    assert ari(truth, fetch_labels(con, "cluster('t', k := 2)")) > 0.9


def test_few_categories_leave_no_cluster_almost_empty(con, random):
    city, numbers = random.integers(3, size=1000), {f"x{j}": x for j, x in enumerate(random.normal(size=(3, 1000)))}
    load_table(con, numbers | {"city": city.astype(str), "is_capital": city == 0})
    assert np.bincount(fetch_labels(con, "cluster('t', k := 6)"), minlength=7)[1:].min() > 16


def test_model_is_independent_of_thread_count(con, random):
    load_table(con, create_customers(random, 1500))
    query = "SELECT cluster, confidence FROM mixclust.cluster('t') ORDER BY ALL"
    results = [con.execute(f"SET threads = {thread_count}; {query}").fetchall() for thread_count in (1, 4)]
    assert results[0] == results[1]


@pytest.mark.parametrize("non_zero_share", [1, 0.3])
def test_skewed_noise_is_one_cluster(con, random, non_zero_share):
    load_matrix(con, random.lognormal(size=(3000, 3)) * (random.random((3000, 3)) < non_zero_share))
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t')")
    assert con.sql("SELECT k, notes LIKE '%no separate groups%' FROM mixclust.info('m')").fetchall() == [(1, True)]


def test_hundred_clusters_along_a_curve_are_counted(con, random):
    truth = random.integers(100, size=10_000)
    load_matrix(con, np.column_stack([6 * truth, 25 * np.sin(truth / 4)]) + random.normal(size=(10_000, 2)))
    assert fetch_labels(con, "cluster('t')").max() == 100


def test_fifteen_categorical_clusters_are_counted(con, random):
    truth = random.integers(15, size=1500)
    modes = random.integers(6, size=(15, 12))[truth]
    load_matrix(
        con, np.where(random.random(modes.shape) < 0.9, modes, random.integers(6, size=modes.shape)).astype(str)
    )
    assert_recovered_with_and_without_k(con, truth)


@pytest.mark.parametrize("passes", [0, 1])
def test_distant_group_gets_only_a_spare_cluster(con, random, passes):
    points, truth = create_triangle(random, 20_000)
    points[:30], truth[:30] = 25 + random.normal(size=(30, 2)), 3
    load_matrix(con, points)
    labels = fetch_labels(con, f"cluster('t', k := 4, passes := {passes})")
    assert np.flatnonzero(labels == 4).tolist() == list(range(30))
    assert ari(truth[30:], fetch_labels(con, f"cluster('t', k := 3, passes := {passes})")[30:]) > 0.98


@pytest.mark.parametrize(("column_count", "k", "distance"), [(2, 3, 10), (5, 2, 10), (10, 4, 10), (5, 4, 20)])
def test_group_that_is_distant_in_one_column_gets_a_cluster(con, random, column_count, k, distance):
    points = random.normal(size=(5000, column_count))
    points[:50, 0] += distance
    load_matrix(con, points)
    assert np.flatnonzero(fetch_labels(con, f"cluster('t', k := {k})") == k).tolist() == list(range(50))


@pytest.mark.parametrize(
    ("distribution", "column_count", "k"), [("normal", 1, 2), ("normal", 2, 2), ("lognormal", 1, 3), ("uniform", 3, 6)]
)
def test_data_without_gaps_has_no_tiny_cluster(con, random, distribution, column_count, k):
    load_matrix(con, getattr(random, distribution)(size=(20_000, column_count)))
    sizes = np.bincount(fetch_labels(con, f"cluster('t', k := {k})"), minlength=k + 1)[1:]
    assert sizes.min() > 0.2 * sizes.mean()


def test_surplus_clusters_divide_large_ones(con, random):
    points = random.normal(size=(20_000, 10))
    points[::2, 0] += 8
    load_matrix(con, points)
    assert np.bincount(fetch_labels(con, "cluster('t', k := 5)"), minlength=6)[1:].min() > 1000


def test_point_mass_separates_buyers_from_others(con, random):
    is_buyer = random.random(1500) < 0.5
    load_matrix(con, random.exponential(size=(1500, 2)) * is_buyer[:, None], random.normal(size=(1500, 3)))
    assert ari(is_buyer, fetch_labels(con, "cluster('t', k := 2)")) == 1


@pytest.mark.parametrize("n", [500, 6000])
def test_segments_are_invariant_under_changes_that_are_not_data(con, random, n):
    columns = create_customers(random, n)
    load_table(con, columns)
    expected = fetch_labels(con, "cluster('t')")
    assert 2 <= expected.max() <= 10
    assert (fetch_labels(con, "cluster('t', seed := 7)") == expected).all()

    order = random.permutation(n)
    load_table(con, {name: values[order] for name, values in columns.items()})
    assert (fetch_labels(con, "cluster('t')") == expected[order]).all()

    rounding_errors = {name: columns[name] * (1 + 1e-15 * random.normal(size=n)) for name in ("income", "tenure")}
    for variant in (
        dict(reversed(columns.items())),
        columns | {"age_copy": 12 * columns["age"] + 1},
        columns | {"plan_copy": columns["plan"]},
        columns | rounding_errors,
    ):
        load_table(con, variant)
        assert ari(expected, fetch_labels(con, "cluster('t')")) > 0.99, list(variant)


def test_confidence_is_calibrated_on_correlated_overlapping_clusters(con, random):
    truth = random.integers(3, size=20_000)
    points = TRIANGLE[truth] / 2 + random.normal(size=(20_000, 2))
    load_matrix(con, points, points[:, 0] + 0.5 * random.normal(size=20_000))
    scores = con.sql("SELECT cluster, confidence FROM mixclust.cluster('t', k := 3)").fetchnumpy()
    labels, confidence = scores["cluster"], scores["confidence"]
    is_correct = np.array([np.bincount(truth[labels == label]).argmax() for label in (1, 2, 3)])[labels - 1] == truth
    for low, high in ((0.5, 0.7), (0.85, 0.95)):
        is_in_bin = (low < confidence) & (confidence < high)
        assert is_correct[is_in_bin].mean() == pytest.approx(confidence[is_in_bin].mean(), abs=0.04)


def test_updates_and_merge_agree_with_one_fit(con, random):
    truth = random.integers(3, size=600)
    sex = random.integers(2, size=600)
    size = random.normal(size=(600, 1)) + 1.5 * sex[:, None]
    values = np.array([[0, 0, 0], [4, 0, 0.5], [4, -4, 4]])[truth] + size + 0.6 * random.normal(size=(600, 3))
    order = np.argsort(truth, kind="stable")
    columns = {f"x{j}": column[order] for j, column in enumerate(values.T)}
    load_table(con, columns | {"sex": sex[order].astype(str), "part": np.arange(600) // 60})
    expected = fetch_labels(con, "cluster('t', k := 3, exclude := ['part'])")
    for part in range(10):
        source = f"'SELECT * EXCLUDE (part) FROM t WHERE part = {part}'"
        con.execute(f"CREATE TABLE part{part} AS FROM mixclust.fit({source}, k := 3)")
        con.execute(f"CREATE OR REPLACE TABLE m AS FROM {f"mixclust.update('m', {source})" if part else 'part0'}")
    con.execute(f"CREATE TABLE merged AS FROM mixclust.merge({[f'part{part}' for part in range(10)]})")
    assert ari(expected, fetch_labels(con, "predict('m', 't')")) > 0.9
    assert ari(expected, fetch_labels(con, "predict('merged', 't')")) > 0.9


@pytest.mark.parametrize("passes", [0, 1])
def test_exported_sql_scores_parents_and_point_masses(con, random, passes):
    columns = create_customers(random, 1000)
    load_table(con, columns | {"negated_tenure": -columns["tenure"]})
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', k := 3, passes := {passes})")
    (model,) = read_models(con.table("m").to_arrow_table())
    assert model.clustering.parents.size
    assert model.clustering.mass_dimensions.size
    con.execute("UPDATE t SET age = NULL WHERE rowid % 3 = 0; UPDATE t SET spend = NULL WHERE rowid % 5 = 0")
    actual = con.sql(fetch_column(con, "FROM mixclust.to_sql('m', 't')")[0]).fetchnumpy()
    expected = con.sql("FROM mixclust.predict('m', 't')").fetchnumpy()
    assert (actual["cluster"] == expected["cluster"]).all()
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], rtol=1e-9)


def test_refinement_keeps_elongated_clusters(con, random):
    truth = random.integers(2, size=1500)
    load_matrix(con, 4 * random.normal(size=(1500, 1)) + 0.3 * random.normal(size=(1500, 2)) + np.outer(truth, [0, 3]))
    assert ari(truth, fetch_labels(con, "cluster('t', k := 2, passes := 2)")) > 0.99


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_rare_values_of_nearly_constant_columns_do_not_take_all_clusters(con, seed):
    random = np.random.default_rng(seed)
    truth, sparse = random.integers(5, size=2000), np.zeros((6, 2000))
    numbers = random.normal(0, 1.5, (5, 8))[truth] + random.normal(size=(2000, 8))
    for column in sparse:
        column[random.choice(2000, 20, replace=False)] = random.integers(6, 9, 20)
    load_matrix(con, numbers, sparse.T)
    assert ari(truth, fetch_labels(con, "cluster('t', k := 5)")) > 0.6
