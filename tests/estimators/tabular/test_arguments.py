"""The options of the tabular estimators, and the arguments of their methods."""

import warnings

import numpy as np
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier

import flashmlp
from flashmlp import FlashMLPError, TabularClassifier, TabularRegressor

pd = pytest.importorskip("pandas")


def test_every_source_type_gives_the_same_model(housing_frame, create_regressor, tmp_path):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    housing_frame.to_csv(tmp_path / "homes.csv", index=False)
    housing_frame.to_parquet(tmp_path / "homes.parquet")
    inputs = housing_frame.drop(columns="price")
    expected = create_regressor().fit(inputs, housing_frame.price).predict(inputs)
    assert metrics.r2_score(housing_frame.price, expected) > 0.9
    sources = [
        housing_frame,
        pl.from_pandas(housing_frame),
        pa.table(housing_frame),
        tmp_path / "homes.csv",
        str(tmp_path / "homes.parquet"),
    ]
    for source in sources:
        model = create_regressor().fit(source, "Price")
        np.testing.assert_array_equal(model.predict(source), expected)
        assert (model.feature_names_in_.tolist(), model.n_features_in_) == (["area", "town"], 2)
        assert model.score(source, "price") == pytest.approx(metrics.r2_score(housing_frame.price, expected))
    model.fit(housing_frame.to_numpy(), -1)
    assert not hasattr(model, "feature_names_in_")
    np.testing.assert_array_equal(model.predict(inputs.to_numpy()), expected)


@pytest.mark.parametrize(("argument_name", "is_excluded"), [("sample_weight", True), ("groups", True), ("time", False)])
def test_fit_argument_is_values_or_a_column_name(housing_frame, create_regressor, rng, argument_name, is_excluded):
    extended = housing_frame.assign(extra=rng.integers(1, 30, len(housing_frame)))
    by_name = create_regressor().fit(extended, "price", **{argument_name: "extra"})
    by_values = create_regressor().fit(
        housing_frame if is_excluded else extended, "price", **{argument_name: extended.extra.tolist()}
    )
    np.testing.assert_array_equal(
        by_name.predict(housing_frame if is_excluded else extended), by_values.predict(extended)
    )
    assert by_name.oof_score_ != create_regressor().fit(housing_frame if is_excluded else extended, "price").oof_score_


def test_integer_column_labels_take_precedence_over_positions(create_regressor, rng, tmp_path):
    frame = pd.DataFrame(rng.integers(0, 9, (40, 5)), columns=[4, 0, 1, "a", "b"])
    create_regressor(epochs=1, drop={0}, categorical=frame.columns[3:]).fit(frame, 1).save(tmp_path / "model")
    kinds = {column.name: column.kind for column in flashmlp.load(tmp_path / "model").model_.schema.inputs}
    assert kinds == {"4": "number", "0": "ignored", "a": "category", "b": "category"}
    assert create_regressor(epochs=1).fit(frame, frame.columns[3:]).model_.task.names == ("a", "b")


