"""Merging the summaries of disjoint sets of rows, which may differ in their columns and vocabularies."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.leaf_sample import LeafSample, concatenate_samples
from mixclust_db.engine.cftree.rebuild import CFTreeParameters, condense_entries
from mixclust_db.engine.cftree.summary import QUANTILE_SHARES, ScanSummary
from mixclust_db.engine.preprocessing.frequent_values import compute_slots_per_column, select_most_common
from mixclust_db.engine.preprocessing.scaler import fit_scalers
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.engine.utils.arrays import (
    Float64Array,
    Int64Array,
    compute_weighted_quantiles,
    divide_or_zero,
    sum_runs,
)
from mixclust_db.options import Options

_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples modulo 1 are a low-discrepancy sequence.


def merge_summaries(summaries: Sequence[ScanSummary], schema: FeatureSchema, options: Options) -> ScanSummary:
    """Return one summary in `schema` with at most `max_leaves` entries. A column that a summary lacks is NULL there."""
    return merge_summaries_with_mapping(summaries, schema, options)[0]


def merge_summaries_with_mapping(
    summaries: Sequence[ScanSummary], schema: FeatureSchema, options: Options
) -> tuple[ScanSummary, Int64Array]:
    """Return the result of `merge_summaries`, and the entry in it of each of the concatenated input entries."""
    vocabulary = merge_vocabularies(summaries, schema)
    aligned = [align_summary(summary, schema, vocabulary) for summary in summaries]
    non_null_counts = np.array([summary.n_rows - summary.null_counts for summary in aligned])
    unique_counts = (non_null_counts * [summary.uniqueness for summary in aligned]).sum(axis=0)
    merged = ScanSummary(
        schema=schema,
        vocabulary=vocabulary,
        leaves=CF.concatenate([summary.leaves for summary in aligned]),
        quantiles=_merge_quantiles(aligned),
        null_counts=np.sum([summary.null_counts for summary in aligned], axis=0),
        uniqueness=divide_or_zero(unique_counts, non_null_counts.sum(axis=0)),
        n_rows=sum(summary.n_rows for summary in summaries),
        n_unlabelled=sum(summary.n_unlabelled for summary in summaries),
        min_row_count=max(summary.min_row_count for summary in summaries),
    )
    if any(summary.unweighted_leaves is not None for summary in aligned):
        merged = replace(merged, unweighted_leaves=CF.concatenate([summary.row_counts for summary in aligned]))
    if not merged.leaves.size:
        return merged, np.zeros(0, np.int64)
    merged = replace(merged, uniqueness=np.minimum(merged.uniqueness, _compute_max_uniqueness(merged)))
    _, routing_scaler = fit_scalers(merged)
    parameters = CFTreeParameters.from_options(options, schema)
    mapping, _ = condense_entries(routing_scaler.transform_cf(merged.leaves), parameters)
    merged = merged.map_leaves(lambda leaves: leaves.sum_by_group(mapping, int(mapping.max()) + 1))
    return replace(merged, leaf_sample=_merge_leaf_samples(aligned, mapping)), mapping


def merge_vocabularies(summaries: Sequence[ScanSummary], schema: FeatureSchema) -> Vocabulary:
    """Return the values of each categorical column of `schema` that are most frequent over all `summaries`."""
    totals: list[Counter[str]] = [Counter() for _ in schema.categorical]
    for summary in summaries:
        for j, column in enumerate(_map_categorical_columns(summary.schema, schema)):
            if column >= 0:
                counts = summary.overall.counts[0, summary.vocabulary.offsets[j] :]
                totals[column].update(dict(zip(summary.vocabulary.values[j], counts, strict=False)))
    return Vocabulary(tuple(select_most_common(total, compute_slots_per_column(len(totals))) for total in totals))


def align_summary(summary: ScanSummary, schema: FeatureSchema, vocabulary: Vocabulary) -> ScanSummary:
    """Convert `summary` to `schema` and `vocabulary`, matching columns by name."""
    n_dimensions = schema.n_dimensions
    dimensions, columns = map_dimensions(summary.schema, schema), _map_categorical_columns(summary.schema, schema)
    all_indices = np.append(dimensions, np.where(columns < 0, -1, columns + n_dimensions))
    if (was_heavy_tailed := summary.was_heavy_tailed) is not None:
        was_heavy_tailed = _move_columns(was_heavy_tailed.astype(float), dimensions, n_dimensions) > 0

    def align_leaves(leaves: CF) -> CF:
        return CF(
            n=leaves.n,
            non_null_weight=_move_columns(leaves.non_null_weight, dimensions, n_dimensions),
            mean=_convert_means(_move_columns(leaves.mean, dimensions, n_dimensions), summary.schema, schema),
            deviation_sq=_move_columns(leaves.deviation_sq, dimensions, n_dimensions),
            counts=summary.vocabulary.map_counts(leaves.counts, vocabulary, columns),
        )

    return replace(
        summary.map_leaves(align_leaves),
        schema=schema,
        vocabulary=vocabulary,
        quantiles=_move_columns(summary.quantiles.T, dimensions, n_dimensions).T,
        null_counts=_move_columns(summary.null_counts, all_indices, schema.width, fill_value=summary.n_rows),
        uniqueness=_move_columns(summary.uniqueness, all_indices, schema.width),
        was_heavy_tailed=was_heavy_tailed,
        leaf_sample=summary.leaf_sample and _align_sample(summary.leaf_sample, dimensions, columns, schema),
    )


def map_dimensions(source: FeatureSchema, target: FeatureSchema) -> Int64Array:
    """Return the index in `target` of each dimension of `source`, or -1. Columns match by name and width."""
    target_indices = {key: index for index, key in enumerate(_iter_dimension_keys(target))}
    return np.array([target_indices.get(key, -1) for key in _iter_dimension_keys(source)], np.int64)


def _iter_dimension_keys(schema: FeatureSchema) -> Iterator[Hashable]:
    """Yield a key for each dimension. An encoder may supply its own, such as the words of a text."""
    for column in schema.numeric:
        encoder, width = column.encoder, column.width
        keys = encoder.get_dimension_keys(width) if encoder else ((width, index) for index in range(width))
        yield from ((column.name.lower(), key) for key in keys)


def _convert_means(means: Float64Array, source: FeatureSchema, target: FeatureSchema) -> Float64Array:
    """Convert `means` (m, target.n_dimensions) in place from the encoders of `source` to those of `target`."""
    source_encoders = {column.name.lower(): column.encoder for column in source.numeric if column.encoder}
    for column in target.numeric:
        if column.encoder and (encoder := source_encoders.get(column.name.lower(), column.encoder)) != column.encoder:
            dimensions = target.get_slice(column)
            means[:, dimensions] = column.encoder.convert_means(means[:, dimensions].T, encoder).T
    return means


def _map_categorical_columns(source: FeatureSchema, target: FeatureSchema) -> Int64Array:
    """Return the index in `target` of each categorical column of `source`, or -1."""
    index_by_name = {column.name.lower(): j for j, column in enumerate(target.categorical)}
    return np.array([index_by_name.get(column.name.lower(), -1) for column in source.categorical], np.int64)


def _move_columns(values: Float64Array, indices: Int64Array, size: int, fill_value: float = 0.0) -> Float64Array:
    """Scatter the last axis of `values` to `indices` of an axis of length `size`. The index -1 drops an element."""
    moved = np.full((*values.shape[:-1], size), fill_value)
    moved[..., indices[indices >= 0]] = values[..., indices >= 0]
    return moved


def _align_sample(sample: LeafSample, dimensions: Int64Array, columns: Int64Array, schema: FeatureSchema) -> LeafSample:
    """Return `sample` with its numbers at the indices `dimensions` of `schema`, and its hashes at `columns`."""
    numbers = np.full((schema.n_dimensions, len(sample.rows)), np.nan)
    hashes = np.zeros((len(schema.categorical), len(sample.rows)), np.uint64)
    numbers[dimensions[dimensions >= 0]] = sample.rows.numbers[dimensions >= 0]
    hashes[columns[columns >= 0]] = sample.rows.category_hashes[columns >= 0]
    return sample._replace(rows=replace(sample.rows, numbers=numbers, category_hashes=hashes))


def _merge_leaf_samples(summaries: Sequence[ScanSummary], mapping: Int64Array) -> LeafSample | None:
    """Return the sample of the entries after `mapping`, or None if a summary has leaf entries but no sample."""
    summaries = [summary for summary in summaries if summary.leaves.size or summary.leaf_sample]
    samples = [summary.leaf_sample for summary in summaries if summary.leaf_sample]
    if len(samples) < len(summaries):
        return None
    return concatenate_samples(samples, [summary.leaves.size for summary in summaries]).map_entries(mapping)


def _compute_max_uniqueness(merged: ScanSummary) -> Float64Array:
    """Return (d + c,) an upper bound on uniqueness, since values that are unique in each part may repeat overall."""
    vocabulary, counts = merged.vocabulary, merged.overall.counts[0]
    non_null_counts = merged.n_rows - merged.null_counts
    # n distinct integers have a variance of at least (n² - 1) / 12.
    max_distinct_integers = 1.001 * np.sqrt(12 * merged.overall.variance[0] + 1)
    # A categorical value can be unique if it is rare, or known with a count of one row.
    rows_per_weight = divide_or_zero(
        non_null_counts[merged.schema.n_dimensions :], sum_runs(counts, vocabulary.offsets)
    )
    row_counts = counts * rows_per_weight[vocabulary.column_index]
    max_singletons = np.where(row_counts < 1.5, row_counts, 0.0)
    max_singletons[vocabulary.rare_slots] = row_counts[vocabulary.rare_slots]
    max_unique_counts = np.append(max_distinct_integers, sum_runs(max_singletons, vocabulary.offsets))
    return divide_or_zero(max_unique_counts, non_null_counts)


def _merge_quantiles(summaries: Sequence[ScanSummary]) -> Float64Array:
    """Return (d, Q) the quantiles of the pooled quantiles, each weighted by the rows that it represents."""
    n_quantiles = len(QUANTILE_SHARES)
    values = np.hstack([summary.quantiles for summary in summaries])
    weights = np.repeat(np.array([summary.overall.non_null_weight[0] for summary in summaries]).T, n_quantiles, axis=1)
    # Without dithering, a summary of a few rows would never move a quantile, however many of them were merged.
    dither = (sum(summary.n_rows for summary in summaries) * _INVERSE_GOLDEN_RATIO % 1 - 0.5) / n_quantiles
    quantiles = [
        compute_weighted_quantiles(column_values, column_weights, QUANTILE_SHARES + dither)
        for column_values, column_weights in zip(values, weights, strict=True)
    ]
    return np.reshape(quantiles, (len(values), n_quantiles))
