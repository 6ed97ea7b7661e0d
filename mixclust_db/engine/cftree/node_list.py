"""A model's CF-tree as a list of nodes, from the root down to the leaf entries."""

from typing import NamedTuple

import numpy as np

from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.rebuild import CFTreeParameters
from mixclust_db.engine.model import Model
from mixclust_db.engine.utils.arrays import Int64Array, compute_offsets


class NodeList(NamedTuple):
    """Node i has the id i + 1. The leaf entries come last, in the order of the model's leaves."""

    cf: CF
    parent: Int64Array  # The id of the parent; 0 for the root.
    depth: Int64Array
    cluster: Int64Array  # The cluster id of a leaf entry; 0 for other nodes.


def list_nodes(model: Model) -> NodeList:
    """Return the nodes of `model`, with the stored tree structure if it has one."""
    leaves = model.summary.leaves
    parent_ids = _build_parent_ids(model) if model.parents is None else model.parents
    # Sum each level into the one above. `level_start` is the index of the first node of `levels[0]`.
    levels, level_start = [leaves], len(parent_ids) - leaves.size
    while level_start:
        parent_indices = parent_ids[level_start : level_start + levels[0].size] - 1
        parent_start = int(parent_indices.min())
        levels.insert(0, levels[0].sum_by_group(parent_indices - parent_start, level_start - parent_start))
        level_start = parent_start
    depth = np.repeat(np.arange(len(levels)), [level.size for level in levels])
    cluster = np.append(np.zeros(len(parent_ids) - leaves.size, np.int64), model.ids[model.leaf_clusters])
    return NodeList(CF.concatenate(levels), parent_ids, depth, cluster)


def _build_parent_ids(model: Model) -> Int64Array:
    """Build a tree over the leaf entries of `model`, and return the parent id of each node."""
    parameters = CFTreeParameters.from_options(model.options, model.schema)
    if model.summary.leaves.size <= parameters.leaf_size:
        return np.append(0, np.ones(model.summary.leaves.size, np.int64))
    levels = parameters.build_levels(model.scaler.transform_cf(model.summary.leaves))[::-1]
    first_ids = compute_offsets([level.parent.max() + 1 for level in levels]) + 1
    return np.concatenate([[0], *(level.parent + first_id for level, first_id in zip(levels, first_ids, strict=False))])
