"""An encoder that is only added to the registry works on Spark."""

import pytest

from mixclust_db import spark as mixclust_spark
from mixclust_db.backends.spark import tasks
from mixclust_db.encoders import registry
from tests.backends.spark.toy_task import INFERRED_ENCODERS, infer_with_toy_encoders
from tests.encoders.block_data import BLOCK_ENCODERS, BLOCK_SOURCE
from tests.encoders.scalar_data import FITTED_COLUMNS, SCALAR_ENCODERS
from tests.encoders.toy_encoders import TOY_SOURCE
from tests.helpers import fetch_column, load_table
from tests.sqlgen.datasets import assert_same_scores, fetch_predictions

pytestmark = pytest.mark.integration


def test_partitions_share_one_inference_and_scores_match_duckdb(con, spark, monkeypatch):
    monkeypatch.setattr(registry, "ENCODERS", INFERRED_ENCODERS)
    monkeypatch.setattr(tasks, "infer_on_sample", infer_with_toy_encoders)
    con.execute(f"CREATE TABLE t AS {TOY_SOURCE}")
    frame = spark.createDataFrame(con.table("t").to_arrow_table()).repartition(3, "size")
    model = mixclust_spark.fit(frame, k=2, exclude=["row", "owner"])
    load_table(con, model.toArrow(), "m")
    encoded = fetch_column(con, "SELECT name FROM m WHERE details LIKE '%toy_%' ORDER BY name")
    assert encoded == ["direction", "size"]
    assert_same_scores(mixclust_spark.predict(model, frame).toArrow(), fetch_predictions(con))


def test_every_encoder_fits_and_scores_as_in_duckdb(con, spark, tmp_path):
    scalars = f"SELECT i AS row, {FITTED_COLUMNS} FROM range(10000) AS numbers(i)"
    # Spark has no TIME by default.
    con.execute(f"CREATE TABLE t AS SELECT * EXCLUDE (login) FROM ({BLOCK_SOURCE}) JOIN ({scalars}) USING (row)")
    con.table("t").write_parquet(str(tmp_path / "t.parquet"))
    frame = spark.read.parquet(str(tmp_path / "t.parquet"))
    model = mixclust_spark.fit(frame, k=2, exclude=["row", "owner"]).toArrow()
    load_table(con, model, "m")
    encoders = dict(con.sql("SELECT name, encoder FROM mixclust.features('m')").fetchall())
    assert {**encoders, "login": "cyclic"}.items() >= (BLOCK_ENCODERS | SCALAR_ENCODERS).items()
    assert_same_scores(mixclust_spark.predict(model, frame).toArrow(), fetch_predictions(con))

    # Inside objects, with fewer columns, since the time grows with the length of the scoring query.
    plan_columns = [name for name in frame.columns if name.startswith("plan_")]
    frame = frame.select(
        "owner", "order_hour", "lat", "lon", "tags", "renews", "urgency", "score", "ends", *plan_columns
    )
    model = mixclust_spark.fit(frame, k=2, object_id="owner").toArrow()
    load_table(con, model, "m")
    assert len(set(fetch_column(con, "SELECT encoder FROM mixclust.features('m')"))) >= 8
    expected = con.sql("FROM mixclust.predict('m', 't') ORDER BY owner").to_arrow_table()
    scores = mixclust_spark.predict(model, frame).toArrow().sort_by("owner")
    assert scores["cluster"].to_pylist() == expected["cluster"].to_pylist()
    assert scores["distance"].to_pylist() == pytest.approx(expected["distance"].to_pylist())
