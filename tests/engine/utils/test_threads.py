import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from mixclust_db.engine.utils.threads import ONE_BLAS_THREAD, get_thread_count, limit_threads, map_in_parallel

LARGE = 10**9


def test_results_keep_their_order_and_nested_calls_use_one_thread():
    def process_item(item):
        return item, map_in_parallel(lambda _: threading.get_ident(), range(4), LARGE) == [threading.get_ident()] * 4

    assert map_in_parallel(process_item, range(100), LARGE) == [(item, True) for item in range(100)]


def test_error_of_any_item_reaches_the_caller():
    for failing_item in range(8):
        with pytest.raises(ZeroDivisionError):
            map_in_parallel(lambda item, failing=failing_item: 1 / (item - failing), range(8), LARGE)


def test_thread_limit_ends_with_its_block():
    thread_count = get_thread_count()
    with limit_threads(1):
        assert set(map_in_parallel(lambda _: threading.get_ident(), range(50), LARGE)) == {threading.get_ident()}
    assert get_thread_count() == thread_count


def list_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]]


def test_blas_threads_are_restored_by_another_thread_than_the_first():
    thread_counts = list_thread_counts()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(ONE_BLAS_THREAD.__enter__).result()
        with ONE_BLAS_THREAD:
            executor.submit(ONE_BLAS_THREAD.__exit__).result()
            assert list_thread_counts() == [1]
        assert list_thread_counts() == thread_counts
        with threadpool_limits(3, "blas"):
            assert list_thread_counts() == [3]


def test_blas_threads_are_restored_after_the_outermost_block():
    with threadpool_limits(2, "blas"):
        with ONE_BLAS_THREAD:
            with ONE_BLAS_THREAD:
                assert list_thread_counts() == [1]
            assert list_thread_counts() == [1]
        assert list_thread_counts() == [2]
