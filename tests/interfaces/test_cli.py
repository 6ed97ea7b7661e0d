"""The `mixclust` command."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pytest
import typer

from mixclust_db import cli
from mixclust_db.cli import flags, terminal
from mixclust_db.cli.commands import app
from mixclust_db.errors import KeywordReference, MixclustError, OptionReference
from mixclust_db.operations import get_calls
from mixclust_db.options import DECLARATIONS
from mixclust_db.shop import create_shop
from tests.backends.adbc.server import postgres_server, postgres_url  # noqa: F401
from tests.helpers import fetch_labels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "mixclust_db"]
NO_EXTENSIONS = {"autoinstall_known_extensions": False}  # A name such as book.xlsx must not start a download.


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return list(csv.DictReader(io.StringIO(self.out)))


@pytest.fixture(scope="module")
def shop_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    with duckdb.connect(directory / "shop.duckdb") as con:
        create_shop(con)
        for name in ("customers.csv", "customers.json", "customers.parquet", "new_customers.csv", "orders.parquet"):
            con.execute(f"COPY {Path(name).stem} TO '{directory / name}'")
    return directory


@pytest.fixture(autouse=True)
def working_directory(shop_directory, tmp_path, monkeypatch):
    """Contains the example shop as a database and as files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    return shutil.copytree(shop_directory, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def mixclust(capsys, monkeypatch):
    monkeypatch.setattr(duckdb, "connect", partial(duckdb.connect, config=NO_EXTENSIONS))
    monkeypatch.setattr(terminal, "LOG_INTERVAL_SECONDS", 3600)  # Keep compilation from logging progress.

    def run_command(line, stdin=None, tty=False):
        with monkeypatch.context() as patch, open(stdin or os.devnull) as stream:
            patch.setattr(sys, "stdin", stream)
            for output in (sys.stdout, sys.stderr):
                patch.setattr(output, "isatty", lambda: tty)
            patch.setenv("TERM", "dumb")
            status = cli.run(shlex.split(line))
        out, err = capsys.readouterr()
        return Result(status, out, re.sub("mixclust: compiling.*\n", "", err))

    return run_command


def get_labels(result):
    return [int(row["cluster"]) for row in result.rows]


@pytest.mark.parametrize(
    ("source", "stdin"),
    [
        *((name, None) for name in ("customers.csv", "customers.json", "customers.parquet", "'*.json'")),
        *(("-", name) for name in ("customers.csv", "customers.json", "customers.parquet")),
        ("shop.duckdb --table customers", None),
        ("customers --db shop.duckdb", None),
        ("'SELECT * FROM customers' --db shop.duckdb", None),
    ],
)
def test_every_source_type_matches_sql_labels(mixclust, shop, source, stdin):
    result = mixclust(f"cluster {source} --k 4 --exclude customer_id", stdin)
    assert get_labels(result) == fetch_labels(shop, "cluster('customers', k := 4, exclude := ['customer_id'])").tolist()
    assert result.err == ""


def test_terminal_output_has_rows_clusters_and_ignored_columns(mixclust):
    result = mixclust("cluster customers.csv -k 4", tty=True)
    assert re.match(r"customer_id +age .* cluster +distance +confidence +is_outlier", result.out)
    assert "4 clusters of 2,000 rows" in result.out
    assert "rows after the first 20" in result.err and "Ignored 'customer_id'" in result.err


def test_notes_go_to_stderr_unless_quiet(mixclust, working_directory):
    (working_directory / "t.json").write_text(json.dumps([{"x": i % 2, "price": f"{i},50"} for i in range(100)]))
    assert "'price' holds numbers as text" in mixclust("cluster t.json -k 2").err
    assert mixclust("cluster t.json -k 2 --quiet").err == ""


def test_flags_accept_underscores_and_hyphens(mixclust):
    rows = mixclust("cluster orders.parquet --object_id customer_id --as-of 2026-01-01 -k 4 --prefix s_").rows
    assert (len(rows), {row["s_cluster"] for row in rows}) == (2_000, {"1", "2", "3", "4"})


@pytest.mark.parametrize("name", ["o.csv", "o.tsv", "o.json", "o.jsonl", "o.parquet", "o.csv.gz"])
def test_output_extension_selects_format(mixclust, name):
    assert mixclust(f"cluster customers.csv -k 4 -o {name} -q") == (0, "", "")
    assert duckdb.sql(f"SELECT count(*), max(cluster) FROM '{name}'").fetchall() == [(2_000, 4)]


def test_fit_then_predict_and_profile(mixclust):
    fitted = mixclust("fit customers.csv -k 4 --names '1=young, mobile,2=loyal' -o m.parquet")
    assert [row["name"] for row in fitted.rows] == ["young, mobile", "loyal", "", ""]
    assert get_labels(mixclust("predict m.parquet customers.csv")) == get_labels(mixclust("cluster customers.csv -k 4"))
    assert {row["median"] for row in mixclust("profile m.parquet").rows} == {""}
    assert any(row["median"] for row in mixclust("profile m.parquet customers.csv").rows)
    assert re.match(r"cluster +name +column_name +summary", mixclust("profile m.parquet", tty=True).out)
    assert "add a SOURCE or" in mixclust("profile m.parquet --as-of 2026-01-01").err
    assert mixclust("fit new_customers.csv --previous m.parquet -o m.parquet").status == 0
    assert "loyal" in mixclust("profile m.parquet").out


def test_stability_and_outputs(mixclust):
    summary = mixclust("fit customers.csv -k 2 --min-share 0.3 -o m.parquet", tty=True).out
    (row, _) = mixclust("stability m.parquet").rows
    assert f"{float(row['stability']):.2f} {row['status']}" in summary
    assert re.match(r"cluster +stability +status", mixclust("stability m.parquet customers.csv", tty=True).out)
    scored = mixclust("predict m.parquet customers.csv --outputs name,probabilities").rows[0]
    assert list(scored)[-2:] == ["name", "probabilities"] and "cluster" not in scored


def test_into_creates_table_and_requires_replace(mixclust):
    assert mixclust("fit orders --db shop.duckdb --object-id customer_id -k 4 --into habits").status == 0
    predict_command = "predict habits orders --db shop.duckdb --into labelled"
    assert mixclust(predict_command).err == "Wrote 2,000 rows to the table labelled.\n"
    assert "add --replace." in mixclust(predict_command).err
    assert mixclust(f"{predict_command} --replace").status == 0


@pytest.mark.parametrize("table", ['"table 1"', '"a/b"', "raw.json", "raw.xlsx"])
def test_table_named_like_query_or_file_is_read(mixclust, table):
    assert mixclust(f"sql 'CREATE SCHEMA raw; CREATE TABLE {table} AS FROM customers' --db shop.duckdb").status == 0
    assert len(mixclust(f"cluster {table} --db shop.duckdb -k 2").rows) == 2_000


def test_into_accepts_table_named_like_existing_file(mixclust):
    assert mixclust("sql 'CREATE SCHEMA new_customers' --db shop.duckdb").status == 0
    assert mixclust("cluster customers --db shop.duckdb -k 2 --into new_customers.csv").status == 0


def test_flags_are_converted_to_options(mixclust):
    line = "--exclude customer_id,age --exclude n_orders --weights spend=2,channel=0.5 --no-scale --seed 7 -k 2"
    assert mixclust(f"fit customers.csv {line} -o m.parquet").status == 0
    [row] = mixclust("sql \"SELECT options FROM mixclust.info('m.parquet')\"").rows
    assert json.loads(row["options"]) == {
        "k": 2,
        "exclude": ["customer_id", "age", "n_orders"],
        "weights": {"spend": 2, "channel": 0.5},
        "scale": False,
        "seed": 7,
    }


def test_column_names_with_commas_and_quotes(mixclust, working_directory):
    (working_directory / "t.csv").write_text('"a,b",it\'s,"""q""",x\n1,2,3,4\n5,6,7,8\n')
    assert get_labels(mixclust("""cluster t.csv -k 2 --exclude '"a,b"' --exclude "it's" --exclude '"q"'""")) == [1, 2]


@pytest.mark.parametrize("call", ["cluster", "fit", "predict"])
def test_every_option_of_call_has_flag(call):
    parameters = typer.main.get_command(app).commands[call].params
    assert {parameter.name for parameter in parameters} & DECLARATIONS.keys() - {"source", "model"} == set(
        get_calls()[call].options
    )


def test_sql_runs_statements_and_files(mixclust, working_directory):
    (working_directory / "s.sql").write_text(
        "CREATE TABLE m AS FROM mixclust.fit('customers', k := 3);\nSELECT k FROM mixclust.info('m'); -- done\n"
    )
    assert mixclust("sql s.sql --db shop.duckdb") == (0, "k\n3\n", "")
    assert mixclust("sql 'SELECT 1 AS a; DESCRIBE m' --db shop.duckdb --read-only").out.startswith("a\n1\ncolumn_name")
    assert mixclust("sql 'SELECT 1 AS a; SELECT 2 AS b' -o b.csv").status == 0
    assert (working_directory / "b.csv").read_text() == "b\n2\n"
    inserts = "CREATE TABLE t (a INT); INSERT INTO t VALUES (4); INSERT INTO t VALUES (5) RETURNING a; FROM t"
    assert mixclust(f"sql '{inserts}'").out == "a\n5\na\n4\n5\n"
    assert mixclust("sql \"PIVOT (SELECT 'x' AS a) ON a\"").out == "x\n1\n"


def test_csv_output_escapes_formulas(mixclust, working_directory):
    values = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1", "-5", "-", "plain"]
    duckdb.from_arrow(pa.table({"=name": values, "x": range(-4, 5)})).write_parquet("t.parquet")
    rows = mixclust("cluster t.parquet -k 2").rows
    assert [row["'=name"] for row in rows] == [f"'{value}" for value in values[:6]] + values[6:]
    assert rows[0]["x"] == "-4"
    assert [row["=name"] for row in mixclust("cluster t.parquet -k 2 --raw").rows] == values


def test_terminal_output_escapes_control_characters_and_markup(mixclust):
    columns = {"[red]a": ["\x1b[2J[/bold]", ":smile:"] * 2, "x": [1, 9, 2, 8], "\x1b]0;": [1] * 4}
    duckdb.from_arrow(pa.table(columns)).write_parquet("t.parquet")
    for line in ("cluster t.parquet -k 2", "cluster t.parquet -k 2 --format csv", "cluster t.parquet --exclude nope"):
        result = mixclust(line, tty=True)
        assert "\x1b" not in result.out + result.err and "[red]a" in result.out + result.err
    assert "\\x1b[2J[/bold]" in mixclust("cluster t.parquet -k 2", tty=True).out


@pytest.mark.parametrize(
    "line",
    [
        "cluster customers.csv -o ./customers.csv",
        "cluster customers.csv -o link.csv",
        "cluster 'cust*.csv' -o customers.csv",
        "cluster - -o customers.csv",
        "cluster \"FROM 'customers.csv' WHERE channel <> ''\" -o customers.csv",
        "cluster customers --db shop.duckdb -o shop.duckdb --format csv",
        "cluster customers --db shop.duckdb --into Customers --replace",
        "cluster customers --db shop.duckdb --into main.customers --replace",
        "cluster shop.customers --db shop.duckdb --into customers --replace",
        "fit 'SELECT age FROM Customers WHERE age > 20' --db shop.duckdb --into customers --replace",
        "fit customers.parquet -o customers.parquet",
        "sql 'FROM customers.csv' -o customers.csv",
        "sql \"FROM read_csv(['customers.csv'])\" -o link.csv",
    ],
)
def test_input_is_never_overwritten(mixclust, working_directory, line):
    (working_directory / "link.csv").symlink_to("customers.csv")
    before = {path: path.read_bytes() for path in working_directory.iterdir()}
    result = mixclust(line, "customers.csv")
    assert result.status == 1 and "is an input" in result.err
    assert {path: path.read_bytes() for path in working_directory.iterdir()} == before


def test_failed_query_keeps_existing_file_and_prints_no_rows(mixclust, working_directory):
    (working_directory / "o.csv").write_text("old")
    before = set(working_directory.iterdir())
    failing_command = "sql \"SELECT if(range < 300000, range, error('late')) FROM range(400000)\""
    assert mixclust(f"{failing_command} -o o.csv").status == 1
    assert mixclust(failing_command)[:2] == (1, "")
    assert ((working_directory / "o.csv").read_text(), set(working_directory.iterdir())) == ("old", before)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("cluster customers.csv --k three", "k must be a whole number from 1 to 2,000, but it is 'three'."),
        ("cluster customers.csv --exclude spnd", "Did you mean 'spend'?"),
        ("cluster customers.csv --totals spend", "add --object-id"),
        ("cluster customers.csv --weights spend", "spend=2"),
        ("cluster customers.csv --exlude age", "--exclude"),
        ("cluster absent.csv", "There is no file 'absent.csv'"),
        ("cluster book.xlsx", "'book.xlsx' cannot be read as a workbook"),
        ("cluster book.xlsx --db shop.duckdb", "'book.xlsx' cannot be read as a workbook"),
        ("cluster absent.xlsx --db shop.duckdb", "There is no file 'absent.xlsx'"),
        ("report book.xlsx", "model must be"),
        ("cluster customers.csv -o o.parquet.gz", "--format"),
        ("sql 'FROM mixclust.help(1)'", "Candidate macros: help()"),
        ("cluster .", "is a directory"),
        ("cluster", "Name the source"),
        ("cluster shop.duckdb", "'customers', 'new_customers', 'orders'"),
        ("cluster shop.duckdb --table custmers", "Did you mean 'customers'?"),
        ("cluster customers --db absent.duckdb", "no database file"),
        ("cluster customers --db customers.csv", "DuckDB file"),
        ("cluster customers.csv --into t", "--db"),
        ("cluster customers.csv -o o.xyz", "--format"),
        ("cluster customers.csv -o absent/o.csv", "directory does not exist"),
        ("cluster customers.csv --format tabel", "Did you mean 'table'?"),
        ("fit customers.csv -o m.csv", ".parquet"),
        ("fit customers.csv --sample 1.5", "a fraction below 1"),
        ("predict customers.parquet customers.csv", "'customers.parquet'"),
        ("predict", "MODEL"),
        ("sql 'SELEC 1'", "syntax error"),
        ("sql absent.sql", "There is no file"),
        ("clutser", "clutser"),
    ],
)
def test_invalid_arguments_print_single_line_error(mixclust, working_directory, line, expected_message):
    (working_directory / "book.xlsx").write_bytes(b"PK\x03\x04")
    result = mixclust(line)
    assert result.status and result.out == ""
    assert re.fullmatch(r"mixclust: [^\n]+\n", result.err) and expected_message in result.err


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (t"add {OptionReference('prefix', 'seg_')}", "add --prefix 'seg_'"),
        (t"add {OptionReference('object_id', ('a', 'b'))}", "add --object-id 'a' --object-id 'b'"),
        (t"add {OptionReference('scale', False)}", "add --no-scale"),
        (t"add {KeywordReference('replace', True)}", "add --replace"),
        (t"add {OptionReference('top', 10)}", "add top := 10"),
        ("give a SELECT over read_csv(..., union_by_name := true).", None),
        ("give a SELECT over read_csv(..., names := ['a']).", None),
        ("LINE 1: header := true", None),
        ("There is no column 'k := 3'.", None),
    ],
)
def test_only_option_references_are_formatted_as_flags(message, expected):
    assert MixclustError(message).render_message(flags.format_as_flag) == (expected or message)


