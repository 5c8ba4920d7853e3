"""The IR builder for kernels: their vector type, the current step, and the conventions for their arguments."""

from contextlib import AbstractContextManager

from flashmlp.backends.cpu.codegen.ir_builder import I32, VOID, FunctionBuilder, Register, RegisterLike, Type
from flashmlp.backends.cpu.codegen.machine import Machine
from flashmlp.backends.cpu.codegen.structs import Step

NO_BATCH_LIMIT = -(1 << 40)  # The `batch_offset` of an axis that does not run over the rows of the batch.


class KernelBuilder(FunctionBuilder):
    def __init__(self, machine: Machine, itemsize: int) -> None:
        if machine.is_windows:
            # The object is built for an ELF target, so the ABI is explicit. Windows commits the stack one guard page
            # at a time, so a frame over 4 KiB must probe each page.
            super().__init__("win64cc", '"probe-stack"="inline-asm"')
            # LLVM's probe loop overwrites r11, which may be live if shrink-wrapping moves the prologue out of the
            # entry block. A stack access in that block prevents the move.
            with self.goto_entry_block():
                self.emit(VOID, f"store volatile i8 0, {self.allocate_stack(1)}")
        else:
            super().__init__()
        self.machine, self.itemsize, self.vector_bytes = machine, itemsize, machine.vector_bytes
        self.lane_count = machine.vector_bytes // itemsize
        self.vector_type = Type("float" if itemsize == 4 else "double", self.lane_count)
        self.zero_vector = self.to_register(0, self.vector_type)
        self.lane_indices = self.create_integer_vector(I32, range(self.lane_count))
        self.step = self.context

    def load_job(self) -> Register:
        return self.step.load_field(Step.job)

    def load_extent(self, axis: str) -> Register:
        """Return the argument `{axis}_size`, limited to this step's rows from `{axis}_batch_offset` on."""
        remaining_row_count = self.step.load_field(Step.row_count) - self.get_argument(f"{axis}_batch_offset")
        return remaining_row_count.clamp_max(self.get_argument(f"{axis}_size")).clamp_min(0)

    def for_each_vector(self, element_count: Register) -> AbstractContextManager[Register]:
        """Loop over the index of each vector's first element."""
        return self.for_range(element_count, self.lane_count)

    def create_mask(self, active_lane_count: Register) -> Register:
        return self.lane_indices < active_lane_count.cast("i32")

    def load_broadcast(self, address: Register) -> Register:
        return self.to_register(address.load(self.vector_type.scalar_type), self.vector_type)

    def get_element_address(self, name: str, row: RegisterLike, column: RegisterLike = 0) -> Register:
        """Index the matrix argument `name`, whose rows are `{name}_row_stride` bytes apart."""
        base = self.get_pointer_argument(name)
        return base + (self.get_argument(f"{name}_row_stride") * row + column * self.itemsize)
