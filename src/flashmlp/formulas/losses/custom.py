"""Losses that a user defines as a function of one element."""

from dataclasses import dataclass, field
from typing import Any

from flashmlp.formulas.losses.base import Loss, ScalarFactory
from flashmlp.formulas.losses.classification import BinaryLoss
from flashmlp.public import get_public_object
from flashmlp.symbolic import Formula, Value, create_leaf, to_value
from flashmlp.symbolic.formula import check_formula_size


@dataclass(frozen=True)
class CustomLoss(Loss):
    """expression(z * scale + center, y * scale + center), with an identity link."""

    name = "custom"
    is_scale_invariant = False
    expression: Formula = field(repr=False)
    center: float = field(default=0.0, repr=False)
    scale: float = field(default=1.0, repr=False)

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        if not self._is_rescaled:
            return self.expression(z, y)
        center, scale = as_scalar(self.center), as_scalar(self.scale)
        return self.expression(z * scale + center, y * scale + center)

    @property
    def _is_rescaled(self) -> bool:
        return (self.center, self.scale) != (0, 1)

    @property
    def settings(self) -> dict[str, float]:
        return {}

    @property
    def formula(self) -> Formula:
        if not self._is_rescaled:
            return self.expression
        return Formula.from_values([self.compute(create_leaf(0), create_leaf(1), to_value)], range(2))

    def rescale(self, center: float, scale: float) -> Loss:
        rescaled = CustomLoss(self.expression, center, scale)
        check_formula_size(rescaled.formula.nodes)  # A model file holds this form, and must load again.
        return rescaled

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_rescaled:  # Never an estimator's argument: only sent to a cluster's workers.
            return CustomLoss, (self.expression, self.center, self.scale)
        return get_public_object("output"), (self.expression,)


@dataclass(frozen=True)
class CustomBinaryLoss(BinaryLoss):
    """expression(z, y) on logits, whose sigmoid is the prediction."""

    name = "custom_sigmoid"
    expression: Formula = field(repr=False)

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        return self.expression(z, y)

    @property
    def settings(self) -> dict[str, float]:
        return {}

    @property
    def formula(self) -> Formula:
        return self.expression

    def __reduce__(self) -> tuple[Any, ...]:
        return CustomBinaryLoss, (self.expression,)
