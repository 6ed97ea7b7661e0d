"""Attributes, the units of explanation: one per source column, or one per interpretable feature of an object."""

from dataclasses import dataclass, replace
from typing import Literal

from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.explain.column_labels import shorten_names
from mixclust_db.engine.explain.formatting import Scale, ValueFormatter, format_category
from mixclust_db.engine.model import Model
from mixclust_db.engine.objects.events import DECAYED_STATISTICS
from mixclust_db.engine.objects.featurizer import ColumnFeaturizer, ObjectFeaturizer
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.schema import ROW_COUNT_FEATURE, Column, FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array

RARE_CATEGORY = "(other)"  # The label of the slot that pools a column's rare categories.
AGE_STATISTICS = ("newest", "oldest")
# Maps each object statistic that users cannot interpret to the statistic under which it is reported.
_REPORTED_AS = {"below": "mean", "mix": "shares"}
_TITLE_TEMPLATES = {
    "count": "number of {noun}s",
    "deviation": "standard deviation of {}",
    "total": "total {}",
    "newest": "time since last {}",
    "oldest": "time since first {}",
    "shape": "ratio of standard deviation to range of {}",
    "events": "number of {noun}s",
    "event_rows": "lines per {noun}",
    "event_gap": "time between {noun}s",
    "event_value": "{} per {noun}",
    "return_share": "returned share of {}",
    "decayed_events": "recency-weighted number of {noun}s",
    "decayed_total": "recency-weighted total {}",
}
NAMED_ITEM_COUNT = 3


@dataclass(frozen=True)
class _ItemFormatter:
    """The `FeatureFormatter` of an item embedding, which names the items with the highest lift."""

    featurizer: ColumnFeaturizer

    def format_value(self, features: Float64Array) -> str | None:
        assert self.featurizer.items is not None
        return f"like {self._format_items(features - self.featurizer.items.mean, 1)}"

    def format_difference(self, difference: float) -> str | None:
        return None

    def describe_mean(self, name: str, mean: Float64Array, overall_mean: Float64Array) -> str | None:
        return f"{self.featurizer.column.name} more often {self._format_items(mean - overall_mean, NAMED_ITEM_COUNT)}"

    def _format_items(self, difference: Float64Array, count: int) -> str:
        assert self.featurizer.items is not None
        indices = self.featurizer.items.rank_items(difference, count)
        return " or ".join(format_category(self.featurizer.values[index].strip()) for index in indices)


@dataclass(frozen=True)
class Attribute:
    """A scalar number, a vector such as an embedding, or the distribution of a column's categories."""

    column: Column
    kind: Literal["scalar", "vector", "categorical"]
    span: slice  # The dimensions of a numeric `column`, or the vocabulary slots of a categorical one.
    categories: tuple[str, ...] = ()  # The known categories, followed by RARE_CATEGORY.
    auxiliary_columns: tuple[Column, ...] = ()  # Further object features that are reported under this attribute.
    event_noun: str | None = None  # What the model calls an event, if the attribute describes events.
    row_noun: str = "row"  # What the model calls a source row of an object.
    item_formatter: _ItemFormatter | None = None
    short_name: str | None = None  # Replaces a long `source_name` in prose.

    @property
    def name(self) -> str:
        """The `column_name` in results. An object's mean and category shares use the name of their source column."""
        uses_source_name = self.column.statistic in _REPORTED_AS.values() and self.source_name != ROW_COUNT_FEATURE
        return self.source_name if uses_source_name else self.column.name

    @property
    def title(self) -> str:
        """The name in English words, for descriptions and the report."""
        subject = self.event_noun if self.is_age and self.event_noun else self.label
        noun = self.event_noun or self.row_noun
        return _TITLE_TEMPLATES.get(self.column.statistic or "", "{}").format(subject, noun=noun)

    @property
    def source_name(self) -> str:
        """The name of the source column from which the attribute derives."""
        return self.column.source_column or self.column.name

    @property
    def label(self) -> str:
        """The name of the source column in prose."""
        return self.short_name or self.source_name

    @property
    def scale(self) -> Scale:
        """The unit in which values are formatted."""
        return "age" if self.is_age else self.column.unit

    @property
    def formatter(self) -> ValueFormatter:
        """Formats the attribute's numbers, as its column's encoder does or else by `scale`."""
        return ValueFormatter(self.scale, self.item_formatter or self.column.encoder, self.column.unit_size)

    @property
    def is_age(self) -> bool:
        """Whether the values are the days from an object's first or last date to the reference date."""
        return self.column.statistic in AGE_STATISTICS

    @property
    def is_derived(self) -> bool:
        """Whether it is a function of other attributes, which descriptions and drift use in its place."""
        return self.column.statistic in DECAYED_STATISTICS

    @property
    def is_number(self) -> bool:
        """Whether the value is one number that is not temporal."""
        return self.kind == "scalar" and self.column.is_number and not self.is_age

    def get_category_weights(self, cf: CF) -> Float64Array:
        """Return the (cf.size, len(categories)) weight of each category. An object's weight is split by its shares."""
        if self.column.role == "numeric":
            shares: Float64Array = cf.mean[:, self.span].clip(0)
            return shares * cf.non_null_weight[:, self.span]
        return cf.counts[:, self.span]

    def get_non_null_weights(self, cf: CF) -> Float64Array:
        """Return the (cf.size,) weight of the rows that have a value."""
        weights: Float64Array
        if self.column.role != "numeric":
            weights = self.get_category_weights(cf).sum(axis=1)
        elif self.column.width == 1:
            weights = cf.non_null_weight[:, self.span.start]
        else:
            weights = cf.non_null_weight[:, self.span].max(axis=1)
        return weights

    def is_used_by(self, model: Model) -> bool:
        """Return whether the attribute affects the cluster to which `model` assigns a row."""
        if self.column.statistic == "count" and model.options.method_spec.needs_object_rows:
            return False
        return any(map(model.get_column_weight, (self.column, *self.auxiliary_columns)))


