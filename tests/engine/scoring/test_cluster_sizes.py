"""The sizes in `clusters` equal the counts of `predict`, or are marked as estimates and lie within 1% of the rows."""

import numpy as np
import pyarrow as pa
import pytest

from mixclust_db.backends.duckdb.label_counts import count_cluster_sizes
from mixclust_db.io.model_reader import read_models
from mixclust_db.io.model_writer import write_models
from mixclust_db.options import Options
from mixclust_db.report import render_page
from mixclust_db.report.overview import build_overview
from tests.helpers import fetch_column

OBJECTS = ", object_id := 'owner'"


def create_table(con, row_count, order="random_key"):
    """Create `t`: overlapping groups in a skewed, a mostly zero, a mostly NULL and a categorical column."""
    random = np.random.default_rng(0)
    group = random.integers(4, size=row_count)
    rows = pa.table(
        {
            "x": group + random.normal(size=row_count),
            "spend": random.lognormal(group % 2, 1.2),
            "refunds": random.poisson(0.3 * group),
            "score": pa.array(random.normal(group // 2 * 2), mask=random.random(row_count) < 0.7),
            "plan": np.array(list("abcde"))[(group + random.integers(2, size=row_count))],
            "region": random.integers(3, size=row_count),
            "weight": random.integers(4, size=row_count) * random.lognormal(0, 1.5, row_count),
            "owner": random.integers(row_count // 4, size=row_count),
            "is_rare": random.random(row_count) < 0.1,
            "random_key": random.random(row_count),
        }
    )
    con.from_arrow(rows).order(order).select("* EXCLUDE (random_key)").create("t")


def fit_model(con, options="", source="t", name="m"):
    columns = "include := ['x', 'spend', 'refunds', 'score', 'plan']"
    con.execute(f"CREATE TABLE {name} AS FROM mixclust.fit('{source}', k := 5, {columns}{options})")


def measure_size_error(con, model="m", scoring="", weight="1", partition="NULL"):
    """Return the largest difference between a size and the count of `predict`, as a share of all rows."""
    (error,) = fetch_column(
        con,
        f"""WITH totals AS (
            SELECT {partition}::VARCHAR AS part, cluster, sum({weight}) AS total
            FROM mixclust.predict('{model}', 't'{scoring}) GROUP BY ALL)
        SELECT max(abs(n - coalesce(total, 0))) / sum(total) FROM mixclust.clusters('{model}') AS reported
        LEFT JOIN totals ON part IS NOT DISTINCT FROM "partition" AND totals.cluster = reported.cluster""",
    )
    return error


def get_estimate_flags(con, model="m"):
    return set(fetch_column(con, f"SELECT is_estimate FROM mixclust.clusters('{model}')"))


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        *((f", method := '{method}'", {}) for method in ("mixture", "kmeans", "birch", "rccgr")),
        (OBJECTS, {"scoring": OBJECTS}),
        (f"{OBJECTS}, method := 'k_mv_rep'", {"scoring": OBJECTS}),
        (", partition_by := 'region'", {"partition": "region"}),
        (", row_weight := 'weight'", {"weight": "weight"}),
        (", passes := 2", {}),
    ],
)
def test_sizes_are_exact_when_the_fit_holds_all_rows(con, options, arguments):
    create_table(con, 6_000)
    fit_model(con, f", max_leaves := 64{options}")
    assert measure_size_error(con, **arguments) < 1e-12
    assert get_estimate_flags(con) == {False}


def test_sizes_are_exact_at_the_row_limit_and_with_previous(con):
    create_table(con, 100_000)
    fit_model(con, source="FROM t LIMIT 500", name="earlier")
    fit_model(con, ", previous := 'earlier'")
    assert measure_size_error(con) == 0
    assert get_estimate_flags(con) == {False}


def test_cluster_means_are_those_of_the_labelled_rows(con):
    create_table(con, 6_000)
    fit_model(con, ", max_leaves := 64")
    expected = fetch_column(con, "SELECT avg(spend) FROM mixclust.predict('m', 't') GROUP BY cluster ORDER BY cluster")
    assert fetch_column(con, "SELECT mean[2] FROM m WHERE kind = 'cluster' ORDER BY cluster") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("order", "options", "arguments"),
    [
        ("random_key", "", {}),
        ("x", "", {}),
        ("plan, spend", ", row_weight := 'weight'", {"weight": "weight"}),
        ("x", ", partition_by := 'is_rare'", {"partition": "is_rare"}),
        ("x", ", method := 'rccgr'", {}),
    ],
)
def test_sizes_of_a_large_table_are_close_estimates(con, order, options, arguments):
    create_table(con, 160_000, order)
    fit_model(con, f", max_leaves := 64{options}")
    assert measure_size_error(con, **arguments) < 0.01
    assert True in get_estimate_flags(con)


def test_small_separate_cluster_of_a_large_table_has_its_exact_size(con):
    con.execute("CREATE TABLE t AS SELECT if(i % 100 = 0, 20, 0) + sin(i) AS x FROM range(150_000) AS numbers(i)")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2, method := 'kmeans', scale := false)")
    assert fetch_column(con, "SELECT n FROM mixclust.clusters('m')") == [148_500, 1_500]


def test_refine_makes_sizes_of_large_table_exact(con):
    create_table(con, 120_000)
    fit_model(con)
    con.execute("CREATE TABLE refined AS FROM mixclust.refine('m', 't')")
    assert measure_size_error(con, "refined") == 0
    assert get_estimate_flags(con, "refined") == {False}


@pytest.mark.parametrize(
    "call", ["update('even', 'FROM t WHERE owner % 2 = 1')", "merge(['even', 'odd'])", "recluster('whole', k := 7)"]
)
def test_sizes_without_the_rows_are_close_estimates(con, call):
    create_table(con, 20_000)
    for name, condition in {"even": "owner % 2 = 0", "odd": "owner % 2 = 1", "whole": "true"}.items():
        fit_model(con, source=f"FROM t WHERE {condition}", name=name)
    con.execute(f"CREATE TABLE m AS FROM mixclust.{call}")
    assert measure_size_error(con) < 0.01
    assert get_estimate_flags(con) == {True}


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        (OBJECTS, {"scoring": OBJECTS}),
        (", partition_by := 'region', row_weight := 'weight'", {"partition": "region", "weight": "weight"}),
    ],
)
def test_counting_replaces_estimated_sizes(con, options, arguments):
    create_table(con, 6_000)
    fit_model(con, f", max_leaves := 64{options}")
    estimated = read_models(con.sql("FROM mixclust.recluster('m', k := 3)").to_arrow_table())
    con.from_arrow(write_models(count_cluster_sizes(con, estimated, "t", Options(prefix="segment_")))).create("counted")
    assert measure_size_error(con, "counted", **arguments) < 1e-12
    assert get_estimate_flags(con, "counted") == {False}


def test_report_and_display_mark_only_estimated_sizes(con):
    create_table(con, 400)
    fit_model(con)
    for query, is_estimate in (("FROM m", False), ("FROM mixclust.recluster('m', k := 3)", True)):
        models = read_models(con.sql(query).to_arrow_table())
        assert (
            ("are estimates" in render_page(models))
            == ("are estimates" in build_overview(models).to_text())
            == is_estimate
        )
