"""The L-BFGS solver, on SciPy's L-BFGS-B."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import DivergenceError
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.training.loop import SolverResult
from flashmlp.training.objective import ConvergenceCriteria, Objective

_SCIPY_UNFINISHED_STATUSES = (1, 2)  # A limit was reached; the line search failed.


@dataclass
class LbfgsSolver:
    objective: Objective
    criteria: ConvergenceCriteria

    def solve(self, observe: Callable[[float], bool]) -> SolverResult:
        from scipy.optimize import minimize

        flat_parameters = self.objective.network.parameters.flat
        trainable_indices = _find_trainable_indices(self.objective.network)
        initial_loss = self.objective.evaluate()[0]

        def evaluate_point(point: Array) -> tuple[float, Array]:
            flat_parameters[trainable_indices] = point
            try:
                loss, gradient = self.objective.evaluate()
            except DivergenceError:  # A large finite loss makes the line search backtrack.
                return 1e6 * (abs(initial_loss) + 1), np.zeros(len(point))
            return loss, gradient.flat[trainable_indices].astype(np.float64)

        def end_iteration(intermediate_result: Any) -> None:
            flat_parameters[trainable_indices] = intermediate_result.x
            if observe(float(intermediate_result.fun)):
                raise StopIteration

        options = dict(zip(("maxiter", "maxfun", "gtol", "ftol"), self.criteria, strict=True))
        # A multithreaded BLAS would reorder SciPy's sums, and compete with the kernels for cores.
        with _get_thread_pool_controller().limit(limits=1, user_api="blas"):
            start = flat_parameters[trainable_indices].astype(np.float64)
            result = minimize(
                evaluate_point, start, jac=True, method="L-BFGS-B", options=options, callback=end_iteration
            )
        flat_parameters[trainable_indices] = result.x
        return SolverResult(result.status in _SCIPY_UNFINISHED_STATUSES, float(result.fun), result.message)

    def check_finite(self) -> None:
        self.objective.check_finite()


def _find_trainable_indices(network: FittedNetwork) -> Array:
    """Return the indices in `parameters.flat` that are neither padding nor fixed."""
    mask = network.parameters.create_zeros()
    for parameter in network.architecture.parameters:
        mask[parameter.buffer.name][...] = parameter.role != "fixed"
    return np.flatnonzero(mask.flat)


@cache
def _get_thread_pool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
