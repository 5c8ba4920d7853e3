import pytest

from flashmlp import FlashMLPError
from flashmlp.tabular.memory import resolve_memory_budget


def test_memory_budget_accepts_units_and_rejects_invalid_sizes():
    sizes = [resolve_memory_budget(size) for size in ("1GB", "1.5 g", "512MiB", 12345, 2e9)]
    assert sizes == [10**9, 15 * 10**8, 2**29, 12345, 2 * 10**9]
    for invalid_size in "lots", "-1GB", 0, True, "":
        with pytest.raises(FlashMLPError, match="such as 1GB"):
            resolve_memory_budget(invalid_size)
