"""Cluster a table in PostgreSQL, or in any database that has an ADBC driver.

Each call is one transaction, which commits if the call succeeds and otherwise rolls back. Table names follow the SQL
syntax of that database. The options are those of the SQL call of the same name, as Python values.
"""

from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from mixclust_db.backends.adbc.backend import AdbcBackend, fetch_models
from mixclust_db.backends.adbc.readable_tables import append_descriptions, encode_nested_columns
from mixclust_db.backends.adbc.session import Session, open_transaction
from mixclust_db.backends.adbc.target import Target, open_target
from mixclust_db.backends.base import cluster_source, fit_source, refine_source, score_source
from mixclust_db.backends.remote_calls import (
    bind_model_calls,
    format_option_names,
    parse_remote_options,
    run_model_call,
)
from mixclust_db.engine.model import Models
from mixclust_db.io.files import StrPath
from mixclust_db.io.model_format import MODEL_SCHEMA
from mixclust_db.io.model_writer import write_models
from mixclust_db.operations import get_calls
lazy from mixclust_db.report import fetch_source_results, write_page

__all__ = [
    "cluster",
    "clusters",
    "drift",
    "fit",
    "load_model",
    "outcomes",
    "predict",
    "profile",
    "refine",
    "report",
    "rules",
    "stability",
    "store_model",
    "transitions",
    "update",
]


def fit(
    database: Any,
    table: str,
    *,
    into: str | None = None,
    replace: bool = False,
    previous: Any = None,
    **options: Any,
) -> pa.Table:
    """Fit a model by streaming `table` once, in constant memory.

    Args:
        database: A `postgresql://` URL, or an open ADBC DBAPI connection.
        table: The name of the source table or view, or one SELECT statement.
        into: The name of a table in which to store the model. By default it is only returned.
        replace: Whether `into` may replace an existing relation.
        previous: A model whose options, cluster ids and names carry over, in any form that `predict` accepts.
        **options: The options of the SQL call `fit`, such as `k`, `exclude`, `object_id` and `sample`.

    Returns:
        The rows of the model table.

    Raises:
        MixclustError: An argument is invalid, the source has no usable data, or the database reports an error.
    """
    fit_options = parse_remote_options("fit", options)
    if previous is None:
        fit_options.validate_for_fit()  # Raise before connecting.
    with open_transaction(database) as session:
        target = None if into is None else open_target(session, into, replace)
        previous_models = (
            () if previous is None else fetch_models(session, previous, "previous", target, may_update=True)
        )
        backend = AdbcBackend(session, table, target=target)
        return _write_result(fit_source(backend, fit_options, previous_models), target)


def refine(
    database: Any, model: Any, table: str, *, into: str | None = None, replace: bool = False, **options: Any
) -> pa.Table:
    """Recompute the centres of `model` from `table`. The server returns only one row for each cluster.

    Args:
        database: A `postgresql://` URL, or an open ADBC DBAPI connection.
        model: The model, in any form that `predict` accepts.
        table: The name of the source table or view, or one SELECT statement.
        into: The name of a table in which to store the refined model. It may be the table that `model` names.
        replace: Whether `into` may replace an existing relation.
        **options: The options of the SQL call `refine`, such as `passes` (1 by default).

    Returns:
        The rows of the refined model table, with the same cluster ids.

    Raises:
        MixclustError: An argument is invalid, the source does not match the model, or the database reports an error.
    """
    refine_options = parse_remote_options("refine", options)
    with open_transaction(database) as session:
        target = None if into is None else open_target(session, into, replace)
        models = fetch_models(session, model, "model", target, may_update=True)
        backend = AdbcBackend(session, table, target=target)
        return _write_result(refine_source(backend, models, refine_options), target)


def predict(
    database: Any, model: Any, table: str, *, into: str, view: bool = False, replace: bool = False, **options: Any
) -> int | None:
    """Create a table or a view that assigns each row (or object) of `table` to a cluster. No row leaves the server.

    Args:
        database: A `postgresql://` URL, or an open ADBC DBAPI connection.
        model: The name of a model table in the database, the result of `fit`, or a `mixclust_db.Model`.
        table: The name of the source table or view, or one SELECT statement.
        into: The name of the relation to create. It has the columns of the source (or the object id and a row
            count), and `cluster`, `distance`, `confidence` and `is_outlier`.
        view: Whether to create a view instead of a table.
        replace: Whether `into` may replace an existing relation. A relation that the call reads is never replaced.
        **options: The options of the SQL call `predict`, such as `prefix` and `as_of`.

    Returns:
        The number of rows in the new table, or None for a view.

    Raises:
        MixclustError: An argument is invalid, the source does not match the model, or the database reports an error.
    """
    predict_options = parse_remote_options("predict", options)
    with open_transaction(database) as session:
        session.require_dialect("predict")
        target = open_target(session, into, replace, "VIEW" if view else "TABLE")
        models = fetch_models(session, model, "model", target)
        query = score_source(AdbcBackend(session, table, target=target), models, predict_options)
        return target.create_relation(query)


