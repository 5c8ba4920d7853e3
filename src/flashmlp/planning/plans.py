"""Build an architecture's plans: for prediction, for vector-Jacobian products and for training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from flashmlp.formulas.losses import PREDICTION, split_columns
from flashmlp.formulas.optimizers import UPDATE_RULES, get_rule_signature
from flashmlp.ir.plan import Buffer, ColumnIndex, LossAccumulator, Matmul, Plan, ScatterAdd, View
from flashmlp.ir.tape import Assign, Parameter, Tape, read_buffer, read_matmul, read_setting
from flashmlp.model.architecture import INPUT_LAYER, OUTPUT_LAYER, Architecture
from flashmlp.planning.backward import BackwardPass, Stores
from flashmlp.planning.lowering import SymbolicChain, lower_tape
from flashmlp.symbolic import Value, create_leaf, minimum, row_sum, sign, sqrt, to_value

LOSS, INPUT_GRADIENTS = "loss", "input_gradients"


def get_layer_output_name(name: str) -> str:
    """Return the output name under which `build_forward_plan` provides a layer's output."""
    return f"layer {name}"


@dataclass(frozen=True)
class StepConfig:
    """The structure of a training step. Its hyperparameter values are settings, passed at run time."""

    rule: str
    has_sample_weight: bool = False
    has_label_smoothing: bool = False
    has_l1_penalty: bool = False
    has_l2_penalty: bool = False
    has_weight_decay: bool = False
    has_gradient_clipping: bool = False
    has_dropout: bool = True
    rate_factors: tuple[tuple[str, float], ...] = ()  # Learning rate factors by parameter role.
    use_fan_in_rates: bool = False  # Whether a weight matrix's learning rate is divided by sqrt(fan_in).


@lru_cache(maxsize=128)
def build_forward_plan(
    architecture: Architecture, output_names: tuple[str, ...] = (PREDICTION,), is_sparse: bool = False
) -> Plan:
    """Return the plan that computes `output_names`.

    Each is PREDICTION, a distribution parameter, a `get_layer_output_name`, or LOSS: each row's loss on "y".
    """
    tape, layer_outputs = architecture.record_forward(is_sparse=is_sparse)
    inputs, outputs = [layer_outputs[INPUT_LAYER]], []
    output_blocks = {get_layer_output_name(name): [read_buffer(buffer)] for name, buffer in layer_outputs.items()}
    output_blocks |= _compute_outputs(architecture, layer_outputs[OUTPUT_LAYER])
    if LOSS in output_names:
        inputs.append(target := _create_target_buffer(architecture))
        loss = _compute_row_loss(architecture, layer_outputs[OUTPUT_LAYER], target, has_label_smoothing=False)
        output_blocks[LOSS] = [loss]
    for name in output_names:
        blocks = output_blocks[name]
        outputs.append(tape.concatenate_values(blocks, Buffer(name, None, sum(block.width for block in blocks))))
    return lower_tape(tape, inputs, outputs)


@lru_cache(maxsize=32)
def build_copy_plan(width: int) -> Plan:
    """Return the plan that copies the input "x", converting it to the back end's format."""
    return lower_tape(Tape(), [x := Buffer("x", None, width)], [x])


@lru_cache(maxsize=32)
def build_loss_plan(architecture: Architecture) -> Plan:
    """Return the plan that computes LOSS from the logits, which are its input "x"."""
    tape, target = Tape(), _create_target_buffer(architecture)
    logits = Buffer("x", None, architecture.layer_widths[OUTPUT_LAYER])
    loss = _compute_row_loss(architecture, logits, target, has_label_smoothing=False)
    return lower_tape(tape, [logits, target], [tape.concatenate_values([loss], Buffer(LOSS, None, 1))])


