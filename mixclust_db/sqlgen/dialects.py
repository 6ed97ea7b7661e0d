"""The SQL dialects that models can be exported to, and the syntax and limits in which they differ."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal

from sqlglot import exp

from mixclust_db.errors import MixclustError, format_suggestion
from mixclust_db.sqlgen.expressions import (
    build_binary,
    build_double,
    build_fragment,
    build_integer,
    find_references,
    is_double_literal,
)

_ASINH = "(SIGN({0}) * LN(ABS({0}) + SQRT(POWER({0}, 2) + 1)))"
# How Spark parses these characters in a string literal depends on spark.sql.parser.escapedStringLiterals (quotes,
# backslashes and escaped control characters) and on spark.sql.variable.substitute (${...}, even inside quotes).
_SPARK_UNSAFE_TEXT = re.compile(r"['\\\x00-\x1f]|\$\{")


@dataclass(frozen=True)
class Dialect:
    """A dialect's templates and limits. In a template, {0}, {1}, ... stand for expressions."""

    name: str
    double: str  # The name of the 64-bit float type.
    # The template that converts each kind of value (see `column_values.get_reader_key`) to a string or to a double,
    # with time in seconds. A kind that is omitted does not exist in the dialect.
    readers: Mapping[str, str]
    now: str  # In seconds since 1970: the later of the time in UTC and the time in the session's time zone.
    element: str  # The element of the list {0} at position {1} from 1, or {2} from 0. NULL beyond its end.
    timestamp: str  # The seconds since 1970 {0} as a timestamp without a time zone.
    # A map with the keys {0} and the values {1} or, where there is no such type, an array of the values {1}.
    integer_map: str
    # How a query passes on the source's columns without naming them, and drops the working columns.
    passthrough_style: Literal["EXCLUDE", "EXCEPT", "row", "lateral"]
    constant_array: str | None = None  # A list of the doubles {0}, where a lookup in it is faster than a CASE.
    # The integer {0} in a form that the optimizer does not inline into a filter. Inlining every step into the next
    # makes a condition on an output millions of operations long. Filters on the source's columns are still pushed down.
    pushdown_barrier: str = "{0}"
    split_marker: str = "{0}"  # The value {0} in a form that makes the engine compile a long select list in parts.
    struct_field: str | None = "{0}.{1}"  # The field {1} of the struct {0}. None where fields are untyped.
    asinh: str = "ASINH({0})"
    max_statement_length: int | None = None  # The vendor's documented limit, in characters.
    max_view_length: int | None = None  # Likewise, for the query of a view.
    # Whether it may parse 1e0 as a decimal of at most 38 digits, so that a double has to be cast from a string.
    quotes_doubles: bool = False
    supports_nested_with: bool = True
    # Where arrays can have any lower bound or several dimensions: the array {0} as doubles, flat and indexed from 1.
    normalized_array: str | None = None
    exact_number: str = "{0}"  # The column {0} as a value that compares with `build_decimal` without rounding.
    decimal_type: str = "DECIMAL({precision}, {scale})"
    max_decimal_precision: int | None = 38  # The vendor's documented limit on digits; None if it is never reached.
    # The vendor's documented limit on the length of a column name, and what it counts.
    max_identifier_length: int | None = None
    identifier_length_unit: Literal["bytes", "characters"] = "characters"

    def render(self, node: exp.Expr) -> str:
        """Return the SQL text of `node`."""
        if self.quotes_doubles:
            node = node.transform(self._quote_double)
        return node.sql(self.name, copy=False)

    def _quote_double(self, node: exp.Expr) -> exp.Expr:
        return build_fragment(f"'{node.name}'::{self.double}") if is_double_literal(node) else node

    def fill_template(self, template: str, *operands: exp.Expr) -> exp.Expr:
        """Return a leaf node for `template` with its fields replaced by `operands`, which keeps their references."""
        return build_fragment(template.format(*map(self.render, operands)), find_references(operands))

    def cast_to_double(self, node: exp.Expr) -> exp.Expr:
        return self.fill_template(f"CAST({{0}} AS {self.double})", node)

    def get_element(self, array: exp.Expr, position: exp.Expr | int) -> exp.Expr:
        """Return the element of `array` at `position`, which counts from 1."""
        if isinstance(position, int):
            return self.fill_template(self.element, array, build_integer(position), build_integer(position - 1))
        return self.fill_template(self.element, array, position, build_binary(exp.Sub, position, build_integer(1)))

    def build_integer_map(self, values: Mapping[int, exp.Expr]) -> exp.Expr:
        """Return a value in which the subscript `[key]` selects each of `values`. An array has 0 for other keys."""
        keys = list(values) if "{0}" in self.integer_map else range(1, max(values) + 1)
        elements = [values.get(key) or build_double(0) for key in keys]
        sql = self.integer_map.format(", ".join(map(str, keys)), ", ".join(map(self.render, elements)))
        return build_fragment(sql, find_references(elements))

    def build_values(self, records: Iterable[Sequence[str]], alias: str, columns: Sequence[str]) -> exp.Expr:
        """Return the constant table `alias`. Each of `records` holds the SQL text of its `columns`."""
        # One node for each row is much faster to render than one for each value, but these dialects rewrite the rows.
        is_rewritten = self.name in ("bigquery", "redshift")
        rows = [tuple(map(build_fragment, record if is_rewritten else [",".join(record)])) for record in records]
        return exp.values(rows, alias=alias, columns=list(columns))

    def build_identifier(self, name: str) -> exp.Expr:
        """Return `name` as a quoted identifier. Raises if the dialect cannot quote it."""
        if "\0" in name or ("${" in name and self.name in ("spark", "databricks")):
            raise MixclustError(f"The name {name[:40]!r} cannot be written in {self.name} SQL; rename it.")
        return exp.to_identifier(name, quoted=True)

    def resolve_output_name(self, name: str) -> str:
        """Return the spelling for the output column `name`. Snowflake stores unquoted names in upper case."""
        return name.upper() if self.name == "snowflake" and re.fullmatch(r"[a-z_][a-z0-9_]*", name) else name

    def resolve_source_name(self, name: str) -> str:
        """Return the spelling of the source column `name`, assuming that it was created unquoted where possible."""
        is_folded = self.name == "snowflake" and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_$]*", name)
        return name.upper() if is_folded else name

    def truncate_identifier(self, name: str) -> str:
        """Return the longest prefix of `name`, in whole characters, that is within `max_identifier_length`."""
        if self.identifier_length_unit == "bytes":
            return name.encode()[: self.max_identifier_length].decode(errors="ignore")
        return name[: self.max_identifier_length]

    def is_within_view_limit(self, query: str) -> bool:
        """Return whether `query` is within `max_view_length`, counted in bytes, which is the stricter unit."""
        return self.max_view_length is None or len(query.encode()) <= self.max_view_length

    def build_decimal(self, value: Decimal) -> exp.Expr | None:
        """Return the finite `value` as a constant of the narrowest decimal type, or None if no such type holds it."""
        digits = format(value, "f")
        integer_part, _, fraction = digits.removeprefix("-").partition(".")
        precision = max(len(integer_part.lstrip("0")) + len(fraction), 1)
        if self.max_decimal_precision and precision > self.max_decimal_precision:
            return None
        return build_fragment(
            f"CAST('{digits}' AS {self.decimal_type.format(precision=precision, scale=len(fraction))})"
        )

    def build_string(self, value: str) -> exp.Expr:
        """Return `value` as a string constant that is parsed the same under every session setting."""
        if "\0" in value:
            raise MixclustError(
                f"The category {value[:40]!r} has a NUL character, which SQL cannot quote; remove it and fit again."
            )
        if self.name in ("spark", "databricks") and _SPARK_UNSAFE_TEXT.search(value):
            return build_fragment(f"CAST(X'{value.encode().hex()}' AS STRING)")
        if self.name == "postgres" and "\\" in value:  # Only E'...' is independent of standard_conforming_strings.
            return build_fragment("E'" + value.replace("\\", "\\\\").replace("'", "''") + "'")
        return exp.Literal.string(value)


