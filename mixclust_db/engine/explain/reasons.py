"""Rank the attributes that determine each row's cluster or, for an outlier, its outlier score.

The contribution of an attribute is its term of the outlier score if the row is an outlier. Otherwise it is its term of
the margin: the cost of the second-best cluster minus the cost of the row's cluster.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.explain.attributes import Attribute
from mixclust_db.engine.explain.cluster_statistics import ClusterStatistics
from mixclust_db.engine.explain.formatting import format_category, format_percent
from mixclust_db.engine.methods.base import NO_CLUSTER, ExplainableClustering
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.scoring.cost_model import CostModel
from mixclust_db.engine.scoring.stacked_model import StackedCostModel
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int32Array, Int64Array, find_run_offsets
from mixclust_db.engine.utils.jit import kernel
from mixclust_db.engine.utils.sorting import order_by_label


class RankedReasons(NamedTuple):
    """The `top` attributes of each of n rows, in descending order of contribution."""

    labels: Int32Array  # (n,)
    is_outlier: BoolArray  # (n,)
    attribute_indices: Int64Array  # (n, top)
    strengths: Float64Array  # (n, top) the share of the row's positive contributions; 0 for an unused rank


class _Contributions(NamedTuple):
    """The contribution of every attribute to each of n rows. It is undefined for a row with NO_CLUSTER."""

    labels: Int32Array  # (n,)
    is_outlier: BoolArray  # (n,)
    values: Float64Array  # (n_attributes, n)


class ReasonRanker:
    """Ranks `attributes`, which all `models` of one model table share, and keeps the first `top` for each row."""

    def __init__(self, models: Models, attributes: Sequence[Attribute], top: int) -> None:
        has_cost_model = models[0].options.method_spec.supports_sql
        explainer_class = _CostModelExplainer if has_cost_model else _MethodExplainer
        self._explainer = explainer_class(models, attributes)
        self._top = min(top, len(attributes))

    def rank_reasons(self, rows: RowBatch, model_indices: Int64Array) -> RankedReasons:
        """Return the reasons of `rows`. `model_indices` (n,) is the index of each row's model, or -1 if it has none."""
        ranked = RankedReasons(
            labels=np.full(len(rows), NO_CLUSTER, np.int32),
            is_outlier=np.zeros(len(rows), bool),
            attribute_indices=np.zeros((len(rows), self._top), np.int64),
            strengths=np.zeros((len(rows), self._top)),
        )
        row_indices, _ = order_by_label(model_indices, int(model_indices.max(initial=0)) + 1)
        if len(row_indices):
            if model_indices.any():  # Otherwise all rows have the first model, and are in order.
                rows, model_indices = rows.take(row_indices), model_indices[row_indices]
            contributions = self._explainer.compute_contributions(rows, model_indices)
            _select_top_contributions(contributions, row_indices, ranked)
        return ranked


class TypicalValueFormatter:
    """Formats the typical values of one model's clusters, which the reasons of an outlier show for comparison."""

    def __init__(self, model: Model) -> None:
        self._statistics = ClusterStatistics.from_model(model)
        self._cluster_by_label = np.argsort(model.id_order)

    def format_typical_value(self, label: int, attribute_index: int) -> str | None:
        """Return the attribute's mean or top category in the cluster `label`, or None if it has neither."""
        statistics, cluster = self._statistics, int(self._cluster_by_label[label])
        attribute = statistics.attributes[attribute_index]
        if not statistics.get_non_null_shares(attribute)[cluster]:
            return None
        if attribute.kind == "vector":
            text = statistics.format_vector_mean(attribute, cluster)
            return text and f"cluster mean {text}"
        if attribute.kind == "scalar":
            return f"cluster mean {statistics.format_mean(attribute, cluster)}"
        if top_category := statistics.find_top_category(attribute, cluster):
            category, share = top_category
            return f"cluster is {format_percent(share)} {format_category(category)}"
        return None


