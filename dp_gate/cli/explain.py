"""Why a release was refused, or what it cost."""

from collections.abc import Iterator
from datetime import date
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dp_gate import days
from dp_gate.cli.common import JsonFlag, PolicyOption, SegmentOption, emit, open_gate, say
from dp_gate.errors import InputError
from dp_gate.figures import percent

if TYPE_CHECKING:
    from dp_gate.ledger import Snapshot
    from dp_gate.ledger.entries import Entry, Refusal, Release

    Attempt = Entry[Release | Refusal]

_OUTCOMES = {
    "published": "It was published.",
    "finished": "It finished.",
    "failed": "It failed, and stays charged.",
    "lapsed": "Its lease ran out, and it stays charged.",
    "void": "It was voided before it started, so the charge below was taken back.",
    "running": "It is running.",
    "elsewhere": "It ran outside the gate.",
}


def explain(
    what: Annotated[
        str | None,
        typer.Argument(
            metavar="[NUMBER|MODEL]",
            help="A release's or refusal's number, or a model for its latest. Default: the latest.",
        ),
    ] = None,
    day: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The latest attempt for this day.")
    ] = None,
    segment: SegmentOption = None,
    policy: PolicyOption = None,
    json: JsonFlag = False,
) -> None:
    """Say why a release was refused, or what it cost."""
    gate, wanted = open_gate(policy), None if day is None else days.parse_day(day)
    numbered = what is not None and what.isdecimal() and what not in gate.policy.models
    with gate.ledger.read() as snapshot:
        attempts = _attempts(snapshot)
        entry = _choose(attempts, int(what or 0) if numbered else what, wanted, segment)
        facts = _facts(snapshot, entry, attempts)
    if json:
        return emit(facts)
    for line in _lines(facts):
        say("".join(char if char.isprintable() else " " for char in line))
    return None


def _attempts(snapshot: "Snapshot") -> list["Attempt"]:
    from dp_gate.ledger.entries import Refusal, Release

    found: list[Attempt] = [*snapshot.entries(Release), *snapshot.entries(Refusal)]
    return sorted(found, key=lambda entry: entry.seq)


def _choose(
    attempts: list["Attempt"], what: int | str | None, day: date | None, segment: str | None
) -> "Attempt":
    for entry in reversed(attempts):
        body = entry.body
        if (
            what in (None, entry.seq, body.model)
            and day in (None, body.day)
            and segment in (None, body.segment)
        ):
            return entry
    asked = {"numbered" if isinstance(what, int) else "of": what, "for": day, "in": segment}
    which = "".join(f" {word} {value}" for word, value in asked.items() if value is not None)
    raise InputError(
        f"the ledger has no release or refusal{which}; `dp-gate log --kind release --kind "
        "refusal` lists those that it has"
    )


def _facts(snapshot: "Snapshot", entry: "Attempt", attempts: list["Attempt"]) -> dict[str, Any]:
    from dp_gate.accounting.mechanisms import describe
    from dp_gate.ledger.entries import Refusal, Release

    body = entry.body
    facts = {
        "number": entry.seq,
        "admitted": isinstance(body, Release),
        "model": body.model,
        "segment": body.segment,
        "day": body.day,
        "at": entry.at,
        "actor": entry.actor,
        "context": body.context,
        "datasets": _datasets(snapshot, entry),
    }
    if isinstance(body, Refusal):
        later = (
            own.seq
            for own in attempts
            if own.seq > entry.seq
            and isinstance(own.body, Release)
            and (own.body.model, own.body.segment) == (body.model, body.segment)
            and own.body.day >= body.day
            and own.body.mechanisms.keys() >= body.decision["mechanisms"].keys()
        )
        return facts | {
            "reason": body.reason,
            "message": body.message,
            "remedies": body.decision["remedies"],
            "admitted_since": next(later, None),
        }
    return facts | {
        "reason": None,
        "outcome": _outcome(snapshot, entry.seq, body),
        "mechanisms": {name: describe(own) for name, own in body.parsed().items()},
        "would_refuse": body.would_refuse,
        "rows": body.rows,
        "declared": body.declared,
        "dropped": body.dropped,
    }


def _datasets(snapshot: "Snapshot", entry: "Attempt") -> dict[str, dict[str, Any]]:
    """The spend as it was then, from the entries up to this one."""
    from dp_gate.accounting.budget import Spend
    from dp_gate.alerts.spenders import shares
    from dp_gate.ledger.entries import Refusal

    body, before = entry.body, {}
    for own, books in snapshot.replay(entry.seq):
        if own.seq == entry.seq - 1:
            before = {key: state.reading() for key, state in books.live.datasets.items()}
    states = books.live.datasets
    if isinstance(body, Refusal):
        return {
            states[key].name: {"after": reading, "spent_by": shares(states[key])}
            for key, reading in body.standing.items()
        }
    found = {}
    for charge in body.charges:
        state = states[charge.dataset]
        terms = {s.terms for _, cohort, s in state.spends() if days.holds(charge.cohorts, cohort)}
        alone = (
            Spend(terms=own).plus(body.model, charge.price).used
            for own in terms
            if own.order in charge.price.renyi
        )
        found[state.name] = {
            "cohorts": charge.cohorts,
            "budget_taken": max(alone, default=0.0),
            "before": before[charge.dataset],
            "after": charge.after,
            "spent_by": shares(state),
        }
    return found


def _outcome(snapshot: "Snapshot", number: int, release: "Release") -> str:
    from dp_gate.ledger.entries import End

    if release.rows != "handed_out":
        return "elsewhere"
    for end in snapshot.entries(End, release=number):
        return end.body.outcome
    return "running" if number in snapshot.running() else "lapsed"


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    from dp_gate.alerts.spenders import describe

    subject = facts["model"] + (f" ({facts['segment']})" if facts["segment"] else "")
    yield (
        f"{'Release' if facts['admitted'] else 'Refusal'} {facts['number']}: {subject} for "
        f"{facts['day']}, asked for by {facts['actor']} at {facts['at']:%Y-%m-%d %H:%M} UTC."
    )
    yield from _admission(facts) if facts["admitted"] else _refusal(facts)
    for name, own in facts["datasets"].items():
        yield f"{name}:"
        if facts["admitted"]:
            cohorts = days.describe(own["cohorts"]) or "no cohort"
            yield f"  cost      {percent(own['budget_taken'], 2)} of the budget of {cohorts}"
            yield f"  before    {own['before']}"
        yield f"  {'after' if facts['admitted'] else 'stood at':<9} {own['after']}"
        if own["spent_by"]:
            yield f"  spent by  {describe(own['spent_by'], most=20)}"
    yield from (f"{key}: {value}" for key, value in facts["context"].items())


def _refusal(facts: dict[str, Any]) -> Iterator[str]:
    yield f"Reason: {facts['reason']}. Nothing was charged."
    yield from facts["message"].splitlines()
    if facts["admitted_since"]:
        yield f"It has been admitted since, as release {facts['admitted_since']}."


def _admission(facts: dict[str, Any]) -> Iterator[str]:
    yield _OUTCOMES[facts["outcome"]]
    yield from (f"  {name}: {mechanism}" for name, mechanism in facts["mechanisms"].items())
    if facts["rows"] == "unseen":
        yield "The gate did not see its rows, so every live cohort was charged."
    if facts["would_refuse"]:
        yield f"Observe mode: enforcing would have refused it ({facts['would_refuse']})."
    if facts["dropped"]:
        yield "Bad rows: " + ", ".join(f"{kind} {n:,}" for kind, n in facts["dropped"].items())
