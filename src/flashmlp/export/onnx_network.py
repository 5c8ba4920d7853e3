"""Translate a network's plan to ONNX nodes."""

from typing import Any

import numpy as np

from flashmlp.backends.base import compute_constant_scalars
from flashmlp.export.model import compute_constant_buffers
from flashmlp.export.onnx_graph import GraphBuilder, Tensor, create_primitives
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.ir.plan import Buffer, Compute, ComputeOperand, Matmul, RepeatColumns, Scalar, View
from flashmlp.planning.plans import build_forward_plan


def add_network(graph: GraphBuilder, network: FittedNetwork, x: str, dtype: np.dtype[Any]) -> str:
    """Return the network's prediction for the matrix `x`."""
    plan, constant_buffers = build_forward_plan(network.architecture), compute_constant_buffers(network, dtype)
    scalars = compute_constant_scalars(plan)
    slices_by_buffer = {plan.inputs[0]: {0: x}}  # The values written to each buffer, by their first column.

    def read_buffer(buffer: Buffer) -> str:
        if buffer in constant_buffers:
            return graph.add_constant(constant_buffers[buffer])
        return graph.add_concat([value for _, value in sorted(slices_by_buffer[buffer].items())])

    def read_operand(operand: ComputeOperand, matmul: Matmul | None) -> Tensor:
        if isinstance(operand, Scalar):
            return Tensor(graph.add_constant(scalars[operand.index], dtype))
        if isinstance(operand, View):
            name, bounds = read_buffer(operand.buffer), ([operand.start], [operand.start + operand.width], [1])
            name = name if operand.is_whole else graph.add_node("Slice", name, *map(graph.add_constant, bounds))
            return Tensor(name, operand.width, operand.buffer.row_count is None)
        assert matmul and matmul.left
        return Tensor(graph.add_node("MatMul", read_buffer(matmul.left), read_buffer(matmul.right)), matmul.width, True)

    def broadcast_tensor(tensor: Tensor, width: int) -> str:
        if tensor.has_row_axis and tensor.width == width:
            return tensor.name
        shape = graph.add_concat([graph.add_node("Shape", x, end=1), graph.add_constant([width])], axis=0)
        return graph.add_node("Expand", tensor.name, shape)

    for op in plan.row_operations:
        if isinstance(op, RepeatColumns):
            source, table = read_buffer(op.source), op.table and read_buffer(op.table)
            slices_by_buffer[op.out] = {0: _add_repeat_columns(graph, op, source, table, dtype)}
            continue
        assert isinstance(op, Compute)
        views = [view for view in op.writes if isinstance(view, View)]
        primitives = create_primitives(graph, dtype, use_native_sigmoid=views[0].buffer not in plan.outputs)
        results = op.formula.evaluate(primitives, [read_operand(operand, op.matmul) for operand in op.reads])
        for view, result in zip(views, results, strict=True):
            slices_by_buffer.setdefault(view.buffer, {})[view.start] = broadcast_tensor(result, view.width)
    return read_buffer(plan.outputs[0])


def _add_repeat_columns(
    graph: GraphBuilder, op: RepeatColumns, source: str, table: str | None, dtype: np.dtype[Any]
) -> str:
    if table:
        bounds = graph.add_constant(0, dtype), graph.add_constant(len(graph.constants[table]) - 1, dtype)
        repeated = graph.add_node("Gather", table, graph.add_cast(graph.add_node("Clip", source, *bounds), np.int64))
    else:
        unsqueezed = graph.add_node("Unsqueeze", source, graph.add_constant([2]))
        repeated = graph.add_node("Expand", unsqueezed, graph.add_constant([1, 1, op.out.width // op.source.width]))
    return graph.add_node("Flatten", repeated)
