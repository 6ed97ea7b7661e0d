"""The reference date rules of engine/objects/reference_date.py, as one SELECT that is valid in every dialect."""

from collections.abc import Sequence

from sqlglot import exp

from mixclust_db.engine.objects import reference_date as rules
from mixclust_db.engine.objects.reference_date import FittedPopulation
from mixclust_db.engine.schema import SECONDS_PER_DAY
from mixclust_db.sqlgen.column_values import is_within
from mixclust_db.sqlgen.dialects import Dialect
from mixclust_db.sqlgen.expressions import (
    build_binary,
    build_call,
    build_case,
    build_double,
    build_fragment,
    build_quotient,
    is_not_null,
    join_operands,
)
from mixclust_db.sqlgen.select_builder import render_select

ELAPSED_SECONDS = "_mixclust_elapsed_seconds"
# The function that raises an error. The other dialects have none, and report the text of a failed cast instead.
_ERROR_FUNCTIONS = {
    "duckdb": "ERROR",
    "bigquery": "ERROR",
    "spark": "RAISE_ERROR",
    "databricks": "RAISE_ERROR",
    "trino": "FAIL",
}


def render_day_aggregates(dialect: Dialect, seconds: exp.Expr) -> tuple[str, str, str]:
    """Return SQL for the first day, the last day and the count of the dates `seconds`. The days skip future dates."""
    render = dialect.render
    is_past = join_operands(exp.And, [is_within(seconds), build_binary(exp.LTE, seconds, build_fragment(dialect.now))])
    past_seconds = build_case([(is_past, seconds)])
    first_day, last_day = (
        render(build_call("FLOOR", build_quotient(build_call(aggregate, past_seconds), build_double(SECONDS_PER_DAY))))
        for aggregate in ("MIN", "MAX")
    )
    return first_day, last_day, f"COUNT({render(build_case([(is_within(seconds), seconds)]))})"


def select_object_days(dialect: Dialect, source: str, seconds: exp.Expr, ids: Sequence[exp.Expr]) -> str:
    """Return a SELECT of each object's `first_day`, `last_day`, `date_count` and `row_count`.

    `source` follows FROM and includes its alias. `seconds` is a row's date.
    """
    render = dialect.render
    first_day, last_day, date_count = render_day_aggregates(dialect, seconds)
    columns = [
        f"{first_day} AS first_day",
        f"{last_day} AS last_day",
        f"{date_count} AS date_count",
        "COUNT(*) AS row_count",
    ]
    has_id = render(join_operands(exp.And, [*map(is_not_null, ids)]))
    return f"{render_select(columns, source)}\nWHERE {has_id}\nGROUP BY {', '.join(map(render, ids))}"


