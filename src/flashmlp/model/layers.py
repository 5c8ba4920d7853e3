"""Layers. Each records its forward steps on a tape; the backward steps are derived."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from flashmlp.errors import FlashMLPError, check_integer, check_number
from flashmlp.formulas import transforms
from flashmlp.formulas.activations import ActivationFunction, ActivationLike, unit
from flashmlp.formulas.initializers import Matrix
from flashmlp.formulas.losses import split_columns
from flashmlp.ir.plan import Buffer
from flashmlp.ir.tape import Tape, read_buffer, read_setting
from flashmlp.public import mark_public
from flashmlp.symbolic import Value, row_sum, to_value

type ParameterValues = Mapping[str, Matrix]
type InitialValues = Mapping[str, Matrix | float]
type InputSampler = Callable[[], Matrix]


@dataclass(frozen=True)
class Layer(ABC):
    """`inputs` names the layers that this one reads, where "input" is the data. The default is the previous one."""

    _: KW_ONLY
    name: str = ""
    inputs: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        self._set_field("inputs", (self.inputs,) if isinstance(self.inputs, str) else tuple(self.inputs))
        if not all(isinstance(name, str) for name in (self.name, *self.inputs)):
            raise FlashMLPError(f"A layer's name and inputs must be strings, not {self.name!r} and {self.inputs!r}.")
        if len(self.inputs) > 1 and not isinstance(self, Add | Concat):
            raise FlashMLPError(f"{type(self).__name__} takes one input; combine several with Add or Concat.")
        for field_name, value in self.validate_fields().items():
            self._set_field(field_name, value)

    def _set_field(self, field_name: str, value: object) -> None:
        object.__setattr__(self, field_name, value)

    def validate_fields(self) -> dict[str, object]:
        """Return the subclass's fields, validated and normalized."""
        return {}

    @abstractmethod
    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer: ...

    def initialize_parameters(
        self, parameters: ParameterValues, rng: np.random.Generator, sample_inputs: InputSampler
    ) -> InitialValues:
        """Return the nonzero initial values. `sample_inputs` returns the layer's input on sampled training rows."""
        return {}


def _apply_activation(tape: Tape, activation: ActivationFunction, z: Sequence[Value], width: int) -> Value:
    settings = {name: read_setting(value) for name, value in activation.settings}
    settings |= {
        name: read_buffer(tape.create_parameter(name, width, "activation")) for name in activation.learned_parameters
    }
    return activation(*z, **settings)


@mark_public
@dataclass(frozen=True)
class Dense(Layer):
    """activation(x @ weight + bias), then dropout."""

    width: int
    activation: ActivationLike = "relu"
    dropout: float = 0.0

    def validate_fields(self) -> dict[str, object]:
        return {
            "width": check_integer("A layer's width", self.width),
            "activation": unit(self.activation),
            "dropout": check_number("dropout", self.dropout, 0, 1),
        }

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        activation = unit(self.activation)
        weight = tape.create_parameter("weight", self.width * activation.pieces, "weight", row_count=x.width)
        bias = read_buffer(tape.create_parameter("bias", weight.width, "bias"))
        weighted_sum, matmul = tape.record_matmul(x, weight)
        z = [weighted_sum + bias]
        if activation.definition.is_radial:
            # |x - w|^2 = -2 (x.w - |x|^2 / 2 - |w|^2 / 2): as unscaled addends, the three terms have one gradient.
            input_norm_term = read_buffer(tape.assign_buffer(-0.5 * row_sum(read_buffer(x) ** 2)))
            z = [(weighted_sum + input_norm_term + tape.create_norm_term(weight)) * read_setting(-2 / x.width), bias]
        elif activation.pieces > 1:
            pre_activations = read_buffer(tape.assign_buffer(z[0], matmul))
            z, matmul = split_columns(pre_activations, [self.width] * activation.pieces), None
        value = tape.apply_dropout(_apply_activation(tape, activation, z, self.width), self.dropout, self.width)
        return tape.assign_buffer(value, matmul, self.width)

    def initialize_parameters(
        self, parameters: ParameterValues, rng: np.random.Generator, sample_inputs: InputSampler
    ) -> InitialValues:
        return unit(self.activation).learned_parameters


