"""Evaluate a formula in NumPy, overwriting arrays after their last use. Allocation would triple the time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.symbolic import Formula
from flashmlp.symbolic.array_primitives import NUMPY_PRIMITIVES

_UFUNC_NAMES = {"add", "subtract", "multiply", "divide", "maximum", "minimum", "sqrt", "exp", "log", "sin", "cos"}


class _Step(NamedTuple):
    node: int
    function: Callable[..., Any] | None  # Takes `out`. None for a node that NUMPY_PRIMITIVES computes.
    arguments: tuple[int, ...]
    output_node: int | None  # The node whose array is overwritten.


class InPlaceEvaluator:
    """Computes `formula(x, *constants)`. Each of `constants` must broadcast to the shape of x."""

    def __init__(self, formula: Formula, constants: Sequence[Array]) -> None:
        self._formula = formula
        self._x_node = formula.nodes.index(("input", 0)) if ("input", 0) in formula.nodes else -1
        self._writable_nodes = {self._x_node}  # Those whose value is a private float64 array with the shape of x.
        self._constant_values: dict[int, Any] = {}
        self._steps: list[_Step] = []
        arguments_by_node = [formula.get_arguments(node) for node in range(len(formula.nodes))]
        last_uses = {argument: node for node, arguments in enumerate(arguments_by_node) for argument in arguments}
        last_uses |= dict.fromkeys(formula.results, len(formula.nodes))
        for node, ((op, *_), arguments) in enumerate(zip(formula.nodes, arguments_by_node, strict=True)):
            if arguments:
                writable_arguments = [argument for argument in arguments if argument in self._writable_nodes]
                output_node = next((argument for argument in writable_arguments if last_uses[argument] == node), None)
                self._add_step(_Step(node, getattr(np, op) if op in _UFUNC_NAMES else None, arguments, output_node))
                if writable_arguments and op in _UFUNC_NAMES:
                    self._writable_nodes.add(node)
            elif node != self._x_node:
                formula.evaluate_nodes(
                    [node], NUMPY_PRIMITIVES, lambda index: constants[index - 1], self._constant_values
                )

    def _add_step(self, step: _Step) -> None:
        """Fuse minimum(maximum(x, low), high) into one pass."""
        if self._steps and step.function is np.minimum:
            previous = self._steps[-1]
            is_clip = previous.function is np.maximum and previous.node == step.arguments[0] == step.output_node
            if is_clip and previous.arguments[0] in self._writable_nodes and step.arguments[1] in self._constant_values:
                arguments = *self._steps.pop().arguments, step.arguments[1]
                step = _Step(step.node, np.ndarray.clip, arguments, previous.output_node)
        self._steps.append(step)

    def evaluate(self, x: Array, missing_mask: Array, missing_value: float) -> list[Array]:
        """Return the results, with `missing_value` under `missing_mask`. The float64 array `x` is overwritten."""
        values = {**self._constant_values, self._x_node: x}
        for node, function, arguments, output_node in self._steps:
            if function:
                output = None if output_node is None else values[output_node]
                values[node] = function(*[values[argument] for argument in arguments], out=output)
            else:
                self._formula.evaluate_nodes([node], NUMPY_PRIMITIVES, values.__getitem__, values)
        results = []
        for node in self._formula.results:
            result = values[node] if node in self._writable_nodes else np.full(x.shape, values[node], np.float64)
            result[missing_mask] = missing_value
            results.append(result)
        return results
