"""Control where all memory that kernels access is allocated. The patches are permanent, so use a subprocess."""

import ctypes
import mmap
import sys
from types import SimpleNamespace
from typing import NamedTuple

import engines
import numpy as np
import scipy.sparse
from backends.test_backends import EVERY_LAYER, FULL_STEP_CONFIG
from faults.processes import IS_WINDOWS

from flashmlp import Activation, Dense, symbolic
from flashmlp.backends.cpu.lowering import program
from flashmlp.backends.cpu.runtime import autotuning
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.model.architecture import Architecture
from flashmlp.model.parameters import CACHE_LINE_BYTES, round_up_to_cache_lines
from flashmlp.planning.plans import StepConfig

GUARD_BYTES = 1 << 20  # Large, since a wrong row index addresses memory far from the buffer.
PAGE_NOACCESS = 1
MMAP_OPTIONS = {} if IS_WINDOWS else {"flags": mmap.MAP_PRIVATE}


def _protect_pages(address, byte_count):
    address, byte_count = ctypes.c_void_p(address), ctypes.c_size_t(byte_count)
    if IS_WINDOWS:
        assert ctypes.windll.kernel32.VirtualProtect(address, byte_count, PAGE_NOACCESS, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(address, byte_count, 0) == 0


def allocate_with_guard_pages(side, byte_count):
    """Return zeroed bytes whose "start" or "end" is adjacent to a protected page."""
    usable_bytes = -(-byte_count // mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = np.frombuffer(mmap.mmap(-1, usable_bytes + 2 * GUARD_BYTES, **MMAP_OPTIONS), np.uint8)
    for offset in 0, GUARD_BYTES + usable_bytes:
        _protect_pages(mapping.ctypes.data + offset, GUARD_BYTES)
    return mapping[GUARD_BYTES + (usable_bytes - byte_count) * (side == "end") :][:byte_count]


def install_allocator(allocate_zeros):
    """Return a function that copies an array into memory from `allocate_zeros`.

    `allocate_zeros(byte_count)` must align its result to a cache line if `byte_count` is a multiple of one.
    """

    def relocate_array(array):
        copy = allocate_zeros(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    def wrap_constructor(create_array):
        return lambda *arguments: relocate_array(create_array(*arguments))

    def allocate_aligned_zeros(byte_count):
        return allocate_zeros(round_up_to_cache_lines(byte_count))[:byte_count]

    def link_image(image, memory, original_link=program.ProgramImage.link):
        linked_program = original_link(image, memory)
        return linked_program._replace(words=relocate_array(linked_program.words))

    constructors = {
        name: wrap_constructor(getattr(np, name)) for name in ("empty", "zeros", "full", "ascontiguousarray")
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("flashmlp.backends") and hasattr(module, "np"):
            module.np = SimpleNamespace(**vars(np) | constructors)
        if name.startswith("flashmlp") and "allocate_aligned_zeros" in vars(module):
            module.allocate_aligned_zeros = allocate_aligned_zeros
    replace_attribute(program.ProgramImage, "link", link_image)
    replace_attribute(
        program,
        "allocate_scratch",
        lambda byte_counts: [allocate_aligned_zeros(count + 2 * CACHE_LINE_BYTES) for count in byte_counts],
    )
    for name in "MIN_STEP_SECONDS_PER_THREAD", "MIN_SECONDS_PER_NEW_THREAD", "MIN_SECONDS_PER_WARM_THREAD":
        replace_attribute(autotuning, name, 1e-12)
    # Use all the requested workers, however slow they are.
    replace_attribute(
        autotuning.ThreadCountTuner, "select_launch", lambda self, now, max_worker_count: (max_worker_count, 10**6)
    )
    replace_attribute(autotuning.ThreadCountTuner, "record_launch", lambda *_: None)
    return relocate_array


def replace_attribute(owner, name, value):
    """Unlike an assignment, this fails if the attribute does not exist."""
    assert hasattr(owner, name), name
    setattr(owner, name, value)


class Case(NamedTuple):
    architecture: Architecture
    step_config: StepConfig
    batch_size: int
    is_sparse: bool = False


def _build_tanh_network(*widths, loss="squared_error"):
    return Architecture.build(widths[0], [Dense(width, "tanh") for width in widths[1:-1]], loss, widths[-1])


def _apply_every_primitive(z):
    total = np.sin(z) + np.cos(z) + symbolic.erf(z) + np.tanh(z) + np.expm1(-abs(z)) + np.log1p(np.exp(-z * z) * 2)
    return total / np.sqrt(2 + np.log(1 + z * z)) + np.where(z <= 0, np.minimum(z, -1), np.maximum(z, 1)) + (z == 0)


SGD = StepConfig("sgd")
CASES = {
    "every layer": Case(Architecture.build(7, EVERY_LAYER, "softmax", 3), FULL_STEP_CONFIG, 37),
    "every primitive": Case(
        Architecture.build(3, [Dense(5), Activation(_apply_every_primitive)], "mixture", 2), FULL_STEP_CONFIG, 9
    ),
    "clipping": Case(
        _build_tanh_network(9, 18, 2, loss="softmax"),
        StepConfig("nesterov", has_gradient_clipping=True, has_label_smoothing=True),
        3,
    ),
    "single columns": Case(_build_tanh_network(1, 1, 17, 1, 1), SGD, 49),
    "shards": Case(_build_tanh_network(5, 40, 3), SGD, 301),
    "16-bit shards": Case(_build_tanh_network(49, 123, 1), SGD, 509),
    "wide": Case(_build_tanh_network(131, 129, 65, 25), SGD, 291),
    "zero skipping": Case(
        Architecture.build(99, [Dense(101), Dense(209), Dense(83)], "softmax", 2), FULL_STEP_CONFIG, 203
    ),
    "one row": Case(_build_tanh_network(190, 181, 3, loss="softmax"), SGD, 1),
    "few rows": Case(_build_tanh_network(190, 181, 3, loss="softmax"), SGD, 7),
    "sparse": Case(_build_tanh_network(40, 19, 1), SGD, 17, is_sparse=True),
    "sparse column": Case(_build_tanh_network(40, 1), SGD, 17, is_sparse=True),
}


def create_random_case(rng):
    widths = [int(rng.integers(1, rng.choice([3, 20, 140]))) for _ in range(rng.integers(2, 5))]
    return Case(_build_tanh_network(*widths), SGD, int(rng.integers(1, rng.choice([9, 70, 330]))), rng.random() < 0.2)


def run_case(device, case, dtype, relocate_array=np.asarray, thread_count=1, matmul_format="native"):
    """Return the results of training, prediction and differentiation."""
    architecture, step_config, batch_size, is_sparse = case
    data = engines.create_random_data(architecture, 2 * batch_size + (batch_size + 1) // 2)
    data["x"] = data["x"].astype(np.float32 if batch_size % 3 else np.float64)
    x = data["x"] * (data["x"] > 1) if is_sparse else relocate_array(data["x"])
    data = {name: relocate_array(array) for name, array in data.items()} | {
        "x": scipy.sparse.csr_array(x) if is_sparse else x
    }
    losses, memory = engines.train_on_backend(
        device,
        architecture,
        step_config,
        data,
        batch_size,
        dtype=dtype,
        thread_count=thread_count,
        matmul_format=matmul_format,
    )
    network = FittedNetwork(architecture, engines.create_random_parameters(architecture, dtype), device)
    results = [losses, *(parameters.flat for parameters in memory.values()), network.predict(data["x"], thread_count)]
    if not is_sparse:
        results += [
            network.predict(x[:1], thread_count),
            network.predict(relocate_array(x.T).T),
            network.predict(x[::-1]),
        ]
        results += [network.compute_vjp(x, relocate_array(np.ones(architecture.output_count)), thread_count)]
    return [np.array(array) for array in results]


def assert_results_close(actual_results, expected_results, tolerance):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * max(1, np.abs(expected).max()))
