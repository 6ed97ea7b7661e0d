"""Write the rules of engine/explain/rules as SQL predicates, and the query of the aggregates that they compare."""

from collections.abc import Collection, Sequence
from decimal import Decimal

import numpy as np
from sqlglot import exp

from mixclust_db.encoders.base import SourceColumn, SqlInput
from mixclust_db.encoders.registry import get_encoder
from mixclust_db.engine.explain.formatting import format_value
from mixclust_db.engine.explain.rules.tree import Term
from mixclust_db.engine.model import Models
from mixclust_db.engine.schema import SECONDS_PER_DAY
from mixclust_db.errors import MixclustError
from mixclust_db.io.partitions import format_partition_key
from mixclust_db.io.rule_variables import PARTITION_COLUMN, Variable
from mixclust_db.io.schema import SourceSchema
from mixclust_db.options import Options
from mixclust_db.sqlgen.column_values import EncoderSqlBuilder, SourceColumns, build_column_reference, get_reader_key
from mixclust_db.sqlgen.dialects import DUCKDB, POSTGRES, Dialect, get_dialect
from mixclust_db.sqlgen.expressions import (
    build_call,
    build_case,
    build_double,
    build_integer,
    build_quotient,
    build_sum,
    scale_by_constant,
)
from mixclust_db.sqlgen.object_features import ObjectFeatures, has_id
from mixclust_db.sqlgen.select_builder import SelectBuilder, render_select
from mixclust_db.sqlgen.sources import parse_relation

DEFAULT_RELATION = "source"  # Stands for a source that the dialect cannot name, such as a data frame.
_INTERVAL_UNITS = {"DAY": SECONDS_PER_DAY, "HOUR": 3600, "MINUTE": 60, "SECOND": 1}


class ConditionWriter:
    """Writes predicates in one dialect."""

    def __init__(self, dialect_name: str) -> None:
        self._dialect = get_dialect(dialect_name)

    def write_term(self, variable: Variable, term: Term) -> str:
        """Return the predicate that is true of exactly the values of `variable` that `term` accepts."""
        column, source = variable.column, variable.source
        operand = self._write_operand(source, None if column.encoder else variable.index)
        if not term.accepts_values:
            return f"{operand} IS NULL"
        if term.included is not None or term.excluded:
            categories = [variable.categories[code] for code in sorted(term.included or term.excluded)]
            tests = [self._write_membership(source, categories, is_negated=term.included is None)]
        elif variable.term is not None and np.isfinite([term.low, term.high]).any():
            tests = [f"{self._write_indicator(variable)} = {int(term.low > 0)}"]
        else:
            bounds = ((">=", term.low), ("<", term.high))
            tests = [f"{operand} {sign} {self._write_bound(source, x)}" for sign, x in bounds if np.isfinite(x)]
        accepts_null = term.accepts_missing and variable.is_nullable
        return _join_tests(operand, tests, accepts_null) if tests else f"{operand} IS NOT NULL"

    def write_equality(self, source: SourceColumn, values: Collection[str | None]) -> str:
        """Return the predicate that the column `source` has one of `values`, which are category strings or None."""
        operand = self._write_operand(source)
        if not (categories := sorted(value for value in values if value is not None)):
            return f"{operand} IS NULL"
        return _join_tests(operand, [self._write_membership(source, categories, is_negated=False)], None in values)

    def _write_indicator(self, variable: Variable) -> str:
        """Return the expression that is 1 if a row has the term of `variable`, and otherwise 0."""
        dialect, column = self._dialect, variable.column
        value = SqlInput(variable.source, build_column_reference(dialect, *variable.source.path, table=None))
        indicators = get_encoder(column).to_sql(column, [value], EncoderSqlBuilder(dialect, column, True, None))
        assert isinstance(indicators, list)
        return dialect.render(indicators[variable.index])

    def _write_operand(self, source: SourceColumn, index: int | None = None) -> str:
        dialect = self._dialect
        operand = build_column_reference(dialect, *source.path, table=None)
        if source.is_vector and index is not None:
            operand = dialect.get_element(operand, index + 1)
        elif source.unit == "time" and "ZONE" in source.sql_type:
            operand = dialect.fill_template("CAST({0} AS TIME)", operand)
        elif " COLLATE " in source.sql_type and not source.sql_type.startswith("ENUM"):
            operand = dialect.fill_template(
                dialect.readers["text"], operand
            )  # The rows were counted by exact spelling.
        return dialect.render(operand)

    def _write_membership(self, source: SourceColumn, categories: Sequence[str], is_negated: bool) -> str:
        operand, literals = self._write_operand(source), [self._write_category(source, text) for text in categories]
        if len(literals) > 1:
            return f"{operand} {'NOT IN' if is_negated else 'IN'} ({', '.join(literals)})"
        if source.sql_type == "BOOLEAN":
            return f"{operand} = {str((categories[0] == 'true') != is_negated).upper()}"
        return f"{operand} {'<>' if is_negated else '='} {literals[0]}"

    def _write_category(self, source: SourceColumn, text: str) -> str:
        if source.sql_type == "BOOLEAN":
            return text.upper()
        if source.is_number:
            return self._write_number(source, text)
        return self._dialect.render(self._dialect.build_string(text))

    def _write_number(self, source: SourceColumn, text: str) -> str:
        """Return the literal of the decimal number `text`. For a FLOAT column it is rounded as the values are."""
        if source.sql_type.startswith("FLOAT") and self._dialect is not DUCKDB:  # DuckDB casts the literal itself.
            return self._dialect.render(exp.cast(exp.Literal.number(text), "FLOAT"))
        return text

    def _write_bound(self, source: SourceColumn, value: float) -> str:
        if source.unit == "interval":
            unit, length = next(pair for pair in _INTERVAL_UNITS.items() if value % pair[1] == 0)
            amount = exp.Literal.string(f"{value / length:.0f}")
            return self._dialect.render(exp.Interval(this=amount, unit=exp.var(unit)))
        if not source.is_temporal:
            digits = format(Decimal(repr(value)).normalize(), "f")
            return self._write_number(source, digits if len(digits) < 18 else repr(value))
        if get_reader_key(source) == "instant":
            keyword = "TIMESTAMPTZ" if self._dialect in (DUCKDB, POSTGRES) else "TIMESTAMP"
            return f"{keyword} '{format_value(value, 'timestamp')}+00:00'"
        unit = "date" if source.is_date and value % SECONDS_PER_DAY == 0 else source.unit
        return f"{unit.upper()} '{format_value(value, unit)}'"


