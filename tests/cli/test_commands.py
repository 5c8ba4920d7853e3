import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import flashmlp
from flashmlp.cli import batches
from flashmlp.tables import read_table


def read_homes_column(name):
    return read_table("homes.csv")[name].to_cells()


def write_text_file(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))


def read_homes_csv():
    return Path("homes.csv").read_text(encoding="utf-8")


def test_train_prints_the_columns_and_the_scores(run_cli):
    write_text_file("more.csv", read_homes_csv() + "0300,50,Bern,,no\n0301,?,Bern,180,no\n")
    result = run_cli("train more.csv -t price -o model")
    output = " ".join(result.stdout.split())
    for part in "id ignored: an identifier", "area number; 1 missing", "town category of 3", "regress on 'price'":
        assert part in output
    assert "Rows: 301, and 1 more with no target" in output
    record = flashmlp.load("model").model_.record
    assert f"RMSE {record.scores['rmse']:.4g} {record.guessing['rmse']:.4g}" in output
    assert (record.scores["rmse"] < 20, result.stderr) == (True, "")


def test_train_matches_the_estimator_with_the_same_options(run_cli):
    options = "--activation tanh --dropout 0.2 --quantile 0.8 --seed 3 --jobs 1 --device cpu --hidden 8,4 --epochs 2"
    summary = run_cli(
        f"train - -t price -o model --weight area --group town --json {options}", stdin=read_homes_csv().encode()
    ).json
    estimator = flashmlp.TabularRegressor(
        "fast", activation="tanh", dropout=0.2, quantile=0.8, random_state=3, hidden=(8, 4), epochs=2
    ).fit("homes.csv", "price", sample_weight="area", groups="town")
    np.testing.assert_array_equal(flashmlp.load("model").predict("homes.csv"), estimator.predict("homes.csv"))
    assert (summary["scores"], summary["loss"]) == (
        estimator.model_.record.scores,
        {"name": "quantile", "quantile": 0.8},
    )


def test_columns_can_be_dropped_declared_and_flagged(run_cli):
    write_text_file(
        "leak.csv",
        'code,"a,b",c,copy,y\n'
        + "".join(f"{index % 7},{index},{-index},{index % 3 * 2},{index % 3}\n" for index in range(90)),
    )
    result = run_cli("train leak.csv -t y -o model --drop a,b --drop c --categorical code,copy")
    output = " ".join(result.stdout.split())
    assert "code category of 7 a,b ignored: dropped c ignored: dropped" in output
    assert all(part in output for part in ("3 classes: 0, 1, 2", "--drop copy", "--task regress"))
    assert run_cli("train leak.csv -t y -o model --task regress --time c --json").json["task"] == "regress"


def test_an_untidy_file_gives_the_same_model_as_the_clean_file(run_cli):
    untidy_csv = "房价 2024\r\n\r\n" + read_homes_csv().replace(",", " ; ").replace(".", ",").replace("\n", "\r\n")
    Path("untidy.csv.gz").write_bytes(gzip.compress(untidy_csv.encode("gbk")))
    run_cli("train untidy.csv.gz -t PRICE --drop sold -o model --encoding gbk")
    assert run_cli("predict model untidy.csv.gz --encoding gbk").stdout == run_cli("predict price homes.csv").stdout


def test_a_file_without_a_header_loses_no_row(run_cli):
    write_text_file("bare.csv", "a,yes,x\nb,no,y\nb,no,x\n" * 20)
    write_text_file("new.csv", "a,y\nb,x\n")
    run_cli("train bare.csv -t 2 --no-header -o model --epochs 100")
    assert [row["prediction"] for row in run_cli("predict model new.csv").rows] == ["yes", "no"]
    assert run_cli("evaluate model bare.csv --json").json["rows"] == 60
    assert "by position" in run_cli("evaluate model new.csv", status=1).stderr


