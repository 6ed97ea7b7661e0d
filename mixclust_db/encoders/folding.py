"""String folding for Arrow arrays, and the inference of whether a column's letter case has a meaning."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixclust_db.encoders.string_counts import StringCounts
from mixclust_db.engine.utils.folding import SPACES, FoldedString, fold_string

# The thresholds of `has_case_sensitive_codes` are empirical. They trade merged codes against split categories.
MIN_CODE_SHARE = 0.15  # Of the rows of all spellings of a code. A rarer spelling is a typing error.
MIN_CODE_COUNT = 2
MAX_SHORT_CODE_LETTERS = 2
_INITIALS = ({"f", "m"}, {"n", "y"}, {"f", "t"})  # Pairs of answers that people type in either case.
MAX_SINGLETON_SEARCH_SIZE = 4_096  # Among more distinct strings, those that occur once are skipped.


def trim_strings(strings: pa.Array) -> pa.Array:
    """Return `strings` without surrounding SPACES."""
    return pc.utf8_trim(strings, SPACES)


def fold_strings(strings: pa.Array) -> pa.Array:
    """Return `fold_string` of each of `strings`. `SqlBuilder.fold_text` computes the same in SQL."""
    return pc.replace_substring(pc.utf8_lower(trim_strings(strings)), "ς", "σ")


def count_spellings(strings: pa.ChunkedArray) -> dict[str, Counter[str]]:
    """Return the row count of each trimmed spelling, by folded string, for the `strings` that have several."""
    return _group_spellings(StringCounts.from_strings(strings))


def _group_spellings(strings: StringCounts) -> dict[str, Counter[str]]:
    """Return the result of `count_spellings` for strings that are already counted."""
    values, counts, listed = strings.values, strings.counts, strings.listed_values
    if listed is not None and len(set(map(fold_string, listed))) == len(listed):
        return {}
    if len(values) > MAX_SINGLETON_SEARCH_SIZE:
        values, counts = values.filter(counts > 1), counts[counts > 1]
    keys = fold_strings(values).dictionary_encode().indices.to_numpy()
    has_variants = np.bincount(keys)[keys] > 1
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for value, count in zip(values.filter(has_variants).to_pylist(), counts[has_variants], strict=True):
        spellings[fold_string(value)][value.strip(SPACES)] += int(count)
    return dict(spellings)


def select_spelling(text: str, spellings: dict[str, Counter[str]]) -> FoldedString:
    """Return the category `text` in its most frequent spelling, given the result of `count_spellings`."""
    counts = spellings and spellings.get(fold_string(text))
    if not counts:
        return FoldedString(text.strip(SPACES))
    return FoldedString(min(counts, key=lambda spelling: (-counts[spelling], not spelling.istitle(), spelling)))


def has_case_sensitive_codes(strings: StringCounts) -> bool:
    """Return whether `strings` have codes that differ only in case, such as 'Mb' and 'MB', or 'aB3x' and 'Ab3X'.

    Such codes are frequent in two spellings, and are short or have capitals that no writing style explains. A column
    that also has a word in several styles, such as 'Paris' and 'PARIS', was typed freely and has no such codes.
    """
    spellings = _group_spellings(strings)
    if any(initials == spellings.keys() for initials in _INITIALS):
        return False
    code_count = word_count = 0
    for counts in spellings.values():
        min_count = max(MIN_CODE_COUNT, MIN_CODE_SHARE * counts.total())
        frequent = [spelling for spelling, count in counts.items() if count >= min_count]
        if len(frequent) > 1 and _are_codes(frequent):
            code_count += 1
        elif len(frequent) > 1:
            word_count += 1
    return code_count > word_count


def _are_codes(spellings: Collection[str]) -> bool:
    """Return whether `spellings`, which differ only in case, are different codes and not styles of one word."""
    if sum(map(str.isalpha, next(iter(spellings)))) <= MAX_SHORT_CODE_LETTERS:
        return True
    return sum(not _has_regular_case(text) for text in spellings) > 1


def _has_regular_case(text: str) -> bool:
    """Return whether `text` is in lower case, in upper case, or has capitals only at the start of its words."""
    is_title = text.istitle() and not re.search(r"\d[A-Z]", text)
    return is_title or text in (text.lower(), text.upper(), text.capitalize())
