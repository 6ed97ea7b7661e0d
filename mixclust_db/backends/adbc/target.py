"""The table or view that a call writes (`into`), and the checks that protect existing relations."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
from sqlglot.optimizer.scope import traverse_scope

from mixclust_db.backends.adbc.postgres_reads import ReadTracker
from mixclust_db.backends.adbc.postgres_replace import Relation, find_relation, replace_relation, validate_replacement
from mixclust_db.backends.adbc.session import DriverError, Session, wrap_driver_errors
from mixclust_db.backends.duckdb.replace import (
    TableMetadata,
    TableName,
    create_unbindable_view,
    fetch_metadata,
    install_staged_table,
    restore_comments,
    validate_columns,
)
from mixclust_db.errors import KeywordReference, MixclustError
from mixclust_db.sqlgen.sources import is_query, parse_relation, parse_table_name

MAX_POSTGRES_NAME_BYTES = 63  # NAMEDATALEN - 1. PostgreSQL silently truncates longer identifiers.
MIN_VIEW_VERSION = 15  # The PostgreSQL release that added `security_invoker`.
_SERVER_VERSION = "SELECT CURRENT_SETTING('server_version_num')::int / 10000"
_UNQUALIFIED_RENAME_DIALECTS = ("redshift", "bigquery")  # RENAME TO takes a name without its schema.


class QualifiedName(NamedTuple):
    """The unquoted name of a relation, as the database's catalog stores it."""

    catalog: str
    schema: str
    table: str

    @staticmethod
    def from_text(session: Session, text: str, argument: str) -> QualifiedName:
        """Parse `text`, the value of `argument`. The catalog and the schema default to those of the connection."""
        table = parse_table_name(text, session.quoting_dialect, argument)
        if session.quoting_dialect.name != "duckdb":  # DuckDB is case-insensitive, but preserves case.
            table = normalize_identifiers(table, dialect=session.quoting_dialect.name)
        if session.is_postgres and len(table.name.encode()) > MAX_POSTGRES_NAME_BYTES:
            raise MixclustError(f"{argument} is longer than PostgreSQL's {MAX_POSTGRES_NAME_BYTES} bytes; shorten it.")
        with wrap_driver_errors():
            catalog = table.catalog or session.connection.adbc_current_catalog
            schema = table.db or session.connection.adbc_current_db_schema
        return QualifiedName(catalog, schema, table.name)


def open_target(session: Session, into: str, replace: bool, kind: str = "TABLE") -> Target:
    """Return the target for a TABLE or VIEW (`kind`) named `into`, which may exist only with `replace`."""
    dialect = session.require_dialect("into")
    target_class = {"postgres": PostgresTarget, "duckdb": DuckDBTarget}.get(dialect.name, Target)
    return target_class(session, into, replace, kind)


