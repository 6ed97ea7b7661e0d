"""The features of engine/objects/featurizer.py as a GROUP BY over the source's rows."""

from collections.abc import Sequence
from typing import override

from sqlglot import exp

from mixclust_db.engine.model import Models
from mixclust_db.engine.objects.events import DECAYED_STATISTICS, EVENT_STATISTICS
from mixclust_db.engine.objects.featurizer import ColumnFeaturizer
from mixclust_db.engine.objects.items import RANK
from mixclust_db.engine.objects.reference_date import summarize_population
from mixclust_db.engine.schema import ROW_COUNT_FEATURE, SECONDS_PER_DAY, Column
from mixclust_db.errors import MixclustError
from mixclust_db.io.objects.reader import parse_epoch_seconds
from mixclust_db.options import Options
from mixclust_db.sqlgen.column_values import (
    CategoryMatcher,
    RowFeatures,
    SourceColumns,
    build_column_reference,
    clip_double,
)
from mixclust_db.sqlgen.event_features import EventFeatureBuilder, build_decayed_feature
from mixclust_db.sqlgen.expressions import (
    PARAMETER_DELIMITER,
    build_binary,
    build_call,
    build_case,
    build_double,
    build_fragment,
    build_integer,
    build_quotient,
    build_sum,
    is_not_null,
    join_operands,
)
from mixclust_db.sqlgen.reference_date import ELAPSED_SECONDS, select_elapsed_seconds, select_object_days
from mixclust_db.sqlgen.select_builder import SOURCE, SelectBuilder, render_select

_AGGREGATES = {"mean": "AVG", "deviation": "STDDEV_SAMP", "total": "SUM", "newest": "MAX", "oldest": "MIN"}
_RARE_CATEGORY = -1  # The index of a category that the featurizer does not list.
_ROW_PARTITION = "_mixclust_row_partition"


def has_id(ids: Sequence[exp.Expr]) -> exp.Expr:
    """Return the condition that none of the `ids` of a row is NULL."""
    return join_operands(exp.And, [*map(is_not_null, ids)])


def _build_as_of(as_of: str) -> exp.Expr:
    """Return the seconds since 1970 of the option `as_of`, which in a template is a parameter."""
    return build_fragment(as_of) if as_of.startswith(PARAMETER_DELIMITER) else build_double(parse_epoch_seconds(as_of))


