"""Time fits on local Dask clusters: with members distributed over the workers, or with a partitioned table.

A small fit first compiles the workers' kernels.
"""

import argparse
import time
from types import SimpleNamespace

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

from flashmlp import TabularRegressor
from flashmlp.tabular import fit


def create_dataset(row_count, seed):
    x = da.random.default_rng(seed).normal(size=(row_count, 30), chunks=(row_count // 8, 29))
    x = x.astype("f4").rechunk({1: -1})
    return x[:, 1:], x[:, 1] * x[:, 2] + np.sin(2 * x[:, 3]) + abs(x[:, 4] - x[:, 5]) + 0.3 * x[:, 0]


def measure_fit(name, options, x, y):
    """Print throughput as well as time, because the search selects different finalists from run to run."""
    member_costs.clear(), payload_sizes.clear()
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    model = TabularRegressor("fast", random_state=0, **options).fit(x, y)
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    rmse = np.std(model.predict(test_data[0]) - test_data[1])
    round_cells = "| |"
    if payload_sizes:
        round_cells = (
            f"{len(payload_sizes)} | {np.mean(payload_sizes) / 1e6:.2f} | {1000 * cpu_seconds / len(payload_sizes):.1f}"
        )
    print(
        f"| {name} | {seconds:.1f} | {sum(member_costs) / seconds / 1e9:.1f} | {rmse:.4f} | {round_cells} |", flush=True
    )


def search_and_record_costs(space, dataset, folds, executor, *args, search=fit.search_candidates):
    def train_members(specs, *args):
        member_costs.extend(spec.cost for spec in specs)
        return executor.train_members(specs, *args)

    return search(space, dataset, folds, SimpleNamespace(train_members=train_members), *args)


def submit_and_record_sizes(client, *args, submit=Client.submit, **kwargs):
    payload_sizes.extend(len(argument) for argument in args if isinstance(argument, bytes))
    return submit(client, *args, **kwargs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["members", "partitions"])
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2], help="0 trains in this process")
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    args = parser.parse_args()
    test_data, table = da.compute(*create_dataset(100_000, 1)), create_dataset(args.rows, 0)
    member_costs, payload_sizes = [], []
    fit.search_candidates, Client.submit = search_and_record_costs, submit_and_record_sizes
    print("| workers | seconds | work a second | RMSE | rounds | MB a round | client's ms a round |")
    print("|---" * 7 + "|")
    for worker_count in args.workers:
        options = {"epochs": args.epochs, "n_jobs": 1}
        if not worker_count:
            measure_fit("none", options, *da.compute(*table))
            continue
        cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": args.threads}
        with LocalCluster(n_workers=worker_count, **cluster_options) as cluster, Client(cluster) as client:
            options["cluster"] = client
            TabularRegressor("fast", **options | {"epochs": 1}).fit(test_data[0][:20_000], test_data[1][:20_000])
            data = da.compute(*table) if args.job == "members" else table
            measure_fit(worker_count, options, *data)
