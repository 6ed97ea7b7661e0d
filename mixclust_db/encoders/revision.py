"""Correct the encoders that the first batch of a fit implied, when later rows contradict them.

Two kinds of revision are possible without reading any row again. A flag of numbers that gets a third value becomes a
quantity, since its counts determine its moments. A number gets a sentinel that the earlier rows did not have.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from mixclust_db.encoders.base import ColumnEncoder
from mixclust_db.encoders.flag import FlagEncoder
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.encoders.sentinel import (
    MIN_REPEATS,
    SentinelEncoder,
    add_sentinels,
    can_hold_sentinels,
    find_sentinels,
    is_candidate,
)
from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.schema import Column, FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array

# The evenly spaced rows of each batch that are searched for new sentinels. One in 2% of the rows occurs twice among
# them with a probability of 0.96.
PROBE_ROW_COUNT = 256


class SchemaReviser:
    """Checks each batch of one scan against the encoders of the feature schema."""

    def __init__(self) -> None:
        # Rows of the first and of the previous batch, from which a batch that holds only a sentinel differs.
        self._earlier_probes: list[tuple[FeatureSchema, Float64Array]] = []

    def record_rows(self, schema: FeatureSchema, rows: RowBatch) -> None:
        """Keep a probe of `rows` for comparison with later batches."""
        self._earlier_probes[1:] = [(schema, _select_probe(rows))]

    def revise_encoders(self, schema: FeatureSchema, sample: ValueSample) -> FeatureSchema:
        """Return `schema` after `ColumnEncoder.revise_column` has seen `sample`, or the same object."""
        revised = {
            column.name: column.encoder.revise_column(column, sample)
            for column in schema.columns
            if isinstance(column.encoder, ColumnEncoder) and column.role != "ignored"
        }
        return _replace_columns(schema, revised)

    def revise_sentinels(self, schema: FeatureSchema, sample: ValueSample, rows: RowBatch) -> FeatureSchema:
        """Return `schema` with the sentinels that `rows`, the features of `sample`, still hold, or the same object."""
        probe = _select_probe(rows)
        extremes = np.array([np.fmin.reduce(probe, axis=1), np.fmax.reduce(probe, axis=1)])
        revised = {}
        is_match = is_candidate(extremes, False)
        if (is_date := schema.expand_to_dimensions("is_date") > 0).any():
            is_match = np.where(is_date, is_candidate(extremes, True), is_match)
        for side, dimension in zip(*np.nonzero(is_match), strict=True):
            column = schema.numeric[schema.column_index[dimension]]
            is_repeated = np.count_nonzero(probe[dimension] == extremes[side, dimension]) >= MIN_REPEATS
            if not is_repeated or not can_hold_sentinels(column) or sample.get_declaration(column):
                continue
            earlier = self._get_earlier_values(column)
            if find_sentinels(np.concatenate([probe[dimension], *earlier]), column):
                sentinels = find_sentinels(np.concatenate([rows.numbers[dimension], *earlier]), column)
                revised[column.name] = add_sentinels(column, sentinels)
        self._earlier_probes[1:] = [(schema, probe)]
        return _replace_columns(schema, revised)

    def _get_earlier_values(self, column: Column) -> list[Float64Array]:
        return [
            probe[schema.get_slice(column).start]
            for schema, probe in self._earlier_probes
            if any(other.name == column.name for other in schema.numeric)
        ]


def _select_probe(rows: RowBatch) -> Float64Array:
    return rows.numbers[:, :: max(len(rows) // PROBE_ROW_COUNT, 1)].copy()


def _replace_columns(schema: FeatureSchema, revised: Mapping[str, Column]) -> FeatureSchema:
    """Return `schema` with the `revised` columns, or the same object if none differs."""
    if all(revised.get(column.name, column) is column for column in schema.columns):
        return schema
    return FeatureSchema(tuple(revised.get(column.name, column) for column in schema.columns))


def merge_revisions(versions: Sequence[Column]) -> list[Column]:
    """Return the `versions` of one column from several scans, each with the revisions that any of the scans made."""
    quantities = [column for column in versions if can_hold_sentinels(column)]
    flags = [column for column in versions if isinstance(column.encoder, FlagEncoder)]
    if not quantities or len(quantities) + len(flags) < len(versions):
        return list(versions)
    sentinels = (column.encoder.sentinels for column in quantities if isinstance(column.encoder, SentinelEncoder))
    return [reduce(add_sentinels, sentinels, quantities[0])] * len(versions)


def find_category_numbers(source: FeatureSchema, target: FeatureSchema) -> dict[str, dict[str, float]]:
    """Return the number of each category, for each flag of `source` that is a quantity in `target`, by name."""
    numeric_names = {column.name for column in target.numeric}
    return {
        column.name: column.encoder.get_category_numbers()
        for column in source.categorical
        if isinstance(column.encoder, FlagEncoder) and column.name in numeric_names
    }
