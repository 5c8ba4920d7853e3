"""Train every candidate on the first folds, and only those that improve a blend on the others."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.ensembles.calibration import apply_calibration, fit_calibration
from flashmlp.ensembles.evaluation import LossEvaluator, select_blend_weights
from flashmlp.ensembles.executors import MemberExecutor
from flashmlp.ensembles.folds import Folds
from flashmlp.formulas.losses import Loss
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.specs import ROUND_COUNT, Candidate, MemberResult, MemberSpec
from flashmlp.training.progress import ProgressCallback, ProgressRange

# For a slow core. They only limit the number of candidates under a short time limit.
COST_PER_SECOND, OVERHEAD_SECONDS_PER_MEMBER = 1.5e10, 0.03
TRAINING_TIME_FRACTION = 0.93  # The rest of a time limit is for blending and calibration.


@dataclass(frozen=True)
class SearchSpace:
    loss: Loss  # In the target's own units.
    target_scale: tuple[float, ...]
    candidates: tuple[Candidate, ...]  # The most useful first.
    fold_count: int
    trial_fold_count: int
    max_finalist_count: int
    can_shorten_training: bool  # Whether a candidate whose validation loss bottomed out early gets fewer epochs.

    def create_evaluator(self, dataset: Dataset, indices: Array) -> LossEvaluator:
        return LossEvaluator.for_rows(self.loss, self.target_scale, dataset, indices)


class CandidateFolds(NamedTuple):
    """A candidate with its trained member for each of the first folds."""

    candidate: Candidate
    seed: int
    members: list[MemberResult]

    def concatenate_predictions(self) -> Array:
        return np.concatenate([member.predictions for member in self.members])

    def create_specs(self, folds: Folds, fold_count: int) -> list[MemberSpec]:
        """Return the members that are missing among the first `fold_count` folds."""
        return [
            MemberSpec(
                self.candidate,
                folds.training_indices[fold_index],
                folds.validation_indices[fold_index],
                self.seed + fold_index,
                fold_index,
                folds.inverse_sampling_rate,
            )
            for fold_index in range(len(self.members), fold_count)
        ]


def search_candidates(
    space: SearchSpace,
    dataset: Dataset,
    folds: Folds,
    executor: MemberExecutor,
    seed: int,
    deadline: float,
    report_progress: ProgressCallback,
) -> list[CandidateFolds]:
    """Return the finalists, trained on every fold. `deadline` is a value of time.monotonic, or infinity."""

    def train_folds(entries: Sequence[CandidateFolds], fold_count: int, progress_range: ProgressRange) -> None:
        # The most expensive first, so that the threads finish together.
        entries = sorted(entries, key=lambda entry: -entry.candidate.cost_per_row)
        jobs = [(entry, spec) for entry in entries for spec in entry.create_specs(folds, fold_count)]
        low, high = progress_range
        time_limit = TRAINING_TIME_FRACTION * (deadline - time.monotonic()) * (high - low) / (1 - low)
        results = executor.train_members(
            [spec for _, spec in jobs], time_limit, lambda fraction: report_progress(low + (high - low) * fraction)
        )
        for (entry, _), result in zip(jobs, results, strict=True):
            entry.members.append(result)

    entries = [CandidateFolds(candidate, seed + 1000 * index, []) for index, candidate in enumerate(space.candidates)]
    entries = _select_affordable(entries, folds, deadline - time.monotonic())
    trial_fold_count = min(space.trial_fold_count, folds.fold_count)
    trial_member_count = trial_fold_count * len(entries)
    final_member_count = (folds.fold_count - trial_fold_count) * min(len(entries), space.max_finalist_count)
    trial_progress = trial_member_count / (trial_member_count + final_member_count)
    train_folds(entries, trial_fold_count, (0, trial_progress))
    if final_member_count:
        evaluator = space.create_evaluator(dataset, np.concatenate(folds.validation_indices[:trial_fold_count]))
        entries = _select_finalists(space, entries, evaluator)
        train_folds(entries, folds.fold_count, (trial_progress, 1))
    return entries


def _select_affordable(entries: list[CandidateFolds], folds: Folds, time_limit: float) -> list[CandidateFolds]:
    """A few well-trained networks beat many undertrained ones, so each must get a quarter of its steps."""
    seconds = [
        sum(spec.cost / COST_PER_SECOND / 4 + OVERHEAD_SECONDS_PER_MEMBER for spec in specs)
        for specs in (entry.create_specs(folds, folds.fold_count) for entry in entries)
    ]
    return entries[: max(1, int(np.searchsorted(np.cumsum(seconds), time_limit)))]


def _select_finalists(
    space: SearchSpace, entries: Sequence[CandidateFolds], evaluator: LossEvaluator
) -> list[CandidateFolds]:
    predictions = [entry.concatenate_predictions() for entry in entries]
    predictions = [apply_calibration(space.loss, p, fit_calibration(evaluator, p)[0]) for p in predictions]
    weights = select_blend_weights(evaluator, predictions, space.max_finalist_count)
    finalists = [entry for entry, weight in zip(entries, weights, strict=True) if weight]
    return list(map(_shorten_training, finalists)) if space.can_shorten_training else finalists


def _shorten_training(entry: CandidateFolds) -> CandidateFolds:
    """A schedule that ends soon after the best round is both cheaper and better than one that is cut off there."""
    best_progress = np.mean([np.argmin(member.loss_curves["validation"]) + 1 for member in entry.members]) / ROUND_COUNT
    epoch_count = entry.candidate.epoch_count * min(1.0, 1.5 * best_progress + 0.05)
    return entry._replace(candidate=replace(entry.candidate, epoch_count=epoch_count))
