"""Letter case, spaces, SQL types and time zones change no label, in `predict` and in exported SQL."""

import duckdb
import pyarrow as pa
import pytest

from mixclust_db.encoders.categorical import to_category_strings
from mixclust_db.encoders.category_types import convert_category
from mixclust_db.encoders.folding import has_case_sensitive_codes
from mixclust_db.encoders.string_counts import StringCounts
from tests.helpers import assert_raises_error, fetch_column, fetch_records

# Row i has the city of its owner, and two rows in five have another spelling of it.
CITIES = """
    SELECT i AS row, i % 60 AS owner, ['Paris', 'Évry', 'Lyon'][1 + i % 3] AS clean, i % 3 * 9 + i % 7 AS x,
        CASE i // 60 % 5 WHEN 0 THEN upper(clean) WHEN 1 THEN ' ' || lower(clean) || chr(9) ELSE clean END AS city
    FROM range(600) AS r(i)
"""
DAY = "DATE '2024-01-01' + (i % 3)::INT"


def fit_model(con, source, options, name="m"):
    con.execute(f"CREATE OR REPLACE TABLE {name} AS FROM mixclust.fit($${source}$$, {options})")


def build_scoring_queries(con, source):
    return f"FROM mixclust.predict('m', $${source}$$)", fetch_column(con, f"FROM mixclust.to_sql('m', $${source}$$)")[0]


def fetch_stored_values(con, model="m"):
    return set(fetch_column(con, f"SELECT unnest(list_append(categories, partition)) FROM {model}")) - {None}


def fetch_scores(con, query):
    return con.execute(
        f"SELECT cluster, round(distance, 6) FROM ({query}) ORDER BY COLUMNS('^(row|owner)$')"
    ).fetchall()


@pytest.mark.parametrize("role", ["categorical", "partition_by"])
@pytest.mark.parametrize("unit", ["exclude := ['row', 'owner']", "exclude := ['row'], object_id := 'owner'"])
def test_spellings_change_no_score(con, role, unit):
    con.execute(f"CREATE TABLE cities AS {CITIES}")
    options = f"k := 3, {role} := ['city'], {unit}"
    clean, dirty = (f"SELECT row, owner, x, {name} AS city FROM cities" for name in ("clean", "city"))
    fit_model(con, clean, options)
    expected = fetch_scores(con, build_scoring_queries(con, clean)[0])
    assert all(cluster for cluster, _ in expected)
    fit_model(con, dirty, options)
    for query in build_scoring_queries(con, dirty):
        assert fetch_scores(con, query) == expected
    assert fetch_stored_values(con) == {"Paris", "Évry", "Lyon"}


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["a", "A", "b", "B"], True),
        (["AA", "Aa", "aa"], True),
        (["aB3x", "Ab3X", "q7Zt"], True),
        (["Paris", "paris ", "PARIS"], False),
        (["McDonald", "MCDONALD"], False),
        (["m", "M", "f", "F"], False),
        (["no", "NO", "never", "Never"], False),
        (["US"] * 20 + ["us", "DE"], False),
    ],
)
def test_inference_of_case_sensitive_codes(spellings, expected):
    assert has_case_sensitive_codes(StringCounts.from_strings(pa.chunked_array([spellings * 10]))) == expected


@pytest.mark.parametrize("role", ["categorical", "partition_by"])
def test_codes_that_differ_in_case_stay_apart(con, role):
    con.execute("CREATE TABLE t AS SELECT i AS row, ['Mb', 'MB'][1 + i % 2] AS unit, i % 5 AS x FROM range(200) r(i)")
    fit_model(con, "t", f"k := 2, exclude := ['row'], {role} := ['unit']")
    assert fetch_stored_values(con) == {"Mb", "MB"}
    expected = fetch_scores(con, "FROM mixclust.predict('m', 't')")
    for query in build_scoring_queries(con, "SELECT row, unit || ' ' AS unit, x FROM t"):
        assert fetch_scores(con, query) == expected


@pytest.mark.parametrize(
    ("argument", "codes", "count"), [("case_sensitive", "'one', 'ONE'", 2), ("ignore_case", "'a', 'A'", 1)]
)
def test_option_encoders_overrides_the_collation(con, argument, codes, count):
    source = f"SELECT [{codes}][1 + i % 2] AS code, i % 5 AS x FROM range(200) r(i)"
    fit_model(con, source, f"k := 2, encoders := MAP {{'code': 'categorical({argument})'}}")
    assert fetch_column(con, "SELECT len(categories) FROM m WHERE name = 'code'") == [count]


@pytest.mark.parametrize(
    ("key", "new_type", "failing_count"),
    [
        ("i % 3 + 10000000000", "DOUBLE", 0),
        ("(i % 3) * 1e20::DOUBLE", "VARCHAR", 0),
        ("(i % 3 / 2)::DECIMAL(9, 3)", "DOUBLE", 0),
        ("i % 3 = 0", "INTEGER", 0),
        ("i % 2", "BOOLEAN", 1),
        ("(i % 3 / 10)::FLOAT", "DOUBLE", 1),
        ("(i % 3)::VARCHAR", "DOUBLE", 1),
        (DAY, "TIMESTAMP", 0),
        (f"({DAY})::TIMESTAMPTZ", "TIMESTAMPTZ", 0),
        (DAY, "TIMESTAMPTZ", 2),
        (f"{DAY} + INTERVAL 1 HOUR", "DATE", 2),
        ("i % 3", "BOOLEAN", 2),
        ("i % 3 + 1234567890123456789", "DOUBLE", 2),
        ("'00' || i % 3", "INTEGER", 2),
    ],
)
def test_changed_type_gives_the_same_scores_or_names_the_column(con, key, new_type, failing_count):
    """Of `predict` and the exported SQL, the last `failing_count` raise an error."""
    con.execute(
        f"SET TimeZone = 'Asia/Tokyo'; CREATE TABLE t AS SELECT i AS row, {key} AS g, i % 7 AS x FROM range(60) r(i)"
    )
    fit_model(con, "t", "k := 2, exclude := ['row'], partition_by := 'g'")
    expected = fetch_scores(con, "FROM mixclust.predict('m', 't')")
    con.execute("SET TimeZone = 'America/Lima'")
    queries = build_scoring_queries(con, f"SELECT row, g::{new_type} AS g, x FROM t")
    for query in queries[: 2 - failing_count]:
        assert fetch_scores(con, query) == expected
    for query in queries[2 - failing_count :]:
        with pytest.raises(duckdb.Error, match="The column 'g'"):
            fetch_scores(con, query)


