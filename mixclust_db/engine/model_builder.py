"""Building a model from the summary of a scan: scaling, Phases 2 and 3, cluster statistics and cluster ids."""

from dataclasses import replace

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.cf import CF, ScaledCF
from mixclust_db.engine.cftree.leaf_sample import MIN_SAMPLE_SIZE, NO_ENTRY
from mixclust_db.engine.cftree.rebuild import CFTreeParameters, condense_entries, to_float32
from mixclust_db.engine.cftree.summary import ScanSummary
from mixclust_db.engine.methods.base import FitInput, FitResult
from mixclust_db.engine.methods.size_constraint import fit_with_min_share
from mixclust_db.engine.model import Model
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer
from mixclust_db.engine.preprocessing.column_selection import KEY_REASONS, select_columns
from mixclust_db.engine.preprocessing.frequent_values import MIN_CATEGORY_SHARE
from mixclust_db.engine.preprocessing.scaler import FeatureScaler, fit_scalers
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.privacy.row_counts import estimate_row_counts
from mixclust_db.engine.schema import ColumnReason
from mixclust_db.engine.scoring.cluster_sizes import label_rows, split_leaves, sum_rows_by_label
from mixclust_db.engine.utils.arrays import Int64Array, compute_sort_keys, divide_or_zero
from mixclust_db.errors import MixclustError
from mixclust_db.options import Options

MAX_COLUMNS_IN_ERROR = 4


class NoUsableDataError(MixclustError):
    """No row has both a positive weight and a value in a usable column."""


def fit_model(
    summary: ScanSummary,
    options: Options,
    sample: RowBatch | None = None,
    featurizer: ObjectFeaturizer | None = None,
    initial_labels: Int64Array | None = None,
) -> Model:
    """Fit a scaler to `summary`, and cluster its leaf entries. See `cluster_leaves` for the arguments.

    Raises:
        NoUsableDataError: If `summary` has no leaf entry or no usable column.
    """
    summary = _prune_vocabulary(summary)
    scaler, _ = fit_scalers(summary)
    if not summary.leaves.size or not len(scaler.used_dimensions) + len(scaler.used_categorical):
        raise NoUsableDataError(_explain_unusable_data(summary, scaler))
    if rows := _convert_simulated_rows(summary, options):
        # The means of merged entries hide long tails. A simulation must not decide which columns are used, though.
        simulated, _ = fit_scalers(rows)
        if np.array_equal(simulated.used_dimensions, scaler.used_dimensions) and (
            simulated.asinh_scale.any() or scaler.asinh_scale.any()
        ):
            scaler = replace(scaler, asinh_scale=simulated.asinh_scale, shift=simulated.shift, scale=simulated.scale)
    return cluster_leaves(summary, scaler, options, sample, featurizer, initial_labels, is_update=True)


def cluster_leaves(
    summary: ScanSummary,
    scaler: FeatureScaler,
    options: Options,
    sample: RowBatch | None = None,
    featurizer: ObjectFeaturizer | None = None,
    initial_labels: Int64Array | None = None,
    is_update: bool = False,
) -> Model:
    """Run the method of `options` with a given `scaler`.

    Args:
        summary: The result of a scan, or of merging several.
        scaler: The scaler for `summary`.
        options: The options of the fit.
        sample: Rows in random order, for a method whose spec has a `sample_size`.
        featurizer: The featurizer, if the rows are objects.
        initial_labels: A cluster index or NO_CLUSTER for each leaf entry, from which the method may start.
        is_update: Whether `initial_labels` come from a part of the same rows; see `FitInput`.

    Returns:
        The model, with cluster ids in descending order of size.
    """
    fit_input = FitInput(
        leaves=scale_leaves(summary, scaler),
        scaler=scaler,
        options=options,
        sample=None if sample is None else scaler.transform_rows(sample),
        initial_labels=initial_labels,
        is_update=is_update,
        featurizer=featurizer,
    )
    result = _fit_expanded_leaves(fit_input, summary) or fit_with_min_share(fit_input, summary.leaf_sample)
    k = result.clustering.k
    if leaf_sample := summary.leaf_sample:
        labels = label_rows(result.clustering, scaler, leaf_sample.rows)
        summary = replace(summary, leaf_sample=leaf_sample._replace(labels=labels))
    clusters = _compute_cluster_cfs(result, summary, sample)
    return Model(
        options=options.to_stored_options(),
        summary=summary,
        scaler=scaler,
        clustering=result.clustering,
        clusters=clusters,
        leaf_clusters=result.labels,
        ids=assign_ids_by_size(clusters, scaler),
        next_id=k + 1,
        notes=(*result.notes, *_build_notes(summary, options, k, featurizer)),
        metrics=result.metrics,
        history=result.history,
        featurizer=featurizer,
        sizes_estimated=not (summary.leaf_sample and summary.leaf_sample.is_complete),
    )


