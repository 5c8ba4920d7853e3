"""The memory layouts that Python and native code share.

Python fills instances of these classes. The IR takes each field's offset and type from the same class, as in
`step.load_field(Step.row_count)`. Empty `__slots__` make an assignment to a misspelled field an error.
"""

from collections.abc import Sequence
from ctypes import Structure, Union, c_float, c_int16, c_int64, c_void_p, sizeof
from functools import cache

WORD_BYTES = 8
END_MARKER = 0  # The null word that terminates a list of calls or tasks.
CallList = list[int]  # The words of consecutive encoded calls.


class DenseDescriptor(Structure):
    """A NumPy matrix. Strides are in bytes."""

    __slots__ = ()
    _fields_ = (("address", c_void_p), ("row_stride", c_int64), ("column_stride", c_int64), ("itemsize", c_int64))


class CsrDescriptor(Structure):
    __slots__ = ()
    _fields_ = (("row_offsets", c_void_p), ("column_indices", c_void_p), ("values", c_void_p))


class ArrayDescriptor(Union):
    """One of the caller's input or output arrays."""

    __slots__ = ()
    _fields_ = (("dense", DenseDescriptor), ("csr", CsrDescriptor))


class Job(Structure):
    """The state that all workers of one launch share. An `ArrayDescriptor` for each array follows it."""

    __slots__ = ()
    _fields_ = (
        ("job", c_void_p),  # Its own address, at the offset of `Step.job`, so that it can be passed as a step.
        ("stop_step", c_int64),  # Exclusive. 0 aborts the job, even in the middle of a step.
        ("batch_size", c_int64),
        ("epoch_row_count", c_int64),
        ("row_index_count", c_int64),
        ("row_indices", c_void_p),  # int32, or null for consecutive rows.
        ("scalars", c_void_p),
        ("scalar_stride", c_int64),  # Bytes for each step.
        ("loss_accumulators", c_void_p),
        ("loss_accumulator_stride", c_int64),  # Bytes for each epoch.
        ("seed", c_int64),
        ("first_step", c_int64),
        ("worker_count", c_int64),
        ("spin_limit", c_int64),  # Spins at a barrier before it yields.
        ("yield_thread", c_void_p),
        ("create_thread", c_void_p),
        ("detach_thread", c_void_p),
        ("get_current_cpu", c_void_p),  # Null on systems without thread affinity, as are the next two.
        ("get_affinity", c_void_p),
        ("set_affinity", c_void_p),
        ("thread_main", c_void_p),
        ("mailboxes", c_void_p),
        ("has_non_finite_input", c_int64),
        # Padding keeps each contended counter on its own cache line.
        ("_padding_0", c_int64),
        ("arrival_count", c_int64),  # At all barriers so far.
        ("_padding_1", c_int64 * 15),
        ("shared_step_counter", c_int64),
        ("_padding_2", c_int64 * 15),
    )


@cache
def get_job_type(array_count: int) -> type[Job]:
    class JobWithArrays(Job):
        __slots__ = ()
        _fields_ = (("arrays", ArrayDescriptor * array_count),)  # type: ignore[assignment]

    return JobWithArrays


def get_descriptor_offset(array_index: int) -> int:
    """Return the byte offset of `job.arrays[array_index]`."""
    return sizeof(Job) + array_index * sizeof(ArrayDescriptor)


class Step(Structure):
    """One worker's current step. The driver fills it, and passes it to every kernel."""

    __slots__ = ()
    _fields_ = (
        ("job", c_void_p),
        ("index", c_int64),
        ("batch_start", c_int64),  # An index into `Job.row_indices`.
        ("row_count", c_int64),
        ("scalars", c_void_p),
        ("loss_accumulators", c_void_p),
        ("arrival_target", c_int64),  # The `Job.arrival_count` that releases this worker's latest barrier.
    )


class DriverArguments(Structure):
    __slots__ = ()
    _fields_ = (
        ("prologue", c_void_p),
        ("body", c_void_p),
        ("step_counter", c_void_p),  # Points to `private_step_counter` or to `Job.shared_step_counter`.
        ("private_step_counter", c_int64),
    )


class Mailbox(Structure):
    """Passes calls to one pool thread. It fills a cache line."""

    __slots__ = ()
    _fields_ = (
        ("state", c_int64),
        ("call", c_void_p),
        ("context", c_void_p),  # The kernel's second argument: a step or a job.
        ("idle_spin_count", c_int64),  # The thread exits after so many spins without a call.
        ("yield_thread", c_void_p),
        ("previous", c_void_p),  # Links the mailboxes that one caller has claimed.
        ("_padding", c_int64 * 2),
    )


class TaskQueue(Structure):
    """One worker's stealable tasks. It fills two cache lines, since cores fetch them in pairs."""

    __slots__ = ()
    _fields_ = (
        ("next_task", c_void_p),  # Null if the queue is empty.
        ("thief_count", c_int64),  # Other workers that are running its tasks.
        ("_padding", c_int64 * 14),
    )


class CallHeader(Structure):
    """The kernel's argument words follow it. `byte_count` includes both."""

    __slots__ = ()
    _fields_ = (("kernel", c_void_p), ("byte_count", c_int64))


class TaskHeader(Structure):
    """A terminated list of calls follows it. `byte_count` includes both."""

    __slots__ = ()
    _fields_ = (("byte_count", c_int64),)


def to_words(struct: Structure) -> list[int]:
    return memoryview(bytes(struct)).cast("q").tolist()


def encode_call(kernel_address: int, argument_words: Sequence[int]) -> CallList:
    header = CallHeader(kernel=kernel_address, byte_count=sizeof(CallHeader) + WORD_BYTES * len(argument_words))
    return [*to_words(header), *argument_words]


def encode_task(calls: CallList) -> list[int]:
    words = [*calls, END_MARKER]
    return [*to_words(TaskHeader(byte_count=sizeof(TaskHeader) + WORD_BYTES * len(words))), *words]


QUANTIZED_BLOCK_SIZE = 64


class QuantizedBlock(Structure):
    """Consecutive elements of one row of an int16 GEMM's left operand."""

    __slots__ = ()
    _align_ = 32
    _fields_ = (("values", c_int16 * QUANTIZED_BLOCK_SIZE), ("nonzero_bitmask", c_int64), ("scale", c_float))
