"""Training on a table that exceeds the memory budget."""

import errno
import io
import json
import re
import tempfile
import warnings
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashmlp import FlashMLPError, TabularClassifier, TabularRegressor, load
from flashmlp.cli import main
from flashmlp.tables import sample_table
from flashmlp.tabular import sources
from flashmlp.training.dataset import Dataset
from flashmlp.training.members import streaming
from flashmlp.training.members.member import Member
from flashmlp.training.members.records import pack_records
from flashmlp.training.optimizer import Optimizer

pytestmark = pytest.mark.filterwarnings("ignore:.*It is streamed")  # A tiny budget forces streaming.
FAST_OPTIONS = {"preset": "fast", "hidden": (32, 32), "epochs": 6, "random_state": 0}
ROW_COUNT = 60_000


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 250_000)


@pytest.fixture(scope="module")
def large_frame(create_frame):
    return create_frame(ROW_COUNT)


@pytest.fixture
def write_partitions(tmp_path):
    def write_directory(frame, suffix="parquet", partition_count=12):
        (directory := tmp_path / "rows").mkdir()
        for index, row_indices in enumerate(np.array_split(np.arange(len(frame)), partition_count)):
            getattr(frame.iloc[row_indices], f"to_{suffix}")(directory / f"{index}.{suffix}", index=False)
        return directory

    return write_directory


@pytest.mark.parametrize(
    ("estimator_class", "target", "other_target", "suffix"),
    [(TabularRegressor, "y", "kind", "csv"), (TabularClassifier, "kind", "y", "parquet")],
)
def test_sorted_table_streams_as_well_as_it_trains_in_memory(
    large_frame, write_partitions, compute_test_error, estimator_class, target, other_target, suffix
):
    in_memory = estimator_class(**FAST_OPTIONS, drop=[other_target]).fit(large_frame, target)
    streamed = estimator_class(**FAST_OPTIONS, drop=[other_target], memory="1MB").fit(
        write_partitions(large_frame.sort_values(target), suffix), target
    )
    assert streamed.model_.record.sketch[-1] < ROW_COUNT / 2  # Only a sample was in memory.
    assert streamed.model_.record.row_count == ROW_COUNT
    assert streamed.model_.record.loss_curves[0]["epoch"][-1] == pytest.approx(6, abs=0.2)
    assert compute_test_error(streamed) < 1.02 * compute_test_error(in_memory)
    assert streamed.oof_score_ == pytest.approx(in_memory.oof_score_, abs=0.015)


