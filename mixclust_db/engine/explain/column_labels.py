"""Short labels for columns with long names, such as the questions of a survey.

Columns that share a question are labelled by what tells them apart, after a word or two that tell the question from
the other ones: "desserts: Ice cream".
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import takewhile

from mixclust_db.engine.explain.formatting import truncate_text

# All are empirical, and trade the length of a description against its context.
MAX_PLAIN_NAME_LENGTH = 32
MIN_QUESTION_LENGTH = 24
MAX_TOPIC_WORDS = 2
MAX_LABEL_LENGTH = 80

# English function words, and the stems that an apostrophe leaves. Negations stay, because they carry an opinion.
STOP_WORDS = frozenset(
    """
    about after again all also am an and any are as at be because been before being both but by can could did didn do
    does doesn don each for from had has have he her here him his how if in into is isn it its just ll me more most my
    of on only or other our out over re she should so some such than that the their them then there these they this
    those to too up us ve very was wasn we were what when where which while who why will with would you your
    """.split()  # noqa: SIM905
)
_FILLER_WORDS = STOP_WORDS | frozenset(
    """
    apply below check choose consider ever extent following indicate kind many much overall please select
    state statements tick type view whether yourself
    """.split()  # noqa: SIM905
)
_INSTRUCTION = re.compile(r"\s*\(?(please )?(select|check|choose|tick) all that apply\.?\)?", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]+")
# Survey tools write "question - option", "question [option]" or "question: option".
_OPTION_PATTERNS = tuple(
    re.compile(rf"(.{{{MIN_QUESTION_LENGTH},}}?){suffix}", re.DOTALL)
    for suffix in (r"(?<=[?.:)])\s+- (.+)", r"\s\[(.+)\]", r"\s- (\D.*)", r": (.+[^?.])")
)


def shorten_names(names: Collection[str]) -> dict[str, str]:
    """Return a distinct label for each of the column `names` that has a shorter one."""
    long_names = [name for name in names if len(name) > MAX_PLAIN_NAME_LENGTH]
    if not long_names:
        return {}
    parts = {name: split for name in long_names if (split := _split_at_separator(name))}
    parts |= _split_at_shared_prefixes([name for name in long_names if name not in parts])
    questions = {parts[name][0] if name in parts else name for name in names}
    word_counts = Counter(word for question in questions for word in set(_WORD.findall(question.lower())))
    labels = {name: _shorten_question(name) for name in long_names}
    options_by_question: dict[str, dict[str, str]] = defaultdict(dict)
    for name, (question, option) in parts.items():
        options_by_question[question][name] = option
    for question, options in options_by_question.items():
        topic = _find_topic(question, word_counts)
        has_shared_heading = len({option.partition(": ")[0] for option in options.values()}) == 1 < len(options)
        for name, option in options.items():
            text = option.split(": ", 1)[-1] if has_shared_heading else option
            labels[name] = truncate_text(f"{topic}: {text}" if topic else text, MAX_LABEL_LENGTH)
    label_counts = Counter(labels.get(name, name) for name in names)
    return {name: label for name, label in labels.items() if label_counts[label] == 1}


def _split_at_separator(name: str) -> tuple[str, str] | None:
    """Return the question and the option in `name`, or None if it has no separator between them."""
    match = next(filter(None, (pattern.fullmatch(name) for pattern in _OPTION_PATTERNS)), None)
    return (match[1].strip(), match[2].replace(" (please specify)", "")) if match else None


def _split_at_shared_prefixes(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """Return the shared words and the remainder of each of `names` that starts as another one does."""
    groups = defaultdict(list)
    parts: dict[str, tuple[str, str]] = {}
    for name in names:
        groups[name[:MIN_QUESTION_LENGTH]].append(name)
    for group in groups.values():
        is_shared = (first == last for first, last in zip(min(group), max(group), strict=False))
        prefix_length = sum(takewhile(bool, is_shared))
        words = [word for word in _WORD.finditer(group[0]) if word.end() < prefix_length]
        # A cut after a function word keeps a phrase such as "Star Wars" whole.
        cuts = [word.end() for word in words[-3:] if word[0].lower() in STOP_WORDS] or [word.end() for word in words]
        if len(group) > 1 and cuts:
            parts |= {name: (name[: cuts[-1]], name[cuts[-1] :].strip(" _-.:,?")) for name in group}
    return parts


def _find_topic(question: str, word_counts: Mapping[str, int]) -> str:
    """Return the first run of the content words of `question` that the fewest other questions have."""
    words = _WORD.findall(question)
    counts = {word: word_counts[word.lower()] for word in words if _is_content_word(word)}
    if not counts:
        return ""
    first = min(counts, key=counts.__getitem__)
    run = takewhile(lambda word: counts.get(word) == counts[first], words[words.index(first) :])
    return " ".join(list(run)[:MAX_TOPIC_WORDS])


def _is_content_word(word: str) -> bool:
    return len(word) > 1 and word.lower() not in _FILLER_WORDS and not word.endswith("ly")


def _shorten_question(name: str) -> str:
    """Return `name` on one line, without an instruction. Of a very long one, only the question is kept."""
    name = _INSTRUCTION.sub("", name) or name
    if len(name) <= MAX_LABEL_LENGTH:
        return truncate_text(name, MAX_LABEL_LENGTH)
    sentences = re.split(r"(?<=[.?!:])\s+", re.sub(r"</?[a-z]+ ?/?>", " ", name))
    return truncate_text(next((text for text in sentences if text.endswith("?")), name), MAX_LABEL_LENGTH)
