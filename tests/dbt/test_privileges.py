"""On PostgreSQL, the companion tables of a model have exactly its privileges."""

import pytest

from tests.backends.adbc.server import fetch_arrow, run_script, upload_table

pytestmark = pytest.mark.integration

COMPANIONS = [f"segments__mixclust_{name}" for name in ("clusters", "profile", "stability", "queries")]
ROLES = ("dbt_by_default", "dbt_by_config", "dbt_by_hook", "dbt_restricted")
MODEL = """
    {{ config(
        materialized='mixclust_model', grants=var('grants', {}), post_hook=var('post_hook', []),
        meta={'mixclust': {'options': {'k': 2, 'include': ['age', 'spend'], 'partition_by': 'channel'}}}
    ) }}
    select * from customers
"""


def fetch_privileges(project):
    """Return the privileges of the other roles on the model, after comparing those on each companion table."""
    query = (
        "SELECT DISTINCT grantee::text, privilege_type::text FROM information_schema.column_privileges "
        "WHERE table_name = '{}' AND grantee <> 'postgres'"
    )
    expected = set(project.fetch_rows(query.format("segments")))
    for table in COMPANIONS:
        assert set(project.fetch_rows(query.format(table))) == expected, table
    return expected


def count_visible_rows(url, role):
    role_url = f"{url}&options=-crole%3D{role}"
    return [fetch_arrow(role_url, f"SELECT count(*) FROM {table}")[0][0].as_py() for table in COMPANIONS]


def test_companions_follow_the_privileges_of_the_model(empty_project, shop, postgres_url):
    project, url = empty_project.create_config(plugin=False), postgres_url
    project.create_profile(url=url)
    project.write_models(segments=MODEL)
    upload_table(url, shop.table("customers").to_arrow_table(), "customers")
    run_script(url, "".join(f"CREATE ROLE {role};" for role in ROLES))
    run_script(url, "ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT, INSERT ON TABLES TO dbt_by_default")

    hook = "{sql: 'grant select on segments to dbt_by_hook', transaction: false}"
    project.run_dbt("mixclust", "run", "--vars", f"{{grants: {{select: [dbt_by_config]}}, post_hook: {hook}}}")
    assert fetch_privileges(project) == {("dbt_by_config", "SELECT"), ("dbt_by_hook", "SELECT")}

    # A refit creates a missing table without the default privileges, even if a hook then fails.
    run_script(url, "REVOKE ALL ON segments FROM dbt_by_hook; DROP TABLE segments__mixclust_profile")
    results = project.invoke_dbt("mixclust", "run", "--full-refresh", "--vars", "{post_hook: select 1 / 0}")
    assert "division by zero" in results["segments"].message
    assert fetch_privileges(project) == {("dbt_by_config", "SELECT")}

    run_script(
        url,
        """GRANT SELECT (description) ON segments__mixclust_clusters TO PUBLIC;
        GRANT SELECT ON segments TO dbt_restricted;
        ALTER TABLE segments ENABLE ROW LEVEL SECURITY;
        CREATE POLICY web ON segments USING (current_user = 'dbt_by_config' OR partition = 'web')""",
    )
    for command in (["run"], ["mixclust", "run", "--vars", "{mixclust_action: reset}"]):
        project.run_dbt(*command)
        assert fetch_privileges(project) == {("dbt_by_config", "SELECT"), ("dbt_restricted", "SELECT")}
        assert count_visible_rows(url, "dbt_by_config") == count_visible_rows(url, "postgres")
        assert count_visible_rows(url, "dbt_restricted") == [0] * 4
        run_script(url, "DELETE FROM customers WHERE customer_id > 300")  # The next model has another number of rows.
