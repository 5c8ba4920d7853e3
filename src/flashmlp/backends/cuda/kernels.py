"""Emit a plan as CUDA source, in as few kernels as its dependencies allow.

A block runs a whole chain of operations, small matmuls included, on its own rows. So the forward and backward
passes of a small network are one kernel, and each stage of its update is another. Large matmuls go to cuBLAS.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from importlib.resources import files
from typing import NamedTuple

from flashmlp.backends.cuda.arena import Arena
from flashmlp.backends.cuda.formulas import UNIFORM_RANDOM_SOURCE
from flashmlp.backends.cuda.operations import TILE_HEIGHT, Gather, Operation, OperationEmitter, ceil_divide
from flashmlp.ir.plan import Buffer, Compute, Matmul, MatmulResult, Plan, ScatterAdd

MAX_FUSED_MULTIPLY_ADDS = 2**25  # estimated size above which cuBLAS amortizes its two extra launches
MIN_EFFECTIVE_ROWS = 256  # Fewer rows leave multiprocessors idle, so the matmul takes no less time.
INPUT_COUNT = 3

_KERNEL_TEMPLATE = """
extern "C" __global__ void __launch_bounds__(THREAD_COUNT, {min_resident_blocks}) {name}(
    real* memory, const real* __restrict__ input0, const real* __restrict__ input1, const real* __restrict__ input2,
    const int* __restrict__ order, const real* __restrict__ scalar_table, const long long* __restrict__ counters,
    double* losses, long long batch_size, long long graph_step) {{
  real* m = memory + blockIdx.y * ARENA_SIZE;
  const int t = threadIdx.x, n = batch_size;
  const long long step = counters[0] + graph_step, order_offset = counters[1] + graph_step * n;
  const unsigned seed = counters[2 + 2 * blockIdx.y], global_step = counters[3 + 2 * blockIdx.y] + step;
  const real* scalars = scalar_table + (step * gridDim.y + blockIdx.y) * {scalar_count};
  double loss = 0;
{body}
  // One accumulator per warp keeps the summation order deterministic.
  if (__any_sync(~0u, loss != 0)) {{
    loss = warp_sum(loss);
    if (t % 32 == 0) atomicAdd(losses + (blockIdx.y * MAX_BLOCK_COUNT + blockIdx.x) * WARP_COUNT + t / 32, loss);
  }}
}}
"""


class KernelCall(NamedTuple):
    name: str
    block_count: int  # per member


class CublasCall(NamedTuple):
    matmul: Matmul
    out: Buffer


class ProgramConfig(NamedTuple):
    parameters: tuple[Buffer, ...]
    spaces: tuple[str, ...]
    itemsize: int
    max_batch_size: int
    member_count: int


class Program:
    """One training step: the `calls` in launch order, and the `source` of the kernels among them."""

    def __init__(self, plan: Plan, config: ProgramConfig) -> None:
        self.arena = Arena(config.parameters, config.spaces, config.itemsize, config.max_batch_size)
        self.config, self.thread_count = config, 2048 // config.itemsize
        self.calls: list[KernelCall | CublasCall] = []
        self._scalar_count, self._definitions = len(plan.scalars.results), [UNIFORM_RANDOM_SOURCE]
        for stage in plan.setup_stages:
            self._add_stage(stage)
        self._add_row_operations([Gather(plan.inputs), *plan.row_operations])
        for stage in plan.update_stages:
            self._add_stage(stage)
        self.max_block_count = max(call.block_count for call in self.calls if isinstance(call, KernelCall))
        header = (
            f"using real = {'float' if config.itemsize == 4 else 'double'};",
            f"constexpr int THREAD_COUNT = {self.thread_count};",
            f"constexpr long long ARENA_SIZE = {self.arena.size}, MAX_BLOCK_COUNT = {self.max_block_count};",
            (files("flashmlp.backends.cuda") / "prelude.cuh").read_text(),
        )
        self.source = "\n".join([*header, *self._definitions])

    def _add_stage(self, chains: Sequence[Sequence[Operation]]) -> None:
        chains = [[self._add_cublas_call(op) if self._uses_cublas(op) else op for op in chain] for chain in chains]
        self._add_kernel(chains, min_resident_blocks=2)

    def _add_row_operations(self, operations: Sequence[Operation]) -> None:
        chain: list[Operation] = []
        for op in operations:
            if self._uses_cublas(op):
                self._add_kernel([chain], min_resident_blocks=1)
                chain, op = [], self._add_cublas_call(op)
            chain.append(op)
        self._add_kernel([chain], min_resident_blocks=1)

    def _uses_cublas(self, op: Operation) -> bool:
        if not (isinstance(op, Compute) and op.matmul and op.matmul.left):
            return False
        row_count = (op.row_count or self.arena.batch_size) * self.config.member_count
        k_size = op.matmul.k_size or self.arena.batch_size
        return max(row_count, MIN_EFFECTIVE_ROWS) * max(op.width, 16) * k_size > MAX_FUSED_MULTIPLY_ADDS

    def _add_cublas_call(self, op: Operation) -> Compute:
        """Schedule the matmul of `op` on cuBLAS, and return the epilogue that reads its result."""
        assert isinstance(op, Compute) and op.matmul
        out = Buffer(f"matmul {len(self.calls)}", op.row_count, op.matmul.width)
        self.arena.get_offset(out)  # cuBLAS writes the buffer even if the epilogue never reads it.
        self.calls.append(CublasCall(op.matmul, out))
        return replace(op, matmul=None, reads=tuple(out.view if s == MatmulResult() else s for s in op.reads))

    def _add_kernel(self, chains: Sequence[Sequence[Operation]], min_resident_blocks: int) -> None:
        """Add a kernel in which each chain has its own range of blocks."""
        branches, block_count = [], 0
        for chain in chains:
            op = chain[0]
            row_count = (
                op.row_count if isinstance(op, Compute) else op.out.row_count if isinstance(op, ScatterAdd) else None
            )
            emitter = OperationEmitter(self.arena, self.thread_count, splits_columns=len(chain) == 1)
            column_block_count = emitter.count_column_blocks(op)
            prologue = (
                f"const int block = blockIdx.x - {block_count}, column_block = block % {column_block_count};\n"
                f"const int row_start = block / {column_block_count} * {TILE_HEIGHT};\n"
                f"const int row_stop = min(row_start + {TILE_HEIGHT}, {row_count or 'n'});\n"
                "if (row_start >= row_stop) return;"
            )
            block_count += ceil_divide(row_count or self.arena.batch_size, TILE_HEIGHT) * column_block_count
            body = "\n__syncthreads();\n".join(map(emitter.emit_operation, chain))
            branches.append(f"if (blockIdx.x < {block_count}) {{\n{prologue}\n{body}\n}}")
        self.calls.append(KernelCall(name := f"kernel{len(self.calls)}", block_count))
        fields = {"name": name, "min_resident_blocks": min_resident_blocks, "scalar_count": self._scalar_count}
        self._definitions.append(_KERNEL_TEMPLATE.format(**fields, body=" else ".join(branches)))


build_program = lru_cache(maxsize=32)(Program)