class ObjectFeatures(RowFeatures):
    """The features of a source of objects.

    A second builder encodes the source's rows. A GROUP BY over its query computes the aggregates, and `builder`
    selects from that.
    """

    def __init__(
        self, builder: SelectBuilder, columns: SourceColumns, relation: str, models: Models, options: Options
    ) -> None:
        super().__init__(builder, columns, relation)
        self._featurizer, self._dialect, self._as_of = models[0].require_featurizer(), builder.dialect, options.as_of
        self._population = None if options.as_of else summarize_population(models)
        self._id_names = [columns.resolve_name(name, "object_id names") for name in options.object_id]
        count_prefix = options.prefix if ROW_COUNT_FEATURE in map(str.lower, self._id_names) else ""
        self._count_name = self._dialect.resolve_output_name(count_prefix + ROW_COUNT_FEATURE)
        row_builder = SelectBuilder(self._dialect, self._featurizer.source_schema.n_dimensions)
        self._row_features = RowFeatures(row_builder, columns, relation)
        self._row_outputs: dict[str, exp.Expr] = {}  # The columns that the aggregates read, by name.
        self._row_values: dict[tuple[str, int], exp.Expr] = {}  # References to those, by column name and index.
        self._aggregates: dict[str, exp.Expr] = {}
        self._needs_elapsed_seconds = False
        self._item_joins: list[str] = []
        self._item_features: dict[str, list[exp.Expr]] = {}  # By source column.
        self._event_builder = self._featurizer.events and EventFeatureBuilder(
            self._featurizer.events,
            self._dialect,
            lambda name: self._get_row_value(self._featurizer.by_name[name]),
            self._get_row_key,
            self._add_aggregate,
        )

    @override
    def list_passed_columns(self) -> list[str]:
        return [*self._id_names, self._count_name]

    @override
    def build_model_index(self, models: Models) -> exp.Expr:
        """Return the index in `models` for an object, or NULL if its rows are in several partitions."""
        row_features = self._row_features
        self._row_outputs[_ROW_PARTITION] = row_features.builder.set_partition(row_features.build_model_index(models))
        index = build_call("COALESCE", build_fragment(_ROW_PARTITION), build_integer(-1))
        min_index, max_index = build_call("MIN", index), build_call("MAX", index)
        common_index = build_case([(build_binary(exp.EQ, min_index, max_index), min_index)])
        return self.builder.add_feature_column("object_partition", self._add_aggregate(common_index))

    @override
    def render_relation(self) -> str:
        objects = self._render_objects()
        if not (self._population and self._needs_elapsed_seconds):
            return objects
        (seconds,) = self.columns.encode_numbers(self._population.column.column)
        ids = [build_column_reference(self._dialect, name) for name in self._id_names]
        object_days = select_object_days(self._dialect, f"{self._relation} AS {SOURCE}", seconds, ids)
        elapsed = select_elapsed_seconds(self._dialect, object_days, self._population)
        return f"(SELECT * FROM {objects} AS _mixclust_objects\nCROSS JOIN ({elapsed}) AS _mixclust_elapsed)"

    def build_reference_date(self) -> exp.Expr:
        """Return the output `as_of`, which is NULL if the model has no dates and the option is not given."""
        seconds: exp.Expr = exp.Null()
        if self._as_of:
            seconds = _build_as_of(self._as_of)
        elif self._population:
            seconds = self._build_reference_seconds(self._population.column)
        reference = self.builder.add_feature_column("reference_seconds", self._dialect.cast_to_double(seconds))
        return self._dialect.fill_template(self._dialect.timestamp, reference)

    def build_elapsed_days(self, date_name: str) -> exp.Expr:
        """Return the days by which the reference date of the column `date_name` is later than in the fit."""
        column_featurizer = self._featurizer.by_name[date_name]
        age = self._convert_to_age(column_featurizer, build_double(column_featurizer.as_of or 0.0))
        return self.builder.add_feature_column(f"elapsed{self._featurizer.columns.index(column_featurizer)}", age)

    def _render_objects(self) -> str:
        """Return the subquery that has one row for each object, with its id, row count and aggregates."""
        dialect = self._dialect
        ids = [dialect.build_identifier(name) for name in self._id_names]
        # A row with any NULL id has only NULL keys, so that all such rows form one object.
        keys = {
            f"_mixclust_key{index}": id_column if len(ids) == 1 else build_case([(has_id(ids), id_column)])
            for index, id_column in enumerate(ids, 1)
        }
        row_outputs = {**keys, **self._row_outputs}
        rows = self._row_features.builder.render_query(self._relation, row_outputs, self._id_names, quoted=False)
        items = [
            *(f"{key} AS {dialect.render(id_column)}" for key, id_column in zip(keys, ids, strict=True)),
            f"COUNT(*) AS {dialect.render(dialect.build_identifier(self._count_name))}",
            *(f"{dialect.render(aggregate)} AS {name}" for name, aggregate in self._aggregates.items()),
        ]
        self.builder.check_width(len(items))
        relation = "\n".join([f"({rows}) AS _mixclust_rows", *self._item_joins])
        return f"({render_select(items, relation)}\nGROUP BY {', '.join(keys)})"

    @override
    def _build_number(self, column: Column, index: int) -> exp.Expr:
        statistic = str(column.statistic)
        if statistic == "count":
            return self._dialect.cast_to_double(self._add_aggregate(build_call("COUNT", exp.Star())))
        if statistic in DECAYED_STATISTICS:
            return build_decayed_feature(self._featurizer, column, self._dialect, self._build_number)
        if self._event_builder and statistic in EVENT_STATISTICS:
            return self._event_builder.build_feature(statistic)
        column_featurizer = self._featurizer.by_name[str(column.source_column)]
        for source in self.columns.schema.find_inputs(column_featurizer.column):
            if source.name in self._id_names:
                raise MixclustError(
                    f"object_id names '{source.name}', which the model uses as a feature; "
                    "name the column that identifies the objects."
                )
        if statistic in ("mix", "shares"):
            return self._add_aggregate(self._build_category_share(column_featurizer, statistic, index))
        if statistic == "items":
            return self._get_item_features(column_featurizer)[index]
        if statistic == "shape":
            template = "STDDEV_SAMP({0}) / NULLIF(MAX({0}) - MIN({0}), 0)"
            return self._add_aggregate(self._dialect.fill_template(template, self._get_row_value(column_featurizer)))
        if statistic == "below":
            value = self._get_row_value(column_featurizer)
            is_below = build_binary(exp.LT, value, build_double(column_featurizer.cuts[index]))
            return self._add_aggregate(self._build_share(is_below, is_not_null(value)))
        value = self._get_row_value(column_featurizer, index)
        aggregate = self._add_aggregate(build_call(_AGGREGATES[statistic], value))
        return aggregate if column_featurizer.as_of is None else self._convert_to_age(column_featurizer, aggregate)

    def _add_aggregate(self, aggregate: exp.Expr) -> exp.Expr:
        """Add a column to the GROUP BY and return its name. It is NULL for the object of the rows without an id."""
        name = f"_mixclust_feature{len(self._aggregates) + 1}"
        self._aggregates[name] = build_case([(is_not_null(build_fragment("_mixclust_key1")), aggregate)])
        return build_fragment(name)

    def _get_item_features(self, column_featurizer: ColumnFeaturizer) -> list[exp.Expr]:
        """Return each dimension of the item embedding, and join the item list on first use."""
        column, dialect = column_featurizer.column, self._dialect
        if column.name not in self._item_features:
            alias, matcher = f"_mixclust_items{len(self._item_joins) + 1}", self._row_features.get_category(column)
            self._item_joins.append(_render_item_join(column_featurizer, matcher, self._get_row_key(column), alias))
            sums = [
                self._add_aggregate(dialect.cast_to_double(build_call("SUM", build_fragment(name))))
                for name in _list_vector_columns(alias)
            ]
            sums = [*map(self._share_expression, sums)]  # In PostgreSQL, only working columns reach later steps.
            length_sq = build_sum([dialect.fill_template("{0} * {0}", total) for total in sums])
            length = self._share_expression(dialect.fill_template("NULLIF(SQRT({0}), 0)", length_sq))
            self._item_features[column.name] = [build_quotient(total, length) for total in sums]
        return self._item_features[column.name]

    def _get_row_key(self, column: Column) -> exp.Expr:
        """Return a reference to a source row's value in `column`, in a form that is equal for equal values."""
        if column.role == "numeric":
            value = clip_double(self._row_features.get_number(column))
        else:
            matcher = self._row_features.get_category(column)
            value = build_case([(matcher.has_value, matcher.category.expression)])
        return self._add_row_output(f"member_key{len(self._row_outputs) + 1}", value)

    def _add_row_output(self, name: str, value: exp.Expr) -> exp.Expr:
        """Add `value` to the columns that the aggregates read, and return a reference to it."""
        self._row_outputs[f"_mixclust_row_{name}"] = self._row_features.builder.add_column("scaled", name, value)
        return build_fragment(f"_mixclust_row_{name}")

    def _build_category_share(self, column_featurizer: ColumnFeaturizer, statistic: str, index: int) -> exp.Expr:
        """Return a category's share of the non-NULL rows, or for "mix" the root of its share of the listed ones."""
        category_index = self._get_row_value(column_featurizer)
        expected_index = index if index < len(column_featurizer.values) else _RARE_CATEGORY
        is_match = build_binary(exp.EQ, category_index, build_integer(expected_index))
        if statistic == "shares":
            return self._build_share(is_match, is_not_null(category_index))
        is_listed = build_binary(exp.GT, category_index, build_integer(_RARE_CATEGORY))
        return build_call("SQRT", self._build_share(is_match, is_listed))

    def _build_share(self, condition: exp.Expr, base_condition: exp.Expr) -> exp.Expr:
        """Return the count of rows with `condition` over that with `base_condition`, or NULL if there are none."""
        count = build_call("COUNT", build_case([(condition, build_integer(1))]))
        base_count = build_call("COUNT", build_case([(base_condition, build_integer(1))]))
        return build_quotient(self._dialect.cast_to_double(count), build_call("NULLIF", base_count, build_integer(0)))

    def _get_row_value(self, column_featurizer: ColumnFeaturizer, index: int = 0) -> exp.Expr:
        """Return a reference to a source row's number at `index` within the column, or to its category's index."""
        column, row_features = column_featurizer.column, self._row_features
        if (column.name, index) not in self._row_values:
            if column.role == "categorical":
                results = ((text, build_integer(position)) for position, text in enumerate(column_featurizer.values))
                matcher = row_features.get_category(column)
                value = matcher.map_categories(results, unknown=build_integer(_RARE_CATEGORY), missing=exp.Null())
            else:
                value = clip_double(row_features.get_number(column, index))
            self._row_values[column.name, index] = self._add_row_output(f"member{len(self._row_values) + 1}", value)
        return self._row_values[column.name, index]

    def _convert_to_age(self, column_featurizer: ColumnFeaturizer, seconds: exp.Expr) -> exp.Expr:
        """Return the days from the date `seconds` to the reference date."""
        age_seconds = build_binary(exp.Sub, self._build_reference_seconds(column_featurizer), seconds)
        age = build_quotient(age_seconds, build_double(SECONDS_PER_DAY))
        if not column_featurizer.clamps_ages:
            return age
        # GREATEST would turn NULL into 0 in some dialects.
        return build_case([(build_binary(exp.LT, age, build_double(0)), build_double(0))], age)

    def _build_reference_seconds(self, column_featurizer: ColumnFeaturizer) -> exp.Expr:
        """Return `as_of`, or else the fit's reference date plus the time by which the source has advanced."""
        if self._as_of:
            return _build_as_of(self._as_of)
        fitted_seconds = build_double(column_featurizer.as_of or 0.0)
        if not (self._population and self.columns.schema.has_inputs(self._population.column.column)):
            return fitted_seconds
        self._needs_elapsed_seconds = True
        return build_binary(exp.Add, fitted_seconds, build_fragment(ELAPSED_SECONDS))


