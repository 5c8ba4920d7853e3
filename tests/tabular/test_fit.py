"""The steps of a tabular fit: selecting rows and columns, splitting, training and summarizing."""

import math
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import flashmlp
from flashmlp import FlashMLPError
from flashmlp.tables.tasks import Classification, MultilabelClassification, Regression
from flashmlp.tabular import fit as tabular_fit
from flashmlp.training.members.specs import ROUND_COUNT

pd = pytest.importorskip("pandas")


def test_grouped_folds_reveal_overfitting_to_the_group(rng, create_regressor):
    patient = rng.integers(0, 40, 400)
    X, y = {"ward": [f"w{index}" for index in patient]}, rng.normal(size=40)[patient] + rng.normal(0, 0.1, 400)
    assert create_regressor().fit(X, y).oof_score_ > 0.7
    assert create_regressor().fit(X, y, groups=patient).oof_score_ < 0.2


def test_time_split_scores_the_latest_rows(rng, create_regressor):
    x, day = rng.normal(size=400), rng.permutation(400)
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")).strftime("%d/%m/%Y")
    y = np.where(day < 300, x, -x) + rng.normal(0, 0.1, 400)
    assert (
        create_regressor().fit({"x": x}, y, time=list(dates)).oof_score_
        < 0.1
        < create_regressor().fit({"x": x}, y).oof_score_
    )


def test_target_never_silently_stays_an_input(housing_frame, create_regressor):
    expected = create_regressor().fit(housing_frame, "price").predict(housing_frame)
    np.testing.assert_array_equal(
        create_regressor().fit(housing_frame, housing_frame.price).predict(housing_frame[["area", "town"]]), expected
    )
    with pytest.raises(FlashMLPError, match="Column 'price' of X is the same as y"):
        create_regressor().fit(housing_frame, housing_frame.price.to_numpy())
    np.testing.assert_array_equal(
        create_regressor(drop="price").fit(housing_frame, list(housing_frame.price)).predict(housing_frame), expected
    )
    with pytest.warns(UserWarning, match="made from column 'price'"):
        create_regressor().fit(housing_frame, np.log(housing_frame.price))
    with pytest.warns(UserWarning, match=r"X\[:, 1\] is the same as y"):
        create_regressor().fit(housing_frame[["area", "price"]].to_numpy(), housing_frame.price.to_numpy())


def test_rows_without_a_target_or_weight_change_nothing(housing_frame, create_regressor):
    expected = create_regressor().fit(housing_frame, "price", np.ones(400)).predict(housing_frame)
    extra = pd.DataFrame({"area": [1e6, 5], "town": ["Zug", "Zug"], "price": [np.nan, 1e9]})
    model = create_regressor().fit(pd.concat([extra, housing_frame]), "price", [np.nan, 0] + [1e-60] * 400)
    np.testing.assert_array_equal(model.predict(housing_frame), expected)
    assert (model.model_.record.row_count, model.model_.record.skipped) == (400, 1)


def test_weights_affect_predictions_scores_and_the_baseline(create_classifier):
    X, y = np.arange(400)[:, None] // 200, np.array(["a", "b"] * 200)
    model = create_classifier(class_weight={"b": 9}).fit(X, y)
    reference = create_classifier().fit(X, y, 1 + 8 * (y == "b"))
    np.testing.assert_array_equal(model.predict_proba(X), reference.predict_proba(X))
    assert model.predict_proba(X)[0, 1] == pytest.approx(0.9, abs=0.03)
    summary = model.model_.record
    assert [model.oof_score_, summary.guessing["accuracy"], summary.baseline_prediction[1]] == pytest.approx([0.9] * 3)


def test_time_limit_starts_before_reading(housing_frame, create_regressor, monkeypatch):
    times, search_candidates = {}, tabular_fit.search_candidates

    class TimedMapping(dict):
        def values(self):
            times["read_time"] = time.monotonic()
            return super().values()

    monkeypatch.setattr(
        tabular_fit,
        "search_candidates",
        lambda *arguments: times.update(deadline=arguments[5]) or search_candidates(*arguments),
    )
    create_regressor(time_limit=50, epochs=1).fit(TimedMapping(housing_frame.to_dict("list")), "price")
    assert times["deadline"] < times["read_time"] + 50
    assert np.isfinite(
        create_regressor(time_limit=1e-6, epochs=10**6).fit(housing_frame, "price").predict(housing_frame)
    ).all()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 99), st.lists(st.integers(0, 40), max_size=4), st.sampled_from([0, 1e9]))
def test_scores_accumulated_over_batches_match_sklearn(seed, split_points, offset):
    rng = np.random.default_rng(seed)
    sample_weight = rng.uniform(size=40)
    regression_pair = rng.normal(offset, 1, (2, 40, 2))
    probabilities = rng.dirichlet([1] * 3, 40)
    classes, binary_targets = np.arange(40) % 3, (rng.uniform(size=(40, 3)) < 0.3).astype(float)

    def accumulate_scores(task, y, predicted, loss):
        accumulator = task.create_metric_accumulator(loss)
        for indices in np.split(np.arange(40), sorted(split_points)):
            accumulator.add_batch(y[indices], predicted[indices], sample_weight[indices])
        return accumulator.compute_scores()

    scores = accumulate_scores(Regression(("a", "b")), *regression_pair, flashmlp.output("quantile", quantile=0.8))
    assert scores["r2"] == pytest.approx(metrics.r2_score(*regression_pair, sample_weight=sample_weight))
    assert scores["rmse"] == pytest.approx(
        math.sqrt(metrics.mean_squared_error(*regression_pair, sample_weight=sample_weight))
    )
    assert scores["quantile_loss"] == pytest.approx(
        metrics.mean_pinball_loss(*regression_pair, sample_weight=sample_weight, alpha=0.8)
    )
    scores = accumulate_scores(Classification(("y",), (0, 1, 2)), classes, probabilities, flashmlp.output("softmax"))
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(classes, probabilities, sample_weight=sample_weight))
    scores = accumulate_scores(
        MultilabelClassification(("a", "b", "c")), binary_targets, probabilities, flashmlp.output("sigmoid")
    )
    assert scores["accuracy"] == pytest.approx(
        metrics.accuracy_score(binary_targets, probabilities > 0.5, sample_weight=sample_weight)
    )


def test_custom_loss_compiles_no_new_kernel_for_another_target_scale(create_regressor, count_kernels, rng):
    X = rng.normal(size=(200, 2))
    y = X[:, 0] + rng.normal(size=200)
    model = create_regressor(loss=lambda z, y: np.where(y > z, 3, 1) * abs(y - z), epochs=2, n_jobs=1)
    predictions = model.fit(X, 4 * y + 1).predict(X)
    kernel_count = count_kernels()
    scaled_predictions = model.fit(X, 1000 * y - 70).predict(X)
    assert count_kernels() == kernel_count
    np.testing.assert_allclose((scaled_predictions + 70) / 1000, (predictions - 1) / 4, atol=0.01)


def test_clock_that_does_not_advance_gives_the_full_training(housing_frame, create_regressor, monkeypatch):
    start_time = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: start_time)
    model = create_regressor(time_limit=1000, epochs=320).fit(housing_frame, "price")
    assert model.oof_score_ > 0.9
    # Only the first round, which times a few steps, is shortened.
    assert min(curves["epoch"][-1] for curves in model.model_.record.loss_curves) >= 320 * (1 - 1 / ROUND_COUNT)
