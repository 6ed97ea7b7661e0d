"""From a PostgreSQL table to a labelled table: mixclust compared with pandas and scikit-learn's KMeans.

Usage, from the repository's root: python -m benchmarks.postgres [ROWS] [--seed N]

It starts a temporary server with default settings, and creates a table with 6 numeric and 6 categorical columns in 8
clusters. Each pipeline runs once, in a separate process, after a warm-up on a small table. The pandas pipelines read
the table, scale and encode it, run KMeans, copy (id, cluster) back, and join that to the table.
Memory is the peak resident size of the Python process.
"""

import argparse
import multiprocessing
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from tests.backends.adbc.server import build_url, connect_to_server, fetch_arrow, run_postgres, run_script

K, N_NUMERIC, N_CATEGORICAL, CATEGORY_COUNT = 8, 6, 6, 8
BATCH_ROWS = 500_000
WARM_UP_ROWS = 150_000


def fill_table(url, row_count, seed):
    """Create the tables `t` and `warm_up`, and return the true cluster of each id."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(K, row_count, p=rng.dirichlet(np.full(K, 10)))
    centres, mode_codes = rng.normal(0, 2.3, (N_NUMERIC, K)), rng.integers(CATEGORY_COUNT, size=(N_CATEGORICAL, K))
    scales, values = 10.0 ** rng.integers(-1, 4, N_NUMERIC), pa.array([f"value {v}" for v in range(CATEGORY_COUNT)])
    with connect_to_server(url) as connection, connection.cursor() as cursor:
        for start in range(0, row_count, BATCH_ROWS):
            clusters = truth[start : start + BATCH_ROWS]
            columns = {"id": start + np.arange(len(clusters))}
            for j in range(N_NUMERIC):
                columns[f"x{j}"] = (centres[j, clusters] + rng.normal(size=len(clusters))) * scales[j]
            for j in range(N_CATEGORICAL):
                is_mode = rng.random(len(clusters)) < 0.7
                columns[f"c{j}"] = values.take(
                    np.where(is_mode, mode_codes[j, clusters], rng.integers(CATEGORY_COUNT, size=len(clusters)))
                )
            cursor.adbc_ingest("t", pa.table(columns), mode="create_append")
    run_script(url, f"CREATE TABLE warm_up AS SELECT * FROM t LIMIT {WARM_UP_ROWS}")
    run_script(url, "VACUUM ANALYZE")
    return truth


def run_mixclust(url, table, record_step, sample=None, outputs=None):
    from mixclust_db import warehouse

    model = warehouse.fit(url, table, k=K, exclude=["id"], sample=sample)
    record_step("fit")
    warehouse.predict(url, model, table, into="labelled", outputs=outputs)
    record_step("predict")


def run_pandas(url, table, record_step, driver):
    import pandas as pd
    import psycopg2
    from sklearn.cluster import KMeans
    from sklearn.compose import make_column_transformer
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    warnings.filterwarnings("ignore", "pandas only supports")
    with connect_to_server(url) if driver == "ADBC" else psycopg2.connect(url) as connection:
        frame = pd.read_sql_query(f"SELECT * FROM {table}", connection)
    record_step("read")
    encoder = make_column_transformer(
        (StandardScaler(), [f"x{j}" for j in range(N_NUMERIC)]),
        (OneHotEncoder(sparse_output=False), [f"c{j}" for j in range(N_CATEGORICAL)]),
    )
    labels = KMeans(K, random_state=0).fit_predict(encoder.fit_transform(frame))
    record_step("cluster")
    with connect_to_server(url) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("labels", pa.table({"id": frame["id"], "cluster": labels}))
    record_step("copy")
    run_script(url, f"CREATE TABLE labelled AS SELECT * FROM {table} JOIN labels USING (id)")
    record_step("join")


PIPELINES = {
    "mixclust": run_mixclust,
    "mixclust, no scores": partial(run_mixclust, outputs=["cluster"]),  # The columns that the pandas pipelines write.
    "mixclust, 2% sample": partial(run_mixclust, sample=0.02),
    "pandas on ADBC": partial(run_pandas, driver="ADBC"),
    "pandas on psycopg2": partial(run_pandas, driver="psycopg2"),
}


def measure_pipeline(name, url):
    """Return the seconds of each step of the pipeline `name`, and the peak memory in MB."""
    for table in ("warm_up", "t"):
        run_script(url, "DROP TABLE IF EXISTS labelled, labels")
        run_script(url, "CHECKPOINT")
        end_times = {"": time.perf_counter()}
        PIPELINES[name](url, table, lambda step, end_times=end_times: end_times.update({step: time.perf_counter()}))
    peak_mb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    steps, seconds = list(end_times)[1:], np.diff(list(end_times.values()))
    return dict(zip(steps, seconds, strict=True)), peak_mb


def main():
    from sklearn.metrics import adjusted_rand_score

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="?", type=int, default=5_000_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with run_postgres() as socket_directory:
        url, times = build_url(socket_directory), {}
        truth = fill_table(url, arguments.rows, arguments.seed)
        for name in PIPELINES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                times[name], peak_mb = process.submit(measure_pipeline, name, url).result()
            ids, clusters = (column.to_numpy() for column in fetch_arrow(url, "SELECT id, cluster FROM labelled"))
            steps = ", ".join(f"{step} {seconds:.1f}" for step, seconds in times[name].items())
            ari = adjusted_rand_score(truth[ids], clusters)
            total = sum(times[name].values())
            print(f"{name:20} {total:6.1f} s  ARI {ari:.3f}  {peak_mb:6.0f} MB  ({steps})", flush=True)
    mixclust_seconds = sum(times["mixclust"].values())
    for name, steps in times.items():
        if "join" in steps:
            total = sum(steps.values())
            speedup, speedup_without_join = total / mixclust_seconds, (total - steps["join"]) / mixclust_seconds
            print(f"{speedup:.2f}x as fast as {name}; {speedup_without_join:.2f}x if it skips the join")


if __name__ == "__main__":
    main()
