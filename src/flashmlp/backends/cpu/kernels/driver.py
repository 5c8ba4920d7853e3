"""The native loop that runs steps.

A program is a list of calls, each a `CallHeader` and argument words, that ends with `END_MARKER`. Sizes and addresses
are thus data, and no network needs code of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import sizeof

from flashmlp.backends.cpu.codegen.ir_builder import I32, I64, VOID, Register, Variable
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder
from flashmlp.backends.cpu.codegen.structs import CallHeader, DriverArguments, Job, Step

MAX_STEPS_PER_CLAIM = 16
MXCSR_FTZ_AND_DAZ, FPCR_FZ = 0x8040, 1 << 24


@contextmanager
def flush_subnormals(builder: KernelBuilder) -> Iterator[None]:
    """Subnormal optimizer state would slow late epochs. The caller's floating-point mode is restored."""
    if builder.machine.is_x86:
        saved_mode, flush_mode = builder.allocate_stack(4), builder.allocate_stack(4)
        builder.call(VOID, "llvm.x86.sse.stmxcsr", saved_mode)
        flush_mode.store(saved_mode.load(I32) | MXCSR_FTZ_AND_DAZ)
        builder.call(VOID, "llvm.x86.sse.ldmxcsr", flush_mode)
        yield
        builder.call(VOID, "llvm.x86.sse.ldmxcsr", saved_mode)
    else:
        saved_mode = builder.call(I64, "llvm.aarch64.get.fpcr")
        builder.call(VOID, "llvm.aarch64.set.fpcr", saved_mode | FPCR_FZ)
        yield
        builder.call(VOID, "llvm.aarch64.set.fpcr", saved_mode)


def emit_call(builder: KernelBuilder, call: Register, context: Register) -> None:
    builder.call(VOID, call.load_field(CallHeader.kernel), call + sizeof(CallHeader), context)


def advance_to_next_call(call: Variable) -> None:
    call.set(call.get() + call.get().load_field(CallHeader.byte_count))


def emit_call_list(builder: KernelBuilder, first_call: Register) -> None:
    call = builder.create_variable(first_call)
    with builder.while_loop(lambda: call.get().load_field(CallHeader.kernel).not_equals(0)):
        emit_call(builder, call.get(), builder.context)
        advance_to_next_call(call)


def emit_call_group(builder: KernelBuilder) -> None:
    """Run the list of calls in the payload, so that it can be posted as one call."""
    emit_call_list(builder, builder.get_payload_address())


def emit_abortable_call_list(builder: KernelBuilder, first_call: Register, step: Register) -> None:
    call, stop_step = builder.create_variable(first_call), builder.load_job().get_field_address(Job.stop_step)
    with builder.while_loop(
        lambda: call.get().load_field(CallHeader.kernel).not_equals(0) & (stop_step.load_atomic() > 0)
    ):
        emit_call(builder, call.get(), step)
        advance_to_next_call(call)


def emit_driver(builder: KernelBuilder) -> None:
    """Takes `DriverArguments` and a `Job`. Run the prologue, then the body for each step claimed from the counter.

    Each training worker has a private counter, and so runs every step. Prediction workers share one.
    """
    fields = DriverArguments.prologue, DriverArguments.body, DriverArguments.step_counter
    prologue, body, step_counter = map(builder.argument_block.load_field, fields)
    job, step = builder.context, builder.allocate_stack(sizeof(Step))
    batch_size, epoch_row_count = job.load_field(Job.batch_size), job.load_field(Job.epoch_row_count)
    steps_per_epoch = (epoch_row_count + batch_size - 1) // batch_size
    step.store_field(Step.job, job)
    step.store_field(Step.row_count, batch_size)
    step.store_field(Step.arrival_target, 0)
    with flush_subnormals(builder):
        emit_abortable_call_list(builder, prologue, step)
        current_index, claimed_stop = builder.create_variable(0), builder.create_variable(0)

        def claim_step(index: Register) -> None:
            """Claim several steps while many remain, so that a worker knows which rows to prefetch."""
            current_index.set(index)
            with builder.if_then(index >= claimed_stop.get()):
                remaining_count = (job.load_field(Job.stop_step) - index).clamp_min(0)
                claim_count = remaining_count // (4 * job.load_field(Job.worker_count) + 1)
                claim_count = claim_count.clamp_min(1).clamp_max(MAX_STEPS_PER_CLAIM)
                current_index.set(step_counter.update_atomic("add", claim_count))
                claimed_stop.set(current_index.get() + claim_count)

        claim_step(current_index.get())
        with builder.while_loop(lambda: current_index.get() < job.get_field_address(Job.stop_step).load_atomic()):
            index = current_index.get()
            epoch = index // steps_per_epoch
            first_row = (index - epoch * steps_per_epoch) * batch_size
            step.store_field(Step.index, index)
            step.store_field(Step.batch_start, epoch * epoch_row_count + first_row)
            step.store_field(Step.row_count, (epoch_row_count - first_row).clamp_max(batch_size))
            step.store_field(Step.scalars, job.load_field(Job.scalars) + index * job.load_field(Job.scalar_stride))
            accumulator_offset = epoch * job.load_field(Job.loss_accumulator_stride)
            step.store_field(Step.loss_accumulators, job.load_field(Job.loss_accumulators) + accumulator_offset)
            emit_abortable_call_list(builder, body, step)
            claim_step(index + 1)


def emit_pause(builder: KernelBuilder) -> None:
    if builder.machine.is_x86:
        builder.call(VOID, "llvm.x86.sse2.pause")
    else:
        builder.call(VOID, "llvm.aarch64.isb", builder.to_register(15, I32))  # Takes about as long as x86's pause.


def emit_abort(builder: KernelBuilder) -> None:
    """Make workers return after their current kernel, and release every barrier."""
    for field, value in (Job.stop_step, 0), (Job.worker_count, 0), (Job.arrival_count, 1 << 60):
        builder.load_job().get_field_address(field).update_atomic("xchg", value)
