import pytest

from flashmlp.errors import TableError
from flashmlp.tables import read_table, read_weights


def test_weights_are_parsed_and_validated():
    assert read_weights(read_table({"w": ["0,5", "2"]}), "w").tolist() == [0.5, 2]
    with pytest.raises(TableError, match="row 2"):
        read_weights(read_table([1, -1]))
