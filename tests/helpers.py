"""Seeded test data, and helpers that load it and fetch results."""

import re
from contextlib import contextmanager

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import adjusted_rand_score as ari

from mixclust_db.backends.duckdb.sources import build_table_expression

__all__ = ["ari"]


def create_blobs(n=600, k=3, numbers=2, texts=0, seed=0, gap=12.0):
    """Return the columns x0.. (numeric) and c0.. (strings) of k normal blobs of descending size, and the labels."""
    random = np.random.default_rng(seed)
    sizes = np.linspace(2, 1, k)
    truth = random.choice(k, n, p=sizes / sizes.sum())
    columns = {f"x{j}": gap * random.permutation(k)[truth] + random.normal(size=n) for j in range(numbers)}
    for j in range(texts):
        codes = np.where(random.random(n) < 0.9, truth, random.integers(k, size=n))
        columns[f"c{j}"] = np.array([f"value {code}" for code in range(k)])[codes]
    return columns, truth


def load_table(con, columns, name="t"):
    """Create or replace a table from a dict of columns."""
    con.register("_loading", pa.table(columns))
    con.execute(f"CREATE OR REPLACE TABLE {name} AS FROM _loading")
    con.unregister("_loading")


def read_source(path):
    """Return the relation that a call reads for the file at `path`."""
    return duckdb.connect().sql(f"FROM {build_table_expression(path, 'source', True)}")


def fetch_column(con, query):
    """Return the first column of `query` as a list."""
    return [row[0] for row in con.execute(query).fetchall()]


def fetch_records(con, query):
    """Return the rows of `query` as dicts."""
    return con.sql(query).to_arrow_table().to_pylist()


def fetch_labels(con, call):
    """Return the clusters of a call such as "cluster('t', k := 3)", in row order; 0 for NULL."""
    return con.sql(f"SELECT coalesce(cluster, 0) AS c FROM mixclust.{call}").fetchnumpy()["c"]


@contextmanager
def assert_raises_error(*words):
    """Assert that the block raises a mixclust error that contains `words`, with no traceback and no generated SQL."""
    with pytest.raises(duckdb.Error) as caught:
        yield
    message = str(caught.value)
    assert "mixclust: " in message, message
    assert not re.search(r"Traceback|\.py\b|Python exception|_mixclust_", message), message
    for word in words:
        assert word in message, message
