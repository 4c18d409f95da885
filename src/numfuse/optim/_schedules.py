"""Learning rates as functions of the step count, which starts at 0 and may be an array."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Schedule = Callable[[Any], Any]


def constant_schedule(value: float) -> Schedule:
    """Always `value`."""

    def schedule(count: Any) -> Any:
        return value

    return schedule


def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """Holds `init_value` until `transition_begin`, moves to `end_value`, and stays there."""
    if transition_steps <= 0:
        return constant_schedule(init_value)

    def schedule(count: Any) -> Any:
        done = np.clip((count - transition_begin) / transition_steps, 0, 1)
        return (init_value - end_value) * (1 - done) + end_value

    return schedule


def cosine_decay_schedule(
    init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0
) -> Schedule:
    """Falls along half a cosine from `init_value` to `alpha * init_value`, and stays there."""
    if decay_steps <= 0:
        raise ValueError(f"`decay_steps` must be positive, not {decay_steps}")

    def schedule(count: Any) -> Any:
        cosine = (1 + np.cos(np.pi * np.minimum(count / decay_steps, 1))) / 2
        return init_value * ((1 - alpha) * cosine**exponent + alpha)

    return schedule


def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> Schedule:
    """A linear rise, then a cosine decay. `decay_steps` includes the `warmup_steps`."""
    if decay_steps <= warmup_steps:
        raise ValueError(
            f"`decay_steps` ({decay_steps}) includes the warm-up, so it must be more than "
            f"`warmup_steps` ({warmup_steps})"
        )
    alpha = end_value / peak_value if peak_value else 0.0
    rise = linear_schedule(init_value, peak_value, warmup_steps)
    fall = cosine_decay_schedule(peak_value, decay_steps - warmup_steps, alpha, exponent)
    return join_schedules([rise, fall], [warmup_steps])


def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Schedule:
    """Multiplies by `decay_rate` every `transition_steps`, going no further than `end_value`."""
    if transition_steps <= 0 or decay_rate <= 0:
        raise ValueError("`transition_steps` and `decay_rate` must be positive")

    def schedule(count: Any) -> Any:
        periods = np.maximum(count - transition_begin, 0) / transition_steps
        value = init_value * np.power(decay_rate, np.floor(periods) if staircase else periods)
        if end_value is None:
            return value
        return np.maximum(value, end_value) if decay_rate < 1 else np.minimum(value, end_value)

    return schedule


def piecewise_constant_schedule(
    init_value: float, boundaries_and_scales: Mapping[int, float] | None = None
) -> Schedule:
    """From each step that is a key, the value is multiplied by that key's scale."""
    changes = tuple((boundaries_and_scales or {}).items())
    if any(factor < 0 for _, factor in changes):
        raise ValueError("the scales in `boundaries_and_scales` must not be negative")

    def schedule(count: Any) -> Any:
        value: Any = init_value
        for boundary, factor in changes:
            value = value * np.where(count >= boundary, factor, 1.0)
        return value

    return schedule


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Moves to the next schedule at each boundary. Each counts its own steps from 0."""
    if len(schedules) != len(boundaries) + 1:
        raise ValueError(
            f"there must be one boundary between each two schedules, but got {len(schedules)} "
            f"schedules and {len(boundaries)} boundaries"
        )
    if any(later < earlier for earlier, later in itertools.pairwise(boundaries)):
        raise ValueError("`boundaries` must be in ascending order")
    first, rest = schedules[0], tuple(zip(boundaries, schedules[1:], strict=True))

    def schedule(count: Any) -> Any:
        value: Any = first(count)
        for boundary, following in rest:
            later = following(np.maximum(count - boundary, 0))
            is_early: bool = count < boundary
            value = np.where(is_early, value, later)[()]
        return value

    return schedule
