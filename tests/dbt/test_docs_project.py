"""The project that docs/dbt.md describes, on dbt-postgres and through the command line."""

import re
from pathlib import Path

import pytest

from mixclust_db import cli
from tests.backends.adbc.server import run_script, upload_table

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/dbt.md").read_text()
SPECIAL_NAME = "it's {{ 1 + 1 }} \\ {% raw %} 100%"


def test_documented_project_builds_with_one_command(empty_project, shop, postgres_url, tmp_path, monkeypatch):
    project = empty_project
    (tmp_path / "mixclust").symlink_to(ROOT)
    project.directory = tmp_path / "shop"
    packages, tests, _ = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    files = dict(re.findall(r"```jinja\n-- (\S+)\n(.*?)```", PAGE, re.DOTALL))
    for path, text in {**files, "packages.yml": packages, "models/tests.yml": tests}.items():
        project.write_file(path, text)
    project.write_file("dbt_project.yml", {"name": "shop", "profile": "shop"})
    project.create_profile(url=postgres_url)
    for name in ("customers", "orders"):
        upload_table(postgres_url, shop.table(name).to_arrow_table(), f"raw_{name}")
        project.write_file(f"models/{name}.sql", f"select * from raw_{name}")
    project.write_models(
        buyer_labels=files["models/labels.sql"]
        .replace("'segments'", "'buyer_segments'")
        .replace("customers", "orders"),
        one_buyer="select * from {{ mixclust.predict(ref('buyer_segments'), 'select * from raw_orders where "
        "customer_id = 7', as_of='2026-03-01', prefix='p_', outputs=['as_of', 'distance']) }} as scored",
        buyer_drift="select * from {{ mixclust.drift(ref('buyer_segments'), ref('orders')) }} as findings",
        labelled_view="select * from {{ mixclust.predict(ref('segments'), ref('customers')) }} as scored",
    )
    monkeypatch.chdir(project.directory)
    project.run_dbt("deps")
    assert cli.run(["dbt", "build", "--selct", "shop"]) == 2
    assert cli.run(["dbt", "compile", "--log-level-file", "none"]) == 0
    assert cli.run(["dbt", "build", "-s", "shop", "--log-level-file", "none"]) == 0

    shop.execute("CREATE TABLE m AS FROM mixclust.fit('customers', k := 4, exclude := ['customer_id'])")
    expected = shop.sql("SELECT customer_id, cluster FROM mixclust.predict('m', 'customers') ORDER BY 1").fetchall()
    for name in ("customer_segments", "labels", "labelled_view"):
        assert project.fetch_rows(f"SELECT customer_id, cluster FROM {name} ORDER BY 1") == expected
    assert project.fetch_rows("SELECT count(description), sum(order_count)::int FROM buyers") == [
        (2000, len(shop.table("orders")))
    ]
    assert project.fetch_rows("SELECT customer_id, p_as_of::date::text, p_distance > 0 FROM one_buyer") == [
        (7, "2026-03-01", True)
    ]
    assert project.fetch_rows("SELECT DISTINCT status FROM buyer_drift") == [("stable",)]

    # A name changes without a refit, and stays text. Time passes, and a tenth of the customers order nothing more.
    named = files["models/segments.sql"].replace("'regulars'", repr(SPECIAL_NAME).replace("%", "\\x25"))
    project.write_file("models/segments.sql", named)
    run_script(postgres_url, "UPDATE raw_orders SET ordered_on = ordered_on + 400 WHERE customer_id % 10 > 0")
    labels = "SELECT customer_id, cluster FROM {} ORDER BY 1"
    old_labels = project.fetch_rows(labels.format("buyer_labels"))
    assert project.run_dbt("mixclust", "run")["segments"] == "KEPT"
    for name in ("customer_segments", "segments__mixclust_clusters"):
        assert project.fetch_rows(f"SELECT DISTINCT name FROM {name} WHERE cluster = 2") == [(SPECIAL_NAME,)]
    assert (
        project.fetch_rows(labels.format("buyer_labels")) == project.fetch_rows(labels.format("buyers")) != old_labels
    )

    errors = {
        "needs the dbt-duckdb plugin; this target is postgres": "reasons(ref('segments'), ref('customers'))",
        "clusters rows": "predict(ref('segments'), ref('customers'), as_of='2026-01-01')",
        "There is no output 'nmae'": "predict(ref('segments'), ref('customers'), outputs=['nmae'])",
        "allows 63 bytes": "predict(ref('segments'), ref('customers'), prefix='x' * 60)",
        "as_of must be a date": "predict(ref('buyer_segments'), ref('orders'), as_of='1); --')",
        "but the fit had ['customer_id']": "predict(ref('buyer_segments'), ref('orders'), object_id='order_id')",
    }
    project.write_models(**{f"bad_{i}": f"from {{{{ mixclust.{call} }}}}" for i, call in enumerate(errors.values())})
    results = project.invoke_dbt("run", "--select", "bad_*")
    for i, message in enumerate(errors):
        assert message in results[f"bad_{i}"].message
