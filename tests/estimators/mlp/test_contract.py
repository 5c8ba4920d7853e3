"""Where scikit-learn is right, we do what it does."""

import copy
import gc
import inspect
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neural_network
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingRegressor
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import flashmlp
from flashmlp import FlashMLPError, MLPClassifier, MLPRegressor
from flashmlp.backends.cpu.codegen import compiler

KINDS = ["binary", "multiclass", "multilabel", "number", "numbers"]


def both(kind, **options):
    name = "MLPRegressor" if "number" in kind else "MLPClassifier"
    options = {"hidden_layer_sizes": (7, 5), "max_iter": 5, "batch_size": 16, "random_state": 3} | options
    return getattr(flashmlp, name)(precision="float64", **options), getattr(neural_network, name)(**options)


def assert_same_weights(ours, theirs):
    for a, b in zip(ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True):
        assert_allclose(a, b, atol=1e-8, rtol=0, strict=True)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_signatures_start_as_scikit_learns_do(name):
    ours, theirs = getattr(flashmlp, name), getattr(neural_network, name)
    for method in ("__init__", "fit", "partial_fit"):
        a, b = (
            [(p.name, p.kind, p.default) for p in inspect.signature(getattr(kind, method)).parameters.values()]
            for kind in (ours, theirs)
        )
        assert a[: len(b)] == b


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation", ["identity", "logistic", "tanh", "relu"])
@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_same_seed_gives_the_same_weights(X, targets, kind, activation, solver):
    ours, theirs = (model.fit(X, targets[kind]) for model in both(kind, activation=activation, solver=solver))
    assert_same_weights(ours, theirs)
    assert_allclose(ours.predict(X), theirs.predict(X), strict=True)
    if "number" not in kind:
        assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), strict=True)
        assert_allclose(ours.predict_proba(X[:1]), theirs.predict_proba(X[:1]), strict=True)


SGD = {"solver": "sgd", "learning_rate_init": 0.02}
OPTIONS = [
    {"max_iter": 200, "tol": 0.005, "n_iter_no_change": 3},
    {"shuffle": False, "alpha": 2.0, "beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-3, "batch_size": "auto"},
    {"hidden_layer_sizes": (), "activation": "logistic"},
    {"early_stopping": True, "validation_fraction": 0.3, "max_iter": 60, "learning_rate_init": 0.02},
    {"early_stopping": True, "shuffle": False, "tol": 0, "max_iter": 30},
    {"solver": "lbfgs", "alpha": 0.5},
    SGD | {"momentum": 0},
    SGD | {"nesterovs_momentum": False},
    SGD | {"learning_rate": "invscaling", "power_t": 0.2},
    SGD | {"learning_rate": "adaptive", "tol": 10, "n_iter_no_change": 2, "max_iter": 100},
]


@pytest.mark.parametrize("kind", ["binary", "multilabel", "number"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options_and_fitted_attributes(X, targets, kind, options):
    ours, theirs = (model.fit(X, targets[kind]) for model in both(kind, **options))
    assert_same_weights(ours, theirs)
    public = {name for name in vars(theirs) if name.endswith("_")} - {"coefs_", "intercepts_"}
    assert {name for name in vars(ours) if name.endswith("_")} - public <= {
        "coefs_",
        "intercepts_",
        "validation_curve_",
    }
    for name in public:
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name)), name


@pytest.mark.parametrize("options", [{"loss": "poisson"}, {"solver": "lbfgs"}, {"alpha": 1.0}], ids=str)
def test_sample_weights_in_one_batch(X, options):
    counts, weight = np.arange(60) % 4, np.arange(60) % 7
    ours, theirs = (model.fit(X, counts, weight) for model in both("number", batch_size=60, **options))
    assert_same_weights(ours, theirs)
    assert ours.loss_ == pytest.approx(theirs.loss_)


def test_a_shared_random_state_is_left_where_scikit_learn_leaves_it(X, targets):
    ours, theirs = (
        m.set_params(random_state=np.random.RandomState(1)).fit(X, targets["number"]) for m in both("number")
    )
    assert_same_weights(ours, theirs)
    assert ours.random_state.rand() == theirs.random_state.rand()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(-3, 12_000) | st.integers(0, 5), min_size=2, max_size=5, unique=True),
    st.sampled_from(["int64", "int16", "float32", "float64", "str", "object"]),
)
def test_labels_of_any_type(values, dtype):
    X, y = np.random.default_rng(0).normal(size=(20, 2)), np.resize(values, 20)
    y = y.astype(str).astype(object) if dtype == "object" else y.astype(dtype)
    ours, theirs = (model.fit(X, y) for model in both("labels", max_iter=1))
    assert_array_equal(ours.classes_, theirs.classes_, strict=True)
    assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)


