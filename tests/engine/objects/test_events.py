"""Orders made of several rows: how they are found, their features, and the clusters that follow."""

import numpy as np
import pytest

from mixclust_db.engine.lifecycle.featurizer_alignment import move_reference_date
from mixclust_db.io.model_reader import read_models
from tests.engine.objects.datasets import (
    FIRST_DAY,
    ORDER_LINE_OPTIONS,
    cluster_objects,
    fetch_features,
    fetch_object_labels,
    fit_objects,
    generate_order_lines,
)
from tests.helpers import ari, fetch_column, fetch_records, load_table
from tests.sqlgen.datasets import assert_same_scores, fetch_predictions, fetch_scoring_sql

OPTIONS = "k := 4, totals := ['amount']"
REFERENCE = """
    WITH customers AS (
        SELECT count(DISTINCT invoice) FILTER (is_purchase) + count(*) FILTER (is_purchase AND invoice IS NULL) AS n,
            count(*) FILTER (is_purchase) AS lines, sum(amount) AS net,
            max(day) FILTER (is_purchase) - min(day) FILTER (is_purchase) AS days,
            sum(greatest(amount, 0)) AS purchased, -sum(least(amount, 0)) AS returned,
            exp(-? * (DATE '2020-12-30' - max(day))) AS decay
        FROM (SELECT *, amount IS NULL OR amount >= 0 AS is_purchase FROM t) GROUP BY id)
    SELECT avg(n), avg(lines / n) FILTER (n > 0), avg(86400 * days / (n - 1)) FILTER (n > 1),
        avg(net / n) FILTER (n > 0), avg(returned / greatest(purchased, returned)), avg(n * decay), avg(net * decay)
    FROM customers"""


@pytest.fixture(autouse=True)
def _load_order_lines(con):
    load_table(con, generate_order_lines())


def read_model(con):
    return read_models(con.table("m").to_arrow_table())[0]


def test_features_match_a_group_by(con, without_anonymization):
    fit_objects(con, OPTIONS)
    model = read_model(con)
    means = [model.summary.overall.mean[0, model.schema.get_slice(c).start] for c in model.featurizer.events.features]
    [expected] = con.execute(REFERENCE, [model.featurizer.events.decay_rate]).fetchall()
    np.testing.assert_allclose(means, expected, rtol=1e-9)
    assert fetch_features(con)["invoice"]["reason"] == "it is the event id"


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("SELECT id, day, amount, invoice[2:]::INT AS number FROM t", "", "number"),
        ("SELECT id, day, amount, rowid AS line FROM t", "", "day"),
        ("SELECT id, min(day) AS day, sum(amount) AS amount FROM t GROUP BY id, invoice", "", None),
        ("SELECT id, amount, invoice FROM t", ", event_id := 'Invoice'", "invoice"),
        ("t", ", event_id := 'invoice', include := ['day']", "invoice"),
    ],
)
def test_event_id_is_given_or_inferred(con, source, options, expected):
    fit_objects(con, OPTIONS + options, source)
    id_column = read_model(con).featurizer.events.id_column
    assert (id_column and id_column.name) == expected


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ("amount", "", "amount"),
        ("sign(amount) * (1 + quantity) AS Quantity, abs(amount) AS paid", ", totals := ['paid']", "Quantity"),
        ("amount AS discount_amount", "", None),
        ("amount - 8 AS amount", "", None),
    ],
)
def test_negative_quantity_or_amount_is_a_return(con, columns, options, expected):
    fit_objects(con, f"k := 3{options}", f"SELECT id, invoice, day, {columns} FROM t")
    assert read_model(con).featurizer.events.return_name == expected
    query = "SELECT sum(mean * n) FROM mixclust.profile('m') JOIN mixclust.clusters('m') USING (cluster)"
    [count] = fetch_column(con, f"{query} WHERE column_name = 'n_events'")
    query = "SELECT count(DISTINCT (id, invoice, if(invoice IS NULL, rowid, 0))) FROM t"
    assert [round(count)] == fetch_column(con, query + (" WHERE coalesce(amount, 0) >= 0" if expected else ""))


