"""Time every call and method, through every interface, at three sizes and on unusual kinds of table.

    python benchmarks/wide.py [--size FRACTION] [--only calls,interfaces,shapes] [--match TEXT] [TABLE.parquet ...]

Each given table is enlarged by resampling, and timed as one more shape. It prints each measurement, and
then the ten slowest by total time and by time per value read.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow.parquet as pq
from workloads import Workload, create_table, measure_best_time, time_sql

import mixclust_db

SIZES = (1_000, 1_000_000, 10_000_000)
DEFAULT_WORKLOAD = Workload(1_000_000, n_numeric=6, n_categorical=2)
OBJECT_ID_OPTION = "object_id := 'id'"
MIN_VALUE_COUNT = 100_000  # Below this, fixed costs dominate the time per value.
MODEL_CALLS = ("clusters", "features", "info", "nodes", "profile", "choose_k", "stability")

# Each case is the generated table `base`, the query that derives the table `t` from it, and extra options.
SHAPES = {
    "500 columns": (Workload(100_000, n_numeric=450, n_categorical=50), "FROM base", ""),
    "768-number embeddings": (
        Workload(100_000, n_numeric=768),
        "SELECT id, [*COLUMNS('^x')]::FLOAT[768] AS v FROM base",
        "",
    ),
    "k = 500": (Workload(1_000_000, n_numeric=10, k=500), "FROM base", ""),
    "30% NULLs": (
        DEFAULT_WORKLOAD,
        "SELECT id, if(hash(COLUMNS('^[xc]'), id) % 10 < 3, NULL, COLUMNS('^[xc]')) FROM base",
        "",
    ),
    "100,000 text values": (
        DEFAULT_WORKLOAD,
        "SELECT *, 'v' || hash(id) % 100000 AS a, 'w' || (1e5 ** random())::INT AS b FROM base",
        "",
    ),
    "long strings": (DEFAULT_WORKLOAD, "SELECT * REPLACE (repeat(c0, 60) AS c0, repeat(c1, 60) AS c1) FROM base", ""),
    "heavy tails": (DEFAULT_WORKLOAD, "SELECT id, c0, c1, COLUMNS('^x') * (1 + 1e-3 / random()) FROM base", ""),
    "decimals, dates, enums": (
        DEFAULT_WORKLOAD,
        "SELECT id, x0::DECIMAL(12, 2) AS x0, x1::SMALLINT AS x1, DATE '2020-01-01' + x2::INT AS x2, x3 > 300 AS x3, "
        "(hash(c0) % 50)::INT AS store_id, (hash(c1) % 2)::VARCHAR::ENUM('0', '1') AS c1 FROM base",
        "",
    ),
    "1,000 string columns": (Workload(20_000, n_numeric=1, n_categorical=1_000), "FROM base", ""),
    **{
        name: (DEFAULT_WORKLOAD, f"SELECT *, {columns} FROM base", "")
        for name, columns in {
            "flags": "if(c0 < c1, 'Yes', 'No') AS a, (c0 = c1)::TINYINT AS b, if(id % 3 = 0, 'x', NULL) AS ticked",
            "ordinal scale": "['low', 'medium', 'high'][1 + (hash(c0) % 3)::INT] AS satisfaction",
            "sentinel": "if(id % 20 = 0, -999, hash(id) % 80) AS age",
            "cyclic": "(hash(c0) + id % 3) % 24 AS hour, TIME '00:00' + to_minutes(id % 1440) AS opened",
            "location": "hash(c0) % 80 + random() AS latitude, hash(c1) % 170 + random() AS longitude",
            "set": "[c0, c1] AS tags, c0 || ';' || c1 || ';' || ['a', 'b', 'c'][1 + id % 3] AS answers",
            "text": "concat_ws(' ', 'The order of', 'w' || hash(id) % 300, 'was late and', 'v' || id % 70, c0) AS note",
            "struct": "{'size': random(), 'kind': c0} AS details",
            "UUID and email": "uuid() AS customer, 'user' || id || '@example.com' AS email",
        }.items()
    },
    "sorted input": (DEFAULT_WORKLOAD, "FROM base ORDER BY c0, x0", ""),
    "Parquet": (DEFAULT_WORKLOAD, "FROM base", ""),
    "CSV": (DEFAULT_WORKLOAD, "FROM base", ""),
    "skewed object sizes": (
        replace(DEFAULT_WORKLOAD, size=100_000, rows_per_object=20, is_skewed=True),
        "FROM base",
        "",
    ),
    "1,000 partitions": (DEFAULT_WORKLOAD, "SELECT *, hash(id) % 1000 AS g FROM base", ", partition_by := 'g'"),
}


class Measurement(NamedTuple):
    name: str
    seconds: float
    value_count: int  # The number of values in the source; 0 for a call that reads only a model.


def count_values(con: duckdb.DuckDBPyConnection, workload: Workload) -> int:
    return con.sql("SELECT count(*) FROM t").fetchall()[0][0] * (workload.n_numeric + workload.n_categorical)


def build_statement(call: str, table: str = "result") -> str:
    return f"CREATE OR REPLACE TABLE {table} AS FROM mixclust.{call}"


def time_calls(
    con: duckdb.DuckDBPyConnection, label: str, value_count: int, calls: dict[str, str]
) -> Iterator[Measurement]:
    for name, statement in calls.items():
        yield Measurement(f"{label}: {name}", time_sql(con, statement), value_count)


def build_model_statements() -> dict[str, str]:
    return {
        **{name: build_statement(f"{name}('m')") for name in MODEL_CALLS},
        "recluster": build_statement("recluster('m', k := 4)"),
    }


def time_all_calls(row_count: int) -> Iterator[Measurement]:
    con, workload, label = mixclust_db.connect(), replace(DEFAULT_WORKLOAD, size=row_count), f"SQL, {row_count:,} rows"
    create_table(con, workload)
    fits = {f"fit {method}": f", method := '{method}'" for method in ("kmeans", "birch", "rccgr")}
    fits |= {"fit on a sample": ", sample := 100000", "fit with a pass": ", passes := 1"}
    calls = {
        **{name: build_statement(f"fit('t', {workload.options}{options})", "other") for name, options in fits.items()},
        "fit": build_statement(f"fit('t', {workload.options})", "m"),
        "fit with k chosen": build_statement("fit('t', exclude := ['id'])"),
        "fit with previous": build_statement("fit('t', exclude := ['id'], previous := 'm')"),
        **{name: build_statement(f"{name}('m', 't')") for name in ("reasons", "rules", "drift", "refine", "update")},
        "outcomes": build_statement("outcomes('m', 't', columns := ['x0', 'x1'])"),
        "stability of rows": build_statement("stability('m', source := 't')"),
        "exact profile": build_statement("profile('m', source := 't')"),
        "predict": build_statement("predict('m', 't')"),
        "cluster": build_statement(f"cluster('t', {workload.options})", "labelled"),
        "evaluate": build_statement("evaluate('labelled', truth := 'c0')"),
    }
    yield from time_calls(con, label, count_values(con, workload), calls)
    others = {"merge": build_statement("merge(['m', 'other'])"), "to_sql": build_statement("to_sql('m', 't')")}
    yield from time_calls(con, label, 0, {**build_model_statements(), **others})
    scoring = con.sql("FROM mixclust.to_sql('m', 't')").fetchall()[0][0]
    yield from time_calls(
        con, label, count_values(con, workload), {"plain SQL": f"CREATE OR REPLACE TABLE result AS {scoring}"}
    )

    objects = replace(workload, size=row_count // 10, rows_per_object=10)
    create_table(con, objects)
    calls = {
        "fit objects": build_statement(f"fit('t', {objects.options})", "m"),
        "predict objects": build_statement(f"predict('m', 't', {OBJECT_ID_OPTION})"),
        "cluster k_mv_rep": build_statement(f"cluster('t', {objects.options}, method := 'k_mv_rep')"),
    }
    con.execute("CREATE TABLE orders AS SELECT *, DATE '2026-01-01' + (hash(x0) % 365)::INT AS day FROM t")
    calls |= {
        "fit orders": build_statement(f"fit('orders', {objects.options}, totals := ['x0'])", "other"),
        **{
            f"{name} of orders": build_statement(f"{name}('other', 'orders')")
            for name in ("predict", "rules", "outcomes", "transitions")
        },
    }
    yield from time_calls(con, label, count_values(con, workload), calls)
    dissimilarity = build_statement(f"dissimilarity('FROM t WHERE id < 2000', {OBJECT_ID_OPTION}, top := 5)")
    yield from time_calls(con, label, 0, {"dissimilarity of 2,000 objects at most": dissimilarity})


def time_all_interfaces(row_count: int, directory: Path) -> Iterator[Measurement]:
    """Time `cluster` on the same table through each interface, including the start-up of a new process."""
    path, workload = directory / f"rows_{row_count}.duckdb", replace(DEFAULT_WORKLOAD, size=row_count)
    with mixclust_db.connect(path) as con:
        create_table(con, workload)
        value_count = count_values(con, workload)
        yield Measurement(
            f"SQL on a file, {row_count:,} rows: cluster",
            time_sql(con, build_statement(f"cluster('t', {workload.options})")),
            value_count,
        )
        cluster_in_python = partial(mixclust_db.cluster, con.table("t").to_arrow_table(), k=workload.k, exclude=["id"])
        yield Measurement(
            f"Python on an Arrow table, {row_count:,} rows: cluster", measure_best_time(cluster_in_python), value_count
        )
    (directory / "models").mkdir(exist_ok=True)
    (directory / "dbt_project.yml").write_text("{name: wide, profile: wide}")
    output = f"{{type: duckdb, path: {path.name}, plugins: [{{module: mixclust_db.dbt}}]}}"
    (directory / "profiles.yml").write_text(f"wide: {{target: a, outputs: {{a: {output}}}}}")
    model = f"{{{{ config(materialized='table') }}}} FROM mixclust.cluster('t', {workload.options})"
    (directory / "models/result.sql").write_text(model)
    commands = {
        "command line": f"-m mixclust_db cluster t --db {path.name} -k {workload.k} --exclude id "
        "--into result --replace",
        "dbt": "-m dbt.cli.main run --no-version-check",
    }
    for interface, command in commands.items():
        process_options = {"cwd": directory, "env": {**os.environ, "DO_NOT_TRACK": "1"}, "capture_output": True}
        run = partial(subprocess.run, [sys.executable, *command.split()], check=True, **process_options)
        yield Measurement(
            f"{interface} with start-up, {row_count:,} rows: cluster",
            measure_best_time(run, 2, max_seconds=10),
            value_count,
        )


def time_table_shape(label: str, size: float, directory: Path) -> Iterator[Measurement]:
    workload, query, options = SHAPES[label]
    con, workload, source = mixclust_db.connect(), replace(workload, size=int(workload.size * size)), "t"
    create_table(con, workload, name="base")
    con.execute(f"CREATE TABLE t AS {query}; DROP TABLE base")
    if label in ("Parquet", "CSV"):
        source = str(directory / f"t.{label.lower()}")
        con.execute(f"COPY t TO '{source}'").fetchall()
    predict = f"mixclust.predict('m', '{source}'" + (f", {OBJECT_ID_OPTION})" if workload.rows_per_object else ")")
    calls = {
        "fit": build_statement(f"fit('{source}', {workload.options}{options})", "m"),
        "labels": f"CREATE OR REPLACE TABLE result AS SELECT id, cluster FROM {predict}",
    }
    yield from time_calls(con, label, count_values(con, workload), calls)
    yield from time_calls(con, label, 0, build_model_statements())


def time_real_table(path: Path, size: float) -> Iterator[Measurement]:
    """Time the table in `path`, resampled to the size of DEFAULT_WORKLOAD."""
    con, row_count = mixclust_db.connect(), int(DEFAULT_WORKLOAD.size * size)
    rows = pq.read_table(path)
    con.from_arrow(rows.take(np.random.default_rng(0).integers(len(rows), size=row_count))).create("t")
    calls = {
        "fit": build_statement("fit('t', k := 8)", "m"),
        "labels": "CREATE OR REPLACE TABLE result AS SELECT _cluster FROM mixclust.predict('m', 't', prefix := '_')",
    }
    yield from time_calls(con, path.stem, row_count * rows.num_columns, calls)


def iter_measurements(sections: list[str], size: float, match: str, directory: Path) -> Iterator[Measurement]:
    sizes = [max(1_000, int(row_count * size)) for row_count in SIZES if match in f"{row_count:,} rows"]
    for row_count in sizes if "calls" in sections else ():
        yield from time_all_calls(row_count)
    for row_count in sizes if "interfaces" in sections else ():
        yield from time_all_interfaces(row_count, directory)
    for label in SHAPES if "shapes" in sections else ():
        if match in label:
            yield from time_table_shape(label, size, directory)


def print_measurement(measurement: Measurement) -> None:
    time_per_value = ""
    if measurement.value_count >= MIN_VALUE_COUNT:
        time_per_value = f"{measurement.seconds / measurement.value_count * 1e9:9.1f} ns per value"
    print(f"{measurement.name:64} {measurement.seconds:8.3f} s {time_per_value}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", type=Path)
    parser.add_argument("--size", type=float, default=1.0)
    parser.add_argument("--only", default="calls,interfaces,shapes")
    parser.add_argument("--match", default="", help="run only the sizes and shapes whose name holds this text")
    arguments = parser.parse_args()
    measurements = []
    with tempfile.TemporaryDirectory() as temp_directory:
        generated = iter_measurements(arguments.only.split(","), arguments.size, arguments.match, Path(temp_directory))
        for measurement in chain(generated, *(time_real_table(path, arguments.size) for path in arguments.tables)):
            print_measurement(measurement)
            measurements.append(measurement)
    print("\nThe ten slowest measurements")
    for measurement in sorted(measurements, key=lambda measurement: -measurement.seconds)[:10]:
        print_measurement(measurement)
    print("\nThe ten slowest per value read")
    large = [measurement for measurement in measurements if measurement.value_count >= MIN_VALUE_COUNT]
    for measurement in sorted(large, key=lambda measurement: -measurement.seconds / measurement.value_count)[:10]:
        print_measurement(measurement)
