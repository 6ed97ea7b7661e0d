"""The `description` column of `clusters`."""

import re

import numpy as np
import pytest

from mixclust_db.engine.explain.column_labels import shorten_names
from tests.helpers import create_blobs, fetch_column, fetch_records, load_table


def fit_and_describe(con, options, source="t"):
    con.execute(f"CREATE OR REPLACE TABLE m AS FROM mixclust.fit('{source}', {options})")
    return fetch_column(con, "SELECT description FROM mixclust.clusters('m')")


def repeat_per_cluster(first, second, sizes=(300, 200)):
    return np.repeat([first, second], sizes)


def generate_noise(row_count=500, seed=0):
    return np.random.default_rng(seed).normal(size=row_count)


def test_descriptions_are_distinct_for_every_model_kind(shop, any_model):
    rows = fetch_records(shop, "SELECT partition, description FROM mixclust.clusters('m')")
    assert len({tuple(row.values()) for row in rows}) == len(rows)
    for row in rows:
        assert 10 < len(row["description"]) < 220
        assert not re.search(r"\b(nan|None|below(?! average)|mix|order_id|customer_id)\b|\[\d", row["description"])


def test_description_names_separating_columns_and_omits_noise(con):
    load_table(
        con,
        {
            "spend": repeat_per_cluster(500, 40) + generate_noise(),
            "channel": repeat_per_cluster("mobile", "web"),
            "noise": generate_noise(seed=1),
        },
    )
    first, second = (set(text.split(", ")) for text in fit_and_describe(con, "k := 2"))
    assert first == {"spend above average (mean 500)", "channel always mobile"}
    assert second == {"spend below average (mean 40)", "channel always web"}


@pytest.mark.parametrize(
    ("value", "first_expected", "second_expected"),
    [
        (
            "DATE '2024-03-01' + 100 * late",
            "v earlier than average (mean 2024-03-01)",
            "v later than average (mean 2024-06-09)",
        ),
        (
            "TIME '08:30' + INTERVAL (10 * late) HOUR",
            "v earlier than average (mean 08:30:00)",
            "v later than average (mean 18:30:00)",
        ),
        ("INTERVAL (5 + 295 * late) MINUTE", "v below average (mean 5 minutes)", "v above average (mean 5 hours)"),
        ("1985 + 17 * late", "v always 1985", "v always 2002"),
        ("late = 1", "v always false", "v always true"),
    ],
)
def test_means_are_formatted_in_column_type(con, value, first_expected, second_expected):
    con.execute(f"CREATE TABLE t AS SELECT {value} AS v FROM (SELECT (range >= 60)::INT AS late FROM range(100))")
    assert fit_and_describe(con, "k := 2") == [first_expected, second_expected]


def test_mean_on_opposite_side_from_most_values_is_omitted(con):
    spend = repeat_per_cluster(10, 100) * np.exp(generate_noise() / 10)
    spend[:2] = 1e7
    load_table(
        con, {"spend": spend, "kind": repeat_per_cluster("a", "b"), "region": repeat_per_cluster("north", "south")}
    )
    assert fit_and_describe(con, "k := 2") == ["kind always a", "kind always b"]


def test_mean_dominated_by_extreme_values_is_marked_as_skewed(con):
    spend = repeat_per_cluster(100, 10) * np.exp(generate_noise() / 10)
    spend[:2] = 1e7
    load_table(
        con, {"spend": spend, "kind": repeat_per_cluster("a", "b"), "region": repeat_per_cluster("north", "south")}
    )
    first, second = fit_and_describe(con, "k := 2")
    assert f"above average (mean {spend[:300].mean():,.0f}, skewed by extreme values)" in first
    assert "skewed" not in second


def test_all_null_column_in_cluster_is_described_as_missing(con):
    load_table(
        con,
        {
            "x": repeat_per_cluster(0, 20) + generate_noise(),
            "age": np.ma.masked_where(repeat_per_cluster(False, True), 40 + generate_noise(seed=1)),
        },
    )
    assert "age missing" in fit_and_describe(con, "k := 2")[1]


