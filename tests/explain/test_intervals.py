import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashmlp import FlashMLPError, TabularClassifier, TabularRegressor, load
from flashmlp.ensembles.intervals import compute_fold_blends, fit_intervals
from flashmlp.inference.conformal import Intervals, compute_quantile_ranks


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.98])
def test_intervals_cover_new_rows(price_model, generate_homes, coverage):
    X, y = generate_homes(4000, 1)
    low, high = price_model.predict_interval(X, coverage)
    assert np.mean((low <= y) & (y <= high)) == pytest.approx(coverage, abs=0.04 if coverage < 0.95 else 0.012)


def test_intervals_are_wider_where_the_noise_is_and_narrower_on_average(price_model, generate_homes):
    X, y = generate_homes(4000, 1)
    low, high = price_model.predict_interval(X)
    width, is_covered = high - low, (low <= y) & (y <= high)
    assert width[X["risk"] > 0.8].mean() > 2 * width[X["risk"] < 0.2].mean()
    assert width.mean() < 0.95 * 2 * np.quantile(np.abs(y - price_model.predict(X)), is_covered.mean())


def test_each_output_has_its_own_width_and_constant_noise_gets_a_constant_width():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2))
    y = X * [1, 1000] + rng.normal(size=(3000, 2)) * [0.5, 100]
    low, high = TabularRegressor("fast", random_state=0).fit(X[:2000], y[:2000]).predict_interval(X[2000:])
    np.testing.assert_allclose(np.quantile(high - low, [0.1, 0.9], axis=0), [[1.645, 329]] * 2, rtol=0.2)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 100_000), st.floats(0.01, 0.999))
def test_the_width_is_the_conformal_rank(row_count, coverage):
    """With errors of 1, 2, 3..., the half width is the smallest rank that covers a new row with that probability."""
    zero = np.zeros(1)
    intervals = Intervals(None, zero, zero, zero, zero, compute_quantile_ranks(row_count)[:, None], row_count)
    if coverage > row_count / (row_count + 1) + 1e-9:
        with pytest.raises(FlashMLPError, match="coverage of at most"):
            intervals.compute_bounds(zero, zero[None], coverage)
    else:
        rank = intervals.compute_bounds(zero, zero[None], coverage)[1].item()
        assert rank == pytest.approx(round(rank))
        assert (rank - 1) / (row_count + 1) - 1e-8 < coverage <= rank / (row_count + 1) + 1e-8


def test_a_target_that_was_never_negative_gets_no_negative_bound():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 1))
    model = TabularRegressor("fast", random_state=0).fit(X, rng.exponential(size=300))
    assert model.predict_interval(X, 0.95)[0].min() == 0


def test_a_saved_model_gives_the_same_intervals(price_model, generate_homes, tmp_path):
    X, _ = generate_homes(50, 2)
    price_model.save(tmp_path / "m.flashmlp")
    np.testing.assert_array_equal(load(tmp_path / "m.flashmlp").predict_interval(X), price_model.predict_interval(X))


def test_fold_blends_are_the_out_of_fold_predictions(generate_homes, monkeypatch):
    calls = []
    monkeypatch.setattr("flashmlp.tabular.fit.fit_intervals", lambda *args: calls.append(args) or fit_intervals(*args))
    TabularRegressor(epochs=2, random_state=0).fit(*generate_homes(300, 0))
    ((ensemble, oof_predictions, _, dataset, folds, *_),) = calls
    expected = np.full(dataset.y.shape, np.nan)
    expected[folds.scored_indices] = oof_predictions
    blends = compute_fold_blends(ensemble, folds.fold_count, dataset.x)
    for blend, indices in zip(blends, folds.validation_indices, strict=True):
        np.testing.assert_allclose(blend[indices], expected[indices], rtol=1e-4)


@pytest.mark.parametrize("fit_parameter", ["groups", "time"])
def test_intervals_follow_the_kind_of_validation(generate_homes, fit_parameter):
    (X, y), (X_new, y_new) = generate_homes(1500, 0), generate_homes(1000, 1)
    model = TabularRegressor("fast", random_state=0).fit(X, y, **{fit_parameter: np.arange(1500) // 10})
    low, high = model.predict_interval(X_new)
    assert 0.85 < np.mean((low <= y_new) & (y_new <= high)) < 0.98


def test_invalid_requests_are_rejected(price_model, generate_homes):
    X, y = generate_homes(40, 2)
    for coverage in 0, 1, 90, "0.9", np.nan:
        with pytest.raises(FlashMLPError, match="coverage must be"):
            price_model.predict_interval(X, coverage)
    classifier = TabularClassifier("fast", epochs=1).fit(X, y > 700)
    with pytest.raises(FlashMLPError, match="Intervals are for a regression"):
        classifier.model_.predict_interval(X, y, 0.9)


def test_unfamiliar_rows_name_their_column(price_model, generate_homes):
    X, _ = generate_homes(3, 2)
    X.loc[1, "size"], X.loc[2, "town"] = 400, "south"
    assert price_model.unfamiliar(X).tolist() == ["", "size", "town"]
