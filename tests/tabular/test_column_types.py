"""Tabular fits on each type of input column and target."""

import numpy as np
import pytest

from flashmlp import FlashMLPError

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("error")


def test_missing_values_in_training_and_only_in_prediction(rng, create_regressor):
    x, complete = rng.normal(size=(2, 600))
    is_missing = rng.uniform(size=600) < 0.1
    model = create_regressor().fit(
        {"x": np.where(is_missing, np.nan, x), "complete": complete}, np.where(is_missing, 5, x)
    )
    predicted = model.predict({"x": [np.nan, 1, 1], "complete": [0, 0, np.nan]})
    assert predicted == pytest.approx([5, 1, 1], abs=0.4)


def test_unseen_categories_and_other_column_orders_and_dtypes(rng, create_regressor):
    code = rng.integers(1, 7, 400)
    frame = pd.DataFrame({"code": code.astype(str).astype(object), "x": rng.integers(0, 9, 400)})
    model = create_regressor(categorical=["code"]).fit(frame, code % 2 + rng.normal(0, 0.05, 400))
    expected = model.predict(frame)
    for dtype in "int64", "float64", "Int8", "category", "string":
        converted = frame.assign(code=code, extra="?").astype({"code": dtype, "x": "string"})[["x", "extra", "code"]]
        np.testing.assert_array_equal(model.predict(converted), expected)
    odd, even, unseen, missing = model.predict({"code": [1, 2, 99, None], "x": [4] * 4})
    assert [odd, even] == pytest.approx([1, 0], abs=0.15)
    assert -0.5 < unseen == missing < 1.5
    with pytest.raises(FlashMLPError, match="Column 'x' is missing"):
        model.predict(frame[["code"]])


def test_categorical_column_with_100_000_levels(rng, create_regressor):
    shop, x = np.arange(200_000) % 100_000, rng.normal(size=200_000)
    model = create_regressor(hidden=(8,), epochs=1, categorical=[0], time_limit=1).fit({"shop": shop, "x": x}, 2 * x)
    assert len(model.model_.schema.inputs[0].levels) == 100_000
    assert np.isfinite(model.predict({"shop": [5, -1], "x": [1, -1]})).all()


def test_booleans_dates_and_times(rng, create_regressor):
    timestamps = pd.Timestamp("2023-01-02") + pd.to_timedelta(rng.integers(0, 24 * 140, 1500), "h")
    flag = rng.uniform(size=1500) < 0.5
    y = np.cos(timestamps.hour.to_numpy() / 24 * 2 * np.pi) + (timestamps.day_of_week >= 5) + 2 * flag
    model = create_regressor().fit(pd.DataFrame({"timestamp": timestamps, "flag": flag}), y)
    assert model.oof_score_ > 0.9
    as_text = {"timestamp": list(timestamps.strftime("%Y-%m-%d %H:%M")), "flag": np.where(flag, "TRUE", "FALSE")}
    np.testing.assert_array_equal(
        model.predict(as_text), model.predict({"timestamp": timestamps.to_numpy(), "flag": flag * 1})
    )


def test_constant_empty_and_identifier_columns(housing_frame, create_regressor):
    uninformative = housing_frame.assign(
        constant=0.5, empty=np.nan, id=range(400), note=[f"row {index}" for index in range(400)]
    )
    expected = create_regressor().fit(housing_frame, "price").predict(housing_frame)
    np.testing.assert_array_equal(create_regressor().fit(uninformative, "price").predict(housing_frame), expected)
    nearly_constant = uninformative.assign(constant=[np.nan] + [0.5] * 399)
    assert create_regressor().fit(nearly_constant, "price").score(nearly_constant, "price") > 0.9


def test_model_without_usable_columns_predicts_the_baseline(housing_frame, create_regressor):
    uninformative = housing_frame[["price"]].assign(constant=0.5, empty=np.nan)
    assert create_regressor().fit(uninformative, "price").predict(uninformative) == pytest.approx(
        housing_frame.price.mean(), rel=0.05
    )


