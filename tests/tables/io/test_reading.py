import gzip
import io
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from flashmlp.errors import FlashMLPError, TableError
from flashmlp.tables import (
    ReadOptions,
    estimate_row_count,
    infer_schema,
    read_batches,
    read_table,
    sample_table,
    write_table,
)
from flashmlp.tables.io import delimited, parquet, workbook

WILDCARDS = "" if os.name == "nt" else "*?"  # Windows forbids them in a file name.
CLEAN_CSV = "price,town,day\n1234.5,Zürich,2024-01-31\n7.25,北京,2024-02-01\n"
CLEAN_CSV += ",Zürich,2024-03-05\n980,北京,2024-12-25\n"
GERMAN_CSV = "price;town;day\n1.234,5;Zürich;31.01.2024\n7,25;北京;01.02.2024\n"
GERMAN_CSV += "?;Zürich;05.03.2024\n980;北京;25.12.2024\n"
VARIANTS = {
    "german": GERMAN_CSV,
    "thousands": CLEAN_CSV.replace("1234.5", '"1,234.5"'),
    "money": CLEAN_CSV.replace("1234.5", '"$1,234.50"'),
    "bom and crlf": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "title": "Sales\n\n" + CLEAN_CSV,
    "padded title": "Sales,,\n,,\n" + CLEAN_CSV,
    "details": "Exported,today\nBy,me\n\n" + CLEAN_CSV,
    "empty rows": CLEAN_CSV.replace("\n7", "\n\n  \n,,\n7") + ",,\n",
    "spaces": CLEAN_CSV.replace(",", " , "),
    "space before quote": CLEAN_CSV.replace(",北京", ', "北京"'),
    "dashes": CLEAN_CSV.replace("day\n", "day\n-,,---\n"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "separator line": "sep=;\n" + GERMAN_CSV,
    "capitals": CLEAN_CSV.replace("price,town", "PRICE, Town"),
    "error cell": CLEAN_CSV.replace("\n,", "\n#DIV/0!,"),
    "separate accent": CLEAN_CSV.replace("ü", "u\u0308", 1),
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "month names": CLEAN_CSV.replace("2024-01-31", "31 Jan 2024").replace("2024-02-01", '"February 1, 2024"'),
}


def encode_table(table):
    return infer_schema(table).encode(table)


def get_cells_by_name(table):
    return {name: table[name].to_cells().tolist() for name in table.names}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_format_variant_encodes_as_the_clean_file(write_file, variant):
    clean, variant_table = read_table(write_file(CLEAN_CSV)), read_table(write_file(VARIANTS[variant]))
    schema = infer_schema(clean)
    assert [column.kind for column in schema.inputs] == ["number", "category", "date"]
    assert schema.inputs[0].center == 980
    for matrix in encode_table(variant_table), schema.encode(variant_table), infer_schema(variant_table).encode(clean):
        np.testing.assert_array_equal(matrix, schema.encode(clean))


def test_every_format_and_frame_encodes_identically(write_file, tmp_path, monkeypatch):
    pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))
    pytest.importorskip("openpyxl")
    frame = pd.read_csv(write_file(CLEAN_CSV), parse_dates=["day"])
    localized = frame.assign(day=frame.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    localized.set_axis([5, 3, 9, 1]).to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", index=False, startrow=2)
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True, date_format="iso")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN_CSV.encode())))
    sources = [tmp_path / name for name in ("t.parquet", "t.xlsx", "t.jsonl")]
    sources += [
        "-",
        write_file(gzip.compress(CLEAN_CSV.encode()), "t.csv.gz"),
        write_file(CLEAN_CSV, f"a [1]'{WILDCARDS}/t.csv"),
    ]
    sources += [frame, localized, frame.convert_dtypes(), frame.astype({"town": "category"}), frame.to_numpy()]
    sources += [
        pl.from_pandas(localized),
        pl.from_pandas(frame).lazy(),
        pa.table(localized),
        frame.to_dict("records"),
    ]
    sources += [frame.convert_dtypes(dtype_backend="pyarrow"), frame.assign(day=frame.day.dt.date)]
    expected = encode_table(read_table(write_file(CLEAN_CSV)))
    for source in sources:
        np.testing.assert_array_equal(encode_table(read_table(source)), expected, repr(source))


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_another_encoding_must_be_named(write_file, encoding):
    path = write_file(CLEAN_CSV, encoding=encoding)
    with pytest.raises(TableError, match=r"ReadOptions\(encoding=") as raised:
        read_table(path)
    assert "--encoding" in raised.value.format_for_command_line()
    assert get_cells_by_name(read_table(path, ReadOptions(encoding=encoding)))["town"][:2] == ["Zürich", "北京"]


