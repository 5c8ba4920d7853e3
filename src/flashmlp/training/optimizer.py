"""One network's optimizer: its state, and the steps that advance it on a back end."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends import get_backend
from flashmlp.backends.base import MatmulFormat, StepSequence, Trainer, compute_scalar_table, is_all_finite, is_sparse
from flashmlp.errors import DivergenceError
from flashmlp.formulas.optimizers import UPDATE_RULES, get_rule_signature
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.ir.plan import PARAMETERS, Plan
from flashmlp.model.parameters import Parameters
from flashmlp.planning.plans import build_training_plan
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset
from flashmlp.training.divergence import create_divergence_error
from flashmlp.training.precision import PROBE_INTERVAL_ROWS, is_sensitive_to_bf16
from flashmlp.training.progress import ProgressCallback, ProgressRange

# Limits of one call to the back end, so that Ctrl-C is handled promptly and float32 loss sums stay accurate.
MAX_MULTIPLY_ADDS_PER_CALL, MAX_STEPS_PER_CALL = 2 * 10**10, 4096
GPU_SPEEDUP = 100
SCALAR_BLOCK_STEP_COUNT = 64


@dataclass
class _Workspace:
    """The data and the compiled trainer, which belong to this process."""

    dataset: Dataset | None = None
    thread_count: int = 1
    plan: Plan | None = None
    trainer: Trainer | None = None
    trainer_key: object = None  # All that `trainer` depends on.
    config_key: object = None  # The same, with the whole config in place of its StepConfig: cheaper to compute.
    scalar_block_key: object = None
    scalar_block: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Workspace, ()


@dataclass
class Optimizer:
    """Call `set_dataset`, then `run_batches`. `config` may be replaced between calls."""

    network: FittedNetwork
    config: OptimizerConfig = field(default_factory=OptimizerConfig)
    seed: int = 0
    low_precision_threshold: float = math.inf  # Matmuls use 16 bits while the loss exceeds it.
    slots: dict[str, Parameters] = field(default_factory=dict)  # The update rule's state, such as Adam's moments.
    slot_rule: str = "sgd"  # The rule that `slots` were allocated for.
    step_count: int = 0
    epoch_count: int = 0
    # Sample weights are relative to their mean over all rows so far, so that they also count between batches.
    total_weight: float = 0.0
    total_row_count: int = 0
    _workspace: _Workspace = field(default_factory=_Workspace, repr=False)

    @property
    def uses_low_precision(self) -> bool:
        return self.low_precision_threshold < math.inf

    @property
    def matmul_format(self) -> MatmulFormat:
        if math.isfinite(self.low_precision_threshold):
            return get_backend(self.network.device).fastest_matmul_format
        return "bfloat16" if self.uses_low_precision else "native"

    @property
    def device_speedup(self) -> int:
        return GPU_SPEEDUP if self.network.device == "cuda" else 1

    def set_dataset(self, dataset: Dataset, thread_count: int) -> None:
        self._add_weights(dataset)
        self._workspace.thread_count = thread_count
        self.replace_dataset(dataset)

    def replace_dataset(self, dataset: Dataset) -> None:
        """Continue on other rows of the same table, without changing the mean sample weight."""
        self._workspace.dataset = dataset
        if not self._update_trainer():
            assert self._workspace.trainer
            self._workspace.trainer.load_data(dataset.to_plan_inputs())

    def prepare_plan(self, dataset: Dataset) -> Plan:
        """Replaces `set_dataset` for a caller that runs `create_steps` on a trainer of its own."""
        self._add_weights(dataset)
        self._workspace.dataset = dataset
        return self._build_plan(dataset)

    def get_memory(self) -> dict[str, Parameters]:
        """Return what a step updates, by memory space."""
        return {PARAMETERS: self.network.parameters, **self.slots}

    def allocate_slots(self, rule: str) -> None:
        """Restart from zeros, unless `rule` has the same state as the previous one."""
        slot_names = get_rule_signature(UPDATE_RULES[rule])[0]
        if tuple(self.slots) != slot_names:
            self.slots, self.step_count = {name: self.network.parameters.create_zeros() for name in slot_names}, 0
        self.slot_rule = rule

    def release_workspace(self) -> None:
        self._workspace = _Workspace()

    def move_to(self, network: FittedNetwork) -> Optimizer:
        """Return a copy for `network`. It keeps the slots if their layout matches."""
        old, new = self.network.parameters, network.parameters
        slots = self.slots if (old.buffers, old.dtype) == (new.buffers, new.dtype) else {}
        self.release_workspace()
        return replace(self, network=network, slots=slots, _workspace=_Workspace())

    def run_batches(
        self,
        row_indices: Array,
        progress_range: ProgressRange = (0, 1),
        report_progress: ProgressCallback | None = None,
    ) -> Array:
        """Train on int32 `row_indices` of shape (epochs, rows), and return each epoch's mean loss.

        Only a single epoch may have more than `get_max_step_count()` steps.
        """
        self._update_trainer()
        (epoch_count, row_count), trainer, first_step = row_indices.shape, self._workspace.trainer, self.step_count
        assert trainer
        chunk_size = row_count if epoch_count > 1 else self.get_max_step_count() * self.config.batch_size
        low, high = progress_range
        loss_sums: Any = 0
        try:
            for start in range(0, row_count, chunk_size):
                stop = start + chunk_size
                chunk_range = low + (high - low) * (start / row_count), low + (high - low) * min(stop / row_count, 1)
                loss_sums = loss_sums + trainer.run_steps(self.create_steps(row_indices[:, start:stop], chunk_range))
                if not math.isfinite(loss_sums.sum()):
                    raise self.create_divergence_error()
                if report_progress:
                    report_progress(chunk_range[1])
        finally:
            trainer.fetch_parameters()
        self.epoch_count += epoch_count
        losses: Array = loss_sums / row_count
        self.update_precision(losses[-1], first_step)
        return losses

    def update_precision(self, loss: float, first_step: int) -> None:
        """Fall back to float32 if 16 bits have become harmful in the steps since `first_step`, whose mean is `loss`."""
        if not math.isfinite(self.low_precision_threshold):  # float32 is in use already, or bfloat16 was requested.
            return
        assert self._workspace.dataset
        probe_interval = -(-PROBE_INTERVAL_ROWS // self.config.batch_size)
        is_probe_due = first_step // probe_interval < self.step_count // probe_interval
        if loss < self.low_precision_threshold or (
            is_probe_due and is_sensitive_to_bf16(self.network, self._workspace.dataset)
        ):
            self.low_precision_threshold = math.inf

    def get_max_step_count(self) -> int:
        """Return the most steps that one call to the back end may take."""
        assert self._workspace.plan
        update_cost = 100 * len(self.network.parameters.flat)
        step_cost = self._workspace.plan.multiply_add_count * self.config.batch_size + update_cost
        return max(1, min(MAX_STEPS_PER_CALL, MAX_MULTIPLY_ADDS_PER_CALL * self.device_speedup // step_cost))

    def create_steps(self, row_indices: Array, progress_range: ProgressRange) -> StepSequence:
        """Return the next steps with their scalars, and count them as taken."""
        assert self._workspace.plan
        config, (epoch_count, row_count), first_step = self.config, row_indices.shape, self.step_count
        steps_per_epoch = -(-row_count // config.batch_size)
        step_count = epoch_count * steps_per_epoch
        if step_count == 1 and not config.has_schedule and self.total_row_count == self.total_weight:
            scalars = self._get_step_scalars(first_step, row_count)
        else:
            # Python floats are much faster than arrays of one element.
            step_offsets: Any = np.arange(step_count, dtype=float) if step_count > 1 else 0.0
            batch_sizes: Any = min(config.batch_size, row_count)
            if row_count % batch_sizes:
                batch_sizes = np.full(step_count, float(batch_sizes))
                batch_sizes[steps_per_epoch - 1 :: steps_per_epoch] = row_count % config.batch_size
            low, high = progress_range
            progress = low + (high - low) / step_count * step_offsets if config.has_schedule else 0.0
            loss_scale = self.total_row_count / self.total_weight / batch_sizes
            settings = config.compute_settings(progress, step_offsets + (first_step + 1), batch_sizes, loss_scale)
            scalars = compute_scalar_table(self._workspace.plan, settings, step_count)
        self.step_count += step_count
        return StepSequence(row_indices, scalars, self.seed, first_step)

    def check_finite(self) -> None:
        if not is_all_finite(self.network.parameters.flat):
            raise self.create_divergence_error()

    def create_divergence_error(self) -> DivergenceError:
        assert self._workspace.dataset
        return create_divergence_error(self.network.architecture, self._workspace.dataset, self.config.learning_rate)

    def _add_weights(self, dataset: Dataset) -> None:
        self.total_weight += dataset.total_weight
        self.total_row_count += dataset.row_count

    def _build_plan(self, dataset: Dataset) -> Plan:
        self.allocate_slots(self.config.rule)
        step_config = self.config.to_step_config(dataset.sample_weight is not None)
        self._workspace.plan = build_training_plan(self.network.architecture, step_config, is_sparse(dataset.x))
        return self._workspace.plan

    def _update_trainer(self) -> bool:
        """Create a trainer and load the dataset into it, unless the present one applies. Return whether it did."""
        workspace, config, dataset = self._workspace, self.config, self._workspace.dataset
        assert dataset
        is_weighted, batch_size = dataset.sample_weight is not None, min(config.batch_size, dataset.row_count)
        layout = batch_size, is_sparse(dataset.x), workspace.thread_count, self.matmul_format, self.network
        if workspace.config_key == (config_key := (config, is_weighted, layout)):
            return False
        trainer_key = config.to_step_config(is_weighted), layout
        if is_outdated := trainer_key != workspace.trainer_key:
            plan = self._build_plan(dataset)
            workspace.trainer = get_backend(self.network.device).create_trainer(
                plan, self.get_memory(), batch_size, workspace.thread_count, self.matmul_format
            )
            workspace.trainer.load_data(dataset.to_plan_inputs())
        workspace.trainer_key, workspace.config_key = trainer_key, config_key
        return is_outdated

    def _get_step_scalars(self, step_index: int, row_count: int) -> Array:
        """Computing the scalars takes longer than a small step, so they are cached for a block of steps."""
        workspace, (block_index, offset) = self._workspace, divmod(step_index, SCALAR_BLOCK_STEP_COUNT)
        if workspace.scalar_block_key != (key := (self.config, workspace.trainer_key, row_count, block_index)):
            assert workspace.plan
            step_numbers = np.arange(1.0, SCALAR_BLOCK_STEP_COUNT + 1) + (step_index - offset)
            settings = self.config.compute_settings(0.0, step_numbers, row_count, 1 / row_count)
            workspace.scalar_block = compute_scalar_table(workspace.plan, settings, SCALAR_BLOCK_STEP_COUNT)
            workspace.scalar_block_key = key
        scalars: Array = workspace.scalar_block[offset : offset + 1]
        return scalars
