"""Peak memory, speed and error of `flashmlp train` on a Parquet file, streamed and in memory.

The file is written to a temporary directory. Speed is that of the whole command, and of its training steps alone.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

import flashmlp
from flashmlp.tables import read_table

# Runs the command, and prints the duration of its search and its peak memory as the last line of stderr.
TRAIN_SCRIPT = """
import re, sys, time
from pathlib import Path
from flashmlp.cli import main
from flashmlp.tabular import fit

def search_and_record_time(*arguments, search=fit.search_candidates):
    global search_seconds
    start_time, finalists = time.perf_counter(), search(*arguments)
    search_seconds = time.perf_counter() - start_time
    return finalists

fit.search_candidates = search_and_record_time
assert main(sys.argv[1:]) == 0
print(search_seconds, re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1], file=sys.stderr)
"""


def write_rows(path, row_count, column_count, first_row_index=0, order_clause=""):
    """Write uniform inputs, and a nonlinear target whose noise has a standard deviation of 0.29."""
    inputs = ", ".join(
        f"(hash(range, {index}, range) % 1000003) / 250000 - 2 AS x{index}" for index in range(column_count - 1)
    )
    y = "x0 * x1 + sin(2 * x2) + abs(x3 - x4) + hash(range || 'y') % 1000003 / 1e6"
    query = f"SELECT {inputs}, {y} AS y FROM range({first_row_index}, {first_row_index + row_count}) {order_clause}"
    duckdb.sql(f"SET enable_progress_bar = false; COPY ({query}) TO '{path}'")


def measure_training(name, training_path, test_path, options):
    model_path = test_path.with_name("model")
    command = [
        sys.executable,
        "-c",
        TRAIN_SCRIPT,
        "train",
        training_path,
        "-t",
        "y",
        "-o",
        model_path,
        "--json",
        *options,
    ]
    start_time, process = time.perf_counter(), subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    assert process.returncode == 0, process.stderr
    search_seconds, peak_kib = map(float, process.stderr.splitlines()[-1].split())
    model = flashmlp.load(model_path)
    summary, table = json.loads(process.stdout), read_table(test_path)
    rmse = (model.predict(table) - table["y"].values).std()
    cells = f"{peak_kib * 1024 / 1e6:,.0f} | {seconds:.1f} | {summary['rows'] / seconds:,.0f} | {search_seconds:.1f}"
    print(f"| {name} | {cells} | {rmse:.4f} | {summary['networks']} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--columns", type=int, default=30)
    parser.add_argument("--memory", nargs="+", default=["1GB", "1TB"], help="1TB trains in memory")
    parser.add_argument("--sorted", action="store_true", help="sort the rows by the target")
    args, train_options = parser.parse_known_args()
    print("| memory | peak MB | seconds | rows a second | of which training | RMSE | networks |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as directory:
        training_path, test_path = Path(directory, "data.parquet"), Path(directory, "test.parquet")
        write_rows(training_path, args.rows, args.columns, order_clause="ORDER BY y" * args.sorted)
        write_rows(test_path, 200_000, args.columns, first_row_index=args.rows)
        os.sync()
        for memory in args.memory:
            measure_training(memory, training_path, test_path, ["--preset", "fast", "--memory", memory, *train_options])
