"""A fit's time and memory under CPU contention, late in training, with more rows, and with a cold kernel cache."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from functools import partial

import numpy as np
from contenders import TRAINING_CONTENDERS, create_estimator, create_workload, parse_shape

SHAPES = ["8-64-64-64-1@32", "20-100-1@200", "54-256-256-256-7@256", "784-256-128-10@128"]
FIRST_FIT_SCRIPT = """
import time, warnings, numpy as np
from flashmlp import MLPClassifier
warnings.simplefilter("ignore")
X, start_time = np.random.default_rng(0).normal(size=(2000, 54)), time.perf_counter()
MLPClassifier((256, 256, 256), max_iter=1).fit(X, X[:, :7].argmax(axis=1)).predict(X)
print(f"{time.perf_counter() - start_time:.2f}")
"""


def prepare_fit(shape):
    layer_sizes, batch_size = parse_shape(shape)
    return TRAINING_CONTENDERS["flashmlp"](layer_sizes, batch_size, *create_workload(layer_sizes, batch_size))


def measure_seconds(run, min_seconds=1.0):
    run()
    start_time, run_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start_time) < min_seconds:
        run()
        run_count += 1
    return elapsed / run_count


def measure_with_background_process(command, run):
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        try:
            return measure_seconds(run)
        finally:
            process.kill()


def benchmark_contention():
    print("| time relative to an idle machine | with a busy process | with another fit |\n|---|--:|--:|")
    for shape in SHAPES:
        run = prepare_fit(shape)
        busy_seconds = measure_with_background_process(["-c", "print(flush=True)\nwhile True: pass"], run)
        concurrent_fit_seconds = measure_with_background_process([__file__, shape], run)
        idle_seconds = measure_seconds(run)
        print(f"| {shape} | {busy_seconds / idle_seconds:.2f} | {concurrent_fit_seconds / idle_seconds:.2f} |")


def benchmark_late_epochs():
    """Most units are inactive from the start, so their optimizer state would decay into subnormal numbers."""
    (X, y), timestamps = create_workload([20, 100, 1], 200), []
    model = create_estimator("flashmlp", [20, 100, 100, 1], 200, bias=-1.0, n_jobs=1, n_iter_no_change=np.inf)
    model.set_params(max_iter=400, callback=lambda _: timestamps.append(time.perf_counter()))
    for _ in range(5):
        model.fit(X[:20_000], y[:20_000])
    epoch_seconds = np.diff(np.reshape(timestamps, (5, -1))).min(axis=0)
    ratio = np.median(epoch_seconds[-20:]) / np.median(epoch_seconds[:20])
    print(f"\nThe last 20 of 400 epochs over the first 20: {ratio:.2f}")


def benchmark_scaling():
    X = np.random.default_rng(0).standard_normal((2_000_000, 20), np.float32)
    y, model = X[:, 0] * X[:, 1], create_estimator("flashmlp", [20, 100, 1], 200)
    fits = [partial(model.fit, X[:row_count], y[:row_count]) for row_count in (200_000, 2_000_000)]
    small_seconds, large_seconds = np.median([list(map(measure_seconds, fits)) for _ in range(5)], axis=0)
    print(f"2,000,000 rows over 200,000: {large_seconds / small_seconds:.1f}")
    for name, inputs in {"float32": X, "float64": X.astype(float), "Fortran float64": X.astype(float, "F")}.items():
        tracemalloc.start()
        model.fit(inputs, y)
        _, peak_bytes = tracemalloc.get_traced_memory()
        print(f"Peak memory beyond the data, {name}, over a float32 copy: {peak_bytes / X.nbytes:.2f}")
        tracemalloc.stop()


def benchmark_first_fit():
    with tempfile.TemporaryDirectory() as cache_directory:
        for ordinal in ("first", "second"):
            env = os.environ | {"XDG_CACHE_HOME": cache_directory}
            process = subprocess.run(
                [sys.executable, "-c", FIRST_FIT_SCRIPT], env=env, check=True, capture_output=True, text=True
            )
            print(f"Seconds for a one-epoch fit and a prediction in the {ordinal} process: {process.stdout.strip()}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        run_background_fit = prepare_fit(sys.argv[1])
        print(flush=True)
        while True:
            run_background_fit()
    for benchmark in (benchmark_contention, benchmark_late_epochs, benchmark_scaling, benchmark_first_fit):
        benchmark()
