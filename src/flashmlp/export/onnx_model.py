"""Generate the ONNX file: its inputs, encoder, ensemble, decision and metadata."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import ValueInfoProto, helper

from flashmlp.export.inputs import ExportInput
from flashmlp.export.model import FLOAT64, ExportModel, encode_utf8
from flashmlp.export.onnx_encoder import add_encoder
from flashmlp.export.onnx_graph import GraphBuilder, Tensor, create_primitives, get_element_type
from flashmlp.export.onnx_network import add_network
from flashmlp.tables.tasks import ArgMax, Identity, Threshold

_OUTPUT_NAMES = ("prediction", "probabilities")
_OPSET_VERSIONS, _IR_VERSION = {"": 18, "ai.onnx.ml": 4}, 9


class _TypedValue(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...] = ()


def generate_onnx_file(model: ExportModel) -> bytes:
    input_names = _create_input_names(model.inputs)
    graph = GraphBuilder([*input_names.values(), *_OUTPUT_NAMES])
    if model.encoder:
        x = graph.add_cast(add_encoder(graph, model.encoder, input_names), model.dtype)
        inputs = [
            _TypedValue(input_names[index], np.dtype(object) if column.is_text else FLOAT64)
            for index, column in model.inputs.items()
        ]
    else:
        x, inputs = "x", [_TypedValue("x", model.dtype, (model.ensemble.architecture.input_count,))]
    outputs = _add_decision(graph, model, _add_ensemble(graph, model, x))
    nodes, constants = graph.collect_nodes({name: value.name for name, value in outputs.items()})
    input_infos = [_declare_value(value.name, value) for value in inputs]
    output_infos = [_declare_value(name, value) for name, value in outputs.items()]
    domains = {node.domain for node in nodes}
    proto = helper.make_model(
        helper.make_graph(nodes, "flashmlp", input_infos, output_infos, constants),
        opset_imports=[helper.make_opsetid(*opset) for opset in _OPSET_VERSIONS.items() if opset[0] in domains],
        ir_version=_IR_VERSION,
        producer_name="flashmlp",
    )
    helper.set_model_props(proto, {"flashmlp": json.dumps(_create_metadata(model, inputs))})
    return bytes(proto.SerializeToString())


def _declare_value(name: str, value: _TypedValue) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, get_element_type(value.dtype), ["rows", *value.row_shape])


def _create_input_names(columns: Mapping[int, ExportInput]) -> dict[int, str]:
    """Use each column's name, unless it is invalid in ONNX or is that of an output."""
    names, used_names = {}, {"", *_OUTPUT_NAMES, *(column.name for column in columns.values())}
    for index, column in columns.items():
        name = encode_utf8(column.name).decode().replace("\0", "_")
        if name != column.name or name in ("", *_OUTPUT_NAMES):
            while name in used_names:
                name += "_"
        used_names.add(name)
        names[index] = name
    return names


def _create_metadata(model: ExportModel, inputs: list[_TypedValue]) -> dict[str, Any]:
    entries: list[dict[str, Any]] = [
        {"name": value.name, "dtype": "str" if value.dtype.kind == "O" else value.dtype.name} for value in inputs
    ]
    for entry, column in zip(entries, model.inputs.values(), strict=False):
        entry |= {"column": column.name, "kind": column.kind, "levels": column.levels}
    return {"task": model.task_name, "targets": model.target_names, "labels": model.labels.tolist(), "inputs": entries}


def _add_ensemble(graph: GraphBuilder, model: ExportModel, x: str) -> _TypedValue:
    ensemble, row_shape = model.ensemble, (model.output_count,)
    member_outputs = [add_network(graph, member, x, model.dtype) for member in ensemble.members]
    if not model.is_blended:
        return _TypedValue(member_outputs[0], model.dtype, row_shape)
    terms = [
        graph.add_node("Mul", graph.add_cast(output, FLOAT64), graph.add_constant(factor, FLOAT64))
        for output, factor in zip(member_outputs, ensemble.factors, strict=True)
    ]
    blend = graph.add_node("Add", graph.add_node("Sum", *terms), graph.add_constant(ensemble.offset, FLOAT64))
    if model.calibration:
        primitives = create_primitives(graph, FLOAT64)
        blend = model.calibration.evaluate(primitives, [Tensor(blend, model.output_count, True)])[0].name
    return _TypedValue(blend, FLOAT64, row_shape)


def _add_decision(graph: GraphBuilder, model: ExportModel, scores: _TypedValue) -> dict[str, _TypedValue]:
    """Return the graph's outputs by name."""
    if model.has_implicit_first_label:
        complement = graph.add_node("Sub", graph.add_constant(1, scores.dtype), scores.name)
        scores = _TypedValue(graph.add_concat([complement, scores.name]), scores.dtype, (2,))
    match model.decision:
        case Identity():
            return {"prediction": scores}
        case Threshold(threshold):
            is_positive = graph.add_node("Greater", scores.name, graph.add_constant(threshold, scores.dtype))
            prediction = _TypedValue(graph.add_cast(is_positive, np.int64), np.dtype(np.int64), scores.row_shape)
        case ArgMax():
            labels = model.labels
            table = np.array(list(map(encode_utf8, labels)), object) if labels.dtype == object else labels
            indices = graph.add_node("ArgMax", scores.name, axis=1, keepdims=0)
            prediction = _TypedValue(graph.add_node("Gather", graph.add_constant(table), indices), labels.dtype)
    return {"prediction": prediction, "probabilities": scores}
