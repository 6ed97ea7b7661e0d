"""Which columns are inferred to be flags, one-hot groups, codes, ordinal scales or numbers with sentinels."""

import numpy as np
import pyarrow as pa
import pytest

from mixclust_db.encoders.registry import get_encoder
from mixclust_db.io.schema import SourceSchema
from mixclust_db.operations.fit import infer_fit_schema
from mixclust_db.options import Options

ROW_COUNT = 600
RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.normal(size=ROW_COUNT)
COUNTS = RANDOM.poisson(3, ROW_COUNT)
LEVELS = RANDOM.integers(3, size=ROW_COUNT)
SQL_TYPES = {"int64": "BIGINT", "double": "DOUBLE", "float": "FLOAT", "string": "VARCHAR", "bool": "BOOLEAN"}


def infer_columns(columns, **options):
    """Return the used feature columns by name, which must be the same for the reversed rows."""
    table = pa.table(columns)
    schema = SourceSchema((field.name, SQL_TYPES.get(str(field.type), "DATE")) for field in table.schema)
    forward, backward = (
        infer_fit_schema(Options(**options), schema, rows.to_struct_array().chunks) for rows in (table, table[::-1])
    )
    assert forward == backward
    return {column.name: column for column in forward.columns if column.role != "ignored"}


def infer_encoder(values, name="x", **options):
    return get_encoder(infer_columns({name: values}, **options)[name])


def repeat_values(*values):
    return [values[index % len(values)] for index in range(ROW_COUNT)]


def insert_value(values, value, step=20):
    return np.where(np.arange(ROW_COUNT) % step == 0, value, values)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (repeat_values(0.0, 1.0, np.nan), ("0", "1")),
        (repeat_values("No", "Yes", "Yes", "yes ", ""), ("No", "Yes")),
        (repeat_values(2, 1), ("1", "2")),
        (repeat_values(2, 1, 99), ("1", "2")),
        (repeat_values("Pumpkin pie", None, ""), ("(blank)", "Pumpkin pie")),
        (repeat_values(True, None), ("(blank)", "true")),
        (repeat_values(1, None), ("(blank)", "1")),
    ],
)
def test_flags_keep_their_spelling(values, labels):
    assert infer_encoder(values).labels == labels


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (repeat_values("F", "M"), "categorical"),
        (repeat_values("yes", "no", "unknown"), "categorical"),
        (repeat_values("no", None), "categorical"),
        (["ann@example.com", *[None] * 599], "categorical"),
        ([81_250, *[0] * 599], "numeric"),
        (repeat_values(0, None), "numeric"),
        (repeat_values(-999, None), "numeric"),
        ([*repeat_values(0, 1)[1:], 2], "numeric"),
        (repeat_values(0.3, 0.1 + 0.2), "numeric"),
    ],
)
def test_other_columns_are_not_flags(values, expected):
    assert infer_encoder(values).name == expected


def test_checkbox_does_not_repeat_its_name():
    encoder = infer_encoder(repeat_values("Cookies", None), "Desserts - Cookies")
    assert encoder.labels == ("unchecked", "checked")
    assert encoder.decode_states(pa.array([None, "COOKIES", "yes"])).tolist() == [0, 1, 1]


def test_summed_and_declared_flags_stay_numeric():
    assert infer_encoder(repeat_values(0, 1), totals=("x",)).name == "numeric"
    assert infer_encoder(repeat_values(0, 1), encoders={"x": "numeric"}).name == "numeric"


@pytest.mark.parametrize(
    ("levels", "name", "expected"),
    [
        ({"job_blue_collar": 0, "job_admin": 1, "job_blue_sky": 2}, "job", ("blue_collar", "admin", "blue_sky")),
        ({"planPlus": 1, "planMax": 2, "planUnused": 3}, "plan", ("Plus", "Max", "Unused")),
        ({"is_red": 0, "is_green": 1, "is_blue": 2}, "red/green/blue", ("red", "green", "blue")),
        ({"a": 0, "b": 1, "c": 2}, "a/b/c", ("a", "b", "c")),
        ({"x_1": 0, "x_2": 1, "x_3": 2}, "x*", ("1", "2", "3")),
    ],
)
def test_one_hot_columns_become_one_feature(levels, name, expected):
    flags = {column: (level == LEVELS).astype(int) for column, level in levels.items()}
    columns = infer_columns({"x": NORMAL, "is_active": NORMAL > 0, **flags})
    assert columns.keys() == {"x", "is_active", name}
    assert columns[name].encoder.levels == expected


def test_overlapping_or_rare_flags_stay_separate():
    rows = np.arange(ROW_COUNT)
    flags = {"buys_a": LEVELS < 2, "buys_b": LEVELS > 0, "rare_a": rows < 9, "rare_b": rows > 590}
    assert infer_columns(flags).keys() == flags.keys()


