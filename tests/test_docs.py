"""The docs agree with the code: examples run, links and paths exist, and the reference is complete.

`sql` and `python` blocks run in order on the example shop, unless the line before one is `<!-- not run here: why -->`.
A `text` block right after a `sql` block is its expected output.
"""

import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import mixclust_db
from mixclust_db.cli.commands import app
from mixclust_db.cli.flags import FLAG_OPTIONS, normalize_flag
from mixclust_db.encoders.registry import ENCODERS
from mixclust_db.method_registry import METHOD_SPECS
from mixclust_db.operations import get_calls
from mixclust_db.options import DECLARATIONS, FILE_OPTIONS, FIT_OPTIONS

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "mixclust_db"
DOCS = ROOT / "docs"
CONTRIBUTING = ROOT / "CONTRIBUTING.md"
MANUAL = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
PAGES = [*MANUAL, CONTRIBUTING, ROOT / "dbt/README.md", *sorted(ROOT.glob("examples/*/README.md"))]
BLOCK = re.compile(
    r"(?P<skip><!-- not run here: [^\n]*\n)?```(?P<language>sql|python)\n(?P<code>(?:(?!```).)*)```"
    r"(?:\s*```text\n(?P<output>.*?)```)?",
    re.DOTALL,
)


def get_page_id(page):
    return str(page.relative_to(ROOT))


def read_sections(page):
    """Return the text below each heading of `page`, by the heading's anchor."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    _, *parts = re.split(r"^#+ (.*)\n", prose, flags=re.MULTILINE)
    anchors = (re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in parts[::2])
    return dict(zip(anchors, parts[1::2], strict=True))


def read_table(link, index=0):
    """Return the body rows of table `index` in the section `link`, which is relative to the reference."""
    page_name, anchor = link.split("#")
    section = read_sections(DOCS / (page_name or "reference.md"))[anchor]
    table = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[index]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def list_code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def list_table_keys(link, index=0):
    """Return the code spans in the first column of a table."""
    return [name for row in read_table(link, index) for name in list_code_spans(row[0])]


def list_cell_names(cell):
    """Return the sorted code spans of `cell`, in which a link stands for the keys of the table that it points to."""
    linked_names = [name for link in re.findall(r"\]\((.*?)\)", cell) for name in list_table_keys(link)]
    return sorted([*list_code_spans(cell), *linked_names])


def parse_printed_table(table):
    """Return the cells of a printed table, without the frame, which differs between DuckDB versions."""
    return [[cell.strip() for cell in line.split("│")[1:-1]] for line in table.splitlines() if line.count("│") > 1]


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, shop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"con": shop}
    for block in BLOCK.finditer(page.read_text()):
        if block["skip"]:
            continue
        if block["language"] == "python":
            exec(block["code"], namespace)
            continue
        *setup, last = shop.extract_statements(block["code"])
        for statement in setup:
            shop.execute(statement).fetchall()
        if block["output"]:
            header, _types, *expected = parse_printed_table(block["output"])
            result = shop.sql(last.query)
            assert header == result.columns
            actual = result.select("coalesce(COLUMNS(*)::VARCHAR, 'NULL')").fetchall()
            assert expected == [list(row) for row in actual], block["code"]
        else:
            shop.execute(last).fetchall()


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in read_sections(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_source_paths_exist(page):
    text = page.read_text()
    paths = re.findall(r"[` ]([\w/]+\.py)\b(?!\n)", text)
    paths += re.findall(r"`((?:\w+/)+(?:[\w-]+\.(?:sql|md|yml))?)`", text)
    bases = (ROOT, PACKAGE, page.parent)
    assert [path for path in paths if not any((base / path).exists() for base in bases)] == []


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL[1:] if get_page_id(page) not in readme] == []


def test_reference_lists_each_call_with_its_arguments_and_options(con):
    documented = {row[0]: list_cell_names(row[2]) for row in read_table("#calls")}
    calls = con.sql("SELECT call, arguments, options FROM mixclust.help()").fetchall()
    assert documented == {
        f"`{name}({arguments})`": sorted(set(re.findall(r"\w+", options)) - set(FILE_OPTIONS))
        for name, arguments, options in calls
    }


def test_reference_lists_the_output_columns_of_each_call(shop):
    shop.execute("CREATE TABLE segments AS FROM mixclust.fit('customers', k := 2)")
    source_columns = set(shop.table("customers").columns)
    documented = {row[0].strip("`").partition("(")[0]: list_cell_names(row[3]) for row in read_table("#calls")}
    for name, call in get_calls().items():
        expected = call.schema.names if call.schema else set(shop.sql(call.example).columns) - source_columns
        assert documented[name] == sorted(expected), name


def test_reference_describes_each_option():
    other_options = {name for call in get_calls().values() for name in call.options} - set(FIT_OPTIONS)
    assert sorted(list_table_keys("#fit-options")) == sorted(FIT_OPTIONS)
    assert sorted(list_table_keys("#other-options")) == sorted(other_options)
    arguments = {name for call in get_calls().values() for name in call.arguments}
    assert DECLARATIONS.keys() == {*FIT_OPTIONS, *other_options, *arguments}


def test_reference_lists_each_public_python_name_with_its_parameters():
    pytest.importorskip("pyspark")
    expected = {*mixclust_db.__all__, "report.render", "shop.create_shop"}
    expected |= {f"Model.{name}" for name in dir(mixclust_db.Model) if not name.startswith("_")}
    for module_name in ("warehouse", "spark"):
        module = pkgutil.resolve_name(f"mixclust_db.{module_name}")
        expected |= {
            f"{module_name}.{name}"
            for name, function in inspect.getmembers(module, inspect.isfunction)
            if function.__module__ == module.__name__ and not name.startswith("_")
        }
    documented = {key.partition("(")[0]: key for key in list_table_keys("#python")}
    assert documented.keys() == expected
    for name, signature in documented.items():
        target, module_name = pkgutil.resolve_name(f"mixclust_db.{name}"), name.partition(".")[0]
        if "(" not in signature and module_name in ("warehouse", "spark"):  # It is listed as being like `update`.
            signature = documented[f"{module_name}.update"].replace(f"{module_name}.update", name)
        if inspect.isroutine(target) or "(" in signature:
            parameters = [parameter for parameter in inspect.signature(target).parameters if parameter != "self"]
            assert signature == f"{name}({', '.join(parameters)})"


def test_reference_lists_each_command_and_flag():
    program = typer.main.get_command(app)
    assert {key.split()[1] for key in list_table_keys("#command-line")} == program.commands.keys()
    commands = (program, *program.commands.values())
    flags = {flag for command in commands for parameter in command.params for flag in parameter.opts if flag[0] == "-"}
    option_flags = {"-k", *(f"--{normalize_flag(name)}" for name in FLAG_OPTIONS)}
    assert {key.split()[0] for key in list_table_keys("#command-line", 1)} == flags - option_flags | {"--help"}


def test_each_encoder_method_and_subpackage_is_documented():
    encoder_paths = {f"encoders/{encoder.__module__.split('.')[2]}" for encoder in ENCODERS}
    expected_by_page = {
        "columns.md": encoder_paths,
        "choosing-a-method.md": {f"`'{name}'`" for name in METHOD_SPECS},
        "architecture.md": {f"`{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")},
    }
    for page_name, expected in expected_by_page.items():
        text = (DOCS / page_name).read_text()
        assert [name for name in expected if name not in text] == [], page_name


# Adds the modules of CONTRIBUTING.md to the package, registers them as that page says, and uses all three.
EXTENSION_SCRIPT = """
import importlib, sys
from mixclust_db.method_registry import METHOD_SPECS, MethodSpec
METHOD_SPECS["single_start"] = MethodSpec()
for package in ("operations", "encoders", "engine/methods"):
    module = importlib.import_module("mixclust_db." + package.replace("/", "."))
    module.__path__.append(f"{sys.argv[1]}/mixclust_db/{package}")
