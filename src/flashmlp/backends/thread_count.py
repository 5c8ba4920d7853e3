"""Resolve `n_jobs` to a number of threads."""

import os
import time
from functools import cache, lru_cache
from numbers import Integral

from flashmlp.errors import FlashMLPError
from flashmlp.resources import get_cpu_limit

CACHE_PERIOD_BITS = 20  # 2^20 nanoseconds are about a millisecond.
# A prediction within both limits is too short for a second thread.
MAX_SERIAL_ROW_COUNT, MAX_SERIAL_PARAMETER_BYTES = 8, 560_000


def get_thread_count(n_jobs: int | None) -> int:
    """None means the cores that this process may use, or OMP_NUM_THREADS, which joblib sets in its workers.

    As in scikit-learn, -1 means all cores and -2 all but one.
    """
    cpu_count = _get_cached_cpu_limit()
    if n_jobs is None:
        requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        return min(cpu_count, int(requested)) if requested.isdecimal() and int(requested) else cpu_count
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise FlashMLPError(f"n_jobs must be None or an integer other than 0, not {n_jobs!r}.")
    return min(n_jobs, cpu_count) if n_jobs > 0 else max(1, cpu_count + 1 + n_jobs)


def get_prediction_thread_count(n_jobs: int | None, row_count: int, parameter_bytes: int = 0) -> int:
    """The result is cached briefly, because reading the environment takes a tenth of a small prediction's time."""
    if row_count <= MAX_SERIAL_ROW_COUNT and parameter_bytes <= MAX_SERIAL_PARAMETER_BYTES:
        return 1
    return _get_cached_thread_count(time.perf_counter_ns() >> CACHE_PERIOD_BITS, n_jobs)


@cache
def _get_cached_cpu_limit() -> int:
    return get_cpu_limit()


@lru_cache(maxsize=8, typed=True)
def _get_cached_thread_count(period_index: int, n_jobs: int | None) -> int:
    return get_thread_count(n_jobs)
