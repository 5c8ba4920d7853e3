"""Set up the training of the members: the executor, the checkpoint and the size of the validation sets."""

import hashlib
import json
import math
import time
from dataclasses import fields
from typing import Any

import numpy as np

from flashmlp.backends import get_backend
from flashmlp.backends.base import BatchingBackend
from flashmlp.ensembles.executors import CheckpointedExecutor, GpuMemberExecutor, MemberExecutor, ThreadMemberExecutor
from flashmlp.ensembles.folds import Folds
from flashmlp.ensembles.search import SearchSpace
from flashmlp.tables import Schema
from flashmlp.tables.tasks import Task
from flashmlp.tabular.config import FitContext
from flashmlp.training.dataset import Dataset
from flashmlp.training.members.checkpoint import FitIdentity
from flashmlp.training.members.records import OutOfCoreDataset

# More out-of-fold predictions than these would not change the blend or the scores.
MAX_VALIDATION_CELL_COUNT, VALIDATION_CELLS_PER_SECOND, MIN_VALIDATION_ROW_COUNT = 5_000_000, 300_000, 2_000


def limit_validation_rows(folds: Folds, output_count: int, deadline: float) -> Folds:
    cell_count = min(MAX_VALIDATION_CELL_COUNT, VALIDATION_CELLS_PER_SECOND * max(deadline - time.monotonic(), 0))
    return folds.subsample_validation(max(MIN_VALIDATION_ROW_COUNT, int(cell_count / (output_count + 4))))


def create_executor(
    dataset: Dataset, out_of_core: OutOfCoreDataset | None, device: str, context: FitContext
) -> MemberExecutor:
    backend, checkpoint, thread_count = get_backend(device), context.checkpoint, context.thread_count
    executor: MemberExecutor
    if out_of_core and context.cluster:  # The threads mostly wait for the workers, so they may outnumber the cores.
        executor = ThreadMemberExecutor(dataset, out_of_core.max_concurrency, out_of_core.create_runner, checkpoint)
    elif out_of_core:
        concurrency = 1 if isinstance(backend, BatchingBackend) else min(thread_count, out_of_core.max_concurrency)
        executor = ThreadMemberExecutor(dataset, concurrency, out_of_core.create_runner, checkpoint)
    elif context.cluster:
        executor = context.cluster.create_executor(dataset, checkpoint)
    elif isinstance(backend, BatchingBackend):
        executor = GpuMemberExecutor(backend, dataset, thread_count)
    else:
        executor = ThreadMemberExecutor(dataset, thread_count, checkpoint=checkpoint)
    return CheckpointedExecutor(executor, checkpoint, dataset, thread_count) if checkpoint else executor


def begin_checkpoint(
    context: FitContext,
    schema: Schema,
    task: Task,
    dataset: Dataset,
    out_of_core: OutOfCoreDataset | None,
    space: SearchSpace,
    folds: Folds,
) -> None:
    """Verify that the checkpoint, if any, is from this fit. No argument may depend on the time that has passed."""
    if not context.checkpoint:
        return
    has_time_limit = context.deadline < math.inf  # A member that a limit shortened must not pass for a whole one.
    settings = [context.seed, has_time_limit, out_of_core and out_of_core.digest, schema, task, space]
    digest = hashlib.sha256(json.dumps(settings, default=_describe_object).encode())
    for array in (*dataset, *folds.validation_indices):
        digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    context.checkpoint.begin_fit(FitIdentity(digest.hexdigest(), context.seed, context.memory_bytes))


def _describe_object(instance: Any) -> Any:
    """Return a JSON form of a named function or of a dataclass."""
    if hasattr(instance, "__name__"):
        return instance.__name__
    return [type(instance).__name__, *(getattr(instance, field.name) for field in fields(instance))]
