"""The Python side of the queries in plans.py: adapters from SQL values to the functions in operations/."""

import json
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from mixclust_db.backends.base import load_models
from mixclust_db.backends.duckdb.query_builder import is_column_read
from mixclust_db.backends.duckdb.udf_registry import register_row_function, register_step
from mixclust_db.engine.lifecycle.refinement import PartialSums
from mixclust_db.engine.model import Models
from mixclust_db.errors import MixclustError, OptionReference
from mixclust_db.io.arrow_utils import build_list_array
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.batching import DUCKDB_CHUNK_ROWS, Batcher
from mixclust_db.io.optional_outputs import OPTIONAL_OUTPUTS_TYPE, OutputScorer
from mixclust_db.io.schema import SourceSchema, parse_schema
from mixclust_db.io.scorer import ROW_SCORES_TYPE, Scorer
from mixclust_db.operations import get_calls, predict
from mixclust_db.operations.base import Aggregator
from mixclust_db.operations.dissimilarity import ObjectComparer
from mixclust_db.operations.evaluate import evaluate_clusters
from mixclust_db.operations.fit import FitAggregator, renumber_after_passes, resolve_fit_options
from mixclust_db.operations.refine import RefineAggregator
from mixclust_db.options import Options

# Steps of all calls


@register_step("load_models")
def load_model_rows(options: Options, rows: pa.Table, argument: str, text: str, is_object_id_inferred: bool) -> Models:
    """Return the models in `rows`, the table that `text`, the value of `argument`, names."""
    models = load_models(rows, argument, text)
    if is_object_id_inferred:
        _validate_planned_option("object_id", options.object_id, models[0].options.object_id, "the model")
    return models


def _validate_planned_option(option: str, planned: Any, actual: Any, model_role: str) -> None:
    """Raise MixclustError if the query was `planned` with another value of `option` than the model's `actual` one.

    That happens if the planner's cursor saw no model, or another one. `model_role` names the model in the message.
    """
    if planned == actual:
        return
    value = actual[0] if isinstance(actual, tuple) and len(actual) == 1 else actual
    raise MixclustError(
        t"{option} could not be read from {model_role} while the query was planned, when only committed tables, "
        t"views and files are visible (no CTE, temp table or data frame); add {OptionReference(option, value)}, "
        t"or store the model in a table and commit."
    )


@register_step("call_function")
def call_function(options: Options, call_name: str, *models: Models) -> pa.Table | Models:
    function = get_calls()[call_name].function
    assert function is not None
    return function(options, *models)


@register_step("create_aggregator")
def create_aggregator(options: Options, call_name: str, models: Models, columns: pa.Table) -> Aggregator[Any]:
    factory = get_calls()[call_name].aggregator
    assert factory is not None
    return factory(models, parse_schema(columns), options)


@register_step("create_next_aggregator")
def create_next_aggregator(options: Options, aggregator: Aggregator[Callable[[], Aggregator[Any]]]) -> Aggregator[Any]:
    return aggregator.finalize()()


@register_step("finalize_aggregator")
def finalize_aggregator[Result](options: Options, aggregator: Aggregator[Result]) -> Result:
    return aggregator.finalize()


@register_step("get_models")
def get_models(options: Options, models: Models) -> Models:
    """Return `models`. It is the last step of a call whose result an earlier step has computed."""
    return models


# fit and cluster


@register_step("create_fit_aggregator")
def create_fit_aggregator(
    planned: Options, columns: pa.Table, will_score: bool, given_json: str, projection_json: str, previous: Models = ()
) -> FitAggregator:
    """Start a fit whose options are those in `given_json`, completed from the actual `previous` model.

    `planned` and `projection_json` are the options that the query and its column selection were planned with.
    """
    schema = parse_schema(columns)
    options = resolve_fit_options(Options.parse(json.loads(given_json)), schema, previous)
    if previous:
        _validate_refit_plan(planned, Options.parse(json.loads(projection_json)), options, schema)
    if will_score:
        predict.check_outputs(schema, options)
    return FitAggregator(options, schema, previous)


