"""Routing rows down the CF-tree: at each node, to the child with the nearest centre.

Shapes use n for the rows, a for the used dimensions, b for the used categorical columns and V for their categories.
The kernel compares four rows with a block of LANES children at a time.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.cf import CF, ScaledCF
from mixclust_db.engine.cftree.levels import TreeLevel
from mixclust_db.engine.cftree.missing_indicators import MissingIndicators
from mixclust_db.engine.cftree.rebuild import MAX_COORDINATE, CFTreeParameters
from mixclust_db.engine.preprocessing.asinh_transform import standardize_values
from mixclust_db.engine.preprocessing.scaler import FeatureScaler
from mixclust_db.engine.utils import simd
from mixclust_db.engine.utils.arrays import (
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    compute_offsets,
    sum_runs,
)
from mixclust_db.engine.utils.jit import inline_kernel, kernel
from mixclust_db.engine.utils.simd import NARROW_LANES as LANES
from mixclust_db.engine.utils.simd import TAG_COUNT
from mixclust_db.engine.utils.threads import run_in_parallel

# The rows of a tile descend together. Empirical: a larger tile needs less padding, but must fit in the CPU cache.
MIN_TILE_ROWS, MAX_TILE_ROWS, TILE_VALUES = 64, 992, 2**16
_MAX_FLOAT32 = np.float32(MAX_COORDINATE)
_NO_CANDIDATE = 2**63 - 1


class _RoutingTables(NamedTuple):
    """The children of every node, padded to blocks of LANES. Nodes are numbered from the root down."""

    # (blocks * (1 + a + V), LANES) For each block: the initial sum, which is infinite for padding, then the centres,
    # then the squared distance that each category adds.
    terms: Float32Array
    children: Int32Array  # (blocks * LANES,) the index of a node or, in the last level, of a leaf entry
    block_offsets: Int64Array  # (nodes + 1,)
    first_leaf_node: int
    depth: int


class Router:
    """An immutable copy of the centres of a CF-tree. Distances skip a row's missing values.

    Attributes:
        leaf_node: The index of the leaf node of each leaf entry.
    """

    def __init__(self, scaler: FeatureScaler, leaves: CF, parameters: CFTreeParameters) -> None:
        entries = scaler.transform_cf(leaves)
        indicators = MissingIndicators.from_cf(entries)
        entries = indicators.append_to(entries)
        levels = parameters.build_levels(entries)
        self.leaf_node = levels[0].parent
        self._tables = _build_tables(levels[::-1], entries)

        self._dimensions, self._columns = scaler.used_dimensions, scaler.used_categorical
        self._transforms = scaler.transforms.copy()
        self._transforms[:, 3] *= np.sqrt(entries.numeric_weight)  # The gain includes the weight, as the centres do.
        self._indicator_dimensions = scaler.used_dimensions[indicators.dimensions]
        self._indicator_columns = scaler.used_categorical[indicators.columns]
        self._indicator_slots = scaler.vocabulary.size + np.arange(2 * len(indicators.weights), dtype=np.int32)
        # A rare or missing value has the term 0, which adds nothing. The slot MISSING indexes the last element.
        self._term_by_slot = np.zeros(scaler.vocabulary.size + len(self._indicator_slots) + 1, np.int32)
        known_slots = np.concatenate([scaler.known_slots, self._indicator_slots], dtype=np.int64)
        self._term_by_slot[known_slots] = 1 + len(scaler.used_dimensions) + np.arange(len(known_slots))

    def route_rows(
        self, rows: RowBatch, slots: Int32Array, full_search_distance_sq: float = np.inf
    ) -> tuple[Int32Array, Float32Array]:
        """Return the leaf entry (n,) of each row, and the squared distance (n,) to it.

        Args:
            rows: The rows, in source units.
            slots: (c, n) their slots in the scaler's vocabulary.
            full_search_distance_sq: A row whose descent ends farther away is compared with all leaf entries.
        """
        entries, distance_sq = np.empty(len(rows), np.int32), np.empty(len(rows), np.float32)
        slots, columns = self._append_indicator_slots(rows, slots)
        encoding = (self._dimensions, self._transforms, columns, self._term_by_slot)
        width = 4 + len(self._dimensions) + len(columns)
        tile_size = min(max(TILE_VALUES // width // 32 * 32, MIN_TILE_ROWS), MAX_TILE_ROWS)
        inputs = (rows.numbers, slots, encoding, self._tables, tile_size, full_search_distance_sq)
        run_in_parallel(partial(_route_rows, *inputs, entries, distance_sq), len(rows), width)
        return entries, distance_sq

    def _append_indicator_slots(self, rows: RowBatch, slots: Int32Array) -> tuple[Int32Array, Int64Array]:
        """Return `slots` with those of the missing indicators appended, and the indices of the used columns."""
        if not len(self._indicator_slots):
            return slots, self._columns
        is_missing_number = np.isnan(rows.numbers[self._indicator_dimensions])
        is_missing_category = self._term_by_slot[slots[self._indicator_columns]] == 0
        added_slots = self._indicator_slots[::2, None] + np.vstack([is_missing_number, is_missing_category])
        return np.vstack([slots, added_slots]), np.append(self._columns, len(slots) + np.arange(len(added_slots)))


def _build_tables(levels: list[TreeLevel], entries: ScaledCF) -> _RoutingTables:
    """Pack `levels`, ordered from the root down to `entries`, into blocks."""
    # The position of each child among the blocks of its parent.
    node_offsets = compute_offsets([level.parent.max() + 1 for level in levels])
    parents = np.concatenate([level.parent + offset for level, offset in zip(levels, node_offsets, strict=False)])
    child_counts = np.bincount(parents)
    block_offsets = compute_offsets((child_counts + LANES - 1) // LANES)
    padding_before = block_offsets * LANES - compute_offsets(child_counts)
    order = np.argsort(parents, kind="stable")
    positions = np.empty(len(parents), np.int64)
    positions[order] = np.arange(len(parents)) + padding_before[parents[order]]

    # |one-hot - centre|² over a column's categories, for each category that a row may have.
    n_numeric = len(entries.numeric_weight)
    centres = np.concatenate([level.centres for level in levels])
    one_hot = np.sqrt(entries.one_hot_weight)
    norms_sq = sum_runs(centres[:, n_numeric:].astype(float) ** 2, entries.offsets)[:, entries.column_index]
    category_terms = np.maximum(norms_sq + one_hot * (one_hot - 2 * centres[:, n_numeric:]), 0)

    terms = simd.allocate_aligned_zeros((int(block_offsets[-1]), 1 + centres.shape[1], LANES), np.float32)
    terms[:, 0] = np.inf
    child_terms = np.hstack([np.zeros((len(positions), 1)), centres[:, :n_numeric], category_terms])
    terms[positions // LANES, :, positions % LANES] = child_terms
    children = np.zeros(len(terms) * LANES, np.int32)
    children[positions] = np.concatenate([np.arange(1, node_offsets[-1]), np.arange(len(levels[-1].parent))])
    return _RoutingTables(terms.reshape(-1, LANES), children, block_offsets, int(node_offsets[-2]), len(levels))


@inline_kernel
def _add_numeric_term(sums: Any, centres: Any, value: np.float32, is_complete: bool) -> Any:
    """Return `sums` + (`centres` - `value`)², or `sums` for NaN. `is_complete` promises that it is not NaN."""
    if not is_complete and value != value:
        return sums
    difference = simd.subtract(centres, simd.broadcast_narrow(value))
    return simd.add(sums, simd.multiply(difference, difference))


@inline_kernel
def _add_category_term(sums: Any, terms: Float32Array, block_start: int, term: int) -> Any:
    """Return `sums` plus the vector `term` of a block."""
    return simd.add(sums, simd.load_narrow(terms, block_start + term))


@inline_kernel
def _update_minimum(minimum: Any, sums: Any, first_tag: int) -> Any:
    """Return the minimum in each lane of `minimum` and of the tagged `sums`."""
    return simd.select_min_bits(minimum, simd.tag_lanes(sums, first_tag))


@inline_kernel
def _update_candidate(best: int, minimum: Any, first_block: int) -> int:
    """Return the nearer of the candidate `best` and the child in `minimum`, whose tags count from `first_block`.

    A candidate has the bits of a float32 squared distance in its high half, and the child's position in its low half.
    """
    bits = np.int64(simd.reduce_min_bits(minimum))
    candidate: Any = (bits & -TAG_COUNT) << 32 | first_block * LANES + (bits & TAG_COUNT - 1)
    return int(candidate if candidate < best else best)


@inline_kernel
def _find_four_candidates(
    terms: Float32Array,
    stride: int,
    z: Float32Array,
    row_terms: Int32Array,
    rows: Int32Array,
    first_block: int,
    stop_block: int,
    is_complete: bool,
) -> tuple[int, ...]:
    """Return the best candidates of the first four `rows` among the blocks `first_block:stop_block`.

    The rows r0 to r3 share each load, and their sums s0 to s3 are independent, which hides the latency of additions.
    """
    r0, r1, r2, r3 = np.uint32(rows[0]), np.uint32(rows[1]), np.uint32(rows[2]), np.uint32(rows[3])
    best0 = best1 = best2 = best3 = _NO_CANDIDATE
    for start in range(first_block, stop_block, TAG_COUNT // LANES):
        m0 = m1 = m2 = m3 = simd.broadcast_narrow(np.float32(np.inf))
        for block in range(start, min(start + TAG_COUNT // LANES, stop_block)):
            block_start, tag = block * stride, (block - start) * LANES
            s0 = s1 = s2 = s3 = simd.load_narrow(terms, block_start)
            for j in range(z.shape[0]):
                simd.prevent_unrolling()
                centres = simd.load_narrow(terms, block_start + 1 + j)
                s0 = _add_numeric_term(s0, centres, z[j, r0], is_complete)
                s1 = _add_numeric_term(s1, centres, z[j, r1], is_complete)
                s2 = _add_numeric_term(s2, centres, z[j, r2], is_complete)
                s3 = _add_numeric_term(s3, centres, z[j, r3], is_complete)
            for j in range(row_terms.shape[0]):
                simd.prevent_unrolling()
                s0 = _add_category_term(s0, terms, block_start, row_terms[j, r0])
                s1 = _add_category_term(s1, terms, block_start, row_terms[j, r1])
                s2 = _add_category_term(s2, terms, block_start, row_terms[j, r2])
                s3 = _add_category_term(s3, terms, block_start, row_terms[j, r3])
            m0, m1 = _update_minimum(m0, s0, tag), _update_minimum(m1, s1, tag)
            m2, m3 = _update_minimum(m2, s2, tag), _update_minimum(m3, s3, tag)
        best0, best1 = _update_candidate(best0, m0, start), _update_candidate(best1, m1, start)
        best2, best3 = _update_candidate(best2, m2, start), _update_candidate(best3, m3, start)
    return best0, best1, best2, best3


@inline_kernel
def _group_rows_by_node(nodes: Int32Array, n_rows: int, next_position: Int32Array, row_indices: Int32Array) -> int:
    """Write row indices to `row_indices` in groups of four that share a tree node, and return the number written.

    Incomplete groups are padded with the dummy row. `next_position` is each node's write position; a multiple of 4
    means that the node has no open group, which holds for all nodes on entry and on return.
    """
    n_written, dummy_row = 0, len(nodes) - 1
    for row in range(n_rows):
        node = np.uint32(nodes[row])
        position: Any = np.int64(next_position[node])
        is_new_group = position & 3 == 0
        position = n_written if is_new_group else position
        n_written += 4 * is_new_group
        row_indices[np.uint64(position)], next_position[node] = row, position + 1
    for group_start in range(0, n_written, 4):
        node = np.uint32(nodes[np.uint32(row_indices[group_start])])
        while next_position[node] & 3:
            row_indices[next_position[node]] = dummy_row
            next_position[node] += 1
    return n_written


@inline_kernel
def _convert_to_float32(values: Float64Array, converted: Float32Array) -> int:
    """Write `values` (n,), clipped to MAX_COORDINATE, to the start of `converted`, and return the number of NaNs."""
    n_missing = np.int32(0)
    for row in range(len(values)):
        value = np.float32(values[row])
        value = _MAX_FLOAT32 if value > _MAX_FLOAT32 else value
        converted[row] = -_MAX_FLOAT32 if value < -_MAX_FLOAT32 else value
        n_missing = np.int32(n_missing + np.int32(value != value))
    return int(n_missing)


@kernel
def _route_rows(
    numbers: Float64Array,
    slots: Int32Array,
    encoding: tuple[Int64Array, Float64Array, Int64Array, Int32Array],
    tables: _RoutingTables,
    tile_size: int,
    full_search_distance_sq: float,
    entries: Int32Array,
    distance_sq: Float32Array,
    first_row: int,
    stop_row: int,
) -> None:
    """Fill `entries` and `distance_sq` (n,) for the rows `first_row:stop_row` of `numbers` (d, n) and `slots` (c, n).

    `encoding` holds the used dimensions (a,), their transforms (a, 4), the used columns (b,) and the term of each
    slot. Row `tile_size` of the scratch arrays is a dummy row for padding.
    """
    dimensions, transforms, columns, term_by_slot = encoding
    terms, children, block_offsets, first_leaf_node, depth = tables
    stride = len(terms) // block_offsets[-1]
    column_z = np.empty(tile_size)
    nodes, distance_bits = np.empty(tile_size + 1, np.int32), np.empty(tile_size + 1, np.int32)
    next_position, row_indices = np.zeros(len(block_offsets), np.int32), np.empty(4 * tile_size, np.int32)
    # An odd number of cache lines for each column keeps the columns from evicting each other.
    z = np.zeros((len(dimensions), tile_size + 16), np.float32)
    row_terms = np.zeros((len(columns), tile_size + 16), np.int32)
    for start in range(first_row, stop_row, tile_size):
        n_rows = tile_size if start + tile_size < stop_row else stop_row - start
        n_missing = 0
        for j in range(len(dimensions)):
            standardize_values(numbers[dimensions[j]][start : start + n_rows], transforms[j], column_z)
            n_missing += _convert_to_float32(column_z[:n_rows], z[j])
        for j in range(len(columns)):
            for row in range(n_rows):
                row_terms[j, row] = term_by_slot[slots[columns[j], np.uint64(start + row)]]
        # Level 0 is the root. The extra level `depth` is the full search of all leaf nodes.
        for level in range(depth + 1):
            if 0 < level < depth:
                n_written = _group_rows_by_node(nodes, n_rows, next_position, row_indices)
            else:
                n_written = 0
                for row in range(n_rows):
                    row_indices[np.uint64(n_written)] = row
                    n_written += int(
                        level == 0 or np.int32(distance_bits[row]).view(np.float32) > full_search_distance_sq
                    )
                row_indices[n_written] = row_indices[n_written + 1] = row_indices[n_written + 2] = tile_size
            for group_start in range(0, n_written, 4):
                rows = row_indices[group_start:]
                node = np.uint32(nodes[np.uint32(rows[0])] if 0 < level < depth else 0)
                first_block, stop_block = block_offsets[node], block_offsets[node + 1]
                if level == depth:
                    first_block, stop_block = block_offsets[first_leaf_node], block_offsets[-1]
                if n_missing:
                    best = _find_four_candidates(terms, stride, z, row_terms, rows, first_block, stop_block, False)
                else:  # The constant lets the compiler remove the NaN tests from this copy of the loop.
                    best = _find_four_candidates(terms, stride, z, row_terms, rows, first_block, stop_block, True)
                for i in range(4):
                    index = np.uint32(rows[i])
                    nodes[index], distance_bits[index] = children[best[i] & 0xFFFFFFFF], best[i] >> 32
        for row in range(n_rows):
            output_row = np.uint64(start + row)
            entries[output_row], distance_sq[output_row] = nodes[row], np.int32(distance_bits[row]).view(np.float32)