def test_error_from_udf_uses_syntax_of_command(mixclust):
    assert mixclust("cluster customers.csv -k 2 -o labelled.parquet").status == 0
    assert "add --prefix 'seg_'" in mixclust("cluster labelled.parquet -k 2").err
    assert "add prefix := 'seg_'" in mixclust("sql \"FROM mixclust.cluster('labelled.parquet', k := 2)\"").err


@pytest.mark.parametrize("secret", ["postgresql://me:s3@cret@db/x", "postgresql:///x?password=s3cret"])
def test_misplaced_url_is_printed_without_password(mixclust, secret):
    for line in (f"fit a.csv {secret}", f"fit {secret}", f"fit t --db {secret}", f"predict {secret} customers.csv"):
        result = mixclust(line)
        assert result.status and "cret" not in result.err


def test_exported_sql_matches_predict(mixclust):
    mixclust("fit customers.csv -k 4 -o m.parquet")
    assert mixclust("export m.parquet new_customers -o score.sql").status == 0
    expected = get_labels(mixclust("predict m.parquet new_customers.csv"))
    assert get_labels(mixclust("sql score.sql --db shop.duckdb")) == expected
    assert re.search(r"ref\(.stg_customers.\)", mixclust("export m.parquet stg_customers --dbt --dialect postgres").out)


