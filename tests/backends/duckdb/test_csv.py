"""CSV files in common export formats, read as a SQL `source`."""

import gzip
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, time
from math import inf
from pathlib import Path

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mixclust_db.backends.duckdb import csv as csv_files
from mixclust_db.options import Options
from tests.helpers import ari, assert_raises_error, create_blobs, fetch_column, fetch_labels, fetch_records, read_source

CLEAN = """id,age,spend,joined,channel
1,23,1200.5,2024-01-15,mobile
2,25,1310.25,2024-02-03,mobile
3,,-45.1,2021-06-11,
4,64,52.3,2021-07-19,café
"""
HEADER, *LINES = CLEAN.splitlines()
ROWS = [
    (1, 23, 1200.5, date(2024, 1, 15), "mobile"),
    (2, 25, 1310.25, date(2024, 2, 3), "mobile"),
    (3, None, -45.1, date(2021, 6, 11), None),
    (4, 64, 52.3, date(2021, 7, 19), "café"),
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
EXPORT_VARIANTS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "a title with another line end": "Customers\n" + CLEAN.replace("\n", "\r\n"),
    "CR before CRLF": CLEAN.replace("\n", "\r\r\n"),
    "CRLF and then CR": CLEAN.replace("\n", "\r").replace("\r", "\r\n", 1),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200", "1.200").replace("1310", "1.310"),
    "title": "Customers, by age\n\n" + CLEAN,
    "title from a spreadsheet": "Kunden;;;;\n;;;;\n" + GERMAN,
    "export details": "Exported,2024-03-01\nRows,4\n\n" + CLEAN,
    "two header rows": "Who,,Sales,,\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("\n3,", "\n\n   \n,,,,\n3,") + ",,,,\n\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "totals": CLEAN + "Total,112,2517.95,,\n",
    "totals with an average": CLEAN + 'Total,37.3,"$2,517.95",,\n',
    "totals with a thousands point": GERMAN + "Summe;;2.518;;\n",
    "rounded totals": CLEAN + "Total,,2518,,\n",
    "totals with decimal commas": GERMAN + "Summe;;2.517,95;;\n",
    "NA": CLEAN.replace("3,,", "3,NA,").replace("11,\n", "11,NA\n"),
    "spreadsheet error": CLEAN.replace("3,,", "3,#DIV/0!,"),
    "spaces": CLEAN.replace(",", " , "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": HEADER + "\n" + "".join(f"{line},\n" for line in LINES),
    "trailing separator in the header only": CLEAN.replace("\n", ",\n", 1),
    "short totals": CLEAN + "Total,112,2517.95\n",
    "quotes": "\n".join(",".join(f'"{field}"' for field in line.split(",")) for line in CLEAN.splitlines()),
    "separate accent": CLEAN.replace("é", "e\u0301"),
}


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_file(text, name="t.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    return write_file


def parse_column(write_file, fields, separator=","):
    """Return the parsed values of a column with these `fields`."""
    text = f"x{separator}kind\n" + "".join(f'"{field}"{separator}a\n' for field in fields)
    return [row[0] for row in read_source(write_file(text)).fetchall()]


@pytest.mark.parametrize("variant", EXPORT_VARIANTS)
def test_export_variants_give_identical_rows(write_file, variant):
    result = read_source(write_file(EXPORT_VARIANTS[variant]))
    assert (result.columns, result.fetchall()) == (HEADER.split(","), ROWS)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["1,234.5", "12", "(7.25)", "3-", "−2"], [1234.5, 12, -7.25, -3, -2]),
        (["1 234,5", "1\u00a0000", "0,5"], [1234.5, 1000, 0.5]),
        (["1'234.5", "12,34,567"], [1234.5, 1234567]),
        (["$1,200", "-$3.50", "($4)", "$ 5"], [1200, -3.5, -4, 5]),
        (["12,50 €", "1.000,00 €"], [12.5, 1000]),
        (["12%", "7.5 %"], [12, 7.5]),
        (["12 kg", "7.5 kg"], [12, 7.5]),
        (["1e3", "2.5E-1"], [1000, 0.25]),
        (["1.5", "Infinity", "-inf"], [1.5, inf, -inf]),
        (["00123", "12345"], ["00123", "12345"]),
        (["12345678901234567890123", "1"], ["12345678901234567890123", "1"]),
        (["038.9", "250.0", "250.00", "NA"], ["038.9", "250.0", "250.00", None]),
        (["038,9", "250,00"], ["038,9", "250,00"]),
        (["0120", "12E1"], ["0120", "12E1"]),
        (["+4915100007919", "+49 151 234 567"], ["+4915100007919", "+49 151 234 567"]),
        (["+5", "-3", "+1200000000"], [5, -3, 1_200_000_000]),
        (["0", "0.5", "0e0"], [0, 0.5, 0]),
        (["18_25", "26_35"], ["18_25", "26_35"]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["yes", "no", "none", "NA"], ["yes", "no", "none", None]),
        (["none", "?"], ["none", "?"]),
        (["DE", "NA"], ["DE", "NA"]),
        (["31/01/2024", "1/2/24"], [date(2024, 1, 31), date(2024, 2, 1)]),
        (["01/31/2024", "1/2/2024"], [date(2024, 1, 31), date(2024, 1, 2)]),
        (["01.02.2024"], [date(2024, 2, 1)]),
        (["2024/01/31", "2024.02.01"], [date(2024, 1, 31), date(2024, 2, 1)]),
        (["31-Jan-24", "February 1, 2024"], [date(2024, 1, 31), date(2024, 2, 1)]),
        (["1/31/2024 3:04 PM", "2/1/2024"], [datetime(2024, 1, 31, 15, 4), datetime(2024, 2, 1)]),
        (["2024-01-31T10:00:00", "2024-02-01"], [datetime(2024, 1, 31, 10), datetime(2024, 2, 1)]),
        (["9:30", "17:05:01"], [time(9, 30), time(17, 5, 1)]),
    ],
    ids=lambda fields: str(fields[0]),
)
def test_value_formats_are_parsed(write_file, fields, expected):
    assert parse_column(write_file, fields) == expected


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8), st.sampled_from([",.", ".,", " ,", "'."]))
def test_amounts_round_trip_with_any_digit_grouping(tmp_path_factory, cents, separators):
    path = tmp_path_factory.mktemp("amounts") / "t.csv"
    fields = [f"{amount / 100:,.2f}".translate(str.maketrans(",.", separators)) for amount in cents]
    path.write_text("amount;kind\n" + "".join(f"{field};a\n" for field in fields))
    assert [row[0] for row in read_source(str(path)).fetchall()] == [amount / 100 for amount in cents]


