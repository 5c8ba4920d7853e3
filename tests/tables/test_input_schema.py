import datetime as dt
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashmlp.errors import FlashMLPError, TableError
from flashmlp.inference.model_file.tables import decode_schema, encode_schema
from flashmlp.tables import ReadOptions, infer_schema, read_table

FAST_SETTINGS = settings(max_examples=60, deadline=None, derandomize=True)


def fit_schema(categorical=(), **columns):
    return infer_schema(read_table(columns), categorical)


def encode_columns(schema, **columns):
    return schema.encode(read_table(columns))


def parse_cells(cells, schema=None, **options):
    table = read_table({"x": cells}, ReadOptions(**options))
    return (schema or infer_schema(table)).numbers(table, 0).tolist()


def test_encoding_matches_a_reference_matrix():
    schema = fit_schema(town=list("bcabc"), x=[0, 2, 4, 6, 8], ok=[True, False] * 2 + [True], z=[0, 0, 0, 0, 5])
    assert [feature.name for feature in schema.features] == ["x", "z", "ok", "town"]
    assert (schema.numeric_feature_count, schema.level_counts) == (2, (3, 4))
    matrix = encode_columns(
        schema, x=[6, None, np.inf], z=[5, 0, 0], OK=["TRUE", 0, None], town=["c", "q", ""], more=[1] * 3
    )
    assert matrix.tolist() == [[0.5, 2, 2, 3], [0, 0, 1, 0], [1e6, 0, 0, 0]]
    assert matrix.dtype == np.float32
    assert matrix.flags.c_contiguous


def test_scaling_agrees_with_scikit_learn():
    from sklearn.preprocessing import RobustScaler

    x = 1e9 + np.random.default_rng(0).standard_cauchy((5000, 30))
    table = read_table(x)
    np.testing.assert_allclose(infer_schema(table).encode(table), RobustScaler().fit_transform(x), 1e-5, 1e-5)


def test_only_uninformative_columns_are_ignored():
    indices = np.arange(30)
    schema = fit_schema(
        constant=[0.5] * 30,
        empty=[None] * 30,
        code=[f"u{index}" for index in indices],
        userId=indices * 7,
        No=indices + 1,
        x=indices,
        paid=indices,
        store_id=indices % 3,
        partial=[0.5] * 29 + [None],
    )
    assert [column.name for column in schema.inputs if column.kind != "ignored"] == ["x", "paid", "store_id", "partial"]
    assert encode_columns(schema, x=[1], paid=[1], store_id=[1], partial=[None])[0, 3:].tolist() == [0, 1]
    assert encode_columns(fit_schema(constant=[1, 1]), other=[1, 2]).tolist() == [[0], [0]]


def test_categories_match_across_types():
    schema = fit_schema(["x"], x=["1", "2", "2.0", 10])
    for cells in [1, 10, 3], [1.0, 10.0, np.nan], ["1.0", " 10", "x"], np.array([1, 10, 0], "f4"):
        assert encode_columns(schema, x=cells).ravel().tolist() == [1, 3, 0]
    assert encode_columns(fit_schema(x=["007", "7", "010"]), x=["007", 7, 10]).ravel().tolist() == [1, 2, 3]
    assert encode_columns(fit_schema(x=["NA", "EU"]), x=["NA", None, "eu", "AS"]).ravel().tolist() == [2, 2, 1, 0]


def test_a_hundred_thousand_levels():
    names = np.char.add("k", np.arange(100_000).astype(str))
    schema = fit_schema(x=np.concatenate([names, names, ["once"]]))
    assert schema.level_counts == (100_001,)
    assert encode_columns(schema, x=["k99999", "once"]).ravel().tolist() == [100_000, 0]


def test_unnamed_columns_match_by_position(write_file):
    schema = fit_schema(a=[0, 1, 2], b=list("xyx"))
    assert schema.encode(read_table([[2, "y"]])).tolist() == [[1, 2]]
    with pytest.raises(TableError, match=r"takes 2, but .* has 3"):
        schema.encode(read_table([[2, "y", 0]]))
    table = read_table(write_file("u,0,x\nv,1,y\nu,2,x\n"), ReadOptions(header=False))
    schema = infer_schema(table.drop(["1"]))
    assert schema.encode(table)[2].tolist() == schema.encode(read_table([[2, "x"]]))[0].tolist() == [1, 1]


def test_an_invalid_cell_is_reported_with_its_row():
    with pytest.raises(TableError, match=r"'x' .* 'about 3' in row 3.*categorical=\['x'\]") as raised:
        fit_schema(x=["1", "2", "about 3", "4"])
    assert "--categorical 'x'" in raised.value.format_for_command_line()
    with pytest.raises(TableError, match="'many' in row 2"):
        encode_columns(fit_schema(x=[1, 2]), x=["1", "many"])
    ordinal_column = fit_schema(x=["0", "1", "2", "3+"] * 5).inputs[0]
    assert ordinal_column.kind == "category"
    assert "'3+' in row 4" in ordinal_column.description


def test_number_formats():
    assert parse_cells(["1 234,5", "-0,5", "1.000", "12 %", "1e3"]) == [1234.5, -0.5, 1000, 0.12, 1000]
    assert parse_cells(["1,23,456", "\u22125", "\uff11\uff12", "-inf", "-$3", "1'000"]) == [
        123456,
        -5,
        12,
        -np.inf,
        -3,
        1000,
    ]
    assert parse_cells(["($1,200.50)", "7-", "3"]) == [-1200.5, -7, 3]
    assert parse_cells(["0,123", "1,234"]) == [0.123, 1.234]
    assert parse_cells(["1,5", 2.125, "3,5"]) == [1.5, 2.125, 3.5]


