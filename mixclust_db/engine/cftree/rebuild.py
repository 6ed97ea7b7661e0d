"""The parameters of a CF-tree, and condensing its leaf entries to at most `max_leaves`."""

from dataclasses import dataclass

import numpy as np

from mixclust_db import limits
from mixclust_db.engine.cftree.agglomerative import D3, TEMPERED_D4, apply_merges, compute_merges, parse_metric
from mixclust_db.engine.cftree.cf import ScaledCF
from mixclust_db.engine.cftree.levels import TreeLevel, build_levels, split_until_fit
from mixclust_db.engine.cftree.missing_indicators import MissingIndicators
from mixclust_db.engine.preprocessing.frequent_values import TOTAL_SLOTS, compute_slots_per_column
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.engine.utils.arrays import Float32Array, Float64Array, Int64Array
from mixclust_db.engine.utils.sorting import rank_by_content, sort_columns_by_shape
from mixclust_db.errors import MixclustError
from mixclust_db.options import Options

MAX_COORDINATE = 1e15  # Squares of such values can be summed over any supported number of columns in float32.
# The constants below are empirical, and trade the accuracy of the tree against time.
NEIGHBOURHOOD_SIZE = 48  # Entries merge only within groups of at most this many neighbours.
LEAVES_PER_CLUSTER = 24
DEFAULT_NODE_CAPACITY = 64  # With fewer children the tree is deeper, and more rows miss their nearest entry.

# A CF holds a count for every category, and a fit holds several copies of its CFs. With hundreds of categorical
# columns, the leaves are limited to this many counts (4 MB) beyond TOTAL_SLOTS each, but not below this many leaves.
MAX_EXTRA_COUNTS, MIN_WIDE_LEAVES = 2**19, 128


@dataclass(frozen=True)
class CFTreeParameters:
    """The options of the same names, with their defaults resolved. `metric` is a constant of `agglomerative`."""

    max_leaves: int
    threshold: float
    branching: int
    leaf_size: int
    metric: int

    @staticmethod
    def from_options(options: Options, schema: FeatureSchema, is_large_source: bool = False) -> CFTreeParameters:
        """Resolve the parameters for a source with `schema`.

        Raises:
            MixclustError: If `options.max_leaves` would exceed `limits.MAX_TREE_VALUES`.
        """
        width = max(1, schema.width)
        n_slots = len(schema.categorical) * compute_slots_per_column(len(schema.categorical))
        limit = limits.MAX_TREE_VALUES // (width + n_slots)
        if options.max_leaves and options.max_leaves > limit:
            raise MixclustError(
                f"max_leaves is {options.max_leaves:,}, too many for a source this wide; use at most {limit:,}."
            )
        return CFTreeParameters(
            max_leaves=options.max_leaves or _choose_max_leaves(options, width, is_large_source),
            threshold=options.threshold or 0.0,
            branching=options.branching or DEFAULT_NODE_CAPACITY,
            leaf_size=options.leaf_size or DEFAULT_NODE_CAPACITY,
            metric=parse_metric(options.metric) if options.metric else TEMPERED_D4,
        )

    def build_levels(self, entries: ScaledCF) -> list[TreeLevel]:
        """Return the tree over `entries`. Square-root weights keep heavy entries from dominating a node's centre."""
        weights = np.sqrt(entries.n / entries.n.max()) + 1e-9
        return build_levels(to_float32(entries.centres), weights, self.leaf_size, self.branching)


def _choose_max_leaves(options: Options, width: int, is_large_source: bool) -> int:
    """Return the default `max_leaves` for rows of `width` values. The figures are empirical."""
    max_leaves = 256 if options.partition_by else int(np.clip(2**17 // width, 512, 2048))
    if not options.k:
        return max_leaves
    if is_large_source:
        # A smaller tree routes faster, and its entries hold enough rows for Phase 3 when k is given.
        max_leaves = min(max_leaves, 1024)
    return max(max_leaves, 2 * options.k, min(LEAVES_PER_CLUSTER * options.k, 2**21 // width, 16_384))


def compute_entry_limit(options: Options, slot_count: int) -> int:
    """Return the most leaf entries, and the most seeds, that the default budget allows with `slot_count` slots."""
    limit = MAX_EXTRA_COUNTS // max(slot_count - TOTAL_SLOTS, 1)
    return max(limit, MIN_WIDE_LEAVES, 4 * (options.k or 0), options.max_leaves or 0)


def to_float32(centres: Float64Array) -> Float32Array:
    """Convert `centres` to float32, clipped to ±MAX_COORDINATE."""
    return centres.clip(-MAX_COORDINATE, MAX_COORDINATE).astype(np.float32)


def label_distinct_entries(entries: ScaledCF) -> Int64Array:
    """Return (m,) the dense rank of each entry's centre. A missing value differs from every other value."""
    centres, n_numeric = to_float32(entries.centres), len(entries.numeric_weight)
    if not entries.cf.non_null_weight.all():
        centres[:, :n_numeric][entries.cf.non_null_weight == 0] = np.nan
    if not entries.categorical_non_null_weight.all():
        centres[:, n_numeric:][(entries.categorical_non_null_weight == 0)[:, entries.column_index]] = np.nan
    return rank_by_content(sort_columns_by_shape(list(centres.T)) or [np.zeros(len(entries))])


def condense_entries(entries: ScaledCF, parameters: CFTreeParameters) -> tuple[Int64Array, bool]:
    """Merge identical entries, then those within the threshold, then the closest ones down to `max_leaves`.

    Returns:
        The index (m,) of the merged entry of each of `entries`, and whether `max_leaves` forced any merge.
    """
    mapping = label_distinct_entries(entries)
    entries = MissingIndicators.from_cf(entries).append_to(entries.sum_by_group(mapping, int(mapping.max()) + 1))
    if parameters.threshold:
        mapping, entries = _merge_neighbours(mapping, entries, D3, len(entries), parameters.threshold**2)
    was_over_limit = len(entries) > parameters.max_leaves
    while len(entries) > parameters.max_leaves:
        # Too many merges in one pass would join distant entries only because they share a neighbourhood.
        n_merges = min(len(entries) - parameters.max_leaves, 3 * len(entries) // 4)
        mapping, entries = _merge_neighbours(mapping, entries, parameters.metric, n_merges, np.inf)
    return mapping, was_over_limit


def _merge_neighbours(
    mapping: Int64Array, entries: ScaledCF, metric: int, max_merges: int, max_cost: float
) -> tuple[Int64Array, ScaledCF]:
    """Apply up to `max_merges` merges that cost less than `max_cost`, and return the new `mapping` and `entries`."""
    centres = to_float32(entries.centres)
    neighbourhoods = split_until_fit(centres, NEIGHBOURHOOD_SIZE)
    targets, costs = compute_merges(centres, entries.n, entries.radius_sq, neighbourhoods, metric)
    labels = apply_merges(targets, costs, min(max_merges, int(np.count_nonzero(costs < max_cost))))
    return labels[mapping], entries.sum_by_group(labels, int(labels.max()) + 1)
