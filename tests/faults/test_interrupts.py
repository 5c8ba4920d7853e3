"""Ctrl-C, kills and full disks. timing.py times the same jobs."""

import os
import signal
import threading
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import numpy as np
import pytest
from faults.processes import IS_WINDOWS, count_settled_threads, run_in_subprocess, send_sigint_after
from threadpoolctl import threadpool_limits

from flashmlp import MLPClassifier, MLPRegressor, Network, TabularRegressor, load

X = np.random.default_rng(0).normal(size=(400, 8))
Y, MAX_EPOCH_COUNT, LARGE_LAYERS = X[:, 0] * X[:, 1], 10**7, [2000] * 4


def repeat_first_row(row_count):
    return np.broadcast_to(X[0], (row_count, X.shape[1]))


# Each creates a job that would run for minutes.
JOBS = {
    "Network": lambda n_jobs: partial(Network(epochs=MAX_EPOCH_COUNT, n_jobs=n_jobs).fit, X, Y),
    "wide Network": lambda n_jobs: partial(
        Network([1000] * 2, epochs=MAX_EPOCH_COUNT, batch_size=200, n_jobs=n_jobs).fit, X, Y
    ),
    "full batch": lambda n_jobs: partial(
        Network(LARGE_LAYERS, batch_size=None, n_jobs=n_jobs).fit, repeat_first_row(20_000), np.zeros(20_000)
    ),
    "L-BFGS": lambda n_jobs: partial(
        MLPRegressor(hidden_layer_sizes=(500, 500), solver="lbfgs", max_iter=MAX_EPOCH_COUNT, tol=0, n_jobs=n_jobs).fit,
        X,
        Y,
    ),
    "MLP": lambda n_jobs: partial(
        MLPClassifier(max_iter=MAX_EPOCH_COUNT, n_iter_no_change=MAX_EPOCH_COUNT, n_jobs=n_jobs).fit, X, Y > 0
    ),
    "tabular": lambda n_jobs: partial(TabularRegressor(epochs=10**5, n_jobs=n_jobs).fit, X, Y),
    "predict": lambda n_jobs: partial(Network(LARGE_LAYERS, n_jobs=n_jobs).build(8).predict, repeat_first_row(10**8)),
}


def interrupt_job(name, thread_count):
    """Return the names of the remaining Python threads, and whether all native threads have exited."""
    threadpool_limits(1)  # OpenBLAS would start threads of its own.
    job, initial_thread_count = JOBS[name](thread_count), count_settled_threads()
    timer = send_sigint_after(0.3)
    with pytest.raises(KeyboardInterrupt):
        job()
    timer.join()
    return [thread.name for thread in threading.enumerate()], count_settled_threads() <= initial_thread_count


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize("name", JOBS)
def test_ctrl_c_propagates_and_leaves_no_thread(name, thread_count):
    assert run_in_subprocess(interrupt_job, name, thread_count) == (["MainThread"], True)


def predict_around_an_interrupt():
    network = Network(LARGE_LAYERS, n_jobs=2).build(8)
    expected = network.predict(X)
    send_sigint_after(0.1)
    with pytest.raises(KeyboardInterrupt):
        network.predict(repeat_first_row(10**8))
    return expected, network.predict(X)


def test_interrupted_prediction_does_not_affect_the_next():
    np.testing.assert_array_equal(*run_in_subprocess(predict_around_an_interrupt))


def write_with_fault(fault, method, path):
    """The fault occurs when the new file has 2,000 bytes."""
    import resource

    network = Network([300]).build(8)
    # Python ignores this signal, and then sees the error of a full disk. By default it kills at once.
    signal.signal(
        signal.SIGXFSZ, {"kill": signal.SIG_DFL, "full": signal.SIG_IGN}.get(fault, signal.default_int_handler)
    )
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # pytest's capture is a file too.
    with pytest.raises(KeyboardInterrupt if fault == "Ctrl-C" else OSError):
        getattr(network, method)(path)


@pytest.mark.skipif(IS_WINDOWS, reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize(("method", "name"), [("save", "model.flashmlp"), ("export", "model.c")])
@pytest.mark.parametrize("fault", ["kill", "full", "Ctrl-C"])
def test_fault_while_writing_leaves_the_original_file_intact(tmp_path, fault, method, name):
    original_network = Network([2]).build(8)
    getattr(original_network, method)(tmp_path / name)
    original_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    if fault == "kill":
        with pytest.raises(BrokenProcessPool):
            run_in_subprocess(write_with_fault, fault, method, tmp_path / name)
        next(tmp_path.glob(".*.part*")).unlink()  # Only a killed process can't remove its temporary file.
    else:
        run_in_subprocess(write_with_fault, fault, method, tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.glob("*")} == original_files
    if method == "save":
        np.testing.assert_array_equal(load(tmp_path / name).predict(X), original_network.predict(X))
