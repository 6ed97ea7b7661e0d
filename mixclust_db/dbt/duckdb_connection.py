"""The part of the ADBC DBAPI that backends/adbc uses, over a cursor of dbt-duckdb.

DuckDB's own ADBC driver would open the file as a second database instance, whose writes dbt's instance does not see.
"""

from contextlib import suppress
from typing import Any, Self

import duckdb
import pyarrow as pa

from mixclust_db.backends.duckdb.templates import quote_identifier

_LIST_TABLES = """
    SELECT table_catalog AS catalog_name,
        [{'db_schema_name': table_schema, 'db_schema_tables': [{'table_name': table_name, 'table_type': table_type}]}]
            AS catalog_db_schemas
    FROM information_schema.tables WHERE table_name LIKE ?
"""


class DuckDBConnection:
    """Serves as the DBAPI connection, its `adbc_connection` and its cursor. It runs one statement at a time."""

    rowcount = -1

    def __init__(self, cursor: duckdb.DuckDBPyConnection) -> None:
        self._cursor, self._is_autocommit, self.adbc_connection = cursor, True, self
        [(self.adbc_current_catalog, self.adbc_current_db_schema)] = cursor.execute(
            "SELECT current_database(), current_schema()"
        ).fetchall()

    def adbc_get_info(self) -> dict[str, str]:
        return {"vendor_name": "duckdb"}

    def adbc_get_objects(self, depth: str, table_name_filter: str) -> pa.RecordBatchReader:
        return self._cursor.sql(_LIST_TABLES, params=[table_name_filter]).to_arrow_reader()

    def get_option(self, name: str) -> str:
        """Return the option `adbc.connection.autocommit`, the only one that is read."""
        return str(self._is_autocommit).lower()

    def set_autocommit(self, is_enabled: bool) -> None:
        self._is_autocommit = is_enabled
        if not is_enabled:
            self._cursor.begin()

    def commit(self) -> None:
        self._cursor.commit()

    def rollback(self) -> None:
        with suppress(duckdb.TransactionException):  # No transaction is open.
            self._cursor.rollback()

    def cursor(self) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Do nothing, since dbt-duckdb owns the cursor."""

    def adbc_cancel(self) -> None:
        """Do nothing, since the next statement discards an unread result."""

    def execute(self, statement: str) -> Self:
        """Run `statement` or, if it is a query, bind it. Unlike a DB-API result, a relation exports Arrow uncopied."""
        self._result = self._cursor.sql(statement)
        return self

    def executescript(self, script: str) -> None:
        self._cursor.execute(script)

    def fetch_arrow_table(self) -> pa.Table:
        return self._result.to_arrow_table()

    def fetch_record_batch(self) -> pa.RecordBatchReader:
        return self._result.to_arrow_reader()

    def adbc_ingest(self, name: str, rows: pa.Table, catalog_name: str | None, db_schema_name: str, **_: Any) -> None:
        """Create the table `name` with `rows`."""
        table = ".".join(map(quote_identifier, (catalog_name or self.adbc_current_catalog, db_schema_name, name)))
        self._cursor.register("mixclust_upload", rows)
        self._cursor.execute(f"CREATE TABLE {table} AS FROM mixclust_upload")
        self._cursor.unregister("mixclust_upload")
