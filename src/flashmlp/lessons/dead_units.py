"""A high learning rate makes units' pre-activations negative for every row.

A ReLU then has a zero gradient at any later rate. A leaky unit's gradient is nonzero, so its network keeps learning.
"""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flashmlp import Activation, Dense, Network

X = np.random.default_rng(0).uniform(-1, 1, (512, 2))
Y = np.sin(4 * X[:, 0]) * np.cos(3 * X[:, 1])
HIGH_RATE, LOW_RATE = 0.1, 0.01
SWITCH_EPOCH, EPOCHS = 50, range(0, 351, 10)


def record_training(activation: str, initial_rate: float, seed: int) -> list[tuple[float, float]]:
    """Return, at each of EPOCHS, the fraction of the second layer that is inactive for every row, and the loss."""
    layers = [Dense(32, activation), Dense(32, "identity", name="pre_activation"), Activation(activation)]
    network = Network(layers, bias=0.1, epochs=EPOCHS.step, warm_start=True, random_state=seed).build(2)
    records = []
    for epoch in EPOCHS:
        is_inactive = network.activations(X)["pre_activation"].max(axis=0) <= 0
        records.append((float(is_inactive.mean()), network.objective(X, Y)))
        network.set_params(learning_rate=initial_rate if epoch < SWITCH_EPOCH else LOW_RATE).fit(X, Y)
    return records


def run_experiment(figure: Figure) -> dict[str, Any]:
    inactive_axes, loss_axes = figure.subplots(1, 2)
    cases = {name: (name, HIGH_RATE) for name in ("relu", "leaky_relu", "prelu")}
    cases["relu, never high"] = ("relu", LOW_RATE)
    measurements, switch_index = {}, EPOCHS.index(SWITCH_EPOCH)
    print(f"Adam at a rate of {HIGH_RATE} for {SWITCH_EPOCH} epochs, then at {LOW_RATE}. Medians of five seeds.")
    for name, (activation, rate) in cases.items():
        inactive_fractions, losses = np.median([record_training(activation, rate, seed) for seed in range(5)], axis=0).T
        measurements[name] = {
            "off": inactive_fractions[switch_index],
            "off at the end": inactive_fractions[-1],
            "loss": losses[-1],
        }
        print(
            f"{name:16} off: {inactive_fractions[switch_index]:4.0%} at epoch {SWITCH_EPOCH}, "
            f"{inactive_fractions[-1]:4.0%} at the end; loss {losses[-1]:.4f}"
        )
        inactive_axes.plot(EPOCHS, 100 * inactive_fractions, label=name)
        loss_axes.semilogy(EPOCHS, losses)
    inactive_axes.axvspan(0, SWITCH_EPOCH, color="0.9", label="high rate")
    loss_axes.axvspan(0, SWITCH_EPOCH, color="0.9")
    inactive_axes.set(title="Units of layer 2 that are off for every row", xlabel="epoch", ylabel="%")
    loss_axes.set(title="Training loss", xlabel="epoch")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return measurements