def test_demo_writes_report(mixclust, working_directory):
    result = mixclust("demo")
    assert result.status == 0 and "clusters of 2,000 rows" in result.out
    assert result.err.endswith("Wrote the report to mixclust-demo.html.\n")
    assert "spend" in (working_directory / "mixclust-demo.html").read_text(encoding="utf-8")


def test_every_command_has_example_and_documented_flags(mixclust):
    manual = (ROOT / "docs/reference.md").read_text()
    options = {f"--{flags.normalize_flag(name)}" for name in flags.FLAG_OPTIONS}
    for command in (entry.callback.__name__ for entry in app.registered_commands):
        help_text = mixclust(f"{command} --help").out
        assert f"Example: mixclust {command}" in help_text and f"mixclust {command}" in manual
        assert [flag for flag in set(re.findall(r"--[a-z-]+", help_text)) - options if flag not in manual] == []


@pytest.mark.parametrize("page", ["reference.md", "files.md"])
def test_shell_examples_run(mixclust, page):
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(r"(<!-- not run here: [^\n]*\n)?```sh\n(.*?)```", text, re.DOTALL)
    lines = [line for skip, block in blocks if not skip for line in block.replace("\\\n", "").splitlines()]
    for line in filter(None, lines):
        program, *arguments = shlex.split(line, comments=True)
        result = mixclust(shlex.join(arguments[: arguments.index(">")] if ">" in arguments else arguments))
        assert (program, result.status) == ("mixclust", 0), f"{line}\n{result.err}"


