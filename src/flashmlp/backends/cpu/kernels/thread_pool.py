"""Native threads that run calls posted by a program.

A pool thread polls one `Mailbox`, and exits after an idle timeout. A mailbox is claimed and released inside one native
call, so a Python exception cannot leak a thread.
"""

from ctypes import sizeof
from enum import IntEnum, auto

from flashmlp.backends.cpu.codegen.ir_builder import I32, I64, POINTER, Register
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder
from flashmlp.backends.cpu.codegen.structs import WORD_BYTES, Job, Mailbox
from flashmlp.backends.cpu.kernels.driver import (
    advance_to_next_call,
    emit_abort,
    emit_call,
    emit_call_list,
    emit_pause,
    flush_subnormals,
)

MAILBOX_COUNT = 8192
IDLE_TIMEOUT_SECONDS = 4e-4
SECONDS_PER_SPIN = 2e-8  # A pause takes 15 to 50 ns.
IDLE_SPIN_COUNT = int(IDLE_TIMEOUT_SECONDS / SECONDS_PER_SPIN)
SPINS_PER_YIELD = 2048
CPU_SET_BYTES = 128


class MailboxState(IntEnum):
    NO_THREAD = 0
    IDLE = auto()
    CLAIMED = auto()
    POSTED = auto()
    RUNNING = auto()
    DONE = auto()


def _emit_spin(builder: KernelBuilder, mailbox: Register, spin_count: Register) -> None:
    emit_pause(builder)
    with builder.if_then((spin_count & SPINS_PER_YIELD - 1).equals(0)):
        builder.call(I32, mailbox.load_field(Mailbox.yield_thread))


def emit_thread_main(builder: KernelBuilder) -> None:
    """The entry point of a pool thread. Its only argument is its mailbox."""
    mailbox = builder.argument_block
    state_address = mailbox.get_field_address(Mailbox.state)
    spin_count = builder.create_variable(0)  # Negative to exit.
    idle_spin_count = builder.create_variable(mailbox.load_field(Mailbox.idle_spin_count))
    with flush_subnormals(builder), builder.while_loop(lambda: spin_count.get() >= 0):
        state = state_address.load_atomic()
        with (
            builder.if_then(state.equals(MailboxState.POSTED)),
            builder.if_then(state_address.compare_exchange(MailboxState.POSTED, MailboxState.RUNNING)),
        ):
            emit_call(builder, mailbox.load_field(Mailbox.call), mailbox.load_field(Mailbox.context))
            idle_spin_count.set(mailbox.load_field(Mailbox.idle_spin_count))
            spin_count.set(0)
            state_address.update_atomic("xchg", MailboxState.DONE)
        spin_count.set(spin_count.get() + 1)
        _emit_spin(builder, mailbox, spin_count.get())
        with builder.if_then(state.equals(MailboxState.IDLE) & (spin_count.get() > idle_spin_count.get())):
            may_exit = state_address.compare_exchange(MailboxState.IDLE, MailboxState.NO_THREAD)
            spin_count.set(may_exit.select(builder.to_register(-1, I64), spin_count.get()))


def _emit_migrate_thread(builder: KernelBuilder, thread: Register) -> None:
    """Remove the current CPU from the affinity mask of `thread`, then restore the mask.

    Linux often queues a new thread on its parent's CPU, and leaves it there for milliseconds while others are idle.
    """
    fields = Job.get_current_cpu, Job.get_affinity, Job.set_affinity
    get_current_cpu, get_affinity, set_affinity = map(builder.load_job().load_field, fields)
    byte_count, cpu_set = builder.to_register(CPU_SET_BYTES, I64), builder.allocate_stack(CPU_SET_BYTES)
    with (
        builder.if_then(get_current_cpu.not_equals(0)),
        builder.if_then(builder.call(I32, get_affinity, thread, byte_count, cpu_set).equals(0)),
    ):
        cpu_index = builder.call(I32, get_current_cpu).cast("i64") & 8 * CPU_SET_BYTES - 1
        mask_address = cpu_set + (cpu_index >> 6) * WORD_BYTES
        original_mask = mask_address.load(I64)
        for mask in (original_mask & ((cpu_index.coerce(1) << (cpu_index & 63)) ^ -1), original_mask):
            mask_address.store(mask)
            builder.call(I32, set_affinity, thread, byte_count, cpu_set)


