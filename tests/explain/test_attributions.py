import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.inspection import partial_dependence, permutation_importance

from flashmlp import FlashMLPError, MLPClassifier, MLPRegressor, Network, TabularClassifier, load
from flashmlp.explain.columns import select_influential_inputs
from flashmlp.inference.summaries import compute_sketch, estimate_seen_fraction


@pytest.fixture(scope="module")
def quadratic_fit():
    X = np.random.default_rng(0).normal(size=(1500, 4))
    y = 2 * X[:, 0] + X[:, 1] ** 2
    return MLPRegressor(learning_rate_init=0.01, max_iter=100, random_state=0).fit(X, y), X, y


def test_importance_finds_the_true_columns(price_model, generate_homes):
    importances = price_model.importance(*generate_homes(2000, 1))
    assert next(iter(importances)) == "size"
    # Shuffling a term of variance v adds 2 v to the squared error; the price's variance is about 11,700.
    for name, variance in {"size": 7500, "age": 2133, "town": 1800}.items():
        assert importances.pop(name) == pytest.approx(2 * variance / 11_700, rel=0.15)
    assert max(map(abs, importances.values())) < 0.005
    assert importances["id"] == 0


def test_importance_and_dependence_agree_with_scikit_learn(quadratic_fit):
    model, X, y = quadratic_fit
    expected_importances, importances = (
        permutation_importance(model, X, y, random_state=0).importances_mean,
        model.importance(X, y),
    )
    np.testing.assert_allclose(
        [importances[f"x{index}"] for index in range(4)], expected_importances, rtol=0.1, atol=0.002
    )
    dependence = model.partial_dependence(X[:300], 1)
    expected = partial_dependence(model, X[:300], [1], custom_values={1: dependence.values})["average"]
    np.testing.assert_allclose(dependence.mean.T, expected, atol=1e-5)
    assert set(select_influential_inputs(model.view(X), 2)) == {0, 1}


def test_dependence_is_in_the_users_units(price_model, generate_homes):
    X, _ = generate_homes(500, 1)
    size, town, sold = (price_model.partial_dependence(X, name) for name in ("size", "town", "sold"))
    assert np.polyfit(size.values, size.mean[:, 0], 1)[0] == pytest.approx(3, rel=0.05)
    assert town.values.tolist() == ["east", "north", "west"]
    np.testing.assert_allclose(np.diff(town.mean[:, 0]), -60, atol=6)
    assert sold.mean[3, 0] == pytest.approx(price_model.predict(X.assign(sold=sold.values[3])).mean(), abs=0.05)
    for column, message in ("id", "does not use"), ("Sise", "the closest is 'size'"), (8, "Column 8 is missing"):
        with pytest.raises(FlashMLPError, match=message):
            price_model.partial_dependence(X, column)


def test_dependence_tries_every_value_of_a_column_with_few(quadratic_fit):
    model, X, _ = quadratic_fit
    hours = np.c_[np.arange(1500) % 24, X[:, 1:]]
    assert model.partial_dependence(hours, 0).values.tolist() == list(range(24))


def test_contributions_recover_the_true_terms_and_add_up(price_model, generate_homes):
    X, _ = generate_homes(200, 1)
    contributions = price_model.contributions(X)
    np.testing.assert_allclose(
        contributions.baseline + contributions.values.sum(axis=2), price_model.predict(X)[:, None], rtol=1e-6
    )
    terms = {"size": 3 * (X["size"] - 100), "age": -4 * (X["age"] - 20)}
    terms["town"] = X["town"].map({"east": 60, "north": 0, "west": -60})
    for name, values in zip(contributions.inputs, contributions.values[:, 0].T, strict=True):
        assert np.abs(values - terms.get(name, 0)).mean() < 5, name
    np.testing.assert_allclose(price_model.contributions(X[7:8]).values[0], contributions.values[7], atol=1e-9)


def test_contributions_split_an_interaction_evenly():
    """|a + b| at (3, 1) against (0, 0) is 4; at (3, -1), a adds 3 or 1 and b adds 1 or -1."""
    network = Network([1], activation="abs").build(2)
    network.set_weights({"dense1.weight": [1, 1], "output.weight": [1]})
    contributions = network.contributions([[3, 1], [3, -1]], background=[[0, 0]])
    np.testing.assert_allclose(contributions.values[:, 0], [[3, 1], [2, 0]], atol=1e-6)
    with pytest.raises(FlashMLPError, match="background"):
        network.contributions([[3, 1]])


@pytest.mark.parametrize("class_count", [1, 2, 3])
def test_a_classifier_is_explained_for_each_probability(generate_homes, class_count):
    X, y = generate_homes(400, 0)
    model = TabularClassifier("fast", random_state=0).fit(X, np.digitize(y, [700, 800][: class_count - 1]))
    contributions, step = model.contributions(X[:20]), 0.05
    np.testing.assert_allclose(
        contributions.baseline + contributions.values.sum(axis=2), model.predict_proba(X[:20]), atol=1e-6
    )
    upper_predictions, lower_predictions = (
        model.predict_proba(X.assign(size=X["size"] + sign * step)) for sign in (1, -1)
    )
    assert (
        np.quantile(np.abs(model.jacobian(X)[:, :, 1] - (upper_predictions - lower_predictions) / (2 * step)), 0.9)
        < 2e-4
    )


