"""A formula as flat data, which can be hashed, stored and evaluated with any target's primitives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from flashmlp.errors import MAX_FORMULA_FUNCTION_COUNT, MAX_FORMULA_NODE_COUNT, FormulaError, check_limit
from flashmlp.symbolic.functions import ARITY, DEFINITIONS, NUMPY_FUNCTIONS
from flashmlp.symbolic.value import (
    REDUCTIONS,
    Operand,
    Value,
    apply,
    create_leaf,
    rewrite_graph,
    sort_topologically,
    to_value,
)

type Primitives[T] = Mapping[str, Callable[..., T]]

_TRANSCENDENTAL_OPS = {"exp", "log", "sin", "cos", "erf", *DEFINITIONS}
_SUPPORTED_OPERATIONS_HINT = (
    "A formula works on one element at a time. It may use numbers, + - * / ** abs, comparisons, & | ~, and NumPy's "
    "where, maximum, minimum, clip, sign, heaviside, sqrt, square, exp, expm1, log, log1p, log2, log10, logaddexp, "
    "sin, cos, tan, tanh, sinh and cosh, as well as sigmoid, softplus and erf from flashmlp.symbolic."
)


@dataclass(frozen=True)
class Formula:
    """Topologically sorted nodes: ("input", index), ("constant", number) or (primitive, *node indices)."""

    nodes: tuple[tuple[Any, ...], ...]
    results: tuple[int, ...]

    @staticmethod
    def from_values(results: Sequence[Value], inputs: Sequence[Any]) -> Formula:
        """Flatten `results`, merging common subexpressions. `inputs` orders the sources of their leaves."""
        input_indices = {source: index for index, source in enumerate(inputs)}
        nodes, node_indices = dict[tuple[Any, ...], int](), dict[Value, int]()
        for value in sort_topologically(results):
            node: tuple[Any, ...]
            if value.op == "leaf":
                node = ("input", input_indices[value.payload])
            elif value.op == "constant":
                node = ("constant", value.payload)
            else:
                node = (value.op, *(node_indices[arg] for arg in value.args))
            node_indices[value] = nodes.setdefault(node, len(nodes))
        return Formula(tuple(nodes), tuple(node_indices[value] for value in results))

    def evaluate[T](self, primitives: Primitives[T], inputs: Sequence[T]) -> list[T]:
        """Return the results. `primitives` has "constant" and every primitive that is not in DEFINITIONS."""
        values: dict[int, T] = {}
        self.evaluate_nodes(range(len(self.nodes)), primitives, inputs.__getitem__, values)
        return [values[node] for node in self.results]

    def evaluate_nodes[T](
        self, nodes: Iterable[int], primitives: Primitives[T], read_input: Callable[[int], T], values: dict[int, T]
    ) -> None:
        """Add `nodes` to `values`. Each argument must be in `values`, or earlier in `nodes`."""
        for node in nodes:
            op, *args = self.nodes[node]
            if op == "input":
                values[node] = read_input(args[0])
            elif op == "constant":
                values[node] = primitives[op](args[0])
            elif op in primitives:
                values[node] = primitives[op](*[values[arg] for arg in args])
            else:
                (values[node],) = _trace_definition(op).evaluate(primitives, [values[args[0]]])

    def get_arguments(self, node: int) -> tuple[int, ...]:
        op, *args = self.nodes[node]
        return () if op in ("input", "constant") else tuple(args)

    def compute_widths(self, input_widths: Sequence[int]) -> list[int]:
        """Return the column count of each node."""
        widths: list[int] = []
        for node, (op, *args) in enumerate(self.nodes):
            broadcast_width = max((widths[arg] for arg in self.get_arguments(node)), default=1)
            widths.append(input_widths[args[0]] if op == "input" else 1 if op in REDUCTIONS else broadcast_width)
        return widths

    def find_missing_nodes(self, required_nodes: Iterable[int], values: Mapping[int, Any]) -> list[int]:
        """Return, in order, the nodes that `required_nodes` depend on and that are not in `values`."""
        live_nodes = set(required_nodes)
        for node in reversed(range(len(self.nodes))):
            if node in live_nodes and node not in values:
                live_nodes.update(self.get_arguments(node))
        return sorted(live_nodes - values.keys())

    def __call__(self, *inputs: Value) -> Value:
        return to_value(self.evaluate({**NUMPY_FUNCTIONS, "constant": to_value}, inputs)[0])


@cache
def _trace_definition(op: str) -> Formula:
    return Formula.from_values([DEFINITIONS[op](create_leaf(0))], [0])


def _rewrite_softplus(value: Value) -> Value | None:
    """Return softplus(x) for log(1 + exp(x)), which would overflow and cost more."""
    exponential = value.args[0] if value.op in ("log", "log1p") else None
    if exponential is not None and value.op == "log":
        is_increment = exponential.op == "add" and any(arg.equals(1) for arg in exponential.args)
        exponential = exponential.args[exponential.args[0].equals(1)] if is_increment else None
    if exponential is None or exponential.op != "exp":
        return None
    return apply("softplus", *exponential.args)


def trace_function(function: Callable[..., Operand], arity: int) -> Formula:
    """Return the formula that `function` records when called with `arity` symbolic values."""
    try:
        # Width 2, because a reduction over one column is simplified away and would not be detected.
        result = to_value(function(*(create_leaf(index, 2) for index in range(arity))))
        if any(value.op in REDUCTIONS for value in sort_topologically([result])):
            raise FormulaError("it combines the elements of a row")
    except Exception as error:
        name = getattr(function, "__name__", type(function).__name__)
        reason = " ".join(str(error).split()).rstrip(".")
        raise FormulaError(f"The function {name} can't be compiled: {reason}. {_SUPPORTED_OPERATIONS_HINT}") from error
    formula = Formula.from_values(rewrite_graph([result], _rewrite_softplus), range(arity))
    check_formula_size(formula.nodes)
    return formula


def check_formula_size(nodes: Sequence[Sequence[Any]], description: str = "a formula", limit_factor: int = 1) -> None:
    """Bound the compile time, which is superlinear. A transcendental function is dozens of instructions."""
    check_limit(f"operations in {description}", len(nodes), limit_factor * MAX_FORMULA_NODE_COUNT)
    function_count = sum(node[0] in _TRANSCENDENTAL_OPS for node in nodes)
    check_limit(
        f"functions such as exp and sin in {description}", function_count, limit_factor * MAX_FORMULA_FUNCTION_COUNT
    )


def parse_formula(nodes: Sequence[Sequence[Any]], arity: int) -> Formula:
    """Validate and rebuild a stored formula, whose result is its last node."""
    check_formula_size(nodes)
    values: list[Value] = []
    for op, *args in nodes:
        if op == "input" and args[0] in range(arity):
            values.append(create_leaf(int(args[0])))
        elif op == "constant":
            values.append(to_value(args[0]))
        elif ARITY.get(op) == len(args) and all(arg in range(len(values)) for arg in args):
            values.append(apply(op, *(values[arg] for arg in args)))
        else:
            raise FormulaError(f"A stored formula has a malformed node: {str(op)[:40]!r}.")
    return Formula.from_values([to_value(values[-1])], range(arity))
