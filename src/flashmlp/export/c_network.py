"""Translate a network's plan to a C function on one row."""

from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.base import compute_constant_scalars
from flashmlp.export.c_function import Element, FunctionBuilder, index_array
from flashmlp.export.c_syntax import format_number, get_c_type
from flashmlp.export.model import compute_constant_buffers
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.ir.plan import Buffer, Compute, ComputeOperand, RepeatColumns, Scalar, View, get_written_buffers
from flashmlp.planning.plans import build_forward_plan


def build_network_function(network: FittedNetwork, dtype: np.dtype[Any]) -> tuple[FunctionBuilder, Array]:
    """Return statements that compute `y` from `x`, and the weights that they read as `w`."""
    plan, constant_buffers = build_forward_plan(network.architecture), compute_constant_buffers(network, dtype)
    function, scalars, weights = FunctionBuilder(dtype), compute_constant_scalars(plan), [np.zeros(0, dtype)]
    names = {plan.inputs[0]: "x", plan.outputs[0]: "y"}

    def declare_buffer(buffer: Buffer) -> str:
        """Return the buffer's name, declaring it on first use."""
        if buffer not in names and buffer in constant_buffers:
            names[buffer] = f"w{len(weights)}"
            function.add_line(f"const {get_c_type(dtype)} *const {names[buffer]} = w + {sum(map(len, weights))};")
            weights.append(constant_buffers[buffer].ravel())
        elif buffer not in names:
            names[buffer] = function.declare_array(buffer.width)
        return names[buffer]

    def index_view(view: View) -> Element:
        return index_array(declare_buffer(view.buffer), view.width, view.start)

    def add_matmul(op: Compute) -> Element:
        assert op.matmul and op.matmul.left
        left, right, width = declare_buffer(op.matmul.left), declare_buffer(op.matmul.right), op.matmul.width
        first_output, *_ = get_written_buffers(op)
        result = declare_buffer(first_output) if first_output.width == width else function.declare_array(width)
        function.add_line(f"gemv({result}, {left}, {right}, {op.matmul.k_size}, {width});")
        return index_array(result, width)

    def read_operand(operand: ComputeOperand, op: Compute) -> Element:
        if isinstance(operand, Scalar):
            return Element(format_number(scalars[operand.index], dtype))
        return index_view(operand) if isinstance(operand, View) else add_matmul(op)

    for op in plan.row_operations:
        if isinstance(op, RepeatColumns):
            source, output = declare_buffer(op.source), declare_buffer(op.out)
            _add_repeat_columns(function, op, source, output, op.table and declare_buffer(op.table))
            continue
        assert isinstance(op, Compute)
        inputs = [read_operand(operand, op) for operand in op.reads]
        function.add_formula(op.formula, inputs, [index_view(view) for view in op.writes if isinstance(view, View)])
    # Avoids warnings about unused arrays, which an activation that ignores its input causes.
    function.add_line(" ".join(f"(void){name};" for buffer, name in names.items() if buffer not in constant_buffers))
    return function, np.concatenate(weights)


def _add_repeat_columns(
    function: FunctionBuilder, op: RepeatColumns, source: str, output: str, table: str | None
) -> None:
    repeat_count = op.out.width // op.source.width
    with function.open_loop(op.source.width, "i"):
        value = function.declare_variable(f"{source}[i]")
        if op.table:
            max_code = (op.table.row_count or 1) - 1
            function.add_line(
                f"const long code = {value} > 0 ? ({value} < {max_code} ? (long){value} : {max_code}) : 0;"
            )
            value = f"{table}[code * {repeat_count} + j]"
        with function.open_loop(repeat_count):
            function.add_line(f"{output}[i * {repeat_count} + j] = {value};")
