"""Finite-difference checks, and small problems for `Network`."""

import numpy as np

from flashmlp import output

FINITE_DIFFERENCE_STEP = 1e-6


def get_target_domain(loss):
    if loss.predicts_probabilities:
        return "classes" if loss.takes_class_indices else "binary"
    return "counts" if loss.link.name == "exp" else "real"


def create_problem(loss="squared_error", row_count=12, input_count=3, output_count=2, seed=0):
    rng, shape = np.random.default_rng(seed), (row_count, output_count)
    targets = {
        "real": rng.normal(size=shape),
        "counts": rng.poisson(2, shape).astype(float),
        "binary": rng.integers(2, size=shape).astype(float),
        "classes": np.arange(row_count) % output_count,
    }
    return rng.normal(size=(row_count, input_count)), targets[get_target_domain(output(loss))]


def predict_outputs(network, x):
    """Return the matrix that `jacobian` differentiates."""
    is_classifier = output(network.loss).name in ("softmax", "sigmoid")
    return (network.predict_proba(x) if is_classifier else network.predict(x)).reshape(len(x), -1)


def copy_weights(network):
    return {name: values.copy() for name, values in network.weights.items()}


def perturb_weights(network, x, y):
    """Add noise to every trainable parameter, because zeros and ones would hide a missing term."""
    rng = np.random.default_rng(1)
    for name in network.gradients(x, y):
        network.weights[name] += 0.2 * rng.normal(size=network.weights[name].shape)
    return network


def compute_directional_derivative(function, values, direction):
    """Return the central difference of `function()` as `values` is moved in place along `direction`."""
    original = values.copy()
    values[...] = original + FINITE_DIFFERENCE_STEP * direction
    forward_value = function()
    values[...] = original - FINITE_DIFFERENCE_STEP * direction
    backward_value = function()
    values[...] = original
    return (forward_value - backward_value) / (2 * FINITE_DIFFERENCE_STEP)


def assert_gradients(network, x, y, sample_weight=None):
    rng = np.random.default_rng(2)
    for name, gradient in network.gradients(x, y, sample_weight).items():
        direction = rng.normal(size=gradient.shape)
        expected = compute_directional_derivative(
            lambda: network.objective(x, y, sample_weight), network.weights[name], direction
        )
        np.testing.assert_allclose((gradient * direction).sum(), expected, rtol=1e-5, atol=1e-7, err_msg=name)


def assert_jacobian(network, x, column_indices=None):
    jacobian = network.jacobian(x)
    for column in column_indices or range(x.shape[1]):
        expected = compute_directional_derivative(lambda: predict_outputs(network, x), x, np.eye(x.shape[1])[column])
        np.testing.assert_allclose(jacobian[..., column], expected, rtol=1e-5, atol=1e-7)
