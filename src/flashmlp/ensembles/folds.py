"""Cross-validation folds, so that every row both trains and validates."""

from dataclasses import dataclass, replace

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError
from flashmlp.inference.sampling import compute_strided_slice
from flashmlp.training.splitting import shuffle_stratified


@dataclass(frozen=True, eq=False)
class Folds:
    training_indices: list[Array]  # One array for each fold.
    validation_indices: list[Array]
    scored_indices: Array  # The rows whose out-of-fold predictions are used for scores and calibration.
    inverse_sampling_rate: float = 1.0  # Rows of the table for each row in memory.

    @property
    def fold_count(self) -> int:
        return len(self.validation_indices)

    def get_fold_indices(self, row_count: int) -> Array:
        """Return, for each row, the fold that validates on it."""
        fold_indices = np.zeros(row_count, int)
        for fold_index, indices in enumerate(self.validation_indices):
            fold_indices[indices] = fold_index
        return fold_indices

    def subsample_validation(self, max_row_count: int) -> Folds:
        """Keep about `max_row_count` validation rows in total. The training rows do not change."""
        stride = compute_strided_slice(sum(map(len, self.validation_indices)), max_row_count)
        validation_indices = [indices[stride] for indices in self.validation_indices]
        is_kept = np.isin(self.scored_indices, np.concatenate(validation_indices), kind="table")
        return replace(self, validation_indices=validation_indices, scored_indices=self.scored_indices[is_kept])


def create_folds(
    rng: np.random.Generator,
    fold_count: int,
    strata: Array,
    groups: Array | None,
    times: Array | None,
    inverse_sampling_rate: float = 1.0,
) -> Folds:
    """Split the rows into periods of `times`, or by whole `groups`, or else stratified by `strata`.

    With `times`, only the last fold is scored, because only its member has seen no later row.
    """
    row_count = len(strata)
    if groups is not None and times is not None:
        raise FlashMLPError("Validation can use groups or time, but not both.")
    if times is not None:
        fold_indices = np.searchsorted(np.sort(times), times) * fold_count // row_count
    elif groups is not None:
        _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
        fold_indices = _assign_round_robin(rng, -group_sizes, fold_count)[group_indices]
    else:
        fold_indices = _assign_round_robin(rng, strata, fold_count)
    nonempty_folds = np.flatnonzero(np.bincount(fold_indices))
    if len(nonempty_folds) < 2:
        unit = "times" if times is not None else "groups" if groups is not None else "rows (n_samples=1)"
        raise FlashMLPError(f"Validation needs at least two different {unit}.")
    training_indices = [np.flatnonzero(fold_indices != fold).astype(np.int32) for fold in nonempty_folds]
    validation_indices = [np.flatnonzero(fold_indices == fold) for fold in nonempty_folds]
    scored_indices = np.arange(row_count) if times is None else validation_indices[-1]
    return Folds(training_indices, validation_indices, scored_indices, inverse_sampling_rate)


def _assign_round_robin(rng: np.random.Generator, strata: Array, fold_count: int) -> Array:
    fold_indices = np.empty(len(strata), int)
    fold_indices[shuffle_stratified(rng, len(strata), strata)] = np.arange(len(strata)) % fold_count
    return fold_indices
