"""Losses, one class each. `z` is a row of the output layer's logits, and `y` the row of targets."""

from flashmlp.formulas.losses.base import LOSSES, PREDICTION, Loss, TargetScaling
from flashmlp.formulas.losses.classification import SigmoidCrossEntropy, SoftmaxCrossEntropy
from flashmlp.formulas.losses.custom import CustomBinaryLoss, CustomLoss
from flashmlp.formulas.losses.distributions import GaussianNll, MixtureNll, split_columns
from flashmlp.formulas.losses.factory import LossLike, output
from flashmlp.formulas.losses.regression import QuantileLoss, SquaredError

__all__ = [
    "LOSSES",
    "PREDICTION",
    "CustomBinaryLoss",
    "CustomLoss",
    "GaussianNll",
    "Loss",
    "LossLike",
    "MixtureNll",
    "QuantileLoss",
    "SigmoidCrossEntropy",
    "SoftmaxCrossEntropy",
    "SquaredError",
    "TargetScaling",
    "output",
    "split_columns",
]