def _build_readers(double_type: str, text: str, **overrides: str) -> dict[str, str]:
    """Return `Dialect.readers`: a cast to `double_type` for numbers, `text` for strings, and `overrides`."""
    cast = f"CAST({{0}} AS {double_type})"
    return {"number": cast, "decimal": cast, "text": text, "boolean": text, "integer_text": text, **overrides}


DUCKDB = Dialect(
    name="duckdb",
    double="DOUBLE",
    readers=_build_readers(
        "DOUBLE",
        'CAST({0} AS VARCHAR) COLLATE "binary"',
        **dict.fromkeys(("date", "timestamp", "instant"), "EPOCH({0})"),
        time="EPOCH(CAST({0} AS TIME))",
        interval="(EPOCH({0}) - 453600 * YEAR({0}))",  # The engine's year has 360 days, and EPOCH's 365.25.
    ),
    now="GREATEST(EPOCH(NOW()), EPOCH(CAST(NOW() AS TIMESTAMP)))",
    element="{0}[{1}]",
    struct_field="({0}).{1}",
    timestamp="MAKE_TIMESTAMP(CAST({0} * 1e6 AS BIGINT))",
    integer_map="MAP([{0}], [{1}])",
    passthrough_style="EXCLUDE",
    constant_array="CAST([{0}] AS DOUBLE[])",
    pushdown_barrier="COALESCE({0}, CASE WHEN RANDOM() > 1 THEN 0 END)",
    exact_number="(+{0})",  # Rejects a VARCHAR, which a comparison would round to the scale of the constant.
)

