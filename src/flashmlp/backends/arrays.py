"""An interpreter of plans, on NumPy arrays or PyTorch tensors. It is the reference for the compiled back ends.

Every matrix has a leading axis of members: networks of one architecture that take their steps together.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.base import (
    CsrMatrix,
    InputMatrix,
    MatmulFormat,
    NotFiniteError,
    PlanInputs,
    StepSequence,
    compute_constant_scalars,
    validate_inputs,
)
from flashmlp.formulas.transforms import RANDOM_BIT_COUNT, compute_random_bits, compute_random_key
from flashmlp.ir.plan import (
    PARAMETERS,
    WORKSPACE,
    Buffer,
    ColumnIndex,
    Compute,
    ComputeOperand,
    Matmul,
    Plan,
    RepeatColumns,
    RowOperation,
    Scalar,
    ScatterAdd,
    SegmentSum,
    SparseMatmul,
    UniformRandom,
    View,
)
from flashmlp.model.parameters import Parameters
from flashmlp.symbolic import Primitives
from flashmlp.symbolic.array_primitives import NUMPY_PRIMITIVES

PREDICTION_BATCH_SIZE = 1024

Memory = Mapping[str, Mapping[str, Any]]  # Matrices by space and name.


class ArrayNamespace(NamedTuple):
    """An array library with the dtype to compute in."""

    xp: Any
    dtype: Any
    primitives: Primitives[Any]
    add_at: Callable[[Any, Any, Any], object]

    def cast(self, values: Any) -> Any:
        return self.xp.asarray(values, dtype=self.dtype)


@dataclass
class _StepInterpreter:
    namespace: ArrayNamespace
    memory: Memory
    scalars: Any  # (members, scalars)
    random_counters: Sequence[tuple[int, int]] = ()  # Each member's seed and step index.
    loss_sum: Any = 0.0
    shape: tuple[int, int] = (0, 0)  # (members, rows)
    sparse_input: Any = None
    workspace: dict[Buffer, Any] = field(default_factory=dict)

    def run_plan(self, plan: Plan, inputs: Sequence[Any], row_indices: Any) -> None:
        self.shape = row_indices.shape
        if isinstance(x := inputs[0], CsrMatrix):
            from scipy.sparse import csr_array

            self.sparse_input = csr_array((x.values, x.column_indices, x.row_offsets), x.shape)[row_indices[0]]
        with np.errstate(all="ignore"):
            for buffer, array in zip(plan.inputs, [x for x in inputs if not isinstance(x, CsrMatrix)], strict=True):
                self.get_array(buffer)[...] = array[row_indices]
            for op in plan.operations:
                self.run_operation(op)

    def get_array(self, buffer: Buffer) -> Any:
        if buffer.space != WORKSPACE:
            return self.memory[buffer.space][buffer.name]
        if buffer not in self.workspace:
            shape = self.shape[0], buffer.row_count or self.shape[1], buffer.width
            self.workspace[buffer] = self.namespace.xp.zeros(shape, dtype=self.namespace.dtype)
        return self.workspace[buffer]

    def get_view(self, view: View) -> Any:
        return self.get_array(view.buffer)[..., view.start : view.start + view.width]

    def compute_lookup_indices(self, codes: Buffer, table: Buffer) -> tuple[Any, Any]:
        """Return the member and row indices of an embedding lookup."""
        xp = self.namespace.xp
        row_indices = xp.asarray(
            xp.nan_to_num(self.get_array(codes)).clip(0, (table.row_count or 0) - 1), dtype=xp.int64
        )
        return xp.arange(len(row_indices))[:, None, None], row_indices

    def split_segments(self, buffer: Buffer, segment_count: int) -> Any:
        """Return a view of `buffer` with each row split into `segment_count` segments."""
        return self.get_array(buffer).reshape(*self.shape, segment_count, -1)

    def run_operation(self, op: RowOperation | ScatterAdd) -> None:
        match op:
            case Compute():
                self.run_compute(op)
            case RepeatColumns(source, out, None):
                self.split_segments(out, source.width)[...] = self.get_array(source)[..., None]
            case RepeatColumns(source, out, Buffer() as table):
                indices = self.compute_lookup_indices(source, table)
                self.split_segments(out, source.width)[...] = self.get_array(table)[indices]
            case SegmentSum(source, out):
                self.get_array(out)[...] = self.split_segments(source, out.width).sum(axis=-1)
            case SparseMatmul(weights, out):
                self.get_array(out)[0] = self.sparse_input @ self.get_array(weights)[0]
            case ScatterAdd(gradient, out, None):
                self.get_array(out)[0] += self.sparse_input.T @ self.get_array(gradient)[0]
            case ScatterAdd(gradient, out, Buffer() as codes):
                indices = self.compute_lookup_indices(codes, out)
                self.namespace.add_at(self.get_array(out), indices, self.split_segments(gradient, codes.width))

    def run_compute(self, op: Compute) -> None:
        xp = self.namespace.xp
        operands = [self.read_operand(source, op.matmul) for source in op.reads]
        results = op.formula.evaluate(self.namespace.primitives, operands)
        for destination, result in zip(op.writes, [xp.asarray(result, copy=True) for result in results], strict=True):
            if isinstance(destination, View):
                self.get_view(destination)[...] = result
            else:
                shape = self.shape[0], op.row_count or self.shape[1], destination.width
                self.loss_sum += xp.broadcast_to(result, shape).sum(axis=(1, 2), dtype=xp.float64)

    def read_operand(self, source: ComputeOperand, matmul: Matmul | None) -> Any:
        match source:
            case View():
                return self.get_view(source)
            case Scalar(index):
                return self.scalars[:, index, None, None]
            case ColumnIndex(width):
                return self.namespace.cast(np.arange(width))
            case UniformRandom(salt, width):
                member_keys = [compute_random_key(seed, step_index, salt) for seed, step_index in self.random_counters]
                keys = np.array(member_keys)[:, None, None]
                element_indices = np.arange(self.shape[1] * width).reshape(-1, width)
                return self.namespace.cast(compute_random_bits(keys, element_indices)) * 2.0**-RANDOM_BIT_COUNT
        assert matmul
        right = self.get_array(matmul.right)
        if matmul.left is None:
            return right.sum(axis=1, keepdims=True)
        left = self.get_array(matmul.left)
        return (left.mT if matmul.transpose_left else left) @ (right.mT if matmul.transpose_right else right)


def interpret_plan(
    namespace: ArrayNamespace,
    plan: Plan,
    memory: Memory,
    batch_size: int,
    inputs: Sequence[Any],
    steps: Sequence[StepSequence],
) -> Array:
    """Run each member's `steps`, and return the accumulated losses with shape (members, epochs)."""
    row_indices = namespace.xp.asarray(np.stack([member_steps.row_indices for member_steps in steps]))
    scalars = namespace.cast(np.stack([member_steps.scalars for member_steps in steps], axis=1))
    loss_sums, batch_offsets = np.zeros(row_indices.shape[:2]), range(0, row_indices.shape[2], batch_size)
    for step_index, step_scalars in enumerate(scalars):
        epoch, batch_index = divmod(step_index, len(batch_offsets))
        random_counters = [(member_steps.seed, member_steps.first_step + step_index) for member_steps in steps]
        interpreter = _StepInterpreter(namespace, memory, step_scalars, random_counters)
        offset = batch_offsets[batch_index]
        interpreter.run_plan(plan, inputs, row_indices[:, epoch, offset : offset + batch_size])
        loss_sums[:, epoch] += np.asarray(interpreter.loss_sum)
    return loss_sums


