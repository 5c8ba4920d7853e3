import contextlib
import csv
import io
import json
import shutil
from typing import NamedTuple

import numpy as np
import pytest

from flashmlp.cli import main

FAST_TRAINING_OPTIONS = ("--preset", "fast", "--hidden", "32", "--epochs", "30")


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.stdout)))


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """A directory with homes.csv, and the models `price` and `sold` of its columns."""
    directory, rng = tmp_path_factory.mktemp("trained"), np.random.default_rng(0)
    lines = ["id,area,town,price,sold"]
    for row_index in range(300):
        area, town = rng.uniform(30, 130), rng.choice(["Bern", "NA", "北京"])
        price = 2 * area + 80 * (town == "Bern") + rng.normal(0, 10)
        lines.append(f"{row_index:04},{area:.2f},{town},{price:.2f},{'007' if area + rng.normal(0, 5) > 80 else 'no'}")
    (directory / "homes.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    with contextlib.chdir(directory):
        for target, other_target in ("price", "sold"), ("sold", "price"):
            assert (
                main(["train", "homes.csv", "-t", target, "--drop", other_target, "-o", target, *FAST_TRAINING_OPTIONS])
                == 0
            )
    return directory


@pytest.fixture
def run_cli(model_directory, tmp_path, monkeypatch, capsys):
    """A function that runs a command in a copy of `model_directory`, and checks its exit status."""
    shutil.copytree(model_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run_command(command_line, *extra_arguments, stdin=b"", status=0):
        name, *arguments = [*command_line.split(), *extra_arguments]
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        result = CommandResult(
            main([name, *(FAST_TRAINING_OPTIONS if name == "train" else ()), *arguments]), *capsys.readouterr()
        )
        assert result.status == status, result.stderr
        return result

    return run_command
