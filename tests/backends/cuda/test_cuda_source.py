"""The CUDA back end without a GPU: kernels on a fake device, the real NVRTC, and a mock driver."""

import gc
import shutil
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from cuda_on_host import ALL_OPERATION_LAYERS, install_fake_cuda
from engines import assert_same_training, create_random_data, train_on_backend

from flashmlp import Dense, FlashMLPError
from flashmlp.backends.cuda import kernels
from flashmlp.model.architecture import Architecture
from flashmlp.planning.plans import StepConfig, build_training_plan


@pytest.fixture
def driver():
    if not pytest.importorskip("torch").version.cuda:
        pytest.skip("NVRTC comes with PyTorch's CUDA build")
    from flashmlp.backends.cuda import driver

    return driver


def build_sgd_program(layers, input_count=8):
    architecture = Architecture.build(input_count, layers, "softmax", 3)
    buffers = tuple(parameter.buffer for parameter in architecture.parameters)
    config = kernels.ProgramConfig(buffers, ("parameters",), 4, 128, member_count=1)
    return kernels.Program(build_training_plan(architecture, StepConfig("sgd")), config)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="the fake device needs g++ on Linux")
@pytest.mark.parametrize(
    ("dtype", "max_fused_multiply_adds", "tolerance"), [(np.float64, 2**25, 1e-10), (np.float32, 50_000, 1e-4)]
)
def test_kernels_match_numpy(monkeypatch, tmp_path, dtype, max_fused_multiply_adds, tolerance):
    pytest.importorskip("torch")
    install_fake_cuda(monkeypatch, tmp_path)
    monkeypatch.setattr(kernels, "MAX_FUSED_MULTIPLY_ADDS", max_fused_multiply_adds)
    architecture = Architecture.build(3, ALL_OPERATION_LAYERS, "softmax", 3)
    data = create_random_data(architecture, 25)
    data["x"][:, 2] = np.arange(25) % 7
    step_config = StepConfig(
        "adam", has_sample_weight=True, has_l2_penalty=True, has_gradient_clipping=dtype == np.float64
    )
    results = (
        train_on_backend(device, architecture, step_config, data, 7, dtype=dtype) for device in ("torch", "numpy")
    )
    assert_same_training(*results, tolerance)


@pytest.mark.parametrize(("width", "launch_count"), [(64, 2), (1024, 7)])
def test_launch_count_per_step(width, launch_count):
    assert len(build_sgd_program([Dense(width), Dense(width)]).calls) == launch_count


def test_nvrtc_emits_a_cubin_for_a_supported_gpu(driver):
    source = build_sgd_program(ALL_OPERATION_LAYERS, input_count=3).source
    assert driver.compile_source(source, driver.select_target((9, 0))).startswith(b"\x7fELF")


def test_nvrtc_emits_ptx_for_a_gpu_newer_than_the_compiler(driver):
    target = driver.select_target((99, 0))
    ptx = driver.compile_source(build_sgd_program([]).source, target)
    assert target.startswith("compute_") and b".entry kernel0" in ptx and ptx.endswith(b"\0")


def test_gpu_older_than_the_compiler_is_an_error(driver):
    with pytest.raises(FlashMLPError, match=r"compute capability 3\.5, but the installed NVRTC needs at least \d"):
        driver.select_target((3, 5))


def test_missing_library_is_an_error(driver, monkeypatch):
    from cuda import pathfinder

    error = pathfinder.DynamicLibNotFoundError("no libnvrtc.so.13")
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", Mock(side_effect=error))
    driver._load_library.cache_clear()
    with pytest.raises(FlashMLPError, match="can't load NVIDIA's nvrtc library: no libnvrtc"):
        driver.select_target((9, 0))


@pytest.mark.parametrize("failing_function", ["cuStreamBeginCapture_v2", "cuLaunchKernel", "cuStreamEndCapture"])
def test_failed_capture_is_ended_and_leaves_garbage_collection_enabled(driver, monkeypatch, failing_function):
    monkeypatch.setattr(driver.torch.cuda, "get_device_capability", lambda _: (9, 0))
    device, library = driver.CudaDevice(0), Mock()
    for function in ("cuStreamCreate", "cuStreamBeginCapture_v2", "cuLaunchKernel", "cuStreamEndCapture"):
        getattr(library, function).return_value = int(function == failing_function)
    monkeypatch.setattr(driver, "_load_library", lambda name: library)
    with pytest.raises(RuntimeError, match=failing_function):
        device.capture_graph(lambda: device.launch_kernel(None, (1, 1), 1, [0]), None)
    assert gc.isenabled() and not device._capture_lock.locked()
    assert library.cuStreamEndCapture.called == library.cuLaunchKernel.called
