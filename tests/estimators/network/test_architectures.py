"""Layers and their connections, against finite differences and direct calculation."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from engines import COMPILED_DEVICES
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_gradients, assert_jacobian, create_problem, perturb_weights

import flashmlp as fm
from flashmlp import Add, Concat, Dense, Network
from flashmlp.model.layers import LAYERS

LAYER_EXAMPLES = {
    "Dense": [Dense(18, "softplus", 0.5)],
    "Activation": [fm.Activation("prelu")],
    "Dropout": [fm.Dropout(0.5)],
    "LayerNorm": [fm.LayerNorm()],
    "Add": [Dense(4, "tanh"), Add(inputs=["dense1", "dense2", "dense1"])],
    "Concat": [Concat(inputs=["dense1", "input", "dense1"])],
    "Columns": [fm.Columns(1, 3)],
    "Scale": [fm.Scale()],
    "RobustScale": [fm.RobustScale()],
    "SmoothClip": [fm.SmoothClip(0.7)],
    "Periodic": [fm.Periodic(3)],
    "PiecewiseLinear": [fm.PiecewiseLinear(3)],
    "Embedding": [fm.Columns(2, 3, inputs="input"), fm.Embedding([4], 3), Concat(inputs=["dense1", "embedding3"])],
}


def create_perturbed_network(layers, x, y, **options):
    """Initialize the weights from the data, then perturb them."""
    network = Network(layers, epochs=1, learning_rate=0, random_state=0, precision="float64", **options)
    return perturb_weights(network.fit(x, y), x, y)


@pytest.mark.parametrize("layer_name", LAYERS)
def test_every_layer_is_differentiated_and_saved(layer_name, tmp_path):
    x, y = create_problem()
    x[:, 2] = np.arange(len(x)) % 4
    network = create_perturbed_network([Dense(4, "tanh"), *LAYER_EXAMPLES[layer_name]], x, y)
    assert_gradients(network, x, y)
    assert_jacobian(network, x, column_indices=[0, 1])
    network.save(tmp_path / "model")
    for restored in (fm.load(tmp_path / "model"), pickle.loads(pickle.dumps(network))):
        np.testing.assert_array_equal(restored.predict(x), network.predict(x))
        assert restored.summary() == network.summary()


@st.composite
def draw_layer_graph(draw):
    """Return the input width, and layers that each read any earlier layers."""
    sizes = st.one_of(st.integers(1, 3), st.integers(1, 40))
    widths, layers = {"input": draw(sizes)}, []
    for name in "abcdefg"[: draw(st.integers(0, 7))]:
        source = draw(st.sampled_from(list(widths)[::-1]))
        width, connection = widths[source], {"name": name, "inputs": source}
        same_width_name = draw(st.sampled_from([other_name for other_name in widths if widths[other_name] == width]))
        other_name, size = draw(st.sampled_from(list(widths))), draw(st.one_of(st.just(width), sizes))
        start = draw(st.integers(0, width - 1))
        stop = draw(st.integers(start + 1, width))
        choices = [
            *(
                (Dense(size, activation, **connection), size)
                for activation in ("tanh", "identity", "silu", "maxout", "rbf", "prelu")
            ),
            (Add(name=name, inputs=[source, same_width_name]), width),
            (Concat(name=name, inputs=[source, other_name]), width + widths[other_name]),
            (fm.Columns(start, stop, **connection), stop - start),
            (fm.Periodic(2, **connection), 2 * width),
            *(
                (layer, width)
                for layer in (fm.LayerNorm(**connection), fm.Scale(**connection), fm.Dropout(0.2, **connection))
            ),
            *((fm.Activation(activation, **connection), width) for activation in ("sine", "identity")),
        ]
        layer, widths[name] = draw(st.sampled_from(choices))
        layers.append(layer)
    unread_names = [name for name in widths if not any(name in layer.inputs for layer in layers)]
    return widths["input"], [*layers, Concat(inputs=unread_names)]


@pytest.mark.parametrize(("device", "example_count"), [("numpy", 80), *((device, 4) for device in COMPILED_DEVICES)])
def test_random_graphs_match_finite_differences(device, example_count):
    @settings(max_examples=example_count, deadline=None, derandomize=True)
    @given(
        draw_layer_graph(),
        st.sampled_from(["squared_error", "gaussian", "mixture"]),
        st.integers(1, 3),
        st.integers(1, 40),
    )
    def check_derivatives(graph, loss, output_count, row_count):
        input_count, layers = graph
        x, y = create_problem(loss, row_count, input_count, output_count)
        network = perturb_weights(
            Network(layers, loss, device=device, random_state=0, l2=0.1).build(input_count, output_count), x, y
        )
        assert_gradients(network, x, y, sample_weight=1.0 + np.arange(row_count))
        assert_jacobian(network, x, column_indices=[0, input_count - 1])

    check_derivatives()


@pytest.mark.parametrize("device", COMPILED_DEVICES)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.integers(2, 90), min_size=2, max_size=5), st.integers(1, 600))
def test_random_shapes_match_finite_differences(device, sizes, row_count):
    x, y = create_problem("softmax", row_count, sizes[0], sizes[-1])
    network = Network(sizes[1:-1], "softmax", activation="tanh", device=device, random_state=0)
    assert_gradients(network.build(sizes[0], sizes[-1]), x, y)
    assert_jacobian(network, x, column_indices=[sizes[0] - 1])


def test_activations_match_their_formulas():
    layers = [3, fm.LayerNorm(name="norm"), Add(inputs=["norm", "input"], name="sum"), 4]
    x, y = create_problem()
    network = create_perturbed_network([*layers, Concat(inputs=["dense4", "input"])], x, y, activation=["tanh", "relu"])
    weights, activations = network.weights, network.activations(x)
    normalized = np.tanh(x @ weights["dense1.weight"] + weights["dense1.bias"])
    normalized = (normalized - normalized.mean(1, keepdims=True)) / np.sqrt(
        normalized.var(1, keepdims=True) + 1e-5
    ) * weights["norm.gain"] + weights["norm.shift"]
    features = np.hstack([np.maximum((normalized + x) @ weights["dense4.weight"] + weights["dense4.bias"], 0), x])
    np.testing.assert_allclose(activations["norm"], normalized)
    np.testing.assert_allclose(network.hidden_features(x), features)
    np.testing.assert_allclose(activations["output"], features @ weights["output.weight"] + weights["output.bias"])


def test_no_hidden_layer_is_least_squares():
    x, y = create_problem(row_count=50)
    network = Network([], optimizer="lbfgs").fit(x, y)
    expected = np.linalg.lstsq(np.c_[x, np.ones(50)], y)[0]
    np.testing.assert_allclose(np.vstack(list(network.weights.values())), expected, atol=1e-6)


def test_sparse_input_gives_the_same_gradients():
    x, y = create_problem()
    network = create_perturbed_network([4], x, y)
    for name, gradient in network.gradients(scipy.sparse.csr_array(x), y).items():
        np.testing.assert_allclose(gradient, network.gradients(x, y)[name], atol=1e-14)


def test_summary_counts_parameters():
    network = Network([5, Dense(4, "maxout"), fm.LayerNorm()], "softmax").build(3, 2)
    summary_rows = [line.split() for line in network.summary().splitlines()]
    assert [row[-1] for row in summary_rows[2:]] == ["20", "48", "8", "10", "86"]
    assert summary_rows[3] == ["dense2", "Dense", "maxout", "dense1", "4", "48"]


@pytest.mark.parametrize(
    ("init", "mean", "variance"),
    [("normal", 0, 1e-4), ("uniform", 0.5, 1 / 12), ("glorot", 0, 2 / 400), ("he", 0, 2 / 100), ("lecun", 0, 1 / 100)],
)
def test_initial_weights_have_the_expected_moments(init, mean, variance):
    weights = Network([300], init=init, bias=0.1, random_state=0).build(100).weights
    assert weights["dense1.weight"].mean() == pytest.approx(mean, abs=0.03 * variance**0.5)
    assert weights["dense1.weight"].var() == pytest.approx(variance, rel=0.03)
    assert (weights["dense1.bias"] == 0.1).all()
    assert (weights["output.bias"] == 0).all()


def test_data_dependent_initialization_standardizes_units_and_samples_rbf_centers():
    x, y = create_problem(row_count=200)
    linear_network = Network([8], activation="identity", init="data", epochs=1, learning_rate=0).fit(100 * x, y)
    np.testing.assert_allclose(linear_network.hidden_features(100 * x).std(axis=0), 1)
    centers = Network([8], activation="rbf", epochs=1, learning_rate=0).fit(x, y).weights["dense1.weight"]
    assert np.isin(centers, x).all()
