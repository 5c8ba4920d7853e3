"""Fit a precise three-output surrogate, check its derivatives, and call it from C. Needs a C compiler, `cc`."""

import subprocess
from pathlib import Path

import numpy as np

from flashmlp import Network, RobustScale

LOWER_BOUNDS, UPPER_BOUNDS = np.array([280, 1e5]), np.array([400, 5e5])


def simulate_air(X: np.ndarray) -> np.ndarray:
    """Return the density, speed of sound and kinematic viscosity of air. X holds K and Pa."""
    temperature, pressure = X.T
    density = pressure / (287.05 * temperature)
    viscosity = 1.458e-6 * temperature**1.5 / (temperature + 110.4)
    return np.column_stack([density, np.sqrt(1.4 * 287.05 * temperature), viscosity / density])


rng = np.random.default_rng(0)
X, X_test = rng.uniform(LOWER_BOUNDS, UPPER_BOUNDS, (500, 2)), rng.uniform(LOWER_BOUNDS, UPPER_BOUNDS, (200, 2))
Y = simulate_air(X)

# Without noise, smooth activations and L-BFGS give the lowest error. A Network does not scale its targets, so it is
# trained on standardized ones, and the scaling is then folded into its output layer.
mean, std = Y.mean(axis=0), Y.std(axis=0)
model = Network([RobustScale(), 16, 16], activation="silu", optimizer="lbfgs", epochs=4000, random_state=0)
model.fit(X, (Y - mean) / std)
model.weights["output.weight"][:] *= std
model.weights["output.bias"][:] = model.weights["output.bias"] * std + mean


def compute_relative_error(actual: np.ndarray, expected: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    return np.sqrt(np.square(actual - expected).sum(axis) / np.square(expected).sum(axis))


value_error = compute_relative_error(model.predict(X_test) - mean, simulate_air(X_test) - mean, axis=0)
print("Error of each output, relative to its standard deviation:", value_error)

# Derivatives are multiplied by each input's range, since the inputs have different units.
steps = np.diag(UPPER_BOUNDS - LOWER_BOUNDS) * 1e-5
finite_differences = np.stack(
    [(simulate_air(X_test + step) - simulate_air(X_test - step)) / 2e-5 for step in steps], axis=2
)
derivative_error = compute_relative_error(
    model.jacobian(X_test) * (UPPER_BOUNDS - LOWER_BOUNDS), finite_differences, axis=(0, 2)
)
print("Relative error of each output's derivatives:", derivative_error)

model.export("air.c")
Path("main.c").write_text(r"""
#include <stdio.h>
#include "air.h"

int main(void)
{
    double row[AIR_INPUTS] = {300.0, 2e5};
    air_answer answer;
    if (air_predict(row, &answer) != 0) return 1;
    for (int i = 0; i < AIR_OUTPUTS; i++) printf("%.17g\n", answer.prediction[i]);
}
""")
subprocess.run(["cc", "-O2", "main.c", "air.c", "-lm", "-o", "air"], check=True)
c_predictions = np.array(subprocess.check_output(["./air"], text=True).split(), float)
print("At 300 K and 2 bar, C gives", c_predictions, "for", simulate_air(np.array([[300, 2e5]]))[0])
