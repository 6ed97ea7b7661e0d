"""Compute the result of `profile`: the statistics of each attribute in each cluster, in the source's units.

They come either from the CFs that a model stores, or from a scan of a source into `RowStatistics`.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.reservoir import ReservoirSampler
from mixclust_db.engine.explain.attributes import (
    RARE_CATEGORY,
    Attribute,
    build_attributes,
    list_attributes,
    list_used_attributes,
)
from mixclust_db.engine.explain.cluster_statistics import ClusterStatistics
from mixclust_db.engine.explain.formatting import (
    format_category,
    format_number,
    format_percent,
)
from mixclust_db.engine.explain.wide_range_cf import WideRangeCF
from mixclust_db.engine.model import Model
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer
from mixclust_db.engine.preprocessing.column_selection import FEW_ROWS, detect_unique_columns
from mixclust_db.engine.preprocessing.frequent_values import FrequentValueCounter
from mixclust_db.engine.schema import Column, FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array, Int32Array, compute_weighted_quantiles, divide_or_zero
from mixclust_db.engine.utils.sorting import order_by_label
from mixclust_db.engine.utils.threads import run_in_parallel

_NON_ADDITIVE_STATISTICS = ("deviation", "shape", "event_rows", "event_gap", "event_value", "return_share")
MAX_QUARTILE_VALUES = 2**25  # 256 MB. Above this many values, quartiles come from a uniform sample of the rows.
MIN_QUARTILE_ROWS = 1_000  # The smallest sample, however many partitions share that memory.
QUARTILES = np.array([0.25, 0.5, 0.75])
# Conventions of the output.
MAX_TOP_CATEGORIES = 10
MAX_SUMMARY_CATEGORIES = 3
MIN_SUMMARY_SHARE = 0.05

# The profile of one attribute: for each output column of `profile`, one value per cluster in ascending order of id.
type Profile = dict[str, list[Any]]


class RowStatistics:
    """Accumulates the rows of a source by cluster. It builds its own vocabulary, so new categories are reported too."""

    def __init__(self, schema: FeatureSchema, k: int, max_values: int = MAX_QUARTILE_VALUES) -> None:
        """`max_values` limits the number of values that are kept for quartiles."""
        self.schema = schema
        self._value_counter = FrequentValueCounter(len(schema.categorical))
        self.vocabulary = self._value_counter.vocabulary
        self.moments = WideRangeCF.create_zeros(k, schema.n_dimensions, self.vocabulary.size)
        self._scalar_dimensions = np.flatnonzero(schema.expand_to_dimensions("width") == 1)
        values_per_row = len(self._scalar_dimensions) + 2  # With the cluster index and the sampler's rank.
        self._sampler = ReservoirSampler(max(max_values // values_per_row, MIN_QUARTILE_ROWS), seed=0, shuffled=False)
        self._row_count = 0

    @property
    def cf(self) -> CF:
        """The CF of each cluster. A dimension with extreme values has another unit than in the source."""
        return self.moments.to_common_unit()

    def add(self, rows: RowBatch, clusters: Int32Array) -> None:
        """Add `rows` to their `clusters` (n,), indices in ascending order of id. A negative index skips the row."""
        slots = self._value_counter.add_batch(rows)
        if self._value_counter.vocabulary != self.vocabulary:
            self.moments, self.vocabulary = self._align_slots(self), self._value_counter.vocabulary
        self.moments.absorb_rows(rows.numbers, slots, rows.row_weights, clusters)
        # The cluster index is sampled as the first numeric dimension.
        numbers = np.vstack([clusters, rows.numbers[self._scalar_dimensions]])
        self._sampler.add(RowBatch(numbers, rows.category_hashes[:0], rows.weights))
        self._row_count += len(rows)

    def merge(self, other: RowStatistics) -> None:
        """Add the rows of `other`, which was created with the same arguments."""
        self._value_counter.merge(other._value_counter)
        self.moments, self.vocabulary = self._align_slots(self), self._value_counter.vocabulary
        self.moments.merge(self._align_slots(other))
        self._sampler.merge(other._sampler)
        self._row_count += other._row_count

    def is_key(self, column: Column) -> bool:
        """Return whether most values of `column` are unique, so that it would appear to separate all clusters."""
        if column.role != "categorical" or self._row_count < FEW_ROWS:
            return False
        # Among all rows, since a sparse column of unique values separates no clusters.
        uniqueness = self._value_counter.singleton_counts / self._row_count
        return bool(detect_unique_columns(uniqueness, np.array(self._row_count))[self.schema.get_position(column)])

    def compute_quartiles(self) -> Float64Array:
        """Return the (k + 1, n_dimensions, 3) quartiles of each cluster and then of all clusters; 0 without values."""
        k = self.moments.cf.size
        quartiles = np.zeros((k + 1, self.schema.n_dimensions, len(QUARTILES)))
        if not self._row_count:
            return quartiles
        sample = self._sampler.get_sample()
        order, offsets = order_by_label(sample.numbers[0].astype(np.int32), k)
        row_ranges = [*(slice(start, stop) for start, stop in pairwise(offsets.tolist())), slice(None)]
        weights = None if sample.weights is None else sample.weights[order]

        def fill_dimensions(start: int, stop: int) -> None:
            values = np.empty(len(order))
            for index in range(start, stop):
                sample.numbers[1 + index].take(order, out=values, mode="clip")  # The default mode makes an extra copy.
                for cluster, rows in enumerate(row_ranges):
                    quartiles[cluster, self._scalar_dimensions[index]] = (
                        _compute_unweighted_quartiles(values[rows])
                        if weights is None
                        else compute_weighted_quantiles(values[rows], weights[rows], QUARTILES)
                    )

        run_in_parallel(fill_dimensions, len(self._scalar_dimensions), len(order))
        return quartiles

    def _align_slots(self, statistics: RowStatistics) -> WideRangeCF:
        """Return the moments of `statistics`, with their category counts in the slots of the latest vocabulary."""
        cf = statistics.moments.cf
        counts = statistics.vocabulary.map_counts(cf.counts, self._value_counter.vocabulary)
        return WideRangeCF(cf._replace(counts=counts), statistics.moments.magnitudes)


def _compute_unweighted_quartiles(values: Float64Array) -> list[float]:
    """Return quartiles as SQL's quantile_cont does. Sorts `values` in place, which is faster than `np.quantile`."""
    values.sort()
    last_index = int(values.searchsorted(np.nan)) - 1
    if last_index < 0:
        return [0.0] * len(QUARTILES)
    quartiles = []
    for share in QUARTILES.tolist():
        index, fraction = divmod(share * last_index, 1)
        lower, upper = values[int(index)], values[int(index) + (fraction > 0)]
        quartiles.append(lower + fraction * (upper - lower))
    return quartiles


