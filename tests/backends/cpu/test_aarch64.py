"""The AArch64 kernels, linked by MCJIT as on such a machine, and run under qemu on memory shared with this process."""

import ctypes
import mmap
import os
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import engines
import numpy as np
import pytest
from backends.cpu.memory_placement import CASES, assert_results_close, install_allocator, replace_attribute, run_case
from faults.processes import run_in_subprocess

from flashmlp.backends.cpu.codegen import compiler
from flashmlp.backends.cpu.codegen.machine import NEON
from flashmlp.backends.cpu.runtime import launch
from flashmlp.backends.cpu.runtime.backend import CpuBackend
from flashmlp.inference import fitted_network

EMULATOR, ASSEMBLER, LINKER = "qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld"
pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, (EMULATOR, ASSEMBLER, LINKER))), reason="needs qemu-user and binutils-aarch64-linux-gnu"
)
TEXT_ADDRESS, SHARED_ADDRESS, SHARED_BYTES = 0x400000, 1 << 37, 1 << 30
# The jump table at the start of runner.s.
SYSTEM_FUNCTIONS = {"yield_thread": TEXT_ADDRESS, "create_thread": TEXT_ADDRESS + 4, "detach_thread": TEXT_ADDRESS + 8}


@pytest.fixture(scope="module")
def runner_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("aarch64") / "runner"
    subprocess.run([ASSEMBLER, Path(__file__).with_name("runner.s"), "-o", f"{path}.o"], check=True)
    subprocess.run([LINKER, f"-Ttext={TEXT_ADDRESS:x}", f"{path}.o", "-o", path], check=True)
    return path


class SharedArena:
    """Memory that is mapped at the same address in this process and in the emulator."""

    def __init__(self, file):
        file.truncate(SHARED_BYTES)
        map_memory = ctypes.CFUNCTYPE(*[ctypes.c_long] * 7)(("mmap", ctypes.CDLL(None)))
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        assert map_memory(SHARED_ADDRESS, SHARED_BYTES, protection, mmap.MAP_SHARED, file.fileno(), 0) == SHARED_ADDRESS
        self.free_bytes = np.frombuffer((ctypes.c_char * SHARED_BYTES).from_address(SHARED_ADDRESS), np.uint8)

    def allocate_zeros(self, byte_count):
        pages, self.free_bytes = np.split(self.free_bytes, [-(-byte_count // mmap.PAGESIZE) * mmap.PAGESIZE])
        return pages[:byte_count]


def read_kernel_pages(address):
    """Return a kernel's code and the constants that follow it, which it addresses relative to the program counter."""
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:  # The read stops at an unmapped page.
        return os.pread(memory.fileno(), 1 << 18, address - address % mmap.PAGESIZE)


def install_emulator(runner_path, file):
    arena, load_host_kernel = SharedArena(file), compiler.load_kernel

    @cache
    def load_shared_kernel(kernel):
        host_address = load_host_kernel(kernel)
        pages = np.frombuffer(read_kernel_pages(host_address), np.uint8)
        copy = arena.allocate_zeros(len(pages))
        copy[:] = pages
        return copy.ctypes.data + host_address % mmap.PAGESIZE

    def load_emulated_function(kernel):
        address = load_shared_kernel(kernel)

        def run_kernel(*arguments):
            words = struct.pack("<5Q", SHARED_ADDRESS, SHARED_BYTES, address, *arguments)
            subprocess.run([EMULATOR, "-cpu", "cortex-a53", runner_path], input=words, stdout=file, check=True)

        return run_kernel

    replace_attribute(compiler, "load_kernel", load_shared_kernel)
    replace_attribute(launch, "load_function", load_emulated_function)
    replace_attribute(launch, "_get_system_functions", lambda: SYSTEM_FUNCTIONS)
    for module in engines, fitted_network:
        replace_attribute(module, "get_backend", lambda device: CpuBackend(NEON))
    return install_allocator(arena.allocate_zeros)


def run_emulated(runner_path, dtype, thread_count, tolerance):
    expected_by_case = [run_case("numpy", case, dtype) for case in CASES.values()]
    with tempfile.TemporaryFile() as file:
        relocate_array = install_emulator(runner_path, file)
        for case, expected in zip(CASES.values(), expected_by_case, strict=True):
            assert_results_close(run_case("neon", case, dtype, relocate_array, thread_count), expected, tolerance)


@pytest.mark.parametrize(("dtype", "thread_count", "tolerance"), [(np.float32, 2, 2e-4), (np.float64, 1, 1e-9)])
def test_training_and_prediction_agree_with_numpy(runner_path, dtype, thread_count, tolerance):
    run_in_subprocess(run_emulated, runner_path, dtype, thread_count, tolerance)
