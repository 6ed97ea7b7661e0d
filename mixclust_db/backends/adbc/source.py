"""The source table or query of a call: its schema, in DuckDB's type names, and the SQL that selects its columns."""

from collections.abc import Container, Sequence

import duckdb
import pyarrow as pa

from mixclust_db.backends.adbc.session import Session
from mixclust_db.encoders.base import SourceColumn
from mixclust_db.encoders.categorical import CategoricalEncoder
from mixclust_db.io.schema import SourceSchema, check_distinct_names
from mixclust_db.sqlgen.column_values import build_column_reference, get_reader_key, is_within, read_array, read_column
from mixclust_db.sqlgen.select_builder import SOURCE
from mixclust_db.sqlgen.sources import is_query, parse_relation

_POSTGRES_TYPES = {
    "int2": "SMALLINT",
    "int4": "INTEGER",
    "int8": "BIGINT",
    "float4": "FLOAT",
    "float8": "DOUBLE",
    "numeric": "DECIMAL",
    "money": "DECIMAL(19,2)",
    "bool": "BOOLEAN",
    "timestamptz": "TIMESTAMP WITH TIME ZONE",
    "timetz": "TIME WITH TIME ZONE",
    **dict.fromkeys(("_int2", "_int4", "_int8"), "BIGINT[]"),
    **dict.fromkeys(("_float4", "_float8", "_numeric"), "DOUBLE[]"),
    **dict.fromkeys(("_text", "_varchar"), "VARCHAR[]"),
    **{name: name.upper() for name in ("date", "time", "timestamp", "interval", "uuid")},
}
_POSTGRES_TEXT_CATEGORIES = "SE"  # Strings, such as citext, and enums.


