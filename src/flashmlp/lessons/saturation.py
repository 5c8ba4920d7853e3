"""A saturated output with the wrong class.

The logarithm in cross-entropy cancels the sigmoid's exponential, so its gradient stays near 1 where the others vanish.
"""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flashmlp import Network

LOSS_LABELS = {
    "sigmoid": "cross-entropy",
    "sigmoid_squared_error": "sigmoid, squared error",
    "clipped_linear": "clipped linear",
}
X, Y = [[0.0]], [1]  # With an input of 0, the logit is the bias.
INITIAL_LOGIT, STEP_COUNT = -6.0, 2000


def build_network(logit: float, loss: str) -> Network:
    return Network([], loss, optimizer="sgd", learning_rate=0.5).build(1).set_weights({"output.bias": logit})


def compute_gradient_magnitude(logit: float, loss: str) -> float:
    return abs(float(build_network(logit, loss).gradients(X, Y)["output.bias"].item()))


def record_probabilities(loss: str) -> list[float]:
    """Return the probability of the true class after each step."""
    probabilities: list[float] = []
    network = build_network(INITIAL_LOGIT, loss)
    network.set_params(epochs=STEP_COUNT, callback=lambda _: probabilities.append(network.predict_proba(X)[0, 1])).fit(
        X, Y
    )
    return probabilities


def run_experiment(figure: Figure) -> dict[str, Any]:
    gradient_axes, probability_axes = figure.subplots(1, 2)
    logits, measurements = np.linspace(-8, 4, 120), {}
    print(f"The target is 1 and the logit starts at {INITIAL_LOGIT:g}.")
    for loss, label in LOSS_LABELS.items():
        probabilities, initial_gradient = record_probabilities(loss), compute_gradient_magnitude(INITIAL_LOGIT, loss)
        recovery_step = next((step for step, probability in enumerate(probabilities, 1) if probability > 0.5), None)
        measurements[loss] = {"gradient": initial_gradient, "steps": recovery_step}
        print(
            f"{label:22} gradient {initial_gradient:.4f}; "
            + (f"right after {recovery_step} steps" if recovery_step else f"still wrong after {STEP_COUNT:,} steps")
        )
        gradient_axes.plot(logits, [compute_gradient_magnitude(logit, loss) for logit in logits], label=label)
        probability_axes.semilogx(range(1, STEP_COUNT + 1), probabilities)
    gradient_axes.set(title="Gradient when the target is 1", xlabel="logit", ylabel="size of gradient")
    probability_axes.set(
        title=f"Learning from a logit of {INITIAL_LOGIT:g}", xlabel="step", ylabel="predicted probability of 1"
    )
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return measurements
