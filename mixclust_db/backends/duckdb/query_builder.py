"""Builds the query of a call: a chain of materialized CTEs, each of which runs one Python step.

A step's result stays in Python (see udfs/state.py). Its CTE holds an integer handle to it, and later CTEs depend on
that handle, which fixes the order of the steps.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from mixclust_db.backends.duckdb.model_lookup import Catalog, get_call_observer
from mixclust_db.backends.duckdb.nested_calls import add_recursion_guard, expand_nested_calls
from mixclust_db.backends.duckdb.sources import build_table_expression, is_query
from mixclust_db.backends.duckdb.templates import (
    Sql,
    join_with_commas,
    quote_identifier,
    quote_literal,
    render_template,
    wrap_in_parentheses,
)
from mixclust_db.backends.duckdb.udf_registry import RowFunction, Step, register_step
from mixclust_db.io.model_format import MODEL_SCHEMA
from mixclust_db.io.schema import normalize_name
from mixclust_db.operations import get_calls
from mixclust_db.operations.base import Aggregator, Call
from mixclust_db.operations.option_inheritance import resolve_refit_options
from mixclust_db.options import Options, resolve_object_id

# Far above any model's size, and low enough that a fact table given as a model is rejected quickly.
MAX_MODEL_ROWS = 8_000_000
ROW = Sql("_mixclust_row")  # The alias of `Relation.row`.


@dataclass(frozen=True)
class State:
    """A reference to the result of a step. At most one further step may take it as an input, which frees it."""

    cte_name: Sql

    @property
    def handle(self) -> Sql:
        return Sql(f"(SELECT handle FROM {self.cte_name})")


@dataclass(frozen=True)
class Relation:
    """The rows or objects that a call passes to its UDFs."""

    table: Sql  # A table expression, to put after FROM.
    source_table: Sql  # The user's source, which `schema` describes.
    row: Sql  # The struct that the UDFs receive. Its last fields are the columns named `_mixclust_*`.
    output_columns: Sql | None = None  # The select list that passes through to the output; by default all columns.

    @property
    def schema(self) -> Sql:
        """A step input that `parse_schema` reads: a table of `name` and `type`."""
        return wrap_in_parentheses(render_template("schema", source=self.source_table))


def build_projection(options: Options) -> Sql:
    """Return a COLUMNS expression of the source columns that a call reads, without those of `object_id`."""
    if not (options.include or options.exclude or options.object_id):
        return Sql("COLUMNS(*)")  # DuckDB plans a lambda in time that is quadratic in the number of columns.
    is_required = build_name_filter(_list_required_columns(options))
    is_selected = build_name_filter(options.include) if options.include else f"NOT {build_name_filter(options.exclude)}"
    is_id = build_name_filter(options.object_id)
    return Sql(f"COLUMNS(lambda c: (starts_with(c, '_mixclust_') OR {is_required} OR {is_selected}) AND NOT {is_id})")


def is_column_read(name: str, options: Options) -> bool:
    """Return whether `build_projection(options)` selects the source column `name`, unless it is an object id."""
    key = normalize_name(name)
    if key in map(normalize_name, (*_list_required_columns(options), *options.include)):
        return True
    return not options.include and key not in map(normalize_name, options.exclude)


def _list_required_columns(options: Options) -> tuple[str, ...]:
    """Return the columns that are read regardless of `include` and `exclude`."""
    names = (*options.partition_by, *options.totals, *filter(None, [options.row_weight, options.event_id]))
    # A name with a dot may be a field, which is read with its struct.
    structs = (name[:index] for name in (*names, *options.include) for index, text in enumerate(name) if text == ".")
    return (*names, *structs)


def build_name_filter(names: Iterable[str]) -> Sql:
    """Return a condition that the column name `c` is in `names`. It normalizes `c` as `normalize_name` does."""
    literals = join_with_commas(quote_literal(normalize_name(name)) for name in names)
    return Sql(f"(translate(lower(c), 'ς' || chr(775), 'σ') IN ({literals}))" if literals else "false")


def serialize_options(options: Options) -> Sql:
    """Return `options` as a SQL literal of JSON, which `Options.parse` reads back."""
    return quote_literal(json.dumps(options.get_explicit_values()))


def build_ordered_subquery(select: Sql) -> Sql:
    """Return `select` as a subquery that one thread at a time evaluates, in the order of its source."""
    # DuckDB does not parallelize below a percentage limit. Row numbers would materialize a JOIN or a UNION first.
    return Sql(f"(FROM ({select}) LIMIT 100 PERCENT)")


def build_row_call(function: RowFunction | str, row: Sql, has_native_version: bool = False) -> Sql:
    """Return the expression that calls a UDF on the struct `row`. A NULL result raises the error of its state.

    With `has_native_version`, the UDF gets only the chunks that its version in udfs/native.py declines.
    """
    sql_name = function if isinstance(function, str) else function.sql_name
    calls = [f"{quote_identifier(sql_name)}({row})", "error(mixclust_get_error(_mixclust_handle))"]
    if has_native_version:
        calls.insert(0, f"mixclust.main.{quote_identifier(f'_{sql_name}')}(_mixclust_handle, {row})")
    return Sql(f"coalesce({join_with_commas(calls)})")


def get_result_udf_name(call: Call) -> str:
    """Return the name of the UDF that runs the last step of `call`. A UDF has a fixed result type."""
    return "mixclust_finalize_model" if call.schema is MODEL_SCHEMA else f"mixclust_finalize_{call.name}"


@register_step("update_with_objects")
def _update_with_objects(options: Options, aggregator: Aggregator[Any], objects: Iterable[pa.StructArray]) -> Any:
    """Update `aggregator` with the grouped objects, which are in Python already, and return it."""
    for batch in objects:
        aggregator.update(batch)
    return aggregator


@register_step("release_objects")
def _release_objects(options: Options, state: Any, row_count: int) -> Any:
    """Return `state`. The step exists to free the objects, and `row_count` to make it wait for their last reader."""
    return state


class QueryBuilder:
    """Collects the CTEs of one call.

    Attributes:
        given_options: The options as the user gave them.
        options: The options that the steps receive. `inherit_options` completes them from the call's model.
        projection_options: The options that select the source columns to read.
        is_previous_unknown: True if the options of `previous` could not be read at bind time.
        reads_source: True if the call scans `source`.
    """

    def __init__(self, call: Call, options: Options, catalog: Catalog, enclosing_call: str) -> None:
        """Start the query of `call`. `enclosing_call` names the table macro that DuckDB is expanding."""
        self.call = call
        self.given_options = self.options = self.projection_options = options
        self.is_previous_unknown = self.reads_source = False
        self._catalog, self._enclosing_call = catalog, enclosing_call
        self._ctes: list[str] = []
        self._plan_grouping: Callable[[State], State] | None = None
        self._objects: State | None = None

    def inherit_options(self) -> None:
        """Complete `options` from the header of `model` or `previous`. The first steps verify the result."""
        given, self.reads_source = self.given_options, True
        if given.model is not None and "object_id" not in given.get_explicit_values():
            if stored := self._read_model_options(given.model, "model"):
                self.options = self.projection_options = resolve_object_id(given, stored)
        elif given.previous is not None and given.inherit:
            if stored := self._read_model_options(given.previous, "previous"):
                self.options = self.projection_options = resolve_refit_options(given, stored)
            else:
                # The options are inherited at run time, and may name any column.
                self.is_previous_unknown = True
                self.projection_options = replace(given, include=(), exclude=())

    def predict_model_options(self) -> Options:
        """Return the options that the model which this call returns or reads is expected to store."""
        model = next(filter(None, (self.options.model, *self.options.models)), None)
        return ((model and self._read_model_options(model, "model")) or self.options).to_stored_options()

    def _read_model_options(self, text: str, argument: str) -> Options | None:
        """Return the stored options of the model that `text` names, or None if they are unknown at bind time."""
        table = build_table_expression(text, argument, self._catalog.may_read_files)
        return self._catalog.read_model_options(text, table)

    def resolve_table(self, text: str, argument: str) -> Sql:
        """Return the table expression for `text`, the value of `argument`."""
        expanded = expand_nested_calls(text, self._enclosing_call, get_calls()) if is_query(text) else text
        table = build_table_expression(expanded, argument, self._catalog.may_read_files, self.options)
        if get_call_observer() or not table.startswith("query"):  # Within a lookup, or a file.
            return table
        return add_recursion_guard(table, text, argument, self._enclosing_call, self._catalog)

    def resolve_source_rows(self) -> Relation:
        """Return the rows of `source`, without grouping them into objects."""
        source = self.resolve_table(self.options.source or "", "source")
        row = Sql(f"struct_pack(UNPACK({build_projection(self.projection_options)}))")
        return Relation(table=source, source_table=source, row=row)

    def add_cte(self, body: Sql, name: Sql | None = None) -> Sql:
        """Add a CTE that evaluates `body` once, and return its name."""
        name = name or Sql(f"_mixclust_step_{len(self._ctes) + 1}")
        self._ctes.append(f"{name} AS MATERIALIZED ({body})")
        return name

    def add_step(self, step: Step, *inputs: State | Sql, frees_objects: bool = False) -> State:
        """Add a CTE that runs `step` on `inputs`, and return its result."""
        arguments = self._build_step_arguments(step, inputs, frees_objects)
        udf_call = f"mixclust_create_state(mixclust.main._get_query_id(), {arguments})"
        return State(self.add_cte(Sql(f"SELECT mixclust.main._unwrap_result({udf_call}) AS handle")))

    def add_scan(self, aggregator: State, relation: Relation, is_ordered: bool = True) -> State:
        """Add a CTE that calls `aggregator.update` with all of `relation`, and return the updated aggregator.

        Unless `is_ordered`, several threads update it at once.
        """
        self._add_deferred_grouping(after=aggregator)
        if self._objects:
            return self.add_step(_update_with_objects, aggregator, self.share_objects(after=aggregator))
        update = build_row_call("mixclust_update" if is_ordered else "mixclust_update_unordered", ROW, True)
        rows = f"SELECT _mixclust_handle, {relation.row} AS {ROW} FROM {self.attach_state(aggregator, relation)}"
        # The UDF returns 0, so no row passes the filter. Counting the rows makes the handle wait for the scan.
        scan = Sql(f"FROM (SELECT {update} AS status FROM ({rows})) WHERE status <> 0")
        scan = build_ordered_subquery(scan) if is_ordered else wrap_in_parentheses(scan)
        return State(self.add_cte(Sql(f"SELECT {aggregator.handle} + count(*) AS handle FROM {scan}")))

    def share_objects(self, after: State) -> Sql:
        """Return a step input that passes the objects, grouped after the step `after`, without freeing them."""
        self._add_deferred_grouping(after)
        assert self._objects is not None
        return Sql(f"{{'shared': {self._objects.handle}}}")

    def attach_state(self, state: State, relation: Relation, is_output: bool = False) -> Sql:
        """Return the table of `relation` with the column `_mixclust_handle`, through which UDFs find `state`.

        `is_output` says that the call returns these rows, which must keep their order.
        """
        self._add_deferred_grouping(after=state)
        handle = state.handle
        if is_output and self._catalog.thread_count == 1:
            # On one thread, the join with a scalar subquery emits small chunks after later ones, unless it has a list.
            handle = Sql(f"(SELECT [handle] FROM {state.cte_name})[1]")
        rows = f"SELECT *, {handle} AS _mixclust_handle FROM {relation.table}"
        # The filter drops no row. It makes the steps run, and raise their errors, even if no output needs them.
        return Sql(f"(FROM ({rows}) WHERE _mixclust_handle IS NOT NULL)")

    def set_deferred_grouping(self, plan_grouping: Callable[[State], State]) -> None:
        """Group the source into objects before its first scan, but after the step that validates the call.

        `plan_grouping` takes that step's state and returns the objects, which all later steps share.
        """
        self._plan_grouping = plan_grouping

    def _add_deferred_grouping(self, after: State) -> None:
        plan_grouping, self._plan_grouping = self._plan_grouping, None
        if plan_grouping:
            self._objects = plan_grouping(after)

    def release_objects_after(self, select: Sql, state: State) -> Sql:
        """Return the rows of `select`, whose UDFs use `state`, and free the objects once those are computed."""
        if self._objects is None:
            return select
        rows = self.add_cte(select)
        released = self.add_step(_release_objects, state, Sql(f"(SELECT count(*) FROM {rows})"), frees_objects=True)
        return Sql(f"FROM {rows} WHERE {released.handle} IS NOT NULL")

    def select_result(self, step: Step, *inputs: State | Sql) -> Sql:
        """Return a SELECT that runs `step` last. The step returns `Models`, or a table of the call's schema."""
        udf_name = quote_identifier(get_result_udf_name(self.call))
        arguments = self._build_step_arguments(step, inputs, frees_objects=True)
        return render_template("result", udf=udf_name, arguments=arguments)

    def build_query(self, select: Sql) -> Sql:
        """Return `select` with all CTEs before it."""
        return Sql(f"WITH {join_with_commas(self._ctes)}\nFROM ({select})") if self._ctes else select

    def _build_step_arguments(self, step: Step, inputs: tuple[State | Sql, ...], frees_objects: bool) -> Sql:
        """Return the step's name, the options, the thread limit, and a struct of a state to free and `inputs`."""
        freed = self._objects if frees_objects and self._objects else Sql("NULL::INTEGER")
        values = (f"{{'handle': {value.handle}}}" if isinstance(value, State) else value for value in (freed, *inputs))
        fields = join_with_commas(f"'{index}': {value}" for index, value in enumerate(values))
        name, options = quote_literal(step.name), serialize_options(self.options)
        return join_with_commas([name, options, "current_setting('threads')", f"{{{fields}}}"])
