"""Ordered categories, such as low, medium and high, as their position from 1."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow.compute as pc
lazy from sqlglot import exp

from mixclust_db.encoders.base import (
    ArrowInput,
    ColumnEncoder,
    SourceColumn,
    SqlBuilder,
    SqlInput,
    create_type_change_error,
)
from mixclust_db.encoders.ordinal_scales import is_non_answer, may_be_level, rank_levels
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.encoders.words import (
    WordCount,
    WordLookup,
    build_word_lookup,
    count_words,
    list_some_words,
)
from mixclust_db.engine.explain.formatting import format_category, format_number, format_quantity
from mixclust_db.engine.schema import Column
from mixclust_db.engine.utils.arrays import Float64Array
from mixclust_db.engine.utils.folding import fold_string
from mixclust_db.errors import MixclustError, OptionReference
from mixclust_db.options import EncoderSpec

MAX_INFERRED_LEVELS = 40
MAX_DECLARED_LEVELS = 255
LEVEL_TOLERANCE = 0.25  # A mean this close to a level is shown as that level.
MAX_UNKNOWN_SHARE = 0.1  # Empirical: in a later batch of the fit, more values outside the scale refute it.
MIN_TYPO_SIMILARITY = 0.8


@dataclass(frozen=True)
class OrdinalEncoder(ColumnEncoder):
    """The position of a string among `levels`. A string that is not on the scale, such as "don't know", is missing."""

    name = "ordinal"
    input_units = ("text", "integer")
    spec_examples = ("ordinal(low, medium, high)",)

    levels: tuple[str, ...]
    # The positions of other words on the same scale, so that a level that the fit did not see is not missing.
    other_positions: tuple[tuple[str, float], ...] = ()

    @classmethod
    def declare_column(cls, source: SourceColumn, spec: EncoderSpec) -> Column:
        argument = " ".join((spec.argument or "").splitlines())
        levels = tuple(level.strip() for level in next(csv.reader([argument], skipinitialspace=True)))
        if not 2 <= len(levels) == len(set(map(fold_string, levels)) - {""}) <= MAX_DECLARED_LEVELS:
            raise ValueError(
                f"2 to {MAX_DECLARED_LEVELS} distinct levels in ascending order, in double quotes if they have a comma"
            )
        return Column(source.name, source.sql_type, "numeric", "number", encoder=cls(levels))

    @classmethod
    def infer_columns(cls, columns: Sequence[Column], sample: ValueSample) -> Sequence[Column]:
        for column in columns:
            if isinstance(column.encoder, cls) and sample.get_declaration(column):
                column.encoder._validate_levels(column, sample)
        return super().infer_columns(columns, sample)

    @classmethod
    def infer_column(cls, column: Column, sample: ValueSample) -> Column:
        if column.unit != "text" or not all(map(may_be_level, list_some_words(sample, column.name))):
            return column
        words = count_words(sample, column.name, MAX_INFERRED_LEVELS) or {}
        answers = {word: count for word, count in words.items() if not is_non_answer(word)}
        ranks = rank_levels(answers)
        if ranks is None or (not sample.is_complete and _is_sorted(sample, column.name)):
            return column
        reason = "its values are the levels of a scale"
        return replace(column, role="numeric", unit="number", encoder=cls._from_ranks(answers, ranks), reason=reason)

    @classmethod
    def _from_ranks(cls, words: Mapping[str, WordCount], ranks: Mapping[str, int]) -> Self:
        """Space the ranks of `words` evenly. Other ranks lie between them, or one step beyond the first or last."""
        by_frequency = sorted(words, key=lambda word: (words[word].row_count, word))
        word_by_rank = dict(sorted({ranks[word]: word for word in by_frequency}.items()))
        seen = list(word_by_rank)
        anchors = [seen[0] - 1, *seen, seen[-1] + 1]
        other_positions = tuple(
            (word, float(np.interp(rank, anchors, range(len(anchors)))))
            for word, rank in sorted(ranks.items())
            if word not in word_by_rank.values()
        )
        return cls(tuple(words[word].spelling for word in word_by_rank.values()), other_positions)

    @classmethod
    def merge_scales(cls, encoders: Sequence[Self], categories: Sequence[str]) -> Self | None:
        """Return a scale of `categories` and the levels of `encoders`, or None if none keeps the order of each."""
        spellings = (*categories, *(level for encoder in encoders for level in encoder.levels))
        words = {fold_string(spelling): WordCount(spelling, 1) for spelling in spellings}
        answers = {word: count for word, count in words.items() if word and not is_non_answer(word)}
        if (ranks := rank_levels(answers)) is None:
            return None
        merged = cls._from_ranks(answers, ranks)
        is_ordered = all((np.diff(merged.find_positions(encoder.levels)) > 0).all() for encoder in encoders)
        return merged if is_ordered else None

    def find_positions(self, spellings: Sequence[str]) -> Float64Array:
        """Return the position of each of `spellings`, or NaN if it is not on the scale."""
        return np.array([self._positions.get(fold_string(spelling), np.nan) for spelling in spellings])

    def convert_means(self, means: Float64Array, source: object) -> Float64Array:
        """Interpolate between the levels of `source`. That is exact unless this scale has a level between two."""
        if not isinstance(source, OrdinalEncoder) or np.isnan(positions := self.find_positions(source.levels)).any():
            return means
        old_positions = np.arange(1, len(positions) + 1)
        return means + np.interp(means, old_positions, positions - old_positions)

    def _validate_levels(self, column: Column, sample: ValueSample) -> None:
        """Raise MixclustError if a declared level looks like a misspelled value, or if no value is a level."""
        words = count_words(sample, column.name, 2 * MAX_DECLARED_LEVELS) or {}
        undeclared = sorted(words.keys() - self._positions.keys())
        for level in self.levels:
            matches = get_close_matches(fold_string(level), undeclared, 1, MIN_TYPO_SIMILARITY)
            if matches and fold_string(level) not in words and sample.is_complete:
                raise MixclustError(
                    f"encoders gives '{column.name}' the level '{format_category(level)}', which no row has. "
                    f"Did you mean '{format_category(words[matches[0]].spelling)}'?"
                )
        if words and len(undeclared) == len(words) and sample.is_complete:
            raise MixclustError(
                f"No value of '{column.name}' is among the levels that encoders gives it; "
                f"list its values, such as '{format_category(words[undeclared[0]].spelling)}', in ascending order."
            )

    def revise_column(self, column: Column, sample: ValueSample) -> Column:
        """Raise MixclustError if many values of `sample` are not on the inferred scale."""
        if sample.get_declaration(column):
            return column
        words = count_words(sample, column.name, sample.row_count) or {}
        unknown = [count for word, count in words.items() if word not in self._positions and not is_non_answer(word)]
        if sum(count.row_count for count in unknown) > MAX_UNKNOWN_SHARE * max(sample.row_count, MAX_DECLARED_LEVELS):
            example = format_category(max(unknown, key=lambda count: count.row_count).spelling)
            raise MixclustError(
                t"The first rows of '{column.name}' are levels of a scale, but later ones such as '{example}' are not "
                t"on it; list all levels in encoders, or add {OptionReference('categorical', (column.name,))}."
            )
        return column

    @cached_property
    def _positions(self) -> dict[str, float]:
        levels = {fold_string(level): float(position) for position, level in enumerate(self.levels, 1)}
        return levels | dict(self.other_positions)

    @cached_property
    def _lookup(self) -> WordLookup:
        return WordLookup(self._positions, self.levels)

    @property
    def requires_text(self) -> bool:
        return not all(level.lstrip("-").isdecimal() for level in self.levels)

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> Float64Array:
        ((source, values),) = inputs
        self._validate_source(column, source)
        return np.array([[*self._positions.values(), np.nan]]).take(self._lookup.find_positions(values), axis=1)

    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> list[exp.Expr]:
        self._validate_source(column, inputs[0].source)
        return [build_word_lookup(inputs[0], sql, self._positions, None)]

    def _validate_source(self, column: Column, source: SourceColumn) -> None:
        """Raise MixclustError for a type in which no value could be a level."""
        is_changed = source.sql_type != column.sql_type
        if is_changed and source.is_integer and self.requires_text:
            raise create_type_change_error(column, source)

    def format_value(self, features: Float64Array) -> str:
        index = float(np.clip(features[0] - 1, 0, len(self.levels) - 1))
        if abs(index - round(index)) <= LEVEL_TOLERANCE:
            return format_category(self.levels[round(index)])
        return f"between {' and '.join(map(format_category, self.levels[int(index) : int(index) + 2]))}"

    def format_difference(self, difference: float) -> str:
        return format_quantity(format_number(difference, digits=2), "level")

    def format_spec(self) -> str:
        quoted = ('"' + level.replace('"', '""') + '"' if {",", '"'} & set(level) else level for level in self.levels)
        return f"ordinal({', '.join(quoted)})"


def _is_sorted(sample: ValueSample, name: str) -> bool:
    """Return whether the values of the column `name` form so few runs that later rows probably have other values."""
    values = sample.get_values(name).drop_null()
    return bool(pc.sum(pc.not_equal(values[1:], values[:-1])).as_py() < MAX_INFERRED_LEVELS)
