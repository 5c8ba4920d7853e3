"""Track the best validation loss, and the weights that reached it."""

import math
from dataclasses import dataclass

from flashmlp.array_types import Array
from flashmlp.model.parameters import Parameters


@dataclass
class EarlyStopping:
    parameters: Parameters
    best_loss: float = math.inf
    no_improvement_count: int = 0
    best_weights: Array | None = None

    def update(self, loss: float) -> None:
        if loss < self.best_loss:
            self.best_loss, self.no_improvement_count, self.best_weights = loss, 0, self.parameters.flat.copy()
        else:
            self.no_improvement_count += 1

    def restore_best_weights(self) -> None:
        if self.best_weights is not None:
            self.parameters.flat[:] = self.best_weights
        self.best_weights = None
