"""A large network overfits a small, noisy dataset. Dropout prevents the co-adaptation of units, which reduces that."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from flashmlp import Dropout, Network

TRAINING_ROW_COUNT, MISLABELED_COUNT = 500, 100


def run_experiment(figure: Figure) -> dict[str, Any]:
    rng, (x, y) = np.random.default_rng(0), load_digits(return_X_y=True)
    permutation = rng.permutation(len(y))
    x, y = x[permutation] / 16, y[permutation]
    y[:MISLABELED_COUNT] = (y[:MISLABELED_COUNT] + rng.integers(1, 10, MISLABELED_COUNT)) % 10
    training_set, test_set = (
        (x[:TRAINING_ROW_COUNT], y[:TRAINING_ROW_COUNT]),
        (x[TRAINING_ROW_COUNT:], y[TRAINING_ROW_COUNT:]),
    )
    measurements = {}
    print(f"{TRAINING_ROW_COUNT} handwritten digits to train on, {MISLABELED_COUNT} of them with a wrong label.")

    dropout_rates = {"without": (0.0, 0.0), "with": (0.2, 0.5)}
    for axes, (name, (input_rate, hidden_rate)) in zip(
        figure.subplots(1, 2, sharey=True), dropout_rates.items(), strict=True
    ):
        network = Network([Dropout(input_rate), 128, 128], "softmax", dropout=hidden_rate, epochs=250, random_state=0)
        network.fit(*training_set, validation=test_set)
        training_accuracy, test_accuracy = network.score(*training_set), network.score(*test_set)
        test_loss = network.validation_curve_[-1]
        measurements[name] = {"train": training_accuracy, "test": test_accuracy, "loss": test_loss}
        print(
            f"{name:7} dropout: {training_accuracy:6.1%} right on those, "
            f"{test_accuracy:.1%} on unseen digits, where the loss is {test_loss:.2f}"
        )
        axes.plot(network.loss_curve_, label="training rows")
        axes.plot(network.validation_curve_, label="unseen rows")
        axes.set(
            title=f"{name.title()} dropout: {test_accuracy:.1%} right on unseen rows", xlabel="epoch", ylabel="loss"
        )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return measurements
