"""Replay a program's steps as CUDA graphs. Device-side counters select each step's rows and scalars."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from flashmlp.array_types import Array
from flashmlp.backends.base import StepSequence
from flashmlp.backends.cuda.driver import CUBLAS_WORKSPACE_BYTES, CudaGraph, StridedBatch, get_current_device
from flashmlp.backends.cuda.kernels import INPUT_COUNT, CublasCall, KernelCall, ProgramConfig, build_program
from flashmlp.backends.cuda.operations import ceil_power_of_two
from flashmlp.errors import FlashMLPError
from flashmlp.formulas.transforms import UINT32_MASK
from flashmlp.ir.plan import PARAMETERS, Buffer, Plan
from flashmlp.model.parameters import Parameters

MAX_GRAPH_STEPS = 16


class GraphEngine:
    """Each engine has its own stream, so engines on different threads need no lock."""

    def __init__(
        self, plan: Plan, spaces: Mapping[str, Parameters], member_count: int, batch_size: int, uses_bf16: bool
    ) -> None:
        buffers, dtype = spaces[PARAMETERS].buffers, spaces[PARAMETERS].dtype
        device = self._device = get_current_device()
        self._stream, self._batch_size = device.acquire_stream(self), batch_size
        # Rounded up, so that similar batch sizes share compiled kernels.
        max_batch_size = min(ceil_power_of_two(batch_size), batch_size + -batch_size % 256)
        config = ProgramConfig(buffers, tuple(spaces), dtype.itemsize, max_batch_size, member_count)
        program = self._program = build_program(plan, config)
        self._precision = "bfloat16" if uses_bf16 and dtype == np.float32 else dtype.name
        self._graphs: dict[tuple[int, int], CudaGraph] = {}
        self._addresses: list[int] = []
        self._run_buffers: dict[str, Tensor] = {}
        with self.use_stream():
            shape = member_count, program.arena.size
            self.memory = torch.zeros(shape, dtype=getattr(torch, dtype.name), device=device.index)
            self.memory[:, program.arena.constant_one_offset] = 1
            warp_count = program.max_block_count * program.thread_count // 32
            self._warp_losses = self.memory.new_zeros((member_count, warp_count), dtype=torch.float64)
            self._cublas_workspace = None
            if any(isinstance(call, CublasCall) for call in program.calls):
                self._cublas_workspace = self.memory.new_empty(CUBLAS_WORKSPACE_BYTES, dtype=torch.uint8)
            self._stream.synchronize()  # This also makes the device's context current on a new thread.
        names = ["advance_counters", *(call.name for call in program.calls if isinstance(call, KernelCall))]
        self._kernels = device.load_kernels(program.source, names)

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        try:
            with torch.cuda.stream(self._stream):
                yield
        except torch.OutOfMemoryError:
            hint = "Use fewer rows, a smaller batch_size or network, or device='cpu'."
            raise FlashMLPError(f"The GPU has too little free memory for the data and the network. {hint}") from None

    def run_steps(self, inputs: Sequence[Tensor], member_steps: Sequence[StepSequence]) -> Array:
        epoch_count, row_count = member_steps[0].row_indices.shape
        scalar_type = f"f{self._program.arena.itemsize}"
        arrays = {
            "order": np.stack([steps.row_indices.ravel() for steps in member_steps], axis=1, dtype=np.int32),
            "scalars": np.stack([steps.scalars for steps in member_steps], axis=1, dtype=scalar_type),
            "counters": np.array(
                [(0, 0), *((steps.seed & UINT32_MASK, steps.first_step) for steps in member_steps)], np.int64
            ),
        }
        uploaded = [self._upload_array(name, values) for name, values in arrays.items()]
        tensors = self.memory, *(*inputs, *inputs)[:INPUT_COUNT], *uploaded, self._warp_losses
        addresses = [tensor.data_ptr() for tensor in tensors]
        if addresses != self._addresses:
            self._graphs, self._addresses = {}, addresses
        full_batch_count, last_batch_size = divmod(row_count, self._batch_size)
        losses = self._warp_losses.new_empty((epoch_count, len(member_steps)))
        for epoch_losses in losses:
            self._warp_losses.zero_()
            self._replay_steps(self._batch_size, full_batch_count)
            self._replay_steps(last_batch_size, int(last_batch_size > 0))
            torch.sum(self._warp_losses, 1, out=epoch_losses)
        self._stream.synchronize()
        return losses.cpu().numpy().T

    def _upload_array(self, name: str, values: Array) -> Tensor:
        """Reuse the buffer `name` if `values` fits, because a new address invalidates the graphs."""
        flat = torch.from_numpy(values.ravel())
        if name not in self._run_buffers or len(self._run_buffers[name]) < len(flat):
            self._run_buffers[name] = self.memory.new_empty(2 * len(flat), dtype=flat.dtype)
        return self._run_buffers[name][: len(flat)].copy_(flat, non_blocking=True)

    def _replay_steps(self, batch_size: int, step_count: int) -> None:
        while step_count:
            graph_step_count = min(MAX_GRAPH_STEPS, 1 << step_count.bit_length() - 1)
            if (key := (batch_size, graph_step_count)) not in self._graphs:
                self._graphs[key] = self._device.capture_graph(
                    partial(self._record_steps, *key), self._cublas_workspace
                )
            self._graphs[key].launch(self._stream)
            step_count -= graph_step_count

    def _record_steps(self, batch_size: int, step_count: int) -> None:
        program, launch_kernel = self._program, self._device.launch_kernel
        for graph_step in range(step_count):
            for call in program.calls:
                if isinstance(call, KernelCall):
                    grid, words = (call.block_count, len(self.memory)), (*self._addresses, batch_size, graph_step)
                    launch_kernel(self._kernels[call.name], grid, program.thread_count, words)
                else:
                    self._record_gemm(call, batch_size)
        counters = self._run_buffers["counters"].data_ptr()
        launch_kernel(self._kernels["advance_counters"], (1, 1), 1, (counters, batch_size, step_count))

    def _record_gemm(self, call: CublasCall, batch_size: int) -> None:
        arena, (matmul, out) = self._program.arena, call

        def get_operand(buffer: Buffer | None, is_transposed: bool = False) -> StridedBatch:
            assert buffer
            address = self.memory.data_ptr() + arena.get_offset(buffer) * arena.itemsize
            return StridedBatch(address, arena.get_stride(buffer), self.memory.shape[1], is_transposed)

        left, right = get_operand(matmul.left, matmul.transpose_left), get_operand(matmul.right, matmul.transpose_right)
        shape = len(self.memory), out.row_count or batch_size, out.width, matmul.k_size or batch_size
        self._device.launch_gemm(left, right, get_operand(out), shape, self._precision)
