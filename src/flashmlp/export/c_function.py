"""A builder of C functions, and the primitives of formulas as C expressions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flashmlp.export.c_syntax import format_number, get_c_type
from flashmlp.export.model import FLOAT64
from flashmlp.symbolic import REDUCTIONS, Formula, Primitives

_EXPRESSIONS = {
    "add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "divide": "{} / {}", "negative": "-{}",
    "maximum": "{0} > {1} ? {0} : {1}", "minimum": "{0} < {1} ? {0} : {1}", "where": "{} ? {} : {}",
}  # fmt: skip
_COMPARISONS = {"less": "({} < {})", "less_equal": "({} <= {})", "equal": "({} == {})"}
_LIBM_NAMES = {name: name for name in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erf", "tanh")}
_LIBM_NAMES["absolute"] = "fabs"


class Element(NamedTuple):
    """An expression in the column index `j`."""

    expression: str
    width: int = 1


def index_array(array: str, width: int, start: int = 0) -> Element:
    return Element(f"{array}[{start if width == 1 else f'{start} + j' if start else 'j'}]", width)


@dataclass
class FunctionBuilder:
    """The statements of a function whose variables have the type `dtype`."""

    dtype: np.dtype[Any]
    lines: list[str] = field(default_factory=list)
    stack_bytes: int = 0  # Of its arrays.
    _indent_level: int = 1

    def add_line(self, line: str) -> None:
        self.lines.append("    " * self._indent_level + line)

    def declare_variable(self, expression: str, qualifier: str = "const ") -> str:
        name = f"v{len(self.lines)}"
        self.add_line(f"{qualifier}{get_c_type(self.dtype)} {name} = {expression};")
        return name

    def declare_array(self, width: int) -> str:
        name = f"a{len(self.lines)}"
        self.add_line(f"{get_c_type(self.dtype)} {name}[{width}];")
        self.stack_bytes += width * self.dtype.itemsize
        return name

    @contextmanager
    def open_block(self, statement: str) -> Iterator[None]:
        self.add_line(f"{statement} {{")
        self._indent_level += 1
        yield
        self._indent_level -= 1
        self.add_line("}")

    @contextmanager
    def open_loop(self, count: int, index: str = "j") -> Iterator[None]:
        with self.open_block(f"for (long {index} = 0; {index} < {count}; {index}++)"):
            yield

    def create_primitives(self) -> Primitives[str]:
        def create_primitive(template: str) -> Callable[..., str]:
            return lambda *arguments: self.declare_variable(template.format(*arguments))

        calls = {name: function + "f" * (self.dtype != FLOAT64) + "({})" for name, function in _LIBM_NAMES.items()}
        return {
            **{name: create_primitive(template) for name, template in (_EXPRESSIONS | calls).items()},
            **{name: template.format for name, template in _COMPARISONS.items()},
            "constant": partial(format_number, dtype=self.dtype),
        }

    def add_formula(self, formula: Formula, inputs: Sequence[Element], outputs: Sequence[Element]) -> None:
        """Emit a loop over the columns for each reduction, and one for each result."""
        primitives, widths = self.create_primitives(), formula.compute_widths([element.width for element in inputs])
        scalars: dict[int, str] = {}  # The expressions of nodes that were computed outside any loop.

        def read_input(index: int) -> str:
            return inputs[index].expression

        def add_loop(node: int, width: int, statement: str) -> None:
            pending = formula.find_missing_nodes([node], scalars)
            formula.evaluate_nodes([index for index in pending if widths[index] == 1], primitives, read_input, scalars)
            with self.open_loop(width):
                values = dict(scalars)
                formula.evaluate_nodes(
                    [index for index in pending if widths[index] > 1], primitives, read_input, values
                )
                self.add_line(statement.format(values[node]))

        for node, (op, *arguments) in enumerate(formula.nodes):
            if op in REDUCTIONS:
                identity, operator = (0, "add") if op == "row_sum" else (np.finfo(self.dtype).min, "maximum")
                accumulator = self.declare_variable(format_number(identity, self.dtype), qualifier="")
                update = _EXPRESSIONS[operator].format("{0}", accumulator)
                add_loop(arguments[0], widths[arguments[0]], f"{accumulator} = {update};")
                scalars[node] = accumulator
        for node, output in zip(formula.results, outputs, strict=True):
            add_loop(node, output.width, output.expression + " = {};")

    def format_definition(self, signature: str) -> str:
        return "\n".join([signature, "{", *self.lines, "}\n"])
