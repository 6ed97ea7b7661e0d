"""Add the summary of new rows to a model, and keep its cluster ids."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.merge import merge_summaries_with_mapping
from mixclust_db.engine.cftree.summary import ScanSummary
from mixclust_db.engine.lifecycle.cluster_ids import copy_cluster_ids, format_cluster_list
from mixclust_db.engine.lifecycle.cluster_matching import (
    build_contingency_table,
    compute_mutual_overlap,
    compute_nearest_cluster_distances_sq,
    match_pairs,
)
from mixclust_db.engine.lifecycle.simulation import attach_simulated_sample
from mixclust_db.engine.methods.base import NO_CLUSTER
from mixclust_db.engine.model import Model
from mixclust_db.engine.model_builder import fit_model
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, divide_or_zero

# A model with an automatic k gains a cluster only if this share of the cluster's rows is new, or if its squared
# distance from all others is this large. Empirical: lower values find new groups sooner, and make k less stable.
MIN_NEW_ROW_SHARE = 0.9
MIN_SEPARATION_SQ = 4.0


class _LeafMapping(NamedTuple):
    """The index of each leaf entry of `model` in the merged summary."""

    model: Model
    merged_indices: Int64Array

    def compute_overlap(self, updated: Model) -> Float64Array:
        """Return (model.k, updated.k) the weight of each old cluster in each cluster of `updated`."""
        model, new_labels = self.model, updated.leaf_clusters[self.merged_indices]
        return build_contingency_table(model.leaf_clusters, new_labels, model.summary.leaves.n, (model.k, updated.k))

    def compute_initial_labels(self, n_entries: int) -> Int64Array:
        """Return the cluster of the heaviest old entry in each merged entry, or NO_CLUSTER if it has none."""
        labels = np.full(n_entries, NO_CLUSTER)
        by_weight = np.argsort(self.model.summary.leaves.n, kind="stable")
        labels[self.merged_indices[by_weight]] = self.model.leaf_clusters[by_weight]  # The heaviest entry is last.
        return labels


def update_model(model: Model, added: ScanSummary) -> Model:
    """Return the model of the rows of `model` and those summarised in `added`.

    It has the same ids, unless `model` has an automatic k and the added rows contain a new group.
    """
    options = replace(model.options, passes=None)
    summaries = [attach_simulated_sample(model), added]
    summary, merged_indices = merge_summaries_with_mapping(summaries, model.schema, options)
    summary = replace(summary, was_heavy_tailed=model.scaler.asinh_scale > 0)
    mapping = _LeafMapping(model, merged_indices[: model.summary.leaves.size])
    k = options.k or model.k
    labels = mapping.compute_initial_labels(summary.leaves.size)
    has_all_clusters = len(np.unique(labels[labels != NO_CLUSTER])) == k
    updated = fit_model(summary, replace(options, k=k), None, model.featurizer, labels if has_all_clusters else None)
    if options.k is None:
        with_automatic_k = fit_model(summary, options, None, model.featurizer)
        if _has_new_group(with_automatic_k, mapping.compute_overlap(with_automatic_k)):
            updated = with_automatic_k
    updated = replace(updated, options=options, partition_key=model.partition_key)
    return _assign_previous_ids(updated, model, mapping.compute_overlap(updated))


def refit_model(model: Model, summary: ScanSummary, featurizer: ObjectFeaturizer | None) -> Model:
    """Return `model` with its ids, fitted again to `summary`, which has the same leaf entries with fewer values."""
    has_all_clusters = len(np.unique(model.leaf_clusters)) == model.k
    labels = model.leaf_clusters if has_all_clusters else None
    refitted = fit_model(summary, replace(model.options, k=model.k, passes=None), None, featurizer, labels)
    overlap = _LeafMapping(model, np.arange(summary.leaves.size)).compute_overlap(refitted)
    refitted = copy_cluster_ids(refitted, model, *match_pairs(overlap))
    return replace(
        refitted, options=model.options, notes=model.notes, lineage=model.lineage, partition_key=model.partition_key
    )


def _has_new_group(updated: Model, overlap: Float64Array) -> bool:
    """Return whether an unmatched cluster is mostly new rows, or all additional clusters are well separated."""
    additional = np.delete(np.arange(updated.k), match_pairs(overlap)[1])
    unmatched = np.union1d(additional, np.flatnonzero(~compute_mutual_overlap(overlap, overlap).any(axis=0)))
    cluster_weights = np.bincount(updated.leaf_clusters, updated.summary.leaves.n, updated.k)
    is_mostly_new = 1 - divide_or_zero(overlap.sum(axis=0), cluster_weights) >= MIN_NEW_ROW_SHARE
    clusters = updated.summary.leaves.sum_by_group(updated.leaf_clusters, updated.k)
    is_separated = compute_nearest_cluster_distances_sq(updated.scaler.transform_cf(clusters)) >= MIN_SEPARATION_SQ
    return bool(is_mostly_new[unmatched].any() or (len(additional) and is_separated[additional].all()))


def _assign_previous_ids(updated: Model, previous: Model, overlap: Float64Array) -> Model:
    """Give each id to the cluster that has most of its rows. An id whose cluster no longer matches loses its name."""
    similarity = compute_mutual_overlap(overlap, overlap)
    old_clusters, new_clusters = match_pairs(similarity + overlap / overlap.sum())
    updated = copy_cluster_ids(updated, previous, old_clusters, new_clusters)
    changed_ids = sorted(previous.ids[old_clusters[similarity[old_clusters, new_clusters] == 0]].tolist())
    if not changed_ids:
        return updated
    clusters = format_cluster_list(changed_ids, previous.names)
    matched_ids = [cluster_id for cluster_id in updated.lineage["matched"] if cluster_id not in changed_ids]
    return replace(
        updated,
        names={cluster_id: name for cluster_id, name in updated.names.items() if cluster_id not in changed_ids},
        lineage={**updated.lineage, "matched": matched_ids},
        notes=(*updated.notes, f"The new rows changed the meaning of {clusters}; read it again before naming it."),
    )
