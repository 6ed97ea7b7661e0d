"""Fit an `ItemEmbedding` by latent semantic analysis of the sampled objects' item counts.

The constants are empirical, unless a comment derives them.
"""

from collections.abc import Callable, Mapping

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import linalg

from mixclust_db.engine.objects.items import RANK, ItemEmbedding, embed_items
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT
from mixclust_db.engine.utils.arrays import Float64Array, HashArray, Int64Array, compute_offsets

MIN_ITEMS = 128  # Fewer are described by their shares.
MEASURED_STRING_COUNT = 100
MIN_ITEMS_PER_OBJECT = 2  # On average. Items that never occur together, such as postcodes, have no themes.
# The characters of all item lists in scoring SQL: BigQuery and Trino accept a million for the whole query.
MAX_TOTAL_CHARACTERS = 600_000
_VECTOR_CHARACTERS = 6 * RANK + 8
MAX_VECTOR_ELEMENT = 999
# A component is kept if its variance is this multiple of the largest that the same items have after a shuffle.
MIN_VARIANCE_RATIO = 1.2
LIFT_PRIOR = 2.0  # In mean shares of an item. It is added to the denominator of a lift, which is noisy for rare items.
MIN_MATCHING_SHARE = 0.9  # Two columns name the same items if their most common pairs cover this share of the rows.


