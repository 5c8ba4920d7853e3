"""Each script in examples/ runs, and its results support what it demonstrates."""

import runpy
import shutil
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name="__main__")


def test_untidy_table(run_example):
    namespace = run_example("untidy_table")
    kinds = [column.kind for column in namespace["model"].model_.schema.inputs]
    assert kinds == ["ignored", "number", "category", "date"]
    assert namespace["score"] > 0.95
    assert list(namespace["importances"])[:2] == ["Area (m²)", "town"]
    assert namespace["price"] == pytest.approx(300_000, abs=10_000)
    # Noise of 15,000 keeps 90% of prices within 1.645 times that.
    assert namespace["high"] - namespace["low"] == pytest.approx(2 * 1.645 * 15_000, rel=0.3)
    assert namespace["contributions"].baseline[0] + sum(namespace["contributions_by_column"].values()) == pytest.approx(
        namespace["price"]
    )
    assert "Area (m²)" in Path("homes.html").read_text("utf-8")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_surrogate_in_c(run_example):
    namespace = run_example("surrogate_in_c")
    assert namespace["value_error"].max() < 0.002
    assert namespace["derivative_error"].max() < 0.03
    assert namespace["c_predictions"] == pytest.approx(namespace["model"].predict([[300, 2e5]])[0], rel=1e-9, abs=0)
    assert namespace["c_predictions"] == pytest.approx([2.3225, 347.22, 7.948e-6], rel=0.002)


def test_maxout_from_parts(run_example):
    namespace = run_example("maxout_from_parts")
    assert namespace["maxout"].weights["polygon.weight"].shape == (2, 6)
    assert max(namespace["forward_difference"], namespace["backward_difference"]) < 1e-12
    accuracies = namespace["accuracies"]
    assert min(accuracies["one maxout unit"], accuracies["three Gaussians"]) > 0.95
    assert accuracies["one ReLU"] < 0.75  # A half-plane can't enclose a ring.
