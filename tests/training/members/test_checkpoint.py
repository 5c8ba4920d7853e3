"""Resuming a tabular fit from a checkpoint."""

import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flashmlp import FlashMLPError, TabularClassifier, TabularRegressor
from flashmlp.cli import main
from flashmlp.inference.model_file.container import open_model_file, write_model_file
from flashmlp.tabular import execution
from flashmlp.training.members import checkpoint, streaming
from flashmlp.training.members.member import Member

FAST_OPTIONS = {"preset": "fast", "hidden": (32,), "epochs": 3, "random_state": 0}
# Runs the command with a write after every round, and exits at call number argv[2] of the method argv[1].
KILL_SCRIPT = """
import itertools, os, pathlib, sys
from flashmlp.cli import main
from flashmlp.training.members import checkpoint, streaming
from flashmlp.training.members.member import Member

checkpoint.MIN_WRITE_INTERVAL_SECONDS = checkpoint.WRITE_INTERVAL_FACTOR = 0
streaming.CHUNK_BYTES = 250_000
exit_call_number, calls = int(sys.argv[2]), itertools.count(1)
owner = Member if sys.argv[1] == "validate" else pathlib.Path
method = getattr(owner, sys.argv[1])

def exit_or_call(*arguments):
    if next(calls) == exit_call_number:
        os._exit(99)  # As a kill does, this skips all cleanup.
    return method(*arguments)

setattr(owner, sys.argv[1], exit_or_call)
main(sys.argv[3:])
"""


@pytest.fixture
def completed_rounds(monkeypatch):
    """A list with one item for each completed round of any member."""
    calls, validate = [], Member.validate
    monkeypatch.setattr(Member, "validate", lambda self, loss: calls.append(validate(self, loss)))
    return calls


@pytest.mark.parametrize("arguments", ["-t kind --drop y", "-t y --drop kind --memory 1MB"])
def test_killed_run_resumes_to_the_same_bytes(create_frame, tmp_path, monkeypatch, completed_rounds, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 250_000)
    create_frame(30_000).to_parquet("rows.parquet")
    command = f"train rows.parquet {arguments} --preset fast --hidden 32 --epochs 3 -o".split()
    assert main([*command, "uninterrupted"]) == 0
    command, round_count = [*command, "resumed", "--checkpoint", "checkpoint"], len(completed_rounds)
    for exit_point in ("validate", "11"), ("replace", "30"), ("validate", "15"):
        assert subprocess.run([sys.executable, "-c", KILL_SCRIPT, *exit_point, *command]).returncode == 99
    completed_rounds.clear()
    assert main(command) == 0
    assert 0 < len(completed_rounds) < round_count - 40
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "uninterrupted").read_bytes()


def test_unseeded_fit_resumes_with_the_stored_seed(create_frame, tmp_path, monkeypatch, completed_rounds):
    monkeypatch.setattr(checkpoint, "MIN_WRITE_INTERVAL_SECONDS", 1000)  # Only the write after the interrupt happens.
    frame, path, validate = create_frame(3000), tmp_path / "checkpoint", Member.validate
    model = TabularClassifier(**FAST_OPTIONS | {"random_state": None}, drop=["y"])
    np.random.seed(1)
    expected = model.fit(frame, "kind").predict_proba(frame)
    round_count = len(completed_rounds)

    def interrupt_or_validate(self, loss):
        if len(completed_rounds) == round_count + 25:
            completed_rounds.append(None)
            raise KeyboardInterrupt
        validate(self, loss)

    monkeypatch.setattr(Member, "validate", interrupt_or_validate)
    np.random.seed(1)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(checkpoint=path, n_jobs=1).fit(frame, "kind")
    assert np.array_equal(model.set_params(n_jobs=2).fit(frame, "kind").predict_proba(frame), expected)
    assert len(completed_rounds) == 2 * round_count + 1
    assert np.array_equal(model.fit(frame, "kind").predict_proba(frame), expected)
    assert len(completed_rounds) == 2 * round_count + 1


def test_other_data_or_settings_are_rejected(create_frame, tmp_path):
    frame, path = create_frame(400).drop(columns="kind"), tmp_path / "checkpoint"
    options = FAST_OPTIONS | {"checkpoint": path, "activation": lambda z: z * z}
    TabularRegressor(**options).fit(frame, "y")
    original_bytes, edited_frame = path.read_bytes(), frame.copy()
    edited_frame.loc[7, "a"] += 0.001
    changes = [{"epochs": 4}, {"random_state": 1}, {"time_limit": 50}, {"activation": lambda z: z * z * z}]
    changed_tables = [(edited_frame, {}), (frame.assign(a=2 * frame.a), {}), (frame[::-1], {})]
    for table, change in changed_tables + [(frame, change) for change in changes]:
        with pytest.raises(FlashMLPError, match="from other data or settings"):
            TabularRegressor(**options | change).fit(table, "y")
    assert path.read_bytes() == original_bytes