@pytest.mark.parametrize("split_by", [None, "groups", "time"])
def test_members_train_on_all_rows_except_their_validation_rows(large_frame, write_partitions, monkeypatch, split_by):
    frame = large_frame[["a", "y"]].assign(
        number=np.arange(ROW_COUNT), shop=[f"s{index // 3}" for index in range(ROW_COUNT)]
    )
    frame.loc[::7, "y"] = np.nan
    training_values = defaultdict(list)
    validation_values = {}
    run_batches = Optimizer.run_batches
    validate = Member.validate

    def record_training_rows(self, row_indices, *arguments):
        training_values[id(self)].append(self._workspace.dataset.x[row_indices[0], 1])
        return run_batches(self, row_indices, *arguments)

    def record_validation_rows(self, loss):
        if self.spec.inverse_sampling_rate > 1:
            validation_values[self.optimizer.seed] = self.optimizer, self.dataset.x[self.spec.validation_indices, 1]
        validate(self, loss)

    monkeypatch.setattr(Optimizer, "run_batches", record_training_rows)
    monkeypatch.setattr(Member, "validate", record_validation_rows)
    monkeypatch.setattr(sources, "compute_sample_row_count", lambda memory_bytes, column_count: 5000)
    split_arguments = {None: {}, "groups": {"groups": "shop"}, "time": {"time": "number"}}[split_by]
    model = TabularRegressor(**FAST_OPTIONS, memory=1, drop=["shop"]).fit(
        write_partitions(frame), "y", **split_arguments
    )
    assert (model.model_.record.row_count, model.model_.record.skipped) == (frame.y.count(), frame.y.isna().sum())
    column = model.model_.schema.inputs[1]
    assert len(validation_values) >= 4
    for optimizer, validation_ids in validation_values.values():
        encoded_columns = validation_ids, np.concatenate(training_values[id(optimizer)])
        validation_ids, training_ids = (np.rint(x / column.scale + column.center) for x in encoded_columns)
        assert len(np.unique(training_ids)) == pytest.approx(0.75 * frame.y.count(), rel=0.04)
        assert (training_ids % 7).all()
        assert (
            not np.isin(validation_ids // 3, training_ids // 3).any()
            if split_by == "groups"
            else not np.isin(validation_ids, training_ids).any()
        )
        assert (
            split_by != "time"
            or not ((validation_ids.min() < training_ids) & (training_ids < validation_ids.max())).any()
        )


def test_sample_and_class_weights_apply_to_streamed_rows(large_frame, write_partitions):
    frame = large_frame[["a"]].assign(coin=np.arange(ROW_COUNT) % 2, w=np.where(np.arange(ROW_COUNT) % 2, 3.0, 1.0))
    frame.loc[:999, "w"] = 0
    model = TabularClassifier(**FAST_OPTIONS, memory=1, class_weight={0: 1, 1: 3})
    model.fit(write_partitions(frame.assign(b=large_frame.b, c=large_frame.c)), "coin", "w")
    assert model.model_.record.row_count == ROW_COUNT - 1000
    assert model.predict_proba(large_frame)[:, 1].mean() == pytest.approx(0.9, abs=0.02)


def test_command_streams_and_keeps_a_class_of_one_row(large_frame, write_partitions, tmp_path, capsys):
    frame = large_frame.copy()
    frame.loc[45_678, "kind"] = "007"
    warnings.filterwarnings("always", ".*It is streamed")
    options = ["-tkind", "--drop=y", "--preset=fast", "--hidden=16", "--epochs=1", "--memory=1MB", "--json", "-o"]
    assert main(["train", str(write_partitions(frame, "csv")), *options, str(tmp_path / "model")]) == 0
    captured = capsys.readouterr()
    assert re.fullmatch(r"Warning: .* in 1 MB of memory\. It is streamed, .* about 600 MB\.\n", captured.err)
    summary = json.loads(captured.out)
    assert (summary["rows"], summary["classes"]) == (ROW_COUNT, ["007", "high", "low", "mid"])
    assert load(tmp_path / "model").model_.record.sketch[-1] < ROW_COUNT / 2


def test_sample_stays_uniform_when_the_target_is_continuous():
    y = np.concatenate([np.zeros(50_000), np.arange(900) + 0.5])
    sample, _ = sample_table({"y": y}, rows=5000, labels="y", task=None)
    assert (sample["y"].values > 0).sum() < 150


def test_threads_do_not_change_a_streamed_model(large_frame, write_partitions):
    directory, options = write_partitions(large_frame), FAST_OPTIONS | {"epochs": 1, "memory": 1}
    serial, parallel = (
        TabularRegressor(**options, n_jobs=n_jobs).fit(directory, "y").predict(large_frame[:50]) for n_jobs in (1, 2)
    )
    assert np.array_equal(serial, parallel)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 9000), min_size=1, max_size=5).filter(sum), st.integers(1, 40))
def test_chunks_partition_the_rows_into_unbiased_samples(block_sizes, width):
    row_ids = np.split(np.arange(sum(block_sizes), dtype=float), np.cumsum(block_sizes)[:-1])
    datasets = [Dataset(np.ones((len(ids), width), np.float32), ids[:, None]) for ids in row_ids]
    spill = streaming.SpillFile(
        io.BytesIO(), [(pack_records(dataset, np.zeros(dataset.row_count)), 0) for dataset in datasets]
    )
    chunks = [spill.read_chunk(index)["y"][:, 0] for index in range(spill.chunk_count)]
    assert np.array_equal(np.sort(np.concatenate(chunks)), np.arange(sum(block_sizes)))
    assert all(abs(chunk.mean() - (sum(block_sizes) - 1) / 2) <= 0.05 * sum(block_sizes) for chunk in chunks)


def test_streaming_errors_name_their_cause(large_frame, write_partitions, monkeypatch):
    directory, model = write_partitions(large_frame), TabularRegressor(**FAST_OPTIONS, memory="1MB")
    with pytest.raises(FlashMLPError, match="sample_weight must be the name of one of its columns"):
        model.fit(directory, "y", np.ones(ROW_COUNT))
    with pytest.raises(FlashMLPError, match="'yy' is missing"):
        model.fit(directory, "yy")

    class FullDiskFile(io.BytesIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: FullDiskFile())
    with pytest.raises(FlashMLPError, match=r"No space left.*TMPDIR"):
        model.fit(directory, "y")
