"""Basic and advanced composition, with the δ that is asked for split among the releases."""

import math
from dataclasses import dataclass

from dp_gate.accounting import bounds, grids, tight
from dp_gate.accounting.bounds import Schedule
from dp_gate.accounting.mechanisms import Gaussian, Mechanism, Thresholded


@dataclass(frozen=True)
class Classic:
    """``advanced`` holds at the δ asked for. ``basic_delta`` is less where no release needs it."""

    basic: float
    basic_delta: float
    advanced: float


def classic(schedule: Schedule, delta: float, work: float) -> Classic:
    """Σε, and Dwork, Rothblum and Vadhan's √(2 ln(1/δ′) Σε²) + Σε(e^ε − 1).

    Releases with Gaussian noise share equally what the releases' own δs leave of ``delta``. For
    the advanced bound they share half of it, and δ′ is the other half.
    """
    own = bounds.summed_delta(schedule)
    spare = delta - own
    needy = [mechanism for mechanism in schedule if math.isinf(bounds.pure_epsilon(mechanism))]
    share = spare / max(sum(schedule[mechanism] for mechanism in needy), 1)
    if spare < 0 or (needy and share / 2 == 0):
        return Classic(math.inf, delta, math.inf)
    at_share = {mechanism: bounds.pure_epsilon(mechanism) for mechanism in schedule}
    at_half = dict(at_share)
    singles = [{_noise_of(mechanism): 1} for mechanism in needy]
    results = tight.analyse(singles, share / 2, work)
    for mechanism, single, (figure, tasks) in zip(needy, singles, results, strict=True):
        at_half[mechanism] = figure.epsilon
        at_share[mechanism] = min(figure.epsilon, _read_off(single, tasks, share))
    return Classic(
        basic=math.fsum(at_share[mechanism] * count for mechanism, count in schedule.items()),
        basic_delta=delta if needy else own,
        advanced=_advanced(schedule, at_half, spare / 2 if needy else spare),
    )


def _noise_of(mechanism: Mechanism) -> Mechanism:
    """The mechanism without its own δ, which is already taken out of the total."""
    if isinstance(mechanism, Thresholded):
        return Gaussian(noise_multiplier=mechanism.noise_multiplier)
    return mechanism


def _read_off(single: Schedule, tasks: list[grids.Task], delta: float) -> float:
    """The ε at ``delta``, from the curves that were found for a smaller δ."""
    if tight.is_gaussian(single):
        return tight.tight_epsilons([single], delta)[0].epsilon
    return max(min((c.epsilon(delta) for c in task.curves), default=math.inf) for task in tasks)


def _advanced(schedule: Schedule, epsilons: dict[Mechanism, float], slack: float) -> float:
    if slack == 0 or any(epsilon > 600 for epsilon in epsilons.values()):
        return math.inf
    norm = math.hypot(*(math.sqrt(count) * epsilons[m] for m, count in schedule.items()))
    drift = math.fsum(n * epsilons[m] * math.expm1(epsilons[m]) for m, n in schedule.items())
    return math.sqrt(-2 * math.log(slack)) * norm + drift
