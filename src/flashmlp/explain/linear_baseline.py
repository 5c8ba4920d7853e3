"""Cross-validate a linear model on the same rows, as a baseline for the network."""

import numpy as np

from flashmlp.array_types import Array
from flashmlp.explain.context import ExplanationContext, compute_error_metric
from flashmlp.formulas.losses import SquaredError
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.model.architecture import Architecture
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset
from flashmlp.training.lbfgs import LbfgsSolver
from flashmlp.training.loop import PassiveMonitor, train
from flashmlp.training.objective import ConvergenceCriteria, Objective

FOLD_COUNT, MAX_LEVEL_COUNT = 5, 30
MAX_MULTIPLY_ADD_COUNT = 2e7  # Rows times weights.
L2_PENALTIES = (100, 10, 0.1)  # On the summed loss. Each fit is warm-started from the previous one.


def build_design_matrix(context: ExplanationContext) -> Array:
    """Return the numeric features standardized and clipped, and each category's most frequent levels one-hot."""
    numbers, codes = np.hsplit(context.x.astype(float), [context.model.schema.numeric_feature_count])
    std = numbers.std(axis=0)
    blocks = [((numbers - numbers.mean(axis=0)) / np.where(std > 0, std, 1)).clip(-5, 5)]
    for column in codes.T:
        levels, counts = np.unique(column, return_counts=True)
        blocks.append(column[:, None] == levels[np.argsort(-counts)[:MAX_LEVEL_COUNT]])
    return np.hstack(blocks, dtype=np.float32)


def compute_linear_scores(context: ExplanationContext) -> dict[str, float] | None:
    """Return the cross-validated scores of the best ridge or logistic regression; None if there are too few rows."""
    task = context.model.task
    prediction_width = len(task.output_names)
    context = context.sample_rows(
        max(200, int(MAX_MULTIPLY_ADD_COUNT / context.x.shape[1] / prediction_width)), pass_count=0
    )
    x, y = build_design_matrix(context), context.y_true
    is_learnable = task.is_learnable(y)
    if is_learnable.sum() < 2 * FOLD_COUNT or task.is_constant:
        return None
    targets = task.to_training_targets(y)
    loss, center, scale = task.select_loss(SquaredError()).fit_target_scaling(targets)
    dataset = Dataset(x, (targets - center) / scale)
    network = FittedNetwork.create_zeros(Architecture.build(x.shape[1], [], loss, task.output_count), np.float32)
    criteria = ConvergenceCriteria(40 if x.shape[1] * prediction_width < 50_000 else 10)
    # One logit for two classes has the optimum of two logits at half the penalty.
    penalty_scale = task.output_count / prediction_width / len(y)
    fold_indices = np.random.default_rng(0).permutation(len(y)) % FOLD_COUNT
    oof_predictions = np.empty((len(L2_PENALTIES), len(y), prediction_width))
    for fold_index in range(FOLD_COUNT):
        is_validation = fold_indices == fold_index
        training_dataset = dataset.take(np.flatnonzero(is_learnable & ~is_validation))
        network.parameters.flat[:] = 0
        for penalty, predictions in zip(L2_PENALTIES, oof_predictions, strict=True):
            objective = Objective(network, OptimizerConfig(l2=penalty * penalty_scale), training_dataset, 1)
            train(LbfgsSolver(objective, criteria), PassiveMonitor())
            predictions[is_validation] = task.expand_outputs(network.predict(x[is_validation]) * scale + center)
    return min(
        (context.model.compute_scores(y, predictions) for predictions in oof_predictions), key=compute_error_metric
    )