def test_each_column_can_be_read_alone(write_file):
    result = read_source(write_file("n,x,day\n1,1.5,2024-01-31\nNA,NA,NA\n,,2024-02-01\n"))
    assert [result.select(name).fetchall()[1] for name in result.columns] == [(None,)] * 3


def test_multiline_field_with_other_line_ending(write_file):
    address = "Flat 2\nHigh St, London\nUK"
    assert read_source(write_file(f'x,address\r\n1,"{address}"\r\n2,b\r\n')).fetchall() == [(1, address), (2, "b")]


def test_other_columns_resolve_ambiguous_format(write_file):
    text = "a;b;c;d\n1.234;0,5;01/02/2024;31/01/2024\n999;2;03/04/2024;01/01/2024\n"
    assert read_source(write_file(text)).fetchall()[0][:3] == (1234, 0.5, date(2024, 2, 1))


@pytest.mark.parametrize(
    ("text", "names", "row_count"),
    [
        ("1,2.5,a\n3,4.5,b\n", ["column0", "column1", "column2"], 2),
        ("colour,size\nred,big\nblue,small\n", ["colour", "size"], 2),
        (",colour,size\nr1,red,big\nr2,blue,small\n", ["column0", "colour", "size"], 2),
        ("country,2019,2020\nDE,1,2\nFR,3,5\n", ["country", "2019", "2020"], 2),
        ("0,1\n0.5,1.5\n2.5,3.5\n", ["0", "1"], 2),
        ("x\n1,5\n2,5\n3\n", ["x"], 3),
        ("a,A,it's\n1,2,3\n", ["a", "A_1", "it's"], 1),
        ('note,x\n"two\nlines, one field",1\nb,2\n', ["note", "x"], 2),
        ("brand,x\nTotal,9\nShell,2\n", ["brand", "x"], 2),
        ("brand,x,y\nBP,1,0\nShell,2,0\nTotal,3,0\n", ["brand", "x", "y"], 2),
        ("account,x\ncash,0.1\nbank,0.2\nloan,-0.3\nTotal,0\n", ["account", "x"], 3),
        ("brand,x,country\nShell,2,NL\nTotal,,FR\n", ["brand", "x", "country"], 2),
        ("a,b\n", ["a", "b"], 0),
    ],
)
def test_header_detection_keeps_all_rows(write_file, text, names, row_count):
    result = read_source(write_file(text))
    assert (result.columns, len(result.fetchall())) == (names, row_count)


