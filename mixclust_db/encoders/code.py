"""Identifiers and codes that are stored as numbers, such as account_number, zip or store_id as DOUBLE.

They become categories, which column selection ignores if they are mostly unique. Values alone never decide it, since
an offset turns any quantity into numbers that look like identifiers.
"""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mixclust_db.encoders.categorical import CategoricalEncoder
from mixclust_db.encoders.column_names import has_key_name, split_name
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.engine.schema import Column
from mixclust_db.engine.utils.arrays import Float64Array

# The thresholds are empirical. They trade codes that are averaged against quantities that lose their order.
MIN_PHONE_NUMBER = 10**6
MIN_POSTAL_CODE = 100
MIN_SERIAL_NUMBER = 1_000
MAX_SERIAL_RATIO = 10  # Of the largest to the smallest number of a series, most of which have equally many digits.
MAX_CLASS_COUNT = 100

_NUMBER = "(number|num|no|nr|nbr|#)"
_PHONE = "(phone|telephone|tel|mobile|cell|fax|msisdn)"
_AREA = "(region|channel|branch|dept|department|district|county|country|state)"
_ENTITY = (
    "(account|acct|customer|cust|client|member|user|employee|emp|patient|student|vendor|supplier|merchant|store|shop|"
    "branch|dept|department|product|article|part|model|invoice|receipt|ticket|policy|contract|card|serial|tracking|"
    "routing|license|licence|passport|reference|ref|case|flight|route|batch|lot|agent|device|respondent)"
)
# These start or join the name of a count or an amount: number_of_orders, no_of_items, lines_of_code, spend_per_zip.
_QUANTITY = re.compile(
    rf"^({_NUMBER}|n|count|cnt|total|sum|avg|mean|median|min|max|pct|distinct|unique|has|is) (?!(id|key)$)"
    r"|\b(of|per|by|in|on|from|since|with|at)\b|^(?!(ship|bill) to\b).*\bto\b"
)


def _is_serial(values: Float64Array) -> bool:
    """Return whether the sorted `values` are large and of one magnitude."""
    low, high = values[len(values) // 20], values[-1 - len(values) // 20]
    return bool(low >= MIN_SERIAL_NUMBER and high < MAX_SERIAL_RATIO * low)


def _is_class(values: Float64Array) -> bool:
    return bool(values[0] >= 0 and np.count_nonzero(np.diff(values)) < MAX_CLASS_COUNT)


def _is_any(values: Float64Array) -> bool:
    return True


def _has_median(minimum: float) -> Callable[[Float64Array], bool]:
    return lambda values: bool(values[len(values) // 2] >= minimum)


# A pattern for the words of a name, what the name suggests, and the test that the sorted values have to pass too.
_RULES: list[tuple[re.Pattern[str], str, Callable[[Float64Array], bool]]] = [
    (re.compile(pattern), kind, test)
    for pattern, kind, test in (
        (rf"^id\b|\b({_ENTITY}|order|item|session|transaction)?(id|identifier)( \d+)?$", "an identifier", _is_any),
        (rf"\b{_ENTITY} ?{_NUMBER}$|\b(sku|upc|ean|gtin|isbn|ssn|iban|imei|barcode)( \d+)?$", "an identifier", _is_any),
        (r"\b(zip|post|postal|pin)code( \d)?$", "a postal code", _is_any),
        (r"\b(zip|postal|plz)( \d)?$", "a postal code", _has_median(MIN_POSTAL_CODE)),
        (rf"\b{_PHONE} ?({_NUMBER}|\d)?$", "a phone number", _has_median(MIN_PHONE_NUMBER)),
        (r"^code\b|\b(code|cd|fips|naics|sic|mcc)$|\b(area|country|stock|product|status)code$", "a code", _is_any),
        (
            rf"\b(order|item|transaction)(number|num|no)$| ({_NUMBER}|ref)$|^({_ENTITY}|order)$",
            "an identifier",
            _is_serial,
        ),
        (rf"\b(type|category)$|^{_AREA}$", "a code", _is_class),
    )
]


class CodeEncoder(CategoricalEncoder):
    """Gives the default categorical encoder to whole numbers whose name and values are those of a code."""

    name = "code"
    spec_examples = ()  # type: ignore[assignment]

    @classmethod
    def create_column(cls, source: object) -> None:
        return None

    @classmethod
    def infer_column(cls, column: Column, sample: ValueSample) -> Column:
        rules = _match_rules(column.name) if sample.is_plain_number(column) else []
        if not rules:
            return column
        numbers = sample.get_numbers(column.name)
        values = np.sort(numbers[numbers == numbers])
        if not len(values) or (values != np.rint(values)).any():
            return column
        kind = next((kind for kind, test in rules if test(values)), None)
        return (
            replace(column, role="categorical", reason=f"its name and values are those of {kind}") if kind else column
        )


def has_code_name(name: str) -> bool:
    """Return whether `name` is one that a column of codes may have, such as invoice_no or zip."""
    return bool(_match_rules(name))


def _match_rules(name: str) -> list[tuple[str, Callable[[Float64Array], bool]]]:
    """Return the kind and the test of each rule whose pattern matches the column `name`."""
    if has_key_name(name):  # An integer of this name is a code whatever else the name says.
        return [("an identifier", _is_any)]
    words = " ".join(split_name(name))
    rules = [(kind, test) for pattern, kind, test in _RULES if pattern.search(words)]
    return [] if rules and _QUANTITY.search(words) else rules
