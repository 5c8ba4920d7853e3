"""The backward pass on tapes that no built-in layer records."""

import pytest

from flashmlp.ir.plan import Buffer
from flashmlp.ir.tape import Tape, read_buffer
from flashmlp.planning.backward import BackwardPass

WIDTH = 3
X = Buffer("x", None, WIDTH)


def record_matmul(tape, x, parameter):
    return tape.assign_buffer(*tape.record_matmul(x, parameter))


def record_scaling(tape, x, parameter):
    return tape.assign_buffer(read_buffer(x) * read_buffer(parameter))


def record_lookup(tape, x, parameter):
    return tape.repeat_columns(x, parameter.width, parameter)


def run_backward_pass(record, row_count, is_sparse, parameter_names):
    """Apply `record` to X once for each of `parameter_names`, and differentiate the sum of the results."""
    tape = Tape(sparse_input=X if is_sparse else None, scope="layer")
    parameters = {name: tape.create_parameter(name, WIDTH, "weight", row_count) for name in set(parameter_names)}
    total = sum(read_buffer(record(tape, X, parameters[name])) for name in parameter_names)
    backward = BackwardPass(tape, set(parameters.values()))
    backward.backpropagate([(total, 1)])
    return backward.parameter_gradients


parametrize_by_use = pytest.mark.parametrize(
    ("record", "row_count", "is_sparse"),
    [
        (record_matmul, WIDTH, False),
        (record_matmul, WIDTH, True),
        (record_scaling, 1, False),
        (record_lookup, 5, False),
    ],
    ids=["matmul", "sparse matmul", "elementwise", "embedding lookup"],
)


@parametrize_by_use
def test_parameter_used_twice_is_rejected(record, row_count, is_sparse):
    with pytest.raises(NotImplementedError, match=r"'layer\.tied' is used more than once"):
        run_backward_pass(record, row_count, is_sparse, ["tied", "tied"])


@parametrize_by_use
def test_distinct_parameters_each_get_a_gradient(record, row_count, is_sparse):
    gradients = run_backward_pass(record, row_count, is_sparse, ["first", "second"])
    assert {parameter.name for parameter in gradients} == {"layer.first", "layer.second"}
