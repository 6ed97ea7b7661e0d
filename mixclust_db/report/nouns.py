"""The nouns for the clustered entities and their rows in the report, inferred from the names of the id columns."""

import re
from typing import NamedTuple, Self

from mixclust_db.encoders.column_names import split_name
from mixclust_db.engine.model import Model
from mixclust_db.engine.schema import Column, ColumnReason

_KEY_WORDS = frozenset({"id", "key", "no", "nr", "num", "number", "code", "uuid", "guid", "sk", "pk", "ref"})
_ABBREVIATIONS = {"cust": "customer", "acct": "account", "usr": "user", "emp": "employee", "txn": "transaction"}
_IRREGULAR_PLURALS = {"person": "people", "child": "children"}
# A name without a key word, such as `email`, identifies an entity without naming it, unless it is one of these.
_ENTITIES = frozenset(
    """
    account buyer client company customer device donor employee guest household member patient person player
    respondent session shop store student subscriber supplier user vendor visitor
    """.split()  # noqa: SIM905
)
_UNIQUE_REASONS = (ColumnReason.ROW_COUNTER, ColumnReason.MOSTLY_UNIQUE)
MIN_NOUN_LENGTH = 3  # A shorter word is a table's prefix, as in c_id.


class Noun(NamedTuple):
    """A noun in both numbers."""

    singular: str
    plural: str

    @classmethod
    def from_singular(cls, word: str) -> Self:
        """Return `word` with its regular English plural."""
        if word.endswith(("ss", "us", "x", "ch", "sh")):
            return cls(word, f"{word}es")
        if word.endswith("s"):
            return cls(word[:-1], word)
        if word.endswith("y") and word[-2] not in "aeiou":
            return cls(word, f"{word[:-1]}ies")
        return cls(word, _IRREGULAR_PLURALS.get(word, f"{word}s"))


ROW = Noun.from_singular("row")


class Nouns(NamedTuple):
    """The nouns of one model."""

    member: Noun  # What a cluster consists of, such as customers.
    row: Noun  # A row of the source, such as an order.

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Infer the nouns from `object_id`, and from an ignored column that identifies each row."""
        source_schema = model.featurizer.source_schema if model.featurizer else model.schema
        keys = [column for index, column in enumerate(source_schema.columns) if _is_row_key(column, index, model)]
        row = next(filter(None, (parse_noun(column.name) for column in keys)), ROW)
        if not model.options.object_id:
            return cls(row, ROW)
        if (row_noun := model.require_featurizer().row_noun) != ROW.singular:
            row = Noun.from_singular(row_noun)
        partition_names = {name.lower() for name in model.options.partition_by}
        id_names = [name for name in model.options.object_id if name.lower() not in partition_names]
        return cls(next(filter(None, map(parse_noun, reversed(id_names))), Noun.from_singular("object")), row)

    def reword_text(self, text: str) -> str:
        """Return the description, title or note `text` with these nouns in place of the general ones."""
        replacements = {
            "number of rows": f"number of {self.row.plural}",
            " per row": f" per {self.row.singular}",
            "source rows have a NULL object id and no cluster": (
                f"{self.row.plural} name no {self.member.singular}, and are left out of every figure"
            ),
        }
        for general, specific in replacements.items():
            text = text.replace(general, specific)
        if text in ("all rows, in one cluster", "all objects, in one cluster"):
            return f"all {self.member.plural}, in one segment"
        return text

    def reword_reason(self, reason: str) -> str:
        """Return the `reason` for which a column is ignored, with `member` in place of "object"."""
        return re.sub(r"\bobject(s?)\b", lambda match: self.member.plural if match[1] else self.member.singular, reason)


def _is_row_key(column: Column, index: int, model: Model) -> bool:
    """Return whether the fit found `column` to be unique. The values of an excluded one are unknown, unless first."""
    reason = model.get_column_reason(column) if column.role == "ignored" or not model.featurizer else column.reason
    is_unread = reason in (ColumnReason.EXCLUDED, ColumnReason.NOT_INCLUDED)
    return reason in _UNIQUE_REASONS or (is_unread and index == 0 and not model.featurizer)


def parse_noun(name: str) -> Noun | None:
    """Return the entity that the column `name` identifies, as "customer" for CustomerID, or None if it names none."""
    words = [_ABBREVIATIONS.get(word, word) for word in split_name(name)] if name.isascii() else []
    if words and words[-1].removesuffix("id") in _ENTITIES:
        return Noun.from_singular(words[-1].removesuffix("id"))
    nouns = [word for word in words if word not in _KEY_WORDS and word.isalpha() and len(word) >= MIN_NOUN_LENGTH]
    if not nouns or _KEY_WORDS.isdisjoint(words):
        return None
    return Noun.from_singular(next((word for word in nouns if word in _ENTITIES), nouns[-1]))
