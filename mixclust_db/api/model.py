"""`fit`, `cluster`, and the methods of `Model` that store it, score with it or derive another model."""

import os
from collections.abc import Mapping
from datetime import date
from typing import Any, Self, Unpack

import pyarrow as pa
from duckdb import DuckDBPyConnection, DuckDBPyRelation

from mixclust_db.api.analysis import AnalysisMethods
from mixclust_db.api.options import (
    Columns,
    FitOptions,
    MergeOptions,
    ReclusterOptions,
    ScoringOptions,
)
from mixclust_db.api.runner import (
    bind_arguments,
    get_thread_connection,
    label_data,
    run_call,
)
from mixclust_db.backends.duckdb.catalog import fetch_model, store_table, validate_model_path
from mixclust_db.backends.duckdb.client import build_call_sql, fill_object_id, translate_errors
from mixclust_db.backends.duckdb.templates import quote_identifier, quote_literal
from mixclust_db.connection import register
from mixclust_db.errors import MixclustError
from mixclust_db.io.dataframes import (
    Data,
    FrameLibrary,
    detect_frame_library,
)
from mixclust_db.io.files import StrPath, write_atomically
from mixclust_db.io.model_reader import read_models
lazy from mixclust_db.report.overview import build_overview

_RELATION_ALIAS = "_mixclust_relation"
_MACRO_CATALOG_QUERY = "FROM duckdb_databases() WHERE database_name = 'mixclust' AND path IS NULL"


def fit(data: Data, *, connection: DuckDBPyConnection | None = None, **options: Unpack[FitOptions]) -> Model:
    """Find the clusters in `data`.

    Args:
        data: A pandas or Polars frame, an Arrow table, dataset or stream, a dict of columns, a DuckDB relation,
            a path or a SELECT.
        connection: The connection to run on. `data` may then name one of its tables, which is read without a copy.
        **options: The options of the SQL call `fit`, such as `k=4` or `exclude=["id"]`. `previous` may be a `Model`.

    Returns:
        The fitted model.

    Raises:
        MixclustError: If an option is invalid, or `data` cannot be read or has nothing to cluster.
    """
    # A relation may wrap a stream, so it is read without a copy only if the fit scans once and has no other input.
    if isinstance(data, DuckDBPyRelation) and not (connection or options.get("passes") or options.get("previous")):
        with translate_errors():
            if _query_relation(data, _MACRO_CATALOG_QUERY).num_rows:
                return Model(_query_relation(data, f"FROM {build_call_sql('fit', source=_RELATION_ALIAS, **options)}"))
    rows = run_call("fit", connection, source=data, **_load_previous(options, connection))
    return Model(rows, detect_frame_library(data))


def cluster(
    data: Data,
    *,
    prefix: str = "",
    outputs: Columns | None = None,
    connection: DuckDBPyConnection | None = None,
    **options: Unpack[FitOptions],
) -> Any:
    """Fit a model on `data`, and label the same data with it.

    Args:
        data: The rows to cluster, as for `fit`.
        prefix: A prefix for the names of the added columns.
        outputs: The columns to add, in place of the default four. Others are `name`, `probabilities` and `as_of`.
        connection: The connection to run on, as for `fit`.
        **options: The options of `fit`.

    Returns:
        The frame that `Model.predict` returns.

    Raises:
        MixclustError: For the same causes as `fit`, or if an added column already exists.
    """
    return label_data(
        "cluster", data, connection, prefix=prefix, outputs=outputs, **_load_previous(options, connection)
    )


