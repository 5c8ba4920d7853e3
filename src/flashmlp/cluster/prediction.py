"""Predict lazily on the partitions of a Dask collection."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.cluster.partitions import is_dask_array, rechunk_by_rows
from flashmlp.errors import TableError


def map_partitions(predict: Callable[[Any], Array], X: Any, names: list[Any], dtype: np.dtype[Any], is_1d: bool) -> Any:
    """Return a lazy collection of X's type. `predict` returns a column for each of `names`, unless `is_1d`."""
    from dask.delayed import delayed

    delayed_predict = delayed(predict, traverse=False, pure=False)  # One copy in the graph for all partitions.
    if not is_dask_array(X):
        meta = _predict_frame(X._meta, None, names, dtype, is_1d)
        return X.map_partitions(_predict_frame, delayed_predict, names, dtype, is_1d, meta=meta)
    if X.ndim != 2:
        raise TableError("A Dask array to predict on must have two dimensions: rows and columns.")
    X, row_shape = rechunk_by_rows(X), () if is_1d else (len(names),)
    layout = {"drop_axis": 1} if is_1d else {"chunks": (X.chunks[0], row_shape)}
    meta = np.empty((0, *row_shape), dtype)
    return X.map_blocks(_predict_array, delayed_predict, row_shape, dtype, meta=meta, **layout)


def _predict_array(partition: Any, predict: Any, row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.asarray(predict(partition), dtype) if len(partition) else np.empty((0, *row_shape), dtype)


def _predict_frame(partition: Any, predict: Any, names: list[Any], dtype: np.dtype[Any], is_1d: bool) -> Any:
    import pandas as pd

    values = _predict_array(partition, predict, () if is_1d else (len(names),), dtype)
    return pd.Series(values, partition.index, name=names[0]) if is_1d else pd.DataFrame(values, partition.index, names)
