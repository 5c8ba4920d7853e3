import os
import pickle
import socket

import numpy as np
import psutil
import pytest

from flashmlp import FlashMLPError, TabularClassifier, TabularRegressor
from flashmlp.cli import main
from flashmlp.cluster import client as client_module
from flashmlp.cluster import dask_cluster, executor, local_sgd

distributed = pytest.importorskip("distributed")
da, dd = pytest.importorskip("dask.array"), pytest.importorskip("dask.dataframe")

FAST_OPTIONS = {"preset": "fast", "hidden": (32, 32), "epochs": 6, "random_state": 0}
ROW_COUNT = 60_000
LOOPBACK_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "silence_logs": 50,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, processes=True, **LOOPBACK_OPTIONS
    ) as local_cluster:
        yield local_cluster


@pytest.fixture
def client(cluster, monkeypatch):
    monkeypatch.setattr(dask_cluster, "compute_sample_row_count", lambda memory_bytes, column_count: 15_000)
    with distributed.Client(cluster) as dask_client:
        dask_client.wait_for_workers(2)
        yield dask_client


@pytest.fixture(scope="module")
def large_frame(create_frame):
    return create_frame(ROW_COUNT)


def kill_worker_on_call(monkeypatch, module, call_number, client):
    """Kill a worker when `module` gathers results for the nth time. Return a check that it is gone."""
    calls, gather_results, pid = [], module.gather_results, min(client.run(os.getpid).values())

    def kill_and_gather(*arguments):
        calls.append(pid)
        if len(calls) == call_number:
            psutil.Process(pid).kill()
        return gather_results(*arguments)

    monkeypatch.setattr(module, "gather_results", kill_and_gather)
    return lambda: pid not in client.run(os.getpid).values()


