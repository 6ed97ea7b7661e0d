"""Cluster summaries that agree with the labels of the scorer.

A method assigns whole leaf entries, but the scorer assigns rows, and can split an entry. So the rows of the
`LeafSample` are scored. A stored model has no rows, and its sample comes from `lifecycle.simulation`.
"""

from dataclasses import replace

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.leaf_sample import NO_ENTRY, LeafSample
from mixclust_db.engine.cftree.summary import ScanSummary
from mixclust_db.engine.methods.base import NO_CLUSTER, Clustering
from mixclust_db.engine.model import Model
from mixclust_db.engine.preprocessing.scaler import FeatureScaler
from mixclust_db.engine.utils.arrays import Int32Array, Int64Array, divide_or_zero


def label_rows(clustering: Clustering, scaler: FeatureScaler, rows: RowBatch) -> Int32Array:
    """Return the cluster index (n,) that `predict` gives each row, or NO_CLUSTER."""
    return clustering.assign_labels(scaler.transform_rows(rows))


def sum_rows_by_label(summary: ScanSummary, rows: RowBatch, labels: Int32Array, k: int) -> CF:
    """Return the k clustering features of the `rows` with each label, over the categories of `summary`."""
    clusters = CF.create_zeros(k, summary.schema.n_dimensions, summary.vocabulary.size)
    slots = summary.vocabulary.lookup_slots(rows.category_hashes)
    clusters.absorb_rows(rows.numbers, slots, rows.row_weights, labels.astype(np.int32))
    return clusters


def split_leaves(leaves: CF, leaf_labels: Int64Array, sample: LeafSample, labels: Int32Array, k: int) -> CF:
    """Return k clustering features, to which each leaf entry contributes in proportion to its sampled `labels`.

    An entry without a labelled row counts for its own cluster in `leaf_labels`. So the total is exact, and so is
    every cluster that shares no entry with another.
    """
    is_valid = (labels != NO_CLUSTER) & (sample.entries != NO_ENTRY)
    keys, row_weights = sample.entries[is_valid] * k + labels[is_valid], sample.rows.row_weights[is_valid]
    pair_weights = np.bincount(keys, row_weights)
    pairs = np.flatnonzero(pair_weights)
    (entries, clusters), weights = np.divmod(pairs, k), pair_weights[pairs]
    totals = np.bincount(entries, weights, leaves.size)
    unsampled = np.flatnonzero(totals == 0)
    parts = leaves.take(np.append(entries, unsampled))
    shares = np.append(divide_or_zero(weights, totals[entries]), np.ones(len(unsampled)))
    return parts.scale_weights(shares).sum_by_group(np.append(clusters, leaf_labels[unsampled]), k)


def extrapolate_sizes(model: Model, sampling_fraction: float) -> Model:
    """Return a model that was fitted on `sampling_fraction` of a table, with size estimates for the whole table."""
    clusters = model.clusters.scale_weights(np.full(model.k, 1 / sampling_fraction))
    return replace(model, clusters=clusters, sizes_estimated=True)
