"""Back-propagation multiplies the gradient by each layer's weights and activation derivatives.

Over twenty layers, any factor far from 1 makes the gradient vanish or explode.
"""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flashmlp import Network

LAYER_NUMBERS, WIDTH = range(1, 21), 64
INITIALIZATIONS = {"normal": ("normal", 1), "glorot": ("glorot", 1), "he": ("he", 1), "4 x he": ("he", 4)}


def compute_relative_gradient_norms(activation: str, initializer: str, weight_scale: float) -> Any:
    """Return the norm of each layer's bias gradient, relative to the last layer's."""
    rng = np.random.default_rng(0)
    network = Network([WIDTH] * len(LAYER_NUMBERS), activation=activation, init=initializer, random_state=0).build(
        WIDTH
    )
    for layer_number in LAYER_NUMBERS:
        network.weights[f"dense{layer_number}.weight"] *= weight_scale
    gradients = network.gradients(rng.normal(size=(256, WIDTH)), rng.normal(size=256))
    norms = np.array([np.linalg.norm(gradients[f"dense{layer_number}.bias"]) for layer_number in LAYER_NUMBERS])
    return norms / norms[-1]


def run_experiment(figure: Figure) -> dict[str, Any]:
    ratios = {}
    print(f"The gradient at layer 1 over that at layer {LAYER_NUMBERS[-1]}")
    print(" " * 8 + "".join(f"{label:>10}" for label in INITIALIZATIONS))
    for axes, activation in zip(figure.subplots(1, 3, sharey=True), ("logistic", "tanh", "relu"), strict=True):
        norms_by_label = {
            label: compute_relative_gradient_norms(activation, *initialization)
            for label, initialization in INITIALIZATIONS.items()
        }
        ratios[activation] = {label: float(norms[0]) for label, norms in norms_by_label.items()}
        print(f"{activation:8}" + "".join(f"{ratio:10.1e}" for ratio in ratios[activation].values()))
        for label, norms in norms_by_label.items():
            axes.semilogy(LAYER_NUMBERS, norms, ".-", label=label)
        axes.set(title=activation, xlabel="layer", xticks=[1, 5, 10, 15, 20], yticks=[1e-30, 1e-20, 1e-10, 1, 1e10])
    figure.axes[0].set_ylabel("gradient, over that at layer 20")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", title="weights", frameon=False)
    return ratios