def test_help_does_not_load_the_engine():
    check = "import sys, mixclust_db.cli as c; c.run(['fit', '--help']); sys.exit('duckdb' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT, capture_output=True).returncode == 0


def test_long_query_shows_progress_and_interrupt_leaves_no_file(working_directory):
    before = set(working_directory.iterdir())
    long_query = "SELECT sum(hash(range)) FROM range(1e15::BIGINT)"
    with subprocess.Popen(
        [*COMMAND, "sql", long_query, "-o", working_directory / "o.csv"], cwd=ROOT, stderr=subprocess.PIPE
    ) as process:
        try:
            assert any(line.startswith(b"Running...") for line in process.stderr)
            assert set(working_directory.iterdir()) != before
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
        assert b"Traceback" not in process.stderr.read()
    assert set(working_directory.iterdir()) == before


def test_closed_pipe_prints_no_error(working_directory):
    line = [*COMMAND, "cluster", working_directory / "orders.parquet", "-k", "2", "-q"]
    with subprocess.Popen(line, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"order_id,")
        process.stdout.close()
        assert re.fullmatch(rb"((mixclust: compiling|Clustering[.]).*\n)*", process.stderr.read())


@pytest.mark.integration
def test_commands_on_postgres_table(mixclust, postgres_url):  # noqa: F811
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(postgres_url, autocommit=True) as server, server.cursor() as cursor:
        cursor.adbc_ingest("customers", duckdb.sql("FROM 'customers.parquet'").to_arrow_table())
        remote = f"--from {shlex.quote(postgres_url)}"
        assert len(mixclust(f"fit {remote} --table customers -k 4 --into m -o m.parquet").rows) == 4
        assert len(mixclust(f"fit {remote} --table customers --previous m --sample 0.5").rows) == 4
        predict_command = f"predict m {remote} --table customers --into labelled"
        assert mixclust(predict_command).err == "Wrote 2,000 rows to the table labelled.\n"
        assert "--replace" in mixclust(predict_command).err
        assert mixclust(f"predict m.parquet {remote} --table customers --into v --view").status == 0
        assert "SELECT" in mixclust(f"export m customers {remote} --dialect postgres").out
        for name in ("labelled", "v"):
            cursor.execute(f"SELECT cluster FROM {name} ORDER BY customer_id")
            assert [row[0] for row in cursor.fetchall()] == get_labels(mixclust("predict m.parquet customers.parquet"))
        assert len(mixclust(f"cluster customers {remote} -k 3 --into clustered --view").rows) == 3
        assert mixclust(f"drift m customers {remote}").rows == mixclust("drift m.parquet customers.parquet").rows
        assert "to the table p" in mixclust(f"profile m customers {remote} --into p").err
        assert "applies to a file" in mixclust(f"rules m customers {remote} --sheet Q1").err
        assert "Wrote the report" in mixclust(f"report m customers {remote}").err
        assert mixclust(f"update m customers {remote} --into m --replace").status == 0
        assert sum(float(row["n"]) for row in mixclust(f"clusters m {remote}").rows) == pytest.approx(4_000)


