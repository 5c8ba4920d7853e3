import os
from functools import partial

import numpy as np
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")  # On Windows and macOS, pyplot would otherwise open windows.

SMALL_TABULAR_OPTIONS = {"preset": "fast", "hidden": (32,), "epochs": 40, "random_state": 0}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def create_classifier():
    from flashmlp import TabularClassifier

    return partial(TabularClassifier, **SMALL_TABULAR_OPTIONS)


@pytest.fixture
def create_regressor():
    from flashmlp import TabularRegressor

    return partial(TabularRegressor, **SMALL_TABULAR_OPTIONS)


@pytest.fixture
def housing_frame(rng):
    """`price` is linear in `area` and `town`, plus noise with a standard deviation of 10."""
    pd = pytest.importorskip("pandas")
    area, town = rng.uniform(30, 130, 400).round(1), rng.choice(["Bern", "Chur", "Sion"], 400)
    price = (2 * area + 80 * (town == "Bern") + rng.normal(0, 10, 400)).round(2)
    return pd.DataFrame({"area": area, "town": town, "price": price})


@pytest.fixture(scope="session")
def create_frame():
    """`y` is a nonlinear signal plus noise with a standard deviation of 0.5. `kind` is `y` in three bins."""
    pd = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")

    def generate_frame(row_count, seed=0):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(rng.normal(size=(row_count, 6)).round(3), columns=list("abcdef"))
        frame["town"] = rng.choice(["Bern", "Chur", "Sion"], row_count)
        y = frame.a * frame.b + np.sin(2 * frame.c) + (frame.town == "Bern") + rng.normal(0, 0.5, row_count)
        return frame.assign(y=y.round(3), kind=np.array(["low", "mid", "high"])[np.digitize(y, [-0.3, 0.9])])

    return generate_frame


@pytest.fixture(scope="session")
def compute_test_error(create_frame):
    """The RMSE or the log loss on a test set from `create_frame`."""
    from sklearn.metrics import log_loss, root_mean_squared_error

    test_frame = create_frame(20_000, seed=1)

    def compute_error(model):
        if hasattr(model, "classes_"):
            class_order = np.argsort(model.classes_)
            return log_loss(test_frame.kind, model.predict_proba(test_frame)[:, class_order])
        return root_mean_squared_error(test_frame.y, model.predict(test_frame))

    return compute_error


@pytest.fixture
def count_kernels():
    """The number of distinct kernels that this process has generated, whatever the disk cache holds."""
    from flashmlp.backends.cpu.codegen import compiler

    return lambda: compiler.build_kernel.cache_info().misses
