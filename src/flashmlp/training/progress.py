"""Progress through a fit, as a fraction from 0 to 1."""

from collections.abc import Callable, Iterator

type ProgressRange = tuple[float, float]
type ProgressCallback = Callable[[float], None]  # Receives the completed fraction, and may raise to cancel.


def ignore_progress(fraction: float) -> None:
    pass


def slice_progress_range(progress_range: ProgressRange, start: int, stop: int, step_count: int) -> ProgressRange:
    """Return the part of `progress_range` that steps `start` to `stop`, out of `step_count`, move through."""
    low, high = progress_range
    return low + (high - low) * start / step_count, low + (high - low) * stop / step_count


def split_steps(
    step_count: int, max_step_count: int, progress_range: ProgressRange
) -> Iterator[tuple[int, ProgressRange]]:
    """Yield the size and the progress range of each chunk of at most `max_step_count` steps."""
    for start in range(0, step_count, max_step_count):
        stop = min(start + max_step_count, step_count)
        yield stop - start, slice_progress_range(progress_range, start, stop, step_count)
