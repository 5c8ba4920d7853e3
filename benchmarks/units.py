"""The training cost of each activation relative to ReLU, and the time of a per-sample step on XOR.

python benchmarks/units.py [ACTIVATION ...]
"""

import sys
import time

import numpy as np

from flashmlp import Network
from flashmlp.formulas.activations import ACTIVATIONS

BATCH_SIZE, STEPS_PER_EPOCH, ROUND_COUNT = 256, 12, 5
CUSTOM_ACTIVATIONS = {
    "custom softsign": lambda z: z / (1 + abs(z)),
    "custom tanh-GELU": lambda z: 0.5 * z * (1 + np.tanh(0.7978845608 * (z + 0.044715 * z**3))),
    "custom snake": lambda z: z + np.sin(z) ** 2,
    "custom mish": lambda z: z * np.tanh(np.log1p(np.exp(z))),
}


def measure_step_time(activation, precision, x, y):
    """Return the seconds for an Adam step in the fastest epoch, and the multiply-adds of a forward pass."""
    timestamps = []
    network = Network([256] * 3, "softmax", activation=activation, batch_size=BATCH_SIZE, epochs=5, random_state=0)
    network.set_params(precision=precision, n_jobs=1, callback=lambda _: timestamps.append(time.perf_counter())).fit(
        x, y
    )
    return np.diff(timestamps).min() / STEPS_PER_EPOCH, sum(
        values.size for name, values in network.weights.items() if name.endswith("weight")
    )


def compare_activations(selected_names):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(BATCH_SIZE * STEPS_PER_EPOCH, 54)).astype(np.float32)
    y = rng.integers(7, size=len(x))
    activations = {name: name for name in ["relu", *ACTIVATIONS] if name != "sigmoid"} | CUSTOM_ACTIVATIONS
    activations = {
        name: activation
        for name, activation in activations.items()
        if not selected_names or name in ("relu", *selected_names)
    }
    cases = [(name, precision) for precision in ("float32", "auto") for name in activations]
    # Rounds are interleaved, so that transient load does not bias one activation.
    rounds = [
        {case: measure_step_time(activations[case[0]], case[1], x, y) for case in cases} for _ in range(ROUND_COUNT)
    ]
    best_timings = {case: min(timings[case] for timings in rounds) for case in cases}
    print("54-256-256-256-7, batch 256, one thread: microseconds a step, and cost per multiply-add over ReLU's")
    print(f"{'':18}{'float32':>14}{'auto':>14}")
    for name in activations:
        cells = []
        for precision in ("float32", "auto"):
            seconds, weight_count = best_timings[name, precision]
            relu_seconds, relu_weight_count = best_timings["relu", precision]
            cells.append(f"{1e6 * seconds:8.0f}{seconds / weight_count / (relu_seconds / relu_weight_count):6.2f}")
        print(f"{name:18}" + "".join(cells))


def measure_xor_step_time(optimizer, epoch_count=250_000):
    """Return the seconds for a step, including the overhead of `fit`."""
    network = Network([2], optimizer=optimizer, learning_rate=0.01, batch_size=1, epochs=epoch_count, random_state=0)
    start_time = time.perf_counter()
    network.fit([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    return (time.perf_counter() - start_time) / (4 * epoch_count)


if __name__ == "__main__":
    compare_activations(sys.argv[1:])
    for name in ("sgd", "adam"):
        seconds = min(measure_xor_step_time(name) for _ in range(3))
        print(f"XOR, 2-2-1, one sample a step, {name}: {1e6 * seconds:.2f} microseconds")
