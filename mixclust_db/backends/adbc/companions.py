"""The companion tables of a stored model, which let plain SQL read and apply it.

Beside the model table `segments` they are:

- `segments__mixclust_clusters`, `..._profile` and `..._stability`: the results of those calls, with lists as JSON text.
- `segments__mixclust_queries`: the JSON of each template of sqlgen/templates.py, split into numbered parts. A listing
  has an empty template. A query or listing that the model does not support has the error message instead.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa
from sqlglot import exp

from mixclust_db.backends.adbc.readable_tables import encode_nested_columns
from mixclust_db.backends.adbc.session import Session
from mixclust_db.backends.adbc.target import open_target
from mixclust_db.engine.model import Models
from mixclust_db.errors import MixclustError
from mixclust_db.operations import get_calls
from mixclust_db.options import Options
from mixclust_db.sqlgen.dialects import Dialect
from mixclust_db.sqlgen.sources import parse_table_name
from mixclust_db.sqlgen.templates import list_template_builders

LISTINGS = ("clusters", "profile", "stability")
MAX_PART_LENGTH = 60_000  # The JSON is ASCII, and a Redshift VARCHAR holds 65,535 bytes.


def store_companions(session: Session, model_table: str, models: Models, source: str | None = None) -> None:
    """Create or replace the companion tables of `model_table`.

    Args:
        session: The open transaction.
        model_table: The name of the model table, which need not exist yet.
        models: Its models, as `read_models` returns them, so with their `model_id`.
        source: The table or SELECT that the call reads, which no companion table may replace.

    Raises:
        MixclustError: A table cannot be written, or `source` reads it.
    """
    dialect = session.require_dialect("into")
    for suffix, rows in build_companions(models, dialect).items():
        table = parse_table_name(model_table, dialect, "into")
        table.set("this", exp.to_identifier(f"{table.name}__mixclust_{suffix}", quoted=table.this.quoted))
        target = open_target(session, dialect.render(table), replace=True)
        if source:
            target.protect_source(source, "table")
        target.validate()
        target.upload_table(rows.rename_columns([*map(dialect.resolve_output_name, rows.column_names)]))


def build_companions(models: Models, dialect: Dialect) -> dict[str, pa.Table]:
    """Return the rows of each companion table, by the suffix of its name."""
    tables = {name: encode_nested_columns(pa.schema(get_calls()[name].schema).empty_table()) for name in LISTINGS}

    def build_listing(name: str) -> dict[str, Any]:
        function = get_calls()[name].function
        assert function is not None
        tables[name] = encode_nested_columns(function(Options(), models))
        return {}

    builders: dict[str, Callable[[], dict[str, Any]]] = {name: partial(build_listing, name) for name in LISTINGS}
    records = []
    for name, build in (builders | list_template_builders(models, dialect)).items():
        try:
            text = json.dumps(build())
        except MixclustError as error:
            text = json.dumps({"error": str(error)})
        records += [
            {"model_id": models[0].model_id, "name": name, "part": part, "body": text[start : start + MAX_PART_LENGTH]}
            for part, start in enumerate(range(0, len(text), MAX_PART_LENGTH), 1)
        ]
    return tables | {"queries": pa.Table.from_pylist(records)}