@pytest.mark.parametrize(
    ("common", "last", "expected"),
    [
        ("7", "7.5", 7.5),
        ("7", "1,234.5", 1234.5),
        ("7.5", "007", "007"),
        ("", "3", 3),
        ("536365", "C536379", "C536379"),
        ("1/2/2024", "1/31/2024", date(2024, 1, 31)),
        ("1/2/2024", "31/1/2024", date(2024, 1, 31)),
    ],
)
def test_row_outside_sample_affects_inferred_type(write_file, common, last, expected):
    assert parse_column(write_file, [common] * 60_000 + [last])[-1] == expected


@pytest.mark.parametrize("irregular_line", ["\n", "   \n", "9,b\r\n"])
def test_irregular_line_after_probe_keeps_all_rows(write_file, irregular_line):
    body = "".join(f"{i},a\n" for i in range(200_000))
    result = read_source(write_file(f"x,kind\n{body}{irregular_line}{body}")).aggregate("count(*)").fetchall()
    assert result == [(400_000 + ("9" in irregular_line),)]


@pytest.mark.parametrize(
    ("text", "expected_phrases"),
    [
        (CLEAN.replace("52.3", "about 50"), ["'spend'", "'about 50'", "exclude"]),
        (CLEAN.replace("2021-07-19", "soon"), ["'joined'", "'soon'"]),
        ("x,y\n$1,a\n$2,b\n€3,c\n", ["'x'", "€3"]),
        ("x,y\n1/2/2024,a\n3/4/2024,b\n", ["'1/2/2024'", "day or the month"]),
        ("x,y\n04.30,a\n25.12,b\n", ["'04.30'", "numbers or codes", "categorical"]),
        ("x;y\n038,9;a\n250,0;b\n", ["'038,9'", "numbers or codes"]),
        ("x;y\n1.234;a\n999;b\n", ["'1.234'", "thousands"]),
        (CLEAN.replace("1200.5", "1,200.5"), ["line 2,", "1,23,1,200.5", "more fields"]),
        (CLEAN.replace("mobile", '"mobile', 1), ["line 2 ", "quote"]),
        ("id,age\n1,23,a\n2,25,b\n", ["2 names", "3 fields"]),
        ('name,age\n"Lee, A",23,5\n"Roy, B",25,6\n', ["2 names", "3 fields"]),
        ('"kind","age"\n"a",23,5\n"a",25,6\n', ["2 names", "3 fields"]),
        ("size,city\na,big,A\nb,small,B\n", ["2 names", "3 fields"]),
        ("a,b,c\n1,7,3,4,9\n5,2,7,8,1\n", ["3 names", "5 fields"]),
        pytest.param(
            "a,b\n" + "5,7,\n" * 60_000 + "5,7,9\n", ["2 names", "3 fields"], id="a late field without a name"
        ),
        (CLEAN.replace("11,\n", "11\n"), ["line 4,", "fewer fields"]),
        ('Title\n\nx,y,z\n1,"two\nlines",3\n\n4,5\n6,a,7\n8,b,9\n', ["line 7,", "'4,5'", "fewer fields"]),
        ("brand,x,y\nBP,1,2\nTotal,3\nShell,4,5\n", ["line 3,", "fewer fields"]),
        pytest.param("x,y\n" + "1,a\n" * 300_000 + "9\n", ["line 300002,"], id="a short row after the probe"),
        (CLEAN + "Source: the shop\n", ["Source: the shop", "one field"]),
        (CLEAN + "Total,1,2,,\n", ["'Total'", "is not the sum"]),
        ("brand,sales,rating\nBP,900,5\nShell,800,4\nTotal,700,5\n", ["is not the sum"]),
        ("brand,sales,rating\nBP,900,2\nShell,800,3\nTotal,2000,5\n", ["is not the sum"]),
        ("brand,sales,fines\nBP,900,0\nShell,800,0\nTotal,700,0\n", ["is not the sum"]),
        ("brand,founded\nBP,1909-04-14\nTotal,1924-03-28\n", ["no number by which to check"]),
        (CLEAN.encode("cp1252"), ["UTF-8", "encoding := 'cp1252'"]),
        pytest.param(
            (CLEAN.replace("é", "e") * 8_000 + CLEAN).encode("cp1252"), ["UTF-8", "encoding :="], id="after the probe"
        ),
        (CLEAN.encode("utf-16"), ["UTF-8"]),
        ("", ["empty"]),
    ],
)
def test_malformed_or_ambiguous_file_raises_error_with_cause(con, write_file, text, expected_phrases):
    with assert_raises_error("t.csv", *expected_phrases):
        con.execute(f"FROM mixclust.cluster('{write_file(text)}', k := 2)").fetchall()


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ('age,city\n"1",23,A\n"2",25,B\n', {"column0": 1, "age": 23, "city": "A"}),
        ('"mpg"\t"cyl"\r\n"Fiat"\t32.4\t4\r\n"Volvo"\t21.4\t6\r\n', {"column0": "Fiat", "mpg": 32.4, "cyl": 4}),
        ('"size","city"\n"a","big","A"\n"b","small","B"\n', {"column0": "a", "size": "big", "city": "A"}),
        ('"x"\n"1",23\n"2",25\n', {"column0": 1, "x": 23}),
        ('"id","x"\n"1",23,\n"2",25,\n', {"id": 1, "x": 23}),
    ],
)
def test_row_names_do_not_shift_column_names(write_file, text, first):
    assert read_source(write_file(text)).to_arrow_table().to_pylist()[0] == first


