"""Generate `drift` as one plain SELECT, from drift.sql and the constants of drift_tables.py."""

import math
import re
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any, cast, get_type_hints, override

from sqlglot import exp

from mixclust_db.engine.cftree.summary import QUANTILE_SHARES
from mixclust_db.engine.explain.drift import numeric, psi
from mixclust_db.engine.explain.drift.monitor import CLUSTER_SHARES, compute_sample_size
from mixclust_db.engine.model import Models
from mixclust_db.engine.objects.events import DECAYED_STATISTICS
from mixclust_db.engine.schema import Column
from mixclust_db.options import Options
from mixclust_db.sqlgen import drift_tables
from mixclust_db.sqlgen.column_values import RowFeatures, build_column_reference, clip_double
from mixclust_db.sqlgen.cost_formula import CostFormula
from mixclust_db.sqlgen.dialects import Dialect
from mixclust_db.sqlgen.drift_tables import END_EDGE, DriftTables, Slot
from mixclust_db.sqlgen.event_features import build_decayed_feature
from mixclust_db.sqlgen.expressions import build_call, build_double, build_fragment, build_integer, build_sum
from mixclust_db.sqlgen.object_features import ObjectFeatures
from mixclust_db.sqlgen.predict import ClusterAssignment, build_cluster_assignment, check_statement_length
from mixclust_db.sqlgen.select_builder import SOURCE, SelectBuilder

# Each round adds a knot to every segment of `find_nearest_cdf`, so 5 allow 31 knots, about as many as there are edges.
TAUT_STRING_ROUNDS = 5
MAX_SORT_KEYS = 16  # Rows are sampled in the order of this many variables. Empirical: further keys break few ties.
_TAUT_STRING_ROUND = """
lines{index} AS (
    SELECT *, {start} AS segment{index},
        COALESCE({knot}, {first} + ({last} - {first}) * (abscissa - {start}) / NULLIF({end} - {start}, 0))
            AS line{index}
    FROM knots{index}
),
knots{next_index} AS (
    SELECT *, COALESCE({knot}, CASE WHEN {violation} > 0
        AND {violation} = MAX({violation}) OVER (PARTITION BY variable_id, kind, segment{index})
        THEN LEAST(GREATEST(line{index}, lower_cdf), upper_cdf) END) AS knot{next_index}
    FROM lines{index}
)"""


def build_drift_select(models: Models, relation: str, dialect: Dialect, options: Options) -> str:
    """Return a SELECT with the columns of `drift`, which scans `relation` as `predict` does."""
    tables, assignment = DriftTables(models), build_cluster_assignment(models, relation, dialect, options, None)
    features, builder = assignment.features, assignment.features.builder
    slots = dict(tables.slots)
    if tables.histories:  # The objects are scored a second time, which needs every dimension.
        for dimension in sorted({int(dimension) for model in models for dimension in model.scaler.used_dimensions}):
            slots.setdefault(Slot("dimension", element=dimension), len(slots))
    outputs = {
        f"_mixclust_slot{index}": dialect.cast_to_double(_build_slot_value(assignment, models, tables, slot))
        for slot, index in slots.items()
    }
    sort_keys = list(outputs)[:MAX_SORT_KEYS]
    if models[0].featurizer:  # An engine may evaluate a CTE twice, and must then give each object the same number.
        id_names = cast(ObjectFeatures, features).list_passed_columns()[:-1]
        sort_keys = [f"_mixclust_sort_key{index}" for index in range(len(id_names))]
        for index, name in enumerate(id_names):
            outputs[sort_keys[index]] = builder.add_feature_column(f"id{index}", build_column_reference(dialect, name))
    model_index = builder.select_by_partition({index: build_integer(index or 0) for index in assignment.formulas})
    outputs["_mixclust_model"] = build_call("COALESCE", model_index, build_integer(-1))
    outputs["_mixclust_weight"] = dialect.cast_to_double(build_integer(1))
    if row_weight := models[0].options.row_weight:
        outputs["_mixclust_weight"] = clip_double(
            features.get_number(Column(row_weight, "DOUBLE", "numeric", "number"))
        )
    builder.check_width(len(outputs) + 2)

    constants, aging_removal = _format_constants(dialect), ""
    if tables.histories:
        aging_removal = _fill_template("drift_aging", **constants, **_render_second_scoring(assignment, models, slots))
    sql = _fill_template(
        "drift",
        **constants,
        features=builder.render_query(features.render_relation(), outputs, [], quoted=False),
        constant_tables=_render_constant_tables(dialect, tables),
        row_order=", ".join(sort_keys),
        sample_size=str(compute_sample_size(models[0], len(models))),
        slot_value=_render_slot_search(0, len(tables.slots)),
        taut_string=",".join(map(_render_taut_string_round, range(TAUT_STRING_ROUNDS + 1))),
        lines=f"lines{TAUT_STRING_ROUNDS}",
        line=f"line{TAUT_STRING_ROUNDS}",
        aging_removal=aging_removal,
        category_counts="category_counts" if aging_removal else "counts",
    )
    check_statement_length(dialect, sql)
    return sql


