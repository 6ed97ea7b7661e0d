"""Grow a decision tree that predicts the clusters, prune it to a number of leaves, and list each leaf's condition."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.explain.rules.splits import Domain, Split, SplitFinder
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array, Int64Array

# All are empirical. They trade fidelity against time, and the first against the length of the conditions.
TERM_PENALTY = 0.0005  # The gain in fidelity that each comparison in a condition must give.
GROWTH_FACTOR = 2  # The tree grows to this multiple of `max_rules` leaves before it is pruned.
BOOSTED_SHARES = (0.05, 0.25)  # The weights, as shares of all rows, that a cluster without a leaf is given in turn.


@dataclass(frozen=True)
class Term:
    """The values of one variable that a rule accepts: those in [`low`, `high`), or a set of category codes."""

    accepts_missing: bool = True
    low: float = -np.inf
    high: float = np.inf
    included: frozenset[int] | None = None  # None accepts every category that is not in `excluded`.
    excluded: frozenset[int] = frozenset()

    @property
    def accepts_values(self) -> bool:
        """Whether any value other than a missing one is accepted."""
        return self.low < self.high and self.included != frozenset()

    def restrict_to_side(self, split: Split, is_left: bool) -> Term:
        """Return the term for the rows of this one that go to one side of `split`."""
        term = replace(self, accepts_missing=self.accepts_missing and split.is_missing_left == is_left)
        if split.categories is None:
            if is_left:
                return replace(term, high=min(self.high, split.threshold))
            return replace(term, low=max(self.low, split.threshold))
        categories = frozenset(split.categories)
        if self.included is not None:
            return replace(term, included=self.included & categories if is_left else self.included - categories)
        if is_left:
            return replace(term, included=categories - self.excluded, excluded=frozenset())
        return replace(term, excluded=self.excluded | categories)


class Rule(NamedTuple):
    """A leaf: the label that it predicts, and the terms that its rows satisfy, by variable."""

    label: int
    terms: dict[int, Term]


@dataclass
class Node:
    """A node of the tree. A leaf has no `split` and no `children`."""

    label: int
    correct_share: float = 0.0  # Of the weight of the whole sample, that of the node's rows with `label`.
    split: Split | None = None
    children: list[Node] = field(default_factory=list)  # Left, then right.

    def iter_nodes(self) -> Iterator[Node]:
        """Yield this node and its descendants."""
        yield self
        for child in self.children:
            yield from child.iter_nodes()

    def compute_fidelity(self) -> float:
        """Return the share of the sample's weight whose leaf predicts its label."""
        return sum(node.correct_share for node in self.iter_nodes() if node.split is None)

    def iter_rules(self, terms: Mapping[int, Term] | None = None) -> Iterator[Rule]:
        """Yield the rule of each leaf from left to right, given the `terms` that lead to this node."""
        terms = terms or {}
        if self.split is None:
            yield Rule(self.label, dict(terms))
            return
        term = terms.get(self.split.variable, Term())
        for child, is_left in zip(self.children, (True, False), strict=True):
            yield from child.iter_rules({**terms, self.split.variable: term.restrict_to_side(self.split, is_left)})

    def iter_leaf_masks(self, values: Mapping[int, Float64Array], mask: BoolArray) -> Iterator[BoolArray]:
        """Yield which rows of `mask` reach each leaf, from left to right. `values` holds each split variable."""
        if self.split is None:
            yield mask
            return
        is_left = self.split.is_left(values[self.split.variable])
        yield from self.children[0].iter_leaf_masks(values, mask & is_left)
        yield from self.children[1].iter_leaf_masks(values, mask & ~is_left)


