"""The `clusters` call: the name, size, radius and description of each cluster."""

from typing import Any, Self

import numpy as np
import pyarrow as pa

from mixclust_db.engine.explain.descriptions import describe_clusters
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.utils.arrays import divide_or_zero
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.schema import SourceSchema
from mixclust_db.operations.base import Call, build_model_listing, validate_optional_source
from mixclust_db.operations.model_scan import ModelScan
from mixclust_db.options import SOURCE_OPTIONS, Options

CLUSTERS_SCHEMA = pa.schema(
    {
        "cluster": pa.int32(),
        "name": pa.string(),
        "n": pa.float64(),
        "share": pa.float64(),
        "radius": pa.float64(),
        "description": pa.string(),
        "partition": pa.string(),
        "is_estimate": pa.bool_(),
    }
)


def list_clusters(options: Options, models: Models) -> pa.Table:
    """Return one row per cluster, in ascending order of id."""
    return build_model_listing(CLUSTERS_SCHEMA, models, _build_cluster_columns)


class ClusterSizeAggregator(ModelScan[pa.Table]):
    """Counts the rows or objects of a source in each cluster. The radius and the description stay those of the fit."""

    def __init__(self, models: Models, schema: SourceSchema, options: Options) -> None:
        super().__init__(models, schema, options, reads_weights=True)
        self._sizes = {model.partition_key: np.zeros(model.k) for model in models}

    def _merge_statistics(self, other: Self) -> None:
        for partition_key, sizes in other._sizes.items():
            self._sizes[partition_key] += sizes

    def _build_result(self) -> pa.Table:
        def build_columns(model: Model) -> dict[str, Any]:
            n = self._sizes[model.partition_key][model.id_order]
            counted = {"n": n, "share": divide_or_zero(n, n.sum()), "is_estimate": [False] * model.k}
            return _build_cluster_columns(model) | counted

        return build_model_listing(CLUSTERS_SCHEMA, self.models, build_columns)

    def _process_batch(self, chunks: Chunks) -> None:
        for model, rows, _ in self._scorer.iter_partitions(chunks):
            sizes = np.bincount(model.assign_labels(rows) + 1, rows.weights, model.k + 1)
            self._sizes[model.partition_key] += sizes[1:]


def _build_cluster_columns(model: Model) -> dict[str, Any]:
    ids, cf = model.ids[model.id_order], model.clusters.take(model.id_order)
    return {
        "cluster": ids,
        "name": [model.names.get(cluster_id) for cluster_id in ids.tolist()],
        "n": cf.n,
        "share": cf.n / cf.n.sum(),
        "radius": np.sqrt(model.scaler.transform_cf(cf).radius_sq),
        "description": describe_clusters(model),
        "is_estimate": [model.sizes_estimated] * model.k,
    }


CALLS = (
    Call(
        name="clusters",
        arguments=("model",),
        options=("source", *SOURCE_OPTIONS),
        summary="One row for each cluster: its name, size, radius and a description. With source, its size there.",
        example="FROM mixclust.clusters('segments')",
        schema=CLUSTERS_SCHEMA,
        function=list_clusters,
        aggregator=ClusterSizeAggregator,
        validate=validate_optional_source,
    ),
)
