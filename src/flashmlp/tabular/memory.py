"""The memory budget of a fit, and what fits in it."""

import re

from flashmlp.errors import FlashMLPError
from flashmlp.resources import get_available_memory

DEFAULT_MEMORY_FRACTION = 0.6
# The measured peak of a fit in memory.
BASE_BYTES, BYTES_PER_CELL, BYTES_PER_ROW = 450_000_000, 24, 250
STREAMING_PEAK_BYTES = 600_000_000  # The libraries, and one block of the file.


def resolve_memory_budget(memory: object) -> int:
    """Return the option `memory` in bytes."""
    if memory is None:
        return int(DEFAULT_MEMORY_FRACTION * get_available_memory())
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([kmgt]?)(i?)b?", str(memory).strip().lower())
    if not match or not float(match[1]):
        raise FlashMLPError(f"memory must be a size such as 1GB or 800MB, or a number of bytes, not {memory!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def estimate_peak_bytes(row_count: int, column_count: int) -> int:
    return BASE_BYTES + row_count * (BYTES_PER_ROW + BYTES_PER_CELL * column_count)


def compute_sample_row_count(memory_bytes: int, column_count: int) -> int:
    """Return the size of the sample that stays in memory when a table is streamed or distributed."""
    return min(max(2_000, max(memory_bytes // 300, 200_000) // column_count), 200_000)
