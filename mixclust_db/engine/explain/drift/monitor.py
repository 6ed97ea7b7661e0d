"""Compare a source with the rows of a fit: the cluster shares, and each attribute that the model uses."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.reservoir import ReservoirSampler
from mixclust_db.engine.explain.attributes import AGE_STATISTICS, Attribute, list_used_attributes
from mixclust_db.engine.explain.drift.aging import Aging, estimate_aging
from mixclust_db.engine.explain.drift.distributions import FitDistribution, SourceDistribution
from mixclust_db.engine.explain.drift.numeric import NEW_VALUE_P_VALUE, NumericComparator, format_share_change
from mixclust_db.engine.explain.drift.psi import PsiResult, compute_excess_psi, compute_psi
from mixclust_db.engine.explain.formatting import (
    format_category,
    format_number,
    format_percent,
)
from mixclust_db.engine.model import Model
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer
from mixclust_db.engine.utils.arrays import Float64Array, Int32Array, Int64Array, divide_or_zero

CLUSTER_SHARES = "(cluster shares)"  # The `column_name` of the finding about the clusters.
MIN_BIN_SHARE = 0.02  # Smaller categories are pooled, because each bin adds sampling noise to the PSI (empirical).
MAX_GOOD_TURING_COUNT = 5  # Higher counts need no correction, as is customary.
# Numeric columns are compared on a uniform sample of the source. The sampling error of the PSI is about 9 / rows.
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 2_000, 100_000
MAX_SAMPLE_VALUES = 2**23  # 64 MB, over all partitions.


class Finding(NamedTuple):
    """One row of the result of `drift`. The field names are its column names."""

    column_name: str
    psi: float | None
    status: str | None
    detail: str


class DriftMonitor:
    """Accumulates the rows of a source, and compares them with one model."""

    def __init__(self, model: Model, partition_count: int = 1) -> None:
        """`partition_count` is the number of models that share the memory for samples."""
        self.model = model
        self._attributes = [attribute for attribute in list_used_attributes(model) if not attribute.is_derived]
        self._source_cf = CF.create_zeros(1, model.schema.n_dimensions, model.summary.vocabulary.size)
        self._label_weights = np.zeros(model.k + 1)  # Of the unlabelled rows, and then of each label.
        self._weight_sq_sum = 0.0
        self._sampler = ReservoirSampler(compute_sample_size(model, partition_count), seed=0, shuffled=False)

    def add(self, rows: RowBatch, labels: Int32Array) -> None:
        """Add `rows`, to which the model has assigned `labels` (n,)."""
        weights = rows.row_weights
        self._weight_sq_sum += float(weights @ weights)
        self._label_weights += np.bincount(labels + 1, weights, len(self._label_weights))
        slots = self.model.summary.vocabulary.lookup_slots(rows.category_hashes)
        self._source_cf.absorb_rows(rows.numbers, slots, weights, np.zeros(len(rows), np.int32))
        self._sampler.add(RowBatch(rows.numbers, rows.category_hashes[:0], rows.weights))

    def merge(self, other: DriftMonitor) -> None:
        """Add the rows of `other`, which was created with the same arguments."""
        self._weight_sq_sum += other._weight_sq_sum
        self._label_weights += other._label_weights
        self._source_cf = CF.concatenate([self._source_cf, other._source_cf]).sum_all()
        self._sampler.merge(other._sampler)

    def compute_findings(self, featurizer: ObjectFeaturizer | None = None) -> list[Finding]:
        """Return the finding for the cluster shares, followed by one for each attribute.

        For a model of objects, `featurizer` holds the reference dates of the source.
        """
        if not self._label_weights.sum():
            names = (CLUSTER_SHARES, *(attribute.name for attribute in self._attributes))
            return [Finding(name, None, None, "the source has no rows to compare") for name in names]
        sample = self._sampler.get_sample()
        agings = self._estimate_aging(sample, featurizer) if featurizer else {}
        findings = [self._compare_cluster_shares(sample, agings)]
        for attribute in self._attributes:
            if attribute.kind == "categorical":
                findings.append(self._compare_categorical(attribute))
            else:
                findings.append(self._compare_numeric(attribute, sample, agings))
        return findings

    @property
    def _effective_row_count(self) -> float:
        """Kish's effective sample size of the source, which unequal row weights reduce."""
        return float(self._label_weights.sum() ** 2 / self._weight_sq_sum)

    def _estimate_aging(self, sample: RowBatch, featurizer: ObjectFeaturizer) -> dict[int, Aging]:
        """Return the effect of elapsed time by dimension, estimated from the date columns that the model uses."""
        dimensions = {
            featurizer.slices[attribute.source_name]["oldest"].start
            for attribute in self._attributes
            if attribute.column.statistic in AGE_STATISTICS
        }
        sources = {dimension: SourceDistribution(sample.numbers[dimension], sample.weights) for dimension in dimensions}
        return estimate_aging(self.model, featurizer, sources)

    def _create_comparator(
        self, attribute: Attribute, dimension: int, sample: RowBatch, aging: Aging
    ) -> NumericComparator:
        """Return the comparator for one `dimension` of `attribute`."""
        return NumericComparator(
            fit=FitDistribution(self.model.summary, dimension),
            source=SourceDistribution(sample.numbers[dimension], sample.weights),
            non_null_share=min(float(self._source_cf.non_null_weight[0, dimension] / self._source_cf.n[0]), 1.0),
            row_count=min(self._effective_row_count, len(sample)),
            aging=aging,
            formatter=attribute.formatter,
        )

    def _compare_cluster_shares(self, sample: RowBatch, agings: dict[int, Aging]) -> Finding:
        """Compare the cluster shares, less the change that `agings` explain."""
        model, fit_shares = self.model, compute_cluster_shares(self.model)
        source_shares = self._label_weights / self._label_weights.sum()
        result = compute_psi(fit_shares, source_shares, model.summary.n_rows, self._effective_row_count)
        index = result.top_bin
        name = format_cluster(model, int(model.id_by_label[index - 1]))
        detail = format_share_change(name, fit_shares[index], source_shares[index])
        if agings and result.psi and not model.options.method_spec.needs_object_rows:
            adjusted_shares = self._compute_shares_without_aging(sample, agings)
            sample_size = min(self._effective_row_count, len(sample))
            adjusted = compute_psi(fit_shares, adjusted_shares, model.summary.n_rows, sample_size)
            if adjusted.psi < result.psi:
                detail += f" ({format_percent(adjusted_shares[index])} without the elapsed time)"
                return Finding(CLUSTER_SHARES, adjusted.psi, adjusted.status, detail)
        return _create_finding(CLUSTER_SHARES, result, detail)

    def _compute_shares_without_aging(self, sample: RowBatch, agings: dict[int, Aging]) -> Float64Array:
        """Return the (k + 1,) label shares of `sample`, with the effect of `agings` undone."""
        model, numbers = self.model, sample.numbers.copy()
        random = np.random.default_rng(0)
        for attribute in self._attributes:
            for dimension in sorted(agings.keys() & range(attribute.span.start, attribute.span.stop)):
                comparator = self._create_comparator(attribute, dimension, sample, agings[dimension])
                numbers[dimension] = comparator.remove_aging(numbers[dimension], random)
        model.require_featurizer().update_decayed_features(numbers)
        labels = model.clustering.assign_labels(model.scaler.transform_rows(replace(sample, numbers=numbers)))
        label_weights = np.bincount(labels + 1, sample.row_weights, model.k + 1)
        return divide_or_zero(label_weights, label_weights.sum())

    def _compare_numeric(self, attribute: Attribute, sample: RowBatch, agings: dict[int, Aging]) -> Finding:
        """Compare a scalar, or each element of a vector. The most severe element represents the vector."""
        comparisons = {
            dimension: self._create_comparator(
                attribute, dimension, sample, agings.get(dimension, Aging())
            ).compare_distributions()
            for dimension in range(attribute.span.start, attribute.span.stop)
        }
        dimension = max(comparisons, key=lambda dimension: comparisons[dimension].result.severity)
        result, detail = comparisons[dimension]
        is_about_nulls = detail.startswith("missing")
        is_about_element = attribute.kind == "vector" and not is_about_nulls
        prefix = f"{format_element(attribute, dimension - attribute.span.start)}: " if is_about_element else ""
        if is_about_element and (
            move := _format_position_change(attribute, self.model.summary.overall, self._source_cf)
        ):
            # A mean may stay while the rows spread, so a change is also stated along the dimension that shows it.
            return _create_finding(attribute.name, result, f"{move} ({prefix}{detail})" if detail else move)
        moments_text = _format_moments_change(attribute, dimension, self.model.summary.overall, self._source_cf)
        if result.status == "stable" and dimension in agings and not detail:
            detail = f"{prefix}{moments_text} (in line with the elapsed time)"
            return Finding(attribute.name, result.psi, result.status, detail)
        if result.status != "stable" and not is_about_nulls:
            factor = self._create_comparator(attribute, dimension, sample, Aging()).estimate_factor()
            if factor is not None:
                detail = f"{moments_text} (multiplied by about {format_number(factor)})"
        return _create_finding(attribute.name, result, prefix + (detail or moments_text))

    def _compare_categorical(self, attribute: Attribute) -> Finding:
        """Compare the shares of the known categories, followed by those of rare values [-2] and of NULL [-1]."""
        fit_shares, fit_row_count = compute_category_shares(self.model, attribute), self.model.summary.n_rows
        source_shares = attribute.get_category_weights(self._source_cf)[0] / self._source_cf.n[0]
        source_shares = np.append(source_shares, max(round(1 - source_shares.sum(), 12), 0))

        bins = assign_category_bins(fit_shares[:-2])
        fit_bins, source_bins = (np.bincount(bins, shares).astype(float) for shares in (fit_shares, source_shares))
        # A new sample of unchanged data also has unseen categories. Move their expected share to the fit's rare bin.
        unseen_share = estimate_unseen_share(fit_shares[:-2], fit_shares[-2], fit_row_count)
        unseen_share = min(unseen_share, max(source_bins[-2] - fit_bins[-2], 0))
        fit_bins[:-2] *= 1 - divide_or_zero(unseen_share, fit_bins[:-2].sum())
        fit_bins[-2] += unseen_share
        result = compute_psi(fit_bins, source_bins, fit_row_count, self._effective_row_count)
        if len(fit_shares[:-2]) <= 2:
            # A third value in a flag shows a changed encoding, although a rare flag has it in few rows.
            sizes = fit_row_count, self._effective_row_count
            excess = compute_excess_psi(float(fit_bins[-2]), float(source_bins[-2]), *sizes, NEW_VALUE_P_VALUE)
            result = max(result, excess._replace(top_bin=int(bins[-2])), key=lambda result: result.severity)

        # Name the category that changed most in the bin that contributes most.
        index = int(np.argmax(np.where(bins == result.top_bin, np.abs(source_shares - fit_shares), -1)))
        names = (*map(format_category, attribute.categories[:-1]), "new or rare values", "missing")
        detail = format_share_change(names[index], fit_shares[index], source_shares[index])
        return _create_finding(attribute.name, result, detail)


