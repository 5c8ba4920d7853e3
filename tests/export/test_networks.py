"""Every activation, loss and layer, in both targets, against the NumPy back end."""

import numpy as np
import pytest
from engines import create_random_parameters
from exported import SANITIZER_FLAGS, assert_close, run_c, run_exported

from flashmlp.backends.arrays import ArrayPredictor
from flashmlp.export import export_model
from flashmlp.formulas.activations import ACTIVATIONS, unit
from flashmlp.formulas.losses import LOSSES
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.model import layers as nn
from flashmlp.model.architecture import Architecture
from flashmlp.planning.plans import build_forward_plan
from flashmlp.symbolic import Formula, create_leaf
from flashmlp.symbolic.functions import ARITY, NUMPY_FUNCTIONS

X = np.random.default_rng(0).normal(size=(1000, 5)) * 2
EVERY_LAYER = [
    nn.Columns(0, 3),
    nn.RobustScale(),
    nn.SmoothClip(name="clipped"),
    nn.Periodic(3, name="periodic"),
    nn.PiecewiseLinear(4, name="piecewise", inputs="clipped"),
    nn.Columns(3, 5, inputs="input"),
    nn.Embedding([2, 4], 3, name="codes"),
    nn.Columns(4, 5, inputs="input", name="single"),
    nn.Concat(inputs=["single", "periodic", "piecewise", "codes", "clipped"]),
    nn.Scale(),
    nn.Dropout(0.1),
    nn.Dense(19, name="first"),
    nn.LayerNorm(),
    nn.Activation("gelu"),
    nn.Dense(19, name="second"),
    nn.Add(inputs=["first", "second"]),
]


def create_network(layers, loss="squared_error", target_count=2, dtype=np.float32):
    architecture = Architecture.build(X.shape[1], layers, loss, target_count)
    return FittedNetwork(architecture, create_random_parameters(architecture, dtype))


def create_parallel_layers(activations):
    layers = [
        nn.Dense(1 + index % 4, activation, name=f"branch{index}", inputs="input")
        for index, activation in enumerate(activations)
    ]
    return [*layers, nn.Concat(inputs=[layer.name for layer in layers])]


def check_export(network, path, runner=run_exported):
    export_model(network, path)
    expected = ArrayPredictor(build_forward_plan(network.architecture), network.parameters).predict_matrix(X)
    assert_close(runner(path, X)["prediction"], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_activation(path, dtype):
    activations = [
        *ACTIVATIONS,
        unit("maxout", pieces=3),
        unit("tanh", parametric=True),
        unit("leaky_relu", slope=-0.3),
    ]
    check_export(create_network(create_parallel_layers(activations), dtype=dtype), path)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_layer(path, dtype):
    assert {type(layer) for layer in EVERY_LAYER} == set(nn.LAYERS.values())
    check_export(create_network(EVERY_LAYER, dtype=dtype), path)


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss(path, loss):
    check_export(create_network([nn.Dense(6, "tanh")], loss, 3), path)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_custom_formulas_with_every_primitive(path, dtype):
    z = create_leaf(0)
    arguments = {1: [0.3 * abs(z) + 0.1], 2: [z, 0.3], 3: [z > 0, z, -2]}
    activations = [
        Formula.from_values([NUMPY_FUNCTIONS[op](*arguments[arity]) * 1 + z], [0]) for op, arity in ARITY.items()
    ]
    activations += [lambda z: z / (1 + abs(z)), lambda z: 1.5, lambda z: np.minimum(z, 1e300), lambda z: z - -1e-60]
    check_export(create_network(create_parallel_layers(activations), lambda z, y: abs(z - y), dtype=dtype), path)


def test_a_network_that_ignores_its_input(path):
    check_export(create_network([nn.Dense(3), nn.Dense(3, lambda z: 2.0)], target_count=1), path)


def test_no_hidden_layer(path):
    check_export(create_network([], target_count=1), path)


def test_c_has_no_out_of_bounds_access(tmp_path):
    network = create_network([*EVERY_LAYER, nn.Dense(5, "maxout"), nn.Dense(17, "rbf")], "mixture")
    check_export(network, tmp_path / "model.c", lambda path, x: run_c(path, x, ["-O1", *SANITIZER_FLAGS]))


@pytest.mark.parametrize("level", ["-O2", "-O3", "-Os"])
def test_optimized_c_compiles_without_warnings(tmp_path, level):
    network = create_network([nn.Dense(64), nn.Dense(16), nn.Dense(4)], "softmax")
    check_export(network, tmp_path / "model.c", lambda path, x: run_c(path, x, [level]))


def test_onnx_has_one_gemm_for_each_dense_layer(tmp_path):
    onnx = pytest.importorskip("onnx")
    export_model(create_network([nn.Dense(8), nn.Dense(8)]), tmp_path / "model.onnx")
    operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert operators == ["Gemm", "Relu", "Gemm", "Relu", "Gemm", "Identity"]
