"""A failure of the kernel cache only causes recompilation, and compiled kernels link to no library."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
from backends.cpu.memory_placement import CASES
from faults.processes import IS_WINDOWS, run_in_subprocess

from flashmlp import Network
from flashmlp.backends.cpu.codegen import compiler, kernel_cache
from flashmlp.backends.cpu.codegen.ir_builder import VOID
from flashmlp.backends.cpu.codegen.machine import NEON, Machine, get_host_machine
from flashmlp.backends.cpu.kernels.driver import emit_driver
from flashmlp.backends.cpu.kernels.fisher_yates import emit_fisher_yates
from flashmlp.backends.cpu.kernels.thread_pool import emit_fork_join, emit_thread_main
from flashmlp.backends.cpu.lowering.scheduling import ProgramConfig, build_image
from flashmlp.backends.cpu.runtime.backend import CpuBackend
from flashmlp.planning.plans import build_forward_plan, build_training_plan

X = np.random.default_rng(0).normal(size=(40, 3))
NOBODY_UID = 65534


def fit_with_cache(directory, is_unprivileged=False):
    """Return the predictions and the count of compilations."""
    kernel_cache.user_cache_path, compiled_kernels, compile_object = directory.joinpath, [], compiler.compile_object
    compiler.compile_object = lambda kernel: compiled_kernels.append(kernel) or compile_object(kernel)
    network, load_kernel = Network([], epochs=1, optimizer="sgd", random_state=0, n_jobs=1), compiler.load_kernel

    def load_kernel_as_nobody(kernel):
        os.seteuid(NOBODY_UID)
        address = load_kernel(kernel)
        os.seteuid(0)
        return address

    if is_unprivileged and os.geteuid() == 0:  # Root may write anywhere.
        compiler.load_kernel = load_kernel_as_nobody
    return network.fit(X, X[:, 0]).predict(X).tolist(), len(compiled_kernels)


@pytest.fixture
def initial_fit(tmp_path):
    predictions, compilation_count = run_in_subprocess(fit_with_cache, tmp_path)
    assert compilation_count == len(list_cache_entries(tmp_path)) > 3
    return predictions, compilation_count


def list_cache_entries(directory):
    return sorted((directory / "flashmlp").iterdir())


def test_concurrent_compilation_leaves_a_complete_cache(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        first, second, third = (
            predictions for predictions, _ in pool.map(run_in_subprocess, [fit_with_cache] * 3, [tmp_path] * 3)
        )
    assert first == second == third
    assert run_in_subprocess(fit_with_cache, tmp_path) == (first, 0)
    assert {path.name[0] == "." for path in list_cache_entries(tmp_path)} == {False}


def test_a_corrupt_cache_is_recompiled_and_repaired(tmp_path, initial_fit):
    paths = list_cache_entries(tmp_path)
    original_contents = [path.read_bytes() for path in paths]
    for index, (path, code) in enumerate(zip(paths, original_contents, strict=True)):
        bit_flipped = code[:100] + bytes([code[100] ^ 1]) + code[101:]
        path.write_bytes([b"", code[:-1], bit_flipped, original_contents[index - 1]][index % 4])
    assert run_in_subprocess(fit_with_cache, tmp_path) == initial_fit
    assert [path.read_bytes() for path in paths] == original_contents


def test_a_cache_that_cannot_be_used_is_a_miss(tmp_path, initial_fit):
    for path in list_cache_entries(tmp_path):
        path.unlink()
        path.mkdir()
    (tmp_path / "file").touch()
    for name in ".", "file":
        assert run_in_subprocess(fit_with_cache, tmp_path / name) == initial_fit


@pytest.mark.skipif(IS_WINDOWS, reason="needs permission bits")
def test_an_inaccessible_cache_is_a_miss(tmp_path, initial_fit):
    (tmp_path / "read-only").mkdir(0o555)
    (tmp_path / "loop").symlink_to("loop")
    for name in "loop", "read-only":
        assert run_in_subprocess(fit_with_cache, tmp_path / name, name == "read-only") == initial_fit
    assert not any((tmp_path / "read-only").iterdir())


def fit_without_home_directory(working_directory):
    import pwd

    os.chdir(working_directory)
    for name in "HOME", "XDG_CACHE_HOME":
        os.environ.pop(name, None)
    pwd.getpwuid = {}.__getitem__
    return Network([], epochs=1, optimizer="sgd", random_state=0, n_jobs=1).fit(X, X[:, 0]).predict(X).tolist()


@pytest.mark.skipif(IS_WINDOWS, reason="needs a passwd database")
def test_a_fit_needs_no_home_directory(tmp_path_factory, initial_fit):
    working_directory = tmp_path_factory.mktemp("working")
    assert run_in_subprocess(fit_without_home_directory, working_directory) == initial_fit[0]
    assert list(working_directory.iterdir()) == []


@pytest.fixture
def small_cache(tmp_path, monkeypatch):
    """The directory of a cache that keeps three entries of 1,000 bytes, and evicts before every write."""
    monkeypatch.setattr(kernel_cache, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(kernel_cache, "MAX_CACHE_BYTES", 3500)
    monkeypatch.setattr(kernel_cache, "WRITES_PER_EVICTION", 1)
    return tmp_path


def test_the_least_recently_used_entry_is_evicted(small_cache):
    (small_cache / "notes.txt").write_bytes(bytes(10_000))
    for timestamp, name in enumerate("abcd", 1_000_000_000):
        kernel_cache.write_object(name, bytes(1000))
        os.utime(small_cache / f"{name}.kernel", (timestamp, timestamp))
    assert kernel_cache.read_object("a") == bytes(1000)
    kernel_cache.write_object("e", bytes(1000))
    assert sorted(path.stem for path in small_cache.iterdir()) == ["a", "c", "d", "e", "notes"]


def test_concurrent_eviction_gives_only_hits_and_misses(small_cache):
    def write_and_read(index):
        name, code = str(index % 10), bytes([index % 10]) * 1000
        kernel_cache.write_object(name, code)
        return kernel_cache.read_object(name) in (code, None)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(200)))
    kernel_cache.write_object("last", bytes(1000))
    assert len(list(small_cache.iterdir())) == 4


@pytest.mark.parametrize("field", compiler.CodegenSettings._fields)
def test_the_cache_key_covers_each_codegen_setting(monkeypatch, field):
    original_name, settings = compiler.build_kernel(SSE, 4, emit_driver).name, compiler.get_codegen_settings(SSE)
    monkeypatch.setattr(compiler, "get_codegen_settings", lambda machine: settings._replace(**{field: "changed"}))
    assert compiler.build_kernel.__wrapped__(SSE, 4, emit_driver).name != original_name


def read_sections(code):
    return {section.name(): section.data() for section in llvm.ObjectFileRef.from_data(code).sections()}


def find_undefined_symbols(code):
    sections = read_sections(code)
    symbols = np.frombuffer(sections[b".symtab"], "<u4, u2, <u2, u8, u8")
    return [sections[b".strtab"][name:].partition(b"\0")[0] for name, _, section, *_ in symbols[1:] if not section]


def test_a_library_call_is_detected_as_an_undefined_symbol():
    text = "define float @f(float %x) {\n%y = call float @llvm.floor.f32(float %x)\nret float %y\n}"
    assert find_undefined_symbols(compiler.compile_object(compiler.KernelIR("f", text, (), SSE))) == [b"floorf"]


SSE = Machine("x86_64-unknown-linux-gnu", "x86-64", "", 16, 16)
MACHINES = {
    "sse": SSE,
    "avx2": replace(SSE, cpu="x86-64-v3", vector_bytes=32),
    "avx512": Machine(SSE.triple, "znver4", "", 64, 32, has_bf16=True),
    "neon": NEON,
}
MACHINES |= {
    f"windows-{name}": replace(machine, triple=machine.triple.replace("unknown-linux-gnu", "pc-windows-msvc"))
    for name, machine in MACHINES.items()
}
# ELF sections only, and no unwind table.
EXPECTED_SECTION = re.compile(rb"\.(strtab|symtab|note\.GNU-stack|(rela\.)?(text|rodata)(\.cst\d+)?)")


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("itemsize", [4, 8])
def test_every_kernel_is_self_contained_and_loads(machine, itemsize):
    regions = {
        compiler.build_kernel(machine, 4, emit)
        for emit in (emit_driver, emit_fisher_yates, emit_thread_main, emit_fork_join)
    }
    matmul_format = CpuBackend(machine).fastest_matmul_format if itemsize == 4 else "native"
    for architecture, step_config, batch_size, is_sparse in CASES.values():
        buffers = tuple(parameter.buffer for parameter in architecture.parameters)
        for plan in (
            build_training_plan(architecture, step_config, is_sparse),
            build_forward_plan(architecture, is_sparse=is_sparse),
        ):
            config = ProgramConfig(plan, buffers, machine, itemsize, batch_size, matmul_format)
            regions.update(build_image(config, 2).regions)
    kernels = [region for region in regions if isinstance(region, compiler.KernelIR)]
    objects = [compiler._get_object_code(kernel) for kernel in kernels]
    assert len(objects) > 30
    assert [name for code in objects for name in find_undefined_symbols(code)] == []
    section_names = {name for code in objects for name in read_sections(code) if name}
    assert [name for name in section_names if not EXPECTED_SECTION.fullmatch(name)] == []
    if machine.is_x86 == get_host_machine().is_x86:
        assert all(map(compiler.load_kernel, kernels))


def emit_comparison_with_constant(builder):
    address = builder.get_pointer_argument("values")
    address.store((address.load(builder.vector_type) < 3.0).to_bitmask())


@pytest.mark.skipif(not get_host_machine().is_x86, reason="needs an x86 processor")
def test_a_windows_kernel_with_a_negative_relocation_addend_loads():
    """An immediate follows the displacement in `cmpps`, which makes the addend -1 in COFF."""
    kernel = compiler.build_kernel(MACHINES["windows-sse"], 4, emit_comparison_with_constant)
    with llvm.parse_assembly(kernel.text) as module:
        assert re.search(
            r"cmp\w+ps\s+\S+\(%rip\)", compiler._create_target_machine(kernel.machine).emit_assembly(module)
        )
    assert compiler.load_kernel(kernel)


def emit_large_frame(builder):
    with builder.if_then(builder.get_argument("count") > 0):
        builder.call(VOID, builder.get_pointer_argument("callback"), builder.allocate_stack(10 * 4096))


def test_a_windows_kernel_uses_the_win64_abi_and_probes_its_stack():
    machine = MACHINES["windows-sse"]
    with llvm.parse_assembly(compiler.build_kernel(machine, 4, emit_large_frame).text) as module:
        assembly = compiler._create_target_machine(machine).emit_assembly(module)
    probe = re.search(r"subq\s+\$4096, %rsp\s+movq\s+\$0, \(%rsp\)", assembly)
    # The probe loop overwrites r11, so it must come before any value is loaded.
    assert probe.end() < assembly.index("%rcx")
    assert "%rdi" not in assembly
