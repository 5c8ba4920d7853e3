"""Back ends run plans. Each is imported on first use, since PyTorch and LLVM are slow to import."""

import warnings
from collections.abc import Callable
from functools import cache, partial

from flashmlp.backends.base import Backend
from flashmlp.errors import FlashMLPError, create_missing_extra_error


def _create_cpu_backend(instruction_set: str) -> Backend:
    from flashmlp.backends.cpu.codegen.compiler import can_execute_jit_code
    from flashmlp.backends.cpu.codegen.machine import get_host_machine
    from flashmlp.backends.cpu.runtime.backend import CpuBackend

    return CpuBackend(get_host_machine(instruction_set)) if can_execute_jit_code() else _fall_back_to_numpy()


@cache
def _fall_back_to_numpy() -> Backend:
    warnings.warn(
        "This process may not map executable memory (systemd's MemoryDenyWriteExecute, SELinux or a similar policy), "
        "so flashmlp uses its slower NumPy back end. Lift the restriction, or pass device='numpy'.",
        RuntimeWarning,
        stacklevel=1,
    )
    return get_backend("numpy")


def _create_numpy_backend() -> Backend:
    from flashmlp.backends.arrays import ArrayBackend

    return ArrayBackend()


def _create_cuda_backend() -> Backend:
    try:
        import torch
    except ImportError:
        raise create_missing_extra_error("device='cuda' needs PyTorch", "gpu") from None
    if not (torch.version.cuda and torch.cuda.is_available()):
        cause = "finds no NVIDIA GPU" if torch.version.cuda else "was built without CUDA"
        raise FlashMLPError(f"device='cuda' needs a GPU, but PyTorch {torch.__version__} {cause}; use device='cpu'.")
    from flashmlp.backends.cuda.graphs import GraphEngine
    from flashmlp.backends.tensors import TensorBackend

    return TensorBackend(GraphEngine, "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "native")


# "avx2" and "sse" restrict the compiled kernels to an older instruction set.
BACKEND_FACTORIES: dict[str, Callable[[], Backend]] = {
    **{name: partial(_create_cpu_backend, name) for name in ("cpu", "avx2", "sse")},
    "numpy": _create_numpy_backend,
    "cuda": _create_cuda_backend,
}


@cache
def get_backend(device: str) -> Backend:
    if device not in BACKEND_FACTORIES:
        raise FlashMLPError(f"Unknown device {device!r}; choose from {', '.join(BACKEND_FACTORIES)}.")
    return BACKEND_FACTORIES[device]()
