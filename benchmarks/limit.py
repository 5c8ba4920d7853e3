"""The processor's peak throughput: GFLOP/s of register-only multiply-adds, on all cores at once."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor

from flashmlp.backends.cpu.codegen.compiler import build_kernel
from flashmlp.backends.cpu.codegen.machine import get_host_machine
from flashmlp.backends.cpu.kernels.gemm import emit_multiply_add
from flashmlp.backends.cpu.runtime import launch
from flashmlp.backends.thread_count import get_thread_count

ACCUMULATOR_COUNT, ITERATION_COUNT, REPEAT_COUNT = 12, 20_000_000, 7


def emit_multiply_add_loop(builder, uses_bf16_pairs):
    values = builder.get_pointer_argument("values")
    accumulators = [
        builder.create_variable(builder.load_broadcast(values + 4 * index)) for index in range(ACCUMULATOR_COUNT)
    ]
    a, b = builder.load_broadcast(values + 64), builder.load_broadcast(values + 68)
    with builder.for_range(ITERATION_COUNT):
        for accumulator in accumulators:
            accumulator.set(emit_multiply_add(builder, a, b, accumulator.get(), uses_bf16_pairs))
    for index, accumulator in enumerate(accumulators):
        (values + 4 * index).store(accumulator.get().extract_first_lane())


def measure_peak_gigaflops(device="cpu", uses_bf16=False):
    machine, thread_count = get_host_machine(device), get_thread_count(None)
    uses_bf16_pairs = uses_bf16 and machine.has_fast_bf16
    kernel = build_kernel(machine, 4, emit_multiply_add_loop, uses_bf16_pairs)
    run_kernel = launch.load_function(kernel)
    cpu_indices = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None

    def run_thread(thread_index):
        if cpu_indices:  # Linux may leave two new threads on one core, which would halve the result.
            os.sched_setaffinity(0, {cpu_indices[thread_index]})
        values = launch.allocate_struct(ctypes.c_float * 32)
        argument_block = launch.create_argument_block(kernel, {"values": ctypes.addressof(values)})
        run_kernel(ctypes.addressof(argument_block), 0)

    durations = []
    with ThreadPoolExecutor(thread_count) as pool:
        for _ in range(REPEAT_COUNT):
            start_time = time.perf_counter()
            list(pool.map(run_thread, range(thread_count)))
            durations.append(time.perf_counter() - start_time)
    flops_per_instruction = machine.vector_bytes // 2 * (1 + uses_bf16_pairs)
    return thread_count * ITERATION_COUNT * ACCUMULATOR_COUNT * flops_per_instruction / min(durations) / 1e9


if __name__ == "__main__":
    print(
        f"float32 {measure_peak_gigaflops():.0f}, bfloat16 {measure_peak_gigaflops(uses_bf16=True):.0f}, "
        f"AVX2 {measure_peak_gigaflops('avx2'):.0f} GFLOP/s"
    )
