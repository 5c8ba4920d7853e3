"""Build a maxout network from parts, check its arithmetic in NumPy, and compare it with a custom activation."""

import numpy as np
from sklearn.datasets import make_circles

from flashmlp import Dense, Network, unit

X, y = make_circles(600, noise=0.07, factor=0.5, random_state=0)
training_set, test_set = (X[:400], y[:400]), (X[400:], y[400:])

# One maxout unit is the maximum of its pieces, so its sublevel set is a polygon, which can enclose the inner ring.
maxout = Network([Dense(1, unit("maxout", pieces=6), name="polygon")], "sigmoid", learning_rate=0.05, random_state=0)
maxout.build(inputs=2).set_weights({"output.weight": [-1]})  # Class 1 is the inside, where the unit is low.
maxout.fit(*training_set)
print(maxout.summary())

pieces = X @ maxout.weights["polygon.weight"] + maxout.weights["polygon.bias"]
expected_activations = pieces.max(axis=1, keepdims=True)
forward_difference = np.abs(expected_activations - maxout.activations(X)["polygon"]).max()
print(f"Forward pass, NumPy against the engine: {forward_difference:.0e}")

# In the backward pass, each row's gradient reaches only its largest piece.
grad_output = (maxout.predict_proba(X)[:, 1] - y)[:, None] * maxout.weights["output.weight"]
expected_gradient = X.T @ (grad_output * (pieces == expected_activations)) / len(X)
backward_difference = np.abs(expected_gradient - maxout.gradients(X, y)["polygon.weight"]).max()
print(f"Gradient, NumPy against the engine: {backward_difference:.0e}")


def compute_gaussian(z):
    """Any elementwise function is differentiated and compiled automatically."""
    return np.exp(-(z**2))


networks = {
    "one maxout unit": maxout,
    "one ReLU": Network([Dense(1, "relu")], "sigmoid", learning_rate=0.05, random_state=0).fit(*training_set),
    "three Gaussians": Network([Dense(3, compute_gaussian)], "sigmoid", learning_rate=0.05, random_state=0).fit(
        *training_set
    ),
}
accuracies = {name: network.score(*test_set) for name, network in networks.items()}
for name, accuracy in accuracies.items():
    print(f"{name}: {accuracy:.1%} test accuracy")
