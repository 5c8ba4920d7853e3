import csv
import gzip
import io
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashmlp.tables import read_table, write_table


def test_formulas_stay_text_and_numbers_stay_numbers(capsysbinary):
    formulas, literals = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", " =1"], ["-1", "-1.5e-3", "+44", "007", "-"]
    write_table([{"=name": formulas, "b": literals, "c": np.float32([-0.1, np.nan, 1, 2, 3])}], "-")
    header, *rows = csv.reader(io.StringIO(capsysbinary.readouterr().out.decode()))
    assert header == ["'=name", "b", "c"]
    assert list(zip(*rows, strict=True)) == [
        tuple(f"'{cell}" for cell in formulas),
        tuple(literals),
        ("-0.1", "", "1.0", "2.0", "3.0"),
    ]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.text('a北", ;\n', max_size=5), min_size=1, max_size=5))
def test_text_round_trips(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("out") / "t.csv.gz"
    write_table([{"a": cells}, {"a": cells}], path)
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["a", *cells, *cells]


def test_parquet_preserves_types_and_special_characters(tmp_path):
    pq = pytest.importorskip("pyarrow.parquet")
    name = "it's [1].parquet" if os.name == "nt" else "it's [1]*.parquet"
    path, day = tmp_path / name, np.array(["2024-01-02T03"], "datetime64[s]")
    first_batch = {'a"b': ["=1\r\n"], "n": [1], "x": [1], "ok": [True], "late": [None], "day": day}
    write_table([first_batch, {'a"b': [None], "n": [2], "x": [0.1], "ok": [False], "late": ["007"], "day": day}], path)
    with path.open("rb") as file:
        assert pq.read_table(file).to_pydict() == {
            'a"b': ["=1\r\n", None],
            "n": [1, 2],
            "x": [1.0, 0.1],
            "ok": [True, False],
            "late": [None, "007"],
            "day": day.tolist() * 2,
        }


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_failure_leaves_the_existing_file_intact(write_file, name):
    def generate_batches():
        yield {"a": [1]}
        raise OSError("No space left on device")

    path = write_file("earlier", name)
    with pytest.raises(OSError, match="No space"):
        write_table(generate_batches(), path)
    assert [file.read_text(encoding="utf-8") for file in path.parent.iterdir()] == ["earlier"]


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_the_replacement_of_a_private_file_is_never_world_readable(tmp_path, name):
    path, modes = tmp_path / name, []
    path.touch(0o640)

    def generate_batches():
        modes.extend(file.stat().st_mode & 0o777 for file in tmp_path.glob(".*"))
        yield {"a": [1]}

    write_table(generate_batches(), path)
    assert (modes, path.stat().st_mode & 0o777, len(read_table(path))) == ([0o600], 0o640, 1)
