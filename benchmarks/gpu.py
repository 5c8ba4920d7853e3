"""Check the GPU back end against the NumPy one, then time it beside PyTorch.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --only steps --shapes 30-200-200-1@64     # layer sizes @ batch

flashmlp is timed through a whole `fit`. PyTorch's setup, graph capture and data upload are not timed.
"""

import argparse
import subprocess
import sys
import time
import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from contenders import create_workload, parse_shape
from torch import nn

from flashmlp import FlashMLPError, MLPClassifier, MLPRegressor, Network, TabularRegressor
from flashmlp.backends import get_backend

SHAPES = ["8-64-64-64-1@32", "20-100-1@200", "54-256-256-256-7@256", "784-256-128-10@128", "512-1024-1024-10@512"]
STEP_COUNT, PEER_STEP_COUNT = 8000, 300


def measure_seconds(run):
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_median_seconds(run):
    return np.median([measure_seconds(run) for _ in range(3)])


def fit_network(sizes, batch_size, X, y, precision, epochs):
    loss = "squared_error" if sizes[-1] == 1 else "softmax"
    model = Network(sizes[1:-1], loss, batch_size=batch_size, epochs=epochs, precision=precision, device="cuda")
    curve = model.fit(X, y).loss_curve_
    assert epochs == 1 or curve[-1] < curve[0] / 2, "The training loss did not halve."


def fit_mlp(sizes, batch_size, X, y, precision, epochs):
    estimator_type = MLPRegressor if sizes[-1] == 1 else MLPClassifier
    options = {"batch_size": batch_size, "max_iter": epochs, "n_iter_no_change": epochs, "precision": precision}
    model = estimator_type(sizes[1:-1], device="cuda", **options).fit(X, y)
    assert model.n_iter_ == epochs and model.loss_curve_[-1] < model.loss_curve_[0] / 2, (
        "The training loss did not halve."
    )


def time_pytorch_step(sizes, batch_size, X, y, precision, use_graph):
    """Return the seconds per step. One graph holds ten steps, and shuffling is not timed."""
    layers = [module for a, b in pairwise(sizes) for module in (nn.Linear(a, b), nn.ReLU())]
    net = nn.Sequential(*layers[:-1]).cuda()
    optimizer = torch.optim.Adam(net.parameters(), fused=True, capturable=use_graph)
    X, y = torch.from_numpy(X).cuda(), torch.from_numpy(y[:, None] if sizes[-1] == 1 else y).cuda()
    loss = nn.functional.mse_loss if sizes[-1] == 1 else nn.functional.cross_entropy
    order = torch.randint(len(X), (10, batch_size), device="cuda")

    def run_ten_steps():
        for rows in order:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=False):
                out = net(X[rows])
            loss(out.float(), y[rows]).backward()
            optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        run_ten_steps()
        torch.cuda.synchronize()
    run = run_ten_steps
    if use_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run_ten_steps()
        run = graph.replay
    return measure_median_seconds(lambda: [run() for _ in range(PEER_STEP_COUNT // 10)]) / PEER_STEP_COUNT


def time_steps(shapes):
    names = "Network", "MLP", "eager", "graphs", "x eager", "x graphs", "cold ms", "warm ms"
    print(f"{'microseconds per step':32}" + "".join(f"{name:>10}" for name in names))
    for shape in shapes:
        sizes, batch_size = parse_shape(shape)
        X, y = create_workload(sizes, batch_size)
        epochs = max(2, STEP_COUNT * batch_size // len(X))
        for precision in ("float32", "bfloat16"):
            arguments = sizes, batch_size, X, y, precision
            cold_seconds, warm_seconds = (measure_seconds(partial(fit_network, *arguments, 1)) for _ in range(2))
            own_times = [
                measure_median_seconds(partial(fit, *arguments, epochs)) / (epochs * len(X) / batch_size)
                for fit in (fit_network, fit_mlp)
            ]
            peer_times = [time_pytorch_step(*arguments, use_graph) for use_graph in (False, True)]
            row = (
                *np.multiply(own_times + peer_times, 1e6),
                *np.divide(peer_times, own_times[0]),
                cold_seconds * 1e3,
                warm_seconds * 1e3,
            )
            print(f"{shape:22}{precision:10}" + "".join(f"{value:10.1f}" for value in row), flush=True)


def time_ensembles():
    print(f"{'TabularRegressor':32}{'seconds':>10}{'R^2':>10}")
    for rows in (5_000, 200_000):
        X = np.random.default_rng(0).standard_normal((rows, 20), dtype=np.float32)
        y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2]
        for device, label in (("cpu", "cold"), ("cpu", "warm"), ("cuda", "cold"), ("cuda", "warm")):
            model = TabularRegressor(random_state=0, device=device)
            seconds = measure_seconds(partial(model.fit, X, y))
            print(f"{f'{rows:,} rows, {device}, {label}':32}{seconds:10.2f}{model.oof_score_:10.4f}", flush=True)


def run_checks():
    tests = Path(__file__).parents[1] / "tests" / "backends"
    if subprocess.run(
        [sys.executable, "-m", "pytest", "-q", tests, "-k", "cuda and not source"], check=False
    ).returncode:
        sys.exit("The GPU back end failed its checks.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=["check", "steps", "ensembles"])
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    args = parser.parse_args()
    try:
        get_backend("cuda")
    except FlashMLPError as error:
        sys.exit(str(error))
    warnings.simplefilter("ignore")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    for name, run_section in {
        "check": run_checks,
        "steps": partial(time_steps, args.shapes),
        "ensembles": time_ensembles,
    }.items():
        if not args.only or name in args.only:
            run_section()


if __name__ == "__main__":
    main()
