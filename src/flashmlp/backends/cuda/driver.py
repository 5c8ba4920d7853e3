"""Bindings to the CUDA driver, and to the NVRTC and cuBLAS libraries that PyTorch installs."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch

from flashmlp.errors import FlashMLPError, create_missing_extra_error

CUBLAS_WORKSPACE_BYTES = 32 << 20
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CUBLAS_GEMM_DEFAULT = -1
# By precision: the C type of alpha and beta, the cudaDataType, and the cublasComputeType (64F, 32F, 32F_FAST_16BF).
_GEMM_TYPES: dict[str, tuple[Any, int, int]] = {
    "float64": (ctypes.c_double, 1, 70),
    "float32": (ctypes.c_float, 0, 68),
    "bfloat16": (ctypes.c_float, 0, 75),
}


@cache
def _load_library(name: str) -> ctypes.CDLL:
    """Wheels are not on the loader's search path. Pathfinder finds them, and NVRTC's builtins library too."""
    try:
        from cuda import pathfinder
    except ImportError:
        raise create_missing_extra_error("device='cuda' needs cuda-pathfinder", "gpu") from None
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise FlashMLPError(f"device='cuda' can't load NVIDIA's {name} library: {error}") from None


def _call_checked(library: str, function: str, *arguments: Any) -> None:
    if status := getattr(_load_library(library), function)(*arguments):
        raise RuntimeError(f"{function} failed with status {status}.")


def select_target(capability: tuple[int, int]) -> str:
    """Return NVRTC's target for a compute capability: sm_XY for machine code, or compute_XY for PTX."""
    _call_checked("nvrtc", "nvrtcGetNumSupportedArchs", byref(count := c_int()))
    _call_checked("nvrtc", "nvrtcGetSupportedArchs", supported := (c_int * count.value)())
    major, minor = capability
    architecture = 10 * major + minor
    if architecture in supported:
        return f"sm_{architecture}"
    if architecture < min(supported):
        raise FlashMLPError(
            f"The GPU has compute capability {major}.{minor}, but the installed NVRTC needs at least "
            f"{min(supported) / 10}. Install a PyTorch build for an older CUDA version, or use device='cpu'."
        )
    # The driver compiles the PTX of any older architecture when it loads the module.
    return f"compute_{max(older for older in supported if older < architecture)}"


