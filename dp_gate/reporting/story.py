"""The entries that a report or a chart is made from, read once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from dp_gate.ledger import Snapshot
from dp_gate.ledger.entries import Charge, End, Entry, Release, Start
from dp_gate.policy.models import TRAINING


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """A release, with how it began and ended."""

    entry: Entry[Release]
    start: Entry[Start] | None
    end: Entry[End] | None

    @property
    def number(self) -> int:
        return self.entry.seq

    @property
    def body(self) -> Release:
        return self.entry.body

    @property
    def outcome(self) -> str:
        if self.end is not None:
            return self.end.body.outcome
        return {"handed_out": "open", "imported": "imported"}.get(self.body.rows, "ran elsewhere")

    @property
    def charged(self) -> bool:
        return self.outcome != "void"

    @property
    def trains(self) -> bool:
        return TRAINING in self.body.mechanisms or self.body.rows == "imported"

    @property
    def gave_model(self) -> bool:
        return self.outcome == "published" or (self.trains and self.body.rows != "handed_out")

    @property
    def seeded(self) -> bool:
        return self.start is not None and not self.start.body.private

    @property
    def last_entry(self) -> int:
        return self.end.seq if self.end else self.start.seq if self.start else self.number

    def charge(self, dataset_id: str) -> Charge | None:
        return next((c for c in self.body.charges if c.dataset == dataset_id), None)


@dataclass(frozen=True)
class Story:
    """Every attempt up to some position, by number."""

    attempts: dict[int, Attempt]

    @classmethod
    def read(cls, ledger: Snapshot, until: int | None = None) -> Self:
        starts = {entry.body.release: entry for entry in ledger.entries(Start, until=until)}
        ends = {entry.body.release: entry for entry in ledger.entries(End, until=until)}
        return cls(
            {
                e.seq: Attempt(entry=e, start=starts.get(e.seq), end=ends.get(e.seq))
                for e in ledger.entries(Release, until=until)
            }
        )

    def on(self, dataset_id: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts.values() if attempt.charge(dataset_id)]

    def ancestors(self, attempt: Attempt) -> list[Attempt]:
        """The releases that it was warm-started from, the parent first."""
        found = []
        while attempt.start is not None and attempt.start.body.parent is not None:
            attempt = self.attempts[attempt.start.body.parent]
            found.append(attempt)
        return found

    def with_ancestors(self, attempts: Iterable[Attempt]) -> list[Attempt]:
        return [each for attempt in attempts for each in (attempt, *self.ancestors(attempt))]

    def current(self, model: str, segment: str | None) -> list[Attempt]:
        """For each segment, the model of the latest day, or failing that the latest attempt."""
        own = (
            attempt
            for attempt in self.attempts.values()
            if attempt.body.model == model and attempt.charged
            if segment in (None, attempt.body.segment)
        )
        ranked = sorted(own, key=lambda a: (a.gave_model, a.body.day, a.number))
        latest = {attempt.body.segment: attempt.number for attempt in ranked}
        return [attempt for attempt in ranked if latest[attempt.body.segment] == attempt.number]
