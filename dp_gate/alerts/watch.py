"""The incidents that no decision opens or ends: they follow from the ledger and the clock."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Any

from dp_gate import days, planning
from dp_gate.ledger import Snapshot
from dp_gate.ledger.entries import End, Entry, PolicyChange, Refusal, Release
from dp_gate.ledger.outbox import Alert, Outbox
from dp_gate.ledger.state import Books, State
from dp_gate.policy import Policy
from dp_gate.policy.models import TRAINING
from dp_gate.retention import evidence

DAY = 86_400.0
WATCHED = ("stale", "will_block", "records_returned")
"""Every round looks for these again."""

Track = tuple[str, str | None]
"""A model, with its segment if it has one."""


@dataclass
class Findings:
    """The conditions that hold, and those that were looked for and do not."""

    firing: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    over: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)


def last_retrains(snapshot: Snapshot) -> dict[Track, Entry[Release]]:
    """The first retrain to succeed for each model's latest day. A backfill is no sign of life."""
    ends = {entry.body.release: entry.body.outcome for entry in snapshot.entries(End)}
    latest: dict[Track, Entry[Release]] = {}
    for entry in snapshot.entries(Release):
        body = entry.body
        retrain = TRAINING in body.mechanisms or body.rows == "imported"
        done = body.rows != "handed_out" or ends.get(entry.seq) in ("published", "finished")
        earlier = latest.get((body.model, body.segment))
        if retrain and done and (earlier is None or body.day > earlier.body.day):
            latest[body.model, body.segment] = entry
    return latest


def find_stale(snapshot: Snapshot, policy: Policy, findings: Findings) -> None:
    """By the clock and not by logical days, so that replaying history pages nobody."""
    done, declared = last_retrains(snapshot), _declared(snapshot)
    tried = {(e.body.model, e.body.segment): e for e in snapshot.entries(Release)}
    running = [entry for number in snapshot.running() if (entry := snapshot.entry(number))]
    began = {snapshot.state.open[entry.seq].model: entry.at.timestamp() for entry in running}
    refused: dict[Track, float] = {}
    for refusal in snapshot.entries(Refusal):
        track = refusal.body.model, refusal.body.segment
        if track not in done or refusal.body.day > done[track].body.day:
            refused[track] = refusal.at.timestamp()
    blocked = {
        (run["model"], run["segment"])
        for alert in snapshot.outbox.unresolved("blocked/")
        for run in alert.details["runs"].values()
        if not run["side"]
    }
    today = datetime.fromtimestamp(snapshot.now, UTC).date()
    for name, model in policy.models.items():
        first = max(policy.datasets[own].first_day for own in model.datasets)
        begins = days.Window(days.shift(first, model.lag_days), first).start.timestamp()
        begins = max(begins, declared.get(name, snapshot.now))
        limit = snapshot.now - (model.every_days + policy.alerts.late_days) * DAY
        late = [
            track
            for track in _tracks(policy, name)
            if (done[track].at.timestamp() if track in done else begins) < limit
        ]
        # A refusal has paged already, and a run under way may be the recovery, unless it hangs.
        unexplained = [t for t in late if t not in blocked and refused.get(t, 0) < limit]
        if not late or any(_planned_end(policy, own) < today for own in model.datasets):
            findings.over.add(f"stale/{name}")
        elif unexplained and began.get(name, 0) < limit:
            last, attempt = done.get(unexplained[0]), tried.get(unexplained[0])
            details = {
                "datasets": model.datasets,
                "model": name,
                "segments": [segment for _, segment in unexplained if segment],
                "every_days": model.every_days,
                "last_day": last.body.day if last else None,
                "last_at": last.at.timestamp() if last else None,
                "entry": attempt.seq if attempt else None,
                "run_url": attempt.body.context.get("run_url") if attempt else None,
            }
            findings.firing[f"stale/{name}"] = "stale", details


