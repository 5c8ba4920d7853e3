import warnings

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning


@pytest.fixture(autouse=True)
def ignore_convergence_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


@pytest.fixture
def X():
    return np.random.default_rng(0).normal(size=(60, 3))


@pytest.fixture
def targets(X):
    return {
        "binary": (X[:, 0] > 0).astype(int),
        "multiclass": X.argmax(axis=1),
        "multilabel": (X > 0).astype(int),
        "number": X[:, 0] * X[:, 1] + X[:, 2],
        "numbers": X**2,
    }