def test_stored_scales_are_no_value_of_one_order(con):
    amounts = np.repeat(np.random.default_rng(0).lognormal(3, 1, 201), 2)
    load_table(con, {"id": np.arange(402) // 2, "day": FIRST_DAY + np.arange(402), "amount": amounts})
    fit_objects(con, OPTIONS)
    value_scale = read_model(con).featurizer.events.value_scale
    assert 2 * value_scale == pytest.approx(np.median(amounts), rel=0.1)
    assert not np.isclose(2 * value_scale, amounts, rtol=1e-9).any()


@pytest.mark.parametrize(
    ("columns", "expected"),
    [("day AS visit_date", "visits"), ("day AS ordered_on, 1 AS quantity", "order lines"), ("day", "rows")],
)
def test_rows_without_events_are_named_after_the_columns(con, columns, expected):
    fit_objects(con, "k := 3, weights := MAP {'n_rows': 9}", f"SELECT id, {columns} FROM t")
    assert f"number of {expected} " in " ".join(fetch_column(con, "SELECT description FROM mixclust.clusters('m')"))


def test_segments_predict_the_later_spend_of_customers_who_leave(con):
    """Pareto/NBD customers arrive over 400 days, and stay for 90 on average. Plain RFM weights explain about 0.25."""
    random, n = np.random.default_rng(0), 1500
    starts, lifetimes = random.uniform(0, 400, n), random.exponential(90, n)
    ids = np.repeat(np.arange(n), 1 + random.poisson(random.gamma(2, 0.05, n) * lifetimes))
    days = (starts[ids] + lifetimes[ids] * random.random(len(ids))).astype(int)
    amounts = random.lognormal(3, 0.5, len(ids))
    is_past = days < 400
    load_table(con, {"id": ids[is_past], "day": FIRST_DAY + days[is_past], "amount": amounts[is_past]})
    labels = cluster_objects(con, OPTIONS) - 1
    later = np.log1p(np.bincount(ids, amounts * ~is_past))[np.unique(ids[is_past])]
    assert (np.bincount(labels, later) / np.bincount(labels))[labels].var() / later.var() > 0.4


def test_advancing_the_date_of_a_model_decays_its_summary(con, without_anonymization):
    fit_objects(con, OPTIONS)
    model = read_model(con)
    moved = move_reference_date(model, model.featurizer.advance_dates(40 * 86400))
    expected = moved.summary.overall.mean[0]
    query = "SELECT any_value(overall_mean) FROM mixclust.profile('m', source := 't', as_of := DATE '2020-12-30' + 40)"
    for feature in model.featurizer.events.features[-2:]:
        [actual] = fetch_column(con, f"{query} WHERE column_name = '{feature.name}'")
        assert actual == pytest.approx(expected[model.schema.get_slice(feature).start])


def test_zero_weight_of_recency_disables_the_decay(con):
    fit_objects(con, f"{OPTIONS}, weights := MAP {{'newest(day)': 0}}")
    weights = read_model(con).featurizer.events.statistic_weights
    assert (weights["events"], "decayed_events" in weights) == (1, False)


def test_empty_event_id_disables_events_and_is_inherited(con):
    fit_objects(con, f"{OPTIONS}, event_id := '', include := ['day', 'invoice']", name="old")
    fit_objects(con, "previous := 'old'")
    assert read_model(con).featurizer.events is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("object_id := 'id', event_id := 'invoce'", "event_id names the column 'invoce'.*invoice"),
        ("object_id := 'id', event_id := 'id'", "also in object_id"),
        ("event_id := 'invoice'", "event_id applies to objects"),
    ],
)
def test_invalid_event_id_is_rejected(con, options, message):
    with pytest.raises(Exception, match=message):
        con.execute(f"FROM mixclust.fit('t', {options})").fetchall()


def test_other_columns_hardly_move_the_clusters_unless_weighted(con):
    expected = cluster_objects(con, OPTIONS, "SELECT id, invoice, day, amount FROM t")
    assert ari(expected, cluster_objects(con, OPTIONS)) > 0.9
    weighted = cluster_objects(con, "k := 2, totals := ['amount'], weights := MAP {'country': 10}")
    assert ari(np.arange(300) % 5 % 2, weighted) == 1