def find_returned(state: State, findings: Findings) -> None:
    """Retired records that a source holds again. Outside the window, no retrain notices them."""
    for dataset in state.datasets.values():
        held = [
            f"{source} holds records of {days.describe(cohorts)}"
            for source, cohorts in dataset.returned().items()
            if source in dataset.policy.sources
        ]
        incident = f"records_returned/{dataset.id}"
        if dataset.removed or not held:
            findings.over.add(incident)
        else:
            day = max(seen.day for seen in dataset.sources.values())
            details = {"datasets": [dataset.name], "held": held, "day": day}
            findings.firing[incident] = "records_returned", details


def find_coming_blocks(
    books: Books, policy: Policy, unresolved: list[Alert], findings: Findings
) -> None:
    """The forecast decides, and not the share used: a plan may sit at 100% for ever."""
    told = {
        name
        for alert in unresolved
        if alert.details.get("reason") == "over_budget" and not alert.details["run"]["side"]
        for name in alert.details["datasets"]
    }
    seen = set()
    for name in [name for name in policy.datasets if name in books.live.in_force()]:
        try:
            ahead = planning.forecast(books, policy, name, days=0)
        except Exception as error:  # Whatever went wrong, the pages that are owed must still go.
            findings.problems.append(f"{name} could not be forecast: {error!r}")
            continue
        soon = ahead.headroom_days is not None and ahead.headroom_days <= policy.alerts.warn_days
        if not soon or (ahead.first_block or date.max) > _planned_end(policy, name):
            findings.over.add(f"will_block/{name}")
        elif name not in told and (ahead.model, ahead.first_block) not in seen:
            seen.add((ahead.model, ahead.first_block))  # A union shows on each of its datasets.
            details = {
                "datasets": [name],
                "model": ahead.model,
                "first_block": ahead.first_block,
                "headroom_days": ahead.headroom_days,
                "lifts": ahead.lifts,
            }
            findings.firing[f"will_block/{name}"] = "will_block", details


def record(outbox: Outbox, findings: Findings) -> None:
    for incident, (kind, details) in findings.firing.items():
        outbox.fire(incident, kind, details)
    for incident in findings.over:
        outbox.resolve(incident)


def close_abandoned(outbox: Outbox, state: State, policy: Policy, now: float) -> None:
    """End the incidents whose recovery will never come."""
    tracks = {track for name in policy.models for track in _tracks(policy, name)}
    gone = "What it was about is no longer in the policy."
    for alert in outbox.unresolved():
        details = alert.details
        if "runs" in details:
            known = {
                key: run
                for key, run in details["runs"].items()
                if (run["model"], run["segment"]) in tracks
                or (run["segment"] is None and run["model"] in policy.models)
            }
            live = {k: run for k, run in known.items() if not run["side"] or now - run["at"] < DAY}
            outbox.keep_runs(alert, live, "It has not happened again for a day." if known else gone)
        elif alert.kind == "override":
            if now - alert.opened_at >= DAY:
                outbox.resolve(alert.incident, "The override stands, and every report lists it.")
        elif alert.kind == "expiry_overdue":
            dataset = state.datasets.get(alert.incident.partition("/")[2])
            if dataset is None or dataset.removed:
                outbox.resolve(alert.incident, gone)
            elif not evidence.overdue(dataset, dataset.policy, date.fromisoformat(details["day"])):
                outbox.resolve(alert.incident)
        elif alert.kind == "will_block":
            if details["datasets"][0] not in policy.datasets:
                outbox.resolve(alert.incident, gone)
        elif "model" in details and details["model"] not in policy.models:
            outbox.resolve(alert.incident, gone)


def _tracks(policy: Policy, name: str) -> Iterator[Track]:
    model = policy.models[name]
    segments = policy.datasets[model.datasets[0]].segments
    if model.per_segment and segments:
        yield from ((name, segment) for segment in segments.values)
    else:
        yield name, None


def _declared(snapshot: Snapshot) -> dict[str, float]:
    """When each model came into force."""
    since: dict[str, float] = {}
    for entry in snapshot.entries(PolicyChange):
        for name, stored in entry.body.models.items():
            if stored is None:
                since.pop(name, None)
            else:
                since.setdefault(name, entry.at.timestamp())
    return since


def _planned_end(policy: Policy, dataset: str) -> date:
    unit = policy.datasets[dataset].unit
    return unit.until if unit and unit.until else date.max
