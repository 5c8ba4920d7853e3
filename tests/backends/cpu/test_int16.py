"""Fixed-point matmuls can't overflow, keep their accuracy at any scale, and propagate NaN and infinity."""

import numpy as np
import pytest
from engines import COMPILED_DEVICES, SETTINGS

from flashmlp import Dense
from flashmlp.backends import get_backend
from flashmlp.backends.base import StepSequence, compute_scalar_table
from flashmlp.ir.plan import PARAMETERS
from flashmlp.model.architecture import Architecture
from flashmlp.model.parameters import Parameters
from flashmlp.planning.plans import StepConfig, build_training_plan

pytestmark = pytest.mark.skipif("avx2" not in COMPILED_DEVICES, reason="needs AVX2")
ROW_COUNT, INPUT_COUNT, WIDTH = 150, 131, 139
IDENTITY = np.eye(WIDTH)
RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(ROW_COUNT, INPUT_COUNT)), RNG.normal(size=(INPUT_COUNT, WIDTH))


def compute_gradients(x, weights, output_weights=IDENTITY):
    """Return the loss and the gradients of two linear layers, for targets of zero."""
    architecture = Architecture.build(INPUT_COUNT, [Dense(WIDTH, "identity")], "squared_error", WIDTH)
    parameters = Parameters(tuple(parameter.buffer for parameter in architecture.parameters), np.float32)
    parameters["dense1.weight"][...], parameters["output.weight"][...] = weights, output_weights
    plan, total = build_training_plan(architecture, StepConfig("accumulate")), parameters.create_zeros()
    trainer = get_backend("avx2").create_trainer(plan, {PARAMETERS: parameters, "total": total}, ROW_COUNT, 1, "int16")
    trainer.load_data({"x": x, "y": np.zeros((ROW_COUNT, WIDTH))})
    scalars = compute_scalar_table(plan, SETTINGS | {"loss_scale": 1.0, "row_count": 1.0}, 1)
    return trainer.run_steps(StepSequence(np.arange(ROW_COUNT, dtype=np.int32)[None], scalars, 0, 0))[0], total


def assert_gradient_is_accurate(x, weights):
    expected = x.T @ x @ weights
    errors = np.linalg.norm(compute_gradients(x, weights)[1]["dense1.weight"] - expected, axis=1)
    assert (errors <= 0.005 * np.linalg.norm(expected, axis=1)).all()
    assert np.linalg.norm(errors) > 3e-6 * np.linalg.norm(expected)  # The float32 kernel's error is smaller.


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("density", [1, 0.5, 0.02])
def test_sums_of_maximal_terms_do_not_overflow(sign, density):
    assert_gradient_is_accurate(sign * (RNG.random(X.shape) < density) * 1.1, np.full_like(WEIGHTS, 0.7))


@pytest.mark.parametrize("scale", [1e-9, 1, 1e7])
def test_accuracy_does_not_depend_on_the_magnitude(scale):
    assert_gradient_is_accurate(X * scale, WEIGHTS)


def test_each_input_has_its_own_scale():
    scales = np.geomspace(1e-6, 1e6, INPUT_COUNT)
    assert_gradient_is_accurate(X * scales, WEIGHTS / scales[:, None])


def test_small_outputs_are_learned_beside_large_ones():
    hidden, output_weights = X @ WEIGHTS, RNG.normal(size=(WIDTH, WIDTH)) * np.geomspace(1e-4, 1e4, WIDTH)
    expected = hidden.T @ hidden @ output_weights
    errors = np.linalg.norm(compute_gradients(X, WEIGHTS, output_weights)[1]["output.weight"] - expected, axis=0)
    assert (errors < 0.005 * np.linalg.norm(expected, axis=0)).all()


def test_zeros_give_exact_zeros():
    for x, weights in (0 * X, WEIGHTS), (X, 0 * WEIGHTS):
        loss, gradients = compute_gradients(x, weights)
        assert loss == 0 and not gradients.flat.any()


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("index", [(0, 0), (70, 9), (-1, -1)])
def test_a_non_finite_operand_makes_the_loss_non_finite(value, index):
    x, weights = X.copy(), WEIGHTS.copy()
    x[index] = weights[index] = value
    assert not np.isfinite(compute_gradients(x, WEIGHTS)[0])
    assert not np.isfinite(compute_gradients(X, weights)[0])
