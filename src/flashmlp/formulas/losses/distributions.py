"""Negative log-likelihoods of distributions whose parameters the network predicts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from flashmlp.array_types import Array
from flashmlp.errors import MAX_FORMULA_NODE_COUNT, check_integer, check_limit
from flashmlp.formulas.losses.base import PREDICTION, Loss, ScalarFactory, register_loss
from flashmlp.symbolic import Value, create_leaf, log, log_softmax, log_sum_exp, row_sum, softmax, softplus

MIN_STD = 1e-4


def split_columns(row: Value, widths: Sequence[int]) -> list[Value]:
    """Split a leaf that reads a buffer's row into consecutive column ranges."""
    return [
        create_leaf(row.payload.slice_columns(sum(widths[:index]), width), width) for index, width in enumerate(widths)
    ]


def _compute_std(z: Value) -> Value:
    return softplus(z) + MIN_STD


def _compute_gaussian_nll(mean: Value, std: Value, y: Value) -> Value:
    return 0.5 * ((y - mean) / std) ** 2 + log(std) + 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True)
class DistributionLoss(Loss):
    def compute_prediction_losses(self, predictions: Array, y: Array, scale: tuple[float, ...]) -> Array:
        # An ensemble blends only the means.
        squared_errors: Array = (predictions / scale - y / scale) ** 2
        return squared_errors


@register_loss
@dataclass(frozen=True)
class GaussianNll(DistributionLoss):
    """The logits are each target's mean, then each target's unconstrained standard deviation."""

    name = "gaussian"
    distribution_parameters = ("mean", "std")

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        outputs = self.compute_outputs(z)
        return _compute_gaussian_nll(outputs["mean"][0], outputs["std"][0], y)

    def compute_outputs(self, z: Value) -> dict[str, list[Value]]:
        mean, std_logits = split_columns(z, [z.width // 2] * 2)
        return {PREDICTION: [mean], "mean": [mean], "std": [_compute_std(std_logits)]}

    def count_logits(self, output_count: int) -> int:
        return 2 * output_count


@register_loss
@dataclass(frozen=True)
class MixtureNll(DistributionLoss):
    """The logits are the components' weights, then their means and their standard deviations for each target."""

    name = "mixture"
    distribution_parameters = ("mean", "std", "weights")
    components: int = 3

    def __post_init__(self) -> None:
        object.__setattr__(self, "components", check_integer("components", self.components))

    def compute(self, z: Value, y: Value, as_scalar: ScalarFactory) -> Value:
        outputs = self.compute_outputs(z)
        log_joint = log_softmax(split_columns(z, [self.components])[0])
        for mean, std, target in zip(outputs["mean"], outputs["std"], split_columns(y, [1] * y.width), strict=True):
            log_joint = log_joint - _compute_gaussian_nll(mean, std, target)
        return -log_sum_exp(log_joint)

    def compute_outputs(self, z: Value) -> dict[str, list[Value]]:
        weight_logits, *blocks = split_columns(z, [self.components] * (z.width // self.components))
        weights, means = softmax(weight_logits), blocks[: len(blocks) // 2]
        return {
            PREDICTION: [row_sum(weights * mean) for mean in means],
            "weights": [weights],
            "mean": means,
            "std": [_compute_std(std_logits) for std_logits in blocks[len(means) :]],
        }

    def count_logits(self, output_count: int) -> int:
        check_limit("targets for a mixture", output_count, MAX_FORMULA_NODE_COUNT // 20)
        return self.components * (1 + 2 * output_count)

    def reshape_distribution_parameter(self, name: str, values: Array, output_count: int) -> Array:
        return values if name == "weights" else values.reshape(len(values), output_count, self.components)
