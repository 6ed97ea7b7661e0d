"""The features of engine/objects/events.py, from aggregates over the rows of an object."""

from collections.abc import Callable
from functools import cached_property

from sqlglot import exp

from mixclust_db.engine.objects.events import MAX_DECAY_EXPONENT, EventFeaturizer
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer
from mixclust_db.engine.schema import Column
from mixclust_db.sqlgen.dialects import Dialect
from mixclust_db.sqlgen.expressions import build_double


def build_decayed_feature(
    featurizer: ObjectFeaturizer, feature: Column, dialect: Dialect, build_number: Callable[[Column, int], exp.Expr]
) -> exp.Expr:
    """Return `feature` as `update_decayed_features` computes it, from the other features that `build_number` gives."""
    schema, events = featurizer.schema, featurizer.events
    assert events is not None
    plain = schema.numeric[schema.column_index[featurizer.decayed_dimensions[schema.get_slice(feature).start]]]
    days = build_number(featurizer.by_name[str(events.date_name)].build_feature("newest"), 0)
    template = "({0} * EXP(-CASE WHEN {1} < 0 THEN 0 WHEN {2} * ({1}) > {3} THEN {3} ELSE {2} * ({1}) END))"
    rate, max_exponent = build_double(events.decay_rate), build_double(MAX_DECAY_EXPONENT)
    return dialect.fill_template(template, build_number(plain, 0), days, rate, max_exponent)


class EventFeatureBuilder:
    """Builds the expression of each event statistic."""

    def __init__(
        self,
        events: EventFeaturizer,
        dialect: Dialect,
        get_number: Callable[[str], exp.Expr],
        get_key: Callable[[Column], exp.Expr],
        add_aggregate: Callable[[exp.Expr], exp.Expr],
    ) -> None:
        """Keep the functions that refer to a source row's number or event id, and that add a column to the GROUP BY."""
        self._events, self._dialect = events, dialect
        self._get_number, self._get_key, self._add_aggregate = get_number, get_key, add_aggregate

    def build_feature(self, statistic: str) -> exp.Expr:
        """Return the double for `statistic`, which is one of EVENT_STATISTICS and is not decayed."""
        events, fill_template = self._events, self._dialect.fill_template
        if statistic == "events":
            return self._event_count
        if statistic == "event_gap":
            date = self._skip_returns(self._get_number(str(events.date_name)))
            span = self._build_aggregate("MAX({0}) - MIN({0})", date)
            return fill_template("CASE WHEN {1} > 1 THEN {0} / NULLIF({1} - 1, 0) END", span, self._event_count)
        if statistic == "event_rows":
            total = self._build_aggregate("COUNT({0})", self._skip_returns(fill_template("1")))
            return fill_template("({0} / NULLIF({1}, 0))", total, self._event_count)
        if statistic == "event_value":
            total = self._build_aggregate("SUM({0})", self._get_number(str(events.value_name)))
            return fill_template("({0} / NULLIF({1}, 0))", total, self._event_count)
        value = self._get_number(str(events.return_name))
        purchased = self._build_aggregate("SUM(CASE WHEN {0} > 0 THEN {0} ELSE 0 END)", value)
        returned = self._build_aggregate("SUM(CASE WHEN {0} < 0 THEN -{0} ELSE 0 END)", value)
        return fill_template("({1} / NULLIF(GREATEST({0}, {1}), 0))", purchased, returned)

    @cached_property
    def _event_count(self) -> exp.Expr:
        one = self._skip_returns(self._dialect.fill_template("1"))
        if self._events.id_column is None:
            return self._build_aggregate("COUNT({0})", one)
        key = self._get_key(self._events.id_column)
        template = "COUNT(DISTINCT {0}) + COUNT(CASE WHEN {1} IS NULL THEN {2} END)"
        return self._build_aggregate(template, self._skip_returns(key), key, one)

    def _skip_returns(self, expression: exp.Expr) -> exp.Expr:
        """Return `expression`, or NULL in a row that is a return."""
        if not self._events.return_name:
            return expression
        value = self._get_number(self._events.return_name)
        return self._dialect.fill_template("CASE WHEN COALESCE({0}, 0) >= 0 THEN {1} END", value, expression)

    def _build_aggregate(self, template: str, *operands: exp.Expr) -> exp.Expr:
        return self._add_aggregate(self._dialect.cast_to_double(self._dialect.fill_template(template, *operands)))
