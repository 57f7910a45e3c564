"""Keep a membership audit in the ledger, and open or end its incident."""

import os
import shlex
from dataclasses import replace
from typing import Any

from dp_gate.audit.results import Failure, MembershipAudit
from dp_gate.gate import Gate
from dp_gate.ledger.entries import Entry, Note
from dp_gate.ledger.transaction import Snapshot
from dp_gate.sources.listing import shown

_SAME_CLAIM = 0.9  # Leaves room for "auto" noise, which moves a little with the policy.


def keep(gate: Gate, result: MembershipAudit, origin: dict[str, Any]) -> MembershipAudit:
    """Reports show the latest note of the topic "audit", so a weaker pass must not follow a failure
    there: it would hide it.
    """
    settings, names = gate.policy.models[result.model], _names(gate, result.model)
    about = {"datasets": settings.datasets, "model": result.model} | origin
    topic = "audit"
    with gate.ledger.write(audit=False) as transaction:
        if result.group is not None:
            topic = "group_audit"
        elif not result.failed and (failure := _uncleared(transaction, result, names)):
            topic, result = "inconclusive_audit", replace(result, standing_failure=failure)
        data = result.to_json() | about | {"former_names": names[1:]}
        entry = transaction.append(Note(topic=topic, data=data))
        if result.failed:
            details = about | {"message": result.summary, "entry": entry.seq}
            transaction.outbox.fire(f"audit_failed/{result.model}", "audit_failed", details)
        elif topic == "audit":
            for name in names:
                transaction.outbox.resolve(f"audit_failed/{name}")
    return result


def command(result: MembershipAudit, recipe: object, rows: object) -> str:
    """What repeats the audit in a shell. What has no name there is left for its reader."""
    path = shown(os.fspath(rows)) if isinstance(rows, str | os.PathLike) else None
    options = {
        "--recipe": recipe if isinstance(recipe, str) else _name(recipe) or "MODULE:FUNCTION",
        "--rows": path or _name(rows) or "FILE",
        "--rows-are": result.rows_are,
        "--canaries": str(result.canaries),
        "--releases": str(result.releases),
    }
    words = (word for pair in options.items() for word in pair)
    return shlex.join(["dp-gate", "audit", result.model, *words])


def last_command(gate: Gate, model: str) -> str | None:
    with gate.ledger.read() as snapshot:
        entry = _latest(snapshot, [model])
    return entry.body.data["command"] if entry else None


def _name(function: object) -> str | None:
    if not callable(function):
        return None
    module, name = (
        getattr(function, "__module__", "__main__"),
        getattr(function, "__qualname__", "<"),
    )
    return None if module == "__main__" or "<" in name else f"{module}:{name}"


def _names(gate: Gate, model: str) -> list[str]:
    """A failure follows a renamed model, which can no longer be audited under its old name."""
    old = gate.policy.models[model].renamed_from
    return [model] if old is None or old in gate.policy.models else [model, old]


def _latest(snapshot: Snapshot, names: list[str]) -> Entry[Note] | None:
    audits = (entry for entry in snapshot.entries(Note) if entry.body.topic == "audit")
    own = [entry for entry in audits if entry.body.data["model"] in names]
    return own[-1] if own else None


def _uncleared(snapshot: Snapshot, result: MembershipAudit, names: list[str]) -> Failure | None:
    entry = _latest(snapshot, names)
    if entry is None or not entry.body.data["failed"]:
        return None
    data = entry.body.data
    failure = Failure(
        entry=entry.seq, canaries=data["canaries"], releases=data["releases"], ran=data["ran"]
    )
    as_large = result.canaries >= failure.canaries and result.releases >= failure.releases
    # Under more noise, or another clipping norm, the same fault may be too small to see.
    as_telling = (
        result.claimed_epsilon >= _SAME_CLAIM * float(data["claimed_epsilon"])
        and result.max_grad_norm == data["max_grad_norm"]
    )
    return None if as_large and as_telling and result.could_fail else failure
