"""Make exported SQL raise an error where a category's type has changed to one that it would compare wrongly.

A query that is generated without the source's schema compares a category as its fitted type requires. For most other
types that gives the same result or a database error. The remaining ones would silently match nothing.
"""

from collections.abc import Collection
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from sqlglot import exp

from mixclust_db.encoders.base import MAX_SHOWN_TYPE_LENGTH, SourceColumn, create_type_change_error
from mixclust_db.encoders.category_types import (
    NUMBER_TYPES,
    CategoryType,
    are_comparable,
    find_unrepresentable_code,
    get_category_type,
    is_date_text,
    is_number_text,
)
from mixclust_db.engine.schema import Column
from mixclust_db.sqlgen.dialects import Dialect

_MAX_PLAIN_FLOAT = 1e6  # From here PostgreSQL writes a REAL with an exponent, and rounds it in a cast to NUMERIC.
_PLAIN_DOUBLE_RANGE = (Decimal("0.001"), 10**6)  # No database writes a float of this magnitude with an exponent.


class _TypeGuard(NamedTuple):
    """How a dialect tests the type of the column {0} while the query runs."""

    type_name: str
    raise_error: str  # A boolean that raises an error with the message {1}, followed by the column's type.
    max_plain_double: float  # From this magnitude a DOUBLE is written with an exponent.
    type_names: dict[CategoryType, tuple[str, ...]]
    unsupported_types: tuple[CategoryType, ...] = ()  # `type_name` is itself an error for a column of these.


_SPARK_GUARD = _TypeGuard(
    "SPLIT_PART(TYPEOF({0}), '(', 1)",
    "CAST(RAISE_ERROR({1} || TYPEOF({0})) AS BOOLEAN)",
    1e7,
    {
        "text": ("string",),
        "integer": ("tinyint", "smallint", "int", "bigint"),
        "timestamp": ("timestamp_ntz",),
        "instant": ("timestamp",),
        **{name: (name,) for name in ("boolean", "decimal", "float", "double", "date")},
    },
)
# Without a function that raises an error, a cast of the message fails. The column keeps it from being evaluated early.
_ROW_MESSAGE = "CASE WHEN {0} IS NOT NULL THEN {1} || {type_name} END"
_SNOWFLAKE_TYPE = "REGEXP_SUBSTR(REGEXP_REPLACE(SYSTEM$TYPEOF({0}), '^NUMBER[(][0-9]+,0[)]', 'INTEGER'), '^[A-Z_]+')"
# The guards of Snowflake, BigQuery, Redshift and Trino follow their manuals, and have not been run. Each assumes that
# any DOUBLE may be written with an exponent.
_TYPE_GUARDS = {
    "duckdb": _TypeGuard(
        "SPLIT_PART(TYPEOF({0}), '(', 1)",
        "ERROR({1} || TYPEOF({0}))",
        1e16,
        {
            "text": ("VARCHAR",),
            "integer": tuple(
                sign + size for sign in ("", "U") for size in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT")
            ),
            "timestamp": ("TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS"),
            "instant": ("TIMESTAMP WITH TIME ZONE",),
            **{name: (name.upper(),) for name in ("boolean", "decimal", "float", "double", "date")},
        },
    ),
    "postgres": _TypeGuard(
        "PG_TYPEOF({0})",
        "CAST({1} || CAST(PG_TYPEOF({0}) AS TEXT) AS BOOLEAN)",  # The failing cast shows the message.
        1e15,
        {
            "text": ("text", "varchar"),
            "boolean": ("bool",),
            "integer": ("int2", "int4", "int8"),
            "decimal": ("numeric",),
            "float": ("float4",),
            "double": ("float8",),
            "date": ("date",),
            "timestamp": ("timestamp",),
            "instant": ("timestamptz",),
        },
    ),
    "spark": _SPARK_GUARD,
    "databricks": _SPARK_GUARD,
    "snowflake": _TypeGuard(
        _SNOWFLAKE_TYPE,
        f"CAST({_ROW_MESSAGE} AS BOOLEAN)",
        0,
        {
            "text": ("VARCHAR",),
            "decimal": ("NUMBER",),
            "double": ("FLOAT",),
            "timestamp": ("TIMESTAMP_NTZ",),
            "instant": ("TIMESTAMP_LTZ", "TIMESTAMP_TZ"),
            **{name: (name.upper(),) for name in ("boolean", "integer", "date")},
        },
    ),
    "bigquery": _TypeGuard(
        "TYPEOF({0})",
        "ERROR({1} || {type_name})",
        0,
        {
            "text": ("STRING",),
            "boolean": ("BOOL",),
            "integer": ("INT64",),
            "decimal": ("NUMERIC", "BIGNUMERIC"),
            "double": ("FLOAT64",),
            "date": ("DATE",),
            "timestamp": ("DATETIME",),
            "instant": ("TIMESTAMP",),
        },
    ),
    # Redshift has no function for a column's type. SUPER tells strings, booleans and numbers apart, and rejects dates.
    "redshift": _TypeGuard(
        "JSON_TYPEOF(CAST({0} AS SUPER))",
        f"CAST({_ROW_MESSAGE} AS INTEGER) = 0",
        0,
        {"text": ("string",), "boolean": ("boolean",), **dict.fromkeys(NUMBER_TYPES, ("number",))},
        ("date", "timestamp", "instant", "time"),
    ),
    "trino": _TypeGuard(
        "REGEXP_REPLACE(TYPEOF({0}), '[(].*[)]', '')",
        f"CAST({_ROW_MESSAGE} AS BOOLEAN)",
        0,
        {
            "text": ("varchar", "char"),
            "integer": ("tinyint", "smallint", "integer", "bigint"),
            "float": ("real",),
            "instant": ("timestamp with time zone",),
            **{name: (name,) for name in ("boolean", "decimal", "double", "date", "timestamp")},
        },
    ),
}


