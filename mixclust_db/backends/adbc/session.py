"""ADBC connections: opening one, running a transaction on it, and translating the driver's errors.

A translated error contains no password and no generated SQL.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import unquote

import duckdb
import pyarrow as pa

from mixclust_db.errors import MixclustError, format_names
from mixclust_db.sqlgen.dialects import DIALECTS, POSTGRES, Dialect

MAX_DRIVER_MESSAGE_LENGTH = 400  # About five terminal lines.
_URL_SCHEMES = ("postgresql://", "postgres://")
# In other databases a transaction cannot contain CREATE TABLE, and many drivers cannot start one.
_TRANSACTIONAL_DIALECTS = ("postgres", "redshift", "duckdb")
_DRIVER_MESSAGE_PREFIX = re.compile(
    r"^([A-Z_]+: )?(\[libpq\] )?((Failed to|Execution|Fetch|PQ|Error) [^\n]*?: (?=ERROR|FATAL))?"
)
_DRIVER_MESSAGE_SUFFIX = re.compile(r"\s*(\nLINE \d+:|Query was:|SQLSTATE:).*", re.DOTALL)
_HINTS_BY_SQLSTATE = {
    "42501": "ask its owner for the privilege, or use another role or schema",
    "42P01": 'check the schema, and put a name with uppercase letters in double quotes, as in shop."Customers"',
    "2BP01": "drop those objects first, or write to another name",
    "55P03": "another transaction holds a lock; run the call again when it has ended, or raise lock_timeout",
    "25006": "connect to a server that is not read-only",
}


class DriverError(Exception):
    """An error of the ADBC driver, which is its `__cause__`. Its `args` are sentences that give context."""


class Session:
    """Runs statements on a DBAPI connection, and raises `DriverError` if one fails.

    Attributes:
        connection: The ADBC DBAPI connection.
        dialect: The SQL dialect of the database, or None if mixclust does not support its vendor.
    """

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        with wrap_driver_errors():
            self._vendor = str(connection.adbc_get_info().get("vendor_name", ""))
        self.dialect = next((dialect for name, dialect in DIALECTS.items() if name in self._vendor.lower()), None)
        if self.is_postgres and "Redshift" in self._fetch_server_version():
            raise MixclustError(
                "The server is Redshift, which the PostgreSQL driver cannot stream from or write to; "
                "in Python, pass a connection of the ADBC driver for Redshift (dbc install redshift)."
            )

    def _fetch_server_version(self) -> str:
        """Return the version text of a server behind the PostgreSQL driver, which names every vendor PostgreSQL."""
        with wrap_driver_errors(), self.connection.cursor() as cursor:
            cursor.adbc_statement.set_options(**{"adbc.postgresql.use_copy": "false"})  # Redshift has no COPY TO.
            return str(cursor.execute("SELECT VERSION()").fetch_arrow_table()[0][0])

    @property
    def is_postgres(self) -> bool:
        return self.dialect is POSTGRES

    @property
    def quoting_dialect(self) -> Dialect:
        """The dialect for identifiers and literals. An unknown vendor is assumed to follow the SQL standard."""
        return self.dialect or POSTGRES

    def require_dialect(self, feature: str) -> Dialect:
        """Return the dialect, or raise an error that names the call or option (`feature`) that needs it."""
        if self.dialect is None:
            raise MixclustError(
                f"{feature} runs SQL in the database, but mixclust has no SQL dialect for '{self._vendor}'; "
                f"the supported dialects are {format_names(DIALECTS)}."
            )
        return self.dialect

    def execute_statement(self, statement: str) -> int:
        """Execute `statement`, and return the number of affected rows that the driver reports."""
        with wrap_driver_errors(), self.connection.cursor() as cursor:
            return int(cursor.execute(statement).rowcount)

    def fetch_table(self, query: str) -> pa.Table:
        """Return the whole result of `query`."""
        with wrap_driver_errors(), self.connection.cursor() as cursor:
            return cursor.execute(query).fetch_arrow_table()

    def fetch_values(self, query: str) -> list[Any]:
        """Return the first column of the result of `query`."""
        return list(self.fetch_table(query)[0].to_pylist())

    def count_rows(self, relation: str) -> int:
        """Return the number of rows in the FROM item `relation`."""
        return int(self.fetch_values(f"SELECT COUNT(*) FROM {relation}")[0])

    def fetch_schema(self, relation: str) -> pa.Schema:
        """Return the Arrow schema of the FROM item `relation`."""
        # The driver of an unknown vendor may infer the types from the first rows, as SQLite's does.
        query = f"SELECT * FROM {relation}" + (" WHERE 1 = 0" if self.dialect else "")
        with wrap_driver_errors(), self.connection.cursor() as cursor:
            return cursor.execute(query).fetch_record_batch().schema

    @contextmanager
    def stream_batches(self, query: str) -> Iterator[Iterator[pa.RecordBatch]]:
        """Yield an iterator over the result of `query`. An exception in the block cancels the query."""
        with wrap_driver_errors():
            cursor = self.connection.cursor()
        try:
            yield _iter_batches(cursor, query)
        except BaseException:
            with suppress(Exception):
                cursor.adbc_cancel()  # Otherwise the driver reads the rest of the result before it can roll back.
            raise
        finally:
            cursor.close()

    def quote_string(self, value: str) -> str:
        """Return `value` as a string literal of this database."""
        return self.quoting_dialect.render(self.quoting_dialect.build_string(value))

    @contextmanager
    def discard_changes(self) -> Iterator[None]:
        """On PostgreSQL, undo the block's changes and release its locks. After an error the caller rolls back."""
        if self.is_postgres:
            self.execute_statement("SAVEPOINT mixclust_probe")
        yield
        if self.is_postgres:
            self.execute_statement("ROLLBACK TO SAVEPOINT mixclust_probe")
            self.execute_statement("RELEASE SAVEPOINT mixclust_probe")

    def set_local_parameters(self, **parameters: object) -> None:
        """On PostgreSQL, set configuration `parameters` until the transaction ends."""
        if self.is_postgres:
            for name, value in parameters.items():
                self.execute_statement(f"SET LOCAL {name} = {value}")


