"""A schedule's total by every method, side by side."""

from dataclasses import dataclass
from typing import Any, Literal

from dp_gate.accounting import bounds
from dp_gate.accounting.attacker import best_attacker
from dp_gate.accounting.bounds import Schedule
from dp_gate.accounting.classic import classic
from dp_gate.accounting.tight import VERSION, WORK, analyse
from dp_gate.errors import InputError

NEGLIGIBLE = 0.01
"""The largest δ × records that counts as negligible: one record exposed in a hundred datasets."""

VALIDITY = "valid had this schedule been fixed in advance"
"""The label of the best-order Rényi figure, the tight one, and all that is read off the curve."""


@dataclass(frozen=True, kw_only=True)
class Composition:
    """Upper bounds for one schedule. Every ε holds at a composed δ of at most ``delta``.

    ``own_delta`` is the part that thresholded and claimed releases bring with them. Where it
    exceeds ``delta``, every ε is infinite.
    """

    releases: int
    delta: float
    own_delta: float
    basic: float
    basic_delta: float
    advanced: float
    advanced_delta: float
    renyi: float
    renyi_order: int
    tight: float
    tight_method: Literal["tight", "renyi"]
    mu: float
    mu_delta_floor: float
    advantage: float
    true_positive_rates: dict[float, float]
    records: int | None

    @property
    def delta_times_records(self) -> float | None:
        """How many records a mechanism with this δ could publish outright, on average."""
        return None if self.records is None else max(self.delta, self.own_delta) * self.records

    @property
    def delta_negligible(self) -> bool | None:
        exposed = self.delta_times_records
        return None if exposed is None else exposed <= NEGLIGIBLE

    def to_json(self) -> dict[str, Any]:
        """Plain values. An unbounded figure is ``math.inf``, for the writer to encode."""
        return vars(self) | {
            "true_positive_rates": {f"{k:g}": v for k, v in self.true_positive_rates.items()},
            "delta_times_records": self.delta_times_records,
            "delta_negligible": self.delta_negligible,
            "validity": VALIDITY,
            "accountant": VERSION,
        }


def compose(schedule: Schedule, delta: float, *, records: int | None = None) -> Composition:
    """Compose ``schedule``, in which each run of a mechanism counts as one release."""
    bounds.check_delta(delta)
    if records is not None and (isinstance(records, bool) or not 0 <= records <= 10**18):
        raise InputError(f"the number of records must be from 0 to 1e18, not {records!r}")
    schedule = bounds.checked(schedule)
    [(tight, directions)] = analyse([schedule], delta, WORK)
    [(renyi, order)] = bounds.best_renyi([schedule], delta)
    # A schedule that defeats the tight accountant has used most of the time there is.
    work = WORK / 2 if tight.method == "tight" else WORK / 8
    summed = classic(schedule, delta, work)
    least = min(tight.epsilon, summed.basic)
    attacker = best_attacker(schedule, least, delta, directions, work)
    return Composition(
        releases=sum(schedule.values()),
        delta=delta,
        own_delta=bounds.own_delta(schedule),
        basic=summed.basic,
        basic_delta=summed.basic_delta,
        advanced=summed.advanced,
        advanced_delta=delta,
        renyi=renyi,
        renyi_order=order,
        tight=least if tight.method == "tight" else tight.epsilon,
        tight_method=tight.method,
        mu=attacker.mu,
        mu_delta_floor=attacker.delta_floor,
        advantage=attacker.advantage,
        true_positive_rates=attacker.true_positive_rates,
        records=records,
    )
