"""The words of the gate's answers: what happened, to what, and what would work."""

import shlex
from collections.abc import Mapping, Sequence
from datetime import date

from dp_gate import days
from dp_gate.accounting.budget import Reading
from dp_gate.days import Window
from dp_gate.figures import counted, delta_text, percent, round_up
from dp_gate.gate.request import Remedies, Request, Shortfall
from dp_gate.retention.evidence import Hold

_ROWS = {
    "retired": "of retired records, dated inside the window",
    "repeated_id": "with a repeated id",
    "missing_id": "without an id",
    "missing_time": "without a time",
    "missing_unit": "without a unit",
    "erased": "of erased records",
    "outside_window": "of cohorts outside the window",
    "unit_rotated_out": "of units whose cohort is not charged",
    "other_segment": "of another segment",
    "changed_segment": "first trained on in another segment",
    "over_unit_cap": "past their unit's max_rows",
}


def refused(request: Request, causes: Sequence[str], ways: Remedies | None) -> str:
    what = "was not retrained" if request.mechanisms is None else "was refused a release"
    lines = [f"{_subject(request)} {what} for {request.day}: {causes[0]}."]
    lines += [f"Also, {cause}." for cause in causes[1:]]
    if ways is not None:
        lines.append(_ways(ways))
    return "\n".join([*lines, "Models that are already released are unaffected."])


def standing(readings: Mapping[str, Reading]) -> str:
    return "".join(
        f"\n{name} stays at {reading}, on its worst cohort, {reading.cohort}."
        if reading.cohort
        else f"\n{name} has {reading}."
        for name, reading in readings.items()
    )


def admitted(
    request: Request,
    readings: Mapping[str, Reading],
    observed: Sequence[str],
    trimmed: list[Window],
    violations: Mapping[str, int],
) -> str:
    spend = "; ".join(f"{name} is at {reading}" for name, reading in readings.items())
    lines = [f"{_subject(request)} is admitted for {request.day}. With it, {spend}."]
    lines += [f"Observe mode: enforcing would refuse it, as {cause}." for cause in observed]
    if trimmed:
        lines.append(f"Left out, as they cannot afford it: cohorts {days.describe(trimmed)}.")
    if violations and request.rows == "handed_out":
        lines.append(f"Left out: {_counts(violations)}.")
    return "\n".join(lines)


def no_rows(left_out: Mapping[str, int]) -> str:
    # It is admitted all the same, since a refusal would tell that the window is empty.
    why = f" Left out: {_counts(left_out)}." if left_out else ""
    return f"\nWarning: no row is left to train on, so it learns from noise alone.{why}"


def over_budget(request: Request, short: Shortfall) -> str:
    after = short.would_reach
    whose = f"records of {after.cohort}" + (f" in {after.segment}" if after.segment else "")
    how = f"Rényi order {after.order}, {counted(after.releases, 'release')}"
    figure = f"ε {round_up(after.epsilon)}"
    where = f"δ {delta_text(after.delta)}, {how}, dataset {short.dataset}"
    if short.limit == "share":
        return (
            f"{request.model} would pass its share of the budget on {whose}, which would reach "
            f"{figure} of {after.budget_epsilon:g} ({where})"
        )
    if short.limit == "delta":
        return (
            f"{whose} would pass the share of δ that budget.delta_share sets aside, and reach "
            f"{figure} ({where})"
        )
    return (
        f"{whose} would reach {figure}, over the budget of {after.budget_epsilon:g} ({where}); "
        f"{percent(short.spent.budget_used)} of their budget is spent"
    )


def retired_window(dataset: str, window: Window, retired: list[Window], earliest: date) -> str:
    return (
        f"its window ({window}) reaches cohorts of {dataset} that are retired for good "
        f"({days.describe(retired)}). Backfills now reach back to {earliest}"
    )


def expiry_unconfirmed(dataset: str, day: date, overdue: list[Window], holds: list[Hold]) -> str:
    why = "; ".join(hold.text for hold in holds) or "no reset has run since the scans"
    purge = "Purge them, then run" if any(hold.cause == "present" for hold in holds) else "Run"
    return (
        f"records of {days.describe(overdue)} are past the retention of {dataset}, and their "
        f"expiry is not confirmed ({why}). {purge} `dp-gate expire {dataset} --day {day}`"
    )


def strays(dataset: str, day: date, findings: Sequence[str]) -> str:
    return (
        f"the gate does not see its rows, and {'; '.join(findings)}. Show it the rows with "
        f"--rows, or clear those from the sources and run `dp-gate expire {dataset} --day {day}`"
    )


def erased_units(dataset: str) -> str:
    return (
        f"the gate does not see its rows, units of {dataset} were erased, and a scan reads only "
        "the ids of records. Show it the rows with --rows"
    )


def bad_rows(dataset: str, request: Request, counts: Mapping[str, int]) -> str:
    find = ["dp-gate", "find-rows", dataset, "--day", str(request.day), "--out", "FILE"]
    if request.rows == "listed":
        find += ["--model", request.model, "--rows", "TRAINING_SET"]
        find += [] if request.segment is None else ["--segment", request.segment]
        return (
            f"its training set has {_counts(counts)}. Leave them out; "
            f"`{shlex.join(find)}` lists them"
        )
    return (
        f"the rows of {dataset} include {_counts(counts)}. Remove them, or set "
        f'on_violation = "drop"; `{shlex.join(find)}` lists bad rows'
    )


def _subject(request: Request) -> str:
    return request.model if request.segment is None else f"{request.model} ({request.segment})"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counted(count, 'row')} {_ROWS[kind]}" for kind, count in counts.items())


def _ways(ways: Remedies) -> str:
    options = [
        text
        for text, found in (
            (f"with noise_multiplier ≥ {ways.noise_multiplier}", ways.noise_multiplier),
            (f"with window_days ≤ {ways.window_days}", ways.window_days),
            (f"as it is on {ways.day}, if nothing else is charged until then", ways.day),
        )
        if found is not None
    ]
    if not options:
        return "No noise, window or later day makes it fit."
    return f"It fits {', or '.join(options)}."
