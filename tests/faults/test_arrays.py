"""An array of any memory layout gives the results of a contiguous copy, and is not modified."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

from flashmlp import MLPRegressor, Network, TabularRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
MODELS = {
    "Network": lambda: Network([5], epochs=2, random_state=0, precision="float64"),
    "MLP": lambda: MLPRegressor(hidden_layer_sizes=(5,), max_iter=2, random_state=0, precision="float64"),
    "tabular": lambda: TabularRegressor(preset="fast", hidden=(5,), epochs=1, random_state=0),
}
X = np.random.default_rng(0).normal(size=(60, 3))


def copy_unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def copy_to_structured_field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "read-only": np.copy,
    "column-major": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "broadcast": lambda array: np.broadcast_to(array[..., :1], array.shape),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "unaligned": copy_unaligned,
    "structured field": copy_to_structured_field,
    "float16": lambda array: array.astype(np.float16),
    "longdouble": lambda array: array.astype(np.longdouble),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_any_layout_equals_a_contiguous_copy(name, layout):
    arrays = [LAYOUTS[layout](array) for array in (X, X[:, 0] * X[:, 1], X[:, 2] ** 2)]
    contiguous_arrays = [np.array(array, float, order="C") for array in arrays]
    for array in arrays:
        array.flags.writeable = False
    model, reference = (
        MODELS[name]().fit(x, y, sample_weight=sample_weight) for x, y, sample_weight in (arrays, contiguous_arrays)
    )
    for row_count in 1, 5, 60:
        np.testing.assert_allclose(
            model.predict(arrays[0][:row_count]), reference.predict(contiguous_arrays[0][:row_count]), rtol=1e-12
        )
    assert all(map(np.array_equal, arrays, contiguous_arrays, strict=False))


@pytest.mark.parametrize("shape", [(0, 3), (60, 0), (0, 0)])
@pytest.mark.parametrize("name", MODELS)
def test_empty_array_is_rejected_and_the_model_is_unchanged(name, shape):
    model = MODELS[name]().fit(X, X[:, 0])
    expected = model.predict(X)
    expect_error = partial(pytest.raises, ValueError, match=r"0 (sample|feature)|no (rows|columns)|has 0")
    with expect_error():
        model.fit(np.zeros(shape), np.zeros(shape[0]))
    with nullcontext() if name == "tabular" and shape == (0, 3) else expect_error():
        assert model.predict(np.zeros(shape)).shape == (0,)
    np.testing.assert_array_equal(model.predict(X), expected)
