import numpy as np
import pytest

from flashmlp.symbolic import clip, sigmoid, sin, where
from flashmlp.symbolic.array_primitives import NUMPY_PRIMITIVES
from flashmlp.tables.encoder import create_formula
from flashmlp.tables.in_place import InPlaceEvaluator


@pytest.mark.parametrize("row_count", [1, 7])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, c: [x, x * c, sin(x * c) + x],
        lambda x, c: [clip(x * c, -0.5, 0.5), clip(x, c, 1), clip(c, x, 1), clip(x, 0, x * c)],
        lambda x, c: [c, 2, c * c + 1],
        lambda x, c: [(x * x - c) * (x * x)],
        lambda x, c: [where(x > c, x, c) + x, sigmoid(x - c) * x, x > c],
    ],
)
def test_results_equal_those_of_plain_evaluation(function, row_count):
    rng, formula = np.random.default_rng(0), create_formula(function, 1)
    x, constant = rng.normal(size=(3, row_count)), rng.normal(size=(3, 1))
    x[0, 0] = np.nan
    expected = [np.where(np.isnan(x), -7, result) for result in formula.evaluate(NUMPY_PRIMITIVES, [x, constant])]
    original_constant, evaluator = constant.copy(), InPlaceEvaluator(formula, [constant])
    for _ in range(2):
        np.testing.assert_array_equal(evaluator.evaluate(x.copy(), np.isnan(x), -7), expected)
    np.testing.assert_array_equal(constant, original_constant)
