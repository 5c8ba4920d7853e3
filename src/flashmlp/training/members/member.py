"""The state of a member during its training."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.shuffling import shuffle_indices
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.model_file.container import ArrayDict
from flashmlp.inference.sampling import compute_strided_slice
from flashmlp.inference.tabular_model import LossCurves
from flashmlp.model.architecture import OUTPUT_LAYER
from flashmlp.training.dataset import Dataset
from flashmlp.training.early_stopping import EarlyStopping
from flashmlp.training.initialization import DATA_DEPENDENT_INIT, MAX_SAMPLE_ROW_COUNT, initialize_network
from flashmlp.training.members.specs import MemberResult, MemberSpec
from flashmlp.training.optimizer import Optimizer
from flashmlp.training.optimizer_state import encode_optimizer, restore_optimizer
from flashmlp.training.precision import compute_low_precision_threshold, select_dtype

MAX_VALIDATION_ROW_COUNT = 10_000
INVERSE_TEMPERATURE_FACTORS = (0.6, 0.8, 1.0, 1.2)


class Member:
    def __init__(self, spec: MemberSpec, dataset: Dataset, thread_count: int = 1) -> None:
        self.spec, self.thread_count, candidate = spec, thread_count, spec.candidate
        self.dataset = candidate.standardize_targets(dataset)
        self.validation_sample = self.dataset.take(_subsample(spec.validation_indices, MAX_VALIDATION_ROW_COUNT))

        rng, dtype = np.random.default_rng(spec.seed), select_dtype(candidate.precision, np.dtype(np.float32), 0)
        self.network = FittedNetwork.create_zeros(candidate.architecture, dtype, candidate.device)
        sample = dataset.x[_subsample(spec.training_indices, MAX_SAMPLE_ROW_COUNT)]
        initialize_network(self.network, rng, DATA_DEPENDENT_INIT, 0, sample)
        for name in "weight", "bias":
            self.network.parameters[f"{OUTPUT_LAYER}.{name}"][...] = 0

        config = replace(candidate.optimizer_config, batch_size=spec.batch_size)
        threshold = compute_low_precision_threshold(candidate.precision, self.network, self.dataset, scales_inputs=True)
        self.optimizer = Optimizer(self.network, config, int(rng.integers(2**32)), threshold)
        self.early_stopping = EarlyStopping(self.network.parameters)
        self.loss_curves: LossCurves = {"epoch": [], "training": [], "validation": []}
        self.step_count = 0  # Of `spec.step_count`. On a cluster the optimizer takes fewer, larger steps.
        self._inverse_temperature = 1.0
        self._unused_indices = spec.training_indices[:0]  # The rest of the current epoch.

    @property
    def round_count(self) -> int:
        """The number of completed rounds."""
        return len(self.loss_curves["epoch"])

    def draw_row_indices(self, step_count: int) -> Array:
        """Return the next full batches from consecutive shuffled epochs, with shape (1, rows)."""
        indices, row_count = self.spec.training_indices, step_count * self.spec.batch_size
        if (epoch_count := -((len(self._unused_indices) - row_count) // len(indices))) > 0:
            epoch, offset = divmod(self.step_count * self.spec.batch_size + len(self._unused_indices), len(indices))
            # The offset is nonzero only after resuming from a checkpoint.
            shuffled = shuffle_indices(indices, self.optimizer.seed, epoch, epoch_count + bool(offset))
            self._unused_indices = np.concatenate([self._unused_indices, shuffled.ravel()[offset:]])
        drawn_indices, self._unused_indices = self._unused_indices[:row_count], self._unused_indices[row_count:]
        self.step_count += step_count
        return drawn_indices[None]

    def validate(self, training_loss: float) -> None:
        validation_loss = self._compute_validation_loss()
        self.early_stopping.update(validation_loss)
        epoch = self.step_count * self.spec.batch_size / self.spec.training_row_count
        for curve, value in zip(self.loss_curves.values(), (epoch, training_loss, validation_loss), strict=True):
            curve.append(float(f"{value:.5g}"))

    def _compute_validation_loss(self) -> float:
        """Probabilities are evaluated near their best temperature, because calibration sets that afterwards."""
        network, sample = self.network, self.validation_sample
        if not network.architecture.loss.predicts_probabilities:
            return sample.compute_weighted_mean(network.compute_losses(sample.x, sample.y, self.thread_count))
        logits = network.compute_layer_outputs(sample.x, [OUTPUT_LAYER], self.thread_count)[OUTPUT_LAYER]
        trials = [self._inverse_temperature * factor for factor in INVERSE_TEMPERATURE_FACTORS]
        loss, self._inverse_temperature = min(
            (sample.compute_weighted_mean(network.compute_losses_from_logits(logits * trial, sample.y)), trial)
            for trial in trials
        )
        return loss

    def create_result(self) -> MemberResult:
        return self.spec.create_result(self.network, self.dataset.x, self.loss_curves, self.thread_count)

    def encode_state(self) -> tuple[dict[str, Any], ArrayDict]:
        """Return all that changes between rounds, without copying it."""
        arrays = {"weights": self.network.parameters.flat}
        if self.early_stopping.best_weights is not None:
            arrays["best_weights"] = self.early_stopping.best_weights
        description = {
            "loss_curves": self.loss_curves,
            "step_count": self.step_count,
            "best_loss": self.early_stopping.best_loss,
            "inverse_temperature": self._inverse_temperature,
            "optimizer": encode_optimizer(self.optimizer, arrays),
        }
        return description, arrays

    def restore_state(self, description: Mapping[str, Any], arrays: ArrayDict) -> None:
        self.network.parameters.flat[:] = arrays["weights"]
        self.loss_curves, self.step_count = description["loss_curves"], description["step_count"]
        self.early_stopping.best_loss = description["best_loss"]
        self.early_stopping.best_weights = arrays.get("best_weights")
        self._inverse_temperature = description["inverse_temperature"]
        restore_optimizer(self.optimizer, description["optimizer"], arrays)
        self.optimizer.total_weight = self.optimizer.total_row_count = 0  # `set_dataset` counts the rows again.


def _subsample(indices: Array, max_count: int) -> Array:
    return indices[compute_strided_slice(len(indices), max_count)]
