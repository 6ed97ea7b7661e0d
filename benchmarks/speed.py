"""Time mixclust, other libraries and a lower bound, from a DuckDB table to a table of labels.

    python benchmarks/speed.py [--seed N] [--size FRACTION] [--chart FILE] [WORKLOAD ...]

The time of another library (a peer; see peers.py) includes fetching, scaling, encoding, fitting, labelling and writing
back. The lower bound is mixclust's own query with an engine that does nothing. The CPU time above it is attributed to
the engine's stages by timing them on one thread. Each time is the best of three runs.
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import duckdb
import numpy as np
from peers import FULL_PEERS, PEERS, SAMPLE_PEER
from sklearn.metrics import adjusted_rand_score
from workloads import WORKLOADS, Workload, create_table, measure_best_time, time_sql

import mixclust_db
from mixclust_db.backends.duckdb.objects.grouper import ObjectGrouper
from mixclust_db.backends.duckdb.objects.store import ObjectStore
from mixclust_db.engine.cftree.builder import CFTreeBuilder
from mixclust_db.engine.utils import threads
from mixclust_db.io.objects.fit_reader import ObjectFitReader
from mixclust_db.io.scorer import Scorer
from mixclust_db.operations import fit as fit_module
from mixclust_db.operations.tree_scan import RowFitReader
from mixclust_db.udfs.scoring import VectorScorer

SAMPLED = "mixclust, sample := 100000"
STAGES = [
    ("grouping", ObjectGrouper, "update"),
    ("grouping", ObjectGrouper, "finalize"),
    ("reading", RowFitReader, "read"),
    ("reading", ObjectFitReader, "read"),
    ("tree", CFTreeBuilder, "add"),
    ("tree", CFTreeBuilder, "finish"),
    ("Phase 3", fit_module, "fit_model"),
    ("scoring", Scorer, "predict_clusters"),
    ("scoring", VectorScorer, "score"),
]
REPEATS = 3


@contextmanager
def replace_engine_with_no_ops(objects: ObjectStore | None) -> Iterator[None]:
    """Replace the engine with no-ops, so that only scans, the copies of the rows for the fit, and the write remain.

    Object ids come from `objects`, the result of an earlier grouping.
    """
    with (
        patch.object(ObjectGrouper, "update", lambda self, chunk: None),
        patch.object(ObjectGrouper, "finalize", lambda self: objects),
        patch.object(fit_module.FitAggregator, "update", lambda self, chunk: None),
        patch.object(fit_module.FitAggregator, "finalize", lambda self: ()),
        patch.object(Scorer, "__init__", lambda *arguments: None),
        patch.object(Scorer, "predict_clusters", lambda self, chunk: np.ones(len(chunk), np.int32)),
        patch.object(VectorScorer, "from_scorer", lambda *arguments: VectorScorer.__new__(VectorScorer)),
        patch.object(VectorScorer, "score", lambda self, vector, ids, *arguments: ids.fill(1) is None),
    ):
        yield


def measure_stage_times(con: duckdb.DuckDBPyConnection, statement: str) -> Counter[str]:
    """Return the CPU seconds that `statement` spends in each of `STAGES`."""
    cpu_seconds: Counter[str] = Counter()

    def wrap_with_timer(stage, function):
        def run_timed(*arguments):
            start = time.thread_time()
            result = function(*arguments)
            cpu_seconds[stage] += time.thread_time() - start
            return result

        return run_timed

    with ExitStack() as patches:
        con.execute(statement).fetchall()  # Warm up, so that page faults are not timed.
        patches.enter_context(patch.object(threads, "MAX_THREADS", 1))
        for stage, owner, name in STAGES:
            patches.enter_context(patch.object(owner, name, wrap_with_timer(stage, getattr(owner, name))))
        con.execute(statement).fetchall()
    return cpu_seconds


def compare_libraries(name: str, workload: Workload, seed: int) -> dict[str, float]:
    """Print the measurements of one workload, and return the seconds of each library."""
    con = mixclust_db.connect()
    truth = create_table(con, workload, seed)
    statement = f"CREATE OR REPLACE TABLE labels AS SELECT id, cluster FROM mixclust.cluster('t', {workload.options})"
    sampled_statement = statement.removesuffix(")") + ", sample := 100000)"
    jobs = {name: partial(run_peer, con, workload) for name, run_peer in PEERS.items()}
    jobs |= {"mixclust": partial(con.execute, statement), SAMPLED: partial(con.execute, sampled_statement)}
    con.execute(statement).fetchall()  # Compile the kernels before timing.
    seconds = {}
    for tool, job in jobs.items():
        time.sleep(0.5)  # The threads of the previous library spin for a while.
        seconds[tool] = measure_best_time(job, REPEATS, max_seconds=np.inf)
        clusters = con.sql("SELECT cluster FROM labels ORDER BY id").fetchnumpy()["cluster"]
        print(f"{name:8} {tool:27} {seconds[tool]:6.2f} s  ARI {adjusted_rand_score(truth, clusters):.3f}")
    # Capture the grouped objects, which the no-op run needs for their ids.
    grouped, finish = [None], ObjectGrouper.finalize
    with patch.object(ObjectGrouper, "finalize", lambda self: grouped.append(finish(self)) or grouped[-1]):
        con.execute(statement).fetchall()
    with replace_engine_with_no_ops(grouped[-1]):
        lower_bound = time_sql(con, statement)
    stage_times = measure_stage_times(con, statement)
    stages = ", ".join(f"{stage} {stage_seconds:.2f}" for stage, stage_seconds in stage_times.items())
    ratios = (
        f"{min(seconds[peer] for peer in FULL_PEERS) / seconds['mixclust']:.2f}x the fastest peer on all rows, "
        f"{seconds[SAMPLE_PEER] / seconds['mixclust']:.2f}x the one on a sample, "
        f"and {seconds[SAMPLE_PEER] / seconds[SAMPLED]:.2f}x that with a sample"
    )
    print(f"{name:8} {ratios}\n{name:8} lower bound {lower_bound:.2f} s; CPU seconds above it: {stages}\n")
    return seconds


def draw_chart(results: dict[str, dict[str, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 4.8), layout="constrained", facecolor="white")
    axes = figure.subplots()
    positions = np.arange(len(results))
    tools = ("mixclust", *FULL_PEERS, SAMPLED, SAMPLE_PEER)
    for index, (tool, colour) in enumerate(
        zip(tools, ("#0072B2", "#E69F00", "#999", "#56B4E9", "#CC79A7"), strict=True)
    ):
        seconds = [result[tool] for result in results.values()]
        bars = axes.barh(positions + 0.17 * (index - 2), seconds, 0.16, color=colour, label=tool)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set(yticks=positions, yticklabels=list(results), xlabel="Seconds from table to labels (shorter is better)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=float, default=1.0)
    parser.add_argument("--chart", help="draw the times into this image file")
    arguments = parser.parse_args()
    results = {}
    for name in arguments.workloads:
        workload = replace(WORKLOADS[name], size=int(WORKLOADS[name].size * arguments.size))
        results[name] = compare_libraries(name, workload, arguments.seed)
    if arguments.chart:
        draw_chart(results, arguments.chart)
