"""The `reasons` call: a sentence and a ranked list that explain each row's cluster.

io/reason_text.py writes the strings, and formats plain numbers and categories. Other values are preformatted here.
Arrays named `row_indices` and `attribute_indices` have one item per reason.
"""

from functools import partial
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.explain.attributes import RARE_CATEGORY, Attribute, build_attributes
from mixclust_db.engine.explain.formatting import Scale, choose_time_unit
from mixclust_db.engine.explain.reasons import RankedReasons, ReasonRanker, TypicalValueFormatter
from mixclust_db.engine.methods.base import NO_CLUSTER
from mixclust_db.engine.model import Models
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array
from mixclust_db.errors import format_names
from mixclust_db.io.reason_text import (
    CATEGORY,
    MAX_FIXED_DECIMALS,
    PREFORMATTED,
    ReasonList,
    Strings,
    list_reasons,
    write_strings,
)
from mixclust_db.io.scorer import Scorer
from mixclust_db.operations.base import Call
from mixclust_db.options import SCORING_OPTIONS

_REASON_TYPE = pa.struct({"column_name": pa.string(), "value": pa.string(), "strength": pa.float64()})
REASONS_SCHEMA = pa.schema({"reason": pa.string(), "reasons": pa.list_(_REASON_TYPE)})
DEFAULT_TOP = 3
MAX_LISTED_WIDTH = 4  # A vector up to this width is short enough to read in a sentence.
MAX_DECIMALS = 150  # Keeps the product of a value and its power of ten finite.
MIN_ARROW_EXPONENT_VALUE = 1e10  # Arrow formats a number from here on with an exponent, and Python only from 1e16.
_SECONDS_RANGE = (-6e10, 2.5e11)  # Within the years 1 to 9999.
_POWERS_OF_TEN = 10.0 ** np.arange(MAX_DECIMALS + 1)
_EMPTY_STRING, _COMMA = pa.scalar(""), pa.scalar(", ")
_NO_STRINGS = Strings.allocate(0, 0)
_FORMATTER_BY_SCORER: WeakKeyDictionary[Scorer, _ReasonFormatter] = WeakKeyDictionary()


def build_reason_columns(scorer: Scorer, batch: pa.StructArray) -> pa.StructArray:
    """Return the columns of REASONS_SCHEMA for each row of `batch`."""
    if scorer not in _FORMATTER_BY_SCORER:
        top = scorer.options.top or DEFAULT_TOP
        _FORMATTER_BY_SCORER[scorer] = _ReasonFormatter(
            scorer.models, top, [column.source.name for column in scorer.partition_columns]
        )
    return _FORMATTER_BY_SCORER[scorer].format_reasons(scorer.reader.read([batch]), scorer.find_model_indices([batch]))


class _RankedBatch(NamedTuple):
    rows: RowBatch
    model_indices: Int64Array  # The index of each row's model, or -1 if it has none.
    reasons: RankedReasons


class _ReasonFormatter:
    """Ranks and formats the reasons for all models of one model table. It is thread-safe."""

    def __init__(self, models: Models, top: int, partition_columns: list[str]) -> None:
        self._models, self._value_formatter = models, _ValueFormatter(models)
        attributes = self._value_formatter.attributes
        self._ranker = ReasonRanker(models, attributes, top)
        self._names = Strings.from_texts([attribute.name for attribute in attributes])
        if models[0].featurizer:
            no_value_cause = "the object id is NULL, or no row has a value that the model uses"
        else:
            no_value_cause = "every column that the model uses is missing, or holds a category that it never saw"
        openings = [
            "No value favours a cluster, so it goes to the likeliest one",
            "Placed by ",
            "Outlier: far from every cluster",
            "Outlier: ",
            "The model has only one cluster",
            f"No cluster: {no_value_cause}",
            f"No cluster: the model has no group for this value of {format_names(partition_columns)}",
        ]
        self._openings = Strings.from_texts(openings)
        self._has_one_cluster = np.array([model.k == 1 for model in models])
        # Caches that are filled on demand, since only outliers need them.
        self._typical_value_formatters: dict[int, TypicalValueFormatter] = {}
        self._outlier_suffixes: dict[tuple[int, int, int], str] = {}

    def format_reasons(self, rows: RowBatch, model_indices: Int64Array) -> pa.StructArray:
        """Return each row's sentence and list of reasons. `model_indices` (n,) is -1 for a row with no model."""
        ranked, values = self._ranker.rank_reasons(rows, model_indices), self._value_formatter
        batch, slots = _RankedBatch(rows, model_indices, ranked), values.vocabulary.lookup_slots(rows.category_hashes)
        reasons = list_reasons(ranked, rows.numbers, slots, values.sources)
        preformatted, suffixes = values.preformat_values(batch, reasons), self._format_suffixes(batch, reasons)
        tables = (self._openings, self._names, values.categories, preformatted, suffixes)
        names, texts, sentences = write_strings(reasons, self._select_openings(batch, reasons), tables)
        items = pa.StructArray.from_arrays([names, texts, reasons.strengths], type=_REASON_TYPE)
        lists = pa.ListArray.from_arrays(reasons.offsets, items)
        return pa.StructArray.from_arrays([sentences, lists], fields=REASONS_SCHEMA)

    def _select_openings(self, batch: _RankedBatch, reasons: ReasonList) -> Int64Array:
        """Return the index of the start of each row's sentence, among the `openings` of the constructor."""
        indices: Int64Array = 2 * batch.reasons.is_outlier + (reasons.offsets[1:] > reasons.offsets[:-1])
        if not indices.all():
            indices[(indices == 0) & self._has_one_cluster[batch.model_indices]] = 4
            indices[batch.reasons.labels == NO_CLUSTER] = 5
            indices[batch.model_indices < 0] = 6
        return indices

    def _format_suffixes(self, batch: _RankedBatch, reasons: ReasonList) -> Strings:
        """Return the cluster's typical value for each reason of an outlier."""
        (outlier_reasons,) = (reasons.suffix_indices >= 0).nonzero()
        outlier_rows = reasons.row_indices[outlier_reasons]
        suffixes = map(
            self._get_outlier_suffix,
            batch.model_indices[outlier_rows].tolist(),
            batch.reasons.labels[outlier_rows].tolist(),
            reasons.attribute_indices[outlier_reasons].tolist(),
            strict=True,
        )
        return Strings.from_texts([*suffixes])

    def _get_outlier_suffix(self, model_index: int, label: int, attribute_index: int) -> str:
        key = (model_index, label, attribute_index)
        if key not in self._outlier_suffixes:
            if model_index not in self._typical_value_formatters:
                self._typical_value_formatters[model_index] = TypicalValueFormatter(self._models[model_index])
            text = self._typical_value_formatters[model_index].format_typical_value(label, attribute_index)
            self._outlier_suffixes[key] = f" ({text})" if text else ""
        return self._outlier_suffixes[key]


