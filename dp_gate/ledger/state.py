"""What follows from the entries. Deleting it loses nothing: see :mod:`dp_gate.ledger.fold`."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from dp_gate.accounting.budget import Reading, Spend, Terms
from dp_gate.days import Window, overlap
from dp_gate.ledger.entries import Charge, Scan, Start
from dp_gate.policy import Dataset, Model
from dp_gate.policy.policy import named

SHARED = ""
"""The segment that holds what every segment has spent. A dataset without segments has only it."""

Cohorts = dict[str, dict[date, Spend]]
"""Spend by segment and cohort."""


@dataclass(kw_only=True)
class Register:
    """A running digest of the blocks in one map from pseudonyms to labels."""

    blocks: int = 0
    records: int = 0
    digest: str = ""


@dataclass(kw_only=True)
class SourceState:
    seq: int
    at: datetime
    day: date
    """The latest logical day that the source was scanned for."""
    latest: Scan
    readable: Scan | None
    """The last scan that counted as evidence. A failed one does not undo what it showed."""


@dataclass(kw_only=True)
class DatasetState:
    id: str
    name: str
    stored_policy: dict[str, Any]
    removed: bool = False
    cohorts: Cohorts = field(default_factory=dict)
    retired: list[Window] = field(default_factory=list)
    closed: list[Window] = field(default_factory=list)
    resets: int = 0
    releases: int = 0
    live_releases: dict[str, int] = field(default_factory=dict)
    """Releases that touch a live cohort, counted by their first and last cohort."""
    latest_day: date | None = None
    latest_refused: date | None = None
    """The latest day for which a release was refused. Its records may exist all the same."""
    last_runs: dict[str, dict[str, date]] = field(default_factory=dict)
    """By segment and model, the latest day with a release."""
    last_rows: dict[str, str] = field(default_factory=dict)
    """By model, how its latest retrain got its rows: handed_out, listed or unseen."""
    sources: dict[str, SourceState] = field(default_factory=dict)
    registers: dict[str, Register] = field(default_factory=dict)
    erasure: int = 0
    """The position of the last erasure."""

    @property
    def policy(self) -> Dataset:
        """The dataset's policy in force."""
        return Dataset.model_validate(self.stored_policy)

    def spends(self) -> Iterator[tuple[str, date, Spend]]:
        return each_spend(self.cohorts)

    def reading(self) -> Reading:
        """The dataset's composed spend: the largest over its live cohorts."""
        budget = self.stored_policy["budget"]
        return Reading.of(self.spends(), budget["epsilon"], budget["delta"])

    def seen_through(self, day: date = date.min) -> date:
        """The last cohort that may hold records: ``day``, or a later one that the gate has met."""
        return max(filter(None, [day, self.latest_day, self.latest_refused]))

    def returned(self) -> dict[str, list[Window]]:
        """The retired cohorts that a source holds again, by its last scan that could be read."""
        scans = {source: seen.readable for source, seen in self.sources.items() if seen.readable}
        found = {source: overlap(scan.present, self.retired) for source, scan in scans.items()}
        return {source: cohorts for source, cohorts in found.items() if cohorts}


@dataclass(kw_only=True)
class OpenRelease:
    """A release whose grant has not ended."""

    model: str
    day: date
    charges: list[Charge]
    start: Start | None = None


@dataclass(kw_only=True)
class State:
    ledger_id: str = ""
    datasets: dict[str, DatasetState] = field(default_factory=dict)
    stored_models: dict[str, dict[str, Any]] = field(default_factory=dict)
    open: dict[int, OpenRelease] = field(default_factory=dict)
    gaps: list[tuple[int, int]] = field(default_factory=list)
    """The positions on either side of each run of lost entries."""
    lost_heads: list[str] = field(default_factory=list)

    def in_force(self) -> dict[str, DatasetState]:
        """The datasets of the policy in force, by their present names."""
        return {d.name: d for d in self.datasets.values() if not d.removed}

    def dataset(self, name: str) -> DatasetState:
        return named("dataset in force", name, self.in_force())

    def models(self) -> dict[str, Model]:
        return {name: Model.model_validate(model) for name, model in self.stored_models.items()}

    def latest_day(self) -> date | None:
        return max((d.latest_day for d in self.datasets.values() if d.latest_day), default=None)


_JSON = ConfigDict(ser_json_inf_nan="strings")


class Books:
    """The live state, and the spend of retired cohorts, which is parsed only when it is needed."""

    def __init__(self, live: str = "{}", retired: str = "{}") -> None:
        self.live = _adapters()[0].validate_json(live)[_ONLY] if live != "{}" else State()
        self._retired_text = retired
        self._retired: dict[str, Cohorts] | None = None

    def retired(self, dataset_id: str) -> Cohorts:
        if self._retired is None:
            self._retired = _adapters()[1].validate_json(self._retired_text)
        return self._retired.setdefault(dataset_id, {})

    def documents(self) -> dict[str, str]:
        retired = self._retired_text
        if self._retired is not None:
            filled = {key: cohorts for key, cohorts in sorted(self._retired.items()) if cohorts}
            retired = _adapters()[1].dump_json(filled, exclude_defaults=True).decode()
        live = _adapters()[0].dump_json({_ONLY: self.live}).decode()
        return {"live": live, "retired": retired}


_ONLY = "state"  # pydantic takes a config for a container, but not for a bare dataclass


@functools.cache
def _adapters() -> tuple[TypeAdapter[dict[str, State]], TypeAdapter[dict[str, Cohorts]]]:
    return (
        TypeAdapter(dict[str, State], config=_JSON),
        TypeAdapter(dict[str, Cohorts], config=_JSON),
    )


def each_spend(cohorts: Cohorts) -> Iterator[tuple[str, date, Spend]]:
    for segment, table in cohorts.items():
        for cohort, spend in table.items():
            yield segment, cohort, spend


def touched(
    cohorts: Cohorts, segment: str | None, charged: Iterable[date], fresh: Terms
) -> Iterator[tuple[str, date, Spend]]:
    """The spends that a charge adds to. Those that do not exist yet are made, but not stored.

    A segment starts from what the shared models have spent, so one that is declared late gets
    no fresh budget, and all the segments of a cohort have the same terms.
    """
    shared = cohorts.get(SHARED, {})
    for cohort in charged:
        base = shared.get(cohort) or Spend(terms=fresh)
        if segment is not None:
            yield segment, cohort, cohorts.get(segment, {}).get(cohort) or base.copy()
            continue
        yield SHARED, cohort, base
        for name, table in cohorts.items():
            if name != SHARED and cohort in table:
                yield name, cohort, table[cohort]
