"""Convert object models, each with its own calibrated featurizer, to a common featurizer.

Means, deviations, totals and counts have the same meaning in every model. Ages differ by a known number of days,
and categories are matched by value. Shares below a cut point cannot be converted to other cut points, so where
those differ the feature is dropped and its weight goes to the mean. Item embeddings are rotated onto the first
model's, which is approximate. The features of events are kept if every model has them.
Their decay is converted at the mean age of each leaf entry.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.merge import align_summary
from mixclust_db.engine.cftree.summary import QUANTILE_SHARES, ScanSummary
from mixclust_db.engine.model import Model
from mixclust_db.engine.objects.calibration import MAX_CATEGORIES
from mixclust_db.engine.objects.events import EventFeaturizer
from mixclust_db.engine.objects.featurizer import ColumnFeaturizer, ObjectFeaturizer, ObjectStatistic, SourceRowCounts
from mixclust_db.engine.preprocessing.frequent_values import select_most_common
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.schema import SECONDS_PER_DAY, explains_object_weight
from mixclust_db.engine.utils.arrays import Float64Array, compute_weighted_quantiles

type _ColumnVersion = tuple[ColumnFeaturizer, ScanSummary]  # A source column in one model, and that model's summary.


def merge_featurizers(featurizers: Sequence[ObjectFeaturizer], summaries: Sequence[ScanSummary]) -> ObjectFeaturizer:
    """Return a featurizer for the union of the columns. The models' `summaries` rank the categories."""
    versions: dict[str, list[_ColumnVersion]] = {}
    for featurizer, summary in zip(featurizers, summaries, strict=True):
        for column_featurizer in featurizer.columns:
            versions.setdefault(column_featurizer.column.name.lower(), []).append((column_featurizer, summary))
    return replace(
        featurizers[0],
        columns=tuple(map(_merge_column_versions, versions.values())),
        count_weight=max(featurizer.count_weight for featurizer in featurizers),
        row_counts=sum((featurizer.row_counts for featurizer in featurizers), SourceRowCounts()),
        events=_merge_events([featurizer.events for featurizer in featurizers]),
    )


def _merge_events(versions: list[EventFeaturizer | None]) -> EventFeaturizer | None:
    """Return the first definition with an id column and the highest weights, or None if a model has no events."""
    present = [version for version in versions if version]
    if len(present) < len(versions):
        return None
    first = next((version for version in present if version.id_column), present[0])
    weights, decay_rate = dict(first.statistic_weights), first.decay_rate
    for version in present:
        if (version.date_name, version.value_name) == (first.date_name, first.value_name):
            weights |= {name: max(weight, weights.get(name, 0.0)) for name, weight in version.statistic_weights.items()}
            decay_rate = decay_rate or version.decay_rate
    return replace(first, statistic_weights=weights, decay_rate=decay_rate)


def _merge_column_versions(versions: list[_ColumnVersion]) -> ColumnFeaturizer:
    """Merge the versions of a column that are compatible with the first one that has features."""
    first = next((version for version, _ in versions if version.statistic_weights), versions[0][0])
    versions = [
        (version, summary)
        for version, summary in versions
        if version.statistic_weights and _get_column_kind(version) == _get_column_kind(first)
    ]
    featurizers = [version for version, _ in versions]
    if first.items or all(replace(version, transform=first.transform) == first for version in featurizers):
        return first
    has_same_cuts = all(version.cuts == first.cuts for version in featurizers)
    merged = replace(
        first,
        cuts=first.cuts if has_same_cuts else (),
        values=select_most_common(_sum_category_weights(versions), MAX_CATEGORIES),
        as_of=max((version.as_of for version in featurizers if version.as_of is not None), default=None),
        clamps_ages=all(version.clamps_ages for version in featurizers),
    )
    # Each feature gets its highest total weight in any version.
    total_weights: dict[ObjectStatistic, float] = {}
    for version in featurizers:
        for statistic, weight in _compute_total_weights(version, has_same_cuts).items():
            total_weights[statistic] = max(total_weights.get(statistic, 0.0), weight)
    if merged.values and not total_weights["mix"] and not explains_object_weight(first.column.reason):
        total_weights["mix"] = first.column.weight  # It is constant within each model, but may differ between them.
    weights = {
        statistic: weight / _compute_width_factor(merged, statistic) for statistic, weight in total_weights.items()
    }
    return replace(merged, statistic_weights=weights)


