"""Remember each written report's method in the ledger, where any reader can compare with it."""

from collections.abc import Iterable, Iterator
from typing import Any

from dp_gate.ledger import Ledger
from dp_gate.ledger.entries import Entry, Note
from dp_gate.reporting.card import Card, Changes, Method, Subject

REPORT = "report"
_LABELS = {
    "gate": "the gate's method",
    "accountant": "the tight accountant",
    "version": "the software",
    "orders": "the Rényi orders",
    "tight": "the method of the tight ε",
}


def remember(ledger: Ledger, card: Card) -> None:
    note = _note(card.model, card.segment, card.release, card.method)
    with ledger.write(audit=False) as transaction:
        if all(entry.body != note for entry in transaction.entries(Note, release=note.release)):
            transaction.append(note)


def changes(
    notes: Iterable[Entry[Note]],
    model: str,
    segment: str | None,
    subject: Subject | None,
    method: Method,
) -> Changes | None:
    """A report is never its own predecessor, so writing it again does not hide a change."""
    own = _note(model, segment, subject, method)
    earlier = [
        entry
        for entry in notes
        if entry.body.topic == REPORT and entry.body != own
        if (entry.body.data["model"], entry.body.data["segment"]) == (model, segment)
        if (entry.body.release or 0) <= (own.release or 0)
    ]
    if not earlier:
        return None
    last = max(earlier, key=lambda entry: (entry.body.release or 0, entry.seq))
    changed = list(_differences(last.body.data["method"], own.data["method"]))
    return Changes(entry=last.seq, at=last.at, release=last.body.release, changed=changed)


def _note(model: str, segment: str | None, subject: Subject | None, method: Method) -> Note:
    data = {"model": model, "segment": segment, "method": method.model_dump(mode="json")}
    return Note(topic=REPORT, release=subject.release if subject else None, data=data)


def _differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key, label in _LABELS.items():
        pairs = {label: (old[key], new[key])}
        if isinstance(new[key], dict):
            names = sorted(old[key].keys() | new[key].keys())
            pairs = {f"{label} of {n}": (old[key].get(n), new[key].get(n)) for n in names}
        for what, (was, now) in pairs.items():
            if was != now:
                yield f"{what}: was {_text(was)}, is now {_text(now)}"


def _text(value: Any) -> str:
    return (" and ".join(map(str, value)) if isinstance(value, list) else value) or "none"
