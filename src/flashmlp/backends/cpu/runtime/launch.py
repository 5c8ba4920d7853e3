"""Start the native driver through ctypes, on this thread and on pool threads."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, sizeof
from functools import cache, partial
from typing import Any, cast

import numpy as np

from flashmlp.backends.base import InputMatrix
from flashmlp.backends.cpu.codegen import compiler
from flashmlp.backends.cpu.codegen.compiler import KernelIR
from flashmlp.backends.cpu.codegen.machine import Machine
from flashmlp.backends.cpu.codegen.structs import (
    END_MARKER,
    DriverArguments,
    Job,
    Mailbox,
    encode_call,
    get_job_type,
    to_words,
)
from flashmlp.backends.cpu.kernels import driver, thread_pool
from flashmlp.backends.cpu.lowering.program import LinkedProgram
from flashmlp.concurrency import ThreadPool, wait_for_result
from flashmlp.model.parameters import CACHE_LINE_BYTES, allocate_aligned_zeros

MAX_UNINTERRUPTIBLE_SECONDS = 0.05
NativeFunction = Callable[[int, int], None]  # Takes the addresses of an argument block and of a context.


def allocate_struct[T: ctypes.Structure | ctypes.Array[Any]](struct_type: type[T]) -> T:
    """Return a zeroed instance that shares no cache line with another allocation."""
    memory = allocate_aligned_zeros(sizeof(struct_type) + CACHE_LINE_BYTES)
    return cast(T, struct_type.from_buffer(memory.data))


def create_argument_block(
    kernel: KernelIR, arguments: Mapping[str, int], payload: Sequence[int] = ()
) -> ctypes.Array[ctypes.c_int64]:
    words: list[Any] = [*kernel.pack_arguments(arguments), *payload]
    block = allocate_struct(ctypes.c_int64 * len(words))
    block[:] = words
    return block


def load_function(kernel: KernelIR) -> NativeFunction:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(compiler.load_kernel(kernel))


def build_control_kernel(machine: Machine, emit: Callable[..., None]) -> KernelIR:
    """For a kernel without floating-point operands, whose item size is therefore arbitrary."""
    return compiler.build_kernel(machine, 4, emit)


@cache
def load_control_function(machine: Machine, emit: Callable[..., None]) -> NativeFunction:
    return load_function(build_control_kernel(machine, emit))


@cache
def _load_control_address(machine: Machine, emit: Callable[..., None]) -> int:
    return compiler.load_kernel(build_control_kernel(machine, emit))


def _get_system_functions() -> dict[str, int]:
    """Return the addresses of the system's thread functions, by field of `Job`."""
    functions: dict[str, Any]
    if sys.platform == "win32":
        functions = {
            "yield_thread": ctypes.windll.kernel32.SwitchToThread,
            "create_thread": ctypes.cdll.ucrtbase._beginthread,
        }
    else:
        libc = ctypes.CDLL(None)
        functions = {
            "yield_thread": libc.sched_yield,
            "create_thread": libc.pthread_create,
            "detach_thread": libc.pthread_detach,
        }
        if sys.platform == "linux":
            functions["get_current_cpu"] = libc.sched_getcpu
            functions["get_affinity"] = libc.pthread_getaffinity_np
            functions["set_affinity"] = libc.pthread_setaffinity_np
    return {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}


@cache
def _get_thread_pool_fields(machine: Machine) -> dict[str, int]:
    """Return the fields that are the same in every `Job`."""
    mailboxes = allocate_struct(Mailbox * thread_pool.MAILBOX_COUNT)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(mailboxes))  # A pool thread may still poll while Python exits.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(ctypes.memset, mailboxes, 0, sizeof(mailboxes)))
    thread_main = _load_control_address(machine, thread_pool.emit_thread_main)
    return _get_system_functions() | {"thread_main": thread_main, "mailboxes": addressof(mailboxes)}


def create_job(machine: Machine, array_count: int) -> Job:
    job = allocate_struct(get_job_type(array_count))
    job.job = addressof(job)
    for name, address in _get_thread_pool_fields(machine).items():
        setattr(job, name, address)
    return job


def set_job_arrays(job: Job, arrays: Sequence[InputMatrix]) -> None:
    """The caller must keep `arrays` alive while the job runs."""
    descriptors = job.arrays
    for index, array in enumerate(arrays):
        if isinstance(array, np.ndarray):
            dense = descriptors[index].dense
            dense.address, dense.itemsize = array.ctypes.data, array.itemsize
            dense.row_stride, dense.column_stride = array.strides
        else:
            csr = descriptors[index].csr
            csr.row_offsets, csr.column_indices = array.row_offsets.ctypes.data, array.column_indices.ctypes.data
            csr.values = array.values.ctypes.data


def create_driver_arguments(program: LinkedProgram) -> list[DriverArguments]:
    """Return the arguments of each worker, which use its private step counter."""
    worker_arguments = []
    for addresses in program.get_worker_addresses():
        arguments = allocate_struct(DriverArguments)
        arguments.prologue, arguments.body = addresses.prologue, addresses.body
        arguments.step_counter = addressof(arguments) + DriverArguments.private_step_counter.offset
        worker_arguments.append(arguments)
    return worker_arguments


def raise_if_aborted(job: Job) -> None:
    if not job.stop_step:
        raise RuntimeError("The operating system could not start a thread; pass n_jobs=1.")


def run_workers(
    machine: Machine,
    worker_arguments: Sequence[DriverArguments],
    job: Job,
    estimated_seconds: float,
    idle_spin_count: int,
) -> None:
    """Run the driver for each worker. This thread is the first, unless it must stay in Python to handle Ctrl-C."""
    job_address = addressof(job)
    if estimated_seconds > MAX_UNINTERRUPTIBLE_SECONDS and threading.current_thread() is threading.main_thread():
        abort_job = load_control_function(machine, driver.emit_abort)  # Compiled now, so that Ctrl-C is prompt.
        with ThreadPool(1) as pool:
            try:
                wait_for_result(pool.submit(run_workers, machine, worker_arguments, job, 0, 0))
            except BaseException:
                abort_job(job_address, job_address)
                raise
        return
    if len(worker_arguments) == 1:
        load_control_function(machine, driver.emit_driver)(addressof(worker_arguments[0]), job_address)
    else:
        driver_address = _load_control_address(machine, driver.emit_driver)
        calls = [
            word
            for arguments in reversed(worker_arguments)
            for word in encode_call(driver_address, to_words(arguments))
        ]
        block = create_argument_block(
            build_control_kernel(machine, thread_pool.emit_fork_join),
            {"posted_call_count": len(worker_arguments) - 1, "idle_spin_count": idle_spin_count},
            [*calls, END_MARKER],
        )
        load_control_function(machine, thread_pool.emit_fork_join)(addressof(block), job_address)
    raise_if_aborted(job)