from mixclust_db.encoders.postcode import PostcodeEncoder
from mixclust_db.encoders.registry import ENCODERS
ENCODERS.insert(0, PostcodeEncoder)

import mixclust_db
con = mixclust_db.connect()
con.execute("CREATE TABLE t AS SELECT ['AB', 'CD'][1 + range % 2] || range AS postcode FROM range(100)")
con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 2, method := 'single_start')")
assert con.sql("SELECT leaf_count FROM mixclust.leaf_count('m')").fetchall() == [(2,)]
[(exported,)] = con.sql("FROM mixclust.to_sql('m', 't')").fetchall()
predicted, scored = (
    con.sql(f"SELECT DISTINCT postcode[:2], cluster FROM ({query}) ORDER BY cluster").fetchall()
    for query in ("FROM mixclust.predict('m', 't')", exported)
)
assert predicted == scored and [cluster for _, cluster in predicted] == [1, 2], (predicted, scored)
"""


def test_contributing_examples_extend_the_package(tmp_path):
    for path, code in re.findall(r"```python\n# (\S+)\n(.*?)```", CONTRIBUTING.read_text(), re.DOTALL):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(code)
    # A separate process keeps the registries of the other tests unchanged.
    subprocess.run([sys.executable, "-c", EXTENSION_SCRIPT, tmp_path], cwd=ROOT, check=True)