@pytest.mark.parametrize(
    "labels",
    [
        ["10", "9", "none"],
        np.array(["yes", "no", "007"]),
        np.array([3, -1, 7], np.int8),
        [2.0, 1.0, 5.0],
        [True, False, True],
        pd.Series(["NA", "None", "a"]),
        pd.Series([10, 9, 8], dtype="category"),
        np.array(["2024-02-01", "2024-01-01", "2023-01-01"], "datetime64[D]"),
    ],
    ids=range(8),
)
def test_labels_have_the_type_and_order_of_scikit_learn(create_classifier, labels, tmp_path, rng):
    codes = np.arange(90) % 3
    y = [labels[code] for code in codes] if isinstance(labels, list) else labels.take(codes)
    X = np.eye(3)[codes] + rng.normal(0, 0.05, (90, 3))
    create_classifier().fit(X, y).save(tmp_path / "model")
    model, expected = flashmlp.load(tmp_path / "model"), DummyClassifier().fit(X, y).classes_
    assert (model.classes_.tolist(), model.classes_.dtype) == (expected.tolist(), expected.dtype)
    assert model.predict(X).tolist() == np.asarray(y).tolist() == expected[model.predict_proba(X).argmax(1)].tolist()
    assert model.score(X, y) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "quick"}, "fast, balanced"),
        ({"time_limit": 0}, "time_limit"),
        ({"hidden": (8, 0)}, "hidden width"),
        ({"hidden": ()}, "hidden layers"),
        ({"hidden": "8"}, "hidden width"),
        ({"activation": "rleu"}, "relu"),
        ({"dropout": 1}, "dropout"),
        ({"epochs": 0}, "epochs"),
        ({"loss": "softmax"}, "for classes"),
        ({"loss": "poisson", "quantile": 0.5}, "loss of its own"),
        ({"quantile": 90}, "quantile must be"),
        ({"precision": "half"}, "precision"),
        ({"device": "abacus"}, "device"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"random_state": -1}, "random_state"),
        ({"progress": True}, "progress"),
        ({"drop": [1.5]}, "drop must be"),
        ({"read_options": {"decimal": "comma"}}, "ReadOptions"),
    ],
    ids=str,
)
def test_invalid_option_is_rejected_before_reading(options, message):
    with pytest.raises(FlashMLPError, match=message):
        TabularRegressor(**options).fit("no such file.csv", "y")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": "prize"}, "the closest is 'price'"),
        ({"y": ["price", "aera"]}, "the closest is 'area'"),
        ({"y": [1.0, 2.0]}, "X has 400 rows, but y has 2"),
        ({"y": [1e200] * 400}, "at most 1e100"),
        ({"y": "town"}, "in row 1, which is not a number"),
        ({"sample_weight": [-1] * 400}, "a weight must be"),
        ({"groups": ["one"] * 400}, "two different groups"),
        ({"time": [None, *range(399)]}, "every row needs a time"),
        ({"groups": "town", "time": "area"}, "not both"),
    ],
    ids=range(9),
)
def test_rejected_fit_leaves_the_previous_model(housing_frame, create_regressor, arguments, message):
    model = create_regressor(epochs=1).fit(housing_frame[["area", "price"]], "price")
    attributes = vars(model).copy()
    with pytest.raises(FlashMLPError, match=message):
        model.fit(housing_frame, **{"y": "price"} | arguments)
    assert vars(model).keys() == attributes.keys()
    assert all(vars(model)[name] is value for name, value in attributes.items())


def test_defaults_leave_no_output_warning_or_file(housing_frame, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="error"):
        TabularRegressor().fit(housing_frame[:30], "price").predict(housing_frame)
        TabularClassifier().fit(housing_frame[:30], "town").predict_proba(housing_frame)
    assert (*capfd.readouterr(), list(tmp_path.iterdir())) == ("", "", [])


def test_model_file_is_independent_of_the_thread_count(housing_frame, create_classifier, tmp_path):
    for name, n_jobs, seed in ("one", 1, 0), ("two", 2, 0), ("other", 2, 1):
        model = create_classifier(n_jobs=n_jobs, random_state=seed).fit(housing_frame, "town")
        model.set_params(n_jobs=None, random_state=0).save(tmp_path / name)
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes() != (tmp_path / "other").read_bytes()
    loaded = flashmlp.load(tmp_path / "other")
    np.testing.assert_array_equal(loaded.predict_proba(housing_frame), model.predict_proba(housing_frame))
    assert (loaded.oof_score_, loaded.feature_names_in_.tolist()) == (model.oof_score_, ["area", "price"])


def test_model_file_contains_no_training_rows(create_regressor, rng, tmp_path):
    sizes = []
    for row_count in 1_000, 30_000:
        X = rng.normal(size=(row_count, 3))
        model = create_regressor(epochs=1).fit(X, X[:, 0] + rng.normal(size=row_count))
        model.save(tmp_path / "model")
        # The selected members differ, so each is allowed its weights, plus 4 KB for its description and curves.
        member_bytes = sum(4 * member.architecture.parameter_count + 4000 for member in model.model_.ensemble.members)
        sizes.append((tmp_path / "model").stat().st_size - member_bytes)
    assert max(sizes) < 40_000  # 30,000 rows would take 360,000 bytes, and their residuals alone 120,000.
