"""Describe each cluster in one line of text that differs from the line of every other cluster.

A description is a list of phrases, one per attribute. No magnitude is "high" or "recent" in every domain, so a number
is only compared with the overall mean, and a frequency word depends on the share alone. The constants in this module
are empirical: they trade the length of a description against its detail.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.explain.attributes import AGE_STATISTICS, RARE_CATEGORY, Attribute
from mixclust_db.engine.explain.cluster_statistics import DEFAULT_DIGITS, ClusterStatistics
from mixclust_db.engine.explain.formatting import (
    BLANK_LABEL,
    CHECKBOX_LABELS,
    format_category,
    format_percent,
    get_frequency_word,
)
from mixclust_db.engine.model import Model
from mixclust_db.engine.schema import SECONDS_PER_DAY, ColumnReason
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, divide_or_zero

INITIAL_PHRASE_COUNT = 3
MAX_PHRASE_COUNT = 5  # After phrases are added to distinguish equal descriptions.
MIN_RELATIVE_SCORE = 0.3  # A phrase needs this fraction of the score of its cluster's best phrase.
MIN_ADDED_SEPARATION = 0.25  # An added phrase must separate the clusters with equal descriptions by this much.
LAPSED_GAPS = 2  # At a constant rate, only e⁻² = 14% of the gaps between events exceed twice their mean.

# The relevance of a mean, for the five ranges into which the thresholds divide its effect size.
_EFFECT_SIZE_THRESHOLDS = np.array([-1.6, -0.4, 0.4, 1.6])
_MEAN_RELEVANCE = np.array([1.1, 1.0, 0.5, 1.0, 1.1])
_MISLEADING_MEAN_RELEVANCE = 0.25  # Below MIN_RELATIVE_SCORE, so that an equally important attribute replaces it.
# By the level of the mean, from -2 to 2.
_COMPARISONS = ("far below average", "below average", "near average", "above average", "far above average")
_TIME_COMPARISONS = (
    "much earlier than average",
    "earlier than average",
    "near average",
    "later than average",
    "much later than average",
)
_SHARE_TOLERANCE = 1e-9  # The rounding error of a share, as in `format_percent`.
_NON_NULL_QUALIFIER = " where known"


class _Phrase(NamedTuple):
    """The text about one attribute of one cluster."""

    claim: str  # The words without supporting statistics, such as "spend above average".
    detail: str = ""  # The suffix with those statistics, such as " (mean 500)".


class _Description(NamedTuple):
    """The phrases that are selected for one cluster."""

    cluster: int
    phrases: dict[int, _Phrase]  # By attribute index, in the order of the text.

    @property
    def claims(self) -> frozenset[str]:
        return frozenset(phrase.claim for phrase in self.phrases.values())

    @property
    def text(self) -> str:
        return ", ".join(phrase.claim + phrase.detail for phrase in self.phrases.values())


def describe_clusters(model: Model) -> list[str]:
    """Return a distinct description for each cluster of `model`, in ascending order of cluster id."""
    statistics = ClusterStatistics.from_model(model)
    attributes = [a for a in statistics.attributes if a.is_used_by(model) and not a.is_derived]
    if model.k == 1 or not attributes:
        return [f"all {'objects' if model.options.object_id else 'rows'}, in one cluster"] * model.k
    # A duplicated column would give the same phrase twice.
    attributes = [attribute for attribute in attributes if not _is_duplicate(attribute, model)] or attributes
    # The value per order says more than the value per line.
    replaced = {(a.source_name, "mean") for a in attributes if a.column.statistic == "event_value"}
    attributes = [a for a in attributes if (a.source_name, a.column.statistic) not in replaced]
    event_dates = _find_event_dates(statistics)
    varying_columns = {attribute.source_name for attribute in attributes if attribute.column.statistic == "deviation"}
    builders = [
        _PhraseBuilder(
            attribute,
            statistics,
            is_event_date=attribute.source_name in event_dates,
            varies_within_objects=attribute.source_name in varying_columns,
        )
        for attribute in attributes
    ]
    descriptions = _select_phrases(builders, statistics, event_dates)
    _add_recency_phrases(descriptions, builders, event_dates, model)
    return _resolve_duplicates(descriptions, builders, statistics)


def _is_duplicate(attribute: Attribute, model: Model) -> bool:
    """Return whether the fit found that the column of `attribute` duplicates another column."""
    return ColumnReason.DUPLICATE_SHARING_WEIGHT.matches(model.scaler.reasons.get(attribute.column.name))


def _select_phrases(
    builders: Sequence[_PhraseBuilder], statistics: ClusterStatistics, event_dates: set[str]
) -> list[_Description]:
    """Return a description of each cluster from its highest-scoring phrases, at most one per topic."""
    attributes = [builder.attribute for builder in builders]
    scores = np.array([statistics.get_importance(builder.attribute) * builder.relevance for builder in builders]).T
    rankings = (-scores).argsort(kind="stable")[:, : 2 * INITIAL_PHRASE_COUNT]
    descriptions = []
    for cluster, (cluster_scores, ranking) in enumerate(zip(scores.tolist(), rankings.tolist(), strict=True)):
        long_histories = event_dates and event_dates - _find_short_histories(attributes, statistics, cluster)
        index_by_topic: dict[Hashable, int] = {}
        for index in ranking:
            if cluster_scores[index] >= MIN_RELATIVE_SCORE * cluster_scores[ranking[0]]:
                index_by_topic.setdefault(_get_topic(attributes[index], long_histories), index)
        selected = list(index_by_topic.values())[:INITIAL_PHRASE_COUNT]
        descriptions.append(_Description(cluster, {index: builders[index].build_phrase(cluster) for index in selected}))
    return descriptions


def _add_recency_phrases(
    descriptions: list[_Description], builders: Sequence[_PhraseBuilder], event_dates: set[str], model: Model
) -> None:
    """Add the time since the last event to the description of each cluster in which most objects have lapsed."""
    events = model.featurizer.events if model.featurizer else None
    date_name = events.date_name if events else min(event_dates, default=None)
    for index, builder in enumerate(builders):
        if builder.attribute.column.statistic == "newest" and builder.attribute.source_name == date_name:
            for cluster in _find_lapsed_clusters(model, builder.attribute):
                descriptions[cluster].phrases.setdefault(index, builder.build_phrase(cluster))


def _find_lapsed_clusters(model: Model, recency: Attribute) -> list[int]:
    """Return the clusters in which most objects are inactive for LAPSED_GAPS mean gaps, or for half of the history."""
    summary, oldest = model.summary, model.require_featurizer().slices[recency.source_name]["oldest"].start
    max_days = summary.quantiles[oldest, -2] / 2  # The last quantile could be a mistyped date.
    for column in model.schema.numeric:
        if column.statistic == "event_gap" and (gap := summary.overall.mean[0, model.schema.get_slice(column).start]):
            max_days = min(max_days, LAPSED_GAPS * gap / SECONDS_PER_DAY)
    is_lapsed = model.clusters.mean[:, recency.span.start] > max_days
    if model.options.method_spec.clusters_leaf_entries:
        votes = summary.leaves.n * np.where(summary.leaves.mean[:, recency.span.start] > max_days, 1, -1)
        is_labelled = model.leaf_clusters >= 0
        is_lapsed = np.bincount(model.leaf_clusters[is_labelled], votes[is_labelled], model.k) > 0
    clusters: list[int] = np.flatnonzero(is_lapsed[model.id_order]).tolist()
    return clusters


def _resolve_duplicates(
    descriptions: list[_Description], builders: Sequence[_PhraseBuilder], statistics: ClusterStatistics
) -> list[str]:
    """Modify `descriptions` until all differ, and return their texts."""
    # 1. Add phrases to descriptions that make the same claims.
    for _ in range(MAX_PHRASE_COUNT - INITIAL_PHRASE_COUNT):
        for duplicates in _group_duplicates(descriptions, lambda description: description.claims):
            _add_distinguishing_phrase(duplicates, builders, statistics)
    # 2. Show more digits in descriptions whose statistics are equal too.
    for digits in (4, 6):
        for duplicates in _group_duplicates(descriptions, lambda description: frozenset(description.phrases.values())):
            for cluster, phrases in duplicates:
                phrases.update({index: builders[index].build_phrase(cluster, digits) for index in phrases})
    # 3. Number the remaining duplicates by descending cluster size.
    texts = [description.text for description in descriptions]
    for duplicates in _group_duplicates(descriptions, lambda description: description.text):
        duplicates.sort(key=lambda description: -statistics.cf.n[description.cluster])
        for rank, description in enumerate(duplicates, 1):
            texts[description.cluster] += f" (group {rank} of {len(duplicates)} like this)"
    return texts


def _group_duplicates(
    descriptions: list[_Description], key: Callable[[_Description], Hashable]
) -> list[list[_Description]]:
    """Return each group of two or more `descriptions` that have the same `key`."""
    groups = defaultdict(list)
    for description in descriptions:
        groups[key(description)].append(description)
    return [group for group in groups.values() if len(group) > 1]


def _add_distinguishing_phrase(
    duplicates: list[_Description], builders: Sequence[_PhraseBuilder], statistics: ClusterStatistics
) -> None:
    """Add to all `duplicates` the unused attribute that best separates their clusters, if it does so well enough."""
    clusters = np.array([description.cluster for description in duplicates])
    candidates = [index for index in range(len(builders)) if index not in duplicates[0].phrases]
    separations = statistics.compute_separations(clusters, np.roll(clusters, 1)).mean(axis=0)
    scores = [separations[statistics.get_attribute_index(builders[index].attribute)] for index in candidates]
    if max(scores, default=0) >= MIN_ADDED_SEPARATION:
        best = candidates[int(np.argmax(scores))]
        for description in duplicates:
            description.phrases[best] = builders[best].build_phrase(description.cluster)


def _find_event_dates(statistics: ClusterStatistics) -> set[str]:
    """Return the names of the date columns that vary within objects, such as an order date but not a birth date."""
    mean_ages = {
        (attribute.source_name, attribute.column.statistic): statistics.overall_cf.mean[0, attribute.span]
        for attribute in statistics.attributes
        if attribute.is_age
    }
    return {name for name, _ in mean_ages if mean_ages[name, "oldest"] > mean_ages[name, "newest"]}


def _find_short_histories(attributes: Sequence[Attribute], statistics: ClusterStatistics, cluster: int) -> set[str]:
    """Return the names of the date columns whose first and last dates are nearly equal in `cluster`."""
    dimensions = {
        (attribute.source_name, attribute.column.statistic): attribute.span.start
        for attribute in attributes
        if attribute.is_age
    }
    mean, deviation = statistics.cf.mean[cluster], statistics.overall_deviation
    return {
        name
        for (name, statistic), dimension in dimensions.items()
        if statistic == "oldest" and (name, "newest") in dimensions
        if mean[dimension] - mean[dimensions[name, "newest"]] < deviation[dimension] / 4
    }


def _get_topic(attribute: Attribute, long_histories: set[str]) -> Hashable:
    """Return a key that is equal for redundant attributes, such as the mean and the deviation of one column."""
    is_independent = attribute.column.statistic in ("total", "events") or attribute.source_name in long_histories
    return ("feature", attribute.column.name) if is_independent else ("source column", attribute.source_name)


class _PhraseBuilder:
    """Builds the phrases of one attribute.

    Attributes:
        relevance: (k,) a factor on the attribute's importance. It is low where the phrase is uninformative, as
            "near average" is.
    """

    def __init__(
        self, attribute: Attribute, statistics: ClusterStatistics, *, is_event_date: bool, varies_within_objects: bool
    ) -> None:
        self.attribute = attribute
        self._statistics = statistics
        self._is_event_date = is_event_date
        self._varies_within_objects = varies_within_objects
        self._non_null_shares: list[float] = statistics.get_non_null_shares(attribute).tolist()
        # A cluster is described as "missing" only if other clusters have clearly more values.
        self._min_non_null_share = min(0.5, max(self._non_null_shares) - 0.25)
        self.relevance = self._compute_relevance()

    def build_phrase(self, cluster: int, digits: int = DEFAULT_DIGITS) -> _Phrase:
        """Return the phrase for `cluster`, with `digits` significant digits in a mean."""
        non_null_share, label = self._non_null_shares[cluster], self.attribute.label
        if not non_null_share or non_null_share < self._min_non_null_share:
            if self.attribute.column.statistic == "deviation":
                return _Phrase(f"mostly at most one {label}")
            if self.attribute.column.statistic == "event_gap":
                return _Phrase(f"mostly at most one {self.attribute.event_noun}")
            absence = "unanswered" if label.endswith("?") else "missing"
            return _Phrase(f"{label} {'mostly ' if non_null_share else ''}{absence}")
        if text := self._describe_with_encoder(cluster):
            return _Phrase(text)
        match self.attribute.kind:
            case "scalar":
                return self._describe_scalar(cluster, digits)
            case "categorical":
                return self._describe_categories(cluster)
            case "vector":
                return self._describe_vector(cluster)

    def _compute_relevance(self) -> Float64Array:
        attribute, statistics = self.attribute, self._statistics
        relevance: Float64Array = np.ones(statistics.cf.size)
        if attribute.kind == "scalar":
            ranges = _EFFECT_SIZE_THRESHOLDS.searchsorted(statistics.get_effect_sizes(attribute))
            # Extreme values can put the mean on one side of the overall mean, and most of the cluster on the other.
            dimension = attribute.span.start
            differences = statistics.cf.mean[:, dimension] - statistics.overall_cf.mean[0, dimension]
            relevance = np.where((ranges - 2) * differences < 0, _MISLEADING_MEAN_RELEVANCE, _MEAN_RELEVANCE[ranges])
        elif attribute.kind == "categorical":
            # A phrase names one or two categories, so it needs one that is much more or less frequent than elsewhere.
            lifts = statistics.get_category_shares(attribute) - self._shares_in_other_clusters
            relevance = np.minimum(0.35 + 1.5 * np.maximum(lifts.max(axis=1), -0.5 * lifts.min(axis=1)), 1.0)
        if attribute.column.statistic in ("deviation", "event_gap"):
            # An object of one row has neither, which the phrase for the row count states more clearly.
            relevance *= 0.5 * statistics.get_non_null_shares(attribute)
        if attribute.column.statistic in ("event_rows", "return_share"):  # They hardly affect the labels.
            relevance *= 0.5
        return relevance

    @cached_property
    def _shares_in_other_clusters(self) -> Float64Array:
        """(k, n_categories) the share of each category in the union of all other clusters."""
        weights = self.attribute.get_category_weights(self._statistics.cf)
        other_weights = weights.sum(axis=0) - weights
        return divide_or_zero(other_weights, other_weights.sum(axis=1, keepdims=True))

    @cached_property
    def _mean_levels(self) -> Int64Array:
        return self._statistics.compute_mean_levels(self.attribute)

    def _describe_with_encoder(self, cluster: int) -> str | None:
        """Return the phrase of a numeric column's encoder, or None if it has none."""
        attribute, statistics = self.attribute, self._statistics
        if attribute.kind == "categorical":
            return None
        mean, overall_mean = statistics.cf.mean[cluster, attribute.span], statistics.overall_cf.mean[0, attribute.span]
        return attribute.formatter.describe_mean(attribute.short_name or attribute.name, mean, overall_mean)

    def _describe_scalar(self, cluster: int, digits: int) -> _Phrase:
        """State the value if it is constant in `cluster`, or else compare the mean with the overall mean."""
        attribute, statistics, dimension = self.attribute, self._statistics, self.attribute.span.start
        subject, statistic, scale = attribute.title, attribute.column.statistic, attribute.scale
        if statistics.cf.deviation_sq[cluster, dimension] == 0 and attribute.is_number and not statistic:
            deviation = statistics.overall_deviation.item(dimension)
            value = attribute.formatter.format_value(statistics.cf.mean[cluster, dimension], deviation, digits=6)
            qualifier = _NON_NULL_QUALIFIER if self._non_null_shares[cluster] < 1 - _SHARE_TOLERANCE else ""
            return _Phrase(f"{subject} is {value}{qualifier}")
        if statistic in AGE_STATISTICS and not self._is_event_date:
            subject = f"time since {attribute.label}"
        elif statistic == "mean" and self._varies_within_objects and scale == "number":
            subject += f" per {attribute.row_noun}"
        comparisons = _TIME_COMPARISONS if scale in ("date", "timestamp", "time") else _COMPARISONS
        caveat = ", skewed by extreme values" if statistics.is_mean_skewed(attribute, cluster) else ""
        return _Phrase(
            claim=f"{subject} {comparisons[self._mean_levels[cluster] + 2]}",
            detail=f" (mean {statistics.format_mean(attribute, cluster, digits)}{caveat})",
        )

    def _describe_categories(self, cluster: int) -> _Phrase:
        """State how frequent the one or two most characteristic categories of `cluster` are."""
        shares = self._statistics.get_category_shares(self.attribute)[cluster].tolist()
        other_shares = self._shares_in_other_clusters[cluster].tolist()
        categories, label = self.attribute.categories, self.attribute.label
        checked = _find_checked_category(categories)
        selected = _select_categories(shares, other_shares) if checked is None else [checked]
        names = _join_categories([categories[index] for index in selected])
        if checked is not None and names.lower() == "x":
            names = CHECKBOX_LABELS[1]
        share, lift = sum(shares[index] for index in selected), shares[selected[0]] - other_shares[selected[0]]
        word = get_frequency_word(share)
        claim = f"{label} {word} {names}"
        if word == "rarely" and lift > _SHARE_TOLERANCE:
            claim = f"{label} {names} more often than average"
        elif word in ("often", "mostly") and checked is not None and lift < -_SHARE_TOLERANCE:
            claim = f"{label} {names} less often than average"
        # `share` is among the non-null values, as in `profile`. The text states that if it changes the percentage.
        share_of_rows = share * self._non_null_shares[cluster]
        qualifier = _NON_NULL_QUALIFIER if format_percent(share_of_rows) != format_percent(share) else ""
        return _Phrase(claim, qualifier if word in ("always", "never") else f" ({format_percent(share)}{qualifier})")

    def _describe_vector(self, cluster: int) -> _Phrase:
        """Name, by their 1-based index, the two elements whose means differ most from the overall means."""
        span = self.attribute.span
        differences = self._statistics.cf.mean[cluster, span] - self._statistics.overall_cf.mean[0, span]
        claims = (
            f"{self.attribute.name}[{index + 1}] {_COMPARISONS[2 + int(np.sign(differences[index]))]}"
            for index in np.argsort(-np.abs(differences), kind="stable")[:2].tolist()
        )
        return _Phrase(" and ".join(claims))


