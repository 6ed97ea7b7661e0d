"""Scoring rows in source units against the cost models of any number of partitions in one kernel call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.methods.base import NO_CLUSTER
from mixclust_db.engine.preprocessing.scaler import FeatureScaler
from mixclust_db.engine.preprocessing.vocabulary import MISSING, CategoryIndex, find_slots
from mixclust_db.engine.scoring.cost_model import CostModel, stack_cost_models
from mixclust_db.engine.scoring.kernels import IS_OUTLIER, N_DETAILS, SECOND_BEST_CLUSTER, add_column_terms, score_rows
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, HashArray, Int32Array, Int64Array, find_run_offsets
from mixclust_db.engine.utils.jit import kernel


class ColumnTerms(NamedTuple):
    """The assignment of n rows, and the terms of the cost formula that explain it."""

    labels: Int32Array  # (n,) the cluster index, or NO_CLUSTER
    is_outlier: BoolArray  # (n,)
    # (n_targets, n) For an outlier, the terms of its outlier score. For any other row, the terms of the cost in the
    # second-best cluster minus those in its own.
    sums: Float64Array


class StackedCostModel:
    """Several cost models, each with its own scaler over the same feature schema.

    Attributes:
        arrays: The `lookup` of `fill_slots`, the `stack` of `score_rows`, and (g, K + 1) the id of each label.
    """

    def __init__(
        self, cost_models: Sequence[CostModel], scalers: Sequence[FeatureScaler], ids: Sequence[Int64Array] = ()
    ) -> None:
        """Stack `cost_models`. With the cluster `ids` of each, `score` returns ids and 0, not labels and NO_CLUSTER."""
        max_k = max(cost_model.k for cost_model in cost_models)
        # The label NO_CLUSTER (-1) indexes the extra last element.
        default_ids = np.zeros(max_k + 1) if ids else np.append(np.arange(max_k), NO_CLUSTER)
        id_by_label = np.tile(default_ids.astype(np.int32), (len(cost_models), 1))
        for row, model_ids in zip(id_by_label, ids, strict=False):
            row[: len(model_ids)] = model_ids

        self._dimensions = np.unique(np.concatenate([scaler.used_dimensions for scaler in scalers]))
        self._columns = np.unique(np.concatenate([scaler.used_categorical for scaler in scalers]))
        stack = stack_cost_models(
            cost_models,
            self._dimensions,
            dimension_indices=[np.searchsorted(self._dimensions, scaler.used_dimensions) for scaler in scalers],
            transforms=[scaler.transforms for scaler in scalers],
        )
        self.arrays = (_build_category_lookup(scalers, self._columns), tuple(stack), id_by_label)

    def score(self, rows: RowBatch, model_indices: Int64Array | None, details: Float64Array) -> Int32Array:
        """Return the cluster of each row, and fill `details` (N_DETAILS, n) unless it is empty.

        `model_indices` (n,) gives each row's model and must be sorted. None selects the first model for all rows.
        """
        labels = self._assign_rows(rows, _build_runs(model_indices, len(rows)), details)[1]
        id_by_label = self.arrays[2]
        return id_by_label[0].take(labels) if model_indices is None else id_by_label[model_indices, labels]

    def _assign_rows(self, rows: RowBatch, runs: Int64Array, details: Float64Array) -> tuple[Int32Array, Int32Array]:
        """Return the slots (b, n) and the labels (n,) of `rows`, and fill `details` unless it is empty."""
        lookup, stack, _ = self.arrays
        slots, labels = np.empty((len(self._columns), len(rows)), np.int32), np.empty(len(rows), np.int32)
        fill_slots(rows.category_hashes, runs, lookup, slots)
        score_rows(rows.numbers, slots, stack, runs, labels, details)
        return slots, labels

    def compute_column_terms(
        self, rows: RowBatch, model_indices: Int64Array | None, targets: Int64Array, n_targets: int
    ) -> ColumnTerms:
        """Assign rows, and sum the terms of the cost formula by target.

        Args:
            rows: n rows with d dimensions and c categorical columns.
            model_indices: As in `score`.
            targets: (d + c,) the row of `ColumnTerms.sums` to which each dimension and categorical column adds.
            n_targets: The number of rows of `ColumnTerms.sums`.
        """
        stack, runs, details = self.arrays[1], _build_runs(model_indices, len(rows)), np.empty((N_DETAILS, len(rows)))
        slots, labels = self._assign_rows(rows, runs, details)

        is_outlier, second_labels = details[IS_OUTLIER] > 0, details[SECOND_BEST_CLUSTER].astype(np.int32)
        used_targets = targets[np.append(self._dimensions, len(rows.numbers) + self._columns)]
        sums = np.zeros((n_targets, len(rows)))
        add_column_terms(rows.numbers, slots, stack, runs, labels, second_labels, is_outlier, used_targets, sums)
        return ColumnTerms(labels, is_outlier, sums)


def _build_category_lookup(scalers: Sequence[FeatureScaler], columns: Int64Array) -> tuple[Any, ...]:
    """Return the `lookup` argument of `fill_slots` for the categorical `columns` that any of `scalers` uses."""
    n_columns = len(scalers[0].categorical_weight)
    unknown_value_slots = np.full((len(scalers), len(columns)), MISSING)
    for row, scaler in zip(unknown_value_slots, scalers, strict=True):
        row[np.searchsorted(columns, scaler.used_categorical)] = scaler.unknown_value_slots
    # Column j of model i is column i * n_columns + j of one shared index.
    index_columns = [
        i * n_columns + scaler.vocabulary.column_index[scaler.known_slots] for i, scaler in enumerate(scalers)
    ]
    index = CategoryIndex(
        np.concatenate([scaler.known_hashes for scaler in scalers]),
        np.concatenate(index_columns),
        np.concatenate([np.arange(len(scaler.known_slots)) for scaler in scalers]),
    )
    return columns, n_columns, unknown_value_slots, index.hashes, index.slots


def _build_runs(model_indices: Int64Array | None, n_rows: int) -> Int64Array:
    """Return (r, 3) the model index, start and stop of each run of rows with the same model."""
    if model_indices is None or not n_rows:
        return np.array([[0, 0, n_rows]])
    offsets = find_run_offsets(model_indices)
    return np.column_stack([model_indices[offsets[:-1]], offsets[:-1], offsets[1:]])


@kernel
def fill_slots(category_hashes: HashArray, runs: Int64Array, lookup: tuple[Any, ...], slots: Int32Array) -> None:
    """Fill `slots` (b, n) with the category index of `category_hashes` (c, n) in each row's model."""
    columns, n_columns, unknown_value_slots, table_hashes, table_slots = lookup
    for run in range(len(runs)):
        model, start, stop = runs[run, 0], runs[run, 1], runs[run, 2]
        for j in range(len(columns)):
            hashes, column = category_hashes[columns[j]][start:stop], model * n_columns + columns[j]
            find_slots(hashes, column, unknown_value_slots[model, j], table_hashes, table_slots, slots[j][start:stop])