def _build_slot_value(assignment: ClusterAssignment, models: Models, tables: DriftTables, slot: Slot) -> exp.Expr:
    """Return each row's variable in `slot`."""
    features, dialect = assignment.features, assignment.features.builder.dialect
    if slot.kind == "label":
        return build_call("COALESCE", assignment.position, build_integer(0))
    if slot.column is None:
        return clip_double(features.get_dimension(models[0].schema, slot.element))
    if slot.kind == "elapsed":
        return cast(ObjectFeatures, features).build_elapsed_days(slot.column.name)
    variants: dict[int | None, exp.Expr] = {}
    for model_index, bin_by_category in tables.category_bins_by_slot[slot].items():
        rare_bin, partition = len(set(bin_by_category.values())), None if None in assignment.formulas else model_index
        if slot.kind == "category":
            results = ((category, build_integer(index)) for category, index in bin_by_category.items())
            matcher = features.get_category(slot.column)
            variants[partition] = matcher.map_categories(results, build_integer(rare_bin), build_integer(rare_bin + 1))
            continue
        bins = enumerate([*bin_by_category.values(), rare_bin])
        shares = [features.get_number(slot.column, index) for index, bin_index in bins if bin_index == slot.element]
        if shares:
            variants[partition] = build_call("COALESCE", build_sum(shares), build_integer(0))
        else:  # The bin of the objects without a value.
            is_missing = "CASE WHEN {0} IS NULL THEN 1 ELSE 0 END"
            variants[partition] = dialect.fill_template(is_missing, features.get_number(slot.column))
    return features.builder.select_by_partition(variants)


class _UnagedFeatures(RowFeatures):
    """The features in the CTE `unaged_objects` of drift_aging.sql."""

    def __init__(self, original: RowFeatures, models: Models, slots: dict[Slot, int]) -> None:
        super().__init__(SelectBuilder(original.builder.dialect, len(slots)), original.columns, "unaged_objects")
        self._schema, self._slots, self._featurizer = models[0].schema, slots, models[0].require_featurizer()
        self.pivot_items: dict[int, str] = {}  # By slot.

    @override
    def _build_number(self, column: Column, index: int) -> exp.Expr:
        if column.statistic in DECAYED_STATISTICS:
            return build_decayed_feature(self._featurizer, column, self.builder.dialect, self._build_number)
        slot = self._slots[Slot("dimension", element=self._schema.get_slice(column).start + index)]
        if column.statistic in ("below", "mix", "shares"):  # Elapsed time does not change these.
            return build_fragment(f"{SOURCE}._mixclust_slot{slot}")
        self.pivot_items[slot] = f"MAX(CASE WHEN slot = {slot} THEN x END) AS unaged{slot}"
        return build_fragment(f"COALESCE({SOURCE}.unaged{slot}, {SOURCE}._mixclust_slot{slot})")


def _render_second_scoring(assignment: ClusterAssignment, models: Models, slots: dict[Slot, int]) -> dict[str, str]:
    """Return the parameters `unaged_labels` and `pivot_items` of drift_aging.sql."""
    features = _UnagedFeatures(assignment.features, models, slots)
    model_index = features.builder.add_feature_column("unaged_model", build_fragment(f"{SOURCE}._mixclust_model"))
    features.builder.set_partition(model_index)
    formulas = [CostFormula(features, model, index) for index, model in zip(assignment.formulas, models, strict=True)]
    outputs = {
        "unaged_model": model_index,
        "unaged_label": build_call("COALESCE", formulas[0].position, build_integer(0)),
    }
    return {
        "unaged_labels": features.builder.render_query(features.render_relation(), outputs, [], quoted=False),
        "pivot_items": ", ".join(features.pivot_items.values()),
    }