class _Moments(NamedTuple):
    """The statistics of the k clusters, followed by those of all rows."""

    cf: CF  # For the weights and counts.
    mean: Float64Array  # (k + 1, n_dimensions)
    deviation: Float64Array  # (k + 1, n_dimensions)
    quartiles: Float64Array | None = None  # (k + 1, n_dimensions, 3); None without a source


def compute_model_profiles(model: Model) -> list[Profile]:
    """Return the profile of each attribute that `model` summarises."""
    # Use only the clusters' moments, as `compute_source_profiles` does, so that both give the same `importance`.
    statistics = ClusterStatistics.from_cf(
        list_attributes(model), model.clusters.take(model.id_order), model.scaler.median, model.scaler.asinh_scale
    )
    cf = CF.concatenate([statistics.cf, statistics.overall_cf])
    moments = _Moments(cf, cf.mean, np.sqrt(cf.variance))
    profiles = []
    for attribute in statistics.attributes:
        is_used = attribute.is_used_by(model)
        if is_used or attribute.categories != (RARE_CATEGORY,):  # A model stores no categories of a key column.
            profiles.append(_build_profile(attribute, is_used, statistics, moments))
    return profiles


def compute_source_profiles(model: Model, scanned: RowStatistics, featurizer: ObjectFeaturizer | None) -> list[Profile]:
    """Return the profile of each column of a source, except key columns.

    Args:
        model: The model that assigned the source's rows to clusters.
        scanned: The statistics of those rows.
        featurizer: The featurizer that produced those rows from objects, or None for a model of rows.
    """
    attributes = build_attributes(scanned.schema, scanned.vocabulary, featurizer)
    transform = _align_transform(model, attributes, scanned.schema.n_dimensions)
    median, asinh_scale = np.where(scanned.moments.is_rescaled, 0, transform)
    statistics = ClusterStatistics.from_cf(attributes, scanned.cf, median, asinh_scale)
    with_total = scanned.moments.append_total()
    moments = _Moments(with_total.cf, with_total.mean, with_total.deviation, scanned.compute_quartiles())
    used_names = {attribute.name for attribute in list_used_attributes(model)}
    totals = {attribute.source_name: attribute for attribute in attributes if attribute.column.statistic == "total"}
    profiles = []
    for attribute in attributes:
        is_used, statistic = attribute.name in used_names, attribute.column.statistic
        if not is_used and (scanned.is_key(attribute.column) or statistic == "total"):
            continue
        profile = _build_profile(attribute, is_used, statistics, moments)
        # The total of an object's column is the sum over its rows, not the sum of the objects' means.
        summed = totals.get(attribute.source_name, attribute) if statistic == "mean" else attribute
        if shares := _compute_shares_of_total(summed, statistics.cf):
            profile["share_of_total"] = shares
        profiles.append(profile)
    return profiles