def test_predict_keeps_rows_columns_and_labels_as_typed(run_cli, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_CELL_COUNT", 1)
    rows, model = run_cli("predict sold - --keep id,area", stdin=read_homes_csv().encode()).rows, flashmlp.load("sold")
    assert list(rows[0]) == ["id", "area", "prediction", "probability_007", "probability_no"]
    assert [[row["id"], row["area"]] for row in rows] == [
        line.split(",")[:2] for line in read_homes_csv().splitlines()[1:]
    ]
    assert [row["prediction"] for row in rows] == model.predict("homes.csv").tolist()
    assert [float(row["probability_no"]) for row in rows] == pytest.approx(model.predict_proba("homes.csv")[:, 1])
    assert run_cli("predict sold homes.csv --no-probabilities -o out.parquet --json").json["rows"] == 300
    output_table = read_table("out.parquet")
    assert (output_table.names, set(output_table[0].to_cells())) == (("prediction",), {"007", "no"})


def test_several_targets(run_cli):
    run_cli("train homes.csv -t price,area -o model")
    assert list(run_cli("predict model homes.csv").rows[0]) == ["prediction_price", "prediction_area"]
    write_text_file(
        "flags.csv", "x,a,b\n" + "".join(f"{index},{int(index > 20)},{int(index < 40)}\n" for index in range(60))
    )
    assert run_cli("train flags.csv -t a -t b -o model --json").json["task"] == "multilabel"
    assert (
        ",".join(run_cli("predict model flags.csv").rows[0]) == "prediction_a,prediction_b,probability_a,probability_b"
    )
    assert run_cli("evaluate model flags.csv --json").json["guessing"]["accuracy"] == pytest.approx(19 / 60)


def test_predict_counts_unfamiliar_rows(run_cli):
    write_text_file("new.csv", "Town,Area\nBern,80\nZug,80\nBern,900\nZug,80\n")
    result = run_cli("predict price new.csv")
    assert len(result.rows) == 4
    assert result.stderr == "Unfamiliar: 3 of 4 rows, with values unlike any in training in 'town' (2), 'area' (1).\n"
    assert json.loads(run_cli("predict price new.csv --json").stderr)["unfamiliar_columns"] == {"town": 2, "area": 1}


def test_evaluate_agrees_with_scikit_learn(run_cli, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_CELL_COUNT", 1)
    write_text_file("more.csv", read_homes_csv().replace("price", "paid") + "0300,50,Bern,,maybe\n")
    summary = run_cli("evaluate price more.csv --target paid --weight area --json").json
    expected = metrics.r2_score(
        read_homes_column("price"), flashmlp.load("price").predict("homes.csv"), sample_weight=read_homes_column("area")
    )
    assert (summary["scores"]["r2"], summary["rows"], summary["rows_without_target"]) == (
        pytest.approx(expected),
        300,
        1,
    )
    correct_count = (flashmlp.load("sold").predict("homes.csv") == read_homes_column("sold")).sum()
    result = run_cli("evaluate sold more.csv")
    assert f"{correct_count / 301:.2%}" in result.stdout
    assert "1 row of a class that training never saw" in result.stderr


def test_intervals_and_contributions(run_cli):
    rows = run_cli("predict price homes.csv --interval 0.8 --explain").rows
    assert ",".join(rows[0]) == "prediction,low,high,baseline,contribution_area,contribution_town"
    predictions, low, high, *terms = np.array([list(row.values()) for row in rows], float).T
    np.testing.assert_allclose([low, high], flashmlp.load("price").predict_interval("homes.csv", 0.8))
    np.testing.assert_allclose(sum(terms), predictions, rtol=1e-5)
    for row in run_cli("predict sold homes.csv --explain").rows:
        total = sum(float(row[name]) for name in ("baseline", "contribution_area", "contribution_town"))
        assert total == pytest.approx(float(row[f"probability_{row['prediction']}"]), abs=1e-5)


def test_report_writes_html(run_cli):
    run_cli("report sold - -o page.html", stdin=read_homes_csv().encode())
    assert all(part in Path("page.html").read_text(encoding="utf-8") for part in ("<svg", "Guessing", "007"))


def test_export_prints_the_sizes(run_cli):
    flashmlp.MLPClassifier((4,), solver="lbfgs", tol=1).fit(np.eye(3), ["ant", "bee", "cat"]).save("mlp")
    for model, label in ("sold", "007"), ("mlp", "bee"):
        output = run_cli(f"export {model} -o out.c").stdout
        assert all(f"Wrote {name}: {Path(name).stat().st_size:,} bytes" in output for name in ("out.c", "out.h"))
        assert f'"{label}"' in Path("out.c").read_text(encoding="utf-8")
    pytest.importorskip("onnx")
    assert run_cli("export price -o out.onnx --json").json == {"bytes": {"out.onnx": Path("out.onnx").stat().st_size}}


def test_lesson_lists_and_runs_lessons(run_cli):
    assert "xor" in run_cli("lesson").stdout
    assert run_cli("lesson xor").stdout.endswith("Wrote xor.png\n")
    assert Path("xor.png").read_bytes().startswith(b"\x89PNG")


def test_info_describes_any_model(run_cli):
    assert run_cli("info sold --json").json["classes"] == ["007", "no"]
    assert "category of 3" in run_cli("info sold").stdout
    flashmlp.Network([5], epochs=1).fit(np.eye(3), [1, 2, 3]).save("network")
    assert run_cli("info network").stdout.startswith("Network: 1 network with 26 parameters")
    assert "flashmlp.load" in run_cli("predict network homes.csv", status=1).stderr


def test_markup_and_control_characters_are_escaped(run_cli):
    name = "[red]a[/red]\x1b[2J\u202e"
    write_text_file("odd [1].csv", f"{name},y\n" + "1,=2+2\n2,\x1b]0;x\x07\n" * 10)
    output = run_cli("train -t y -o model", "odd [1].csv").stdout + run_cli("predict model homes.csv", status=1).stderr
    assert "[red]a[/red]\\x1b[2J\\u202e" in output
    assert output.replace("\n", "").isprintable()
    assert "'=2+2" in {row["prediction"] for row in run_cli("predict model", "odd [1].csv").rows}


def test_demo_trains_evaluates_and_predicts(run_cli):
    assert run_cli("demo -o demo").stdout.count("guessing") == 2
    assert run_cli("evaluate demo/wines.flashmlp demo/new-wines.csv --json").json["scores"]["accuracy"] > 0.85
    assert "not empty" in run_cli("demo -o demo", status=1).stderr


def test_version(run_cli):
    assert run_cli("--version").stdout == f"flashmlp {flashmlp.__version__}\n"


@pytest.mark.parametrize("command", ["train", "predict", "evaluate", "report"])
def test_commands_that_read_a_table_list_the_read_options(run_cli, command):
    help_text = run_cli(f"{command} --help").stdout
    assert all(flag in help_text for flag in ("--encoding", "--no-header", "--decimal", "--dates", "--sheet"))
    assert "read-flags" not in help_text
