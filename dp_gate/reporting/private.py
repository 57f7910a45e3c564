"""What only an operator's copy holds. No other module of this package reads an exact count."""

from collections.abc import Iterator

from dp_gate.figures import counted
from dp_gate.ledger.state import DatasetState
from dp_gate.reporting.card import PrivateFact
from dp_gate.reporting.view import View


def private_facts(view: View, states: list[DatasetState]) -> Iterator[PrivateFact]:
    for state in states:
        for entry, kind, text in sorted(_facts(view, state)):
            yield PrivateFact(entry=entry, dataset=state.name, kind=kind, text=text)


def _facts(view: View, state: DatasetState) -> Iterator[tuple[int, str, str]]:
    for name, source in state.sources.items():
        scan = source.latest
        found = scan.problem or (
            f"{counted(scan.rows, 'row')}; {scan.undated:,} undated, {scan.future:,} dated in the "
            f"future, {scan.erased:,} erased"
        )
        yield source.seq, "latest scan", f"{name} ({scan.location}) for {scan.day}: {found}"
    bound = {e.body.register_name: e.seq for e in view.bindings if e.body.dataset == state.id}
    for name, entry in bound.items():
        yield entry, "register", f"{name}: {counted(state.registers[name].records, 'pseudonym')}"
    for erasure in (e for e in view.erasures if e.body.dataset == state.id):
        reason = f": {erasure.body.reason}" if erasure.body.reason else ""
        yield erasure.seq, "erasure", counted(erasure.body.count, erasure.body.of[:-1]) + reason
    for refusal in (e for e in view.refusals if state.id in e.body.standing):
        yield refusal.seq, "refusal", refusal.body.message
    for attempt in (a for a in view.story.on(state.id) if a.body.dropped):
        counts = ", ".join(f"{count:,} {cause}" for cause, count in attempt.body.dropped.items())
        yield attempt.number, "bad rows", f"{attempt.body.model} for {attempt.body.day}: {counts}"
