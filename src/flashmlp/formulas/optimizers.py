"""Optimizer update rules.

A rule takes the gradient, then its state, then its settings by keyword. It returns the parameter's increment, then the
new state. State is initialized to zero, and `step` counts from 1. The names of the state arguments are the names of the
state's memory spaces.
"""

import inspect
from collections.abc import Callable
from functools import cache

from flashmlp.symbolic import Operand, Value, sqrt

UpdateRule = Callable[..., tuple[Operand, ...]]


def sgd(gradient: Value, *, learning_rate: Value) -> tuple[Value]:
    return (-learning_rate * gradient,)


def heavy_ball(gradient: Value, velocity: Value, *, learning_rate: Value, momentum: Value) -> tuple[Value, Value]:
    velocity = momentum * velocity - learning_rate * gradient
    return velocity, velocity


def nesterov(gradient: Value, velocity: Value, *, learning_rate: Value, momentum: Value) -> tuple[Value, Value]:
    velocity = momentum * velocity - learning_rate * gradient
    return momentum * velocity - learning_rate * gradient, velocity


def rmsprop(
    gradient: Value, square: Value, *, learning_rate: Value, beta_2: Value, epsilon: Value
) -> tuple[Value, Value]:
    square = beta_2 * square + (1 - beta_2) * (gradient * gradient)
    return -learning_rate * gradient / (sqrt(square) + epsilon), square


def adam(
    gradient: Value,
    mean: Value,
    square: Value,
    *,
    learning_rate: Value,
    beta_1: Value,
    beta_2: Value,
    epsilon: Value,
    step: Value,
) -> tuple[Value, Value, Value]:
    """RMSProp on a moving average of the gradient, with both bias corrections folded into the learning rate."""
    mean = beta_1 * mean + (1 - beta_1) * gradient
    square = beta_2 * square + (1 - beta_2) * (gradient * gradient)
    corrected_rate = learning_rate * sqrt(1 - beta_2**step) / (1 - beta_1**step)
    return -corrected_rate * mean / (sqrt(square) + epsilon), mean, square


def accumulate_gradient(gradient: Value, total: Value, *, row_count: Value) -> tuple[Operand, Value]:
    """Sum the gradient over all rows without updating the parameter, for L-BFGS and `Network.gradients`."""
    return 0, total + row_count * gradient


ACCUMULATE_RULE = "accumulate"
UPDATE_RULES: dict[str, UpdateRule] = {
    "sgd": sgd,
    "momentum": heavy_ball,
    "nesterov": nesterov,
    "rmsprop": rmsprop,
    "adam": adam,
    "adamw": adam,  # Every rule supports decoupled weight decay; this name enables it by default.
    ACCUMULATE_RULE: accumulate_gradient,
}


@cache
def get_rule_signature(rule: UpdateRule) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of the rule's state, and of its settings."""
    signature = inspect.getfullargspec(rule)
    return tuple(signature.args[1:]), tuple(signature.kwonlyargs)
