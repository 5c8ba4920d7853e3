"""Activations and losses that are defined as plain Python functions."""

import json
import math

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_gradients, copy_weights, create_problem

from flashmlp import Activation, Dense, Network, load, symbolic
from flashmlp.errors import FormulaError

Z = np.linspace(-2.97, 3.01, 40)[:, None]  # Avoids every point where a function is not differentiable.
FUNCTIONS = {
    "tanh-gelu": lambda z: 0.5 * z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))),
    "branches": lambda z: np.where((z > -1) & (z < 1) | ~(z < 2), np.square(z), np.float32(2) * +z),
    "masks": lambda z: (z > 0) * z + (z <= 0) * np.expm1(z) + (z != 1) + np.heaviside(z, 0.5) * np.sign(z),
    "clips": lambda z: np.clip(z, -1, 2) + np.clip(z, 0, None) + np.minimum(1, z) + np.maximum(z, np.zeros_like(z)),
    "powers": lambda z: 2**z + np.abs(z) ** 1.5 + (z * z + 1) ** -2 + np.power(z + 4, z) + np.sqrt(z + 4),
    "logs": lambda z: np.logaddexp(z, 1) + np.log1p(z * z) + np.log2(z + 4) + np.log10(z + 4) * np.reciprocal(z + 4),
    "trigonometric": lambda z: np.sin(z) * np.cos(2 * z) + np.tan(z / 3) + np.sinh(z) / np.cosh(z),
    "logic": lambda z: np.where(np.logical_or(np.logical_and(z > 0, z < 1), np.logical_not(z > -1)), z, 1),
}


def compute_value_and_derivative(function, z, device="cpu"):
    network = Network([Activation(function)], device=device).build(1).set_weights({"output.weight": 1})
    return network.predict(z), network.jacobian(z).ravel()


def assert_matches_numpy(function, device):
    value, derivative = compute_value_and_derivative(function, Z, device)
    np.testing.assert_allclose(value, function(Z).ravel(), rtol=1e-11, atol=1e-12)
    np.testing.assert_allclose(
        derivative, (function(Z + 1e-6) - function(Z - 1e-6)).ravel() / 2e-6, rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_traced_function_matches_numpy(name):
    assert_matches_numpy(FUNCTIONS[name], "cpu")


def compose_expressions(expressions):
    unary = st.sampled_from([np.sin, np.tanh, np.negative, lambda a: np.log1p(a * a), lambda a: 1 / (2 + np.cos(a))])
    binary = st.sampled_from([np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.logaddexp])
    return st.builds(lambda operation, a: lambda z: operation(a(z)), unary, expressions) | st.builds(
        lambda operation, a, b: lambda z: operation(a(z), b(z)), binary, expressions, expressions
    )


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.recursive(
        st.sampled_from([lambda z: z, lambda z: 0 * z + 1, lambda z: 0.3 - z]), compose_expressions, max_leaves=8
    )
)
def test_random_expressions_are_differentiated(function):
    assert_matches_numpy(function, "numpy")


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize(
    ("function", "z", "derivative"),
    [
        (lambda z: np.where(z > 0, z, np.exp(z) - 1), 1e4, 1),
        (lambda z: np.where(z > 0, z, z * np.exp(z)), 1e4, 1),
        (lambda z: np.where(z > 1, 1 / z, z), 0, 1),
        (lambda z: np.where(z > 0, z * np.log(z), 2 * z), -1, 2),
        (lambda z: np.where(z > 0, np.sin(np.sqrt(z)), z), -1, 1),
        (lambda z: np.minimum(np.exp(z), 5), 1e4, 0),
    ],
)
def test_overflow_in_unselected_branch_does_not_affect_derivative(function, z, derivative, device):
    assert compute_value_and_derivative(function, np.array([[z]], float), device)[1] == derivative


@pytest.mark.parametrize("function", [lambda z: np.log(1 + np.exp(z)), lambda z: np.log1p(np.exp(z))])
def test_softplus_written_with_exp_does_not_overflow(function):
    np.testing.assert_array_equal(compute_value_and_derivative(function, np.array([[-1e4], [1e4]])), [[0, 1e4], [0, 1]])


@pytest.mark.parametrize("function", [lambda z: z > 0, lambda z: 1.0])
@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_activation_with_zero_derivative_leaves_weights_unchanged(function, device):
    network, (x, y) = (
        Network([4, 4], activation=function, epochs=2, device=device, bias=0.1, random_state=0).build(3, 2),
        create_problem(),
    )
    initial_weights = copy_weights(network)
    assert_gradients(network.fit(x, y), x, y)
    assert np.array_equal(network.weights["dense1.weight"], initial_weights["dense1.weight"])
    assert not network.jacobian(x).any()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": lambda z: z if z > 0 else 0}, "branches on a value"),
        ({"activation": lambda z: max(z, 0)}, "branches on a value"),
        ({"activation": lambda z: math.tanh(z)}, "math module"),
        ({"activation": np.arctan}, "calls arctan"),
        ({"activation": lambda z: None}, "NoneType"),
        ({"activation": lambda z: z * np.ones(3)}, "ndarray"),
        ({"activation": lambda z: np.minimum(z, np.inf)}, "not a finite number"),
        ({"activation": symbolic.softmax}, "combines the elements"),
        ({"loss": lambda prediction, y: np.mean((prediction - y) ** 2)}, "calls mean"),
        ({"loss": lambda prediction: prediction}, "argument"),
    ],
)
def test_tracing_error_lists_supported_operations(options, reason):
    with pytest.raises(FormulaError, match=f"{reason}.*may use numbers"):
        Network(**options).fit(*create_problem())


def test_formula_is_saved_as_its_expression(tmp_path):
    layers, (x, y) = [4, 4, Dense(3, FUNCTIONS["branches"])], create_problem()
    network = Network(
        layers,
        lambda prediction, target: abs(prediction - target),
        activation=[np.tanh, "relu"],
        epochs=1,
        device="numpy",
    )
    network.fit(x, y).save(tmp_path / "model")
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        description = json.loads(json.loads(file.metadata()["flashmlp"])["model"])
    nodes = description["fitted"]["architecture"]["output"]["formula"]
    assert nodes == [["input", 0], ["input", 1], ["subtract", 0, 1], ["absolute", 2]]
    np.testing.assert_allclose(load(tmp_path / "model").predict(x), network.predict(x), rtol=1e-12)


@pytest.mark.parametrize("nodes", [[["eval", 0]], [["input", 1]], [["input", 0], ["exp", 5]], [["constant", "1"]]])
def test_malformed_stored_formula_is_rejected(nodes):
    with pytest.raises(FormulaError):
        symbolic.parse_formula(nodes, 1)
