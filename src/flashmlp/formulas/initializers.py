"""Weight initialization. An initializer samples a (fan_in, fan_out) matrix."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.floating]
Initializer = Callable[[np.random.Generator, tuple[int, int]], Matrix]


def _sample_centered_uniform(rng: np.random.Generator, shape: tuple[int, int], variance: float) -> Matrix:
    bound = math.sqrt(3 * variance)
    return rng.uniform(-bound, bound, shape)


WEIGHT_INITIALIZERS: dict[str, Initializer] = {
    "normal": lambda rng, shape: rng.normal(0, 0.01, shape),
    "uniform": lambda rng, shape: rng.random(shape),
    "glorot": lambda rng, shape: _sample_centered_uniform(rng, shape, 2 / sum(shape)),
    "he": lambda rng, shape: _sample_centered_uniform(rng, shape, 2 / shape[0]),
    "lecun": lambda rng, shape: _sample_centered_uniform(rng, shape, 1 / shape[0]),
}
# A threshold is a negated bias.
BIAS_INITIALIZERS: dict[str, Initializer] = {**WEIGHT_INITIALIZERS, "thresholds": lambda rng, shape: -rng.random(shape)}


def compute_data_dependent_init(rng: np.random.Generator, pre_activations: Matrix) -> tuple[Matrix, Matrix]:
    """Return each unit's weight factor and bias, given its `pre_activations` on sample rows.

    The factor gives unit variance. The bias makes the pre-activation zero at a random convex combination of five rows.
    """
    std = pre_activations.std(axis=0, dtype=float)
    factor = 1 / np.where(std > 1e-5 * np.abs(pre_activations).max(axis=0), std, 1)
    unit_count = pre_activations.shape[1]
    samples = pre_activations[rng.integers(len(pre_activations), size=(unit_count, 5)), np.arange(unit_count)[:, None]]
    return factor, -factor * (samples * rng.dirichlet(np.ones(5), unit_count)).sum(axis=1)
