"""Worker threads that start at any point of the process's life, and waits that Ctrl-C interrupts on every platform."""

import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Executor, Future, wait
from functools import cache, partial
from importlib import import_module
from queue import SimpleQueue
from types import ModuleType
from typing import Any

POLL_SECONDS = 0.05  # On Windows, a signal does not interrupt a wait on a lock.
_exit_hook_lock = threading.Lock()
_thread_state = threading.local()


class ThreadPool(Executor):
    """Runs calls in submission order. Unlike ThreadPoolExecutor, it still works after the main thread has returned."""

    def __init__(self, max_thread_count: int) -> None:
        self._max_thread_count = max_thread_count
        self._threads: list[threading.Thread] = []
        self._queue = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._cancel_event = threading.Event()

    def __exit__(self, error_type: type[BaseException] | None, *error_details: object) -> None:
        if error_type:  # Nothing will read the results of the running calls.
            self._cancel_event.set()
        self.shutdown()

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()
        self._queue.put((future, partial(function, *args, **kwargs)))
        if len(self._threads) < self._max_thread_count:
            # A daemon, so that a Ctrl-C that skips `shutdown` cannot block the interpreter's exit.
            thread = threading.Thread(target=self._run_calls, daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._queue.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _run_calls(self) -> None:
        _thread_state.cancel_event = self._cancel_event
        for future, call in iter(self._queue.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del future, call  # An idle thread must not keep a large result alive.
        self._queue.put(None)  # Passes the stop signal to the next thread.


def raise_if_cancelled() -> None:
    """In a ThreadPool's thread, abort the current call if an exception has ended the pool's `with` block."""
    if hasattr(_thread_state, "cancel_event") and _thread_state.cancel_event.is_set():
        raise CancelledError


def wait_for_result[T](future: Future[T]) -> T:
    while not wait([future], POLL_SECONDS).done:
        pass
    return future.result()


def prefetch_items[T](items: Iterable[T]) -> Generator[T]:
    """Yield `items`, producing each on another thread while the previous one is in use."""
    wrapped_items = ((item,) for item in items)  # The empty tuple marks the end.
    with ThreadPool(1) as pool:
        future = pool.submit(next, wrapped_items, ())
        while wrapped_item := wait_for_result(future):
            future = pool.submit(next, wrapped_items, ())
            yield from wrapped_item


@cache
def import_uninterrupted(name: str) -> ModuleType:
    """Import on a thread, which receives no signal: Ctrl-C during a nanobind module's import aborts the process."""
    with ThreadPool(1) as pool:
        return wait_for_result(pool.submit(import_module, name))


def import_executor_modules() -> None:
    """Let SciPy and scikit-learn be imported after the main thread has returned.

    They import these modules, each of which registers an exit hook. `threading` rejects that during shutdown.
    """
    for name in "concurrent.futures.thread", "concurrent.futures.process":
        try:
            import_module(name)
        except RuntimeError:
            from unittest.mock import patch

            # Running the hook at once leaves the module as if it had been imported before shutdown.
            with _exit_hook_lock, patch("threading._register_atexit", lambda hook: hook()):
                import_module(name)
