"""Translate a formula to CUDA statements."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partialmethod

from flashmlp.formulas.transforms import RANDOM_BIT_COUNT, compute_random_bits, compute_random_key
from flashmlp.symbolic import REDUCTIONS, Formula

_MATH_FUNCTIONS = "sqrt exp expm1 log log1p sin cos tanh erf"
PRIMITIVES = {
    **{name: name + "({})" for name in _MATH_FUNCTIONS.split()},
    "constant": "real({!r})",
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "absolute": "fabs({})",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "where": "{} ? {} : {}",
}
# The initial value, the binary primitive, and the function that reduces across the warp.
_REDUCTION_RULES = {"row_sum": ("0", "add", "warp_sum"), "row_max": ("-3e38", "maximum", "warp_max")}


@dataclass(frozen=True)
class _Uint32:
    """A C expression of type unsigned."""

    text: str

    def _apply_operator(self, symbol: str, other: _Uint32 | int) -> _Uint32:
        return _Uint32(f"({self.text} {symbol} {other.text if isinstance(other, _Uint32) else f'{other}u'})")

    __add__ = partialmethod(_apply_operator, "+")
    __mul__ = partialmethod(_apply_operator, "*")
    __and__ = partialmethod(_apply_operator, "&")
    __xor__ = partialmethod(_apply_operator, "^")
    __rshift__ = partialmethod(_apply_operator, ">>")


UNIFORM_RANDOM_SOURCE = f"""
__device__ __forceinline__ real generate_uniform(unsigned seed, unsigned step, unsigned salt, unsigned position) {{
  const unsigned key = {compute_random_key(*map(_Uint32, ("seed", "step", "salt"))).text};
  return real({compute_random_bits(_Uint32("key"), _Uint32("position")).text}) * real({2.0**-RANDOM_BIT_COUNT!r});
}}
"""


@dataclass
class FormulaEmitter:
    """Appends to `lines` the statements that evaluate `formula` at column c. An input is (expression, width)."""

    formula: Formula
    inputs: list[tuple[str, int]]
    lines: list[str] = field(default_factory=list)
    _reduction_variables: dict[int, str] = field(default_factory=dict)

    def emit_values(self, nodes: Iterable[int]) -> list[str]:
        """Return the variable name of each node."""
        nodes, variables = list(nodes), dict(self._reduction_variables)
        primitives = {name: self._make_emitter(pattern) for name, pattern in PRIMITIVES.items()}
        pending = self.formula.find_missing_nodes(nodes, variables)
        self.formula.evaluate_nodes(
            pending, primitives, lambda i: self._make_emitter("{}")(self.inputs[i][0]), variables
        )
        return [variables[node] for node in nodes]

    def emit_reductions(self) -> None:
        """Emit one warp-wide pass over the row per reduction. Call it before `emit_values`."""
        widths = self.formula.compute_widths([width for _, width in self.inputs])
        for node, (op, *args) in enumerate(self.formula.nodes):
            if op not in REDUCTIONS:
                continue
            (initial, combine, warp_reduce), total = _REDUCTION_RULES[op], f"total{node}"
            self.lines.append(f"real {total} = {initial};\nfor (int c = t % 32; c < {widths[args[0]]}; c += 32) {{")
            (element,) = self.emit_values(args)
            self.lines.append(f"{total} = {PRIMITIVES[combine].format(total, element)};\n}}")
            self.lines.append(f"{total} = {warp_reduce}({total});")
            self._reduction_variables[node] = total

    def _make_emitter(self, pattern: str) -> Callable[..., str]:
        def emit_assignment(*arguments: object) -> str:
            self.lines.append(f"const auto v{len(self.lines)} = {pattern.format(*arguments)};")
            return f"v{len(self.lines) - 1}"

        return emit_assignment