POSTGRES = Dialect(
    name="postgres",
    double="FLOAT8",
    readers=_build_readers(
        "FLOAT8",
        'CAST({0} AS TEXT) COLLATE "C"',
        decimal="CAST(CAST({0} AS NUMERIC) AS FLOAT8)",  # MONEY has no direct cast to FLOAT8.
        **dict.fromkeys(("date", "timestamp", "instant"), "DATE_PART('epoch', {0})"),
        time="DATE_PART('epoch', CAST({0} AS TIME))",
        interval="(DATE_PART('epoch', {0}) - 453600 * DATE_PART('year', {0}))",
    ),
    now="GREATEST(DATE_PART('epoch', NOW()), DATE_PART('epoch', LOCALTIMESTAMP))",
    element="({0})[{1}]",
    struct_field="({0}).{1}",
    timestamp="(TO_TIMESTAMP({0}) AT TIME ZONE 'UTC')",
    integer_map="CAST(ARRAY[{1}] AS FLOAT8[])",
    passthrough_style="row",
    constant_array="CAST(ARRAY[{0}] AS FLOAT8[])",
    pushdown_barrier="COALESCE({0}, CASE WHEN CLOCK_TIMESTAMP() IS NULL THEN 0 END)",
    # A slice is indexed from 1. Flattening with UNNEST needs a correlated subquery, which rules out parallel workers.
    normalized_array=(
        "CASE WHEN ARRAY_NDIMS({0}) > 1 "
        "THEN CAST(STRING_TO_ARRAY(ARRAY_TO_STRING(CAST({0} AS FLOAT8[]), ',', ''), ',', '') AS FLOAT8[]) "
        "ELSE (CAST({0} AS FLOAT8[]))[:] END"
    ),
    exact_number="CAST({0} AS NUMERIC)",
    decimal_type="NUMERIC",
    max_decimal_precision=None,
    max_identifier_length=63,
    identifier_length_unit="bytes",
)

# Seconds since 1970 in Spark. A bare TIMESTAMP would follow spark.sql.timestampType. A cast between the two timestamp
# types would follow the session time zone, so TYPEOF, which is folded at planning time, selects the form that has none.
_SPARK_LTZ_SECONDS = "UNIX_MICROS(CAST({0} AS TIMESTAMP_LTZ)) / 1e6"
# TIMESTAMPDIFF converts through the session time zone, which shifts a time inside a daylight saving gap.
_SPARK_NTZ_SECONDS = (
    "((UNIX_DATE(CAST({ntz} AS DATE)) * 1440L + HOUR({ntz}) * 60 + MINUTE({ntz})) * 60000000L"
    " + CAST(DATE_PART('SECOND', {ntz}) * 1000000 AS BIGINT)) / 1e6"
).format(ntz="CAST({0} AS TIMESTAMP_NTZ)")
_SPARK_DATE_SECONDS = "UNIX_DATE(CAST({0} AS DATE)) * 86400e0"
_SPARK_SECONDS = (  # Append the expression for any other type, such as a string, and END.
    f"CASE TYPEOF({{0}}) WHEN 'date' THEN {_SPARK_DATE_SECONDS} WHEN 'timestamp' THEN {_SPARK_LTZ_SECONDS}"
)

