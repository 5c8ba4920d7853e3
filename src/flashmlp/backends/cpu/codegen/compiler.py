"""Compile kernels, cache their object code on disk, and load it into this process."""

import hashlib
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from flashmlp.backends.cpu.codegen import kernel_cache
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder
from flashmlp.backends.cpu.codegen.machine import Machine
from flashmlp.concurrency import raise_if_cancelled

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class KernelIR(NamedTuple):
    """`name` includes a hash of everything that its object code depends on."""

    name: str
    text: str
    argument_names: tuple[str, ...]
    machine: Machine

    def pack_arguments(self, arguments: Mapping[str, int]) -> list[int]:
        """Return the kernel's argument block. Entries of `arguments` that it does not use are ignored."""
        return [arguments[name] for name in self.argument_names]


class CodegenSettings(NamedTuple):
    """Every compiler input other than the IR. The cache key is a hash of both."""

    triple: str
    cpu: str
    features: str
    optimization_level: int = 2
    relocation_model: str = "pic"
    code_model: str = "small"
    is_jit: bool = True
    passes: tuple[str, ...] = ("sroa",)  # The IR is already vectorized and unrolled; it only needs SSA form.
    compiler_version: str = f"llvmlite {llvmlite.__version__}, LLVM {llvm.llvm_version_info}"


def get_codegen_settings(machine: Machine) -> CodegenSettings:
    if not machine.is_windows:
        return CodegenSettings(machine.triple, machine.cpu, machine.features)
    # MCJIT reads a COFF REL32 addend as unsigned, so the -1 of `cmpps constant(%rip)` aborts with "Relocation
    # overflow". A Linux triple gives ELF and no call to __chkstk; `KernelBuilder` sets the Windows ABI.
    features = machine.features if machine.is_x86 else f"{machine.features},+reserve-x18"  # x18 points to the TEB.
    return CodegenSettings(f"{machine.triple.partition('-')[0]}-unknown-linux-gnu", machine.cpu, features)


@cache
def build_kernel(machine: Machine, itemsize: int, emit: Callable[..., None], *options: Hashable) -> KernelIR:
    builder = KernelBuilder(machine, itemsize)
    emit(builder, *options)
    digest = hashlib.sha256(f"{get_codegen_settings(machine)} {builder.format_ir('kernel')}".encode()).hexdigest()
    name = f"{emit.__name__.removeprefix('emit_')}_{digest[:32]}"
    return KernelIR(name, builder.format_ir(name), tuple(builder.arguments), machine)


def _create_target_machine(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    settings = get_codegen_settings(machine)
    return llvm.Target.from_triple(settings.triple).create_target_machine(
        settings.cpu,
        settings.features,
        opt=settings.optimization_level,
        reloc=settings.relocation_model,
        codemodel=settings.code_model,
        jit=settings.is_jit,
    )


_get_target_machine = cache(_create_target_machine)


def compile_object(kernel: KernelIR) -> bytes:
    target, settings = _get_target_machine(kernel.machine), get_codegen_settings(kernel.machine)
    # Closed explicitly, since a KeyboardInterrupt inside a finalizer is ignored.
    with (
        llvm.parse_assembly(kernel.text) as module,
        llvm.create_new_module_pass_manager() as pass_manager,
        llvm.create_pipeline_tuning_options() as tuning,
        llvm.create_pass_builder(target, tuning) as pass_builder,
        target.target_data as layout,
    ):
        module.triple, module.data_layout = settings.triple, str(layout)
        for name in settings.passes:
            getattr(pass_manager, f"add_{name}_pass")()
        pass_manager.run(module, pass_builder)
        code: bytes = target.emit_object(module)
    return code


def _get_object_code(kernel: KernelIR) -> bytes:
    code = kernel_cache.read_object(kernel.name)
    if code is None:
        raise_if_cancelled()  # A first fit compiles dozens of kernels before its first progress callback.
        code = compile_object(kernel)
        kernel_cache.write_object(kernel.name, code)
    return code


@cache
def _get_engine(machine: Machine) -> llvm.ExecutionEngine:
    # llvmlite's memory manager maps an object's sections as one block, so its code always reaches its constants.
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(machine), use_lmm=True)


@cache
def can_execute_jit_code() -> bool:
    try:
        llvm.check_jit_execution()
    except OSError:
        return False
    return True


_kernel_addresses: dict[str, int] = {}


def load_kernel(kernel: KernelIR) -> int:
    """Return the address of the kernel's code in this process."""
    with _lock:
        if kernel.name not in _kernel_addresses:
            # MCJIT ignores a failed mprotect, and the process may have been restricted since its first kernel.
            llvm.check_jit_execution()
            engine = _get_engine(kernel.machine)
            engine.add_object_file(llvm.ObjectFileRef.from_data(_get_object_code(kernel)))
            engine.finalize_object()
            _kernel_addresses[kernel.name] = engine.get_function_address(kernel.name)
        return _kernel_addresses[kernel.name]