def _get_column_kind(featurizer: ColumnFeaturizer) -> tuple[str, int, bool, bool]:
    """Return the properties on which compatible versions of a column agree."""
    return featurizer.column.role, featurizer.column.width, featurizer.as_of is None, featurizer.items is None


def _sum_category_weights(versions: list[_ColumnVersion]) -> Counter[str]:
    """Return each category's share of an object's rows, summed over the objects of all versions."""
    category_weights: Counter[str] = Counter()
    for version, summary in versions:
        if version.values:
            dimensions = summary.schema.get_slice(version.build_feature("shares"))
            weights = summary.overall.mean[0, dimensions] * summary.overall.non_null_weight[0, dimensions]
            category_weights.update(dict(zip(version.values, weights, strict=False)))  # Omits the rare slot.
    return category_weights


def _compute_width_factor(featurizer: ColumnFeaturizer, statistic: ObjectStatistic) -> float:
    """Return the number of columns that the scaler counts a feature as."""
    return float(np.sqrt(featurizer.get_width(statistic))) if featurizer.column.is_scaled else 1.0


def _compute_total_weights(featurizer: ColumnFeaturizer, keep_cuts: bool) -> dict[ObjectStatistic, float]:
    """Return each feature's weight over all of its dimensions."""
    weights = {
        statistic: weight * _compute_width_factor(featurizer, statistic)
        for statistic, weight in featurizer.statistic_weights.items()
    }
    if not keep_cuts and "below" in weights:
        weights["mean"] += weights.pop("below")
    return weights


def convert_summary(summary: ScanSummary, source: ObjectFeaturizer, target: ObjectFeaturizer) -> ScanSummary:
    """Convert `summary` from the features of `source` to those of `target`, with its ages unchanged.

    Features that `source` cannot supply are missing values in the result.
    """
    converted = align_summary(summary, target.schema, summary.vocabulary)
    leaves = converted.leaves
    if source.events and target.events and target.decayed_dimensions:
        days, dimensions = target.get_recency(leaves.mean.T), list(target.decayed_dimensions)
        factors = (target.events.compute_decay(days) / source.events.compute_decay(days))[:, None]
        leaves.mean[:, dimensions] *= factors
        leaves.deviation_sq[:, dimensions] *= factors**2
    for old, new in _match_columns(source, target):
        if old.items and new.items and old.items != new.items:
            _rotate_items(converted, target.schema.get_slice(new.build_feature("items")), old, new)
        if not old.values or not new.values or old.items or new.items:
            continue
        for statistic in ("mix", "shares"):
            old_slice = source.schema.get_slice(old.build_feature(statistic))
            new_slice = target.schema.get_slice(new.build_feature(statistic))
            leaves.non_null_weight[:, new_slice] = summary.leaves.non_null_weight[:, old_slice][:, :1]
            converted.row_counts.non_null_weight[:, new_slice] = summary.row_counts.non_null_weight[:, old_slice][:, :1]
            leaves.mean[:, new_slice] = _map_categories(summary.leaves.mean[:, old_slice], old, new)
            leaves.deviation_sq[:, new_slice] = _map_categories(summary.leaves.deviation_sq[:, old_slice], old, new)
            converted.quantiles[new_slice] = _map_categories(summary.quantiles[old_slice].T, old, new).T
            converted.null_counts[new_slice] = summary.null_counts[old_slice.start]
    return converted


