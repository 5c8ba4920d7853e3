"""The hyperparameters of an optimizer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flashmlp.errors import check_integer, check_number
from flashmlp.formulas.schedules import Schedule, constant
from flashmlp.planning.plans import StepConfig


@dataclass(frozen=True)
class OptimizerConfig:
    """The objective is the weighted mean loss + l1 * sum |w| + l2 / 2 * sum w^2, over the dense layers' weights."""

    rule: str = "sgd"  # A key of UPDATE_RULES. A full-batch solver ignores it.
    learning_rate: float = 0.0
    batch_size: int = 1
    momentum: float = 0.0
    beta_1: float = 0.0
    beta_2: float = 0.0
    epsilon: float = 1e-8
    l1: float = 0.0
    l2: float = 0.0
    is_l2_per_batch: bool = False  # Whether l2 is divided by the batch size, as in scikit-learn.
    weight_decay: float = 0.0  # Decoupled: each step multiplies weights by 1 - learning_rate * weight_decay.
    clip_norm: float = 0.0  # The maximum norm of the whole gradient, or 0 for no clipping.
    label_smoothing: float = 0.0
    use_dropout: bool = True
    schedule: Schedule = constant
    dropout_schedule: Schedule = constant
    decay_schedule: Schedule = constant
    rate_factors: tuple[tuple[str, float], ...] = ()  # Multipliers of the learning rate, by parameter role.
    use_fan_in_rates: bool = False  # Whether a weight matrix's learning rate is divided by sqrt(fan-in).

    def __post_init__(self) -> None:
        check_integer("batch_size", self.batch_size)
        check_number("epsilon", self.epsilon, exclude_minimum=True)
        check_number("momentum", self.momentum, 0, 1 + 1e-12)
        for name in "beta_1", "beta_2", "label_smoothing":
            check_number(name, getattr(self, name), 0, 1)
        for name in "learning_rate", "l1", "l2", "weight_decay", "clip_norm":
            check_number(name, getattr(self, name))

    @cached_property
    def has_schedule(self) -> bool:
        return {self.schedule, self.dropout_schedule, self.decay_schedule} != {constant}

    def to_step_config(self, is_weighted: bool) -> StepConfig:
        """Return what the structure of a training plan depends on."""
        return StepConfig(
            self.rule,
            has_sample_weight=is_weighted,
            has_label_smoothing=bool(self.label_smoothing),
            has_l1_penalty=bool(self.l1),
            has_l2_penalty=bool(self.l2),
            has_weight_decay=bool(self.weight_decay),
            has_gradient_clipping=bool(self.clip_norm),
            has_dropout=self.use_dropout,
            rate_factors=self.rate_factors,
            use_fan_in_rates=self.use_fan_in_rates,
        )

    def compute_settings(self, progress: Any, step_number: Any, row_count: Any, loss_scale: Any) -> dict[str, Any]:
        """Return a training plan's settings. Each argument is a number, or an array with one for each step."""
        return vars(self) | {
            "learning_rate": self.learning_rate * self.schedule(progress),
            "dropout_factor": self.dropout_schedule(progress),
            "weight_decay": self.weight_decay * self.decay_schedule(progress),
            "l2": self.l2 * loss_scale if self.is_l2_per_batch else self.l2,
            "step": step_number,
            "row_count": row_count,
            "loss_scale": loss_scale,
        }
