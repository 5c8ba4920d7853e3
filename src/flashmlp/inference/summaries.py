"""Fixed-size summaries of a model's training rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.backends.base import is_sparse
from flashmlp.inference.sampling import compute_strided_slice
from flashmlp.tables import Schema

MAX_MEDIAN_ROW_COUNT = 20_000
_BUCKET_COUNT = 1024


def compute_background_row(schema: Schema, x: Array) -> list[float]:
    """Return an encoded row of each column's central value in `x`, such as its median or most frequent level."""
    x, row = x[compute_strided_slice(len(x), MAX_MEDIAN_ROW_COUNT)], np.zeros(len(schema.features))
    for input_index, feature_indices in schema.feature_indices.items():
        row[feature_indices] = schema.inputs[input_index].compute_background(x[:, feature_indices])
    return list(row.tolist())


def compute_sketch(x: Any) -> list[int]:
    """Return a count sketch of the unique rows of `x`, followed by their number."""
    row_count, column_count = x.shape
    multipliers = np.cumprod(np.full(column_count, 0xD1342543DE82EF95, np.uint64))
    multipliers = (multipliers ^ (multipliers >> 32)) | 1
    with np.errstate(over="ignore"):
        if is_sparse(x):
            x = x.tocsr()
            terms = np.append(np.uint64(0), x.data.astype(np.float32).view(np.uint32) * multipliers[x.indices])
            hashes = np.diff(terms.cumsum()[x.indptr])
        else:
            chunk_size = max(1, 2**16 // column_count)
            chunks = (x[start : start + chunk_size].astype(np.float32) for start in range(0, row_count, chunk_size))
            hashes = np.concatenate([np.einsum("ij,j->i", chunk.view(np.uint32), multipliers) for chunk in chunks])
    hashes = np.sort((hashes ^ (hashes >> 32)) * 0x9E3779B97F4A7C15)
    # The top 10 bits of a hash are its bucket, and the next is its sign.
    slots = (hashes[np.append(True, hashes[1:] != hashes[:-1])] >> 53).astype(np.intp)
    counts = np.bincount(slots, minlength=2 * _BUCKET_COUNT)
    return [*(counts[::2] - counts[1::2]).tolist(), len(slots)]


def compute_sampled_sketch(x: Any) -> list[int]:
    """Return the scaled sketch of a strided sample of `x`, which adds little time to a fast fit."""
    stride = min(max(x.shape[0] // 1024, 1), 16)
    *buckets, unique_row_count = compute_sketch(x[::stride])
    return [*(bucket * stride for bucket in buckets), unique_row_count * stride**2]


def estimate_seen_fraction(training_sketch: Sequence[int], x: Any) -> float:
    """Estimate the fraction of the unique rows of `x` that are in `training_sketch`; 0 unless it is significant."""
    if not training_sketch:
        return 0.0
    *buckets, unique_row_count = sketch = compute_sketch(x)
    if list(training_sketch) in (sketch, compute_sampled_sketch(x)):
        return 1.0
    overlap = float(np.dot(training_sketch[:-1], buckets))
    standard_error = math.sqrt(training_sketch[-1] * unique_row_count / _BUCKET_COUNT)
    return min(overlap / unique_row_count, 1.0) if overlap > 4 * standard_error + 1 else 0.0
