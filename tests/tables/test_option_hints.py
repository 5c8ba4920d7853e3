import pickle

import pytest

from flashmlp.errors import TableError
from flashmlp.tables import ReadOptions, infer_target, read_table


@pytest.mark.parametrize(
    ("call", "python_text", "command_line_text"),
    [
        (lambda: ReadOptions(decimal="dot"), "decimal must be point or comma", "--decimal must be point or comma"),
        (lambda: ReadOptions(encoding="{0}"), "encoding '{0}' is unknown", "--encoding '{0}' is unknown"),
        (
            lambda: infer_target(read_table([f"id{n}" for n in range(60)])),
            "use TabularRegressor.",
            "use --task regress.",
        ),
        (lambda: infer_target(read_table([f"id{n}" for n in range(10_001)])), "TabularRegressor", "--task regress"),
    ],
)
def test_an_option_has_the_spelling_of_the_interface(call, python_text, command_line_text):
    with pytest.raises(TableError) as raised:
        call()
    for error in raised.value, pickle.loads(pickle.dumps(raised.value)):  # Dask pickles a worker's errors.
        assert python_text in str(error) and "--" not in str(error)
        assert command_line_text in error.format_for_command_line()
