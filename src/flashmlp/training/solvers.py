"""The solvers by name. An entry of FULL_BATCH_SOLVERS is an `optimizer` of Network and a `solver` of the MLPs."""

from collections.abc import Callable

from flashmlp.errors import FlashMLPError
from flashmlp.formulas.optimizers import ACCUMULATE_RULE, UPDATE_RULES
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset
from flashmlp.training.lbfgs import LbfgsSolver
from flashmlp.training.loop import Solver
from flashmlp.training.objective import ConvergenceCriteria, Objective

FULL_BATCH_SOLVERS: dict[str, Callable[[Objective, ConvergenceCriteria], Solver[float]]] = {"lbfgs": LbfgsSolver}
MINIBATCH_SOLVER_NAMES = tuple(rule for rule in UPDATE_RULES if rule != ACCUMULATE_RULE)


def is_full_batch_solver(name: object) -> bool:
    return isinstance(name, str) and name in FULL_BATCH_SOLVERS


def create_full_batch_solver(
    name: str,
    network: FittedNetwork,
    config: OptimizerConfig,
    dataset: Dataset,
    thread_count: int,
    criteria: ConvergenceCriteria,
) -> Solver[float]:
    if config.clip_norm or config.weight_decay or config.has_schedule:
        raise FlashMLPError(
            f"The solver {name} chooses its own steps: it takes no clip_norm, weight_decay or schedule."
        )
    if network.architecture.record_forward(is_training=True)[0].has_dropout:
        raise FlashMLPError(f"The solver {name} needs a deterministic loss, so it can't use dropout.")
    return FULL_BATCH_SOLVERS[name](Objective(network, config, dataset, thread_count), criteria)
