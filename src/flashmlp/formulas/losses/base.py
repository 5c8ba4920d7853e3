"""The interface of a loss. The defaults suit a regression on any real number."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.formulas.losses.links import IDENTITY, Link
from flashmlp.public import get_public_object
from flashmlp.symbolic import Formula, Value, create_leaf, to_value
from flashmlp.symbolic.array_primitives import NUMPY_PRIMITIVES

PREDICTION = "prediction"

# Wraps a setting's value. Plans pass it at run time, so that changing a setting compiles no kernel.
type ScalarFactory = Callable[[float], Value]


class TargetScaling(NamedTuple):
    """A network is trained on (y - center) / scale, with `loss`."""

    loss: Loss
    center: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)


@dataclass(frozen=True)
class Loss(ABC):
    """A loss with its link. A subclass's fields are the settings that `flashmlp.output` accepts."""

    name: ClassVar[str]  # Model files store it, so a released name never changes.
    link: ClassVar[Link] = IDENTITY
    predicts_probabilities: ClassVar[bool] = False
    predicts_labels: ClassVar[bool] = False  # Whether `Network` is a classifier under this loss.
    takes_class_indices: ClassVar[bool] = False  # Whether `y` is stored as one column, and one-hot in `compute`.
    is_scale_invariant: ClassVar[bool] = True  # Whether scaling the targets only scales the minimizer.
    distribution_parameters: ClassVar[tuple[str, ...]] = ()  # The keys of `compute_outputs` besides PREDICTION.

    @abstractmethod
    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        """Return the loss of each target."""

    def compute_outputs(self, z: Value) -> dict[str, list[Value]]:
        """Return the column blocks of the prediction, and of each of `distribution_parameters`."""
        return {PREDICTION: [self.link.inverse(z)]}

    def count_logits(self, output_count: int) -> int:
        return output_count

    def reshape_distribution_parameter(self, name: str, values: Array, output_count: int) -> Array:
        return values

    @property
    def settings(self) -> dict[str, float]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def formula(self) -> Formula | None:
        """The expression of a user-defined loss."""
        return None

    @property
    def expects_standardized_targets(self) -> bool:
        """Whether the logits are in the targets' units, so that targets far from 0 and 1 slow the training."""
        return self.link is IDENTITY

    def clip_targets(self, y: Array) -> Array:
        """Return the nearest targets at which the loss is bounded below."""
        return y

    def compute_entropy(self, probabilities: Array) -> float | None:
        """Return the mean loss of predicting the targets' frequencies `probabilities`; None if it has no formula."""
        return None

    def compute_baseline_logits(self, y: Array) -> Array | None:
        """Return the constant logits that minimize the loss on `y`; None if `compute_baseline` does not give them."""
        if self.formula or self.predicts_probabilities or self.count_logits(y.shape[1]) != y.shape[1]:
            return None
        return self.link.apply(self.compute_baseline(y, None))

    def check_targets(self, y: Array) -> None:  # noqa: B027
        """Raise FlashMLPError if the finite targets `y` are outside the loss's domain."""

    def compute_baseline(self, y: Array, sample_weight: Array | None) -> Array:
        """Return the constant prediction for each target that a model has to beat."""
        mean: Array = np.average(y, axis=0, weights=sample_weight)
        return mean

    def compute_row_metrics(self, y: Array, predictions: Array) -> dict[str, Array]:
        """Return the metrics that are reported before the task's own, for each row and target."""
        return {}

    def fit_target_scaling(self, y: Array) -> TargetScaling:
        """Standardize each column of `y`, or all columns together if the loss is not scale invariant."""
        y = y.astype(float).reshape(-1, y.shape[1] if self.is_scale_invariant else 1)
        center = y.mean(axis=0).tolist()
        scale = np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1).tolist()
        return TargetScaling(self.rescale(center[0], scale[0]), tuple(center), tuple(scale))

    def rescale(self, center: float, scale: float) -> Loss:
        """Return the loss on (y - center) / scale that has the same minimizer as this one on y."""
        return self

    def compute_prediction_losses(self, predictions: Array, y: Array, scale: tuple[float, ...]) -> Array:
        """Return the loss of blended `predictions`, for each row and target. `scale` is from `fit_target_scaling`."""
        units = scale if self.is_scale_invariant else (1.0,)
        logits = self.link.apply(predictions / units)
        losses: Array = _build_loss_formula(self).evaluate(NUMPY_PRIMITIVES, [logits, y / units])[0]
        return losses

    def calibrate(self, blend: Value, inverse_temperature: float, uniform_smoothing: float) -> Value:
        """Return the last step of an ensemble's prediction."""
        return blend

    def compute_low_precision_threshold(self, y: Array) -> float:
        """Return the training loss below which 16-bit matmuls are harmful; infinity if it always is."""
        return math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle names only public objects.
        return partial(get_public_object("output"), **self.settings), (self.name,)


LOSSES: dict[str, type[Loss]] = {}


def register_loss[LossT: Loss](loss_class: type[LossT]) -> type[LossT]:
    """Make the loss available by its name."""
    LOSSES[loss_class.name] = loss_class
    return loss_class


@lru_cache(maxsize=16)
def _build_loss_formula(loss: Loss) -> Formula:
    return Formula.from_values([loss.compute(create_leaf("z"), create_leaf("y"), to_value)], ["z", "y"])