def compile_source(source: str, target: str) -> bytes:
    """Return a cubin, or null-terminated PTX if `target` is a virtual architecture."""
    program, size = c_void_p(), c_size_t()

    def get_output(kind: str) -> bytes:
        _call_checked("nvrtc", f"nvrtcGet{kind}Size", program, byref(size))
        _call_checked("nvrtc", f"nvrtcGet{kind}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    options = (ctypes.c_char_p * 3)(f"--gpu-architecture={target}".encode(), b"--std=c++17", b"-w")
    _call_checked("nvrtc", "nvrtcCreateProgram", byref(program), source.encode(), b"step.cu", 0, None, None)
    try:
        if _load_library("nvrtc").nvrtcCompileProgram(program, len(options), options):
            raise RuntimeError(f"NVRTC failed to compile for {target}: {get_output('ProgramLog').decode()}")
        return get_output("CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        _call_checked("nvrtc", "nvrtcDestroyProgram", byref(program))


class StridedBatch(NamedTuple):
    """One row-major matrix per member. Strides count elements."""

    address: int
    row_stride: int
    member_stride: int
    is_transposed: bool = False


class CudaGraph:
    """An instantiated graph."""

    def __init__(self, template: c_void_p) -> None:
        self._handle = c_void_p()
        _call_checked("cuda", "cuGraphInstantiateWithFlags", byref(self._handle), template, c_uint64(0))
        weakref.finalize(self, _load_library("cuda").cuGraphExecDestroy, self._handle).atexit = False

    def launch(self, stream: torch.cuda.Stream) -> None:
        _call_checked("cuda", "cuGraphLaunch", self._handle, c_void_p(stream.cuda_stream))


class CudaDevice:
    """One GPU. Graphs are captured on a private stream, so they never record another thread's or a finalizer's work."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._target = select_target(torch.cuda.get_device_capability(index))
        self._capture_lock = threading.Lock()
        self._capture_stream, self._cublas_handle = c_void_p(), c_void_p()
        self._idle_streams: list[torch.cuda.Stream] = []
        self._modules: dict[str, c_void_p] = {}

    def acquire_stream(self, owner: object) -> torch.cuda.Stream:
        """Return a stream for the lifetime of `owner`. Streams are reused because PyTorch caches memory per stream."""
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            stream = torch.cuda.Stream(self.index)  # type: ignore[no-untyped-call]
        weakref.finalize(owner, self._idle_streams.append, stream)
        return stream

    def load_kernels(self, source: str, names: Sequence[str]) -> dict[str, c_void_p]:
        """Compile `source` on first use. The device's context must be current."""
        if source not in self._modules:
            image, module = compile_source(source, self._target), c_void_p()
            with self._capture_lock:  # Loading may synchronize the context, which is invalid during a capture.
                _call_checked("cuda", "cuModuleLoadData", byref(module), image)
            self._modules[source] = module
        kernels = {name: c_void_p() for name in names}
        with self._capture_lock:
            for name, kernel in kernels.items():
                _call_checked("cuda", "cuModuleGetFunction", byref(kernel), self._modules[source], name.encode())
        return kernels

    def capture_graph(self, record: Callable[[], None], cublas_workspace: torch.Tensor | None) -> CudaGraph:
        """Capture the `launch_kernel` and `launch_gemm` calls of `record`. The latter need `cublas_workspace`."""
        with self._capture_lock:
            if not self._capture_stream:
                _call_checked("cuda", "cuStreamCreate", byref(self._capture_stream), CU_STREAM_NON_BLOCKING)
            if cublas_workspace is not None:
                self._prepare_cublas(cublas_workspace)
            # Relaxed mode lets a finalizer on this thread copy or free memory during the capture.
            _call_checked("cuda", "cuStreamBeginCapture_v2", self._capture_stream, CU_STREAM_CAPTURE_MODE_RELAXED)
            template = c_void_p()
            try:
                try:
                    record()
                finally:
                    _call_checked("cuda", "cuStreamEndCapture", self._capture_stream, byref(template))
                return CudaGraph(template)
            finally:
                if template:
                    _call_checked("cuda", "cuGraphDestroy", template)

    def _prepare_cublas(self, workspace: torch.Tensor) -> None:
        """The handle is not PyTorch's, so PyTorch's TF32 settings are neither read nor changed."""
        if not self._cublas_handle:
            _call_checked("cublas", "cublasCreate_v2", byref(self._cublas_handle))
            _call_checked("cublas", "cublasSetStream_v2", self._cublas_handle, self._capture_stream)
        address, size = c_void_p(workspace.data_ptr()), c_size_t(workspace.nbytes)
        _call_checked("cublas", "cublasSetWorkspace_v2", self._cublas_handle, address, size)

    def launch_kernel(self, kernel: c_void_p, grid: tuple[int, int], thread_count: int, words: Sequence[int]) -> None:
        """`words` holds the kernel's arguments, each 64 bits wide."""
        values = (c_int64 * len(words))(*words)
        address = ctypes.addressof(values)
        pointers = (c_void_p * len(words))(*range(address, address + 8 * len(words), 8))
        dimensions = *grid, 1, thread_count, 1, 1
        _call_checked("cuda", "cuLaunchKernel", kernel, *dimensions, 0, self._capture_stream, pointers, None)

    def launch_gemm(
        self, left: StridedBatch, right: StridedBatch, out: StridedBatch, shape: Sequence[int], precision: str
    ) -> None:
        """Compute out = left @ right. `shape` is (member_count, m, n, k)."""
        scalar_type, data_type, compute_type = _GEMM_TYPES[precision]
        member_count, m, n, k = shape
        # cuBLAS is column-major, so it computes out.T = right.T @ left.T.
        a, b, c = ((c_void_p(x.address), data_type, x.row_stride, c_int64(x.member_stride)) for x in (right, left, out))
        layout = int(right.is_transposed), int(left.is_transposed), n, m, k
        operands = byref(scalar_type(1)), *a, *b, byref(scalar_type(0)), *c
        options = member_count, compute_type, CUBLAS_GEMM_DEFAULT
        _call_checked("cublas", "cublasGemmStridedBatchedEx", self._cublas_handle, *layout, *operands, *options)


_create_device = cache(CudaDevice)
_device_lock = threading.Lock()


def get_current_device() -> CudaDevice:
    with _device_lock:  # `cache` alone lets concurrent first calls create one instance each.
        return _create_device(torch.cuda.current_device())
