"""The base of the encoders that mark which terms of a fitted vocabulary a value contains: set items or words."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from sqlglot import exp

from mixclust_db.encoders.base import ArrowInput, ColumnEncoder, SourceColumn, SqlBuilder, SqlInput, get_fitted_source
from mixclust_db.encoders.column_names import has_identifier_name
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.engine.explain.formatting import format_category, format_percent, get_frequency_word
from mixclust_db.engine.privacy.row_counts import choose_min_row_count
from mixclust_db.engine.schema import Column
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array

MAX_TERM_COUNT = 100  # Each term is a dimension, with one expression for each cluster in exported SQL.
# The constants for the wording are empirical, and trade its length against its detail.
MAX_SHOWN_TERMS = 3
MIN_SHARE_DIFFERENCE = 0.05  # From the overall share, for a term in a description.
MIN_OFTEN_SHARE = 0.25  # As for categories.

_REGEXP_REPLACE_ALL = {
    **dict.fromkeys(("duckdb", "postgres"), "REGEXP_REPLACE({0}, {1}, {2}, 'g')"),
    "default": "REGEXP_REPLACE({0}, {1}, {2})",
}
_CONTAINS = {
    "bigquery": "CAST(SIGN(STRPOS({0}, {1})) AS {double})",
    "default": "CAST(SIGN(POSITION({1} IN {0})) AS {double})",
}


@dataclass(frozen=True)
class TermEncoder(ColumnEncoder):
    """One dimension for each of `terms`, which is 1 if the value contains the term and otherwise 0. NULL is missing."""

    delimiter: ClassVar[str]  # Separates the terms in the result of `build_term_string`.
    verb: ClassVar[str]  # Precedes the terms in a description.
    no_terms_text: ClassVar[str]  # Stands for a value that has none of `terms`.

    terms: tuple[str, ...] = ()  # Folded and sorted. Empty until `fit_terms` is called.

    @abstractmethod
    def split_terms(self, values: pa.Array) -> tuple[pa.StringArray, Int64Array]:
        """Return all folded terms of `values`, and the index of the value that each is from."""

    @abstractmethod
    def build_term_string(self, column: Column, value: SqlInput, sql: SqlBuilder) -> exp.Expr:
        """Return the terms of `split_terms` as one SQL string, with `delimiter` before and after each."""

    @abstractmethod
    def is_allowed(self, term: str) -> bool:
        """Return whether `term` may be in the vocabulary."""

    @classmethod
    def create_unfitted_column(cls, source: SourceColumn, encoder: TermEncoder) -> Column:
        """Return the feature column of `source`, whose width is unknown until `fit_terms` is called."""
        return Column(source.name, source.sql_type, "numeric", "vector", width=0, encoder=encoder)

    def fit_terms(self, column: Column, values: pa.Array, sample: ValueSample) -> Column:
        """Return `column` with the most frequent terms of `values`, the rows of `sample`, or ignored if it has none."""
        terms, row_indices = self.split_terms(values)
        group_indices = row_indices if sample.object_indices is None else sample.object_indices[row_indices]
        pairs = pa.table({"term": terms, "group": group_indices})
        counts = pairs.group_by("term", use_threads=False).aggregate([("group", "count_distinct")])
        min_count = max(choose_min_row_count(len(values)), 2)
        counts = counts.filter(pc.greater_equal(counts["group_count_distinct"], min_count))
        ranked = counts.sort_by([("group_count_distinct", "descending"), ("term", "ascending")])["term"].to_pylist()
        selected = tuple(sorted([*filter(self.is_allowed, ranked)][:MAX_TERM_COUNT]))
        if not selected:
            unit = get_fitted_source(column).unit
            reason = "it has no item or word that is common enough"
            return replace(column, role="ignored", unit=unit, reason=reason, encoder=None, is_forced=False)
        return replace(
            column, role="numeric", unit="vector", width=len(selected), encoder=replace(self, terms=selected)
        )

    @cached_property
    def _term_array(self) -> pa.StringArray:
        return pa.array(self.terms, pa.string())

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> Float64Array:
        values = inputs[0].values
        terms, row_indices = self.split_terms(values)
        indicators = np.zeros((len(self.terms) + 1, len(values)))  # The last dimension takes all other terms.
        indicators[pc.index_in(terms, self._term_array).fill_null(-1).to_numpy(), row_indices] = 1
        if values.null_count:
            indicators[:, values.is_null().to_numpy(zero_copy_only=False)] = np.nan
        return indicators[:-1]

    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> list[exp.Expr]:
        string = sql.share_expression(self.build_term_string(column, inputs[0], sql))
        return [sql.build_expression(_CONTAINS, string, self.delimiter + term + self.delimiter) for term in self.terms]

    def get_dimension_keys(self, width: int) -> Sequence[str]:
        return self.terms

    @property
    def requires_text(self) -> bool:
        return True

    def describe_dimension(self, index: int) -> str:
        return format_category(self.terms[index])

    def format_value(self, features: Float64Array) -> str:
        """Return the terms of a row, or the most frequent terms of several rows with their shares."""
        shares = {index: features.item(index) for index in np.flatnonzero(features > 1e-9).tolist()}
        ranked = sorted(shares, key=lambda index: -round(shares[index], 9))
        texts = [format_category(self.terms[index]) for index in ranked[:MAX_SHOWN_TERMS]]
        if not ranked:
            return self.no_terms_text
        if shares[ranked[-1]] < 1 - 1e-9:
            return ", ".join(f"{text} {format_percent(shares[i])}" for text, i in zip(texts, ranked, strict=False))
        return " + ".join(texts) + (f" + {len(ranked) - len(texts)} more" if len(ranked) > len(texts) else "")

    def describe_mean(self, name: str, mean: Float64Array, overall_mean: Float64Array) -> str:
        """Name the terms whose shares most exceed their overall shares or, failing that, fall short of them."""
        differences = (mean - overall_mean).round(9)
        if np.abs(differences).max() < MIN_SHARE_DIFFERENCE:
            return f"{name} near average"
        is_enriched = differences.max() >= max(MIN_SHARE_DIFFERENCE, -differences.min() / 2)
        scores = differences if is_enriched else -differences
        ranked = np.argsort(-scores, kind="stable")[:2].tolist()
        selected = [index for index in ranked if scores[index] >= scores.max() / 2]
        if is_enriched:
            min_share = mean[selected].min()
            frequency = get_frequency_word(min_share) if min_share >= MIN_OFTEN_SHARE else "more often than average"
        else:
            frequency = "rarely" if mean[selected].max() < 0.1 else "less often than average"
        texts = (f"{format_category(self.terms[index])} ({format_percent(mean[index])})" for index in selected)
        return f"{name} {frequency} {self.verb}{' and '.join(texts)}"


def may_hold_terms(column: Column) -> bool:
    """Return whether `column` is an undecided column of strings that is not named like an identifier."""
    is_string = column.role == "categorical" and column.sql_type.startswith(("VARCHAR", "ENUM"))
    return is_string and not has_identifier_name(column.name)


def flatten_lists(lists: pa.Array) -> tuple[pa.Array, Int64Array]:
    """Return the elements of `lists`, and the index of the list that each is from."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return lists.flatten(), np.repeat(np.arange(len(lists)), lengths)


def build_regexp_replace(sql: SqlBuilder, string: exp.Expr, pattern: str, replacement: str) -> exp.Expr:
    """Return `string` with every match of `pattern` replaced."""
    return sql.build_expression(_REGEXP_REPLACE_ALL, string, pattern, replacement)
