"""The reference date depends neither on outlying dates nor on which objects are scored."""

from collections import Counter

import duckdb
import numpy as np
import pytest
import sqlglot
from sqlglot import exp

from mixclust_db.engine.objects.reference_date import DateHistogram, compute_elapsed_seconds, summarize_population
from mixclust_db.errors import MixclustError
from mixclust_db.io.model_reader import read_models
from mixclust_db.sqlgen.dialects import DIALECTS, DUCKDB
from mixclust_db.sqlgen.reference_date import select_elapsed_seconds, select_object_days
from tests.engine.objects.datasets import fit_objects, get_reference_date
from tests.engine.objects.dated_orders import (
    COMPLETE_SOURCES,
    FIT_DAY,
    LAST_DAY,
    SUBSETS,
    assert_sql_matches_predict,
    create_orders,
)
from tests.helpers import assert_raises_error, fetch_column, fetch_records, load_table


@pytest.fixture
def model(con):
    create_orders(con)
    fit_objects(con, "k := 4", "fitted")


def fetch_scores(con, source, options=""):
    query = f"SELECT id, cluster, distance FROM mixclust.predict('m', ?, object_id := 'id'{options}) ORDER BY id"
    return con.execute(query, [source]).fetchall()


def test_complete_sources_score_as_of_the_last_real_day(con, model):
    for name, source in COMPLETE_SOURCES.items():
        assert fetch_scores(con, source) == fetch_scores(con, source, f", as_of := {LAST_DAY}"), name


def test_subsets_of_a_later_table_raise_until_as_of_is_given(con, model):
    expected = {row[:2] for row in fetch_scores(con, "orders")}
    for name, source in SUBSETS.items():
        with assert_raises_error("as_of", "2024-03-31"):
            fetch_scores(con, source)
        assert {row[:2] for row in fetch_scores(con, source, f", as_of := {LAST_DAY}")} <= expected, name


def test_filter_on_the_buyers_of_the_last_day_raises_and_a_few_deletions_do_not(con):
    """The last day has under 1% of the customers."""
    con.execute(
        f"""CREATE TABLE orders AS SELECT i AS id, {LAST_DAY} - unnest([i % 150, 200])::INT AS day
        FROM range(3000) AS r(i)"""
    )
    fit_objects(con, "k := 3", "FROM orders WHERE day < make_date(2024, 6, 1)")
    con.execute("CREATE TABLE s AS FROM orders WHERE id NOT BETWEEN 100 AND 103")
    assert fetch_scores(con, "s") == fetch_scores(con, "s", f", as_of := {LAST_DAY}")
    [sql] = fetch_column(con, "FROM mixclust.to_sql('m', 's')")
    assert len(con.sql(sql).fetchall()) == 2996
    con.execute("CREATE OR REPLACE TABLE s AS FROM orders WHERE id % 150 > 0")
    for query in (sql, "FROM mixclust.predict('m', 's')"):
        with assert_raises_error("as_of"):
            con.sql(query).fetchall()


def test_random_half_of_the_fitted_table_uses_the_date_of_the_model(con, model):
    source = "FROM fitted WHERE id % 2 = 0"
    assert fetch_scores(con, source) == fetch_scores(con, source, f", as_of := {FIT_DAY}")


@pytest.mark.parametrize(
    "call", ["reasons('m', 's'", "drift('m', 's'", "refine('m', 's'", "profile('m', source := 's'"]
)
def test_every_call_raises_for_a_subset(con, model, call):
    con.execute(f"CREATE TABLE s AS {SUBSETS['lapsed since the fit']}")
    with assert_raises_error("as_of"):
        fetch_records(con, f"FROM mixclust.{call}, object_id := 'id')")
    assert fetch_records(con, f"FROM mixclust.{call}, object_id := 'id', as_of := {LAST_DAY})")


def test_profile_counts_ages_from_the_date_of_the_source(con, model):
    profile = "FROM mixclust.profile('m', source := 'orders', object_id := 'id'{})"
    assert fetch_records(con, profile.format("")) == fetch_records(con, profile.format(f", as_of := {LAST_DAY}"))


def test_outlying_dates_do_not_move_the_date_of_a_fit(con):
    create_orders(con)
    for name, source in COMPLETE_SOURCES.items():
        con.execute(f"CREATE OR REPLACE TABLE t AS {source}")
        fit_objects(con)
        assert get_reference_date(con) == np.datetime64("2024-06-30"), name


def test_a_date_after_the_reference_date_has_age_zero(con, model):
    source = "SELECT * REPLACE (if(rowid = 0, {}, day) AS day) FROM orders"
    assert fetch_scores(con, source.format(f"{LAST_DAY} + 500")) == fetch_scores(con, source.format(LAST_DAY))


