"""Flags that exclude each other, such as plan_basic and plan_premium, as the one category that they encode."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from mixclust_db.encoders.base import ArrowInput, ColumnEncoder, SqlBuilder, SqlCategory, SqlInput
from mixclust_db.encoders.flag import FALSE, TRUE, FlagEncoder
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.engine.preprocessing.column_selection import FEW_ROWS
from mixclust_db.engine.preprocessing.frequent_values import MAX_SLOTS_PER_COLUMN
from mixclust_db.engine.schema import Column
from mixclust_db.errors import MixclustError

NONE_LABEL, SEVERAL_LABEL = "(none)", "(several)"
# Independent flags with this expected number of overlaps have none with a probability of exp(-10).
MIN_EXPECTED_OVERLAPS = 10
MAX_SEARCHED_FLAGS = 128  # The search for a group without a common prefix takes quadratic time.
MAX_NAME_LENGTH = 60
MAX_SEVERAL_SHARE = 0.05  # Empirical: in a later batch of the fit, more rows with several flags refute the group.

_SEPARATORS = "_.=:- "
_PREFIX_END = re.compile(r"[_.=:\- ]+|(?<=[a-z])(?=[A-Z0-9])")
_GENERIC_PREFIXES = frozenset(("is", "has", "was", "in", "flag", "ind"))  # They do not name a variable.


class _Member(NamedTuple):
    """A flag column, with one bit for each sampled row."""

    column: Column
    flag: FlagEncoder
    true_rows: int
    known_rows: int


@dataclass(frozen=True)
class OneHotEncoder(ColumnEncoder):
    """The level of the input that is true, or NONE_LABEL if all are false, as after a first level was dropped."""

    name = "one_hot"
    input_units = FlagEncoder.input_units

    levels: tuple[str, ...]
    flags: tuple[FlagEncoder, ...]

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(tuple(parameters["levels"]), tuple(map(FlagEncoder.from_parameters, parameters["flags"])))

    @classmethod
    def infer_columns(cls, columns: Sequence[Column], sample: ValueSample) -> Sequence[Column]:
        if sample.row_count < FEW_ROWS or sum(isinstance(column.encoder, FlagEncoder) for column in columns) < 2:
            return columns
        members = [member for column in columns if (member := _create_member(column, sample))]
        used_names = {column.name.lower() for column in columns}
        replacements: dict[str, list[Column]] = {}
        for group in _find_groups(members, sample.row_count):
            feature = cls._create_feature(group, used_names)
            used_names.add(feature.name.lower())
            reason = f"it is a level of '{feature.name}'"
            for column, *_ in group:
                replacements[column.name] = [replace(column, role="ignored", encoder=None, reason=reason)]
            replacements[group[0].column.name].insert(0, feature)
        return [result for column in columns for result in replacements.get(column.name, [column])]

    @classmethod
    def _create_feature(cls, group: Sequence[_Member], used_names: set[str]) -> Column:
        """Return the feature for `group`, named by its common prefix, and differently from all `used_names`."""
        inputs = tuple(member.column.name for member in group)
        prefix = max(filter(max(inputs).startswith, _list_prefixes(min(inputs))), key=len, default="")
        levels = tuple(name.removeprefix(prefix) for name in inputs)
        if len({level.strip().lower() for level in levels} - {""}) < len(levels):
            levels = inputs
        name = prefix.rstrip(_SEPARATORS) if _is_variable_name(prefix) else "/".join(levels)[:MAX_NAME_LENGTH]
        while name.lower() in used_names:
            name += "*"
        encoder = cls(levels, tuple(member.flag for member in group))
        reason = f"at most one of its {len(inputs)} columns is true in a row"
        return replace(
            group[0].column, name=name, role="categorical", unit="text", reason=reason, encoder=encoder, inputs=inputs
        )

    @cached_property
    def _label_array(self) -> pa.StringArray:
        return pa.array([*self.levels, NONE_LABEL, SEVERAL_LABEL, None], pa.string())

    def _decode_states(self, arrays: Sequence[pa.Array]) -> np.ndarray:
        return np.array([flag.decode_states(values) for flag, values in zip(self.flags, arrays, strict=True)])

    def revise_column(self, column: Column, sample: ValueSample) -> Column:
        """Raise MixclustError if several inputs are often true together in `sample`."""
        states = self._decode_states([sample.get_values(name).combine_chunks() for name in column.inputs])
        if np.count_nonzero((states == TRUE).sum(axis=0) > 1) > MAX_SEVERAL_SHARE * max(sample.row_count, FEW_ROWS):
            raise MixclustError(
                f"The columns of '{column.name}', such as '{column.inputs[0]}', exclude each other in the first rows "
                "but not in later ones; name them in categorical, or shuffle the source."
            )
        return column

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> pa.StringArray:
        states = self._decode_states([values for _, values in inputs])
        is_true, level_count = states == TRUE, len(self.levels)
        true_counts = is_true.sum(axis=0)
        conditions = [true_counts == 1, (states == FALSE).all(axis=0), true_counts > 1]
        indices = np.select(conditions, [is_true.argmax(axis=0), level_count, level_count + 1], level_count + 2)
        return self._label_array.take(indices)

    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> SqlCategory:
        pairs = zip(self.flags, inputs, strict=True)
        states = [sql.share_expression(flag.build_state_sql(value, sql)) for flag, value in pairs]
        indices = range(len(states))
        true_count = " + ".join(f"CASE WHEN {{{index}}} = {TRUE} THEN 1 ELSE 0 END" for index in indices)
        branches = " ".join(f"WHEN {{{index}}} = {TRUE} THEN {{{len(states) + index}}}" for index in indices)
        total = " + ".join(f"{{{index}}}" for index in indices)
        template = (
            f"CASE WHEN {true_count} > 1 THEN '{SEVERAL_LABEL}' {branches} WHEN {total} = 0 THEN '{NONE_LABEL}' END"
        )
        return SqlCategory(sql.build_expression(template, *states, *self.levels))


def _create_member(column: Column, sample: ValueSample) -> _Member | None:
    """Return the member for a flag, or for a column of zeros, which may be a level that no sampled row has."""
    if column.inputs or column.name.lower() in map(str.lower, sample.options.weights or ()):
        return None
    if isinstance(column.encoder, FlagEncoder):
        flag = column.encoder
    elif sample.is_inferable(column) and sample.is_plain_number(column) and sample.get_head(column.name) == {0}:
        if (sample.get_numbers(column.name) ** 2 > 0).any():
            return None
        flag = FlagEncoder(("0", "1"))
    else:
        return None
    states = flag.decode_states(sample.get_values(column.name).combine_chunks())
    true_rows, known_rows = (int.from_bytes(np.packbits(mask).tobytes()) for mask in (states == TRUE, states <= TRUE))
    return _Member(column, flag, true_rows, known_rows)


def _find_groups(members: Sequence[_Member], row_count: int) -> Iterator[list[_Member]]:
    """Yield disjoint groups of `members`, each in its original order. They do not depend on the order of columns."""
    remaining = {member.column.name: member for member in members}
    names_by_prefix = defaultdict(list)
    for name in remaining:
        for prefix in _list_prefixes(name):
            names_by_prefix[prefix].append(name)
    for prefix in sorted(names_by_prefix, key=lambda prefix: (len(prefix), prefix)):
        group = [remaining[name] for name in names_by_prefix[prefix] if name in remaining]
        if _is_group(group, row_count, may_omit_level=_is_variable_name(prefix)):
            yield [remaining.pop(member.column.name) for member in group]

    # Without a prefix, extend each flag greedily by the most frequent ones that exclude it.
    ranked = sorted(remaining.values(), key=lambda member: (-member.true_rows.bit_count(), member.column.name))
    ranked = [member for member in ranked[:MAX_SEARCHED_FLAGS] if member.true_rows]
    for index, first in enumerate(ranked):
        names, covered_rows = {first.column.name}, first.true_rows
        for member in ranked[index + 1 :]:
            if member.column.name in remaining and not member.true_rows & covered_rows:
                names.add(member.column.name)
                covered_rows |= member.true_rows
        group = [member for name, member in remaining.items() if name in names]
        if _is_group(group, row_count, may_omit_level=False):
            yield [remaining.pop(member.column.name) for member in group]


def _is_group(members: Sequence[_Member], row_count: int, may_omit_level: bool) -> bool:
    """Return whether `members` exclude each other, and either cover all rows or could not be exclusive by chance."""
    counts = [member.true_rows.bit_count() for member in members]
    if np.count_nonzero(counts) < 2 or len(members) > MAX_SLOTS_PER_COLUMN:
        return False
    covered_rows = 0
    for member in members:
        if member.true_rows & covered_rows or member.known_rows != members[0].known_rows:
            return False
        covered_rows |= member.true_rows
    expected_overlaps = (sum(counts) ** 2 - sum(count**2 for count in counts)) / (2 * row_count)
    return covered_rows == members[0].known_rows or (may_omit_level and expected_overlaps >= MIN_EXPECTED_OVERLAPS)


def _list_prefixes(name: str) -> list[str]:
    """Return each start of `name` that ends with a separator or before a capital or a digit, as in planBasic."""
    return [name[: match.end()] for match in _PREFIX_END.finditer(name) if match.start()]


def _is_variable_name(prefix: str) -> bool:
    stem = prefix.rstrip(_SEPARATORS).lower()
    return bool(stem) and stem not in _GENERIC_PREFIXES
