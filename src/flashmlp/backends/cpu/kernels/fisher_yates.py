"""The kernel that shuffles row indices."""

from typing import Any

from flashmlp.array_types import Array
from flashmlp.backends.cpu.codegen.ir_builder import I32, Register
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder

MAX_CACHED_ROW_COUNT = 200_000  # Beyond it, a swap misses the cache unless it is prefetched.
PREFETCH_DISTANCE = 48


def draw_swap_index[T: (Register, Array)](counter: T, seed: Register | int, index: T) -> T:
    """Scale a SplitMix64-style hash of `counter` to [0, index]. An array must be uint64, to wrap as a register does."""
    bits: Any = counter * 0x9E3779B97F4A7C15 + seed
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    swap_index: T = ((bits >> 32) * (index + 1)) >> 32
    return swap_index


def emit_fisher_yates(builder: KernelBuilder) -> None:
    """For each of `epoch_count` epochs, shuffle `row_count` consecutive int32 values of `row_indices`."""
    row_count = builder.get_argument("row_count")

    def get_address(epoch: Register, index: Register) -> Register:
        return builder.get_pointer_argument("row_indices") + (epoch * row_count + index) * I32.element_bytes

    def get_swap_address(epoch: Register, index: Register) -> Register:
        counter = (builder.get_argument("first_epoch") + epoch) * row_count + index
        return get_address(epoch, draw_swap_index(counter, builder.get_argument("seed"), index))

    with (
        builder.for_range(builder.get_argument("epoch_count")) as epoch,
        builder.for_range(row_count, start=1) as index,
    ):
        with builder.if_then(index > MAX_CACHED_ROW_COUNT):
            get_swap_address(epoch, index + PREFETCH_DISTANCE).prefetch(cache_level=1)
        address, swap_address = get_address(epoch, index), get_swap_address(epoch, index)
        value, swap_value = address.load(I32), swap_address.load(I32)
        address.store(swap_value)
        swap_address.store(value)