def _join_tests(operand: str, tests: Sequence[str], accepts_null: bool) -> str:
    """Return the conjunction of `tests`, which are not true of NULL, extended to NULL if `accepts_null`."""
    conjunction = " AND ".join(tests)
    if not accepts_null:
        return conjunction
    return f"(({conjunction}) OR {operand} IS NULL)" if len(tests) > 1 else f"({conjunction} OR {operand} IS NULL)"


def build_aggregate_query(models: Models, variables: Sequence[Variable], schema: SourceSchema, options: Options) -> str:
    """Return the SELECT of each object's id, its partition if there are any, and its `variables`."""
    dialect = get_dialect(options.dialect)
    columns = SourceColumns(dialect, models, schema)
    builder = SelectBuilder(dialect, len(schema.columns) + 2 * sum(len(each.direction) + 1 for each in variables))
    features = ObjectFeatures(builder, columns, _resolve_relation(options.source, dialect), models, options)
    outputs: dict[str, exp.Expr] = {}
    if models[0].options.partition_by:
        labels = [format_partition_key(model.partition_key) for model in models]
        # An unknown partition gets a label of its own, because NULL can be that of a known one.
        branches = [
            (build_integer(index), exp.Null() if label is None else dialect.build_string(label))
            for index, label in enumerate(labels)
        ]
        unknown = dialect.build_string(_create_unused_label(labels))
        outputs[PARTITION_COLUMN] = build_case(branches, unknown, operand=features.build_model_index(models))
    for variable in variables:
        number = features.get_number(variable.column, variable.index)
        if variable.direction:
            axes = (features.get_number(variable.column, index) for index in range(variable.column.width))
            number = build_sum([*map(scale_by_constant, axes, variable.direction, strict=True)])
        if not variable.is_nullable:
            number = build_call("COALESCE", number, build_integer(0))
        if variable.divisor != 1:
            number = build_quotient(number, build_double(variable.divisor))
        outputs[variable.source.name] = _round_number(dialect, number, variable.decimals)
    id_names = schema.resolve_names(options.object_id, "object_id")
    objects = builder.render_query(features.render_relation(), outputs, id_names)
    is_object = dialect.render(has_id([dialect.build_identifier(name) for name in id_names]))
    return f"{render_select(['*'], f'({objects}) AS _mixclust_aggregates')}\nWHERE {is_object}"


def _create_unused_label(labels: Collection[str | None]) -> str:
    label = "(unknown)"
    while label in labels:
        label = f"({label})"
    return label


def _round_number(dialect: Dialect, number: exp.Expr, decimals: int | None) -> exp.Expr:
    if decimals is None:
        return number
    template = "CAST(ROUND(CAST({0} AS NUMERIC), {1}) AS FLOAT8)" if dialect is POSTGRES else "ROUND({0}, {1})"
    return dialect.fill_template(template, number, build_integer(decimals))


def _resolve_relation(source: str | None, dialect: Dialect) -> str:
    """Return `source` as it follows FROM, or DEFAULT_RELATION if it is neither a query nor a name in `dialect`."""
    try:
        return parse_relation(source or DEFAULT_RELATION, dialect)
    except MixclustError:
        return DEFAULT_RELATION
