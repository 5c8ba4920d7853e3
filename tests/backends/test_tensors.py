"""The PyTorch back ends, on CPU tensors and on a GPU if available."""

import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from cuda_on_host import ALL_OPERATION_LAYERS
from engines import TENSOR_DEVICES, assert_same_training, create_random_data, create_random_parameters, train_on_backend

from flashmlp import Dense, Embedding, FlashMLPError, MLPRegressor, Network, TabularClassifier
from flashmlp.backends import get_backend
from flashmlp.ensembles.executors import GpuMemberExecutor, ThreadMemberExecutor
from flashmlp.errors import DivergenceError
from flashmlp.formulas.activations import ACTIVATIONS
from flashmlp.formulas.losses import LOSSES
from flashmlp.formulas.schedules import warmup_cosine
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.model.architecture import Architecture
from flashmlp.planning.plans import StepConfig
from flashmlp.training import optimizer
from flashmlp.training.config import OptimizerConfig
from flashmlp.training.dataset import Dataset
from flashmlp.training.members import member
from flashmlp.training.members.specs import Candidate, MemberSpec
from flashmlp.training.optimizer import Optimizer

parametrize_tensor_devices = pytest.mark.parametrize("device", TENSOR_DEVICES)
parametrize_cuda = pytest.mark.parametrize("device", TENSOR_DEVICES[1:])
X = np.random.default_rng(0).normal(size=(90, 4))
Y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2]
ADAM = OptimizerConfig("adam", 0.01, 16, beta_1=0.9, beta_2=0.99, epsilon=1e-3)
SMALL_ARCHITECTURE = Architecture.build(4, [Dense(9, "tanh", 0.2)], "squared_error", 1)


def assert_matches_numpy(device, architecture, step_config, data, batch_size, tolerance=1e-9, **options):
    runs = [
        train_on_backend(name, architecture, step_config, data, batch_size, **options) for name in (device, "numpy")
    ]
    assert_same_training(*runs, tolerance)


def fit_network(device, **options):
    return Network([9], **{"epochs": 3, "random_state": 0, "device": device} | options).fit(X, Y)


@parametrize_tensor_devices
@pytest.mark.parametrize("loss", LOSSES)
def test_loss_matches_numpy(device, loss):
    architecture = Architecture.build(3, [Dense(5)], loss, 2)
    assert_matches_numpy(
        device, architecture, StepConfig("rmsprop", has_sample_weight=True), create_random_data(architecture, 23), 9
    )


@parametrize_tensor_devices
def test_activations_match_numpy(device):
    layers = [Dense(6, name) for name in ACTIVATIONS] + [Dense(6, lambda z: np.log1p(z * z) + (z <= 0))]
    architecture = Architecture.build(3, layers, "squared_error", 1)
    assert_matches_numpy(device, architecture, StepConfig("momentum"), create_random_data(architecture, 23), 9)


@parametrize_tensor_devices
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-5)])
@pytest.mark.parametrize(
    "step_config", [StepConfig("sgd", has_l2_penalty=True), StepConfig("sgd", has_gradient_clipping=True)]
)
def test_cublas_matmuls_match_numpy(device, dtype, tolerance, step_config):
    architecture = Architecture.build(301, [Dense(530, "tanh", 0.1), Dense(270, "tanh")], "softmax", 5)
    assert_matches_numpy(
        device, architecture, step_config, create_random_data(architecture, 301), 290, tolerance, dtype=dtype
    )


@parametrize_tensor_devices
def test_large_embedding_matches_numpy(device):
    architecture = Architecture.build(2, [Embedding((2, 1001), 7)], "squared_error", 1)
    data = create_random_data(architecture, 150) | {
        "x": 1.0 * np.random.default_rng(0).integers((2, 1001), size=(150, 2))
    }
    assert_matches_numpy(device, architecture, StepConfig("adam"), data, 70)


@parametrize_tensor_devices
@pytest.mark.parametrize("batch_size", [7, 1101])
def test_all_operations_match_numpy(device, batch_size):
    architecture = Architecture.build(3, ALL_OPERATION_LAYERS, "softmax", 3)
    data = create_random_data(architecture, batch_size + 3)
    data["x"][:, 2] = np.arange(batch_size + 3) % 7
    assert_matches_numpy(
        device,
        architecture,
        StepConfig("adam", has_sample_weight=True, has_l2_penalty=True, has_gradient_clipping=True),
        data,
        batch_size,
    )


@parametrize_cuda
def test_matmul_precision_ignores_pytorch_tf32_setting(device, monkeypatch):
    import torch

    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    architecture = Architecture.build(512, [Dense(512, "tanh")], "squared_error", 8)
    run = architecture, StepConfig("lbfgs"), create_random_data(architecture, 256), 256
    exact = train_on_backend("numpy", *run)[1]["total"]["dense1.weight"]
    errors = []
    for matmul_format in "native", "bfloat16":
        actual = train_on_backend(device, *run, dtype=np.float32, matmul_format=matmul_format)[1]["total"][
            "dense1.weight"
        ]
        errors.append(np.linalg.norm(actual - exact) / np.linalg.norm(exact))
    assert errors[0] < 3e-6 and 3e-5 < errors[1] < 1e-2
    assert torch.backends.cuda.matmul.allow_tf32


