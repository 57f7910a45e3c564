"""The audits that bear on a report. One that came after a past release bears on it too."""

from collections.abc import Collection

from dp_gate.ledger.entries import Entry, Note
from dp_gate.policy.models import TRAINING
from dp_gate.reporting.card import Attack, Audit, OtherAudit, Refutation, Subject

Notes = list[Entry[Note]]


def latest(notes: Notes, model: str, subject: Subject | None) -> Audit | None:
    own = _of(notes, "audit", model)
    if not own:
        return None
    alike = own
    if subject is not None:
        alike = [n for n in own if n.body.data["mechanism"] == subject.mechanisms.get(TRAINING)]
    note = (alike or own)[-1]
    attacks = [{key: a[key] for key in Attack.model_fields} for a in note.body.data["attacks"]]
    data = note.body.data | {"at": note.at, "attacks": attacks, "other_settings": not alike}
    return Audit.model_validate({key: data[key] for key in Audit.model_fields})


def refutations(notes: Notes, models: Collection[str]) -> list[Refutation]:
    """The composed figure rests on the claim of every model that it covers."""
    found = []
    for model in sorted(models):
        own = _of(notes, "audit", model)
        # A pass that is too weak to clear a failure is kept under another topic.
        passed = [note.seq for note in own if not note.body.data["failed"]]
        found += [
            Refutation(
                entry=note.seq,
                at=note.at,
                model=model,
                finding=note.body.data["finding"],
                cleared_by=next((seq for seq in passed if seq > note.seq), None),
            )
            for note in own
            if note.body.data["failed"]
        ]
    return found


def others(notes: Notes, model: str) -> list[OtherAudit]:
    return [
        OtherAudit(topic=topic, at=note.at, summary=note.body.data["summary"])
        for topic in ("cohort_audit", "group_audit")
        for note in _of(notes, topic, model)[-1:]
    ]


def _of(notes: Notes, topic: str, model: str) -> Notes:
    return [n for n in notes if n.body.topic == topic and n.body.data["model"] == model]