def generate_integer_csv(first_line, low, high, row_count=40):
    """Return the line `first_line`, followed by rows of random integers with the same number of fields."""
    label, *fields = first_line.split(",")
    numbers = np.random.default_rng(0).integers(low, high, (row_count, len(fields) + 1)).astype(str)
    return (
        first_line + "\n" + "".join(",".join([row[0] if label.isdigit() else "s", *row[1:]]) + "\n" for row in numbers)
    )


@pytest.mark.parametrize(
    ("header", "low", "high"),
    [
        ("store,1,2,3,4,5,6,7,8,9,10,11,12", 500, 900),
        ("store,1,2,3,4,5,6,7,8,9,10,11,12", 0, 15),
        ("store,01,02,03", 500, 900),
        ("store,2024,2023,2022", 0, 60),
        ("store,2024,2023", 0, 9000),
        ("store,2020,2000,2010", 0, 60),
        ("store,2021,2022,2023,2024", 1900, 2099),
        ("store,36,38,40,42", 0, 30),
        ("store,36,38,40,42,44,46", 0, 100),
        ("400,410,420,430", 0, 100),
        ("0,1,2", 5, 100),
    ],
)
@pytest.mark.parametrize("preamble", ["", "Sales\n\n"])
def test_numeric_header_is_detected(write_file, preamble, header, low, high):
    result = read_source(write_file(preamble + generate_integer_csv(header, low, high)))
    assert (result.columns, len(result.fetchall())) == (header.split(","), 40)


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3\n4,5,6\n7,8,9\n",
        "a,1,2,3\nb,4,5,6\n",
        "a,1,2\nb,3,5\n",
        "2024-01-30,0,1\n2024-01-31,5,7\n",
        generate_integer_csv("s,1,2,3", 0, 6),
        generate_integer_csv("Ann,1950,2010", 1930, 2020),
        generate_integer_csv("Ann,10,30,70", 0, 100),
        generate_integer_csv("Ann,250,110,190", 0, 100),
        generate_integer_csv("1,2,3", 1, 6),
    ],
    ids=lambda text: text.partition("\n")[0],
)
def test_numeric_first_data_row_is_kept(write_file, text):
    result = read_source(write_file(text))
    assert (result.columns[0], len(result.fetchall())) == ("column0", text.count("\n"))