def test_heavy_tails_and_infinities(rng, create_classifier):
    x = rng.standard_cauchy(600) ** 3
    x[:4] = np.inf, -np.inf, 1e308, -1e308
    model = create_classifier().fit({"x": x, "noise": rng.lognormal(0, 20, 600)}, x > 1)
    assert model.oof_score_ > 0.93
    assert model.predict({"x": [np.inf, -np.inf], "noise": [1, 1]}).tolist() == [True, False]


def test_regression_extrapolates(rng, create_regressor):
    x = rng.uniform(-1, 1, (800, 2))
    x = x[np.abs(x.sum(axis=1)) < 1]
    assert create_regressor().fit(x, x.sum(axis=1)).predict([[0.9, 0.9]])[0] > 1.1


def test_multiple_targets_of_different_scales(rng, create_regressor):
    x = rng.normal(size=800)
    noise = rng.normal(0, 0.05, (3, 800))
    table = {"x": x, "skewed": np.exp(x + noise[0]), "tiny": 1e-30 * (x + noise[1]), "offset": 1e12 - x + noise[2]}
    model = create_regressor().fit(table, ["skewed", "tiny", "offset"])
    assert (model.n_features_in_, model.oof_score_ > 0.9) == (1, True)
    ((skewed, tiny, offset),) = model.predict({"x": [1]})
    assert [skewed, tiny * 1e30, offset - 1e12] == pytest.approx([np.e, 1, -1], rel=0.2)


def test_multilabel_target_with_sample_weights(rng, create_classifier):
    X = rng.normal(size=(60, 3))
    model = create_classifier(epochs=100).fit(X, X > 0, rng.uniform(1, 2, 60))
    assert (model.predict_proba(X).shape, model.classes_.tolist()) == ((60, 3), [0, 1, 2])
    assert (model.predict(X) == (X > 0)).mean() > 0.85


def test_rare_and_single_classes(rng, create_classifier):
    X = rng.normal(size=(200, 2))
    model = create_classifier().fit(X, ["once", *np.where(X[1:, 0] > 0, "high", "low")])
    assert (model.classes_.tolist(), model.oof_score_ > 0.9) == (["high", "low", "once"], True)
    assert model.predict_proba(X).min() > 0
    model.fit(X, ["only"] * 200)
    assert (model.predict(X[:1]).tolist(), model.predict_proba(X[:1]).tolist()) == (["only"], [[1]])
    assert model.model_.record.scores == {"accuracy": 1, "log_loss": 0}


@pytest.mark.parametrize("row_count", [2, 3, 30])
def test_very_few_rows(housing_frame, create_classifier, create_regressor, row_count):
    small_frame = housing_frame[:row_count]
    assert create_classifier().fit(small_frame, ["a", "b", "c"][:row_count] * (row_count // 3 or 1)).predict_proba(
        housing_frame
    ).sum(1) == pytest.approx(1)
    assert create_regressor().fit(small_frame, "price").predict(small_frame).mean() == pytest.approx(
        small_frame.price.mean(), rel=0.3
    )
    assert create_regressor().fit(small_frame, [7.0] * row_count).predict(small_frame) == pytest.approx(7)
    with pytest.raises(FlashMLPError, match="at least two"):
        create_regressor().fit(housing_frame[:1], "price")


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 1), ({"loss": "absolute_error"}, np.log(2)), ({"quantile": 0.9}, np.log(10))]
)
def test_loss_selects_mean_median_or_quantile(rng, create_regressor, options, expected):
    model = create_regressor(**options).fit(np.zeros((3000, 1)), rng.exponential(size=3000))
    assert [*model.predict([[0]]), *model.model_.record.baseline_prediction] == pytest.approx([expected] * 2, rel=0.08)


def test_poisson_loss_learns_counts(rng, create_regressor):
    x = rng.uniform(-2, 2, (1500, 1))
    model = create_regressor(loss="poisson").fit(x, rng.poisson(np.exp(x[:, 0])))
    assert model.predict([[0], [1.5]]) == pytest.approx(np.exp([0, 1.5]), rel=0.2)
    assert model.predict([[-100]])[0] >= 0
    with pytest.raises(FlashMLPError, match="negative"):
        model.fit(x, x[::-1, 0])
