"""Activations and their derivatives; maxout's error by piece count; why tanh trains faster than sigmoid."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flashmlp import Dense, Network, unit

ACTIVATION_NAMES = "identity relu abs leaky_relu prelu maxout logistic tanh softplus elu selu gelu silu mish sine rbf"
Z = np.linspace(-3, 3, 240)[:, None]


def build_single_unit(name: str) -> Network:
    weight = {"maxout": [-0.3, 1.0], "rbf": [0.0]}.get(name, [1.0])  # Two pieces; a center; or the identity.
    return Network([Dense(1, name)]).build(1).set_weights({"dense1.weight": weight, "output.weight": 1})


def fit_maxout_to_parabola(axes: Any) -> dict[int, float]:
    """Return the RMSE by piece count. The pieces are initialized as tangents near the vertex."""
    errors, target = {}, Z[:, 0] ** 2
    for piece_count in (2, 4, 8):
        network = Network([Dense(1, unit("maxout", pieces=piece_count))], optimizer="lbfgs", epochs=300)
        tangent_points = np.linspace(-1, 1, piece_count)
        network.build(1).set_weights(
            {"dense1.weight": 2 * tangent_points, "dense1.bias": -(tangent_points**2), "output.weight": 1}
        )
        predictions = network.fit(Z, target).predict(Z)
        errors[piece_count] = float(np.sqrt(np.mean((predictions - target) ** 2)))
        print(f"One maxout unit of {piece_count} pieces fits z^2 with an error of {errors[piece_count]:.3f}")
        axes.plot(Z, predictions, linewidth=1, label=f"k = {piece_count}")
    axes.plot(Z, target, "k:", label="$z^2$")
    axes.set(title="One maxout unit of k pieces", xlabel="z")
    axes.legend(frameon=False, ncols=2, loc="upper center")
    return errors


def compare_centering(axes: Any) -> dict[str, dict[str, float]]:
    x, measurements = np.random.default_rng(0).normal(size=(512, 2)), {}
    # tanh + 1 is a sigmoid with tanh's derivative, which separates the effect of the mean from that of the scale.
    activations: dict[str, Any] = {"tanh": "tanh", "tanh + 1": lambda z: np.tanh(z) + 1, "logistic": "logistic"}
    for name, activation in activations.items():
        network = Network([16, 16], activation=activation, optimizer="sgd", learning_rate=0.05, random_state=0)
        mean_output = float(network.build(2).activations(x)["dense1"].mean())
        losses = network.fit(x, x[:, 0] * x[:, 1]).loss_curve_
        increase_count = int((np.diff(losses) > 0).sum())
        measurements[name] = {"mean": mean_output, "loss": losses[-1], "rises": increase_count}
        print(
            f"{name:8} mean output {mean_output:z.2f}; "
            f"the loss rises in {increase_count} of 100 epochs and ends at {losses[-1]:.3f}"
        )
        axes.semilogy(losses, label=name)
    axes.set(title="Off-centre units zigzag; flat ones crawl", xlabel="epoch", ylabel="loss")
    axes.legend(frameon=False, loc="lower left")
    return measurements


def run_experiment(figure: Figure) -> dict[str, Any]:
    figure.set_figheight(5.6)
    top_figure, bottom_figure = figure.subfigures(2, 1, squeeze=False, height_ratios=[1.1, 1]).flat
    top_figure.suptitle("Each unit (blue) and its derivative (orange)", size=10)
    max_derivatives = {}
    for axes, name in zip(
        top_figure.subplots(2, 8, sharex=True, sharey=True).flat, ACTIVATION_NAMES.split(), strict=True
    ):
        network = build_single_unit(name)
        derivatives = network.jacobian(Z).ravel()
        max_derivatives[name] = float(np.abs(derivatives).max())
        axes.axhline(0, color="0.85", linewidth=0.8)
        axes.plot(Z, network.predict(Z), Z, derivatives, linewidth=1.2)
        axes.set(title=name, ylim=(-2, 3), xticks=[-2, 0, 2])
    tanh_derivative, logistic_derivative = max_derivatives["tanh"], max_derivatives["logistic"]
    print(f"The steepest slope of tanh is {tanh_derivative:.2f}, and of logistic {logistic_derivative:.2f}")
    maxout_axes, centering_axes = bottom_figure.subplots(1, 2)
    return {
        "steepest": max_derivatives,
        "maxout": fit_maxout_to_parabola(maxout_axes),
        "centring": compare_centering(centering_axes),
    }
