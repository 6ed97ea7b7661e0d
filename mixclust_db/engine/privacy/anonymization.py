"""The last step of every call that builds a model, after which the model holds no individual row."""

from dataclasses import replace

import numpy as np

from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.leaf_sample import NO_ENTRY, LeafSample
from mixclust_db.engine.cftree.merge import align_summary, map_dimensions
from mixclust_db.engine.lifecycle.featurizer_alignment import convert_summary
from mixclust_db.engine.lifecycle.incremental import refit_model
from mixclust_db.engine.lifecycle.simulation import simulate_sample
from mixclust_db.engine.methods.base import NO_CLUSTER
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.privacy.generalization import (
    find_sparse_means,
    generalize_quantiles,
    round_sparse_centres,
    round_sparse_means,
)
from mixclust_db.engine.privacy.microaggregation import group_small_entries, pool_sparse_values
from mixclust_db.engine.privacy.policy import PrivacyPolicy, anonymize_featurizer
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT, count_sampled_rows
from mixclust_db.engine.scoring.cluster_sizes import label_rows, split_leaves, sum_rows_by_label
from mixclust_db.engine.scoring.cost_model import CostModel
from mixclust_db.engine.utils.arrays import Float64Array

_CATEGORY_PARAMETERS = ("category_cost", "category_distance_sq", "outlier_category_cost")  # The (k, V) arrays.


def anonymize_models(models: Models, stored: Models = ()) -> Models:
    """Return `models` without their leaf samples, and with no statistic of fewer than MIN_ROW_COUNT rows.

    Args:
        models: All partitions of a table.
        stored: The stored models from which `models` derive. If there are none, the summaries of `models` must have
            passed through a `PrivacyPolicy` before Phase 3.
    """
    if stored:
        models = _enforce_policy(models, has_exempt_source=any(model.summary.min_row_count == 1 for model in stored))
    return tuple(map(_anonymize_model, models))


def anonymize_stored_models(models: Models) -> Models:
    """Return stored `models` that predate the privacy rules as they may be stored again, and others unchanged.

    The clusters stay, and rows keep their labels unless they have a value that the policy removes. Only if that
    takes a feature from the method, or a category from a centre, does Phase 3 run again.
    """
    if all(model.summary.min_row_count > 1 for model in models):
        return models
    summaries, featurizer = [model.summary for model in models], models[0].featurizer
    policy = PrivacyPolicy.from_summaries(summaries)
    if policy.min_row_count == 1:
        return models
    if models[0].options.method_spec.needs_object_rows:  # Its centres are rows' values, and it cannot run again.
        policy = replace(policy, schema=models[0].schema)
    elif featurizer and anonymize_featurizer(featurizer, summaries).schema.columns != featurizer.schema.columns:
        return anonymize_models(models, models)
    return tuple(_anonymize_model(_restrict_model(model, policy)) for model in models)


def _restrict_model(model: Model, policy: PrivacyPolicy) -> Model:
    """Return `model` without the values that `policy` forbids."""
    summary = replace(policy.filter_summary(model.summary), min_row_count=policy.min_row_count)
    scaler, clustering, vocabulary = model.scaler, model.clustering, summary.vocabulary
    dimensions, has_values = map_dimensions(model.schema, summary.schema), summary.overall.non_null_weight[0] > 0
    used, is_kept = dimensions[scaler.used_dimensions], dimensions >= 0
    is_retained = np.array(
        [value in vocabulary.values[j] for j in scaler.used_categorical for value in scaler.vocabulary.values[j]], bool
    )
    if isinstance(clustering, CostModel):
        arrays = {name: getattr(clustering, name).compress(is_retained, axis=1) for name in _CATEGORY_PARAMETERS}
        clustering = replace(clustering, **arrays)
    has_lost_feature = (used < 0).any() or not has_values[used].all()
    if not model.options.method_spec.needs_object_rows and (
        has_lost_feature or (clustering is model.clustering and not is_retained.all())
    ):
        return refit_model(model, summary, model.featurizer)

    # Without the asinh transform only the sum of the median and the shift matters, and that is a mean.
    shift = np.where(scaler.asinh_scale > 0, scaler.shift, 0.0)
    scaler = replace(
        scaler,
        vocabulary=vocabulary,
        median=(scaler.median + (scaler.shift - shift))[is_kept] * has_values,
        shift=shift[is_kept],
        has_rare=summary.overall.counts[0, vocabulary.rare_slots] > 0,
        used_dimensions=used,
        **{name: getattr(scaler, name)[is_kept] for name in ("asinh_scale", "scale", "numeric_weight")},
    )
    clusters = align_summary(replace(model.summary, leaves=model.clusters), summary.schema, vocabulary).leaves
    clusters = clusters.clear_dimensions(~has_values)
    if summary.unweighted_leaves is not None:  # For `generalize_quantiles`.
        summary = replace(summary, leaf_sample=simulate_sample(summary, scaler, model.options))
    return replace(model, summary=summary, scaler=scaler, clustering=clustering, clusters=clusters)


