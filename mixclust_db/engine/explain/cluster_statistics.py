"""Compare the clusters of a model, attribute by attribute.

Descriptions, profiles, reasons and the report take their statistics and comparisons from here, so that they agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.explain.attributes import Attribute, list_attributes
from mixclust_db.engine.model import Model
from mixclust_db.engine.preprocessing.scaler import apply_asinh_to_cf
from mixclust_db.engine.schema import SECONDS_PER_DAY
from mixclust_db.engine.utils.arrays import (
    BoolArray,
    Float64Array,
    Int64Array,
    compute_offsets,
    divide_or_zero,
    sum_runs,
)

MAX_COMPARED_CLUSTERS = 32  # Importance compares a cluster with this many of the largest, so its cost is linear in k.
# A floor on a cluster's standard deviation, as a fraction of the overall one (empirical). Without it, two constant
# clusters would be fully separated however close their values are.
MIN_DEVIATION_RATIO = 0.05
MAX_BLOCK_VALUES = 2**18  # Limits each temporary array of the pairwise comparison to about 2 MB.

DEFAULT_DIGITS = 3  # The significant digits of `profile`.
# The next three are conventions of wording, which the user docs state.
MAX_NEAR_DEVIATIONS = 0.25  # In within-cluster standard deviations; Cohen calls an effect of 0.2 small.
MAX_NEAR_RELATIVE_DIFFERENCE = 0.1  # As a fraction of the overall mean.
MIN_FAR_DEVIATIONS = 1.4  # In overall standard deviations. Two equal, separate clusters lie at 1, which is not far.
THRESHOLD_TOLERANCE = 0.25  # The fraction by which a threshold may move so as not to separate two similar means.
MIN_SKEW_SHIFT = 1.0  # On the asinh scale, where 1 is a factor of e in the tail.
MIN_DATE_ONLY_DEVIATION_SECONDS = 30 * SECONDS_PER_DAY  # Over months, the time of day of a mean is noise.


class _Coordinates(NamedTuple):
    """The dimensions and categories of all attributes, concatenated."""

    offsets: Int64Array  # (n_attributes + 1,) the first coordinate of each attribute
    is_share: BoolArray  # (n_coordinates,) True for a category
    values: Float64Array  # (k, n_coordinates) a transformed mean, or a category's share
    deviations: Float64Array  # (k, n_coordinates) the standard deviation; not used for a category


@dataclass(frozen=True)
class ClusterStatistics:
    """The statistics of k clusters. A `cluster` argument is an index in ascending order of cluster id."""

    attributes: Sequence[Attribute]
    cf: CF  # In the source's units.
    transformed_cf: CF  # Centred, with heavy tails asinh-transformed so that extreme values dominate no comparison.
    median: Float64Array  # (n_dimensions,) the centre of that transform
    asinh_scale: Float64Array  # (n_dimensions,) its scale, or 0 for a dimension that is only centred

    @staticmethod
    def from_model(model: Model) -> ClusterStatistics:
        """Return the statistics of the clusters that `model` stores."""
        attributes, cf = list_attributes(model), model.clusters.take(model.id_order)
        median, asinh_scale = model.scaler.median, model.scaler.asinh_scale
        if not model.options.method_spec.clusters_leaf_entries or not asinh_scale.any():
            return ClusterStatistics.from_cf(attributes, cf, median, asinh_scale)
        # Transforming a CF assumes a distribution for its rows. The error is smaller for leaf entries than clusters.
        leaves = apply_asinh_to_cf(model.summary.leaves, median, asinh_scale)
        transformed_cf = leaves.sum_by_group(model.leaf_clusters, model.k).take(model.id_order)
        return ClusterStatistics(attributes, cf, transformed_cf, median, asinh_scale)

    @staticmethod
    def from_cf(
        attributes: Sequence[Attribute], cf: CF, median: Float64Array, asinh_scale: Float64Array
    ) -> ClusterStatistics:
        """Return the statistics of the clusters `cf`, whose transformed moments are estimated from `cf` itself."""
        return ClusterStatistics(attributes, cf, apply_asinh_to_cf(cf, median, asinh_scale), median, asinh_scale)

    @cached_property
    def pooled(self) -> ClusterStatistics:
        """The statistics of a single cluster that holds all rows."""
        return replace(self, cf=self.overall_cf, transformed_cf=self._transformed_overall_cf)

    @cached_property
    def overall_cf(self) -> CF:
        """The sum of all clusters."""
        return self.cf.sum_all()

    @cached_property
    def overall_deviation(self) -> Float64Array:
        """(n_dimensions,) the standard deviation over all clusters, in the source's units."""
        deviation: Float64Array = np.sqrt(self.overall_cf.variance[0])
        return deviation

    def get_attribute_index(self, attribute: Attribute) -> int:
        """Return the index of `attribute` in `attributes`."""
        return self._index_by_column_name[attribute.column.name]

    def get_non_null_shares(self, attribute: Attribute) -> Float64Array:
        """Return the (k,) share of each cluster's rows that have a value."""
        shares: Float64Array = self._non_null_shares[self.get_attribute_index(attribute)]
        return shares

    def get_category_shares(self, attribute: Attribute) -> Float64Array:
        """Return the (k, n_categories) share of each category among the non-null values of each cluster."""
        index, offsets = self.get_attribute_index(attribute), self._coordinates.offsets
        return self._coordinates.values[:, offsets[index] : offsets[index + 1]]

    def find_top_category(self, attribute: Attribute, cluster: int) -> tuple[str, float] | None:
        """Return the most frequent known category of `cluster` and its share, or None if it has none.

        Ties are broken alphabetically, as in `profile`.
        """
        shares = self.get_category_shares(attribute)[cluster, :-1]  # The last slot pools the rare categories.
        if not shares.any():
            return None
        top_share = float(shares.max())
        return min(attribute.categories[index] for index in np.flatnonzero(shares == top_share)), top_share

    def get_importance(self, attribute: Attribute) -> Float64Array:
        """Return each cluster's (k,) mean separation from the other clusters, weighted by their sizes.

        A comparison with the union of all other clusters would miss a cluster that lies between two others.
        """
        return self._importance[:, self.get_attribute_index(attribute)]

    def get_effect_sizes(self, attribute: Attribute) -> Float64Array:
        """Return each cluster's (k,) transformed mean minus that of all other rows, in overall standard deviations."""
        return self._effect_sizes[:, attribute.span.start]

    def compute_separations(self, first: Int64Array, second: Int64Array) -> Float64Array:
        """Return the total variation distance, from 0 to 1, between pairs of clusters in each attribute.

        `first` and `second` are cluster indices that broadcast together. The result has one more axis, of length
        n_attributes. Two normal distributions d deviations apart have the distance 2Φ(d/2) - 1 ≈ tanh(0.4 d).
        """
        offsets, is_share, values, deviations = self._coordinates
        differences = np.abs(values[first] - values[second])
        standardized = divide_or_zero(differences, (deviations[first] + deviations[second]) / 2)
        sums = sum_runs(np.where(is_share, differences, standardized**2), offsets)
        non_null_distances = np.where(is_share[offsets[:-1]], sums / 2, np.tanh(0.4 * np.sqrt(sums)))
        # NULL counts as one more value.
        first_share, second_share = self._non_null_shares.T[first], self._non_null_shares.T[second]
        separations: Float64Array = (
            np.abs(first_share - second_share) + np.minimum(first_share, second_share) * non_null_distances
        )
        return separations

    def format_mean(self, attribute: Attribute, cluster: int, digits: int = DEFAULT_DIGITS) -> str:
        """Return the mean of a scalar `attribute` in `cluster`, rounded to `digits` as `profile` rounds it.

        An age has no "ago", and a timestamp that varies over months has no time of day unless `digits` is raised.
        """
        dimension = attribute.span.start
        deviation = self.overall_deviation.item(dimension)
        text = attribute.formatter.format_value(self.cf.mean.item(cluster, dimension), deviation, digits)
        if attribute.scale == "timestamp" and deviation > MIN_DATE_ONLY_DEVIATION_SECONDS and digits == DEFAULT_DIGITS:
            return text.partition(" ")[0]
        return text.removesuffix(" ago")

    def format_vector_mean(self, attribute: Attribute, cluster: int) -> str | None:
        """Return the mean of a vector `attribute` in `cluster` as its encoder formats it, or None if it does not."""
        return attribute.formatter.format_encoded(self.cf.mean[cluster, attribute.span])

    def compute_mean_levels(self, attribute: Attribute) -> Int64Array:
        """Return (k,) levels from -2 (far below the overall mean) through 0 (near it) to 2 (far above it).

        The level is one non-decreasing function of the mean for all clusters, and means with the same text have the
        same level. A cluster with no value has level 0.
        """
        has_value = self.cf.non_null_weight[:, attribute.span.start] > 0
        raw_levels = self._classify_means(attribute, self.cf.mean[has_value, attribute.span.start])

        # Among means with the same text, the one nearest to the overall mean determines the level.
        level_by_text = {self.pooled.format_mean(attribute, 0): 0}
        levels = np.zeros(len(has_value), np.int64)
        order = np.abs(raw_levels).argsort(kind="stable")
        for cluster, level in zip(np.flatnonzero(has_value)[order].tolist(), raw_levels[order].tolist(), strict=True):
            levels[cluster] = level_by_text.setdefault(self.format_mean(attribute, cluster), level)
        return levels

    def is_mean_skewed(self, attribute: Attribute, cluster: int) -> bool:
        """Return whether extreme values move the mean of `attribute` far from most values of `cluster`."""
        dimension = attribute.span.start
        if not (self.asinh_scale[dimension] and self.transformed_cf.non_null_weight[cluster, dimension]):
            return False
        mean = self.cf.mean[cluster, attribute.span]
        shift = self._transform_values(mean, dimension)[0] - self.transformed_cf.mean[cluster, dimension]
        return bool(
            abs(shift) > MIN_SKEW_SHIFT
            and self.cf.variance[cluster, dimension] > (mean[0] - self.median[dimension]) ** 2
        )

    def _classify_means(self, attribute: Attribute, means: Float64Array) -> Int64Array:
        """Return the level of each of `means`, by its distance from the overall mean of `attribute`."""
        dimension, transformed = attribute.span.start, self.transformed_cf
        overall_mean = self.overall_cf.mean[0, dimension]
        distances = np.abs(
            self._transform_values(means, dimension) - self._transform_values(np.array([overall_mean]), dimension)
        )
        overall_deviation = np.sqrt(self._transformed_overall_variance[dimension])
        within_variances = divide_or_zero(transformed.deviation_sq.sum(axis=0), transformed.non_null_weight.sum(axis=0))
        within_deviation = max(np.sqrt(within_variances[dimension]), MIN_DEVIATION_RATIO * overall_deviation)

        # Both kinds of score are scaled so that the threshold is about 1.
        near_scores = divide_or_zero(distances, MAX_NEAR_DEVIATIONS * within_deviation)
        if (means >= 0).all() or (means <= 0).all():  # A relative difference is meaningless in a column centred on 0.
            max_difference = MAX_NEAR_RELATIVE_DIFFERENCE * np.abs(overall_mean)
            near_scores = np.maximum(near_scores, divide_or_zero(np.abs(means - overall_mean), max_difference))
        far_scores = divide_or_zero(distances, MIN_FAR_DEVIATIONS * overall_deviation)

        levels = np.zeros(len(means), np.int64)
        for sign in (-1, 1):
            side = np.sign(means - overall_mean) == sign
            is_different = near_scores[side] > _select_threshold(near_scores[side])
            is_far = far_scores[side] > _select_threshold(far_scores[side])
            levels[side] = sign * is_different * (1 + is_far)
        return levels

    def _transform_values(self, values: Float64Array, dimension: int) -> Float64Array:
        """Return `values` of `dimension` on the scale of `transformed_cf`."""
        centred: Float64Array = values - self.median[dimension]
        asinh_scale = self.asinh_scale.item(dimension)
        return np.arcsinh(centred / asinh_scale) if asinh_scale else centred

    # The remaining properties cover all attributes at once, which is much faster than one attribute at a time.

    @cached_property
    def _index_by_column_name(self) -> dict[str, int]:
        return {attribute.column.name: index for index, attribute in enumerate(self.attributes)}

    @cached_property
    def _transformed_overall_cf(self) -> CF:
        return self.transformed_cf.sum_all()

    @cached_property
    def _transformed_overall_variance(self) -> Float64Array:
        variance: Float64Array = self._transformed_overall_cf.variance[0]
        return variance

    @cached_property
    def _non_null_shares(self) -> Float64Array:
        """(n_attributes, k)"""
        weights = np.array([attribute.get_non_null_weights(self.cf) for attribute in self.attributes])
        return np.minimum(divide_or_zero(weights, self.cf.n), 1.0)

    @cached_property
    def _coordinates(self) -> _Coordinates:
        widths = [attribute.span.stop - attribute.span.start for attribute in self.attributes]
        offsets = compute_offsets(widths)
        is_share = np.array([attribute.kind == "categorical" for attribute in self.attributes]).repeat(widths)
        variance_floor = MIN_DEVIATION_RATIO**2 * self._transformed_overall_variance
        deviations = np.sqrt(self.transformed_cf.variance + variance_floor)
        value_blocks, deviation_blocks = [], []
        for attribute in self.attributes:
            if attribute.kind == "categorical":
                value_blocks.append(attribute.get_category_weights(self.cf))
                deviation_blocks.append(value_blocks[-1])  # Only its shape matters.
            else:
                value_blocks.append(self.transformed_cf.mean[:, attribute.span])
                deviation_blocks.append(deviations[:, attribute.span])
        values = np.concatenate(value_blocks, axis=1)
        totals = np.where(is_share, sum_runs(values, offsets).repeat(widths, axis=1), 1.0)
        return _Coordinates(offsets, is_share, divide_or_zero(values, totals), np.concatenate(deviation_blocks, axis=1))

    @cached_property
    def _importance(self) -> Float64Array:
        """(k, n_attributes)"""
        sizes, clusters = self.cf.n, np.arange(self.cf.size)[:, None]
        compared = (-sizes).argsort(kind="stable")[:MAX_COMPARED_CLUSTERS]
        other_sizes = sizes[compared] * (compared != clusters)
        weights = divide_or_zero(other_sizes, other_sizes.sum(axis=1, keepdims=True) * (sizes > 0)[:, None])
        block_size = 1 + MAX_BLOCK_VALUES // (len(compared) * len(self._coordinates.is_share))
        blocks = []
        for start in range(0, len(sizes), block_size):
            block = slice(start, start + block_size)
            blocks.append((self.compute_separations(clusters[block], compared) * weights[block, :, None]).sum(axis=1))
        return np.concatenate(blocks)

    @cached_property
    def _effect_sizes(self) -> Float64Array:
        """(k, n_dimensions)"""
        weights, overall = self.transformed_cf.non_null_weight, self._transformed_overall_cf
        # mean - mean of the other rows = (mean - overall mean) / share of the other rows
        other_shares = 1 - divide_or_zero(weights, overall.non_null_weight)
        differences = (self.transformed_cf.mean - overall.mean) * (weights > 0)
        return divide_or_zero(differences, other_shares * np.sqrt(self._transformed_overall_variance))


def _select_threshold(scores: Float64Array) -> float:
    """Return the middle of the widest interval within THRESHOLD_TOLERANCE of 1 that holds none of `scores`."""
    bounds = (1 - THRESHOLD_TOLERANCE, 1 + THRESHOLD_TOLERANCE)
    points = sorted([*bounds, *(score for score in scores.tolist() if bounds[0] < score < bounds[1])])
    return sum(max(pairwise(points), key=lambda interval: interval[1] - interval[0])) / 2
