"""The formulas of layers other than Dense, and the counter-based random number generator of dropout."""

import math
from typing import Any

import numpy as np

from flashmlp.formulas.initializers import Matrix
from flashmlp.symbolic import Operand, Value, clip, cos, row_sum, sqrt, where

UINT32_MASK = 0xFFFFFFFF
RANDOM_BIT_COUNT = 24


def dropout(x: Value, uniform_random: Value, rate: Value) -> Value:
    """Inverted dropout: it scales in training, so that prediction needs no correction."""
    return x * where(uniform_random < rate, 0, 1 / (1 - rate))


def layer_norm(x: Value, gain: Value, shift: Value, inverse_width: Operand) -> Value:
    centered = x - row_sum(x) * inverse_width
    return centered * (1 / sqrt(row_sum(centered * centered) * inverse_width + 1e-5)) * gain + shift


def smooth_clip(x: Value, limit: Value) -> Value:
    """Approximately x near zero, and bounded by `limit` in magnitude."""
    return x / sqrt(1 + (x * (1 / limit)) ** 2)


def periodic_embedding(x: Value, frequency: Value, phase: Value) -> Value:
    return cos(2 * math.pi * frequency * x + phase)


def piecewise_linear_encoding(x: Value, bin_center: Value, inverse_half_width: Value) -> Value:
    """Linear from -1 to 1 within one bin, and constant outside it."""
    return clip((x - bin_center) * inverse_half_width, -1, 1)


def compute_bin_edges(column: Matrix, bin_count: int) -> Matrix:
    """Return `bin_count + 1` quantiles of `column`, with each value's frequency capped at that of one bin."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) <= bin_count + 1:
        return np.pad(values, (0, bin_count + 1 - len(values)), mode="edge")
    capped_counts = np.minimum(counts, counts.sum() / bin_count)
    for _ in range(8):
        capped_counts = np.minimum(capped_counts, capped_counts.sum() / bin_count)
    ranks = np.cumsum(capped_counts) - capped_counts / 2
    edges: Matrix = np.interp(np.linspace(ranks[0], ranks[-1], bin_count + 1), ranks, values)
    return edges


def fit_robust_scaling(columns: Matrix) -> tuple[Matrix, Matrix]:
    """Return each column's median and inverse scale.

    The scale is the interquartile range, or half the range if that is zero. A constant column gets the factor 0.
    """
    minimum, lower_quartile, median, upper_quartile, maximum = np.quantile(columns, [0, 0.25, 0.5, 0.75, 1], axis=0)
    scale = np.where(upper_quartile > lower_quartile, upper_quartile - lower_quartile, (maximum - minimum) / 2)
    return median, (scale > 0) / np.where(scale > 0, scale, 1)


def compute_embedding_index(code: Value, row_offset: Value, level_count: Value) -> Value:
    """Return the row of the embedding table. A code outside [0, level_count) is treated as code 0."""
    return row_offset + where(code < 0, 0, where(code < level_count, code, 0))


def hash_uint32(word: Any) -> Any:
    """Hash a 32-bit integer. It uses only operators, so that it accepts the integer type of any target."""
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & UINT32_MASK
    word = ((word ^ (word >> 15)) * 0x735A2D97) & UINT32_MASK
    return word ^ (word >> 15)


def compute_random_key(seed: Any, step: Any, salt: Any) -> Any:
    return hash_uint32((hash_uint32((seed + step) & UINT32_MASK) + salt) & UINT32_MASK)


def compute_random_bits(key: Any, element_index: Any) -> Any:
    """Return RANDOM_BIT_COUNT bits that depend only on `key` and the element's index in the batch."""
    return hash_uint32((element_index * 0x61C88647 + key) & UINT32_MASK) >> (32 - RANDOM_BIT_COUNT)
