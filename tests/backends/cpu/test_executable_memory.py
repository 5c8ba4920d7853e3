"""A process that may not map executable memory, as under systemd's MemoryDenyWriteExecute."""

import ctypes
import subprocess
import sys
import warnings

import numpy as np
import pytest
from faults.processes import run_in_subprocess

from flashmlp import MLPClassifier, Network, TabularRegressor, load
from flashmlp.backends import get_backend
from flashmlp.backends.cpu.codegen import compiler
from flashmlp.backends.cpu.kernels.fisher_yates import MAX_CACHED_ROW_COUNT
from flashmlp.backends.cpu.runtime import shuffling
from flashmlp.backends.shuffling import shuffle_indices

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
PR_SET_MDWE, PR_GET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 66, 1
X = np.random.default_rng(0).normal(size=(200, 3))
MODELS = {
    "Network": lambda device: Network([8], epochs=3, random_state=0, device=device),
    "MLP": lambda device: MLPClassifier((8,), max_iter=3, random_state=0, device=device),
    "tabular": lambda device: TabularRegressor(preset="fast", hidden=(8,), epochs=3, random_state=0, device=device),
}


def call_prctl(option, value):
    return ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def deny_executable_memory():
    assert call_prctl(PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN) == 0


requires_mdwe = pytest.mark.skipif(
    sys.platform != "linux" or call_prctl(PR_GET_MDWE, 0) < 0, reason="needs PR_SET_MDWE (Linux 6.3)"
)


def fit_save_and_predict(name, device, path):
    MODELS[name](device).fit(X, 1.0 * (X[:, 0] > 0)).save(path)
    model = load(path)
    return model.predict_proba(X) if name == "MLP" else model.predict(X)


def run_restricted(name, path):
    deny_executable_memory()
    for function in get_backend, compiler.can_execute_jit_code:  # `run_in_subprocess` has already called both.
        function.cache_clear()
    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as records:
        predictions = fit_save_and_predict(name, "cpu", path)
        MODELS["Network"]("sse").build(3).predict(X)
    return predictions, [str(record.message) for record in records]


@requires_mdwe
@pytest.mark.parametrize("name", MODELS)
def test_estimators_fall_back_to_numpy_with_one_warning(name, tmp_path):
    predictions, (message,) = run_in_subprocess(run_restricted, name, tmp_path / "model")
    assert "executable memory" in message
    # Not bitwise: the reference model is loaded onto the compiled kernels.
    np.testing.assert_allclose(predictions, fit_save_and_predict(name, "numpy", tmp_path / "model"), atol=1e-5)


@requires_mdwe
def test_commands_fall_back_to_numpy_with_one_warning(tmp_path):
    np.savetxt(tmp_path / "rows.csv", X, delimiter=",", header="a,b,y", comments="")
    for arguments in "train rows.csv -t y -o model --preset fast --hidden 8 --epochs 3", "predict model rows.csv":
        command = [sys.executable, "-m", "flashmlp", *arguments.split()]
        result = subprocess.run(
            command, cwd=tmp_path, preexec_fn=deny_executable_memory, capture_output=True, text=True
        )
        assert (result.returncode, result.stderr.count("may not map executable memory")) == (0, 1), result.stderr
    assert len(result.stdout.splitlines()) == len(X) + 1


def restrict_between_fits():
    Network([], epochs=1).fit(X, X[:, 0])
    deny_executable_memory()
    Network([5], "absolute_error", epochs=1).fit(X, X[:, 0])


@requires_mdwe
def test_a_restriction_after_the_first_fit_is_an_error_and_not_a_crash():
    with pytest.raises(OSError, match="executable memory"):
        run_in_subprocess(restrict_between_fits)


@pytest.mark.parametrize("row_count", [0, 1, 2, 1000, MAX_CACHED_ROW_COUNT + 100])
@pytest.mark.parametrize("seed", [0, -5, 2**63 - 1, np.int64(7)])
def test_shuffling_gives_the_same_order_without_compiled_code(monkeypatch, row_count, seed):
    row_indices = 3 * np.arange(row_count)
    expected = shuffle_indices(row_indices, seed, 10**6, 2)
    monkeypatch.setattr(compiler, "can_execute_jit_code", lambda: False)
    monkeypatch.delattr(shuffling, "_load_native_shuffle")
    np.testing.assert_array_equal(shuffle_indices(row_indices, seed, 10**6, 2), expected)
