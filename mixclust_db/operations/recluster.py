"""`recluster`: runs Phase 3 again on the leaf entries of a stored model, or only renames its clusters."""

from dataclasses import replace
from typing import Any

import numpy as np

from mixclust_db.engine.lifecycle.cluster_ids import format_cluster_list
from mixclust_db.engine.lifecycle.simulation import attach_simulated_sample
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.model_builder import cluster_leaves
from mixclust_db.engine.privacy.anonymization import anonymize_models, anonymize_stored_models
from mixclust_db.errors import MixclustError, OptionReference
from mixclust_db.io.model_format import MODEL_SCHEMA
from mixclust_db.io.validation import get_source_columns
from mixclust_db.method_registry import DEFAULT_METHOD, METHODS_BY_OPTION
from mixclust_db.operations.base import Call
from mixclust_db.operations.category_alignment import align_previous
from mixclust_db.operations.lineage import apply_names, match_previous_partitions, resolve_k, validate_previous
from mixclust_db.operations.sampling import extrapolate_models
from mixclust_db.options import Options

# The method-specific options that need no source.
_METHOD_OPTIONS = [name for name in METHODS_BY_OPTION if name != "passes"]


def recluster_models(given: Options, models: Models, previous: Models = ()) -> Models:
    """Return `models` reclustered with the `given` options. With only `names`, the clusters do not change.

    An omitted k is inherited from `previous`. Without that, it stays if the method, its options or the seed are
    given, and is otherwise chosen.
    """
    validate_previous(previous, models[0].options, [column.name for column in models[0].schema.columns])
    changes_method = any(getattr(given, name) is not None for name in ("method", "seed", *_METHOD_OPTIONS))
    if given.names is not None and not (given.k or changes_method or previous):
        return apply_names(anonymize_stored_models(models), given.names)

    previous = align_previous(previous, get_source_columns(models[0]))
    previous_by_key = {model.partition_key: model for model in previous}
    reclustered = []
    for model in models:
        options = replace(apply_method_options(model.options, given), k=given.k)
        options = resolve_k(options, previous_by_key.get(model.partition_key))
        if changes_method:
            options = replace(options, k=options.k or model.k)
        # The fit saw finer entries than the model stores, so repeating it could only lose detail.
        is_repeated = not (changes_method or previous or options.sample) and options.k == model.k
        if is_repeated and model.summary.min_row_count > 1:
            validate_summary_method(options, "recluster")
            reclustered.append(replace(model, options=replace(model.options, k=model.k)))
            continue
        new_model = _recluster_model(model, options)
        reclustered.append(new_model if previous else _restore_ids_if_unchanged(new_model, model))
    matched = anonymize_models(match_previous_partitions(tuple(reclustered), previous), models)
    return apply_names(extrapolate_models(matched, models[0].options.sample or 1.0), given.names, previous)


def validate_summary_method(options: Options, call_name: str) -> None:
    """Raise MixclustError if the method needs the rows of objects, which a stored summary does not have."""
    if options.method_spec.needs_object_rows:
        alternative = t"" if call_name == "update" else t", or add {OptionReference('method', DEFAULT_METHOD)}"
        raise MixclustError(
            t"{call_name} cannot use method '{options.method_name}', which compares the rows inside objects, and a "
            t"model stores none; fit all rows again with {OptionReference('previous', 'this_model')}"
            + alternative
            + t"."
        )


def apply_method_options(stored: Options, given: Options) -> Options:
    """Return `stored` with the `given` method, method options and seed, and without options that the method ignores."""
    method_name = given.method or stored.method_name
    method_options: dict[str, Any] = {}
    for name in _METHOD_OPTIONS:
        stored_value = getattr(stored, name) if method_name in METHODS_BY_OPTION[name] else None
        method_options[name] = stored_value if getattr(given, name) is None else getattr(given, name)
    seed = stored.seed if given.seed is None else given.seed
    return replace(stored, method=given.method or stored.method, seed=seed, passes=None, **method_options)


def _recluster_model(model: Model, options: Options) -> Model:
    """Return a new clustering of the leaf entries of `model`, with ids from 1."""
    if options.k and options.max_leaves and options.k > options.max_leaves:
        raise MixclustError(
            t"k is {options.k:,}, but the model was fitted with {OptionReference('max_leaves', options.max_leaves)}; "
            t"use a smaller k, or fit it again with a larger max_leaves."
        )
    options.validate_for_fit()
    validate_summary_method(options, "recluster")
    new_model = cluster_leaves(attach_simulated_sample(model), model.scaler, options, featurizer=model.featurizer)
    notes, k = new_model.notes, new_model.k
    if options.k and k < options.k and k == model.summary.leaves.size and k < model.summary.n_rows:
        notes = (*notes, f"The model holds {k:,} leaf entries; a new fit with this k keeps more if it can.")
    return replace(new_model, partition_key=model.partition_key, parents=model.parents, notes=notes)


def _restore_ids_if_unchanged(new_model: Model, old_model: Model) -> Model:
    """Return `new_model` with the ids and names of `old_model` if both group the leaf entries in the same way."""
    old_labels = np.zeros(new_model.k, np.int64)  # The old label of each new cluster.
    old_labels[new_model.leaf_clusters] = old_model.leaf_clusters
    is_one_to_one = new_model.k == old_model.k == len(set(old_labels.tolist()))
    if is_one_to_one and np.array_equal(old_labels[new_model.leaf_clusters], old_model.leaf_clusters):
        return replace(
            new_model,
            ids=old_model.ids[old_labels],
            next_id=old_model.next_id,
            names=old_model.names,
            lineage=old_model.lineage,
        )
    notes = new_model.notes
    if old_model.names:
        lost = format_cluster_list(sorted(old_model.names), old_model.names)
        notes = (*notes, f"The ids start afresh, without the names of {lost}; add previous := the model to keep them.")
    return replace(new_model, next_id=max(new_model.next_id, old_model.next_id), notes=notes)


CALLS = (
    Call(
        name="recluster",
        arguments=("model",),
        options=(
            "k",
            "method",
            "names",
            "previous",
            "metric",
            "seed",
            "epsilon",
            "gamma",
            "tolerance",
            "levels",
            "min_share",
        ),
        summary=(
            "A model with other clusters over the same tree; with names alone, the same clusters. It reads no source."
        ),
        example="CREATE TABLE coarse AS FROM mixclust.recluster('segments', k := 3)",
        schema=MODEL_SCHEMA,
        function=recluster_models,
    ),
)
