"""Three ways to get features for a linear model: use generic ones, design them, or learn them.

The class is whether the first two inputs lie inside a circle. The other eight inputs are noise.
"""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flashmlp import Network

INPUT_COUNT, TRAINING_ROW_COUNT, RADIUS = 10, 500, 1.18


def run_experiment(figure: Figure) -> dict[str, Any]:
    x = np.random.default_rng(0).normal(size=(TRAINING_ROW_COUNT + 5000, INPUT_COUNT))
    y = np.hypot(x[:, 0], x[:, 1]) < RADIUS
    training_slice, test_slice = slice(TRAINING_ROW_COUNT), slice(TRAINING_ROW_COUNT, None)

    def compute_rbf_features(inputs: Any) -> Any:
        """Return a Gaussian RBF centered on each training row, which assumes only smoothness."""
        squared_distances = (
            (inputs**2).sum(axis=1)[:, None] - 2 * inputs @ x[training_slice].T + (x[training_slice] ** 2).sum(axis=1)
        )
        return np.exp(-squared_distances / INPUT_COUNT)

    linear_options: dict[str, Any] = {"layers": [], "optimizer": "lbfgs", "l2": 1e-6, "epochs": 300}
    approaches: dict[str, tuple[Any, dict[str, Any]]] = {
        "generic": (compute_rbf_features, linear_options),
        "designed": (np.square, linear_options | {"l1": 1e-3}),
        "learned": (np.asarray, {"layers": [32], "learning_rate": 0.01, "l1": 2e-3, "epochs": 300}),
    }
    figure.set_figheight(3.5)
    circle, scores = np.exp(1j * np.linspace(0, 2 * np.pi, 100)) * RADIUS, {}
    for axes, (name, (map_features, options)) in zip(
        figure.subplots(1, 3, sharex=True, sharey=True), approaches.items(), strict=True
    ):
        network = Network(loss="sigmoid", random_state=0, **options)
        network.fit(map_features(x[training_slice]), y[training_slice])
        training_accuracy, test_accuracy = (
            network.score(map_features(x[split]), y[split]) for split in (training_slice, test_slice)
        )
        scores[name] = {"train": training_accuracy, "test": test_accuracy}
        print(
            f"{name:8} features: {training_accuracy:6.1%} right on the {TRAINING_ROW_COUNT} training rows, "
            f"{test_accuracy:.1%} on unseen ones"
        )

        misclassified_rows = x[test_slice][network.predict(map_features(x[test_slice])) != y[test_slice]]
        axes.plot(misclassified_rows[:, 0], misclassified_rows[:, 1], ".", color="C3", markersize=3)
        axes.plot(circle.real, circle.imag, "k--", linewidth=1)
        axes.set(title=f"{name.title()}: {test_accuracy:.1%} on unseen rows", xlabel="$x_1$", ylabel="$x_2$")
    figure.supxlabel("Dots: the mistakes among 5,000 unseen rows. Dashed: the true boundary.", size=9)
    return scores
