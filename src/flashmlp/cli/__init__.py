"""The command line. Commands import NumPy and the rest only when they run, so that `--help` is fast."""

import atexit
import errno
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from flashmlp.cli.app import run_command
from flashmlp.cli.terminal import print_notice
from flashmlp.errors import FlashMLPError

_BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE, as a shell reports it.
_INTERRUPT_RETRY_SECONDS = 0.25


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Every expected failure is one line on standard error."""
    atexit.register(gc.freeze)  # The garbage collection at exit takes longer than a small command.
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # The caller closed it.
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with _handle_interrupts() as received_signals, warnings.catch_warnings():
        warnings.showwarning = lambda message, *args, **kwargs: print_notice(f"Warning: {message}", "yellow")
        try:
            run_command(list(sys.argv[1:] if arguments is None else arguments) or ["--help"])
            sys.stdout.flush()
        except BaseException as error:
            if not received_signals:
                return _report_error(error)
            # DuckDB turns an interruption into errors of its own.
            print_notice("Interrupted.")
            return 128 + received_signals[0]
    return 0


def _is_broken_pipe(error: BaseException) -> bool:
    """Windows reports a write to a closed pipe as EINVAL. An invalid path is EINVAL too, but sets `filename`."""
    is_failed_write = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and is_failed_write)


def _report_error(error: BaseException) -> int:
    """Print the message of an expected error and return the exit status. Raise any other error again."""
    status = 1
    if _is_broken_pipe(error):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return _BROKEN_PIPE_STATUS
    if isinstance(error, typer.TyperException):
        command = getattr(getattr(error, "ctx", None), "command_path", "flashmlp")
        message, status = f"{error.format_message().rstrip('.')}. See '{command} --help'.", error.exit_code
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    elif isinstance(error, FlashMLPError | OSError):
        message = error.format_for_command_line() if isinstance(error, FlashMLPError) else str(error)
    elif isinstance(error, MemoryError):
        message = "Out of memory. Use fewer rows or columns, or a smaller network."
    else:
        raise error
    print_notice(f"Error: {message}", "red")
    return status


@contextmanager
def _handle_interrupts() -> Iterator[list[int]]:
    """Turn SIGINT and SIGTERM into KeyboardInterrupt, so that temporary files are removed. Yield their numbers."""
    received_signals: list[int] = []

    def repeat_interrupt(signum: int, frame: object) -> None:
        """A finalizer, or a library's optional import, may have suppressed the KeyboardInterrupt."""
        if sys.exception() is None:
            raise KeyboardInterrupt

    def raise_interrupt(signum: int, frame: object) -> None:
        received_signals.append(signum)
        if sys.platform != "win32" and signal.SIGALRM not in previous_handlers:
            previous_handlers[signal.SIGALRM] = signal.signal(signal.SIGALRM, repeat_interrupt)
            signal.setitimer(signal.ITIMER_REAL, _INTERRUPT_RETRY_SECONDS, _INTERRUPT_RETRY_SECONDS)
        raise KeyboardInterrupt

    handled_signals = [
        signum for signum in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(signum) != signal.SIG_IGN
    ]
    previous_handlers = {signum: signal.signal(signum, raise_interrupt) for signum in handled_signals}
    try:
        yield received_signals
    finally:
        if received_signals and sys.platform != "win32":
            signal.setitimer(signal.ITIMER_REAL, 0)
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
