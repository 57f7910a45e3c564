"""The tight ε of schedules, valid had each schedule been fixed in advance."""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from dp_gate.accounting import bounds, grids, pld
from dp_gate.accounting.bounds import Schedule
from dp_gate.accounting.losses import LaplaceLoss, Loss, RandomizedResponse, SampledGaussian
from dp_gate.accounting.mechanisms import (
    Claimed,
    DpSgd,
    Gaussian,
    Laplace,
    Mechanism,
    NoPrivacy,
    Thresholded,
)

__all__ = [
    "VERSION",
    "WORK",
    "Schedule",
    "Tight",
    "directions",
    "solvable",
    "solve",
    "tight_epsilons",
]

VERSION = "tilted-pld-1"
"""Names the method in cache keys and reports. Change it whenever a figure could change."""

WORK = 1.2e8
"""The grid points that one call may process, which is a few seconds."""

_Key: TypeAlias = frozenset[tuple[Mechanism, int]]


@dataclass(frozen=True)
class Tight:
    """An upper bound on ε. With the method "renyi", the tight figure was out of reach."""

    epsilon: float
    method: Literal["tight", "renyi"]


def tight_epsilons(
    schedules: Sequence[Schedule], delta: float, *, work: float = WORK
) -> list[Tight]:
    """Each schedule's ε at ``delta``, at most 0.5% + 0.005 above the truth unless it says "renyi".

    Pass all the cohorts in one call: they share the transform of each mechanism.
    """
    bounds.check_delta(delta)
    keys = [frozenset(bounds.checked(schedule).items()) for schedule in schedules]
    distinct = {
        key: {m: n for m, n in s.items() if n} for key, s in zip(keys, schedules, strict=True)
    }
    results: dict[_Key, Tight] = {}
    tasks: dict[_Key, list[grids.Task]] = {}
    fallbacks = bounds.best_renyi(list(distinct.values()), delta)
    for (key, schedule), (fallback, _) in zip(distinct.items(), fallbacks, strict=True):
        left = bounds.remaining_delta(schedule, delta)
        if (exact := _closed_form(schedule, left)) is not None:
            results[key] = Tight(min(exact, fallback), "tight")
            continue
        results[key] = Tight(fallback, "renyi")
        pure = math.fsum(bounds.pure_epsilon(m) * count for m, count in schedule.items())
        both = [grids.Task(steps, left, min(fallback, pure)) for steps in directions(schedule)]
        if solvable(both[0]):
            tasks[key] = both
    for key, epsilon in zip(tasks, solve(list(tasks.values()), work), strict=True):
        if epsilon is not None:
            results[key] = Tight(epsilon, "tight")
    return [results[key] for key in keys]


def solve(schedules: Sequence[Sequence[grids.Task]], work: float) -> list[float | None]:
    """The larger ε of each schedule's directions, or None where it is not accurate."""
    allowance = grids.Work(work)
    _narrow([first for first, *_ in schedules], allowance)
    seconds = []
    for first, *others in schedules:
        for second in others:
            second.lower = first.lower  # below that, this direction does not matter
            if first.accurate:
                seconds.append(second)
    _narrow(seconds, allowance)
    return [
        max(task.upper for task in tasks) if all(task.accurate for task in tasks) else None
        for tasks in schedules
    ]


def solvable(task: grids.Task) -> bool:
    """Whether double precision can hold the task's δ and its number of steps."""
    return task.delta > 1e-200 and 0 < sum(task.steps.values()) <= grids.MAX_STEPS


def directions(schedule: Schedule, size: int = 1) -> list[pld.Steps]:
    """The losses for removing ``size`` records, and for adding them where those differ."""
    removing: Counter[Loss] = Counter()
    adding: Counter[Loss] = Counter()
    symmetric: Counter[Loss] = Counter()
    for mechanism, count in schedule.items():
        match mechanism:
            case DpSgd(sample_rate=q, noise_multiplier=sigma, steps=steps) if q < 1:
                removing[SampledGaussian(q, sigma, size)] += steps * int(count)
                adding[SampledGaussian(q, sigma, size, reverse=True)] += steps * int(count)
            case Laplace(scale=scale):
                symmetric[LaplaceLoss(size / scale)] += int(count)
            case Claimed(epsilon=epsilon) if epsilon > 0:
                symmetric[RandomizedResponse(size * epsilon)] += int(count)
    if mu := _unsampled_mu(schedule):
        symmetric[SampledGaussian(1.0, 1 / (size * mu))] = 1
    return [removing + symmetric, adding + symmetric] if removing else [symmetric]


def _narrow(tasks: list[grids.Task], work: grids.Work) -> None:
    if tasks:
        with contextlib.suppress(grids.OutOfWorkError):
            for _ in grids.Solver(tasks, work).solve():
                pass


def _unsampled_mu(schedule: Schedule) -> float:
    """Gaussian mechanisms without sampling compose to exactly one, of this μ."""
    squares = [
        count * (m.steps if isinstance(m, DpSgd) else 1) / m.noise_multiplier**2
        for m, count in schedule.items()
        if isinstance(m, Gaussian | Thresholded) or (isinstance(m, DpSgd) and m.sample_rate == 1)
    ]
    return math.sqrt(math.fsum(squares)) * (1 + 1e-15)


def _closed_form(schedule: Schedule, left: float) -> float | None:
    if left < 0 or NoPrivacy() in schedule:
        return math.inf
    if left == 0:
        return math.fsum(bounds.pure_epsilon(m) * count for m, count in schedule.items())
    if any(
        isinstance(m, Laplace)
        or (isinstance(m, Claimed) and m.epsilon > 0)
        or (isinstance(m, DpSgd) and m.sample_rate < 1)
        for m in schedule
    ):
        return None
    return bounds.gaussian_epsilon(_unsampled_mu(schedule), left)
