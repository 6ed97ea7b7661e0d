"""The result of a scan, from which everything after Phase 1 is computed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.leaf_sample import LeafSample
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, compute_weighted_quantiles

# The probabilities of the Q stored quantiles: the midpoints of equal intervals. They are part of the model format.
QUANTILE_SHARES = (np.arange(200) + 0.5) / 200
FRACTION_PROBE_ROW_COUNT = 16  # Enough rows to rule out most non-integer columns without sorting them.


@dataclass(frozen=True)
class ScanSummary:
    """The leaf entries of a set of rows, and the column statistics that CFs cannot hold.

    `null_counts` and `uniqueness` list the d dimensions first, and then the c categorical columns.
    """

    schema: FeatureSchema
    vocabulary: Vocabulary
    leaves: CF
    quantiles: Float64Array  # (d, Q) at QUANTILE_SHARES
    null_counts: Float64Array  # (d + c,) the number of rows without a value
    uniqueness: Float64Array  # (d + c,) an estimate of the share of values that occur once
    n_rows: int
    n_unlabelled: int = 0  # The number of rows without a usable value, which are not in `leaves`.
    leaf_sample: LeafSample | None = None  # Exists only during a fit, and is never stored.
    unweighted_leaves: CF | None = None  # With row weights: `leaves` with weight 1 for each row, or a lower bound.
    min_row_count: int = 1  # The fewest rows behind a category or a mean that a model of this summary stores.
    was_heavy_tailed: BoolArray | None = None  # (d,) in the model that an update extends. It is never stored.

    @cached_property
    def overall(self) -> CF:
        """The sum of all leaf entries."""
        return self.leaves.sum_all()

    @property
    def row_counts(self) -> CF:
        """The leaf entries with row counts as their weights."""
        return self.leaves if self.unweighted_leaves is None else self.unweighted_leaves

    def map_leaves(self, function: Callable[[CF], CF]) -> ScanSummary:
        """Return the summary with `function` applied to `leaves` and to `unweighted_leaves`."""
        unweighted = None if self.unweighted_leaves is None else function(self.unweighted_leaves)
        return replace(self, leaves=function(self.leaves), unweighted_leaves=unweighted)


def compute_sample_quantiles(sample: RowBatch) -> Float64Array:
    """Return (d, Q) the weighted quantiles of each dimension of `sample` at QUANTILE_SHARES."""
    quantiles = [compute_weighted_quantiles(values, sample.weights, QUANTILE_SHARES) for values in sample.numbers]
    return np.reshape(quantiles, (len(sample.numbers), len(QUANTILE_SHARES)))


def compute_integer_uniqueness(sample: RowBatch, schema: FeatureSchema) -> Float64Array:
    """Return (d,) the share of distinct values in each scalar source column that holds integers, and 0 for others."""
    uniqueness = np.zeros(schema.n_dimensions)
    has_fractions = np.count_nonzero(sample.numbers[:, :FRACTION_PROBE_ROW_COUNT] % 1 > 0, axis=1)
    for column, j in zip(schema.numeric, schema.offsets.tolist(), strict=False):
        is_plain_number = column.is_number and column.width == 1 and not column.source_column
        if not is_plain_number or has_fractions[j]:
            continue
        values = sample.numbers[j][~np.isnan(sample.numbers[j])]
        if len(values) and (values == np.rint(values)).all():
            uniqueness[j] = (np.count_nonzero(np.diff(np.sort(values))) + 1) / len(values)
    return uniqueness
