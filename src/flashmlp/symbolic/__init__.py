"""The symbolic value that formulas are written over, with its derivatives."""

from flashmlp.symbolic.derivatives import gradients
from flashmlp.symbolic.formula import Formula, Primitives, parse, trace
from flashmlp.symbolic.functions import (
    NUMPY_NAMES,
    clip,
    cos,
    erf,
    exp,
    expm1,
    log,
    log1p,
    log_softmax,
    log_sum_exp,
    maximum,
    minimum,
    row_sum,
    sigmoid,
    sign,
    sin,
    softmax,
    softplus,
    sqrt,
    tanh,
    where,
)  # fmt: skip
from flashmlp.symbolic.value import REDUCTIONS, Operand, Value, in_order, leaf, lift, rewrite, sources

__all__ = [
    "NUMPY_NAMES", "REDUCTIONS", "Formula", "Operand", "Primitives", "Value", "clip", "cos", "erf", "exp", "expm1",
    "gradients", "in_order", "leaf", "lift", "log", "log1p", "log_softmax", "log_sum_exp", "maximum",
    "minimum", "parse", "rewrite", "row_sum", "sigmoid", "sign", "sin", "softmax", "softplus", "sources",
    "sqrt", "tanh", "trace", "where",
]  # fmt: skip
