"""The `stability` call: how well refits reproduce each cluster. The statistics are in `engine.explain.stability`."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pyarrow as pa

from mixclust_db.engine.cftree.reservoir import ReservoirSampler
from mixclust_db.engine.explain.stability import (
    ClusterStability,
    choose_evaluation_size,
    estimate_stability,
    estimate_stability_from_tree,
)
from mixclust_db.engine.model import Model, Models, PartitionKey
from mixclust_db.engine.utils.sorting import order_by_content
from mixclust_db.errors import MixclustError, OptionReference
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.schema import SourceSchema
from mixclust_db.operations.base import Call, build_model_listing, validate_optional_source
from mixclust_db.operations.model_scan import ModelScan
from mixclust_db.options import SOURCE_OPTIONS, Options

STABILITY_SCHEMA = pa.schema(
    {
        "cluster": pa.int32(),
        "name": pa.string(),
        "stability": pa.float64(),
        "status": pa.string(),
        "partition": pa.string(),
    }
)


def list_model_stability(options: Options, models: Models) -> pa.Table:
    """Return one row per cluster, from the stored leaf entries."""
    if models[0].options.method_spec.needs_object_rows:
        raise MixclustError(
            t"Method '{models[0].options.method_name}' compares the rows inside objects, and a model stores none; "
            t"add {OptionReference('source', 'the table of the fit')}."
        )
    return _build_listing(models, lambda model: estimate_stability_from_tree(model, len(models)))


class StabilityAggregator(ModelScan[pa.Table]):
    """Samples the evaluation rows of each partition from the source."""

    def __init__(self, models: Models, schema: SourceSchema, options: Options) -> None:
        super().__init__(models, schema, options, reads_weights=True)
        self._samplers = {
            model.partition_key: ReservoirSampler(choose_evaluation_size(model, len(models)), seed=0)
            for model in models
        }
        self._row_counts: Counter[PartitionKey] = Counter()

    def _merge_statistics(self, other: Self) -> None:
        self._row_counts.update(other._row_counts)
        for partition_key, sampler in self._samplers.items():
            sampler.merge(other._samplers[partition_key])

    def _build_result(self) -> pa.Table:
        return _build_listing(self.models, self._estimate_partition)

    def _estimate_partition(self, model: Model) -> list[ClusterStability]:
        if not (row_count := self._row_counts[model.partition_key]):
            return [ClusterStability(None, None)] * model.k
        rows = self._samplers[model.partition_key].get_sample()
        # If the sample holds all rows, sorting makes the result independent of their order.
        points = model.scaler.transform_rows(rows)
        order = order_by_content([*points.z.astype(np.float32), *points.slots, rows.row_weights])
        return estimate_stability(model, rows.take(order), row_count, len(self.models))

    def _process_batch(self, chunks: Chunks) -> None:
        for model, rows, _ in self._scorer.iter_partitions(chunks):
            self._row_counts[model.partition_key] += len(rows)
            self._samplers[model.partition_key].add(rows)


def _build_listing(models: Models, estimate: Callable[[Model], list[ClusterStability]]) -> pa.Table:
    """Return the results that `estimate` gives by label, in ascending order of id."""

    def build_columns(model: Model) -> dict[str, Any]:
        results, ids = estimate(model), model.ids[model.id_order]
        return {
            "cluster": ids,
            "name": [model.names.get(cluster_id) for cluster_id in ids.tolist()],
            "stability": [results[label].stability for label in model.id_order],
            "status": [results[label].status for label in model.id_order],
        }

    return build_model_listing(STABILITY_SCHEMA, models, build_columns)


CALLS = (
    Call(
        name="stability",
        arguments=("model",),
        options=("source", *SOURCE_OPTIONS),
        summary="How well refits on resampled data reproduce each cluster: stable, unseparated, weak or unstable.",
        example="FROM mixclust.stability('segments')",
        schema=STABILITY_SCHEMA,
        function=list_model_stability,
        aggregator=StabilityAggregator,
        validate=validate_optional_source,
    ),
)