class Target:
    """The relation that a call writes. Call `protect_source` for each input, then `validate`, then write."""

    def __init__(self, session: Session, into: str, replace: bool, kind: str) -> None:
        self._session, self._dialect = session, session.require_dialect("into")
        self._into, self._replace, self._kind = into, replace, kind
        self._name = QualifiedName.from_text(session, into, "into")
        self._old_kind = self._fetch_existing_kind()
        self._sources: list[str] = []

    @property
    def sql(self) -> str:
        """The qualified and quoted name."""
        return self._render_name(self._name)

    def is_named_by(self, text: str, argument: str) -> bool:
        """Return whether `text`, the value of `argument`, is a name of the target and not a query."""
        try:
            return not is_query(text, self._dialect) and self._has_name(
                QualifiedName.from_text(self._session, text, argument)
            )
        except MixclustError:  # A file path.
            return False

    def protect_source(self, text: str, argument: str) -> None:
        """Raise, now or before the replacement, if the name or SELECT `text` of `argument` reads the target."""
        if not self._old_kind:
            return
        self._sources.append(parse_relation(text, self._dialect, argument))
        if self._is_read_by(self._sources[-1]):
            raise self._build_read_error()

    def validate(self) -> None:
        """Raise if the target exists and may not be replaced. Call it before any long work."""
        if self._old_kind and not self._replace:
            raise MixclustError(
                t"The {self._old_kind.lower()} '{self._into}' already exists; "
                t"choose another name, or add {KeywordReference('replace', True)}."
            )

    def create_relation(self, query: str) -> int | None:
        """Create the target from `query`, and return its number of rows, or None for a view."""
        if self._kind == "TABLE":
            return self.create_table(query)
        self.create_view(query)
        return None

    def create_table(self, query: str) -> int:
        """Create the target as a table with the result of `query`, and return its number of rows."""
        with self._open_staging_table() as name:
            row_count = self._session.execute_statement(f"CREATE TABLE {self._render_name(name)} AS {query}")
        return row_count if self._session.is_postgres else self._session.count_rows(self.sql)

    def create_view(self, query: str) -> None:
        """Create the target as a view of `query`."""
        if not self._dialect.is_within_view_limit(query):
            raise MixclustError(
                f"The query has {len(query):,} characters, and a view in {self._dialect.name} may have "
                f"{self._dialect.max_view_length:,}; create a table instead, or fit fewer clusters or columns."
            )
        if self._old_kind:
            # Redshift and BigQuery cannot rename a view, so validate `query` before dropping the old relation.
            probe = self._render_name(self._generate_staging_name())
            self._session.execute_statement(f"CREATE VIEW {probe} AS {query}")
            self._session.execute_statement(f"DROP VIEW {probe}")
            self._session.execute_statement(f"DROP {self._old_kind} {self.sql}")
        self._session.execute_statement(f"CREATE VIEW {self.sql} AS {query}")

    def upload_table(self, rows: pa.Table) -> None:
        """Create the target as a table that holds `rows`."""
        connection = self._session.connection
        with self._open_staging_table() as name, wrap_driver_errors(), connection.cursor() as cursor:
            catalog = None if name.catalog == connection.adbc_current_catalog else name.catalog
            cursor.adbc_ingest(name.table, rows, mode="create", catalog_name=catalog, db_schema_name=name.schema)

    @contextmanager
    def _open_staging_table(self) -> Iterator[QualifiedName]:
        """Yield the name of the table to create. An existing target is replaced only when the block has succeeded."""
        if self._old_kind is None:
            yield self._name
            return
        staged = self._generate_staging_name()
        yield staged
        self._replace_with(self._render_name(staged))

    def _replace_with(self, staged: str) -> None:
        """Replace the existing target with the table named `staged`."""
        new_name = self.sql
        if self._dialect.name in _UNQUALIFIED_RENAME_DIALECTS:
            new_name = self._dialect.render(self._dialect.build_identifier(self._name.table))
        self._session.execute_statement(f"DROP {self._old_kind} {self.sql}")
        self._session.execute_statement(f"ALTER TABLE {staged} RENAME TO {new_name}")

    def _is_read_by(self, source: str) -> bool:
        """Return whether the FROM item `source` names the target. ADBC cannot list the dependencies of a view."""
        try:
            scopes = traverse_scope(sqlglot.parse_one(f"SELECT * FROM {source} AS source", dialect=self._dialect.name))
        except SqlglotError:
            return False
        tables = (table for scope in scopes for table in scope.sources.values() if isinstance(table, exp.Table))
        names = (table.parts for table in tables if isinstance(table.this, exp.Identifier))
        return any(self.is_named_by(".".join(map(self._dialect.render, parts)), "table") for parts in names)

    def _build_read_error(self) -> MixclustError:
        return MixclustError(
            f"into is '{self._into}', which this call reads, directly or through another relation; "
            "write to another name. Nothing was changed."
        )

    def _render_name(self, name: QualifiedName) -> str:
        return self._dialect.render(exp.table_(name.table, db=name.schema, catalog=name.catalog, quoted=True))

    def _generate_staging_name(self) -> QualifiedName:
        return self._name._replace(table=f"mixclust_{uuid.uuid4().hex}")

    def _has_name(self, other: QualifiedName) -> bool:
        if self._dialect.name == "duckdb":
            return [*map(str.lower, other)] == [*map(str.lower, self._name)]
        return other == self._name

    def _fetch_existing_kind(self) -> str | None:
        """Return TABLE, VIEW or MATERIALIZED VIEW for the existing target, or None if there is none."""
        # The filter is a LIKE pattern that may be case-sensitive where the database is not, so match only the length.
        pattern = "_" * len(self._name.table)
        with wrap_driver_errors():
            catalogs = self._session.connection.adbc_get_objects(depth="tables", table_name_filter=pattern).read_all()
        for catalog in catalogs.to_pylist():
            for schema in catalog["catalog_db_schemas"] or ():
                for table in schema["db_schema_tables"] or ():
                    name = QualifiedName(catalog["catalog_name"], schema["db_schema_name"], table["table_name"])
                    if self._has_name(name):
                        kind = table["table_type"].upper().replace("_", " ")
                        return kind if kind in ("VIEW", "MATERIALIZED VIEW") else "TABLE"
        return None


