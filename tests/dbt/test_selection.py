"""`mixclust dbt` follows dbt's selection, and fits a model on the labels of another in the same run."""

import pytest

from tests.backends.adbc.server import upload_table

pytestmark = pytest.mark.integration

CONFIG = "{{{{ config(materialized='mixclust_model', meta={{'mixclust': {{'options': {}}}}}, {}) }}}}"


def test_model_is_fitted_on_the_labels_of_another(empty_project, shop, postgres_url):
    project = empty_project.create_config(plugin=False)
    project.create_profile(url=postgres_url)
    upload_table(postgres_url, shop.table("customers").to_arrow_table(), "customers")
    child_options = "{'k': 2, 'include': ['age', 'spend'], 'partition_by': 'cluster'}"
    project.write_models(
        parents=CONFIG.format("{'k': 3}", "") + "select * from customers",
        labelled="{{ config(materialized='ephemeral') }}"
        "select * from {{ mixclust.predict(ref('parents'), 'customers', outputs=['cluster']) }} as scored",
        children=CONFIG.format(child_options, "schema='ml', alias='Children'") + "select * from {{ ref('labelled') }}",
        mart="select * from {{ mixclust.predict(ref('children'), ref('labelled'), prefix='child_') }} as scored",
        **{"x" * 44: CONFIG.format("{}", "") + "select * from customers"},
    )
    results = project.invoke_dbt("mixclust", "run", "--empty", "--exclude", "children+")
    assert "build it once without --empty" in results["parents"].message
    assert "has 44 characters, but its companion tables allow 43" in results["x" * 44].message

    messages = project.run_dbt("mixclust", "build", "--select", "+mart")
    assert (messages["parents"], messages["children"]) == ("FITTED", "FITTED")
    shop.execute(
        "CREATE TABLE labelled AS FROM mixclust.cluster('customers', k := 3, outputs := ['cluster']);"
        "CREATE TABLE mart AS FROM mixclust.cluster('labelled', k := 2, include := ['age', 'spend'], "
        "partition_by := 'cluster', prefix := 'child_')"
    )
    labels = "SELECT customer_id, cluster, child_cluster FROM mart ORDER BY 1"
    assert project.fetch_rows(labels) == shop.sql(labels).fetchall()

    messages = project.run_dbt("mixclust", "run", "--empty", "--full-refresh", "--select", "+mart")
    assert (messages["parents"], messages["children"]) == ("KEPT", "KEPT")
