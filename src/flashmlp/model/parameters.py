"""A network's parameters in one flat buffer, with rows padded for vector kernels."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from flashmlp.array_types import Array
from flashmlp.errors import FlashMLPError, look_up_option
from flashmlp.ir.plan import Buffer

CACHE_LINE_BYTES = 64  # Also the size of the widest vector.


def allocate_aligned_zeros(byte_count: int) -> NDArray[np.uint8]:
    allocation = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    return allocation[-allocation.ctypes.data % CACHE_LINE_BYTES :][:byte_count]


def round_up_to_cache_lines(byte_count: int) -> int:
    return -(-byte_count // CACHE_LINE_BYTES) * CACHE_LINE_BYTES


def compute_row_stride(width: int, itemsize: int) -> int:
    """Return the row stride in bytes. A single column is contiguous.

    Other rows are padded to whole cache lines, but never to a multiple of eight lines, which would map a column to few
    cache sets.
    """
    if width == 1:
        return itemsize
    byte_count = round_up_to_cache_lines(width * itemsize)
    return byte_count + CACHE_LINE_BYTES * (byte_count % 512 == 0)


@lru_cache(maxsize=64)
def compute_layout(buffers: tuple[Buffer, ...], itemsize: int) -> tuple[dict[str, int], int]:
    """Return each buffer's offset and the total size, in bytes."""
    offsets, byte_count = {}, 0
    for buffer in buffers:
        offsets[buffer.name] = byte_count
        byte_count += round_up_to_cache_lines((buffer.row_count or 0) * compute_row_stride(buffer.width, itemsize))
    return offsets, byte_count + 2 * CACHE_LINE_BYTES  # Kernels may read, and ignore, two vectors past a row.


class Parameters(Mapping[str, Array]):
    """Matrices by name, each a view of `flat`. The padding between their rows is always zero."""

    def __init__(self, buffers: tuple[Buffer, ...], dtype: DTypeLike) -> None:
        self.buffers, self.dtype = buffers, np.dtype(dtype)
        itemsize = self.dtype.itemsize
        offsets, byte_count = compute_layout(buffers, itemsize)
        self._flat: Array = allocate_aligned_zeros(byte_count).view(dtype)
        self.pending_download: Callable[[Array], None] | None = None
        self._views: dict[str, Array] = {
            buffer.name: np.ndarray(
                (buffer.row_count or 0, buffer.width),
                dtype,
                self._flat,
                offsets[buffer.name],
                (compute_row_stride(buffer.width, itemsize), itemsize),
            )
            for buffer in buffers
        }

    @cached_property
    def flat(self) -> Array:
        self.finish_download()
        return self._flat

    def defer_download(self, download: Callable[[Array], None]) -> None:
        """Mark the values as stale. On the next access, `download` copies them from the device."""
        self.pending_download = download
        self.__dict__.pop("flat", None)

    def finish_download(self) -> None:
        if self.pending_download:
            self.pending_download(self._flat)
            self.pending_download = None

    def __getitem__(self, name: str) -> Array:
        self.finish_download()
        return self._views[name]

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        self.assign({name: values})

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        return repr(self._views)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameters, (self.buffers, self.dtype), {name: np.array(view) for name, view in self.items()}

    def __setstate__(self, values: Mapping[str, ArrayLike]) -> None:
        self.assign(values)

    def create_zeros(self) -> Parameters:
        return Parameters(self.buffers, self.dtype)

    def assign(self, values: Mapping[str, ArrayLike]) -> None:
        """Set the named matrices, or none if any has the wrong shape. A single row or column may be 1-D."""
        arrays = {name: np.array(value, self.dtype) for name, value in values.items()}
        for name, array in arrays.items():
            shape = look_up_option("parameter", name, self).shape
            if shape not in (array.shape, (1, *array.shape), (*array.shape, 1), (1, 1, *array.shape)):
                raise FlashMLPError(f"Parameter {name!r} has shape {shape}, not {array.shape}.")
        for name, array in arrays.items():
            self[name][...] = array.reshape(self[name].shape)
