"""What the recorded scans say: which due cohorts have expired, and what holds up the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal

from dp_gate import days
from dp_gate.days import Window, shift
from dp_gate.ledger.state import DatasetState, State
from dp_gate.policy import Dataset

EVIDENCE_SECONDS = 24 * 3600
"""A scan that is older than this resets nothing: the source may have been refilled since."""


@dataclass(frozen=True, kw_only=True)
class Hold:
    """One reason why some due cohorts are not reset."""

    cause: Literal["not_scanned", "unreadable", "present", "undated", "running"]
    source: str | None
    cohorts: list[Window]
    text: str


def due(state: DatasetState, dataset: Dataset, day: date) -> list[Window]:
    """The live cohorts that are due on ``day``."""
    last = shift(day, -dataset.retention_days)
    return days.without(Window(dataset.first_day, last), state.retired)


def overdue(state: DatasetState, dataset: Dataset, day: date) -> list[Window]:
    """The live cohorts whose grace has run out too. They block every retrain for ``day``."""
    return due(state, dataset, shift(day, -dataset.grace_days))


def closing(dataset: Dataset, retired: list[Window], expired: list[Window]) -> list[Window]:
    """The days whose spend stops being live once ``expired`` joins ``retired``."""
    gone = days.merge([*retired, *expired])
    payers = {dataset.payer(day) for day in days.each(expired)}
    return days.merge(p for p in payers if days.overlap([p], gone) == [p])


def holds(
    ledger: State,
    name: str,
    dataset: Dataset,
    cohorts: list[Window],
    *,
    running: Sequence[int],
    now: float,
) -> list[Hold]:
    """All that stands in the way of resetting ``cohorts``, which are due."""
    state = ledger.dataset(name)
    found = [h for s in dataset.sources for h in _source_holds(state, dataset, s, cohorts, now)]
    for release in running:
        reach = [w for c in ledger.open[release].charges if c.dataset == state.id for w in c.reach]
        held = days.overlap(cohorts, reach)
        text = f"release {release} of {ledger.open[release].model} is still running"
        found.append(Hold(cause="running", source=None, cohorts=held, text=text))
    return [hold for hold in found if hold.cohorts]


def _source_holds(
    state: DatasetState, dataset: Dataset, source: str, cohorts: list[Window], now: float
) -> Iterator[Hold]:
    seen = state.sources.get(source)
    covered = []
    if seen is not None and now - seen.at.timestamp() <= EVIDENCE_SECONDS:
        covered = days.overlap(cohorts, due(state, dataset, seen.day))
    early = [part for window in cohorts for part in days.without(window, covered)]
    text = f"{source} has no recent scan from on or after the due day"
    yield Hold(cause="not_scanned", source=source, cohorts=early, text=text)
    if seen is None:
        return
    if seen.latest.problem is not None:
        text = f"the scan of {source} is no evidence: {seen.latest.problem.rstrip('.')}"
        yield Hold(cause="unreadable", source=source, cohorts=covered, text=text)
    present = days.overlap(covered, seen.latest.present)
    text = f"{source} still holds records of {days.describe(present)}"
    yield Hold(cause="present", source=source, cohorts=present, text=text)
    if seen.latest.undated:
        # Where bad rows are dropped, such a row was never trained on, unless out of sight.
        unseen = {cohort for _, cohort, spend in state.spends() if spend.unseen}
        if dataset.on_violation == "drop":
            covered = days.runs(d for d in days.each(covered) if dataset.payer(d).first in unseen)
        text = f"{source} holds rows without a time, which could belong to any cohort"
        yield Hold(cause="undated", source=source, cohorts=covered, text=text)


def strays(state: DatasetState, dataset: Dataset) -> list[str]:
    """Why a trainer that reads the sources by itself would take rows that it must not have."""
    found = []
    for source in dataset.sources:
        scan = state.sources[source].readable if source in state.sources else None
        if state.erasure > (scan.erasure if scan else 0):
            found.append(f"{source} has not been scanned since the last erasure")
        if scan is None:
            continue
        kinds = {
            "retired records": days.overlap(scan.present, state.retired),
            "erased records": scan.erased,
            "records from before first_day": any(w.first < dataset.first_day for w in scan.present),
            "rows without a time": scan.undated,
            "rows dated in the future": scan.future,
        }
        found += [f"the latest scan of {source} shows {kind}" for kind, n in kinds.items() if n]
    return found


def scanned_for(state: DatasetState, dataset: Dataset, day: date) -> bool:
    """Whether every source has a readable scan for ``day`` or later."""
    scans = (state.sources[s].readable if s in state.sources else None for s in dataset.sources)
    return all(scan is not None and scan.day >= day for scan in scans)
