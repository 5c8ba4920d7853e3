"""Select the worker count by timing, which is safe because every count gives the same result.

No formula can predict it: the latency between two cores may be 100 ns or 700, and another process may preempt either.
"""

from dataclasses import dataclass

# The least work for each thread that amortizes its barriers, its creation, and a handoff to a running thread.
MIN_STEP_SECONDS_PER_THREAD = 1e-6
MIN_SECONDS_PER_NEW_THREAD = 6e-5
MIN_SECONDS_PER_WARM_THREAD = 2.8e-6
COMPUTE_BOUND_SECONDS_PER_THREAD = 2.5e-5  # With this much work in a step, barriers are negligible on any machine.
TRIAL_SECONDS, MAX_CHUNK_SECONDS = 0.001, 0.08
TRIAL_STEP_COUNT = 24  # The first steps are slow, while the weights migrate between caches.
HISTORY_SECONDS = 0.01  # The weight of a candidate's earlier timings, next to its latest launch.
MIN_BACKOFF_FACTOR, MAX_BACKOFF_FACTOR = 1, 100  # The delay before a retry, over the time that the last trial lost.


@dataclass
class _Candidate:
    worker_count: int
    min_step_seconds: float
    measured_seconds: float = 0.0
    measured_step_count: float = 0.0
    retry_time: float = 0.0
    backoff_factor: float = MIN_BACKOFF_FACTOR

    @property
    def seconds_per_step(self) -> float:
        return (
            self.measured_seconds / self.measured_step_count
            if self.measured_step_count
            else 1.5 * self.min_step_seconds
        )

    def estimate_best_step_time(self, now: float) -> float:
        """The estimate is optimistic once the candidate is due for a trial."""
        return min(self.min_step_seconds, self.seconds_per_step) if now >= self.retry_time else self.seconds_per_step


class ThreadCountTuner:
    def __init__(self, thread_count: int, min_step_seconds: float) -> None:
        """`min_step_seconds` is a lower bound for one worker."""
        worker_counts = sorted({thread_count >> shift for shift in range(thread_count.bit_length())})
        self._candidates = {count: _Candidate(count, min_step_seconds / count) for count in worker_counts}
        self._is_compute_bound = min_step_seconds >= thread_count * COMPUTE_BOUND_SECONDS_PER_THREAD
        self._was_preempted = False

    def select_launch(self, now: float, max_worker_count: int) -> tuple[int, int]:
        """Return the worker count and the step count of the next launch."""
        candidates = [
            candidate for candidate in self._candidates.values() if candidate.worker_count <= max_worker_count
        ]
        skips_fewer_workers = self._is_compute_bound and not self._was_preempted
        eligible = [
            candidate
            for candidate in candidates
            if candidate.measured_step_count or not skips_fewer_workers or candidate is candidates[-1]
        ]
        fastest = min(eligible, key=lambda candidate: candidate.seconds_per_step)
        if skips_fewer_workers:
            candidates = [candidate for candidate in candidates if candidate.worker_count >= fastest.worker_count]
        step_seconds = fastest.seconds_per_step
        selected = min(
            candidates,
            key=lambda candidate: step_seconds if candidate is fastest else candidate.estimate_best_step_time(now),
        )
        if selected is fastest and fastest.measured_step_count:
            # It runs until a potentially faster candidate is due for a trial.
            retry_delays = [
                other.retry_time - now
                for other in candidates
                if other is not fastest and other.min_step_seconds < step_seconds
            ]
            chunk_seconds = max(min([MAX_CHUNK_SECONDS, *retry_delays]), 2 * TRIAL_SECONDS)
            return fastest.worker_count, 1 + int(chunk_seconds / step_seconds)
        # The candidate's timings are stale, so its trial starts from the fastest one's rate.
        self._was_preempted = False
        selected.measured_seconds, selected.measured_step_count = TRIAL_SECONDS, TRIAL_SECONDS / step_seconds
        warm_up_step_count = min(TRIAL_STEP_COUNT, MAX_CHUNK_SECONDS / 4 / fastest.seconds_per_step)
        return selected.worker_count, 1 + int(max(selected.measured_step_count, warm_up_step_count))

    def record_launch(
        self, worker_count: int, step_count: int, seconds: float, now: float, was_preempted: bool
    ) -> None:
        candidate = self._candidates[worker_count]
        self._was_preempted |= was_preempted
        decay = min(1.0, HISTORY_SECONDS / candidate.measured_seconds)
        candidate.measured_seconds = decay * candidate.measured_seconds + seconds
        candidate.measured_step_count = decay * candidate.measured_step_count + step_count
        best_step_seconds = min(other.seconds_per_step for other in self._candidates.values())
        if candidate.seconds_per_step > best_step_seconds:
            # Exponential backoff: each slower trial multiplies `backoff_factor` by 4, up to MAX_BACKOFF_FACTOR.
            lost_seconds = max(seconds - step_count * best_step_seconds, 2 * TRIAL_SECONDS)
            candidate.retry_time = now + candidate.backoff_factor * lost_seconds
            candidate.backoff_factor = min(4 * candidate.backoff_factor, MAX_BACKOFF_FACTOR)
        elif seconds > HISTORY_SECONDS:
            candidate.backoff_factor = max(MIN_BACKOFF_FACTOR, candidate.backoff_factor / 4)