def build_attributes(
    schema: FeatureSchema, vocabulary: Vocabulary, featurizer: ObjectFeaturizer | None
) -> list[Attribute]:
    """Return the attributes of the columns of `schema`, in order. `featurizer` is None for a model of rows."""
    auxiliary_by_feature = {
        (column.source_column, _REPORTED_AS[column.statistic]): (column,)
        for column in schema.numeric
        if column.statistic in _REPORTED_AS
    }
    attributes = []
    for column in schema.columns:
        if column.role == "categorical":
            index = schema.get_position(column)
            slots = slice(int(vocabulary.offsets[index]), int(vocabulary.offsets[index + 1]))
            attributes.append(Attribute(column, "categorical", slots, (*vocabulary.values[index], RARE_CATEGORY)))
        elif column.role == "numeric" and column.width and column.statistic not in _REPORTED_AS:
            span = schema.get_slice(column)
            auxiliary_columns = auxiliary_by_feature.get((column.source_column, column.statistic or ""), ())
            if featurizer and column.source_column and column.statistic == "shares":
                categories = (*featurizer.by_name[column.source_column].values, RARE_CATEGORY)
                attributes.append(Attribute(column, "categorical", span, categories, auxiliary_columns))
            else:
                attribute = Attribute(column, "vector" if column.is_vector else "scalar", span, (), auxiliary_columns)
                attributes.append(_add_object_wording(attribute, featurizer) if featurizer else attribute)
    labels = shorten_names({attribute.source_name: None for attribute in attributes})
    return [replace(a, short_name=labels[a.source_name]) if a.source_name in labels else a for a in attributes]


def _add_object_wording(attribute: Attribute, featurizer: ObjectFeaturizer) -> Attribute:
    """Return `attribute` with the item names and the nouns that it needs."""
    attribute = replace(attribute, row_noun=featurizer.row_noun)
    statistic, events = attribute.column.statistic, featurizer.events
    if statistic == "items":
        return replace(attribute, item_formatter=_ItemFormatter(featurizer.by_name[attribute.source_name]))
    if events and (statistic in events.statistic_weights or attribute.source_name == events.date_name):
        return replace(attribute, event_noun=events.noun)
    return attribute


def list_attributes(model: Model) -> list[Attribute]:
    """Return every attribute that `model` summarises, including those with a weight of 0."""
    return build_attributes(model.schema, model.summary.vocabulary, model.featurizer)


def list_used_attributes(model: Model) -> list[Attribute]:
    """Return the attributes that affect the cluster to which `model` assigns a row."""
    return [attribute for attribute in list_attributes(model) if attribute.is_used_by(model)]
