"""Encode and decode an estimator's options and attributes as JSON, where an object's one key names its type."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError
from flashmlp.formulas.activations import ActivationFunction
from flashmlp.formulas.losses import Loss
from flashmlp.inference.model_file.keys import READ_OPTIONS_KEYS, decode_fields, encode_fields
from flashmlp.inference.model_file.networks import decode_component, encode_component
from flashmlp.model.layers import Layer
from flashmlp.tables import ReadOptions


def encode_value(value: Any) -> Any:
    if isinstance(value, Layer | ActivationFunction | Loss):
        return {"part": encode_component(value)}
    if callable(value) or isinstance(value, np.random.RandomState | np.random.Generator):
        return None  # Callbacks, scorers, schedules and generators affect only training.
    if isinstance(value, ReadOptions):
        return {"read_options": encode_fields(value, READ_OPTIONS_KEYS)}
    if isinstance(value, np.ndarray):
        cells = value.astype(str) if value.dtype.kind in "mMS" else value
        return {"array": [value.dtype.str, [encode_value(cell) for cell in cells.tolist()]]}
    if isinstance(value, Mapping):
        return {"mapping": [[encode_value(key), encode_value(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple | range):
        items = [encode_value(item) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | int | float | None):
        raise FlashMLPError(f"A model file can't hold a value of type {type(value).__name__}; use text or numbers.")
    return value


def decode_value(stored: Any) -> Any:
    if isinstance(stored, list):
        return [decode_value(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    ((type_name, content),) = stored.items()
    match type_name:
        case "array":
            return _decode_array(np.dtype(content[0]), np.array(content[1], object))
        case "mapping":
            return {decode_value(key): decode_value(item) for key, item in content}
        case "read_options":
            return ReadOptions(**decode_fields(content, READ_OPTIONS_KEYS))
        case "part":
            return decode_component(content)
        case "tuple":
            return tuple(decode_value(content))
    raise FlashMLPError(f"the value type {type_name!r} is unknown.")


def _decode_array(dtype: np.dtype[Any], cells: Array) -> Array:
    """Memory stays proportional to the file's size: strings take their length from `cells`, not from `dtype`, and
    stay objects if padding would dominate."""
    if dtype.kind not in "USV":
        return cells.astype(dtype)
    lengths = [len(cell) for cell in cells.flat]
    is_mostly_padding = len(lengths) * max(lengths, default=0) > 10 * sum(lengths) + 10**6
    return cells if is_mostly_padding else cells.astype(dtype.kind)