class Model(AnalysisMethods):
    """An immutable fitted model.

    A method that takes data returns the same type of frame: pandas, Polars, or else Arrow.

    Args:
        rows: The model table, as the SQL calls return and read it.
        frames: The type of frame that methods without data return: "arrow", "pandas" or "polars". `fit` sets it to
            the type of its data.

    Raises:
        MixclustError: If `rows` is not an Arrow table, or `frames` is unknown.
    """

    @classmethod
    def load(
        cls, name: StrPath, *, connection: DuckDBPyConnection | None = None, frames: FrameLibrary = "arrow"
    ) -> Self:
        """Read a stored model.

        Args:
            name: The path of a Parquet file or, with `connection`, the name of a table.
            connection: The connection that holds the table.
            frames: The type of frame that methods without data return.

        Returns:
            The model.

        Raises:
            MixclustError: If `name` does not exist or does not hold a valid model.
        """
        with translate_errors():
            model = cls(fetch_model(connection or get_thread_connection(), os.fspath(name)), frames)
        model._models = read_models(model.rows, f"'{name}'")  # Validate now, so that the error can give the name.
        return model

    def save(self, name: StrPath, *, connection: DuckDBPyConnection | None = None, replace: bool = False) -> None:
        """Store the model atomically.

        Args:
            name: A path that ends in `.parquet` or, with `connection`, the name of a table.
            connection: The connection in which to create the table.
            replace: Whether an existing table may be replaced. A file is always replaced.

        Raises:
            MixclustError: If the file cannot be written, or the table exists and `replace` is false.
        """
        with bind_arguments(connection, {"model": self}) as (con, arguments):
            query = f"FROM {quote_identifier(arguments['model'])}"
            if connection:
                store_table(con, query, os.fspath(name), replace)
            else:
                with write_atomically(validate_model_path(name)) as temp_path:
                    con.execute(f"COPY ({query}) TO {quote_literal(str(temp_path))} (FORMAT parquet)")

    @property
    def k(self) -> int:
        """The number of clusters; with `partition_by`, the maximum over the partitions."""
        return max(model.k for model in self._models)

    @property
    def options(self) -> dict[str, Any]:
        """The options of the fit that differ from their defaults."""
        return self._models[0].options.to_dict()

    def predict(
        self,
        data: Data,
        *,
        prefix: str = "",
        outputs: Columns | None = None,
        connection: DuckDBPyConnection | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Any:
        """Assign each row or object of `data` to a cluster.

        Args:
            data: The rows to label, as for `fit`.
            prefix: A prefix for the names of the added columns.
            outputs: The columns to add, in place of the default four. Others are `name`, `probabilities` and `as_of`.
            connection: The connection to run on, as for `fit`.
            **options: `object_id`, which defaults to that of the fit, `as_of`, and for a file `encoding` or `sheet`.

        Returns:
            `data` with the columns `cluster`, `distance`, `confidence` and `is_outlier`. A model of objects returns
            one row for each object.

        Raises:
            MixclustError: If `data` lacks a column that the model uses, or an added column already exists.
        """
        options_with_id = fill_object_id(self._models, options)
        return label_data("predict", data, connection, model=self, prefix=prefix, outputs=outputs, **options_with_id)

    def to_sql(
        self,
        source: str,
        *,
        dialect: str | None = None,
        object_id: Columns | None = None,
        as_of: date | str | None = None,
        prefix: str = "",
        outputs: Columns | None = None,
    ) -> str:
        """Generate a plain SELECT that scores a table as `predict` does.

        Args:
            source: The name of the table, or a SELECT. It is not read, so it may be in another database.
            dialect: The SQL dialect. The default is "duckdb".
            object_id: As for `predict`.
            as_of: As for `predict`.
            prefix: A prefix for the names of the added columns.
            outputs: The columns to add, as for `predict`.

        Returns:
            The text of the query.

        Raises:
            MixclustError: If the dialect is unknown, or the method has no SQL form.
        """
        if not isinstance(source, str):
            raise MixclustError(f"source must be the name of a table or a SELECT, but it is a {type(source).__name__}.")
        options = {"dialect": dialect, "object_id": object_id, "as_of": as_of, "prefix": prefix, "outputs": outputs}
        return str(self._scan_source("to_sql", source, None, **options)["sql"][0].as_py())

    def update(
        self,
        data: Data,
        *,
        new_objects: bool | None = None,
        connection: DuckDBPyConnection | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Self:
        """Return a model to which the rows of `data` are added, with the same cluster ids.

        Args:
            data: The new rows, as for `fit`.
            new_objects: Declares that the model holds none of these objects. A model of objects requires it.
            connection: The connection to run on, as for `fit`.
            **options: As for `predict`.

        Raises:
            MixclustError: If `data` lacks a column that the model uses, or the method is `k_mv_rep`.
        """
        return type(self)(
            self._scan_source("update", data, connection, new_objects=new_objects, **options), self.frames
        )

    def refine(
        self,
        data: Data,
        *,
        passes: int | None = None,
        connection: DuckDBPyConnection | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Self:
        """Return a model whose centres are recomputed from `data`, with the same cluster ids.

        Args:
            data: The rows to assign to the clusters, as for `fit`.
            passes: The number of passes. The default is 1.
            connection: The connection to run on, as for `fit`.
            **options: As for `predict`.

        Raises:
            MixclustError: If `data` is empty or lacks a column that the model uses.
        """
        return type(self)(self._scan_source("refine", data, connection, passes=passes, **options), self.frames)

    def recluster(self, **options: Unpack[ReclusterOptions]) -> Self:
        """Return a model with other clusters of the same rows, without reading them.

        Args:
            **options: The options of the SQL call `recluster`, such as `k=3`. `previous` may be a `Model`.

        Raises:
            MixclustError: If an option is invalid.
        """
        return type(self)(run_call("recluster", None, model=self, **options), self.frames)

    def rename(self, names: Mapping[int, str]) -> Self:
        """Return a model with the same clusters, and with `names`.

        Args:
            names: A name by cluster id, as in `{1: "loyal"}`. Other clusters keep their names.

        Raises:
            MixclustError: If the model has no cluster with one of the ids.
        """
        return self.recluster(names=names or {})  # Without `names`, the call would choose new clusters.

    def merge(self, *others: Model, **options: Unpack[MergeOptions]) -> Self:
        """Return one model of the rows of this one and of `others`, without reading them.

        Args:
            *others: Models that were fitted on other rows with the same columns.
            **options: The options of the SQL call `merge`, such as `k=4`. `previous` may be a `Model`.

        Raises:
            MixclustError: If the models are incompatible, or an option is invalid.
        """
        for other in others:
            if not isinstance(other, Model):
                raise MixclustError(
                    f"merge takes Model arguments, as in a.merge(b, c), but got a {type(other).__name__}."
                )
        return type(self)(run_call("merge", None, models=[self, *others], **options), self.frames)

    def __repr__(self) -> str:
        return build_overview(self._models).to_text()

    def _repr_html_(self) -> str:
        return build_overview(self._models).to_html()


def _load_previous(options: Mapping[str, Any], connection: DuckDBPyConnection | None) -> dict[str, Any]:
    """Return `options` with `previous` as a `Model`, so that its options are known even if it is a temp table."""
    previous = options.get("previous")
    if isinstance(previous, str | os.PathLike):
        previous = Model.load(previous, connection=connection and register(connection))
    elif not (previous is None or isinstance(previous, Model)):
        with bind_arguments(connection, {"previous": previous}) as (con, arguments):
            previous = Model(fetch_model(con, arguments["previous"]))
    return {**options, "previous": previous}


def _query_relation(relation: DuckDBPyRelation, query: str) -> pa.Table:
    """Run `query` on the connection of `relation`, where `_RELATION_ALIAS` names it. This avoids copying its rows."""
    result = relation.query(_RELATION_ALIAS, query)
    assert result is not None
    return result.to_arrow_table()
