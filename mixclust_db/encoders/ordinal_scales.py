"""Recognise the levels of an ordinal scale: English rating scales, clothing sizes and numeric ranges."""

import math
import re
from collections.abc import Collection
from itertools import pairwise

MIN_LEVELS = 3  # Two levels have no order that matters.
# Empirical: this share of consecutive ranges must touch, which scores and part numbers do not.
MIN_ADJACENT_SHARE = 0.5

_NON_ANSWER = re.compile(
    r"n/?a|\?|-+|unknown|missing|unsure|not sure|no (answer|opinion|response)|not applicable|refused|undisclosed"
    r"|(i )?(don.?t|do not) know|prefer not to .*|unfamiliar.*"
)


def _build_bipolar_scale(negative: str, positive: str, strongest: tuple[str, str] = ("extremely", "very")) -> str:
    """Return the scale from the `negative` adjectives, separated by "|", through neutral to the `positive` one."""
    modifiers = [*(f"{word} " for word in strongest), "", "somewhat ", "slightly "]
    negatives = negative.split("|")
    neither = f"neither {positive} nor {negatives[0]}"
    neutral = f"neutral|undecided|{neither}|{neither} (neutral)|neither {negatives[0]} nor {positive}"
    lower = ["|".join(modifier + word for word in negatives) for modifier in modifiers]
    return ", ".join([*lower, neutral, *(modifier + positive for modifier in reversed(modifiers))])


def _build_unipolar_scale(adjective: str) -> str:
    modifiers = ("not at all |not ", "not very |not so |slightly ", "somewhat ", "moderately |fairly ", "", "very ")
    levels = ("|".join(word + adjective for word in level.split("|")) for level in (*modifiers, "extremely "))
    return ", ".join(levels)


# The levels of a scale are separated by commas, in ascending order. "|" separates the synonyms of one level.
_SCALE_TEXTS = (
    "none, very low|vlow, low, medium|med|moderate|mid|middle|normal|average, high, very high|vhigh, critical|urgent",
    "none|absent, minimal, mild|slight|minor, moderate, severe|major, very severe|critical",
    "tiny|very small|extra small|x-small, small, medium|med, large|big, very large|extra large|x-large|huge",
    "xxs, xs, s, m, l, xl, xxl|2xl, xxxl|3xl",
    "terrible|very poor|very bad, poor|bad, below average, fair|ok|okay|average|neutral, above average, good, "
    "very good, great, excellent, outstanding",
    "never, almost never|very rarely, rarely|seldom, occasionally, sometimes, often|frequently, "
    "very often|very frequently, usually|most of the time, almost always, always",
    "never, yearly|annually, quarterly, monthly, weekly, daily",
    "not at all, not much|a little|slightly, some|somewhat|moderately, quite a bit|very, a lot|very much, extremely",
    "much worse, worse, somewhat worse, same|about the same, somewhat better, better, much better",
    "beginner|novice, intermediate, advanced, expert",
    "bronze, silver, gold, platinum, diamond",
    _build_bipolar_scale("disagree", "agree", ("completely", "strongly")),
    _build_bipolar_scale("dissatisfied|unsatisfied", "satisfied"),
    _build_bipolar_scale("negative", "positive"),
    _build_bipolar_scale("difficult", "easy"),
    *(_build_bipolar_scale(f"un{word}", word) for word in ("likely", "important", "happy", "favorable", "favorably")),
    *map(_build_unipolar_scale, ("likely", "important", "satisfied", "interested", "useful", "familiar", "confident")),
)
_SCALES = [
    {word: rank for rank, level in enumerate(text.split(", ")) for word in level.split("|")} for text in _SCALE_TEXTS
]
_SCALE_WORDS = frozenset(word for scale in _SCALES for word in scale)

