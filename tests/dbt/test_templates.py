"""The stored queries of a model, and the limits of other databases."""

import json

import pytest

from mixclust_db import MixclustError, warehouse
from mixclust_db.backends.adbc.companions import build_companions
from mixclust_db.backends.adbc.target import Target
from mixclust_db.io.model_reader import read_models
from mixclust_db.options import Options
from mixclust_db.sqlgen.dbt_model import build_dbt_model
from mixclust_db.sqlgen.dialects import DUCKDB, SNOWFLAKE
from tests.backends.adbc.server import run_script


def fit_models(con, options, source="customers"):
    con.execute(f"CREATE OR REPLACE TABLE m AS FROM mixclust.fit('{source}', {options})")
    return read_models(con.table("m").to_arrow_table())


def test_model_without_scoring_sql_stores_the_error(shop):
    source = "FROM orders WHERE customer_id <= 60"
    tables = build_companions(
        fit_models(shop, "k := 2, method := 'k_mv_rep', object_id := 'customer_id'", source), DUCKDB
    )
    bodies = {row["name"]: json.loads(row["body"]) for row in tables["queries"].to_pylist()}
    assert "k_mv_rep" in bodies["predict"]["error"] and bodies["clusters"] == {} and len(tables["clusters"]) == 2


def test_query_over_the_view_limit_is_refused_or_becomes_a_table(shop, monkeypatch):
    models = fit_models(shop, "k := 2")
    assert "config(" not in build_dbt_model(models, "t", Options(dialect="snowflake"))
    target = Target.__new__(Target)
    target._dialect = SNOWFLAKE
    with pytest.raises(MixclustError, match="95,001 characters, and a view in snowflake may have 95,000"):
        target.create_view("x" * 95_001)
    monkeypatch.setattr(type(SNOWFLAKE), "is_within_view_limit", lambda self, query: False)
    assert "{{ config(materialized='table') }}" in build_dbt_model(models, "t", Options(dialect="snowflake"))


@pytest.mark.integration
def test_redshift_behind_the_postgres_driver_is_refused(postgres_url):
    run_script(postgres_url, "CREATE FUNCTION version() RETURNS text RETURN 'PostgreSQL 8.0.2 on i686, Redshift 1.0'")
    with pytest.raises(MixclustError, match="The server is Redshift"):
        warehouse.fit(f"{postgres_url}&options=-csearch_path%3Dpublic,pg_catalog", "t")