@mark_public
@dataclass(frozen=True)
class Activation(Layer):
    """An activation function without weights, for use after LayerNorm or Add."""

    activation: ActivationLike = "relu"

    def validate_fields(self) -> dict[str, object]:
        activation = unit(self.activation)
        if activation.pieces > 1 or activation.definition.is_radial:
            raise FlashMLPError(f"{activation.name} needs a weight matrix; use Dense instead of Activation.")
        return {"activation": activation}

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        return tape.assign_buffer(
            _apply_activation(tape, unit(self.activation), [read_buffer(x)], x.width), width=x.width
        )

    def initialize_parameters(
        self, parameters: ParameterValues, rng: np.random.Generator, sample_inputs: InputSampler
    ) -> InitialValues:
        return unit(self.activation).learned_parameters


@mark_public
@dataclass(frozen=True)
class Dropout(Layer):
    """Zeroes the fraction `rate` of its input in training. As the first layer, it applies input dropout."""

    rate: float

    def validate_fields(self) -> dict[str, object]:
        return {"rate": check_number("dropout", self.rate, 0, 1)}

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        return (
            tape.assign_buffer(tape.apply_dropout(read_buffer(x), self.rate, x.width))
            if tape.is_training and self.rate
            else x
        )


@mark_public
@dataclass(frozen=True)
class LayerNorm(Layer):
    """Normalizes each row to a mean of 0 and a variance of 1, then applies a learned gain and shift."""

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        gain, shift = tape.create_parameter("gain", x.width, "scale"), tape.create_parameter("shift", x.width, "bias")
        return tape.assign_buffer(
            transforms.layer_norm(read_buffer(x), read_buffer(gain), read_buffer(shift), read_setting(1 / x.width))
        )

    def initialize_parameters(
        self, parameters: ParameterValues, rng: np.random.Generator, sample_inputs: InputSampler
    ) -> InitialValues:
        return {"gain": 1.0}


@mark_public
@dataclass(frozen=True)
class Add(Layer):
    """The sum of its inputs: a residual connection."""

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        if not other_inputs or any(other.width != x.width for other in other_inputs):
            widths = [buffer.width for buffer in (x, *other_inputs)]
            raise FlashMLPError(f"Add needs two or more inputs of one width; {self.name!r} has the widths {widths}.")
        return tape.assign_buffer(to_value(sum(map(read_buffer, other_inputs), read_buffer(x))))


@mark_public
@dataclass(frozen=True)
class Concat(Layer):
    """The concatenation of its inputs: a skip connection."""

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        return tape.concatenate_values([read_buffer(buffer) for buffer in (x, *other_inputs)]) if other_inputs else x


@mark_public
@dataclass(frozen=True)
class Columns(Layer):
    """The columns from `first` up to, but not including, `stop`."""

    first: int
    stop: int

    def validate_fields(self) -> dict[str, object]:
        first = check_integer("Columns.first", self.first, 0)
        return {"first": first, "stop": check_integer("Columns.stop", self.stop, first + 1)}

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        view = x.view.slice_columns(self.first, self.stop - self.first)
        return x if view.is_whole else tape.assign_buffer(read_buffer(view))


@mark_public
@dataclass(frozen=True)
class Scale(Layer):
    """A learned factor for each column, which acts as a soft feature selection."""

    gain: float = 1.0

    def validate_fields(self) -> dict[str, object]:
        return {"gain": check_number("gain", self.gain, exclude_minimum=True)}

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        return tape.assign_buffer(read_buffer(x) * read_buffer(tape.create_parameter("gain", x.width, "gate")))

    def initialize_parameters(
        self, parameters: ParameterValues, rng: np.random.Generator, sample_inputs: InputSampler
    ) -> InitialValues:
        return {"gain": self.gain}


@mark_public
@dataclass(frozen=True)
class RobustScale(Layer):
    """Centers each column on its median in the training rows, and divides by its interquartile range."""

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        center, factor = (read_buffer(tape.create_parameter(name, x.width, "fixed")) for name in ("centre", "factor"))
        return tape.assign_buffer((read_buffer(x) - center) * factor)

    def initialize_parameters(
        self, parameters: ParameterValues, rng: np.random.Generator, sample_inputs: InputSampler
    ) -> InitialValues:
        center, factor = transforms.fit_robust_scaling(sample_inputs())
        return {"centre": center, "factor": factor}


