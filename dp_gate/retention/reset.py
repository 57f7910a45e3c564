"""Retire the cohorts whose expiry is confirmed. Nothing else takes spend out of the live total."""

from dataclasses import dataclass
from datetime import date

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
    spend: Reading

    def __str__(self) -> str:
        lines = []
        if self.retired:
            lines.append(f"{self.dataset}: retired {days.describe(days.runs(self.retired))}.")
        if self.remaining:
            lines.append(f"{self.dataset}: {days.describe(days.runs(self.remaining))} not reset:")
            lines += [f"  - {hold.text}" for hold in self.holds]
        return "\n".join(lines) or f"{self.dataset}: no cohort is due on {self.day}."


def reset(ledger: Ledger, name: str, day: date) -> Expiry:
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
            spend=state.reading(),
        )
        _alert(transaction, state, outcome)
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


def _alert(transaction: Transaction, state: DatasetState, outcome: Expiry) -> None:
    incident = f"expiry_overdue/{state.id}"
    if any(hold.cause != "running" for hold in outcome.holds):
        details = {"datasets": [state.name], "day": outcome.day, "expiry": outcome}
        transaction.outbox.fire(incident, "expiry_overdue", details)
    elif not outcome.remaining:
        # A backfill of an earlier day says nothing of the cohorts that are held up today.
        for alert in transaction.outbox.unresolved(incident):
            if alert.incident == incident and all(
                days.holds(state.retired, date.fromisoformat(day))
                for day in alert.details["expiry"]["remaining"]
            ):
                transaction.outbox.resolve(incident)