@pytest.mark.parametrize(
    ("first", "high"),
    [
        ("store,1,2,3", 6),
        ("store,5,4,3,2", 6),
        ("0,1", 2),
        ("store,2024", 60),
        ("store,202312,202401", 60),
        ("store,10,25,50,75,90", 9),
    ],
)
def test_ambiguous_first_row_raises_error_unless_header_precedes_it(con, write_file, first, high):
    text = generate_integer_csv(first, 0, high)
    with assert_raises_error("t.csv", "header of numbers"):
        con.execute(f"FROM mixclust.cluster('{write_file(text)}', k := 2)").fetchall()
    header = ",".join(f"x{field}" for field in first.split(","))
    assert len(read_source(write_file(f"{header}\n{text}")).fetchall()) == 41


@pytest.mark.parametrize(
    ("header", "row"), [("product,unit,2019,2020,2021", "p{i},{unit},{i}.5,3,{j}"), (",0,1,2", "{i},{j},2,1")]
)
def test_numeric_header_that_partly_matches_rows_is_detected(write_file, header, row):
    rows = (row.format(i=i, j=i * i % 7, unit="kg" if i % 9 else "unit") for i in range(40))
    result = read_source(write_file("\n".join([header, *rows])))
    assert (result.columns[1:], len(result.fetchall())) == (header.split(",")[1:], 40)


def write_code_file(write_file, codes):
    return write_file("code,x\n" + "".join(f"{codes[i % len(codes)]},{i % 7}\n" for i in range(40)))


@pytest.mark.parametrize(
    "ids",
    [
        ["038.9", "042", "250.0", "250.00"],
        ["0012", "0120", "12E1"],
        ["1.1", "1.10", "2.20"],
        ["+7", "7", "7.0"],
        ["120", "12E1", "5"],
        ["1.02.10", "1.2.10", "3.4.11"],
        [-3, 7, 120],
        [date(2024, 1, 31), date(2024, 2, 1)],
    ],
    ids=str,
)
def test_object_ids_keep_original_text(con, write_file, ids):
    source = f"'{write_code_file(write_file, ids)}', object_id := 'Code'"
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit({source}, k := 2)")
    for call in (f"cluster({source}, k := 2)", f"predict('m', {source})"):
        assert fetch_column(con, f"SELECT code FROM mixclust.{call} ORDER BY code") == ids


@pytest.mark.parametrize("option", ["categorical := ['code'], k := 3", "partition_by := 'code', k := 2"])
@pytest.mark.parametrize(
    ("codes", "sql_type"),
    [(["038.9", "250.0", "250.00"], "VARCHAR"), (["1.10", "2.0", "2.5"], "DOUBLE"), (["1", "2", "10"], "BIGINT")],
)
def test_code_column_scores_equally_from_file_and_table(con, write_file, option, codes, sql_type):
    path = write_code_file(write_file, codes)
    con.execute(f"CREATE TABLE t AS FROM read_csv('{path}', types := {{'code': '{sql_type}'}})")
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('{path}', {option})")
    expected = fetch_records(con, f"FROM mixclust.cluster('t', {option})")
    for source in (path, "t"):
        assert fetch_records(con, f"FROM mixclust.predict('m', '{source}')") == expected


def test_truth_values_with_equal_numbers_stay_distinct(con, write_file):
    path = write_file("section,cluster\n" + "1.1,1\n1.10,2\n" * 5)
    call = "FROM mixclust.evaluate('{}', truth := 'section')"
    assert fetch_records(con, call.format(path)) == fetch_records(
        con, call.format(write_file("section,cluster\n" + "a,1\nb,2\n" * 5, "u.csv"))
    )


@pytest.mark.parametrize("option", ["categorical", "partition_by"])
def test_colliding_categories_raise_error(con, write_file, option):
    path = write_file("code,x\n" + "1.1,1\n2.5,2\n" * 30_000 + "1.10,3\n")
    with assert_raises_error("'code'", "'1.1' and '1.10'", "read_csv"):
        con.execute(f"FROM mixclust.fit('{path}', k := 2, {option} := ['code'])").fetchall()
    assert read_source(path).fetchall()[-1] == (1.1, 3)


@pytest.mark.parametrize("option", ["exclude := ['Spend']", "categorical := ['spend']", "include := ['age']"])
def test_ambiguous_column_is_accepted_if_not_used_as_number(con, write_file, option):
    path = write_file(CLEAN.replace("52.3", "about 50"))
    assert fetch_records(con, f"FROM mixclust.cluster('{path}', k := 2, {option})")[3]["spend"] == "about 50"


