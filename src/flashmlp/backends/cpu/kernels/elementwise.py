"""Emit a formula over m rows by n columns: as a kernel of its own, or as the epilogue of a GEMM tile."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from flashmlp.backends.cpu.codegen.ir_builder import I32, I64, Register
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder
from flashmlp.backends.cpu.codegen.machine import MAX_MR
from flashmlp.backends.cpu.codegen.structs import Job, Step
from flashmlp.backends.cpu.codegen.vector_math import create_vector_primitives, emit_horizontal_reduction
from flashmlp.backends.cpu.kernels.packing import emit_transpose_in_place
from flashmlp.formulas.transforms import RANDOM_BIT_COUNT, compute_random_bits, compute_random_key
from flashmlp.model.parameters import CACHE_LINE_BYTES
from flashmlp.symbolic import REDUCTIONS, Formula

# The identity element and the combining function of each row reduction.
_REDUCERS = {"row_sum": (0.0, operator.add), "row_max": (-1.7e308, Register.clamp_min)}


class ReadMode(Enum):
    VECTOR = auto()
    ROW_BROADCAST = auto()  # One element for each row.
    SCALAR = auto()
    RANDOM = auto()
    COLUMN_INDEX = auto()
    MATMUL_RESULT = auto()


class WriteMode(Enum):
    PADDED = auto()  # Lanes past the last column are zeroed.
    ELIDED = auto()  # As PADDED, but to the stack: only packed copies of the result are read.
    MASKED = auto()  # Lanes past the last column belong to another view.
    FIRST_LANE = auto()  # One element for each row.
    ROW_LOSS = auto()  # Added to the row's accumulator vector.
    FIRST_LANE_LOSS = auto()  # As ROW_LOSS, for a result with one element for each row.
    LANE_LOSS = auto()  # Lanes run over the rows of the batch, and each has an accumulator.


class ElementwiseSpec(NamedTuple):
    """A formula with the access mode of each operand. The kernel's arguments are `input0`, ... and `output0`, ..."""

    formula: Formula
    read_modes: tuple[ReadMode, ...]
    write_modes: tuple[WriteMode, ...]