def fit_rule_tree(
    values: Float64Array, domains: Sequence[Domain], labels: Int64Array, weights: Float64Array, max_rules: int
) -> Node:
    """Return a tree of at most `max_rules` leaves that predicts as many clusters as it can, and then as many rows.

    Args:
        values: (d, n) the variables of a sample of at least one row.
        domains: What each variable holds.
        labels: (n,) the cluster of each row, from 0.
        weights: (n,) the positive weight of each row.
        max_rules: The maximum number of leaves.
    """
    # Only the largest clusters can get a leaf. The others form one last class, which is never predicted.
    cluster_weights = np.bincount(labels, weights)
    clusters = np.argsort(-cluster_weights, kind="stable")[: min(max_rules, np.count_nonzero(cluster_weights))]
    class_by_label = np.full(len(cluster_weights), len(clusters))
    class_by_label[clusters] = np.arange(len(clusters))
    finder = SplitFinder(values, domains, class_by_label[labels], len(clusters) + 1)
    weights, shares = weights / weights.sum(), cluster_weights[clusters] / weights.sum()
    is_predictable = np.bincount(labels)[clusters] >= MIN_ROW_COUNT

    def fit_with_factors(factors: Float64Array) -> tuple[Node, BoolArray]:
        tree = _prune_tree(_grow_tree(finder, weights, np.append(factors, 1.0), GROWTH_FACTOR * max_rules), max_rules)
        return tree, np.isin(np.arange(len(clusters)), [rule.label for rule in tree.iter_rules()])

    factors = np.ones(len(clusters))
    best_tree, best_has_leaf = _, has_leaf = fit_with_factors(factors)
    for boosted_share in BOOSTED_SHARES:
        if not (is_boosted := is_predictable & ~has_leaf).any():
            break
        factors = np.where(is_boosted, np.maximum(2 * factors, boosted_share / shares), factors)
        tree, has_leaf = fit_with_factors(factors)
        if has_leaf.sum() > best_has_leaf.sum():
            best_tree, best_has_leaf = tree, has_leaf
    for node in best_tree.iter_nodes():
        node.label = int(clusters[node.label])
    return best_tree


def _grow_tree(finder: SplitFinder, weights: Float64Array, class_factors: Float64Array, max_leaves: int) -> Node:
    """Split the leaf with the largest gain until there are `max_leaves`. `class_factors` scale `weights` by class."""
    queue: list[tuple[float, int, Node, Split, Int64Array]] = []
    tie_breakers = count()

    def create_leaf(rows: Int64Array) -> Node:
        labels = finder.labels[rows]
        class_shares = np.bincount(labels, weights[rows], finder.class_count)
        boosted_shares = class_shares * class_factors
        label = int(boosted_shares[:-1].argmax())
        node = Node(label, float(class_shares[label]))
        is_worth_splitting = boosted_shares.sum() - boosted_shares[label] > 2 * TERM_PENALTY
        if is_worth_splitting and (found := finder.find_split(rows, weights[rows] * class_factors[labels])):
            heapq.heappush(queue, (-found[0], next(tie_breakers), node, found[1], rows))
        return node

    root = create_leaf(np.arange(len(weights)))
    for _ in range(max_leaves - 1):
        if not queue:
            break
        _, _, node, split, rows = heapq.heappop(queue)
        is_left = split.is_left(finder.values[split.variable, rows])
        node.split, node.children = split, [create_leaf(rows[is_left]), create_leaf(rows[~is_left])]
    return root


def _prune_tree(root: Node, max_leaves: int) -> Node:
    """Return the best subtree of at most `max_leaves` leaves, by dynamic programming (Bohanec and Bratko, 1994).

    A leaf scores its correct share less a penalty for its depth. One that predicts a class and contains the largest
    leaf of that class scores 1 more, which exceeds any difference in shares.
    """
    leaves = sorted((node for node in root.iter_nodes() if not node.split), key=lambda node: node.correct_share)
    largest_leaves = {leaf.label: leaf for leaf in leaves if leaf.correct_share}

    def list_subtrees(node: Node, depth: int) -> dict[int, tuple[float, Node]]:
        """Return the score and the best subtree of `node` for each number of leaves."""
        has_largest = any(descendant is largest_leaves.get(node.label) for descendant in node.iter_nodes())
        subtrees = {
            1: (has_largest + node.correct_share - TERM_PENALTY * depth, replace(node, split=None, children=[]))
        }
        if not node.split:
            return subtrees
        left_subtrees, right_subtrees = (list_subtrees(child, depth + 1) for child in node.children)
        for left_size, (left_score, left) in left_subtrees.items():
            for right_size, (right_score, right) in right_subtrees.items():
                size, score = left_size + right_size, left_score + right_score
                if size <= max_leaves and (size not in subtrees or score > subtrees[size][0]):
                    subtrees[size] = score, Node(node.label, split=node.split, children=[left, right])
        return subtrees

    return max(list_subtrees(root, 0).values(), key=lambda subtree: subtree[0])[1]