def has_coarse_leaves(summary: ScanSummary, options: Options) -> bool:
    """Return whether microaggregation has left the stored `summary` far fewer entries than a scan would build.

    Their means vary less than rows and correlate more, so a method would find other clusters in them.
    """
    if summary.n_rows > MIN_SAMPLE_SIZE or summary.min_row_count == 1 or options.threshold:
        return False
    return 2 * summary.leaves.size <= CFTreeParameters.from_options(options, summary.schema).max_leaves


def _convert_simulated_rows(summary: ScanSummary, options: Options) -> ScanSummary | None:
    """Return `summary` with one entry for each simulated row, or None unless it has such rows and coarse entries."""
    sample, vocabulary = summary.leaf_sample, summary.vocabulary
    # The sample of a scan of up to MIN_SAMPLE_SIZE rows is complete, so an incomplete one is simulated.
    if not sample or sample.is_complete or not has_coarse_leaves(summary, options):
        return None
    indices = np.flatnonzero((sample.entries != NO_ENTRY) & (sample.rows.row_weights > 0))
    if not len(rows := sample.rows.take(indices)):
        return None
    cfs = CF.from_rows(rows.numbers, vocabulary.lookup_slots(rows.category_hashes), rows.row_weights, vocabulary.size)
    row_counts = None if summary.unweighted_leaves is None else estimate_row_counts(cfs, summary)
    sample = sample._replace(rows=rows, entries=sample.entries[indices])
    return replace(summary, leaves=cfs, unweighted_leaves=row_counts, leaf_sample=sample)


def expand_leaves(
    summary: ScanSummary, scaler: FeatureScaler, options: Options
) -> tuple[ScanSummary, Int64Array] | None:
    """Return the entries that a scan of the simulated rows of `summary` would give, if they are finer than its own.

    Returns:
        A summary whose `leaf_sample` still holds each row's entry in `summary`, and the new entry of each row.
    """
    if not (rows := _convert_simulated_rows(summary, options)):
        return None
    parts, _ = condense_entries(scaler.transform_cf(rows.leaves), CFTreeParameters.from_options(options, rows.schema))
    return rows.map_leaves(lambda cf: cf.sum_by_group(parts, int(parts.max()) + 1)), parts


def _fit_expanded_leaves(fit_input: FitInput, summary: ScanSummary) -> FitResult | None:
    """Run the method on the result of `expand_leaves`, and give each entry of `summary` the label of most of its rows.

    Returns None if there is no such result, or if a cluster gets no entry and so may hold only simulated rows.
    """
    if not (expansion := expand_leaves(summary, fit_input.scaler, fit_input.options)):
        return None
    expanded, parts = expansion
    assert expanded.leaf_sample is not None
    entries, weights = expanded.leaf_sample.entries, expanded.leaf_sample.rows.row_weights
    initial_labels = None
    if fit_input.initial_labels is not None:
        initial_labels = np.empty(expanded.leaves.size, np.int64)
        initial_labels[parts] = fit_input.initial_labels[entries]
    fit_input = replace(fit_input, leaves=scale_leaves(expanded, fit_input.scaler), initial_labels=initial_labels)
    result = fit_with_min_share(fit_input, expanded.leaf_sample)
    m, k = summary.leaves.size, result.clustering.k
    labels = np.bincount(entries * k + result.labels[parts], weights, m * k).reshape(m, k).argmax(axis=1)
    return replace(result, labels=labels) if len(np.unique(labels)) == k else None


def scale_leaves(summary: ScanSummary, scaler: FeatureScaler) -> ScaledCF:
    """Return the leaf entries and quantiles of `summary` as the methods take them."""
    leaves = scaler.transform_cf(rescale_to_row_units(summary.leaves, summary))
    return replace(leaves, quantiles=scaler.transform_numbers(np.ascontiguousarray(summary.quantiles)))


def rescale_to_row_units(cf: CF, summary: ScanSummary) -> CF:
    """Scale `cf` up to a mean row weight of 1 if it is lower, because the methods' priors have the weight 1."""
    mean_weight = summary.overall.n[0] / (summary.n_rows - summary.n_unlabelled)
    return cf if mean_weight >= 1 else cf.scale_weights(np.full(cf.size, 1 / mean_weight))


