"""Exceeding a limit raises an error that names it, before any allocation. timing.py times the same cases."""

import contextlib
import struct
import sys
import zipfile
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from faults.processes import limit_address_space, run_in_subprocess

from flashmlp import (
    Add,
    Concat,
    Dense,
    Embedding,
    FlashMLPError,
    MLPClassifier,
    MLPRegressor,
    Network,
    Periodic,
    TabularClassifier,
    TabularRegressor,
    load,
    output,
    unit,
)

ROW_COUNT, BILLION = 200_000, 10**9
X = np.linspace(0, 1, 2 * ROW_COUNT).reshape(ROW_COUNT, 2)
SMALL_DATASET, IDENTIFIERS = (X[:50], X[:50, 0]), np.arange(ROW_COUNT)
WIDE_CSV = b"".join(b"c%d," % column for column in range(ROW_COUNT)) + b"y\n" + b"1," * ROW_COUNT + b"1\n"


def compose_repeatedly(function, depth):
    return lambda z: reduce(lambda inner, _: function(inner), range(depth), z)


def create_doubling_layers(count):
    return [Concat(name=f"c{index}", inputs=[f"c{index - 1}" if index else "input"] * 2) for index in range(count)]


def write_file(name, content):
    Path(name).write_bytes(content)
    return name


def write_workbook(sheet, claimed_size=None):
    with zipfile.ZipFile("book.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/worksheets/sheet1.xml", sheet)
        book.filelist[0].file_size = claimed_size or len(sheet)
    return "book.xlsx"


def fit_table(source):
    return TabularRegressor().fit(source, "y")


LIMIT_CASES = {
    "columns of a file": (lambda: fit_table(write_file("t.csv", WIDE_CSV)), "columns.* 20,000"),
    "columns of an array": (lambda: TabularRegressor().fit(X.T, [0, 1]), "columns.* 20,000"),
    "classes of a table": (lambda: TabularClassifier().fit(X, IDENTIFIERS.astype(str)), "classes.* 10,000"),
    "classes of an MLP": (lambda: MLPClassifier().fit(X, IDENTIFIERS), "classes.* 10,000"),
    "classes of a Network": (lambda: Network(loss="softmax").fit(X, IDENTIFIERS), "classes.* 10,000"),
    "units of a Network": (lambda: Network([BILLION]).fit(*SMALL_DATASET), "units.* 5,000,000"),
    "units of an MLP": (lambda: MLPRegressor(hidden_layer_sizes=(BILLION,)).fit(*SMALL_DATASET), "units.* 5,000,000"),
    "units of a table": (lambda: TabularRegressor(hidden=(BILLION,)).fit(*SMALL_DATASET), "units.* 5,000,000"),
    "units of a periodic embedding": (lambda: Network([Periodic(BILLION)]).fit(*SMALL_DATASET), "units.* 5,000,000"),
    "units of repeated concatenation": (
        lambda: Network(create_doubling_layers(60)).fit(*SMALL_DATASET),
        "units.* 5,000,000",
    ),
    "units of a mixture": (
        lambda: Network([], output("mixture", components=BILLION)).fit(*SMALL_DATASET),
        "units.* 5,000,000",
    ),
    "parameters": (lambda: Network([10**5] * 2).fit(*SMALL_DATASET), "parameters.* 500,000,000"),
    "parameters of a table": (
        lambda: TabularRegressor(hidden=(10**5,) * 2).fit(*SMALL_DATASET),
        "parameters.* 500,000,000",
    ),
    "parameters of an embedding": (
        lambda: Network([Embedding([10**6] * 2, 10**4)]).fit(*SMALL_DATASET),
        "parameters.* 500,000,000",
    ),
    "layers": (lambda: Network([2] * 10_000).fit(*SMALL_DATASET), "layers.* 2,000"),
    "layers of an MLP": (lambda: MLPRegressor(hidden_layer_sizes=(2,) * 10_000).fit(*SMALL_DATASET), "layers.* 2,000"),
    "layers of a table": (lambda: TabularRegressor(hidden=(2,) * 10_000).fit(*SMALL_DATASET), "layers.* 2,000"),
    "formula depth": (lambda: unit(compose_repeatedly(lambda z: z * z + 1, 5_000)), "operations.* 2,000"),
    "functions": (lambda: unit(compose_repeatedly(np.sin, 51)), "functions.* 50"),
    "pieces": (lambda: unit("maxout", pieces=BILLION), "pieces.* 2,000"),
    "terms of a sum": (lambda: Network([Add(inputs=["input"] * 100_000)]).fit(*SMALL_DATASET), "operations.* 4,000"),
    "formulas": (
        lambda: Network([Dense(2, lambda z, shift=shift: z + shift) for shift in range(101)]).fit(*SMALL_DATASET),
        "formulas.* 100",
    ),
    "workbook's size": (lambda: fit_table(write_workbook(b"<a/>", 4 * BILLION)), "unpacked.* 1,000,000,000"),
    "workbook's distant cell": (lambda: fit_table(write_workbook(b'<c r="XFD1048576"/>')), "cells.* 50,000,000"),
    "workbook with a false size": (lambda: fit_table(write_workbook(b" " * 10**7, 100)), "Can't read book.xlsx"),
    "model with a false size": (lambda: load(write_file("m", struct.pack("<Q", 2**40) + b"{}")), "damaged"),
    "Parquet with a false size": (
        lambda: fit_table(write_file("t.parquet", b"PAR1" * 9 + b"\xff\xff\xff\x7fPAR1")),
        "t.parquet",
    ),
}


def capture_limit_error(name, directory):
    limit_address_space(500_000_000)
    with contextlib.chdir(directory), pytest.raises(FlashMLPError) as error_info:
        LIMIT_CASES[name][0]()
    return error_info.value


@pytest.mark.parametrize("name", LIMIT_CASES)
def test_error_names_the_limit(name, tmp_path):
    with pytest.raises(FlashMLPError, match=LIMIT_CASES[name][1]):
        # The subprocess only confines the memory limit.
        raise (
            run_in_subprocess(capture_limit_error, name, tmp_path)
            if sys.platform == "linux"
            else capture_limit_error(name, tmp_path)
        )
