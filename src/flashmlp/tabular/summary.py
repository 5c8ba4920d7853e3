"""Summarize a finished fit."""

import numpy as np

from flashmlp.array_types import Array
from flashmlp.ensembles.folds import Folds
from flashmlp.inference.summaries import compute_background_row, compute_sketch
from flashmlp.inference.tabular_model import LossCurves, TrainingSummary
from flashmlp.tables import Schema
from flashmlp.tabular.targets import TrainingTargets
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.records import OutOfCoreDataset


def summarize_training(
    schema: Schema,
    targets: TrainingTargets,
    dataset: Dataset,
    out_of_core: OutOfCoreDataset | None,
    folds: Folds,
    oof_predictions: Array,
    loss_curves: list[LossCurves],
    leaks: dict[str, str],
) -> TrainingSummary:
    task, loss = targets.task, targets.loss
    baseline = task.compute_baseline(targets.y, dataset.sample_weight, loss)
    y, sample_weight = targets.y[folds.scored_indices], dataset.take_weights(folds.scored_indices)
    return TrainingSummary(
        row_count=(out_of_core or dataset).row_count,
        skipped=(out_of_core or targets).skipped_row_count,
        baseline_prediction=baseline.tolist(),
        scores=task.compute_scores(y, task.expand_outputs(oof_predictions), loss, sample_weight),
        guessing=task.compute_scores(y, np.broadcast_to(baseline, (len(y), len(baseline))), loss, sample_weight),
        loss_curves=loss_curves,
        leaks=leaks,
        background_row=compute_background_row(schema, dataset.x),
        sketch=compute_sketch(dataset.x),
    )
