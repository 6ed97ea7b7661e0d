"""The constant tables of drift.sql: everything in engine/explain/drift that depends on the model alone.

A variable is one number of each row of one partition: a feature, the index of a category's bin, or the label.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.explain.attributes import Attribute, list_used_attributes
from mixclust_db.engine.explain.drift import numeric
from mixclust_db.engine.explain.drift.aging import GROWING_STATISTICS, HISTORY_SHARES, compute_active_cdf
from mixclust_db.engine.explain.drift.distributions import FitDistribution, get_quantile_sample_size
from mixclust_db.engine.explain.drift.monitor import (
    CLUSTER_SHARES,
    assign_category_bins,
    compute_category_shares,
    compute_cluster_shares,
    estimate_unseen_share,
    format_cluster,
    format_element,
)
from mixclust_db.engine.explain.drift.psi import MIN_EXCESS_RATIO
from mixclust_db.engine.explain.formatting import format_category
from mixclust_db.engine.model import Models
from mixclust_db.engine.schema import Column
from mixclust_db.engine.utils.arrays import Float64Array, divide_or_zero
from mixclust_db.io.partitions import format_partition_key

MAX_VECTOR_ELEMENTS = 32  # Those of the highest variance are compared. Empirical: it bounds the size of the query.
END_EDGE = 1e300  # Beyond every feature.
# A database may round a feature differently, which must not move a repeated value across the end of its bin.
_RELATIVE_MARGIN, _MIN_MARGIN = 1e-12, 1e-100
# Where the bound on a tail's share is tabulated, in units of the tail's length. Cantelli's bound halves with each step.
_TAIL_DISTANCES = np.append(0.0, 2 ** np.arange(-4, 16, 0.5))
_NEGLIGIBLE_SHARE = numeric.MIN_EXCESS_SHARE / 100


class Slot(NamedTuple):
    """A column of the query's `features`, which holds one variable of each partition."""

    kind: str  # "label", "dimension", "category", "share" or "elapsed".
    column: Column | None = None
    element: int = 0  # The dimension, or the bin of a "share".


class Variable(NamedTuple):
    variable_id: int
    model_index: int
    slot: int
    column_name: str  # That of its finding, or "" if it has none.
    partition_name: str | None


class CategoryBin(NamedTuple):
    bin_id: int
    histogram_id: int  # The variable of the first bin. Its negative stands for the labels without elapsed time.
    variable_id: int
    code: int  # The variable's value in this bin, or -1 if the variable is an object's share of rows in it.
    label: str
    fit_share: float
    fit_size: float
    unseen_factor: float = 0.0  # How its expected share changes with the share of categories that the fit did not see.
    max_unseen_share: float = 0.0
    is_third_value: int = 0  # Whether it holds the other values of a column with at most two.


class Dimension(NamedTuple):
    variable_id: int
    statistic: str  # The value in GROWING_STATISTICS, or "".
    checks_new_values: int
    prefix: str  # Names the element of a vector.
    far_label: str
    non_null_share: float
    value_count: float
    quantile_sample_size: float
    fit_mean: float
    low_quantile: float
    high_quantile: float
    low_fence: float
    high_fence: float
    has_mode: int
    mode_low: float
    mode_high: float


class Edge(NamedTuple):
    """The upper end of a bin. The first one of a histogram is -END_EDGE, and stands for missing values."""

    variable_id: int
    kind: str  # "deciles", or for the values other than the mode "subset" or "rare".
    edge: float
    label: str
    min_cdf: float
    max_cdf: float
    tolerance: float
    excluded_share: float  # Of the mode among the fit's values.
    fit_size: float


class Quantile(NamedTuple):
    variable_id: int
    x: float
    quantile_count: int
    active_cdf: float


class TailBound(NamedTuple):
    """The fit has at most `leaf_bound` of its values at or beyond x, if `direction` * x is in the given range."""

    variable_id: int
    direction: int
    range_start: float
    range_end: float
    leaf_bound: float


class History(NamedTuple):
    """One of the HISTORY_SHARES of a date column of objects."""

    model_index: int
    elapsed_id: int
    oldest_id: int
    newest_id: int
    is_single_date: int
    mean_age: float
    history_share: float
    fit_age: float


