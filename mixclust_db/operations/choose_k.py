"""The `choose_k` call: the criteria for each number of clusters, computed from the stored leaf entries."""

from typing import Any

import numpy as np
import pyarrow as pa

from mixclust_db.engine.explain.validity_indices import ValidityIndices, compute_validity_indices
from mixclust_db.engine.lifecycle.simulation import attach_simulated_sample
from mixclust_db.engine.methods.select_k import compute_k_criteria
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.model_builder import expand_leaves, has_coarse_leaves, scale_leaves
from mixclust_db.operations.base import Call, build_model_listing
from mixclust_db.options import Options

CRITERIA_SCHEMA = pa.schema(
    {
        "k": pa.int32(),
        "within_error": pa.float64(),
        "explained_variance": pa.float64(),
        "gain": pa.float64(),
        "bend": pa.float64(),
        "chosen": pa.bool_(),
        "partition": pa.string(),
        **dict.fromkeys(ValidityIndices._fields, pa.float64()),
    }
)


def choose_k(options: Options, models: Models) -> pa.Table:
    """Return one row per candidate k, starting at 1."""
    return build_model_listing(CRITERIA_SCHEMA, models, lambda model: _build_criteria_columns(model, len(models)))


def _build_criteria_columns(model: Model, partition_count: int) -> dict[str, Any]:
    expansion = None
    if has_coarse_leaves(model.summary, model.options):  # As in `recluster`.
        expansion = expand_leaves(attach_simulated_sample(model), model.scaler, model.options)
    leaves = scale_leaves(expansion[0] if expansion else model.summary, model.scaler)
    criteria = compute_k_criteria(leaves, model.options)
    k_values = np.arange(1, len(criteria.gain) + 1)
    errors = criteria.compute_within_errors(leaves)
    # A fit chose its k from finer leaf entries than the model stores.
    chosen = model.k if model.options.k is None and model.k <= len(k_values) else criteria.chosen
    return {
        "k": k_values,
        "within_error": errors,
        "explained_variance": 1 - errors / errors[0] if errors[0] else np.zeros(len(k_values)),
        "gain": criteria.gain,
        "bend": [None if np.isnan(bend) else bend for bend in criteria.bend.tolist()],
        "chosen": k_values == chosen,
        **compute_validity_indices(leaves.take(criteria.inlier_indices), criteria.labels, partition_count)._asdict(),
    }


CALLS = (
    Call(
        name="choose_k",
        arguments=("model",),
        summary="One row for each number of clusters, with the criteria by which a fit chooses k. It reads no source.",
        example="FROM mixclust.choose_k('segments')",
        schema=CRITERIA_SCHEMA,
        function=choose_k,
    ),
)
