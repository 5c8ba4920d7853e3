"""Fit conformal intervals: model the scale of the out-of-fold errors, then take quantiles of the scaled errors."""

import time

import numpy as np

from flashmlp.array_types import Array
from flashmlp.ensembles.executors import ThreadMemberExecutor
from flashmlp.ensembles.folds import Folds
from flashmlp.formulas.schedules import warmup_cosine
from flashmlp.inference.conformal import (
    Intervals,
    build_residual_model_inputs,
    clip_residual_scales,
    compute_quantile_ranks,
)
from flashmlp.inference.fitted_ensemble import Ensemble
from flashmlp.inference.sampling import compute_strided_slice
from flashmlp.model.architecture import INPUT_LAYER, Architecture
from flashmlp.model.layers import Columns, Concat, Dense, Embedding, Layer, Scale, SmoothClip
from flashmlp.tables import Schema
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.specs import Candidate, MemberSpec
from flashmlp.training.progress import ignore_progress

RESIDUAL_FOLD_COUNT = 3
MIN_ROW_COUNT, MAX_ROW_COUNT, VARIANCE_SAMPLE_ROW_COUNT = 100, 100_000, 1000
MAX_EPOCH_COUNT, MAX_ROW_EPOCHS = 16, 200_000
EXPONENTS = np.linspace(0, 1, 6)
EVALUATED_COVERAGES = np.array([0.8, 0.9, 0.95])


def fit_intervals(
    ensemble: Ensemble,
    oof_predictions: Array,
    schema: Schema,
    dataset: Dataset,
    folds: Folds,
    thread_count: int,
    seed: int,
    deadline: float,
) -> Intervals:
    """`oof_predictions` are for `folds.scored_indices`. Once `deadline` has passed, the widths are constant."""
    stride = compute_strided_slice(len(folds.scored_indices), MAX_ROW_COUNT)
    indices, predictions = folds.scored_indices[stride], oof_predictions[stride]
    errors, fold_indices = np.abs(dataset.y[indices] - predictions), folds.get_fold_indices(dataset.row_count)[indices]
    center, scale = predictions.mean(axis=0), _replace_zeros(predictions.std(axis=0))
    has_enough_rows = len(indices) >= MIN_ROW_COUNT

    model, residual_scales, exponent = None, np.ones_like(errors), np.zeros(len(center))
    if has_enough_rows and time.monotonic() < deadline:
        residual_dataset = Dataset(
            build_residual_model_inputs(dataset.x[indices], (predictions - center) / scale),
            clip_residual_scales(errors / _replace_zeros(errors.mean(axis=0))).astype(np.float32),
        )
        model, residual_scales = _cross_fit_scales(schema, residual_dataset, fold_indices, thread_count, seed, deadline)
        exponent = np.array([_select_exponent(*columns) for columns in zip(errors.T, residual_scales.T, strict=True)])
    errors = errors / residual_scales**exponent

    if has_enough_rows and folds.fold_count > 2 and np.ptp(fold_indices):
        sample = compute_strided_slice(len(indices), VARIANCE_SAMPLE_ROW_COUNT)
        blends = compute_fold_blends(ensemble, folds.fold_count, dataset.x[indices[sample]], thread_count)
        errors *= _estimate_error_ratio(blends / residual_scales[sample] ** exponent, fold_indices[sample], errors)

    levels = (compute_quantile_ranks(len(indices)) - 1) / max(len(indices) - 1, 1)
    return Intervals(
        residual_scale_model=model if exponent.any() else None,
        prediction_center=center,
        prediction_scale=scale,
        exponent=exponent,
        is_non_negative=(dataset.y.min(axis=0) >= 0).astype(float),
        quantiles=np.quantile(errors, levels, axis=0),
        calibration_row_count=len(indices),
    )


def compute_fold_blends(ensemble: Ensemble, fold_count: int, x: Array, thread_count: int = 1) -> Array:
    """Return the blend of each fold's members, with shape (folds, rows, outputs)."""
    fold_ensembles = (
        Ensemble(ensemble.members[fold::fold_count], fold_count * ensemble.factors[fold::fold_count], ensemble.offset)
        for fold in range(fold_count)
    )
    return np.stack([fold_ensemble.compute_blend(x, thread_count) for fold_ensemble in fold_ensembles])


def _replace_zeros(divisors: Array) -> Array:
    return np.where(divisors > 0, divisors, 1)