def _list_vector_columns(alias: str) -> list[str]:
    """Return the names of the vector's elements in the item list `alias`."""
    return [f"{alias}_{index}" for index in range(1, RANK + 1)]


def _render_item_join(featurizer: ColumnFeaturizer, matcher: CategoryMatcher, item: exp.Expr, alias: str) -> str:
    """Return the LEFT JOIN that adds `_list_vector_columns(alias)` to rows with the category `item`.

    `item_calibration.MAX_TOTAL_CHARACTERS` keeps the list within every dialect's limit on the length of a query.
    """
    assert featurizer.items is not None
    dialect = matcher.dialect
    rows: dict[str, list[int]] = {}
    for text, vector in zip(featurizer.values, featurizer.items.vectors.astype(int).tolist(), strict=True):
        if (literal := matcher.build_literal(text)) is not None:
            rows.setdefault(dialect.render(literal), vector)  # A repeated key would duplicate source rows.
    if not rows:  # No value of the column's type is a known item.
        rows = {"NULL": [0] * RANK}
    records = [[key, *map(str, vector)] for key, vector in rows.items()]
    values = dialect.build_values(records, alias, [f"{alias}_key", *_list_vector_columns(alias)])
    join = exp.Join(this=values, side="LEFT", on=dialect.fill_template(f"{{0}} = {alias}_key", item))
    return join.sql(dialect.name, copy=False).strip()
