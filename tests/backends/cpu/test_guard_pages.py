"""Every buffer that a kernel accesses is adjacent to a protected page, so an out-of-bounds access kills the process."""

import ctypes
import os
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import numpy as np
import pytest
from backends.cpu.memory_placement import (
    CASES,
    allocate_with_guard_pages,
    assert_results_close,
    create_random_case,
    install_allocator,
    run_case,
)
from engines import COMPILED_DEVICES, get_16bit_formats
from faults.processes import IS_WINDOWS, run_in_subprocess

from flashmlp.backends.cpu.lowering import program

RANDOM_CASE_COUNT = int(os.environ.get("FLASHMLP_GUARDED_SHAPES", 4))


def exit_on_access_violation():
    """Kernels have no unwind tables, so the search for a structured exception handler may never end."""
    if IS_WINDOWS:
        assert ctypes.windll.kernel32.AddVectoredExceptionHandler(0, ctypes.cdll.ucrtbase._exit)


def run_with_guard_pages(device, dtype):
    exit_on_access_violation()
    rng = np.random.default_rng(len(device) + np.dtype(dtype).itemsize)
    cases = [*CASES.values(), *(create_random_case(rng) for _ in range(RANDOM_CASE_COUNT))]
    expected_by_case = [run_case("numpy", case, dtype) for case in cases]
    for side in "start", "end":
        relocate_array = install_allocator(partial(allocate_with_guard_pages, side))
        for case, expected in zip(cases, expected_by_case, strict=True):
            for thread_count in (1, 3) if side == "end" else (2,):
                assert_results_close(run_case(device, case, dtype, relocate_array, thread_count), expected, 2e-3)
                for matmul_format in get_16bit_formats(device) if dtype == np.float32 else ():
                    results = run_case(device, case, dtype, relocate_array, thread_count, matmul_format)
                    assert_results_close(results[:1], expected[:1], 0.05)


@pytest.mark.parametrize("device", COMPILED_DEVICES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kernels_stay_inside_their_buffers(device, dtype):
    run_in_subprocess(run_with_guard_pages, device, dtype)


def run_with_undersized_buffers():
    exit_on_access_violation()
    allocate_zeros = partial(allocate_with_guard_pages, "end")
    relocate_array = install_allocator(allocate_zeros)
    program.allocate_scratch = lambda byte_counts: [
        allocate_zeros(max(count // 64 * 64 - 64, 0)) for count in byte_counts
    ]
    run_case("cpu", CASES["shards"], np.float32, relocate_array)


def test_guard_pages_detect_a_buffer_that_is_one_cache_line_short():
    with pytest.raises(BrokenProcessPool):
        run_in_subprocess(run_with_undersized_buffers)
