"""Cyclic values, locations, sets, free text, embeddings and struct fields: inference, scoring and wording."""

import re

import numpy as np
import pyarrow as pa
import pytest

import mixclust_db
from mixclust_db.encoders.base import ArrowInput, SourceColumn
from mixclust_db.encoders.location import LocationEncoder
from mixclust_db.encoders.registry import get_encoder
from mixclust_db.encoders.structs import iter_fields
from mixclust_db.io.schema import SourceSchema, build_feature_schema, infer_encoders
from mixclust_db.options import Options
from tests.encoders.block_data import BLOCK_ENCODERS, BLOCK_SOURCE
from tests.helpers import assert_raises_error, fetch_column, fetch_labels, fetch_records
from tests.sqlgen.datasets import assert_same_scores, fetch_predictions, fetch_scoring_sql

FIT_ROWS = "k := 2, exclude := ['row', 'owner']"
FIT_OBJECTS = "k := 2, exclude := ['row'], object_id := 'owner'"
PHRASE = "concat_ws(' ', 'please send', chr(97 + i::INT % 26) || chr(97 + i::INT // 26), 'the new blue box')"
ITEMS = "[['red', 'green', 'dark blue', 'grey'][j + 1] FOR j IN range(4) IF hash(4 * i + j) % 5 < 2]"


@pytest.fixture(scope="module")
def blocks():
    """A connection with the table t."""
    with mixclust_db.connect() as connection:
        connection.execute(f"CREATE TABLE t AS {BLOCK_SOURCE}")
        yield connection


def fit_model(con, options, source="t"):
    con.execute(f"CREATE OR REPLACE TABLE m AS FROM mixclust.fit($${source}$$, {options})")


def infer_columns(con, query, object_indices=None, **options):
    """Return the used feature columns that the rows of `query` imply."""
    relation, options = con.sql(query), Options(**options)
    schema = SourceSchema(zip(relation.columns, map(str, relation.types), strict=True))
    chunks = relation.to_arrow_table().to_struct_array().chunks
    inferred = infer_encoders(build_feature_schema(schema, options), chunks, options, object_indices)
    return [column for column in inferred.columns if column.role != "ignored"]


def assert_groups_recovered(labels):
    is_labelled = labels > 0
    agreement = np.mean((labels - 1 == np.arange(len(labels)) % 2)[is_labelled])
    assert is_labelled.mean() > 0.8
    assert max(agreement, 1 - agreement) > 0.95


@pytest.mark.parametrize(
    ("select_list", "expected"),
    [
        ("[6, 0, 2, 3, 4][i % 5 + 1] AS dayOfWeek", "cyclic(7)"),
        ("(i % 4 + 10) % 12 + 1 AS signup_month", "cyclic(12)"),
        ("(i * 0.73 % 90 + 315) % 360 - 180 AS wind_direction", "cyclic(360)"),
        ("i % 24 AS hour", None),
        ("i % 7 AS weekday, (i % 7 IN (0, 6))::INT * 9 + sin(i) AS spend", "cyclic(7)"),
        ("(i % 6 + 21) % 24 AS hours_per_week", None),
        ("(i % 6 + 21) % 24 AS calls_per_hour", None),
        ("(i % 4 + 10) % 12 AS months_as_customer", None),
        ("(i % 4 + 10) % 12 + 1 AS day_of_month", None),
        ("i % 36 AS month", None),
        ("i % 9 + 9 AS hour", None),
        ("i % 7 AS direction", None),
        ("TIME '00:00' + to_seconds(i) AS call", None),
        ("i * 1000.5 AS lat, i * 900.5 AS lon", None),
        ("sin(i) AS pickup_lat, cos(i) AS dropoff_lon", None),
        (f"array_to_string({ITEMS}, ', ') AS x", "set(,)"),
        (f"array_to_string({ITEMS}, '|') AS x", "set(|)"),
        ("['Paris, France', 'Lyon, France', 'Rome, Italy', 'Monaco'][i % 4 + 1] AS x", None),
        ("['Smith', 'Lee', 'Kim', 'Diaz'][i % 4 + 1] || ', ' || ['Al', 'Bo', 'Cy'][i % 3 + 1] AS x", None),
        ("i % 9 || ',' || i % 7 AS x", None),
        (f"{PHRASE} AS x", "text"),
        (f"{PHRASE} AS billing_address", None),
        ("i || ' north ' || chr(97 + i::INT % 26) || 'elm street, old springfield' AS x", None),
        ("'Dr Anna Maria ' || chr(65 + i::INT % 26) || chr(97 + i::INT // 26) || 'son' AS x", None),
        ("['I do not agree at all', 'I agree with it a lot'][i % 2 + 1] AS x", None),
        ("[hash(i, j) % 101 / 50 - 1 FOR j IN range(48)] AS x", "cosine"),
        ("[hash(i, j) % 101 / 50 FOR j IN range(48)] AS x", None),
        ("[sin(i + j / 5) FOR j IN range(48)] AS x", None),
        ("[sin(i), cos(i)] AS embedding", None),
    ],
)
def test_inferred_encoder(blocks, select_list, expected):
    columns = infer_columns(blocks, f"SELECT {select_list} FROM range(300) AS numbers(i)")
    specs = [get_encoder(column).format_spec() for column in columns]
    assert [spec for spec in specs if re.match("cyclic|location|set|text|cosine", spec)] == (
        [expected] if expected else []
    )


