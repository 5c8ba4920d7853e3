"""Call the back ends directly, for the tests that compare them."""

import numpy as np
import pytest
from oracles import get_target_domain

from flashmlp.backends import BACKEND_FACTORIES, get_backend
from flashmlp.backends.base import StepSequence, compute_scalar_table
from flashmlp.errors import FlashMLPError
from flashmlp.formulas.optimizers import UPDATE_RULES, get_rule_signature
from flashmlp.ir.plan import PARAMETERS
from flashmlp.model.parameters import Parameters
from flashmlp.planning.plans import build_training_plan

SETTINGS = {
    "learning_rate": 0.01,
    "momentum": 0.9,
    "beta_1": 0.9,
    "beta_2": 0.99,
    "epsilon": 1e-3,
    "dropout_factor": 1.0,
    "l1": 0.003,
    "l2": 0.02,
    "weight_decay": 0.1,
    "clip_norm": 0.3,
    "label_smoothing": 0.1,
}


def _create_torch_backend():
    from torch_on_host import InterpreterEngine

    from flashmlp.backends.tensors import TensorBackend

    return TensorBackend(InterpreterEngine, fastest_matmul_format="native")


BACKEND_FACTORIES["torch"] = _create_torch_backend


def _is_available(device):
    try:
        return bool(get_backend(device))
    except FlashMLPError, ImportError:
        return False


COMPILED_DEVICES = [device for device in ("cpu", "avx2", "sse") if _is_available(device)]
TENSOR_DEVICES = [
    pytest.param(device, marks=pytest.mark.skipif(not _is_available(device), reason=f"needs {requirement}"))
    for device, requirement in (("torch", "PyTorch"), ("cuda", "a GPU"))
]


def get_16bit_formats(device):
    machine = get_backend(device).machine
    return ["bfloat16"] * machine.has_bf16 + ["int16"] * machine.has_fast_int16


def create_random_data(architecture, row_count, seed=0):
    rng, domain = np.random.default_rng(seed), get_target_domain(architecture.loss)
    shape = (row_count, architecture.output_count)
    y = {
        "real": rng.normal(size=shape),
        "counts": rng.poisson(2, shape),
        "binary": rng.integers(2, size=shape),
        "classes": rng.integers(architecture.output_count, size=(row_count, 1)),
    }[domain]
    return {
        "x": rng.normal(size=(row_count, architecture.input_count)),
        "y": 1.0 * y,
        "weight": rng.random((row_count, 1)),
    }


def create_random_parameters(architecture, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    parameters = Parameters(tuple(parameter.buffer for parameter in architecture.parameters), dtype)
    for values in parameters.values():
        values[...] = rng.normal(size=values.shape) / max(len(values), 4) ** 0.5
    for layer in architecture.layers:
        layer_parameters = {
            name.rpartition(".")[2]: values for name, values in parameters.items() if name.startswith(layer.name + ".")
        }
        width = architecture.layer_widths[layer.inputs[0]]
        for name, value in layer.initialize_parameters(
            layer_parameters, rng, lambda width=width: rng.normal(size=(50, width))
        ).items():
            layer_parameters[name][...] = value
    return parameters


def train_on_backend(
    device,
    architecture,
    step_config,
    data,
    batch_size,
    *,
    epoch_count=1,
    dtype=np.float64,
    thread_count=1,
    matmul_format="native",
):
    """Return each epoch's accumulated loss, and the parameters and optimizer state by space."""
    row_count = len(data["y"])
    plan = build_training_plan(architecture, step_config, hasattr(data["x"], "tocsr"))
    parameters = create_random_parameters(architecture, dtype)
    memory = {PARAMETERS: parameters} | {
        name: parameters.create_zeros() for name in get_rule_signature(UPDATE_RULES[step_config.rule])[0]
    }
    batch_sizes = np.tile(np.diff([*range(0, row_count, batch_size), row_count]), epoch_count)
    settings = SETTINGS | {
        "loss_scale": 1 / batch_sizes,
        "row_count": batch_sizes / row_count,
        "step": 1.0 + np.arange(len(batch_sizes)),
    }
    row_indices = np.array(
        [np.random.default_rng(epoch).permutation(row_count) for epoch in range(epoch_count)], np.int32
    )
    trainer = get_backend(device).create_trainer(plan, memory, batch_size, thread_count, matmul_format)
    trainer.load_data(data)
    losses = trainer.run_steps(StepSequence(row_indices, compute_scalar_table(plan, settings, len(batch_sizes)), 7, 3))
    trainer.fetch_parameters()
    return losses, memory


def assert_same_training(actual, expected, tolerance):
    np.testing.assert_allclose(actual[0], expected[0], rtol=tolerance, atol=tolerance)
    for space, values in expected[1].items():
        np.testing.assert_allclose(actual[1][space].flat, values.flat, rtol=tolerance, atol=tolerance, err_msg=space)
