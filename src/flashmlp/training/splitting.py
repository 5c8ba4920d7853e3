"""Stratified splits of rows."""

import math

import numpy as np

from flashmlp.array_types import Array


def shuffle_stratified(rng: np.random.Generator, row_count: int, strata: Array | None) -> Array:
    """Return a random permutation of `range(row_count)`, stably sorted by `strata` unless it is None."""
    order = rng.permutation(row_count)
    return order if strata is None else order[np.argsort(strata[order], kind="stable")]


def split_validation(
    rng: np.random.Generator, row_count: int, validation_fraction: float, classes: Array | None
) -> tuple[Array, Array]:
    """Return training and validation indices, stratified by `classes`. Every class keeps a training row."""
    eligible_indices = shuffle_stratified(rng, row_count, classes)
    if classes is not None:
        eligible_indices = np.delete(eligible_indices, np.unique(classes[eligible_indices], return_index=True)[1])
    count = min(math.ceil(validation_fraction * row_count), len(eligible_indices), row_count - 1)
    positions = ((np.arange(count) + 0.5) * len(eligible_indices) / max(count, 1)).astype(int)
    is_validation = np.zeros(row_count, bool)
    is_validation[eligible_indices[positions]] = True
    return np.flatnonzero(~is_validation).astype(np.int32), np.flatnonzero(is_validation)