def test_the_jacobian_agrees_with_finite_differences(price_model, generate_homes):
    X, _ = generate_homes(100, 1)
    derivatives = dict(zip(X, price_model.jacobian(X)[:, 0].T, strict=True))
    for name, step in ("size", 0.05), ("age", 0.02), ("noise", 0.005), ("sold", np.timedelta64(60, "s")):
        upper_predictions, lower_predictions = (
            price_model.predict(X.assign(**{name: X[name] + sign * step})) for sign in (1, -1)
        )
        expected = (upper_predictions - lower_predictions) / (2 * np.array(step).astype(float))
        assert np.quantile(np.abs(derivatives[name] - expected), 0.8) < 0.03 * np.abs(expected).mean(), name
    assert not np.any([derivatives["town"], derivatives["id"]])
    assert not derivatives["noise"][X["noise"].isna()].any()


def test_hidden_features_hold_the_target_in_a_linear_form(price_model, generate_homes):
    X, _ = generate_homes(1500, 1)
    features, predictions = np.c_[price_model.hidden_features(X), np.ones(1500)], price_model.predict(X)
    assert np.corrcoef(features @ np.linalg.lstsq(features, predictions)[0], predictions)[0, 1] > 0.99


def test_sparse_rows_and_text_labels(quadratic_fit):
    _, X, _ = quadratic_fit
    X, y = np.maximum(X, 0), np.where(X[:, 2] > 0.5, "yes", "no")
    model = MLPClassifier(learning_rate_init=0.01, random_state=0).fit(sparse.csr_array(X), y)
    assert model.importance(sparse.csc_array(X), y) == pytest.approx(model.importance(X, y))
    assert next(iter(model.importance(X, y))) == "x2"
    assert model.view(X).seen_fraction == 1
    for invalid_y, message in (y[:5], "1,500 rows"), (X[:, 0], "one of the model's classes"), (None, "pass y"):
        with pytest.raises(FlashMLPError, match=message):
            model.importance(X, invalid_y)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(200, 3000), st.integers(1, 20), st.sampled_from([0, 0.5, 1]))
def test_the_sketch_estimates_how_many_rows_were_seen(row_count, column_count, seen_fraction):
    rng = np.random.default_rng(row_count)
    distinct_rows = rng.integers(0, 3, (2 * row_count, column_count)).astype(float)
    distinct_rows[:, -1] = np.arange(2 * row_count)
    query_rows = rng.permutation(distinct_rows[int(row_count * (1 - seen_fraction)) :][:row_count])
    assert estimate_seen_fraction(compute_sketch(distinct_rows[:row_count]), query_rows) == pytest.approx(
        seen_fraction, abs=0.12 * (seen_fraction == 0.5)
    )


def test_a_loaded_model_recognizes_its_training_rows(quadratic_fit, tmp_path):
    model, X, _ = quadratic_fit
    model.save(tmp_path / "m.flashmlp")
    assert [load(tmp_path / "m.flashmlp").view(inputs).seen_fraction for inputs in (X, X + 1)] == [1, 0]


def test_explaining_a_row_skips_slow_imports():
    script = "import sys, flashmlp.explain; print({'sklearn', 'matplotlib', 'scipy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_columns_that_are_too_many_to_shuffle_alone_share_their_importance(monkeypatch):
    X, coefficients = np.random.default_rng(0).normal(size=(2000, 300)), np.r_[np.full(298, 0.1), 2, 3]
    model = Network([]).build(300).set_weights({"output.weight": coefficients})
    monkeypatch.setattr("flashmlp.explain.columns.MULTIPLY_ADD_BUDGET", 0)
    importances, expected_importances = (
        model.importance(X, X @ coefficients),
        2 * coefficients**2 / (coefficients @ coefficients),
    )
    assert list(importances)[:2] == ["x299", "x298"]
    assert [importances[f"x{index}"] for index in (298, 299)] == pytest.approx(expected_importances[-2:], rel=0.15)
    assert sum(list(importances.values())[2:]) == pytest.approx(expected_importances[:-2].sum(), rel=0.15)
    assert len(set(importances.values())) == 100 + 1


def test_dependence_returns_the_original_values(price_model, generate_homes):
    frame = generate_homes(30, 1)[0].round({"size": 1})
    frame["sold"] = frame["sold"].dt.floor("D")
    assert price_model.partial_dependence(frame, "SIZE").values.tolist() == sorted(set(frame["size"]))
    assert np.array_equal(price_model.partial_dependence(frame, "sold").values, np.unique(frame["sold"]))
    with pytest.raises(FlashMLPError, match="one column"):
        price_model.partial_dependence(frame, ["size", "age"])


def test_labels_in_another_spelling_are_rejected_rather_than_scored():
    X = np.random.default_rng(0).normal(size=(60, 2))
    model = TabularClassifier("fast", epochs=2).fit(X, np.where(X[:, 0] > 0, "yes", "no"))
    with pytest.raises(FlashMLPError, match="none of the model's classes, such as 'no'"):
        model.importance(X, (X[:, 0] > 0).astype(int))


def test_a_row_as_a_series_and_an_empty_background_raise_errors_with_a_hint(price_model, generate_homes):
    frame = generate_homes(3, 1)[0]
    with pytest.raises(FlashMLPError, match=r"frame\.iloc\[\[row\]\]"):
        price_model.contributions(frame.iloc[1])
    with pytest.raises(FlashMLPError, match="background has no rows"):
        price_model.contributions(frame, background=frame[:0])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_classifier_with_its_own_loss_is_explained_on_its_probabilities():
    X = np.random.default_rng(0).normal(size=(200, 3))
    model = MLPClassifier(8, loss=lambda z, y: np.maximum(1 - (2 * y - 1) * z, 0), random_state=0).fit(X, X[:, 0] > 0)
    np.testing.assert_allclose(model.view(X, X[:, 0] > 0).predictions, model.predict_proba(X), atol=1e-12)
