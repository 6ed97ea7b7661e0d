"""The outputs of `predict` that only the option `outputs` adds: `name`, `probabilities` and `as_of`."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from mixclust_db.engine.objects.reference_date import FittedPopulation, summarize_population
from mixclust_db.engine.utils.arrays import Int32Array, Int64Array, compute_offsets
from mixclust_db.io.objects.reader import ObjectReader, parse_epoch_seconds
from mixclust_db.io.scorer import Scorer

_PROBABILITIES_TYPE = pa.map_(pa.int32(), pa.float64())
OPTIONAL_OUTPUTS_TYPE = pa.struct(
    {"name": pa.string(), "probabilities": _PROBABILITIES_TYPE, "as_of": pa.timestamp("us")}
)


class OutputScorer(Scorer):
    """A `Scorer` that also computes the optional outputs."""

    def compute_optional_outputs(self, chunk: pa.StructArray) -> pa.StructArray:
        """Return a struct of OPTIONAL_OUTPUTS_TYPE for each row. A field that `options.outputs` omits is NULL."""
        outputs = self.options.outputs
        fields = {field.name: pa.nulls(len(chunk), field.type) for field in OPTIONAL_OUTPUTS_TYPE}
        model_indices = self.find_model_indices([chunk]) if self.partition_columns else np.zeros(len(chunk), np.int64)
        if "name" in outputs:
            fields["name"] = self._build_names(model_indices, self.predict_clusters(chunk))
        if "probabilities" in outputs:
            fields["probabilities"] = self._build_probabilities(chunk, model_indices)
        if "as_of" in outputs and (seconds := self._find_reference_seconds(chunk)) is not None:
            fields["as_of"] = pa.array(np.full(len(chunk), round(seconds * 1e6), "datetime64[us]"))
        return pa.StructArray.from_arrays(list(fields.values()), type=OPTIONAL_OUTPUTS_TYPE)

    def _build_names(self, model_indices: Int64Array, ids: Int32Array) -> pa.Array:
        """Return the name of each row's cluster, which is NULL for an unnamed cluster or for the id 0."""
        keys, names = self._names
        row_keys = model_indices << 32 | ids
        indices = np.searchsorted(keys, row_keys)
        return names.take(np.where(keys[indices] == row_keys, indices, len(keys) - 1))

    def _build_probabilities(self, chunk: pa.StructArray, model_indices: Int64Array) -> pa.Array:
        """Return a map from cluster id to probability for each row, which is NULL for a row without a cluster."""
        ids, probabilities = self.compute_probabilities(chunk)
        sorted_ids, labels = self._sorted_clusters[:, model_indices]
        is_entry = (sorted_ids > 0) & (ids > 0)[:, None]
        return pa.MapArray.from_arrays(
            compute_offsets(is_entry.sum(axis=1)).astype(np.int32),
            pa.array(sorted_ids[is_entry]),
            pa.array(np.take_along_axis(probabilities, labels, axis=1)[is_entry]),
            type=_PROBABILITIES_TYPE,
            mask=pa.array(ids == 0),
        )

    def _find_reference_seconds(self, chunk: pa.StructArray) -> float | None:
        """Return the reference date of the source in seconds since 1970, or None if the model has no dates."""
        if self.options.as_of:
            return parse_epoch_seconds(self.options.as_of)
        if self._population is None:
            return None
        assert isinstance(self.reader, ObjectReader)
        return self.reader.get_extractor([chunk]).featurizer.by_name[self._population.column.column.name].as_of

    @cached_property
    def _population(self) -> FittedPopulation | None:
        return summarize_population(self.models)

    @cached_property
    def _names(self) -> tuple[Int64Array, pa.Array]:
        """The sorted keys `model index << 32 | id` of the named clusters, and their names. The last name is NULL."""
        names: dict[int, str | None] = {
            index << 32 | cluster_id: name
            for index, model in enumerate(self.models)
            for cluster_id, name in sorted(model.names.items())
        }
        names[np.iinfo(np.int64).max] = None
        return np.array(list(names), np.int64), pa.array(names.values(), pa.string())

    @cached_property
    def _sorted_clusters(self) -> Int32Array:
        """(2, g, K) the ids of each model in ascending order, and their labels, both padded with 0."""
        clusters = np.zeros((2, len(self.models), max(model.k for model in self.models)), np.int32)
        for index, model in enumerate(self.models):
            clusters[:, index, : model.k] = model.ids[model.id_order], model.id_order
        return clusters
