"""`previous` and `merge` work across fits that gave a column different encoders."""

import numpy as np
import pyarrow as pa
import pytest

from mixclust_db.operations import encoder_changes
from mixclust_db.operations.encoder_changes import SystematicSample
from tests.helpers import ari, assert_raises_error, fetch_column, fetch_labels


@pytest.mark.parametrize(
    ("old", "new", "partition"), [("numeric", "categorical", ""), ("categorical", "numeric", ", partition_by := 'g'")]
)
def test_ids_follow_the_rows_when_the_only_column_changes(con, old, new, partition):
    # The order of the sizes is reversed, so numbering by size would give other ids.
    for name, levels in (("t", "[1, 1, 1, 5, 5, 9]"), ("later", "[1, 5, 5, 9, 9, 9]")):
        con.execute(f"CREATE TABLE {name} AS SELECT {levels}[1 + i % 6] AS x, i // 150 AS g FROM range(300) r(i)")
    con.execute(f"""
        CREATE TABLE m AS FROM mixclust.fit('t', k := 3, include := ['x'], encoders := MAP {{'x': '{old}'}}{partition});
        CREATE TABLE refitted AS FROM mixclust.fit('later', previous := 'm', encoders := MAP {{'x': '{new}'}})
    """)
    np.testing.assert_array_equal(fetch_labels(con, "predict('refitted', 't')"), fetch_labels(con, "predict('m', 't')"))


def test_merged_samples_are_bounded_and_cover_all_rows(monkeypatch):
    monkeypatch.setattr(encoder_changes, "MAX_SAMPLED_VALUES", 0)
    samples = [SystematicSample(), SystematicSample()]
    for start in range(0, 40_000, 1_000):
        samples[start >= 3_000].add_chunk(pa.StructArray.from_arrays([np.arange(start, start + 1_000)], ["x"]))
    samples[0].merge(samples[1])
    values = pa.concat_arrays(samples[0].chunks).field("x").to_numpy()
    assert 1_024 <= len(values) <= 2_048
    assert np.ptp(np.bincount(values // 1_000)) <= 2


def merge_fits(con, first, second, options=""):
    """Create m by merging the fits of two select lists over i, and the table t of all their rows."""
    for name, columns in (("a", first), ("b", second)):
        con.execute(f"CREATE TABLE {name} AS SELECT {columns}, i % 13 AS y FROM range(260) r(i)")
        con.execute(f"CREATE TABLE model_{name} AS FROM mixclust.fit('{name}', k := 2{options})")
    con.execute("CREATE TABLE m AS FROM mixclust.merge(['model_a', 'model_b'], k := 1)")
    con.execute("CREATE TABLE t AS FROM a UNION ALL FROM b")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("if(i % 10 = 0, -999, 20 + i % 9) AS x", "30 + i % 7 AS x"),
        ("['yes', 'no'][1 + i % 2] AS x", "NULL::VARCHAR AS x"),
        ("[['a'], ['a', 'b']][1 + i % 2] AS x", "[['a'], ['c']][1 + i % 2] AS x"),
        ("if(i % 10 = 0, -999, 20 + i % 9) AS x", "-999 AS x"),
    ],
    ids=["sentinel", "empty", "set", "only_sentinel"],
)
def test_merge_of_different_encoders_equals_one_fit(con, first, second):
    merge_fits(con, first, second)
    con.execute("CREATE TABLE whole AS FROM mixclust.fit('t', k := 1)")
    query = "SELECT lower(typical) FROM mixclust.profile('{}') WHERE column_name = 'x'"
    assert fetch_column(con, query.format("m")) == fetch_column(con, query.format("whole"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("['y', 'n']", "['y', NULL]"),
        ("[true, false]", "[true, NULL]"),
        ("[1, 0]", "[1, NULL]"),
        ("[1, 2, 3, 4, 5]", "[5, NULL]"),
        ("['red', 'green', 'blue']", "['red', NULL]"),
        ("['10-19', '20-29', '30-39']", "['30-39', '40-49', '50-59', NULL]"),
        ("['low', 'medium', 'high']", "['high']"),
        ("['10-19', '20-29', '30-39']", "['40-49', '50-59']"),
    ],
)
def test_merge_with_a_fit_that_saw_only_some_values_equals_one_fit(con, first, second):
    merge_fits(con, *(f"{values}[1 + i % len({values})] AS x" for values in (first, second)))
    con.execute("CREATE TABLE whole AS FROM mixclust.fit('t', k := 1)")
    for query in (
        "SELECT role, encoder, round(missing, 6) FROM mixclust.features('{}') WHERE name = 'x'",
        "SELECT typical, round(mean, 6) FROM mixclust.profile('{}') WHERE column_name = 'x'",
    ):
        assert con.sql(query.format("m")).fetchall() == con.sql(query.format("whole")).fetchall()


def test_merge_relabels_flags(con):
    merge_fits(con, "['yes', 'no'][1 + i % 2] AS x", "['Y', 'N', 'N', 'N'][1 + i % 4] AS x")
    assert fetch_column(con, "SELECT len(categories) FROM m WHERE name = 'x'") == [2]
    assert fetch_column(con, "SELECT list_sort(category_counts) FROM m WHERE kind = 'cluster'") == [[195, 325]]


def test_merge_projects_locations(con):
    position = "{} + i % 7 / 50 AS lat, {} + i % 11 / 50 AS lon"
    merge_fits(con, position.format(48.8, 2.3), position.format(45.7, 4.8), ", exclude := ['y']")
    con.execute("CREATE TABLE two AS FROM mixclust.recluster('m', k := 2)")
    assert ari(fetch_labels(con, "predict('two', 't')"), np.arange(520) // 260) == 1


def test_merge_of_inconvertible_encoders_names_the_column_and_the_option(con):
    with assert_raises_error("'x'", "ordinal", "encoders"):
        merge_fits(con, "['low', 'medium', 'high'][1 + i % 3] AS x", "['low', 'high', 'pink', 'blue'][1 + i % 4] AS x")