SPARK = Dialect(
    name="spark",
    double="DOUBLE",
    readers=_build_readers(
        "DOUBLE",
        "CAST({0} AS STRING)",
        integer_text="TRY_CAST({0} AS STRING)",  # Outside ANSI mode, CAST writes a decimal zero as 0E-10.
        **dict.fromkeys(("date", "timestamp"), f"{_SPARK_SECONDS} ELSE {_SPARK_NTZ_SECONDS} END"),
        instant=f"{_SPARK_SECONDS} WHEN 'timestamp_ntz' THEN {_SPARK_NTZ_SECONDS} ELSE {_SPARK_LTZ_SECONDS} END",
        interval="CAST(CAST(CAST({0} AS INTERVAL SECOND) AS DECIMAL(38, 6)) AS DOUBLE)",
    ),
    now="(UNIX_MICROS(GREATEST(NOW(), FROM_UTC_TIMESTAMP(NOW(), CURRENT_TIMEZONE()))) / 1e6)",
    element="GET({0}, {2})",
    timestamp="(CAST('1970-01-01' AS TIMESTAMP_NTZ) + MAKE_DT_INTERVAL(0, 0, 0, CAST({0} AS DECIMAL(18, 6))))",
    integer_map="MAP_FROM_ARRAYS(ARRAY({0}), ARRAY({1}))",
    passthrough_style="EXCEPT",
    constant_array="ARRAY({0})",
    pushdown_barrier="EXPLODE(ARRAY({0}))",
    # Spark generates one Java method for a whole stage, and the JVM does not JIT-compile one of over 8,000 bytes.
    # A step that calls a higher-order function is excluded from that stage, and gets many small methods.
    split_marker="COALESCE({0}, ZIP_WITH(ARRAY(0), ARRAY(0), (a, b) -> NULL)[0])",
    asinh=_ASINH,  # Spark's ASINH loses precision for large negative numbers.
)
DATABRICKS = replace(SPARK, name="databricks", max_identifier_length=255)

SNOWFLAKE = Dialect(
    name="snowflake",
    double="DOUBLE",
    readers=_build_readers(
        "DOUBLE",
        "CAST({0} AS VARCHAR)",
        **dict.fromkeys(
            ("date", "timestamp"), "(DATE_PART(EPOCH_MICROSECOND, CAST({0} AS TIMESTAMP_NTZ))::DOUBLE / 1e6)"
        ),
        instant="(DATE_PART(EPOCH_MICROSECOND, {0})::DOUBLE / 1e6)",
        time="(DATEDIFF(MICROSECOND, '00:00:00'::TIME, {0})::DOUBLE / 1e6)",
    ),
    now="DATE_PART(EPOCH_SECOND, GREATEST(SYSDATE(), CURRENT_TIMESTAMP()::TIMESTAMP_NTZ))",
    element="GET(CAST({0} AS ARRAY), {2})",
    struct_field=None,
    timestamp="TO_TIMESTAMP_NTZ(CAST({0} * 1e6 AS BIGINT), 6)",
    integer_map="ARRAY_CONSTRUCT(0, {1})",
    passthrough_style="EXCLUDE",
    max_view_length=95_000,
    quotes_doubles=True,
    max_identifier_length=255,
)