@parametrize_tensor_devices
@pytest.mark.parametrize("options", [{"dropout": 0.2, "batch_size": 2}, {"optimizer": "lbfgs"}, {"patience": 1}])
def test_fit_matches_cpu(device, options):
    actual, expected = (fit_network(name, **options) for name in (device, "cpu"))
    np.testing.assert_allclose(actual.loss_curve_, expected.loss_curve_, rtol=1e-8)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), atol=1e-8)


@parametrize_tensor_devices
def test_weight_edits_and_partial_fit_match_cpu(device):
    def halve_weights(epoch):
        epoch.network.weights["dense1.weight"][...] *= 0.5

    actual, expected = (
        fit_network(name, callback=halve_weights).partial_fit(X[:50], Y[:50]) for name in (device, "cpu")
    )
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), atol=1e-9)


@parametrize_tensor_devices
def test_partial_fit_accepts_any_row_count_and_layout(device):
    actual, expected = (MLPRegressor([9], random_state=0, batch_size=8, device=name) for name in (device, "cpu"))
    read_only = np.asfortranarray(X, np.float32)
    read_only.flags.writeable = False
    for x, y in ((X[:20], Y[:20]), (read_only, Y), (X[::-2], Y[::-2])):
        np.testing.assert_allclose(*(model.partial_fit(x, y).predict(X) for model in (actual, expected)), atol=1e-9)


@parametrize_tensor_devices
@pytest.mark.parametrize(("shape", "axis"), [((90, 4), None), ((1, 4), 0), ((90, 1), 1), ((1, 1), None)])
def test_arrays_with_negative_strides_train(device, shape, axis):
    # NumPy flags an array as contiguous whatever the stride of an axis of length 1.
    architecture = Architecture.build(shape[1], [Dense(5)], "squared_error", 1)
    data = {name: np.flip(values, axis) for name, values in create_random_data(architecture, shape[0]).items()}
    assert_matches_numpy(device, architecture, StepConfig("sgd"), data, min(shape[0], 32))


@parametrize_cuda
def test_training_continues_after_a_failed_capture(device, monkeypatch):
    from flashmlp.backends.cuda.driver import CudaDevice

    expected = fit_network(device)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(CudaDevice, "launch_kernel", lambda *_: 1 / 0)
        fit_network(device)
    assert gc.isenabled()
    np.testing.assert_array_equal(fit_network(device).weights.flat, expected.weights.flat)


@parametrize_cuda
def test_trainer_can_be_finalized_during_a_capture(device, monkeypatch):
    from flashmlp.backends.cuda.driver import CudaDevice

    expected, launch_kernel = fit_network(device), CudaDevice.launch_kernel
    solver = Optimizer(FittedNetwork(SMALL_ARCHITECTURE, create_random_parameters(SMALL_ARCHITECTURE), device), ADAM)
    solver.set_dataset(Dataset(X, Y[:, None]), 1)
    solver.run_batches(np.arange(90, dtype=np.int32)[None])
    monkeypatch.setattr(
        CudaDevice, "launch_kernel", lambda *arguments: (solver.release_workspace(), launch_kernel(*arguments))
    )
    np.testing.assert_array_equal(fit_network(device).weights.flat, expected.weights.flat)
    assert solver.slots["mean"].pending_download is None and solver.slots["mean"].flat.any()


@parametrize_cuda
def test_ptx_for_an_older_architecture_trains(device, monkeypatch):
    from flashmlp.backends.cuda.driver import get_current_device

    monkeypatch.setattr(get_current_device(), "_target", "compute_75")
    monkeypatch.setattr(get_current_device(), "_modules", {})
    assert_matches_numpy(device, SMALL_ARCHITECTURE, StepConfig("adam"), create_random_data(SMALL_ARCHITECTURE, 23), 9)


@parametrize_tensor_devices
def test_optimizer_state_is_downloaded_lazily(device):
    actual, expected = (
        Optimizer(FittedNetwork(SMALL_ARCHITECTURE, create_random_parameters(SMALL_ARCHITECTURE), name), ADAM)
        for name in (device, "cpu")
    )
    order, copies = np.arange(90, dtype=np.int32)[None], []
    for solver in (actual, expected):
        solver.set_dataset(Dataset(X, Y[:, None]), 1)
        solver.run_batches(order)
        solver.slots["mean"].flat *= 3
        solver.run_batches(order)
        assert (solver.slots["mean"].pending_download is not None) == (solver is actual)
        copies.append(pickle.loads(pickle.dumps(solver)))
        solver.run_batches(order)
        solver.release_workspace()
        assert solver.slots["mean"].pending_download is None
    for actual_item, expected_item in ((actual, expected), copies):
        np.testing.assert_allclose(actual_item.slots["mean"].flat, expected_item.slots["mean"].flat, atol=1e-12)


