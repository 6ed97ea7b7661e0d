"""What no model of a table may hold: rare categories, identifier columns, and columns with very few values."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.merge import align_summary, map_dimensions
from mixclust_db.engine.cftree.summary import ScanSummary
from mixclust_db.engine.objects.featurizer import ColumnFeaturizer, ObjectFeaturizer
from mixclust_db.engine.preprocessing.column_selection import select_columns
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.privacy.generalization import ROUNDING_STEP
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT, choose_min_row_count
from mixclust_db.engine.schema import ColumnReason, FeatureSchema
from mixclust_db.engine.utils.arrays import BoolArray, divide_or_zero
from mixclust_db.errors import MixclustError, format_names
from mixclust_db.options import Options


@dataclass(frozen=True)
class PrivacyPolicy:
    """The decisions that all partitions of a table share."""

    min_row_count: int  # 1 for a table that is exempt.
    schema: FeatureSchema  # With the identifier columns ignored.
    rare_categories: tuple[frozenset[str], ...] = ()  # For each categorical column.

    @staticmethod
    def from_summaries(summaries: Sequence[ScanSummary]) -> PrivacyPolicy:
        """Return the policy for the table whose partitions have these `summaries`, which share one schema."""
        min_row_count = choose_min_row_count(sum(summary.n_rows for summary in summaries))
        if min_row_count == 1:
            return PrivacyPolicy(min_row_count, summaries[0].schema)
        return PrivacyPolicy(min_row_count, _ignore_identifiers(summaries), _find_rare_categories(summaries))

    def filter_summary(self, summary: ScanSummary) -> ScanSummary:
        """Return `summary` without the values that the policy forbids, or `summary` itself if it has none."""
        if self.min_row_count == 1:
            return summary
        values = tuple(
            tuple(value for value in known_values if value not in rare_values) if rare_values else known_values
            for known_values, rare_values in zip(summary.vocabulary.values, self.rare_categories, strict=True)
        )
        if values != summary.vocabulary.values or self.schema.n_dimensions != summary.schema.n_dimensions:
            summary = align_summary(summary, self.schema, Vocabulary(values))
        if summary.n_rows - summary.n_unlabelled < self.min_row_count:
            return summary  # Every cluster of this partition is small enough to be exempt.
        value_counts = summary.row_counts.non_null_weight.sum(axis=0)
        is_sparse = (value_counts < self.min_row_count) & (summary.overall.non_null_weight[0] > 0)
        return _clear_dimensions(summary, is_sparse) if is_sparse.any() else summary

    def filter_rows(self, rows: RowBatch, schema: FeatureSchema) -> RowBatch:
        """Return `rows`, which have `schema`, without the identifier columns."""
        if schema.n_dimensions == self.schema.n_dimensions:
            return rows
        return replace(rows, numbers=rows.numbers[map_dimensions(schema, self.schema) >= 0])


def validate_partition_sizes(summaries: Sequence[ScanSummary], options: Options) -> None:
    """Raise MixclustError if `partition_by` acts as an identifier, so that the model would list the rows by key.

    A few small partitions are exempt like small clusters. Most partitions are too many, once they hold half of the
    rows, or as many as a table that is not exempt.
    """
    sizes = np.array([summary.n_rows for summary in summaries])
    small = sizes[sizes < choose_min_row_count(sizes.sum())]
    if 2 * len(small) > len(sizes) and (2 * small.sum() > sizes.sum() or choose_min_row_count(small.sum()) > 1):
        unit = "objects" if options.object_id else "rows"
        raise MixclustError(
            f"partition_by {format_names(options.partition_by)} gives {len(small):,} of its {len(sizes):,} groups "
            f"fewer than {MIN_ROW_COUNT} {'sampled ' * bool(options.sample)}{unit}, so the model would store their "
            "values by key; use a coarser column, filter out those groups, or use object_id to cluster the groups."
        )


def _ignore_identifiers(summaries: Sequence[ScanSummary]) -> FeatureSchema:
    """Return the schema that ignores the row counters: of the whole table, or of the partitions with most rows."""
    schema, row_counts = summaries[0].schema, Counter[str]()
    for summary in (*summaries, *_pool_partitions(summaries)):
        if (summary.uniqueness[: schema.n_dimensions] == 1).any():
            reasons = select_columns(summary).reasons
            row_counts.update({name: summary.n_rows for name in reasons if reasons[name] == ColumnReason.ROW_COUNTER})
    majority = sum(summary.n_rows for summary in summaries) / 2
    columns = tuple(
        replace(column, role="ignored", reason=ColumnReason.ROW_COUNTER)
        if row_counts[column.name] > majority
        else column
        for column in schema.columns
    )
    return FeatureSchema(columns) if row_counts else schema


def _pool_partitions(summaries: Sequence[ScanSummary]) -> list[ScanSummary]:
    """Return one summary of several partitions if they may share a row counter, and otherwise none."""
    n_dimensions = summaries[0].schema.n_dimensions
    uniqueness = np.stack([summary.uniqueness for summary in summaries]).min(axis=0)
    if len(summaries) == 1 or not (uniqueness[:n_dimensions] == 1).any():
        return []
    largest = max(summaries, key=lambda summary: summary.n_rows)
    totals = CF.concatenate([summary.overall._replace(counts=largest.overall.counts) for summary in summaries])
    n_rows = sum(summary.n_rows for summary in summaries)
    null_counts = np.sum([summary.null_counts for summary in summaries], axis=0)
    # n distinct integers have a variance of at least (n² - 1) / 12. The margin is for row weights.
    uniqueness[:n_dimensions] *= 15 * totals.sum_all().variance[0] >= (n_rows - null_counts[:n_dimensions]) ** 2
    return [replace(largest, leaves=totals, n_rows=n_rows, null_counts=null_counts, uniqueness=uniqueness)]


def _find_rare_categories(summaries: Sequence[ScanSummary]) -> tuple[frozenset[str], ...]:
    """Return the values of each categorical column that have fewer than MIN_ROW_COUNT rows in all `summaries`."""
    totals: list[dict[str, float]] = [{} for _ in summaries[0].schema.categorical]
    for summary in summaries:
        counts = iter(summary.row_counts.counts.sum(axis=0)[summary.vocabulary.known_slots].tolist())
        for total, known_values in zip(totals, summary.vocabulary.values, strict=True):
            for value in known_values:
                total[value] = total.get(value, 0.0) + next(counts)
    return tuple(frozenset(value for value in total if total[value] < MIN_ROW_COUNT) for total in totals)


def _clear_dimensions(summary: ScanSummary, is_cleared: BoolArray) -> ScanSummary:
    """Return `summary` with no value in the dimensions `is_cleared` (d,)."""
    summary = summary.map_leaves(lambda cf: cf.clear_dimensions(is_cleared))
    if sample := summary.leaf_sample:
        numbers = np.where(is_cleared[:, None], np.nan, sample.rows.numbers)
        sample = sample._replace(rows=replace(sample.rows, numbers=numbers))
    return replace(summary, quantiles=np.where(is_cleared[:, None], 0.0, summary.quantiles), leaf_sample=sample)


def anonymize_featurizer(featurizer: ObjectFeaturizer, summaries: Sequence[ScanSummary]) -> ObjectFeaturizer:
    """Return `featurizer` with rounded medians, and with the categories that `summaries` show in enough objects.

    It serves a stored featurizer that was calibrated without a limit. In a leaf entry, at least (Σx)² / Σx² objects
    have a share x above 0, by the Cauchy-Schwarz inequality.
    """
    object_counts = np.zeros(featurizer.schema.n_dimensions)
    for summary in summaries:
        mean_sq = summary.leaves.mean**2
        nonzero_shares = divide_or_zero(mean_sq, mean_sq + summary.leaves.variance)
        object_counts += np.ceil(nonzero_shares * summary.row_counts.non_null_weight - 1e-6).sum(axis=0)
    columns = []
    for column in featurizer.columns:
        if not column.values or column.items:  # Items always have enough objects.
            columns.append(replace(column, transform=_round_transform(column.transform)))
            continue
        counts = object_counts[featurizer.slices[column.column.name]["shares"]]
        values = tuple(value for value, count in zip(column.values, counts, strict=False) if count >= MIN_ROW_COUNT)
        ignored = replace(column.column, role="ignored", reason=ColumnReason.MOSTLY_RARE_VALUES)
        columns.append(replace(column, values=values) if values else ColumnFeaturizer(ignored))
    return replace(featurizer, columns=tuple(columns))


def _round_transform(transform: tuple[float, ...]) -> tuple[float, ...]:
    """Return a `ColumnFeaturizer.transform` with its medians and shifts rounded to ROUNDING_STEP of their spread."""
    median, asinh_scale, shift, gain = np.reshape(transform, (-1, 4)).T
    steps = ROUNDING_STEP * np.array([np.where(asinh_scale > 0, asinh_scale, 1 / gain), 1 / gain])
    median, shift = np.rint(np.array([median, shift]) / steps) * steps
    return tuple(np.column_stack([median, asinh_scale, shift, gain]).ravel().tolist())
