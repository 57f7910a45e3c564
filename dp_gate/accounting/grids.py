"""Choose grids for many schedules at once, and refine them until each ε is accurate.

Every curve is an upper bound on any grid, so the estimates here decide only how tight it is.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dp_gate.accounting import pld
from dp_gate.accounting.bounds import Floats
from dp_gate.accounting.losses import LARGEST_EXPONENT, Loss, upper_shares

MAX_POINTS = 2**22
MAX_STEPS = 10**12

_RISING = 2.0 ** (np.arange(-120, 121) / 4)
_TILTS = np.concatenate([-_RISING[::-4], [0.0], _RISING])
_UNTILTED = int(np.flatnonzero(_TILTS == 0)[0])
_CUT_SHARE = 1e-4  # of δ, given up to the steps' cut tails
_MAX_STORED = 10**7  # frequencies held at once, at 24 bytes each
_SKETCH_WORK = 20_000
# Each try's tilt, in quarter-octaves below the one that is best for Chernoff's bound. That one
# needs a wide window when the tail is heavy, and overshoots when the loss is bounded.
_TILT_TRIES = (2, 0, 6, 14, 30)


class OutOfWorkError(Exception):
    """The next computation would take too long or too much memory."""


class Work:
    """An allowance, in grid points processed. Unlike a clock, it gives one answer everywhere."""

    def __init__(self, points: float) -> None:
        self.left = points

    def spend(self, points: float) -> None:
        if points > self.left:
            raise OutOfWorkError
        self.left -= points


@dataclass(eq=False)
class Task:
    """One direction of one schedule, and what is known so far of its ε at ``delta``."""

    steps: pld.Steps
    delta: float
    upper: float = math.inf
    lower: float = 0.0

    def within(self, relative: float, absolute: float) -> bool:
        return self.upper <= self.lower * (1 + relative) + absolute

    @property
    def accurate(self) -> bool:
        """Whether ε is within 0.5% + 0.005, with room for the error of ``lower`` itself."""
        return self.within(0.004, 0.0025)


@dataclass(frozen=True)
class _Shape:
    """A loss, or a sum of losses, in outline."""

    log_moments: Floats  # at each of _TILTS
    mean: float
    variance: float
    span: float  # of the widest single step


class Solver:
    """Narrows the ε of ``tasks``. Those of similar size share a grid and its transforms."""

    def __init__(self, tasks: Sequence[Task], work: Work) -> None:
        self._tasks, self._work = tasks, work
        self._tail = min(_CUT_SHARE * task.delta / sum(task.steps.values()) for task in tasks)
        losses = {loss: None for task in tasks for loss in task.steps}
        work.spend(_SKETCH_WORK * len(losses))
        self._sketches = {loss: loss.sketch(self._tail) for loss in losses}
        singles = {loss: _outline(*sketch) for loss, sketch in self._sketches.items()}
        self._shapes = {task: _summed(task.steps, singles) for task in tasks}
        # A few schedules can afford more digits than are promised.
        self._fewest_points = min(max(2**21 // (len(losses) + len(tasks)), 2**12), 2**18)

    def solve(self) -> Iterator[pld.Curve]:
        """Narrow every task that the allowance reaches, yielding each curve on the way."""
        pending = sorted(self._tasks, key=lambda task: -self._shapes[task].variance)
        while pending:
            leader, *others = pending
            floor = self._shapes[leader].variance / 16
            try:
                yield from self._lead(
                    leader, [t for t in others if self._shapes[t].variance > floor]
                )
            except OutOfWorkError:
                others = [task for task in others if self._shapes[task].variance <= floor]
            pending = [task for task in others if not _finished(task)]

    def untilted(self, task: Task) -> pld.Curve:
        """The curve where δ is large, which a tilted grid does not resolve."""
        grid = self._grid(task, _UNTILTED, self._first_spacing(task), 2**20)
        return next(self._run(grid, _UNTILTED, [task]))[0]

    def _lead(self, leader: Task, followers: list[Task]) -> Iterator[pld.Curve]:
        """Refine a grid until it suits ``leader``, and read off the followers that it fits."""
        tilts = self._tilts(leader)
        tilt, spacing, most = tilts.pop(0), self._first_spacing(leader), 2**19
        for _ in range(8):
            grid = self._grid(leader, tilt, spacing, most)
            runs = self._run(grid, tilt, [leader, *followers])
            curve, blur = next(runs)
            yield curve
            if _finished(leader):
                break
            allowed = 0.001 * min(leader.upper, float(curve.epsilons[-1])) + 0.0005
            if blur > allowed and grid.points < MAX_POINTS:
                spacing, most = grid.spacing * max(0.7 * (allowed / blur) ** 0.5, 0.1), MAX_POINTS
            elif tilts and not leader.accurate and leader.upper - leader.lower > 1.5 * blur:
                tilt = tilts.pop(0)
            else:
                break
        if not leader.accurate:
            raise OutOfWorkError
        yield from (curve for curve, _ in runs)

    def _tilts(self, task: Task) -> list[int]:
        shape = self._shapes[task]
        reach = (shape.log_moments[_UNTILTED + 1 :] - math.log(task.delta)) / _RISING - shape.mean
        best = int(np.argmax(reach <= reach.min() + 0.02 * abs(reach.min())))
        tilts = [_UNTILTED + 1 + max(best - below, 0) for below in _TILT_TRIES]
        plain_will_do = task.delta > max(1e-4, 1e-8 * sum(task.steps.values()))
        return [_UNTILTED, *tilts] if plain_will_do else tilts

    def _first_spacing(self, task: Task) -> float:
        """Splitting adds spacing²/6 to each step's variance, so this adds 0.2% in all."""
        return 0.11 * math.sqrt(self._shapes[task].variance / sum(task.steps.values()))

    def _grid(self, task: Task, tilt: int, spacing: float, most: int) -> pld.Grid:
        added = (0.0, 0.0)
        for _ in range(3):  # the window depends on the spacing, which depends on the window
            bottom, top, probe = self._window(task, tilt, added)
            width = 1.1 * max(top - bottom, self._shapes[task].span, 1e-6 * abs(top), 1e-7)
            wanted = max(width / max(spacing, width / most), self._fewest_points)
            octave = 2 ** math.floor(math.log2(wanted) - 2)
            points = min(octave * next(n for n in (4, 5, 6, 8) if n * octave >= wanted), most)
            added = _blurring(task.steps, self._sketches, width / points, {})
        return pld.Grid(width / points, points, float(_TILTS[tilt]), probe, self._tail)

    def _window(
        self, task: Task, tilt: int, added: tuple[float, float]
    ) -> tuple[float, float, float]:
        """Where the tilted mass lies, by Chernoff's bound, and the exponent that gave the top."""
        logs = self._shapes[task].log_moments + added[0] * _TILTS + added[1] * _TILTS**2 / 2
        with np.errstate(divide="ignore"):
            ends = (logs - logs[tilt] + pld.OUTSIDE) / (_TILTS - _TILTS[tilt])
        probe = tilt + 1 + int(np.argmin(ends[tilt + 1 :]))
        return float(ends[:tilt].max()), float(ends[probe]), float(_TILTS[probe])

    def _run(
        self, grid: pld.Grid, tilt: int, tasks: list[Task]
    ) -> Iterator[tuple[pld.Curve, float]]:
        """Narrow each task that fits ``grid``; yield its curve and the spacing's cost in ε."""
        fewest: dict[Loss, int] = {}
        for task in tasks:
            for loss, count in task.steps.items():
                fewest[loss] = min(count, fewest.get(loss, count))
        spectra: dict[Loss, pld.Spectrum] = {}
        blurs: dict[Loss, tuple[float, float]] = {}
        width = grid.points * grid.spacing
        for task in tasks:
            added = _blurring(task.steps, self._sketches, grid.spacing, blurs)
            bottom, top, _ = self._window(task, tilt, added)
            if task is not tasks[0] and max(top - bottom, self._shapes[task].span) > width:
                continue
            self._transform(task, grid, fewest, spectra)
            shortest = min(len(spectra[loss].logs) for loss in task.steps)
            self._work.spend(grid.points + len(task.steps) * (shortest / 20 + 50))
            curve = pld.curve(task.steps, spectra, grid, top + max(width - top + bottom, 0) / 2)
            least, slope = curve.least_epsilon(task.delta)
            spread = math.sqrt(2 * added[1] * -math.log(task.delta))
            blur = added[0] + min(added[1] * slope / 2, spread)
            task.upper = min(task.upper, curve.epsilon(task.delta))
            task.lower = max(task.lower, least - blur)
            yield curve, blur

    def _transform(
        self, task: Task, grid: pld.Grid, fewest: dict[Loss, int], spectra: dict[Loss, pld.Spectrum]
    ) -> None:
        """Add the spectra that ``task`` lacks, within the limits on time and memory."""
        missing = [loss for loss in task.steps if loss not in spectra]
        cells = sum(float(np.ptp(self._sketches[loss][0])) for loss in missing) / grid.spacing
        self._work.spend(len(missing) * (grid.points / 3 + 5000) + 2 * cells)
        stored = sum(len(spectrum.logs) for spectrum in spectra.values())
        for loss in missing:
            if stored > _MAX_STORED:
                for unused in spectra.keys() - task.steps.keys():
                    stored -= len(spectra.pop(unused).logs)
            if stored > _MAX_STORED:
                raise OutOfWorkError
            spectra[loss] = pld.transform(loss, grid, fewest[loss])
            stored += len(spectra[loss].logs)


