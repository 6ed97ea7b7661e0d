"""`SelectBuilder` computes exactly the working columns that its outputs reference."""

import duckdb
import pytest

from mixclust_db.sqlgen.dialects import DIALECTS, DUCKDB
from mixclust_db.sqlgen.expressions import build_double, build_fragment
from mixclust_db.sqlgen.select_builder import SelectBuilder


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_working_column_name_in_a_string_is_not_a_reference(dialect):
    builder = SelectBuilder(dialect, max_width=4)
    builder.add_feature_column("unused", build_double(123))
    used = builder.add_feature_column("used", build_double(456))
    output = dialect.fill_template("CONCAT({0}, {1})", used, dialect.build_string("_mixclust_unused"))
    sql = builder.render_query("t", {"result": output}, None)
    assert "456" in sql and "123" not in sql


def test_feature_column_is_computed_after_those_that_it_references():
    builder = SelectBuilder(DUCKDB, max_width=4)
    first = builder.add_feature_column("first", build_fragment("x + 1"))
    second = builder.add_feature_column("second", DUCKDB.fill_template("{0} * 10", first))
    third = builder.add_feature_column("third", DUCKDB.fill_template("{0} + {1}", first, second))
    sql = builder.render_query("(SELECT 2 AS x)", {"result": third}, None)
    assert sql.count("SELECT\n") == 5  # Three steps, the outputs, and the final select.
    with duckdb.connect() as connection:
        assert connection.sql(sql).fetchall() == [(2, 33)]