def test_duplicated_column_is_named_once(con):
    euros = repeat_per_cluster(10, 90) + generate_noise()
    load_table(con, {"euros": euros, "cents": 100 * euros})
    assert [text.count("mean") for text in fit_and_describe(con, "k := 2")] == [1, 1]


@pytest.mark.parametrize(
    "shape", [{"numbers": 1}, {"numbers": 6}, {"numbers": 0, "texts": 5}, {"numbers": 2, "texts": 2}]
)
def test_descriptions_are_distinct_for_similar_clusters(con, shape):
    load_table(con, create_blobs(2_000, **shape)[0])
    texts = fit_and_describe(con, "k := 40, method := 'kmeans'")
    assert len(set(texts)) == len(texts) == 40


def test_vector_is_described_by_element_index(con):
    load_table(
        con,
        {
            "e": list(
                np.column_stack(
                    [
                        generate_noise() / 9,
                        repeat_per_cluster(0, 9) + generate_noise(seed=1),
                        repeat_per_cluster(5, 0) + generate_noise(seed=2),
                    ]
                )
            )
        },
    )
    assert fit_and_describe(con, "k := 2") == [
        "e[2] below average and e[3] above average",
        "e[2] above average and e[3] below average",
    ]


def test_single_cluster_has_fixed_description(con):
    load_table(con, {"x": generate_noise()})
    assert fit_and_describe(con, "k := 1") == ["all rows, in one cluster"]


def test_objects_are_described_by_row_count_and_recency(con):
    con.execute("""
        CREATE TABLE t AS
        SELECT customer, DATE '2024-12-31' - (if(customer < 60, 10, 300) + customer % 5 + 2 * i)::INT AS day
        FROM range(100) AS a(customer), range(if(customer < 60, 26 + 4 * (customer % 3), 2)) AS b(i)
    """)
    regular, lapsed = fit_and_describe(con, "k := 2, object_id := 'customer', as_of := DATE '2024-12-31'")
    assert "number of rows above average (mean 30)" in regular
    assert "time since last day below average (mean 12 days)" in regular
    assert "time since last day above average (mean 302 days)" in lapsed


def test_date_that_is_constant_per_object_has_no_first_or_last(con):
    con.execute("""
        CREATE TABLE t AS
        SELECT customer, DATE '2024-12-31' - (if(customer < 60, 7305, 21915) + customer % 5)::INT AS born
        FROM range(100) AS a(customer), range(3)
    """)
    texts = fit_and_describe(con, "k := 2, object_id := 'customer', as_of := DATE '2024-12-31'")
    assert texts == ["time since born below average (mean 20 years)", "time since born above average (mean 60 years)"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Which of these channels do you use to contact us? Select all that apply. - {}", "channels: {}"),
        ("How would you rate the following parts of your stay? [{}]", "rate: {}"),
        ("Overall, how satisfied are you with the {}", "satisfied: {}"),
        ("q12_preferred_contact_channel_{}", "q12 preferred: {}"),
    ],
)
def test_columns_of_one_question_are_labelled_by_option(template, expected):
    options = ("Email support", "Phone line")
    labels = shorten_names(["age", *map(template.format, options)])
    assert list(labels.values()) == [*map(expected.format, options)]


def test_names_whose_labels_would_be_equal_are_kept():
    question = "Which of these desserts do you usually have? - Other"
    assert shorten_names([question, f"{question} (please specify)"]) == {}


def test_checkbox_is_described_by_its_checked_value(con):
    name = "Which of these desserts do you have? Please select all that apply. - Ice cream"
    load_table(con, {name: ["Ice cream"] * 300 + [None] * 200})
    assert fit_and_describe(con, "k := 2") == [
        "desserts: Ice cream always checked",
        "desserts: Ice cream never checked",
    ]