@lru_cache(maxsize=32)
def build_vjp_plan(architecture: Architecture) -> Plan:
    """Return the plan of INPUT_GRADIENTS: each row's gradient of sum(grad_output * prediction) by "x"."""
    tape, layer_outputs = architecture.record_forward()
    x, grad_output = layer_outputs[INPUT_LAYER], Buffer("grad_output", None, architecture.output_count)
    prediction = _compute_outputs(architecture, layer_outputs[OUTPUT_LAYER])[PREDICTION]
    backward = BackwardPass(tape, {x})
    grad_output_blocks = split_columns(read_buffer(grad_output), [block.width for block in prediction])
    backward.backpropagate(zip(prediction, grad_output_blocks, strict=True))
    gradient = read_buffer(backward.materialize_gradient(x))
    output = tape.concatenate_values([gradient], Buffer(INPUT_GRADIENTS, None, x.width))
    return lower_tape(tape, [x, grad_output], [output])


@lru_cache(maxsize=64)
def build_training_plan(architecture: Architecture, config: StepConfig, is_sparse: bool = False) -> Plan:
    """Return the plan of one optimizer step on the inputs "x", "y" and, with sample weights, "weight".

    Its settings are "loss_scale", the factor from the batch's summed loss to its mean; "row_count", the factor from
    that mean to the accumulated loss; "dropout_factor", which multiplies every dropout rate; those of the update rule;
    and those of the features that `config` enables.
    """
    tape, layer_outputs = architecture.record_forward(is_training=config.has_dropout, is_sparse=is_sparse)
    inputs, grad_output = [layer_outputs[INPUT_LAYER], _create_target_buffer(architecture)], read_setting("loss_scale")
    loss = _compute_row_loss(architecture, layer_outputs[OUTPUT_LAYER], inputs[1], config.has_label_smoothing)
    if config.has_sample_weight:
        inputs.append(Buffer("weight", None, 1))
        loss = loss * read_buffer(inputs[2])
    trainable = [parameter for parameter in tape.parameters if parameter.role != "fixed"]
    backward = BackwardPass(tape, {*(parameter.buffer for parameter in trainable), *tape.norm_terms.values()})
    backward.backpropagate([(loss, grad_output)], reported_loss=loss * (grad_output * read_setting("row_count")))

    norm_stage: list[SymbolicChain] = []
    gradients = [_build_gradient(tape, backward, parameter, config, norm_stage) for parameter in trainable]
    stages = [norm_stage]
    if config.has_gradient_clipping:
        gradients = _clip_gradients(tape, gradients, stages)
    stages.append(
        [_build_update(parameter, gradient, config) for parameter, gradient in zip(trainable, gradients, strict=True)]
    )
    return lower_tape(tape, inputs, [], stages)


def _create_target_buffer(architecture: Architecture) -> Buffer:
    return Buffer("y", None, 1 if architecture.loss.takes_class_indices else architecture.output_count)


def _compute_outputs(architecture: Architecture, logits: Buffer) -> dict[str, list[Value]]:
    return architecture.loss.compute_outputs(read_buffer(logits))


def _compute_row_loss(architecture: Architecture, logits: Buffer, target: Buffer, has_label_smoothing: bool) -> Value:
    loss, y, class_count = architecture.loss, read_buffer(target), 2
    if loss.takes_class_indices:
        y, class_count = to_value(create_leaf(ColumnIndex(logits.width), logits.width) == y), logits.width
    if has_label_smoothing:
        smoothing = read_setting("label_smoothing")
        y = y * (1 - smoothing) + smoothing / read_setting(float(class_count))
    return row_sum(loss.compute(read_buffer(logits), y, read_setting))


@dataclass(frozen=True)
class _Gradient:
    """A parameter's gradient: `value`, evaluated in an operation with `matmul` after `steps` have run."""

    shape_buffer: Buffer  # Any buffer of the gradient's shape.
    value: Value
    matmul: Matmul | None = None
    steps: tuple[Assign | ScatterAdd, ...] = ()
    penalty: Value | None = None

    def build_chain(self, stores: Sequence[tuple[View, Value]]) -> SymbolicChain:
        all_stores: Stores = [*stores]
        if self.penalty is not None:
            all_stores.append((LossAccumulator(self.shape_buffer.width), self.penalty * read_setting("row_count")))
        return [*self.steps, Assign(all_stores, self.matmul)]