def test_command_gives_the_same_bytes_on_a_cluster(cluster, create_frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_frame(3000).to_csv("rows.csv", index=False)
    command = ["train", "rows.csv", "-ty", "--drop=kind", "--preset=best", "--hidden=16", "--epochs=2", "-o"]
    assert main([*command, "local"]) == 0
    assert main([*command, "remote", "--cluster", cluster.scheduler_address, "--checkpoint", "checkpoint"]) == 0
    assert (tmp_path / "local").read_bytes() == (tmp_path / "remote").read_bytes()


def test_member_training_tolerates_a_killed_worker(client, large_frame, monkeypatch):
    local_model = TabularClassifier(**FAST_OPTIONS, drop=["y"]).fit(large_frame[:9000], "kind")
    is_worker_killed = kill_worker_on_call(monkeypatch, executor, 1, client)
    remote_model = TabularClassifier(**FAST_OPTIONS, drop=["y"], cluster=client).fit(large_frame[:9000], "kind")
    assert is_worker_killed()
    assert np.array_equal(local_model.predict_proba(large_frame[:99]), remote_model.predict_proba(large_frame[:99]))
    assert pickle.loads(pickle.dumps(remote_model)).cluster == client.scheduler.address


def test_local_sgd_tolerates_uneven_single_class_partitions_and_a_killed_worker(
    client, large_frame, compute_test_error, monkeypatch
):
    sorted_frame = large_frame.sort_values("kind", ignore_index=True)
    table = dd.from_pandas(sorted_frame, npartitions=1).repartition(divisions=[0, 3, 15_000, 20_000, ROW_COUNT - 1])
    filtered = table.map_partitions(lambda partition: partition[partition.index > 2])  # The first partition is empty.
    local_model = TabularClassifier(**FAST_OPTIONS, drop=["y"]).fit(large_frame, "kind")
    is_worker_killed = kill_worker_on_call(monkeypatch, local_sgd, 18, client)
    remote_model = TabularClassifier(**FAST_OPTIONS, drop=["y"]).fit(filtered, "kind")
    assert is_worker_killed()
    assert remote_model.model_.record.row_count == ROW_COUNT - 3
    assert remote_model.model_.record.sketch[-1] < 15_010  # Only the sample was sent to the client.
    assert compute_test_error(remote_model) < 1.02 * compute_test_error(local_model)

    labels, probabilities = remote_model.predict(filtered), remote_model.predict_proba(table)
    assert isinstance(labels, dd.Series) and list(probabilities.columns) == ["high", "low", "mid"]
    assert labels.compute().to_dict() == dict(enumerate(remote_model.predict(sorted_frame[3:]), 3))
    assert np.array_equal(probabilities.compute(), remote_model.predict_proba(sorted_frame))


def test_arrays_with_weights_train_and_predict_lazily(client, large_frame, tmp_path):
    x, y = large_frame[list("abcdef")].to_numpy(), large_frame.y.to_numpy()
    is_corrupted = np.arange(ROW_COUNT) % 4 == 0
    y, sample_weight = np.where(is_corrupted, 50, y), 1.0 - is_corrupted
    local_model = TabularRegressor(**FAST_OPTIONS).fit(x, y, sample_weight)
    dask_arrays = da.from_array(x, chunks=(25_000, 4)), da.from_array(y, chunks=7000), da.from_array(sample_weight)
    remote_model = TabularRegressor(**FAST_OPTIONS, checkpoint=tmp_path / "checkpoint").fit(*dask_arrays)
    predicted = remote_model.predict(dask_arrays[0])
    assert isinstance(predicted, da.Array) and predicted.shape == (ROW_COUNT,)
    assert np.array_equal(predicted.compute(), remote_model.predict(x))
    residual_stds = [np.std((model.predict(x) - large_frame.y)[is_corrupted]) for model in (local_model, remote_model)]
    assert residual_stds[1] < 1.02 * residual_stds[0]
    assert np.array_equal(remote_model.fit(*dask_arrays).predict(x), predicted.compute())


def test_small_collection_gives_the_model_of_its_frame(client, large_frame):
    frame = large_frame[:900].astype({"town": "category"}).drop(columns="y")
    table = dd.from_pandas(frame, npartitions=3)
    local_model = TabularClassifier(**FAST_OPTIONS).fit(frame.drop(columns="kind"), frame.kind)
    remote_model = TabularClassifier(**FAST_OPTIONS).fit(table.drop(columns="kind"), table.kind)
    assert np.array_equal(local_model.predict_proba(frame), remote_model.predict_proba(frame))
    with pytest.raises(FlashMLPError, match="y must be one too"):
        remote_model.fit(table, frame.kind)
    with pytest.raises(FlashMLPError, match="X has 3, y has 2"):
        remote_model.fit(table, table.kind.repartition(npartitions=2))
    with pytest.raises(FlashMLPError, match="the same rows in each partition"):
        remote_model.fit(table, table.kind[table.a > 0])


def test_collection_needs_no_client(large_frame):
    table = dd.from_pandas(large_frame[:500], npartitions=2)
    model = TabularRegressor(**FAST_OPTIONS).fit(table[["a", "b"]], table[["y", "c"]])
    assert np.array_equal(model.predict(table).compute(), model.predict(large_frame[:500]))


def test_unreachable_scheduler_gives_a_one_line_error(create_frame, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(client_module, "CONNECT_TIMEOUT_SECONDS", 0.3)
    create_frame(50).to_csv(tmp_path / "rows.csv")
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        assert (
            main(["train", str(tmp_path / "rows.csv"), "-t", "y", "-o", str(tmp_path / "model"), "--cluster", address])
            == 1
        )
    (line,) = capsys.readouterr().err.splitlines()
    assert f"Can't reach {address}: no Dask scheduler answers" in line


def test_cluster_without_workers_or_scheduler_raises(large_frame, monkeypatch):
    monkeypatch.setattr(client_module, "WORKER_TIMEOUT_SECONDS", 0.3)
    with distributed.LocalCluster(n_workers=0, **LOOPBACK_OPTIONS) as empty_cluster:
        model = TabularRegressor(**FAST_OPTIONS, cluster=empty_cluster.scheduler_address)
        with pytest.raises(FlashMLPError, match="has no workers"):
            model.fit(large_frame[:100], "y")
        empty_cluster.scale(1)
        monkeypatch.setattr(client_module, "WORKER_TIMEOUT_SECONDS", 60)
        with pytest.raises(FlashMLPError, match="scheduler was lost"):
            model.set_params(progress=lambda fraction: empty_cluster.close()).fit(large_frame[:100], "y")