class _ValueFormatter:
    """Holds what `list_reasons` and `write_strings` need of each attribute, and formats the values that they cannot."""

    def __init__(self, models: Models) -> None:
        self._models = models
        # The vocabulary is the union over all partitions, and the precision follows the largest partition.
        largest = max(models, key=lambda model: model.summary.n_rows)
        by_column = zip(*(model.summary.vocabulary.values for model in models), strict=True)
        self.vocabulary = Vocabulary(tuple(tuple(dict.fromkeys(chain(*values))) for values in by_column))
        slot_texts = [value for values in self.vocabulary.values for value in (*values, RARE_CATEGORY)]
        self.categories = Strings.from_texts(slot_texts)
        self._deviations = np.sqrt(largest.summary.overall.variance[0])
        self._decimals = np.array([_choose_decimals(deviation) for deviation in self._deviations], np.int64)

        self.attributes = attributes = build_attributes(largest.schema, self.vocabulary, largest.featurizer)
        self.sources = np.array([*map(self._find_source, attributes)], np.int64)

    def _find_source(self, attribute: Attribute) -> tuple[int, int]:
        """Return the kind of the values of `attribute`, and its categorical column or its dimension."""
        start = attribute.span.start
        if attribute.column.role == "categorical":
            return CATEGORY, self.vocabulary.column_index[start]
        is_plain = attribute.is_number and not attribute.column.encoder and self._decimals[start] <= MAX_FIXED_DECIMALS
        return self._decimals[start] if is_plain else PREFORMATTED, start

    def preformat_values(self, batch: _RankedBatch, reasons: ReasonList) -> Strings:
        """Return the text of each of `reasons` whose kind is PREFORMATTED."""
        (pending,) = (reasons.kinds == PREFORMATTED).nonzero()
        if not len(pending):
            return _NO_STRINGS
        row_indices, attribute_indices = reasons.row_indices[pending], reasons.attribute_indices[pending]
        texts, text_indices, count = [], np.empty(len(pending), np.int64), 0
        for index in np.bincount(attribute_indices).nonzero()[0].tolist():
            (selected,) = (attribute_indices == index).nonzero()
            texts.append(self._format_attribute(batch, row_indices[selected], self.attributes[index]))
            text_indices[selected] = np.arange(count, count := count + len(selected))
        return Strings.from_texts(pa.concat_arrays(texts).take(text_indices))

    def _format_attribute(self, batch: _RankedBatch, row_indices: Int64Array, attribute: Attribute) -> pa.Array:
        """Format the values of `attribute` as its encoder does, and by unit wherever that has no text."""
        default_texts = self._format_by_unit(batch, row_indices, attribute)
        if attribute.formatter.encoder is None:
            return default_texts
        features = batch.rows.numbers[attribute.span].take(row_indices, axis=1).T
        return pc.coalesce(pa.array(map(attribute.formatter.format_encoded, features), pa.string()), default_texts)

    def _format_by_unit(self, batch: _RankedBatch, row_indices: Int64Array, attribute: Attribute) -> pa.Array:
        """Format the values of a vector, a scalar, or an object's category shares."""
        values = batch.rows.numbers[attribute.span].take(row_indices, axis=1)
        if attribute.kind == "vector":
            return self._format_vectors(batch, row_indices, attribute, values)
        if attribute.is_number:
            return _format_numbers(values[0], self._decimals[attribute.span.start], attribute.column.unit_size)
        if attribute.kind == "scalar":
            return _format_temporal_values(values[0], attribute.scale, self._deviations[attribute.span.start])
        # Name the object's most frequent category or, for an outlier, the one that most exceeds the cluster's share.
        categories = values.argmax(axis=0)
        for index in np.flatnonzero(batch.reasons.is_outlier[row_indices]).tolist():
            row = row_indices[index]
            cluster_means = self._models[batch.model_indices[row]].clusters.mean
            categories[index] = np.argmax(values[:, index] - cluster_means[batch.reasons.labels[row], attribute.span])
        percentages = _format_numbers(100 * values[categories, np.arange(len(row_indices))], decimals=0)
        return _concatenate_strings(percentages, "% ", pa.array(attribute.categories, pa.string()).take(categories))

    def _format_vectors(
        self, batch: _RankedBatch, row_indices: Int64Array, attribute: Attribute, values: Float64Array
    ) -> pa.Array:
        """Format short vectors `values` (width, n) as lists, and others by their distance from the cluster's mean."""
        decimals = self._decimals[attribute.span]
        format_numbers = partial(_format_numbers, unit_size=attribute.column.unit_size)
        if len(values) <= MAX_LISTED_WIDTH:
            elements = (texts.fill_null("NULL") for texts in map(format_numbers, values, decimals, strict=True))
            return _concatenate_strings("[", pc.binary_join_element_wise(*elements, _COMMA), "]")
        distances, model_indices = np.empty(len(row_indices)), batch.model_indices[row_indices]
        for model_index in np.unique(model_indices).tolist():
            selected = np.flatnonzero(model_indices == model_index)
            means = self._models[model_index].clusters.mean[batch.reasons.labels[row_indices[selected]], attribute.span]
            distances[selected] = np.sqrt(np.nansum((values[:, selected].T - means) ** 2, axis=1))
        texts = format_numbers(distances, max(int(decimals.min()) - 2, 2))
        return _concatenate_strings("at distance ", texts, " from the cluster's centre")