class FormulaEmitter:
    """Create it outside all loops, since it loads the loop-invariant inputs."""

    def __init__(self, builder: KernelBuilder, spec: ElementwiseSpec) -> None:
        self.builder, self.spec = builder, spec
        self._primitives = create_vector_primitives(builder, builder.vector_type)
        self._loss_accumulators = builder.step.load_field(Step.loss_accumulators)
        self._elided_tiles = {
            index: builder.allocate_stack(MAX_MR * builder.machine.panel_row_bytes)
            for index, mode in enumerate(spec.write_modes)
            if mode is WriteMode.ELIDED
        }
        self.invariants: dict[int, Register] = {}  # Scalars and random keys, by input index.
        for index, mode in enumerate(spec.read_modes):
            if mode is ReadMode.SCALAR:
                address = builder.step.load_field(Step.scalars) + builder.get_argument(f"input{index}")
                self.invariants[index] = builder.load_broadcast(address)
            elif mode is ReadMode.RANDOM:
                job = builder.load_job()
                step_index = builder.step.load_field(Step.index).cast("i32") + job.load_field(Job.first_step).cast(
                    "i32"
                )
                seed, salt = job.load_field(Job.seed).cast("i32"), builder.get_argument(f"input{index}_salt", I32)
                self.invariants[index] = compute_random_key(seed, step_index, salt)

    def load_input(self, matmul_result: Register | None, row: Register, column: Register, index: int) -> Register:
        builder, name, mode = self.builder, f"input{index}", self.spec.read_modes[index]
        if mode is ReadMode.VECTOR:
            return builder.get_element_address(name, row, column).load(builder.vector_type)
        if mode is ReadMode.ROW_BROADCAST:
            return builder.load_broadcast(builder.get_element_address(name, row))
        if mode is ReadMode.COLUMN_INDEX:
            column_indices = builder.lane_indices + (builder.get_argument(name) + column).cast("i32")
            return column_indices.cast(builder.vector_type.element)
        if mode is ReadMode.RANDOM:
            counter = builder.get_argument(name) + builder.get_argument(f"{name}_row_stride") * row + column
            bits: Register = compute_random_bits(self.invariants[index], builder.lane_indices + counter.cast("i32"))
            return bits.cast(builder.vector_type.element) * 2.0**-RANDOM_BIT_COUNT
        return matmul_result if mode is ReadMode.MATMUL_RESULT and matmul_result else self.invariants[index]

    def evaluate_nodes(
        self, nodes: Sequence[int], load_input: Callable[[int], Register], node_values: dict[int, Register]
    ) -> list[Register]:
        """Reuses the entries of `node_values`, and adds those that it computes."""
        formula = self.spec.formula
        formula.evaluate_nodes(
            formula.find_missing_nodes(nodes, node_values), self._primitives, load_input, node_values
        )
        return [node_values[node] for node in nodes]

    def store_results(
        self,
        row: Register,
        column: Register,
        values: Sequence[Register],
        mask: Register | None,
        row_losses: dict[int, Register],
    ) -> None:
        """Store one vector of each result. Losses are added to `row_losses`, for `accumulate_row_losses`."""
        builder = self.builder
        for index, (mode, value) in enumerate(zip(self.spec.write_modes, values, strict=True)):
            padded = mask.select(value, 0) if mask else value
            if mode is WriteMode.ROW_LOSS:
                row_losses[index] = row_losses[index] + padded if index in row_losses else padded
            elif mode is WriteMode.FIRST_LANE_LOSS:
                row_losses[index] = builder.lane_indices.equals(0).select(value, 0)
            elif mode is WriteMode.LANE_LOSS:
                self._accumulate_loss(index, column * builder.itemsize, padded)
            elif mode is WriteMode.FIRST_LANE:
                builder.get_element_address(f"output{index}", row).store(value.extract_first_lane())
            elif mode is WriteMode.MASKED:
                builder.get_element_address(f"output{index}", row, column).store(value, mask)
            else:
                self.get_result_address(index, row, column).store(padded)

    def get_result_address(self, index: int, row: Register, column: Register) -> Register:
        builder, row_bytes = self.builder, self.builder.machine.panel_row_bytes
        if index not in self._elided_tiles:
            return builder.get_element_address(f"output{index}", row, column)
        return self._elided_tiles[index] + (
            (row & MAX_MR - 1) * row_bytes + (column * builder.itemsize & row_bytes - 1)
        )

    def accumulate_row_losses(self, row: Register, row_losses: dict[int, Register]) -> None:
        for index, loss in row_losses.items():
            self._accumulate_loss(index, row * self.builder.vector_bytes, loss)

    def _accumulate_loss(self, index: int, offset: Register, loss: Register) -> None:
        address = self._loss_accumulators + (self.builder.get_argument(f"output{index}") + offset)
        address.store(address.load(loss.type) + loss)

    def prefetch_operands(self, column: Register, vector_count: int, row: Register) -> None:
        """Prefetch the memory that `emit_epilogue` will access."""
        inputs = [f"input{index}" for index, mode in enumerate(self.spec.read_modes) if mode is ReadMode.VECTOR]
        outputs = [f"output{index}" for index, mode in enumerate(self.spec.write_modes) if mode is WriteMode.PADDED]
        for name in inputs if len(outputs) > 2 else inputs + outputs:  # An optimizer's outputs alias its inputs.
            for offset in range(0, vector_count * self.builder.vector_bytes, CACHE_LINE_BYTES):
                (self.builder.get_element_address(name, row, column) + offset).prefetch(cache_level=2)

    def emit_epilogue(
        self, row: Register, first_column: Register, matmul_results: Sequence[Register], last_mask: Register
    ) -> None:
        """Apply the formula to adjacent vectors of one row of a GEMM's result."""
        row_losses: dict[int, Register] = {}
        columns = [first_column + index * self.builder.lane_count for index in range(len(matmul_results))]
        results_by_column = [
            self.evaluate_nodes(self.spec.formula.results, partial(self.load_input, matmul_result, row, column), {})
            for column, matmul_result in zip(columns, matmul_results, strict=True)
        ]
        for column, results in zip(columns, results_by_column, strict=True):
            self.store_results(row, column, results, last_mask if column is columns[-1] else None, row_losses)
        self.accumulate_row_losses(row, row_losses)

    def emit_row(
        self,
        row: Register,
        column_loop: AbstractContextManager[Register],
        emit_results: Callable[[Register], Sequence[Register]],
        n_size: Register | None,
    ) -> None:
        """Store the results at each column of the loop. `n_size` may be None if the row has only whole vectors."""
        builder = self.builder
        loss_variables = {
            index: builder.create_variable(builder.zero_vector)
            for index, mode in enumerate(self.spec.write_modes)
            if mode in (WriteMode.ROW_LOSS, WriteMode.FIRST_LANE_LOSS)
        }
        with column_loop as column:
            row_losses = {index: variable.get() for index, variable in loss_variables.items()}
            results = emit_results(column)
            self.store_results(row, column, results, n_size and builder.create_mask(n_size - column), row_losses)
            for index, variable in loss_variables.items():
                variable.set(row_losses[index])
        self.accumulate_row_losses(row, {index: variable.get() for index, variable in loss_variables.items()})