def _align_transform(model: Model, attributes: list[Attribute], n_dimensions: int) -> tuple[Float64Array, Float64Array]:
    """Return the median and asinh scale of `model` in the dimensions of `attributes`; 0 where the model has none."""
    fitted_by_name = {fitted.name: fitted for fitted in list_attributes(model) if fitted.kind != "categorical"}
    median, asinh_scale = np.zeros((2, n_dimensions))
    for attribute in attributes:
        fitted = fitted_by_name.get(attribute.name)
        if fitted and fitted.column.width == attribute.column.width and attribute.kind != "categorical":
            median[attribute.span] = model.scaler.median[fitted.span]
            asinh_scale[attribute.span] = model.scaler.asinh_scale[fitted.span]
    return median, asinh_scale


def _compute_shares_of_total(attribute: Attribute, cf: CF) -> list[float]:
    """Return each cluster's share of the sum of `attribute`, or an empty list if that sum is meaningless or 0."""
    is_additive = attribute.kind == "scalar" and attribute.column.is_summable and not attribute.is_age
    if not is_additive or attribute.column.statistic in _NON_ADDITIVE_STATISTICS:
        return []
    sums = cf.mean[:, attribute.span.start] * cf.non_null_weight[:, attribute.span.start]
    shares: list[float] = (sums / sums.sum()).tolist() if abs(sums.sum()) > 1e-12 * np.abs(sums).sum() else []
    return shares


def _build_profile(attribute: Attribute, is_used: bool, statistics: ClusterStatistics, moments: _Moments) -> Profile:
    """Return the output columns that are specific to the kind of `attribute`, and those that all kinds have."""
    summarize = {"scalar": _summarize_scalar, "vector": _summarize_vector, "categorical": _summarize_categories}
    profile = summarize[attribute.kind](attribute, moments)
    overall = {name: values.pop() for name, values in profile.items()}
    sizes = statistics.cf.n.tolist()
    role = "categorical" if attribute.kind == "categorical" else "numeric"
    return profile | {
        "column_name": [attribute.name] * len(sizes),
        "role": [role if is_used else "ignored"] * len(sizes),
        "overall": [overall["summary"]] * len(sizes),
        "overall_mean": [overall.get("mean")] * len(sizes),
        "importance": _mask_empty(statistics.get_importance(attribute).round(6).tolist(), sizes),
        "missing_share": _mask_empty((1 - statistics.get_non_null_shares(attribute)).round(12).tolist(), sizes),
    }


def _mask_empty(values: list[Any], weights: list[float]) -> list[Any]:
    """Return `values` with None wherever `weights` is 0."""
    if all(weights):
        return values
    return [value if weight else None for value, weight in zip(values, weights, strict=True)]