def fit_item_embedding(
    hashes: HashArray,
    object_indices: Int64Array,
    lookup_items: Callable[[Int64Array], list[str]],
    max_characters: int,
) -> tuple[tuple[str, ...], ItemEmbedding] | None:
    """Return the items and their embedding, or None if the column has few items or they form no themes.

    Args:
        hashes: (n_rows,) the hash of each row's value, or 0 where it is missing.
        object_indices: (n_rows,) each row's object, in ascending order.
        lookup_items: Returns the strings of the given rows.
        max_characters: The budget for this column's part of MAX_TOTAL_CHARACTERS. The rarest items are dropped.
    """
    rows = np.flatnonzero(hashes)
    _, first_rows, codes = np.unique(hashes[rows], return_index=True, return_inverse=True)
    objects = object_indices[rows]
    pairs = np.unique(objects * len(first_rows) + codes)
    support = np.bincount(pairs % len(first_rows))
    frequent = np.flatnonzero(support >= MIN_ROW_COUNT)  # A model stores no item that fewer objects have.
    if len(frequent) < MIN_ITEMS or support[frequent].sum() < MIN_ITEMS_PER_OBJECT * len(np.unique(objects)):
        return None

    frequent = frequent[np.argsort(-support[frequent], kind="stable")[: max_characters // _VECTOR_CHARACTERS]]
    items = lookup_items(rows[first_rows[frequent]])
    order = np.array(sorted(range(len(items)), key=lambda index: (-support[frequent[index]], items[index])))
    # Spark's SQL may spell a string in hexadecimal.
    lengths = np.cumsum([2 * len(items[index].encode()) + _VECTOR_CHARACTERS for index in order])
    order = order[lengths <= max_characters]
    item_by_code = np.full(len(first_rows), -1)
    item_by_code[frequent[order]] = np.arange(len(order))
    is_known = item_by_code[codes] >= 0
    objects, item_indices = _sort_objects(objects[is_known], item_by_code[codes[is_known]])
    if min(len(order), int(objects.max(initial=0))) <= RANK:
        return None
    embedding = _compute_embedding(objects, item_indices)
    return None if embedding is None else (tuple(items[index] for index in order), embedding)


def _sort_objects(objects: Int64Array, items: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Return the rows in an order that depends only on their items, with the objects numbered from 0."""
    _, objects = np.unique(objects, return_inverse=True)
    order = np.lexsort([np.bincount(objects, items.astype(float) ** power) for power in (2, 1, 0)])
    objects = np.argsort(order)[objects]
    rows = np.lexsort((items, objects))
    return objects[rows], items[rows]


def _compute_embedding(objects: Int64Array, items: Int64Array) -> ItemEmbedding | None:
    """Return the embedding for the rows (`objects`, `items`), or None if shuffled items have as much structure."""
    counts = sparse.csr_array((np.ones(len(items)), (objects, items)))
    n_objects = counts.shape[0]
    inverse_frequency = np.log1p(n_objects / (counts > 0).sum(axis=0))
    variances, axes = _find_components(counts, inverse_frequency, RANK)
    shuffled = sparse.csr_array((np.ones(len(items)), (objects, np.random.default_rng(0).permutation(items))))
    (noise_variance,), _ = _find_components(shuffled, inverse_frequency, 1)
    is_signal = variances > MIN_VARIANCE_RATIO * noise_variance + 1e-9
    if not is_signal.any():
        return None

    shares = sparse.diags_array(1 / counts.sum(axis=1)) @ counts
    mean_shares = shares.sum(axis=0) / n_objects
    gains = np.zeros(RANK)
    gains[is_signal] = np.sqrt(1 - noise_variance / variances[is_signal])
    vectors = axes * gains * inverse_frequency[:, None]
    vectors -= np.einsum("i,ij->j", mean_shares, vectors)
    vectors = np.ascontiguousarray(np.round(vectors * (MAX_VECTOR_ELEMENT / np.abs(vectors).max())) + 0.0)

    features = np.empty((RANK, n_objects))
    embed_items(items.astype(np.int32), 0, compute_offsets(np.bincount(objects)), vectors, features)
    features = np.nan_to_num(features)
    mean = features.mean(axis=1)
    centred = features.T - mean
    inverse_covariance = np.linalg.pinv(np.einsum("ij,ik->jk", centred, centred), hermitian=True)
    slopes = np.einsum("ij,jk->ik", shares.T @ centred, inverse_covariance)
    lift_slopes = slopes / (mean_shares + LIFT_PRIOR * mean_shares.mean())[:, None]
    return ItemEmbedding.from_arrays(mean, vectors, np.round(lift_slopes, 3) + 0.0)


def _find_components(
    counts: sparse.csr_array, inverse_frequency: Float64Array, rank: int
) -> tuple[Float64Array, Float64Array]:
    """Return the variances (rank,) and principal axes (m, rank) of the TF-IDF rows, each scaled to length 1."""
    weighted = counts.sqrt() @ sparse.diags_array(inverse_frequency)
    matrix = sparse.diags_array(1 / linalg.norm(weighted, axis=1)) @ weighted
    mean, transposed = matrix.sum(axis=0) / matrix.shape[0], matrix.T
    if np.sum(mean * mean) > 1 - 1e-9:  # All rows are equal, and ARPACK rejects a matrix of zeros.
        return np.zeros(rank), np.zeros((len(mean), rank))
    # The operator projects out the direction of the mean row, which only reflects the size of an object.
    direction = mean / np.sqrt(np.sum(mean * mean))

    def project(x: Float64Array) -> Float64Array:
        projected: Float64Array = x - direction * np.sum(direction * x)
        return projected

    operator = linalg.LinearOperator(
        matrix.shape,
        matvec=lambda x: matrix @ project(x.ravel()),
        rmatvec=lambda y: project(transposed @ y.ravel()),
        dtype=float,
    )
    _, deviations, axes = linalg.svds(operator, rank, rng=np.random.default_rng(0), return_singular_vectors="vh")
    order = np.argsort(-deviations)
    axes = axes[order].T
    return deviations[order] ** 2, axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(rank)])


def find_repeated_item_columns(
    hashes: Mapping[str, HashArray], lookups: Mapping[str, Callable[[Int64Array], list[str]]]
) -> dict[str, str]:
    """Return for each column that names the same items as another, such as a code, the one with the longer strings.

    `hashes` and `lookups` hold the arguments of `fit_item_embedding` by column name.
    """

    def measure_strings(name: str) -> float:
        values, rows = np.unique(hashes[name], return_index=True)
        return float(np.mean([*map(len, lookups[name](rows[values != 0][:MEASURED_STRING_COUNT]))]))

    if len(hashes) < 2:
        return {}
    names = sorted(hashes, key=lambda name: (-measure_strings(name), name))
    originals: dict[str, str] = {}
    for index, name in enumerate(names):
        candidates = (other for other in names[:index] if other not in originals)
        if original := next((other for other in candidates if _are_equivalent(hashes[name], hashes[other])), None):
            originals[name] = original
    return originals


def _are_equivalent(left: HashArray, right: HashArray) -> bool:
    """Return whether each of two columns nearly determines the other."""
    _, rows, counts = np.unique(left * np.uint64(3) + right, return_index=True, return_counts=True)
    rows, counts = rows[np.argsort(-counts)], -np.sort(-counts)
    covered = (counts[np.unique(column[rows], return_index=True)[1]].sum() for column in (left, right))
    return bool(min(covered) >= MIN_MATCHING_SHARE * len(left))
