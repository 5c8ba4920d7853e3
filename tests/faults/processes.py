"""Run a test's function in a subprocess, which may crash, be killed or have resource limits."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil
import pytest

IS_WINDOWS = sys.platform == "win32"
requires_fork = pytest.mark.skipif(IS_WINDOWS, reason="needs fork")
TIMEOUT_SECONDS = 240
# Children are forked from a server that has imported the libraries, but has compiled and started nothing.
_CONTEXT = multiprocessing.get_context("spawn" if IS_WINDOWS else "forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", "hypothesis.strategies", "flashmlp.estimators.mlp", "flashmlp.estimators.tabular"]
)


def _call_function(module_name, function_name, arguments):
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if IS_WINDOWS:
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    else:
        signal.alarm(TIMEOUT_SECONDS)
    sys.modules["torch"] = None  # `engines` would spend a second on importing it.
    import_module("engines")
    del sys.modules["torch"]
    for category in UserWarning, RuntimeWarning:
        warnings.simplefilter("ignore", category)
    return getattr(import_module(module_name), function_name)(*arguments)


def run_in_subprocess(function, *arguments):
    """Return the function's result or raise its error. Raise BrokenProcessPool if the subprocess dies."""
    module_path = Path(function.__code__.co_filename).relative_to(Path(__file__).parents[1])
    module_name = ".".join(module_path.with_suffix("").parts)
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(_call_function, module_name, function.__name__, arguments).result()


def get_resource_usage():
    """Return the virtual and resident bytes, and the counts of threads (native ones too) and open files."""
    process = psutil.Process()
    memory, file_count = process.memory_info(), process.num_handles() if IS_WINDOWS else process.num_fds()
    return memory.vms, memory.rss, process.num_threads(), file_count


def limit_address_space(additional_bytes):
    """Allow the process to map only `additional_bytes` more, even if untouched. Only Linux enforces it."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (get_resource_usage()[0] + additional_bytes, resource.RLIM_INFINITY))


def send_sigint_after(seconds):
    # On Windows os.kill terminates the process, and a real Ctrl-C also runs the C handler on another thread.
    send_signal = signal.raise_signal if IS_WINDOWS else partial(os.kill, os.getpid())
    timer = threading.Timer(seconds, send_signal, (signal.SIGINT,))
    timer.start()
    return timer


def count_settled_threads():
    """Return the thread count, native ones included, after the idle timeout of the thread pool."""
    time.sleep(0.3)
    return get_resource_usage()[2]
