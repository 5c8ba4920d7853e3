"""The order of the rows in each epoch, which is the same on every back end."""

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.cpu.runtime.shuffling import shuffle_in_place


def shuffle_indices(row_indices: Array, seed: int, first_epoch: int, epoch_count: int) -> Array:
    """Return an int32 permutation of `row_indices` for each epoch. It depends only on `seed` and the epoch's index."""

    order = np.empty((epoch_count, len(row_indices)), np.int32)
    order[:] = row_indices
    shuffle_in_place(order, seed, first_epoch)
    return order
