"""Translate the encoder to ONNX nodes. A block is computed transposed, with a row for each feature."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import numpy_helper

from flashmlp.export.inputs import create_number_table, create_text_table
from flashmlp.export.model import FLOAT64, encode_utf8
from flashmlp.export.onnx_graph import GraphBuilder, Tensor, create_primitives
from flashmlp.tables.encoder import Encoder, FormulaBlock, LookupOperation

_PADDINGS = (b"%b", b" %b", b"%b ", b" %b ")  # ONNX has no operator that trims text.


def add_encoder(graph: GraphBuilder, encoder: Encoder, input_names: Mapping[int, str]) -> str:
    """Return the float32 matrix of features."""
    blocks = [_add_formula_block(graph, block, input_names) for block in encoder.formula_blocks]
    lookups = zip(encoder.lookup_block.lookups, encoder.lookup_block.input_indices, strict=True)
    if codes := [_add_lookup(graph, lookup, input_names[index]) for lookup, index in lookups]:
        blocks.append(graph.add_cast(_stack_vectors(graph, codes), np.float32))
    return graph.add_node("Transpose", graph.add_concat(blocks, axis=0))


def _stack_vectors(graph: GraphBuilder, vectors: list[str]) -> str:
    return graph.add_node("Reshape", graph.add_concat(vectors, axis=0), graph.add_constant([len(vectors), -1]))


def _add_formula_block(graph: GraphBuilder, block: FormulaBlock, input_names: Mapping[int, str]) -> str:
    values = _stack_vectors(graph, [input_names[index] for index in block.input_indices])
    is_missing = graph.add_node("Not", graph.add_node("Equal", values, values))
    if block.moduli is not None:
        values = graph.add_node("Mod", values, graph.add_constant(block.moduli), fmod=1)
    arguments = [Tensor(values), *(Tensor(graph.add_constant(constant)) for constant in block.constants)]
    missing_value = graph.add_constant(block.missing_value, FLOAT64)
    results = [
        graph.add_cast(graph.add_node("Where", is_missing, missing_value, result.name), np.float32)
        for result in block.formula.evaluate(create_primitives(graph, FLOAT64), arguments)
    ]
    if len(results) == 1:
        return results[0]
    # Interleaves the results, so that each input's features are adjacent.
    shape = graph.add_constant([len(block.input_indices) * len(results), -1])
    return graph.add_node("Reshape", graph.add_concat(results), shape)


def _add_lookup(graph: GraphBuilder, lookup: LookupOperation, input_name: str) -> str:
    attributes: dict[str, Any]
    if numbers := create_number_table(lookup):
        attributes = {
            "keys_tensor": numpy_helper.from_array(np.array([*numbers])),
            "values_int64s": [*numbers.values()],
        }
    else:
        texts = create_text_table(lookup)
        strings = {padding % encode_utf8(text): code for text, code in texts.items() for padding in _PADDINGS}
        attributes = {"keys_strings": [*strings], "values_int64s": [*strings.values()]}
    return graph.add_node("LabelEncoder", input_name, domain="ai.onnx.ml", default_int64=0, **attributes)
