"""A column type needs one class and one entry in COLUMN_TYPES, for everything from `fit` to the exports."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from exported import assert_close, run_exported

import flashmlp
from flashmlp import TabularRegressor
from flashmlp.symbolic import cos, sin, where
from flashmlp.tables import read_table
from flashmlp.tables.columns import COLUMN_TYPES, ColumnSpec
from flashmlp.tables.encoder import Feature, FormulaOperation, Section, Transform, create_formula

ANGLE_FORMULA = create_formula(
    lambda x, factor: [sin(x * factor), cos(x * factor), where(sin(x * factor) > 0, 1, -1)], 1
)


@dataclass(frozen=True)
class AngleSpec(ColumnSpec):
    kind = "angle"
    stored_keys: ClassVar = {"full_turn": "period"}
    is_ordered = True

    period: float

    @classmethod
    def infer(cls, context):
        return cls(context.name, "angle in degrees", 360.0) if context.name.endswith("_degrees") else None

    def create_transforms(self, input_index):
        features = tuple(Feature(f"{self.name} ({role})", input_index, role) for role in ("sin", "cos", "side"))
        operation = FormulaOperation(ANGLE_FORMULA, (2 * math.pi / self.period,), self.period, missing_value=0.25)
        return [Transform(Section.DERIVED, operation, features)]

    def read_values(self, table, use_table_decimal):
        return table[self.name].to_cells().astype(float)

    def find_out_of_distribution_rows(self, table, use_table_decimal):
        return np.isnan(self.read_values(table, use_table_decimal))

    def compute_background(self, features):
        return [0.0, 1.0, -1.0]


@pytest.fixture
def angle_type():
    COLUMN_TYPES.insert(0, AngleSpec)
    yield
    COLUMN_TYPES.remove(AngleSpec)


@pytest.mark.usefixtures("angle_type")
@pytest.mark.parametrize("suffix", [".c", ".onnx"])
def test_a_new_type_is_fitted_saved_explained_and_exported(tmp_path, suffix):
    if suffix == ".onnx":
        pytest.importorskip("onnx")
    rng = np.random.default_rng(0)
    wind, heading = rng.uniform(-3600, 3600, (2, 400))
    towns = rng.choice(["Bern", "Chur"], 400).tolist()
    data = {"wind_degrees": wind, "town": towns, "size": rng.normal(size=400), "heading_degrees": heading}
    y = np.cos(np.radians(wind)) + data["size"]
    model = TabularRegressor("fast", hidden=(16,), epochs=100, random_state=0).fit(data, y)
    assert [column.kind for column in model.model_.schema.inputs] == ["angle", "category", "number", "angle"]
    assert model.score(data, y) > 0.9

    model.save(tmp_path / "model")
    loaded = flashmlp.load(tmp_path / "model")
    assert loaded.model_.schema == model.model_.schema
    wind[0] = np.nan
    expected = model.predict(data)
    np.testing.assert_array_equal(loaded.predict(data), expected)
    assert loaded.model_.schema.unfamiliar(read_table(data)).tolist() == ["wind_degrees"] + [""] * 399

    contributions = loaded.contributions(data)
    np.testing.assert_allclose(contributions.baseline + contributions.values.sum(axis=2), expected[:, None], atol=1e-5)
    assert set(list(loaded.importance(data, y))[:2]) == {"wind_degrees", "size"}

    loaded.export(path := tmp_path / f"model{suffix}")
    assert_close(run_exported(path, data)["prediction"], expected[:, None])