def _group_reductions(formula: Formula) -> list[list[int]]:
    """Group the row reductions into passes, each of which depends only on earlier passes."""
    depths: list[int] = []
    nodes_by_depth: dict[int, list[int]] = {}
    for node, (op, *_) in enumerate(formula.nodes):
        depths.append(
            max((depths[argument] for argument in formula.get_arguments(node)), default=0) + (op in REDUCTIONS)
        )
        if op in REDUCTIONS:
            nodes_by_depth.setdefault(depths[node], []).append(node)
    return [nodes_by_depth[depth] for depth in sorted(nodes_by_depth)]


def find_spilled_nodes(formula: Formula) -> list[int]:
    """Return the nodes that are cheaper to store than to recompute in a later pass over the row."""
    return [node for node, (op, *_) in enumerate(formula.nodes) if op == "exp"]


def _emit_reduction_passes(
    emitter: FormulaEmitter,
    for_each_column: Callable[[], AbstractContextManager[Register]],
    load_input: Callable[[Register, int], Register],
    get_spill_address: Callable[[int, Register], Register],
    n_size: Register | None,
) -> Callable[[Register], list[Register]]:
    """Emit the passes over a row, and return a function that emits the formula's results at a column.

    `get_spill_address` takes a slot and a column. `n_size` is the row's length, or None if each lane has its own row.
    """
    builder, (formula, read_modes, _) = emitter.builder, emitter.spec
    row_invariants: dict[int, Register] = {}
    spill_slots: dict[int, int] = {}

    def load_node_values(column: Register) -> dict[int, Register]:
        return row_invariants | {
            node: get_spill_address(slot, column).load(builder.vector_type) for node, slot in spill_slots.items()
        }

    def hoist_row_invariants() -> None:
        for node, (op, *operands) in enumerate(formula.nodes):
            if op == "input":
                is_invariant = read_modes[operands[0]] in (ReadMode.SCALAR, ReadMode.ROW_BROADCAST)
            else:
                is_invariant = op not in REDUCTIONS and row_invariants.keys() >= set(formula.get_arguments(node))
            if is_invariant and node not in row_invariants:
                emitter.evaluate_nodes([node], partial(load_input, builder.to_register(0, I64)), row_invariants)

    hoist_row_invariants()
    for reductions in _group_reductions(formula):
        reducers = [_REDUCERS[formula.nodes[node][0]] for node in reductions]
        accumulators = [builder.create_variable(identity, builder.vector_type) for identity, _ in reducers]
        with for_each_column() as column:
            node_values = load_node_values(column)
            arguments = [formula.get_arguments(node)[0] for node in reductions]
            values = emitter.evaluate_nodes(arguments, partial(load_input, column), node_values)
            for slot, node in enumerate(find_spilled_nodes(formula)):
                if node in node_values and node not in row_invariants and node not in spill_slots:
                    get_spill_address(slot, column).store(node_values[node])
                    spill_slots[node] = slot
            for accumulator, value, (identity, combine) in zip(accumulators, values, reducers, strict=True):
                masked = builder.create_mask(n_size - column).select(value, identity) if n_size else value
                accumulator.set(combine(masked, accumulator.get()))
        for node, accumulator, (_, combine) in zip(reductions, accumulators, reducers, strict=True):
            row_invariants[node] = (
                emit_horizontal_reduction(accumulator.get(), combine) if n_size else accumulator.get()
            )
        hoist_row_invariants()
    return lambda column: emitter.evaluate_nodes(formula.results, partial(load_input, column), load_node_values(column))