def _estimate_error_ratio(fold_blends: Array, fold_indices: Array, errors: Array) -> Array:
    """Return the error of the whole ensemble over that of one fold, which is what `errors` measure.

    Averaging the folds subtracts their variance from the squared error. The variance is estimated from the folds
    that trained on a row. They agree more there than on a new row, so the estimate is conservative.
    """
    fold_count = len(fold_blends)
    training_folds = (fold_indices + np.arange(1, fold_count)[:, None]) % fold_count
    in_fold_blends = fold_blends[training_folds, np.arange(len(fold_indices))]
    deviation = np.quantile(np.abs(in_fold_blends - in_fold_blends.mean(axis=0)), 0.9, axis=(0, 1))
    relative_variance = (deviation / _replace_zeros(np.quantile(errors, 0.9, axis=0))) ** 2
    removed_fraction = relative_variance * (fold_count - 1) ** 2 / (fold_count * (fold_count - 2))
    ratio: Array = np.sqrt(np.maximum(1 - removed_fraction, 1 / fold_count))
    return ratio


def _cross_fit_scales(
    schema: Schema, dataset: Dataset, fold_indices: Array, thread_count: int, seed: int, deadline: float
) -> tuple[Ensemble, Array]:
    """Return networks that predict the residual scale, and each row's scale from the one that did not train on it."""
    row_count, output_count = dataset.y.shape
    # Whole folds are merged, so that groups stay together, unless there is only one.
    if np.ptp(fold_indices):
        fold_indices = fold_indices % RESIDUAL_FOLD_COUNT
    else:
        fold_indices = np.arange(row_count) * RESIDUAL_FOLD_COUNT // row_count
    candidate = _create_residual_candidate(schema, dataset)
    specs = [
        MemberSpec(
            candidate,
            np.flatnonzero(fold_indices != fold).astype(np.int32),
            np.flatnonzero(fold_indices == fold),
            seed + fold,
        )
        for fold in np.unique(fold_indices).tolist()
    ]
    executor = ThreadMemberExecutor(dataset, thread_count)
    results = executor.train_members(specs, deadline - time.monotonic(), ignore_progress)
    residual_scales = np.empty(dataset.y.shape)
    for spec, result in zip(specs, results, strict=True):
        residual_scales[spec.validation_indices] = result.predictions
    factors = np.full((len(specs), output_count), 1 / len(specs))
    model = Ensemble(tuple(result.network for result in results), factors, np.zeros(output_count))
    return model, clip_residual_scales(residual_scales)


def _create_residual_candidate(schema: Schema, dataset: Dataset) -> Candidate:
    input_count = dataset.x.shape[1]
    numeric_count = input_count - len(schema.level_counts)
    layers: list[Layer] = [Columns(0, numeric_count), SmoothClip(name="numbers")]
    if schema.level_counts:
        layers += [
            Columns(numeric_count, input_count, inputs=INPUT_LAYER),
            Embedding(schema.level_counts, 2, name="codes"),
            Concat(inputs=["numbers", "codes"]),
        ]
    layers += [Scale(), Dense(32, "silu"), Dense(32, "silu")]
    # The Poisson loss learns a mean on a log scale, whatever the distribution of the errors.
    architecture = Architecture.build(input_count, layers, "poisson", dataset.y.shape[1])
    config = OptimizerConfig("adam", 0.04, 64, beta_1=0.9, beta_2=0.95, schedule=warmup_cosine, use_fan_in_rates=True)
    return Candidate(
        architecture, config, min(MAX_EPOCH_COUNT, MAX_ROW_EPOCHS / dataset.row_count), precision="float32"
    )


def _select_exponent(errors: Array, residual_scales: Array) -> float:
    """Minimize the width plus the interval score's penalty for misses."""

    def compute_cost(exponent: float) -> float:
        quantiles = np.quantile(errors / residual_scales**exponent, EVALUATED_COVERAGES)
        half_widths = quantiles * residual_scales[:, None] ** exponent
        miss_penalties = np.maximum(errors[:, None] - half_widths, 0) / (1 - EVALUATED_COVERAGES)
        # Varying widths must gain more than sampling noise would, which is larger on fewer rows.
        return float((2 * half_widths + miss_penalties).mean()) * (1 + 5 * exponent / len(errors))

    return float(min(EXPONENTS, key=compute_cost))
