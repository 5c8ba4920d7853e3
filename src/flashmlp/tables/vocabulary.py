"""Order the levels of a category, and match cells to them."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from flashmlp.array_types import Array
from flashmlp.tables.cells import Column, get_level_name


class Vocabulary:
    """A cell matches the level of the same name, or else the only level with the same canonical form."""

    MISSING, UNSEEN = -1, -2

    def __init__(self, levels: Sequence[str]) -> None:
        self.levels = tuple(levels)

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.levels)} | {"": self.MISSING}

    @cached_property
    def _index_by_canonical_form(self) -> dict[str | float, int]:
        indices: dict[str | float, int] = {}
        for name, index in self._index_by_name.items():
            key = _canonicalize_level(name)
            indices[key] = self.UNSEEN if key in indices else index
        return indices

    def find_indices(self, column: Column) -> Array:
        """Return each row's index in `levels`, or MISSING or UNSEEN."""
        index_by_name = self._index_by_name
        indices = [
            index_by_name[name]
            if name in index_by_name
            else self._index_by_canonical_form.get(_canonicalize_level(name), self.UNSEEN)
            for name in map(get_level_name, column.unique_strings)
        ]
        return column.expand_to_rows(indices, np.int64)


def are_valid_levels(levels: object) -> bool:
    """Whether `levels`, read from a model file, is a tuple of unique, non-empty strings."""
    return (
        type(levels) is tuple
        and all(isinstance(level, str) for level in levels)
        and len(set(levels) - {""}) == len(levels)
    )


def get_natural_sort_key(name: str) -> tuple[int, float, str]:
    """Order numbers by value, and then text by code point."""
    return (0, float(name), name) if re.fullmatch(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?", name) else (1, 0, name)


def _canonicalize_level(name: str) -> str | float:
    """Remove the differences in case and number format that a round trip through another program adds."""
    name = unicodedata.normalize("NFKC", name).casefold()
    if re.fullmatch(r"[-+]?\d{1,15}([.,]\d+)?(e[-+]?\d+)?", name):
        return float(name.replace(",", "."))
    return {"true": 1.0, "false": 0.0}.get(name, name.removesuffix(" 00:00:00"))
