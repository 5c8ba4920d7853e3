"""No linear model computes XOR. One hidden layer makes the four points linearly separable."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flashmlp import Network

X, Y = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0.0, 1, 1, 0])
SEED_COUNT = 100


def train_network(width: int, seed: int) -> Network:
    return Network([width], learning_rate=0.01, batch_size=1, epochs=1000, random_state=seed).fit(X, Y)


def computes_xor(network: Network) -> bool:
    return bool(np.abs(network.predict(X) - Y).max() < 0.1)


def run_experiment(figure: Figure) -> dict[str, Any]:
    linear_model = Network([], optimizer="lbfgs", random_state=0).fit(X, Y)
    w, b = linear_model.weights["output.weight"].ravel(), linear_model.weights["output.bias"].item()
    print(f"A linear model ends at w = {w.round(6) + 0}, b = {b:.6f}: it answers 1/2 everywhere.")

    exact_network = Network([2]).build(2)
    exact_network.set_weights({"dense1.weight": [[1, 1], [1, 1]], "dense1.bias": [0, -1], "output.weight": [1, -2]})
    print(f"W = [[1, 1], [1, 1]], c = [0, -1], w = [1, -2], b = 0 predicts {exact_network.predict(X)}.")

    solutions_by_width = {
        width: [network for seed in range(SEED_COUNT) if computes_xor(network := train_network(width, seed))]
        for width in (2, 8)
    }
    trained_network = solutions_by_width[2][0]
    failure_counts = {width: SEED_COUNT - len(solutions) for width, solutions in solutions_by_width.items()}
    predictions = trained_network.predict(X)
    print(f"Two ReLU units trained by Adam predict {predictions.round(3) + 0} (seed {trained_network.random_state}).")
    print(f"They fail from {failure_counts[2]} of {SEED_COUNT} seeds; eight units fail from {failure_counts[8]}.")

    networks_by_title = {
        "Original space": None,
        "Hidden space, set by hand": exact_network,
        "Hidden space, learned": trained_network,
    }
    for axes, (title, space_network) in zip(figure.subplots(1, 3), networks_by_title.items(), strict=True):
        points, axis_symbol = (space_network.hidden_features(X), "h") if space_network else (X, "x")
        for label, marker in enumerate("os"):
            axes.scatter(*points[label == Y].T, s=90, marker=marker, label=f"XOR = {label}")
        for point in np.unique(points.round(2), axis=0):
            input_labels = [f"{x1:g}{x2:g}" for x1, x2 in X[(points.round(2) == point).all(axis=1)]]
            axes.annotate(", ".join(input_labels), point, xytext=(0, -16), textcoords="offset points", ha="center")
        axes.set(title=title, xlabel=f"${axis_symbol}_1$", ylabel=f"${axis_symbol}_2$")
        axes.margins(0.2)
        if space_network:
            weight, bias = space_network.weights["output.weight"].ravel(), space_network.weights["output.bias"].item()
            axes.autoscale_view()
            axes.autoscale(False)
            axes.axline(
                (0.5 - bias) * weight / (weight @ weight),
                slope=-weight[0] / weight[1],
                color="grey",
                label="output = 1/2",
            )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return {"w": w, "b": b, "exact": exact_network.predict(X), "learned": predictions, "failures": failure_counts}
