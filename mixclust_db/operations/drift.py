"""The `drift` call: how far a source has changed since the fit. The statistics are in `engine.explain.drift`."""

from collections import Counter
from typing import Self

import numpy as np
import pyarrow as pa

from mixclust_db.engine.explain.drift.monitor import CLUSTER_SHARES, DriftMonitor, Finding
from mixclust_db.engine.model import Models, PartitionKey
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.objects.reader import ObjectReader
from mixclust_db.io.partitions import find_partitions, format_partition_key, get_partition_sort_key
from mixclust_db.io.schema import SourceSchema
from mixclust_db.operations.base import Call
from mixclust_db.operations.model_scan import ModelScan
from mixclust_db.options import SOURCE_OPTIONS, Options

DRIFT_SCHEMA = pa.schema(
    {
        "column_name": pa.string(),
        "psi": pa.float64(),
        "status": pa.string(),
        "detail": pa.string(),
        "n_rows": pa.int64(),
        "partition": pa.string(),
    }
)
_NEW_PARTITION_FINDING = Finding(CLUSTER_SHARES, None, "drifted", "the model has no such group")


class DriftAggregator(ModelScan[pa.Table]):
    """Compares the cluster shares, and each column that the model uses, with the rows of the fit."""

    def __init__(self, models: Models, schema: SourceSchema, options: Options) -> None:
        super().__init__(models, schema, options, reads_weights=True)
        self._monitors = {model.partition_key: DriftMonitor(model, len(models)) for model in models}
        self._row_counts: Counter[PartitionKey] = Counter()
        self._featurizer: ObjectFeaturizer | None = None  # For objects: it has the source's reference dates.

    def _merge_statistics(self, other: Self) -> None:
        self._row_counts.update(other._row_counts)
        self._featurizer = self._featurizer or other._featurizer
        for partition_key, monitor in self._monitors.items():
            monitor.merge(other._monitors[partition_key])

    def _build_result(self) -> pa.Table:
        records = []
        for partition_key in sorted({*self._monitors, *self._row_counts}, key=get_partition_sort_key):
            monitor = self._monitors.get(partition_key)
            findings = monitor.compute_findings(self._featurizer) if monitor else [_NEW_PARTITION_FINDING]
            shared = {"n_rows": self._row_counts[partition_key], "partition": format_partition_key(partition_key)}
            records += [{**finding._asdict(), **shared} for finding in findings]
        return pa.Table.from_pylist(records, DRIFT_SCHEMA)

    def _process_batch(self, chunks: Chunks) -> None:
        partition_keys, partition_indices = find_partitions(chunks, self._scorer.partition_columns)
        self._row_counts.update(dict(zip(partition_keys, np.bincount(partition_indices).tolist(), strict=True)))
        for model, rows, _ in self._scorer.iter_partitions(chunks):
            labels = model.assign_labels(rows)
            self._monitors[model.partition_key].add(rows, labels)
        if isinstance(self._scorer.reader, ObjectReader):
            self._featurizer = self._scorer.reader.get_extractor(chunks).featurizer


CALLS = (
    Call(
        name="drift",
        arguments=("model", "source"),
        options=SOURCE_OPTIONS,
        summary="How far the cluster shares and each column have moved since the fit: stable, moving or drifted.",
        example="FROM mixclust.drift('segments', 'new_customers')",
        schema=DRIFT_SCHEMA,
        aggregator=DriftAggregator,
    ),
)
