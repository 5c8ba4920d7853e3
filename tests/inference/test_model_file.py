"""The model file: round trips, its keys, and the rejection of invalid files."""

import hashlib
import json
import re
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from flashmlp import (
    Dense,
    MLPClassifier,
    MLPRegressor,
    Network,
    TabularClassifier,
    TabularRegressor,
    load,
    output,
    unit,
)
from flashmlp.errors import ModelFileError
from flashmlp.inference.model_file import container
from flashmlp.inference.model_file.container import open_model_file, write_model_file
from flashmlp.inference.model_file.tabular_models import load_tabular_model

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(120, 3))
LABELS = np.array(["007", "no", "sí"])[X.argmax(axis=1)]
STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
STORED_FILES = sorted(STORED_DIRECTORY.glob("v1-*.flashmlp"))
# Whether an estimator has these depends on its data, its solver, or how its weights were set.
MLP_ATTRIBUTES = {
    "feature_names_in_", "_sketch", "n_features_in_", "n_iter_", "t_", "loss_", "loss_curve_", "best_loss_",
    "validation_curve_", "validation_scores_", "best_validation_score_",
}  # fmt: skip
OPTIONAL_ATTRIBUTES = {
    "Network": {"feature_names_in_", "_sketch", "classes_"},
    "MLPClassifier": MLP_ATTRIBUTES,
    "MLPRegressor": MLP_ATTRIBUTES,
    "TabularClassifier": {"feature_names_in_"},
    "TabularRegressor": {"feature_names_in_"},
}
TINY_OPTIONS = {"preset": "fast", "hidden": (8,), "epochs": 2, "random_state": 0}


def create_table(row_count):
    rng = np.random.default_rng(0)
    return {
        "size": rng.normal(size=row_count),
        "town": rng.choice(["Bern", "Chur", "Sion"], row_count),
        "note": [f"private note {row}" for row in range(row_count)],
    }


@pytest.fixture
def model_path(tmp_path):
    Network([2], random_state=0).build(3).save(tmp_path / "model.flashmlp")
    return tmp_path / "model.flashmlp"


def split_header(content):
    (size,) = struct.unpack("<Q", content[:8])
    return json.loads(content[8 : 8 + size]), content[8 + size :]


def join_header(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def get_load_error(path, content=None):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelFileError) as error_info:
        load(path)
    assert path.name in str(error_info.value) and "\n" not in str(error_info.value)
    return str(error_info.value)


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        (Network([Dense(4, "maxout"), 3], "softmax", epochs=2), X, LABELS),
        (Network([4], lambda z, y: abs(z - y), activation=lambda z: z / (1 + abs(z)), epochs=2), X, X[:, :2]),
        (MLPClassifier((4,), max_iter=2), X, LABELS),
        (MLPRegressor(hidden_layer_sizes=(4,), max_iter=2, precision="float64"), X, X[:, 0]),
        (TabularClassifier(**TINY_OPTIONS), create_table(len(X)), LABELS),
        (TabularRegressor(**TINY_OPTIONS), create_table(len(X)), X[:, 0]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_round_trip(tmp_path, model, x, y):
    model.fit(x, y).save(tmp_path / "first")
    loaded = load(tmp_path / "first")
    loaded.save(tmp_path / "second")
    assert type(loaded) is type(model)
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x), strict=True)
    assert (tmp_path / "second").read_bytes() == (tmp_path / "first").read_bytes()


def test_layout_and_checksum_match_the_documentation(model_path):
    envelope = json.loads(split_header(model_path.read_bytes())[0]["__metadata__"]["flashmlp"])
    arrays, digest = safetensors.numpy.load_file(model_path), hashlib.sha256(envelope["model"].encode())
    for name, array in sorted(arrays.items()):
        digest.update(f'["{name}", "{array.dtype}", {list(array.shape)}]'.encode() + array.tobytes())
    assert (envelope["version"], envelope["sha256"]) == (1, digest.hexdigest())
    assert json.loads(envelope["model"]).keys() == {"kind", "options", "attributes", "fitted"}
    assert arrays["network/dense1.weight"].shape == (3, 2)


def test_file_size_is_independent_of_the_row_count(tmp_path):
    sizes = []
    for row_count in 1_000, 100_000:
        data, path = create_table(row_count), tmp_path / "model.flashmlp"
        model = TabularRegressor(**TINY_OPTIONS).fit(data, data["size"] ** 2)
        model.save(path)
        assert b"private" not in path.read_bytes()
        sizes.append(path.stat().st_size / len(model.model_.ensemble.members))
    assert sizes[1] < 1.5 * sizes[0]


def test_every_truncation_is_rejected(model_path):
    content = model_path.read_bytes()
    for size in [*range(16), *range(16, len(content), 7), len(content) - 1]:
        assert "damaged" in get_load_error(model_path, content[:size])
    assert "damaged" in get_load_error(model_path, content + b"\0")


