"""The validated options of a tabular fit, and the resources that it may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from flashmlp.ensembles.executors import MemberExecutor
from flashmlp.formulas.activations import ActivationLike
from flashmlp.formulas.losses import Loss
from flashmlp.tabular.columns import FitColumns, PreprocessingOptions
from flashmlp.tabular.table_source import TableSource
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.checkpoint import Checkpoint
from flashmlp.training.progress import ProgressCallback


@dataclass(frozen=True)
class TabularConfig:
    """None leaves a choice to the preset."""

    preset: str
    regression_loss: Loss
    hidden: Sequence[int] | None
    activation: ActivationLike | None
    dropout: float | None
    epoch_count: int | None
    precision: str
    device: str


class Cluster(Protocol):
    """What a fit needs from a distributed scheduler."""

    def read_partitions(
        self, X: Any, columns: FitColumns, options: PreprocessingOptions, memory_bytes: int
    ) -> TableSource:
        """Sample a distributed collection."""

    def create_executor(self, dataset: Dataset, checkpoint: Checkpoint | None) -> MemberExecutor:
        """Return an executor that trains whole members on the workers."""


class FitContext(NamedTuple):
    seed: int
    thread_count: int
    memory_bytes: int
    deadline: float  # A value of time.monotonic, or infinity.
    cluster: Cluster | None
    checkpoint: Checkpoint | None
    report_progress: ProgressCallback
