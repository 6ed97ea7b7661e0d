"""examples/dbt_shop, unchanged but for its profile, gives the labels of the SQL calls on every adapter."""

import csv
import shutil
from pathlib import Path

import pytest

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("error::UserWarning:mixclust_db")]

EXAMPLE = Path(__file__).parents[2] / "examples/dbt_shop"
BUILD_ARTIFACTS = shutil.ignore_patterns("target", "logs", "dbt_packages", "*.duckdb*", "package-lock.yml")
LABELS = "SELECT customer_id, cluster FROM customer_segments ORDER BY customer_id"
SCORES = "SELECT cluster, scored_at::text FROM customer_segments WHERE customer_id <= 400 ORDER BY customer_id"
MODEL_ROWS = "SELECT model_id, cluster_name, dbt_state FROM segments ORDER BY line"
NAMES = [(1, "young and mobile"), (2, "regulars"), (3, "lapsed"), (4, "big spenders")]


def add_customers(project, shop, condition, day):
    rows = shop.execute(f"SELECT *, ? FROM customers WHERE {condition}", [day]).fetchall()
    with (project.directory / "seeds/raw_customers.csv").open("a") as seed:
        csv.writer(seed, lineterminator="\n").writerows(rows)


def compute_expected_labels(shop, model_query="FROM expected"):
    """Store the result of `model_query` as the model `expected`, and return its labels for the seed."""
    shop.execute("CREATE OR REPLACE TABLE seed AS FROM 'seeds/raw_customers.csv'")
    shop.execute(f"CREATE OR REPLACE TABLE expected AS {model_query}")
    return shop.sql("SELECT customer_id, cluster FROM mixclust.predict('expected', 'seed') ORDER BY 1").fetchall()


@pytest.mark.parametrize("target", ["postgres", "duckdb", "duckdb with the plugin"])
def test_example_gives_the_labels_of_the_sql_calls(empty_project, shop, target, request):
    project, has_plugin = empty_project, "plugin" in target
    shutil.copytree(EXAMPLE, project.directory, dirs_exist_ok=True, ignore=BUILD_ARTIFACTS)
    url = request.getfixturevalue("postgres_url") if target == "postgres" else None
    project.link_package().create_profile("dbt_shop", has_plugin, url)
    fitting_build = ("build",) if has_plugin else ("mixclust", "build")
    fit = "FROM mixclust.fit('seed', k := 4, exclude := ['customer_id', 'loaded_on']{})"

    if not has_plugin:
        assert "run `mixclust dbt build`" in project.invoke_dbt("run", "--select", "segments")["segments"].message
    assert project.run_dbt(*fitting_build)["segments"] == "FITTED"
    assert "WARN=0" in project.log and "Deprecat" not in project.log
    assert project.fetch_rows(LABELS) == compute_expected_labels(shop, fit.format(""))
    assert project.fetch_rows("SELECT cluster, name FROM segment_overview ORDER BY 1") == NAMES
    assert project.fetch_rows("SELECT count(DISTINCT cluster) FROM segment_profile") == [(4,)]
    first_scores, first_model = project.fetch_rows(SCORES), project.fetch_rows(MODEL_ROWS)

    # Mostly older customers arrive, so the source drifts and the order of the segments by size changes.
    add_customers(project, shop, "customer_id > 400 AND (age > 55 OR customer_id % 10 = 0)", "2026-01-02")
    results = project.invoke_dbt("build")
    assert project.succeeded and results["segments"].message == "KEPT", project.log
    assert [name.split("_")[2] for name, result in results.items() if result.status == "warn"] == ["drift"]
    assert project.fetch_rows(SCORES) == first_scores
    assert project.fetch_rows(LABELS) == compute_expected_labels(shop)

    assert project.run_dbt(*fitting_build, "--empty", "--exclude", "raw_customers")["segments"] == "KEPT"
    failed = project.invoke_dbt(*fitting_build[:-1], "run", "--full-refresh", "--select", "segments")
    assert "The source is empty" in failed["segments"].message
    assert project.fetch_rows(MODEL_ROWS) == first_model

    assert project.run_dbt(*fitting_build, "--full-refresh")["segments"] == "REFITTED"
    labels = project.fetch_rows(LABELS)
    assert labels == compute_expected_labels(shop, fit.format(", previous := 'expected'"))
    assert sum(old[0] == new[1] for old, new in zip(first_scores, labels, strict=False)) >= 380
    assert project.fetch_rows("SELECT cluster, name FROM segment_overview ORDER BY 1") == NAMES
    assert project.fetch_rows("SELECT name FROM segment_overview ORDER BY n DESC LIMIT 1") == [("lapsed",)]

    add_customers(project, shop, "customer_id > 400 AND age <= 55 AND customer_id % 10 = 1", "2026-01-03")
    assert project.run_dbt(*fitting_build, action="update")["segments"] == "UPDATED"
    new_rows = "FROM seed WHERE loaded_on = ''2026-01-03''"
    labels = compute_expected_labels(shop, f"FROM mixclust.update('expected', '{new_rows}')")
    assert project.fetch_rows(LABELS) == labels
    assert project.fetch_rows("SELECT round(sum(n)) FROM segment_overview") == [(len(labels),)]
    assert project.fetch_rows("SELECT model_id FROM customer_segments EXCEPT SELECT model_id FROM segments") == []
