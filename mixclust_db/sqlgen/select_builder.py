"""Build one SELECT from named steps, each of which computes working columns from those of earlier steps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from mixclust_db.errors import MixclustError
from mixclust_db.sqlgen.dialects import POSTGRES, Dialect
from mixclust_db.sqlgen.expressions import build_case, build_fragment, build_integer, find_references

# Features are computed in the first of these steps, unless an encoder builds them from shared expressions.
FEATURE_STEPS = ("values", "values2", "values3", "values4", "values5")
# Then: the row's model, its standardized features, each cluster's cost, the lowest cost, the cluster that has it, and
# the row's differences from that cluster's centre.
STEPS = (*FEATURE_STEPS, "partition", "scaled", "residuals", "costs", "lowest", "choice", "differences")
SOURCE = "_mixclust_source"  # The alias of the source table.
MAX_POSTGRES_COLUMNS = 1_664  # PostgreSQL's limit on a select list.
_RESERVED_COLUMN_COUNT = 8  # Working columns that a caller's `max_width` does not count, such as _FENCE.
_MAX_UNSPLIT_LENGTH = 2_500  # Characters of SQL in one step. Empirical: see `Dialect.split_marker`.
_ROW = "_mixclust_row"
_PARTITION = "_mixclust_partition"
# PostgreSQL merges a subquery into its parent, and then recomputes a value wherever it is used. It does not merge one
# that calls a volatile function. Unlike OFFSET 0, this still lets filters reach an index.
_FENCE = "CASE WHEN FALSE THEN CLOCK_TIMESTAMP() END AS _mixclust_fence"


class _Step(NamedTuple):
    name: str
    computed: dict[str, str]  # The SQL of each new working column, by name.
    carried: list[str]  # The working columns of earlier steps that later steps read.

    @property
    def select_items(self) -> list[str]:
        return [f"{sql} AS {name}" for name, sql in self.computed.items()]


class SelectBuilder:
    """Collects working columns, and renders a query that computes only those that its outputs depend on."""

    def __init__(self, dialect: Dialect, max_width: int) -> None:
        """`max_width` is an upper bound on the number of columns in a step."""
        self.dialect = dialect
        # Beyond PostgreSQL's column limit, the doubles of each step are packed into one array.
        self.is_packed = dialect is POSTGRES and max_width > MAX_POSTGRES_COLUMNS - _RESERVED_COLUMN_COUNT
        self._variants: dict[str, dict[str, dict[int | None, exp.Expr]]] = {step: {} for step in STEPS}
        self._array_indices: dict[str, dict[str, int]] = {step: {} for step in STEPS}
        self._step_by_column: dict[str, str] = {}

    def add_column(
        self, step: str, name: str, value: exp.Expr, partition: int | None = None, is_double: bool = False
    ) -> exp.Expr:
        """Define the working column `name` in `step`, and return a reference to it for later steps.

        With `partition`, `value` applies only to the rows of the model with that index.
        """
        column_name = selected = f"_mixclust_{name}"
        self._variants[step].setdefault(column_name, {})[partition] = value
        if is_double and self.is_packed:
            indices = self._array_indices[step]
            index = indices.setdefault(column_name, len(indices) + 1)
            column_name = _get_array_name(step)
            selected = f"{column_name}[{index}]"
        self._step_by_column[column_name] = step
        return build_fragment(selected, [column_name])

    def add_feature_column(self, name: str, value: exp.Expr, is_double: bool = False) -> exp.Expr:
        """Call `add_column` with the first of FEATURE_STEPS that follows all the columns that `value` reads."""
        earlier_steps = (FEATURE_STEPS.index(self._step_by_column[name]) for name in find_references([value]))
        return self.add_column(FEATURE_STEPS[max(earlier_steps, default=-1) + 1], name, value, is_double=is_double)

    def set_partition(self, model_index: exp.Expr) -> exp.Expr:
        """Define the index of each row's model, which `select_by_partition` reads, and return a reference to it."""
        return self.add_column("partition", "partition", model_index)

    def select_by_partition(self, variants: Mapping[int | None, exp.Expr]) -> exp.Expr:
        """Return the variant for each row's model index. A variant under the key None applies to all rows."""
        if None in variants:
            return variants[None]
        branches = [(build_integer(index), value) for index, value in variants.items() if index is not None]
        return build_case(branches, operand=build_fragment(_PARTITION, [_PARTITION]))

    def render_query(
        self, relation: str, outputs: Mapping[str, exp.Expr], passed_columns: Sequence[str] | None, quoted: bool = True
    ) -> str:
        """Return the SELECT of the source's columns followed by `outputs`.

        Args:
            relation: The source, as it is written after FROM.
            outputs: The expression of each output column, by name.
            passed_columns: The names of the source columns to select, or None for all.
            quoted: False leaves the output names unquoted, for a surrounding generated query.
        """
        dialect = self.dialect
        output_names = [dialect.render(dialect.build_identifier(name)) if quoted else name for name in outputs]
        # Every output is marked, because a surrounding query may select any one of them alone.
        output_sql = self.add_split_markers([*map(dialect.render, outputs.values())], len(outputs))
        output_items = [f"{sql} AS {name}" for name, sql in zip(output_names, output_sql, strict=True)]
        steps, source = self._render_steps(outputs.values()), f"{relation} AS {SOURCE}"
        passed = (
            None if passed_columns is None else [dialect.render(dialect.build_identifier(n)) for n in passed_columns]
        )
        if dialect.passthrough_style == "lateral":
            return _render_lateral_joins(steps, source, output_items, passed)
        if dialect.passthrough_style == "row":
            return self._render_subqueries(steps, source, output_items, passed)
        return self._render_ctes(steps, source, output_items, None if passed is None else [*passed, *output_names])

    def check_width(self, width: int) -> None:
        """Raise if the dialect does not allow a select list of `width` columns."""
        if self.dialect is POSTGRES and width > MAX_POSTGRES_COLUMNS:
            raise MixclustError(
                f"The query needs {width:,} columns at once, and PostgreSQL allows {MAX_POSTGRES_COLUMNS:,}; "
                "select fewer columns from the source, or fit on fewer."
            )

    def _render_steps(self, outputs: Iterable[exp.Expr]) -> list[_Step]:
        """Return the steps that `outputs` depend on, by following references from the last step to the first."""
        steps: list[_Step] = []
        needed = find_references(outputs)
        for step in reversed(STEPS):
            array_name, array_indices = _get_array_name(step), self._array_indices[step]
            expressions = {
                name: self.select_by_partition(variants)
                for name, variants in self._variants[step].items()
                if (array_name if name in array_indices else name) in needed
            }
            if not expressions:
                continue
            rendered = self.add_split_markers([*map(self.dialect.render, expressions.values())], 1)
            if step == "choice":  # Every output depends on it, so no filter on an output is pushed below it.
                rendered = [*map(self.dialect.pushdown_barrier.format, rendered)]
            computed = dict(zip(expressions, rendered, strict=True))
            if computed.keys() & array_indices.keys():
                computed[array_name] = f"ARRAY[{', '.join(computed.pop(name) for name in array_indices)}]"
            needed -= computed.keys()
            steps.append(_Step(f"_mixclust_with_{step}", computed, carried=sorted(needed)))
            needed |= find_references(expressions.values())
        return steps[::-1]

    def add_split_markers(self, items: list[str], marked_count: int) -> list[str]:
        """Apply `Dialect.split_marker` to the first `marked_count` select `items`, if they are long in total."""
        if sum(map(len, items)) <= _MAX_UNSPLIT_LENGTH:
            return items
        return [*map(self.dialect.split_marker.format, items[:marked_count]), *items[marked_count:]]

    def _render_ctes(
        self, steps: Sequence[_Step], source: str, output_items: Sequence[str], selected: Sequence[str] | None
    ) -> str:
        """Render each step as `SELECT *, ...`, and select `selected`, or with None all but the working columns."""
        dialect = self.dialect
        # The outputs get a step of their own, because Redshift puts EXCLUDE at the end of the select list.
        items_by_step = {**{step.name: step.select_items for step in steps}, "_mixclust_with_outputs": output_items}
        ctes = []
        for name, items in items_by_step.items():
            subquery = f"(\n{render_select(['*', *items], source)}\n)"
            ctes.append(f"{name} AS {subquery}")
            source = name if dialect.supports_nested_with else f"{subquery} AS {name}"
        if selected is None:
            working_columns = ", ".join(name for step in steps for name in step.computed)
            selected = [f"* {dialect.passthrough_style} ({working_columns})" if working_columns else "*"]
        select = render_select(selected, source)
        return f"WITH {', '.join(ctes)}\n{select}" if dialect.supports_nested_with else select

    def _render_subqueries(
        self, steps: Sequence[_Step], source: str, output_items: Sequence[str], passed: Sequence[str] | None
    ) -> str:
        """Render nested subqueries, because PostgreSQL would materialize a fenced CTE and not run it in parallel."""
        source_items = [f"{SOURCE} AS {_ROW}"] if passed is None else passed
        for step in steps:
            items = [*source_items, *step.carried, *step.select_items, _FENCE]
            self.check_width(len(items))
            source = f"(\n{render_select(items, source)}\n) AS {step.name}"
            source_items = [_ROW] if passed is None else passed
        return render_select([*([f"({_ROW}).*"] if passed is None else passed), *output_items], source)


def _render_lateral_joins(
    steps: Sequence[_Step], source: str, output_items: Sequence[str], passed: Sequence[str] | None
) -> str:
    """Render each step as a lateral join, which leaves the source's columns under their own alias."""
    joins = "".join(f"\nCROSS JOIN LATERAL ({render_select(step.select_items)}) AS {step.name}" for step in steps)
    return render_select([*([f"{SOURCE}.*"] if passed is None else passed), *output_items], source) + joins


def _get_array_name(step: str) -> str:
    """Return the name of the working column that holds the packed doubles of `step`."""
    return f"_mixclust_{step}"


def render_select(items: Sequence[str], relation: str | None = None) -> str:
    """Return `SELECT items FROM relation`, with one item on each line."""
    return "SELECT\n  " + ",\n  ".join(items) + (f"\nFROM {relation}" if relation else "")
