"""Where a record still is: in the sources, and in the models that were released."""

from dataclasses import dataclass
from datetime import date
from typing import Literal

import numpy as np

from dp_gate import days, sources
from dp_gate.accounting.budget import Reading
from dp_gate.errors import InputError
from dp_gate.gate import lineage
from dp_gate.gate.published import DERIVATION
from dp_gate.ledger import Ledger, Snapshot, blocks
from dp_gate.ledger.entries import Charge, End, Note, Release, Start
from dp_gate.ledger.keys import require_key
from dp_gate.ledger.state import DatasetState, each_spend
from dp_gate.policy.models import TRAINING
from dp_gate.records.membership import UNKNOWN, Ids, look_up
from dp_gate.records.pseudonyms import pseudonyms
from dp_gate.retention.erase import IdList, Of, id_columns, pseudonyms_of

MAX_TRACED = 1000

Presence = Literal["present", "absent", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Carrier:
    """A release whose output may depend on the record."""

    release: int
    model: str
    segment: str | None
    day: date
    through: Literal["rows", "warm_start"]
    outcome: str
    is_model: bool
    """Whether a model came of it, or may have: not so for a failed run or a statistic."""
    withdrawn: bool
    copies: int


@dataclass(frozen=True, kw_only=True)
class Trace:
    """It names the record by its place in the list, never by its id."""

    number: int
    cohort: date | None
    retired: bool
    erased: bool
    recognized: bool
    """Whether the ledger has a cohort for the id, or a source holds it. A wrong id has neither."""
    spend: Reading
    spend_per: str
    """What ``spend`` is for. Where that is one period, a unit's total grows with each."""
    sources: dict[str, Presence]
    gone_from_sources: bool
    carriers: list[Carrier]
    first_free: dict[str, int | None]
    """For each model that carries it, the first later release that does not."""
    gone_from_models: bool
    """Whether every model that may carry it is withdrawn."""


@dataclass(kw_only=True)
class _Past:
    release: Release
    parent: int | None = None
    outcome: str = "finished"
    started: bool = False
    withdrawn: bool = False
    copies: int = 0

    @property
    def is_released(self) -> bool:
        return self.release.rows != "handed_out" or self.outcome == "published"

    @property
    def is_model(self) -> bool:
        # An author may save a model in their own way, and never publish it.
        trained = self.started and TRAINING in self.release.mechanisms
        return (
            self.is_released or self.outcome == "open" or (self.outcome == "finished" and trained)
        )

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.release.model, self.release.segment)))


def trace(ledger: Ledger, name: str, ids: IdList, of: Of) -> list[Trace]:
    """It reads the sources as they are now, and writes nothing."""
    records = of == "records"
    with ledger.read(strict=True) as snapshot:
        dataset = snapshot.state.dataset(name)
        asked = pseudonyms_of(dataset, require_key(ledger.policy), ids, of)
        if len(asked) > MAX_TRACED:
            raise InputError(f"trace takes up to {MAX_TRACED:,} ids at a time, not {len(asked):,}")
        registers = (
            (blocks.COHORTS, blocks.ERASED_RECORDS)
            if records
            else (blocks.UNIT_COHORTS, blocks.ERASED_UNITS)
        )
        cohorts, erasures = (look_up(asked, snapshot.register(dataset, r)) for r in registers)
        past = _past(snapshot)
        spends = [*dataset.spends(), *each_spend(snapshot.books.retired(dataset.id))]
    found = {s: _presence(ledger, dataset, s, asked, of) for s in dataset.policy.sources}
    policy, traces = dataset.policy, []
    for at, (number, erasure) in enumerate(zip(cohorts.tolist(), erasures.tolist(), strict=True)):
        cohort = None if number == UNKNOWN else days.from_number(number)
        # Rows that aggregate a unit's past can go on carrying a record that is itself dropped.
        feeds = records and policy.row_inputs == "own_unit"
        dropped = erasure != UNKNOWN and not feeds
        # They can also carry one that the gate never saw, or one from before the first day.
        carriers = _carriers(
            past,
            dataset.id,
            max(cohort, policy.first_day) if cohort and feeds else cohort,
            erasure if dropped else None,
            all_bound=records and not feeds,
        )
        # A rotated record spends as its unit does, whose cohort its id does not tell.
        known = cohort if not (records and policy.renewal == "rotation") else None
        own = [s for s in spends if known is None or s[1] == policy.payer(known).first]
        where = {source: presence[at] for source, presence in found.items()}
        traces.append(
            Trace(
                number=at + 1,
                cohort=cohort,
                retired=cohort is not None and days.holds(dataset.retired, cohort),
                erased=erasure != UNKNOWN,
                recognized=cohort is not None or "present" in where.values(),
                spend=Reading.of(own, policy.budget.epsilon, policy.budget.delta),
                spend_per=policy.unit_text,
                sources=where,
                gone_from_sources=set(where.values()) == {"absent"},
                carriers=carriers,
                first_free=_first_free(past, carriers),
                gone_from_models=all(c.withdrawn for c in carriers if c.is_model),
            )
        )
    return traces


