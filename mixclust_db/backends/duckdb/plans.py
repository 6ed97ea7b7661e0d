"""The query plan of each call. A plan adds steps (see steps.py) to a `QueryBuilder`, and returns the final SELECT.

An ordinary call needs no plan of its own: `plan_call` derives one from its declaration.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mixclust_db.backends.base import drive_fit, drive_passes
from mixclust_db.backends.duckdb import steps
from mixclust_db.backends.duckdb.objects.plans import order_objects, plan_source
from mixclust_db.backends.duckdb.query_builder import (
    MAX_MODEL_ROWS,
    ROW,
    QueryBuilder,
    Relation,
    State,
    build_name_filter,
    build_ordered_subquery,
    build_row_call,
    serialize_options,
)
from mixclust_db.backends.duckdb.sampling import plan_sampled_scan
from mixclust_db.backends.duckdb.templates import (
    Sql,
    join_with_commas,
    quote_identifier,
    quote_literal,
    render_template,
    wrap_in_parentheses,
)
from mixclust_db.io.optional_outputs import OPTIONAL_OUTPUTS_TYPE
from mixclust_db.io.scorer import ROW_SCORES_TYPE
from mixclust_db.operations.refine import get_pass_count

# For each output of `predict`: the alias of the UDF call that computes it, the UDF, and the output's expression.
_OUTPUT_UDFS = {
    "cluster": ("_mixclust_cluster", steps.predict_clusters, "nullif(_mixclust_cluster, 0)"),
    **{name: ("_mixclust_scores", steps.score_rows, f"_mixclust_scores.{name}") for name in ROW_SCORES_TYPE.names},
    **{
        name: ("_mixclust_optional", steps.compute_optional_outputs, f"_mixclust_optional.{name}")
        for name in OPTIONAL_OUTPUTS_TYPE.names
    },
}
_NATIVE_UDFS = (steps.predict_clusters, steps.score_rows)


def plan_call(query: QueryBuilder) -> Sql:
    """Plan `query.call`, and return its final SELECT."""
    call = query.call
    if call.name in _SPECIAL_PLANS:
        return _SPECIAL_PLANS[call.name](query)
    if call.row_function:
        return _plan_predict(query)
    if call.aggregator and query.options.source is not None:
        return _plan_aggregation(query)
    return _plan_function(query)


def _plan_function(query: QueryBuilder) -> Sql:
    """Plan a call of `Call.function` on the models that the arguments name."""
    options = query.options
    models = [] if options.model is None else [_plan_model_load(query)]
    models += [_plan_load(query, text, "models") for text in options.models]
    return query.select_result(steps.call_function, quote_literal(query.call.name), *models, *_plan_previous(query))


def _plan_aggregation(query: QueryBuilder) -> Sql:
    """Plan a scan by `Call.aggregator`: create, update and finalize."""
    source, call_name = plan_source(query), quote_literal(query.call.name)
    aggregator = query.add_step(steps.create_aggregator, call_name, _plan_model_load(query), source.schema)
    for _ in range(query.call.scan_count - 1):
        aggregator = query.add_step(steps.create_next_aggregator, query.add_scan(aggregator, source))
    return query.select_result(steps.finalize_aggregator, query.add_scan(aggregator, source))


def _plan_load(query: QueryBuilder, text: str, argument: str) -> State:
    """Plan the loading of the model table that `text`, the value of `argument`, names."""
    is_object_id_inferred = (
        argument == "model" and query.reads_source and "object_id" not in query.given_options.get_explicit_values()
    )
    rows = render_template("model_rows", model=query.resolve_table(text, argument), limit=Sql(str(MAX_MODEL_ROWS)))
    return query.add_step(
        steps.load_model_rows,
        wrap_in_parentheses(rows),
        quote_literal(argument),
        quote_literal(text),
        Sql(str(is_object_id_inferred)),
    )


def _plan_model_load(query: QueryBuilder) -> State:
    return _plan_load(query, query.options.model or "", "model")


def _plan_previous(query: QueryBuilder) -> list[State]:
    """Plan the loading of `previous`, and return it as a list of one step input, or of none."""
    previous = query.options.previous
    return [] if previous is None else [_plan_load(query, previous, "previous")]


def _plan_fit(query: QueryBuilder) -> Sql:
    return query.select_result(steps.get_models, _plan_fit_stages(query, plan_source(query), will_score=False))


def _plan_cluster(query: QueryBuilder) -> Sql:
    source = plan_source(query)
    models = _plan_fit_stages(query, source, will_score=True)
    if not query.options.object_id:
        source = replace(source, table=wrap_in_parentheses(render_template("unpruned", source=source.table)))
    return _plan_scoring(query, models, source)


def _plan_fit_stages(query: QueryBuilder, source: Relation, will_score: bool) -> State:
    """Plan a whole fit, and return its models. With `will_score`, the output names are validated before the scan."""
    if not query.is_previous_unknown:
        query.options.validate_for_fit()

    def plan_scan() -> State:
        aggregator = query.add_step(
            steps.create_fit_aggregator,
            source.schema,
            Sql(str(will_score)),
            serialize_options(query.given_options),
            serialize_options(query.projection_options),
            *_plan_previous(query),
        )
        if query.options.sample:
            return plan_sampled_scan(query, aggregator, source)
        return query.add_step(steps.finalize_aggregator, query.add_scan(aggregator, source))

    def plan_renumbering(models: State) -> State:
        return query.add_step(steps.renumber_clusters, models)

    return drive_fit(
        query.options.passes or 0,
        run_scan=plan_scan,
        run_pass=partial(_plan_refine_pass, query, source),
        renumber_clusters=plan_renumbering,
    )


def _plan_refine(query: QueryBuilder) -> Sql:
    models = _plan_model_load(query)
    if pass_count := get_pass_count(query.options):
        models = drive_passes(models, pass_count, partial(_plan_refine_pass, query, plan_source(query)))
    return query.select_result(steps.get_models, models)


def _plan_refine_pass(query: QueryBuilder, source: Relation, models: State, recentre: bool) -> State:
    """Plan one pass of Phase 4, and return the refined models."""
    source = order_objects(source) if query.options.object_id else source
    stream = query.add_step(steps.create_refine_pass, models, source.schema, Sql(str(recentre)))
    subtotal_lists = build_row_call(steps.compute_subtotals, source.row)
    subtotals = Sql(f"SELECT unnest({subtotal_lists}) AS subtotal FROM {query.attach_state(stream, source)}")
    sums = render_template("phase4", subtotals=build_ordered_subquery(subtotals))
    return query.add_step(steps.finalize_refine_pass, stream, wrap_in_parentheses(sums))


def _plan_predict(query: QueryBuilder) -> Sql:
    return _plan_scoring(query, _plan_model_load(query), plan_source(query))


def _plan_scoring(query: QueryBuilder, models: State, source: Relation) -> Sql:
    """Plan the outputs of `predict`, followed by those of `Call.row_function` if the call has one."""
    call, prefix = query.call, query.options.prefix
    scorer = query.add_step(steps.create_scorer, quote_literal(call.name), models, source.schema)
    udfs, outputs = {}, {}
    for name in query.options.outputs:
        alias, udf, outputs[name] = _OUTPUT_UDFS[name]
        udfs[alias] = udf
    if call.row_function and call.schema:
        udfs["_mixclust_extra"] = steps.ROW_FUNCTION_BY_CALL[call.name]
        outputs |= {name: f"_mixclust_extra.{quote_identifier(name)}" for name in call.schema.names}
    scored = render_template(
        "predict",
        source_columns=source.output_columns or Sql(f"* EXCLUDE (_mixclust_handle, {ROW}, {join_with_commas(udfs)})"),
        outputs=join_with_commas(f"{value} AS {quote_identifier(prefix + name)}" for name, value in outputs.items()),
        udf_calls=join_with_commas(
            f"{build_row_call(udf, ROW, udf in _NATIVE_UDFS)} AS {alias}" for alias, udf in udfs.items()
        ),
        row=source.row,
        source=query.attach_state(scorer, source, is_output=True),
    )
    return query.release_objects_after(scored, scorer)


def _plan_evaluate(query: QueryBuilder) -> Sql:
    source, options = query.resolve_source_rows(), query.options
    is_truth, is_found = (build_name_filter([name or "", "_mixclust_none"]) for name in (options.truth, options.found))
    counts = render_template("contingency", source=source.table, is_truth=is_truth, is_found=is_found)
    return query.select_result(steps.evaluate_contingency_table, source.schema, wrap_in_parentheses(counts))


def _plan_dissimilarity(query: QueryBuilder) -> Sql:
    source = plan_source(query)
    comparer = query.add_scan(query.add_step(steps.create_object_comparer, source.schema), source)

    # Rank the objects that have an id from 0, in the order of their ids.
    ids = [quote_identifier(name) for name in query.options.object_id]
    objects = f"(SELECT {source.output_columns}, _mixclust_object FROM {source.table})"
    rank = f"row_number() OVER (ORDER BY {join_with_commas(ids)}) - 1"
    ranked = query.add_cte(Sql(f"SELECT *, {rank} AS _mixclust_rank FROM {objects} WHERE {ids[0]} IS NOT NULL"))
    object_indices = Sql(f"(SELECT list(_mixclust_object ORDER BY _mixclust_rank) FROM {ranked})")
    comparer = query.add_step(steps.build_object_index, comparer, object_indices, frees_objects=True)

    object_id = ids[0] if len(ids) == 1 else f"struct_pack({join_with_commas(ids)})"
    ranked_ids = Sql(f"(SELECT {object_id} AS a, _mixclust_rank FROM {ranked})")
    row = Sql("struct_pack(_mixclust_rank, _mixclust_handle)")
    padded_row = Sql("struct_pack(_mixclust_rank, _mixclust_padding, _mixclust_handle)")
    return render_template(
        "dissimilarity",
        padding_count=build_row_call(steps.count_padding_rows, row),
        neighbours=build_row_call(steps.find_neighbours, padded_row),
        objects=query.attach_state(comparer, replace(source, table=ranked_ids)),
        ranked_ids=ranked_ids,
        order=Sql("1, 3, 2" if query.options.top else "1, 2"),
    )


_SPECIAL_PLANS: dict[str, Callable[[QueryBuilder], Sql]] = {
    "fit": _plan_fit,
    "cluster": _plan_cluster,
    "refine": _plan_refine,
    "predict": _plan_predict,
    "evaluate": _plan_evaluate,
    "dissimilarity": _plan_dissimilarity,
}
