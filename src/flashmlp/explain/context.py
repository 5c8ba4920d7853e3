"""The input of every explanation: a TabularModel with encoded rows. A network on arrays is wrapped as one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.base import is_sparse
from flashmlp.errors import FlashMLPError
from flashmlp.inference.fitted_ensemble import Ensemble
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.summaries import MAX_MEDIAN_ROW_COUNT, compute_background_row, estimate_seen_fraction
from flashmlp.inference.tabular_model import TabularModel, TrainingSummary
from flashmlp.tables import Schema, Table, Task
from flashmlp.tables.columns import NumericSpec

MULTIPLY_ADD_BUDGET = 6e10  # Multiply-adds for one explanation: just under a second on one core.
MAX_CELL_COUNT = 8_000_000


def wrap_network(network: FittedNetwork, names: Sequence[str], task: Task, summary: TrainingSummary) -> TabularModel:
    schema = Schema(tuple(NumericSpec(name, "number") for name in names))
    return TabularModel(schema, task, Ensemble.from_network(network), network.architecture.loss, summary)


def estimate_prediction_cost(model: TabularModel) -> float:
    """Estimate the number of multiply-adds in predicting one row."""
    architectures = [member.architecture for member in model.ensemble.members]
    return sum(
        architecture.parameter_count + 20 * sum(architecture.layer_widths.values()) + 2000
        for architecture in architectures
    )


def get_output_names(model: TabularModel) -> list[str]:
    """Return a name for each column of a prediction."""
    return [str(name) for name in model.task.output_names]


def compute_error_metric(scores: Mapping[str, float]) -> float:
    """Return one scale-free metric to minimize: the log loss, or else 1 - R^2."""
    return scores["log_loss"] if "log_loss" in scores else 1 - scores["r2"]


def get_primary_member_index(ensemble: Ensemble) -> int:
    """The primary member is the one with the largest weight in the blend."""
    return int(ensemble.factors[:, 0].argmax())


def get_primary_member(model: TabularModel) -> FittedNetwork:
    return model.ensemble.members[get_primary_member_index(model.ensemble)]


def compute_hidden_features(model: TabularModel, x: Array, thread_count: int = 1) -> Array:
    """Return the input of the primary member's output layer. Features can't be averaged across members."""
    member = get_primary_member(model)
    layer_name = member.architecture.feature_layer_name
    return member.compute_layer_outputs(x, [layer_name], thread_count)[layer_name]


@dataclass(frozen=True, eq=False)
class ExplanationContext:
    """A model and the encoded rows to explain it on. `x` may be sparse; `y` is a result of `Task.encode`, or None."""

    model: TabularModel
    x: Any
    y: Array | None = None
    thread_count: int = 1

    def __post_init__(self) -> None:
        if self.y is not None and not len(self.y):
            raise FlashMLPError("X and y have no rows with a target value; pass at least one.")

    @staticmethod
    def from_table(
        model: TabularModel, table: Table, targets: Table | None = None, thread_count: int = 1
    ) -> ExplanationContext:
        """`targets` may be the table itself. Rows without a target are left out."""
        x = model.schema.encode(table)
        if targets is None:
            return ExplanationContext(model, x, None, thread_count)
        if len(targets) != len(table):
            raise FlashMLPError(f"X has {len(table):,} rows, but y has {len(targets):,}.")
        y = model.task.encode(targets)
        has_target = model.task.has_target(y)
        model.task.check_targets(y[has_target])
        return ExplanationContext(model, x[has_target], y[has_target], thread_count)

    @property
    def y_true(self) -> Array:
        if self.y is None:
            raise FlashMLPError("This method needs the targets, but y is None; pass y.")
        return self.y

    @cached_property
    def predictions(self) -> Array:
        return self.predict(self.x)

    @cached_property
    def seen_fraction(self) -> float:
        """The estimated fraction of the rows that the model was trained on."""
        return estimate_seen_fraction(self.model.record.sketch, self.x)

    def get_model_with_background(self) -> TabularModel:
        """Return the model with the background row of these rows, to which contributions are relative."""
        if not self.x.shape[0]:
            raise FlashMLPError("background has no rows; pass at least one, or background=None.")
        background_row = compute_background_row(
            self.model.schema, self.sample_rows(MAX_MEDIAN_ROW_COUNT, pass_count=0).x
        )
        return replace(self.model, record=replace(self.model.record, background_row=background_row))

    def predict(self, x: Array) -> Array:
        return self.model.predict_encoded(x, self.thread_count)

    def count_rows_within_budget(self, max_row_count: int, pass_count: float) -> int:
        """Count the dense rows that fit MAX_CELL_COUNT and, at `pass_count` predictions each, the budget."""
        return int(
            min(
                max_row_count,
                MAX_CELL_COUNT / self.x.shape[1],
                MULTIPLY_ADD_BUDGET / (pass_count * estimate_prediction_cost(self.model) + 1),
            )
        )

    def sample_rows(self, max_row_count: int, pass_count: float = 1, min_row_count: int = 100) -> ExplanationContext:
        """Return a dense random sample within the budget, of `min_row_count` to `max_row_count` rows."""
        row_count = self.x.shape[0]
        sample_size = min(max_row_count, max(min_row_count, self.count_rows_within_budget(max_row_count, pass_count)))
        if sample_size >= row_count and not is_sparse(self.x):
            return self
        indices = np.sort(np.random.default_rng(0).choice(row_count, min(sample_size, row_count), replace=False))
        x = self.x.tocsr()[indices].toarray() if is_sparse(self.x) else self.x[indices]
        return ExplanationContext(self.model, x, None if self.y is None else self.y[indices], self.thread_count)
