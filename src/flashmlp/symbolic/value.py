"""The symbolic value: arithmetic on it records a graph of primitives."""

import math
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flashmlp.errors import FormulaError

COMPARISONS = ("less", "less_equal", "equal")
REDUCTIONS = ("row_sum", "row_max")
_CONSTANT_FOLDERS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
}
_NUMPY_OVERRIDES: dict[str, Callable[..., Value]] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """One number for each column of a row, or a single number for the row when `width` is 1.

    `payload` is the number of a "constant", or the source of a "leaf".
    """

    op: str
    args: tuple[Value, ...] = ()
    payload: Any = None
    width: int = 1

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("multiply", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("divide", other, self)

    def __pow__(self, exponent: Operand) -> Value:
        return power(self, exponent)

    def __rpow__(self, base: Operand) -> Value:
        return power(base, self)

    def __neg__(self) -> Value:
        return apply("negative", self)

    def __pos__(self) -> Value:
        return self

    def __and__(self, other: Operand) -> Value:
        return apply("where", self, _to_condition(other), 0)

    def __or__(self, other: Operand) -> Value:
        return apply("where", self, 1, _to_condition(other))

    def __invert__(self) -> Value:
        return apply("where", self, 0, 1)

    def __abs__(self) -> Value:
        return apply("absolute", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("less_equal", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return 1 - (self == other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise FormulaError("it branches on a value (if, and, or, max or min)")

    def __float__(self) -> float:
        raise FormulaError("it needs a plain number, as float() and the math module do")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Value:
        return self.__array_function__(ufunc if method == "__call__" else getattr(ufunc, method), (), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Value:
        if kwargs or function.__name__ not in _NUMPY_OVERRIDES:
            raise FormulaError(f"it calls {function.__name__}")
        return _NUMPY_OVERRIDES[function.__name__](*args)

    def equals(self, number: float) -> bool:
        return self.op == "constant" and self.payload == number


type Operand = Value | float


def register_numpy_functions(functions: Mapping[str, Callable[..., Value]]) -> None:
    """Make NumPy dispatch the functions of these names to `functions` when an argument is a Value."""
    _NUMPY_OVERRIDES.update(functions)


def create_leaf(source: Hashable, width: int = 1) -> Value:
    return Value("leaf", payload=source, width=width)


def to_value(operand: Operand) -> Value:
    """Return `operand` as a numeric value. A comparison becomes 1 or 0."""
    if isinstance(operand, Value):
        return apply("where", operand, 1, 0) if operand.op in COMPARISONS else operand
    if not isinstance(operand, numbers.Real):
        raise FormulaError(f"it has a value of type {type(operand).__name__} where one number is needed")
    if not math.isfinite(operand):
        raise FormulaError(f"it uses {operand}, which is not a finite number")
    return Value("constant", payload=float(operand))


def apply(op: str, *operands: Operand) -> Value:
    args = tuple(
        _to_condition(operand) if op == "where" and index == 0 else to_value(operand)
        for index, operand in enumerate(operands)
    )
    width = max(arg.width for arg in args)
    if any(arg.width not in (1, width) for arg in args):
        raise FormulaError(f"Widths {[arg.width for arg in args]} can't be broadcast.")
    simplified = _simplify_operation(op, *args)
    return Value(op, args, width=1 if op in REDUCTIONS else width) if simplified is None else simplified


def _to_condition(operand: Operand) -> Value:
    is_comparison = isinstance(operand, Value) and operand.op in COMPARISONS
    return operand if isinstance(operand, Value) and is_comparison else abs(to_value(operand)) > 0


def _simplify_operation(op: str, a: Value, *other_args: Value) -> Value | None:
    """Fold constants and remove the identity operations that differentiation creates; None if no rule applies."""
    if op in _CONSTANT_FOLDERS and all(x.op == "constant" for x in (a, *other_args)):
        return to_value(_CONSTANT_FOLDERS[op](*(x.payload for x in (a, *other_args))))
    if op in REDUCTIONS and a.width == 1:
        return a
    if op == "negative" and a.op == "negative":
        return a.args[0]
    if op == "absolute" and a.op == "negative":
        return abs(a.args[0])
    if op in ("add", "subtract") and other_args[0].equals(0):
        return a
    if op in ("add", "subtract") and a.equals(0):
        return other_args[0] if op == "add" else -other_args[0]
    if op == "multiply":
        for factor, other in ((a, other_args[0]), (other_args[0], a)):
            if factor.equals(1) or other.equals(0):
                return other
            if factor.op == "where" and factor.args[1].equals(1) and factor.args[2].equals(0):
                return apply("where", factor.args[0], other, 0)
    return None


def power(base: Operand, exponent: Operand) -> Value:
    base, exponent = to_value(base), to_value(exponent)
    if exponent.op != "constant":
        return apply("exp", exponent * apply("log", base))
    n = exponent.payload
    if n < 0:
        return 1 / power(base, -n)
    if n == 0.5:
        return apply("sqrt", base)
    if n != int(n):
        # Masked twice, so that neither the value nor its derivative is NaN at zero.
        is_zero = base == 0
        return apply("where", is_zero, 0, apply("exp", n * apply("log", apply("where", is_zero, 1, base))))
    if n == 0:
        return to_value(1)
    half_power = power(base, n // 2)
    return half_power * half_power * (base if n % 2 else 1)


def sort_topologically(results: Iterable[Value]) -> list[Value]:
    """Return every value that `results` depend on, each after its arguments."""
    ordered: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(list(results))]
    while stack:
        value, is_expanded = stack.pop()
        if is_expanded:
            ordered[value] = None
        elif value not in ordered:
            stack += [(value, True), *((arg, False) for arg in reversed(value.args))]
    return list(ordered)


def find_leaf_sources(*results: Value) -> list[Any]:
    """Return the unique sources of the leaves that `results` depend on."""
    return list(dict.fromkeys(value.payload for value in sort_topologically(results) if value.op == "leaf"))


def rewrite_graph(results: Iterable[Value], replace: Callable[[Value], Value | None]) -> list[Value]:
    """Return `results` with each value substituted by `replace(value)`, unless that is None."""
    results, rewritten = list(results), dict[Value, Value]()
    for value in sort_topologically(results):
        replacement = replace(value)
        if replacement is None:
            has_changed_args = any(rewritten[arg] is not arg for arg in value.args)
            replacement = apply(value.op, *(rewritten[arg] for arg in value.args)) if has_changed_args else value
        rewritten[value] = replacement
    return [rewritten[value] for value in results]
