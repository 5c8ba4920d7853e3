"""Deterministic subsampling."""


def compute_strided_slice(row_count: int, max_row_count: int) -> slice:
    """Return a slice that selects at most `max_row_count` evenly spaced rows out of `row_count`."""
    return slice(None, None, -(-row_count // max_row_count))
