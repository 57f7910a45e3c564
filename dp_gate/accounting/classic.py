"""Basic and advanced composition, with the δ that is asked for split among the releases."""

import math

from dp_gate.accounting import bounds, tight
from dp_gate.accounting.bounds import Schedule
from dp_gate.accounting.mechanisms import Gaussian, Mechanism, Thresholded


def basic(schedule: Schedule, delta: float) -> tuple[float, float]:
    """The sums of the releases' ε and δ. The second is at most ``delta``."""
    own = bounds.summed_delta(schedule)
    if own > delta:
        return math.inf, delta
    total = math.fsum(epsilon * count for epsilon, count in _each(schedule, delta - own))
    return total, delta if any(map(_needs_delta, schedule)) else own


def advanced(schedule: Schedule, delta: float) -> float:
    """Dwork, Rothblum and Vadhan's bound: √(2 ln(1/δ′) Σε²) + Σε(e^ε − 1).

    Where Gaussian releases need a δ of their own, they share half of it and δ′ is the other half.
    """
    spare = delta - bounds.summed_delta(schedule)
    if spare <= 0:
        return math.inf
    slack = spare / 2 if any(map(_needs_delta, schedule)) else spare
    each = _each(schedule, spare - slack)
    if slack == 0 or any(epsilon > 600 for epsilon, _ in each):
        return math.inf
    squares = math.fsum(count * epsilon**2 for epsilon, count in each)
    drift = math.fsum(count * epsilon * math.expm1(epsilon) for epsilon, count in each)
    return math.sqrt(-2 * math.log(slack) * squares) + drift


def _needs_delta(mechanism: Mechanism) -> bool:
    return math.isinf(bounds.pure_epsilon(mechanism))


def _each(schedule: Schedule, spare: float) -> list[tuple[float, int]]:
    """Each mechanism's ε and count, when those that need a δ share ``spare`` equally."""
    epsilons = {mechanism: bounds.pure_epsilon(mechanism) for mechanism in schedule}
    needy = [mechanism for mechanism in schedule if _needs_delta(mechanism)]
    if needy and (share := spare / sum(schedule[mechanism] for mechanism in needy)) > 0:
        # A threshold's own δ is already taken out of the spare one.
        singles: list[Schedule] = [
            {Gaussian(noise_multiplier=m.noise_multiplier) if isinstance(m, Thresholded) else m: 1}
            for m in needy
        ]
        figures = tight.tight_epsilons(singles, share, work=tight.WORK / 8)
        epsilons |= {m: figure.epsilon for m, figure in zip(needy, figures, strict=True)}
    return [(epsilons[mechanism], count) for mechanism, count in schedule.items()]
