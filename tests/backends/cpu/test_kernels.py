"""Results of the compiled kernels do not depend on the thread count, the batch, the kernel variant or the strides."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from backends.cpu.memory_placement import CASES, assert_results_close, run_case
from backends.test_backends import EVERY_LAYER, FULL_STEP_CONFIG, architectures
from engines import (
    COMPILED_DEVICES,
    assert_same_training,
    create_random_data,
    create_random_parameters,
    get_16bit_formats,
    train_on_backend,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from flashmlp import Dense
from flashmlp.backends import BACKEND_FACTORIES
from flashmlp.backends.cpu.codegen.machine import get_host_machine
from flashmlp.backends.cpu.lowering import gemm_selection
from flashmlp.backends.cpu.lowering.scheduling import build_image
from flashmlp.backends.cpu.runtime import autotuning, trainer
from flashmlp.backends.cpu.runtime.backend import CpuBackend
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.model.architecture import Architecture
from flashmlp.planning.plans import StepConfig

# Each format, on the first device that has it.
FORMATS_16BIT = [
    (device, matmul_format)
    for matmul_format, device in {
        name: device for device in reversed(COMPILED_DEVICES) for name in get_16bit_formats(device)
    }.items()
]


@pytest.fixture
def force_threading(monkeypatch):
    for name in ("MIN_STEP_SECONDS_PER_THREAD", "MIN_SECONDS_PER_NEW_THREAD", "MIN_SECONDS_PER_WARM_THREAD"):
        monkeypatch.setattr(autotuning, name, 1e-12)


def create_network_and_reference(architecture, device, dtype=np.float32):
    parameters = create_random_parameters(architecture, dtype)
    return FittedNetwork(architecture, parameters, device), FittedNetwork(architecture, parameters, "numpy")


@pytest.mark.parametrize(
    ("input_count", "layers", "output_count", "batch_size", "step_config"),
    [
        (9, [Dense(70), Dense(33, dropout=0.3)], 1, 50, FULL_STEP_CONFIG),
        (5, [Dense(40)], 3, 300, FULL_STEP_CONFIG),
        (5, [Dense(40)], 1, 300, StepConfig("sgd", has_gradient_clipping=True)),
        (130, [Dense(100), Dense(90)], 30, 77, FULL_STEP_CONFIG),
        (7, EVERY_LAYER, 2, 64, FULL_STEP_CONFIG),
        (301, [Dense(530, dropout=0.1), Dense(333)], 20, 101, FULL_STEP_CONFIG),
        (301, [Dense(530), Dense(333, "tanh")], 1, 5, FULL_STEP_CONFIG),
        (99, [Dense(270), Dense(140)], 9, 1101, StepConfig("adam", has_gradient_clipping=True)),
    ],
)
@pytest.mark.parametrize(("device", "matmul_format"), [("cpu", "native"), *FORMATS_16BIT])
@pytest.mark.usefixtures("force_threading")
def test_training_is_bitwise_equal_for_any_thread_count(
    input_count, layers, output_count, batch_size, step_config, device, matmul_format
):
    architecture = Architecture.build(input_count, layers, "squared_error", output_count)
    data = create_random_data(architecture, 3 * batch_size + 5)
    results = [
        train_on_backend(
            device,
            architecture,
            step_config,
            data,
            batch_size,
            dtype=np.float32,
            thread_count=thread_count,
            matmul_format=matmul_format,
        )
        for thread_count in (1, 2, 3, 5)
    ]
    assert len({(losses.tobytes(), memory["parameters"].flat.tobytes()) for losses, memory in results}) == 1


@pytest.mark.parametrize("device", COMPILED_DEVICES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(90, 280), min_size=3, max_size=3), st.integers(1, 420), st.floats(0, 1))
def test_zero_skipping_changes_no_result(device, dtype, widths, batch_size, density):
    architecture = Architecture.build(widths[0], map(Dense, widths[1:]), "squared_error", 2)
    data = create_random_data(architecture, batch_size + batch_size // 7 + 1)
    data["x"] *= np.random.default_rng(1).random(data["x"].shape) < density
    results = []
    for min_vector_count in (gemm_selection.MIN_SKIPPING_WEIGHT_VECTOR_COUNT, np.inf):
        with (
            mock.patch.multiple(gemm_selection, MIN_SKIPPING_WEIGHT_VECTOR_COUNT=min_vector_count),
            mock.patch.multiple(trainer, build_image=build_image.__wrapped__),
        ):
            results.append(train_on_backend(device, architecture, FULL_STEP_CONFIG, data, batch_size, dtype=dtype))
    assert_same_training(*results, 0)


@pytest.mark.parametrize("device", COMPILED_DEVICES)
@pytest.mark.parametrize("input_count", [49, 130, 4000, 6000])
def test_predictions_of_mostly_zero_rows_do_not_depend_on_the_batch(device, input_count):
    architecture = Architecture.build(input_count, [Dense(203), Dense(97)], "squared_error", 2)
    x = create_random_data(architecture, 601)["x"]
    x[:250] *= x[:250] > 1
    network, reference = create_network_and_reference(architecture, device)
    predictions, permutation = network.predict(x), np.random.default_rng(0).permutation(len(x))
    np.testing.assert_allclose(predictions, reference.predict(x), atol=1e-5)
    for row_indices in (permutation, [0], [600], slice(3), slice(245, 262)):
        np.testing.assert_array_equal(network.predict(x[row_indices]), predictions[row_indices])


@pytest.mark.parametrize(("device", "matmul_format"), FORMATS_16BIT)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(8, 290), min_size=3, max_size=4), st.integers(8, 330), st.integers(1, 23))
def test_16bit_gradients_are_close_to_float32(device, matmul_format, widths, batch_size, extra_row_count):
    architecture = Architecture.build(
        widths[0], [Dense(width, "tanh") for width in widths[1:-1]], "squared_error", widths[-1]
    )
    data = create_random_data(architecture, batch_size + extra_row_count)

    def compute_gradients(matmul_format):
        _, memory = train_on_backend(
            device,
            architecture,
            StepConfig("accumulate"),
            data,
            batch_size,
            dtype=np.float32,
            matmul_format=matmul_format,
        )
        return memory["total"]

    actual, expected = compute_gradients(matmul_format), compute_gradients("native")
    for name in expected:
        assert np.abs(actual[name] - expected[name]).max() < 0.03 * np.abs(expected[name]).max()
        if matmul_format == "bfloat16" and widths[-2] * widths[-1] >= gemm_selection.MIN_BF16_WEIGHT_COUNT:
            assert (actual[name] != expected[name]).any()


@pytest.mark.parametrize("device", COMPILED_DEVICES)
@settings(max_examples=20, deadline=None, derandomize=True)
@given(architectures, st.integers(1, 450), st.sampled_from("CF"), st.sampled_from([np.float32, np.float64]))
def test_a_prediction_does_not_depend_on_the_rest_of_the_batch(device, architecture, row_count, order, dtype):
    x = np.asarray(create_random_data(architecture, row_count)["x"], dtype, order)
    network, reference = create_network_and_reference(architecture, device)
    predictions = network.predict(x, thread_count=2)
    np.testing.assert_allclose(predictions, reference.predict(x), rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(network.predict(x[::-1])[::-1], predictions)
    np.testing.assert_array_equal(network.predict(x[-1:]), predictions[-1:])


@pytest.mark.parametrize("device", COMPILED_DEVICES)
@pytest.mark.parametrize("row_count", [1, 5, 20, 100, 400])
@pytest.mark.usefixtures("force_threading")
def test_predictions_are_bitwise_equal_when_threads_split_columns(device, row_count):
    architecture = Architecture.build(90, [Dense(701), Dense(129), Dense(300, "tanh")], "softmax", 260)
    x = create_random_data(architecture, row_count)["x"]
    network, reference = create_network_and_reference(architecture, device)
    np.testing.assert_allclose(network.predict(x, 4), reference.predict(x), rtol=1e-4)
    assert len({network.predict(x, thread_count).tobytes() for thread_count in (1, 2, 3, 4, 8) * 3}) == 1


@pytest.mark.parametrize("case_name", ["every layer", "zero skipping"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kernels_of_avx512_width_match_numpy_on_any_processor(monkeypatch, case_name, dtype):
    """LLVM splits vectors that are wider than the processor's, so the kernels' logic can be run anywhere."""
    machine = replace(get_host_machine(), vector_bytes=64, register_count=32)
    monkeypatch.setitem(BACKEND_FACTORIES, "512-bit", lambda: CpuBackend(machine))
    assert_results_close(*(run_case(device, CASES[case_name], dtype) for device in ("512-bit", "numpy")), 2e-3)


def test_a_predictor_accepts_any_sequence_of_row_counts():
    architecture = Architecture.build(3, [Dense(40)], "softmax", 3)
    network, reference = create_network_and_reference(architecture, "cpu", np.float64)
    x, rng = create_random_data(architecture, 3000)["x"], np.random.default_rng(0)
    expected = reference.predict(x)
    for row_count in rng.choice([1, 8, 9, 48, 49, 256, 257, 3000], 100):
        row_indices = rng.integers(3000, size=row_count)
        np.testing.assert_allclose(network.predict(x[row_indices], 2), expected[row_indices], atol=1e-12)


@pytest.mark.parametrize("device", COMPILED_DEVICES)
def test_column_major_data_trains_as_row_major_data_does(device):
    architecture = Architecture.build(21, [Dense(5)], "squared_error", 3)
    row_major = create_random_data(architecture, 131)
    column_major = {name: np.asfortranarray(values) for name, values in row_major.items()}
    actual, expected = (
        train_on_backend(device, architecture, FULL_STEP_CONFIG, data, 16, dtype=np.float32)
        for data in (column_major, row_major)
    )
    assert_same_training(actual, expected, 0)
