"""An architecture with its parameters."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from flashmlp.array_types import Array
from flashmlp.backends import get_backend
from flashmlp.backends.base import Predictor, is_sparse
from flashmlp.formulas.losses import PREDICTION
from flashmlp.ir.plan import Plan
from flashmlp.model.architecture import Architecture
from flashmlp.model.parameters import Parameters
from flashmlp.planning.plans import (
    LOSS,
    build_forward_plan,
    build_loss_plan,
    build_vjp_plan,
    get_layer_output_name,
)


class FittedNetwork:
    """Edits to `parameters` take effect at once. `x` is a NumPy or SciPy sparse matrix."""

    def __init__(self, architecture: Architecture, parameters: Parameters, device: str = "cpu") -> None:
        self.architecture, self.parameters, self.device = architecture, parameters, device
        self.parameter_bytes = parameters.flat.nbytes
        self._forward_predictors: dict[tuple[tuple[str, ...], bool], Predictor] = {}

    @staticmethod
    def create_zeros(architecture: Architecture, dtype: DTypeLike, device: str = "cpu") -> FittedNetwork:
        buffers = tuple(parameter.buffer for parameter in architecture.parameters)
        return FittedNetwork(architecture, Parameters(buffers, dtype), device)

    def __reduce__(self) -> tuple[Any, ...]:
        # For a cluster's workers, which compile their own predictors.
        return FittedNetwork, (self.architecture, self.parameters)

    def predict(self, x: Any, thread_count: int = 1) -> Array:
        if type(x) is np.ndarray:  # Skips the lookup, which would add a tenth to the time of one row.
            return self._dense_predictor.predict_matrix(x, thread_count)
        return self.compute_output(x, PREDICTION, thread_count)

    def compute_output(self, x: Any, output_name: str, thread_count: int = 1) -> Array:
        """Return the prediction, or one of the loss's `distribution_parameters`."""
        return self._get_forward_predictor((output_name,), is_sparse(x)).predict_matrix(x, thread_count)

    def compute_layer_outputs(self, x: Any, layer_names: Sequence[str], thread_count: int = 1) -> dict[str, Array]:
        predictor = self._get_forward_predictor(tuple(map(get_layer_output_name, layer_names)), is_sparse(x))
        return dict(zip(layer_names, predictor({"x": x}, thread_count), strict=True))

    def compute_losses(self, x: Any, y: Array, thread_count: int = 1) -> Array:
        """Return each row's loss, without penalties."""
        return self._get_forward_predictor((LOSS,), is_sparse(x))({"x": x, "y": y}, thread_count)[0][:, 0]

    def compute_losses_from_logits(self, logits: Array, y: Array) -> Array:
        return self._loss_predictor({"x": logits, "y": y})[0][:, 0]

    def compute_vjp(self, x: Array, grad_output: Array, thread_count: int = 1) -> Array:
        """Return each row's gradient of sum(grad_output * prediction) with respect to its inputs."""
        grad_output = np.broadcast_to(grad_output, (len(x), self.architecture.output_count))
        return self._vjp_predictor({"x": x, "grad_output": grad_output}, thread_count)[0]

    def compute_jacobian(self, x: Array, thread_count: int = 1) -> Array:
        """Return an array of shape (rows, outputs, inputs)."""
        output_count = self.architecture.output_count
        rows = [self.compute_vjp(x, np.eye(1, output_count, index), thread_count) for index in range(output_count)]
        return np.stack(rows, axis=1)

    def _create_predictor(self, plan: Plan) -> Predictor:
        return get_backend(self.device).create_predictor(plan, self.parameters)

    def _get_forward_predictor(self, output_names: tuple[str, ...], has_sparse_input: bool) -> Predictor:
        key = output_names, has_sparse_input
        if key not in self._forward_predictors:
            self._forward_predictors[key] = self._create_predictor(build_forward_plan(self.architecture, *key))
        return self._forward_predictors[key]

    @cached_property
    def _dense_predictor(self) -> Predictor:
        return self._get_forward_predictor((PREDICTION,), False)

    @cached_property
    def _loss_predictor(self) -> Predictor:
        return self._create_predictor(build_loss_plan(self.architecture))

    @cached_property
    def _vjp_predictor(self) -> Predictor:
        return self._create_predictor(build_vjp_plan(self.architecture))
