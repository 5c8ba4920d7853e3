"""Every back end against the NumPy back end, which other tests compare with independent oracles."""

import numpy as np
import pytest
import scipy.sparse
from engines import (
    COMPILED_DEVICES,
    TENSOR_DEVICES,
    assert_same_training,
    create_random_data,
    create_random_parameters,
    train_on_backend,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from flashmlp import (
    Activation,
    Add,
    Columns,
    Concat,
    Dense,
    Dropout,
    Embedding,
    FlashMLPError,
    LayerNorm,
    Periodic,
    PiecewiseLinear,
    RobustScale,
    Scale,
    SmoothClip,
    unit,
)
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.model.architecture import Architecture
from flashmlp.planning.plans import StepConfig

EVERY_LAYER = [
    Columns(0, 5, name="numbers"),
    RobustScale(),
    SmoothClip(name="clipped"),
    Periodic(3, name="periodic"),
    PiecewiseLinear(4, inputs="clipped", name="piecewise"),
    Columns(5, 7, inputs="input"),
    Embedding((3, 4), 5, name="codes"),
    Concat(inputs=["periodic", "piecewise", "codes", "numbers"]),
    Scale(),
    Dropout(0.1),
    Dense(21, "prelu", 0.2, name="a"),
    Dense(21, unit("maxout", pieces=3)),
    LayerNorm(),
    Activation(unit("mish", parametric=True), name="b"),
    Add(inputs=["a", "b"], name="sum"),
    Dense(5, "rbf", name="c"),
    Columns(2, 3, inputs="sum", name="column"),
    Concat(inputs=["sum", "c", "column"]),
]
FULL_STEP_CONFIG = StepConfig(
    "adam", has_sample_weight=True, has_l1_penalty=True, has_l2_penalty=True, has_weight_decay=True
)
widths = st.one_of(st.integers(1, 20), st.integers(1, 140))
architectures = st.builds(
    lambda input_count, hidden_widths, loss, output_count: Architecture.build(
        input_count, [Dense(width, "tanh") for width in hidden_widths], loss, output_count
    ),
    widths,
    st.lists(widths, max_size=3),
    st.sampled_from(["squared_error", "softmax"]),
    st.one_of(st.just(1), widths),
)


@pytest.mark.parametrize("device", COMPILED_DEVICES + TENSOR_DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-4)])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(architectures, st.one_of(st.integers(1, 9), st.integers(1, 330)), st.floats(0, 1))
def test_ten_steps_agree_on_random_shapes(device, dtype, tolerance, architecture, batch_size, last_batch_fraction):
    data = create_random_data(architecture, 4 * batch_size + max(1, int(last_batch_fraction * batch_size)))
    actual, expected = (
        train_on_backend(
            name, architecture, StepConfig("adam", has_l2_penalty=True), data, batch_size, epoch_count=2, dtype=dtype
        )
        for name in (device, "numpy")
    )
    assert_same_training(actual, expected, tolerance)


@pytest.mark.parametrize("device", COMPILED_DEVICES + TENSOR_DEVICES)
@pytest.mark.parametrize(
    ("step_config", "batch_size"),
    [(FULL_STEP_CONFIG, 37), (StepConfig("nesterov", has_gradient_clipping=True, has_label_smoothing=True), 3)],
)
def test_every_layer_agrees(device, step_config, batch_size):
    architecture, row_count = Architecture.build(7, EVERY_LAYER, "softmax", 3), 3 * batch_size - 1
    data = create_random_data(architecture, row_count)
    data["x"][:, 5:] = np.random.default_rng(0).integers(-1, 6, (row_count, 2))
    actual, expected = (
        train_on_backend(name, architecture, step_config, data, batch_size) for name in (device, "numpy")
    )
    assert_same_training(actual, expected, 1e-9)


@pytest.mark.parametrize("device", [*COMPILED_DEVICES, "numpy"])
@pytest.mark.parametrize("hidden_widths", [[], [1], [19, 4]])
def test_sparse_input_trains_as_dense_input_does(device, hidden_widths):
    architecture = Architecture.build(40, map(Dense, hidden_widths), "sigmoid", 1)
    data = create_random_data(architecture, 50)
    data["x"][data["x"] < 1] = 0
    actual = train_on_backend(
        device, architecture, FULL_STEP_CONFIG, data | {"x": scipy.sparse.csr_array(data["x"])}, 16
    )
    assert_same_training(actual, train_on_backend("numpy", architecture, FULL_STEP_CONFIG, data, 16), 1e-10)


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize("row_count", [1, 100, 5000])
@pytest.mark.parametrize("invalid_value", [np.nan, -np.inf, 1e300])
@pytest.mark.filterwarnings("error")
def test_input_that_is_not_finite_in_float32_is_rejected(device, row_count, invalid_value):
    architecture = Architecture.build(3, [Dense(4)], "squared_error", 1)
    network = FittedNetwork(architecture, create_random_parameters(architecture, np.float32), device)
    x = np.ones((row_count, 3))
    x[-1, -1] = invalid_value
    with pytest.raises(FlashMLPError, match="NaN, infinity or a value too large"):
        network.predict(x)
    assert np.isfinite(network.predict(np.ones((row_count, 3)))).all()


@pytest.mark.parametrize("shape", [(5,), (5, 2), (20, 4), (2, 3, 1), ()])
def test_input_of_the_wrong_shape_is_rejected(shape):
    architecture = Architecture.build(3, [], "squared_error", 1)
    with pytest.raises(FlashMLPError, match="shape"):
        FittedNetwork(architecture, create_random_parameters(architecture)).predict(np.ones(shape))


def test_out_of_bounds_sparse_indices_are_rejected():
    architecture, x = Architecture.build(3, [], "squared_error", 1), scipy.sparse.csr_array(np.eye(3))
    x.indices[1] = 10**6
    with pytest.raises(FlashMLPError, match="damaged"):
        FittedNetwork(architecture, create_random_parameters(architecture)).predict(x)
