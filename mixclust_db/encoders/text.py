"""Free text, by which of its most frequent words each value contains."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from sqlglot import exp

from mixclust_db.encoders.base import SourceColumn, SqlBuilder, SqlInput
from mixclust_db.encoders.column_names import split_name
from mixclust_db.encoders.folding import fold_strings
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.encoders.terms import TermEncoder, build_regexp_replace, flatten_lists, may_hold_terms
from mixclust_db.engine.explain.column_labels import STOP_WORDS
from mixclust_db.engine.schema import Column
from mixclust_db.engine.utils.arrays import Int64Array
from mixclust_db.options import EncoderSpec

# The thresholds for inference are empirical. They trade missed text against long categories, names and addresses.
MIN_DISTINCT_COUNT = 20
MIN_DISTINCT_SHARE = 0.2  # Of the rows or objects with a value. Strings that repeat more are categories.
MIN_MEAN_WORD_COUNT = 3.5
MIN_NAMED_MEAN_WORD_COUNT = 2.0  # For a column that is named like text.
MIN_LOWERCASE_SHARE = 0.5  # Of the words. Names and addresses capitalize theirs.
MAX_NUMBERED_SHARE = 0.5  # Of the values that start or end with a number, as addresses do.
MIN_LETTER_SHARE = 0.8  # Of the characters, with spaces. JSON, paths and logs have more digits and punctuation.
MIN_VOCABULARY_SIZE = 5  # With fewer common words, as in the "other" answers of a survey, they say too little.
MAX_PROBE_SIZE = 1_000  # The distinct values that these tests examine.
MAX_WORD_LENGTH = 30

# Explicit ranges, because the engines' named character classes differ. They leave out digits and punctuation.
_LETTERS = "A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u1fff\u3040-\ud7a3"
_NON_LETTERS = f"[^{_LETTERS}]+"
_IDENTIFIER = r"\S*(@|://|\d)\S*"  # An email address, a handle, a URL or a code, whose parts are not words.
_TEXT_NAME_WORDS = frozenset(
    """
    abstract body comment comments complaint description feedback headline message note notes query remark remarks
    review reviews subject summary text tweet
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class TextEncoder(TermEncoder):
    """Marks the words of a text. A word is a run of letters, in any letter case."""

    name = "text"
    input_units = ("text",)
    spec_examples = ("text",)
    delimiter = " "
    verb = "mentions "
    no_terms_text = "without a common word"

    @classmethod
    def declare_column(cls, source: SourceColumn, spec: EncoderSpec) -> Column:
        if spec.argument is not None:
            raise ValueError("no argument")
        return cls.create_unfitted_column(source, cls())

    @classmethod
    def infer_columns(cls, columns: Sequence[Column], sample: ValueSample) -> Sequence[Column]:
        return [
            cls._fit_words(column, sample) if column.encoder and column.encoder == cls() else column
            for column in super().infer_columns(columns, sample)
        ]

    @classmethod
    def infer_column(cls, column: Column, sample: ValueSample) -> Column:
        if not may_hold_terms(column):
            return column
        counted = sample.count_strings(column.name)
        if len(counted.values) < MIN_DISTINCT_COUNT or not counted.may_contain(" "):
            return column
        # The margin allows for a probe in which sorted rows repeat more than they do overall.
        if sample.object_indices is None and len(counted.values) < MIN_DISTINCT_SHARE / 2 * counted.counts.sum():
            return column
        strings = sample.get_values(column.name).cast(pa.string())
        has_text_name = not _TEXT_NAME_WORDS.isdisjoint(split_name(column.name))
        if not _is_free_text(strings, sample.object_indices, has_text_name):
            return column
        fitted = replace(cls._fit_words(column, sample), reason="it holds free text")
        return fitted if fitted.encoder and fitted.width >= MIN_VOCABULARY_SIZE else column

    @classmethod
    def _fit_words(cls, column: Column, sample: ValueSample) -> Column:
        strings = sample.get_values(column.name).cast(pa.string()).combine_chunks()
        if pc.any(has_identifier := pc.match_substring_regex(strings, r"@|://|\d").fill_null(False)).as_py():
            cleaned = pc.replace_substring_regex(strings.filter(has_identifier), _IDENTIFIER, "")
            strings = pc.replace_with_mask(strings, has_identifier, cleaned)
        return cls().fit_terms(column, strings, sample)

    def is_allowed(self, term: str) -> bool:
        return 1 < len(term) <= MAX_WORD_LENGTH and term not in STOP_WORDS

    def split_terms(self, values: pa.Array) -> tuple[pa.StringArray, Int64Array]:
        # The regular expression is slow, so it runs only on the distinct runs of characters between spaces.
        tokens, row_indices = flatten_lists(pc.ascii_split_whitespace(values.cast(pa.string())))
        encoded = tokens.dictionary_encode()
        spaced = pc.replace_substring_regex(fold_strings(encoded.dictionary), _NON_LETTERS, " ")
        words, token_indices = flatten_lists(pc.split_pattern(spaced, " ").take(encoded.indices))
        return words, row_indices[token_indices]

    def build_term_string(self, column: Column, value: SqlInput, sql: SqlBuilder) -> exp.Expr:
        string = sql.build_expression("' ' || {0} || ' '", sql.fold_text(sql.read_value(value), self.terms))
        return build_regexp_replace(sql, string, _NON_LETTERS, " ")


def _is_free_text(strings: pa.ChunkedArray, object_indices: Int64Array | None, has_text_name: bool) -> bool:
    """Return whether `strings` are mostly distinct phrases, and not names, addresses or machine-written values."""
    min_word_count = MIN_NAMED_MEAN_WORD_COUNT if has_text_name else MIN_MEAN_WORD_COUNT
    lengths = pc.binary_length(strings)
    if (pc.max(lengths).as_py() or 0) < 4 * min_word_count:  # Rules out short categories without hashing them.
        return False
    is_present = pc.greater(lengths, 0).fill_null(False)
    present = strings.filter(is_present)
    distinct, n_values = present.unique(), len(present)
    if len(distinct) < MIN_DISTINCT_COUNT:
        return False
    if object_indices is not None:  # A value that repeats within one object counts once.
        pairs = pa.table({"value": present, "object": object_indices[is_present.to_numpy()]})
        n_values = len(pairs.group_by(["value", "object"], use_threads=False).aggregate([]))
    if len(distinct) < MIN_DISTINCT_SHARE * n_values:
        return False

    # Evenly spaced in sorted order, so that the row order does not select them.
    probe = distinct.take(pc.sort_indices(distinct)[:: 1 + len(distinct) // MAX_PROBE_SIZE])

    def count_matches(pattern: str) -> int:
        return int(np.sum(pc.count_substring_regex(probe, pattern).to_numpy()))

    word_count = count_matches(f"[{_LETTERS}][^ ]*")
    is_prose = (
        word_count >= min_word_count * len(probe)
        and count_matches(f"[{_LETTERS} ]") >= MIN_LETTER_SHARE * pc.sum(pc.utf8_length(probe)).as_py()
    )
    if has_text_name or not is_prose:
        return bool(is_prose)
    numbered_share = pc.mean(pc.match_substring_regex(probe, r"^\d|\d$")).as_py()
    capitalized_count = count_matches(r"\p{Lu}[^ ]*")
    return bool(numbered_share < MAX_NUMBERED_SHARE and capitalized_count <= (1 - MIN_LOWERCASE_SHARE) * word_count)
