"""What the whole privacy curve says about the best test of whether a record was used."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dp_gate.accounting import bounds, grids, renyi, tight
from dp_gate.accounting.bounds import Floats, Schedule
from dp_gate.accounting.mechanisms import Claimed, DpSgd, Laplace, Mechanism, NoPrivacy

FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)

_RENYI_ORDERS = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128)


@dataclass(frozen=True)
class Attacker:
    """Upper bounds on an attacker who knows every other record.

    The schedule's curve lies below that of ``mu``-GDP wherever its δ is at least ``delta_floor``.
    ``advantage`` is the largest true-positive rate less false-positive rate, and
    ``true_positive_rates`` is keyed by false-positive rate.
    """

    mu: float
    delta_floor: float
    advantage: float
    true_positive_rates: dict[float, float]


def best_attacker(
    schedule: Schedule, epsilon: float, delta: float, directions: list[grids.Task], work: float
) -> Attacker:
    """The bounds for an (``epsilon``, ``delta``)-DP schedule, from :func:`tight.analyse`."""
    reach = epsilon if math.isfinite(epsilon) else 0.0
    # μ needs the curve up to ε. The rates need it up to ln(1/0.001), which is under 7.
    for_mu = reach * np.linspace(0, 1, 8001) ** 2
    for_rates = 7 * np.linspace(0, 1, 4001) ** 2
    epsilons = np.concatenate([for_mu, for_rates])
    envelope = math.sqrt(math.fsum(count * _mu(m) ** 2 for m, count in schedule.items()))
    own = bounds.own_delta(schedule)
    deltas = own + (1 - own) * _deltas(schedule, directions, epsilons, envelope, work)
    deltas = np.where(epsilons >= epsilon, np.minimum(deltas, delta), deltas)

    mu = _least_mu(for_mu, deltas[: len(for_mu)]) if math.isfinite(epsilon) else math.inf
    rates = {rate: _power(for_rates, deltas[len(for_mu) :], rate) for rate in FALSE_POSITIVE_RATES}
    return Attacker(min(mu, envelope) if own == 0 else mu, delta, float(deltas[0]), rates)


def _mu(mechanism: Mechanism) -> float:
    """A μ that holds at every δ. It takes no credit for sampling."""
    match mechanism:
        case DpSgd(noise_multiplier=sigma, steps=steps):
            return math.sqrt(steps) / sigma * (1 + 1e-14)
        case Laplace() | Claimed():
            epsilon = bounds.pure_epsilon(mechanism)
            if epsilon < 1e-4:  # the formula below cancels here, and lies under its tangent
                return epsilon and max(epsilon * math.sqrt(math.pi / 2), 1e-100)
            return -2 * float(special.ndtri_exp(special.log_expit(-epsilon))) * (1 + 1e-10)
        case NoPrivacy():
            return math.inf
        case _:
            return (1 + 1e-14) / mechanism.noise_multiplier


def _deltas(
    schedule: Schedule, directions: list[grids.Task], epsilons: Floats, envelope: float, work: float
) -> Floats:
    """The least of the bounds on δ at each ε, leaving out the mechanisms' own δ."""
    if envelope == 0 or math.isinf(envelope):
        return np.full(len(epsilons), min(envelope, 1.0))
    deltas = np.minimum(bounds.gaussian_ceiling(envelope, epsilons), 1.0)
    if tight.is_gaussian(schedule):
        return deltas
    if tight.solvable(directions[0]):
        each = [_composed(task, epsilons, work / len(directions)) for task in directions]
        deltas = np.minimum(deltas, np.max(each, axis=0))
    for order in _RENYI_ORDERS:  # the inverse of renyi.to_epsilon
        rho = math.fsum(count * renyi.estimate(m, order) for m, count in schedule.items())
        logs = (order - 1) * (rho - epsilons + math.log1p(-1 / order)) - math.log(order)
        deltas = np.minimum(deltas, np.exp(np.minimum(logs, 0)))
        if order == 2:  # total variation is at most √(1 − e^-KL), and KL is at most this cost
            deltas = np.minimum(deltas, math.sqrt(-math.expm1(-rho)))
    return deltas


def _composed(task: grids.Task, epsilons: Floats, work: float) -> Floats:
    curves = list(task.curves)
    with contextlib.suppress(grids.OutOfWorkError):
        curves.append(grids.Solver([task], grids.Work(work)).untilted(task))
    return np.asarray(np.min([np.ones(len(epsilons)), *(c.at(epsilons) for c in curves)], axis=0))


def _least_mu(epsilons: Floats, deltas: Floats) -> float:
    """Both curves fall, so comparing each δ with the next ε covers the points in between."""
    if deltas[0] >= 1 - 1e-12:
        return math.inf
    if deltas[0] == 0:
        return 0.0
    return bounds.least(
        lambda mu: mu > 0 and bool(np.all(bounds.gaussian_deltas(mu, epsilons[1:]) >= deltas[:-1])),
        math.sqrt(2 * epsilons[-1]) + 20,
    ) * (1 + 1e-9)


def _power(epsilons: Floats, deltas: Floats, rate: float) -> float:
    """Each (ε, δ) bounds a test's true-positive rate twice (arXiv 1311.0776, theorem 2.1)."""
    direct = deltas + np.exp(epsilons) * rate
    mirrored = 1 - np.exp(-epsilons) * (1 - deltas - rate)
    return min(float(direct.min()), max(float(mirrored.min()), rate), 1.0)
