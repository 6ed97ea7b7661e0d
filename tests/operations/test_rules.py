"""The conditions of `rules` partition the rows, and their metrics are those of running them."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier

import mixclust_db
from mixclust_db.engine.explain.rules.splits import Domain
from mixclust_db.engine.explain.rules.tree import fit_rule_tree
from mixclust_db.io.model_reader import read_models
from mixclust_db.operations import rules as rules_module
from tests.engine.objects.datasets import generate_order_lines
from tests.helpers import assert_raises_error, create_blobs, fetch_records, load_table
from tests.operations.datasets import store_model


def check_rules(con, source="t", options="", weight="1", object_id=None, read_options=""):
    """Return the rules of the model `m`, after comparing each with its rows in the result of `predict`."""
    rules = fetch_records(con, f"FROM mixclust.rules('m', '{source}'{options}{read_options})")
    con.execute(f"CREATE OR REPLACE TABLE scored AS FROM mixclust.predict('m', '{source}'{read_options})")
    match_count = 0
    for rule in rules:
        relation = "scored"
        if object_id:
            relation = f"({rule['query']}) JOIN (SELECT {object_id}, cluster FROM scored) USING ({object_id})"
        is_member = f"cluster = {rule['cluster']}"
        count, n, matched = con.execute(
            f"SELECT count(*), sum({weight}), sum({weight}) FILTER ({is_member}) FROM {relation} "
            f"WHERE {rule['condition']}"
        ).fetchall()[0]
        match_count += count
        assert (rule["n"], rule["precision"]) == pytest.approx((n, matched / n)), rule["condition"]
        if rule["partition"] is None:
            (size,) = con.execute(f"SELECT sum({weight}) FROM scored WHERE {is_member}").fetchall()[0]
            assert rule["recall"] == pytest.approx(matched / size)
    assert match_count == con.execute(f"SELECT count({object_id or '*'}) FROM scored").fetchall()[0][0]
    return rules


def compute_fidelity(rules):
    return sum(rule["n"] * rule["precision"] for rule in rules) / sum(rule["n"] for rule in rules)


@pytest.mark.parametrize(
    ("value", "special", "expected"),
    [
        ("v * 100.0::DOUBLE", "['NaN', 'inf', '-inf'][1 + i % 3]::DOUBLE", ">= 1000"),
        ("(v / 10 + 0.2)::FLOAT", "0.7::FLOAT", "< "),
        ("(v / 100)::DECIMAL(9, 2)", "NULL", ">= 0.1"),
        ("DATE '2020-01-01' + 40 * v::INT", "'-infinity'::DATE", "DATE '2021-01-01'"),
        ("TIMESTAMPTZ '2020-01-01 00:00:00+00' + INTERVAL (v) HOUR", "'infinity'::TIMESTAMPTZ", ":00:00+00:00'"),
        ("TIME '01:00' + INTERVAL (v) HOUR", "NULL", "TIME '"),
        ("INTERVAL (3 * v) DAY", "INTERVAL 1 MONTH", "INTERVAL '"),
        ("v > 10", "NULL", "= TRUE"),
        ("if(v > 10, 'it''s', '\"; --')", "'rare ' || i", "'\"; --'"),
        ("if(v > 10, ['Paris', 'PARIS '][1 + i // 2 % 2], 'Rome') COLLATE NOCASE", "'rome'", "'Rome'"),
        ("{'x': v * 1.0::DOUBLE}", "{'x': 'NaN'::DOUBLE}", "10"),
        ("if(v > 10, ['a', 'b'], ['b'])", "[]", "¦a¦"),
        ("[v, 1]::DOUBLE[]", "['NaN'::DOUBLE, 1]", "[1]"),
    ],
)
def test_conditions_match_their_metrics_for_each_type(con, value, special, expected):
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    rows = "SELECT range AS i, range % 2 * 16 + range // 2 % 5 AS v FROM range(400)"
    con.execute(f'CREATE TABLE fitted AS SELECT {value} AS "a ""b" FROM ({rows})')
    mixed = f"CASE i % 41 WHEN 0 THEN NULL WHEN 1 THEN {special} ELSE {value} END"
    con.execute(f'CREATE TABLE t AS SELECT {mixed} AS "a ""b" FROM ({rows})')
    store_model(con, "m", "fit('fitted', k := 2)")
    rules = check_rules(con)
    conditions = " ".join(rule["condition"] for rule in rules)
    assert expected in conditions and "rare" not in conditions


def test_sampled_rules_have_exact_metrics_with_weights_and_partitions(con, monkeypatch):
    monkeypatch.setattr(rules_module, "MAX_SAMPLE_ROWS", 500)
    columns, _ = create_blobs(6_000, k=4, texts=1, gap=4)
    indices = np.arange(6_000)
    columns["x0"] = np.ma.masked_where(indices % 7 == 0, columns["x0"])
    load_table(
        con,
        {
            **columns,
            "w": indices % 4 / 2,
            "region": [["north", "b'", None, "North ", "b'", None][i % 6] for i in indices],
        },
    )
    store_model(con, "m", "fit('t', k := 4, row_weight := 'w', partition_by := 'region')")
    rules = fetch_records(con, "FROM mixclust.rules('m', 't', max_rules := 6)")
    assert len(rules) <= 18 and len({(rule["partition"], rule["cluster"]) for rule in rules}) == 12
    assert compute_fidelity(rules) > 0.9
    con.execute("DELETE FROM t WHERE region IS NULL")
    check_rules(con, options=", max_rules := 6", weight="w")


@pytest.mark.parametrize("read_options", ["", ", as_of := DATE '2026-03-01'"])
@pytest.mark.parametrize("fit_options", ["totals := ['amount']", "include := ['ordered_on'], partition_by := 'region'"])
def test_rules_of_objects_apply_to_their_query(shop, fit_options, read_options):
    shop.execute(
        "CREATE TABLE t AS SELECT * REPLACE (nullif(customer_id, 7) AS customer_id), 'r' || customer_id % 2 AS region "
        "FROM orders WHERE customer_id <= 400"
    )
    store_model(shop, "m", f"fit('t', k := 3, object_id := 'customer_id', {fit_options})")
    assert compute_fidelity(check_rules(shop, object_id="customer_id", read_options=read_options)) > 0.85


def test_aggregates_of_orders_match_their_query(shop, monkeypatch):
    shop.execute("CREATE TABLE t AS FROM orders WHERE customer_id <= 400")
    store_model(shop, "m", "fit('t', k := 3, object_id := 'customer_id', totals := ['amount'])")
    list_variables = rules_module.list_object_variables
    for name in ("days_between_orders", "amount_per_order", "days_since_last_order"):
        monkeypatch.setattr(
            rules_module,
            "list_object_variables",
            lambda *arguments, name=name: [each for each in list_variables(*arguments) if each.source.name == name],
        )
        assert name in check_rules(shop, options=", max_rules := 3", object_id="customer_id")[0]["condition"]


def test_small_cluster_gets_a_rule():
    random = np.random.default_rng(0)
    values = random.normal(size=(3, 10_000))
    labels = (values[0] + values[1] > 0).astype(np.int64)
    labels[values[2] > 3] = 2
    tree = fit_rule_tree(values, [Domain("number")] * 3, labels, np.ones(10_000), max_rules=4)
    assert sorted({rule.label for rule in tree.iter_rules()}) == [0, 1, 2] and len([*tree.iter_rules()]) <= 4


def test_fidelity_is_that_of_cart():
    columns, labels = create_blobs(3_000, k=5, numbers=4, gap=1.5)
    values = np.array([*columns.values()])
    tree = fit_rule_tree(values, [Domain("number")] * 4, labels, np.ones(3_000), max_rules=12)
    masks = tree.iter_leaf_masks(dict(enumerate(values)), np.ones(3_000, bool))
    matched = sum((labels[mask] == rule.label).sum() for mask, rule in zip(masks, tree.iter_rules(), strict=True))
    reference = DecisionTreeClassifier(max_leaf_nodes=12, random_state=0).fit(values.T, labels)
    assert matched / 3_000 > reference.score(values.T, labels) - 0.01


def test_one_rule_and_no_rows(shop):
    store_model(shop, "m", "fit('customers', k := 3)")
    assert [rule["condition"] for rule in check_rules(shop, "customers", ", max_rules := 1")] == ["TRUE"]
    assert fetch_records(shop, "FROM mixclust.rules('m', 'FROM customers LIMIT 0')") == []
    with assert_raises_error("max_rules must be a whole number from 1 to 200"):
        shop.execute("FROM mixclust.rules('m', 'customers', max_rules := 0)")


def test_query_for_a_data_frame_reads_a_table_named_source(shop):
    source = shop.sql("FROM orders WHERE customer_id <= 200").to_arrow_table()
    rules = mixclust_db.fit(source, k=2, object_id="customer_id").rules(source)
    shop.register("source", source)
    assert len(shop.sql(rules["query"][0].as_py()).fetchall()) == 200


def test_aggregates_that_cannot_be_null_are_not_tested_for_it(shop, monkeypatch):
    shop.execute("CREATE TABLE t AS FROM orders WHERE customer_id <= 400")
    store_model(shop, "m", "fit('t', k := 3, object_id := 'customer_id', totals := ['amount'])")
    shop.execute("UPDATE t SET amount = NULL, channel = NULL, department = NULL WHERE customer_id % 9 = 0")
    variables = rules_module.list_object_variables(read_models(shop.table("m").to_arrow_table()), ["customer_id"])
    for statistic in ("total", "events", "decayed_total"):
        selected = [variable for variable in variables if variable.column.statistic == statistic]
        monkeypatch.setattr(rules_module, "list_object_variables", lambda *_, selected=selected: selected)
        rules = check_rules(shop, object_id="customer_id")
        assert len(rules) > 1 and not any("NULL" in rule["condition"] for rule in rules)


def test_themes_are_used_only_if_they_add_fidelity(con, monkeypatch):
    load_table(con, generate_order_lines())
    store_model(con, "m", "fit('t', k := 3, object_id := 'id', include := ['product'])")
    con.execute("UPDATE t SET product = 'unknown' WHERE id = 7")
    rules = check_rules(con, options=", max_rules := 3", object_id="id")
    assert compute_fidelity(rules) > 0.95
    assert all('"product_theme_' in rule["condition"] and "NULL" not in rule["condition"] for rule in rules)
    monkeypatch.setattr(rules_module, "MIN_THEME_GAIN", 0.9)
    assert "VALUES" not in check_rules(con, object_id="id")[0]["query"]
