"""The selection of the worker count, on simulated machines."""

import pytest

from flashmlp.backends.cpu.runtime.autotuning import ThreadCountTuner

SHORT_STEP_SECONDS, LONG_STEP_SECONDS = 4e-6, 4e-4
PREEMPTION_SECONDS = 0.004


def simulate_throughput(min_step_seconds, slowdowns, duration=3.0, contention_end_time=0.0):
    """Return the steps run per `min_step_seconds`. `slowdowns` is a step's relative time, by worker count.

    Until `contention_end_time`, a launch with several workers is preempted in its first step.
    """
    tuner, now, total_step_count = ThreadCountTuner(max(slowdowns), min_step_seconds), 0.0, 0
    while now < duration:
        worker_count, step_count = tuner.select_launch(now, max(slowdowns))
        was_preempted = worker_count > 1 and now < contention_end_time
        step_count = 1 if was_preempted else step_count
        seconds = step_count * min_step_seconds * slowdowns[worker_count] + PREEMPTION_SECONDS * was_preempted
        now, total_step_count = now + seconds, total_step_count + step_count
        tuner.record_launch(worker_count, step_count, seconds, now, was_preempted)
    return total_step_count * min_step_seconds / now


@pytest.mark.parametrize("slowdowns", [{1: 2, 2: 1.1}, {1: 2, 2: 5}, {1: 2, 2: 1.2, 4: 0.9, 8: 1.6}])
def test_short_steps_converge_to_the_fastest_worker_count(slowdowns):
    assert simulate_throughput(SHORT_STEP_SECONDS, slowdowns) > 0.95 / min(slowdowns.values())


def test_long_steps_run_no_trials_on_an_idle_machine():
    assert simulate_throughput(LONG_STEP_SECONDS, {1: 3.5, 2: 1.8}, duration=0.3) == pytest.approx(1 / 1.8)


@pytest.mark.parametrize("min_step_seconds", [SHORT_STEP_SECONDS, LONG_STEP_SECONDS])
def test_the_worker_count_drops_under_contention_and_recovers(min_step_seconds):
    assert simulate_throughput(min_step_seconds, {1: 2, 2: 1}, contention_end_time=3) > 0.9 / 2
    assert simulate_throughput(min_step_seconds, {1: 2, 2: 1}, duration=10, contention_end_time=1) > 0.9
