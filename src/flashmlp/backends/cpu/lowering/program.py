"""Relocatable programs for the driver. Their addresses are resolved by linking, so all fits of a plan share them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashmlp.array_types import Array
from flashmlp.backends.cpu.codegen import compiler
from flashmlp.backends.cpu.codegen.compiler import KernelIR
from flashmlp.backends.cpu.codegen.machine import Machine
from flashmlp.backends.cpu.codegen.structs import END_MARKER, WORD_BYTES, CallList, encode_call
from flashmlp.model.parameters import CACHE_LINE_BYTES, allocate_aligned_zeros, round_up_to_cache_lines

_OFFSET_BITS = 42  # A word of at least 2^42 is an address: a region's index above these bits, and an offset in them.
_WORDS_PER_CACHE_LINE = CACHE_LINE_BYTES // WORD_BYTES
OVERREAD_BYTES = 2 * CACHE_LINE_BYTES  # Kernels may read two vectors past the end of a row.


class ScratchRegion(NamedTuple):
    """Zero-initialized memory that the linked program owns."""

    key: Hashable
    byte_count: int


class ConstantVector(NamedTuple):
    value: float


Region = ScratchRegion | ConstantVector | KernelIR | str  # A string names one of the caller's memory spaces.


class WorkerProgram[T](NamedTuple):
    prologue: T  # Runs once in each launch.
    body: T  # Runs once in each step.


@dataclass
class Assembler:
    machine: Machine
    itemsize: int
    region_indices: dict[Region, int] = field(default_factory=dict)

    def get_address(self, region: Region) -> int:
        """Return a relocatable address, to which an offset may be added."""
        return self.region_indices.setdefault(region, len(self.region_indices) + 1) << _OFFSET_BITS

    def assemble_call(
        self,
        emit: Callable[..., None],
        options: Sequence[Hashable],
        arguments: Mapping[str, int],
        payload: Sequence[int] = (),
    ) -> CallList:
        """`options` are compiled into the kernel by `emit`. `arguments`, then `payload`, are passed at run time."""
        kernel = compiler.build_kernel(self.machine, self.itemsize, emit, *options)
        return encode_call(self.get_address(kernel), [*kernel.pack_arguments(arguments), *payload])

    def create_image(self, programs: Sequence[WorkerProgram[CallList]], loss_accumulator_bytes: int) -> ProgramImage:
        words: list[int] = []

        def append_calls(calls: CallList) -> int:
            offset = WORD_BYTES * len(words)
            words.extend(calls + [END_MARKER] * (_WORDS_PER_CACHE_LINE - len(calls) % _WORDS_PER_CACHE_LINE))
            return offset

        offsets = [WorkerProgram(append_calls(program.prologue), append_calls(program.body)) for program in programs]
        return ProgramImage(
            np.array(words, np.int64), offsets, tuple(self.region_indices), self.itemsize, loss_accumulator_bytes
        )


@dataclass(frozen=True, eq=False)
class ProgramImage:
    """The programs of all workers, concatenated."""

    words: NDArray[np.int64]
    worker_offsets: list[WorkerProgram[int]]  # In bytes.
    regions: tuple[Region, ...]
    itemsize: int
    loss_accumulator_bytes: int

    def link(self, memory: Mapping[str, Array]) -> LinkedProgram:
        """Load the kernels, allocate the scratch regions, and relocate every address."""
        scratch_sizes = [region.byte_count for region in self.regions if isinstance(region, ScratchRegion)]
        scratch_arrays = iter(allocate_scratch(scratch_sizes))
        arrays: list[Array] = []
        base_addresses = [0]
        for region in self.regions:
            if isinstance(region, KernelIR):
                base_addresses.append(compiler.load_kernel(region))
                continue
            if isinstance(region, ConstantVector):
                arrays.append(np.full(CACHE_LINE_BYTES // self.itemsize, region.value, f"f{self.itemsize}"))
            else:
                arrays.append(memory[region] if isinstance(region, str) else next(scratch_arrays))
            base_addresses.append(arrays[-1].ctypes.data)
        region_indices = np.maximum(self.words, 0) >> _OFFSET_BITS
        words = self.words - (region_indices << _OFFSET_BITS) + np.array(base_addresses)[region_indices]
        return LinkedProgram(words, self.worker_offsets, arrays)


class LinkedProgram(NamedTuple):
    words: Array
    worker_offsets: list[WorkerProgram[int]]
    arrays: list[Array]  # Keeps alive the memory that `words` point to.

    def get_worker_addresses(self) -> list[WorkerProgram[int]]:
        base = self.words.ctypes.data
        return [WorkerProgram(base + offsets.prologue, base + offsets.body) for offsets in self.worker_offsets]


def allocate_scratch(byte_counts: Sequence[int]) -> list[Array]:
    """Return slices of one arena, since NumPy requests huge pages for a large allocation."""
    offsets = np.cumsum([0, *(round_up_to_cache_lines(count) + OVERREAD_BYTES for count in byte_counts)]).tolist()
    arena = allocate_aligned_zeros(offsets[-1])
    return [arena[start:stop] for start, stop in pairwise(offsets)]
