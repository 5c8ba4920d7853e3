"""The formula primitives on vectors. exp, log, sin and erf are polynomials, so that no kernel calls a library."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from flashmlp.backends.cpu.codegen.ir_builder import FunctionBuilder, Register, Type
from flashmlp.symbolic import Primitives

# Cody-Waite splits, by bit count: a part times an integer is exact, even without FMA.
LN2_PARTS = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
PI_PARTS = {
    32: (3.140625, 9.67502593994140625e-4, 1.509957990978376e-7),
    64: (3.141592502593994, 1.5099578831723193e-07, 1.0780605716316238e-14),
}


def _get_float_format(x: Register) -> tuple[int, int]:
    """Return the mantissa's bit count and the exponent's bias."""
    return (23, 127) if x.type.element_bits == 32 else (52, 1023)


def _select_term_count(x: Register, *, float32: int, float64: int) -> int:
    return float32 if x.type.element_bits == 32 else float64


def _emit_polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """These functions are latency-bound, and Estrin's scheme has a dependency chain of logarithmic length."""
    terms = [x.coerce(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pair_sums = [high.multiply_add(x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pair_sums + terms[2 * len(pair_sums) :], x * x
    return terms[0]


def _emit_round(x: Register) -> tuple[Register, Register]:
    """Return the nearest integer as a float, and in the low bits of an integer. SSE2 has no rounding instruction."""
    mantissa_bits, _ = _get_float_format(x)
    shifted = x + 1.5 * 2**mantissa_bits
    return shifted - 1.5 * 2**mantissa_bits, shifted.bitcast(x.type.integer_type)


def _emit_range_reduction(x: Register, quotient: Register, period_parts: Sequence[float]) -> Register:
    for part in period_parts:
        x = quotient.multiply_add(-part, x)
    return x


def _emit_exp_parts(x: Register) -> tuple[Register, Register]:
    """Return (scale, fraction) with exp(x) = scale * (1 + fraction). Underflow makes `scale` 0, and overflow inf."""
    mantissa_bits, bias = _get_float_format(x)
    x = x.clamp_min(-bias * math.log(2)).clamp_max((bias + 1.25) * math.log(2))
    exponent, integer_exponent = _emit_round(x * (1 / math.log(2)))
    remainder = _emit_range_reduction(x, exponent, LN2_PARTS[x.type.element_bits])
    term_count = _select_term_count(x, float32=7, float64=13)
    series = _emit_polynomial(remainder, [1 / math.factorial(k + 1) for k in range(term_count)])
    return ((integer_exponent + bias) << mantissa_bits).bitcast(x.type), remainder * series


def emit_exp(x: Register) -> Register:
    scale, fraction = _emit_exp_parts(x)
    return scale * (fraction + 1)


def emit_expm1(x: Register) -> Register:
    scale, fraction = _emit_exp_parts(x)
    return (x > 40).select(scale * (fraction + 1), scale.multiply_add(fraction, scale - 1))


def emit_tanh(x: Register) -> Register:
    scale, fraction = _emit_exp_parts((x + x).clamp_max(40))
    return scale.multiply_add(fraction, scale - 1) / scale.multiply_add(fraction, scale + 1)


def _emit_twice_atanh(x: Register, term_count: int) -> Register:
    """Return ln((1 + x) / (1 - x))."""
    return x * _emit_polynomial(x * x, [2 / (2 * k + 1) for k in range(term_count)])


def emit_log(x: Register, exact_x_minus_one: Register | None = None) -> Register:
    """Split x = mantissa * 2^exponent with the mantissa m near 1, and use ln m = 2 atanh((m - 1) / (m + 1))."""
    (mantissa_bits, bias), itemsize = _get_float_format(x), x.type.element_bytes
    sqrt_half_bits = int(np.array(math.sqrt(0.5), f"f{itemsize}").view(f"i{itemsize}"))
    shifted = x.bitcast(x.type.integer_type) + ((bias << mantissa_bits) - sqrt_half_bits)
    mantissa = ((shifted & (1 << mantissa_bits) - 1) + sqrt_half_bits).bitcast(x.type)
    biased_exponent = ((shifted >> mantissa_bits) | (bias + mantissa_bits) << mantissa_bits).bitcast(x.type)
    exponent = biased_exponent - (2**mantissa_bits + bias)
    numerator = (
        mantissa - 1 if exact_x_minus_one is None else exponent.equals(0).select(exact_x_minus_one, mantissa - 1)
    )
    term_count = _select_term_count(x, float32=5, float64=11)
    result = exponent * math.log(2) + _emit_twice_atanh(numerator / (mantissa + 1), term_count)
    # log(0) is -inf and a negative x gives NaN; inf and NaN propagate.
    special_result = x.equals(0).select(x.coerce(-1) / 0, (x < 0).select(x.coerce(0) / 0, x))
    return ((x > 0) & (x - x).equals(0)).select(result, special_result)


def emit_softplus(x: Register) -> Register:
    """The logarithm's argument is in [1, 2], so it needs no range reduction and has no special case."""
    exponential = emit_exp(-abs(x))
    term_count = _select_term_count(x, float32=7, float64=16)
    return x.clamp_min(0) + _emit_twice_atanh(exponential / (exponential + 2), term_count)


def _emit_sin(x: Register, phase: float) -> Register:
    """Return sin(x + phase * pi), reduced by the nearest multiple of pi."""
    quotient, integer_quotient = _emit_round(x * (1 / math.pi) + phase if phase else x * (1 / math.pi))
    remainder = _emit_range_reduction(x, quotient - phase, PI_PARTS[x.type.element_bits]).clamp_min(-1.6).clamp_max(1.6)
    term_count = _select_term_count(x, float32=6, float64=11)
    coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in range(term_count)]
    series = remainder * _emit_polynomial(remainder * remainder, coefficients)
    return (series.bitcast(integer_quotient.type) ^ (integer_quotient << x.type.element_bits - 1)).bitcast(x.type)


@cache
def _fit_erfcx_coefficients(degree: int) -> list[float]:
    """Approximate erfc(x) exp(x^2) by a polynomial in u = (1.5 x - 3) / (x + 3), which maps [0, 6] to [-1, 2/3]."""

    def compute_erfcx(u: Any) -> Any:
        return [math.erfc(x) * math.exp(x * x) for x in 3 * (1 + u) / (1.5 - u)]

    series = np.polynomial.Chebyshev.interpolate(compute_erfcx, degree, domain=[-1, 2 / 3])
    return [float(coefficient) for coefficient in series.convert(kind=np.polynomial.Polynomial).coef]


def emit_erf(x: Register) -> Register:
    magnitude = abs(x).clamp_max(6)
    coefficients = _fit_erfcx_coefficients(_select_term_count(x, float32=8, float64=20))
    series = _emit_polynomial((magnitude * 1.5 - 3) / (magnitude + 3), coefficients)
    return (1 - series * emit_exp(-(x * x))).call_intrinsic("copysign", x)


def emit_horizontal_reduction(x: Register, combine: Callable[[Register, Register], Register]) -> Register:
    """Combine all lanes. Every lane holds the result."""
    for level in range(x.type.lane_count.bit_length() - 1):
        x = combine(x, x.shuffle(x, [lane ^ (1 << level) for lane in range(x.type.lane_count)]))
    return x


def create_vector_primitives(builder: FunctionBuilder, vector_type: Type) -> Primitives[Register]:
    return {
        "constant": lambda value: builder.to_register(value, vector_type),
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "divide": operator.truediv,
        "negative": operator.neg,
        "absolute": abs,
        "maximum": Register.clamp_min,
        "minimum": Register.clamp_max,
        "less": operator.lt,
        "less_equal": operator.le,
        "equal": Register.equals,
        "where": Register.select,
        "sqrt": lambda x: x.call_intrinsic("sqrt"),
        "exp": emit_exp,
        "expm1": emit_expm1,
        "log": emit_log,
        "log1p": lambda x: emit_log(x + 1, x),
        "softplus": emit_softplus,
        "tanh": emit_tanh,
        "sin": lambda x: _emit_sin(x, 0),
        "cos": lambda x: _emit_sin(x, 0.5),
        "erf": emit_erf,
    }
