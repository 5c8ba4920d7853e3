"""A builder of ONNX graphs, and the primitives of formulas as ONNX nodes."""

import hashlib
import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from flashmlp.array_types import Array
from flashmlp.errors import check_limit
from flashmlp.symbolic import Primitives

_MAX_PROTOBUF_BYTES = 2_000_000_000
_OPERATORS = {
    "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "absolute": "Abs", "sqrt": "Sqrt",
    "exp": "Exp", "log": "Log", "sin": "Sin", "cos": "Cos", "erf": "Erf", "tanh": "Tanh", "minimum": "Min",
    "less": "Less", "less_equal": "LessOrEqual", "equal": "Equal", "where": "Where",
}  # fmt: skip


def get_element_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class GraphBuilder:
    """Each method returns the name of a value. Equal constants and nodes are merged, so members share work."""

    def __init__(self, reserved_names: Iterable[str]) -> None:
        self.nodes: dict[str, NodeProto] = {}
        self.constants: dict[str, Array] = {}
        self._reserved_names, self._name_by_key = set(reserved_names), dict[object, str]()

    def _get_name(self, key: object) -> str:
        if key not in self._name_by_key:
            name = f"t{len(self._name_by_key)}"
            while name in self._reserved_names:
                name += "_"
            self._name_by_key[key] = name
        return self._name_by_key[key]

    def add_constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> str:
        array = np.asarray(values, dtype)
        name = self._get_name((array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()))
        self.constants[name] = array
        return name

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self._get_name((operator, inputs, repr(attributes)))
        if name not in self.nodes:
            self.nodes[name] = helper.make_node(operator, inputs, [name], **attributes)
        return name

    def add_cast(self, x: str, dtype: DTypeLike) -> str:
        return self.add_node("Cast", x, to=get_element_type(dtype))

    def add_concat(self, parts: list[str], axis: int = 1) -> str:
        return parts[0] if len(parts) == 1 else self.add_node("Concat", *parts, axis=axis)

    def collect_nodes(self, outputs: dict[str, str]) -> tuple[list[NodeProto], list[TensorProto]]:
        """Return the nodes and constants on which `outputs` depend. It maps output names to values."""
        live_nodes = [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        live_names = set(outputs.values())
        for name, node in reversed(self.nodes.items()):
            if name in live_names:
                live_nodes.append(node)
                live_names.update(node.input)
        arrays = {name: array for name, array in self.constants.items() if name in live_names}
        check_limit("bytes for an ONNX file", sum(array.nbytes for array in arrays.values()), _MAX_PROTOBUF_BYTES)
        return live_nodes[::-1], [numpy_helper.from_array(array, name) for name, array in arrays.items()]


class Tensor(NamedTuple):
    name: str
    width: int = 1
    has_row_axis: bool = False


def create_primitives(
    graph: GraphBuilder, dtype: np.dtype[Any], *, use_native_sigmoid: bool = False
) -> Primitives[Tensor]:
    """A runtime's Sigmoid has a large relative error in its tails, which calibration would amplify."""

    def apply_operator(operator: str, *arguments: Tensor) -> Tensor:
        name = graph.add_node(operator, *(argument.name for argument in arguments))
        width = max(argument.width for argument in arguments)
        return Tensor(name, width, any(argument.has_row_axis for argument in arguments))

    def create_constant(number: float) -> Tensor:
        with np.errstate(over="ignore"):
            return Tensor(graph.add_constant(number, dtype))

    def add_tensors(a: Tensor, b: Tensor) -> Tensor:
        node = graph.nodes.get(a.name)
        if node and node.op_type == "MatMul" and b.name in graph.constants and a.width == b.width:
            bias = graph.add_constant(graph.constants[b.name].ravel())
            return a._replace(name=graph.add_node("Gemm", *node.input, bias))
        return apply_operator("Add", a, b)

    def reduce_rows(operator: str, x: Tensor) -> Tensor:
        return x._replace(name=graph.add_node(operator, x.name, graph.add_constant([-1])), width=1)

    def compute_float32_erf(x: Tensor) -> Tensor:
        return x._replace(name=graph.add_cast(graph.add_node("Erf", graph.add_cast(x.name, np.float32)), dtype))

    primitives: dict[str, Any] = {name: partial(apply_operator, operator) for name, operator in _OPERATORS.items()}
    primitives |= {
        "constant": create_constant,
        "add": add_tensors,
        "maximum": lambda a, b: apply_operator("Relu", a) if b == create_constant(0) else apply_operator("Max", a, b),
        "row_sum": partial(reduce_rows, "ReduceSum"),
        "row_max": partial(reduce_rows, "ReduceMax"),
    }
    if dtype == np.float64:  # Many releases of ONNX Runtime have Cos and Erf only for float32.
        primitives["cos"] = lambda x: apply_operator("Sin", apply_operator("Add", x, create_constant(math.pi / 2)))
        primitives["erf"] = compute_float32_erf
    if use_native_sigmoid:
        primitives["sigmoid"] = partial(apply_operator, "Sigmoid")
    return primitives