def select_elapsed_seconds(dialect: Dialect, object_days: str, fitted: FittedPopulation) -> str:
    """Return a SELECT of one row with ELAPSED_SECONDS, as `compute_elapsed_seconds` returns it or raises.

    `object_days` is the result of `select_object_days`.
    """

    def format_number(value: float) -> str:
        return f"({dialect.render(build_double(value))})"

    def count_objects(condition: str) -> str:
        return f"CAST(COUNT(CASE WHEN {condition} THEN 1 END) AS {dialect.double})"

    reference_day = format_number(fitted.reference_day)
    # 1. Count the objects by their last day.
    histogram = [
        "last_day",
        f"{count_objects('last_day IS NOT NULL')} AS day_count",
        f"{count_objects('date_count > 0')} AS dated_count",
        f"{count_objects(f'first_day <= {reference_day}')} AS existing_count",
        f"{count_objects(f'last_day >= {format_number(fitted.recent_day)}')} AS recent_count",
        "SUM(row_count) AS row_count",
        "MIN(first_day) AS first_day",
    ]
    query = render_select(histogram, f"({object_days}) AS _mixclust_object_days") + "\nGROUP BY last_day"

    # 2. Rank the days from the latest, and add the totals and the counts of the adjacent days.
    total = "SUM(day_count) OVER ()"
    outlier_limit = (
        f"LEAST(GREATEST({rules.MIN_OUTLIER_LIMIT}, {format_number(rules.MAX_OUTLIER_SHARE)} * {total}), "
        f"{format_number(rules.MAX_SMALL_TABLE_OUTLIER_SHARE)} * {total})"
    )
    ordered = "OVER (ORDER BY last_day)"
    summed = ("dated_count", "existing_count", "recent_count", "row_count")
    ranked = [
        "last_day",
        "day_count",
        "SUM(day_count) OVER (ORDER BY last_day DESC ROWS UNBOUNDED PRECEDING) AS day_rank",
        f"{outlier_limit} AS outlier_limit",
        *(
            f"CASE WHEN {offset}(last_day) {ordered} = last_day {sign} 1 THEN {offset}(day_count) {ordered} "
            f"ELSE 0 END AS {name}"
            for offset, sign, name in (("LEAD", "+", "next_count"), ("LAG", "-", "previous_count"))
        ),
        *(f"SUM({name}) OVER () AS total_{name}" for name in summed),
        "MIN(first_day) OVER () AS min_first_day",
        "MAX(last_day) OVER () AS latest_day",
    ]
    query = render_select(ranked, f"({query}) AS _mixclust_histogram")

    # 3. Measure normal activity on the days just before those that may be outliers.
    in_baseline = f"day_rank > outlier_limit AND day_rank - day_count < {rules.BASELINE_RANK_FACTOR} * outlier_limit"
    baseline_day = f"CASE WHEN {in_baseline} THEN last_day END"
    baseline = [
        "*",
        f"SUM(CASE WHEN {in_baseline} THEN day_count END) OVER () AS baseline_count",
        f"COUNT({baseline_day}) OVER () AS baseline_days",
        f"MAX({baseline_day}) OVER () - MIN({baseline_day}) OVER () + 1 AS baseline_span",
    ]
    query = render_select(baseline, f"({query}) AS _mixclust_ranked") + "\nWHERE last_day IS NOT NULL"

    # 4. Keep the days with regular activity, and find the first that follows an unusually long pause.
    is_isolated = (
        f"day_rank <= outlier_limit AND {rules.ACTIVITY_DIVISOR} * day_rank * baseline_span "
        f"< baseline_count * (last_day - LAG(last_day) {ordered} - 1)"
    )
    is_regular = f"day_rank > outlier_limit OR {rules.ACTIVITY_DIVISOR} * day_count * baseline_days >= baseline_count"
    isolated = ["*", f"CASE WHEN {is_isolated} THEN last_day END AS isolated_day"]
    query = render_select(isolated, f"({query}) AS _mixclust_baseline") + f"\nWHERE {is_regular}"
    query = render_select(["*", "MIN(isolated_day) OVER () AS cutoff_day"], f"({query}) AS _mixclust_regular")

    # 5. Drop the days from that one on. A partial day that follows the last regular day extends it.
    is_extended = f"next_count >= {rules.MIN_PARTIAL_DAY_OBJECTS}"
    connected = [
        "*",
        f"last_day + CASE WHEN {is_extended} THEN 1 ELSE 0 END AS end_day",
        f"GREATEST(day_count, CASE WHEN {is_extended} THEN next_count ELSE previous_count END) AS support_count",
        "MAX(last_day) OVER () AS max_last_day",
    ]
    query = render_select(connected, f"({query}) AS _mixclust_cutoff")
    query += "\nWHERE cutoff_day IS NULL OR last_day < cutoff_day"

    # 6. Check that the source is the whole population, a later window of it, or a uniform sample.
    count, elapsed_days = "total_dated_count", f"(end_day - {reference_day})"
    expected_count = f"({count} * {format_number(fitted.recent_share)})"
    error = (
        f"{format_number(rules.MAX_STANDARD_ERRORS)} * "
        f"SQRT({expected_count} * {format_number(1 - fitted.recent_share)})"
    )
    resolution = f"{format_number(rules.QUANTILE_RESOLUTION)} * {count}"
    correction = f"SQRT(GREATEST(0, 1 - {count} * {format_number(fitted.sample_size / fitted.object_count**2)}))"
    max_deficit = (
        f"LEAST({error} * {correction} + {resolution}, {format_number(rules.MAX_RECENT_DEFICIT)} * {expected_count})"
    )
    max_deleted_count = (
        f"LEAST({format_number(rules.MAX_DELETED_SHARE * fitted.object_count)}, "
        f"GREATEST({rules.MIN_OUTLIER_LIMIT}, baseline_count / ({rules.ACTIVITY_DIVISOR} * baseline_days)))"
    )
    is_complete = (
        f"CASE WHEN {elapsed_days} <= 0 OR total_row_count = {fitted.row_count} THEN {count} "
        f"ELSE total_existing_count END >= {format_number(fitted.object_count)} - {max_deleted_count}\n"
        f"  OR ({elapsed_days} > 0 AND {count} >= {format_number(rules.MIN_WINDOW_SHARE * fitted.object_count)} "
        f"AND 2 * (min_first_day - {format_number(fitted.first_day)}) >= {elapsed_days} "
        f"AND (total_existing_count > 0 OR support_count >= {rules.MIN_SUPPORT_OBJECTS}))\n"
        f"  OR ({elapsed_days} <= 0 AND {count} >= {rules.MIN_SAMPLE_OBJECTS} AND latest_day <= {reference_day} "
        f"AND -{elapsed_days} * {expected_count} <= {rules.MIN_SUPPORT_OBJECTS * fitted.recent_span} "
        f"AND total_recent_count - {expected_count} BETWEEN -{max_deficit} AND {error} + {resolution})"
    )
    # Without GROUP BY the aggregates return one row even for a source that has no dates.
    difference = f"MAX(end_day) * {format_number(SECONDS_PER_DAY)} - {format_number(fitted.reference_seconds)}"
    elapsed_seconds = f"GREATEST(COALESCE({difference}, 0), 0)"
    if fitted.affects_labels:
        is_incomplete = f"MAX(CASE WHEN {is_complete} THEN 0 ELSE 1 END) = 1"
        elapsed_seconds += f"\n  + {_render_assertion(dialect, is_incomplete, fitted.format_error())}"
    query = render_select([f"{elapsed_seconds} AS {ELAPSED_SECONDS}"], f"({query}) AS _mixclust_connected")
    return f"{query}\nWHERE last_day = max_last_day"


def _render_assertion(dialect: Dialect, has_failed: str, message: str) -> str:
    """Return an expression that raises `message` where the condition `has_failed` is true, and is 0 elsewhere."""
    text = dialect.render(dialect.build_string(f"mixclust: {message}"))
    if function := _ERROR_FUNCTIONS.get(dialect.name):
        return f"CASE WHEN {has_failed} THEN CAST({function}({text}) AS {dialect.double}) ELSE 0 END"
    # The cast surrounds the CASE, because a planner evaluates the cast of a constant even in an unused branch.
    return f"CAST(CASE WHEN {has_failed} THEN {text} ELSE '0' END AS {dialect.double})"
