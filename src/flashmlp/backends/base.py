"""The protocols of a back end, and the validation of the data that is passed to one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError
from flashmlp.ir.plan import Plan
from flashmlp.model.parameters import Parameters
from flashmlp.symbolic.array_primitives import NUMPY_PRIMITIVES


class NotFiniteError(FlashMLPError):
    def __init__(self, dtype: object = "float32") -> None:
        super().__init__(f"Input X contains NaN, infinity or a value too large for {dtype}.")


@dataclass(frozen=True)
class CsrMatrix:
    """A compressed sparse row matrix whose indices are validated."""

    row_offsets: Array
    column_indices: Array
    values: Array
    shape: tuple[int, int]

    @staticmethod
    def from_scipy(matrix: Any, dtype: np.dtype[Any]) -> CsrMatrix:
        csr = matrix.tocsr()
        row_offsets = np.ascontiguousarray(csr.indptr, np.int64)
        column_indices = np.ascontiguousarray(csr.indices, np.int32)
        row_count, width = csr.shape
        has_valid_offsets = (
            len(row_offsets) == row_count + 1
            and row_offsets[0] == 0
            and row_offsets[-1] <= min(len(column_indices), len(csr.data))
        )
        if (
            not has_valid_offsets
            or (np.diff(row_offsets) < 0).any()
            or ((column_indices < 0) | (column_indices >= width)).any()
        ):
            raise FlashMLPError("The sparse matrix is damaged: its indptr or indices are out of bounds.")
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(csr.data, dtype)
        if not np.isfinite(values).all():
            raise NotFiniteError(dtype)
        return CsrMatrix(row_offsets, column_indices, values, (row_count, width))

    def __len__(self) -> int:
        return self.shape[0]


MatmulFormat = Literal["native", "bfloat16", "int16"]  # "native" is the dtype of the parameters.
InputMatrix = Array | CsrMatrix
PlanInputs = Mapping[str, Any]  # Matrices by input name. "x" may be a SciPy sparse matrix.


def is_sparse(x: object) -> bool:
    return hasattr(x, "tocsr")


def is_all_finite(array: Array) -> bool:
    """Test `array` in chunks, so that the Boolean mask stays in the cache."""
    if array.size <= 2**17:
        return bool(np.isfinite(array).all())
    array = array.T if array.flags.f_contiguous else array
    chunk_size = max(1, 2**17 * len(array) // array.size)
    return all(np.isfinite(array[start : start + chunk_size]).all() for start in range(0, len(array), chunk_size))


def validate_inputs(plan: Plan, data: PlanInputs, dtype: np.dtype[Any]) -> list[InputMatrix]:
    """Return the plan's inputs in order, as float32 or float64 matrices, copied only if necessary."""
    matrices: list[InputMatrix] = [] if plan.sparse_width is None else [CsrMatrix.from_scipy(data["x"], dtype)]
    for buffer in plan.inputs:
        array = np.asarray(data[buffer.name])
        is_usable = array.dtype in (np.float32, np.float64) and array.flags.aligned
        matrices.append(array if is_usable else np.ascontiguousarray(array, dtype))
    expected_widths = [] if plan.sparse_width is None else [("x", plan.sparse_width)]
    expected_widths += [(buffer.name, buffer.width) for buffer in plan.inputs]
    for matrix, (name, width) in zip(matrices, expected_widths, strict=True):
        if matrix.shape != (expected_shape := (*matrices[0].shape[:1], width)):
            raise FlashMLPError(f"{name} has shape {matrix.shape}, but the network needs {expected_shape}.")
    return matrices


def compute_scalar_table(plan: Plan, settings: Mapping[str, Any], step_count: int) -> Array:
    """Return the plan's scalars, with a row for each step. A setting is one number, or one for each step."""
    values = plan.scalars.evaluate(
        NUMPY_PRIMITIVES, [settings[setting] if isinstance(setting, str) else setting for setting in plan.settings]
    )
    table = np.empty((step_count, len(values)))
    for column, value in enumerate(values):
        table[:, column] = value
    return table


def compute_constant_scalars(plan: Plan) -> Array:
    """Return the scalars of a plan without named settings."""
    scalars: Array = compute_scalar_table(plan, {}, 1)[0]
    return scalars


class StepSequence(NamedTuple):
    """Each row of `row_indices` is split into batches, of which the last may be smaller."""

    row_indices: Array  # (epochs, rows): indices into the data.
    scalars: Array  # (steps, scalars)
    seed: int  # Of the dropout masks.
    first_step: int  # The counter of the dropout masks at the first step.

    def check_bounds(self, row_count: int, batch_size: int, plan: Plan) -> None:
        step_count = len(self.row_indices) * -(-self.row_indices.shape[1] // batch_size)
        if (
            self.scalars.shape != (step_count, len(plan.scalars.results))
            or self.row_indices.view(np.uint32).max() >= row_count
        ):
            raise FlashMLPError(
                f"The steps don't match the plan and its data: expected scalars for {step_count} steps, "
                f"and row indices below {row_count}."
            )


class Trainer(Protocol):
    def load_data(self, data: PlanInputs) -> None:
        """Use `data` for the following steps."""

    def run_steps(self, steps: StepSequence) -> Array:
        """Update the parameters and the optimizer state, and return each epoch's accumulated loss."""

    def fetch_parameters(self) -> None:
        """Synchronize the caller's memory with the device."""


class Predictor(Protocol):
    """Reads the current parameters at each call, and raises NotFiniteError for non-finite input."""

    def __call__(self, data: PlanInputs, thread_count: int = 1) -> list[Array]:
        """Return the plan's outputs."""

    def predict_matrix(self, x: Array, thread_count: int = 1) -> Array:
        """Return the output of a plan that has one input and one output."""


class Backend(Protocol):
    @property
    def fastest_matmul_format(self) -> MatmulFormat: ...

    def create_trainer(
        self,
        plan: Plan,
        memory: Mapping[str, Parameters],
        batch_size: int,
        thread_count: int,
        matmul_format: MatmulFormat,
    ) -> Trainer:
        """`memory` has the parameters and each optimizer state, by the name of its space.

        An unsupported `matmul_format` falls back to "native".
        """

    def create_predictor(self, plan: Plan, parameters: Parameters) -> Predictor: ...


class MembersTrainer(Trainer, Protocol):
    def run_members(self, steps: Sequence[StepSequence]) -> Array:
        """Run each member's steps, and return the loss sums with shape (members, epochs)."""


@runtime_checkable
class BatchingBackend(Backend, Protocol):
    """A back end on which the members of an ensemble take each step together."""

    def create_members_trainer(
        self, plan: Plan, memories: Sequence[Mapping[str, Parameters]], batch_size: int, matmul_format: MatmulFormat, /
    ) -> MembersTrainer: ...
