import json

import numpy as np
import pytest

from flashmlp.errors import FlashMLPError, TableError
from flashmlp.inference.model_file.tables import decode_task, encode_task
from flashmlp.tables import NO_LABEL, UNSEEN_LABEL, infer_target, read_table, read_weights


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        ("yes no yes", ("no", "yes")),
        ("007 7 010", ("007", "7", "010")),
        ("NA None EU", ("EU", "NA", "None")),
        ("10 9 NA 9 -1", (-1, 9, 10)),
        ("1 0 ", (0, 1)),
        ("TRUE FALSE TRUE", ("FALSE", "TRUE")),
    ],
)
@pytest.mark.parametrize("verbatim", [[], ["y"]])
def test_labels_in_a_file_keep_their_spelling(write_file, cells, classes, verbatim):
    path = write_file("x,y\n" + "".join(f"1,{cell}\n" for cell in cells.split(" ")))
    table = read_table(path, verbatim=verbatim)
    inferred = infer_target(table, ["Y"], "classify")
    assert repr(inferred.classes) == repr(classes)
    assert repr(decode_task(json.loads(json.dumps(encode_task(inferred))))) == repr(inferred)


@pytest.mark.parametrize("y", [[True, False], [3, 1], [2.0, 1.0], ["10", "9"], ["b", "a"], [1, "0"]])
def test_labels_in_memory_keep_their_type(y):
    table = read_table(y)
    inferred = infer_target(table, task="classify")
    assert inferred.encode(table).tolist() == [1, 0]
    assert repr(inferred.decision.labels[[1, 0]].tolist()) == repr(y)


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (list(range(10)) * 5, "classify"),
        ([-1, 1, 1], "classify"),
        ([1.5, 2.5, 1.5], "regress"),
        ([3, 4, 5, 6, 7, 8] * 5, "regress"),
        ([1, 2, 3, 4], "regress"),
        ([[0, 1], [1, 1]], "multilabel"),
        ([[0, 1], [1, 2]], "regress"),
    ],
)
def test_the_task_is_inferred_from_the_values(y, task):
    assert infer_target(read_table(y)).name == task


def test_another_table_encodes_consistently():
    inferred = infer_target(read_table({"y": [0, 1]}))
    encoded = inferred.encode(read_table({"x": [0] * 4, "Y": ["1.0", "2", "", "NA"]}))
    assert encoded.tolist() == [1, UNSEEN_LABEL, NO_LABEL, NO_LABEL]
    assert inferred.has_target(encoded).tolist() == [True, True, False, False]
    table = read_table({"a": ["1,5", "NA", "2"], "b": [1, 2, 3]})
    np.testing.assert_array_equal(infer_target(table).encode(table), [[1.5, 1], [np.nan, 2], [2, 3]])


@pytest.mark.parametrize(
    ("y", "task", "message"),
    [
        ([f"id{n}" for n in range(10_001)], None, r"limit is 10,000.*identifier"),
        ([f"id{n}" for n in range(60)], None, "identifier"),
        (["1.5", "2.5", "oops", "4"], None, "'oops' in row 3"),
        ([1.5, np.inf], "regress", "finite"),
        ([None, None], None, "No row"),
        ([[0, 1], [2, 1]], "classify", "0 or 1"),
    ],
    ids=range(6),
)
def test_an_invalid_target_is_rejected(y, task, message):
    with pytest.raises(FlashMLPError, match=message):
        infer_target(read_table(y), task=task)


def test_a_corrupt_task_is_rejected():
    with pytest.raises(FlashMLPError, match="damaged"):
        decode_task({"decimal": None, "names": ["y"], "task": "classify", "classes": [[1], 2]})


@pytest.mark.parametrize(
    ("text", "prices"),
    [
        ("area;price\n61,5;1.250\n70,2;2.400\n", [1250, 2400]),
        ("area;price\n61,5;1,250\n70,2;2,400\n", [1.25, 2.4]),
        ('area,price\n"61,5","1,250"\n"70,2","2,400"\n', [1.25, 2.4]),
        ("area;price\n61.5;1,250\n70.2;2,400\n", [1250, 2400]),
    ],
)
def test_a_selected_target_keeps_the_decimal_separator_of_its_table(tmp_path, text, prices):
    (tmp_path / "t.csv").write_text(text)
    targets = read_table(tmp_path / "t.csv").select(["price"])
    assert infer_target(targets, task="regress").encode(targets)[:, 0].tolist() == prices
    assert read_weights(targets).tolist() == prices


def test_a_comma_groups_thousands_after_a_dollar_sign_and_is_ambiguous_after_a_euro_sign():
    dollars = read_table({"price": ["$406,694", "$950", "($1,200)"]})
    assert infer_target(dollars, task="regress").encode(dollars)[:, 0].tolist() == [406_694, 950, -1200]
    with pytest.raises(TableError, match=r"ReadOptions\(decimal='comma'\)") as raised:
        infer_target(read_table({"price": ["€1,799", "€1,849"]}), task="regress")
    assert "--decimal comma" in raised.value.format_for_command_line()