def _iter_batches(cursor: Any, query: str) -> Iterator[pa.RecordBatch]:
    with wrap_driver_errors():
        yield from cursor.execute(query).fetch_record_batch()


@contextmanager
def open_transaction(database: Any) -> Iterator[Session]:
    """Yield a session on `database`, then commit, or roll back if the block raises.

    `database` is a URL, which is opened and closed, or an ADBC connection, which stays open. A `DriverError` in the
    block becomes a `MixclustError`.
    """
    if not (isinstance(database, str) or hasattr(database, "adbc_connection")):
        raise MixclustError(
            f"database must be a postgresql:// URL or an open ADBC connection, but it is a {type(database).__name__}."
        )
    with ExitStack() as stack:
        connection = stack.enter_context(_open_url(database)) if isinstance(database, str) else database
        adbc_connection = connection.adbc_connection
        try:
            session = Session(connection)
            supports_transactions = session.dialect is not None and session.dialect.name in _TRANSACTIONAL_DIALECTS
            with wrap_driver_errors():
                if supports_transactions and _is_autocommit(adbc_connection):
                    adbc_connection.set_autocommit(False)
                    stack.callback(_try_driver_call, lambda: adbc_connection.set_autocommit(True))
            # The transaction is idle while the client compiles kernels and clusters the leaf entries.
            session.set_local_parameters(idle_in_transaction_session_timeout=0)
            yield session
            with wrap_driver_errors():
                if not _is_autocommit(adbc_connection):
                    adbc_connection.commit()
        except DriverError as error:
            _try_driver_call(adbc_connection.rollback)
            is_connected = _try_driver_call(lambda: Session(connection).fetch_table("SELECT 1"))
            _try_driver_call(adbc_connection.rollback)  # The probe has started another transaction.
            raise _translate_error(error, is_connected) from None
        except BaseException:
            _try_driver_call(adbc_connection.rollback)
            raise