def _create_numpy_memory(memory: Mapping[str, Parameters]) -> tuple[ArrayNamespace, Memory]:
    matrices = {space: {name: matrix[None] for name, matrix in values.items()} for space, values in memory.items()}
    return ArrayNamespace(np, memory[PARAMETERS].dtype, NUMPY_PRIMITIVES, np.add.at), matrices


@dataclass
class ArrayTrainer:
    plan: Plan
    memory: Mapping[str, Parameters]
    batch_size: int
    inputs: Sequence[InputMatrix] = ()

    def load_data(self, data: PlanInputs) -> None:
        self.inputs = validate_inputs(self.plan, data, self.memory[PARAMETERS].dtype)

    def run_steps(self, steps: StepSequence) -> Array:
        steps.check_bounds(len(self.inputs[0]), self.batch_size, self.plan)
        namespace, memory = _create_numpy_memory(self.memory)
        return interpret_plan(namespace, self.plan, memory, self.batch_size, self.inputs, [steps]).ravel()

    def fetch_parameters(self) -> None:
        """Do nothing: the steps update the caller's memory in place."""


@dataclass(frozen=True)
class ArrayPredictor:
    plan: Plan
    parameters: Parameters

    def __call__(self, data: PlanInputs, thread_count: int = 1) -> list[Array]:
        plan, dtype = self.plan, self.parameters.dtype
        inputs = validate_inputs(plan, data, dtype)
        row_count, scalars = len(inputs[0]), compute_constant_scalars(plan).astype(dtype)
        outputs = [np.empty((row_count, buffer.width), dtype) for buffer in plan.outputs]
        namespace, memory = _create_numpy_memory({PARAMETERS: self.parameters})
        for start in range(0, row_count, PREDICTION_BATCH_SIZE):
            row_indices = np.arange(start, min(row_count, start + PREDICTION_BATCH_SIZE))
            interpreter = _StepInterpreter(namespace, memory, scalars[None])
            interpreter.run_plan(plan, inputs, row_indices[None])
            if not all(np.isfinite(interpreter.get_array(buffer)).all() for buffer in plan.inputs):
                raise NotFiniteError(dtype)
            for output, buffer in zip(outputs, plan.outputs, strict=True):
                output[row_indices] = interpreter.get_array(buffer)[0]
        return outputs

    def predict_matrix(self, x: Array, thread_count: int = 1) -> Array:
        return self({"x": x})[0]


class ArrayBackend:
    fastest_matmul_format: MatmulFormat = "native"

    def create_trainer(
        self,
        plan: Plan,
        memory: Mapping[str, Parameters],
        batch_size: int,
        thread_count: int,
        matmul_format: MatmulFormat,
    ) -> ArrayTrainer:
        return ArrayTrainer(plan, memory, batch_size)

    def create_predictor(self, plan: Plan, parameters: Parameters) -> ArrayPredictor:
        return ArrayPredictor(plan, parameters)
