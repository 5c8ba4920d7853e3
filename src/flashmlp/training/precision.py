"""Select the floating-point formats of a fit."""

import math
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends import get_backend
from flashmlp.backends.base import is_sparse
from flashmlp.errors import look_up_option
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.training.dataset import Dataset

PRECISIONS = {"auto": None, "float64": np.float64, "float32": np.float32, "bfloat16": np.float32}
MAX_SMALL_JOB_SIZE = 3_000_000  # Rows times parameters: an epoch takes under a millisecond in any format.
SCALE_CHECK_ROW_COUNT = 256
PROBE_ROW_COUNT, PROBE_INTERVAL_ROWS = 512, 1 << 18  # Probing takes about 1% of the training time.
MAX_RELATIVE_LOSS_INCREASE = 0.005


def select_dtype(
    precision: str, input_dtype: np.dtype[Any], job_size: int, is_full_batch: bool = False
) -> np.dtype[Any]:
    """Return the dtype of parameters, sums and predictions. `job_size` is rows times parameters."""
    requested_dtype = look_up_option("precision", precision, PRECISIONS)
    keeps_float64 = input_dtype != np.float32 and (is_full_batch or job_size <= MAX_SMALL_JOB_SIZE)
    return np.dtype(requested_dtype or (np.float64 if keeps_float64 else np.float32))


def compute_low_precision_threshold(
    precision: str, network: FittedNetwork, dataset: Dataset, *, scales_inputs: bool = False
) -> float:
    """Return the loss above which matmuls use a 16-bit format. While it is finite, the network is also probed.

    A 16-bit matmul has a relative error near 2^-9: too much for inputs that are large relative to their variation,
    unless the network `scales_inputs` itself.
    """
    if precision == "bfloat16":
        return -math.inf
    is_small_job = dataset.row_count * network.architecture.parameter_count <= MAX_SMALL_JOB_SIZE
    has_16bit_format = get_backend(network.device).fastest_matmul_format != "native"
    if precision != "auto" or is_small_job or not has_16bit_format or is_sparse(dataset.x):
        return math.inf
    sample = _sample_rows(dataset, SCALE_CHECK_ROW_COUNT)
    if not (scales_inputs or _is_well_scaled(sample.x)):
        return math.inf
    return network.architecture.loss.compute_low_precision_threshold(sample.y)


def is_sensitive_to_bf16(network: FittedNetwork, dataset: Dataset) -> bool:
    """Return whether rounding the weights to bfloat16 increases the loss.

    The rounding errors are applied with both signs, so that the first-order term of the loss cancels.
    The result is also an estimate for int16 matmuls. Their errors have a similar norm, but are not relative to each
    weight.
    """
    (x, y, sample_weight), parameters = _sample_rows(dataset, PROBE_ROW_COUNT), network.parameters
    probe = FittedNetwork.create_zeros(network.architecture, parameters.dtype)
    probe.parameters.flat[:] = parameters.flat
    names = [buffer.name for buffer, role in network.architecture.parameters if role == "weight"]
    rounding_errors = {name: _round_to_bf16(parameters[name]) - parameters[name] for name in names}

    def compute_loss(sign: int) -> float:
        for name, rounding_error in rounding_errors.items():
            np.add(parameters[name], sign * rounding_error, out=probe.parameters[name])
        return float(np.sum(probe.compute_losses(x, y) * (1 if sample_weight is None else sample_weight), dtype=float))

    return (compute_loss(1) + compute_loss(-1)) / 2 > (1 + MAX_RELATIVE_LOSS_INCREASE) * compute_loss(0)


def _round_to_bf16(values: Array) -> Array:
    """A bfloat16 is the upper half of a float32."""
    rounded: Array = ((values.astype(np.float32).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    return rounded


def _sample_rows(dataset: Dataset, row_count: int) -> Dataset:
    return dataset.take(np.linspace(0, dataset.row_count - 1, row_count).astype(int))


def _is_well_scaled(x: Array) -> bool:
    with np.errstate(all="ignore"):
        offset, std = np.abs(x.mean(axis=0)), x.std(axis=0)
    is_varying = std > 1e-4 * offset
    if not is_varying.any() or (offset > 8 * std)[is_varying].any():
        return False
    return bool(np.maximum(offset, std).max() <= 16 * np.median(std[is_varying]))
