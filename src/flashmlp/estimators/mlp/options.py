"""Validate an MLP's parameters, and convert them to an optimizer's configuration."""

import inspect
import math
from functools import cache
from numbers import Integral
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.utils.metaestimators import available_if

from flashmlp.errors import FlashMLPError, check_integer, check_number, look_up_option
from flashmlp.estimators.arguments import check_callback, resolve_clip_norm, resolve_schedule, resolve_weight_decay
from flashmlp.estimators.array_estimator import ArrayEstimator
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.precision import PRECISIONS
from flashmlp.training.solvers import FULL_BATCH_SOLVERS, is_full_batch_solver

AUTO_BATCH_SIZE = 200
MINIBATCH_SOLVER_NAMES = ("adam", "sgd", "adamw", "rmsprop")
LEARNING_RATE_RULES = ("constant", "invscaling", "adaptive")


class ValidatedOptions(NamedTuple):
    parameter_values: tuple[Any, ...]
    config: OptimizerConfig


def hide_for_full_batch_solvers[Method](method: Method) -> Method:
    """scikit-learn's tools use `hasattr` to find out whether an estimator learns incrementally."""
    conditional_method: Method = available_if(lambda estimator: not is_full_batch_solver(estimator.solver))(method)
    return conditional_method


def has_sizes_as_loss(estimator: ArrayEstimator) -> bool:
    """Programs for earlier scikit-learn releases pass the hidden sizes first, where MLPRegressor now has `loss`."""
    return not isinstance(estimator.loss, str) and (isinstance(estimator.loss, Integral) or np.iterable(estimator.loss))


def get_sizes_and_activation(estimator: ArrayEstimator) -> tuple[Any, Any]:
    sizes, activation = estimator.hidden_layer_sizes, estimator.activation
    if has_sizes_as_loss(estimator):
        return estimator.loss, sizes if isinstance(sizes, str) else activation
    return sizes, activation


def validate_options(estimator: ArrayEstimator, previous: ValidatedOptions | None) -> ValidatedOptions:
    """Return `previous` if every parameter is still the same object: validation takes longer than a small batch."""
    estimator_class: Any = type(estimator)
    values = tuple(map(estimator.__dict__.get, _list_parameter_names(estimator_class)))
    if previous and all(map(is_, values, previous.parameter_values, strict=True)):
        return previous
    _check_parameters(estimator)
    return ValidatedOptions(values, _create_optimizer_config(estimator))


@cache
def _list_parameter_names(estimator_class: Any) -> tuple[str, ...]:
    """Includes those of the base classes, because a user's subclass may take fewer."""
    bases = [base for base in estimator_class.__mro__ if issubclass(base, ArrayEstimator)]
    return tuple({name for base in bases for name in inspect.signature(base).parameters})


def _check_parameters(estimator: ArrayEstimator) -> None:
    look_up_option("solver", estimator.solver, dict.fromkeys([*MINIBATCH_SOLVER_NAMES, *FULL_BATCH_SOLVERS]))
    look_up_option("learning_rate", estimator.learning_rate, dict.fromkeys(LEARNING_RATE_RULES))
    look_up_option("precision", estimator.precision, PRECISIONS)
    for name in "max_iter", "max_fun":
        check_integer(name, getattr(estimator, name))
    if estimator.n_iter_no_change != math.inf:
        check_integer("n_iter_no_change", estimator.n_iter_no_change)
    for name in "alpha", "power_t", "tol":
        check_number(name, getattr(estimator, name))
    for name in "shuffle", "warm_start", "nesterovs_momentum", "early_stopping":
        if not isinstance(value := getattr(estimator, name), bool | np.bool_):
            raise FlashMLPError(f"{name} must be True or False, not {value!r}.")
    if not isinstance(estimator.verbose, bool | np.bool_):
        check_integer("verbose", estimator.verbose, 0)
    check_callback(estimator.callback)
    if estimator.scoring not in (None, "loss"):
        get_scorer(estimator.scoring)
    check_number("validation_fraction", estimator.validation_fraction, 0, 1)


def _create_optimizer_config(estimator: ArrayEstimator) -> OptimizerConfig:
    sgd_rule = "sgd" if not estimator.momentum else "nesterov" if estimator.nesterovs_momentum else "momentum"
    return OptimizerConfig(
        rule=sgd_rule if estimator.solver == "sgd" else estimator.solver,
        learning_rate=check_number("learning_rate_init", estimator.learning_rate_init, exclude_minimum=True),
        batch_size=AUTO_BATCH_SIZE
        if estimator.batch_size == "auto"
        else check_integer("batch_size", estimator.batch_size),
        momentum=estimator.momentum,
        beta_1=estimator.beta_1,
        beta_2=estimator.beta_2,
        epsilon=estimator.epsilon,
        l1=estimator.l1,
        l2=estimator.alpha,
        is_l2_per_batch=True,
        weight_decay=resolve_weight_decay(estimator.weight_decay, estimator.solver),
        clip_norm=resolve_clip_norm(estimator.clip_norm),
        label_smoothing=getattr(estimator, "label_smoothing", 0.0),
        schedule=resolve_schedule("schedule", estimator.schedule),
    )