def test_an_ambiguous_format_needs_an_option_only_in_training():
    with pytest.raises(TableError, match=r"ReadOptions\(decimal=") as raised:
        parse_cells(["1,234", "5,678"])
    assert "--decimal" in raised.value.format_for_command_line()
    with pytest.raises(TableError, match=r"ReadOptions\(dates='day-first'\)") as raised:
        parse_cells(["01/02/1970", "03/01/1970"])
    assert "--dates day-first" in raised.value.format_for_command_line()
    assert parse_cells(["1,234", "5,678"], decimal="point") == [1234, 5678]
    assert parse_cells(["01/02/1970", "1/3/70"], dates="month-first") == [86_400, 2 * 86_400]
    assert parse_cells(["01/02/1970"], fit_schema(x=["13/01/1970", "14/01/1970"])) == [31 * 86_400]
    german_schema = fit_schema(x=["1,5", "2,25"])
    assert [parse_cells([cell], german_schema) for cell in ("1,234", "1.234", "1.5")] == [[1.234], [1234], [1.5]]


@FAST_SETTINGS
@given(
    st.lists(st.datetimes(dt.datetime(1700, 1, 1), dt.datetime(2200, 1, 1)), min_size=1, max_size=5),
    st.sampled_from(
        ["%Y-%m-%dT%H:%M:%S.%f%z", "%d/%m/%Y %H:%M", "%b %d, %Y %I:%M:%S %p", "%a, %d %B %Y", "%Y年%m月%d日"]
    ),
    st.integers(-700, 700),
)
def test_dates_agree_with_strptime(datetimes, date_format, offset_minutes):
    texts = [
        timestamp.replace(tzinfo=dt.timezone(dt.timedelta(minutes=offset_minutes))).strftime(date_format)
        for timestamp in datetimes
    ]
    parsed = [dt.datetime.strptime(text, date_format) for text in texts]
    expected = [timestamp.replace(tzinfo=timestamp.tzinfo or dt.UTC).timestamp() for timestamp in parsed]
    schema = fit_schema(x=["2020-01-01", "2020-01-02"])
    assert parse_cells(texts, schema, dates="day-first") == pytest.approx(expected, abs=1e-5)


def test_a_date_gives_the_cycles_that_vary():
    days = np.arange("2020-01-01", "2021-06-01", dtype="datetime64[D]")
    schema = fit_schema(x=days)
    assert schema.inputs[0].periods == (604_800, 31_556_952)
    angle = 2 * math.pi * 2 / 7
    assert encode_columns(schema, x=["1970-01-03"])[0, 1:3] == pytest.approx([math.sin(angle), math.cos(angle)])
    assert fit_schema(x=["06:00", "18:30"]).inputs[0].periods == (86_400,)
    with pytest.raises(TableError, match="not a date"):
        encode_columns(schema, x=["2021-02-30"])


def test_unfamiliar_rows_name_the_column():
    schema = fit_schema(x=[0, 5, 10], town=list("aba"), year=[2020] * 3)
    new_columns = {"x": [10.1, 99, None, 5, 5], "town": list("azaza"), "year": [2020] * 4 + [2021]}
    assert schema.unfamiliar(read_table(new_columns)).tolist() == ["", "x", "x", "town", "year"]


CELLS = st.one_of(
    st.none(),
    st.floats(),
    st.integers(),
    st.booleans(),
    st.dates(),
    st.text(max_size=4),
    st.text("019.,-+e:/ %$", max_size=8),
)


@FAST_SETTINGS
@given(st.one_of(st.lists(CELLS, min_size=1, max_size=8), st.lists(st.floats(), min_size=1, max_size=8)))
def test_any_column_is_rejected_or_encodes_finitely_after_a_json_round_trip(cells):
    try:
        schema = fit_schema(x=cells)
    except TableError as error:
        assert "in row" in str(error)
        return
    loaded = decode_schema(json.loads(json.dumps(encode_schema(schema), allow_nan=False)))
    assert loaded == schema
    assert np.isfinite(encode_columns(loaded, x=cells)).all()


@pytest.mark.parametrize("cells", [list("aba"), [1, 2, 4], ["2020-01-01", "2021-02-03"], [1, 1]])
@pytest.mark.parametrize(
    "corruption",
    [
        {"kind": "?"},
        {"name": 1},
        {"scale": math.nan},
        {"gap_code": 9},
        {"gaps": "no"},
        {"levels": [1]},
        {"levels": "ab"},
        {"periods": [0]},
        {"style": "?"},
    ],
)
def test_a_corrupt_schema_is_rejected(cells, corruption):
    stored = encode_schema(fit_schema(x=cells))
    stored["inputs"][0] |= corruption
    with pytest.raises(FlashMLPError, match="damaged"):
        decode_schema(stored)


@pytest.mark.parametrize("cells", [list("aba"), [1, 2, 4], ["2020-01-01", "2021-02-03"], [1, 1]])
def test_every_column_stores_and_requires_the_keys_of_version_1(cells):
    stored = encode_schema(fit_schema(x=cells))
    (column,) = stored["inputs"]
    assert " ".join(column) == "name kind description gaps center scale low high periods levels gap_code style"
    for absent_key in column:
        with pytest.raises(FlashMLPError):
            decode_schema(stored | {"inputs": [{key: column[key] for key in column.keys() - {absent_key}}]})
