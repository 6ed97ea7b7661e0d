"""Cluster a Spark DataFrame. The executors build and merge the CF-trees, and scoring runs as Spark SQL.

The options of each function are those of the SQL call of the same name, as Python values.
"""

from pathlib import Path
from typing import Any, Protocol, cast

from pyspark.sql import DataFrame, SparkSession

from mixclust_db.backends.base import RemoteTable, cluster_source, fit_source, load_models, refine_source, score_source
from mixclust_db.backends.remote_calls import (
    bind_model_calls,
    format_option_names,
    parse_remote_options,
    run_model_call,
)
from mixclust_db.backends.spark.backend import SparkBackend
from mixclust_db.engine.model import Models
from mixclust_db.io.files import StrPath
from mixclust_db.io.model_writer import write_models
from mixclust_db.operations import get_calls
lazy from mixclust_db.report import fetch_source_results, write_page

__all__ = [
    "cluster",
    "clusters",
    "drift",
    "fit",
    "outcomes",
    "predict",
    "profile",
    "refine",
    "report",
    "rules",
    "stability",
    "transitions",
    "update",
]


def fit(source: DataFrame, *, previous: Any = None, **options: Any) -> DataFrame:
    """Fit a model on the executors. The jobs run immediately, and only the model reaches the driver.

    Args:
        source: The rows to cluster, as a batch DataFrame.
        previous: A model whose options, cluster ids and names carry over, in any form that `predict` accepts.
        **options: The options of the SQL call `fit`, such as `k`, `exclude` and `object_id`.

    Returns:
        The rows of the model table.

    Raises:
        MixclustError: An argument is invalid, or the source has no usable data.
    """
    fit_options = parse_remote_options("fit", options)
    previous_models = () if previous is None else _collect_models(previous, "previous")
    models = fit_source(SparkBackend(source), fit_options, previous_models)
    return source.sparkSession.createDataFrame(write_models(models))


def predict(model: Any, source: DataFrame, **options: Any) -> DataFrame:
    """Assign each row (or object) of `source` to a cluster of `model`.

    Args:
        model: The rows of a model table: a Spark DataFrame, a `mixclust_db.Model`, or an object that exports an Arrow
            stream, such as an Arrow table or a DuckDB relation.
        source: The rows to score, as a batch DataFrame.
        **options: The options of the SQL call `predict`, such as `prefix` and `as_of`.

    Returns:
        A lazy DataFrame with the columns of `source` (or the object id and a row count), and `cluster`, `distance`,
        `confidence` and `is_outlier`.

    Raises:
        MixclustError: An argument is invalid, or the source does not match the model.
    """
    models, predict_options = _collect_models(model, "model"), parse_remote_options("predict", options)
    return cast(DataFrame, score_source(SparkBackend(source), models, predict_options))


def cluster(source: DataFrame, *, previous: Any = None, **options: Any) -> DataFrame:
    """Run `fit` and then `predict` on `source`.

    Args:
        source: The rows to cluster, as a batch DataFrame.
        previous: A model whose options, cluster ids and names carry over, in any form that `predict` accepts.
        **options: The options of the SQL call `cluster`, which are those of `fit`, `prefix` and `outputs`.

    Returns:
        The lazy DataFrame that `predict` returns.

    Raises:
        MixclustError: An argument is invalid, or the source has no usable data.
    """
    cluster_options = parse_remote_options("cluster", options)
    previous_models = () if previous is None else _collect_models(previous, "previous")
    return cast(DataFrame, cluster_source(SparkBackend(source), cluster_options, previous_models)[1])


def refine(model: Any, source: DataFrame, **options: Any) -> DataFrame:
    """Recompute the centres of `model` from `source`, on the executors.

    Args:
        model: The model, in any form that `predict` accepts.
        source: The rows to assign to the clusters, as a batch DataFrame.
        **options: The options of the SQL call `refine`, such as `passes` (1 by default).

    Returns:
        The rows of the refined model table, with the same cluster ids.

    Raises:
        MixclustError: An argument is invalid, or the source is empty or does not match the model.
    """
    models, refine_options = _collect_models(model, "model"), parse_remote_options("refine", options)
    refined_models = refine_source(SparkBackend(source), models, refine_options)
    return source.sparkSession.createDataFrame(write_models(refined_models))


class _ModelCall(Protocol):
    def __call__(self, model: Any, source: DataFrame | None = None, **options: Any) -> DataFrame: ...


def _define_call(name: str) -> _ModelCall:
    """Return the public function of the declared call `name`, which runs its aggregator on the executors."""
    call = get_calls()[name]

    def run_call(model: Any, source: DataFrame | None = None, **options: Any) -> DataFrame:
        call_options, backend = parse_remote_options(name, options), None if source is None else SparkBackend(source)
        result = run_model_call(name, _collect_models(model, "model"), backend, call_options)
        frame = next((value for value in (source, model) if isinstance(value, DataFrame)), None)
        session = SparkSession.active() if frame is None else frame.sparkSession
        return session.createDataFrame(write_models(result) if isinstance(result, tuple) else result)

    run_call.__name__ = run_call.__qualname__ = name
    run_call.__doc__ = f"""{call.summary}

    Args:
        model: The model, in any form that `predict` accepts.
        source: The rows to read, as a batch DataFrame.{" It is optional." * bool(call.function)}
        **options: The options of the SQL call `{name}`: {format_option_names(name)}.

    Returns:
        The rows of the SQL call. The jobs run immediately, and only these rows reach the driver.

    Raises:
        MixclustError: An argument is invalid, or the source does not match the model.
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


def report(model: Any, source: DataFrame | None = None, *, path: StrPath | None = None, **options: Any) -> Path:
    """Write the report of `model` to an HTML file on the driver.

    Args:
        model: The model, in any form that `predict` accepts.
        source: Rows from which to add exact sizes, outcomes, rules and transitions. They are scanned several times.
        path: The file to write or replace, as in `Model.report`.
        **options: With `source`, the options of `Model.report`.

    Returns:
        The path of the file.

    Raises:
        MixclustError: An argument is invalid, the source does not match the model, or the file cannot be written.
    """
    models = _collect_models(model, "model")
    run_call = None if source is None else bind_model_calls(models, SparkBackend(source))
    return write_page(models, fetch_source_results(models, run_call, options), path)


def _collect_models(model: Any, argument: str) -> Models:
    """Load `model`, the value of `argument`, on the driver."""
    if isinstance(model, DataFrame):
        model = RemoteTable(fetch_empty=model.limit(0).toArrow, fetch_all=model.toArrow)
    return load_models(model, argument)
