"""The layout of one member's device memory."""

from flashmlp.errors import FlashMLPError
from flashmlp.ir.plan import WORKSPACE, Buffer
from flashmlp.model.parameters import CACHE_LINE_BYTES, compute_layout, compute_row_stride, round_up_to_cache_lines

MAX_MATRIX_SIZE = 2**30  # Kernels index a matrix with 32-bit integers.


class Arena:
    """Each space in the host's flat layout, then the constant 1, then the work buffers in order of first use.

    Offsets, strides and sizes count elements, not bytes.
    """

    def __init__(self, parameters: tuple[Buffer, ...], spaces: tuple[str, ...], itemsize: int, batch_size: int) -> None:
        self.itemsize, self.batch_size = itemsize, batch_size
        byte_offsets, space_bytes = compute_layout(parameters, itemsize)
        self._offsets = {
            buffer._replace(space=space): (index * space_bytes + byte_offsets[buffer.name]) // itemsize
            for index, space in enumerate(spaces)
            for buffer in parameters
        }
        self.constant_one_offset = len(spaces) * space_bytes // itemsize
        self._end_offset = self.constant_one_offset + CACHE_LINE_BYTES // itemsize

    @property
    def size(self) -> int:
        """Includes padding for the rows that a tile reads past the last buffer."""
        return self._end_offset + 4 * max(CACHE_LINE_BYTES, *map(self.get_stride, self._offsets))

    def get_stride(self, buffer: Buffer) -> int:
        return compute_row_stride(buffer.width, self.itemsize) // self.itemsize

    def get_offset(self, buffer: Buffer) -> int:
        """Allocate a work buffer on first use."""
        row_count = buffer.row_count or self.batch_size
        size = row_count * self.get_stride(buffer)
        if size >= MAX_MATRIX_SIZE:
            raise FlashMLPError(
                f"A {row_count} x {buffer.width} matrix exceeds the GPU kernels' limit of {MAX_MATRIX_SIZE} elements. "
                "Reduce batch_size or the layer's width."
            )
        if buffer.space == WORKSPACE and buffer not in self._offsets:
            self._offsets[buffer] = self._end_offset
            self._end_offset += round_up_to_cache_lines(size * self.itemsize) // self.itemsize
        return self._offsets[buffer]
