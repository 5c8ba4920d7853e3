"""Backpropagation: derive the backward steps from the forward steps on a tape."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from flashmlp.ir.plan import (
    Buffer,
    LossAccumulator,
    Matmul,
    MatmulResult,
    RepeatColumns,
    ScatterAdd,
    SegmentSum,
    SparseMatmul,
    UniformRandom,
    View,
)
from flashmlp.ir.tape import Assign, Step, Tape, read_buffer, read_matmul
from flashmlp.symbolic import (
    REDUCTIONS,
    Operand,
    Value,
    compute_gradients,
    find_leaf_sources,
    rewrite_graph,
    row_sum,
    sort_topologically,
    to_value,
)

type Stores = list[tuple[View | LossAccumulator, Value]]
type Gradients = dict[View | MatmulResult, Value]  # By the source of a formula's leaf.


@dataclass
class BackwardPass:
    """Appends the backward steps to `tape`.

    `parameter_gradients` receives, for each parameter in `requires_grad`, the reduction over the batch that computes
    its gradient.
    """

    tape: Tape
    requires_grad: set[Buffer]
    parameter_gradients: dict[Buffer, Matmul | ScatterAdd] = field(default_factory=dict)
    _gradient_buffers: dict[Buffer, Buffer] = field(default_factory=dict)
    # A matmul that contributes to a buffer's gradient is deferred, to be fused with the formula that reads it.
    _deferred_matmuls: dict[Buffer, Matmul] = field(default_factory=dict)

    def backpropagate(self, results: Iterable[tuple[Value, Operand]], reported_loss: Value | None = None) -> None:
        """Backpropagate from each (value, grad_output) of `results`, and add `reported_loss` to the epoch's loss."""
        forward_steps = list(self.tape.steps)
        for step in forward_steps:
            if self.requires_grad.intersection(_get_differentiable_inputs(step)):
                self.requires_grad.add(_get_destination(step).buffer)
        for value, grad_output in results:
            loss_stores: Stores = []
            if reported_loss is not None:
                loss_stores.append((LossAccumulator(reported_loss.width), reported_loss))
            self._emit_gradients(self._filter_required(compute_gradients(value, grad_output)), None, loss_stores)
        for step in reversed(forward_steps):
            out = _get_destination(step).buffer
            if out in self._gradient_buffers or out in self._deferred_matmuls:
                self._differentiate_step(step)

    def materialize_gradient(self, buffer: Buffer) -> Buffer:
        """Emit any deferred contribution to the gradient of `buffer`, and return the buffer that holds it."""
        matmul = self._deferred_matmuls.pop(buffer, None)
        if matmul or buffer not in self._gradient_buffers:
            self._emit_gradients({buffer.view: read_matmul(matmul) if matmul else to_value(0)}, matmul)
        return self._gradient_buffers[buffer]

    def _set_parameter_gradient(self, parameter: Buffer, reduction: Matmul | ScatterAdd) -> None:
        # A parameter's update is fused with one reduction, so a second use would replace the first one's gradient.
        if parameter in self.parameter_gradients:
            raise NotImplementedError(
                f"The parameter {parameter.name!r} is used more than once, and summing its gradients is not supported."
            )
        self.parameter_gradients[parameter] = reduction

    def _differentiate_step(self, step: Step) -> None:
        if isinstance(step, Assign):
            self._differentiate_assign(step)
        elif isinstance(step, SparseMatmul):
            self._set_parameter_gradient(step.weights, ScatterAdd(self.materialize_gradient(step.out), step.weights))
        elif isinstance(step, RepeatColumns) and step.table:
            scatter = ScatterAdd(self.materialize_gradient(step.out), step.table, step.source)
            self._set_parameter_gradient(step.table, scatter)
        else:
            gradient = self.materialize_gradient(step.out)
            self.tape.steps.append(SegmentSum(gradient, segment_sums := self.tape.create_buffer(step.source.width)))
            self._emit_gradients({step.source.view: read_buffer(segment_sums)}, None)

    def _differentiate_assign(self, step: Assign) -> None:
        out, value = _get_destination(step), step.stores[0][1]
        derivatives, column_addends = self._compute_local_derivatives(step) if step.matmul else ({}, [])

        def apply_chain_rule(grad_output: Value) -> Gradients:
            if not step.matmul:
                return self._filter_required(compute_gradients(value, grad_output))
            scaled = {derivative: grad_output * derivative for derivative in derivatives.values()}
            return {source: scaled[derivative] for source, derivative in derivatives.items()}

        matmul = self._deferred_matmuls.get(out.buffer) if out.is_whole else None
        if matmul:
            accumulated = self._gradient_buffers.get(out.buffer)
            partial_gradients = apply_chain_rule(read_matmul(matmul) + (read_buffer(accumulated) if accumulated else 0))
        if matmul and _can_fuse_with_matmul(partial_gradients):
            del self._deferred_matmuls[out.buffer]
        else:
            gradient_view = self.materialize_gradient(out.buffer).view.slice_columns(out.start, out.width)
            matmul, partial_gradients = None, apply_chain_rule(read_buffer(gradient_view))
        gradient_buffers = self._emit_gradients(partial_gradients, matmul, width=out.width)
        if step.matmul and step.matmul.left and MatmulResult() in partial_gradients:
            x, weights = step.matmul.left, step.matmul.right
            gradient = gradient_buffers[partial_gradients[MatmulResult()]]
            self._emit_gradients(dict.fromkeys(column_addends, row_sum(read_buffer(gradient))), None)
            if weights in self.requires_grad:
                self._set_parameter_gradient(weights, Matmul(x, gradient, transpose_left=True))
            if x in self._deferred_matmuls:
                self.materialize_gradient(x)
            if x in self.requires_grad:
                self._deferred_matmuls[x] = Matmul(gradient, weights, transpose_right=True)

    def _compute_local_derivatives(self, step: Assign) -> tuple[Gradients, list[View | MatmulResult]]:
        """Return the local derivatives of a formula with a matmul, and the single columns that it adds to the matmul.

        The derivatives read only stored values: the forward step is extended to store those that can't be computed from
        its output.
        """
        out, value = _get_destination(step), step.stores[0][1]
        derivatives, stored_derivatives = self._filter_required(compute_gradients(value)), dict[Value, Value]()
        column_addends = [source for source, derivative in derivatives.items() if derivative.op == "row_sum"]
        for source in column_addends:
            if derivatives.pop(source).args[0] is not derivatives[MatmulResult()]:
                raise NotImplementedError("In a formula with a matmul, a single-column operand must be an addend.")
        for derivative in dict.fromkeys(derivatives.values()):
            (rewritten,) = rewrite_graph([derivative], lambda node: read_buffer(out) if node is value else None)
            if any(isinstance(source, MatmulResult | UniformRandom) for source in find_leaf_sources(rewritten)):
                derivative_buffer = self.tape.create_buffer(out.width)
                step.stores.append((derivative_buffer.view, derivative))
                rewritten = read_buffer(derivative_buffer)
            stored_derivatives[derivative] = rewritten
        return {source: stored_derivatives[derivative] for source, derivative in derivatives.items()}, column_addends

    def _filter_required(self, partial_gradients: Gradients) -> Gradients:
        return {
            source: partial_gradient
            for source, partial_gradient in partial_gradients.items()
            if isinstance(source, MatmulResult) or (isinstance(source, View) and source.buffer in self.requires_grad)
        }

    def _emit_gradients(
        self,
        partial_gradients: Gradients,
        matmul: Matmul | None,
        extra_stores: Stores | None = None,
        width: int = 1,
    ) -> dict[Value, Buffer]:
        """Append one step that stores or accumulates each gradient. Return the buffers that matmuls will read."""
        stores, gradient_buffers = extra_stores or [], dict[Value, Buffer]()
        row_gradients = {
            source: gradient
            for source, gradient in partial_gradients.items()
            if isinstance(source, View) and source.buffer.row_count is None
        }
        for buffer in dict.fromkeys(view.buffer for view in row_gradients):
            views = [view for view in row_gradients if view.buffer == buffer]
            is_first_write = buffer not in self._gradient_buffers
            if is_first_write:
                self._gradient_buffers[buffer] = self.tape.create_buffer(buffer.width)
                if sum(view.width for view in views) != buffer.width:
                    self.tape.steps.append(Assign([(self._gradient_buffers[buffer].view, to_value(0))]))
            for view in views:
                destination = view._replace(buffer=self._gradient_buffers[buffer])
                stores.append((destination, row_gradients[view] + (0 if is_first_write else read_buffer(destination))))
        for source, gradient in partial_gradients.items():
            if source in row_gradients:
                continue
            payload = gradient.payload
            if gradient not in gradient_buffers and isinstance(payload, View) and payload.is_whole:
                gradient_buffers[gradient] = payload.buffer
            elif gradient not in gradient_buffers:
                gradient_buffers[gradient] = self.tape.create_buffer(
                    source.width if isinstance(source, View) else width
                )
                stores.append((gradient_buffers[gradient].view, gradient))
            if isinstance(source, View):
                self._set_parameter_gradient(source.buffer, Matmul(None, gradient_buffers[gradient]))
        if stores:
            self.tape.steps.append(Assign(stores, matmul))
        return gradient_buffers


def _can_fuse_with_matmul(partial_gradients: Gradients) -> bool:
    return not any(value.op in REDUCTIONS for value in sort_topologically(partial_gradients.values())) and all(
        view.is_whole or view.width > 1
        for view in [*partial_gradients, *find_leaf_sources(*partial_gradients.values())]
        if isinstance(view, View)
    )


def _get_destination(step: Step) -> View:
    out = step.stores[0][0] if isinstance(step, Assign) else step.out.view
    assert isinstance(out, View)
    return out


def _get_differentiable_inputs(step: Step) -> list[Buffer | None]:
    if isinstance(step, Assign):
        buffers = [source.buffer for source in find_leaf_sources(step.stores[0][1]) if isinstance(source, View)]
        return [*buffers, *(step.matmul[:2] if step.matmul else ())]
    if isinstance(step, SparseMatmul):
        return [step.weights]
    return [step.table if isinstance(step, RepeatColumns) and step.table else step.source]