def test_a_missing_header_is_detected(write_file):
    path = write_file("39, State-gov, 1.5\n50, Private, 2.5\n")
    with pytest.raises(TableError, match=r"ReadOptions\(header=False\)") as raised:
        read_table(path)
    assert "--no-header" in raised.value.format_for_command_line()
    assert get_cells_by_name(read_table(path, ReadOptions(header=False)))["1"] == [39, 50]
    assert read_table(path, ReadOptions(header=True)).names == ("39", "State-gov", "1.5")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x\n1\n2\n", {"x": [1, 2]}),
        ("name\nAnn Lee\nBo;b\nCy\n", {"name": ["Ann Lee", "Bo;b", "Cy"]}),
        (",a\n0,5\n1,6\n", {"Unnamed: 0": [0, 1], "a": [5, 6]}),
        ("a,a\n1,2\n", {"a": [1], "a.1": [2]}),
        ("a,b\n", {"a": [], "b": []}),
        ("a,b\n1,2,\n3,4,\n", {"a": [1, 3], "b": [2, 4]}),
        ('a,b\n1,"x\n\n""y"""\n2,5" pipe\n', {"a": [1, 2], "b": ['x\n\n"y"', '5" pipe']}),
        (
            "a,b,c\n007,2020_01,9007199254740993\n",
            {"a": ["007"], "b": ["2020_01"], "c": ["9007199254740993"]},
        ),
        ("a,b\n#1,2\n#2,3\n", {"a": ["#1", "#2"], "b": [2, 3]}),
        ("a\tb\tc\nx\t1,2,3,4\ty\n", {"a": ["x"], "b": ["1,2,3,4"], "c": ["y"]}),
        ("a,b,c\nx\ny\nz,1,2\n", {"a": ["x", "y", "z"]}),
    ],
)
def test_cells_are_read_losslessly(write_file, content, expected):
    assert expected.items() <= get_cells_by_name(read_table(write_file(content))).items()


def test_verbatim_columns_keep_their_spelling(write_file):
    assert get_cells_by_name(read_table(write_file("a,b\n1.50,1.50\n"), verbatim=["A"])) == {"a": ["1.50"], "b": [1.5]}


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "is empty"),
        ("\n", "t.jsonl", "is empty"),
        ("a,b\n1,2\n1,2,3\n4,5\n", "t.csv", "Row 2 .* more than 2 cells"),
        ("a,b\n1,2\n1,2,3,4,5\n4,5\n", "t.csv", "2 c"),
        ('a,b\n1,2\n3,"open\n4,5\n', "t.csv", "quote"),
        ("a,b\nx,1\ny,2\nz,3\nTotal,6\n", "t.csv", "totals"),
        ('{"a": 1}\n[1]\n', "t.jsonl", "Line 2"),
        (gzip.compress(CLEAN_CSV.encode())[:-20], "t.csv.gz", "gzip"),
        (b"PAR1 and no more", "t.parquet", "Parquet"),
        (b"PK\x03\x04 and no more", "t.xlsx", "workbook"),
        (",".join(f"c{n}" for n in range(20_001)), "t.csv", "limit is 20,000"),
    ],
    ids=range(11),
)
def test_an_invalid_file_raises_a_one_line_error(write_file, content, name, message):
    with pytest.raises(FlashMLPError, match=message) as raised:
        read_table(write_file(content, name))
    assert "\n" not in str(raised.value)


def test_only_local_files_are_read(tmp_path):
    with pytest.raises(TableError, match="is a URL"):
        read_table(f"file://{tmp_path}/t.csv")
    with pytest.raises(TableError, match="does not exist"):
        read_table(tmp_path / "t.csv")


