"""Split column names into words, and recognise those of keys and identifiers."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|#")
_KEY_NAME = re.compile(r"(?i:^id|[_ ](id|key))$|[a-z](Id|ID)$")
_IDENTIFIER_WORD = re.compile(
    r"(first|last|full|user|sur|file|nick)?names?|address(es)?|addr|street|e?mails?|phones?|urls?|ids?|uuids?|authors?"
)


def split_name(name: str) -> list[str]:
    """Return the lower-case words and numbers of `name`, as ["pickup", "lat", "2"] for "pickupLat_2"."""
    return [word.lower() for word in _WORD.findall(name)]


def has_key_name(name: str) -> bool:
    """Return whether `name` is like id, store_id, "order key" or customerId."""
    return bool(_KEY_NAME.search(name))


def has_identifier_name(name: str) -> bool:
    """Return whether `name` is like full_name, "Address line 2" or recipientEmails, but not like email_body."""
    words = [word for word in split_name(name) if word.isalpha() and word != "line"]
    return bool(words and _IDENTIFIER_WORD.fullmatch(words[-1]))