def _find_checked_category(categories: Sequence[str]) -> int | None:
    """Return the index of the value of a checkbox, which says more than its absence, or None for another column."""
    known = [*map(str, categories[:-1])]
    checked = [index for index, name in enumerate(known) if name not in (BLANK_LABEL, CHECKBOX_LABELS[0])]
    return checked[0] if len(known) == 2 and len(checked) == 1 else None


def _join_categories(categories: Sequence[str]) -> str:
    """Return `categories` joined by "or", in quotes if one of them could be read as several."""
    texts = [format_category("a rare value" if name == RARE_CATEGORY else name) for name in categories]
    is_ambiguous = any(", " in text or (" or " in text and len(texts) > 1) for text in texts)
    return " or ".join(f'"{text}"' if is_ambiguous else text for text in texts)


def _select_categories(shares: list[float], other_shares: list[float]) -> list[int]:
    """Return the indices of one or two categories to name, given their shares in a cluster and outside it."""
    lifts = [share - other_share for share, other_share in zip(shares, other_shares, strict=True)]
    most_frequent, most_enriched = shares.index(max(shares)), lifts.index(max(lifts))
    most_depleted = lifts.index(min(lifts))
    if shares[most_frequent] >= 0.6 and lifts[most_frequent] >= lifts[most_enriched] / 2:
        return [most_frequent]
    top_three = sorted(range(len(shares)), key=shares.__getitem__, reverse=True)[:3]
    enriched = [index for index in top_three if lifts[index] > 0 and shares[index] >= 0.15]
    if len(enriched) > 1 and shares[enriched[0]] + shares[enriched[1]] >= 0.6:
        return enriched[:2]
    is_nearly_absent = shares[most_depleted] < min(0.1, other_shares[most_depleted] / 3)
    if is_nearly_absent and -lifts[most_depleted] > 1.5 * lifts[most_enriched]:
        return [most_depleted]
    return [most_enriched]
