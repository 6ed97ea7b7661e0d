"""Generate `predict` as one plain SELECT."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from sqlglot import exp

from mixclust_db.engine.model import Models
from mixclust_db.errors import MixclustError
from mixclust_db.io.schema import SourceSchema
from mixclust_db.io.scorer import get_output_names
from mixclust_db.io.validation import check_codes, check_model_kind
from mixclust_db.options import Options, resolve_object_id
from mixclust_db.sqlgen.column_values import RowFeatures, SourceColumns
from mixclust_db.sqlgen.cost_formula import CostFormula, get_cost_model
from mixclust_db.sqlgen.dialects import Dialect, get_dialect
from mixclust_db.sqlgen.object_features import ObjectFeatures
from mixclust_db.sqlgen.select_builder import SelectBuilder
from mixclust_db.sqlgen.sources import parse_relation

MAX_TERMS = 200_000  # Empirical: it bounds the time to generate and to plan the query.
_OUTPUT_BUILDERS = {
    "cluster": CostFormula.build_cluster_id,
    "distance": CostFormula.build_distance,
    "confidence": CostFormula.build_confidence,
    "is_outlier": CostFormula.build_outlier_flag,
    "name": CostFormula.build_cluster_name,
    "probabilities": CostFormula.build_probabilities,
}


class ClusterAssignment(NamedTuple):
    """The steps of a query that assigns each row to a cluster."""

    features: RowFeatures
    formulas: dict[int | None, CostFormula]  # By model index, or under None for a model without partitions.

    def build_output(self, build: Callable[[CostFormula], exp.Expr]) -> exp.Expr:
        """Return the result of `build` for the formula of each row's partition."""
        variants = {partition: build(formula) for partition, formula in self.formulas.items()}
        return self.features.builder.select_by_partition(variants)

    def build_named_output(self, name: str) -> exp.Expr:
        """Return the output `name`, one of `options.OUTPUTS`."""
        if name == "as_of":
            return cast(ObjectFeatures, self.features).build_reference_date()
        return self.build_output(_OUTPUT_BUILDERS[name])

    @property
    def position(self) -> exp.Expr:
        """`CostFormula.position`, which is the same working column for every partition."""
        return next(iter(self.formulas.values())).position


def build_scoring_sql(models: Models, source: str, options: Options, schema: SourceSchema | None = None) -> str:
    """Return the SELECT that scores `source` in the dialect of `options`.

    Args:
        models: The models of one model table.
        source: A table's name or a SELECT, as the user wrote it.
        options: `dialect`, `prefix`, `outputs`, and for objects `object_id` and `as_of`.
        schema: The source's columns. With None, it is assumed to have the names and types that the fit saw.

    Raises:
        MixclustError: If the model, a column or a name cannot be expressed in the dialect, or exceeds its limits.
    """
    dialect = get_dialect(options.dialect)
    return build_scoring_select(models, parse_relation(source, dialect), dialect, options, schema)


def build_scoring_select(
    models: Models, relation: str, dialect: Dialect, options: Options, schema: SourceSchema | None
) -> str:
    """Return what `build_scoring_sql` does, for a `relation` that is ready to follow FROM."""
    assignment = build_cluster_assignment(models, relation, dialect, options, schema)
    features = assignment.features
    output_names = [dialect.resolve_output_name(name) for name in get_output_names(options)]
    passed_columns = features.list_passed_columns()
    source_schema = features.columns.schema
    passed_schema = source_schema if passed_columns is None else SourceSchema((name, "") for name in passed_columns)
    passed_schema.check_names_unused(output_names)
    _check_name_lengths(dialect, output_names, source_schema)
    outputs = dict(zip(output_names, map(assignment.build_named_output, options.outputs), strict=True))
    sql = features.builder.render_query(features.render_relation(), outputs, passed_columns)
    check_statement_length(dialect, sql)
    return sql


def check_statement_length(dialect: Dialect, sql: str) -> None:
    """Raise if `dialect` does not accept a statement as long as `sql`."""
    if dialect.max_statement_length and len(sql) > dialect.max_statement_length:
        raise MixclustError(
            f"The query has {len(sql):,} characters, and {dialect.name} accepts {dialect.max_statement_length:,}; "
            "fit fewer clusters, columns or partitions."
        )


def build_cluster_assignment(
    models: Models, relation: str, dialect: Dialect, options: Options, schema: SourceSchema | None
) -> ClusterAssignment:
    """Validate the arguments of `build_scoring_select`, and build the steps that assign the rows of `relation`."""
    first = models[0]
    options = resolve_object_id(options, first.options)
    check_model_kind(models, options)
    if schema:
        check_codes(models, schema)
    _check_term_count(models)
    columns = SourceColumns(dialect, models, schema)
    # A step holds at most the source's columns, two working columns per feature, and one cost per cluster.
    max_width = len(columns.schema.columns) + 2 * first.schema.width + max(model.k for model in models)
    builder = SelectBuilder(dialect, max_width)
    if first.featurizer:
        features: RowFeatures = ObjectFeatures(builder, columns, relation, models, options)
    else:
        features = RowFeatures(builder, columns, relation)
    if not first.options.partition_by:
        return ClusterAssignment(features, {None: CostFormula(features, first, None)})
    builder.set_partition(features.build_model_index(models))
    formulas: dict[int | None, CostFormula] = {
        index: CostFormula(features, model, index) for index, model in enumerate(models)
    }
    return ClusterAssignment(features, formulas)


def _check_term_count(models: Models) -> None:
    """Raise if the cost formulas of `models` have more than MAX_TERMS terms."""
    term_count = sum(
        cost_model.centre.size + cost_model.category_cost.size + cost_model.k
        for cost_model in map(get_cost_model, models)
    )
    if term_count > MAX_TERMS:
        raise MixclustError(
            f"The model has {term_count:,} terms (clusters times numbers and categories), and plain SQL is "
            f"limited to {MAX_TERMS:,}; score it with predict, or fit fewer clusters, columns or partitions."
        )


def _check_name_lengths(dialect: Dialect, output_columns: Sequence[str], schema: SourceSchema) -> None:
    """Raise if `dialect` would truncate or reject one of `output_columns`, or confuse two columns of `schema`.

    PostgreSQL and Redshift truncate a long name with no error. A long source name still resolves, because it was
    truncated in the same way when the table was created.
    """
    limit = f"{dialect.name} allows {dialect.max_identifier_length} {dialect.identifier_length_unit} in a name"
    for name in output_columns:
        if dialect.truncate_identifier(name) != name:
            raise MixclustError(f"prefix gives the output column '{name[:320]}', but {limit}; use a shorter prefix.")
    full_names = {name: name for name in output_columns}
    for column in schema.columns:
        other_name = full_names.setdefault(dialect.truncate_identifier(column.name), column.name)
        if other_name != column.name:
            raise MixclustError(
                f"The columns '{other_name[:320]}' and '{column.name[:320]}' are the same once truncated, because "
                f"{limit}; rename one and fit again."
            )