def _finished(task: Task) -> bool:
    return task.within(0.002, 0.001)


def _outline(losses: Floats, masses: Floats) -> _Shape:
    losses, masses = losses[masses > 0], masses[masses > 0]
    exponents = np.log(masses) + _TILTS[:, None] * losses
    peaks = exponents.max(axis=1)
    log_moments = peaks + np.log(np.exp(np.maximum(exponents - peaks[:, None], -60)).sum(axis=1))
    mean = float(masses @ losses)
    return _Shape(log_moments, mean, float(masses @ (losses - mean) ** 2), float(np.ptp(losses)))


def _summed(steps: pld.Steps, singles: dict[Loss, _Shape]) -> _Shape:
    parts = [(singles[loss], float(count)) for loss, count in steps.items()]
    return _Shape(
        log_moments=np.sum([count * part.log_moments for part, count in parts], axis=0),
        mean=sum(count * part.mean for part, count in parts),
        variance=sum(count * part.variance for part, count in parts),
        span=max(part.span for part, _ in parts),
    )


def _blurring(
    steps: pld.Steps,
    sketches: dict[Loss, tuple[Floats, Floats]],
    spacing: float,
    known: dict[Loss, tuple[float, float]],
) -> tuple[float, float]:
    """The mean and the variance that a grid adds to the sum of ``steps``."""
    mean = variance = 0.0
    for loss, count in steps.items():
        if loss not in known:
            losses, masses = sketches[loss]
            offsets = losses % spacing
            shares = np.where(losses > LARGEST_EXPONENT, 1, upper_shares(offsets, spacing))
            known[loss] = (
                float(masses @ (shares * spacing - offsets)),
                float(masses @ (shares * (1 - shares))) * spacing**2,
            )
        mean += count * known[loss][0]
        variance += count * known[loss][1]
    return mean, variance
