"""What each kind of incident says. It is built from named facts, so no exact count gets in."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from dp_gate import days
from dp_gate.alerts.text import plain, typed
from dp_gate.figures import counted, delta_text, round_up
from dp_gate.gate.request import Remedies, Shortfall
from dp_gate.ledger.entries import Override

Details = Mapping[str, Any]

_UNAFFECTED = "Not affected: the models already released stay as they are."
_AGEING = f"{_UNAFFECTED[:-1]}, and grow older."
_HALTED = f"{_UNAFFECTED} No model is retrained, and no other alert is sent, until it clears."
_APPLY = "undo the edit, or have whoever made it run dp-gate apply"
_REPAIRS = {
    "unreachable": ["check the database, the network and the password"],
    "missing": [
        "check ledger.url, the key and the mounts on this host",
        "if it is lost, put back a backup and run dp-gate recover; never dp-gate init",
    ],
    "damaged": ["keep a copy of it as it is", "dp-gate recover"],
}
_ROWS = {
    "retired": "retired records dated inside the window",
    "repeated_id": "repeated ids",
    "missing_id": "rows without an id",
    "missing_time": "rows without a time",
    "missing_unit": "rows without a unit",
    "no_rows": "none that can be used",
}


@dataclass(frozen=True, kw_only=True)
class Story:
    headline: str
    cause: str
    serving: str = _UNAFFECTED
    clears: str
    fixes: list[str]
    recovery: str


def tell(kind: str, details: Details) -> Story:
    # One alert that cannot be read must not hold up the others.
    with suppress(KeyError, TypeError, ValueError):
        return _TELLERS[kind](details)
    return Story(
        headline=f"{plain(kind)} on {_datasets(details)}",
        cause="Another version of dp-gate raised this alert, and this one cannot read it.",
        serving="Not known.",
        clears="Not known.",
        fixes=["dp-gate status"],
        recovery="It is over.",
    )


def moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def _blocked(details: Details) -> Story:
    run = details["run"]
    what = "a backfill of " if run["retrain"] else "a release of "
    cause, clears, fixes = _refusal(details)
    return Story(
        headline=f"{what * run['side']}{_subject(run)} is blocked on {_datasets(details)}",
        cause=f"It was refused for {run['day']} ({plain(details['reason'])}). {cause}"
        + _others(details),
        serving=_UNAFFECTED if run["side"] else _AGEING,
        clears="A day after the last such refusal." if run["side"] else clears,
        fixes=[f"dp-gate explain {details['entry']}", *fixes],
        recovery="The gate has admitted what it had refused.",
    )


def _would_block(details: Details) -> Story:
    run = details["run"]
    cause, _, fixes = _refusal(details)
    return Story(
        headline=f"{_subject(run)} would be blocked on {_datasets(details)} (observe mode)",
        cause=f"It ran for {run['day']}, but enforcing would have refused it "
        f"({plain(details['reason'])}). {cause}{_others(details)}",
        serving="Not affected: observe mode refuses nothing.",
        clears="With the next retrain that enforcing would admit.",
        fixes=[f"dp-gate explain {details['entry']}", *fixes],
        recovery="Enforcing would have admitted the latest retrain.",
    )


def _refusal(details: Details) -> tuple[str, str, list[str]]:
    """The cause, when it clears, and the fixes."""
    match details["reason"]:
        case "over_budget":
            return _over_budget(details)
        case "bad_rows":
            cause = f"Its rows include {_kinds(details)}."
            return cause, "Not by itself: remove the rows, then run it again.", _find_rows(details)
        case "retired_window":
            cause = "Its window reaches cohorts that are retired for good."
            return cause, "Never for that day: run a later one.", ["dp-gate status"]
        case "policy_not_applied":
            cause = "The policy file differs from the policy in force."
            clears = "Not by itself: undo the edit or apply it, then run it again."
            return cause, clears, ["dp-gate apply --dry-run", _APPLY]
    return "", "With the next retrain that is admitted.", []


def _over_budget(details: Details) -> tuple[str, str, list[str]]:
    short, model = Shortfall.model_validate(details["shortfall"]), details["run"]["model"]
    ways, after = Remedies.model_validate(details["remedies"] or {}), short.would_reach
    limit = {
        "budget": "over the budget",
        "share": f"past {model}'s share of the budget",
        "delta": "past the δ set aside in the budget",
    }[short.limit]
    cause = (
        f"With it, records of {after.cohort} reach ε {round_up(after.epsilon)}, {limit} of "
        f"{after.budget_epsilon:g} (δ {delta_text(after.delta)}, Rényi order {after.order}, "
        f"{counted(after.releases, 'release')})."
    )
    edits = {"noise_multiplier": ways.noise_multiplier, "window_days": ways.window_days}
    options = [f"{key} = {value}" for key, value in edits.items() if value is not None]
    fixes = [f"set {' or '.join(options)} for {model}, and run it again"] if options else []
    clears = f"On {ways.day}, if nothing else is charged." if ways.day else "Not by itself."
    return cause, clears, [*fixes, "dp-gate plan"]


def _bad_rows(details: Details) -> Story:
    run = details["run"]
    if "no_rows" in details["violations"]:
        return Story(
            headline=f"{_subject(run)} got no rows of {_datasets(details)}",
            cause=f"No row was left for {run['day']}, so its result is noise alone. It is charged "
            f"all the same.{_others(details)}",
            serving="Possibly: do not serve what this release made.",
            clears="With the next retrain that has rows, all of them clean.",
            fixes=[
                f"dp-gate explain {details['entry']}",
                "read the run's log, which says what was left out",
                f"dp-gate withdraw {details['entry']} --reason 'no rows'",
            ],
            recovery="The latest retrain had rows, and they were clean.",
        )
    return Story(
        headline=f"bad rows in {_datasets(details)} were left out of {_subject(run)}",
        cause=f"The rows for {run['day']} include {_kinds(details)}.{_others(details)}",
        serving="Not affected: the release went ahead without them.",
        clears="With the next retrain whose rows are clean.",
        fixes=[f"dp-gate explain {details['entry']}", *_find_rows(details)],
        recovery="The latest rows were clean.",
    )


def _expiry_overdue(details: Details) -> Story:
    name, day, run = _datasets(details), details["day"], details.get("run")
    why = "; ".join(details["holds"]) or "no reset has run since the scans"
    refused = f" {_subject(run)} was refused for {run['day']}." if run else ""
    return Story(
        headline=f"expiry of {name} is overdue",
        cause=f"Records of {details['cohorts']} are past their retention, and their expiry is "
        f"not confirmed: {why}.{refused}",
        serving=f"{_UNAFFECTED} In enforce mode, no model on {name} is retrained until it clears.",
        clears="Not by itself: once a scan finds the records gone from every source.",
        fixes=[
            f"dp-gate find-rows {name} --day {day} --out due-{name}-{day}.csv",
            "purge those rows, or mend the source",
            f"dp-gate expire {name} --day {day}",
        ],
        recovery="The cohorts are reset. Run any retrain that was refused again.",
    )


def _records_returned(details: Details) -> Story:
    name, day = _datasets(details), details["day"]
    return Story(
        headline=f"retired records of {name} are back",
        cause=f"{'; '.join(details['held'])}, whose cohorts were reset as expired.",
        serving=f"{_UNAFFECTED} The gate never hands these records out.",
        clears="Not by itself: once a scan finds them gone.",
        fixes=[
            f"dp-gate find-rows {name} --day {day} --out back-{name}-{day}.csv",
            "purge those rows, and find out what wrote them",
            f"dp-gate expire {name} --day {day}",
        ],
        recovery="No source holds retired records.",
    )


def _will_block(details: Details) -> Story:
    name, headroom, lifts = _datasets(details), details["headroom_days"], details["lifts"]
    when = f"in {counted(headroom, 'day')}" if headroom else "at its next run"
    return Story(
        headline=f"{details['model']} will run out of budget on {name} {when}",
        cause=f"On its present schedule, the retrain for {details['first_block']} does not fit, "
        + (f"and none does until {lifts}." if lifts else "nor does any later one in the forecast."),
        serving="Not affected. In enforce mode, retrains stop on that day.",
        clears="Once the forecast no longer shows a block that soon.",
        fixes=["dp-gate forecast", "dp-gate plan", "raise the noise, or retrain less often"],
        recovery="The forecast no longer shows a block that soon.",
    )


def _stale(details: Details) -> Story:
    model, segments = details["model"], details["segments"]
    last = "It has never been released."
    if details["last_day"]:
        last = f"Its last release was for {details['last_day']}, at {moment(details['last_at'])}."
    late = f" Late segments: {_some([typed(s) for s in segments])}." if segments else ""
    explain = [f"dp-gate explain {details['entry']}"] if details["entry"] else []
    return Story(
        headline=f"{model} has had no release for too long",
        cause=f"{last} One is due every {counted(details['every_days'], 'day')}. The gate has not "
        f"refused it, so its run did not start, has failed or hangs.{late}",
        serving=_AGEING,
        clears="With its next release.",
        fixes=[*explain, "look at the schedule and the last run"],
        recovery="No release is late any more.",
    )


def _override(details: Details) -> Story:
    raised = Override.model_validate(details["override"])
    return Story(
        headline=f"the budget of {_datasets(details)} was overridden",
        cause=f"Cohorts {days.describe(raised.cohorts)} may now reach ε {raised.epsilon:g} "
        f"(δ {delta_text(raised.delta)}), which is more than they were promised. Approved by "
        f"“{typed(raised.approver)}”: “{typed(raised.reason)}”",
        clears="This notice closes after a day. The override cannot be undone.",
        fixes=["dp-gate log --kind override", "confirm it with the approver"],
        recovery="The override stands.",
    )


def _audit_failed(details: Details) -> Story:
    return Story(
        headline=f"an audit of {details['model']} found more leakage than its ε allows",
        cause=plain(details["message"]),
        serving="Possibly: models trained this way may be less private than their reports say.",
        clears="Once an audit at least as large passes under the settings that failed, or by "
        "dp-gate alerts close.",
        fixes=[
            "pause its retrains",
            f"dp-gate audit {details['model']}",
            "run the command that this prints, which repeats the audit",
            "if it fails again, tell the privacy reviewer; dp-gate withdraw marks its releases",
        ],
        recovery="An audit of the model has passed.",
    )


def _ledger_unusable(details: Details) -> Story:
    return Story(
        headline=f"the ledger is {details['state']}",
        cause=plain(details["message"]),
        serving=_HALTED,
        clears="Once the ledger answers and passes its checks.",
        fixes=["dp-gate verify", *_REPAIRS[details["state"]]],
        recovery="The ledger passes its checks. Run any retrain that failed again.",
    )


def _policy_invalid(details: Details) -> Story:
    return Story(
        headline="the policy cannot be used",
        cause=plain(details["message"]),
        serving=_HALTED,
        clears="Once the policy is right.",
        fixes=["dp-gate status"],
        recovery="The policy is right again. Run any retrain that failed again.",
    )


def _datasets(details: Details) -> str:
    return ", ".join(details.get("datasets", []))


def _subject(run: Details) -> str:
    return f"{run['model']} ({typed(run['segment'])})" if run["segment"] else str(run["model"])


def _others(details: Details) -> str:
    others = {_subject(run) for run in details["runs"].values()} - {_subject(details["run"])}
    return f" The same goes for {_some(sorted(others))}." if others else ""


def _some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _kinds(details: Details) -> str:
    kinds = (_ROWS.get(kind, kind) for kind in details["violations"])
    return ", ".join(kinds) or "records that it must not train on"


def _find_rows(details: Details) -> list[str]:
    day = details["run"]["day"]
    return [
        *(
            f"dp-gate find-rows {name} --day {day} --out bad-{name}-{day}.csv"
            for name in details["datasets"]
        ),
        "add --rows FILE to that if the training set is not one of the sources",
    ]


_TELLERS: dict[str, Callable[[Details], Story]] = {
    "blocked": _blocked,
    "would_block": _would_block,
    "will_block": _will_block,
    "expiry_overdue": _expiry_overdue,
    "records_returned": _records_returned,
    "bad_rows": _bad_rows,
    "stale": _stale,
    "override": _override,
    "audit_failed": _audit_failed,
    "ledger_unusable": _ledger_unusable,
    "policy_invalid": _policy_invalid,
}