def _is_autocommit(adbc_connection: Any) -> bool:
    return bool(adbc_connection.get_option("adbc.connection.autocommit") == "true")


def _try_driver_call(function: Callable[[], object]) -> bool:
    """Call `function` on a connection that may be broken, and return whether it succeeded."""
    try:
        with wrap_driver_errors():
            function()
    except DriverError:
        return False
    return True


def _open_url(url: str) -> Any:
    """Return a DBAPI connection to the PostgreSQL `url`. No error message contains the URL."""
    if not url.startswith(_URL_SCHEMES):
        raise MixclustError(
            "The URL must start with postgresql://, as in postgresql://user@host/database; "
            "for another database, pass an open ADBC connection in Python."
        )
    try:
        from adbc_driver_postgresql import dbapi  # type: ignore[import-untyped, unused-ignore]
    except ImportError:
        raise MixclustError("Connecting to PostgreSQL needs its driver: pip install adbc-driver-postgresql") from None
    try:
        return dbapi.connect(url)
    except dbapi.Error as error:
        message = _extract_message(error).removeprefix("Failed to connect: ")
        # Redact before truncating, because a truncated password would no longer match.
        message = _redact_password(message, url)[:MAX_DRIVER_MESSAGE_LENGTH]
    # Raised outside the handler, so that the unredacted error does not become its `__context__`.
    raise MixclustError(
        f"Could not connect to PostgreSQL: {message}. Check the URL; in a password, @ is %40, / is %2F and % is %25."
    )


def _redact_password(message: str, url: str) -> str:
    """Replace every fragment of the password of `url` in `message` with asterisks.

    libpq quotes the text that it cannot parse, and it may parse an unescaped password as any part of the URL.
    """
    passwords = re.findall(r"^\w+://[^:]*:(.*)@", url, re.DOTALL) + re.findall(r"password=(.*)", url, re.DOTALL)
    fragments = {fragment for password in passwords for fragment in re.split(r"[@/:?&,=\"\s]", password) if fragment}
    for fragment in sorted(fragments | set(map(unquote, fragments)), key=len, reverse=True):
        message = re.sub(rf"(?<![A-Za-z0-9]){re.escape(fragment)}(?![A-Za-z0-9])", "***", message)
    return message


@contextmanager
def wrap_driver_errors() -> Iterator[None]:
    """Raise the driver's errors in the block as `DriverError`. Those in the middle of a result come from Arrow."""
    from adbc_driver_manager import Error

    try:
        yield
    except (Error, duckdb.Error, OSError, pa.ArrowException) as error:
        raise DriverError from error


@contextmanager
def add_error_context(context: str) -> Iterator[None]:
    """Put the sentence `context` before the message of a `DriverError` in the block."""
    try:
        yield
    except DriverError as error:
        error.args = (context, *error.args)
        raise


def _translate_error(error: DriverError, is_connected: bool) -> MixclustError:
    """Return the error that the user sees for `error`, after the transaction has been rolled back."""
    cause = error.__cause__
    assert cause is not None
    if is_connected:
        sqlstate = getattr(cause, "sqlstate", None)
        hint = f"; {_HINTS_BY_SQLSTATE[sqlstate]}" if sqlstate in _HINTS_BY_SQLSTATE else ""
        driver_message = _extract_message(cause)[:MAX_DRIVER_MESSAGE_LENGTH]
        message = f"The database reports: {driver_message}{hint}. Nothing was changed."
    else:
        message = "The connection to the database was lost, and no partial result was written; run the call again."
    return MixclustError(" ".join([*error.args, message]))


def _extract_message(error: BaseException) -> str:
    """Return the server's message in the driver's `error` as one line, without the query."""
    if primary_message := dict(getattr(error, "details", None) or ()).get(b"PG_DIAG_MESSAGE_PRIMARY"):
        message = primary_message.decode(errors="replace")
    else:
        message = _DRIVER_MESSAGE_SUFFIX.sub("", _DRIVER_MESSAGE_PREFIX.sub("", str(error)))
    return " ".join(message.split()).rstrip(".?")
