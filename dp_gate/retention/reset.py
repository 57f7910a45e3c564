"""Retire the cohorts whose expiry is confirmed. Nothing else takes spend out of the live total."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from dp_gate import days
from dp_gate.accounting.budget import Reading
from dp_gate.days import Window
from dp_gate.ledger import Ledger, Transaction, in_force
from dp_gate.ledger.entries import Reset
from dp_gate.ledger.state import DatasetState
from dp_gate.policy import Dataset
from dp_gate.retention import evidence
from dp_gate.retention.scan import applied


@dataclass(frozen=True, kw_only=True)
class Expiry:
    """What a reset did, and what it could not do."""

    dataset: str
    day: date
    retired: list[date]
    remaining: list[date]
    """Cohorts that are due and still live."""
    holds: list[evidence.Hold]
    returned: dict[str, list[Window]]
    """By source, the retired cohorts that it holds again."""
    spend: Reading

    def __str__(self) -> str:
        lines = []
        if self.retired:
            lines.append(f"{self.dataset}: retired {days.describe(days.runs(self.retired))}.")
        if self.remaining:
            lines.append(f"{self.dataset}: {days.describe(days.runs(self.remaining))} not reset:")
            lines += [f"  - {hold.text}" for hold in self.holds]
        lines = lines or [f"{self.dataset}: no cohort is due on {self.day}."]
        lines += [
            f"Warning: {source} holds retired records again ({days.describe(cohorts)}). The gate "
            "never hands them out, but they are past retention: purge them."
            for source, cohorts in self.returned.items()
        ]
        return "\n".join(lines)


def reset(ledger: Ledger, name: str, day: date, run_url: str | None) -> Expiry:
    dataset = ledger.policy.dataset(name)
    with ledger.write() as transaction:
        state = applied(transaction, ledger.policy, name)
        in_force.record_harmless(transaction, ledger.policy, [name])
        transaction.end_lapsed()
        due = evidence.due(state, dataset, day)
        holds = evidence.holds(
            transaction.state,
            name,
            dataset,
            due,
            running=list(transaction.state.open),
            now=transaction.now,
        )
        held = days.merge(window for hold in holds for window in hold.cohorts)
        expired = [part for window in due for part in days.without(window, held)]
        if expired:
            _retire(transaction, state, dataset, day, expired)
        outcome = Expiry(
            dataset=name,
            day=day,
            retired=list(days.each(expired)),
            remaining=list(days.each(held)),
            holds=holds,
            returned=state.returned(),
            spend=state.reading(),
        )
        _alert(transaction, state, dataset, outcome, run_url)
        return outcome


def _retire(
    transaction: Transaction,
    state: DatasetState,
    dataset: Dataset,
    day: date,
    expired: list[Window],
) -> None:
    closed = evidence.closing(dataset, state.retired, expired)
    staying = (found for found in state.spends() if not days.holds(closed, found[1]))
    transaction.append(
        Reset(
            dataset=state.id,
            day=day,
            cohorts=expired,
            closed=closed,
            evidence={source: state.sources[source].seq for source in dataset.sources},
            after=Reading.of(staying, dataset.budget.epsilon, dataset.budget.delta),
        )
    )


def _alert(
    transaction: Transaction,
    state: DatasetState,
    dataset: Dataset,
    outcome: Expiry,
    run_url: str | None,
) -> None:
    # A purge that lags within grace_days is the plan, and a running release ends by itself.
    overdue = evidence.overdue(state, dataset, outcome.day)
    if any(h.cause != "running" and days.overlap(h.cohorts, overdue) for h in outcome.holds):
        alert_overdue(transaction, state.name, dataset, outcome.day, {"run_url": run_url})
        return
    # A backfill of an earlier day says nothing of the cohorts that are held up today.
    incident = f"expiry_overdue/{state.id}"
    since = transaction.outbox.open_details(incident).get("day")
    if since and not evidence.overdue(state, dataset, date.fromisoformat(since)):
        transaction.outbox.resolve(incident)


def alert_overdue(
    transaction: Transaction, name: str, dataset: Dataset, day: date, facts: Mapping[str, Any]
) -> None:
    """One incident for a stuck expiry, which the retrains that it stops add their ``facts`` to."""
    state = transaction.state.dataset(name)
    incident = f"expiry_overdue/{state.id}"
    earlier = transaction.outbox.open_details(incident)
    overdue = evidence.overdue(state, dataset, day)
    if not overdue or earlier.get("day", "") > day.isoformat():
        return
    holds = evidence.holds(
        transaction.state,
        name,
        dataset,
        overdue,
        running=transaction.running(),
        now=transaction.now,
    )
    details = {
        "datasets": [name],
        "day": day,
        "cohorts": days.describe(overdue),
        # Why a source could not be read may tell of its rows, so that stays in the ledger.
        "holds": [
            f"the scan of {hold.source} is no evidence" if hold.cause == "unreadable" else hold.text
            for hold in holds
        ],
    }
    known = {name: fact for name, fact in facts.items() if fact is not None}
    transaction.outbox.fire(incident, "expiry_overdue", {**earlier, **details, **known})