def _validate_refit_plan(planned: Options, projection: Options, options: Options, schema: SourceSchema) -> None:
    """Raise MixclustError unless the planned query groups, rescans and reads the source as `options` require."""
    _validate_planned_option("object_id", planned.object_id, options.object_id, "previous")
    _validate_planned_option("passes", planned.passes or 0, options.passes or 0, "previous")
    if options.sample and not options.object_id:
        _validate_planned_option("seed", planned.effective_seed, options.effective_seed, "previous")
    if any(is_column_read(name, options) and not is_column_read(name, projection) for name, _ in schema.columns):
        for option in ("include", "exclude", "totals", "partition_by"):
            _validate_planned_option(option, getattr(projection, option), getattr(options, option), "previous")
        for option in ("row_weight", "event_id"):
            planned_name, name = getattr(projection, option) or "", getattr(options, option) or ""
            _validate_planned_option(option, (planned_name,), (name,), "previous")


@register_step("renumber_clusters")
def renumber_clusters(options: Options, models: Models) -> Models:
    return renumber_after_passes(models, options)


# refine

# DuckDB holds the subtotals until the pass ends, and with more groups its order of addition depends on its threads.
MAX_SUMS_IN_SQL = 1_024
_SUBTOTAL_TYPE = pa.struct(
    {"cluster": pa.int32(), "term": pa.int32(), **dict.fromkeys(("weight", "value", "value_sq"), pa.float64())}
)
_NO_SUBTOTALS = pa.nulls(0, _SUBTOTAL_TYPE)  # `pa.array` would import pandas along with this module.


class SubtotalStream:
    """Drives a `RefineAggregator` whose subtotals are added by the GROUP BY in sql/phase4.sql.

    A subtotal covers DUCKDB_CHUNK_ROWS rows, because DuckDB's chunk boundaries can depend on its threads.
    """

    def __init__(self, aggregator: RefineAggregator) -> None:
        self._aggregator = aggregator
        self._complete_batches: list[Chunks] = []
        self._batcher = Batcher(self._complete_batches.append, DUCKDB_CHUNK_ROWS, DUCKDB_CHUNK_ROWS)
        self._lock = threading.Lock()

    def add_chunk(self, chunk: pa.StructArray) -> list[PartialSums]:
        """Return the subtotals of the batches that `chunk` completes. Beyond MAX_SUMS_IN_SQL, add them here."""
        with self._lock:
            self._batcher.add(chunk)
            subtotals = self._flush_subtotals()
            if self._aggregator.sum_count <= MAX_SUMS_IN_SQL:
                return subtotals
            self._aggregator.add_partial_sums(subtotals)
            return []

    def finalize(self, sql_sums: PartialSums) -> Models:
        """Return the refined models. `sql_sums` is the sum of all that `add_chunk` has returned."""
        self._batcher.flush()
        self._aggregator.add_partial_sums([sql_sums, *self._flush_subtotals()])
        return self._aggregator.finalize()

    def _flush_subtotals(self) -> list[PartialSums]:
        subtotals = [self._aggregator.compute_partial_sums(batch) for batch in self._complete_batches]
        self._complete_batches.clear()
        return subtotals


@register_step("create_refine_pass")
def create_refine_pass(options: Options, models: Models, columns: pa.Table, recentre: bool) -> SubtotalStream:
    return SubtotalStream(RefineAggregator(models, parse_schema(columns), options, recentre))


