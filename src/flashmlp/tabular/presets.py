"""The candidate networks of each preset. docs/accuracy.md measures what each contributes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flashmlp.ensembles.search import SearchSpace
from flashmlp.formulas.activations import ActivationLike
from flashmlp.formulas.schedules import flat_cosine, warmup_cosine
from flashmlp.model.architecture import INPUT_LAYER, Architecture
from flashmlp.model.layers import Columns, Concat, Dense, Embedding, Layer, Periodic, PiecewiseLinear, Scale, SmoothClip
from flashmlp.tables import Schema
from flashmlp.tabular.config import TabularConfig
from flashmlp.tabular.targets import TrainingTargets
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.members.specs import Candidate

MAX_NUMERIC_EMBEDDING_WIDTH = 800  # A wide table gets fewer bins or frequencies for each column.
MIN_STEP_COUNT = 160


@dataclass(frozen=True)
class CandidateTemplate:
    """One set of hyperparameters. Each numeric input is clipped, and optionally also embedded in two ways."""

    hidden: tuple[int, ...]
    activation: ActivationLike = "silu"
    bin_count: int = 0  # Of the piecewise-linear encoding.
    frequency_count: int = 0  # Of the periodic embedding.
    frequency_std: float = 1.5
    embedding_gain: float = 0.2  # The initial scale of both, relative to the input itself.
    gain_rate_factor: float = 3.0  # The learning rate of such scales, relative to the weights'.
    clip_limit: float = 3.0
    dropout: float = 0.0
    weight_decay: float = 0.003
    learning_rate: float = 0.1
    epoch_factor: float = 1.0


COARSE_BINS = CandidateTemplate(
    (128, 128, 128), bin_count=16, embedding_gain=0.1, gain_rate_factor=0.3, weight_decay=0.01
)
FINE_BINS = CandidateTemplate((96, 96), bin_count=48, dropout=0.15, weight_decay=0.02, learning_rate=0.05)
PERIODIC = CandidateTemplate((128, 128, 128), frequency_count=8, weight_decay=0.005)
WIDE = CandidateTemplate((256, 256), "gelu", dropout=0.1)
SINE = CandidateTemplate((128, 128, 128), "sine", learning_rate=0.03)
UNREGULARIZED = CandidateTemplate(
    (96, 96, 96),
    frequency_count=4,
    frequency_std=1.0,
    embedding_gain=0.1,
    gain_rate_factor=1,
    clip_limit=10,
    weight_decay=0,
    learning_rate=0.05,
)
LINEAR = CandidateTemplate((), clip_limit=30, weight_decay=0, learning_rate=0.05, epoch_factor=0.3)
HIGH_FREQUENCY = CandidateTemplate(
    (64, 64),
    bin_count=16,
    frequency_count=16,
    frequency_std=10,
    embedding_gain=0.1,
    dropout=0.15,
    weight_decay=0.03,
    learning_rate=0.05,
)
SHALLOW = CandidateTemplate((128,), bin_count=32, dropout=0.3, weight_decay=0.03, learning_rate=0.05, epoch_factor=0.5)

_FAST_TEMPLATES = (
    replace(FINE_BINS, hidden=(64, 64), bin_count=24, learning_rate=0.1),
    replace(SINE, hidden=(128, 128), learning_rate=0.05),
    replace(UNREGULARIZED, hidden=(64, 64, 64), frequency_count=6, clip_limit=3, learning_rate=0.1),
    LINEAR,
)
_BALANCED_TEMPLATES = (COARSE_BINS, FINE_BINS, PERIODIC, WIDE, SINE, UNREGULARIZED, LINEAR)
_BEST_TEMPLATES = (
    *_BALANCED_TEMPLATES,
    HIGH_FREQUENCY,
    SHALLOW,
    replace(WIDE, hidden=(256, 256, 256), epoch_factor=1.5, weight_decay=0.002),
    replace(SINE, hidden=(192, 192, 192), epoch_factor=2, weight_decay=0.002),
    replace(UNREGULARIZED, epoch_factor=4),
)


class Preset(NamedTuple):
    templates: tuple[CandidateTemplate, ...]
    epoch_factor: float
    fold_count: int
    max_finalist_count: int


PRESETS = {
    "fast": Preset(_FAST_TEMPLATES, epoch_factor=0.6, fold_count=4, max_finalist_count=2),
    "balanced": Preset(_BALANCED_TEMPLATES, epoch_factor=0.9, fold_count=5, max_finalist_count=4),
    "best": Preset(_BEST_TEMPLATES, epoch_factor=1.2, fold_count=8, max_finalist_count=5),
}


def create_search_space(config: TabularConfig, schema: Schema, targets: TrainingTargets, row_count: int) -> SearchSpace:
    """`row_count` is that of the whole table, of which `targets` may be a sample."""
    preset = PRESETS[config.preset]
    overrides = {name: getattr(config, name) for name in ("hidden", "activation", "dropout")}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    templates = [replace(template, **overrides) for template in preset.templates if template.hidden or not overrides]

    batch_size = _select_batch_size(schema, row_count)
    base_epoch_count = preset.epoch_factor * 20 * (30_000 / row_count) ** (0.35 if row_count < 30_000 else 0.45)
    min_epoch_count = preset.epoch_factor * MIN_STEP_COUNT * batch_size / row_count
    scaling, output_count = targets.loss.fit_target_scaling(targets.training_y), targets.task.output_count
    candidates = tuple(
        Candidate(
            Architecture.build(len(schema.features), _build_layers(template, schema), scaling.loss, output_count),
            _create_optimizer_config(template, batch_size),
            config.epoch_count or max(base_epoch_count * template.epoch_factor, min_epoch_count),
            scaling.center,
            scaling.scale,
            config.precision,
            config.device,
        )
        for template in templates
    )
    return SearchSpace(
        targets.loss,
        scaling.scale,
        candidates,
        fold_count=preset.fold_count if row_count < 8_000 else max(4, preset.fold_count * 3 // 4),
        # On few rows, one fold is too noisy to select the finalists.
        trial_fold_count=5 if row_count < 2_500 else 2 if row_count < 8_000 else 1,
        max_finalist_count=preset.max_finalist_count,
        can_shorten_training=not config.epoch_count,
    )


def _select_batch_size(schema: Schema, row_count: int) -> int:
    batch_size = 32 << int(np.searchsorted([1_500, 7_000, 25_000, 200_000, 2_000_000], row_count))
    # Every step updates the whole embedding table, so a very large one needs fewer, larger steps.
    batch_size = max(batch_size, min(2048, 1 << (sum(schema.level_counts) // 64).bit_length()))
    return max(1, min(batch_size, row_count // 2))


def _create_optimizer_config(template: CandidateTemplate, batch_size: int) -> OptimizerConfig:
    return OptimizerConfig(
        "adam",
        template.learning_rate,
        batch_size,
        beta_1=0.9,
        beta_2=0.95,
        weight_decay=template.weight_decay,
        schedule=warmup_cosine,
        dropout_schedule=flat_cosine,
        decay_schedule=flat_cosine,
        rate_factors=(("bias", 0.1), ("activation", 0.1), ("periodic", 0.5), ("gate", template.gain_rate_factor)),
        use_fan_in_rates=True,
    )


def _build_layers(template: CandidateTemplate, schema: Schema) -> list[Layer]:
    numeric_count, value_count = schema.numeric_feature_count, schema.value_feature_count
    layers: list[Layer] = []
    branch_names: list[str] = []

    def add_branch(gain: float, *branch: Layer) -> None:
        branch_names.append(f"gate{len(branch_names) + 1}")
        layers.extend([*branch, Scale(gain, name=branch_names[-1])])

    if numeric_count:
        add_branch(1, Columns(0, numeric_count), SmoothClip(template.clip_limit, name="clipped"))
    max_width_per_value = MAX_NUMERIC_EMBEDDING_WIDTH // value_count if value_count else 0
    if (bin_count := min(template.bin_count, max_width_per_value)) > 1:
        add_branch(template.embedding_gain, Columns(0, value_count, inputs=INPUT_LAYER), PiecewiseLinear(bin_count))
    if frequency_count := min(template.frequency_count, max_width_per_value):
        periodic = Periodic(frequency_count, template.frequency_std)
        add_branch(template.embedding_gain, Columns(0, value_count, inputs="clipped"), periodic)
    if schema.level_counts:
        add_branch(
            1, Columns(numeric_count, len(schema.features), inputs=INPUT_LAYER), Embedding(schema.level_counts, 4)
        )
    hidden_layers = [Dense(width, template.activation, template.dropout) for width in template.hidden]
    return [*layers, Concat(inputs=branch_names), *hidden_layers]
