"""Measure the latency of Ctrl-C and of limit errors: cd tests && python -m faults.timing"""

import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from faults.processes import run_in_subprocess, send_sigint_after
from faults.test_interrupts import JOBS
from faults.test_limits import LIMIT_CASES, capture_limit_error


def measure_interrupt_latency(name, thread_count):
    job, latencies = JOBS[name](thread_count), []
    for _ in range(3):
        delay_seconds = random.uniform(0.2, 0.9)
        signal_time = time.monotonic() + delay_seconds
        send_sigint_after(delay_seconds)
        with suppress(KeyboardInterrupt):
            job()
        latencies.append(time.monotonic() - signal_time)
    return max(latencies)


def measure_error_latency(name, directory):
    start_time = time.monotonic()
    capture_limit_error(name, directory)
    return time.monotonic() - start_time


def measure_command_latency(directory, delay_seconds):
    command = [sys.executable, "-m", "flashmlp", "train", "table.csv", "-t", "c0", "-o", "model", "--epochs", "10000"]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        time.sleep(delay_seconds)
        process.send_signal(signal.SIGINT)
        signal_time = time.monotonic()
    return time.monotonic() - signal_time


def main():
    for name in JOBS:
        print(
            f"Ctrl-C, {name}:",
            *(f"{run_in_subprocess(measure_interrupt_latency, name, thread_count):.2f} s" for thread_count in (1, 2)),
        )
    with tempfile.TemporaryDirectory() as directory:
        header = ",".join(f"c{column}" for column in range(20))
        np.savetxt(path := Path(directory, "table.csv"), np.random.normal(size=(10_000, 20)), "%.4f", ",")
        path.write_text(f"{header}\n{path.read_text() * 50}")
        print(
            "Ctrl-C, flashmlp train:",
            *(f"{measure_command_latency(directory, delay_seconds):.2f} s" for delay_seconds in (0.5, 1, 1.5, 2, 3, 4)),
        )
        latencies = {name: run_in_subprocess(measure_error_latency, name, directory) for name in LIMIT_CASES}
    print(
        *(f"Limit error, {name}: {latencies[name]:.2f} s" for name in sorted(latencies, key=latencies.get)[-5:]),
        sep="\n",
    )


if __name__ == "__main__":
    main()
