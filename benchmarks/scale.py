"""Measure start-up time, small-table latency, scaling with rows and columns, peak memory, and time against kmodes.

python benchmarks/scale.py [startup] [small] [growth] [cores] [memory] [prototypes]
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from workloads import WORKLOADS, Workload, create_table, measure_best_time, time_sql

import mixclust_db

MIXED = Workload(1_000, n_numeric=6, n_categorical=6)
FIRST_RESULT_PROGRAM = """
import time
start = time.perf_counter()
import mixclust_db
con = mixclust_db.connect()
con.execute("CREATE TABLE t AS SELECT range % 3 + sin(range) AS x, 'v' || range % 5 AS c FROM range({row_count})")
con.execute("FROM mixclust.cluster('t', k := 3)").fetchall()
print(time.perf_counter() - start)
"""
ONE_WORKLOAD_PROGRAM = """
from scale import Workload, time_cluster
print(time_cluster({workload!r}))
"""
# The source is a view that stores nothing and the labels go to a file, so the peak is mixclust's and DuckDB's buffers.
PEAK_MEMORY_PROGRAM = """
import time, mixclust_db
con = mixclust_db.connect(config={{"memory_limit": "1GB"}})
con.execute("SET enable_progress_bar = false")
con.execute('''CREATE VIEW t AS SELECT {id} AS id, {id} % 8 * 5 + hash(range) % 1000 / 250 AS x,
    hash({id} % 8) % 30 + hash(-range) % 1000 / 250 AS y, 'v' || {id} % 4 AS c FROM range({row_count})''')
start = time.perf_counter()
con.execute("COPY (SELECT id, cluster FROM mixclust.cluster('t', k := 8, {option})) TO 'labels.parquet'").fetchall()
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e3  # Linux only.
print(f"{{time.perf_counter() - start:.1f}} s, peak {{peak:.0f}} MB")
"""


def run_python(program: str, **settings) -> str:
    """Run `program` in a new process, with the `subprocess.run` arguments `settings`, and return its output."""
    return subprocess.run(
        [sys.executable, "-c", program], check=True, capture_output=True, text=True, **settings
    ).stdout


def time_cluster(workload: Workload, options: str | None = None) -> float:
    with mixclust_db.connect(config={"threads": os.process_cpu_count()}) as con:
        con.execute("SET enable_progress_bar = false")
        create_table(con, workload)
        call = f"mixclust.cluster('t', {options or workload.options})"
        return time_sql(con, f"CREATE OR REPLACE TABLE labels AS SELECT id, cluster FROM {call}", 5)


def measure_startup() -> None:
    for row_count in (1_000, 300_000):
        with tempfile.TemporaryDirectory() as cache_directory:
            run = partial(
                run_python,
                FIRST_RESULT_PROGRAM.format(row_count=row_count),
                env={**os.environ, "NUMBA_CACHE_DIR": cache_directory},
            )
            first, *later = (float(run().split()[-1]) for _ in range(4))
            print(
                f"Import and first result, {row_count:,} rows: {first:.1f} s the first time, then {min(later):.2f} s, "
                f"or {measure_best_time(run):.2f} s including interpreter start-up and exit"
            )


def measure_small_table() -> None:
    seconds_without_k = time_cluster(MIXED, "exclude := ['id']")
    print(f"1,000 mixed rows: {time_cluster(MIXED):.3f} s with k given, {seconds_without_k:.3f} s with k chosen")


def measure_scaling() -> None:
    rows, columns = replace(MIXED, size=1_000_000), Workload(200_000, n_numeric=50)
    for name, pair in {
        "1M to 10M mixed rows": (rows, replace(rows, size=10_000_000)),
        "50 to 500 columns": (columns, replace(columns, n_numeric=500)),
    }.items():
        before, after = map(time_cluster, pair)
        print(f"{name}: {before:.2f} s to {after:.2f} s, {after / before:.1f} times")


def measure_cores() -> None:
    """Time one core against two. Amdahl's law turns their ratio into a serial share."""
    for name, workload in WORKLOADS.items():
        program = ONE_WORKLOAD_PROGRAM.format(workload=workload)
        one, two = (
            float(
                run_python(f"import os; os.sched_setaffinity(0, range({count}))\n{program}", cwd=Path(__file__).parent)
            )
            for count in (1, 2)
        )
        serial_share = 2 * two / one - 1
        print(
            f"{name}: {one:.2f} s on one core and {two:.2f} s on two, {one / two:.2f} times; serial share "
            f"{serial_share:.0%}, which predicts {1 / (serial_share + (1 - serial_share) / 16):.1f} times on 16"
        )


def measure_memory() -> None:
    rows = {"id": "range", "option": "exclude := ['id']"}
    cases = [("rows", 10**6, rows), ("rows", 10**8, rows)]
    for size in (20, 1_000, 100_000):
        objects = {"id": f"(range * 7919 % {5 * 10**7 // size})", "option": "object_id := 'id'"}
        cases.append((f"rows as objects of {size:,}", 5 * 10**7, objects))
    for label, row_count, parameters in cases:
        with tempfile.TemporaryDirectory() as directory:
            output = run_python(PEAK_MEMORY_PROGRAM.format(row_count=row_count, **parameters), cwd=directory)
        print(f"{row_count:,} {label} under a 1 GB limit: {output}", end="")


def compare_k_prototypes() -> None:
    from kmodes.kprototypes import KPrototypes

    workload = replace(MIXED, size=20_000)
    with mixclust_db.connect() as con:
        create_table(con, workload)
        frame = con.sql("SELECT * EXCLUDE (id) FROM t").df()
    numeric_names = frame.columns[: workload.n_numeric]
    frame[numeric_names] = (frame[numeric_names] - frame[numeric_names].mean()) / frame[numeric_names].std()
    categorical_indices = list(range(workload.n_numeric, workload.n_numeric + workload.n_categorical))
    peer_seconds = measure_best_time(
        lambda: KPrototypes(workload.k, random_state=0).fit_predict(frame, categorical=categorical_indices)
    )
    seconds = time_cluster(workload)
    ratio = peer_seconds / seconds
    print(f"20,000 mixed rows: {seconds:.3f} s, and kmodes.KPrototypes {peer_seconds:.1f} s, {ratio:.0f} times as long")


BENCHMARKS = {
    "startup": measure_startup,
    "small": measure_small_table,
    "growth": measure_scaling,
    "cores": measure_cores,
    "memory": measure_memory,
    "prototypes": compare_k_prototypes,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
