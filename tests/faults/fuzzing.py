"""Mutate a model file, recompute its checksum, and use the model if it loads.

To fuzz with atheris: cd tests && python -m faults.fuzzing -max_total_time=120 -timeout=20
"""

import copy
import json
import math
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

SIZES = [0, 1, -1, 2, 3, 17, 100, 1999, 65_537, 4_999_999, 2**24, 2**31, 2**42, 2**63, 10**400]
SPECIAL_VALUES = [
    None,
    True,
    0.5,
    1e-320,
    1e308,
    math.inf,
    math.nan,
    "",
    "input",
    "output",
    "x",
    "a.b",
    "*/ \n\0",
    [],
    {},
]
FILL_VALUES = [math.nan, math.inf, -1, 0, 1e30, -1e30, 2**31]
ROW_COUNT = 60


def create_seed_models(directory):
    """Return, for each estimator, its description, its arrays and inputs to predict on."""
    from backends.test_backends import EVERY_LAYER

    from flashmlp import MLPClassifier, Network, TabularClassifier, TabularRegressor
    from flashmlp.inference.model_file.container import open_model_file

    rng, tabular_options = np.random.default_rng(0), {"preset": "fast", "hidden": (4,), "epochs": 1, "random_state": 0}
    x, labels = rng.normal(size=(ROW_COUNT, 7)), np.tile(["a", "b", "c"], ROW_COUNT // 3)
    table = {"size": x[:, 0], "town": labels[::-1], "day": np.arange(ROW_COUNT).astype("M8[D]")}
    network_options = {"activation": lambda z: np.sin(z) / (1 + abs(z)), "epochs": 1, "random_state": 0}
    seed_models = []
    for model, inputs, y in [
        (Network(EVERY_LAYER, "softmax", epochs=1, random_state=0), x, labels),
        (Network([3], lambda z, y: abs(z - y), **network_options), x, x[:, 0]),
        (Network([3], "mixture", **network_options), x, x[:, :2]),
        (MLPClassifier((3,), max_iter=1, random_state=0), x, labels),
        (TabularClassifier(**tabular_options), table, labels),
        (TabularRegressor(**tabular_options), table, x[:, 1]),
    ]:
        model.fit(inputs, y).save(directory / "original")
        with open_model_file(directory / "original") as content:
            seed_models.append((*content, inputs))
    return seed_models


def _iterate_entries(node):
    if isinstance(node, dict | list):
        # A long list of numbers would take all the mutations.
        for key in node if isinstance(node, dict) else range(min(len(node), 3 if _is_numeric_list(node) else 40)):
            yield node, key
            yield from _iterate_entries(node[key])


def _is_numeric_list(items):
    return all(isinstance(item, int | float) for item in items)


def _mutate_model(description, arrays, choose):
    entries = list(_iterate_entries(choose([description, description["fitted"]]))) or [({"": 0}, "")]
    (node, key), (other, other_key), name = choose(entries), choose(entries), choose(sorted(arrays))
    similar_values = [
        parent[parent_key]
        for parent, parent_key in entries
        if parent_key == key and type(parent[parent_key]) is type(node[key])
    ]
    match choose(range(9)):
        case 0 | 1:
            node[key] = choose(SIZES)
        case 2:
            node[key] = copy.deepcopy(choose(SPECIAL_VALUES))
        case 3:
            node[key] = copy.deepcopy(other[other_key])
        case 4:
            node[key] = copy.deepcopy(choose(similar_values))
        case 5 if node is not description:
            del node[key]
        case 6 if isinstance(node[key], list | str) and len(json.dumps(node[key])) < 200:
            node[key] = json.loads(json.dumps(node[key] * choose([2, 3, 50, 3000])))
        case 7:
            arrays[name] = np.full_like(arrays[name], choose(FILL_VALUES))
        case 8:
            array = arrays[name]
            arrays[name] = choose([array.T, array[:0], array[None], array.astype(choose(["f2", "f8", "i8", "?"]))])


def resize_arrays(description, arrays):
    """Resize each small network's arrays to match its mutated description."""
    from flashmlp.inference.model_file.networks import decode_architecture

    for node, key in _iterate_entries(description):
        if key == "architecture" and (architecture := decode_architecture(node[key])).parameter_count < 100_000:
            for buffer, _ in architecture.parameters:
                array_name, shape = f"{node['arrays']}/{buffer.name}", (buffer.row_count, buffer.width)
                arrays[array_name] = np.resize(arrays.get(array_name, np.float32(0.1)), shape)


def run_mutation(models, choose, directory):
    """Return whether the mutated file loaded. `choose` selects one item of a sequence."""
    from flashmlp import load
    from flashmlp.errors import ModelFileError
    from flashmlp.inference.model_file.container import write_model_file

    description, arrays, inputs = choose(models)
    description, arrays = json.loads(json.dumps(description)), dict(arrays)
    for _ in range(choose([1, 1, 2, 4])):
        _mutate_model(description, arrays, choose)
    if choose([False, True]):
        with suppress(Exception):
            resize_arrays(description, arrays)
    write_model_file(directory / "mutated", description, arrays)
    try:
        model = load(directory / "mutated")
    except ModelFileError as error:
        assert not isinstance(error.__cause__, MemoryError)
        return False
    calls = [(name, inputs) for name in ("predict", "predict_proba", "jacobian", "predict_interval")]
    for name, argument in [*calls, ("export", directory / "model.c"), ("export", directory / "model.onnx")]:
        with suppress(ValueError):
            if hasattr(type(model), name) and hasattr(model, name):
                getattr(model, name)(argument)
    return True


def main():
    import atheris
    from faults.processes import limit_address_space

    def run_input(data):
        provider = atheris.FuzzedDataProvider(data)
        run_mutation(models, lambda choices: choices[provider.ConsumeIntInRange(0, len(choices) - 1)], Path(directory))

    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        with atheris.instrument_imports(include=["flashmlp"]):
            models = create_seed_models(Path(directory))
        limit_address_space(2**30)
        atheris.Setup([*sys.argv, "-max_len=48", "-len_control=0"], run_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