def test_rules_outcomes_and_transitions(mixclust):
    mixclust("fit orders.parquet --object-id customer_id --k 3 -o m.parquet")
    assert sum(float(row["n"]) for row in mixclust("rules m.parquet orders.parquet --max-rules 3").rows) == 2_000
    displayed = mixclust("rules m.parquet orders.parquet", tty=True)
    assert "precision" in displayed.out and "SELECT" not in displayed.out and "'query'" in displayed.err
    assert "--columns 'revenue'" in mixclust("outcomes m.parquet orders.parquet").err
    rows = mixclust("transitions m.parquet orders.parquet --dates 2025-06-30,2025-12-31").rows
    assert sum(int(row["n"]) for row in rows) == 2_000
    assert "Who moved where" in mixclust("report m.parquet orders.parquet --columns amount -o -").out
    assert "never overwritten" in mixclust("report m.parquet orders.parquet -o orders.parquet").err


def test_drift_update_and_clusters(mixclust):
    mixclust("fit customers.csv --k 3 -o m.parquet")
    assert {row["status"] for row in mixclust("drift m.parquet customers.csv").rows} == {"stable"}
    assert mixclust("update m.parquet customers.csv -o m.parquet").status == 0
    assert sum(float(row["n"]) for row in mixclust("clusters m.parquet").rows) == pytest.approx(4_000)
    assert "never overwritten" in mixclust("update m.parquet customers.parquet -o customers.parquet").err


def test_sql_suggests_the_closest_option(mixclust):
    statement = "SELECT 'é' FROM mixclust.fit('customers.csv', weights := struct_pack(age := 2), exlude := ['age'])"
    assert "fit has no option 'exlude'. Did you mean 'exclude'?" in mixclust(f"sql {shlex.quote(statement)}").err
