"""The Rényi filter: what a cohort has spent, and whether one more release fits.

A filter at an order fixed before the first charge stays valid when later releases are chosen
after seeing earlier ones (Feldman and Zrnic, arXiv 2008.11193).
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from datetime import date
from decimal import ROUND_CEILING, Decimal
from typing import Self

from dp_gate.accounting import renyi
from dp_gate.accounting.mechanisms import Mechanism
from dp_gate.figures import counted, delta_text, percent, round_up

# Spend is summed in whole units of 1e-40, so a total never depends on the order of its charges
# and voiding a grant takes back exactly what was charged.
_DIGITS = 40
_UNBOUNDED: int = 10 ** (_DIGITS + 60)

LOST = "(lost entries)"
"""Stands in a cohort's spend for releases that the ledger no longer has."""


def to_units(value: float) -> int:
    if not value < 1e60:  # NaN too
        return _UNBOUNDED
    return int(Decimal(repr(value)).scaleb(_DIGITS).to_integral_value(ROUND_CEILING))


def from_units(units: int) -> float:
    return math.inf if units >= _UNBOUNDED else float(units / 10**_DIGITS)


@dataclass(frozen=True, kw_only=True)
class Terms:
    """A cohort's budget and order, frozen at its first charge."""

    epsilon: float
    delta: float
    order: int
    delta_share: float = 0.0
    """The share of δ that is set aside for mechanisms with a δ of their own."""

    @property
    def renyi_delta(self) -> float:
        return self.delta * (1 - self.delta_share)

    @property
    def capacity(self) -> float:
        """The largest Rényi cost that fits."""
        return renyi.capacity(self.epsilon, self.order, self.renyi_delta)

    @property
    def delta_capacity(self) -> float:
        return float(Decimal(repr(self.delta)) * Decimal(repr(self.delta_share)))


@dataclass(frozen=True, kw_only=True)
class Price:
    """What one release costs, in units, at each order in use among the cohorts it touches."""

    renyi: dict[int, int]
    delta: int

    @classmethod
    def of(cls, mechanisms: Collection[Mechanism], orders: Iterable[int]) -> "Price":
        return cls(
            renyi={order: to_units(renyi.total(mechanisms, order)) for order in sorted(orders)},
            delta=sum(to_units(mechanism.delta) for mechanism in mechanisms),
        )


@dataclass(kw_only=True)
class Spend:
    """All that one cohort of one segment has spent."""

    terms: Terms
    renyi_by_model: dict[str, int] = field(default_factory=dict)
    delta_units: int = 0
    releases: int = 0
    since: int = 0
    """The ledger position of the first charge."""
    promised: Terms | None = None
    """The terms of the first charge, where an override has raised them since."""
    exhausted: bool = False
    """Entries were lost while the cohort was live, so it counts as having spent everything."""
    seeded: int = 0
    """Releases whose noise came from a test seed."""
    unseen: bool = False
    """Whether a release was charged whose rows the gate did not see."""

    def add(self, model: str, price: Price, times: int = 1) -> None:
        spent = self.renyi_by_model.get(model, 0) + times * price.renyi[self.terms.order]
        self.renyi_by_model[model] = spent
        self.delta_units += times * price.delta
        self.releases += times

    def exhaust(self, *, unbounded: bool) -> None:
        """Count as spent all that lost entries could have spent."""
        limit = to_units(math.inf if unbounded else self.terms.capacity)
        missing = max(0, limit - sum(self.renyi_by_model.values()))
        self.renyi_by_model[LOST] = self.renyi_by_model.get(LOST, 0) + missing
        self.delta_units = max(self.delta_units, to_units(self.terms.delta_capacity))
        self.exhausted = True

    def copy(self) -> "Spend":
        return replace(self, renyi_by_model=dict(self.renyi_by_model))

    def plus(self, model: str, price: Price) -> "Spend":
        after = self.copy()
        after.add(model, price)
        return after

    @property
    def rho(self) -> float:
        return from_units(sum(self.renyi_by_model.values()))

    @property
    def epsilon(self) -> float:
        """The ε that the gate compares with the budget."""
        return renyi.to_epsilon(self.rho, self.terms.order, self.terms.renyi_delta)

    @property
    def delta(self) -> float:
        """The δ at which :attr:`epsilon` holds: the budget's, unless its share is overdrawn."""
        over = from_units(self.delta_units) - self.terms.delta_capacity
        return min(1.0, self.terms.delta + max(0.0, over))

    @property
    def used(self) -> float:
        """The share of the budget that is spent; 1 is all."""
        return max(
            _share(self.rho, self.terms.capacity),
            _share(from_units(self.delta_units), self.terms.delta_capacity),
        )

    def used_by(self, model: str) -> float:
        return _share(from_units(self.renyi_by_model.get(model, 0)), self.terms.capacity)

    @property
    def fits(self) -> bool:
        return self.used <= 1 and self.epsilon <= self.terms.epsilon


def _share(spent: float, capacity: float) -> float:
    return 0.0 if spent == 0 else spent / capacity if capacity > 0 else math.inf


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The composed spend of some cohorts: the largest of each figure among them."""

    epsilon: float = 0.0
    delta: float
    budget_used: float = 0.0
    budget_epsilon: float
    """This and the fields below describe the cohort with the largest ε."""
    order: int | None = None
    cohort: date | None = None
    segment: str | None = None
    releases: int = 0

    @classmethod
    def of(cls, spends: Iterable[tuple[str, date, Spend]], epsilon: float, delta: float) -> Self:
        """``epsilon`` and ``delta`` are the budget to show where nothing is spent."""
        spent = [found for found in spends if found[2].releases or found[2].exhausted]
        if not spent:
            return cls(delta=delta, budget_epsilon=epsilon)
        segment, cohort, worst = max(spent, key=lambda f: (f[2].epsilon, -f[1].toordinal()))
        return cls(
            epsilon=worst.epsilon,
            delta=max(spend.delta for _, _, spend in spent),
            budget_used=max(spend.used for _, _, spend in spent),
            budget_epsilon=worst.terms.epsilon,
            order=worst.terms.order,
            cohort=cohort,
            segment=segment or None,
            releases=worst.releases,
        )

    def __str__(self) -> str:
        if self.order is None:
            return f"nothing spent of ε {self.budget_epsilon:g} (δ {delta_text(self.delta)})"
        return (
            f"ε {round_up(self.epsilon)} of {self.budget_epsilon:g} (δ {delta_text(self.delta)}, "
            f"Rényi order {self.order}, {counted(self.releases, 'release')}), "
            f"{percent(self.budget_used)} of the budget used"
        )