def test_predict_raises_error_for_string_in_numeric_column(con, write_file):
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('{write_file(CLEAN)}', k := 2)")
    with assert_raises_error("'spend'", "about 50"):
        con.execute(f"FROM mixclust.predict('m', '{write_file(CLEAN.replace('52.3', 'about 50'))}')").fetchall()


def test_german_export_matches_labels_of_clean_file(con, write_file):
    columns, truth = create_blobs(texts=1)
    clean = "x,y,kind\n" + "".join(f"{x:.2f},{y:.2f},{kind}\n" for x, y, kind in zip(*columns.values(), strict=True))
    german = "\ufeffBericht;;\r\n" + clean.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    result = fetch_labels(con, f"cluster('{write_file(german, 'de.csv')}', k := 3)")
    assert result.tolist() == fetch_labels(con, f"cluster('{write_file(clean)}', k := 3)").tolist()
    assert ari(truth, result) == 1


@pytest.mark.parametrize("name", ["T.CSV", "from shop (2).csv", "it's [1].csv", "a b/t.txt", "t.csv.gz", "~t.csv"])
def test_unusual_file_names_are_read(write_file, name):
    assert read_source(write_file(gzip.compress(GERMAN.encode()) if "gz" in name else GERMAN, name)).fetchall() == ROWS


def test_glob_pattern_requires_matching_structure(con, write_file):
    for year in (2023, 2024):
        write_file(GERMAN, f"year={year}/t.csv")
    assert read_source("*/t.csv").fetchall() == [(*row, year) for year in (2023, 2024) for row in ROWS]
    write_file(CLEAN, "year=2025/t.csv")
    with assert_raises_error("year=2025/t.csv", "differs"):
        con.execute("FROM mixclust.fit('*/t.csv')").fetchall()


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "t.csv"), ("UTF-16", "t.txt"), ("mac_roman", "t.csv.gz")])
def test_encoding_applies_to_each_call_and_is_not_stored(con, write_file, encoding, name):
    content = GERMAN.encode(encoding)
    path = write_file(gzip.compress(content) if "gz" in name else content, f"year=2024/{name}")
    source = f"'{path}', encoding := '{encoding}'"
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit({source}, k := 2)")
    rows = con.execute(f"FROM mixclust.predict('m', {source})").fetchall()
    assert [row[:6] for row in rows] == [(*row, 2024) for row in ROWS]
    assert fetch_records(con, f"FROM mixclust.fit('{write_file(CLEAN, 'year=2024/utf8.csv')}', previous := 'm')")


@pytest.mark.parametrize(
    ("arguments", "expected_phrase"),
    [
        ("'t.csv', encoding := 'ascii'", "'t.csv' is not 'ascii' text"),
        ("'t.csv', encoding := 'ansi-x'", "but it is 'ansi-x'"),
        ("'t.csv', encoding := 'zip'", "but it is 'zip'"),
        ("'absent.csv', encoding := 'cp1252'", "no such file"),
        ("'FROM range(9)', encoding := 'cp1252'", "encoding applies only"),
        ("'t.csv', sheet := 'Q1'", "sheet applies only"),
    ],
)
def test_invalid_file_option_raises_error(con, write_file, arguments, expected_phrase):
    write_file(CLEAN)
    with assert_raises_error(expected_phrase):
        con.execute(f"FROM mixclust.fit({arguments})")


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("Id,Cycle?,Cook?,Area\n,Response,Response,Open-Ended Response", ["Id", "Cycle?", "Cook?", "Area"]),
        ("Id,Uses,,\n,Bike,Oven,Response", ["Id", "Uses - Bike", "Uses - Oven", "column3"]),
        ("Id,Uses,,Area\n,Bike,Oven,", ["Id", "Uses - Bike", "Uses - Oven", "Area"]),
        ("Id,A,B,C\n,Antwort,Antwort,Antwort", ["Id", "A - Antwort", "B - Antwort", "C - Antwort"]),
        ("UserId,Q1,Q2,Q3\nUser ID,Cycle?,Cook?,Area", ["UserId", "Q1", "Q2", "Q3"]),
        ('Id,Q1,Q2,Q3\nKey,Cycle?,Cook?,Area\n"{""ImportId"":""id""}",{},{},{}', ["Id", "Q1", "Q2", "Q3"]),
    ],
)
@pytest.mark.parametrize("preamble", ["", "Survey\n\n"])
def test_survey_header_rows_are_not_data(write_file, preamble, header, names):
    rows = "".join(f"{7000 + i},{'Yes' if i % 2 else 'No'},{'Yes' if i % 3 else 'No'},North\n" for i in range(30))
    result = read_source(write_file(f"{preamble}{header}\n{rows}"))
    assert (result.columns, len(result.fetchall())) == (names, 30)