def test_every_changed_byte_is_rejected(model_path):
    content = model_path.read_bytes()
    for offset in range(len(content)):
        get_load_error(model_path, content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])


def test_newer_format_version_is_rejected(model_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", 2)
        load(model_path).save(model_path)
    assert "format version 2, and this flashmlp reads up to 1" in get_load_error(model_path)


def test_other_files_are_rejected(model_path):
    with pytest.raises(ModelFileError, match="arrays, not of a table"):
        load_tabular_model(model_path)
    for content in b"a,b\n1,2\n", b"\x80\x04K\x01.", safetensors.numpy.save({"weight": np.ones(3)}):
        assert "not a flashmlp model" in get_load_error(model_path, content)


def test_false_sizes_are_rejected_before_allocation(model_path):
    content = model_path.read_bytes()
    header, data = split_header(content)
    header["network/dense1.weight"] |= {"shape": [2**20, 2**20], "data_offsets": [0, 2**43]}
    invalid_files = [struct.pack("<Q", 2**60) + content[8:], join_header(header, data)]
    with open_model_file(model_path) as (stored, arrays):
        for width in 4_000_000, 10**12:  # Within the limits and past them, with a valid checksum.
            stored["fitted"]["architecture"]["layers"][0]["width"] = width
            write_model_file(model_path, stored, arrays)
            invalid_files.append(model_path.read_bytes())
    tracemalloc.start()
    try:
        assert all("damaged" in get_load_error(model_path, invalid_file) for invalid_file in invalid_files)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def iterate_keys(node, path=()):
    """Yield the path of every key in nested JSON, with the dictionary that has it."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        if isinstance(node, dict):
            yield (*path, key), node
        yield from iterate_keys(child, (*path, key))


def read_keys(path):
    with open_model_file(path) as (description, arrays):
        return {key_path for key_path, _ in iterate_keys(description)}, set(arrays)


def is_optional(key_path, kind):
    match key_path:
        case ("options", _):  # An option that a later release adds has its default in older files.
            return True
        case ("attributes", key):
            return key in OPTIONAL_ATTRIBUTES[kind]
        case ("fitted", "record", _, *nested_path):  # Keyed by metric, curve or column name.
            return bool(nested_path)
    return False


def assert_required_keys(path, modified_path, subtests):
    with open_model_file(path) as (description, arrays):
        kind = description["kind"]
    # Members and columns all have the same decoder, so one of each is enough.
    unique_keys = {
        (tuple(key for key in key_path if isinstance(key, str)), str(node.get("kind"))): (key_path, node)
        for key_path, node in iterate_keys(description)
        if not is_optional(key_path, kind)
    }
    for key_path, node in unique_keys.values():
        value = node.pop(key_path[-1])
        write_model_file(modified_path, description, arrays)
        node[key_path[-1]] = value
        with subtests.test(key_path=str(key_path)):
            assert "damaged" in get_load_error(modified_path)
    for name in {re.sub(r"\d+", "", name): name for name in arrays}.values():
        write_model_file(modified_path, description, {key: array for key, array in arrays.items() if key != name})
        assert "damaged" in get_load_error(modified_path), name


@pytest.mark.parametrize(
    "name",
    ["network-layers", "network-formula", "mlp-one-vs-rest", "mlp-regressor", "tabular-binary", "tabular-regressor"],
)
def test_file_without_a_required_key_is_rejected(name, tmp_path, subtests):
    assert_required_keys(STORED_DIRECTORY / f"v1-{name}.flashmlp", tmp_path / "modified", subtests)


def test_file_without_a_setting_of_an_activation_or_loss_is_rejected(tmp_path, subtests):
    network = Network([Dense(2, unit("leaky_relu", slope=0.3))], output("huber", delta=2))
    network.build(3).save(tmp_path / "model")
    assert_required_keys(tmp_path / "model", tmp_path / "modified", subtests)


@pytest.mark.parametrize("path", STORED_FILES, ids=lambda path: path.stem)
def test_saving_a_stored_model_writes_the_same_keys(path, tmp_path):
    load(path).save(tmp_path / "model")
    assert read_keys(tmp_path / "model") == read_keys(path)


def read_key_sets(path):
    """Return the set of keys of each dictionary in the description."""
    with open_model_file(path) as (description, _):
        return {frozenset(node) for _, node in iterate_keys(description)}


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        (Network([4], "softmax", epochs=1), X, LABELS),
        (MLPClassifier((4,), max_iter=1), X, LABELS),
        (MLPRegressor(hidden_layer_sizes=(4,), max_iter=1), X, X[:, 0]),
        (TabularClassifier(**TINY_OPTIONS), create_table(len(X)), LABELS),
        (TabularRegressor(**TINY_OPTIONS), create_table(len(X)), X[:, 0]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_new_fit_writes_the_keys_of_the_stored_files(model, x, y, tmp_path):
    model.fit(x, y).save(tmp_path / "model")
    assert read_key_sets(tmp_path / "model") <= set.union(*map(read_key_sets, STORED_FILES))
