"""Several networks whose predictions are blended."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flashmlp.array_types import Array
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.model.architecture import Architecture
from flashmlp.symbolic import Formula, Value, compute_gradients, create_leaf
from flashmlp.symbolic.array_primitives import NUMPY_PRIMITIVES


@dataclass(frozen=True, eq=False)
class Ensemble:
    """prediction = calibration(offset + sum of factors[m] * members[m]), in the target's own units."""

    members: tuple[FittedNetwork, ...]
    factors: Array  # (members, outputs)
    offset: Array  # (outputs,)
    inverse_temperature: float = 1.0
    uniform_smoothing: float = 0.0

    @staticmethod
    def from_network(network: FittedNetwork) -> Ensemble:
        output_count = network.architecture.output_count
        return Ensemble((network,), np.ones((1, output_count)), np.zeros(output_count))

    @property
    def architecture(self) -> Architecture:
        """The first member's. All members have the same inputs, outputs and link."""
        return self.members[0].architecture

    @cached_property
    def calibration(self) -> Formula:
        return Formula.from_values([self._build_calibration()], ["blend"])

    def _build_calibration(self) -> Value:
        blend = create_leaf("blend", len(self.offset))
        return self.architecture.loss.calibrate(blend, self.inverse_temperature, self.uniform_smoothing)

    def compute_blend(self, x: Array, thread_count: int = 1) -> Array:
        blend: Array = np.tile(self.offset, (len(x), 1))
        for member, factor in zip(self.members, self.factors, strict=True):
            blend += factor * member.predict(x, thread_count)
        return blend

    def predict(self, x: Array, thread_count: int = 1) -> Array:
        """Return a float64 array of shape (rows, outputs)."""
        outputs: Array = self.calibration.evaluate(NUMPY_PRIMITIVES, [self.compute_blend(x, thread_count)])[0]
        return outputs

    def compute_vjps(self, x: Array, grad_outputs: Iterable[Array], thread_count: int = 1) -> Iterator[Array]:
        """For each of `grad_outputs`, yield each row's gradient of sum(grad_output * prediction) by its inputs."""
        gradient = compute_gradients(self._build_calibration(), create_leaf("grad_output", len(self.offset)))["blend"]
        calibration_vjp = Formula.from_values([gradient], ["blend", "grad_output"])
        blend = None if gradient.op == "leaf" else self.compute_blend(x, thread_count)
        for grad_output in grad_outputs:
            if blend is not None:
                (grad_output,) = calibration_vjp.evaluate(NUMPY_PRIMITIVES, [blend, grad_output])
            input_gradients = np.zeros(x.shape)
            for member, factor in zip(self.members, self.factors, strict=True):
                input_gradients += member.compute_vjp(x, grad_output * factor, thread_count)
            yield input_gradients