def test_survey_header_is_detected_if_id_is_not_first(write_file):
    rows = "".join(f"{'Yes' if i % 2 else 'No'},{7000 + i}\n" for i in range(30))
    result = read_source(write_file(f"Cook?,Id\nResponse,\n{rows}"))
    assert (result.columns, len(result.fetchall())) == (["Cook?", "Id"], 30)


@pytest.mark.parametrize("first_row", [",Request,Yes,Ann", ",Response,No,Ann", ",Other,Yes,Ann", "7,Other,Maybe,Ann"])
def test_unusual_first_respondent_is_kept(write_file, first_row):
    rows = "".join(f"{i},{'Request' if i % 2 else 'Response'},{'Yes' if i % 3 else 'No'},N{i}\n" for i in range(30))
    assert len(read_source(write_file(f"id,kind,paid,name\n{first_row}\n{rows}")).fetchall()) == 31


def test_working_directory_adds_no_hive_column(write_file, monkeypatch):
    write_file(CLEAN, "run=1/t.csv")
    monkeypatch.chdir("run=1")
    assert read_source("t.csv").fetchall() == ROWS


def test_schema_is_cached_until_file_changes(con, write_file, monkeypatch):
    calls, infer_schema = [], csv_files.infer_schema
    monkeypatch.setattr(csv_files, "infer_schema", lambda *paths: calls.append(paths) or infer_schema(*paths))
    query = f"SELECT count(*) FROM mixclust.cluster('{write_file(CLEAN)}', k := 2, passes := 1)"
    assert (fetch_column(con, query), fetch_column(con, query), len(calls)) == ([4], [4], 1)
    write_file(GERMAN + "5;1;1,5;2020-01-01;web\n")
    assert (fetch_column(con, query), len(calls)) == ([5], 2)


def find_copy_path(path):
    return Path(re.search(r"read_csv\(\['(.*?)'", csv_files.build_csv_select([path], Options()))[1])


def test_copy_of_an_earlier_version_is_deleted(write_file):
    old_copy, new_copy = (find_copy_path(write_file(CLEAN + comment)) for comment in ("# old\n", "# newer\n"))
    assert (old_copy.exists(), new_copy.exists()) == (False, True)


def test_concurrent_calls_get_a_copy_that_exists(write_file, monkeypatch):
    barrier, read_files = threading.Barrier(2, timeout=60), csv_files._read_files
    monkeypatch.setattr(csv_files, "_read_files", lambda *arguments: (barrier.wait(), read_files(*arguments))[1])
    with ThreadPoolExecutor(2) as executor:
        copies = list(executor.map(find_copy_path, [write_file(CLEAN + "# comment\n")] * 2))
    assert [copy.exists() for copy in copies] == [True, True]


def test_truncated_gzip_file_raises_error_with_cause(con, write_file):
    text = "x,y\n" + "".join(f"{i},{i % 7}\n" for i in range(200_000))
    path = write_file(gzip.compress(text.encode(), 1)[:-500], "t.csv.gz")
    with assert_raises_error("'t.csv.gz' cannot be read"):
        con.execute(f"FROM mixclust.fit('{path}')").fetchall()


def test_no_file_is_opened_without_external_access(con, write_file, monkeypatch):
    monkeypatch.setattr(csv_files, "get_csv_schema", lambda *arguments: pytest.fail("the file was opened"))
    path = write_file(CLEAN)
    con.execute("SET enable_external_access = false")
    with pytest.raises(duckdb.Error, match=r"disabled|does not exist"):
        con.execute(f"FROM mixclust.fit('{path}')").fetchall()
