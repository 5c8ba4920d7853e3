"""The steps of a tabular fit, in order. The estimators and the command line both call `fit_table`."""

from typing import Any, NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.ensembles.blending import blend_candidates
from flashmlp.ensembles.calibration import calibrate_ensemble
from flashmlp.ensembles.folds import create_folds
from flashmlp.ensembles.intervals import fit_intervals
from flashmlp.ensembles.search import search_candidates
from flashmlp.inference.tabular_model import TabularModel
from flashmlp.tabular.columns import FitColumns, PreprocessingOptions
from flashmlp.tabular.config import FitContext, TabularConfig
from flashmlp.tabular.data_checks import check_for_leaks
from flashmlp.tabular.execution import begin_checkpoint, create_executor, limit_validation_rows
from flashmlp.tabular.inputs import infer_input_schema, select_inputs
from flashmlp.tabular.out_of_core import open_out_of_core_dataset
from flashmlp.tabular.presets import create_search_space
from flashmlp.tabular.sources import read_source
from flashmlp.tabular.summary import summarize_training
from flashmlp.tabular.targets import read_targets
from flashmlp.training.dataset import Dataset


class TabularFit(NamedTuple):
    model: TabularModel
    classes: Array | None  # In the dtype and order that scikit-learn gives them.
    options: PreprocessingOptions  # With the column names resolved.


def fit_table(
    X: Any, columns: FitColumns, options: PreprocessingOptions, config: TabularConfig, context: FitContext
) -> TabularFit:
    # 1. Read all rows, or a uniform sample of a table that is too large for memory or is on a cluster.
    source = read_source(X, columns, options, context)
    options = source.options

    # 2. Infer the task and the schema.
    targets = read_targets(source, config.regression_loss)
    inputs, ignore_reasons = select_inputs(source, targets)
    schema = infer_input_schema(source, inputs, ignore_reasons)
    leaks = check_for_leaks(schema, inputs, targets)

    # 3. Encode.
    dataset = Dataset(schema.encode(inputs), targets.training_y, targets.sample_weight)

    # 4. Choose the candidates, and split the rows into folds.
    sampling_ratio = source.row_count / len(source.table)
    space = create_search_space(config, schema, targets, round(dataset.row_count * sampling_ratio))
    rng = np.random.default_rng(context.seed)
    folds = create_folds(rng, space.fold_count, dataset.y[:, 0], targets.groups, targets.times, sampling_ratio)

    # 5. Train.
    out_of_core_context = open_out_of_core_dataset(source, schema, targets, folds)
    del source, inputs  # Training needs their memory.
    with out_of_core_context as out_of_core:
        begin_checkpoint(context, schema, targets.task, dataset, out_of_core, space, folds)
        folds = limit_validation_rows(folds, targets.task.output_count, context.deadline)
        executor = create_executor(dataset, out_of_core, config.device, context)
        finalists = search_candidates(
            space, dataset, folds, executor, context.seed, context.deadline, context.report_progress
        )

    # 6. Blend.
    evaluator = space.create_evaluator(dataset, folds.scored_indices)
    blend = blend_candidates(finalists, folds, evaluator)

    # 7. Calibrate the probabilities, or the intervals.
    ensemble, oof_predictions = calibrate_ensemble(blend.ensemble, blend.predictions, evaluator)
    intervals = None
    if not targets.task.predicts_probabilities:
        intervals = fit_intervals(
            ensemble, oof_predictions, schema, dataset, folds, context.thread_count, context.seed, context.deadline
        )

    # 8. Summarize.
    summary = summarize_training(
        schema, targets, dataset, out_of_core, folds, oof_predictions, blend.loss_curves, leaks
    )
    return TabularFit(
        TabularModel(schema, targets.task, ensemble, targets.loss, summary, intervals), targets.classes, options
    )
