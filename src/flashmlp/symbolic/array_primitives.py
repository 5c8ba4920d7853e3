"""The primitives for NumPy, and for any array library with NumPy's function names."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from flashmlp.symbolic import Primitives

_NAMESPACE_FUNCTION_NAMES = "absolute sqrt exp expm1 log log1p sin cos tanh maximum minimum less less_equal where"


def create_array_primitives(xp: Any, constant: Callable[[float], Any], erf: Callable[[Any], Any]) -> Primitives[Any]:
    return {
        **{name: getattr(xp, name) for name in _NAMESPACE_FUNCTION_NAMES.split()},
        "constant": constant,
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "divide": operator.truediv,
        "negative": operator.neg,
        "equal": operator.eq,
        "erf": erf,
        "row_sum": lambda x: x.sum(axis=-1, keepdims=True),
        "row_max": lambda x: xp.amax(x, axis=-1, keepdims=True),
    }


def _erf(x: Any) -> Any:
    from scipy.special import erf

    return erf(x)


NUMPY_PRIMITIVES = create_array_primitives(np, float, _erf)