def test_inference_does_not_depend_on_row_order(blocks):
    assert infer_columns(blocks, "FROM t") == infer_columns(blocks, "FROM t ORDER BY hash(row)")


@pytest.mark.parametrize(
    "include", ["login", "order_hour", "lat', 'lon", "tags", "why", "review", "embedding", "visit", "visit.device.tags"]
)
def test_each_encoder_recovers_the_groups(blocks, include):
    fit_model(blocks, f"k := 2, include := ['{include}']")
    assert_groups_recovered(fetch_labels(blocks, "predict('m', 't')"))


@pytest.mark.parametrize("options", [FIT_ROWS, FIT_OBJECTS], ids=["rows", "objects"])
def test_exported_sql_matches_predict_and_holds_no_identifier(blocks, options):
    fit_model(blocks, options)
    encoders = dict(blocks.sql("SELECT name, encoder FROM mixclust.features('m')").fetchall())
    assert {name: encoders[name] for name in BLOCK_ENCODERS} == BLOCK_ENCODERS
    sql = fetch_scoring_sql(blocks, "duckdb")
    assert_same_scores(blocks.sql(sql).to_arrow_table(), fetch_predictions(blocks))
    assert not re.search("marker|example", sql + str(blocks.table("m").fetchall()))


@pytest.mark.parametrize("objects", ["", ", object_id := 'owner'"], ids=["rows", "objects"])
@pytest.mark.parametrize(
    ("include", "description", "reason"),
    [
        ("login", r"login around 23:[34]\d", r"login (around )?(2[23]|00):\d\d"),
        ("lat', 'lon", r"location near 16\.800°S 179\.99\d°E", r"location near 16\.\d+°S 1[78]\d\.\d+°[EW]"),
        ("tags", r"tags mostly (price|speed|a|it's 5%) \([78]\d%\) and ", r"tags .*(price|speed|5%)"),
        ("review", r"review always mentions late \(100%\) and parcel", r"review call( 100%,| \+) "),
        ("embedding", r"embedding points toward [-+]\[\d+\]", r"embedding at distance 0\.\d+ from the cluster"),
    ],
)
def test_wording(blocks, objects, include, description, reason):
    fit_model(blocks, f"k := 2, include := ['{include}']{objects}")
    assert re.search(description, " ".join(fetch_column(blocks, "SELECT description FROM mixclust.clusters('m')")))
    reasons = fetch_column(blocks, f"SELECT reason FROM mixclust.reasons('m', 't'{objects}) WHERE owner = 2")
    assert re.search(reason, reasons[0])


def test_uniform_cyclic_columns_hide_no_group(blocks):
    noise = "hash(row, 'a') % 7 AS weekday, hash(row * 3) % 12 + 1 AS month, hash(row * 7) % 24 AS hour"
    source = f"SELECT 8 * (row % 2) + sin(row) AS a, 8 * (row % 2) + cos(row * row) AS b, {noise} FROM t"
    assert_groups_recovered(fetch_labels(blocks, f"cluster($${source}$$, k := 2)"))


