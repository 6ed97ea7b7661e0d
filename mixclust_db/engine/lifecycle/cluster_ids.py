"""Carry cluster ids and names over from one model to the next."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from mixclust_db.engine.lifecycle.cluster_matching import build_contingency_table, compare_clusters, match_pairs
from mixclust_db.engine.model import Model
from mixclust_db.engine.model_builder import cluster_leaves
from mixclust_db.engine.utils.arrays import Int64Array
from mixclust_db.errors import format_names, join_truncated

MIN_EQUIVALENT_SHARE = 0.99  # Empirical: clusterings that agree on this share of the rows need no warm start.
# Empirical: leaf entries represent a cluster if its weight and theirs differ by at most this factor.
MAX_LEAF_WEIGHT_RATIO = 2.0


def match_previous_ids(model: Model, previous: Model, convert_previous: Callable[[Model], Model]) -> Model:
    """Return `model` with the id and name of each matching cluster of `previous`, and unused ids for the others.

    `convert_previous` converts the summary of `previous` to one that is comparable with that of `model`.
    """
    if _has_representative_leaves(model) and _has_representative_leaves(previous):
        converted = convert_previous(previous)
        similarity = compare_clusters(converted, model)
        if _should_warm_start(model, previous, similarity.previous_labels):
            model = _recluster_from_labels(model, similarity.previous_labels)
            similarity = compare_clusters(converted, model)
    else:
        similarity = compare_clusters(convert_previous(_reduce_to_clusters(previous)), _reduce_to_clusters(model))
    old_clusters, new_clusters = match_pairs(similarity.score)
    is_match = similarity.score[old_clusters, new_clusters] > 0
    model = copy_cluster_ids(model, previous, old_clusters[is_match], new_clusters[is_match])
    if similarity.rescaled_columns:
        columns = format_names(similarity.rescaled_columns)
        note = f"The scale of {columns} has moved, so clusters were matched by their place on it."
        model = replace(model, notes=(*model.notes, note))
    return model


def _has_representative_leaves(model: Model) -> bool:
    """Return whether each cluster has about the weight of its leaf entries, which fails if clusters share entries."""
    weights = np.stack([model.summary.leaves.sum_by_group(model.leaf_clusters, model.k).n, model.clusters.n])
    return bool((weights.max(axis=0) <= MAX_LEAF_WEIGHT_RATIO * weights.min(axis=0)).all())


def _reduce_to_clusters(model: Model) -> Model:
    """Return `model` with one leaf entry for each cluster."""
    summary = replace(model.summary, leaves=model.clusters, unweighted_leaves=None, leaf_sample=None)
    return replace(model, summary=summary, leaf_clusters=np.arange(model.k), parents=None)


def _should_warm_start(model: Model, previous: Model, previous_labels: Int64Array) -> bool:
    """Return whether every previous cluster has leaf entries in `model`, and its own clustering differs from them."""
    if not model.options.method_spec.clusters_leaf_entries:
        return False
    if not model.k == previous.k == len(np.unique(previous_labels)):
        return False
    overlap = build_contingency_table(previous_labels, model.leaf_clusters, model.summary.leaves.n, (model.k, model.k))
    return bool(overlap[match_pairs(overlap)].sum() < MIN_EQUIVALENT_SHARE * overlap.sum())


def _recluster_from_labels(model: Model, initial_labels: Int64Array) -> Model:
    """Run Phase 3 again from `initial_labels`, which the method keeps unless they are clearly worse.

    Data without separate groups has many equally good clusterings, and a refit should stay with the previous one.
    """
    reclustered = cluster_leaves(
        model.summary, model.scaler, model.options, featurizer=model.featurizer, initial_labels=initial_labels
    )
    return replace(reclustered, partition_key=model.partition_key, parents=model.parents)


def copy_cluster_ids(model: Model, previous: Model, old_clusters: Int64Array, new_clusters: Int64Array) -> Model:
    """Give the `new_clusters` of `model` the ids and names of the `old_clusters` of `previous`.

    The other clusters get ids that were never used. The result's lineage and notes record the changes.
    """
    unmatched = model.id_order[~np.isin(model.id_order, new_clusters)]
    ids = np.empty(model.k, np.int64)
    ids[new_clusters] = previous.ids[old_clusters]
    ids[unmatched] = previous.next_id + np.arange(len(unmatched))
    matched_ids, added_ids = sorted(ids[new_clusters].tolist()), ids[unmatched].tolist()
    removed_ids = sorted(set(previous.ids.tolist()) - set(matched_ids))
    notes = list(model.notes)
    if added_ids:
        notes.append(f"New since the previous model: {format_cluster_list(added_ids, {})}.")
    if removed_ids:
        notes.append(f"Gone since the previous model: {format_cluster_list(removed_ids, previous.names)}.")
    return replace(
        model,
        ids=ids,
        next_id=previous.next_id + len(unmatched),
        names={cluster_id: previous.names[cluster_id] for cluster_id in matched_ids if cluster_id in previous.names},
        lineage={"matched": matched_ids, "appeared": added_ids, "went": removed_ids},
        notes=tuple(notes),
    )


def format_cluster_list(ids: Iterable[int], names: Mapping[int, str]) -> str:
    """Format `ids` and their `names` for a message, such as "clusters 2 ('loyal'), 5"."""
    items = [f"{cluster_id} ('{names[cluster_id]}')" if cluster_id in names else str(cluster_id) for cluster_id in ids]
    return f"{'clusters' if len(items) > 1 else 'cluster'} {join_truncated(items)}"