BIGQUERY = Dialect(
    name="bigquery",
    double="FLOAT64",
    readers=_build_readers(
        "FLOAT64",
        "CAST({0} AS STRING)",
        # A plain cast to TIMESTAMP would follow the project's time zone.
        **dict.fromkeys(("date", "timestamp"), "(UNIX_MICROS(TIMESTAMP(CAST({0} AS DATETIME), 'UTC')) / 1e6)"),
        instant="(UNIX_MICROS(CAST({0} AS TIMESTAMP)) / 1e6)",
        time="(TIME_DIFF({0}, TIME '00:00:00', MICROSECOND) / 1e6)",
    ),
    now="UNIX_SECONDS(GREATEST(CURRENT_TIMESTAMP(), TIMESTAMP(CURRENT_DATETIME(), 'UTC')))",
    element="{0}[SAFE_ORDINAL({1})]",
    timestamp="DATETIME(TIMESTAMP_MICROS(CAST({0} * 1e6 AS INT64)), 'UTC')",
    integer_map="[0, {1}]",
    passthrough_style="EXCEPT",
    max_statement_length=1_024_000,
    max_view_length=256_000,
    decimal_type="BIGNUMERIC",
    max_identifier_length=300,
)

_REDSHIFT_SECONDS = "(CAST(DATEDIFF(MICROSECOND, CAST('1970-01-01' AS TIMESTAMP), {}) AS FLOAT8) / 1e6)"
REDSHIFT = Dialect(
    name="redshift",
    double="FLOAT8",
    readers=_build_readers(
        "FLOAT8",
        "CAST({0} AS VARCHAR(MAX))",
        boolean="CASE WHEN {0} THEN 'true' WHEN NOT {0} THEN 'false' END",
        **dict.fromkeys(("date", "timestamp"), _REDSHIFT_SECONDS.format("CAST({0} AS TIMESTAMP)")),
        instant=_REDSHIFT_SECONDS.format("{0} AT TIME ZONE 'UTC'"),
        time="(CAST(DATEDIFF(MICROSECOND, CAST('00:00:00' AS TIME), CAST({0} AS TIME)) AS FLOAT8) / 1e6)",
    ),
    now=_REDSHIFT_SECONDS.format("GREATEST(GETDATE(), CAST(GETDATE() AS TIMESTAMPTZ) AT TIME ZONE 'UTC')"),
    element="{0}[{2}]",
    struct_field=None,
    timestamp="(CAST('1970-01-01' AS TIMESTAMP) + {0} * INTERVAL '1 second')",
    integer_map="ARRAY(0, {1})",
    passthrough_style="EXCLUDE",
    asinh=_ASINH,
    max_statement_length=16_000_000,
    quotes_doubles=True,
    supports_nested_with=False,
    max_identifier_length=127,
    identifier_length_unit="bytes",
)

TRINO = Dialect(
    name="trino",
    double="DOUBLE",
    readers=_build_readers(
        "DOUBLE",
        "CAST({0} AS VARCHAR)",
        **dict.fromkeys(("date", "timestamp"), "TO_UNIXTIME(WITH_TIMEZONE(CAST({0} AS TIMESTAMP(6)), 'UTC'))"),
        instant="TO_UNIXTIME({0})",
        time="(DATE_DIFF('millisecond', TIME '00:00:00', CAST({0} AS TIME)) / 1e3)",
        interval="(TO_MILLISECONDS({0}) / 1e3)",
    ),
    now="TO_UNIXTIME(GREATEST(NOW(), WITH_TIMEZONE(LOCALTIMESTAMP, 'UTC')))",
    element="ELEMENT_AT({0}, {1})",
    timestamp="CAST(FROM_UNIXTIME({0}, 'UTC') AS TIMESTAMP(6))",
    integer_map="MAP(ARRAY[{0}], ARRAY[{1}])",
    passthrough_style="lateral",
    # A long CASE exceeds the size limit of a Java method, and ARRAY[...] takes at most 254 elements.
    constant_array="CAST(JSON_PARSE('[{0}]') AS ARRAY(DOUBLE))",
    asinh=_ASINH,
)

DIALECTS = {
    dialect.name: dialect for dialect in (DUCKDB, POSTGRES, SPARK, DATABRICKS, SNOWFLAKE, BIGQUERY, REDSHIFT, TRINO)
}


def get_dialect(name: str) -> Dialect:
    """Return the dialect `name`. Raises if there is none."""
    if name not in DIALECTS:
        raise MixclustError(f"There is no dialect '{name}'. {format_suggestion(name, DIALECTS, 'dialects')}")
    return DIALECTS[name]
