"""Sample a source in one pass: each row gets a random key, and the rows with the lowest keys are selected."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.errors import MAX_CLASS_COUNT
from flashmlp.tables.io.reading import read_blocks
from flashmlp.tables.table import ReadOptions, Table, join_tables
from flashmlp.tables.tasks import Classification, Regression, choose_task


def sample_table(
    source: Any,
    options: ReadOptions | None = None,
    rows: int = 100_000,
    *,
    labels: str | int | None = None,
    task: str | None = Classification.name,
    verbatim: Sequence[str] = (),
) -> tuple[Table, int]:
    """Return a deterministic, uniform sample of `rows` rows in source order, and the source's exact row count.

    If `labels` names a column of classes, the sample has every class, however rare. If `task` is None, it is inferred
    from the sample. The sample's row numbers are consecutive across the files of a directory.
    """
    rng = np.random.default_rng(0)
    parts: list[Table] = []
    keys, row_count, threshold = np.empty(0), 0, 1.0
    seen_labels: set[str] = set()
    for block in read_blocks(source, options, verbatim):
        block = replace(block, row_numbers=np.arange(len(block)) + row_count + 1)
        row_count += len(block)
        block_keys = rng.random(len(block))
        if labels is not None and task != Regression.name and len(seen_labels) <= MAX_CLASS_COUNT:
            codes, names = block[labels].levels
            first_indices = np.unique(codes, return_index=True)[1]
            new_label_indices = [index for index in first_indices if names[codes[index]] not in seen_labels]
            seen_labels.update(names)
            if len(seen_labels) <= MAX_CLASS_COUNT:
                block_keys[new_label_indices] -= 1  # A negative key is always selected.
        parts.append(block.take(block_keys <= threshold))
        keys = np.concatenate([keys, block_keys[block_keys <= threshold]])
        if len(keys) > 1.25 * rows:
            threshold = _compute_threshold(keys, rows)
            parts, keys = [join_tables(parts).take(keys <= threshold)], keys[keys <= threshold]
    sample = join_tables([part for part in parts if len(part)] or parts[:1])
    if labels is not None and (task or choose_task(sample.select([labels]))) == Regression.name:
        keys %= 1
    if sample.origin != block.origin:
        sample = replace(sample, origin=str(source))
    return sample.take(keys <= min(threshold, _compute_threshold(keys, rows))), row_count


def _compute_threshold(keys: Array, sample_size: int) -> float:
    """Return the largest key to select, which is at least 0."""
    return max(0.0, float(np.partition(keys, sample_size - 1)[sample_size - 1])) if len(keys) > sample_size else 1.0