def test_descriptions_name_orders_and_the_recency_of_lapsed_clusters(con):
    fit_objects(con, f"{OPTIONS}, weights := MAP {{'newest(day)': 0.01}}")
    clusters = fetch_records(
        con,
        """SELECT any_value(description) AS description, median(DATE '2020-12-30' - last_day) AS days
        FROM mixclust.predict('m', 't') JOIN mixclust.clusters('m') USING (cluster)
        JOIN (SELECT id, max(day) AS last_day FROM t GROUP BY id) USING (id) GROUP BY cluster""",
    )
    assert any("number of orders" in row["description"] for row in clusters)
    lapsed = [row["description"] for row in clusters if row["days"] > 183]
    assert lapsed
    assert all("time since last order" in description for description in lapsed)


@pytest.mark.parametrize("options", [ORDER_LINE_OPTIONS, f"{OPTIONS}, event_id := 'day', partition_by := ['country']"])
def test_exported_sql_matches_predict(con, options):
    fit_objects(con, options)
    con.execute("UPDATE t SET product = if(id = 3, NULL, 'new') WHERE id IN (3, 4) OR rowid % 50 = 0")
    assert_same_scores(con.sql(fetch_scoring_sql(con, "duckdb")).to_arrow_table(), fetch_predictions(con))


def test_rules_and_transitions_count_orders(con):
    fit_objects(con, "k := 4, totals := ['amount'], include := ['invoice', 'day'], event_id := 'invoice'")
    rules = fetch_records(con, "FROM mixclust.rules('m', 't')")
    for rule in rules:
        assert fetch_column(con, f"SELECT count(*) FROM ({rule['query']}) WHERE {rule['condition']}") == [rule["n"]]
    call = "transitions('m', 't', dates := [DATE '2020-06-30', DATE '2020-12-31'])"
    moved = con.sql(f"SELECT to_cluster, sum(n) FROM mixclust.{call} GROUP BY ALL ORDER BY ALL").fetchall()
    call = "predict('m', 'FROM t WHERE day IS NOT NULL', as_of := DATE '2020-12-31')"
    assert moved == con.sql(f"SELECT cluster, count(*) FROM mixclust.{call} GROUP BY ALL ORDER BY ALL").fetchall()


def test_merged_updated_and_refitted_models_agree_with_one_fit(con):
    load_table(con, generate_order_lines(600))
    options = "k := 3, totals := ['amount'], weights := MAP {'product': 20}, as_of := DATE '2020-12-31'"
    fit_objects(con, options, "FROM t WHERE id < 300", "a")
    fit_objects(con, options, "FROM t WHERE id >= 300", "b")
    expected = fetch_object_labels(con, "predict('a', 't')")
    assert ari(np.arange(600) % 3, expected) > 0.85
    for call in [
        "merge(['a', 'b'])",
        "update('a', 'FROM t WHERE id >= 300', new_objects := true)",
        "refine('a', 't')",
        "fit('t', previous := 'a')",
    ]:
        con.execute(f"CREATE OR REPLACE TABLE m AS FROM mixclust.{call}")
        labels = fetch_object_labels(con, "predict('m', 't')")
        assert ari(expected, labels) > 0.85, call
        assert call.startswith("merge") or np.mean(labels == expected) > 0.9, call


def test_longer_histories_are_no_drift(con):
    con.execute(
        """CREATE OR REPLACE TABLE t AS SELECT id, id || '-' || d AS invoice, DATE '2020-01-01' + d::INT AS day,
            (5 + hash(id, d, line) % 20)::DOUBLE * if(hash(d, id, 1) % 20 = 0, -1, 1) AS amount
        FROM range(600) AS a(id), range(400) AS b(d), range(3) AS c(line) WHERE hash(id || ' ' || d) % 400 <= id % 12"""
    )
    fit_objects(con, OPTIONS, "FROM t WHERE day < make_date(2020, 8, 1)")
    assert fetch_column(con, "SELECT column_name FROM mixclust.drift('m', 't') WHERE status = 'drifted'") == []
    tripled = "SELECT * REPLACE (3 * amount AS amount) FROM t"
    drifted = fetch_column(con, f"SELECT column_name FROM mixclust.drift('m', '{tripled}') WHERE status = 'drifted'")
    assert "event_value(amount)" in drifted
