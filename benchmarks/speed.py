"""Time training and prediction against other libraries, and print Markdown tables.

    python benchmarks/speed.py all --chart docs/figures/speed.png
    python benchmarks/speed.py train --shapes 30-200-200-1@64 11-48-5@100 --skip PyTorch
    python benchmarks/speed.py predict --layout float64-fortran

Each contender runs in its own process, in interleaved rounds. The result is its fastest round, and a round's
time is the median of three runs after a warm-up run.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from functools import partial
from itertools import pairwise

import numpy as np
from contenders import EPOCH_COUNT, PREDICTION_CONTENDERS, TRAINING_CONTENDERS, create_workload, parse_shape

SHAPES = ["8-64-64-64-1@32", "20-100-1@200", "54-256-256-256-7@256", "784-256-128-10@128", "512-1024-1024-10@512"]
WORK_UNITS = {"train": "an Adam step", "predict": "20,000 rows", "row": "one row"}
LAYOUTS = {"float32": np.asarray, "float64-fortran": partial(np.asfortranarray, dtype=np.float64)}


def measure_microseconds(job, contender, shape, layout):
    layer_sizes, batch_size = parse_shape(shape)
    X, y = create_workload(layer_sizes, batch_size)
    if job == "train":
        # PyTorch and JAX get float32 rows, which they would convert to before training.
        X = LAYOUTS[layout](X) if contender.startswith(("flashmlp", "scikit")) else X
        run = TRAINING_CONTENDERS[contender](layer_sizes, batch_size, X, y)
        call_count, step_count = 1, EPOCH_COUNT * len(X) // batch_size
    else:
        inputs = LAYOUTS[layout](np.resize(X, (1 if job == "row" else 20_000, layer_sizes[0])))
        run = partial(PREDICTION_CONTENDERS[contender](layer_sizes, batch_size, X, y), inputs)
        call_count, step_count = 500 if job == "row" else 3, 1
    times = []
    for _ in range(4):
        start_time = time.perf_counter()
        for _ in range(call_count):
            run()
        times.append((time.perf_counter() - start_time) / call_count / step_count * 1e6)
    return np.median(times[1:])


def measure_contenders(job, args):
    # A pinned OpenBLAS kernel would slow scikit-learn down.
    env = {key: value for key, value in os.environ.items() if key not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    best_times = {
        name: np.inf
        for name in (TRAINING_CONTENDERS if job == "train" else PREDICTION_CONTENDERS)
        if name not in args.skip
    }
    for _ in range(args.rounds):
        for name in best_times:
            command = [sys.executable, __file__, job, "--contender", name]
            command += ["--layout", args.layout, "--shapes", *args.shapes]
            stdout = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
            best_times[name] = np.minimum(best_times[name], json.loads(stdout.splitlines()[-1]))
    return best_times


def count_flops(job, shape):
    """Count only the matmuls. The first layer needs no gradient for its input."""
    layer_sizes, batch_size = parse_shape(shape)
    weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise(layer_sizes))
    return (
        2 * batch_size * (3 * weight_count - layer_sizes[0] * layer_sizes[1])
        if job == "train"
        else 2 * 20_000 * weight_count
    )


def print_table(title, shapes, rows):
    print(f"\n| {title} | {' | '.join(shapes)} |\n|---|{'--:|' * len(shapes)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


def print_report(job, shapes, best_times):
    from limit import measure_peak_gigaflops

    rows = {
        name: [f"{elapsed:,.1f}" if elapsed < 100 else f"{elapsed:,.0f}" for elapsed in times]
        for name, times in best_times.items()
    }
    peers = [name for name in best_times if "flashmlp" not in name]
    comparisons = [("flashmlp", "the fastest peer", peers), ("flashmlp", "scikit-learn", ["scikit-learn"])]
    comparisons += [("flashmlp float32", "the fastest float32 peer", [name for name in peers if "16" not in name])]
    for subject, title, baselines in comparisons:
        if subject in best_times and best_times.keys() >= set(baselines):
            ratios = np.min([best_times[name] for name in baselines], axis=0) / best_times[subject]
            rows[f"**{subject} over {title}: {np.exp(np.log(ratios).mean()):.2f}x**"] = [
                f"{ratio:.2f}" for ratio in ratios
            ]
    peak_options = {
        "flashmlp": ("cpu", job == "train"),
        "flashmlp float32": ("cpu", False),
        "flashmlp AVX2": ("avx2", False),
    }
    for name in [name for name in peak_options if name in best_times and job != "row"]:
        peak_gigaflops = measure_peak_gigaflops(*peak_options[name])
        fractions = [
            count_flops(job, shape) / elapsed / 1e3 / peak_gigaflops
            for shape, elapsed in zip(shapes, best_times[name], strict=True)
        ]
        rows[f"{name}: fraction of {peak_gigaflops:.0f} GFLOP/s"] = [f"{fraction:.0%}" for fraction in fractions]
    print_table(f"microseconds for {WORK_UNITS[job]}", shapes, rows)


def save_chart(path, shapes, best_times):
    from matplotlib.figure import Figure

    colors = {"flashmlp": "#d1495b", "JAX": "#00798c", "PyTorch bfloat16": "#edae49", "scikit-learn": "#8d96a3"}
    figure = Figure((8.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, (name, color) in enumerate(colors.items()):
        speedup = best_times["scikit-learn"] / best_times[name]
        bars = axes.bar(np.arange(len(shapes)) + (index - 1.5) / 5, speedup, 0.19, color=color, label=name)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(shapes)), [shape.replace("@", "\nbatch ") for shape in shapes])
    axes.set_ylabel("training speed, scikit-learn = 1")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=[*WORK_UNITS, "all"])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="layer sizes @ batch")
    parser.add_argument("--layout", choices=LAYOUTS, default="float32", help="of the input")
    parser.add_argument("--skip", nargs="+", default=[], metavar="CONTENDER")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--chart", help="output path of the training speed chart")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        warnings.simplefilter("ignore")
        print(json.dumps([measure_microseconds(args.job, args.contender, shape, args.layout) for shape in args.shapes]))
        return
    for job in WORK_UNITS if args.job == "all" else [args.job]:
        best_times = measure_contenders(job, args)
        print_report(job, args.shapes, best_times)
        if job == "train" and args.chart:
            save_chart(args.chart, args.shapes, best_times)


if __name__ == "__main__":
    main()