def guard_category_type(
    dialect: Dialect, column: Column, categories: Collection[str] | None, source: exp.Expr, category: exp.Expr
) -> exp.Expr:
    """Return the expression `category`, which raises an error if the type of `source` cannot match `categories`.

    If `categories` is None, only the fitted family of types is accepted.
    """
    guard, fitted_type = _TYPE_GUARDS[dialect.name], get_category_type(column.sql_type)
    if fitted_type in guard.unsupported_types:
        return category
    # Some dialects have one name for several types. Snowflake and BigQuery hold a FLOAT as a double.
    own_names = guard.type_names.get(fitted_type, guard.type_names["double"] if fitted_type == "float" else ())
    rejected_names = {
        name: None
        for source_type, names in guard.type_names.items()
        if source_type != fitted_type
        if categories is None or _is_misread(categories, fitted_type, source_type, guard.max_plain_double)
        for name in names
        if name not in own_names
    }
    literals = [f"CAST('{name}' AS REGTYPE)" if dialect.name == "postgres" else f"'{name}'" for name in rejected_names]
    if not literals:
        return category
    fitted_name = column.sql_type[:MAX_SHOWN_TYPE_LENGTH]
    message = f"mixclust: The column '{column.name}' was {fitted_name} in the fit; cast it to that type, from "
    is_misread = f"{guard.type_name} IN ({', '.join(literals)}) AND {{0}} IS NOT NULL"
    raise_error = guard.raise_error.replace("{type_name}", guard.type_name)
    template = f"CASE WHEN CASE WHEN {is_misread} THEN {raise_error} ELSE TRUE END THEN {{2}} END"
    return dialect.fill_template(template, source, dialect.build_string(message), category)


def check_float_codes(column: Column, categories: Collection[str], source: SourceColumn) -> None:
    """Raise if `source` is known to have a type in which SQL cannot find the FLOAT or DOUBLE `categories` of a fit."""
    fitted_type, source_type = get_category_type(column.sql_type), get_category_type(source.sql_type)
    if fitted_type not in ("float", "double") or source_type == fitted_type:
        return
    numbers = [Decimal(category) for category in categories if is_number_text(category)]
    min_magnitude, max_magnitude = _PLAIN_DOUBLE_RANGE
    has_exponent = source_type == "text" and any(x and not min_magnitude <= abs(x) < max_magnitude for x in numbers)
    if has_exponent or (fitted_type == "float" and source_type != "text" and _has_inexact_float(numbers)):
        raise create_type_change_error(column, source)


def _has_inexact_float(numbers: Collection[Decimal]) -> bool:
    """Return whether a FLOAT cannot hold one of `numbers`, as it cannot hold 0.1."""
    with np.errstate(over="ignore"):
        return any(Decimal(float(np.float32(number))) != number for number in numbers)


def _is_misread(
    categories: Collection[str], fitted_type: CategoryType, source_type: CategoryType, max_plain_double: float
) -> bool:
    """Return whether the SQL for `fitted_type` misses one of `categories` in a column of `source_type`."""
    if not are_comparable(fitted_type, source_type):
        return True
    if find_unrepresentable_code(categories, fitted_type, source_type) is not None:
        return True
    numbers = [Decimal(category) for category in categories if is_number_text(category)]
    max_magnitude = max(map(abs, numbers), default=0)
    if fitted_type == "text":  # Each database writes these types in its own way.
        if source_type in ("timestamp", "instant"):
            return any(map(is_date_text, categories))
        return source_type in ("decimal", "float", "double") and bool(numbers)
    if fitted_type not in NUMBER_TYPES:
        return False
    if "float" in (fitted_type, source_type):
        is_rounded = fitted_type != "float" and max_magnitude >= _MAX_PLAIN_FLOAT
        return is_rounded or _has_inexact_float(numbers)
    if fitted_type == "integer":  # It is compared as text.
        return source_type == "boolean" or (source_type == "double" and max_magnitude >= max_plain_double)
    return False
