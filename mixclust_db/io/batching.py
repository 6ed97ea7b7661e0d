"""Regroup a stream of chunks into batches whose bounds depend only on row numbers, and process them in the background.

Fixed bounds make a model independent of the chunk sizes that a database happens to deliver.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from mixclust_db.engine.utils.arrays import Int64Array
from mixclust_db.engine.utils.threads import get_thread_count, limit_threads, submit_task
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.objects.chunks import count_values, is_object_chunk

DUCKDB_CHUNK_ROWS = 2_048  # DuckDB's vector size. Batches are multiples of it, so that its chunks are rarely split.
# Empirical limits, which trade the Python overhead per batch against memory. A value takes 8 bytes.
MAX_BATCH_ROWS = 65_536
BATCH_VALUES = 2**20  # It fits in the CPU's cache. To reach PREFERRED_BATCH_ROWS, a batch may have four times as many.
PREFERRED_BATCH_ROWS = 16_384
MAX_QUEUED_VALUES = 2**23
MAX_OBJECT_BATCH_VALUES = 2**24
MIN_BATCH_OBJECTS = 128  # However large they are, because the featurizer is calibrated on the first batch.


def compute_batch_size(width: int) -> int:
    """Return the number of rows in a batch, for rows of `width` values."""
    row_count = max(BATCH_VALUES // max(width, 1), min(PREFERRED_BATCH_ROWS, 4 * BATCH_VALUES // max(width, 1)))
    return min(MAX_BATCH_ROWS, max(1, row_count // DUCKDB_CHUNK_ROWS) * DUCKDB_CHUNK_ROWS)


class Batcher:
    """Collects chunks, and passes `consume` a batch of `first_size` rows and then batches of `size` rows.

    A batch of objects ends early once their lists hold MAX_OBJECT_BATCH_VALUES values.
    """

    def __init__(self, consume: Callable[[Chunks], None], first_size: int, size: int) -> None:
        self._consume, self._remaining_rows, self._size = consume, first_size, size
        self._chunks: list[pa.StructArray] = []
        self._object_count = self._value_count = 0
        self._has_objects: bool | None = None

    def add(self, chunk: pa.StructArray) -> None:
        """Append `chunk`, and pass on each batch that it overflows."""
        if self._has_objects is None:
            self._has_objects = is_object_chunk(chunk)
        while len(chunk) > (capacity := self._compute_capacity(chunk)):
            if capacity:
                self._chunks.append(chunk.slice(0, capacity))
            chunk, self._remaining_rows = chunk.slice(capacity), self._size
            self.flush()
        if len(chunk):
            self._chunks.append(chunk)
            self._remaining_rows -= len(chunk)
            if self._has_objects:
                self._object_count += len(chunk)
                self._value_count += int(_count_capped_values(chunk).sum())

    def flush(self) -> None:
        """Pass on the pending rows, if there are any."""
        chunks, self._chunks = self._chunks, []
        self._object_count = self._value_count = 0
        if chunks:
            self._consume(chunks)

    def _compute_capacity(self, chunk: pa.StructArray) -> int:
        """Return how many more rows the current batch takes, given that the next ones are those of `chunk`."""
        if not self._has_objects:
            return self._remaining_rows
        value_counts = self._value_count + np.cumsum(_count_capped_values(chunk))
        n_within_limit = int(np.searchsorted(value_counts, MAX_OBJECT_BATCH_VALUES))
        return min(self._remaining_rows, max(n_within_limit, MIN_BATCH_OBJECTS - self._object_count))


def _count_capped_values(objects: pa.StructArray) -> Int64Array:
    """Count each object's values, capped so that a few huge objects do not leave too few others for calibration."""
    return np.minimum(count_values(objects), MAX_OBJECT_BATCH_VALUES // 16)


class BackgroundWorker:
    """Runs tasks in order on a second thread, so that the tree is built while the source is read."""

    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._queue: deque[tuple[Future[None], int]] = deque()
        self._thread_count = get_thread_count()
        self._is_caller_waiting = False

    @property
    def is_behind(self) -> bool:
        """Whether a task is waiting for another."""
        return len(self._queue) > 1 and not self._queue[-2][0].done()

    def get_thread_share(self) -> int:
        """Return the number of threads for a task, or for the caller: half of them while both are busy."""
        is_shared = self._queue and not self._is_caller_waiting
        return max(1, self._thread_count // 2) if is_shared else self._thread_count

    def submit(self, task: Callable[[], None], value_count: int) -> None:
        """Queue `task`, which holds `value_count` values. Blocks while waiting tasks hold over MAX_QUEUED_VALUES."""

        def run_task() -> None:
            with limit_threads(self.get_thread_share):
                task()

        while self._queue and (self._queue[0][0].done() or self._queued_value_count > MAX_QUEUED_VALUES):
            self._finish_first_task()
        self._executor = self._executor or ThreadPoolExecutor(1, "mixclust")
        if self._thread_count > 1 and (future := submit_task(self._executor, run_task)):
            self._queue.append((future, value_count))
        else:
            self.wait()
            task()

    def wait(self) -> None:
        """Wait for all tasks, raising the first one's error, and end the thread."""
        while self._queue:
            self._finish_first_task()
        if self._executor:
            self._executor.shutdown()
            self._executor = None

    def _finish_first_task(self) -> None:
        self._is_caller_waiting = True
        self._queue.popleft()[0].result()
        self._is_caller_waiting = False

    @property
    def _queued_value_count(self) -> int:
        return sum(value_count for future, value_count in self._queue if not future.running())
