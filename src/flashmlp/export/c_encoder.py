"""Translate the encoder to C statements that compute the features `x` from the struct `row`."""

from collections.abc import Mapping

import numpy as np

from flashmlp.export.c_function import FunctionBuilder
from flashmlp.export.c_syntax import format_array_definition, format_number, format_string
from flashmlp.export.inputs import create_number_table, create_text_table
from flashmlp.export.model import encode_utf8
from flashmlp.tables.encoder import Encoder, FormulaBlock, LookupOperation


def add_encoder(
    function: FunctionBuilder, encoder: Encoder, row_type: str, field_names: Mapping[int, str]
) -> list[str]:
    """Return the definitions of the arrays that the statements read."""
    definitions = [_add_formula_block(function, block, row_type, field_names) for block in encoder.formula_blocks]
    block = encoder.lookup_block
    for feature_index, (lookup, index) in enumerate(zip(block.lookups, block.input_indices, strict=True), block.start):
        definitions.append(_add_lookup(function, lookup, field_names[index], feature_index))
    return definitions


def _add_formula_block(
    function: FunctionBuilder, block: FormulaBlock, row_type: str, field_names: Mapping[int, str]
) -> str:
    """Emit a loop over an array of offsets and constants, since thousands of statements would compile slowly."""
    array, result_count = f"block{block.start}", len(block.formula.results)
    constants = {f"c{index}": values for index, values in enumerate(block.constants)}
    members = constants if block.moduli is None else constants | {"modulus": block.moduli}
    with function.open_loop(len(block.input_indices)):
        value = function.declare_variable(f"read_field(row, {array}[j].offset)")
        outputs = [f"x[{block.start + offset} + {result_count} * j]" for offset in range(result_count)]
        with function.open_block(f"if (is_missing({value}))"):
            for output in outputs:
                function.add_line(f"{output} = {format_number(block.missing_value, np.dtype(np.float32))};")
            function.add_line("continue;")
        argument = value if block.moduli is None else function.declare_variable(f"fmod({value}, {array}[j].modulus)")
        arguments = [argument, *(f"{array}[j].{name}" for name in constants)]
        for output, result in zip(
            outputs, block.formula.evaluate(function.create_primitives(), arguments), strict=True
        ):
            function.add_line(f"{output} = (float){result};")
    elements = []
    for position, input_index in enumerate(block.input_indices):
        literals = (format_number(values[position, 0]) for values in members.values())
        elements.append("{" + ", ".join([f"offsetof({row_type}, {field_names[input_index]})", *literals]) + "}")
    declarations = "".join(f" double {name};" for name in members)
    return format_array_definition(f"static const struct {{ size_t offset;{declarations} }} {array}", elements)


def _add_lookup(function: FunctionBuilder, lookup: LookupOperation, field_name: str, feature_index: int) -> str:
    """The keys are sorted for a binary search."""
    if numbers := create_number_table(lookup):
        key_type, elements = "number", [f"{{{format_number(key)}, {code}}}" for key, code in sorted(numbers.items())]
    else:
        entries = sorted(create_text_table(lookup).items(), key=lambda entry: encode_utf8(entry[0]))
        key_type, elements = "text", [f"{{{format_string(key)}, {code}}}" for key, code in entries]
    array = f"levels{feature_index}"
    function.add_line(f"x[{feature_index}] = look_up_{key_type}(row->{field_name}, {array}, {len(elements)});")
    return format_array_definition(f"static const struct {key_type}_level {array}", elements)