_AMOUNT = r"[$€£]?(\d{1,3}(?:,\d{3})+|\d+(?:\.\d+)?) ?(k\b|m\b)?%?"
_UNIT = r"(?: ?([a-z]+?)s?(?: old)?)??"
_CLOSED_RANGE = re.compile(rf"[\[(]?{_AMOUNT} ?(?:-|\N{{EN DASH}}|to|,(?=.*[\])]$)) ?{_AMOUNT}[\])]?{_UNIT}")
_BELOW = re.compile(
    rf"(?:<=?|≤|under|below|less than|fewer than|up to) ?{_AMOUNT}{_UNIT}"
    rf"|{_AMOUNT}{_UNIT} (?:or|and) (?:less|fewer|under|below|younger)"
)
_ABOVE = re.compile(
    rf"(?:>=?|≥|over|above|more than|greater than) ?{_AMOUNT}{_UNIT}"
    rf"|{_AMOUNT}(?: ?\+{_UNIT}|{_UNIT}(?: ?\+| (?:or|and) (?:more|up|over|above|older)))"
)
_SINGLE_VALUE = re.compile(_AMOUNT + _UNIT)
_MULTIPLIERS = {None: 1.0, "k": 1e3, "m": 1e6}


def is_non_answer(word: str) -> bool:
    """Return whether the lower-case `word` is a non-response, such as "don't know"."""
    return bool(_NON_ANSWER.fullmatch(word))


def may_be_level(word: str) -> bool:
    """Return whether the lower-case `word` can occur in a column for which `rank_levels` finds a scale."""
    return _remove_separators(word) in _SCALE_WORDS or is_non_answer(word) or _parse_range(word) is not None


def rank_levels(words: Collection[str]) -> dict[str, int] | None:
    """Return the rank of each of the lower-case `words` and of the other words on their scale, or None for no scale."""
    for scale in _SCALES:
        if all(_remove_separators(word) in scale for word in words):
            ranks = scale | {word: scale[_remove_separators(word)] for word in words}
            if len({ranks[word] for word in words}) >= MIN_LEVELS:
                return ranks
    return _rank_ranges(words)


def _remove_separators(word: str) -> str:
    return word.replace("_", " ")


def _rank_ranges(words: Collection[str]) -> dict[str, int] | None:
    """Rank `words` if they are ranges in one unit that do not overlap, and most of which touch."""
    ranges = {word: parsed for word in words if (parsed := _parse_range(word))}
    if len(ranges) < max(len(words), MIN_LEVELS) or len({unit for *_, unit in ranges.values()} - {""}) > 1:
        return None
    ordered = sorted(ranges, key=ranges.__getitem__)
    bounds = [ranges[word][:2] for word in ordered]
    gaps = [low - previous_high for (_, previous_high), (low, _) in pairwise(bounds)]
    is_partition = min(gaps) >= 0 and sum(gap <= 1 for gap in gaps) >= MIN_ADJACENT_SHARE * len(gaps)
    if not is_partition or len(set(bounds)) < len(bounds) or all(low == high for low, high in bounds):
        return None
    return {word: rank for rank, word in enumerate(ordered)}


def _parse_range(word: str) -> tuple[float, float, str] | None:
    """Return the lower bound, the upper bound and the unit of a text such as "18-29", "under $10k" or "3+ years"."""
    if match := _CLOSED_RANGE.fullmatch(word):
        low_digits, low_suffix, high_digits, high_suffix, unit = match.groups()
        low, high = _parse_amount(low_digits, low_suffix), _parse_amount(high_digits, high_suffix)
        if not low_suffix and _parse_amount(low_digits, high_suffix) < high:  # As in "10-20k".
            low = _parse_amount(low_digits, high_suffix)
        return (low, high, unit or "") if low < high else None
    for pattern in (_BELOW, _ABOVE, _SINGLE_VALUE):
        if match := pattern.fullmatch(word):
            groups = match.groups()
            digits, suffix, *units = groups[:3] if groups[0] else groups[3:]
            amount = _parse_amount(digits, suffix)
            low, high = -math.inf if pattern is _BELOW else amount, math.inf if pattern is _ABOVE else amount
            return low, high, "".join(filter(None, units))
    return None


def _parse_amount(digits: str, suffix: str | None) -> float:
    return float(digits.replace(",", "")) * _MULTIPLIERS[suffix]
