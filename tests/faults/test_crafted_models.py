"""A file with a valid checksum and an invalid description is rejected, or is safe to use."""

import random
import tracemalloc
from functools import partial

import numpy as np
import pytest
from backends.cpu.memory_placement import allocate_with_guard_pages, install_allocator
from faults import fuzzing
from faults.processes import limit_address_space, run_in_subprocess
from faults.test_limits import create_doubling_layers

from flashmlp import Columns, Dense, Embedding, MLPClassifier, Network, TabularClassifier, TabularRegressor, load
from flashmlp.backends.thread_count import get_thread_count
from flashmlp.errors import ModelFileError
from flashmlp.inference.model_file.container import open_model_file, write_model_file
from flashmlp.inference.model_file.networks import encode_component

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(60, 2))


def save_modified(directory, model, modify):
    model.save(directory / "model")
    with open_model_file(directory / "model") as (description, arrays):
        pass
    modify(description, arrays)
    write_model_file(directory / "model", description, arrays)
    return directory / "model"


def save_with_layers(directory, layers):
    def modify(description, arrays):
        description["fitted"]["architecture"]["layers"] = [encode_component(layer) for layer in layers]

    return save_modified(directory, Network([], n_jobs=1).build(2), modify)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_wide_layers_without_parameters_are_rejected(tmp_path):
    with pytest.raises(ModelFileError, match="units for 3 parameters"):
        load(save_with_layers(tmp_path, [*create_doubling_layers(21), Columns(0, 2)]))


def test_widest_accepted_layers_use_little_memory(tmp_path):
    model = load(save_with_layers(tmp_path, [*create_doubling_layers(16), Columns(0, 2)]))
    assert measure_peak_bytes(lambda: (model.predict(X), model.jacobian(X))) < 150_000_000


def test_formula_limit_applies_to_all_members_together(tmp_path):
    def modify(description, arrays):
        members = description["fitted"]["ensemble"]["members"]
        members[:] = [{"architecture": dict(members[0]["architecture"]), "arrays": f"m{index}"} for index in range(101)]
        for shift, member in enumerate(members):
            member["architecture"]["layers"] = [encode_component(Dense(1, lambda z, shift=shift: z + shift))]
            fuzzing.resize_arrays(member, arrays)

    model = TabularRegressor(preset="fast", hidden=(2,), epochs=1).fit(X, X[:, 0])
    with pytest.raises(ModelFileError, match="different formulas"):
        load(save_modified(tmp_path, model, modify))


@pytest.mark.parametrize("dtype", ["<U1", "<U99999999", "|S1", "|V9", "(99999999,)f8"])
def test_one_long_string_does_not_pad_the_others(tmp_path, dtype):
    def modify(description, arrays):
        description["attributes"]["loss_curve_"] = {"array": [dtype, ["a" * 20_000, *[""] * 20_000]]}

    path = save_modified(tmp_path, Network([], n_jobs=1).build(2), modify)
    assert measure_peak_bytes(lambda: load(path)) < 30 * path.stat().st_size


@pytest.mark.parametrize("model", [Network([], "softmax", epochs=1), MLPClassifier((2,), max_iter=1)])
@pytest.mark.parametrize("classes", [3, "ab", [0, 1, 2], {"array": ["<i8", [0]]}, {"array": ["<i8", [[0], [1]]]}])
def test_classes_that_do_not_match_the_outputs_are_rejected(tmp_path, model, classes):
    model.fit(X, np.arange(60) % 3)
    with pytest.raises(ModelFileError, match="classes"):
        load(save_modified(tmp_path, model, lambda description, _: description["attributes"].update(classes_=classes)))


@pytest.mark.parametrize("class_count", [1, 2, 3])
@pytest.mark.parametrize("loss", ["log_loss", "softmax", "sigmoid"])
def test_valid_classes_load_even_if_assigned_as_a_list(tmp_path, class_count, loss):
    model = MLPClassifier((2,), max_iter=1, loss=loss).fit(X, np.arange(60) % class_count)
    model.classes_ = ["a", "b", "c"][:class_count]
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("model", "name"),
    [(Network([], epochs=1), "_flat"), (TabularClassifier(preset="fast", hidden=(2,), epochs=1), "classes_")],
)
def test_missing_attribute_is_rejected(tmp_path, model, name):
    model.fit(X, np.arange(60) % 3)
    with pytest.raises(ModelFileError, match=name):
        load(save_modified(tmp_path, model, lambda description, _: description["attributes"].pop(name)))


def test_stored_thread_count_is_limited_to_the_cpu_count(tmp_path):
    path = save_modified(
        tmp_path, Network([]).build(2), lambda description, _: description["options"].update(n_jobs=10**9)
    )
    assert load(path).view(X).thread_count == get_thread_count(-1)


def look_up_with_invalid_offsets(directory, side):
    network = Network([Embedding((3, 4), 5)]).build(2)
    invalid_values = [np.nan, np.inf, -np.inf, -1e9, 1e9, 2.0**63, 1e300]
    x = install_allocator(partial(allocate_with_guard_pages, side))(np.array([[0, 1], [-1e9, 1e9], [2.0**31, 2.0**63]]))
    for first in invalid_values:
        for count in invalid_values:
            values = {
                f"network/embedding1.{name}": np.full((1, 2), value)
                for name, value in (("first", first), ("count", count))
            }
            model = load(save_modified(directory, network, lambda _, arrays, values=values: arrays.update(values)))
            assert np.isin(model.hidden_features(x), network.weights["embedding1.table"]).all()
            assert np.isfinite(model.gradients(x, np.ones(3))["embedding1.table"]).all()


@pytest.mark.parametrize("side", ["start", "end"])
def test_stored_offsets_cannot_cause_an_out_of_bounds_lookup(tmp_path, side):
    run_in_subprocess(look_up_with_invalid_offsets, tmp_path, side)


def run_mutations(directory, mutation_count):
    models = fuzzing.create_seed_models(directory)
    limit_address_space(2**30)
    return [fuzzing.run_mutation(models, random.Random(seed).choice, directory) for seed in range(mutation_count)]


def test_random_mutations_are_rejected_or_safe(tmp_path):
    assert set(run_in_subprocess(run_mutations, tmp_path, 40)) == {False, True}