def compute_sample_size(model: Model, partition_count: int) -> int:
    """Return the number of rows of each partition on which numeric columns are compared."""
    return min(max(MAX_SAMPLE_VALUES // (partition_count * model.schema.width), MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)


def compute_cluster_shares(model: Model) -> Float64Array:
    """Return the (k + 1,) shares of the fit's unlabelled rows, and then of each label."""
    unlabelled_share = model.summary.n_unlabelled / model.summary.n_rows
    return np.append(unlabelled_share, model.clusters.n / model.clusters.n.sum() * (1 - unlabelled_share))


def compute_category_shares(model: Model, attribute: Attribute) -> Float64Array:
    """Return the fit's shares of the known categories of `attribute`, followed by those of rare values and of NULL."""
    summary, cf = model.summary, model.summary.overall
    non_null_share = min(float(attribute.get_non_null_weights(cf)[0] / cf.n[0]), 1.0)
    non_null_share *= 1 - summary.n_unlabelled / summary.n_rows
    weights = attribute.get_category_weights(cf)[0]
    return np.append(divide_or_zero(weights, weights.sum()) * non_null_share, 1 - non_null_share)


def format_cluster(model: Model, cluster_id: int) -> str:
    """Return the id and name of a cluster. The id 0 stands for the rows without one."""
    name = f" ({model.names[cluster_id]})" if cluster_id in model.names else ""
    return f"cluster {cluster_id}{name}" if cluster_id else "no cluster"


def _create_finding(name: str, result: PsiResult, detail: str) -> Finding:
    """Return the finding for the column `name`. A PSI of 0 replaces `detail`."""
    return Finding(name, result.psi, result.status, detail if result.psi else "no change")


def estimate_unseen_share(shares: Float64Array, rare_share: float, row_count: int) -> float:
    """Return by how much new or rare values can exceed `rare_share` in a new sample, by Good-Turing estimation.

    That is the share of the known categories, with `shares` of `row_count` rows, that occurred once in the fit. If
    the fit pooled rare categories, it is the share of the least frequent ones that it kept.
    """
    counts = shares * row_count
    if not rare_share:
        return np.count_nonzero(np.isclose(counts, 1)) / row_count
    max_count = min(counts.min(initial=np.inf) + 1, MAX_GOOD_TURING_COUNT)
    return float(shares[counts < max_count + 1e-6].sum())


def assign_category_bins(shares: Float64Array) -> Int64Array:
    """Return the bin of each category with `shares`, followed by one bin for rare values and one for NULL.

    Categories below MIN_BIN_SHARE are pooled into bins of about twice that share.
    """
    order = np.argsort(-shares, kind="stable")
    is_small = shares[order] < MIN_BIN_SHARE
    pooled_keys = len(shares) + np.cumsum(shares[order] * is_small) // (2 * MIN_BIN_SHARE)
    bin_keys = np.where(is_small, pooled_keys, np.arange(len(order)))
    bins = np.empty(len(shares), np.int64)
    bins[order] = np.unique(bin_keys, return_inverse=True)[1]
    return np.append(bins, bins.max(initial=-1) + np.array([1, 2]))


def format_element(attribute: Attribute, index: int) -> str:
    """Return what the element `index` of a vector measures, or else its 1-based index in brackets."""
    encoder = attribute.column.encoder
    return (encoder and encoder.describe_dimension(index)) or f"[{index + 1}]"


def _format_position_change(attribute: Attribute, fit_cf: CF, source_cf: CF) -> str | None:
    """Return the move of the mean of a block such as a location, or None if it has no text or has the same one."""
    encoder = attribute.column.encoder
    if not encoder or isinstance(encoder.get_dimension_keys(attribute.column.width)[0], str):  # Items or words.
        return None
    before, after = (attribute.formatter.format_encoded(cf.mean[0, attribute.span]) for cf in (fit_cf, source_cf))
    return f"was {before}, now {after}" if before != after else None


def _format_moments_change(attribute: Attribute, dimension: int, fit_cf: CF, source_cf: CF) -> str:
    """Return the text for the mean and standard deviation of `dimension` in the fit and in the source."""
    fit_deviation = math.sqrt(fit_cf.variance[0, dimension])

    def format_moments(cf: CF) -> str:
        mean = attribute.formatter.format_value(cf.mean[0, dimension], fit_deviation)
        return f"{mean} ± {attribute.formatter.format_difference(math.sqrt(cf.variance[0, dimension]))}"

    return f"was {format_moments(fit_cf)}, now {format_moments(source_cf)}"
