"""The exception that mixclust raises, and helpers that format its messages.

A message that suggests an option is a template string with an `OptionReference`, so that each interface can write
the option in its own syntax:

    raise MixclustError(t"The column already exists; add {OptionReference('prefix', 'seg_')}.")

SQL and Python show `prefix := 'seg_'`, and the command line shows `--prefix 'seg_'`.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from string.templatelib import Template, convert

MAX_LISTED_NAMES = 12
# Bounds memory only: an error is restored as soon as its query fails, so one entry per concurrent query suffices.
MAX_RECENT_MESSAGES = 256
# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class OptionReference:
    """An option and its value in an error message. `str` returns the SQL syntax, such as `k := 3`."""

    option: str
    value: str | float | tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.option} := {format_value(self.value)}"


class KeywordReference(OptionReference):
    """A Python keyword argument that has no SQL equivalent. `str` returns the Python syntax, such as `replace=True`."""

    def __str__(self) -> str:
        return f"{self.option}={self.value!r}"


type MessageParts = tuple[str | OptionReference, ...]

_recent_messages: deque[tuple[str, MessageParts]] = deque(maxlen=MAX_RECENT_MESSAGES)


class MixclustError(Exception):
    """An error in the arguments, the data or a model. The message says how to correct it.

    Args:
        message: A string, or a template string whose `OptionReference` values are kept as structured data.

    Attributes:
        parts: The message as a sequence of strings and option references.
    """

    def __init__(self, message: str | Template) -> None:
        self.parts: MessageParts = (message,) if isinstance(message, str) else tuple(_split_template(message))
        super().__init__(self.render_message(str))
        if isinstance(message, Template):
            _recent_messages.append((str(self), self.parts))

    def render_message(self, format_option: Callable[[OptionReference], str]) -> str:
        """Return the message with each option reference written by `format_option`."""
        return "".join(part if isinstance(part, str) else format_option(part) for part in self.parts)


def restore_error(message: str) -> MixclustError:
    """Return the error for a `message` that passed through DuckDB as text, with its option references.

    UDFs run in this process, so the parts are looked up among the recently created errors and not parsed.
    """
    error = MixclustError(message)
    error.parts = dict(_recent_messages.copy()).get(message, error.parts)
    return error


def _split_template(template: Template) -> Iterator[str | OptionReference]:
    """Yield the option references of `template` unchanged, and everything else as an f-string would format it."""
    for item in template:
        if isinstance(item, str):
            yield item
        elif isinstance(item.value, OptionReference):
            yield item.value
        else:
            yield format(convert(item.value, item.conversion), item.format_spec)


def format_value(value: str | float | tuple[str, ...]) -> str:
    """Format an option's `value` as a SQL literal."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_suggestion(name: str, known: Iterable[str], kind: str = "choices") -> str:
    """Return a sentence that suggests the `known` name closest to `name`, or lists them all as "The {kind} are"."""
    spellings = {choice.lower(): choice for choice in known}
    matches = get_close_matches(name.lower(), spellings, n=1)
    if matches:
        return f"Did you mean '{spellings[matches[0]]}'?"
    return f"The {kind} are {format_names(spellings.values())}."


def format_names(names: Iterable[str]) -> str:
    """Quote and join `names` for a message, truncating the list after `MAX_LISTED_NAMES`."""
    return join_truncated([f"'{name}'" for name in names])


def join_truncated(items: Sequence[str]) -> str:
    """Join the first `MAX_LISTED_NAMES` of `items` with commas, followed by the count of the others."""
    omitted_count = len(items) - MAX_LISTED_NAMES
    return ", ".join(items[:MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def escape_control_characters(text: str) -> str:
    """Replace each character of `text` that a terminal would interpret with its escape sequence, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
