"""Write a verdict into the ledger, with its alerts, in the transaction that reached it."""

from collections.abc import Mapping
from typing import Any

from dp_gate.gate.cut import bind
from dp_gate.gate.decide import Verdict
from dp_gate.gate.request import Decision, Request
from dp_gate.ledger import Transaction, in_force
from dp_gate.ledger.entries import Refusal, Release
from dp_gate.policy import Policy
from dp_gate.policy.models import TRAINING
from dp_gate.retention import evidence
from dp_gate.retention.reset import alert_overdue


def commit(
    transaction: Transaction,
    policy: Policy,
    request: Request,
    verdict: Verdict,
    *,
    token: str | None,
    context: Mapping[str, str],
) -> Decision:
    decision, state = verdict.decision, transaction.state
    model = policy.models[request.model]
    if verdict.quote is not None:
        in_force.record_harmless(transaction, policy, model.datasets)
    if verdict.quote is None or decision.reason is not None:
        known = [state.dataset(name) for name in model.datasets if name in state.in_force()]
        refusal = Refusal(
            model=request.model,
            day=request.day,
            segment=request.segment,
            reason=decision.reason or "",
            message=decision.message,
            standing={dataset.id: dataset.reading() for dataset in known},
            decision=decision.model_dump(mode="json"),
            context=dict(context),
        )
        seq = transaction.append(refusal, token=token).seq
        _alert(transaction, policy, request, decision, seq, context)
        return decision
    bills = verdict.quote.bills
    for bill in bills:
        if bill.dataset in verdict.cuts:
            bind(transaction, bill, verdict.cuts[bill.dataset])
    datasets = {bill.dataset: policy.datasets[bill.dataset] for bill in bills}
    scanned = (evidence.scanned_for(state.dataset(n), d, request.day) for n, d in datasets.items())
    release = Release(
        model=request.model,
        day=request.day,
        segment=request.segment,
        mechanisms=decision.mechanisms,
        charges=[bill.charge for bill in bills],
        rows=request.rows,
        declared=request.rows == "unseen" and not all(scanned),
        mode=decision.mode,
        would_refuse=decision.would_refuse,
        dropped=decision.violations,
        max_grad_norm=model.max_grad_norm if TRAINING in decision.mechanisms else None,
        context=dict(context),
    )
    seq = transaction.append(release, token=token).seq
    decision = decision.model_copy(update={"release": seq})
    _alert(transaction, policy, request, decision, seq, context)
    return decision


def _alert(
    transaction: Transaction,
    policy: Policy,
    request: Request,
    decision: Decision,
    seq: int,
    context: Mapping[str, str],
) -> None:
    """An incident is one cause on one dataset, however many models and segments it stops."""
    outbox, known = transaction.outbox, transaction.state.in_force()
    names = list(decision.datasets)
    latest = [known[n].last_runs.get(request.segment or "", {}) for n in names if n in known]
    backfill = any(request.day < last.get(request.model, request.day) for last in latest)
    run = {
        "model": request.model,
        "segment": request.segment,
        "day": request.day.isoformat(),
        "retrain": request.mechanisms is None,
        "side": backfill or request.mechanisms is not None,
        "at": transaction.now,
    }
    faults = sorted([*decision.violations, *["no_rows"] * decision.no_rows])
    # The decision's message stays out: it has exact counts, and pages go to outside services.
    details = {
        "datasets": names,
        "run": run,
        "entry": seq,
        "run_url": context.get("run_url"),
        "reason": decision.reason or decision.would_refuse,
        "shortfall": decision.shortfall,
        "remedies": decision.remedies,
        "violations": faults,
    }
    opened = []
    if details["reason"] == "expiry_unconfirmed":
        facts = {"run_url": details["run_url"], "entry": seq}
        facts |= {} if decision.admitted else {"run": run}
        for name in names:
            alert_overdue(transaction, name, policy.datasets[name], request.day, facts)
    elif reason := details["reason"]:
        where, short = "+".join(names), decision.shortfall
        if reason == "over_budget" and short is not None:
            where = short.dataset + (f"/{request.model}" if short.limit == "share" else "")
        opened.append(("would_block" if decision.admitted else "blocked", f"{where}/{reason}"))
    if decision.admitted and faults and details["reason"] != "bad_rows":
        opened.append(("bad_rows", "+".join(names)))
    for kind, cause in opened:
        # An open incident about a backfill must not swallow the page for today's retrain.
        incident = f"{kind}/{cause}" + ("/side" if run["side"] else "")
        runs = outbox.open_details(incident).get("runs", {})
        key = f"{request.model}/{request.segment or ''}/{request.day if run['side'] else ''}"
        if runs.get(key, run)["day"] <= run["day"]:
            outbox.fire(incident, kind, details | {"runs": runs | {key: run}})

    passed = {
        "blocked": decision.admitted,
        "would_block": decision.admitted and decision.would_refuse is None,
        "bad_rows": decision.admitted and not faults and request.rows != "unseen",
    }
    for alert in outbox.unresolved():
        if passed.get(alert.kind):
            runs = alert.details["runs"]
            outbox.keep_runs(alert, {k: old for k, old in runs.items() if not _replaces(run, old)})


def _replaces(new: Mapping[str, Any], old: Mapping[str, Any]) -> bool:
    """Whether a run that went well shows that the trouble with an earlier one is over."""
    if any(new[key] != old[key] for key in ("model", "segment", "retrain")):
        return False
    return bool(new["day"] == old["day"] if old["side"] else new["day"] >= old["day"])
