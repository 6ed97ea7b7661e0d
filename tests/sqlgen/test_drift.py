"""`drift` in plain SQL gives the statuses of the call, and about its PSI."""

import numpy as np
import pytest
import sqlglot

from mixclust_db.io.model_reader import read_models
from mixclust_db.options import Options
from mixclust_db.sqlgen import drift
from mixclust_db.sqlgen.dialects import DIALECTS, DUCKDB, POSTGRES
from tests.backends.adbc.server import fetch_arrow, postgres_server, postgres_url, upload_table  # noqa: F401
from tests.engine.explain.drift.test_aging import POPULATIONS, fit_first_year
from tests.engine.explain.drift.test_numeric import generate_columns
from tests.helpers import fetch_records, load_table

CLUSTER_SHARES = "(cluster shares)"


def build_select(con, dialect=DUCKDB, as_of=None):
    return drift.build_drift_select(read_models(con.table("m").to_arrow_table()), "s", dialect, Options(as_of=as_of))


def check_agreement(con, source, as_of=None, tolerance=0.02, url=None):
    """Compare the SQL, in DuckDB or at `url`, with the call for the model `m`. Return the names that are not stable."""
    con.execute(f"CREATE OR REPLACE TABLE s AS {source}")
    expected = fetch_records(con, f"FROM mixclust.drift('m', 's'{f', as_of := DATE {as_of!r}' if as_of else ''})")
    if url:
        upload_table(url, con.table("s").to_arrow_table(), "s")
        actual = fetch_arrow(url, build_select(con, POSTGRES, as_of)).to_pylist()
    else:
        actual = fetch_records(con, build_select(con, DUCKDB, as_of))
    # Plain SQL does not name the partitions that the model lacks.
    actual, expected = (
        {(None if "no such group" in row["detail"] else row["partition"], row["column_name"]): row for row in rows}
        for rows in (actual, expected)
    )
    assert actual.keys() == expected.keys()
    for key, row in expected.items():
        assert (actual[key]["status"], actual[key]["n_rows"]) == (row["status"], row["n_rows"]), (actual[key], row)
        assert (actual[key]["psi"] or 0) == pytest.approx(row["psi"] or 0, abs=tolerance, rel=tolerance), key
    return {name for (_, name), row in actual.items() if row["status"] != "stable"}


@pytest.mark.parametrize("options", ["", ", row_weight := 'n_orders'", ", partition_by := 'channel'"])
def test_rows_agree(shop, options):
    shop.execute(f"CREATE TABLE m AS FROM mixclust.fit('customers', k := 3{options})")
    changes = (
        "if(customer_id % 2 = 0, age + 15, NULL) AS age, replace(channel, 'web', 'phone') AS channel, "
        "if(customer_id % 25 = 0, 1e7, spend) AS spend"
    )
    assert not check_agreement(shop, "FROM new_customers", tolerance=1e-6)
    alarms = check_agreement(shop, f"SELECT * REPLACE ({changes}) FROM new_customers", tolerance=0.002)
    assert {"age", "spend"} <= alarms
    check_agreement(shop, "FROM new_customers LIMIT 0")


def test_changes_in_a_minority_of_rows_agree(con):
    def generate_with_flag(seed):
        return generate_columns(20_000, seed) | {"answer": np.where(np.arange(20_000) % 50, "no", "yes")}

    load_table(con, generate_with_flag(seed=0))
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3, encoders := MAP {'flag': 'numeric'})")
    load_table(con, generate_with_flag(seed=1))
    changes = {
        "sparse": "sparse * 2.2",
        "rare": "rare / 100",
        "mostly_null": "mostly_null * 2.2",
        "age": "if(rowid % 100 = 0, -age * 100, age)",
        "heavy": "if(rowid % 25 = 0, 9999, heavy)",
        "answer": "replace(answer, 'yes', 'maybe')",
    }
    assert not check_agreement(con, "FROM t", tolerance=1e-6)
    replacements = ", ".join(f"{expression} AS {name}" for name, expression in changes.items())
    assert check_agreement(con, f"SELECT * REPLACE ({replacements}) FROM t", tolerance=1e-6) >= changes.keys()


def test_large_source_is_sampled(shop, monkeypatch):
    monkeypatch.setattr(drift, "compute_sample_size", lambda *_: 1_500)
    shop.execute("CREATE TABLE m AS FROM mixclust.fit('customers', k := 3)")
    source = "SELECT * REPLACE (if(customer_id % 10 = 0, NULL, age) AS age) FROM customers, range(3)"
    check_agreement(shop, source, tolerance=0.1)


@pytest.mark.parametrize("population", ["occasional", "churning"])
def test_elapsed_time_is_stable_and_lapsing_is_not(con, population):
    fit_first_year(con, *POPULATIONS[population])
    assert not check_agreement(con, "FROM orders")
    assert "newest(day)" in check_agreement(con, "FROM orders WHERE year(day) = 2023 OR id % 2 = 0", tolerance=0.1)


@pytest.mark.integration
def test_partitioned_objects_agree_on_postgres(shop, postgres_url):  # noqa: F811
    shop.execute("CREATE TABLE t AS SELECT *, 'r' || customer_id % 2 AS region FROM orders WHERE customer_id <= 800")
    shop.execute(
        "CREATE TABLE m AS FROM mixclust.fit('FROM t WHERE ordered_on < ''2025-07-01''', k := 3, "
        "object_id := 'customer_id', totals := ['amount'], partition_by := 'region')"
    )
    check_agreement(shop, "FROM t", tolerance=0.05, url=postgres_url)
    changed = "SELECT * REPLACE (amount * 100 AS amount) FROM t"
    assert "total(amount)" in check_agreement(shop, changed, "2026-06-01", tolerance=0.2, url=postgres_url)


@pytest.mark.parametrize("dialect", ["snowflake", "bigquery", "redshift", "databricks"])
def test_select_parses(shop, dialect):
    shop.execute(
        "CREATE TABLE m AS FROM mixclust.fit('FROM orders WHERE customer_id <= 20', k := 2, "
        "object_id := 'customer_id', include := ['ordered_on', 'channel'])"
    )
    select = sqlglot.parse_one(build_select(shop, DIALECTS[dialect]), dialect)
    assert [*map(str.lower, select.named_selects)] == ["column_name", "psi", "status", "detail", "n_rows", "partition"]
