"""Time exported models against `predict`, on one thread: python benchmarks/export.py"""

import ctypes
import subprocess
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from flashmlp import Columns, Concat, Dense, Embedding, Network, Periodic, Scale, SmoothClip
from flashmlp.export import export_model
from flashmlp.inference.fitted_ensemble import Ensemble
from flashmlp.inference.tabular_model import TabularModel
from flashmlp.tables import infer_schema, read_table
from flashmlp.tables.tasks import Regression

ROW_COUNT = 1000
COMPILER_FLAGS = (["-O2"], ["-O3", "-march=native"])
CALLER_SOURCE = """#include "model.h"
void run(const char *rows, long size, int count)
{
    model_answer answer;
    for (int i = 0; i < count; i++) model_predict((const void *)(rows + i * size), &answer);
}
"""


def measure_microseconds(function):
    call_count = max(1, int(0.02 / timeit.timeit(function, number=1)))
    return f"{min(timeit.repeat(function, number=call_count, repeat=3)) / call_count * 1e6:,.1f}"


def print_timings(name, create_call):
    single_row, all_rows = (measure_microseconds(create_call(row_count)) for row_count in (1, ROW_COUNT))
    print(f"  {name}: 1 row {single_row} us, {ROW_COUNT} rows {all_rows} us")


def benchmark_model(name, model, create_predict_call, feed, rows, directory):
    print(name)
    for file_name in "model.onnx", "model.c":
        start_time = time.perf_counter()
        byte_count = sum(export_model(model, directory / file_name).values())
        print(f"  {file_name}: {byte_count:,} bytes in {time.perf_counter() - start_time:.2f} s")
    print_timings("predict", create_predict_call)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(directory / "model.onnx", options)

    def create_onnx_call(row_count):
        return partial(session.run, None, {name: values[:row_count] for name, values in feed.items()})

    print_timings("ONNX Runtime", create_onnx_call)
    (directory / "caller.c").write_text(CALLER_SOURCE)
    for flags in COMPILER_FLAGS:
        library, start_time = directory / f"{len(name)}{flags[0]}.so", time.perf_counter()
        command = ["cc", *flags, "-shared", "-fPIC", "model.c", "caller.c", "-lm", "-o", library]
        subprocess.run(command, cwd=directory, check=True)
        label = f"C {' '.join(flags)} (compiled in {time.perf_counter() - start_time:.1f} s)"
        run = ctypes.CDLL(library).run
        row_arguments = ctypes.c_void_p(rows.ctypes.data), ctypes.c_long(rows.strides[0])
        print_timings(
            label, lambda row_count, run=run, row_arguments=row_arguments: lambda: run(*row_arguments, row_count)
        )


def main(directory):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT, 20))
    x_float32 = x.astype(np.float32)
    small_network = Network([64, 64], precision="float32", n_jobs=1).build(20, 3)
    benchmark_model(
        "20-64-64-3",
        small_network._get_network(),
        lambda row_count: lambda: small_network.predict(x_float32[:row_count]),
        {"x": x_float32},
        x,
        directory,
    )

    categories = rng.choice(list("abcdefgh"), (ROW_COUNT, 4))
    data = {f"n{i}": x[:, i].copy() for i in range(20)} | {f"c{i}": categories[:, i].astype(object) for i in range(4)}
    schema = infer_schema(read_table(data))
    layers = [Columns(0, 20), SmoothClip(name="clipped"), Periodic(8, name="periodic"), Columns(20, 24, inputs="input")]
    layers += [
        Embedding(schema.level_counts, 4, name="embedded"),
        Concat(inputs=["clipped", "periodic", "embedded"]),
        Scale(),
    ]
    layers += [Dense(128, "silu"), Dense(128, "silu")]
    members = [Network(layers, precision="float32", random_state=seed).build(24)._get_network() for seed in range(30)]
    ensemble = Ensemble(tuple(members), np.full((30, 1), 1 / 30), np.zeros(1))
    model = TabularModel(schema, Regression(("y",)), ensemble, ensemble.architecture.loss, record=None)
    encoded_categories = categories.astype("S2")
    pointers = encoded_categories.ctypes.data + 2 * np.arange(encoded_categories.size).reshape(encoded_categories.shape)
    rows = np.hstack([x.view(np.int64), pointers])

    def create_predict_call(row_count):
        batch = {name: cells[:row_count] for name, cells in data.items()}
        return lambda: model.predict(read_table(batch))

    benchmark_model("30 members on 24 columns", model, create_predict_call, data, rows, directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