def _render_slot_search(start: int, stop: int) -> str:
    """Return the value of the column `slot`, which is in [`start`, `stop`), by binary search."""
    if (middle := (start + stop) // 2) == start:
        return f"_mixclust_slot{start}"
    lower, upper = _render_slot_search(start, middle), _render_slot_search(middle, stop)
    return f"CASE WHEN slot < {middle} THEN {lower} ELSE {upper} END"


def _render_taut_string_round(index: int) -> str:
    """Return the CTEs that join the knots so far by lines, and add a knot where each is farthest outside the bounds."""
    knot, window = f"knot{index}", "OVER (PARTITION BY variable_id, kind ORDER BY probe {}ROWS UNBOUNDED PRECEDING)"
    abscissa = f"CASE WHEN {knot} IS NOT NULL THEN abscissa END"
    return _TAUT_STRING_ROUND.format(
        index=index,
        next_index=index + 1,
        knot=knot,
        start=f"MAX({abscissa}) {window.format('')}",
        end=f"MIN({abscissa}) {window.format('DESC ')}",
        first=f"MAX({knot}) {window.format('')}",
        last=f"MIN({knot}) {window.format('DESC ')}",
        violation=f"GREATEST(lower_cdf - line{index}, line{index} - upper_cdf)",
    )


def _format_constants(dialect: Dialect) -> dict[str, str]:
    """Return the parameters of the templates that do not depend on the model."""
    numbers = {
        "end_edge": END_EDGE,
        "golden_ratio": (math.sqrt(5) - 1) / 2,
        "two_ninths": 2 / 9,
        "resolution": 0.5 / len(QUANTILE_SHARES),
        "moving_psi": psi.MIN_MOVING_PSI,
        "drifted_psi": psi.MIN_DRIFTED_PSI,
        "z_score": psi.DEFAULT_Z_SCORE,
        "min_smoothing": psi.MIN_SMOOTHING,
        "empty_bin_log_ratio": psi.EMPTY_BIN_LOG_RATIO,
        "min_excess_ratio": psi.MIN_EXCESS_RATIO,
        "subset_z_score": numeric.SUBSET_Z_SCORE,
        "min_excess_share": numeric.MIN_EXCESS_SHARE,
        "tail_log_ratio": -math.log(numeric.TAIL_P_VALUE),
        "new_value_log_ratio": -math.log(numeric.NEW_VALUE_P_VALUE),
    }
    g_terms = (
        f"CASE WHEN {observed} > 0 AND {expected} > 0 THEN {size} * {observed} * LN({observed} / {expected}) ELSE 0 END"
        for size, share in (("fit_size", "expected_share"), ("source_size", "source_share"))
        for observed, expected in ((share, "pooled_share"), (f"(1 - {share})", "(1 - pooled_share)"))
    )
    is_threshold = "{0} * far_share + 1e-12 BETWEEN far_share - tail_share AND far_share - tail_share + x_share"
    return {name: dialect.render(dialect.cast_to_double(build_double(value))) for name, value in numbers.items()} | {
        "log_likelihood_ratio": " + ".join(g_terms),
        "is_tail_threshold": " OR ".join(map(is_threshold.format, numeric.TAIL_THRESHOLD_SHARES.tolist())),
        "statuses": " ".join(f"WHEN {severity} THEN '{status}'" for severity, status in enumerate(psi.STATUSES, 1)),
        "text": dialect.render(exp.DataType.build("text")),
        "partition": dialect.render(dialect.build_identifier(dialect.resolve_output_name("partition"))),
        "cluster_shares": dialect.render(dialect.build_string(CLUSTER_SHARES)),
    }


def _render_constant_tables(dialect: Dialect, tables: DriftTables) -> str:
    """Return a CTE for each table of `tables`."""
    contents: dict[str, tuple[type, Sequence[tuple[Any, ...]]]] = {
        "variables": (drift_tables.Variable, tables.variables),
        "category_bins": (drift_tables.CategoryBin, tables.category_bins),
        "dimensions": (drift_tables.Dimension, tables.dimensions),
        "edges": (drift_tables.Edge, tables.edges),
        "quantile_counts": (drift_tables.Quantile, tables.quantiles),
        "tail_bounds": (drift_tables.TailBound, tables.tail_bounds),
        "histories": (drift_tables.History, tables.histories),
    }
    return ",\n".join(f"{name} AS ({_render_constant_table(dialect, *content)})" for name, content in contents.items())


def _render_constant_table(dialect: Dialect, row_class: type, rows: Sequence[tuple[Any, ...]]) -> str:
    """Return a SELECT of `rows`, with the names and types of the fields of `row_class`."""
    types = get_type_hints(row_class)

    def format_constant(value: Any, field_type: type) -> str:
        if field_type is float:
            return build_double(value or 0).name
        if field_type is int:
            return str(int(value or 0))
        return dialect.render(exp.cast(exp.Null(), "text") if value is None else dialect.build_string(value))

    records = [[*map(format_constant, row, types.values(), strict=True)] for row in rows or [(None,) * len(types)]]
    items = (f"CAST({name} AS {dialect.double}) AS {name}" if kind is float else name for name, kind in types.items())
    values = exp.select("*").from_(dialect.build_values(records, "constants", [*types]), copy=False)
    select = values.sql(dialect.name, copy=False)
    return f"SELECT {', '.join(items)} FROM ({select}) AS constants{'' if rows else ' WHERE 1 = 0'}"


def _fill_template(name: str, **parameters: str) -> str:
    """Return the file `name`.sql with its `parameters`, and without its comments and indentation."""
    text = files(__package__).joinpath(f"{name}.sql").read_text()
    return Template(re.sub(r"(?m)^ *(--.*\n)?", "", text)).substitute(parameters).strip()
