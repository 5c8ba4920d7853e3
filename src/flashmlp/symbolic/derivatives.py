"""Reverse-mode differentiation, from one table of rules."""

import math
from collections.abc import Callable
from typing import Any

from flashmlp.symbolic.functions import cos, exp, row_sum, sign, sin, where
from flashmlp.symbolic.value import Operand, Value, sort_topologically, to_value

# rule(grad, out, *arguments) returns the gradient of each argument. A rule uses `out` where it can,
# so that a layer need not store its input for the backward pass.
DERIVATIVE_RULES: dict[str, Callable[..., tuple[Operand, ...]]] = {
    "add": lambda grad, out, a, b: (grad, grad),
    "subtract": lambda grad, out, a, b: (grad, -grad),
    "multiply": lambda grad, out, a, b: (grad * b, grad * a),
    "divide": lambda grad, out, a, b: (grad / b, -(grad / b * out)),
    "negative": lambda grad, out, a: (-grad,),
    "absolute": lambda grad, out, a: (grad * sign(a),),
    "maximum": lambda grad, out, a, b: (where(out > b, grad, 0), where(out > b, 0, grad)),
    "minimum": lambda grad, out, a, b: (where(out < b, grad, 0), where(out < b, 0, grad)),
    "sqrt": lambda grad, out, a: (where(out > 0, grad / (2 * out), 0),),
    "exp": lambda grad, out, a: (grad * out,),
    "expm1": lambda grad, out, a: (grad * (out + 1),),
    "log": lambda grad, out, a: (grad / a,),
    "log1p": lambda grad, out, a: (grad / (1 + a),),
    "sin": lambda grad, out, a: (grad * cos(a),),
    "cos": lambda grad, out, a: (-grad * sin(a),),
    "erf": lambda grad, out, a: (grad * (2 / math.sqrt(math.pi)) * exp(-a * a),),
    "tanh": lambda grad, out, a: (grad * (1 - out * out),),
    "sigmoid": lambda grad, out, a: (grad * (out * (1 - out)),),
    # The sigmoid, with the same exponential as softplus, so that the compiler computes it once.
    "softplus": lambda grad, out, a: (grad * (where(a > 0, 1, exponential := exp(-abs(a))) / (1 + exponential)),),
    "where": lambda grad, out, condition, a, b: (0, where(condition, grad, 0), where(condition, 0, grad)),
    "row_sum": lambda grad, out, a: (grad,),
    # Used only as a shift that cancels, as in log-sum-exp.
    "row_max": lambda grad, out, a: (0,),
}
_SELECTION_OPS = ("where", "maximum", "minimum")
_LINEAR_OPS = ("add", "subtract", "negative", "row_sum")
_UNBOUNDED_OPS = ("exp", "expm1", "log", "log1p", "divide", "sqrt")


def compute_gradients(result: Value, grad_output: Operand = 1) -> dict[Any, Value]:
    """Return the gradient of `result`, times `grad_output`, by the source of each leaf that it depends on.

    An overflow in an unselected branch does not turn that branch's zero gradient into NaN.
    """
    sorted_values, gradients = sort_topologically([result]), {result: to_value(grad_output)}
    leaf_gradients: dict[Any, Value] = {}
    unbounded_values, conditional_values = set[Value](), set[Value]()
    for value in sorted_values:
        if value.op in _UNBOUNDED_OPS or unbounded_values.intersection(value.args):
            unbounded_values.add(value)
    for value in reversed(sorted_values):
        if value not in gradients:
            continue
        if value.op == "leaf":
            leaf_gradients[value.payload] = leaf_gradients.get(value.payload, 0) + gradients[value]
        elif value.args:
            partial_gradients = DERIVATIVE_RULES[value.op](gradients[value], value, *value.args)
            can_overflow_unselected = value in unbounded_values and value in conditional_values
            if can_overflow_unselected and value.op not in _SELECTION_OPS + _LINEAR_OPS:
                partial_gradients = tuple(where(gradients[value] == 0, 0, partial) for partial in partial_gradients)
            if value.op in _SELECTION_OPS or value in conditional_values:
                conditional_values.update(value.args)
            for arg, partial in zip(value.args, map(to_value, partial_gradients), strict=True):
                if arg.width < value.width:
                    partial = row_sum(partial) if partial.width > 1 else partial * value.width
                if not partial.equals(0):
                    gradients[arg] = gradients.get(arg, 0) + partial
    return leaf_gradients
