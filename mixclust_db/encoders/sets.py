"""Sets of items: lists of strings, and delimited answers such as "price;speed"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from sqlglot import exp

from mixclust_db.encoders.base import (
    ArrowInput,
    SourceColumn,
    SqlBuilder,
    SqlInput,
    create_type_change_error,
    get_fitted_source,
)
from mixclust_db.encoders.categorical import NUMBER_AS_TEXT, to_category_strings
from mixclust_db.encoders.column_names import has_identifier_name
from mixclust_db.encoders.folding import fold_strings
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.encoders.terms import (
    MAX_TERM_COUNT,
    TermEncoder,
    build_regexp_replace,
    flatten_lists,
    may_hold_terms,
)
from mixclust_db.engine.schema import Column
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array
from mixclust_db.engine.utils.folding import SPACES
from mixclust_db.options import EncoderSpec

SEPARATORS = (";", "|", ",")  # Those that are inferred, by precedence: an item of "a;b" may contain a comma.
# The thresholds for inference are empirical. They trade missed sets against split categories, names and addresses.
MIN_DELIMITED_SHARE = 0.05  # Of the rows with a value.
MIN_COMMON_ITEM_SHARE = 0.6  # The share of all items in the rows that the MAX_TERM_COUNT most frequent ones make up.
MIN_MOVABLE_SHARE = 0.5  # Of those items, the share that occurs at several positions. In "Paris, France" none does.

_EMAIL_OR_URL = re.compile(r"\S@\S+\.\w|://")
_ARRAY_JOIN = "ARRAY_JOIN({0}, {1})"
_ARRAY_TO_STRING = "ARRAY_TO_STRING({0}, {1})"
_JOIN_LIST = {
    # DuckDB returns NULL for a list without non-NULL elements.
    "duckdb": "CASE WHEN {0} IS NOT NULL THEN COALESCE(ARRAY_TO_STRING({0}, {1}), '') END COLLATE \"binary\"",
    "postgres": _ARRAY_TO_STRING + ' COLLATE "C"',
    **dict.fromkeys(("snowflake", "bigquery"), _ARRAY_TO_STRING),
    **dict.fromkeys(("spark", "databricks", "trino"), _ARRAY_JOIN),
}


@dataclass(frozen=True)
class SetEncoder(TermEncoder):
    """Marks the items of a set. Their order, repetition, letter case and surrounding spaces do not matter."""

    name = "set"
    spec_examples = ("set(;)",)
    delimiter = "\N{BROKEN BAR}"
    verb = ""
    no_terms_text = "without a common item"

    separator: str | None = None  # None for a list.

    @classmethod
    def can_read(cls, source: SourceColumn) -> bool:
        element = _get_element(source)
        return source.unit == "text" or (element is not None and element.unit in ("text", "integer"))

    @classmethod
    def create_column(cls, source: SourceColumn) -> Column | None:
        element = _get_element(source)
        if element is None or element.unit != "text" or element.sql_type in ("BOOLEAN", "UUID"):
            return None
        return replace(cls.create_unfitted_column(source, cls()), reason="it holds lists of strings")

    @classmethod
    def declare_column(cls, source: SourceColumn, spec: EncoderSpec) -> Column:
        separator = spec.argument and (spec.argument.strip(" ") or " ")
        return cls.create_unfitted_column(source, cls(separator=separator))

    @classmethod
    def infer_columns(cls, columns: Sequence[Column], sample: ValueSample) -> Sequence[Column]:
        return [cls._fit_column(column, sample) for column in super().infer_columns(columns, sample)]

    @classmethod
    def infer_column(cls, column: Column, sample: ValueSample) -> Column:
        if not may_hold_terms(column):
            return column
        separators = [*filter(sample.count_strings(column.name).may_contain, SEPARATORS)]
        if not separators:
            return column
        distinct, counts = sample.get_values(column.name).cast(pa.string()).drop_null().value_counts().flatten()
        for separator in separators:
            if (encoder := cls(separator=separator))._is_set(distinct, counts.to_numpy()):
                return replace(column, encoder=encoder, reason=f"it holds items separated by '{separator}'")
        return column

    @classmethod
    def _fit_column(cls, column: Column, sample: ValueSample) -> Column:
        """Fit the items of a `column` that has an unfitted encoder of this class. Others are returned unchanged."""
        encoder = column.encoder
        if not isinstance(encoder, cls) or encoder.terms:
            return column
        if has_identifier_name(column.name) and not (column.is_forced or sample.get_declaration(column)):
            return replace(column, role="ignored", unit="other", encoder=None, reason="it is named like an identifier")
        values = sample.get_values(column.name).combine_chunks()
        if encoder.separator is None and not _get_element(get_fitted_source(column)):
            strings = values.cast(pa.string())
            separator = max(SEPARATORS, key=lambda text: pc.sum(pc.match_substring(strings, text)).as_py() or 0)
            encoder = cls(separator=separator)
        return encoder.fit_terms(column, values, sample)

    def _is_set(self, distinct: pa.StringArray, counts: Int64Array) -> bool:
        """Return whether the `distinct` strings, which `counts` rows have, are combinations of the same few items."""
        is_delimited = pc.match_substring(distinct, self.separator).to_numpy(zero_copy_only=False)
        if counts[is_delimited].sum() <= MIN_DELIMITED_SHARE * counts.sum():
            return False
        if self.separator == "," and pc.mean(pc.match_substring_regex(distinct, f"^{NUMBER_AS_TEXT}$")).as_py() > 0.5:
            return False
        items, value_indices = self.split_terms(distinct)
        positions = np.arange(len(items)) - np.searchsorted(value_indices, value_indices)
        occurrences = pa.table({"item": items, "position": positions, "rows": counts[value_indices]})
        by_item = occurrences.group_by("item", use_threads=False).aggregate(
            [("rows", "sum"), ("position", "count_distinct")]
        )
        common = by_item.sort_by([("rows_sum", "descending"), ("item", "ascending")])[:MAX_TERM_COUNT]
        row_counts, is_movable = common["rows_sum"].to_numpy(), common["position_count_distinct"].to_numpy() > 1
        # Unless combinations outnumber the items, the whole values are the simpler categories.
        return bool(
            len(distinct) > len(common)
            and row_counts.sum() >= MIN_COMMON_ITEM_SHARE * counts[value_indices].sum()
            and is_movable.mean() >= MIN_MOVABLE_SHARE
        )

    def is_allowed(self, term: str) -> bool:
        return bool(term) and not _EMAIL_OR_URL.search(term)

    def split_terms(self, values: pa.Array) -> tuple[pa.StringArray, Int64Array]:
        if pa.types.is_nested(values.type):
            elements, row_indices = flatten_lists(values)
            strings = to_category_strings(elements)
        else:
            strings, row_indices = values.cast(pa.string()), np.arange(len(values))
        if self.separator:
            strings = pc.replace_substring(strings, self.separator, self.delimiter)
        items, string_indices = flatten_lists(pc.split_pattern(strings, self.delimiter))
        return fold_strings(items), row_indices[string_indices]

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> Float64Array:
        source, values = inputs[0]
        if values.null_count < len(values):
            self._check_source(column, source)
        return super().encode(column, inputs)

    def build_term_string(self, column: Column, value: SqlInput, sql: SqlBuilder) -> exp.Expr:
        self._check_source(column, value.source)
        if _get_element(value.source):
            string = sql.build_expression(_JOIN_LIST, value.expression, self.delimiter)
        else:
            string = sql.read_value(value)
        if self.separator:
            string = sql.build_expression("REPLACE({0}, {1}, {2})", string, self.separator, self.delimiter)
        string = sql.build_expression("{1} || {0} || {1}", sql.fold_text(string, self.terms), self.delimiter)
        return build_regexp_replace(sql, string, f"[{SPACES}]*{self.delimiter}[{SPACES}]*", self.delimiter)

    def _check_source(self, column: Column, source: SourceColumn) -> None:
        """Raise if `source` holds strings where the fit saw lists, because their separator is unknown."""
        if self.separator is None and not _get_element(source):
            raise create_type_change_error(column, source)

    def format_spec(self) -> str:
        return f"set({self.separator})" if self.separator else "set"


def _get_element(source: SourceColumn) -> SourceColumn | None:
    """Return `source` with the type of its elements, or None if it is not a list."""
    if not source.sql_type.endswith("]"):
        return None
    return SourceColumn(source.name, source.sql_type.rpartition("[")[0])
