"""Decide on a request. It reads the ledger and writes nothing."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from dp_gate import days
from dp_gate.accounting.budget import Reading
from dp_gate.accounting.mechanisms import to_stored
from dp_gate.errors import InputError
from dp_gate.gate import messages
from dp_gate.gate.cut import Cut, Offered, cut
from dp_gate.gate.quote import Bill, Quote, quote, windows
from dp_gate.gate.remedies import remedies
from dp_gate.gate.request import Decision, Request
from dp_gate.ledger import Snapshot, blocks, in_force
from dp_gate.ledger.entries import Body, Entry, Refusal, Release
from dp_gate.policy import Policy
from dp_gate.retention import evidence


@dataclass(frozen=True, kw_only=True)
class Verdict:
    decision: Decision
    quote: Quote | None = None
    cuts: dict[str, Cut] = field(default_factory=dict)


@dataclass(frozen=True)
class _Objection:
    reason: str
    dataset: str
    text: str


def decide(
    ledger: Snapshot,
    policy: Policy,
    request: Request,
    rows: Mapping[str, Offered],
    *,
    advise: bool = True,
) -> Verdict:
    """With no ``rows`` for a request that will have some, only the other grounds are tried."""
    names = policy.model(request.model).datasets
    if waiting := in_force.unapplied(ledger.state, policy, names):
        return Verdict(decision=_not_applied(ledger, policy, request, waiting))
    quoted = quote(ledger.books, policy, request)
    cuts = _cuts(ledger, policy, quoted, rows)
    objections = [*_retention(ledger, policy, request), *_rows(ledger, policy, request, cuts)]
    observing = {name for name in names if policy.datasets[name].mode == "observe"}
    if request.rows != "handed_out" and any(
        found.reason == "bad_rows" and found.dataset in observing for found in objections
    ):
        # The release goes ahead on rows that the gate would have kept from it.
        quoted = quote(ledger.books, policy, request, everything=True)
    objections += [
        _Objection("over_budget", bill.dataset, messages.over_budget(request, bill.shortfall))
        for bill in quoted.bills
        if bill.shortfall
    ]
    nothing_left = not any(bill.charge.cohorts for bill in quoted.bills)
    binding = [found for found in objections if nothing_left or found.dataset not in observing]
    # With another ground for refusing, no change of noise or window would be admitted.
    only_budget = {found.reason for found in binding} == {"over_budget"}
    ways = remedies(ledger.books, policy, request) if advise and only_budget else None
    readings = {bill.dataset: bill.charge.after for bill in quoted.bills}
    violations = dict(sum((Counter(made.violations) for made in cuts.values()), Counter()))
    left_out = dict(sum((Counter(made.left_out) for made in cuts.values()), Counter()))
    handed_out = bool(cuts) and request.rows == "handed_out"
    no_rows = handed_out and not any(made.keep.any() for made in cuts.values())
    trimmed = days.merge(window for bill in quoted.bills for window in bill.trimmed)
    if binding:
        message = messages.refused(request, [found.text for found in binding], ways)
        if all(found.reason != "over_budget" for found in binding):
            message += messages.standing({n: ledger.state.dataset(n).reading() for n in readings})
    else:
        observed = [found.text for found in objections]
        message = messages.admitted(request, readings, observed, trimmed, violations)
        if no_rows:
            message += messages.no_rows(left_out)
    decision = _decision(
        request,
        readings,
        reason=binding[0].reason if binding else None,
        message=message,
        mechanisms={name: to_stored(mechanism) for name, mechanism in quoted.mechanisms.items()},
        mode="observe" if observing else "enforce",
        would_refuse=objections[0].reason if objections and not binding else None,
        shortfall=quoted.shortfall,
        remedies=ways,
        trimmed=trimmed,
        violations=violations,
        left_out=left_out,
        no_rows=no_rows,
    )
    return Verdict(decision=decision, quote=quoted, cuts=cuts)


def repeat(
    ledger: Snapshot,
    policy: Policy,
    request: Request,
    rows: Mapping[str, Offered],
    earlier: Entry[Body],
) -> Verdict:
    """The answer that an earlier call with the same attempt got."""
    body = earlier.body
    assert isinstance(body, Release | Refusal)
    if (body.model, body.day, body.segment) != (request.model, request.day, request.segment):
        raise InputError(f"that attempt was used for {body.model} on {body.day}; name a new one")
    if isinstance(body, Refusal):
        return Verdict(decision=Decision.model_validate(body.decision))
    window, bills = policy.models[body.model].window(body.day), []
    for charge in body.charges:
        name = ledger.state.datasets[charge.dataset].name
        bills.append(Bill(dataset=name, window=window, charge=charge, trimmed=[], shortfall=None))
    quoted = Quote(mechanisms=body.parsed(), bills=bills)
    readings = {bill.dataset: bill.charge.after for bill in bills}
    decision = _decision(
        request,
        readings,
        reason=None,
        release=earlier.seq,
        message=messages.admitted(request, readings, [], [], body.dropped),
        mechanisms=body.mechanisms,
        mode=body.mode,
        would_refuse=body.would_refuse,
        violations=body.dropped,
    )
    return Verdict(decision=decision, quote=quoted, cuts=_cuts(ledger, policy, quoted, rows))


def _cuts(
    ledger: Snapshot, policy: Policy, quoted: Quote, rows: Mapping[str, Offered]
) -> dict[str, Cut]:
    return {
        bill.dataset: cut(ledger, policy.datasets[bill.dataset], bill, rows[bill.dataset])
        for bill in quoted.bills
        if rows
    }


def _decision(
    request: Request, readings: dict[str, Reading], *, reason: str | None, **more: object
) -> Decision:
    worst = max(readings.values(), key=lambda reading: reading.epsilon)
    return Decision.model_validate(
        {
            "admitted": reason is None,
            "reason": reason,
            "model": request.model,
            "day": request.day,
            "segment": request.segment,
            "epsilon": worst.epsilon,
            "delta": max(reading.delta for reading in readings.values()),
            "budget_used": max(reading.budget_used for reading in readings.values()),
            "releases": worst.releases,
            "datasets": readings,
        }
        | more
    )


def _not_applied(ledger: Snapshot, policy: Policy, request: Request, waiting: str) -> Decision:
    """There is no quote under such a policy, so the figures are the spend as it stands."""
    known, readings = ledger.state.in_force(), {}
    for name in policy.models[request.model].datasets:
        budget = policy.datasets[name].budget
        # A dataset that the ledger does not know may be another under a new name.
        own = [name] if name in known else known.keys() - policy.datasets.keys()
        spends = (spend for other in own for spend in known[other].spends())
        readings[name] = Reading.of(spends, budget.epsilon, budget.delta)
    message = messages.refused(request, [waiting], None)
    return _decision(request, readings, reason="policy_not_applied", message=message)


def _retention(ledger: Snapshot, policy: Policy, request: Request) -> Iterator[_Objection]:
    for name, window in windows(policy, request.model, request.day).items():
        state, dataset = ledger.state.dataset(name), policy.datasets[name]
        reach = days.Window(days.shift(window.first, -dataset.lookback_days), window.last)
        if retired := days.overlap([reach], state.retired):
            model = policy.models[request.model]
            back = model.window_days + model.lag_days + dataset.lookback_days
            earliest = days.shift(state.retired[-1].last, back)
            text = messages.retired_window(name, window, retired, earliest)
            yield _Objection("retired_window", name, text)
        if overdue := evidence.overdue(state, dataset, request.day):
            holds = evidence.holds(
                ledger.state, name, dataset, overdue, running=ledger.running(), now=ledger.now
            )
            text = messages.expiry_unconfirmed(name, request.day, overdue, holds)
            yield _Objection("expiry_unconfirmed", name, text)


def _rows(
    ledger: Snapshot, policy: Policy, request: Request, cuts: Mapping[str, Cut]
) -> Iterator[_Objection]:
    for name in policy.models[request.model].datasets if request.rows == "unseen" else []:
        state = ledger.state.dataset(name)
        if blocks.ERASED_UNITS in state.registers:
            yield _Objection("bad_rows", name, messages.erased_units(name))
        elif strays := evidence.strays(state, policy.datasets[name]):
            yield _Objection("bad_rows", name, messages.strays(name, request.day, strays))
    for name, made in cuts.items():
        if request.rows == "listed":
            counts = made.violations | made.left_out
        else:
            counts = made.violations if policy.datasets[name].on_violation == "block" else {}
        if counts:
            yield _Objection("bad_rows", name, messages.bad_rows(name, request, counts))
