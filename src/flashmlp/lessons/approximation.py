"""One wide hidden layer approximates a function and its derivative arbitrarily well.

For a periodic function, a deeper network needs fewer units.
"""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flashmlp import Network

X = np.linspace(-2, 2, 256)[:, None]
Y, DERIVATIVE = np.sin(5 * X[:, 0]) + X[:, 0] ** 2 / 4, 5 * np.cos(5 * X[:, 0]) + X[:, 0] / 2


def compute_rmse(predictions: Any, targets: Any) -> float:
    return float(np.sqrt(np.mean((predictions - targets) ** 2)))


def compare_widths(function_axes: Any, derivative_axes: Any) -> dict[int, dict[str, float]]:
    measurements = {}
    for width in (2, 4, 24):
        # The best of several seeds, so that a poor local minimum is not attributed to the width.
        options: dict[str, Any] = {"activation": "tanh", "init": "data", "optimizer": "lbfgs", "epochs": 500}
        candidates = [Network([width], random_state=seed, **options).fit(X, Y) for seed in range(5)]
        network = min(candidates, key=lambda candidate: candidate.loss_curve_[-1])
        predictions, derivatives = network.predict(X), network.jacobian(X).ravel()
        value_rmse, derivative_rmse = compute_rmse(predictions, Y), compute_rmse(derivatives, DERIVATIVE)
        measurements[width] = {"function": value_rmse, "derivative": derivative_rmse}
        print(f"{width:2} tanh units: error {value_rmse:.4f}, and {derivative_rmse:.4f} in the derivative")
        function_axes.plot(X, predictions, label=f"{width} units")
        derivative_axes.plot(X, derivatives)
    function_axes.plot(X, Y, "k:", label="truth")
    derivative_axes.plot(X, DERIVATIVE, "k:")
    function_axes.set(title="The function", xlabel="x")
    derivative_axes.set(title="Its derivative, never trained on", xlabel="x")
    return measurements


def compare_depths(axes: Any) -> dict[int, dict[str, float]]:
    """Fit a checkerboard pattern with networks of about 500 parameters."""
    x, measurements = np.random.default_rng(0).uniform(-1, 1, (4000, 2)), {}
    y = np.sin(2 * np.pi * x[:, 0]) * np.sin(2 * np.pi * x[:, 1])
    for depth, width in {1: 124, 2: 20, 3: 14, 4: 12}.items():
        errors = []
        for seed in range(5):
            network = Network([width] * depth, init="data", learning_rate=0.01, schedule="cosine", random_state=seed)
            errors.append(compute_rmse(network.fit(x[:2000], y[:2000]).predict(x[2000:]), y[2000:]))
        parameter_count = sum(weights.size for weights in network.weights.values())
        median_rmse = float(np.median(errors))
        measurements[depth] = {"parameters": parameter_count, "error": median_rmse}
        print(
            f"{depth} x {width:3} ReLUs, {parameter_count} parameters: "
            f"error {median_rmse:.3f} on unseen rows (median of five seeds)"
        )
        axes.bar(f"{depth} x {width}", median_rmse, color="0.6")
    axes.set(title="About 500 parameters each", xlabel="layers x units", ylabel="error on a chequered pattern")
    return measurements


def run_experiment(figure: Figure) -> dict[str, Any]:
    function_axes, derivative_axes, depth_axes = figure.subplots(1, 3)
    measurements = {"width": compare_widths(function_axes, derivative_axes), "depth": compare_depths(depth_axes)}
    figure.legend(loc="outside lower left", ncols=4, frameon=False)
    return measurements
