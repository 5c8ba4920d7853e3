"""The measurements of each lesson support its conclusion."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from flashmlp import FlashMLPError
from flashmlp.formulas.activations import ACTIVATIONS
from flashmlp.lessons import LESSONS, run_lesson


def check_xor(measurements):
    np.testing.assert_allclose([*measurements["w"], measurements["b"]], [0, 0, 0.5], atol=1e-6)
    assert measurements["exact"].tolist() == [0, 1, 1, 0]
    np.testing.assert_allclose(measurements["learned"], [0, 1, 1, 0], atol=0.1)
    assert measurements["failures"][8] < 25 < 50 < measurements["failures"][2] < 95


def check_features(measurements):
    assert min(scores["train"] for scores in measurements.values()) > 0.97
    assert measurements["generic"]["test"] + 0.02 < measurements["learned"]["test"] < measurements["designed"]["test"]


def check_mean_median(measurements):
    assert max(measurements["squared_error"]["mean"], measurements["absolute_error"]["median"]) < 0.08
    assert min(measurements["squared_error"]["median"], measurements["absolute_error"]["mean"]) > 0.35


def check_saturation(measurements):
    probability = 1 / (1 + np.exp(6))
    assert [loss["gradient"] for loss in measurements.values()] == pytest.approx(
        [1 - probability, probability * (1 - probability) ** 2, 0]
    )
    assert 30 * measurements["sigmoid"]["steps"] < measurements["sigmoid_squared_error"]["steps"]
    assert measurements["clipped_linear"]["steps"] is None


def check_activations(measurements):
    assert measurements["steepest"].keys() == ACTIVATIONS.keys() - {"sigmoid"}
    assert [measurements["steepest"]["tanh"], measurements["steepest"]["logistic"]] == pytest.approx(
        [1, 0.25], rel=1e-3
    )
    assert measurements["maxout"][2] > 3 * measurements["maxout"][4] > 9 * measurements["maxout"][8]
    tanh, shifted, logistic = measurements["centring"].values()
    assert [tanh["mean"], shifted["mean"], logistic["mean"]] == pytest.approx([0, 1, 0.5], abs=0.05)
    assert 10 * max(tanh["loss"], shifted["loss"]) < logistic["loss"]
    assert 2 * tanh["rises"] < shifted["rises"]


def check_gradients(measurements):
    assert max(measurements["logistic"]["glorot"], *(ratios["normal"] for ratios in measurements.values())) < 1e-10
    assert all(0.1 < ratio < 10 for ratio in (measurements["tanh"]["glorot"], measurements["relu"]["he"]))
    assert min(measurements["tanh"]["4 x he"], measurements["relu"]["4 x he"]) > 1e3


def check_dead_units(measurements):
    assert (
        measurements["relu"]["off at the end"]
        >= measurements["relu"]["off"]
        > 0.9
        > 0.6
        > measurements["relu, never high"]["off"]
    )
    assert all(
        measurements[name]["loss"] < measurements["relu"]["loss"] / 3
        for name in ("leaky_relu", "prelu", "relu, never high")
    )


def check_approximation(measurements):
    for quantity in ("function", "derivative"):
        narrow, medium, wide = (errors[quantity] for errors in measurements["width"].values())
        assert narrow > medium > 5 * wide
    assert all(475 < network["parameters"] < 525 for network in measurements["depth"].values())
    assert measurements["depth"][3]["error"] < 0.75 * measurements["depth"][1]["error"]


def check_backprop(measurements):
    assert measurements["gap"] < 1e-12
    np.testing.assert_allclose(measurements["predictions"], [1, 1, 0, 0], atol=0.05)


def check_dropout(measurements):
    assert measurements["without"]["train"] > 0.99 > 0.9 > measurements["with"]["train"]
    assert measurements["with"]["test"] > measurements["without"]["test"] + 0.08
    assert measurements["with"]["loss"] < measurements["without"]["loss"]


@pytest.mark.parametrize("name", LESSONS)
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_a_lesson_supports_its_conclusion(name, tmp_path, capsys):
    globals()[f"check_{name.replace('-', '_')}"](run_lesson(name, tmp_path / "figure.png"))
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert len(capsys.readouterr().out.splitlines()) >= 2
    assert f"figures/{name}.png" in (Path(__file__).parents[2] / "docs/lessons.md").read_text(encoding="utf-8")


def test_listing_skips_slow_imports():
    script = "import sys, flashmlp.lessons; print({'numpy', 'matplotlib', 'sklearn', 'llvmlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "file_name", "message"), [("..", "a.png", "choose from xor"), ("xor", "a.csv", r"\.svg")]
)
def test_an_invalid_name_is_rejected_before_the_lesson_runs(name, file_name, message, tmp_path, capsys):
    with pytest.raises(FlashMLPError, match=message):
        run_lesson(name, tmp_path / file_name)
    assert not capsys.readouterr().out
    assert not list(tmp_path.iterdir())