def test_a_column_of_mostly_future_dates_keeps_negative_ages(con):
    con.execute(
        "CREATE TABLE t AS SELECT i AS id, DATE '2200-01-01' + (i % 2 * 900 + i)::INT AS day FROM range(80) t(i)"
    )
    fit_objects(con, "k := 2")
    assert len({(row[0] % 2, row[1]) for row in fetch_scores(con, "t")}) == 2
    assert {row[1] for row in fetch_scores(con, "t")} == {1, 2}


@pytest.mark.parametrize(("period", "last_day"), [("week", "2024-06-24"), ("month", "2024-06-01")])
def test_sparse_dates_advance_by_period(con, period, last_day):
    create_orders(con)
    for table in ("orders", "fitted"):
        con.execute(f"UPDATE {table} SET day = date_trunc('{period}', day)")
    fit_objects(con, "k := 4", "fitted")
    for source in ("orders", COMPLETE_SOURCES["dates on one day"]):
        assert fetch_scores(con, source) == fetch_scores(con, source, f", as_of := '{last_day}'")


def test_date_columns_and_partitions_share_one_reference_date(con):
    create_orders(con)
    for table in ("orders", "fitted"):
        added = "DATE '1960-01-01' + (id * 7919 % 9000)::INT AS born, id % 2 AS region"
        con.execute(f"CREATE VIEW wide_{table} AS SELECT *, {added} FROM {table}")
    fit_objects(con, "k := 3, partition_by := 'region'", "wide_fitted")
    assert get_reference_date(con, "born") == get_reference_date(con) == np.datetime64("2024-03-31")
    assert fetch_scores(con, "wide_orders") == fetch_scores(con, "wide_orders", f", as_of := {LAST_DAY}")
    with assert_raises_error("as_of"):
        fetch_scores(con, "FROM wide_orders WHERE region = 0")


def test_a_model_without_date_features_scores_any_subset(con):
    create_orders(con)
    fit_objects(con, "k := 3, weights := MAP {'day': 0}", "fitted")
    assert fetch_scores(con, SUBSETS["one customer"]) == [pytest.approx(fetch_scores(con, "orders")[7])]


@pytest.mark.parametrize("customer_count", [2, 3, 8, 30])
def test_cluster_equals_fit_and_predict_on_small_tables(con, customer_count):
    create_orders(con, customer_count)
    con.execute(f"CREATE TABLE t AS {COMPLETE_SOURCES['one date two years ahead']}")
    fit_objects(con, "k := 2")
    expected = fetch_column(con, "SELECT cluster FROM mixclust.cluster('t', object_id := 'id', k := 2) ORDER BY id")
    assert [row[1] for row in fetch_scores(con, "t")] == expected


def test_one_new_object_cannot_advance_the_date_in_an_update(con, model):
    con.execute("CREATE TABLE added AS SELECT 9000 AS id, TIMESTAMP '2026-01-01' AS day, 1.0::DOUBLE AS amount")
    with assert_raises_error("as_of"):
        fetch_records(con, "FROM mixclust.update('m', 'added', object_id := 'id', new_objects := true)")


def test_exported_sql_matches_predict(con):
    assert_sql_matches_predict(con, "duckdb", lambda sql: con.sql(sql).to_arrow_table(), duckdb.Error)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_parses_and_names_as_of(con, model, dialect):
    [sql] = fetch_column(con, f"FROM mixclust.to_sql('m', 'orders', dialect := '{dialect}', object_id := 'id')")
    assert any("set as_of" in literal.name for literal in sqlglot.parse_one(sql, dialect).find_all(exp.Literal))


def test_sql_and_python_rules_agree_on_random_tables(con, model):
    population = summarize_population(read_models(con.table("m").to_arrow_table()))
    object_days = select_object_days(DUCKDB, "days", exp.column("seconds"), [exp.column("id")])
    query = select_elapsed_seconds(DUCKDB, object_days, population)
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(80):
        count, step = random.choice([1, 3, 60, 400, 700, 900]), random.choice([1, 1, 7, 30])
        ages = random.exponential(random.choice([5, 50, 200]), count).astype(int) // step * step
        last_days = population.reference_day + random.choice([-3, 0, 0, 4, 60]) - ages
        last_days[: random.integers(6)] += random.integers(90)
        first_days = last_days - random.choice([0, 100])
        seconds = 86400.0 * np.append(first_days, last_days)
        load_table(con, {"id": np.tile(np.arange(count), 2), "seconds": seconds}, "days")
        histogram = DateHistogram(Counter(last_days.tolist()), Counter(first_days.tolist()), count)
        try:
            expected = compute_elapsed_seconds(population, histogram, 2 * count)
        except MixclustError:
            outcomes.add("error")
            with assert_raises_error("as_of"):
                fetch_column(con, query)
        else:
            outcomes.add("advanced" if expected else "unchanged")
            assert fetch_column(con, query) == [expected]
    assert outcomes == {"error", "advanced", "unchanged"}