def cluster(
    database: Any,
    table: str,
    *,
    into: str,
    view: bool = False,
    replace: bool = False,
    previous: Any = None,
    **options: Any,
) -> pa.Table:
    """Run `fit` and then `predict` on `table`, in one transaction.

    Args:
        database: A `postgresql://` URL, or an open ADBC DBAPI connection.
        table: The name of the source table or view, or one SELECT statement.
        into: The name of the labelled relation to create, as in `predict`.
        view: Whether to create a view instead of a table.
        replace: Whether `into` may replace an existing relation. A relation that the call reads is never replaced.
        previous: A model whose options, cluster ids and names carry over, in any form that `predict` accepts.
        **options: The options of the SQL call `cluster`, which are those of `fit`, `prefix` and `outputs`.

    Returns:
        The rows of the model table, which is not stored.

    Raises:
        MixclustError: An argument is invalid, the source has no usable data, or the database reports an error.
    """
    cluster_options = parse_remote_options("cluster", options)
    if previous is None:
        cluster_options.validate_for_fit()  # Raise before connecting.
    with open_transaction(database) as session:
        session.require_dialect("cluster")
        target = open_target(session, into, replace, "VIEW" if view else "TABLE")
        previous_models = () if previous is None else fetch_models(session, previous, "previous", target)
        backend = AdbcBackend(session, table, target=target)
        models, query = cluster_source(backend, cluster_options, previous_models)
        target.create_relation(query)
        return write_models(models)


class _ModelCall(Protocol):
    def __call__(
        self,
        database: Any,
        model: Any,
        table: str | None = None,
        *,
        into: str | None = None,
        replace: bool = False,
        **options: Any,
    ) -> pa.Table: ...


def _define_call(name: str) -> _ModelCall:
    """Return the public function of the declared call `name`, which streams a table through its aggregator."""
    call = get_calls()[name]

    def run_call(
        database: Any,
        model: Any,
        table: str | None = None,
        *,
        into: str | None = None,
        replace: bool = False,
        **options: Any,
    ) -> pa.Table:
        call_options = parse_remote_options(name, options)
        with open_transaction(database) as session:
            target = None if into is None else open_target(session, into, replace)
            models = fetch_models(session, model, "model", target, may_update=call.schema is MODEL_SCHEMA)
            result = run_model_call(name, models, _open_source(session, table, target), call_options)
            if isinstance(result, tuple):
                return _write_result(result, target)
            if target:
                target.upload_table(encode_nested_columns(result))
            return result

    run_call.__name__ = run_call.__qualname__ = name
    run_call.__doc__ = f"""{call.summary}

    Args:
        database: A `postgresql://` URL, or an open ADBC DBAPI connection.
        model: The model, in any form that `predict` accepts.
        table: The name of the source table or view, or one SELECT statement.{" It is optional." * bool(call.function)}
        into: The name of a table in which to store the result. By default it is only returned.
        replace: Whether `into` may replace an existing relation.
        **options: The options of the SQL call `{name}`: {format_option_names(name)}.

    Returns:
        The rows of the SQL call.

    Raises:
        MixclustError: An argument is invalid, the source does not match the model, or the database reports an error.
    """
    return run_call


update = _define_call("update")
clusters = _define_call("clusters")
profile = _define_call("profile")
stability = _define_call("stability")
drift = _define_call("drift")
outcomes = _define_call("outcomes")
rules = _define_call("rules")
transitions = _define_call("transitions")


def report(database: Any, model: Any, table: str | None = None, *, path: StrPath | None = None, **options: Any) -> Path:
    """Write the report of `model` to a local HTML file.

    Args:
        database: A `postgresql://` URL, or an open ADBC DBAPI connection.
        model: The model, in any form that `predict` accepts.
        table: A table, view or SELECT from which to add exact sizes, outcomes, rules and transitions.
        path: The file to write or replace, as in `Model.report`.
        **options: With `table`, the options of `Model.report`.

    Returns:
        The path of the file.

    Raises:
        MixclustError: An argument is invalid, the file cannot be written, or the database reports an error.
    """
    with open_transaction(database) as session:
        models, backend = fetch_models(session, model, "model"), _open_source(session, table)
        results = fetch_source_results(models, bind_model_calls(models, backend) if backend else None, options)
    return write_page(models, results, path)


def load_model(database: Any, name: str) -> pa.Table:
    """Read a model from the database.

    Args:
        database: A `postgresql://` URL, or an open ADBC DBAPI connection.
        name: The name of the model table.

    Returns:
        The rows of the model table, which `mixclust_db.Model` accepts.

    Raises:
        MixclustError: The table is not a complete model, or the database reports an error.
    """
    with open_transaction(database) as session:
        return write_models(fetch_models(session, name, "name"))


def store_model(database: Any, model: Any, into: str, *, replace: bool = False) -> None:
    """Store a model, from any backend, as a table in the database.

    Args:
        database: A `postgresql://` URL, or an open ADBC DBAPI connection.
        model: The model, in any form that `predict` accepts.
        into: The name of the table to create.
        replace: Whether `into` may replace an existing relation.

    Raises:
        MixclustError: `model` is not a complete model, `into` cannot be written, or the database reports an error.
    """
    with open_transaction(database) as session:
        target = open_target(session, into, replace)
        models = fetch_models(session, model, "model", target)
        target.validate()
        _write_result(models, target)


def _open_source(session: Session, table: str | None, target: Target | None = None) -> AdbcBackend | None:
    """Validate `target`, and return the backend of the readable columns of `table`, or None without a table."""
    if table is None:
        if target:
            target.validate()
        return None
    backend = AdbcBackend(session, table, target=target)
    backend.drop_denied_columns()
    return backend


def _write_result(models: Models, target: Target | None) -> pa.Table:
    """Return the rows of `models`, after uploading them, with the descriptions, to `target` if there is one."""
    rows = write_models(models)
    if target:
        target.upload_table(append_descriptions(rows, models))
    return rows
