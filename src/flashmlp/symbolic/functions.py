"""The functions that formulas may call, and numerically stable definitions of the composite ones."""

import math
from collections.abc import Callable
from functools import partial

from flashmlp.symbolic.value import Operand, Value, apply, power, register_numpy_functions, to_value

exp = partial(apply, "exp")
expm1 = partial(apply, "expm1")
log = partial(apply, "log")
log1p = partial(apply, "log1p")
sqrt = partial(apply, "sqrt")
sin = partial(apply, "sin")
cos = partial(apply, "cos")
erf = partial(apply, "erf")
tanh = partial(apply, "tanh")
sigmoid = partial(apply, "sigmoid")
softplus = partial(apply, "softplus")
maximum = partial(apply, "maximum")
minimum = partial(apply, "minimum")
where = partial(apply, "where")
row_sum = partial(apply, "row_sum")


def clip(x: Operand, lower_bound: Operand | None, upper_bound: Operand | None) -> Value:
    bounded_below = to_value(x) if lower_bound is None else maximum(x, lower_bound)
    return bounded_below if upper_bound is None else minimum(bounded_below, upper_bound)


def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, 0))


def log_sum_exp(x: Value) -> Value:
    shift = apply("row_max", x)
    return shift + log(row_sum(exp(x - shift)))


def log_softmax(x: Value) -> Value:
    shifted = x - apply("row_max", x)
    return shifted - log(row_sum(exp(shifted)))


def softmax(x: Value) -> Value:
    exponentials = exp(x - apply("row_max", x))
    return exponentials / row_sum(exponentials)


def _log1p(x: Value) -> Value:
    rounded = 1 + x
    return log(rounded) + where(abs(x) < 1, (x - (rounded - 1)) / rounded, 0)


def _tanh(x: Value) -> Value:
    exp_minus_one = expm1(2 * minimum(x, 20))
    return exp_minus_one / (exp_minus_one + 2)


# Fallbacks for a target that does not implement these primitives.
DEFINITIONS: dict[str, Callable[[Value], Value]] = {
    "expm1": lambda x: exp(x) - 1,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "softplus": lambda x: maximum(x, 0) + log1p(exp(-abs(x))),
}

ARITY = {
    **dict.fromkeys(["negative", "absolute", "sqrt", "exp", "log", "sin", "cos", "erf", *DEFINITIONS], 1),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "maximum", "minimum"], 2),
    **dict.fromkeys(["less", "less_equal", "equal"], 2),
    "where": 3,
}

NUMPY_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: partial(apply, name) for name in ARITY},
    "greater": lambda a, b: to_value(a) > b,
    "greater_equal": lambda a, b: to_value(a) >= b,
    "not_equal": lambda a, b: to_value(a) != b,
    "logical_and": lambda a, b: to_value(a) & b,
    "logical_or": lambda a, b: to_value(a) | b,
    "logical_not": lambda a: ~to_value(a),
    "zeros_like": lambda x: to_value(0),
    "ones_like": lambda x: to_value(1),
    "heaviside": lambda x, value_at_zero: where(x == 0, value_at_zero, x > 0),
    "reciprocal": lambda x: 1 / x,
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "tan": lambda x: sin(x) / cos(x),
    "square": lambda x: x * x,
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "logaddexp": lambda a, b: b + softplus(a - b),
    "expit": sigmoid,
    "power": power,
    "clip": clip,
    "sign": sign,
}
register_numpy_functions(NUMPY_FUNCTIONS)
