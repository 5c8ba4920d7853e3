"""A fake CUDA device: g++ compiles the generated source, and NumPy replaces cuBLAS."""

import ctypes
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from flashmlp import Columns, Concat, Dense, Embedding, LayerNorm, Periodic, Scale

# Their training plan has every dense operation. The input has two numbers and one category code.
ALL_OPERATION_LAYERS = [
    Columns(0, 2),
    Scale(),
    Periodic(3, name="waves"),
    Columns(2, 3, inputs="input"),
    Embedding((6,), 2, name="codes"),
    Concat(inputs=["waves", "codes"]),
    Dense(21, "gelu", 0.2),
    LayerNorm(),
]


class FakeCudaDevice:
    index = "cpu"

    def __init__(self, build_directory):
        self._build_directory = build_directory
        self._captured_calls = None

    def acquire_stream(self, owner):
        return SimpleNamespace(synchronize=lambda: None)

    def load_kernels(self, source, names):
        library_path, header = self._build_directory / f"{abs(hash(source))}.so", Path(__file__).with_suffix(".h")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-include", header, "-o", library_path, "-x", "c++", "-"]
        if not library_path.exists():
            subprocess.run(command, input=source.encode(), check=True)
        library = ctypes.CDLL(library_path)
        return {name: (library.launch_kernel, getattr(library, name)) for name in names}

    def capture_graph(self, record, cublas_workspace):
        calls = self._captured_calls = []
        record()
        return SimpleNamespace(launch=lambda stream: [call() for call in calls])

    def launch_kernel(self, kernel, grid, thread_count, words):
        launcher, function = kernel
        self._captured_calls.append(lambda: launcher(function, *grid, thread_count, (ctypes.c_int64 * 10)(*words)))

    def launch_gemm(self, left, right, out, shape, precision):
        (member_count, m, n, k), dtype = shape, np.dtype("f8" if precision == "float64" else "f4")

        def create_view(operand, *matrix_shape):
            strides = (1, operand.row_stride) if operand.is_transposed else (operand.row_stride, 1)
            byte_strides = np.multiply((operand.member_stride, *strides), dtype.itemsize)
            memory = (ctypes.c_char * 2**40).from_address(operand.address)
            return np.ndarray((member_count, *matrix_shape), dtype, memory, 0, byte_strides)

        a, b, c = create_view(left, m, k), create_view(right, k, n), create_view(out, m, n)
        self._captured_calls.append(lambda: np.copyto(c, a @ b))


def install_fake_cuda(monkeypatch, build_directory):
    """Make device="torch" run GraphEngine on a FakeCudaDevice."""
    import torch

    from flashmlp.backends import get_backend
    from flashmlp.backends.cuda import graphs

    device = FakeCudaDevice(build_directory)
    monkeypatch.setitem(vars(get_backend("torch")), "create_engine", graphs.GraphEngine)
    monkeypatch.setattr(graphs, "get_current_device", lambda: device)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