@pytest.mark.parametrize(
    ("value", "category_type", "expected"),
    [
        ("1e10::DOUBLE", "double", "10000000000"),
        ("-1.5e22::DOUBLE", "double", "-15000000000000000000000"),
        ("1e-7::FLOAT", "float", "0.0000001"),
        ("-0.0::DOUBLE", "double", "0"),
        ("TIMESTAMPTZ '2024-01-01 09:00:00+09'", "instant", "2024-01-01"),
        ("TIMESTAMP_NS '2024-01-01 10:00:00.0000001'", "timestamp", "2024-01-01 10:00:00.0000001"),
        ("TIME '10:00:00.5'", "time", "10:00:00.5"),
    ],
)
def test_value_and_its_text_have_one_canonical_string(con, value, category_type, expected):
    con.execute("SET TimeZone = 'Asia/Kolkata'")
    values, texts = con.sql(f"SELECT {value}, ({value})::VARCHAR").to_arrow_table().columns
    assert to_category_strings(values.chunk(0)).to_pylist() == [expected]
    assert convert_category(texts[0].as_py(), category_type) == expected


def test_zoned_object_id_is_the_same_partition_in_every_time_zone(con):
    con.execute(
        f"CREATE TABLE t AS SELECT i % 30 AS owner, ({DAY})::TIMESTAMPTZ AS day, i % 7 AS x FROM range(90) r(i)"
    )
    fit_model(con, "t", "k := 2, object_id := ['owner', 'day'], partition_by := 'day'")
    expected = fetch_scores(con, "FROM mixclust.predict('m', 't')")
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    assert all(cluster for cluster, _ in expected)
    for query in build_scoring_queries(con, "t"):
        assert fetch_scores(con, query) == expected


@pytest.mark.parametrize(("collation", "object_count"), [("", 6), ("COLLATE NOCASE", 4)])
def test_object_ids_are_grouped_as_the_database_groups_them(con, collation, object_count):
    con.execute(f"CREATE TABLE t (owner VARCHAR {collation}, x INTEGER)")
    con.execute("INSERT INTO t SELECT ['ann', 'Ann', 'ann ', 'bob', 'BOB', '7'][1 + i % 6], i % 4 FROM range(60) r(i)")
    fit_model(con, "t", "k := 2, object_id := 'owner'")
    for query in build_scoring_queries(con, "t"):
        assert len(fetch_scores(con, query)) == object_count


@pytest.mark.parametrize("call", ["update('m', 'later')", "merge(['m', 'other'])", "fit('later', previous := 'm')"])
@pytest.mark.parametrize(
    ("role", "first", "second"),
    [("partition_by", "['Paris', 'Lyon']", "['PARIS', 'lyon ']"), ("categorical", "[false, true]", "[0, 1]")],
)
def test_derived_model_matches_other_spellings_and_types(con, role, call, first, second):
    for name, values in (("t", first), ("later", second)):
        select_list = f"{values}[1 + i % 2] AS g, i % 4 // 2 * 9 + i / 1000 AS x"
        con.execute(f"CREATE TABLE {name} AS SELECT {select_list} FROM range(80) r(i)")
    fit_model(con, "t", f"k := 2, {role} := ['g']")
    fit_model(con, "later", f"k := 2, {role} := ['g']", "other")
    con.execute(f"CREATE TABLE derived AS FROM mixclust.{call}")
    assert len(fetch_stored_values(con, "derived")) == 2
    assert {row["cluster"] for row in fetch_records(con, "FROM mixclust.predict('derived', 't')")} == {1, 2}
    assert "gone" not in str(fetch_records(con, "FROM mixclust.info('derived')")).lower()


def test_unknown_collation_raises(con):
    with assert_raises_error("'city'", "case_sensitive"):
        fit_model(con, CITIES, "encoders := MAP {'city': 'categorical(nocase)'}")


def test_exported_scale_raises_for_column_of_numbers(con):
    con.execute("CREATE TABLE t AS SELECT i AS row, ['low', 'medium', 'high'][1 + i % 3] AS g FROM range(60) r(i)")
    fit_model(con, "t", "k := 2")
    for query in build_scoring_queries(con, "SELECT row, length(g) AS g FROM t"):
        with pytest.raises(duckdb.Error, match="The column 'g'"):
            fetch_scores(con, query)


@pytest.mark.parametrize("new_type", ["DECIMAL(5, 3)", "DECIMAL(5, 3)::VARCHAR"])
def test_flag_is_read_from_decimal_of_any_scale(con, new_type):
    con.execute("CREATE TABLE t AS SELECT i AS row, i % 3 = 0 AS g FROM range(60) r(i)")
    fit_model(con, "t", "k := 2")
    expected = fetch_scores(con, "FROM mixclust.predict('m', 't')")
    for query in build_scoring_queries(con, f"SELECT row, g::INTEGER::{new_type} AS g FROM t"):
        assert fetch_scores(con, query) == expected