@register_row_function("mixclust_compute_subtotals", pa.list_(_SUBTOTAL_TYPE))
def compute_subtotals(stream: SubtotalStream, chunk: pa.StructArray) -> pa.Array:
    """Return a list for each row of `chunk`. The first holds all subtotals, and the others are empty."""
    subtotals = [
        pa.StructArray.from_arrays([subtotal.cluster, subtotal.term, *subtotal.sums], type=_SUBTOTAL_TYPE)
        for subtotal in stream.add_chunk(chunk)
    ]
    offsets = np.full(len(chunk) + 1, sum(map(len, subtotals)), np.int32)
    offsets[0] = 0
    return pa.ListArray.from_arrays(offsets, pa.concat_arrays(subtotals) if subtotals else _NO_SUBTOTALS)


@register_step("finalize_refine_pass")
def finalize_refine_pass(options: Options, stream: SubtotalStream, sql_sums: pa.Table) -> Models:
    cluster, term, *sums = (column.to_numpy() for column in sql_sums.columns)
    return stream.finalize(PartialSums(cluster, term, np.array(sums)))


# predict, and the calls with a row function


@register_step("create_scorer")
def create_scorer(options: Options, call_name: str, models: Models, columns: pa.Table) -> Scorer:
    schema = get_calls()[call_name].schema
    return predict.create_scorer(models, parse_schema(columns), options, schema.names if schema else ())


predict_clusters = register_row_function("mixclust_predict_clusters", pa.int32())(predict.predict_clusters)
score_rows = register_row_function("mixclust_score_rows", ROW_SCORES_TYPE)(predict.score_rows)
compute_optional_outputs = register_row_function("mixclust_compute_optional_outputs", OPTIONAL_OUTPUTS_TYPE)(
    OutputScorer.compute_optional_outputs
)
ROW_FUNCTION_BY_CALL = {
    call.name: register_row_function(f"mixclust_compute_{call.name}", pa.struct(call.schema))(call.row_function)
    for call in get_calls().values()
    if call.row_function
}

# evaluate


@register_step("evaluate")
def evaluate_contingency_table(options: Options, columns: pa.Table, contingency_table: pa.Table) -> pa.Table:
    return evaluate_clusters(options, parse_schema(columns), contingency_table)


# dissimilarity

_NEIGHBOUR_TYPE = pa.struct({"rank": pa.int64(), "dissimilarity": pa.float64()})


@register_step("create_object_comparer")
def create_object_comparer(options: Options, columns: pa.Table) -> ObjectComparer:
    return ObjectComparer(options, parse_schema(columns))


@register_step("build_object_index")
def build_object_index(options: Options, comparer: ObjectComparer, object_indices: list[int] | None) -> ObjectComparer:
    comparer.build_index(object_indices)
    return comparer


@register_row_function("mixclust_count_padding_rows", pa.int64())
def count_padding_rows(comparer: ObjectComparer, chunk: pa.StructArray) -> pa.Array:
    """Return the number of rows that each object is padded to; see sql/dissimilarity.sql."""
    return pa.array(comparer.count_padding_rows(chunk.field("_mixclust_rank").to_numpy()))


@register_row_function("mixclust_find_neighbours", pa.list_(_NEIGHBOUR_TYPE))
def find_neighbours(comparer: ObjectComparer, chunk: pa.StructArray) -> pa.Array:
    """Return the list of neighbours of each object, which is empty in a padding row."""
    is_object = chunk.field("_mixclust_padding").to_numpy() == 0
    neighbours = comparer.find_neighbours(chunk.field("_mixclust_rank").to_numpy()[is_object])
    list_sizes = np.zeros(len(chunk), np.int64)
    list_sizes[is_object] = [len(ranks) for ranks, _ in neighbours]
    ranks = np.concatenate([np.empty(0, np.int64), *(ranks for ranks, _ in neighbours)])
    distances = np.concatenate([np.empty(0), *(distances for _, distances in neighbours)])
    entries = pa.StructArray.from_arrays([ranks, pa.array(distances, mask=np.isnan(distances))], type=_NEIGHBOUR_TYPE)
    return build_list_array(entries, list_sizes)