def test_sparse_labels_give_sparse_predictions(X, targets):
    ours, theirs = (model.fit(X, sparse.csr_array(targets["multilabel"])) for model in both("multilabel"))
    assert_array_equal(ours.predict(X).toarray(), theirs.predict(X).toarray())


def test_warnings(X, targets):
    with pytest.warns(ConvergenceWarning, match="Maximum iterations") as caught:
        MLPRegressor(max_iter=1).fit(X, targets["number"])
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="batch_size"):
        MLPRegressor(batch_size=61).partial_fit(X, targets["number"])
    with pytest.warns(DataConversionWarning):
        assert MLPRegressor().partial_fit(X, X[:, :1]).predict(X).shape == (60,)


@pytest.mark.parametrize("name", sorted(MLPClassifier().get_params()))
def test_a_senseless_parameter_is_refused_and_the_model_kept(X, targets, name):
    model = MLPClassifier(max_iter=1).fit(X, targets["binary"])
    before, good = model.predict_proba(X), getattr(model, name)
    with pytest.raises(ValueError):
        model.set_params(**{name: "nonsense"}).fit(X, targets["multiclass"])
    assert_array_equal(model.set_params(**{name: good}).predict_proba(X), before)


def test_precision_follows_the_input_and_the_size_of_the_job():
    X = np.random.default_rng(0).normal(size=(4000, 10))

    def stored(X, **options):
        model = MLPRegressor(max_iter=1, **options).fit(X, X[:, 0])
        assert model.predict(X).dtype == model.coefs_[0].dtype
        return model.coefs_[0].dtype

    assert stored(X[:100]) == stored(X, solver="lbfgs") == stored(X, precision="float64") == np.float64
    assert stored(X) == stored(X[:100].astype("f")) == stored(X.astype("f"), solver="lbfgs") == np.float32


def test_a_large_fit_draws_from_the_same_distribution():
    X = np.zeros((400, 300), np.float32)
    model = MLPRegressor(max_iter=1, learning_rate_init=1e-12, random_state=0).fit(X, X[:, 0])
    quartiles = np.quantile(model.coefs_[0] / (6 / 400) ** 0.5, [0, 0.25, 0.5, 0.75, 1])
    assert_allclose(quartiles, [-1, -0.5, 0, 0.5, 1], atol=0.02)


def test_sparse_input_stays_sparse():
    X = sparse.random_array((2000, 20_000), density=0.001, format="csc", rng=0)
    model = MLPClassifier(8, max_iter=1, early_stopping=True).fit(X, np.arange(2000) % 2)
    tracemalloc.start()
    model.fit(X, np.arange(2000) % 2).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16e6  # One dense batch alone is 16 MB.
    assert_same_weights(*(model.fit(X[:100], np.arange(100) % 2) for model in both("binary", max_iter=2)))


