"""Excel workbooks as a `source`, and as the output of a command."""

import gc
import re
import zipfile
from datetime import date, datetime, time
from pathlib import Path

import fastexcel
import pytest
import xlsxwriter

import mixclust_db
from mixclust_db import MixclustError
from mixclust_db.backends.duckdb import csv as csv_files
from mixclust_db.backends.duckdb.sources import build_table_expression
from mixclust_db.cli import workbook
from mixclust_db.cli.output import Output
from mixclust_db.cli.session import open_session
from mixclust_db.operations import get_calls
from tests.helpers import assert_raises_error, fetch_column, read_source

HEADER = ("zip", "spend", "joined", "seen", "opens", "member", "tags")
ROWS = [
    ("01067", 1200.5, date(2024, 1, 2), datetime(2024, 1, 2, 3, 4, 5), time(9, 30), True, "a;b"),
    ("80331", 1.25e-12, date(2024, 2, 3), datetime(2024, 2, 3), time(0), False, 'c;"d"\ne'),
    ("10115", None, None, None, None, None, "f;g"),
    ("20095", 0.123456789012345, date(2021, 7, 9), datetime(2021, 7, 9, 12), time(17), True, "h;é"),
]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_workbook(path="book.xlsx", first_column=0, **rows_by_sheet):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        for name, rows in rows_by_sheet.items():
            sheet = book.add_worksheet(name)
            if name == "Hidden":
                sheet.hide()
            for index, row in enumerate(rows):
                sheet.write_row(index, first_column, row)
    return path


def write_query(query):
    with open_session(None, quiet=True) as session:
        Output("out.xlsx").write_rows(session, query, "Writing")


@pytest.mark.parametrize(
    "layout",
    [
        {"Data": [HEADER, *ROWS]},
        {"Data": [(), ("Customers",), (), HEADER, *ROWS[:2], (), *ROWS[2:], ("Total", 1200.62)], "first_column": 2},
        {"Empty": [], "Data": [HEADER, *ROWS], "Hidden": [("x",), (1,)]},
    ],
    ids=["plain", "title and totals", "other sheets"],
)
def test_layouts_give_identical_rows(layout):
    result = read_source(create_workbook(**layout))
    assert (result.columns, result.fetchall()) == (list(HEADER), ROWS)


def test_numbers_stored_as_text_are_parsed_without_changing_numeric_cells():
    rows = [("mixed", "comma", "numeric", "id"), (1, "1,5", 1.234, 123456789012345), ("2", "1.000,25", 5.678, 7)]
    assert read_source(create_workbook(Data=rows)).fetchall() == [
        (1, 1.5, 1.234, 123456789012345),
        (2, 1000.25, 5.678, 7),
    ]


def test_sheet_selects_among_several(con):
    path = create_workbook(Q1=[("x",), (1,), (2,), (9,)], Q2=[("x",), (3,), (8,)], Empty=[])
    model = mixclust_db.fit(path, k=2, sheet="Q1")
    assert model.options == {"k": 2}
    assert model.predict(Path(path), sheet="Q2")["x"].to_pylist() == [3, 8]
    assert fetch_column(con, f"SELECT x FROM mixclust.cluster('{path}', k := 2, sheet := 'Q1')") == [1, 2, 9]
    for option, expected_phrase in [
        ("k := 2", "the sheets 'Q1', 'Q2'; select one, as in sheet := 'Q1'"),
        ("sheet := 'q2'", "Did you mean 'Q2'"),
        ("sheet := 'Empty'", "is empty"),
        ("encoding := 'cp1252'", "encoding applies only"),
    ]:
        with assert_raises_error(expected_phrase):
            con.execute(f"FROM mixclust.fit('{path}', {option})")


def test_calls_that_read_a_source_have_file_options():
    names = {name for name, call in get_calls().items() if call.options[-2:] == ("encoding", "sheet")}
    assert names >= {"fit", "cluster", "clusters", "predict", "profile", "drift", "update", "evaluate", "dissimilarity"}
    assert not names & {"to_sql", "info"}


def test_workbook_is_not_opened_without_external_access():
    with pytest.raises(MixclustError, match="enable_external_access is off"):
        build_table_expression(create_workbook(Data=[HEADER, *ROWS]), "source", False)


def test_converted_copy_is_deleted_with_cached_schema():
    select = build_table_expression(create_workbook(Data=[HEADER, *ROWS]), "source", True)
    copy_path = Path(re.search(r"read_csv\(\['(.*?)'", select)[1])
    assert copy_path.exists()
    csv_files._get_cached_schemas.cache_clear()
    gc.collect()
    assert not copy_path.exists()


def test_written_workbook_round_trips():
    write_query(f"FROM {build_table_expression(create_workbook(Data=[HEADER, *ROWS]), 'source', True)}")
    result = read_source("out.xlsx")
    assert (result.columns, result.fetchall()) == (list(HEADER), ROWS)


def test_values_that_excel_would_alter_are_written_as_text():
    texts = ["=1+1", "{=A1}", "007", "https://example.com", "<r><t>a</t>&</r>"]
    expected_by_expression = {f"'{text}'": text for text in texts} | {
        "1234567890123456789": "1234567890123456789",
        "123456789012345": 123456789012345,
        "1234567890.123456789": "1234567890.123456789",
        "12.5::DECIMAL(38, 20)": 12.5,
        "0.1::FLOAT": 0.1,
        "'inf'::DOUBLE": "inf",
        "DATE '1850-01-02'": "1850-01-02",
        "'infinity'::TIMESTAMP": "infinity",
        "[1, 2]": "[1, 2]",
    }
    write_query(f'SELECT {", ".join(expected_by_expression)}, 1 AS "=A1"')
    [row] = fastexcel.read_excel("out.xlsx").load_sheet(0, eager=True).to_pylist()
    assert list(row.values()) == [*expected_by_expression.values(), 1]
    with zipfile.ZipFile("out.xlsx") as archive:
        assert not re.search(rb"<f[ >]|<hyperlink", archive.read("xl/worksheets/sheet1.xml"))


@pytest.mark.parametrize(
    ("query", "expected_phrase"),
    [
        ("FROM range(1048576)", "1,048,575 rows"),
        ("SELECT 1, 2, 3", "2 columns"),
        ("SELECT repeat('a', 32768) AS note", "'note' has 32,768 in row 2"),
    ],
)
def test_result_beyond_sheet_limits_raises_error_and_writes_no_file(monkeypatch, query, expected_phrase):
    monkeypatch.setattr(workbook, "MAX_SHEET_COLUMNS", 2)
    with pytest.raises(MixclustError, match=expected_phrase):
        write_query(query)
    assert not list(Path().iterdir())
