"""The same workload for flashmlp and for each other library, tuned. Each entry returns the function to time.

flashmlp and scikit-learn are timed through a whole `fit`. For the others, setup and compilation are excluded.
"""

from functools import partial
from importlib import import_module
from itertools import pairwise

import numpy as np

EPOCH_COUNT = 4


def parse_shape(shape):
    """Return the layer sizes and the batch size from a string such as 20-100-1@200."""
    layer_sizes, _, batch_size = shape.partition("@")
    return [int(size) for size in layer_sizes.split("-")], int(batch_size)


def create_workload(layer_sizes, batch_size):
    weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise(layer_sizes))
    row_count = max(batch_size * 10, min(int(2e10 / 6 / weight_count), 60_000)) // batch_size * batch_size
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, layer_sizes[0]), dtype=np.float32)
    if layer_sizes[-1] == 1:
        return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2]
    return X, (X @ rng.standard_normal((layer_sizes[0], layer_sizes[-1]))).argmax(1)


def create_estimator(package, layer_sizes, batch_size, **options):
    estimator_class = getattr(import_module(package), "MLPRegressor" if layer_sizes[-1] == 1 else "MLPClassifier")
    return estimator_class(
        hidden_layer_sizes=tuple(layer_sizes[1:-1]),
        batch_size=batch_size,
        max_iter=EPOCH_COUNT,
        random_state=0,
        **options,
    )


def prepare_estimator_training(package, layer_sizes, batch_size, X, y, **options):
    def run_fit():
        model = create_estimator(package, layer_sizes, batch_size, **options).fit(X, y)
        assert model.n_iter_ == EPOCH_COUNT and model.loss_curve_[-1] < model.loss_curve_[0], (
            "the loss did not decrease"
        )

    return run_fit


def create_torch_trainer(layer_sizes, batch_size, X, y, uses_bf16=False):
    """Return a function that trains for one more epoch, and one that computes logits."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    modules = [module for shape in pairwise(layer_sizes) for module in (nn.Linear(*shape), nn.ReLU())]
    network = nn.Sequential(*modules[:-1])
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    X, y = torch.from_numpy(X), torch.from_numpy(y[:, None] if layer_sizes[-1] == 1 else y)
    loss = nn.functional.mse_loss if layer_sizes[-1] == 1 else nn.functional.cross_entropy

    def run_epoch():
        for row_indices in torch.randperm(len(X)).view(-1, batch_size):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=uses_bf16):
                logits = network(X[row_indices])
            loss(logits.float(), y[row_indices]).backward()
            optimizer.step()

    return run_epoch, lambda x: network(torch.from_numpy(x)).detach().numpy()


def create_jax_trainer(layer_sizes, batch_size, X, y):
    """As `create_torch_trainer`. An epoch is one compiled scan, the fastest of the variants that were measured."""
    import jax
    import jax.numpy as jnp
    import optax

    rng, adam, X, y = np.random.default_rng(0), optax.adam(1e-3), jnp.array(X), jnp.array(y)
    initial_params = [
        (jnp.array(rng.standard_normal((fan_in, fan_out), np.float32) / fan_in**0.5), jnp.zeros(fan_out))
        for fan_in, fan_out in pairwise(layer_sizes)
    ]
    state = [(initial_params, adam.init(initial_params))]

    def compute_logits(params, activations):
        for weight, bias in params[:-1]:
            activations = jax.nn.relu(activations @ weight + bias)
        return activations @ params[-1][0] + params[-1][1]

    def compute_loss(params, activations, target):
        if layer_sizes[-1] == 1:
            return ((compute_logits(params, activations)[:, 0] - target) ** 2).mean()
        return optax.softmax_cross_entropy_with_integer_labels(compute_logits(params, activations), target).mean()

    def scan_batches(carry, batch_indices, X, y):
        def run_step(carry, row_indices):
            update, moments = adam.update(jax.grad(compute_loss)(carry[0], X[row_indices], y[row_indices]), carry[1])
            return (optax.apply_updates(carry[0], update), moments), None

        return jax.lax.scan(run_step, carry, batch_indices)[0]

    compiled = jax.jit(scan_batches).lower(state[0], np.arange(len(X)).reshape(-1, batch_size), X, y).compile()

    def run_epoch():
        state[0] = jax.block_until_ready(compiled(state[0], rng.permutation(len(X)).reshape(-1, batch_size), X, y))

    return run_epoch, lambda x: np.asarray(compute_logits(state[0][0], x))


def prepare_epoch_training(create_trainer, *args, **options):
    run_epoch, _ = create_trainer(*args, **options)
    return lambda: [run_epoch() for _ in range(EPOCH_COUNT)]


def _fit_estimator(package, layer_sizes, batch_size, X, y, **options):
    """Fit on enough rows to include every class."""
    row_count = max(4 * batch_size, layer_sizes[-1])
    targets = y[:row_count] if layer_sizes[-1] == 1 else np.arange(row_count) % layer_sizes[-1]
    return create_estimator(package, layer_sizes, batch_size, **options).fit(X[:row_count].astype(np.float32), targets)


def prepare_estimator_prediction(package, layer_sizes, batch_size, X, y, **options):
    model = _fit_estimator(package, layer_sizes, batch_size, X, y, **options)
    return model.predict if layer_sizes[-1] == 1 else model.predict_proba


def prepare_onnxruntime_prediction(layer_sizes, batch_size, X, y):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    model = _fit_estimator("sklearn.neural_network", layer_sizes, batch_size, X, y)
    nodes, weights, last_index = [], [], len(layer_sizes) - 2
    for i, (weight, bias) in enumerate(zip(model.coefs_, model.intercepts_, strict=True)):
        weights += [numpy_helper.from_array(weight, f"w{i}"), numpy_helper.from_array(bias, f"b{i}")]
        activation = "Relu" if i < last_index else {1: "Identity", 2: "Sigmoid"}.get(layer_sizes[-1], "Softmax")
        nodes += [helper.make_node("Gemm", [f"h{i}", f"w{i}", f"b{i}"], [f"z{i}"])]
        nodes += [helper.make_node(activation, [f"z{i}"], [f"h{i + 1}"])]
    widths = {0: layer_sizes[0], last_index + 1: model.n_outputs_}
    value_infos = [
        [helper.make_tensor_value_info(f"h{i}", TensorProto.FLOAT, [None, width])] for i, width in widths.items()
    ]
    graph = helper.make_graph(nodes, "mlp", *value_infos, weights)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return lambda X: session.run(None, {"h0": np.asarray(X, np.float32)})


TRAINING_CONTENDERS = {
    "flashmlp": partial(prepare_estimator_training, "flashmlp"),
    "flashmlp float32": partial(prepare_estimator_training, "flashmlp", precision="float32"),
    "flashmlp AVX2": partial(prepare_estimator_training, "flashmlp", device="avx2"),
    "scikit-learn": partial(prepare_estimator_training, "sklearn.neural_network"),
    "PyTorch": partial(prepare_epoch_training, create_torch_trainer),
    "PyTorch bfloat16": partial(prepare_epoch_training, create_torch_trainer, uses_bf16=True),
    "JAX": partial(prepare_epoch_training, create_jax_trainer),
}
PREDICTION_CONTENDERS = {
    "flashmlp": partial(prepare_estimator_prediction, "flashmlp"),
    "flashmlp AVX2": partial(prepare_estimator_prediction, "flashmlp", device="avx2"),
    "scikit-learn": partial(prepare_estimator_prediction, "sklearn.neural_network"),
    "ONNX Runtime": prepare_onnxruntime_prediction,
}
