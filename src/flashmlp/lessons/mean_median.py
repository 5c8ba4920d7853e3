"""The loss determines the statistic that is estimated. With skewed noise, the mean and the median of y differ."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flashmlp import Network


def run_experiment(figure: Figure) -> dict[str, Any]:
    rng, grid = np.random.default_rng(0), np.linspace(-2, 2, 200)
    x = rng.uniform(-2, 2, 20_000)
    y = np.sin(2 * x) + rng.exponential(1.5 + x / 2)
    true_curves = {
        name: np.sin(2 * grid) + (1.5 + grid / 2) * noise_statistic
        for name, noise_statistic in {"mean": 1, "median": np.log(2)}.items()
    }

    axes, errors_by_loss = figure.subplots(), {}
    axes.plot(x[:600], y[:600], ".", color="0.8", markersize=3)
    for loss, statistic in {"squared_error": "mean", "absolute_error": "median"}.items():
        network = Network([16], loss, activation="tanh", learning_rate=0.02, schedule="cosine", random_state=0)
        predictions = network.set_params(batch_size=128).fit(x[:, None], y).predict(grid[:, None])
        errors = {name: float(np.abs(predictions - true_curve).mean()) for name, true_curve in true_curves.items()}
        errors_by_loss[loss] = errors
        print(f"{loss:14} ends {errors['mean']:.3f} from the true mean and {errors['median']:.3f} from the true median")
        (line,) = axes.plot(grid, predictions, label=f"trained on {loss.replace('_', ' ')}")
        axes.plot(grid, true_curves[statistic], "--", color=line.get_color(), linewidth=1, label=f"true {statistic}")
    axes.set(title="Two losses on the same skewed data", xlabel="x", ylabel="y", ylim=(-1.2, 5))
    figure.legend(loc="outside right center", frameon=False)
    return errors_by_loss