def _rotate_items(summary: ScanSummary, dimensions: slice, old: ColumnFeaturizer, new: ColumnFeaturizer) -> None:
    """Convert `dimensions` of `summary` in place, by the rotation that best aligns the vectors of the shared items."""
    assert old.items is not None
    assert new.items is not None
    _, old_indices, new_indices = np.intersect1d(old.values, new.values, return_indices=True)
    # The orthogonal Procrustes problem (Schönemann, 1966).
    left, _, right = np.linalg.svd(old.items.vectors[old_indices].T @ new.items.vectors[new_indices])
    rotation, leaves = left @ right * new.items.vectors.any(axis=0), summary.leaves
    leaves.mean[:, dimensions] = leaves.mean[:, dimensions] @ rotation
    leaves.deviation_sq[:, dimensions] = leaves.deviation_sq[:, dimensions] @ rotation**2
    means, weights = leaves.mean[:, dimensions], leaves.non_null_weight[:, dimensions.start]
    if weights.any():
        summary.quantiles[dimensions] = [compute_weighted_quantiles(x, weights, QUANTILE_SHARES) for x in means.T]


def _map_categories(table: Float64Array, old: ColumnFeaturizer, new: ColumnFeaturizer) -> Float64Array:
    """Reorder the columns of `table` from `old.values` to `new.values`. A last column for rare values is optional."""
    has_rare_slot = table.shape[1] > len(old.values)
    padded = table if has_rare_slot else np.pad(table, ((0, 0), (0, 1)))
    mapped = Vocabulary((old.values,)).map_counts(padded, Vocabulary((new.values,)))
    return mapped if has_rare_slot else mapped[:, :-1]


def _match_columns(
    source: ObjectFeaturizer, target: ObjectFeaturizer
) -> list[tuple[ColumnFeaturizer, ColumnFeaturizer]]:
    """Pair the columns of `source` and `target` by name, ignoring case."""
    by_name = {old.column.name.lower(): old for old in source.columns}
    return [(by_name[name], new) for new in target.columns if (name := new.column.name.lower()) in by_name]


class TimeShift(NamedTuple):
    """The change x → factors · x + days of each dimension, when the reference date advances and no row is added."""

    days: Float64Array  # Above 0 for ages.
    factors: Float64Array  # Below 1 for decayed statistics.

    @staticmethod
    def from_featurizers(source: ObjectFeaturizer, target: ObjectFeaturizer) -> TimeShift:
        """Return the change of the dimensions of `target`, from the reference dates of `source` to its own."""
        days, factors = np.zeros(target.schema.n_dimensions), np.ones(target.schema.n_dimensions)
        for old, new in _match_columns(source, target):
            if old.as_of is not None and new.as_of is not None:
                for dimensions in target.slices[new.column.name].values():
                    days[dimensions] = (new.as_of - old.as_of) / SECONDS_PER_DAY
        if target.events and target.decayed_dimensions:
            factors[list(target.decayed_dimensions)] = target.events.compute_decay(target.get_recency(days[:, None]))
        return TimeShift(days, factors)

    def apply_to_cf(self, cf: CF) -> CF:
        mean = cf.mean * self.factors + self.days * (cf.non_null_weight > 0)
        return cf._replace(mean=mean, deviation_sq=cf.deviation_sq * self.factors**2)

    def apply_to_summary(self, summary: ScanSummary) -> ScanSummary:
        quantiles = summary.quantiles * self.factors[:, None] + self.days[:, None]
        return replace(summary, leaves=self.apply_to_cf(summary.leaves), quantiles=quantiles)


def move_reference_date(model: Model, featurizer: ObjectFeaturizer) -> Model:
    """Return `model` with the same clusters, and with ages counted from the reference dates of `featurizer`."""
    shift, scaler = TimeShift.from_featurizers(model.require_featurizer(), featurizer), model.scaler
    return replace(
        model,
        summary=shift.apply_to_summary(model.summary),
        clusters=shift.apply_to_cf(model.clusters),
        scaler=replace(scaler, median=scaler.median + shift.days, asinh_scale=scaler.asinh_scale * shift.factors),
        featurizer=featurizer,
    )
