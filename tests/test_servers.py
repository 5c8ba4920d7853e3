"""Fits that outlive the main thread, and signals that arrive while a fit starts."""

import os
import subprocess
import sys
from concurrent.futures import CancelledError
from contextlib import suppress

import numpy as np
import pytest

from flashmlp import Network
from flashmlp.concurrency import ThreadPool

TIMEOUT_SECONDS = 240
ROW_COUNT = 60_000  # More than the sample of a streamed fit.
requires_posix = pytest.mark.skipif(os.name != "posix", reason="Windows cannot send a catchable signal with os.kill")

WORKER_SCRIPT = """
import threading

def fit_models():
    threading.main_thread().join()
    import flashmlp
    options = {"preset": "fast", "hidden": (8,), "epochs": 2, "random_state": 0, "n_jobs": 2}
    model = flashmlp.TabularRegressor(**options)
    import pandas
    frame = pandas.read_csv("table.csv")
    print("frame", model.fit(frame, "y").oof_score_)
    print("file", model.fit("table.csv", "y").oof_score_)
    print("streamed", flashmlp.TabularRegressor(**options, memory="1MB").fit("table.csv", "y").oof_score_)
    X, y = frame[["a", "b", "c"]].to_numpy(), frame["y"].to_numpy()
    print("network", flashmlp.Network([256, 256], epochs=5, n_jobs=2).fit(X, y).score(X, y))

threading.Thread(target=fit_models).start()
"""

# Sends SIGTERM on the first call, in any thread, of the function argv[2] of the module argv[1].
SIGTERM_SCRIPT = """
import os, signal, sys
from flashmlp.cli import main

def send_sigterm(code, offset):
    if code.co_name != sys.argv[2] or sys._getframe(1).f_globals.get("__name__") != sys.argv[1]:
        return sys.monitoring.DISABLE
    sys.monitoring.set_events(sys.monitoring.DEBUGGER_ID, 0)
    os.kill(os.getpid(), signal.SIGTERM)

sys.monitoring.use_tool_id(sys.monitoring.DEBUGGER_ID, "test")
sys.monitoring.register_callback(sys.monitoring.DEBUGGER_ID, sys.monitoring.events.PY_START, send_sigterm)
sys.monitoring.set_events(sys.monitoring.DEBUGGER_ID, sys.monitoring.events.PY_START)
sys.exit(main(["train", "table.csv", "-t", "y", "-o", "model", "--epochs", "1000000", *sys.argv[3:]]))
"""

DUCKDB_SCRIPT = """
import signal
from flashmlp.tables.io.database import open_database

signal.signal(signal.SIGVTALRM, signal.default_int_handler)
try:
    with open_database("Cannot read") as (connection, _):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)  # CPU time, so that it expires inside the query under any load.
        connection.execute("SELECT sum(hash(i)) FROM range(1000000000000) t(i)")
except KeyboardInterrupt:
    print("KeyboardInterrupt")
"""


@pytest.fixture
def run_script(tmp_path):
    X = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
    table = np.column_stack([X, X.sum(axis=1)])
    np.savetxt(tmp_path / "table.csv", table, "%.3f", ",", header="a,b,c,y", comments="")

    def run_in_subprocess(script, *arguments, **environment):
        command = [sys.executable, "-c", script, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )

    return run_in_subprocess


def test_worker_thread_fits_after_the_main_thread_returns(run_script):
    process = run_script(WORKER_SCRIPT)
    scores = dict(line.split() for line in process.stdout.splitlines())
    assert (process.returncode, list(scores)) == (0, ["frame", "file", "streamed", "network"]), process.stderr
    assert min(map(float, scores.values())) > 0.5
    assert "It is streamed" in process.stderr


@requires_posix
@pytest.mark.parametrize(
    "arguments",
    [
        "numpy._core._internal <module>",
        "sklearn.base <module>",
        "duckdb <module>",
        "flashmlp.tables.table create_table",
        "flashmlp.backends.cpu.codegen.compiler compile_object",
        "flashmlp.backends.cpu.codegen.compiler compile_object --memory 1MB",
    ],
)
def test_sigterm_at_startup_exits_143_and_leaves_no_temporary_file(run_script, tmp_path, arguments):
    (tmp_path / "temporary").mkdir()
    # The empty kernel cache forces a compilation. macOS derives its location from HOME.
    cache_directory = str(tmp_path / "cache")
    environment = {"TMPDIR": str(tmp_path / "temporary"), "XDG_CACHE_HOME": cache_directory, "HOME": cache_directory}
    process = run_script(SIGTERM_SCRIPT, *arguments.split(), **environment)
    assert (process.returncode, process.stderr.splitlines()[-1:]) == (143, ["Interrupted."]), process.stderr
    assert "Traceback" not in process.stderr
    assert {path.name for path in tmp_path.iterdir()} - {"cache"} == {"table.csv", "temporary"}
    assert [*(tmp_path / "temporary").iterdir(), *tmp_path.rglob(".*.part*")] == []


def test_interrupted_pool_compiles_no_further_kernel():
    def fit_after_interrupt():
        pool._cancel_event.wait(TIMEOUT_SECONDS)
        slope = np.random.default_rng().random()  # A new constant, so that no cache has this kernel.
        X = np.eye(4)
        Network([4], activation=lambda z: z * slope, epochs=1).fit(X, X[0] / 2)

    with suppress(KeyboardInterrupt), ThreadPool(1) as pool:
        future = pool.submit(fit_after_interrupt)
        raise KeyboardInterrupt
    assert isinstance(future.exception(), CancelledError)


@requires_posix
def test_ctrl_c_in_duckdb_raises_keyboard_interrupt(run_script):
    process = run_script(DUCKDB_SCRIPT)
    assert process.stdout == "KeyboardInterrupt\n", process.stderr
