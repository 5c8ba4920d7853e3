"""The inputs of an exported table model, each a double or a string, and the keys of their lookups."""

import unicodedata
from typing import NamedTuple

import numpy as np

from flashmlp.errors import FlashMLPError
from flashmlp.tables import Schema
from flashmlp.tables.cells import MAX_EXACT_INTEGER, DictionaryColumn, format_cell
from flashmlp.tables.encoder import LookupOperation

_MAX_LEVEL_COUNT_WITH_VARIANTS = 1_000
_BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}


class ExportInput(NamedTuple):
    name: str
    kind: str  # For metadata and comments only.
    levels: tuple[str, ...] = ()
    is_text: bool = False


def describe_inputs(schema: Schema) -> dict[int, ExportInput]:
    """Return the columns in use, by their index in `schema`."""
    inputs = {
        index: ExportInput(schema.inputs[index].name, schema.inputs[index].kind) for index in schema.feature_indices
    }
    block = schema.encoder.lookup_block
    for index, lookup in zip(block.input_indices, block.lookups, strict=True):
        is_text = create_number_table(lookup) is None
        if is_text and index in schema.encoder.numeric_input_indices:
            raise FlashMLPError(
                f"Column {inputs[index].name!r} is encoded as both text and a number, so can't be exported."
            )
        inputs[index] = inputs[index]._replace(levels=lookup.vocabulary.levels, is_text=is_text)
    return inputs


def create_number_table(lookup: LookupOperation) -> dict[float, int] | None:
    """Return the code of each number, or None unless the levels are booleans or numbers in their shortest form."""
    levels = lookup.vocabulary.levels
    if lookup.missing_code or not levels:  # NaN cannot be a key, and a table cannot be empty.
        return None
    if _BOOLEAN_VALUES.keys() >= set(levels):
        return {_BOOLEAN_VALUES[level]: code for code, level in enumerate(levels, 1)}
    try:
        codes = {float(level): code for code, level in enumerate(levels, 1)}
    except ValueError:
        return None
    if tuple(map(format_cell, codes)) != levels or not all(abs(number) < MAX_EXACT_INTEGER for number in codes):
        return None
    # A float32 0.1 differs from the float64 0.1 after widening, so both are keys.
    return {float(np.float32(number)): code for number, code in codes.items() if number % 1} | codes


def create_text_table(lookup: LookupOperation) -> dict[str, int]:
    """Return the code of the empty string, of each level, and of the common variants that `predict` accepts."""
    levels = lookup.vocabulary.levels
    variants = [
        variant
        for level in (levels if len(levels) <= _MAX_LEVEL_COUNT_WITH_VARIANTS else ())
        for variant in (level.lower(), level.upper(), level.title(), unicodedata.normalize("NFD", level), level + ".0")
    ]
    indices = lookup.vocabulary.find_indices(DictionaryColumn(np.arange(len(variants)), variants)).tolist()
    variant_codes = {variant: index + 1 for variant, index in zip(variants, indices, strict=True) if index >= 0}
    return variant_codes | {level: code for code, level in enumerate(levels, 1)} | {"": lookup.missing_code}
