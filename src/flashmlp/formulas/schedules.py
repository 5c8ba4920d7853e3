"""Schedules. Each maps the training progress, from 0 to 1, to a factor."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Progress = NDArray[np.float64]
Schedule = Callable[[Progress], Progress | float]
WARMUP_FRACTION = 0.1


def constant(progress: Progress) -> float:
    return 1.0


def step(progress: Progress) -> Progress:
    """1 for the first half, 0.1 for the third quarter and 0.01 for the last."""
    return np.where(progress < 0.5, 1.0, np.where(progress < 0.75, 0.1, 0.01))


def cosine(progress: Progress) -> Progress:
    return 0.5 + 0.5 * np.cos(np.pi * progress)


def warmup(progress: Progress) -> Progress:
    """Increases linearly from 0.01 to 1 over WARMUP_FRACTION, then is constant."""
    return np.minimum(0.01 + progress / WARMUP_FRACTION, 1.0)


def warmup_cosine(progress: Progress) -> Progress:
    return warmup(progress) * cosine(np.maximum(progress - WARMUP_FRACTION, 0) / (1 - WARMUP_FRACTION))


def flat_cosine(progress: Progress) -> Progress:
    """1 for the first half, then a cosine decay to 0."""
    return cosine(np.maximum(2 * progress - 1, 0))


SCHEDULES: dict[str, Schedule] = {
    schedule.__name__: schedule for schedule in (constant, step, cosine, warmup, warmup_cosine, flat_cosine)
}