def _build_gradient(
    tape: Tape, backward: BackwardPass, parameter: Parameter, config: StepConfig, norm_stage: list[SymbolicChain]
) -> _Gradient:
    """Return the gradient with its penalty terms. Chains that must precede it are added to `norm_stage`."""
    buffer, reduction = parameter.buffer, backward.parameter_gradients.get(parameter.buffer)
    if isinstance(reduction, ScatterAdd):
        out = tape.create_buffer(buffer.width, buffer.row_count)
        gradient = _Gradient(
            buffer, read_buffer(out), steps=(Assign([(out.view, to_value(0))]), replace(reduction, out=out))
        )
    else:
        gradient = _Gradient(buffer, read_matmul(reduction) if reduction else to_value(0), reduction)
    weights, value, penalty = read_buffer(buffer), gradient.value, to_value(0)
    if buffer in tape.norm_terms:
        norm_reduction = backward.parameter_gradients[tape.norm_terms[buffer]]
        norm_gradient = tape.create_buffer(buffer.width, row_count=1)
        assert isinstance(norm_reduction, Matmul)
        norm_stage.append([Assign([(norm_gradient.view, read_matmul(norm_reduction))], norm_reduction)])
        value = value - weights * read_buffer(norm_gradient)
    if config.has_l2_penalty and parameter.role == "weight":
        value, penalty = value + read_setting("l2") * weights, penalty + 0.5 * read_setting("l2") * (weights * weights)
    if config.has_l1_penalty and parameter.role == "weight":
        value, penalty = value + read_setting("l1") * sign(weights), penalty + read_setting("l1") * abs(weights)
    return replace(gradient, value=value, penalty=None if penalty.equals(0) else penalty)


def _clip_gradients(tape: Tape, gradients: Sequence[_Gradient], stages: list[list[SymbolicChain]]) -> list[_Gradient]:
    """Append the stages that store every gradient and compute their global norm. Return the clipped gradients."""
    norm, gradient_buffers, chains, sum_steps = tape.create_buffer(1, row_count=1), [], [], list[Assign | ScatterAdd]()
    for gradient in gradients:
        buffer = tape.create_buffer(gradient.shape_buffer.width, gradient.shape_buffer.row_count)
        squared_row_norms = tape.create_buffer(1, buffer.row_count)
        norm_step = Assign([(squared_row_norms.view, row_sum(read_buffer(buffer) ** 2))])
        chains.append([*gradient.build_chain([(buffer.view, gradient.value)]), norm_step])
        column_sum = Matmul(None, squared_row_norms)
        sum_steps.append(
            Assign([(norm.view, read_matmul(column_sum) + (read_buffer(norm) if sum_steps else 0))], column_sum)
        )
        gradient_buffers.append(buffer)
    factor_step = Assign([(norm.view, minimum(1, read_setting("clip_norm") / sqrt(read_buffer(norm))))])
    stages += [chains, [[*sum_steps, factor_step]]]
    return [_Gradient(buffer, read_buffer(buffer) * read_buffer(norm)) for buffer in gradient_buffers]


def _build_update(parameter: Parameter, gradient: _Gradient, config: StepConfig) -> SymbolicChain:
    buffer, rule = parameter.buffer, UPDATE_RULES[config.rule]
    state_names, setting_names = get_rule_signature(rule)
    state_buffers = [buffer._replace(space=name) for name in state_names]
    settings = {name: read_setting(name) for name in setting_names}
    factor = dict(config.rate_factors).get(parameter.role, 1.0)
    rate = read_setting("learning_rate") if factor == 1 else read_setting("learning_rate") * read_setting(factor)
    if "learning_rate" in settings:
        uses_fan_in = config.use_fan_in_rates and parameter.role == "weight"
        settings["learning_rate"] = rate * read_setting((buffer.row_count or 1) ** -0.5) if uses_fan_in else rate
    increment, *new_state = map(to_value, rule(gradient.value, *map(read_buffer, state_buffers), **settings))
    stores = [(state_buffer.view, value) for state_buffer, value in zip(state_buffers, new_state, strict=True)]
    if not increment.equals(0):
        has_decay = config.has_weight_decay and parameter.role in ("weight", "embedding", "gate")
        decay_factor = 1 - rate * read_setting("weight_decay") if has_decay else 1
        stores.append((buffer.view, read_buffer(buffer) * decay_factor + increment))
    return gradient.build_chain(stores)
