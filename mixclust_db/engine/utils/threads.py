"""Running kernels on several threads. Tasks are independent, so no result depends on the number of threads."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise

from numba import config
from threadpoolctl import ThreadpoolController

# All three are empirical.
MAX_THREADS = 16  # The Python between the kernels limits the gain from more.
MIN_VALUES_PER_THREAD = 100_000  # Less work takes less time than waking a thread.
TASKS_PER_THREAD = 4  # Balances the load when a thread shares its core with the scan.

_THREAD_LIMIT: ContextVar[int | Callable[[], int]] = ContextVar("thread_limit", default=MAX_THREADS)


@contextmanager
def limit_threads(thread_count: int | Callable[[], int]) -> Iterator[None]:
    """Use at most `thread_count` threads within the block. A function is asked each time that threads are needed."""
    token = _THREAD_LIMIT.set(thread_count)
    try:
        yield
    finally:
        _THREAD_LIMIT.reset(token)


class _BlasLimit:
    """Limits BLAS to one thread for as long as any thread is inside the block.

    Its own threads would ignore the thread limit, and they spin for a tenth of a second after each call.

    The last thread to leave need not be the first that entered. threadpoolctl ignores all threads but the one that
    set a limit, until that one ends a `with` block of its own.
    """

    def __init__(self) -> None:
        self._lock, self._user_count = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._limiter = _find_thread_pools().limit(limits=1, user_api="blas")
                with _find_thread_pools().limit():  # Releases this thread's control, and changes no limit.
                    pass
            self._user_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                with self._limiter:  # Restores the limits, and releases control.
                    pass


ONE_BLAS_THREAD = _BlasLimit()
_find_thread_pools = cache(ThreadpoolController)


def get_thread_count() -> int:
    """Return the number of threads that a task may use."""
    limit = _THREAD_LIMIT.get()
    return int(min(config.NUMBA_NUM_THREADS, MAX_THREADS, limit() if callable(limit) else limit))


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of a process, which starts a thread only when none is idle. A fork inherits no threads."""
    return ThreadPoolExecutor(MAX_THREADS - 1, "mixclust-pool")


def submit_task(executor: ThreadPoolExecutor, task: Callable[[], None]) -> Future[None] | None:
    """Submit `task`, or return None if executors reject tasks, as they do once the main thread has ended."""
    try:
        return executor.submit(task)
    except RuntimeError:
        return None


def run_in_parallel(process_range: Callable[[int, int], None], n_items: int, values_per_item: int) -> None:
    """Call `process_range(start, stop)` on ranges that partition `range(n_items)`.

    `values_per_item` estimates the work of one item, and determines the number of threads. The calling thread takes
    every range that no other has, so it never waits for a busy pool.
    """
    n_threads = min(get_thread_count(), n_items, n_items * values_per_item // MIN_VALUES_PER_THREAD)
    if n_threads <= 1:
        process_range(0, n_items)
        return
    n_tasks = min(n_items, TASKS_PER_THREAD * n_threads)
    pending_ranges = iter(list(pairwise(n_items * task // n_tasks for task in range(n_tasks + 1))))

    def process_pending_ranges() -> None:
        with limit_threads(1):
            for start, stop in pending_ranges:
                process_range(start, stop)

    futures = [submit_task(_get_pool(os.getpid()), process_pending_ranges) for _ in range(n_threads - 1)]
    try:
        process_pending_ranges()
    finally:
        list(pending_ranges)  # After an error or an interrupt, the other threads start no further range.
        errors = [future.exception() for future in futures if future and not future.cancel()]
    for error in filter(None, errors):
        raise error


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], values_per_item: int
) -> list[Result]:
    """Return `function` of each of `items`, in order. See `run_in_parallel` for `values_per_item`."""
    results: dict[int, Result] = {}

    def map_range(start: int, stop: int) -> None:
        results.update({i: function(items[i]) for i in range(start, stop)})

    run_in_parallel(map_range, len(items), values_per_item)
    return [results[i] for i in range(len(items))]
