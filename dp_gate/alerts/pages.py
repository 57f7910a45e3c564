"""An alert as the message that a person reads."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from dp_gate.alerts import spenders, stories, text
from dp_gate.ledger.outbox import Alert
from dp_gate.ledger.state import State
from dp_gate.policy.alerts import Alerts, Severity

Phase = Literal["opened", "resolved"]

_DEFAULT: dict[str, Severity] = {
    "blocked": "critical",
    "expiry_overdue": "critical",
    "audit_failed": "critical",
    "ledger_unusable": "critical",
    "policy_invalid": "critical",
    "would_block": "info",
}
_OBSERVING: dict[str, Severity] = {"expiry_overdue": "warning", "will_block": "info"}


@dataclass(frozen=True, kw_only=True)
class Page:
    key: str
    """The same for an incident's page and its recovery, and for every repeat of either."""
    phase: Phase
    severity: Severity
    title: str
    sections: dict[str, str]
    run_url: str | None = None

    @property
    def body(self) -> str:
        return "\n".join(f"{h}: {words}" for h, words in self.sections.items()).replace(" \n", "\n")


def severity(alert: Alert, settings: Alerts, state: State) -> Severity:
    """A refused backfill or statistic stops no scheduled retrain, so it is never critical."""
    known = state.in_force()
    modes = {known[name].policy.mode for name in alert.details.get("datasets", []) if name in known}
    levels = _DEFAULT | (_OBSERVING if modes == {"observe"} else {}) | settings.severity
    level = levels.get(alert.kind, "warning")
    aside = alert.kind == "blocked" and alert.details["run"]["side"]
    return "warning" if aside and level == "critical" else level


def channels_of(settings: Alerts, state: State, alert: Alert) -> list[str]:
    level = severity(alert, settings, state)
    return [name for name, own in settings.channels.items() if level in own.severities]


def page(alert: Alert, phase: Phase, settings: Alerts, state: State) -> Page:
    """``state`` gives the spend as it stands. It is empty where the ledger cannot be read."""
    story, level = stories.tell(alert.kind, alert.details), severity(alert, settings, state)
    url = text.link(alert.details.get("context", alert.details).get("run_url"))
    # An outage is numbered in a file of its own, and `alerts close` takes the ledger's numbers.
    number = f" {alert.id}" if state.ledger_id else ""
    incident = f"{alert.kind}{number}, opened {stories.moment(alert.opened_at)}"
    if alert.resolved_at is not None:
        incident += f", over since {stories.moment(alert.resolved_at)}"
    if phase == "resolved":
        closed = alert.details.get("closed")
        label = "closed" if closed else "resolved"
        sections = {"Now": closed or story.recovery, **_spend(alert, state)}
    else:
        label = level
        sections = {
            "Cause": story.cause,
            **_spend(alert, state),
            "Serving": story.serving,
            "Clears": story.clears,
            "To do": "".join(f"\n  {fix}" for fix in story.fixes),
            **({"Run": url} if url else {}),
            "Runbook": f"{text.link(settings.runbook_url) or 'docs/runbook.md'}#{alert.kind}",
        }
    # Hosts keep their own record of an outage, so its key must not depend on when each saw it.
    unique = f"{state.ledger_id} {alert.id} {alert.opened_at}" if state.ledger_id else ""
    return Page(
        key="dp-gate-" + hashlib.sha256(f"{alert.incident} {unique}".encode()).hexdigest()[:32],
        phase=phase,
        severity=level,
        title=f"dp-gate {label}: {story.headline}",
        sections=sections | {"Incident": incident},
        run_url=url,
    )


def _spend(alert: Alert, state: State) -> dict[str, str]:
    known = state.in_force()
    datasets = [known[name] for name in alert.details.get("datasets", []) if name in known]
    spent = [(own.name, spenders.describe(spenders.shares(own))) for own in datasets]
    sections = {
        "Spend": "; ".join(f"{own.name} is at {own.reading()}" for own in datasets),
        "Spent by": "; ".join(f"{who} ({name})" for name, who in spent if who),
    }
    return {heading: f"{words}." for heading, words in sections.items() if words}
