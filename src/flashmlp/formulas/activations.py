"""Activation functions. A new one only has to be registered here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

from flashmlp.errors import (
    MAX_FORMULA_NODE_COUNT,
    FlashMLPError,
    check_integer,
    check_limit,
    check_number,
    look_up_option,
)
from flashmlp.public import mark_public
from flashmlp.symbolic import (
    Formula,
    Operand,
    Value,
    erf,
    exp,
    expm1,
    maximum,
    minimum,
    sigmoid,
    sin,
    trace_function,
    where,
)
from flashmlp.symbolic import softplus as _softplus
from flashmlp.symbolic import tanh as _tanh


@dataclass(frozen=True)
class ActivationDefinition:
    function: Callable[..., Value]
    settings: dict[str, float] = field(default_factory=dict)  # The default of each.
    has_learned_settings: bool = False  # Whether the settings are the initial values of per-unit parameters.
    piece_count: int = 1  # The default number of pre-activations for each unit.
    is_radial: bool = False  # Whether `function` takes a distance and a bias instead of a pre-activation.


ACTIVATIONS: dict[str, ActivationDefinition] = {}


def register_activation(
    *aliases: str, has_learned_settings: bool = False, piece_count: int = 1, is_radial: bool = False, **settings: float
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    def decorate(function: Callable[..., Value]) -> Callable[..., Value]:
        for name in aliases or [function.__name__]:
            ACTIVATIONS[name] = ActivationDefinition(function, settings, has_learned_settings, piece_count, is_radial)
        return function

    return decorate


@register_activation()
def identity(z: Value) -> Value:
    return z


@register_activation()
def relu(z: Value) -> Value:
    return maximum(z, 0)


@register_activation("abs")
def absolute(z: Value) -> Value:
    return abs(z)


@register_activation("prelu", has_learned_settings=True, slope=0.25)
@register_activation(slope=0.01)
def leaky_relu(z: Value, slope: Value) -> Value:
    """max(0, z) + slope * min(0, z), so that inactive units have a nonzero gradient."""
    return where(z > 0, z, slope * z)


@register_activation(piece_count=2)
def maxout(*pieces: Value) -> Value:
    """The maximum of k linear pieces: a learned convex function."""
    return reduce(maximum, pieces)


@register_activation("logistic", "sigmoid")
def logistic(z: Value) -> Value:
    return sigmoid(z)


@register_activation()
def tanh(z: Value) -> Value:
    return _tanh(z)


@register_activation()
def softplus(z: Value) -> Value:
    return _softplus(z)


@register_activation(alpha=1.0)
def elu(z: Value, alpha: Operand) -> Value:
    return where(z > 0, z, alpha * expm1(minimum(z, 1)))


@register_activation()
def selu(z: Value) -> Value:
    """The ELU whose constants preserve a mean of 0 and a variance of 1 across layers."""
    return 1.0507009873554805 * elu(z, 1.6732632423543772)


@register_activation()
def gelu(z: Value) -> Value:
    """z times the standard normal distribution function of z."""
    return z * (0.5 + 0.5 * erf(z * math.sqrt(0.5)))


@register_activation()
def silu(z: Value) -> Value:
    return z * sigmoid(z)


@register_activation()
def mish(z: Value) -> Value:
    """z * tanh(softplus(z)), with one exponential."""
    exponential = exp(minimum(z, 20))
    numerator = exponential * (exponential + 2)
    return z * (numerator / (numerator + 2))


@register_activation(frequency=1.0)
def sine(z: Value, frequency: Value) -> Value:
    return sin(frequency * z)


@register_activation(is_radial=True)
def rbf(distance: Value, bias: Value) -> Value:
    """exp(-distance / sigma^2), for the mean squared distance to the unit's weights and 1 / sigma = 1 + bias."""
    return exp(-((1 + bias) ** 2) * maximum(distance, 0))


@dataclass(frozen=True)
class ActivationFunction:
    """An activation function with its settings. Create one with `unit`."""

    name: str
    settings: tuple[tuple[str, float], ...] = ()
    pieces: int = 1
    parametric: bool = False
    formula: Formula | None = field(default=None, repr=False)

    @property
    def definition(self) -> ActivationDefinition:
        return ACTIVATIONS[self.name] if self.formula is None else ActivationDefinition(self.formula)

    @property
    def learned_parameters(self) -> dict[str, float]:
        """The initial value of each per-unit parameter."""
        learned_settings = dict(self.settings) if self.definition.has_learned_settings else {}
        return learned_settings | ({"mix": 1.0} if self.parametric else {})

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle names only public objects.
        settings: dict[str, Any] = {"pieces": self.pieces, "parametric": self.parametric, **dict(self.settings)}
        return partial(unit, **settings), (self.formula or self.name,)

    def __call__(self, *z: Value, **settings: Value) -> Value:
        mix = settings.pop("mix", None)
        result = self.definition.function(*z, **settings)
        return result if mix is None else z[0] + mix * (result - z[0])


ActivationLike = str | ActivationFunction | Callable[[Value], Operand]


@mark_public
def unit(
    activation: ActivationLike, *, pieces: int | None = None, parametric: bool = False, **settings: float
) -> ActivationFunction:
    """Return an activation function, by name or from a function of z.

    `unit("leaky_relu", slope=0.2)` and `unit("maxout", pieces=4)` set an activation's own settings. With `parametric`,
    each unit learns to interpolate between z and f(z): z + mix * (f(z) - z).
    """
    if isinstance(activation, ActivationFunction):
        pieces, parametric = activation.pieces if pieces is None else pieces, parametric or activation.parametric
        settings, activation = dict(activation.settings) | settings, activation.formula or activation.name
    if callable(activation):
        formula = activation if isinstance(activation, Formula) else trace_function(activation, 1)
        name, definition = "custom", ActivationDefinition(formula)
    else:
        name, definition, formula = activation, look_up_option("activation", activation, ACTIVATIONS), None
    unknown_keys = [*(settings.keys() - definition.settings.keys())]
    unknown_keys += ["pieces"] * (definition.piece_count == 1 and pieces not in (None, 1))
    unknown_keys += ["parametric"] * (parametric and (definition.piece_count > 1 or definition.is_radial))
    if unknown_keys:
        raise FlashMLPError(f"The activation {name} has no setting {unknown_keys[0]!r}.")
    piece_count = check_integer("pieces", definition.piece_count if pieces is None else pieces)
    check_limit("pieces in a maxout unit", piece_count, MAX_FORMULA_NODE_COUNT)
    values = {
        key: check_number(key, value, -math.inf, exclude_minimum=True)
        for key, value in (definition.settings | settings).items()
    }
    return ActivationFunction(name, tuple(values.items()), piece_count, bool(parametric), formula)