class Source:
    """A table or a SELECT in the database.

    Attributes:
        relation: The source as a FROM item, without an alias.
        schema: The names and types of its columns.
    """

    def __init__(self, session: Session, table: str) -> None:
        self._session, self._dialect = session, session.quoting_dialect
        self.relation = parse_relation(table, self._dialect, "table")
        row_type, self._denied_columns = None, list[str]()
        if session.is_postgres and not is_query(table, self._dialect):
            row_type, self._denied_columns = self._fetch_denied_columns()
        # SELECT * needs the privilege on every column, and expanding the table's row type needs none.
        probe = f"(SELECT (CAST(NULL AS {row_type})).*) AS {SOURCE}" if self._denied_columns else self.aliased_relation
        arrow_schema = session.fetch_schema(probe)
        names = arrow_schema.names
        check_distinct_names(names)
        types = self._fetch_postgres_types(names, probe) if session.is_postgres else _convert_arrow_types(arrow_schema)
        self.schema = SourceSchema(zip(names, types, strict=True))

    def drop_denied_columns(self) -> None:
        """Restrict `relation` and `schema` to the columns that the role may select, for a query that returns all."""
        granted = [column for column in self.schema.columns if column.name not in self._denied_columns]
        if self._denied_columns and granted:
            select_list = ", ".join(self._render_reference(column.name) for column in granted)
            self.relation = f"(SELECT {select_list} FROM {self.aliased_relation})"
            self.schema = SourceSchema(granted)

    @property
    def aliased_relation(self) -> str:
        return f"{self.relation} AS {SOURCE}"

    def _render_reference(self, name: str, *field_names: str) -> str:
        """Return a reference to the column `name` of `aliased_relation`."""
        return self._dialect.render(build_column_reference(self._dialect, name, *field_names))

    def render_select_list(
        self, names: Sequence[str], numeric_names: Container[str], id_names: Container[str] = ()
    ) -> str:
        """Return SQL that selects the columns `names` as `c0`, `c1`, ..., in types that the batch reader supports.

        `numeric_names` are the numeric features, and `id_names` the columns of `object_id`. Only PostgreSQL needs
        casts, because its driver does not decode NUMERIC values and enums.
        """
        if self._session.is_postgres:
            columns = (self.schema.find(name, "The model needs") for name in names)
            expressions = [
                self._render_postgres_value(column, column.name in numeric_names, column.name in id_names)
                for column in columns
            ]
        else:
            expressions = [self._render_reference(*self.schema.find(name, "The model needs").path) for name in names]
        return ", ".join(f"{expression} AS c{index}" for index, expression in enumerate(expressions))

    def _render_postgres_value(self, column: SourceColumn, is_numeric: bool, is_id: bool) -> str:
        if not is_numeric and column.is_decimal:
            return self._render_decimal_text(column.name, is_id)
        is_temporal_category = not is_numeric and column.is_temporal and CategoricalEncoder.can_read(column)
        if is_temporal_category or column.is_integer or column.sql_type in ("FLOAT", "VARCHAR[]"):
            return self._render_reference(column.name)
        if column.is_vector:
            return self._dialect.render(read_array(self._dialect, column.name))
        reader_key = None if get_reader_key(column) in self._dialect.readers else "text"
        return self._dialect.render(read_column(self._dialect, column, reader_key))

    def _render_decimal_text(self, name: str, is_id: bool) -> str:
        """Return SQL for every digit of the decimal column `name`, without trailing zeros, as in a category string.

        NaN and infinity become NULL, except in an object id, where the server has already grouped rows by them.
        """
        value = self._dialect.fill_template(self._dialect.exact_number, build_column_reference(self._dialect, name))
        text = f"CAST(TRIM_SCALE({self._dialect.render(value)}) AS TEXT)"
        return text if is_id else f"CASE WHEN {self._dialect.render(is_within(value))} THEN {text} END"

    def _fetch_denied_columns(self) -> tuple[str | None, list[str]]:
        """Return the table's row type and the columns that the role may not select, or (None, []) without any."""
        rows = self._session.fetch_table(
            "SELECT FORMAT_TYPE(reltype, NULL) AS row_type, CAST(attname AS TEXT) AS name "
            "FROM pg_catalog.pg_class JOIN pg_catalog.pg_attribute ON attrelid = pg_class.oid "
            f"WHERE pg_class.oid = TO_REGCLASS({self._session.quote_string(self.relation)}) "
            "AND reltype <> 0 AND attnum > 0 AND NOT attisdropped AND HAS_ANY_COLUMN_PRIVILEGE(attrelid, 'SELECT') "
            "AND NOT HAS_COLUMN_PRIVILEGE(attrelid, attnum, 'SELECT')"
        )
        return next(iter(rows["row_type"].to_pylist()), None), rows["name"].to_pylist()

    def _fetch_postgres_types(self, names: Sequence[str], aliased_relation: str) -> list[str]:
        """Return DuckDB's name for the type of each column in `names`, or PostgreSQL's name if DuckDB has none."""
        # COALESCE resolves a domain to its base type, and the outer join returns a row without reading the table.
        types = ", ".join(f"PG_TYPEOF(COALESCE({self._render_reference(name)}, NULL))" for name in names)
        rows = self._session.fetch_table(
            "SELECT CAST(typname AS TEXT) AS name, CAST(typcategory AS TEXT) AS category, "
            "FORMAT_TYPE(pg_type.oid, NULL) AS display_name "
            f"FROM (SELECT 1) AS one LEFT JOIN (SELECT * FROM {aliased_relation} LIMIT 0) AS {SOURCE} ON TRUE "
            f"CROSS JOIN UNNEST(CAST(ARRAY[{types}] AS OID[])) WITH ORDINALITY AS column_types (type, column_index) "
            "JOIN pg_catalog.pg_type ON pg_type.oid = column_types.type ORDER BY column_types.column_index"
        )
        return [
            "VARCHAR"
            if row["category"] in _POSTGRES_TEXT_CATEGORIES
            else _POSTGRES_TYPES.get(row["name"], row["display_name"])
            for row in rows.to_pylist()
        ]


def _convert_arrow_types(schema: pa.Schema) -> list[str]:
    """Return DuckDB's name for the type of each field of `schema`."""
    with duckdb.connect() as connection:
        types = [str(duckdb_type) for duckdb_type in connection.from_arrow(schema.empty_table()).types]
    # Snowflake returns every integer as DECIMAL(38,0), and only integer columns are detected as categorical keys.
    return ["HUGEINT" if name == "DECIMAL(38,0)" else name for name in types]
