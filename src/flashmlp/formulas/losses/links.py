"""Link functions, which relate a prediction to the output layer's logits."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.symbolic import Value, clip, exp, minimum, sigmoid, softmax, where

MIN_LOG_ARGUMENT = 1e-12


class Link(NamedTuple):
    name: str  # The value of scikit-learn's `out_activation_`.
    inverse: Callable[[Value], Value]  # From logits to predictions: compiled into kernels and exports.
    apply: Callable[[Array], Array]  # From predictions to logits.


def compute_bounded_exp(z: Value) -> Value:
    """Return exp(z), extrapolated linearly past z = 30 so that it stays finite."""
    return exp(minimum(z, 30)) * (1 + where(z < 30, 0, z - 30))


def _compute_log(predictions: Array) -> Array:
    logits: Array = np.log(np.maximum(predictions, MIN_LOG_ARGUMENT))
    return logits


IDENTITY = Link("identity", lambda z: z, lambda predictions: predictions)
LOG = Link("exp", compute_bounded_exp, _compute_log)
LOGIT = Link("logistic", sigmoid, lambda predictions: _compute_log(predictions) - _compute_log(1 - predictions))
MULTINOMIAL_LOGIT = Link("softmax", softmax, _compute_log)
CLIPPED = Link("clipped", lambda z: clip(z, 0, 1), lambda predictions: predictions)
