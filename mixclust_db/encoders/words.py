"""Count and look up the strings of a column that has a few known words, regardless of letter case and padding."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from sqlglot import exp

from mixclust_db.encoders.base import SqlBuilder, SqlInput
from mixclust_db.encoders.folding import fold_strings
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.encoders.string_counts import MAX_LISTED_STRINGS
from mixclust_db.engine.utils.arrays import Int64Array
from mixclust_db.engine.utils.folding import SPACES, fold_string

MAX_SPELLINGS_PER_WORD = 16  # Bounds the distinct strings that are converted to Python objects.


class WordCount(NamedTuple):
    """The most frequent spelling of a word, and the number of rows with any spelling of it."""

    spelling: str
    row_count: int


def list_some_words(sample: ValueSample, name: str) -> set[str]:
    """Return some of the non-empty words in the column `name`, which rule out most columns cheaply."""
    strings = sample.count_strings(name)
    return set(map(fold_string, strings.listed_values or strings.values[:MAX_LISTED_STRINGS].to_pylist())) - {""}


def count_words(sample: ValueSample, name: str, max_count: int) -> dict[str, WordCount] | None:
    """Count the non-empty words in the column `name`, or return None if there are more than `max_count`."""
    counts = sample.get_values(name).cast(pa.string()).value_counts()
    if len(counts) > MAX_SPELLINGS_PER_WORD * (max_count + 1):
        return None
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for text, count in zip(counts.field("values").to_pylist(), counts.field("counts").to_pylist(), strict=True):
        if text and (word := fold_string(text)):
            spellings[word][text.strip(SPACES)] += count
    if len(spellings) > max_count:
        return None
    return {
        word: WordCount(max(sorted(counter), key=counter.__getitem__), counter.total())
        for word, counter in spellings.items()
    }


class WordLookup:
    """Finds the position of strings among some folded words. NULL is the empty word."""

    def __init__(self, words: Iterable[str], spellings: Iterable[str] = ()) -> None:
        """`spellings` are further ways to write `words` that are expected to be frequent."""
        self._words, self._spellings = list(words), tuple(spellings)

    def __reduce__(self) -> tuple[type[WordLookup], tuple[list[str], tuple[str, ...]]]:
        return WordLookup, (self._words, self._spellings)  # Arrow's options cannot be pickled.

    @cached_property
    def _usual_spellings(self) -> tuple[pc.SetLookupOptions, Int64Array]:
        """The strings that are found without folding, and the position of the word of each."""
        positions = {word: position for position, word in enumerate(self._words)}
        styled = (style(word) for word in self._words for style in (str, str.capitalize, str.upper))
        texts = [text for text in dict.fromkeys((*self._spellings, *styled)) if fold_string(text) in positions]
        found = [*(positions[fold_string(text)] for text in texts), positions.get("", len(positions))]
        return pc.SetLookupOptions(pa.array([*texts, None], pa.string())), np.array(found)

    def find_positions(self, values: pa.Array) -> Int64Array:
        """Return the position of the word in each of `values`, or the number of words for any other."""
        strings = values if values.type == pa.string() else values.cast(pa.string())
        options, positions = self._usual_spellings
        indices = pc.index_in(strings, options=options)
        if not indices.null_count:
            return positions.take(np.asarray(indices, np.int32))
        encoded = strings.fill_null("").dictionary_encode()
        folded, words = fold_strings(encoded.dictionary), pa.array(self._words, pa.string())
        integers = pc.replace_substring_regex(folded, r"^(-?\d+)[.]0+$", r"\1")  # As a DECIMAL is written.
        indices = pc.coalesce(pc.index_in(folded, words), pc.index_in(integers, words))
        return np.asarray(indices.fill_null(len(self._words)), np.int64).take(np.asarray(encoded.indices, np.int32))


def build_word_lookup(
    value: SqlInput, sql: SqlBuilder, numbers: Mapping[str, float], default: float | None
) -> exp.Expr:
    """Return the entry of `numbers` for the word in `value`, or else `default`, which is NULL if it is None."""
    text = sql.read_integer_text(value) if value.source.is_integer else sql.read_value(value)
    folded, result = sql.fold_text(text, numbers), sql.build_expression("NULL") if default is None else float(default)
    if integers := {word: number for word, number in numbers.items() if word.lstrip("-").isdecimal()}:
        # The pattern is applied only to other strings, such as '1.000' from a column that has become a DECIMAL.
        result = _build_case(sql.build_expression("REGEXP_REPLACE({0}, '[.]0+$', '')", folded), sql, integers, result)
    return _build_case(sql.build_expression("COALESCE({0}, '')", folded), sql, numbers, result)


def _build_case(word: exp.Expr, sql: SqlBuilder, numbers: Mapping[str, float], default: exp.Expr | float) -> exp.Expr:
    operands: list[float | str] = [operand for text, number in numbers.items() for operand in (text, float(number))]
    branches = " ".join(f"WHEN {{{index}}} THEN {{{index + 1}}}" for index in range(2, len(operands) + 2, 2))
    return sql.build_expression(f"CASE {{0}} {branches} ELSE {{1}} END", word, default, *operands)
