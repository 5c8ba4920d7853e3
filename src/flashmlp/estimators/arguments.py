"""The arguments that `Network` and the MLP estimators interpret alike."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flashmlp.errors import FlashMLPError, check_number, look_up_option
from flashmlp.formulas.schedules import SCHEDULES, Progress, Schedule

type ScheduleLike = str | Callable[[float], float]


class Epoch(NamedTuple):
    """The argument of a callback, which returns True to end the fit."""

    number: int
    loss: float
    validation_loss: float | None
    network: Any  # The estimator.


def check_callback(callback: object) -> None:
    if not (callback is None or callable(callback)):
        raise FlashMLPError(f"callback must be a function that takes the epoch, not {callback!r}.")


def run_callback(callback: Callable[[Epoch], object], epoch: Epoch) -> bool:
    """Return whether it requests a stop. An integer, such as a file's `write` returns, does not."""
    result = callback(epoch)
    return isinstance(result, bool | np.bool_) and bool(result)


def broadcast_to_layers(name: str, value: Any, layer_count: int) -> Any:
    """Return a value for each hidden layer, from one for all or a list."""
    values = value if isinstance(value, list | tuple | np.ndarray) else [value] * layer_count
    if len(values) != layer_count:
        raise FlashMLPError(f"{name} has {len(values)} entries, but there are {layer_count} widths of hidden layers.")
    return values


def resolve_clip_norm(clip_norm: object) -> float:
    return 0 if clip_norm is None else check_number("clip_norm", clip_norm, exclude_minimum=True)


def resolve_weight_decay(weight_decay: float | None, solver_name: str) -> float:
    return 0.01 * (solver_name == "adamw") if weight_decay is None else weight_decay


def resolve_schedule(name: str, schedule: Any) -> Schedule:
    if callable(schedule):
        return partial(_evaluate_user_schedule, name, schedule)
    return look_up_option(name, schedule or "constant", SCHEDULES)


def _evaluate_user_schedule(name: str, schedule: Any, progress: Progress) -> Progress:
    """It is called with one Python float at a time, so that it may branch."""
    factors: Progress = np.vectorize(schedule, otypes=[float])(progress)
    check_number(f"The result of {name}", float(factors.min()))
    return factors