def test_an_oversized_workbook_is_rejected(tmp_path, monkeypatch):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active["A1"], book.active["XFD1048576"] = "a", 1
    book.save(tmp_path / "corner.xlsx")
    with pytest.raises(FlashMLPError, match="Too many cells"):
        read_table(tmp_path / "corner.xlsx")
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 2000)
    monkeypatch.setattr(workbook, "MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(FlashMLPError, match="limit is 1,000"):
        read_table(tmp_path / "big.xlsx")


def test_a_sheet_of_notes_is_skipped(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active["A1"] = "Notes"
    for name, value in ("Old", 1), ("New", 2):
        sheet = book.create_sheet(name)
        sheet.append(["a", "b"])
        sheet.append([value, "x"])
    book.save(path := tmp_path / "t.xlsx")
    assert get_cells_by_name(read_table(path))["a"] == [1]
    assert get_cells_by_name(read_table(path, ReadOptions(sheet="new")))["a"] == [2]
    with pytest.raises(TableError, match="'Old', 'New'"):
        read_table(path, ReadOptions(sheet="Newer"))


def test_batches_concatenate_to_the_file(write_file, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTER_COUNT", 500)
    path = write_file("n,note,code\n" + "".join(f'{n},"a\nb{n}",{"7" if n < 190 else "x"}\n' for n in range(200)))
    batches = list(read_batches(path, rows=16))
    assert max(map(len, batches)) == 16
    assert [n for batch in batches for n in get_cells_by_name(batch)["n"]] == list(range(200))
    assert [n for batch in batches for n in batch.row_numbers] == list(range(1, 201))
    table = read_table(path)
    assert get_cells_by_name(table)["note"] == [f"a\nb{n}" for n in range(200)]
    assert table["code"].levels[1] == ["7", "x"]
    assert [len(batch) for batch in read_batches(write_file("a,b\n"))] == [0]


def test_a_directory_of_parquet_files_streams_in_order(tmp_path, monkeypatch):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(parquet, "_BLOCK_CELL_COUNT", 20)
    for part, start in (9, 0), (10, 50):
        (directory := tmp_path / f"[a]'{WILDCARDS}" / f"part={part}").mkdir(parents=True)
        pq.write_table(pa.table({"n": range(start, start + 50)}), directory / "t.parquet", row_group_size=15)
    source = tmp_path / f"[a]'{WILDCARDS}"
    assert get_cells_by_name(read_table(source)) == {"n": list(range(100)), "part": ["9"] * 50 + ["10"] * 50}
    assert estimate_row_count(source) == 100


def test_a_sample_of_a_sorted_file_is_uniform_and_has_every_label(write_file, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTER_COUNT", 20_000)
    path = write_file("n,y\n" + "".join(f"{n},{'rare' if n == 777 else n // 5000}\n" for n in range(10_000)))
    sample, row_count = sample_table(path, rows=400, labels="y")
    assert (len(sample), row_count) == (400, 10_000)
    assert np.histogram(sample["n"].values, 4, (0, 10_000))[0].min() > 70
    assert "rare" in sample["y"].unique_strings
    assert estimate_row_count(path) == pytest.approx(10_000, rel=0.01)


def test_table_operations():
    table = read_table({"Age (years)": [1, 2, 3], "home_town": ["a", "b", "a"]})
    assert get_cells_by_name(table.take([2, 1]).select([" HOME town"])) == {"home_town": ["a", "b"]}
    assert get_cells_by_name(table.drop([0])) == {"home_town": ["a", "b", "a"]}
    with pytest.raises(TableError, match=r"closest is 'Age \(years\)'"):
        table["age"]


def test_no_frame_library_is_needed(write_file, tmp_path):
    write_table([{"a": [1, 2], "b": ["x", None]}], tmp_path / "t.parquet")
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["pandas", "polars", "pyarrow", "sklearn", "scipy"]))
from flashmlp.tables import *
for path in {str(write_file(CLEAN_CSV))!r}, {str(tmp_path / "t.parquet")!r}:
    table = read_table(path)
    write_table([dict(zip(table.names, table.columns))], {str(tmp_path / "out.parquet")!r})
    print(len(infer_schema(table).encode(table)))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout.split() == ["4", "2"], process.stderr


@pytest.mark.parametrize("footer", ["Source: the census", "```"])
def test_a_note_under_the_table_is_not_a_row(write_file, footer):
    with pytest.raises(TableError, match="is a note or a truncated row"):
        read_table(write_file("a,b,c\n" + "x,1,2\n" * 5 + f"{footer}\n"))
