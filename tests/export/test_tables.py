"""Table models: encoding, ensemble, calibration and labels inside the export."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest
from engines import create_random_parameters
from exported import SANITIZER_FLAGS, STRICT_FLAGS, assert_close, run_c, run_exported, run_program
from hypothesis import given, settings
from hypothesis import strategies as st

from flashmlp import FlashMLPError
from flashmlp.export import c_syntax, export_model
from flashmlp.inference.fitted_ensemble import Ensemble
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.tabular_model import TabularModel
from flashmlp.model.architecture import Architecture
from flashmlp.model.layers import Columns, Concat, Dense, Embedding, Periodic, SmoothClip
from flashmlp.tables import infer_schema, read_table
from flashmlp.tables.tasks import Classification, MultilabelClassification, Regression

SPECIAL_STRINGS = [
    "*/ int", "/* x", "what??/", "??=", 'say "hi"', "back\\", "two\nlines", "it's", "%s %n", "$real", "{0}", "int",
    "class", "NAN", "errno", "température", "城市", "a.b", "a+b", "1st", "prediction", "prediction_", "t0", "x",
    "\N{RIGHT-TO-LEFT OVERRIDE}x", "😀", "long" * 1100,
]  # fmt: skip


def create_columns(row_count, seed, has_unseen=False):
    """`has_unseen` adds values that the training columns lack."""
    rng = np.random.default_rng(seed)

    def sample_cells(seen, unseen):
        cells = np.array(seen + unseen * has_unseen, object)
        return cells[rng.integers(len(cells), size=row_count)].tolist()

    return {
        "year": np.where(rng.random(row_count) < 0.1, np.nan, 2e9 + rng.normal(size=row_count)),
        "size": np.array(sample_cells([*rng.normal(size=30)], [np.nan, np.inf, -1e300]), float),
        "town": sample_cells(
            ["Bern", "Zürich", "Be", "St Gallen", None], ["Sion", "B", "Berne", " Bern", "BERN ", "", "zürich"]
        ),
        "grade": sample_cells(["a", "A", "NA", "007", "7"], [None, "", "7.0", "b"]),
        "code": np.array(sample_cells([3, -1, 0.1, 123456789012], [np.nan, 4, 123456789013]), float),
        "flag": np.array(sample_cells([True, False], [])),
        "when": np.array(sample_cells([*rng.integers(-(10**9), 2 * 10**9, 40), "NaT"], [0]), "datetime64[s]"),
    }


def create_model(training_columns, task, losses, categorical=()):
    schema, members = infer_schema(read_table(training_columns), categorical), []
    output_count = task.output_count
    for seed, loss in enumerate(losses):
        numeric_count, feature_count, layers = schema.numeric_feature_count, len(schema.features), []
        if numeric_count:
            layers += [Columns(0, numeric_count), SmoothClip(name="clipped"), Periodic(2, name="periodic")]
        if schema.level_counts:
            layers += [
                Columns(numeric_count, feature_count, inputs="input"),
                Embedding(schema.level_counts, 3, name="codes"),
            ]
        layers += [Concat(inputs=[layer.name for layer in layers if layer.name]), Dense(9 + seed % 2, "silu")]
        architecture = Architecture.build(feature_count, layers, loss, output_count)
        members.append(FittedNetwork(architecture, create_random_parameters(architecture, np.float32, seed)))
    factors, offset = np.full((len(members), output_count), 1 / len(members)), np.zeros(output_count)
    if not task.predicts_probabilities:
        factors, offset = np.random.default_rng(0).normal(size=factors.shape) * 1e3, offset + 50
    return TabularModel(schema, task, Ensemble(tuple(members), factors, offset, 0.6, 0.02), None, None)


def check_export(model, data, path, runner=run_exported):
    sizes = export_model(model, path)
    assert sizes == {file: file.stat().st_size for file in sizes} and path in sizes
    inputs = {column.name: data[column.name] for column in model.schema.inputs if column.kind != "ignored"}
    for name, cells in inputs.items():
        if np.asarray(cells).dtype.kind == "M":
            inputs[name] = (cells - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    outputs, expected = runner(path, inputs), model.predict(read_table(data))
    assert_close(outputs.get("probabilities", outputs["prediction"]), expected)
    if model.task.predicts_probabilities:
        decisions = model.task.decision.apply(outputs["probabilities"])
        assert outputs["prediction"].reshape(decisions.shape).tolist() == decisions.tolist()


@pytest.mark.parametrize(
    ("task", "losses"),
    [
        (Regression(("price", "rent")), ["squared_error", "huber", "squared_error", "gaussian"]),
        (Classification(("y",), ("007", "no", "sí")), ["softmax"] * 3),
        (Classification(("y",), (False, True)), ["sigmoid"] * 2),
        (Classification(("y",), (-3, 10**12)), ["sigmoid"]),
        (Classification(("y",), (0.5, 1, 2.5)), ["softmax"]),
        (Classification(("y",), ("only",)), ["sigmoid"]),
        (MultilabelClassification(("a", "b", "c")), ["sigmoid", "sigmoid_squared_error"]),
    ],
)
def test_raw_rows_with_missing_and_unseen_values(path, task, losses):
    model = create_model(create_columns(200, 0) | {"constant": np.ones(200)}, task, losses, ["code"])
    assert {feature.role for feature in model.schema.features} == {"value", "sin", "cos", "gap", "category"}
    assert any(lookup.missing_code for lookup in model.schema.encoder.lookup_block.lookups)
    check_export(model, create_columns(1000, 1, has_unseen=True), path)


@pytest.mark.parametrize("name", ["size", "town"])
def test_a_single_column(path, name):
    model = create_model({name: create_columns(200, 0)[name]}, Regression(("y",)), ["squared_error"])
    check_export(model, create_columns(100, 1, has_unseen=True), path)


def test_calibration_of_saturated_probabilities(path):
    model = create_model(create_columns(200, 0), Classification(("y",), ("no", "yes")), ["sigmoid"])
    model.ensemble.members[0].parameters["output.weight"][...] *= 20
    model.ensemble.members[0].parameters["output.bias"][...] = 0
    assert model.ensemble.compute_blend(model.schema.encode(read_table(create_columns(1000, 1)))).min() < 1e-5
    check_export(
        replace(model, ensemble=replace(model.ensemble, inverse_temperature=0.4)), create_columns(1000, 1), path
    )


def create_model_with_special_strings():
    rng = np.random.default_rng(0)
    data = {
        name: rng.choice(SPECIAL_STRINGS, 200).tolist() if index % 9 == 0 else rng.random(200)
        for index, name in enumerate(SPECIAL_STRINGS)
    }
    data = dict(zip(read_table(data).names, data.values(), strict=True))
    return create_model(data, Classification((SPECIAL_STRINGS[0],), tuple(SPECIAL_STRINGS)), ["softmax"]), data


def test_special_characters_in_names_levels_and_labels(path):
    stem = "9 '=模型" if os.name == "nt" else '9 "*??=\n模型'  # Windows forbids the other characters in a file name.
    check_export(*create_model_with_special_strings(), path.with_stem(stem))


@pytest.mark.parametrize("flags", [["-O1", *SANITIZER_FLAGS], ["-O2", "-ffast-math"]])
def test_c_with_other_flags(tmp_path, flags):
    model = create_model(create_columns(200, 0), Classification(("y",), ("a", "b", "c")), ["softmax"] * 2, ["code"])
    check_export(
        model,
        create_columns(300, 1, has_unseen=True),
        tmp_path / "model.c",
        lambda path, data: run_c(path, data, flags),
    )


def test_two_models_link_into_a_cpp_program(tmp_path):
    for name, label in ("left", "a"), ("右", "b"):
        model = create_model(create_columns(50, 0), Classification(("y",), (label,)), ["sigmoid"])
        export_model(model, tmp_path / f"{name}.c")
    for suffix in ".c", ".h":  # MinGW can't open a name outside the ANSI code page.
        (tmp_path / f"右{suffix}").rename(tmp_path / f"right{suffix}")
    (tmp_path / "main.cpp").write_text(
        """#include <cstdio>
        #include "left.h"
        #include "right.h"
        int main() {
            left_row first_row = {}; left_answer first; u53f3_row second_row = {}; u53f3_answer second;
            if (left_predict(&first_row, &first) || u53f3_predict(&second_row, &second)) return 1;
            std::printf("%s%s%s", first.prediction, second.prediction, left_labels[0]);
        }""",
        encoding="utf-8",
    )
    run_program("cc", *STRICT_FLAGS, "-c", "left.c", "right.c", cwd=tmp_path)
    run_program("c++", *STRICT_FLAGS[1:], "main.cpp", "left.o", "right.o", "-o", "both", cwd=tmp_path)
    assert run_program(str(tmp_path / "both")) == b"aba"


def test_msvc_gets_its_own_spelling_of_restrict(tmp_path):
    export_model(create_model(create_columns(50, 0), Regression(("y",)), ["squared_error"]), tmp_path / "model.c")
    source = re.sub(rb"#include .*", b"", (tmp_path / "model.c").read_bytes())
    for flags, expected in ([], b"restrict"), (["-D_MSC_VER=1940"], b"__restrict"):
        assert set(re.findall(rb"\w*restrict", run_program("cc", "-E", *flags, "-", input=source))) == {expected}


def test_members_of_one_architecture_share_their_code(tmp_path):
    export_model(create_model(create_columns(50, 0), Regression(("y",)), ["squared_error"] * 6), tmp_path / "model.c")
    assert (tmp_path / "model.c").read_text(encoding="utf-8").count("static void network") == 2


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.sampled_from('*/?\\"\n\0a7é城') | st.characters(codec="utf-8")))
def test_any_text_is_escaped_in_c(text):
    literal = c_syntax.format_string(text)
    assert not set(literal[1:-1]) & set('?"\n') and literal.isascii()
    assert literal[1:-1].encode().decode("unicode_escape").encode("latin-1") == text.encode()
    assert not set(c_syntax.format_comment(text)[2:-2]) & set("*?\\\n\0")
    assert f"in_{c_syntax.format_identifier(text)}".isidentifier() and c_syntax.format_identifier(text).isascii()


def test_errors_leave_existing_files_intact(tmp_path):
    model = create_model(create_columns(50, 0), Classification(("y",), ("a", "b")), ["sigmoid"])
    (tmp_path / "mine.h").write_text("int mine;")
    export_model(model, tmp_path / "model.c")
    export_model(model, tmp_path / "model.c")
    contents = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(FlashMLPError, match=r"mine\.h, which is not an export"):
        export_model(model, tmp_path / "mine.c")
    with pytest.raises(FlashMLPError, match=r"\.onnx or \.c"):
        export_model(model, tmp_path / "model.txt")
    with pytest.raises(FlashMLPError, match="NUL"):
        export_model(replace(model, task=Classification(("y",), ("a", "b\0c"))), tmp_path / "model.c")
    with pytest.raises(FlashMLPError, match="ignores every column"):
        export_model(replace(model, schema=infer_schema(read_table({"x": [1, 1]}))), tmp_path / "model.c")
    model.ensemble.members[0].parameters["output.bias"][...] = np.nan
    with pytest.raises(FlashMLPError, match=r"output\.bias"):
        export_model(model, tmp_path / "model.c")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == contents