def _enforce_policy(models: Models, has_exempt_source: bool) -> Models:
    """Apply the table's policy, and run Phase 3 again in each partition from which it removes a value."""
    summaries = [model.summary for model in models]
    policy, featurizer = PrivacyPolicy.from_summaries(summaries), models[0].featurizer
    if policy.min_row_count == 1:
        return models
    if featurizer and has_exempt_source:
        featurizer = anonymize_featurizer(featurizer, summaries)
    results = []
    for model in models:
        summary = policy.filter_summary(model.summary)
        if featurizer and featurizer.schema.columns != model.schema.columns:
            summary = replace(convert_summary(summary, model.require_featurizer(), featurizer), leaf_sample=None)
        has_changed, summary = summary is not model.summary, replace(summary, min_row_count=policy.min_row_count)
        results.append(
            refit_model(model, summary, featurizer)
            if has_changed
            else replace(model, summary=summary, featurizer=featurizer)
        )
    return tuple(results)


def _anonymize_model(model: Model) -> Model:
    """Return the model of one partition as it may be stored."""
    if model.summary.min_row_count == 1:
        return replace(model, summary=replace(model.summary, leaf_sample=None))
    quantiles = generalize_quantiles(model.summary)
    model = _merge_small_leaves(_round_centres(model))
    summary, labels = model.summary, model.leaf_clusters
    leaves = pool_sparse_values(summary.leaves, summary.row_counts.non_null_weight, labels, model.k)
    is_sparse = find_sparse_means(summary.row_counts.sum_by_group(labels, model.k))
    leaves = round_sparse_means(leaves, is_sparse[labels], summary)
    return replace(
        model,
        summary=replace(summary, leaves=leaves, quantiles=quantiles, leaf_sample=None),
        clusters=round_sparse_means(model.clusters, is_sparse, summary),
    )


def _round_centres(model: Model) -> Model:
    """Round the centres that are means of too few values, and label the leaf sample with the result."""
    summary, sample = model.summary, model.summary.leaf_sample
    is_sparse = find_sparse_means(summary.row_counts.sum_by_group(model.leaf_clusters, model.k))
    clustering = round_sparse_centres(model.clustering, is_sparse[:, model.scaler.used_dimensions])
    if clustering is model.clustering:
        return model
    clusters = model.clusters
    if sample:
        labels = label_rows(clustering, model.scaler, sample.rows)
        clusters = sum_rows_by_label(summary, sample.rows, labels, model.k) if sample.is_complete else clusters
        summary = replace(summary, leaf_sample=sample._replace(labels=labels))
    return replace(model, summary=summary, clustering=clustering, clusters=clusters)


def _merge_small_leaves(model: Model) -> Model:
    """Merge each leaf entry that has too few rows with neighbours in its cluster."""
    row_counts, sample = model.summary.row_counts.n, model.summary.leaf_sample
    if sample and sample.is_complete:
        model, row_counts = _split_leaves_by_label(model, sample)
    if row_counts.min() >= MIN_ROW_COUNT:
        return model
    summary = model.summary
    groups = group_small_entries(model.scaler.transform_cf(summary.leaves), row_counts, model.leaf_clusters)
    labels = np.zeros(int(groups.max()) + 1, np.int64)
    if len(labels) == len(groups):
        return model
    labels[groups] = model.leaf_clusters
    summary, clusters = summary.map_leaves(lambda cf: cf.sum_by_group(groups, len(labels))), model.clusters
    if sample and not sample.is_complete and sample.labels is not None and not model.options.method_spec.sample_size:
        # A cluster holds shares of leaf entries, so its difference from its own entries must consist of merged ones.
        clusters = split_leaves(summary.leaves, labels, sample.map_entries(groups), sample.labels, model.k)
    return replace(model, summary=summary, clusters=clusters, leaf_clusters=labels, parents=None)


def _split_leaves_by_label(model: Model, sample: LeafSample) -> tuple[Model, Float64Array]:
    """Split the entries whose rows lie in several clusters, given a `sample` of all rows.

    Otherwise a cluster minus its leaf entries would be the few rows that cross its border.

    Returns:
        The model, and the row count of each entry. That is 0 for all but the largest part of a split entry, so that
        the other parts merge and the number of entries stays within `max_leaves`.
    """
    summary, labels = model.summary, sample.labels
    assert labels is not None
    is_labelled = labels != NO_CLUSTER
    if np.array_equal(np.append(model.leaf_clusters, NO_CLUSTER)[sample.entries], labels):
        return model, summary.row_counts.n
    keys = ((sample.entries - NO_ENTRY) * model.k + labels)[is_labelled]
    part_keys, row_counts = np.unique(keys, return_counts=True)
    entries, part_indices = np.full(len(labels), NO_ENTRY), np.empty(part_keys[-1] + 1, np.int64)
    part_indices[part_keys] = np.arange(len(part_keys))  # Faster than `return_inverse`, which needs an argsort.
    entries[is_labelled] = part_indices[keys]
    unweighted: CF | None = None
    if summary.unweighted_leaves is not None:
        unweighted = count_sampled_rows(summary, sample._replace(entries=entries), len(part_keys))
    summary = replace(
        summary,
        leaves=sum_rows_by_label(summary, sample.rows, entries.astype(np.int32), len(part_keys)),
        unweighted_leaves=unweighted,
        n_unlabelled=int(np.count_nonzero(~is_labelled)),
    )
    original_entries, part_labels = np.divmod(part_keys, model.k)
    by_size = np.argsort(-row_counts, kind="stable")
    largest = by_size[np.unique(original_entries[by_size], return_index=True)[1]]
    retained_counts = np.zeros(len(part_keys))
    retained_counts[largest] = row_counts[largest]
    return replace(model, summary=summary, leaf_clusters=part_labels, parents=None), retained_counts
