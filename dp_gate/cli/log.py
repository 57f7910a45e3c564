"""The ledger's entries, a line each."""

from collections import deque
from typing import TYPE_CHECKING, Annotated

import typer

from dp_gate import days
from dp_gate.cli.common import JsonFlag, PolicyOption, emit, open_gate, say
from dp_gate.errors import InputError
from dp_gate.figures import counted, delta_text, jsonable

if TYPE_CHECKING:
    from dp_gate.ledger.entries import Body


def log(
    last: Annotated[int, typer.Option(min=0, help="How many to show; 0 shows all.")] = 0,
    kind: Annotated[
        list[str] | None, typer.Option(help="Only this kind, such as release or refusal.")
    ] = None,
    policy: PolicyOption = None,
    json: JsonFlag = False,
) -> None:
    """Show the ledger's entries, with who wrote each and when."""
    from dp_gate.ledger.entries import Body, kinds_of

    kinds = [name for body in Body.__args__ for name in kinds_of(body)]
    if unknown := set(kind or ()) - set(kinds):
        raise InputError(f"there is no kind {min(unknown)!r}; the kinds are {', '.join(kinds)}")
    with open_gate(policy).ledger.read() as snapshot:
        wanted = (entry for entry in snapshot.log() if not kind or entry.body.kind in kind)
        entries, head = deque(wanted, maxlen=last or None), str(snapshot.head)
    if json:
        listed = [{"seq": e.seq, "at": e.at, "actor": e.actor} | jsonable(e.body) for e in entries]
        return emit({"head": head, "entries": listed})
    for entry in entries:
        line = f"{entry.seq:>6}  {entry.at:%Y-%m-%d %H:%M:%SZ}  {entry.actor}  "
        line += f"{entry.body.kind:<10} {_summary(entry.body)}"
        say("".join(char if char.isprintable() else " " for char in line))
    return None


def _summary(body: "Body") -> str:
    from dp_gate.accounting.mechanisms import describe
    from dp_gate.ledger import entries as e

    match body:
        case e.Init():
            return f"ledger {body.ledger_id}"
        case e.PolicyChange():
            approved = f" (approved by {body.approver}: {body.reason})" if body.approver else ""
            return "; ".join(body.changes) + approved
        case e.Override():
            return (
                f"{body.dataset} {days.describe(body.cohorts)} raised to ε {body.epsilon:g} "
                f"(δ {delta_text(body.delta)}), approved by {body.approver}: {body.reason}"
            )
        case e.Release():
            ran = ", ".join(map(describe, body.parsed().values()))
            on = (
                f"{c.dataset} {days.describe(c.cohorts)}, then at {c.after}" for c in body.charges
            )
            marks = " [declared]" * body.declared
            marks += f" [would refuse: {body.would_refuse}]" if body.would_refuse else ""
            segment = f" ({body.segment})" if body.segment else ""
            return f"{body.model}{segment} for {body.day}: {ran} on {'; '.join(on)}{marks}"
        case e.Refusal():
            return f"{body.reason}: {body.message.splitlines()[0]}"
        case e.Start():
            warm = f", from release {body.parent}" if body.parent else ""
            return f"release {body.release}{warm}{'' if body.private else ', NOT PRIVATE'}"
        case e.End():
            return f"release {body.release} {body.outcome} {body.sha256 or body.reason or ''}"
        case e.Binding():
            count = counted(sum(block.records for block in body.blocks), "pseudonym")
            return f"{body.dataset}: {count} added to {body.register_name}"
        case e.Scan():
            found = body.problem or f"holds {days.describe(body.present) or 'nothing'}"
            return f"{body.dataset}/{body.source} for {body.day}: {found}"
        case e.Reset():
            return f"{body.dataset} on {body.day}: retired {days.describe(body.cohorts)}"
        case e.Erasure():
            return f"{body.dataset}: {counted(body.count, body.of[:-1])} {body.reason or ''}"
        case e.Gap():
            return f"entries after {body.kept} are lost; approved by {body.approver}: {body.reason}"
        case e.Exhaustion():
            return f"{body.dataset}: {days.describe(body.cohorts)} count as wholly spent"
        case e.Note():
            return body.topic + (f" of release {body.release}" if body.release else "")
