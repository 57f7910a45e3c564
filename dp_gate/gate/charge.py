"""Write a verdict into the ledger, with its alerts, in the transaction that reached it."""

from collections.abc import Mapping

from dp_gate.gate.cut import bind
from dp_gate.gate.decide import Verdict
from dp_gate.gate.request import Decision, Request
from dp_gate.ledger import Transaction, in_force
from dp_gate.ledger.entries import Refusal, Release
from dp_gate.policy import Policy
from dp_gate.policy.models import TRAINING
from dp_gate.retention import evidence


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
        _alert(transaction, request, decision, seq, context)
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
    _alert(transaction, request, decision, seq, context)
    return decision


def _alert(
    transaction: Transaction,
    request: Request,
    decision: Decision,
    seq: int,
    context: Mapping[str, str],
) -> None:
    outbox, known = transaction.outbox, transaction.state.in_force()
    subject = f"{request.model}/{request.segment or ''}/"
    runs = [
        known[n].last_runs.get(request.segment or "", {}) for n in decision.datasets if n in known
    ]
    backfill = any(request.day < last.get(request.model, request.day) for last in runs)
    details = {
        "datasets": list(decision.datasets),
        "model": request.model,
        "day": request.day,
        "entry": seq,
        "backfill": backfill,
        "retrain": request.mechanisms is None,
        "decision": decision,
        "context": context,
    }
    if not decision.admitted:
        # An open incident about a backfill must not swallow the page for today's retrain.
        scope = "/side" if backfill or request.mechanisms is not None else ""
        outbox.fire(f"blocked/{subject}{decision.reason}{scope}", "blocked", details)
        return
    for alert in outbox.unresolved(f"blocked/{subject}"):
        as_recent = request.day.isoformat() >= alert.details["day"]
        if as_recent and (request.mechanisms is None or not alert.details["retrain"]):
            outbox.resolve(alert.incident)
    if decision.violations:
        outbox.fire(f"bad_rows/{subject}", "bad_rows", details)
    elif request.rows != "unseen" and not backfill:
        outbox.resolve(f"bad_rows/{subject}")