def _concatenate_strings(*strings: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*strings, _EMPTY_STRING)


def _choose_decimals(deviation: float) -> int:
    """Return the number of decimals that resolves a thousandth of the standard `deviation`, and at least 2."""
    return int(np.clip(3 - np.log10(deviation) // 1, 2, MAX_DECIMALS)) if deviation else 6


def _format_temporal_values(values: Float64Array, scale: Scale, deviation: float) -> pa.Array:
    """Format ages in days, or intervals, dates, times or timestamps in seconds. NaN becomes NULL."""
    if scale == "age":
        days = _format_numbers(np.abs(values), decimals=0 if deviation > 5 else 2)
        return _concatenate_strings(days, pc.if_else(values < 0, " days ahead", " days ago"))
    if scale == "interval":
        unit_name, unit_seconds = choose_time_unit(deviation)
        return _concatenate_strings(_format_numbers(values / unit_seconds, decimals=2), f" {unit_name}s")
    is_null = np.isnan(values)
    timestamps = pa.array(np.where(is_null, 0, values).clip(*_SECONDS_RANGE).astype("datetime64[s]"), mask=is_null)
    return timestamps.cast({"date": pa.date32(), "time": pa.time32("s")}.get(scale, timestamps.type)).cast(pa.string())


def _format_numbers(values: Float64Array, decimals: Int64Array | int, unit_size: float = 1.0) -> pa.Array:
    """Format `values`, rounded to `decimals`, times `unit_size`, with no trailing zeros. NaN becomes NULL."""
    factor = _POWERS_OF_TEN[decimals]
    rounded = np.rint(values * factor) / factor + 0.0  # Adding 0.0 converts -0.0 to 0.0.
    if unit_size != 1:
        return pa.array([f"{x * unit_size:.15g}" if x == x else None for x in rounded.tolist()], pa.string())
    texts = pa.array(rounded, from_pandas=True).cast(pa.string())
    is_large = np.abs(rounded) >= MIN_ARROW_EXPONENT_VALUE
    if not is_large.any():
        return texts
    large_texts = [repr(value).removesuffix(".0") for value in rounded[is_large].tolist()]
    return pc.replace_with_mask(texts, is_large, pa.array(large_texts))


CALLS = (
    Call(
        name="reasons",
        arguments=("model", "source"),
        options=("top", *SCORING_OPTIONS),
        summary="Like predict, with the columns that placed each row or made it an outlier, or why it has no cluster.",
        example="FROM mixclust.reasons('segments', 'new_customers', top := 3)",
        schema=REASONS_SCHEMA,
        row_function=build_reason_columns,
    ),
)