def _emit_start_thread(builder: KernelBuilder, mailbox: Register) -> Register:
    """Start a detached thread for `mailbox`, and return whether that succeeded."""
    thread_main, create_thread = map(builder.load_job().load_field, (Job.thread_main, Job.create_thread))
    if builder.machine.is_windows:
        return builder.call(I64, create_thread, thread_main, builder.to_register(0, I32), mailbox).not_equals(-1)
    handle = builder.allocate_stack(WORD_BYTES)
    is_started = builder.call(I32, create_thread, handle, builder.to_register(0, POINTER), thread_main, mailbox).equals(
        0
    )
    with builder.if_then(is_started):
        _emit_migrate_thread(builder, handle.load(I64))
        builder.call(I32, builder.load_job().load_field(Job.detach_thread), handle.load(I64))
    return is_started


def _emit_claim_mailbox(builder: KernelBuilder, idle_spin_count: Register) -> Register:
    """Return the first free mailbox, with a running thread. On failure, abort the job and return null."""
    index, claimed_mailbox = builder.create_variable(0), builder.create_variable(0, POINTER)
    with builder.while_loop(lambda: index.get() < MAILBOX_COUNT):
        mailbox = builder.load_job().load_field(Job.mailboxes) + index.get() * sizeof(Mailbox)
        state_address = mailbox.get_field_address(Mailbox.state)
        state = state_address.load_atomic()
        index.set(index.get() + 1)
        with (
            builder.if_then(state <= MailboxState.IDLE),
            builder.if_then(state_address.compare_exchange(state, MailboxState.CLAIMED)),
        ):
            mailbox.store_field(Mailbox.idle_spin_count, idle_spin_count)
            mailbox.store_field(Mailbox.yield_thread, builder.load_job().load_field(Job.yield_thread))
            claimed_mailbox.set(mailbox)
            index.set(MAILBOX_COUNT)
            with (
                builder.if_then(state.equals(MailboxState.NO_THREAD)),
                builder.if_then(_emit_start_thread(builder, mailbox).equals(0)),
            ):
                state_address.update_atomic("xchg", MailboxState.NO_THREAD)
                claimed_mailbox.set(0)
    with builder.if_then(claimed_mailbox.get().equals(0)):
        emit_abort(builder)
    return claimed_mailbox.get()


def emit_fork_join(builder: KernelBuilder) -> None:
    """Post the payload's first `posted_call_count` calls to pool threads, and run the rest on this thread.

    Then run any posted call that has not started, so that the join never waits for an unscheduled thread.
    """
    posted_call_count, idle_spin_count = map(builder.get_argument, ("posted_call_count", "idle_spin_count"))
    call, last_mailbox = builder.create_variable(builder.get_payload_address()), builder.create_variable(0, POINTER)
    with builder.for_range(posted_call_count):
        mailbox = _emit_claim_mailbox(builder, idle_spin_count)
        with builder.if_then(mailbox.not_equals(0)):
            mailbox.store_field(Mailbox.call, call.get())
            mailbox.store_field(Mailbox.context, builder.context)
            mailbox.store_field(Mailbox.previous, last_mailbox.get())
            mailbox.get_field_address(Mailbox.state).update_atomic("xchg", MailboxState.POSTED)
            last_mailbox.set(mailbox)
        advance_to_next_call(call)
    emit_call_list(builder, call.get())
    with builder.while_loop(lambda: last_mailbox.get().not_equals(0)):
        mailbox, spin_count = last_mailbox.get(), builder.create_variable(0)
        state_address = mailbox.get_field_address(Mailbox.state)
        with builder.if_then(state_address.compare_exchange(MailboxState.POSTED, MailboxState.CLAIMED)):
            emit_call(builder, mailbox.load_field(Mailbox.call), builder.context)
        with builder.while_loop(lambda: state_address.load_atomic().equals(MailboxState.RUNNING)):
            spin_count.set(spin_count.get() + 1)
            _emit_spin(builder, mailbox, spin_count.get())
        last_mailbox.set(mailbox.load_field(Mailbox.previous))
        state_address.update_atomic("xchg", MailboxState.IDLE)