class DuckDBTarget(Target):
    """Asks DuckDB's binder what the call reads, and preserves constraints, indexes and comments."""

    def create_view(self, query: str) -> None:
        if not self._old_kind:
            return super().create_view(query)
        metadata = self._drop_target()
        if metadata.constraints or metadata.indexes or metadata.column_clauses:
            raise MixclustError(
                f"into is '{self._into}', whose constraints, indexes or defaults a view cannot keep; "
                "drop it first, or write to another name. Nothing was changed."
            )
        self._session.execute_statement(f"CREATE VIEW {self.sql} AS {query}")
        restore_comments(self._fetch_rows, "VIEW", TableName(*self._name), metadata)

    def _replace_with(self, staged: str) -> None:
        name, metadata = TableName(*self._name), self._drop_target()
        validate_columns(self._fetch_rows, staged, name, metadata)
        install_staged_table(self._fetch_rows, staged, name, metadata)

    def _drop_target(self) -> TableMetadata:
        """Drop the target and return its metadata, or raise if a source reads it.

        DuckDB has no savepoints, so this check cannot run before the work.
        """
        metadata = fetch_metadata(self._fetch_rows, TableName(*self._name))
        self._session.execute_statement(f"DROP {self._old_kind} {self.sql}")
        create_unbindable_view(self._fetch_rows, self.sql)
        try:
            for source in self._sources:
                self._session.fetch_schema(f"{source} AS source")
        except DriverError:
            raise self._build_read_error() from None
        self._session.execute_statement(f"DROP VIEW {self.sql}")
        return metadata

    def _fetch_rows(self, statement: str) -> list[tuple[Any, ...]]:
        return [tuple(row.values()) for row in self._session.fetch_table(statement).to_pylist()]


class PostgresTarget(Target):
    """Asks the server what the call reads, and preserves what is attached to a replaced relation."""

    _old: Relation | None
    _tracker: ReadTracker | None = None

    def is_named_by(self, text: str, argument: str) -> bool:
        if self._old is None or is_query(text, self._dialect):
            return False
        return find_relation(self._session, parse_relation(text, self._dialect, argument)) == self._old

    def validate(self) -> None:
        super().validate()
        if self._kind == "VIEW" and (version := self._session.fetch_values(_SERVER_VERSION)[0]) < MIN_VIEW_VERSION:
            raise MixclustError(
                f"view=True (--view) needs PostgreSQL {MIN_VIEW_VERSION} or later, but the server runs {version}, "
                "where a view bypasses row-level security; create a table instead."
            )
        if self._old:
            validate_replacement(self._session, self._old, self._kind)
        with self._session.discard_changes():  # Detect a missing schema or privilege before the fit.
            self._session.execute_statement(f"CREATE TABLE {self._render_name(self._generate_staging_name())} ()")

    def create_view(self, query: str) -> None:
        """Create a view that applies the privileges and row-level security of the role that reads it."""
        name = self._render_name(self._generate_staging_name()) if self._old else self.sql
        self._session.execute_statement(f"CREATE VIEW {name} WITH (security_invoker = true) AS {query}")
        if self._tracker:
            self._tracker.execute_functions()
        if self._old:
            self._replace_with(name, query)

    def _replace_with(self, staged: str, view_query: str | None = None) -> None:
        assert self._old is not None
        if self._tracker and self._tracker.has_read_target():  # A function's reads are known only after it ran.
            raise self._build_read_error()
        replace_relation(self._session, self._old, staged, view_query)

    def _is_read_by(self, source: str) -> bool:
        assert self._old is not None
        self._tracker = self._tracker or ReadTracker(self._session, self._old.oid)
        self._tracker.add_source(source, self._dialect.render(self._dialect.build_identifier(self._name.schema)))
        return self._tracker.has_read_target()

    def _fetch_existing_kind(self) -> str | None:
        self._old = find_relation(self._session, self.sql)
        return self._old.kind if self._old else None
