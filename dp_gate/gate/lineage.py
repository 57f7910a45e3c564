"""Which earlier release a retrain may continue from."""

import hashlib
from datetime import date

from dp_gate.artifacts import StoredModel
from dp_gate.ledger import Snapshot
from dp_gate.ledger.entries import End, Note, Release, Start
from dp_gate.policy import Model

WITHDRAWAL = "withdrawal"
"""The topic of the note that marks a release's model as withdrawn."""


def start_of(ledger: Snapshot, release: int) -> Start | None:
    """The last word on how a release began."""
    starts = [entry.body for entry in ledger.entries(Start, release=release)]
    return starts[-1] if starts else None


def is_withdrawn(ledger: Snapshot, release: int) -> bool:
    return any(entry.body.topic == WITHDRAWAL for entry in ledger.entries(Note, release=release))


def is_published(ledger: Snapshot, model: StoredModel) -> bool:
    """Whether these very bytes are what the ledger says its release published."""
    digest = hashlib.sha256(model.data).hexdigest()
    ends = ledger.entries(End, release=model.receipt.release)
    return any(entry.body.sha256 == digest for entry in ends)


def bar(ledger: Snapshot, parent: int, model: Model, day: date) -> str | None:
    """Why a retrain for ``day`` may not continue from ``parent``, if it may not."""
    start = start_of(ledger, parent)
    if start is None or not any(e.body.sha256 for e in ledger.entries(End, release=parent)):
        return f"release {parent} published no model"
    if is_withdrawn(ledger, parent):
        return f"the model of release {parent} is withdrawn"
    if model.max_lineage_days and (day - start.root_day).days >= model.max_lineage_days:
        return f"its lineage began on {start.root_day}, so max_lineage_days forces a cold start"
    if model.cold_start_after_erasure:
        own = [ledger.state.dataset(name) for name in model.datasets]
        charges = [c for e in ledger.entries(Release, release=parent) for c in e.body.charges]
        datasets = own + [ledger.state.datasets[charge.dataset] for charge in charges]
        if any(dataset.erasure > start.root for dataset in datasets):
            return "records were erased since its lineage began, which forces a cold start"
    return None
