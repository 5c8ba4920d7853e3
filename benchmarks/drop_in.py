"""Time the MLP estimators against scikit-learn's: whole default fits, partial_fit, one row, and sparse input.

    python benchmarks/drop_in.py [fit] [calls] [sparse]

Each library runs in its own process. Compilation is excluded, because its result is cached on disk.
"""

import json
import os
import resource
import subprocess
import sys
import timeit
import warnings
from functools import partial
from importlib import import_module

import numpy as np
from scipy import sparse

LIBRARIES = ("sklearn.neural_network", "flashmlp")


def measure_milliseconds(function, call_count=1, repeat=3):
    return min(timeit.repeat(function, number=call_count, repeat=repeat)) / call_count * 1e3


def generate_problems(library, row_count):
    X = np.random.default_rng(0).standard_normal((row_count, 20))
    yield library.MLPClassifier(random_state=0), X, (X[:, :3] + X[:, 3:6] ** 2).argmax(axis=1)
    yield library.MLPRegressor(random_state=0), X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2]


def benchmark_fit(library):
    for row_count in (100, 1_000, 10_000, 100_000):
        for model, X, y in generate_problems(library, row_count):
            milliseconds = measure_milliseconds(partial(model.fit, X, y), repeat=3 if row_count <= 1_000 else 1)
            yield f"{type(model).__name__}.fit, {row_count:,} rows (ms)", milliseconds, f"{model.n_iter_} epochs"


def benchmark_calls(library):
    for model, X, y in generate_problems(library, 32):
        name = type(model.fit(X, y)).__name__
        yield f"{name}.partial_fit, 32 rows (ms)", measure_milliseconds(partial(model.partial_fit, X, y), 200, 7), ""
        yield f"{name}.predict, 1 row (ms)", measure_milliseconds(partial(model.predict, X[:1]), 1000, 7), ""


def benchmark_sparse_fit(library, row_count=20_000, column_count=100_000, nonzeros_per_row=100):
    rng = np.random.default_rng(0)
    column_indices = rng.integers(column_count, size=row_count * nonzeros_per_row, dtype=np.int32)
    X = sparse.csr_array(
        (rng.random(row_count * nonzeros_per_row) / 6, column_indices, np.arange(row_count + 1) * nonzeros_per_row),
        (row_count, column_count),
    )
    y = X @ rng.standard_normal(column_count) > 0
    library.MLPClassifier(max_iter=1).fit(X[:200], y[:200])
    model = library.MLPClassifier(max_iter=1, random_state=0)
    yield "sparse 20,000 x 100,000, one epoch (ms)", measure_milliseconds(partial(model.fit, X, y), repeat=1), ""
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    yield "sparse, peak memory of the process (MiB)", peak_mib, ""


BENCHMARKS = {"fit": benchmark_fit, "calls": benchmark_calls, "sparse": benchmark_sparse_fit}


def measure_in_subprocess(library, benchmark):
    # A pinned OpenBLAS kernel would slow scikit-learn down.
    env = {name: value for name, value in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    return json.loads(subprocess.check_output([sys.executable, __file__, "--child", library, benchmark], env=env))


def main(arguments):
    if arguments[:1] == ["--child"]:
        warnings.simplefilter("ignore")
        print(json.dumps(list(BENCHMARKS[arguments[2]](import_module(arguments[1])))))
        return
    print(f"{'':46}{'scikit-learn':>13}{'flashmlp':>13}{'ratio':>8}")
    for benchmark in arguments or BENCHMARKS:
        for (name, baseline, baseline_note), (_, result, note) in zip(
            *(measure_in_subprocess(library, benchmark) for library in LIBRARIES), strict=True
        ):
            notes = baseline_note and f"{baseline_note}; {note}"
            print(f"{name:46}{baseline:13.5g}{result:13.5g}{baseline / result:8.1f}  {notes}")


if __name__ == "__main__":
    main(sys.argv[1:])