@pytest.mark.filterwarnings("ignore:.*It is streamed")
def test_streamed_row_outside_the_sample_counts_as_other_data(create_frame, tmp_path):
    frame, path = create_frame(60_000), tmp_path / "rows.parquet"
    model = TabularRegressor(**FAST_OPTIONS | {"epochs": 1}, memory=1, checkpoint=tmp_path / "checkpoint")
    frame.to_parquet(path)
    model.fit(path, "y")
    frame.loc[0, "a"] += 1
    frame.to_parquet(path)
    with pytest.raises(FlashMLPError, match="from other data or settings"):
        model.fit(path, "y")


def test_other_files_are_rejected_and_unchanged(create_frame, tmp_path, capsys):
    frame = create_frame(200)
    TabularRegressor(**FAST_OPTIONS, checkpoint=tmp_path / "checkpoint").fit(frame, "y").save(tmp_path / "model")
    with open_model_file(tmp_path / "model") as (stored, arrays):
        assert stored["options"]["checkpoint"] is None
        write_model_file(tmp_path / "malformed", {"run": 3, "members": {}}, arrays)
    (tmp_path / "truncated").write_bytes((tmp_path / "checkpoint").read_bytes()[:-9])
    (tmp_path / "empty").touch()
    frame.to_csv(tmp_path / "rows.csv")
    original_bytes = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in "model", "malformed", "truncated", "empty", "rows.csv", ".", "absent/checkpoint":
        with pytest.raises(FlashMLPError, match=r"not a complete checkpoint|does not exist"):
            TabularRegressor(**FAST_OPTIONS, checkpoint=tmp_path / name).fit(frame, "y")
    checkpoint_path = str(tmp_path / "checkpoint")
    assert (
        main(["train", str(tmp_path / "rows.csv"), "-t", "y", "-o", checkpoint_path, "--checkpoint", checkpoint_path])
        == 1
    )
    assert "would overwrite the checkpoint" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_bytes


def test_rerun_under_a_time_limit_accepts_its_checkpoint_at_any_clock_reading(create_frame, tmp_path, monkeypatch):
    frame, scored_counts = create_frame(6000).drop(columns="kind"), []
    model = TabularRegressor(**FAST_OPTIONS | {"epochs": 1}, time_limit=1000, checkpoint=tmp_path / "checkpoint")

    def limit_validation_rows(folds, output_count, deadline):
        folds = execution.limit_validation_rows(folds, output_count, deadline)
        scored_counts.append(len(folds.scored_indices))
        return folds

    monkeypatch.setattr("flashmlp.tabular.fit.limit_validation_rows", limit_validation_rows)
    predictions = []
    for elapsed_seconds in 0, 10_000:  # With no time left, the validation rows are subsampled.
        clock = SimpleNamespace(monotonic=lambda elapsed_seconds=elapsed_seconds: time.monotonic() + elapsed_seconds)
        monkeypatch.setattr(execution, "time", clock)
        predictions.append(model.fit(frame, "y").predict(frame))
    assert scored_counts == [6000, execution.MIN_VALIDATION_ROW_COUNT]
    assert np.corrcoef(predictions)[0, 1] > 0.9


@pytest.mark.parametrize("release", ["0.1.0", "99.0"])
def test_checkpoint_of_another_release_is_rejected_and_unchanged(create_frame, tmp_path, monkeypatch, release):
    frame, path = create_frame(100), tmp_path / "checkpoint"
    model = TabularRegressor(**FAST_OPTIONS, checkpoint=path)
    if release == "0.1.0":
        path.write_bytes((Path(__file__).parents[2] / "stored" / "v1-tabular-regressor.checkpoint").read_bytes())
    else:
        with monkeypatch.context() as patch:
            patch.setattr(checkpoint, "__version__", release)
            model.fit(frame, "y")
    original_bytes = path.read_bytes()
    with pytest.raises(FlashMLPError, match=r"\A.* is from another release .*\Z"):
        model.fit(frame, "y")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (original_bytes, [path])