EDITS = {
    "in place": lambda m: m.coefs_[1].__imul__(2),
    "an item": lambda m: m.intercepts_.__setitem__(0, np.ones(7)),
    "the list": lambda m: setattr(m, "coefs_", [w * 3 for w in m.coefs_]),
    "activation": lambda m: m.set_params(activation="tanh"),
    "logits": lambda m: setattr(m, "out_activation_", "identity"),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("passage", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_edits_take_effect(X, targets, edit, passage):
    ours, theirs = (passage(model.fit(X, targets["multiclass"])) for model in both("multiclass"))
    for change in (EDITS[edit], EDITS["in place"]):
        change(ours), change(theirs)
        before = dict(vars(ours))
        assert_allclose(ours.predict_proba(X), theirs.predict_proba(X))
        assert vars(ours).keys() == before.keys() and all(vars(ours)[name] is before[name] for name in before)
        assert_allclose(passage(ours).predict_proba(X), theirs.predict_proba(X))


def test_training_goes_on_from_replaced_weights(X, targets):
    ours, theirs = (model.partial_fit(X, targets["number"]) for model in both("number", shuffle=False))
    for model in (ours, theirs):
        model.coefs_ = [weights / 2 for weights in model.coefs_]
        model.partial_fit(X, targets["number"])
    assert_same_weights(ours, theirs)


def test_weights_put_aside_survive_their_replacement(X, targets):
    model = MLPRegressor(max_iter=1).fit(X, targets["number"])
    before, aside = model.predict(X), model.coefs_[0]
    model.coefs_[0] = np.zeros_like(aside)
    assert np.ptp(model.predict(X)) == 0
    model.coefs_[0] = aside[:, :-1]
    with pytest.raises(FlashMLPError, match=r"coefs_\[0\] has shape"):
        model.predict(X)
    model.coefs_[0] = aside
    assert_array_equal(model.predict(X), before)


def test_a_model_set_by_hand_predicts():
    model = MLPRegressor()
    model.coefs_, model.intercepts_ = [np.ones((2, 2)), np.array([[1], [-2]])], [np.array([0, -1]), np.zeros(1)]
    model.n_layers_, model.out_activation_ = 3, "identity"
    assert_array_equal(model.predict([[0, 0], [0, 1], [1, 0], [1, 1]]), [0, 1, 1, 0])


@pytest.mark.parametrize("kind", KINDS)
def test_from_sklearn(X, targets, kind):
    ours, theirs = both(kind, activation="tanh")
    ours = ours.from_sklearn(theirs.fit(X, targets[kind]))
    expected = theirs.predict(X)
    assert_allclose(ours.predict(X), expected)
    assert (ours.partial_fit(X, targets[kind]).t_, len(ours.loss_curve_)) == (360, 6)
    assert_array_equal(theirs.predict(X), expected)
    assert len(theirs.loss_curve_) == 5
    with pytest.raises(FlashMLPError, match="needs a fitted"):
        (MLPClassifier if "number" in kind else MLPRegressor).from_sklearn(theirs)


def test_the_training_data_is_let_go(targets):
    X = np.ones((60, 3))
    watch, model = weakref.ref(X), MLPRegressor(max_iter=2).fit(X, targets["number"])
    del X
    gc.collect()
    assert watch() is None and model.n_iter_ == 2


def test_inside_scikit_learns_tools(X, targets):
    quick = {"hidden_layer_sizes": 8, "learning_rate_init": 0.05, "max_iter": 40, "random_state": 0}
    y, pipeline = targets["binary"], make_pipeline(StandardScaler(), MLPClassifier(**quick))
    search = GridSearchCV(pipeline, {"mlpclassifier__alpha": [1e-4, 1e4]}, cv=2, n_jobs=2).fit(X, y)
    assert search.best_params_ == {"mlpclassifier__alpha": 1e-4}
    assert permutation_importance(search, X, y, random_state=0).importances_mean.argmax() == 0
    assert CalibratedClassifierCV(MLPClassifier(**quick), cv=2).fit(X, y).score(X, y) > 0.9
    assert BaggingRegressor(MLPRegressor(**quick), 3, random_state=0).fit(X, X[:, 0]).score(X, X[:, 0]) > 0.9


def test_candidates_of_a_search_share_their_kernels(X, targets):
    MLPClassifier(max_iter=1).fit(X, targets["binary"]).predict(X)
    made = compiler.build_kernel.cache_info().misses
    grid = {"alpha": [0.1, 1], "learning_rate_init": [0.1, 0.01], "beta_1": [0.5, 0.8]}
    search = GridSearchCV(MLPClassifier(max_iter=1), grid, cv=2, refit=False)  # A refit has another batch size.
    search.fit(np.tile(X, (2, 1)), np.tile(targets["binary"], 2))
    assert compiler.build_kernel.cache_info().misses == made
