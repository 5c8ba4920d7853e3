"""The GPU back end: data, weights and optimizer state stay in tensors, for one member or many."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from flashmlp.array_types import Array
from flashmlp.backends import get_backend
from flashmlp.backends.base import MatmulFormat, PlanInputs, Predictor, StepSequence, validate_inputs
from flashmlp.errors import FlashMLPError
from flashmlp.ir.plan import PARAMETERS, Plan
from flashmlp.model.parameters import Parameters

UPLOAD_CHUNK_SIZE = 2**24  # elements; limits the temporary copies of a strided or float64 input


class Engine(Protocol):
    memory: Tensor  # one row per member, which starts with each space in its flat layout

    def use_stream(self) -> AbstractContextManager[None]:
        """Return the context that must enclose every access to the engine's tensors."""

    def run_steps(self, inputs: Sequence[Tensor], member_steps: Sequence[StepSequence]) -> Array:
        """Return the summed losses, with shape (member_count, epoch_count)."""


class EngineFactory(Protocol):
    def __call__(
        self, plan: Plan, spaces: Mapping[str, Parameters], member_count: int, batch_size: int, uses_bf16: bool, /
    ) -> Engine: ...


def _download_tensor(engine: Engine, tensor: Tensor, flat: Array) -> None:
    with engine.use_stream():
        torch.from_numpy(flat).copy_(tensor)


def _download_pending_states(states: Sequence[tuple[Parameters, partial[None], Tensor]]) -> None:
    for state, download, _ in states:
        if state.pending_download is download:
            state.finish_download()


class TensorTrainer:
    """`fetch_parameters` downloads the parameters. The next run uploads them, since the caller may have edited them.

    The optimizer state is downloaded only when it is read, and when the trainer is finalized.
    """

    def __init__(
        self, engine: Engine, plan: Plan, memories: Sequence[Mapping[str, Parameters]], batch_size: int
    ) -> None:
        self._engine, self._plan, self._batch_size = engine, plan, batch_size
        self._dtype = memories[0][PARAMETERS].dtype
        size = len(memories[0][PARAMETERS].flat)
        self._parameters: list[tuple[Parameters, Tensor]] = []
        self._states: list[tuple[Parameters, partial[None], Tensor]] = []
        for row, memory in zip(engine.memory, memories, strict=True):
            for (space, values), tensor in zip(memory.items(), row[: len(memory) * size].split(size), strict=True):
                if space == PARAMETERS:
                    self._parameters.append((values, tensor))
                else:
                    self._states.append((values, partial(_download_tensor, engine, tensor), tensor))
        self._inputs: list[Tensor] = []
        self._is_host_current = True
        # A fitted model must not reference device memory.
        weakref.finalize(self, _download_pending_states, self._states).atexit = False

    def load_data(self, data: PlanInputs) -> None:
        arrays, self._inputs = validate_inputs(self._plan, data, self._dtype), []
        with self._engine.use_stream():
            for array in arrays:
                assert isinstance(array, np.ndarray)
                tensor = self._engine.memory.new_empty(array.shape)
                chunk_row_count = max(1, UPLOAD_CHUNK_SIZE // array.shape[1])
                for start in range(0, len(array), chunk_row_count):
                    rows = slice(start, start + chunk_row_count)
                    # PyTorch rejects negative strides, which a contiguous array can have on an axis of length 1.
                    chunk = np.require(array[rows].ravel(), requirements="W")
                    tensor[rows].view(-1).copy_(torch.from_numpy(chunk).to(tensor.device))
                self._inputs.append(tensor)

    def run_steps(self, steps: StepSequence) -> Array:
        return self.run_members([steps]).ravel()

    def run_members(self, member_steps: Sequence[StepSequence]) -> Array:
        """Return each member's summed loss per epoch. All of `member_steps` must have the same shape."""
        for steps in member_steps:
            steps.check_bounds(len(self._inputs[0]), self._batch_size, self._plan)
        with self._engine.use_stream():
            for values, tensor in self._parameters if self._is_host_current else ():
                tensor.copy_(torch.from_numpy(values.flat))
            for state, download, tensor in self._states:
                if state.pending_download is not download:
                    tensor.copy_(torch.from_numpy(state.flat))
                    state.defer_download(download)
            self._is_host_current = False
            return self._engine.run_steps(self._inputs, member_steps)

    def fetch_parameters(self) -> None:
        for values, tensor in () if self._is_host_current else self._parameters:
            _download_tensor(self._engine, tensor, values.flat)
        self._is_host_current = True


@dataclass(frozen=True)
class TensorBackend:
    create_engine: EngineFactory
    fastest_matmul_format: MatmulFormat

    def create_trainer(
        self,
        plan: Plan,
        memory: Mapping[str, Parameters],
        batch_size: int,
        thread_count: int,
        matmul_format: MatmulFormat,
    ) -> TensorTrainer:
        return self.create_members_trainer(plan, [memory], batch_size, matmul_format)

    def create_members_trainer(
        self, plan: Plan, memories: Sequence[Mapping[str, Parameters]], batch_size: int, matmul_format: MatmulFormat
    ) -> TensorTrainer:
        if plan.sparse_width is not None:
            raise FlashMLPError("device='cuda' takes no sparse input; pass X.toarray(), or device='cpu'.")
        engine = self.create_engine(plan, memories[0], len(memories), batch_size, matmul_format == "bfloat16")
        return TensorTrainer(engine, plan, memories, batch_size)

    def create_predictor(self, plan: Plan, parameters: Parameters) -> Predictor:
        """Predict on the CPU: each row is read once, so the upload would rarely be amortized."""
        return get_backend("cpu").create_predictor(plan, parameters)