@mark_public
@dataclass(frozen=True)
class SmoothClip(Layer):
    """Bounds outliers: x / sqrt(1 + (x / limit)^2)."""

    limit: float = 3.0

    def validate_fields(self) -> dict[str, object]:
        return {"limit": check_number("limit", self.limit, exclude_minimum=True)}

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        return tape.assign_buffer(transforms.smooth_clip(read_buffer(x), read_setting(self.limit)))


@mark_public
@dataclass(frozen=True)
class Embedding(Layer):
    """A learned vector of length `size` for each category. Column i holds integer codes below `levels[i]`."""

    levels: Sequence[int]
    size: int = 8

    def validate_fields(self) -> dict[str, object]:
        levels = tuple(check_integer("Each of Embedding.levels", count) for count in self.levels)
        check_number("The sum of Embedding.levels", sum(levels), 1, 2**24)  # Indices must be exact in float32.
        return {"levels": levels, "size": check_integer("size", self.size)}

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        if len(self.levels) != x.width:
            raise FlashMLPError(f"{self.name!r} has levels for {len(self.levels)} columns but its input has {x.width}.")
        row_offsets, level_counts = (
            read_buffer(tape.create_parameter(name, x.width, "fixed")) for name in ("first", "count")
        )
        table = tape.create_parameter("table", self.size, "embedding", row_count=sum(self.levels))
        return tape.repeat_columns(
            tape.assign_buffer(transforms.compute_embedding_index(read_buffer(x), row_offsets, level_counts)),
            self.size,
            table,
        )

    def initialize_parameters(
        self, parameters: ParameterValues, rng: np.random.Generator, sample_inputs: InputSampler
    ) -> InitialValues:
        level_counts = np.array(self.levels, float)
        row_offsets, table = np.cumsum(level_counts) - level_counts, rng.normal(0, 0.5, parameters["table"].shape)
        table[row_offsets.astype(int)] = 0  # Code 0 also encodes unseen categories, so it starts at zero.
        return {"first": row_offsets, "count": level_counts, "table": table}


@mark_public
@dataclass(frozen=True)
class Periodic(Layer):
    """`size` cosines of each column, with learned frequencies whose initial standard deviation is `frequency`."""

    size: int = 8
    frequency: float = 0.5

    def validate_fields(self) -> dict[str, object]:
        return {"size": check_integer("size", self.size), "frequency": check_number("frequency", self.frequency)}

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        repeated = tape.repeat_columns(x, self.size)
        frequency, phase = (
            read_buffer(tape.create_parameter(name, repeated.width, "periodic")) for name in ("frequency", "phase")
        )
        return tape.assign_buffer(transforms.periodic_embedding(read_buffer(repeated), frequency, phase))

    def initialize_parameters(
        self, parameters: ParameterValues, rng: np.random.Generator, sample_inputs: InputSampler
    ) -> InitialValues:
        shape = parameters["phase"].shape
        return {"frequency": rng.normal(0, self.frequency, shape), "phase": rng.uniform(-math.pi, math.pi, shape)}


@mark_public
@dataclass(frozen=True)
class PiecewiseLinear(Layer):
    """Encodes each column as one clipped linear function for each of `bins` quantile ranges.

    The next dense layer combines them, and so learns a piecewise-linear function of the column.
    """

    bins: int = 16

    def validate_fields(self) -> dict[str, object]:
        return {"bins": check_integer("bins", self.bins)}

    def forward(self, tape: Tape, x: Buffer, *other_inputs: Buffer) -> Buffer:
        repeated = tape.repeat_columns(x, self.bins)
        bin_center, inverse_half_width = (
            read_buffer(tape.create_parameter(name, repeated.width, "fixed")) for name in ("middle", "steepness")
        )
        return tape.assign_buffer(
            transforms.piecewise_linear_encoding(read_buffer(repeated), bin_center, inverse_half_width)
        )

    def initialize_parameters(
        self, parameters: ParameterValues, rng: np.random.Generator, sample_inputs: InputSampler
    ) -> InitialValues:
        edges = np.stack([transforms.compute_bin_edges(column, self.bins) for column in sample_inputs().T])
        half_widths = np.diff(edges).ravel() / 2
        return {
            "middle": edges[:, :-1].ravel() + half_widths,
            "steepness": (half_widths > 1e-12) / np.maximum(half_widths, 1e-12),
        }


LAYERS: dict[str, type[Layer]] = {layer_class.__name__: layer_class for layer_class in Layer.__subclasses__()}
