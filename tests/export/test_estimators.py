"""`export` on fitted estimators, against their own `predict`."""

import subprocess
import sys

import numpy as np
import pytest
from exported import STRICT_FLAGS, assert_close, run_exported, run_program
from sklearn.exceptions import NotFittedError

from flashmlp import FlashMLPError, MLPClassifier, MLPRegressor, Network, TabularClassifier, TabularRegressor
from flashmlp.symbolic import softplus

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(300, 4))
MULTICLASS_Y, BINARY_Y, MULTILABEL_Y = (
    np.array(["a", "b", "c"])[X[:, :3].argmax(axis=1)],
    np.where(X[:, 0] > 0, 7, -2),
    1 * (X[:, :3] > 0),
)
SHORT_FIT_OPTIONS = {"hidden_layer_sizes": (8,), "max_iter": 5, "random_state": 0}


def compute_logistic_loss(z, y):
    return softplus(z) - y * z


CASES = {
    "network": (Network([8], epochs=2, random_state=0), X[:, :2] ** 2),
    "network of classes": (Network([8], "softmax", epochs=2, random_state=0), MULTICLASS_Y),
    "network of two classes": (Network([8], "sigmoid", epochs=2, random_state=0), BINARY_Y),
    "network of multilabel targets": (Network([8], "sigmoid", epochs=2, random_state=0), MULTILABEL_Y),
    "regressor": (MLPRegressor(**SHORT_FIT_OPTIONS), X[:, 0]),
    "classes": (MLPClassifier(**SHORT_FIT_OPTIONS), MULTICLASS_Y),
    "two classes": (MLPClassifier(**SHORT_FIT_OPTIONS), BINARY_Y),
    "one class": (MLPClassifier(**SHORT_FIT_OPTIONS), np.full(len(X), "a")),
    "multilabel": (MLPClassifier(**SHORT_FIT_OPTIONS), MULTILABEL_Y),
    "one-vs-rest": (MLPClassifier(loss="sigmoid_squared_error", **SHORT_FIT_OPTIONS), MULTICLASS_Y),
    "custom loss": (MLPClassifier(loss=compute_logistic_loss, **SHORT_FIT_OPTIONS), MULTICLASS_Y),
    "custom loss on two classes": (MLPClassifier(loss=compute_logistic_loss, **SHORT_FIT_OPTIONS), BINARY_Y),
}


def check_export(model, data, path):
    assert model.export(path)[path] == path.stat().st_size
    outputs, expected = run_exported(path, data), model.predict(data)
    if "probabilities" in outputs:
        assert_close(outputs["probabilities"], model.predict_proba(data))
        assert outputs["prediction"].tolist() == expected.tolist()
    else:
        assert_close(outputs["prediction"], expected.reshape(len(expected), -1))


@pytest.mark.parametrize("case", CASES)
def test_array_estimators(path, case):
    model, y = CASES[case]
    check_export(model.fit(X, y), X, path)


@pytest.mark.parametrize(
    ("estimator_class", "y"), [(TabularClassifier, MULTICLASS_Y), (TabularRegressor, 1000 + X[:, 0])]
)
def test_tabular_estimators(path, estimator_class, y):
    data = {"size": np.where(X[:, 3] > 1, np.nan, X[:, 0]), "kind": np.where(X[:, 1] > 0, "up", "down").tolist()}
    check_export(estimator_class("fast", hidden=(16,), epochs=3, random_state=0).fit(data, y), data, path)


def test_c_rejects_non_finite_inputs(tmp_path):
    Network([3], precision="float32").build(2).export(tmp_path / "net.c")
    (tmp_path / "main.c").write_text(
        """#include <math.h>
        #include <stdio.h>
        #include "net.h"
        int main(void) {
            const double rows[4][2] = {{1, 2}, {1, NAN}, {-INFINITY, 2}, {1, 1e300}};
            net_answer answer;
            for (int i = 0; i < 4; i++) printf("%d ", net_predict(rows[i], &answer));
        }"""
    )
    run_program("cc", *STRICT_FLAGS, "-O2", "main.c", "net.c", "-lm", "-o", "main", cwd=tmp_path)
    assert run_program(str(tmp_path / "main")) == b"0 -1 -1 -1 "


def test_an_unfitted_model_is_rejected(path):
    with pytest.raises(NotFittedError):
        TabularRegressor().export(path)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(FlashMLPError, match=r'pip install "\.\[onnx\]"'):
        Network([3]).build(2).export(tmp_path / "model.onnx")


def test_exporting_does_not_import_scikit_learn():
    pytest.importorskip("onnx")
    code = "import sys, flashmlp.export.onnx_model; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