class _CostModelExplainer:
    """Takes the contributions from the terms of the cost formula, in one kernel call for all models."""

    def __init__(self, models: Models, attributes: Sequence[Attribute]) -> None:
        cost_models = [cast(CostModel, model.clustering) for model in models]
        self._stacked_model = StackedCostModel(cost_models, [model.scaler for model in models])
        self._attribute_count = len(attributes)
        index_by_column_name = {
            column.name: index
            for index, attribute in enumerate(attributes)
            for column in (attribute.column, *attribute.auxiliary_columns)
        }
        # One entry per numeric dimension, and then one per categorical column.
        schema = models[0].schema
        columns = [*(schema.numeric[index] for index in schema.column_index), *schema.categorical]
        self._attribute_indices = np.array([index_by_column_name[column.name] for column in columns], np.int64)

    def compute_contributions(self, rows: RowBatch, model_indices: Int64Array) -> _Contributions:
        """Return the contributions to `rows`, which must be sorted by `model_indices` (n,)."""
        return _Contributions(
            *self._stacked_model.compute_column_terms(
                rows, model_indices, self._attribute_indices, self._attribute_count
            )
        )


class _MethodExplainer:
    """Takes the contributions from an `ExplainableClustering` of objects, which reports them by source column."""

    def __init__(self, models: Models, attributes: Sequence[Attribute]) -> None:
        self._models, self._attribute_count = models, len(attributes)
        # One statistic represents each numeric, categorical or date column.
        self._index_by_source_name = {
            attribute.source_name: index
            for index, attribute in enumerate(attributes)
            if attribute.column.statistic in ("mean", "shares", "newest")
        }

    def compute_contributions(self, rows: RowBatch, model_indices: Int64Array) -> _Contributions:
        """Return the contributions to `rows`, which must be sorted by `model_indices` (n,)."""
        labels, is_outlier = np.empty(len(rows), np.int32), np.empty(len(rows), np.bool_)
        values = np.zeros((self._attribute_count, len(rows)))
        for start, stop in pairwise(find_run_offsets(model_indices)):
            model, run = self._models[model_indices[start]], slice(start, stop)
            clustering = cast(ExplainableClustering, model.clustering)
            scaled_rows = model.scaler.transform_rows(rows.take(np.arange(start, stop)))
            labels[run] = clustering.assign_labels(scaled_rows)
            is_outlier[run] = clustering.score_rows(scaled_rows, labels[run]).is_outlier
            margin_terms, outlier_terms, names = clustering.explain_rows(scaled_rows, labels[run])
            for name, terms in zip(names, np.where(is_outlier[run], outlier_terms, margin_terms), strict=True):
                values[self._index_by_source_name[name], run] += terms
        return _Contributions(labels, is_outlier, values)


@kernel
def _select_top_contributions(contributions: _Contributions, row_indices: Int64Array, ranked: RankedReasons) -> None:
    """Write the largest positive `contributions` of m rows to the rows `row_indices` (m,) of `ranked`.

    The strengths of `ranked` must be 0 on entry. Among equal contributions the lowest attribute index comes first.
    """
    labels, is_outlier, values = contributions
    ranked_labels, ranked_is_outlier, attribute_indices, strengths = ranked
    remaining = np.empty(len(values))
    for row in range(len(row_indices)):
        if labels[row] == NO_CLUSTER:
            continue
        target, total = row_indices[row], 0.0
        ranked_labels[target], ranked_is_outlier[target] = labels[row], is_outlier[row]
        for index in range(len(remaining)):
            remaining[index] = values[index, row] if values[index, row] > 0 else 0.0
            total += remaining[index]
        for rank in range(attribute_indices.shape[1]):
            best, largest = 0, 0.0
            for index in range(len(remaining)):
                is_larger = remaining[index] > largest
                best = index if is_larger else best
                largest = remaining[index] if is_larger else largest
            if not largest:
                break
            attribute_indices[target, rank], strengths[target, rank] = best, largest / total
            remaining[best] = 0.0
