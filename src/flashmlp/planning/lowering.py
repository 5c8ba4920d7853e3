"""Lower a tape's symbolic steps to a plan: scalar hoisting and dead-code elimination."""

from collections.abc import Sequence

from flashmlp.ir.plan import (
    Buffer,
    Compute,
    Matmul,
    Plan,
    RowOperation,
    Scalar,
    ScatterAdd,
    Stage,
    View,
    get_read_buffers,
    get_written_buffers,
)
from flashmlp.ir.tape import Assign, Setting, Tape, read_buffer, read_matmul
from flashmlp.symbolic import Formula, Value, create_leaf, find_leaf_sources, rewrite_graph, sort_topologically
from flashmlp.symbolic.value import COMPARISONS

SymbolicChain = list[Assign | ScatterAdd]


def lower_tape(
    tape: Tape,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    update_stages: Sequence[Sequence[SymbolicChain]] = (),
) -> Plan:
    hoister = _ScalarHoister()

    def lower_step[T](step: Assign | T) -> Compute | T:
        return _lower_assign(step, hoister) if isinstance(step, Assign) else step

    def lower_stages(stages: Sequence[Sequence[SymbolicChain]]) -> tuple[Stage, ...]:
        return tuple(tuple(tuple(map(lower_step, chain)) for chain in stage) for stage in stages if stage)

    row_operations: list[RowOperation] = [lower_step(step) for step in tape.steps]
    setup_stages, lowered_update_stages = lower_stages(_build_norm_stages(tape)), lower_stages(update_stages)
    settings = find_leaf_sources(*hoister.values)
    return Plan(
        inputs=tuple(buffer for buffer in inputs if buffer != tape.sparse_input),
        setup_stages=setup_stages,
        row_operations=tuple(_eliminate_dead_code(row_operations, outputs) if outputs else row_operations),
        update_stages=lowered_update_stages,
        outputs=tuple(outputs),
        scalars=Formula.from_values(hoister.values, settings),
        settings=tuple(setting.source for setting in settings),
        sparse_width=tape.sparse_input.width if tape.sparse_input else None,
    )


def _build_norm_stages(tape: Tape) -> list[list[SymbolicChain]]:
    """Return the stages that square the weights and sum their columns."""
    square_stage: list[SymbolicChain] = []
    sum_stage: list[SymbolicChain] = []
    for weights, norm_term in tape.norm_terms.items():
        column_sum = Matmul(None, tape.create_buffer(weights.width, weights.row_count))
        square_stage.append([Assign([(column_sum.right.view, read_buffer(weights) ** 2)])])
        sum_stage.append([Assign([(norm_term.view, -0.5 * read_matmul(column_sum))], column_sum)])
    return [square_stage, sum_stage]


class _ScalarHoister:
    """Hoists subexpressions that depend only on settings, so that they are evaluated once a step in float64."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._scalar_indices: dict[object, int] = {}

    def hoist_scalars(self, results: Sequence[Value]) -> list[Value]:
        # An invariant that reads no setting is a constant, and stays in the formula.
        invariants, hoistable = set[Value](), set[Value]()
        candidates = list(results)
        for value in sort_topologically(results):
            if isinstance(value.payload, Setting) or (
                value.op != "leaf" and value.op not in COMPARISONS and invariants.issuperset(value.args)
            ):
                invariants.add(value)
                if value.op == "leaf" or hoistable.intersection(value.args):
                    hoistable.add(value)
            else:
                candidates += value.args
        hoisted = {value: self._create_scalar_leaf(value) for value in candidates if value in hoistable}
        return rewrite_graph(results, hoisted.get)

    def _create_scalar_leaf(self, value: Value) -> Value:
        settings = find_leaf_sources(value)
        index = self._scalar_indices.setdefault((Formula.from_values([value], settings), *settings), len(self.values))
        if index == len(self.values):
            self.values.append(value)
        return create_leaf(Scalar(index))


def _lower_assign(step: Assign, hoister: _ScalarHoister) -> Compute:
    writes = tuple(destination for destination, _ in step.stores)
    values = hoister.hoist_scalars([value for _, value in step.stores])
    reads, views = tuple(find_leaf_sources(*values)), [view for view in writes if isinstance(view, View)]
    width = max(*(view.width for view in views), *(value.width for value in sort_topologically(values)))
    row_count = views[0].buffer.row_count if views else None
    return Compute(Formula.from_values(values, reads), reads, writes, step.matmul, row_count, width)


def _eliminate_dead_code(operations: Sequence[RowOperation], outputs: Sequence[Buffer]) -> list[RowOperation]:
    live_buffers: set[object] = set(outputs)
    live_operations = []
    for op in reversed(operations):
        if live_buffers.intersection(get_written_buffers(op)):
            live_operations.append(op)
            live_buffers.update(get_read_buffers(op), (isinstance(op, Compute) and op.matmul) or ())
    return live_operations[::-1]
