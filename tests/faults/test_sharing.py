"""Sharing a process with others: forks, threads, the floating-point mode, and memory over many fits."""

import ctypes
import ctypes.util
import errno
import gc
import multiprocessing
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from engines import COMPILED_DEVICES
from faults.processes import IS_WINDOWS, count_settled_threads, get_resource_usage, requires_fork, run_in_subprocess

from flashmlp import Activation, MLPClassifier, MLPRegressor, Network, TabularRegressor
from flashmlp.backends import thread_count
from flashmlp.backends.cpu.kernels import thread_pool
from flashmlp.backends.cpu.runtime import autotuning, launch

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(600, 8))
Y = X[:, 0] * X[:, 1]
FE_UPWARD = 0x200 if IS_WINDOWS else 0x800  # On x86.
MODELS = {
    "Network": lambda: Network([256, 256], epochs=2, batch_size=200, random_state=0, n_jobs=2),
    "MLP": lambda: MLPRegressor(max_iter=2, random_state=0, n_jobs=2),
    "tabular": lambda: TabularRegressor(preset="fast", hidden=(8,), epochs=2, random_state=0, n_jobs=2),
}


def fit_and_predict(name):
    return MODELS[name]().fit(X, Y).predict(X)


def create_forked_pool():
    """These tests fork a multi-threaded process on purpose."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is multi-threaded, use of fork", DeprecationWarning)
        return multiprocessing.get_context("fork").Pool(1)


def fit_around_forks(name):
    """The second fork happens while another thread is training."""
    results = [fit_and_predict(name)]
    training_thread = threading.Thread(target=Network([64], epochs=2000).fit, args=(X, Y))
    for prepare_fork in lambda: None, training_thread.start:
        prepare_fork()
        with create_forked_pool() as pool:
            results.append(pool.apply_async(fit_and_predict, (name,)).get(100))
    training_thread.join()
    return results


@requires_fork
@pytest.mark.parametrize("name", MODELS)
def test_fit_after_fork_equals_the_parents(name):
    assert len({result.tobytes() for result in run_in_subprocess(fit_around_forks, name)}) == 1


@pytest.mark.parametrize("name", MODELS)
def test_many_threads_predict_on_one_model(name):
    model, expected = MODELS[name]().fit(X, Y), fit_and_predict(name)
    row_slices = [slice(start, start + size) for start in range(0, 300, 3) for size in (1, 5, 300)]
    with ThreadPoolExecutor(8) as pool:
        for row_slice, actual in zip(
            row_slices, pool.map(lambda row_slice: model.predict(X[row_slice]), row_slices), strict=True
        ):
            np.testing.assert_array_equal(actual, expected[row_slice])


def predict_wide_row(_=None):
    network = Network([1000, 1000], random_state=0, n_jobs=2).build(8)
    return {network.predict(X[:1]).tobytes() for _ in range(50)}


def share_thread_pool():
    """The fork happens while a pool thread is idle."""
    initial_thread_count, results = count_settled_threads(), predict_wide_row()
    if not IS_WINDOWS:
        with create_forked_pool() as pool:
            results |= pool.apply_async(predict_wide_row).get(100)
    with ThreadPoolExecutor(6) as pool:
        results = results.union(*pool.map(predict_wide_row, range(12)))
    return len(results), count_settled_threads() <= initial_thread_count


def test_pool_threads_serve_threads_and_forks_and_then_exit():
    assert run_in_subprocess(share_thread_pool) == (1, True)


def get_thread_affinities(allowed_cpus):
    os.sched_setaffinity(0, allowed_cpus)
    thread_pool.IDLE_SPIN_COUNT = 10**9
    predict_wide_row()
    thread_ids = [int(task.name) for task in Path("/proc/self/task").iterdir()]
    return os.sched_getaffinity(0), os.sched_getaffinity(max(thread_ids))


@pytest.mark.skipif(sys.platform != "linux", reason="thread affinity is set only on Linux")
@pytest.mark.parametrize("cpu_count", [1, None])
def test_pool_thread_inherits_the_affinity_of_its_caller(cpu_count):
    allowed_cpus = set(sorted(os.sched_getaffinity(0))[:cpu_count])
    assert run_in_subprocess(get_thread_affinities, allowed_cpus) == (allowed_cpus, allowed_cpus)


def run_with_failing_thread_creation(row_count):
    fail_thread_creation = ctypes.CFUNCTYPE(ctypes.c_ssize_t)(lambda: -1 if IS_WINDOWS else errno.EAGAIN)
    address = ctypes.cast(fail_thread_creation, ctypes.c_void_p).value
    functions = launch._get_system_functions() | {"create_thread": address}
    launch._get_system_functions = lambda: functions
    autotuning.MIN_SECONDS_PER_NEW_THREAD, thread_count._get_cached_cpu_limit = 1e-12, lambda: 2
    network = Network([1000, 1000], batch_size=200, epochs=50).build(8)
    with pytest.raises(RuntimeError, match="could not start a thread"):
        network.predict(X[:row_count]) if row_count else network.fit(X, Y)


@pytest.mark.parametrize("row_count", [0, 1, 600])
def test_failed_thread_creation_raises_instead_of_hanging(row_count):
    run_in_subprocess(run_with_failing_thread_creation, row_count)


@pytest.mark.parametrize(
    ("omp_num_threads", "n_jobs", "expected"), [("", None, 8), ("3,1", None, 3), ("99", None, 8), ("1", -2, 7)]
)
def test_thread_count_follows_the_environment(monkeypatch, omp_num_threads, n_jobs, expected):
    monkeypatch.setattr(thread_count, "_get_cached_cpu_limit", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)
    monkeypatch.setattr(
        thread_count,
        "time",
        SimpleNamespace(perf_counter_ns=lambda: hash(omp_num_threads) << thread_count.CACHE_PERIOD_BITS),
    )
    assert thread_count.get_thread_count(n_jobs) == thread_count.get_prediction_thread_count(n_jobs, 1000) == expected


def test_concurrent_fits_equal_sequential_fits():
    with ThreadPoolExecutor(6) as pool:
        for name, actual in zip([*MODELS] * 2, pool.map(fit_and_predict, [*MODELS] * 2), strict=True):
            np.testing.assert_array_equal(actual, fit_and_predict(name))


@pytest.mark.parametrize("device", COMPILED_DEVICES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_subnormals_are_flushed_only_inside_kernels(device, dtype):
    smallest = np.full((20, 1), np.finfo(dtype).smallest_normal)
    network = Network([Activation(lambda z: z * 0.25)], precision=dtype.__name__, device=device).build(1)
    assert not network.hidden_features(smallest).any()
    network.fit(X[:40, :1], Y[:40])
    assert (smallest * 0.25 * 4 == smallest).all()


def divide_around_a_fit(mode):
    libm = ctypes.CDLL("ucrtbase" if IS_WINDOWS else ctypes.util.find_library("m"))
    is_mode_set, one, three = libm.fesetround(mode) == 0, float(len("a")), float(len("abc"))
    quotient_before = one / three
    fit_and_predict("Network")
    return is_mode_set, quotient_before, one / three


def test_fit_preserves_the_rounding_mode():
    is_mode_set, quotient_before, quotient_after = run_in_subprocess(divide_around_a_fit, FE_UPWARD)
    if not is_mode_set:
        pytest.skip("FE_UPWARD has the value for x86")
    assert quotient_after == quotient_before > 1 / 3


def measure_usage_over_fits():
    """Return the usage once the plan caches are full, and after 1,000 more fits with distinct rates and seeds."""
    rng, samples = np.random.default_rng(0), []
    for shape_count, repeat_count in (140, 1), (125, 8):
        for width, row_count in rng.integers([2, 20], [60, 200], (shape_count, 2)).tolist():
            for seed in rng.integers(10**6, size=repeat_count).tolist():
                rate, x, y = 1e-3 + 1e-9 * seed, X[:row_count], Y[:row_count] > 0
                if width % 2:
                    model = MLPClassifier((width,), alpha=rate, learning_rate_init=rate, max_iter=1, random_state=seed)
                else:
                    model = Network([width], dropout=1 / row_count, learning_rate=rate, epochs=1, random_state=seed)
                model.fit(x, y).predict(x)
        gc.collect()
        samples.append(np.array(get_resource_usage()[1:]))
    return samples


def test_thousand_fits_grow_neither_memory_nor_threads():
    initial_usage, final_usage = run_in_subprocess(measure_usage_over_fits)
    memory_growth, thread_growth, file_growth = final_usage - initial_usage
    assert (thread_growth, file_growth) == (0, 0)
    assert memory_growth < 8_000_000  # A few new tile shapes are compiled.
