"""The target-independent form of a model: encoder, ensemble, calibration and decision."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.arrays import ArrayPredictor
from flashmlp.errors import FlashMLPError
from flashmlp.export.inputs import ExportInput, describe_inputs
from flashmlp.inference.fitted_ensemble import Ensemble
from flashmlp.inference.fitted_network import FittedNetwork
from flashmlp.inference.tabular_model import TabularModel
from flashmlp.ir.plan import Buffer, Compute, View
from flashmlp.planning.plans import build_forward_plan
from flashmlp.symbolic import Formula, create_leaf, maximum, row_sum
from flashmlp.tables.cells import format_cell
from flashmlp.tables.encoder import Encoder
from flashmlp.tables.tasks import (
    ArgMax,
    Classification,
    Decision,
    Identity,
    MultilabelClassification,
    Regression,
    Threshold,
)

FLOAT64 = np.dtype(np.float64)
# A network has no Task, but the ONNX metadata names one.
_NETWORK_TASK_NAMES = {Identity: Regression.name, Threshold: MultilabelClassification.name, ArgMax: Classification.name}


@dataclass(frozen=True, eq=False)
class ExportModel:
    """prediction = decision(calibration(ensemble(encoder(inputs)))). Without an encoder, the input is one matrix."""

    ensemble: Ensemble
    is_blended: bool  # If not, the result is the only member's output, in its dtype.
    calibration: Formula | None
    decision: Decision
    task_name: str  # For metadata only.
    target_names: tuple[str, ...] = ()
    encoder: Encoder | None = None
    inputs: Mapping[int, ExportInput] = field(default_factory=dict)  # By the index that the encoder uses.

    @staticmethod
    def from_tabular_model(model: TabularModel) -> ExportModel:
        if not (inputs := describe_inputs(model.schema)):
            raise FlashMLPError("The model ignores every column, so it has no inputs to export.")
        task, ensemble, encoder = model.task, model.ensemble, model.schema.encoder
        exported = ExportModel(
            ensemble, True, ensemble.calibration, task.decision, task.name, task.names, encoder, inputs
        )
        return exported._fold_single_label()

    @staticmethod
    def from_network(network: FittedNetwork, decision: Decision) -> ExportModel:
        output_count, calibration = network.architecture.output_count, None
        if isinstance(decision, ArgMax) and output_count > 1 and not network.architecture.loss.takes_class_indices:
            # One-vs-rest outputs are normalized to sum to 1.
            scores = maximum(create_leaf("blend", output_count), float(np.finfo(network.parameters.flat.dtype).tiny))
            calibration = Formula.from_values([scores / row_sum(scores)], ["blend"])
        ensemble, task_name = Ensemble.from_network(network), _NETWORK_TASK_NAMES[type(decision)]
        return ExportModel(ensemble, calibration is not None, calibration, decision, task_name)._fold_single_label()

    def _fold_single_label(self) -> ExportModel:
        """If there is only one label, its probability is the constant 1."""
        if len(self.labels) != 1:
            return self
        ensemble = Ensemble(self.ensemble.members[:1], np.zeros((1, 1)), np.ones(1))
        return replace(self, ensemble=ensemble, is_blended=True, calibration=None)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*{member.parameters.dtype for member in self.ensemble.members})

    @cached_property
    def labels(self) -> Array:
        """The decision's labels: int64, float64 or bool if all have that type, and else strings as objects."""
        labels = self.decision.labels if isinstance(self.decision, ArgMax) else np.empty(0)
        values = labels.astype(str).tolist() if labels.dtype.kind in "mM" else labels.tolist()
        types = set(map(type, values))
        if types in ({bool}, {float}, {int, float}) or (types == {int} and all(abs(value) < 2**63 for value in values)):
            return np.array(values)
        return np.array([format_cell(value) for value in values], object)

    @property
    def output_count(self) -> int:
        """The width of the ensemble's result."""
        return len(self.ensemble.offset)

    @property
    def has_implicit_first_label(self) -> bool:
        """Whether the only output is the probability of the second of two labels."""
        return (len(self.labels), self.output_count) == (2, 1)


def encode_utf8(text: str) -> bytes:
    """Escape lone surrogates, which UTF-8 cannot represent."""
    return text.encode(errors="backslashreplace")


def compute_constant_buffers(network: FittedNetwork, dtype: np.dtype[Any]) -> dict[Buffer, Array]:
    """Return the parameters, and the buffers that the plan computes from them alone."""
    plan, parameters = build_forward_plan(network.architecture), network.parameters
    operands = [operand for op in plan.row_operations if isinstance(op, Compute) for operand in op.reads]
    read_buffers = dict.fromkeys(operand.buffer for operand in operands if isinstance(operand, View))
    derived_buffers = tuple(buffer for buffer in read_buffers if buffer.row_count and buffer not in parameters.buffers)
    predictor = ArrayPredictor(replace(plan, row_operations=(), outputs=derived_buffers), parameters)
    arrays = {buffer: parameters[buffer.name] for buffer in parameters.buffers}
    arrays.update(zip(derived_buffers, predictor({"x": np.zeros((1, network.architecture.input_count))}), strict=True))
    for buffer, values in arrays.items():
        if not np.isfinite(values).all():
            raise FlashMLPError(f"{buffer.name!r} holds NaN or infinity; train again before exporting.")
    return {buffer: np.ascontiguousarray(values, dtype) for buffer, values in arrays.items()}