def assign_ids_by_size(clusters: CF, scaler: FeatureScaler) -> Int64Array:
    """Return (k,) ids from 1 in descending order of size. Ties are ordered by centre."""
    scaled = scaler.transform_cf(clusters)
    sort_columns = np.column_stack([-clusters.n / clusters.n.sum(), scaled.cf.mean, -scaled.shares])
    return np.argsort(np.argsort(compute_sort_keys(to_float32(sort_columns)), kind="stable")) + 1


def _build_notes(summary: ScanSummary, options: Options, k: int, featurizer: ObjectFeaturizer | None) -> list[str]:
    """Return the notes that do not depend on the method, for a model with `k` clusters."""
    notes = []
    unit = "rows" if featurizer is None else "objects"
    if options.k and k < options.k and not options.min_share:  # Otherwise `fit_with_min_share` gives the cause.
        cause = "leaf entries within the threshold" if options.threshold else f"distinct {unit}"
        notes.append(f"k is {k}, not {options.k}, because the data has too few {cause}.")
    # The rows without an id count as one object, which the featurizer's own notes report.
    n_unusable = summary.n_unlabelled - bool(featurizer and featurizer.row_counts.n_without_id)
    if n_unusable > 0:
        notes.append(f"{n_unusable:,} of {summary.n_rows:,} {unit} have no usable value and no cluster.")
    notes += featurizer.notes if featurizer else ()
    notes += [
        f"The column '{column.name}' holds numbers as text; cast it to use them as numbers, or name it in categorical."
        for column in summary.schema.categorical
        if column.reason == ColumnReason.NUMBERS_AS_TEXT
    ]
    return notes


def _compute_cluster_cfs(result: FitResult, summary: ScanSummary, sample: RowBatch | None) -> CF:
    """Return the CFs of the rows that the scorer assigns to each cluster, or an estimate of them."""
    k, leaf_sample = result.clustering.k, summary.leaf_sample
    if leaf_sample is None:
        return summary.leaves.sum_by_group(result.labels, k)
    labels = leaf_sample.labels
    assert labels is not None
    if leaf_sample.is_complete:
        return sum_rows_by_label(summary, leaf_sample.rows, labels, k)
    clusters = split_leaves(summary.leaves, result.labels, leaf_sample, labels, k)
    if result.sample_labels is None or sample is None:
        return clusters
    # A method that clusters rows splits most leaf entries, so its own sample gives better means than they do.
    sampled = sum_rows_by_label(summary, sample, result.sample_labels, k)
    return sampled.scale_weights(divide_or_zero(clusters.n, sampled.n))


def _prune_vocabulary(summary: ScanSummary) -> ScanSummary:
    """Sort the known values by count, and move those of keys and those that stayed infrequent to the rare slots."""
    vocabulary, counts = summary.vocabulary, summary.overall.counts[0]
    reasons = select_columns(summary).reasons
    retained_values = []
    for j, column in enumerate(summary.schema.categorical):
        column_counts = counts[vocabulary.offsets[j] : vocabulary.offsets[j + 1]]
        min_count = MIN_CATEGORY_SHARE * column_counts.sum()
        if column_counts[-1] <= min_count:  # A few rare rows do not show that the column has more values than slots.
            min_count = 0.0
        ranked = sorted(zip(-column_counts, vocabulary.values[j], strict=False))
        is_key = reasons.get(column.name) in KEY_REASONS
        retained_values.append(tuple(value for negated, value in ranked if -negated > min_count and not is_key))
    if tuple(retained_values) == vocabulary.values:
        return summary
    pruned = Vocabulary(tuple(retained_values))
    summary = summary.map_leaves(lambda leaves: leaves._replace(counts=vocabulary.map_counts(leaves.counts, pruned)))
    return replace(summary, vocabulary=pruned)


def _explain_unusable_data(summary: ScanSummary, scaler: FeatureScaler) -> str:
    """Return the message of a `NoUsableDataError`."""
    if not summary.leaves.size and not summary.n_unlabelled:
        return "Every row has a row_weight of 0, so there is nothing to cluster."
    # The user knows which columns the options leave out, so list the others first.
    by_option = (ColumnReason.EXCLUDED, ColumnReason.NOT_INCLUDED)
    columns = sorted(summary.schema.columns, key=lambda column: column.reason in by_option)
    reasons = [
        f"'{column.name}' is ignored because "
        f"{scaler.reasons.get(column.name) or column.reason or ColumnReason.ZERO_WEIGHT}"
        for column in columns[:MAX_COLUMNS_IN_ERROR]
    ]
    return f"The source has no usable column: {'; '.join(reasons)}. Name a key in include to use it anyway."