def emit_elementwise(builder: KernelBuilder, spec: ElementwiseSpec) -> None:
    """Process one row at a time. The matrix `spill_buffer` has a row for each spilled node."""
    m_size, n_size, emitter = builder.load_extent("m"), builder.load_extent("n"), FormulaEmitter(builder, spec)
    for_each_column = partial(builder.for_each_vector, n_size)
    get_spill_address = partial(builder.get_element_address, "spill_buffer")
    with builder.for_range(m_size) as row:
        load_input = partial(emitter.load_input, None, row)
        emit_results = _emit_reduction_passes(emitter, for_each_column, load_input, get_spill_address, n_size)
        emitter.emit_row(row, for_each_column(), emit_results, n_size)


def emit_transposed_reduction(builder: KernelBuilder, spec: ElementwiseSpec) -> None:
    """For rows that fit one vector, such as a softmax of few classes.

    Blocks are transposed so that each lane has a row: no lane is idle, and a reduction needs no shuffles.
    """
    m_size, n_size, emitter = builder.load_extent("m"), builder.load_extent("n"), FormulaEmitter(builder, spec)
    vector_bytes, vector_type, first_column = builder.vector_bytes, builder.vector_type, builder.to_register(0, I64)
    allocate_block = partial(builder.allocate_stack, builder.lane_count * vector_bytes)
    input_blocks = {
        index: allocate_block() for index, mode in enumerate(spec.read_modes) if mode is not ReadMode.SCALAR
    }
    output_blocks = [allocate_block() for _ in spec.write_modes]
    spill_blocks = [allocate_block() for _ in find_spilled_nodes(spec.formula)]

    def load_input(column: Register, index: int) -> Register:
        if index in input_blocks:
            return (input_blocks[index] + column * vector_bytes).load(vector_type)
        return emitter.invariants[index]

    def get_spill_address(slot: int, column: Register) -> Register:
        return spill_blocks[slot] + column * vector_bytes

    for_each_column = partial(builder.for_range, n_size)
    with builder.for_each_vector(m_size) as first_row:
        row_count = (m_size - first_row).clamp_max(builder.lane_count)
        with builder.for_range(row_count) as lane:
            for index, block in input_blocks.items():
                (block + lane * vector_bytes).store(emitter.load_input(None, first_row + lane, first_column, index))
        for block in input_blocks.values():
            emit_transpose_in_place(builder, block)
        emit_results = _emit_reduction_passes(emitter, for_each_column, load_input, get_spill_address, None)
        with for_each_column() as column:
            for block, value in zip(output_blocks, emit_results(column), strict=True):
                (block + column * vector_bytes).store(value)
        for block in output_blocks:
            emit_transpose_in_place(builder, block)
        with builder.for_range(row_count) as lane:
            row, row_losses = first_row + lane, dict[int, Register]()
            results = [(block + lane * vector_bytes).load(vector_type) for block in output_blocks]
            emitter.store_results(row, first_column, results, builder.create_mask(n_size), row_losses)
            emitter.accumulate_row_losses(row, row_losses)
