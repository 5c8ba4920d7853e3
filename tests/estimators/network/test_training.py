"""What each training option does, against its formula."""

import math

import numpy as np
import pytest
from oracles import assert_gradients, copy_weights, create_problem
from scipy.special import expit, log_softmax

from flashmlp import Dense, DivergenceError, Dropout, Network, output
from flashmlp.formulas.schedules import SCHEDULES

X, Y = create_problem()
on_both_backends = pytest.mark.parametrize("device", ["cpu", "numpy"])


def create_sgd_network(layers=(5,), loss="squared_error", **options):
    defaults = {"optimizer": "sgd", "learning_rate": 0.1, "epochs": 1, "batch_size": None, "random_state": 0}
    activation = "relu" if any(isinstance(layer, Dense) for layer in layers) else "tanh"
    return Network(layers, loss, activation=activation, **defaults | options)


@on_both_backends
def test_sgd_matches_textbook_backpropagation(device):
    x, y = create_problem("sigmoid_squared_error")
    eta, options = 0.3, {"init": "uniform", "bias": "thresholds", "batch_size": 1, "shuffle": False, "epochs": 20}
    network = create_sgd_network(
        [Dense(4, "logistic")], "sigmoid_squared_error", learning_rate=eta, device=device, **options
    )
    v, gamma, w, theta = (
        sign * values for sign, values in zip([1, -1, 1, -1], network.build(3, 2).weights.values(), strict=True)
    )
    assert all(((values > 0) & (values < 1)).all() for values in (v, gamma, w, theta))
    errors = []
    for x_k, y_k in list(zip(x[:, None], y[:, None], strict=True)) * 20:
        b = expit(x_k @ v - gamma)
        y_hat = expit(b @ w - theta)
        g = y_hat * (1 - y_hat) * (y_k - y_hat)
        e = b * (1 - b) * (g @ w.T)
        w, theta, v, gamma = w + eta * b.T @ g, theta - eta * g, v + eta * x_k.T @ e, gamma - eta * e
        errors.append(((y_hat - y_k) ** 2).sum() / 2)
    for actual, expected in zip(network.fit(x, y).weights.values(), (v, -gamma, w, -theta), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(network.loss_curve_, np.reshape(errors, (20, -1)).mean(axis=1), rtol=0, atol=1e-12)


BASE_OPTIONS = {
    "layers": [6],
    "loss": "softmax",
    "dropout": 0.1,
    "weight_decay": 0.1,
    "epochs": 8,
    "learning_rate": 0.1,
}
CHANGED_VALUES = {
    "layers": [7], "loss": "sigmoid", "activation": "tanh", "dropout": 0.3, "init": "he", "bias": 0.1,
    "optimizer": "rmsprop", "learning_rate": 0.2, "schedule": "cosine", "epochs": 9, "batch_size": 8, "shuffle": False,
    "momentum": 0.5, "beta_1": 0.5, "beta_2": 0.5, "epsilon": 0.1, "l1": 0.01, "l2": 0.01, "weight_decay": 0.2,
    "clip_norm": 0.01, "label_smoothing": 0.1, "dropout_schedule": "cosine", "decay_schedule": "cosine",
    "class_weight": {0: 3}, "patience": 2, "validation_fraction": 0.4, "callback": lambda epoch: True,
    "warm_start": True, "random_state": 1, "precision": "float32",
}  # fmt: skip
PREREQUISITES = {"momentum": {"optimizer": "sgd"}, "validation_fraction": {"patience": 2}}


@pytest.mark.parametrize("option", sorted(Network().get_params().keys() - {"device", "n_jobs"}))
def test_every_option_changes_the_result(option):
    x, y = create_problem("softmax", row_count=60)
    defaults = BASE_OPTIONS | {"random_state": 0} | PREREQUISITES.get(option, {})
    baseline, repeated, changed = (
        Network(**defaults | change).fit(x, y).fit(x, y).predict_proba(x)
        for change in ({}, {}, {option: CHANGED_VALUES[option]})
    )
    assert np.array_equal(baseline, repeated)
    assert np.abs(baseline - changed).max() > 1e-9


@pytest.mark.parametrize("batch_size", [1, 5, None])
def test_each_batch_subtracts_its_mean_gradient(batch_size):
    network = create_sgd_network(batch_size=batch_size, shuffle=False).fit(X, Y)
    reference = create_sgd_network().build(3, 2)
    for start in range(0, 12, batch_size or 12):
        rows = slice(start, start + (batch_size or 12))
        for name, gradient in reference.gradients(X[rows], Y[rows]).items():
            reference.weights[name] -= 0.1 * gradient
    np.testing.assert_allclose(network.weights.flat, reference.weights.flat, atol=1e-14)


@on_both_backends
@pytest.mark.parametrize("clip_norm", [0.01, 100])
def test_clipping_and_weight_decay_match_their_formulas(clip_norm, device):
    network = create_sgd_network(clip_norm=clip_norm, weight_decay=0.5, bias=0.3, l2=0.2, device=device).build(3, 2)
    initial_weights, gradients = copy_weights(network), network.gradients(X, Y)
    clip_factor = min(1, clip_norm / math.sqrt(sum((gradient**2).sum() for gradient in gradients.values())))
    for name, weights in network.fit(X, Y).weights.items():
        decay_factor = 1 - 0.1 * 0.5 * name.endswith("weight")
        np.testing.assert_allclose(
            weights, decay_factor * initial_weights[name] - 0.1 * clip_factor * gradients[name], atol=1e-14
        )


def test_objective_includes_penalties_smoothing_and_weights():
    x, y = create_problem("softmax", output_count=3)
    network = create_sgd_network(
        loss="softmax", l1=0.1, l2=0.3, label_smoothing=0.2, class_weight={2: 4}, bias=0.3
    ).build(3, 3)
    sample_weight = 1.0 + np.arange(12)
    losses = -((0.8 * np.eye(3)[y] + 0.2 / 3) * log_softmax(network.activations(x)["output"], axis=1)).sum(axis=1)
    weights = np.concatenate([network.weights[name].ravel() for name in ("dense1.weight", "output.weight")])
    expected = (
        np.average(losses, weights=sample_weight * np.where(y == 2, 4, 1))
        + 0.1 * abs(weights).sum()
        + 0.15 * weights @ weights
    )
    assert network.objective(x, y, sample_weight) == pytest.approx(expected, rel=1e-12)
    assert_gradients(network, x, y, sample_weight)
    assert network.fit(x, y, sample_weight).loss_curve_ == pytest.approx([expected], rel=1e-12)


def test_integer_sample_weight_equals_repeated_rows():
    repeat_counts = np.arange(12) % 3
    weighted = create_sgd_network(epochs=4).fit(X, Y, repeat_counts)
    repeated = create_sgd_network(epochs=4).fit(X.repeat(repeat_counts, 0), Y.repeat(repeat_counts, 0))
    np.testing.assert_allclose(weighted.weights.flat, repeated.weights.flat, atol=1e-14)


def test_warm_start_resets_the_sample_weight_scale():
    scaled, unscaled = (
        create_sgd_network(warm_start=True).fit(X, Y, np.full(12, scale)).fit(X, Y) for scale in (1000.0, 1.0)
    )
    np.testing.assert_allclose(scaled.weights.flat, unscaled.weights.flat, atol=1e-14)


def test_balanced_class_weights_equalize_the_classes():
    network = Network([], "sigmoid", optimizer="lbfgs", class_weight="balanced")
    assert network.fit(np.zeros((10, 1)), [0] * 9 + [1]).predict_proba([[0.0]])[0] == pytest.approx(0.5, abs=1e-6)


SCHEDULE_FORMULAS = {
    "constant": lambda t: 1,
    "step": lambda t: 1 if t < 0.5 else 0.1 if t < 0.75 else 0.01,
    "cosine": lambda t: math.cos(math.pi * t / 2) ** 2,
    "warmup": lambda t: min(0.01 + 10 * t, 1),
    "warmup_cosine": lambda t: 0.01 + 10 * t if t < 0.099 else math.cos(math.pi * max(t - 0.1, 0) / 1.8) ** 2,
    "flat_cosine": lambda t: 1 if t < 0.5 else math.sin(math.pi * t) ** 2,
}


@pytest.mark.parametrize("schedule", [*SCHEDULES, SCHEDULE_FORMULAS["step"]])
def test_schedules_scale_every_step(schedule):
    # The gradient of this loss by the bias is -1, so the bias is the sum of the learning rates.
    biases, data = [], (np.zeros((4, 1)), np.full(4, 1e3))
    network = create_sgd_network([], "absolute_error", schedule=schedule, epochs=8, batch_size=1)
    expected = 0.1 * np.cumsum([SCHEDULE_FORMULAS.get(schedule, schedule)(step / 32) for step in range(32)])
    assert network.fit(*data).weights["output.bias"].item() == pytest.approx(expected[-1])
    network.set_params(callback=lambda epoch: biases.append(epoch.network.weights["output.bias"].item())).fit(*data)
    np.testing.assert_allclose(biases, expected[3::4])


@on_both_backends
@pytest.mark.parametrize("layer", [Dropout(0.25), Dense(2000, "identity", 0.25)])
def test_dropout_preserves_the_mean_and_is_disabled_in_prediction(layer, device):
    width = 1 if isinstance(layer, Dense) else 2000
    network = create_sgd_network([layer], "absolute_error", learning_rate=1e-3, device=device).build(width)
    x = np.ones((1, width))
    network.weights.flat[:] = 0
    if width == 1:
        network.weights["dense1.bias"][...] = 1
    assert (network.hidden_features(x) == 1).all()
    weight_gradient = network.fit(x, [1e6]).weights["output.weight"] / 1e-3
    np.testing.assert_allclose(np.unique(weight_gradient), [0, 1 / 0.75])
    assert (weight_gradient == 0).mean() == pytest.approx(0.25, abs=0.03)
    two_step_weights = network.partial_fit(x, [1e6]).weights["output.weight"]
    assert (two_step_weights == 0).mean() == pytest.approx(0.25**2, abs=0.02)


@pytest.mark.parametrize("layers", [[Dropout(0.3), 5], [Dense(9, "gelu", 0.3), Dense(4, "maxout", 0.3)]])
def test_gradient_under_dropout_matches_finite_differences(layers):
    def take_step(rate, shift=0.0):
        network = create_sgd_network(layers, learning_rate=rate).build(3, 2)
        network.weights.flat[:] += shift
        return network.fit(X, Y)

    gradient = take_step(0).weights.flat - take_step(1).weights.flat
    upper_loss, lower_loss = (take_step(0, scale * gradient).loss_curve_[0] for scale in (1e-6, -1e-6))
    assert (upper_loss - lower_loss) / 2e-6 == pytest.approx(gradient @ gradient, rel=1e-6)


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
def test_early_stopping_keeps_the_best_weights(optimizer):
    validation = create_problem(seed=1)
    network = create_sgd_network([30], optimizer=optimizer, learning_rate=0.01, epochs=500, patience=5).fit(
        X, Y, validation=validation
    )
    curve = network.validation_curve_
    assert len(curve) == len(network.loss_curve_) == np.argmin(curve) + 6 < 500
    assert network.objective(*validation) == pytest.approx(min(curve))


def test_callback_receives_each_epoch_and_may_stop_or_change_the_rate():
    epochs = []
    network = create_sgd_network(epochs=9, callback=lambda epoch: epochs.append(epoch) or epoch.number == 3).fit(
        X, Y, validation=(X, Y)
    )
    assert [epoch[:3] for epoch in epochs] == list(
        zip([1, 2, 3], network.loss_curve_, network.validation_curve_, strict=True)
    )
    network = create_sgd_network(epochs=3, callback=lambda epoch: epoch.network.set_params(learning_rate=0))
    curve = network.fit(X, Y).loss_curve_
    assert curve[0] > curve[1] == pytest.approx(curve[2])


@on_both_backends
def test_divergence_names_its_cause_and_restores_the_state(device):
    network = create_sgd_network([], optimizer="momentum", warm_start=True, device=device).fit(X, Y)
    reference = create_sgd_network([], optimizer="momentum", warm_start=True, device=device).fit(X, Y)
    with pytest.raises(DivergenceError, match="learning rate of 1000 may be too high"):
        network.set_params(learning_rate=1000, epochs=500).fit(X, Y)
    with pytest.raises(DivergenceError, match=r"inputs reach .*scale them"):
        network.set_params(learning_rate=0.1).fit(1e4 * X, Y)
    assert network.set_params(epochs=1).fit(X, Y).loss_curve_ == reference.fit(X, Y).loss_curve_
    np.testing.assert_array_equal(network.weights.flat, reference.weights.flat)


def test_distributions_and_quantiles_are_learned():
    rng = np.random.default_rng(0)
    x, noise, options = np.zeros((2000, 1)), rng.normal(size=2000), {"optimizer": "lbfgs", "random_state": 0}
    gaussian = Network([], "gaussian", **options).fit(x, 3 + 2 * noise).predict_distribution(x[:1])
    assert [gaussian["mean"].item(), gaussian["std"].item()] == pytest.approx([3 + 2 * noise.mean(), 2 * noise.std()])
    counts = rng.poisson(7, 2000)
    assert Network([], "poisson", **options).fit(x, counts).predict(x[:1]) == pytest.approx(counts.mean())
    bimodal = np.where(np.arange(2000) < 500, -2, 2) + 0.3 * noise
    distribution = (
        Network([4], output("mixture", components=2), bias="uniform", **options)
        .fit(x, bimodal)
        .predict_distribution(x[:1])
    )
    order = distribution["mean"].ravel().argsort()
    actual = [distribution[name].ravel()[order] for name in ("weights", "mean", "std")]
    np.testing.assert_allclose(actual, [[0.25, 0.75], [-2, 2], [0.3, 0.3]], atol=0.05)
    upper_quantile = Network([], output("quantile", quantile=0.9), **options).fit(x, noise).predict(x[:1])
    assert upper_quantile == pytest.approx(np.quantile(noise, 0.9), abs=0.02)