@parametrize_tensor_devices
def test_concurrent_fits_are_bitwise_identical(device):
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda _: fit_network(device, dropout=0.1), range(3)))
    assert len({(model.weights.flat.tobytes(), *model.loss_curve_) for model in models}) == 1


def create_specs(device, width=9, precision="float64"):
    architecture = Architecture.build(4, [Dense(width, "tanh", 0.2), Dense(width, "tanh")], "squared_error", 1)
    first = Candidate(architecture, replace(ADAM, schedule=warmup_cosine), 7, (0.1,), (2.0,), precision, device)
    candidates = [
        first,
        replace(first, architecture=SMALL_ARCHITECTURE),
        replace(first, optimizer_config=replace(ADAM, learning_rate=0.003)),
    ]
    folds = np.array_split(np.arange(89, dtype=np.int32), 2)
    return [MemberSpec(c, folds[k], folds[1 - k], 10 * i + k) for i, c in enumerate(candidates) for k in range(2)]


@parametrize_tensor_devices
@pytest.mark.parametrize("width", [9, 400])
def test_batched_members_match_members_trained_alone(device, width, monkeypatch):
    monkeypatch.setattr(optimizer, "MAX_STEPS_PER_CALL", 4)  # Each round takes several runs.
    dataset, fractions = Dataset(X, Y[:, None], np.linspace(1, 2, 90)), []
    actual = GpuMemberExecutor(get_backend(device), dataset, 2).train_members(
        create_specs(device, width), np.inf, fractions.append
    )
    expected = ThreadMemberExecutor(dataset, 1).train_members(create_specs("cpu", width), np.inf, lambda fraction: None)
    for actual_item, expected_item in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_item.predictions, expected_item.predictions, atol=1e-7)
        np.testing.assert_allclose(
            actual_item.loss_curves["training"], expected_item.loss_curves["training"], rtol=1e-4
        )
    assert fractions == sorted(fractions) and fractions[-1] == pytest.approx(1)


@parametrize_tensor_devices
def test_batched_members_keep_state_after_float32_fallback(device, monkeypatch):
    executor, specs = GpuMemberExecutor(get_backend(device), Dataset(X, Y[:, None]), 1), create_specs(device)[:2]
    expected = executor.train_members(specs, np.inf, lambda fraction: None)
    monkeypatch.setattr(member, "compute_low_precision_threshold", lambda *_, **__: 1e9)
    for actual_item, expected_item in zip(
        executor.train_members(specs, np.inf, lambda fraction: None), expected, strict=True
    ):
        np.testing.assert_array_equal(actual_item.predictions, expected_item.predictions)


@parametrize_tensor_devices
def test_batched_members_finish_after_the_deadline(device):
    trained = GpuMemberExecutor(get_backend(device), Dataset(X, Y[:, None]), 1).train_members(
        create_specs(device), 0, lambda fraction: None
    )
    assert [len(result.loss_curves["epoch"]) for result in trained] == [1] * 6
    assert all(np.isfinite(result.predictions).all() for result in trained)


@parametrize_tensor_devices
def test_tabular_model_trains_and_loads_without_pytorch(device, tmp_path):
    labels = np.digitize(X[:, 0], [-0.5, 0.5])
    model = TabularClassifier("fast", hidden=[16], epochs=16, random_state=0, device=device).fit(X, labels)
    assert model.oof_score_ > 0.7
    model.save(tmp_path / "model")
    (tmp_path / "pickle").write_bytes(pickle.dumps((X, model.predict_proba(X), model, fit_network(device))))
    script = """
import pickle, sys
class NoTorch:
    def find_spec(self, name, *rest):
        if name == "torch":
            raise ImportError
sys.meta_path.insert(0, NoTorch())
import flashmlp, pytest
X, expected, model, network = pickle.load(open("pickle", "rb"))
assert (flashmlp.load("model").predict_proba(X) == expected).all() and (model.predict_proba(X) == expected).all()
assert network.predict(X).shape == (90,)
with pytest.raises(flashmlp.FlashMLPError, match="needs PyTorch: pip install"):
    flashmlp.TabularRegressor(device='cuda').fit("not read.csv", "y")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@parametrize_tensor_devices
def test_divergence_and_sparse_input_are_errors(device):
    with pytest.raises(DivergenceError):
        fit_network(device, optimizer="sgd", learning_rate=1e6, epochs=30)
    with pytest.raises(FlashMLPError, match="no sparse input"):
        Network(device=device).fit(scipy.sparse.csr_array(X), Y)


def test_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch").cuda, "is_available", lambda: False)
    get_backend.cache_clear()
    with pytest.raises(FlashMLPError, match=r"needs a GPU, but PyTorch .*use device='cpu'"):
        fit_network("cuda")