def test_item_of_fewer_than_five_objects_is_not_stored(blocks):
    query = "SELECT CASE WHEN i < 40 THEN ['rare', 'common'] ELSE ['common'] END AS tags FROM range(200) AS numbers(i)"
    assert infer_columns(blocks, query)[0].encoder.terms == ("common", "rare")
    assert infer_columns(blocks, query, np.arange(200) // 10)[0].encoder.terms == ("common",)


def test_declared_encoders_override_inference(blocks):
    source = "SELECT order_hour * 5 AS a, lat AS y, lon AS x, replace(why, ';', '/') AS b, tags[1] AS c, "
    source += "embedding[:3] AS d, embedding, [row % 2, 7 + row % 3] AS e FROM t"
    declared = {"a": "cyclic(120)", "b": "set(/)", "c": "text", "d": "cosine", "embedding": "vector", "e": "set"}
    fit_model(blocks, f"k := 2, encoders := MAP {declared | {'y': 'latitude', 'x': 'longitude'}}", source)
    encoders = dict(blocks.sql("SELECT name, encoder FROM mixclust.features('m') WHERE role <> 'ignored'").fetchall())
    assert encoders == declared | {"location": "location"}


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ({"order_hour": "cyclic(0)"}, ["'order_hour'", "period above 0"]),
        ({"order_hour": "latitude"}, ["'order_hour'", "longitude for each latitude"]),
        ({"lat": "set"}, ["'lat'", "DOUBLE"]),
    ],
)
def test_invalid_declaration_raises(blocks, declared, words):
    with assert_raises_error(*words):
        fit_model(blocks, f"k := 2, encoders := MAP {declared}")


@pytest.mark.parametrize(("name", "replacement"), [("tags", "tags::VARCHAR"), ("login", "hour(login)")])
def test_changed_type_raises(blocks, name, replacement):
    fit_model(blocks, f"k := 2, include := ['{name}']")
    with assert_raises_error(f"'{name}'", "cast it"):
        fetch_labels(blocks, f"predict('m', 'SELECT {replacement} AS {name} FROM t')")


@pytest.mark.parametrize(
    ("include", "changed"),
    [
        ("tags", "SELECT tags || CASE WHEN row % 10 < 2 THEN ['aa'] ELSE [] END AS tags FROM t"),
        ("order_hour", "SELECT order_hour FROM t UNION ALL SELECT 3 FROM range(9)"),
        ("lat', 'lon", "SELECT lat, lon FROM t UNION ALL SELECT lat, lon FROM t, range(3) WHERE row % 2 = 1"),
    ],
)
def test_refit_with_other_parameters_keeps_the_cluster_ids(blocks, include, changed):
    fit_model(blocks, f"k := 2, include := ['{include}']")
    expected = fetch_labels(blocks, "predict('m', 't')")
    fit_model(blocks, "previous := 'm'", changed)
    assert np.mean(fetch_labels(blocks, "predict('m', 't')") == expected) > 0.95


def test_projection_keeps_the_great_circle_distance_across_the_date_line():
    source, encoder = SourceColumn("x", "DOUBLE"), LocationEncoder(60.0, 180.0, radius=8.0)
    latitudes, longitudes = pa.array([60.0, 60.0, 0.0]), pa.array([179.9, -179.9, 0.0])
    features = encoder.encode(None, [ArrowInput(source, latitudes), ArrowInput(source, longitudes)])
    assert np.linalg.norm(features[:, 0] - features[:, 1]) == pytest.approx(6371 * np.radians(0.2) / 2, rel=1e-4)
    assert np.isnan(features[:, 2]).all()


def test_struct_fields_are_parsed_with_quotes_and_nesting():
    sql_type = """STRUCT("a, ""b"")" DECIMAL(9,2), c STRUCT(d ENUM('x,', ')')), e STRUCT(f DATE)[])"""
    assert [(field.path[1:], field.sql_type) for field in iter_fields(SourceColumn("s", sql_type))] == [
        (('a, "b")',), "DECIMAL(9,2)"),
        (("c",), "STRUCT(d ENUM('x,', ')'))"),
        (("c", "d"), "ENUM('x,', ')')"),
        (("e",), "STRUCT(f DATE)[]"),
    ]


def test_struct_fields_give_the_scores_of_plain_columns(blocks):
    scores = []
    for source in ("SELECT visit FROM t", "SELECT unnest(visit, recursive := true) FROM t"):
        query = f"SELECT cluster, round(distance, 6) FROM mixclust.cluster('{source}', k := 2)"
        scores.append(blocks.sql(query).fetchall())
    assert scores[0] == scores[1]
    fit_model(blocks, "k := 2, include := ['visit'], exclude := ['visit.device']")
    used = fetch_records(blocks, "SELECT name FROM mixclust.features('m') WHERE role <> 'ignored'")
    assert [record["name"] for record in used] == ["visit.page, count", "visit.day"]


@pytest.mark.parametrize("name", ["tags", "visit"])
def test_dialect_without_a_template_raises(blocks, name):
    fit_model(blocks, f"k := 2, include := ['{name}']")
    with assert_raises_error(f"'{name}'", "redshift"):
        fetch_scoring_sql(blocks, "redshift")
