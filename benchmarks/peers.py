"""What a user of other libraries runs to get from the DuckDB table `t` to the table `labels`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import betula_cluster
import duckdb
import numpy as np
import pyarrow as pa
from scipy.cluster.hierarchy import cut_tree, ward
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits
from workloads import CATEGORY_COUNT, Workload

SAMPLED_ROWS_PER_CLUSTER = 256
STREAMED_BATCH_ROWS = 16_384


def build_feature_query(workload: Workload, sql_type: str = "FLOAT") -> str:
    """Return a SELECT of the id, the numbers and the category codes. An object has means, deviations and modes."""
    levels = tuple(f"level {level}" for level in range(CATEGORY_COUNT))
    codes = [f"enum_code(c{j}::ENUM{levels})" for j in range(workload.n_categorical)]
    numbers = [f"x{j}" for j in range(workload.n_numeric)]
    if workload.rows_per_object:
        numbers = [f"{function}({name})" for name in numbers for function in ("avg", "stddev_pop")]
        codes = [f"mode({code})" for code in codes]
    items = [*(f"{number}::{sql_type}" for number in numbers), *codes]
    return f"SELECT id, {', '.join(items)} FROM t" + (" GROUP BY id" if workload.rows_per_object else "")


def split_features(rows: pa.Table | pa.RecordBatch) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the numbers (d, n) and the codes of each categorical column."""
    columns = [column.to_numpy() for column in rows.columns[1:]]
    return np.stack([c for c in columns if c.dtype.kind == "f"]), [c for c in columns if c.dtype.kind != "f"]


def encode_features(rows: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the z-scored and one-hot matrix (n, D) of `rows`, and the means and deviations (d,) of the numbers."""
    numbers, codes = split_features(rows)
    means, deviations = numbers.mean(axis=1), numbers.std(axis=1)
    numbers -= means[:, None]
    numbers /= deviations[:, None]
    one_hot = np.eye(CATEGORY_COUNT, dtype=numbers.dtype)
    return np.hstack([numbers.T, *(one_hot[column] for column in codes)]), means, deviations


def store_labels(con: duckdb.DuckDBPyConnection, labels: pa.Table) -> None:
    con.register("clusters", labels)
    con.execute("CREATE OR REPLACE TABLE labels AS FROM clusters")


def run_on_all_rows(
    fit_predict: Callable[[np.ndarray, int], np.ndarray],
    con: duckdb.DuckDBPyConnection,
    workload: Workload,
    sql_type: str,
) -> None:
    rows = con.sql(build_feature_query(workload, sql_type)).to_arrow_table()
    matrix = np.ascontiguousarray(encode_features(rows)[0])
    store_labels(con, pa.table({"id": rows["id"], "cluster": fit_predict(matrix, workload.k)}))


def run_betula(con: duckdb.DuckDBPyConnection, workload: Workload) -> None:
    run_on_all_rows(lambda rows, k: betula_cluster.fit_predict(rows, n_clusters=k, n_shards=2), con, workload, "DOUBLE")


def run_scikit_learn(con: duckdb.DuckDBPyConnection, workload: Workload) -> None:
    run_on_all_rows(lambda rows, k: KMeans(k, random_state=0).fit_predict(rows), con, workload, "FLOAT")


def run_on_sample(con: duckdb.DuckDBPyConnection, workload: Workload) -> None:
    """Run k-means on a few thousand rows, and label batches of all rows by a matrix product on two threads."""
    source, k = f"({build_feature_query(workload)})", workload.k
    if workload.rows_per_object:
        con.execute(f"CREATE OR REPLACE TEMP TABLE objects AS FROM {source}")
        source = "objects"
    step = max(1, workload.size // (SAMPLED_ROWS_PER_CLUSTER * k))
    sample, means, deviations = encode_features(con.sql(f"FROM {source} WHERE id % {step} = 0").to_arrow_table())
    # Merging surplus centres misses fewer clusters than restarts do.
    surplus = KMeans(3 * k, n_init=1, max_iter=10, random_state=0).fit(sample).cluster_centers_
    membership = np.eye(k)[cut_tree(ward(surplus), k).ravel()].T
    initial = membership @ surplus / membership.sum(axis=1, keepdims=True)
    centres = KMeans(k, init=initial, max_iter=10).fit(sample).cluster_centers_
    slopes = centres[:, : len(means)].T / deviations[:, None]
    intercepts = -(centres**2).sum(axis=1) / 2 - means @ slopes
    category_gains = centres[:, len(means) :].T.reshape(-1, CATEGORY_COUNT, k)

    def label_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        numbers, codes = split_features(batch)
        gains = numbers.T @ slopes
        gains += intercepts
        for column_gains, column in zip(category_gains, codes, strict=True):
            gains += column_gains.take(column, axis=0)
        return pa.record_batch({"id": batch["id"], "cluster": gains.argmax(axis=1).astype(np.int32)})

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(2) as pool:
        batches = list(pool.map(label_batch, con.sql(f"FROM {source}").to_arrow_reader(STREAMED_BATCH_ROWS)))
    store_labels(con, pa.Table.from_batches(batches))


FULL_PEERS = {"betula-cluster": run_betula, "scikit-learn": run_scikit_learn}
SAMPLE_PEER = "k-means on a sample"
PEERS = {**FULL_PEERS, SAMPLE_PEER: run_on_sample}
