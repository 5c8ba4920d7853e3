"""The kernels' own elementary functions against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.special
from engines import COMPILED_DEVICES

from flashmlp import Activation, Network, symbolic


def sample_symmetric(max_magnitude):
    magnitudes = np.concatenate([np.geomspace(1e-20, max_magnitude, 1000), np.linspace(0, max_magnitude, 3000)])
    return np.concatenate([-magnitudes, magnitudes])


# The reference function, its test inputs, and the absolute tolerance as a multiple of the relative tolerance.
FUNCTIONS = {
    "exp": (np.exp, sample_symmetric(85), 0),
    "expm1": (np.expm1, sample_symmetric(85), 0),
    "log": (np.log, np.concatenate([np.geomspace(1e-37, 1e38, 4000), 1 + sample_symmetric(0.9)]), 0),
    "log1p": (np.log1p, np.concatenate([np.geomspace(1, 1e30, 1000), sample_symmetric(0.999)]), 0),
    "tanh": (np.tanh, np.concatenate([sample_symmetric(25), sample_symmetric(1e30)]), 0),
    "sigmoid": (scipy.special.expit, sample_symmetric(85), 0),
    "softplus": (lambda x: np.logaddexp(0, x), np.concatenate([sample_symmetric(85), [1e4, 1e30]]), 0),
    "sin": (np.sin, np.concatenate([sample_symmetric(10), sample_symmetric(1e4)]), 1),
    "cos": (np.cos, np.concatenate([sample_symmetric(10), sample_symmetric(1e4)]), 1),
    "erf": (scipy.special.erf, np.concatenate([sample_symmetric(7), sample_symmetric(1e15)]), 4),
}


def evaluate_kernel(name, x, device="cpu"):
    network = Network([Activation(getattr(symbolic, name))], precision=x.dtype.name, device=device)
    return network.build(1).hidden_features(x[:, None])[:, 0]


@pytest.mark.parametrize("device", COMPILED_DEVICES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_a_few_units_in_the_last_place(name, dtype, device):
    compute_reference, x, atol_factor = FUNCTIONS[name]
    x = x.astype(dtype)
    expected, tolerance = compute_reference(x.astype(np.float64)), 6 * np.finfo(dtype).eps
    np.testing.assert_allclose(evaluate_kernel(name, x, device), expected, rtol=tolerance, atol=atol_factor * tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_overflow_underflow_and_domain_errors_match_numpy(name, dtype):
    x = np.array([-1e4, -1, 0, 1e4], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate_kernel(name, x), FUNCTIONS[name][0](x), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sin_and_cos_are_bounded_for_large_inputs(name):
    assert np.abs(evaluate_kernel(name, sample_symmetric(1e38).astype(np.float32))).max() <= 1 + 1e-6
