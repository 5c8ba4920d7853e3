"""Combine the finalists' members into one ensemble, weighted by their out-of-fold predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.ensembles.calibration import apply_calibration, fit_calibration
from flashmlp.ensembles.evaluation import LossEvaluator, select_blend_weights
from flashmlp.ensembles.folds import Folds
from flashmlp.ensembles.search import CandidateFolds
from flashmlp.formulas.losses.links import IDENTITY
from flashmlp.inference.fitted_ensemble import Ensemble
from flashmlp.inference.tabular_model import LossCurves
from flashmlp.model.architecture import OUTPUT_LAYER, Architecture
from flashmlp.model.layers import Dense


class Blend(NamedTuple):
    ensemble: Ensemble  # Member i is from fold i % fold_count.
    predictions: Array  # Out of fold, for the scored rows.
    loss_curves: list[LossCurves]


def blend_candidates(finalists: Sequence[CandidateFolds], folds: Folds, evaluator: LossEvaluator) -> Blend:
    """`evaluator` is for `folds.scored_indices`."""
    validation_indices = np.concatenate(folds.validation_indices)
    positions = np.zeros(validation_indices.max() + 1, int)
    positions[validation_indices] = np.arange(len(validation_indices))
    predictions = [
        _scale_temperature(entry, entry.concatenate_predictions()[positions[folds.scored_indices]], evaluator)
        for entry in finalists
    ]
    weights = _select_weights(finalists, predictions, evaluator)
    members, factors, offsets = [], [], []
    for weight, entry in zip(weights, finalists, strict=True):
        candidate, member_weight = entry.candidate, weight / len(entry.members)
        for member in entry.members if weight else ():
            members.append(member)
            factors.append(member_weight * np.broadcast_to(candidate.scale, candidate.architecture.output_count))
            offsets.append(member_weight * np.broadcast_to(candidate.center, candidate.architecture.output_count))
    return Blend(
        Ensemble(tuple(member.network for member in members), np.array(factors), np.sum(offsets, axis=0)),
        np.average(predictions, axis=0, weights=weights),
        [member.loss_curves for member in members],
    )


def _select_weights(
    finalists: Sequence[CandidateFolds], predictions: Sequence[Array], evaluator: LossEvaluator
) -> Array:
    weights = select_blend_weights(evaluator, predictions, len(finalists))
    # Only a linear model extrapolates, so it is kept alone if the blend's gain over it is within sampling noise.
    tolerance = min(10 / len(evaluator.y), 0.02)
    for index, entry in enumerate(finalists):
        if _is_linear(entry.candidate.architecture):
            blend_loss = evaluator.compute_loss(np.average(predictions, axis=0, weights=weights))
            if evaluator.compute_loss(predictions[index]) <= blend_loss * (1 + tolerance):
                weights = np.eye(len(finalists))[index]
    return weights


def _is_linear(architecture: Architecture) -> bool:
    return sum(isinstance(layer, Dense) for layer in architecture.layers) == 1 and architecture.loss.link is IDENTITY


def _scale_temperature(entry: CandidateFolds, predictions: Array, evaluator: LossEvaluator) -> Array:
    """Rescale the members' logits in place, so that an overconfident candidate does not dominate the blend."""
    inverse_temperature, _ = fit_calibration(evaluator, predictions)
    for member in entry.members:
        for name in "weight", "bias":
            member.network.parameters[f"{OUTPUT_LAYER}.{name}"][...] *= inverse_temperature
    return apply_calibration(evaluator.loss, predictions, inverse_temperature)
