"""The live spend of each dataset."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import date

from dp_gate import days
from dp_gate.accounting.budget import Reading, Spend
from dp_gate.accounting.mechanisms import Mechanism
from dp_gate.accounting.tight import Tight
from dp_gate.days import Window
from dp_gate.figures import counted
from dp_gate.ledger import in_force
from dp_gate.ledger.ledger import Ledger
from dp_gate.ledger.state import Books, DatasetState, each_spend
from dp_gate.ledger.tight import cached_tight, charged_releases, heaviest, schedules
from dp_gate.ledger.transaction import Snapshot
from dp_gate.policy.models import TRAINING


@dataclass(frozen=True, kw_only=True)
class CohortStatus:
    """With segments, the figures are those of the segment that has spent most."""

    day: date
    releases: int
    epsilon: float
    delta: float
    budget_used: float
    budget_epsilon: float
    order: int | None
    retired: bool
    used_by_model: dict[str, float]
    outside_promise: list[str]
    """Any of ``override``, ``over_budget``, ``lost_entries`` and ``seeded_noise``."""


@dataclass(frozen=True, kw_only=True)
class DatasetStatus:
    epsilon: float
    """The ε that the gate compares: the largest over the live cohorts."""
    delta: float
    method: str = "renyi_filter"
    unit: str
    """What one budget covers, such as "record" or "user in one week"."""
    budget_used: float
    releases: int
    """The releases that touch a live cohort."""
    releases_ever: int
    resets: int
    worst: Reading
    worst_retired: Reading
    tight: Tight | None
    """Valid had this schedule been fixed in advance."""
    per_refresh: Tight | None
    """The latest retrain by itself. It describes nothing that is deployed."""
    mode: str
    latest_day: date | None
    running: list[int]
    segments: dict[str, Reading]
    warnings: list[str]
    cohorts: list[CohortStatus]


def status(ledger: Ledger, *, thorough: bool) -> dict[str, DatasetStatus]:
    with ledger.read() as snapshot:
        shown = [d for d in snapshot.state.datasets.values() if not d.removed or any(d.spends())]
        found = {d.name: (_gate_figures(snapshot, ledger, d), *_ran(snapshot, d)) for d in shown}
    return {name: _with_tight(ledger, *parts, thorough) for name, parts in found.items()}


def cohorts_of(books: Books, dataset: DatasetState) -> list[CohortStatus]:
    """Every cohort from the first day to the last that was charged or retired."""
    policy = dataset.policy
    worst: dict[date, Spend] = {}
    flags: dict[date, set[str]] = {}
    for _, cohort, spend in [*each_spend(books.retired(dataset.id)), *dataset.spends()]:
        flags.setdefault(cohort, set()).update(outside_promise(spend))
        if cohort not in worst or spend.used > worst[cohort].used:
            worst[cohort] = spend
    last = max([*worst, *(window.last for window in dataset.closed)], default=date.min)
    listed = (d for d in Window(policy.first_day, last) if policy.payer(d).first == d)
    budget, found = policy.budget, []
    for day in listed:
        own = worst.get(day)
        found.append(
            CohortStatus(
                day=day,
                releases=own.releases if own else 0,
                epsilon=own.epsilon if own else 0.0,
                delta=own.delta if own else budget.delta,
                budget_used=own.used if own else 0.0,
                budget_epsilon=own.terms.epsilon if own else budget.epsilon,
                order=own.terms.order if own else None,
                retired=days.holds(dataset.closed, day),
                used_by_model={m: own.used_by(m) for m in own.renyi_by_model} if own else {},
                outside_promise=sorted(flags.get(day, ())),
            )
        )
    return found


def outside_promise(spend: Spend) -> list[str]:
    marks = {
        "override": spend.promised is not None,
        "over_budget": not spend.fits and spend.used > 1 + 1e-9,
        "lost_entries": spend.exhausted,
        "seeded_noise": spend.seeded > 0,
    }
    return [mark for mark, applies in marks.items() if applies]


_MARKS = {
    "override": "outside the promise: an override raised the budget of",
    "over_budget": "already over budget:",
    "lost_entries": "entries were lost, so these count as having spent their whole budget:",
    "seeded_noise": "not private, whatever the figures say: seeded test noise was used on",
}


def _gate_figures(snapshot: Snapshot, ledger: Ledger, dataset: DatasetState) -> DatasetStatus:
    reading, budget = dataset.reading(), dataset.policy.budget
    cohorts = cohorts_of(snapshot.books, dataset)
    warnings = []
    for mark, text in _MARKS.items():
        if marked := [c.day for c in cohorts if mark in c.outside_promise and not c.retired]:
            warnings.append(
                f"{text} {counted(len(marked), 'live cohort')} ({days.describe(days.runs(marked))})"
            )
    for source, back in dataset.returned().items():
        warnings.append(
            f"{source} holds retired records again ({days.describe(back)}); the gate never "
            "hands them out, but they are past retention"
        )
    if dataset.name not in ledger.policy.datasets:
        warnings.append("it is not in the policy file, but its spend is live")
    elif waiting := in_force.unapplied(snapshot.state, ledger.policy, [dataset.name]):
        warnings.append(waiting)
    retired = each_spend(snapshot.books.retired(dataset.id))
    return DatasetStatus(
        epsilon=reading.epsilon,
        delta=reading.delta,
        unit=dataset.policy.unit_text,
        budget_used=reading.budget_used,
        releases=sum(dataset.live_releases.values()),
        releases_ever=dataset.releases,
        resets=dataset.resets,
        worst=reading,
        worst_retired=Reading.of(retired, budget.epsilon, budget.delta),
        tight=None,
        per_refresh=None,
        mode=dataset.policy.mode,
        latest_day=dataset.latest_day,
        running=[
            release
            for release in snapshot.running()
            if any(c.dataset == dataset.id for c in snapshot.state.open[release].charges)
        ],
        segments={
            name: Reading.of(each_spend({name: table}), budget.epsilon, budget.delta)
            for name, table in dataset.cohorts.items()
            if name
        },
        warnings=warnings,
        cohorts=cohorts,
    )


def _ran(
    snapshot: Snapshot, dataset: DatasetState
) -> tuple[list[Counter[Mechanism]], Counter[Mechanism]]:
    """The schedules among which the largest tight ε lies, and that of the latest retrain."""
    spends = list(dataset.spends())
    since = min((spend.since for _, _, spend in spends), default=snapshot.seq)
    releases = charged_releases(snapshot, dataset.id, since=since)
    retrains = [entry.body for entry in releases if TRAINING in entry.body.mechanisms]
    latest = Counter(retrains[-1].parsed().values()) if retrains else Counter()
    if any(spend.exhausted for _, _, spend in spends):
        return [], latest  # what was run is not known
    return [s for s in heaviest(schedules(releases, dataset.id, spends).values()) if s], latest


def _with_tight(
    ledger: Ledger,
    found: DatasetStatus,
    candidates: list[Counter[Mechanism]],
    latest: Counter[Mechanism],
    thorough: bool,
) -> DatasetStatus:
    if not candidates or found.delta >= 1:
        return found
    figures = cached_tight(ledger, candidates, found.delta, thorough=thorough)
    alone = cached_tight(ledger, [latest], found.delta, thorough=thorough)[0] if latest else None
    return replace(found, tight=max(figures, key=lambda f: f.epsilon), per_refresh=alone)
