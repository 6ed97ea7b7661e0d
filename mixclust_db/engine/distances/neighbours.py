"""Compare one object with all others, in memory that is linear in the number of objects."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from mixclust_db.engine.distances.bag_blocks import BagBlocks
from mixclust_db.engine.distances.bags import Bags
from mixclust_db.engine.distances.hausdorff import HAUSDORFF_KINDS, RowSets
from mixclust_db.engine.distances.object_columns import build_bag_metric, stack_column_values
from mixclust_db.engine.objects.object_rows import ObjectRows
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array, compute_sort_keys
from mixclust_db.options import Options

# Large objects are compared in growing batches. Empirical: smaller ones tighten the bound sooner, with more calls.
FIRST_BATCH_SIZE, BATCH_GROWTH = 512, 8
# An object with a larger mean bag is merged with all others. At this size its SIMD scratch memory is 1 MiB.
MAX_VECTORISED_BAG_SIZE = 4_096
# Empirical relative costs, for scheduling and for the limit on the size of a call.
STEPS_PER_ROW_PAIR = 8  # In addition to one per column.
STEPS_PER_MERGED_VALUE = 10
STEPS_PER_VALUE_PAIR = 0.25  # In `BagBlocks`.
STEPS_PER_OBJECT_PAIR = 20


@dataclass(frozen=True)
class NeighbourSearch:
    """n objects under one metric."""

    # `compute_distances(index, start, top)` returns the (n,) dissimilarities from object `index`. It may return
    # infinity for the objects before `start` and, unless `top` is None, for those not among the `top` nearest others.
    compute_distances: Callable[[int, int, int | None], Float64Array]
    work: Float64Array  # (n,) the estimated number of steps to compare each object with all others

    @staticmethod
    def from_object_rows(object_rows: ObjectRows, schema: FeatureSchema, options: Options) -> NeighbourSearch:
        """Prepare `object_rows`, whose columns `schema` describes, for comparison by `options.metric`."""
        metric, values = build_bag_metric(schema, object_rows, options), stack_column_values(object_rows)
        if options.metric not in HAUSDORFF_KINDS:
            blocks = BagBlocks.from_bags(Bags.from_columns(values, object_rows.offsets), metric)
            return NeighbourSearch(partial(_compare_bags, blocks), _estimate_bag_steps(blocks))
        # Sorting each object's rows by value makes the sums independent of the source's row order.
        object_indices = np.repeat(np.arange(len(object_rows)), object_rows.sizes)
        order = np.lexsort((compute_sort_keys(values.T), object_indices))
        sets = RowSets(np.ascontiguousarray(values.T[order]), object_rows.offsets, metric.weight, schema.n_dimensions)
        steps = object_rows.sizes.astype(np.float64) * (values.size + STEPS_PER_ROW_PAIR * values.shape[1])
        return NeighbourSearch(partial(_compare_row_sets, sets, HAUSDORFF_KINDS[options.metric]), steps)

    def __len__(self) -> int:
        return len(self.work)

    def compare_with_later(self, index: int) -> tuple[Int64Array, Float64Array]:
        """Return the objects after `index` and their dissimilarities from it; NaN where no column is in common."""
        return np.arange(index + 1, len(self)), self.compute_distances(index, index + 1, None)[index + 1 :]

    def find_nearest(self, index: int, top: int) -> tuple[Int64Array, Float64Array]:
        """Return the `top` nearest objects other than `index` and their dissimilarities. Ties are ordered by index."""
        distances = self.compute_distances(index, 0, top)
        distances[index] = np.nan
        candidates = np.flatnonzero(distances <= _find_nth_smallest(distances, top))
        nearest = candidates[np.argsort(distances[candidates], kind="stable")[:top]]
        return nearest, distances[nearest]


def _find_nth_smallest(values: Float64Array, rank: int) -> float:
    """Return the value of the 1-based `rank`, or infinity if fewer values are not NaN."""
    return float(np.fmin(np.partition(values, rank - 1)[rank - 1], np.inf)) if rank <= len(values) else np.inf


def _compare_bags(blocks: BagBlocks, index: int, start: int, top: int | None) -> Float64Array:
    """Implement `NeighbourSearch.compute_distances` for the bag dissimilarity."""
    bags = blocks.bags
    n_values = bags.offsets[(index + 1) * bags.n_columns] - bags.offsets[index * bags.n_columns]
    distances: Float64Array
    if n_values <= MAX_VECTORISED_BAG_SIZE * bags.n_columns:
        distances = blocks.compute_small_bag_distances(bags, np.array([index]))[0]
        remaining = blocks.large_objects[blocks.large_objects >= start]
    else:
        distances, remaining = np.full(bags.n_objects, np.inf), np.arange(start, bags.n_objects)
    # The distances found so far give a bound at which the comparisons of the next batch stop early.
    batch_start, batch_size = 0, FIRST_BATCH_SIZE
    while len(batch := remaining[batch_start : batch_start + batch_size]):
        bound = np.inf if top is None else _find_nth_smallest(distances, top + 1)  # One more, for the object itself.
        distances[batch] = blocks.metric.compute_pairs(bags, np.full(len(batch), index), bags, batch, bound)
        batch_start, batch_size = batch_start + batch_size, batch_size * BATCH_GROWTH
    return distances


def _estimate_bag_steps(blocks: BagBlocks) -> Float64Array:
    """Return (n,) the cost of `_compare_bags` for each object."""
    sizes = blocks.bags.sizes.astype(np.float64)
    value_pairs = (sizes + 2) @ (sizes[blocks.small_objects] + 2).sum(axis=0)  # A bag's sums cost two more values.
    merged_values = len(blocks.large_objects) * sizes.sum(axis=1) + sizes[blocks.large_objects].sum()
    steps: Float64Array = STEPS_PER_VALUE_PAIR * value_pairs + STEPS_PER_MERGED_VALUE * merged_values
    return steps + STEPS_PER_OBJECT_PAIR * len(sizes)


def _compare_row_sets(sets: RowSets, kind: int, index: int, start: int, top: int | None) -> Float64Array:
    """Implement `NeighbourSearch.compute_distances` for the Hausdorff distance `kind`."""
    others = np.arange(start, len(sets.offsets) - 1)
    return np.append(np.full(start, np.inf), sets.compute_pairs(kind, np.full(len(others), index), others))
