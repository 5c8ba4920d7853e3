"""The barrier between training workers, which steals tasks while it waits.

Cores are seldom equally fast. So a worker posts a large operation as tasks on its `TaskQueue` and runs them one by
one, as does any worker that has reached the barrier.
"""

from collections.abc import Callable
from ctypes import sizeof

from flashmlp.backends.cpu.codegen.ir_builder import I32, I64, POINTER, Register
from flashmlp.backends.cpu.codegen.kernel_builder import KernelBuilder
from flashmlp.backends.cpu.codegen.structs import Job, Step, TaskHeader, TaskQueue
from flashmlp.backends.cpu.kernels.driver import emit_abortable_call_list, emit_pause


def _emit_try_task(builder: KernelBuilder, queue: Register, task: Register) -> None:
    """Dequeue and run `task`, unless another worker dequeues it first."""
    successor = task + task.load_field(TaskHeader.byte_count)
    next_task = successor.load_field(TaskHeader.byte_count).not_equals(0).select(successor, 0)
    with builder.if_then(queue.get_field_address(TaskQueue.next_task).compare_exchange(task, next_task)):
        emit_abortable_call_list(builder, task + sizeof(TaskHeader), builder.step)


def _emit_spin_wait(
    builder: KernelBuilder,
    is_blocked: Callable[[], Register],
    stop_delay_steps: Register,
    on_spin: Callable[[], None] = lambda: None,
) -> None:
    """Spin up to `job.spin_limit` times, then yield.

    Reaching the limit means that a worker was preempted, so the job stops `stop_delay_steps` later: the delay lets
    every worker see the new `stop_step` in time. A delay of 0 yields at once and never stops the job.
    """
    spin_limit, spin_count = builder.load_job().load_field(Job.spin_limit), builder.create_variable(0)
    with builder.while_loop(is_blocked):
        spin_count.set(spin_count.get() + 1)
        emit_pause(builder)
        on_spin()
        with builder.if_then(spin_count.get().equals(spin_limit) & (stop_delay_steps > 0)):
            stop_step = builder.load_job().get_field_address(Job.stop_step)
            stop_step.update_atomic("min", builder.step.load_field(Step.index) + stop_delay_steps)
        with builder.if_then((spin_count.get() > spin_limit) | stop_delay_steps.equals(0)):
            builder.call(I32, builder.load_job().load_field(Job.yield_thread))


def emit_run_tasks(builder: KernelBuilder) -> None:
    """Post the payload's terminated list of tasks on `queue`, and return when all of them have finished."""
    queue = builder.get_pointer_argument("queue")
    task, next_task = (
        builder.create_variable(builder.get_payload_address()),
        queue.get_field_address(TaskQueue.next_task),
    )
    next_task.compare_exchange(builder.to_register(0, POINTER), task.get())
    with builder.while_loop(lambda: task.get().not_equals(0)):
        _emit_try_task(builder, queue, task.get())
        task.set(next_task.load_atomic(POINTER))
    thief_count = queue.get_field_address(TaskQueue.thief_count)
    _emit_spin_wait(builder, lambda: thief_count.load_atomic() > 0, stop_delay_steps=builder.to_register(1, I64))


def emit_barrier(builder: KernelBuilder) -> None:
    """Wait for all workers, and poll the `queue_count` task `queues` round-robin from `worker_index` on."""
    arrival_target = builder.step.load_field(Step.arrival_target) + builder.load_job().load_field(Job.worker_count)
    builder.step.store_field(Step.arrival_target, arrival_target)
    arrival_count = builder.load_job().get_field_address(Job.arrival_count)
    queue_count, victim_index = (
        builder.get_argument("queue_count"),
        builder.create_variable(builder.get_argument("worker_index")),
    )
    arrival_count.update_atomic("add", 1)

    def is_blocked() -> Register:
        return arrival_count.load_atomic() < arrival_target

    def steal_task() -> None:
        queue = builder.get_pointer_argument("queues") + victim_index.get() * sizeof(TaskQueue)
        task = queue.get_field_address(TaskQueue.next_task).load_atomic(POINTER)
        # A task that was loaded after the last arrival belongs to the next phase.
        with builder.if_then(task.not_equals(0)), builder.if_then(is_blocked()):
            queue.get_field_address(TaskQueue.thief_count).update_atomic("add", 1)
            _emit_try_task(builder, queue, task)
            queue.get_field_address(TaskQueue.thief_count).update_atomic("sub", 1)
        next_index = victim_index.get() + 1
        victim_index.set(
            task.not_equals(0).select(victim_index.get(), (next_index < queue_count).select(next_index, 0))
        )

    _emit_spin_wait(builder, is_blocked, builder.get_argument("stop_delay_steps"), steal_task)
