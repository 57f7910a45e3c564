"""What is wrong with a dataset now, and how fresh its models are."""

from collections.abc import Iterator
from dataclasses import dataclass

from dp_gate.figures import percent
from dp_gate.ledger.outbox import Alert
from dp_gate.policy import Policy
from dp_gate.reporting import phrases
from dp_gate.reporting.document import Table, Tone
from dp_gate.reporting.timeline import Timeline

_OUTCOMES = {"open": "not ended"}


@dataclass(frozen=True)
class Trouble:
    state: str
    tone: Tone
    text: str


def troubles(unresolved: list[Alert], policy: Policy, dataset: str) -> list[Trouble]:
    """From the open incidents, so that the dashboard and on-call see the same."""
    own = (alert for alert in unresolved if dataset in alert.details.get("datasets", []))
    found = (trouble for alert in own for trouble in _told(alert, policy, dataset))
    return sorted(found, key=lambda trouble: trouble.tone != "bad")


def models(timeline: Timeline) -> Table:
    live = (cohort for cohort in timeline.cohorts if not cohort.retired)
    worst = max(live, key=lambda cohort: cohort.budget_used, default=None)
    retrains = [attempt for _, attempt in timeline.releases if attempt.trains]
    ranked = sorted(retrains, key=lambda attempt: (attempt.body.day, attempt.number))
    newest = {attempt.body.model: attempt for attempt in ranked if attempt.gave_model}
    rows = []
    for model, last in sorted({attempt.body.model: attempt for attempt in retrains}.items()):
        share = worst.used_by_model.get(model, 0.0) if worst else 0.0
        made, outcome = newest.get(model), _OUTCOMES.get(last.outcome, last.outcome)
        rows.append(
            [
                model,
                percent(share),
                f"{made.body.day}, release {made.number}" if made else "none",
                f"{phrases.moment(last.entry.at)}: {outcome}",
            ]
        )
    return Table(["model", "budget used", "newest model", "last retrain"], rows)


def who(model: str, segment: str | None) -> str:
    return f"{model} ({segment})" if segment else model


def _told(alert: Alert, policy: Policy, dataset: str) -> Iterator[Trouble]:
    details = alert.details
    runs = [r for r in details.get("runs", {}).values() if r["model"] in policy.models]
    scheduled = [(who(r["model"], r["segment"]), r["day"]) for r in runs if not r["side"]]
    match alert.kind:
        case "blocked":
            for subject, day in scheduled:
                text = f"{subject} was refused for {day} ({details['reason']})"
                yield Trouble("Blocked", "bad", f"{text}; dp-gate explain says why.")
        case "bad_rows" if "no_rows" in details["violations"]:
            run = details["run"]
            text = f"{who(run['model'], run['segment'])} got no rows for {run['day']}"
            yield Trouble("No rows", "warn", f"{text}, so its result is noise alone.")
        case "bad_rows":
            for subject, day in scheduled:
                yield Trouble("Bad rows", "warn", f"Bad rows were left out of {subject} for {day}.")
        case "expiry_overdue" if dataset in policy.datasets:
            text = f"Records of {details['cohorts']} are past their retention, and not reset."
            if policy.datasets[dataset].mode == "enforce":
                yield Trouble("Blocked", "bad", f"{text} No model is retrained until they are.")
            else:
                yield Trouble("Expiry overdue", "warn", text)
        case "audit_failed":
            text = f"An audit of {details['model']} found more leakage than its ε allows."
            yield Trouble("Contradicted by an audit", "bad", f"{text} Do not rely on the figures.")
        case "stale":
            text = f"{details['model']} has had no release for too long."
            yield Trouble("A model is late", "warn", text)
