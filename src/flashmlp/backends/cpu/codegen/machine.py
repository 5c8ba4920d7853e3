"""A description of the target processor, which determines vector widths and tile shapes."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from flashmlp.errors import FlashMLPError

MAX_MR = 16


@dataclass(frozen=True)
class Machine:
    """As in BLIS, a register tile has `mr` rows. Each of its rows has `nr_vectors` vectors."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    register_count: int
    has_bf16: bool = False

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def has_fast_bf16(self) -> bool:
        """Intel's bfloat16 dot product is no faster than float32; AMD's is twice as fast."""
        return self.has_bf16 and self.cpu.startswith("znver")

    @property
    def has_fast_int16(self) -> bool:
        """The int16 kernels are written for AVX2."""
        return self.is_x86 and self.vector_bytes == 32

    @property
    def max_nr_vectors(self) -> int:
        return self.register_count // 8

    @property
    def panel_row_bytes(self) -> int:
        """A packed panel is as wide as the widest tile."""
        return self.max_nr_vectors * self.vector_bytes

    @property
    def zero_skipping_mr(self) -> int:
        """0 disables zero skipping, on processors whose load throughput is not known to suffice."""
        return self.register_count // 16 * self.is_x86

    def get_mr_choices(self, nr_vectors: int, is_a_column_major: bool) -> list[int]:
        """Return the largest `mr` that leaves registers for a row of B and a broadcast of A, then those of edge tiles.

        A row-major A also needs a pointer register for each row.
        """
        row_limit = MAX_MR if is_a_column_major and nr_vectors == 1 else 8
        max_mr = min(row_limit, (self.register_count - nr_vectors - 2) // nr_vectors)
        return [max_mr, *(mr for mr in (8, 4, 2, 1) if mr < max_mr)]


NEON = Machine("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32)


@cache
def get_host_machine(device: str = "cpu") -> Machine:
    """Describe this processor. `device` "avx2" or "sse" restricts it to that instruction set."""
    llvm.initialize_native_target()
    triple, cpu, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    if device == "avx2" and features.get("avx2") and features.get("fma"):
        return Machine(triple, "x86-64-v3", "", 32, 16)
    if device == "sse" and features.get("sse2"):
        return Machine(triple, "x86-64", "", 16, 16)
    if device != "cpu":
        raise FlashMLPError(f"This processor lacks the instruction set of device={device!r}; use device='cpu'.")
    if not triple.startswith("x86_64"):
        return Machine(triple, cpu, features.flatten(), 16, 32)
    if features.get("avx512f"):
        return Machine(triple, cpu, features.flatten(), 64, 32, bool(features.get("avx512bf16")))
    return Machine(triple, cpu, features.flatten(), 32 if features.get("avx2") else 16, 16)
