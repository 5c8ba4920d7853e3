"""Shuffle row indices natively: NumPy's shuffle takes a third as long as a small network's whole epoch."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.cpu.codegen import compiler
from flashmlp.backends.cpu.codegen.machine import get_host_machine
from flashmlp.backends.cpu.kernels.fisher_yates import draw_swap_index, emit_fisher_yates
from flashmlp.backends.cpu.runtime import launch


@cache
def _load_native_shuffle() -> Callable[..., None]:
    kernel = launch.build_control_kernel(get_host_machine(), emit_fisher_yates)
    run_kernel, block_type = launch.load_function(kernel), ctypes.c_int64 * len(kernel.argument_names)

    def shuffle_natively(**arguments: int) -> None:
        block = block_type(*kernel.pack_arguments(arguments))
        run_kernel(ctypes.addressof(block), 0)

    return shuffle_natively


def _shuffle_in_python(row_indices: Array, seed: int, first_epoch: int) -> None:
    """Make the same swaps as `emit_fisher_yates`, for a process that may not run compiled code."""
    positions = np.arange(row_indices.shape[1], dtype=np.uint64)
    for epoch, epoch_indices in enumerate(row_indices, int(first_epoch)):
        swap_indices = draw_swap_index(positions + epoch * len(positions), int(seed) % 2**64, positions)
        values = epoch_indices.data  # A memoryview indexes faster than an array.
        for index, swap_index in enumerate(swap_indices.data):
            values[index], values[swap_index] = values[swap_index], values[index]


def shuffle_in_place(row_indices: Array, seed: int, first_epoch: int) -> None:
    """Shuffle each row of the C-contiguous int32 matrix `row_indices`, which has a row for each epoch."""
    if compiler.can_execute_jit_code():
        epoch_count, row_count = row_indices.shape
        _load_native_shuffle()(
            row_indices=row_indices.ctypes.data,
            row_count=row_count,
            epoch_count=epoch_count,
            first_epoch=first_epoch,
            seed=seed,
        )
    else:
        _shuffle_in_python(row_indices, seed, first_epoch)
