"""The stored form of an optimizer, for pickles and checkpoints."""

from collections.abc import Mapping
from typing import Any

from flashmlp.inference.model_file.container import ArrayDict
from flashmlp.inference.model_file.keys import OPTIMIZER_KEYS, decode_fields, encode_fields
from flashmlp.training.optimizer import Optimizer


def encode_optimizer(optimizer: Optimizer, arrays: ArrayDict) -> dict[str, Any]:
    """Add views of the slots to `arrays`, by position and parameter name, and return the counters."""
    for index, slot in enumerate(optimizer.slots.values()):
        arrays.update({f"slots/{index}/{name}": values for name, values in slot.items()})
    return encode_fields(optimizer, OPTIMIZER_KEYS) | {"has_slots": bool(optimizer.slots)}


def restore_optimizer(optimizer: Optimizer, stored: Mapping[str, Any], arrays: ArrayDict) -> None:
    fields = decode_fields(stored, OPTIMIZER_KEYS)
    if stored["has_slots"]:
        optimizer.allocate_slots(fields["slot_rule"])
    for index, slot in enumerate(optimizer.slots.values()):
        slot.assign({name: arrays[f"slots/{index}/{name}"] for name in slot})
    vars(optimizer).update(fields)
