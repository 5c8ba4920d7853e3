"""What carries over from one fit of an MLP to the next: the optimizer, the random stream, the split and the plateau."""

import math
import pickle
import zlib
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError
from flashmlp.training.epochs import RowOrder, create_row_order
from flashmlp.training.optimizer import Optimizer
from flashmlp.training.splitting import split_validation

type Split = tuple[Array, Array]  # Training and validation indices.


def create_generators(seed: Any, matches_sklearn: bool) -> tuple[np.random.RandomState | None, np.random.Generator]:
    """Return scikit-learn's random stream if `matches_sklearn`, and a faster generator that does not advance it."""
    if isinstance(seed, Integral) and 0 <= int(seed) < 2**32:
        return check_random_state(seed) if matches_sklearn else None, np.random.default_rng(int(seed))
    random_state = check_random_state(seed)
    if not matches_sklearn:
        return None, np.random.default_rng(random_state.randint(2**32, dtype=np.int64))
    return random_state, np.random.default_rng(zlib.crc32(pickle.dumps(random_state.get_state(legacy=False))))


@dataclass
class WarmStartState:
    optimizer: Optimizer
    random_state: np.random.RandomState | None  # scikit-learn's stream, if the fit reproduces it.
    monitored_metric: object = None  # What the next two refer to.
    best_value: float = math.inf
    no_improvement_count: int = 0
    rate_reduction_count: int = 0  # Of learning_rate="adaptive".
    # What was drawn from `random_state` cannot be drawn again, so it is cached.
    split_key: object = None
    split: Split | None = None
    row_order: Any = None
    has_positional_classes: bool = False  # Whether `partial_fit` was called as (X, y, classes).

    def split_rows(self, row_count: int, validation_fraction: float | None, classes: Array | None) -> Split:
        """The split depends only on its arguments, so a warm start never validates on rows that it trained on."""
        if self.split and self.split_key == (row_count, validation_fraction):
            return self.split
        if validation_fraction is None:
            split = np.arange(row_count, dtype=np.int32), np.empty(0, np.int32)
        else:
            split = self._split_validation(row_count, validation_fraction, classes)
        if self.random_state:
            self.split_key, self.split, self.row_order = (row_count, validation_fraction), split, split[0]
        return split

    def _split_validation(self, row_count: int, fraction: float, classes: Array | None) -> Split:
        from sklearn.model_selection import train_test_split

        split = split_validation(np.random.default_rng(self.optimizer.seed), row_count, fraction, classes)
        if len(split[1]) < 2:
            raise FlashMLPError("The validation set is too small: raise validation_fraction, or give more rows.")
        # scikit-learn's own split, except where it would not stratify, would raise, or would lose a class.
        if self.random_state and (classes is None or classes.max() < 2):
            with suppress(ValueError):
                training_indices, validation_indices = train_test_split(
                    np.arange(row_count, dtype=np.int32),
                    test_size=fraction,
                    random_state=self.random_state,
                    stratify=classes,
                )
                if classes is None or np.ptp(classes[training_indices]) == np.ptp(classes):
                    split = training_indices, validation_indices
        return split

    def create_row_order(self, training_indices: Array, shuffle: bool) -> RowOrder:
        if self.random_state and shuffle:
            return self._shuffle_as_sklearn
        return create_row_order(self.optimizer, training_indices, shuffle)

    def _shuffle_as_sklearn(self, epoch_count: int) -> Array:
        assert self.random_state and epoch_count == 1
        row_order: Array = self.row_order.copy()
        self.random_state.shuffle(row_order)
        self.row_order = row_order
        return row_order[None]

    def update_plateau(self, value: float, tolerance: float, metric: object) -> int:
        """Return the number of consecutive epochs whose `value` was above the best one minus `tolerance`."""
        if metric != self.monitored_metric:
            self.monitored_metric, self.best_value, self.no_improvement_count = metric, math.inf, 0
        self.no_improvement_count = 0 if value <= self.best_value - tolerance else self.no_improvement_count + 1
        self.best_value = min(self.best_value, value)
        return self.no_improvement_count

    def reduce_rate(self, value: float) -> None:
        """Improvement is measured from `value` onwards, so that one lucky epoch cannot cause repeated reductions."""
        self.rate_reduction_count, self.best_value, self.no_improvement_count = self.rate_reduction_count + 1, value, 0
