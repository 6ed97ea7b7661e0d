"""What the names of the source columns say about events."""

import re
from collections.abc import Iterable, Sequence

from mixclust_db.engine.schema import Column, ColumnReason

KEY_REASONS = (ColumnReason.UNIQUE_TO_OBJECT, ColumnReason.ROW_COUNTER)

_ORDER_WORDS = r"order|invoice|purchase|receipt|basket|sale"
_EVENT_WORDS = r"visit|session|trip|booking|encounter|admission|claim|payment|donation|transaction"
_COMMERCE_WORDS = rf"{_ORDER_WORDS}|customer|price|revenue|spend|amount"
_LINE_WORDS = r"(?<![a-z])(line|item|detail)|order(line|item|detail)"
_PRODUCT_WORDS = r"product|sku|stock|quantity"
_PURCHASED_NAME = r"((line|order|item|net|sales?|total)[_ ]?)?(qty|quantity|units|amount|revenue|sales|total)"


def _find_noun(names: Iterable[str]) -> str | None:
    """Return the event that the first of `names` mentions, such as "order" for invoice_date."""
    matches = (re.search(f"{_ORDER_WORDS}|({_EVENT_WORDS})", name.lower()) for name in names)
    return next((match[1] or "order" for match in matches if match), None)


def is_event_name(name: str) -> bool:
    """Return whether the key `name` is like order_id, and not like order_line_id."""
    return bool(_find_noun([name])) and not re.search("line|item|detail", name.lower())


def is_purchased_name(name: str) -> bool:
    """Return whether `name` is a plain quantity or amount, unlike discount_amount or balance."""
    return bool(re.fullmatch(_PURCHASED_NAME, name.lower()))


def infer_event_noun(event_names: Iterable[str], column_names: Iterable[str]) -> str:
    """Return what an event is called, from the names of its id and date, or else from those of all columns."""
    is_commerce = re.search(_COMMERCE_WORDS, " ".join(column_names).lower())
    return _find_noun(event_names) or ("order" if is_commerce else "event")


def infer_row_noun(columns: Sequence[Column]) -> str:
    """Return what a row is called where rows are not grouped into events, from the names of its keys and dates."""
    noun = _find_noun(column.name for column in columns if column.is_date or column.reason in KEY_REASONS)
    has_lines = any(re.search(f"{_LINE_WORDS}|{_PRODUCT_WORDS}", column.name.lower()) for column in columns)
    return f"{noun} line" if noun and has_lines else noun or "row"
