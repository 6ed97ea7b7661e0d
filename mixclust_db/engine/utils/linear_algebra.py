"""Gram matrices and principal axes."""

import numpy as np

from mixclust_db.engine.utils.arrays import Float64Array
from mixclust_db.engine.utils.threads import ONE_BLAS_THREAD

# Above this many rows and columns, a full eigendecomposition takes longer than subspace iteration.
MAX_EXACT_SIZE = 200
# The values that Halko, Martinsson and Tropp (2011) recommend for slowly decaying spectra.
SUBSPACE_ITERATIONS, OVERSAMPLING = 3, 10
MIN_RELATIVE_VARIANCE = 1e-10  # Of the first axis. Below it, an eigenvalue is mostly rounding error.


def compute_gram(vectors: Float64Array) -> Float64Array:
    """Return `vectors @ vectors.T`. It uses one thread, because the rounding of BLAS depends on their number."""
    with ONE_BLAS_THREAD:
        return vectors @ vectors.T


def compute_principal_axes(matrix: Float64Array, max_count: int) -> tuple[Float64Array, Float64Array]:
    """Return the largest eigenvalues (c,) of `matrix.T @ matrix`, and their eigenvectors (D, c).

    `matrix` is (m, D). c is at most `max_count`, and at most the numerical rank.
    """
    m, width = matrix.shape
    basis = None
    if min(m, width) > max(MAX_EXACT_SIZE, max_count + OVERSAMPLING):
        basis = matrix.T @ np.random.default_rng(0).normal(size=(m, max_count + OVERSAMPLING))
        for _ in range(SUBSPACE_ITERATIONS):
            basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    elif m < width:
        basis = np.linalg.qr(matrix.T)[0]
    variances, axes = np.linalg.eigh(compute_gram((matrix if basis is None else matrix @ basis).T))
    count = min(max_count, np.count_nonzero(variances > MIN_RELATIVE_VARIANCE * variances.max(initial=0)))
    variances, axes = variances[::-1][:count], axes[:, ::-1][:, :count]
    return variances, axes if basis is None else basis @ axes
