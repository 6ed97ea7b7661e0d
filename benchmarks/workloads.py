"""Generated tables with known clusters, and the timing functions of the speed benchmarks."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import duckdb
import numpy as np
import pyarrow as pa

CATEGORY_COUNT = 8


@dataclass(frozen=True)
class Workload:
    """Overlapping Gaussian clusters in numeric columns of different scales, with correlated categorical columns."""

    size: int  # The number of rows or, if `rows_per_object` is positive, of objects.
    n_numeric: int = 6
    n_categorical: int = 0
    k: int = 8
    rows_per_object: float = 0  # The mean.
    is_skewed: bool = False  # Object sizes follow a power law.

    @property
    def options(self) -> str:
        """The options of `fit` and `cluster` for this table, as SQL."""
        return f"k := {self.k}, " + ("object_id := 'id'" if self.rows_per_object else "exclude := ['id']")


WORKLOADS = {
    "numeric": Workload(5_000_000, n_numeric=10, k=20),
    "narrow": Workload(2_000_000, n_numeric=2, k=50),
    "wide": Workload(500_000, n_numeric=64, k=30),
    "mixed": Workload(1_000_000, n_numeric=6, n_categorical=6, k=8),
    "objects": Workload(500_000, n_numeric=4, n_categorical=1, k=6, rows_per_object=20),
}


def create_table(con: duckdb.DuckDBPyConnection, workload: Workload, seed: int = 0, name: str = "t") -> np.ndarray:
    """Create the table (id, x0.., c0..), and return the cluster of each id."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(workload.k, workload.size, p=rng.dirichlet([10] * workload.k))
    ids = np.arange(workload.size)
    if workload.rows_per_object:
        sizes = rng.pareto(1.1, workload.size) + 0.1 if workload.is_skewed else np.ones(workload.size)
        ids = rng.permutation(np.repeat(ids, np.ceil(sizes / sizes.mean() * workload.rows_per_object).astype(int)))
    cluster = truth[ids]
    centre_spread = (
        1 if workload.rows_per_object else max(2, 10 * workload.k ** (1 / workload.n_numeric) / workload.n_numeric)
    )
    columns = {"id": ids}
    for j in range(workload.n_numeric):
        values = rng.normal(0, centre_spread, workload.k)[cluster] + rng.standard_normal(len(ids))
        columns[f"x{j}"] = values * 10.0 ** (j % 4) + 100 * j
    categories = pa.array([f"level {level}" for level in range(CATEGORY_COUNT)])
    for j in range(workload.n_categorical):
        mode_codes = rng.integers(CATEGORY_COUNT, size=workload.k)[cluster]
        noise_codes = rng.integers(CATEGORY_COUNT, size=len(ids))
        columns[f"c{j}"] = categories.take(np.where(rng.random(len(ids)) < 0.7, mode_codes, noise_codes))
    con.execute(f"DROP TABLE IF EXISTS {name}")
    con.from_arrow(pa.table(columns)).create(name)
    return truth


def measure_best_time(job: Callable[[], object], repeats: int = 3, max_seconds: float = 3.0) -> float:
    """Return the shortest time of `repeats` runs of `job`. A run of `max_seconds` or longer is not repeated."""
    times: list[float] = []
    while len(times) < repeats and max(times, default=0) < max_seconds:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def time_sql(con: duckdb.DuckDBPyConnection, statement: str, repeats: int = 3) -> float:
    """Return the shortest time of `statement`, in seconds."""
    return measure_best_time(lambda: con.execute(statement).fetchall(), repeats)
