"""Runs one request of the `mixclust_model` materialization over an ADBC connection."""

import json
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from mixclust_db import warehouse
from mixclust_db.backends.adbc.companions import store_companions
from mixclust_db.backends.adbc.readable_tables import append_descriptions
from mixclust_db.backends.adbc.session import open_transaction, wrap_driver_errors
from mixclust_db.backends.adbc.target import open_target
from mixclust_db.backends.base import load_models
from mixclust_db.engine.model import Models
from mixclust_db.errors import MixclustError
from mixclust_db.io.model_reader import read_models
from mixclust_db.io.model_writer import write_models


class FitRequest(NamedTuple):
    """What the materialization asks for. dbt/macros/mixclust_model.sql builds it."""

    adapter: str  # The `type` of the profile's target.
    name: str  # The name of the dbt model.
    table: str  # The model table, in the SQL of the database.
    action: Literal["fit", "refit", "update", "keep"]  # "keep" applies the names, and stores the companion tables.
    source: str | None  # The SELECT of the rows to read.
    sql_header: str | None
    privileges_statement: str | None  # Gives the companion tables the privileges of the model.
    options: dict[str, Any]  # Those of the call `fit` or `update`.
    old_names: dict[str, str]  # The names, by id, that the config had in the previous run.
    state: dict[str, Any]  # The value of the column `dbt_state`. Its "names" are those of the config.


def run_request(connection: Any, request: FitRequest) -> None:
    """Compute the model of `request`, and only then replace its table and the companion tables."""
    if request.sql_header:
        with open_transaction(connection), wrap_driver_errors(), connection.cursor() as cursor:
            cursor.executescript(request.sql_header)
    rows = write_models(_apply_names(_compute_models(connection, request), request))
    models = read_models(rows)
    state = pc.if_else(pc.equal(rows["line"], 1), json.dumps(request.state), pa.scalar(None, pa.string()))
    with open_transaction(connection) as session:
        target = open_target(session, request.table, replace=True)
        target.validate()
        # The model is last, so that it survives a failure in a database that has no transactions.
        store_companions(session, request.table, models, request.source)
        target.upload_table(append_descriptions(rows, models).append_column("dbt_state", state))
        if request.privileges_statement:  # Before the commit, so that default privileges never apply to a new table.
            session.execute_statement(request.privileges_statement)


def _compute_models(connection: Any, request: FitRequest) -> Models:
    source = request.source or ""
    if request.action in ("fit", "refit"):
        previous = request.table if request.action == "refit" else None
        return load_models(warehouse.fit(connection, source, previous=previous, **request.options))
    if request.action == "update":
        return load_models(warehouse.update(connection, request.table, source, **request.options))
    return load_models(warehouse.load_model(connection, request.table))


def _apply_names(models: Models, request: FitRequest) -> Models:
    """Replace the names that the config gave. An unchanged name may belong to an id that a refit has retired."""
    new_names: dict[str, str] = request.state["names"]
    ids = [str(cluster_id) for cluster_id in sorted({int(cluster_id) for model in models for cluster_id in model.ids})]
    for cluster_id, name in new_names.items():
        if cluster_id not in ids and name != request.old_names.get(cluster_id):
            raise MixclustError(
                f"names has the id {cluster_id}, but the clusters of {request.name} are {', '.join(ids)}."
            )
    renamed = []
    for model in models:
        kept = {key: name for key, name in model.names.items() if str(key) not in request.old_names}
        given = {key: new_names[str(key)] for key in model.ids.tolist() if str(key) in new_names}
        renamed.append(replace(model, names=kept | given))
    return tuple(renamed)