def _past(ledger: Snapshot) -> dict[int, _Past]:
    past: dict[int, _Past] = {}
    for entry in ledger.log():
        match body := entry.body:
            case Release():
                outcome = "open" if body.rows == "handed_out" else "finished"
                past[entry.seq] = _Past(release=body, outcome=outcome)
            case Start():
                past[body.release].parent, past[body.release].started = body.parent, True
            case End():
                past[body.release].outcome = body.outcome
            case Note(release=int(release)) if release in past:
                past[release].withdrawn |= body.topic == lineage.WITHDRAWAL
                past[release].copies += body.topic == DERIVATION
    return {number: each for number, each in past.items() if each.outcome != "void"}


def _carriers(
    past: dict[int, _Past], dataset: str, cohort: date | None, erasure: int | None, all_bound: bool
) -> list[Carrier]:
    found: dict[int, Carrier] = {}
    for number, each in past.items():
        release = each.release
        after_erasure = erasure is not None and number > erasure
        direct = any(
            _may_read(release, charge, cohort, after_erasure, all_bound)
            for charge in release.charges
            if charge.dataset == dataset
        )
        if direct or each.parent in found:
            found[number] = Carrier(
                release=number,
                model=release.model,
                segment=release.segment,
                day=release.day,
                through="rows" if direct else "warm_start",
                outcome=each.outcome,
                is_model=each.is_model,
                withdrawn=each.withdrawn,
                copies=each.copies,
            )
    return list(found.values())


def _may_read(
    release: Release, charge: Charge, cohort: date | None, after_erasure: bool, all_bound: bool
) -> bool:
    """When in doubt, it may."""
    unchecked = release.rows != "handed_out" and (release.declared or bool(release.would_refuse))
    if after_erasure and not unchecked:
        return False
    if cohort is not None:
        return days.holds(charge.reach, cohort)
    # A record that the gate has never seen was in no rows that it saw. Units are not all bound.
    return not all_bound or unchecked or release.rows in ("unseen", "imported")


def _first_free(past: dict[int, _Past], carriers: list[Carrier]) -> dict[str, int | None]:
    last = {past[c.release].name: c.release for c in carriers if c.is_model}
    released = [(n, p.name) for n, p in past.items() if p.is_released]
    return {
        name: next((n for n, own in released if own == name and n > release), None)
        for name, release in last.items()
    }


def _presence(
    ledger: Ledger, dataset: DatasetState, name: str, asked: Ids, of: Of
) -> list[Presence]:
    # The file's settings, since the policy in force keeps no passwords.
    source = ledger.policy.dataset(dataset.name).sources.get(name)
    if source is None:
        return ["unknown"] * len(asked)
    columns = (source.id_columns if of == "records" else None) or id_columns(dataset, of)
    secret = require_key(ledger.policy).for_pseudonyms(dataset.id, of)
    present, rows = np.zeros(len(asked), bool), 0
    try:
        for table in sources.scan(source, columns, ledger.policy.folder):
            present |= np.isin(asked, pseudonyms({c: table[c] for c in columns}, secret).values)
            rows += len(table)
    except InputError:
        return ["present" if found else "unknown" for found in present]
    other: Presence = "absent" if rows or source.may_be_empty else "unknown"
    return ["present" if found else other for found in present]
