"""Standard back-propagation: sigmoid units with thresholds, squared error, and an update after each sample.

A threshold is subtracted where a bias is added, so each is the negative of the other.
"""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flashmlp import Network

X, Y, ETA = np.array([[1.0, 0], [0, 1], [0, 0], [1, 1]]), np.array([1.0, 1, 0, 0]), 0.5


def get_textbook_parameters(network: Network) -> dict[str, Any]:
    v, hidden_bias, w, output_bias = (values.copy() for values in network.weights.values())
    return {"v": v, "gamma": -hidden_bias[0], "w": w[:, 0], "theta": -output_bias[0, 0]}


def print_formula(formula: str, value: Any) -> Any:
    print(f"  {formula:32} = {(np.round(value, 5) + 0).tolist()}")
    return value


def compute_reference_step(x: Any, y: float, v: Any, gamma: Any, w: Any, theta: Any) -> dict[str, Any]:
    print("Forward")
    alpha = print_formula("alpha_h = sum_i v_ih x_i", x @ v)
    b = print_formula("b_h = sigmoid(alpha_h - gamma_h)", 1 / (1 + np.exp(gamma - alpha)))
    beta = print_formula("beta = sum_h w_h b_h", b @ w)
    y_hat = print_formula("yhat = sigmoid(beta - theta)", 1 / (1 + np.exp(theta - beta)))
    print_formula("E = (yhat - y)^2 / 2", (y_hat - y) ** 2 / 2)
    print("Backward")
    g = print_formula("g = yhat (1 - yhat) (y - yhat)", y_hat * (1 - y_hat) * (y - y_hat))
    e = print_formula("e_h = b_h (1 - b_h) w_h g", b * (1 - b) * w * g)
    print("Steps")
    return {
        "w": print_formula("w_h: eta g b_h", ETA * g * b),
        "theta": print_formula("theta: -eta g", -ETA * g),
        "v": print_formula("v_ih: eta e_h x_i", ETA * np.outer(x, e)),
        "gamma": print_formula("gamma_h: -eta e_h", -ETA * e),
    }


def run_experiment(figure: Figure) -> dict[str, Any]:
    network = Network([3], "sigmoid_squared_error", activation="logistic", init="uniform", bias="thresholds")
    network.set_params(optimizer="sgd", learning_rate=ETA, batch_size=1, shuffle=False, epochs=10_000, random_state=0)
    initial_parameters = get_textbook_parameters(network.build(2))
    print(f"XOR on a 2-3-1 network, with eta = {ETA}. The first sample is x = {X[0]}, y = {Y[0]:g}.")
    for name, value in initial_parameters.items():
        print_formula(name, value)
    updates = compute_reference_step(X[0], Y[0], **initial_parameters)
    updated_parameters = get_textbook_parameters(network.partial_fit(X[:1], Y[:1]))
    max_difference = max(
        float(np.abs(updated_parameters[name] - initial_parameters[name] - updates[name]).max()) for name in updates
    )
    print(f"The engine's own step differs from these by at most {max_difference:.0e}.")

    losses, predictions = network.set_params(warm_start=True).fit(X, Y).loss_curve_[1:], network.predict(X)
    print(f"After {len(losses):,} epochs the mean error is {losses[-1]:.5f}: it gives {predictions.round(2)} for {Y}.")

    loss_axes, output_axes = figure.subplots(1, 2, width_ratios=[1.5, 1])
    loss_axes.semilogy(losses)
    loss_axes.set(title="A plateau, then the descent", xlabel="epoch", ylabel="mean of E")
    grid = np.linspace(-0.2, 1.2, 60)
    surface = network.predict(np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, 2)).reshape(60, 60)
    figure.colorbar(output_axes.contourf(grid, grid, surface, np.linspace(0, 1, 6), cmap="Blues"))
    for point, target in zip(X, Y, strict=True):
        output_axes.text(
            *point, f"{target:g}", ha="center", va="center", bbox={"boxstyle": "circle", "facecolor": "white"}
        )
    output_axes.set(
        title="The output at the end", xlabel="$x_1$", ylabel="$x_2$", aspect=1, xticks=[0, 1], yticks=[0, 1]
    )
    return {"gap": max_difference, "error": losses[-1], "predictions": predictions}
