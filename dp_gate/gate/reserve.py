"""The order of a release: load and check the rows, decide and charge in one transaction, grant."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pandas as pd

from dp_gate import days
from dp_gate.artifacts import ModelStore
from dp_gate.days import Window
from dp_gate.errors import InputError
from dp_gate.gate import charge
from dp_gate.gate.cut import Cut, Offered, bind, hand_out, offer
from dp_gate.gate.decide import Verdict, decide, repeat
from dp_gate.gate.grant import Grant
from dp_gate.gate.keeper import LedgerKeeper
from dp_gate.gate.quote import Bill, windows
from dp_gate.gate.request import Decision, RefusedError, Request
from dp_gate.ledger import Ledger, in_force
from dp_gate.ledger.keys import require_key
from dp_gate.policy import Policy

OneDataset: TypeAlias = pd.DataFrame | Callable[[Window], pd.DataFrame]
Rows: TypeAlias = OneDataset | Mapping[str, OneDataset]
"""Rows, or a loader that is given the window; for a union, one of those for each dataset."""


@dataclass(frozen=True, kw_only=True)
class Charged:
    decision: Decision
    verdict: Verdict
    offered: dict[str, Offered]
    head: str


def check(ledger: Ledger, request: Request, rows: Rows | None) -> Decision:
    while True:
        offered = _load(ledger, request, rows)
        with ledger.read(strict=True) as snapshot:
            decision = decide(snapshot, ledger.policy, request, offered or {}).decision
        if offered is not None or not decision.admitted:
            return decision


def decide_and_charge(
    ledger: Ledger,
    request: Request,
    rows: Rows | None,
    *,
    attempt: str | None,
    context: Mapping[str, str],
) -> Charged:
    """Returns once the charge is durable, or raises once the refusal is."""
    policy = ledger.policy
    while True:
        offered = _load(ledger, request, rows, repeatable=attempt is not None)
        with ledger.write() as transaction:
            transaction.end_lapsed()
            if earlier := (None if attempt is None else transaction.with_token(attempt)):
                verdict = repeat(transaction, policy, request, offered or {}, earlier)
                decision = verdict.decision
                for bill in verdict.quote.bills if verdict.quote and verdict.cuts else []:
                    bind(transaction, bill, verdict.cuts[bill.dataset])
                break
            verdict = decide(transaction, policy, request, offered or {})
            if offered is None and verdict.decision.admitted:
                continue  # the ground for refusing has gone since it was seen: load after all
            decision = charge.commit(
                transaction, policy, request, verdict, token=attempt, context=context
            )
            if decision.release is not None and request.rows == "handed_out":
                ledger.lease(transaction, decision.release)
            break
    if not decision.admitted:
        raise RefusedError(decision)
    head = str(transaction.head)
    return Charged(decision=decision, verdict=verdict, offered=offered or {}, head=head)


def make_grant(ledger: Ledger, store: ModelStore, request: Request, charged: Charged) -> Grant:
    policy, quote, cuts = ledger.policy, charged.verdict.quote, charged.verdict.cuts
    assert quote is not None
    model = policy.models[request.model]
    keeper = LedgerKeeper(ledger, store, charged.decision)
    frames = [hand_out(policy.datasets[n], charged.offered[n], made) for n, made in cuts.items()]
    units = [policy.datasets[bill.dataset].unit for bill in quote.bills]
    return Grant(
        keeper=keeper,
        decision=charged.decision,
        head=charged.head,
        mechanisms=quote.mechanisms,
        max_grad_norm=model.max_grad_norm,
        expected_units=model.expected_units
        or sum(_expected_units(policy, request, bill) for bill in quote.bills),
        max_rows_per_unit=max(unit.max_rows if unit else 1 for unit in units),
        rows=pd.concat(frames, ignore_index=True) if len(frames) > 1 else next(iter(frames), None),
        units=_units(list(cuts.values())),
    )


def _load(
    ledger: Ledger, request: Request, rows: Rows | None, *, repeatable: bool = False
) -> dict[str, Offered] | None:
    """None where the request is refused whatever its rows are, so that they need not be read."""
    policy = ledger.policy
    names = policy.models[request.model].datasets
    cut_to = windows(policy, request.model, request.day)
    if rows is None:
        return {}
    if not isinstance(rows, Mapping):
        rows = {names[0]: rows}
    if set(rows) != set(names):
        raise InputError(
            f"{request.model} trains on {', '.join(names)}; give rows for each, by its name"
        )
    with ledger.read() as snapshot:
        if in_force.unapplied(snapshot.state, policy, names):
            return None
        lazy = not repeatable and any(callable(own) for own in rows.values())
        if lazy and not decide(snapshot, policy, request, {}, advise=False).decision.admitted:
            return None
        ids = {name: snapshot.state.dataset(name).id for name in names}
    key, offered = require_key(policy), {}
    for name, window in cut_to.items():
        own = rows[name]
        frame = own(window) if callable(own) else own
        offered[name] = offer(frame, policy.datasets[name], key, ids[name], request.segment)
    return offered


def _expected_units(policy: Policy, request: Request, bill: Bill) -> float:
    """From the policy's public estimates, never from the rows."""
    dataset, model = policy.datasets[bill.dataset], policy.models[request.model]
    cohorts = sum(map(len, days.overlap([bill.window], bill.charge.reach)))
    whole = dataset.unit.units_per_window if dataset.unit else dataset.rows_per_day * cohorts
    return whole / len(dataset.segments.values) if model.per_segment and dataset.segments else whole


def _units(cuts: list[Cut]) -> npt.NDArray[np.int64] | None:
    """Unit numbers across the datasets of a union, in which no unit is shared."""
    if all(made.units is None for made in cuts):
        return None
    parts, taken = [], 0
    for made in cuts:
        own = np.arange(made.keep.sum(), dtype=np.int64) if made.units is None else made.units
        parts.append(own + taken)
        taken += int(own.max(initial=-1)) + 1
    return np.concatenate(parts)