def _summarize_scalar(attribute: Attribute, moments: _Moments) -> Profile:
    """Return the mean, standard deviation and quartiles as text and, unless they are temporal, as numbers."""
    formatter, dimension = attribute.formatter, attribute.span.start
    means = moments.mean[:, dimension].tolist()
    deviations = moments.deviation[:, dimension].tolist()
    overall_deviation = deviations[-1]
    mean_texts = [formatter.format_value(mean, overall_deviation) for mean in means]
    summaries = [
        f"mean {text} ± sd {formatter.format_difference(deviation)}" if deviation else text
        for text, deviation in zip(mean_texts, deviations, strict=True)
    ]
    numeric_columns = {"mean": means, "spread": deviations}
    if moments.quartiles is not None:
        quartiles = moments.quartiles[:, dimension]
        numeric_columns.update(zip(("q1", "median", "q3"), quartiles.T.tolist(), strict=True))
        for cluster, values in enumerate(quartiles.tolist()):
            if deviations[cluster]:
                q1, median, q3 = (formatter.format_value(value, overall_deviation) for value in values)
                summaries[cluster] += f", median {median}, quartiles {q1} and {q3}"
    # Without thousands separators SQL can cast a number. An encoder's text is kept as it is.
    typical = [
        formatter.format_encoded(np.array([mean])) or text.replace(",", "")
        for mean, text in zip(means, mean_texts, strict=True)
    ]
    profile: Profile = {"typical": typical, "summary": summaries}
    if not attribute.column.is_temporal:
        unit_size = attribute.column.unit_size
        profile |= {name: [value * unit_size for value in values] for name, values in numeric_columns.items()}
    weights = moments.cf.non_null_weight[:, dimension].tolist()
    return {name: _mask_empty(values, weights) for name, values in profile.items()}


def _summarize_vector(attribute: Attribute, moments: _Moments) -> Profile:
    """Return each cluster's radius, and the distance of its centre from the overall one, or the encoder's text."""
    means = moments.mean[:, attribute.span]
    distances = (np.hypot.reduce(means - means[-1], axis=1, initial=0) * attribute.column.unit_size).tolist()
    radii = (np.hypot.reduce(moments.deviation[:, attribute.span], axis=1) * attribute.column.unit_size).tolist()
    summaries = [
        f"radius {format_number(radius)}" + (f", {format_number(distance)} from the overall centre" if distance else "")
        for distance, radius in zip(distances, radii, strict=True)
    ]
    weights = attribute.get_non_null_weights(moments.cf).tolist()
    mean_texts = [attribute.formatter.format_encoded(mean) for mean in means]
    summaries = [text or summary for text, summary in zip(mean_texts, summaries, strict=True)]
    profile: Profile = {"typical": mean_texts, "summary": summaries, "spread": radii}
    return {name: _mask_empty(values, weights) for name, values in profile.items()}


def _summarize_categories(attribute: Attribute, moments: _Moments) -> Profile:
    """Return the most frequent categories. Each item of `top_categories` is (category, share, overall share)."""
    weights, categories = attribute.get_category_weights(moments.cf), attribute.categories
    totals = weights.sum(axis=1)
    all_shares = divide_or_zero(weights, totals[:, None])
    # Break ties alphabetically, so that the result does not depend on the row order.
    alphabetical = np.array(sorted(range(len(categories)), key=categories.__getitem__))
    rankings = alphabetical[(-all_shares[:, alphabetical]).argsort(kind="stable")[:, :MAX_TOP_CATEGORIES]]
    overall_shares, rare_index = all_shares[-1].tolist(), len(categories) - 1
    profile: Profile = {"typical": [], "summary": [], "top_categories": []}
    for shares, ranking in zip(all_shares.tolist(), rankings.tolist(), strict=True):
        present = [index for index in ranking if shares[index] > 0]
        known = [index for index in present if index != rare_index][:MAX_SUMMARY_CATEGORIES]
        texts = [
            f"{format_category(categories[index])} {format_percent(shares[index])}"
            for index in known
            if index == known[0] or shares[index] >= MIN_SUMMARY_SHARE
        ]
        if shares[rare_index] >= 0.5:
            texts.append(f"many rare values {format_percent(shares[rare_index])}")
        profile["typical"].append(categories[known[0]] if known else None)
        profile["summary"].append(", ".join(texts))
        profile["top_categories"].append([(categories[i], shares[i], overall_shares[i]) for i in present])
    return {name: _mask_empty(values, totals.tolist()) for name, values in profile.items()}