class DriftTables:
    """Builds the rows of each table.

    Attributes:
        slots: The index of each slot.
        category_bins_by_slot: For a "category" or a "share" slot, the bin of each known category, by model index.
    """

    def __init__(self, models: Models) -> None:
        self.slots: dict[Slot, int] = {}
        self.category_bins_by_slot: dict[Slot, dict[int, dict[str, int]]] = {}
        self.variables: list[Variable] = []
        self.category_bins: list[CategoryBin] = []
        self.dimensions: list[Dimension] = []
        self.edges: list[Edge] = []
        self.quantiles: list[Quantile] = []
        self.tail_bounds: list[TailBound] = []
        self.histories: list[History] = []
        for self._model_index, self._model in enumerate(models):
            self._ids: dict[Slot, int] = {}
            self._add_model()

    def _add_model(self) -> None:
        model = self._model
        attributes = [attribute for attribute in list_used_attributes(model) if not attribute.is_derived]
        date_names = dict.fromkeys(attribute.source_name for attribute in attributes if attribute.is_age)
        label_id = self._add_variable(Slot("label"), CLUSTER_SHARES)
        cluster_shares = zip([0, *model.ids.tolist()], compute_cluster_shares(model).tolist(), strict=True)
        for code, (cluster_id, share) in enumerate(cluster_shares):
            label = format_cluster(model, cluster_id)
            self._add_category_bin(label_id, label_id, code, label, share)
            if date_names:
                self._add_category_bin(-label_id, -label_id, code, f"{label}, without the elapsed time", share)
        for attribute in attributes:
            if attribute.kind == "categorical":
                self._add_categories(attribute)
                continue
            variances = model.summary.overall.variance[0, attribute.span]
            for index in np.argsort(-variances, kind="stable")[:MAX_VECTOR_ELEMENTS].tolist():
                self._add_dimension(attribute, index, may_age=bool(date_names))
        for name in date_names:
            self._add_history(name)

    def _add_variable(self, slot: Slot, column_name: str = "") -> int:
        """Return the id of the current model's variable in `slot`, and add it on first use."""
        if slot not in self._ids:
            self._ids[slot], index = len(self.variables) + 1, self.slots.setdefault(slot, len(self.slots))
            partition_name = format_partition_key(self._model.partition_key)
            self.variables.append(Variable(self._ids[slot], self._model_index, index, column_name, partition_name))
        return self._ids[slot]

    def _add_category_bin(
        self, histogram_id: int, variable_id: int, code: int, label: str, share: float, **fields: float
    ) -> None:
        row = CategoryBin(len(self.category_bins), histogram_id, variable_id, code, label, share, 0.0)
        self.category_bins.append(row._replace(fit_size=self._model.summary.n_rows, **fields))  # type: ignore[arg-type]

    def _add_categories(self, attribute: Attribute) -> None:
        shares, row_count = compute_category_shares(self._model, attribute), self._model.summary.n_rows
        bin_indices, categories = assign_category_bins(shares[:-2]), attribute.categories[:-1]
        *known_shares, rare_share, null_share = np.bincount(bin_indices, shares).tolist()
        bins: list[tuple[str, float, dict[str, float]]] = []
        for index, share in enumerate(known_shares):
            first, *others = np.flatnonzero(bin_indices == index)
            label = format_category(categories[first]) + (f" and {len(others)} more" if others else "")
            bins.append((label, share, {"unseen_factor": -float(divide_or_zero(share, sum(known_shares)))}))
        unseen_share = estimate_unseen_share(shares[:-2], shares[-2], row_count)
        rare_fields = {"unseen_factor": 1, "max_unseen_share": unseen_share, "is_third_value": len(categories) <= 2}
        bins += [("new or rare values", rare_share, rare_fields), ("missing", null_share, {})]

        is_share, histogram_id = attribute.column.role == "numeric", len(self.variables) + 1
        bin_by_category = dict(zip(categories, bin_indices.tolist(), strict=False))
        for index, (label, share, fields) in enumerate(bins):
            slot = Slot("share", attribute.column, index) if is_share else Slot("category", attribute.column)
            self.category_bins_by_slot.setdefault(slot, {})[self._model_index] = bin_by_category
            variable_id = self._add_variable(slot, attribute.name)
            self._add_category_bin(histogram_id, variable_id, -1 if is_share else index, label, share, **fields)

    def _add_dimension(self, attribute: Attribute, index: int, may_age: bool) -> None:
        """Add the element `index` of `attribute`. With `may_age`, the model uses a date column of objects."""
        fit = FitDistribution(self._model.summary, attribute.span.start + index)
        if not fit.size:
            return
        variable_id = self._add_variable(Slot("dimension", element=fit.dimension), attribute.name)
        statistic = GROWING_STATISTICS.get(attribute.column.statistic or "", "") if may_age else ""
        checks_new_values, mode = attribute.scale not in numeric.DATE_SCALES, numeric.find_mode(fit)
        outermost, median = fit.quantiles[[0, -1]], fit.quantiles[len(fit.quantiles) // 2]
        fences = 2 * outermost - median
        fences += 1e-6 * (fences - median) + np.array([-1, 1]) * _compute_margins(fences)
        fence_texts = (numeric.format_fit_value(fit, attribute.formatter, fence) for fence in fences)
        mode_range = np.array([-1, 1]) * _compute_margins(np.array(mode)) + mode if mode is not None else [END_EDGE] * 2
        self.dimensions.append(
            Dimension(
                variable_id,
                statistic,
                checks_new_values,
                f"{format_element(attribute, index)}, " if attribute.kind == "vector" else "",
                f"outside {' to '.join(fence_texts)}",
                fit.non_null_share,
                fit.size,
                fit.sample_size,
                fit.mean,
                low_quantile=outermost[0],
                high_quantile=outermost[1],
                low_fence=fences[0],
                high_fence=fences[1],
                has_mode=mode is not None,
                mode_low=mode_range[0],
                mode_high=mode_range[1],
            )
        )
        self.edges += _iter_edges(variable_id, fit, attribute, mode)
        self.tail_bounds += _iter_tail_bounds(variable_id, fit)
        values, counts = np.unique(fit.quantiles, return_counts=True)
        # A new value does not coincide with a quantile of a continuous column, so those need not be listed.
        if statistic or attribute.is_age or (checks_new_values and (counts.max() > 1 or not (values % 1).any())):
            active_cdf = compute_active_cdf(fit, values) * (attribute.column.statistic == "newest")
            self.quantiles += (Quantile(variable_id, *row) for row in zip(values, counts, active_cdf, strict=True))

    def _add_history(self, date_name: str) -> None:
        featurizer, quantiles = self._model.require_featurizer(), self._model.summary.quantiles
        oldest, newest = (featurizer.slices[date_name][statistic].start for statistic in ("oldest", "newest"))
        slots = (
            Slot("elapsed", featurizer.by_name[date_name].column),
            *(Slot("dimension", element=i) for i in (oldest, newest)),
        )
        elapsed_id, oldest_id, newest_id = map(self._add_variable, slots)
        is_single_date, mean_age = np.array_equal(quantiles[oldest], quantiles[newest]), quantiles[oldest].mean()
        self.histories += (
            History(self._model_index, elapsed_id, oldest_id, newest_id, is_single_date, mean_age, share, age)
            for share, age in zip(HISTORY_SHARES, np.quantile(quantiles[oldest], HISTORY_SHARES), strict=True)
        )


def _compute_margins(values: Float64Array) -> Float64Array:
    return np.maximum(_RELATIVE_MARGIN * np.abs(values), _MIN_MARGIN)


def _iter_edges(variable_id: int, fit: FitDistribution, attribute: Attribute, mode: float | None) -> Iterator[Edge]:
    """Yield the edges of each histogram of one dimension."""
    subset_name = "the known values"
    if mode is not None:
        subset_name = f"the values other than {numeric.format_fit_value(fit, attribute.formatter, mode)}"

    def build_edges(
        kind: str, edges: Float64Array, cdfs: Sequence[Float64Array], tolerance: float, fit_size: float
    ) -> Iterator[Edge]:
        labels = [numeric.format_bin(fit, attribute.formatter, edges, index) for index in range(len(edges) + 1)]
        if kind != "deciles":
            labels = [f"{label if kind == 'subset' else 'one range'}, of {subset_name}" for label in labels]
        margins = _compute_margins(edges) * np.where(np.isin(edges, fit.quantiles), 1, -1)
        excluded_share = float(np.mean(fit.quantiles == mode)) if kind == "subset" else 0.0
        columns = ([-END_EDGE, *(edges + margins), END_EDGE], ["missing", *labels], *([0, *cdf, 1] for cdf in cdfs))
        for edge, label, min_cdf, max_cdf in zip(*columns, strict=True):
            yield Edge(variable_id, kind, edge, label, min_cdf, max_cdf, tolerance, excluded_share, fit_size)

    edges = numeric.compute_edges(fit.quantiles)
    yield from build_edges("deciles", edges, [fit.compute_cdf(edges)] * 2, 0, get_quantile_sample_size(fit.summary))
    if (non_modal := numeric.select_non_modal_values(fit)) is None:
        return
    subset, edges, size = non_modal
    if size >= 1:
        yield from build_edges("subset", edges, [subset.compute_cdf(edges)] * 2, subset.resolution, size)
    if mode is not None and (rare := numeric.estimate_rare_values(subset)):
        yield from build_edges("rare", rare.edges + mode, [rare.min_cdf, rare.max_cdf], 0, rare.size)


def _iter_tail_bounds(variable_id: int, fit: FitDistribution) -> Iterator[TailBound]:
    """Yield `compute_max_tail_share` as a step function, which is never below it, beyond each outermost quantile."""
    median, deviation = fit.quantiles[len(fit.quantiles) // 2], fit.summary.overall.variance[0, fit.dimension] ** 0.5
    for direction, outermost in ((-1, fit.quantiles[0]), (1, fit.quantiles[-1])):
        length = max(abs(outermost - median), deviation, 1e-6 * abs(outermost), _MIN_MARGIN)
        starts, bounds = [], [1 / MIN_EXCESS_RATIO]  # No share exceeds a higher bound by that ratio.
        for start in (direction * outermost + length * _TAIL_DISTANCES).tolist():
            if (bound := fit.compute_max_tail_share(direction * start, direction)) < bounds[-1]:
                starts.append(start)
                bounds.append(bound)
            if bound < _NEGLIGIBLE_SHARE:
                break
        for start, end, bound in zip(starts, [*starts[1:], END_EDGE], bounds[1:], strict=False):
            yield TailBound(variable_id, direction, start, end, bound)
