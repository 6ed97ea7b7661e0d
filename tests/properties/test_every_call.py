"""For any table and options, every call returns a valid result or raises a MixclustError."""

import pytest
from hypothesis import example, given, seed

import mixclust_db
from mixclust_db.operations import get_calls
from tests.helpers import fetch_column
from tests.properties.invariants import INVARIANTS, FitCase
from tests.properties.strategies import SEEDED_SETTINGS, Field, Table, cases


def test_every_call_has_an_invariant():
    assert INVARIANTS.keys() == get_calls().keys() - {"help"}


@pytest.fixture(scope="module")
def connection():
    with mixclust_db.connect() as con:
        yield con


def build_case(value, distribution, null_condition="false", n_rows=25, **options):
    defaults = {"method": "mixture", "k": 2, "object_id": None, "exclude": ["row", "owner", "region", "mass"]}
    return Table([Field("a", value, distribution, null_condition)], n_rows), {**defaults, **options}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@seed(0)  # By default the cases depend on the source text of this function.
@SEEDED_SETTINGS
@given(case=cases)
@example(case=build_case("range(v % 3)", "i"))
@example(case=build_case("'value ' || v", "i", n_rows=300, include=["a"]))
@example(case=build_case("'value ' || v", "h % 1000", "i > 0", n_rows=90))
@example(case=build_case("v * 1e300", "h % 1000", scale=False))
@example(case=build_case("v * 1e300", "i", n_rows=2, object_id="owner", partition_by="region"))
@example(case=build_case("v::INTEGER", "h % 2", "i % 3 = 0", method="k_mv_rep", object_id="owner"))
@example(case=build_case("v::INTEGER", "h % 7", categorical=["a"], partition_by="region"))
@example(case=build_case("DATE '2020-01-01' + (v % 2000)::INT", "h % 1000", object_id="owner"))
def test_every_call_satisfies_its_invariant(connection, case):
    fit_case = FitCase(connection, *case)
    if fit_case.fit():
        for check_invariant in INVARIANTS.values():
            check_invariant(fit_case)


@pytest.mark.parametrize("n_rows", [25, 300])
@pytest.mark.parametrize("options", [{"threshold": 1e9}, {"threshold": 1e9, "k": 5}, {"threshold": 1.0, "k": 6}])
def test_refit_keeps_ids_with_fewer_leaf_entries_than_clusters(connection, n_rows, options):
    case = build_case("v::DOUBLE", "100 * (i % 3) + h % 7", n_rows=n_rows, method="rccgr", **options)
    fit_case = FitCase(connection, *case)
    assert fit_case.fit()
    INVARIANTS["fit"](fit_case)


def test_refit_from_one_leaf_entry_keeps_names_when_categories_are_merged(con):
    rows = "SELECT 100 * (i % 2) + sin(i) AS x, ['a', 'b', 'A', 'b'][1 + i % 4] {} AS c FROM range(90) AS r(i)"
    con.execute(f"CREATE TABLE t AS {rows.format('')}; CREATE TABLE u AS {rows.format('COLLATE NOCASE')}")
    options = "k := 2, method := 'rccgr', threshold := 1e9, names := MAP {1: 'first', 2: 'second'}"
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', {options})")
    con.execute("CREATE TABLE next AS FROM mixclust.fit('u', previous := 'm')")
    assert fetch_column(con, "SELECT name FROM mixclust.clusters('next')") == ["first", "second"]
