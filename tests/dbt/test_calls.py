"""The plugin, and the macros that generate the SQL calls."""

import re
from pathlib import Path

import pytest

import mixclust_db
from mixclust_db.operations import get_calls

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
CUSTOMERS = "{{ source('raw', 'customers') }}"
PLAIN_CALL = """select * from mixclust.cluster('{{ ref("customer_rows") }}', k := 4)"""


def test_every_materialization_matches_sql_labels(project):
    materializations = ("table", "view", "ephemeral", "incremental")
    project.write_models(customer_rows="{{ config(materialized='ephemeral') }} select * from " + CUSTOMERS)
    for kind in materializations:
        config = f"{{{{ config(materialized='{kind}', unique_key='customer_id') }}}}\n"
        project.write_file(f"models/as_{kind}.sql", config + PLAIN_CALL)
        project.write_file(
            f"models/from_{kind}.sql", f"{{{{ config(materialized='table') }}}} from {{{{ ref('as_{kind}') }}}}"
        )
    project.run_dbt("run")
    project.run_dbt("run")
    with mixclust_db.register(project.connect()) as con:
        expected = con.sql("FROM mixclust.cluster('customers', k := 4) ORDER BY 1").fetchall()
        for kind in materializations:
            assert con.sql(f"FROM from_{kind} ORDER BY 1").fetchall() == expected, kind


def test_macros_equal_their_sql_calls(project):
    special_names = """select spend as "it's", age as "a""b", channel as "größe", customer_id from """ + CUSTOMERS
    model, new = "ref('fitted')", "source('raw', 'new_customers')"
    pairs = {
        "fitted": ("fit(source('raw', 'customers'), k=4, seed=none)", "fit('customers', k := 4)"),
        "named": (
            """fit(ref('special_names'), k=2, include=["it's", 'a"b', 'größe'],"""
            """ weights={"it's": 2, 'a"b': 0.5},"""
            """ names={1: "x'); drop table customers; --"}, scale=true)""",
            """fit('special_names', k := 2, include := ['it''s', 'a"b', 'größe'],"""
            """ weights := MAP {'it''s': 2, 'a"b': 0.5},"""
            """ names := MAP {1: 'x''); drop table customers; --'})""",
        ),
        "objects": (
            "cluster(source('raw', 'orders'), k=3, object_id='customer_id', as_of=modules.datetime.date(2026, 1, 5))",
            "cluster('orders', k := 3, object_id := 'customer_id', as_of := DATE '2026-01-05')",
        ),
        "scored": (
            f"predict({model}, {new}, prefix='seg_', outputs=['cluster', 'probabilities'])",
            "predict('fitted', 'new_customers', prefix := 'seg_', outputs := ['cluster', 'probabilities'])",
        ),
        "later": (f"fit({new}, previous={model})", "fit('new_customers', previous := 'fitted')"),
        "updated": (f"update_model({model}, {new})", "update('fitted', 'new_customers')"),
        "merged": (f"merge([{model}, ref('later')])", "merge(['fitted', 'later'])"),
        "rules": (f"rules({model}, {new}, max_rules=5)", "rules('fitted', 'new_customers', max_rules := 5)"),
        "outcomes": (f"outcomes({model}, {new}, columns=['age'])", "outcomes('fitted', 'new_customers', ['age'])"),
        "profiled": (f"profile({model}, source={new})", "profile('fitted', source := 'new_customers')"),
    }
    table = "{{ config(materialized='table') }} "
    project.write_models(
        special_names=special_names, **{n: table + f"from {{{{ mixclust.{m} }}}}" for n, (m, _) in pairs.items()}
    )
    project.run_dbt("run")
    with mixclust_db.register(project.connect()) as con:
        for name, (_, call) in pairs.items():
            actual, expected = (con.sql(f"FROM {t} ORDER BY ALL").fetchall() for t in (name, f"mixclust.{call}"))
            assert repr(actual) == repr(expected), name

    # --empty filters the source, but must not filter the model.
    project.run_dbt("run", "--empty", "--select", "scored")
    assert project.fetch_rows("SELECT count(seg_cluster) FROM scored") == [(0,)]


def test_macros_take_external_sources(project):
    with mixclust_db.register(project.connect()) as con:
        con.execute("COPY new_customers TO 'new.csv'; COPY (FROM mixclust.fit('customers', k := 4)) TO 'm.parquet'")
        expected = con.sql("SELECT cluster FROM mixclust.predict('m.parquet', 'new_customers')").fetchall()
    locations = {"model": "m.parquet", "rows": "read_csv('new.csv', header = true)"}
    tables = [
        {"name": name, "config": {"meta": {"external_location": location}}} for name, location in locations.items()
    ]
    project.write_file("models/files.yml", {"sources": [{"name": "files", "tables": tables}]})
    project.write_models(
        scored="{{ config(materialized='table') }} "
        "from {{ mixclust.predict(source('files', 'model'), source('files', 'rows')) }}"
    )
    project.run_dbt("run")
    assert project.fetch_rows("SELECT cluster FROM scored") == expected


def test_errors_match_sql_errors(project):
    project.write_models(
        typo="{{ config(materialized='table') }} from {{ mixclust.fit(source('raw', 'customers'), exclude=['spent']) }}"
    )
    assert "Did you mean 'spend'?" in project.invoke_dbt("run")["typo"].message
    assert "Traceback" not in project.log


def test_missing_plugin_error_names_profile_setting(empty_project):
    project = empty_project.create_config(plugin=False)
    project.write_models(
        customer_rows="select 1 as x -- mixclust.cluster() is not called here",
        plain=PLAIN_CALL,
        by_macro="from {{ mixclust.cluster(ref('customer_rows')) }}",
    )
    for name in ("plain", "by_macro"):
        project.invoke_dbt("run", "--select", name)
        assert not project.succeeded
        assert "add `plugins: [{module: mixclust_db.dbt}]` to the target 'dev' in profiles.yml" in project.log, name


def test_every_call_has_a_documented_macro():
    code = "".join(path.read_text() for path in (ROOT / "dbt").glob("*/**/*.sql"))
    assert set(re.findall(r"mixclust\._build_call\('(\w+)'", code)) == get_calls().keys() - {"help"}
    macros, tests = (re.findall(rf"{{% {kind} ([a-z]\w+)", code) for kind in ("macro", "test"))
    documented = re.findall(r"^  - name: (\w+)", (ROOT / "dbt/macros/macros.yml").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(macros + [f"test_{name}" for name in tests])
    page = (ROOT / "docs/dbt.md").read_text()
    assert [name for name in macros + tests if not re.search(rf"`(mixclust\.)?{name}\b", page)] == []