@pytest.mark.parametrize(
    "name",
    ["store_id", "StoreID", "customerid", "id_store", "account_number", "Acct No", "zip", "ship_to_zip", "PostalCode",
     "product_code", "sku", "order_number", "invoice", "payment_type", "region"],
)  # fmt: skip
def test_codes_are_categories(name):
    assert infer_encoder(10_000.0 + 7 * COUNTS, name).name == "categorical"


@pytest.mark.parametrize(
    "name",
    ["number_of_orders", "no_of_items", "num_children", "paid", "valid", "lines_of_code", "phone_calls", "mobile",
     "order_number", "num_store", "spend_per_zip", "store", "n_category", "number"],
)  # fmt: skip
def test_counts_are_not_codes(name):
    assert infer_encoder(COUNTS, name).name == "numeric"


def test_codes_need_matching_values():
    assert infer_encoder(5_550_000_000 + COUNTS, "mobile").name == "categorical"
    assert infer_encoder(NORMAL, "store_id").name == "numeric"
    assert infer_encoder(1_700_000_000 + 977 * np.arange(ROW_COUNT), "created").name == "numeric"


@pytest.mark.parametrize(
    "levels",
    [
        ("Low", "Medium", "High", "Very_High"),
        ("Strongly disagree", "Disagree", "Neither agree nor disagree", "Agree", "Strongly agree"),
        ("Very unfavorably", "Neither favorably nor unfavorably (neutral)", "Somewhat favorably"),
        ("never", "rarely", "sometimes", "often", "always"),
        ("S", "M", "L", "XL"),
        ("Under 18", "18-29", "30 - 44", "45 to 60", "> 60"),
        ("$0 - $24,999", "$25,000 - $49,999", "$50,000 - $99,999", "$100,000 and up"),
        ("< 10k", "10-20k", "20k-50k", "50k+"),
        ("less than 1 year", "1-3 years", "4+ years"),
        ("0", "1", "2", "3+"),
        ("[0-10)", "[10-20)", "(20, 30]"),
    ],
)
def test_scales_are_ordered(levels):
    assert infer_encoder(repeat_values(*sorted(levels), "Prefer not to answer", None)).levels == levels


@pytest.mark.parametrize(
    "values",
    [
        ("low", "high"),
        ("low", "medium", "high", "custom"),
        ("S", "M", "D"),
        ("1-0", "2-1", "0-3"),
        ("2019-20", "2020-21", "2021-22"),
        ("10-20", "15-25", "20-30"),
        ("1-2 years", "3-6 months", "7-9 months"),
        ("100-120", "300-340", "500-610"),
        ("1", "2", "3"),
    ],
)
def test_other_strings_are_not_scales(values):
    assert infer_encoder(repeat_values(*values)).name == "categorical"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (insert_value(NORMAL, -999), (-999,)),
        (insert_value(NORMAL, -999.9).astype(np.float32), (-999.9,)),
        (insert_value(insert_value(COUNTS, 99), 98, step=31), (98, 99)),
        (insert_value(np.exp(10 + NORMAL), -999), (-999,)),
        (insert_value(20 + np.arange(ROW_COUNT) % 60, -1), (-1,)),
        (np.where(np.arange(ROW_COUNT) < 30, COUNTS, 999), (999,)),
    ],
)
def test_distant_repeated_placeholders_are_sentinels(values, expected):
    assert infer_encoder(values).sentinels == expected


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(insert_value(1000 + NORMAL, 0), id="mass at zero"),
        pytest.param(insert_value(NORMAL, 5000), id="distant constant"),
        pytest.param(insert_value(COUNTS, 996 + COUNTS, step=5), id="distant cluster"),
        pytest.param(insert_value(NORMAL, -999, step=ROW_COUNT), id="one row"),
        pytest.param(insert_value(np.arange(ROW_COUNT), 99), id="within the range"),
        pytest.param(repeat_values(9.99, 29, 49, 999), id="price points"),
        pytest.param(insert_value(np.minimum(np.exp(5 + 2 * NORMAL), 40_000), 99_999), id="upper limit"),
        pytest.param(LEVELS - 1, id="sign"),
    ],
)
def test_real_values_are_not_sentinels(values):
    assert infer_encoder(values).name == "numeric"


@pytest.mark.parametrize(("date", "expected"), [("1900-01-01", True), ("9999-12-31", True), ("1970-01-01", False)])
def test_placeholder_birth_dates_are_sentinels(date, expected):
    dates = np.datetime64("1940-01-01") + 40 * np.arange(ROW_COUNT)
    assert (infer_encoder(insert_value(dates, np.datetime64(date))).name == "date_sentinel") == expected


def test_postcode_with_small_values_is_categorical(con):
    con.execute("CREATE TABLE m AS FROM mixclust.fit('SELECT 11 + i % 5 AS postcode FROM range(50) r(i)', k := 2)")
    assert con.execute("SELECT role FROM mixclust.features('m')").fetchall() == [("categorical",)]
