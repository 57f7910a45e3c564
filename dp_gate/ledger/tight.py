"""The tight ε of cohorts, from the mechanisms in their entries, with a cache in the ledger."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date

import sqlalchemy as sa

from dp_gate import days
from dp_gate.accounting import tight
from dp_gate.accounting.bounds import Schedule
from dp_gate.accounting.budget import Spend
from dp_gate.accounting.mechanisms import Mechanism
from dp_gate.accounting.tight import Tight
from dp_gate.errors import LedgerError
from dp_gate.ledger.entries import End, Entry, Release
from dp_gate.ledger.keys import find_key
from dp_gate.ledger.ledger import Ledger
from dp_gate.ledger.schema import cache
from dp_gate.ledger.transaction import Snapshot

_QUICK_WORK = tight.WORK / 30
_KEPT_SECONDS = 14 * 24 * 3600


def charged_releases(
    ledger: Snapshot, dataset_id: str, *, since: int = 0, until: int | None = None
) -> list[Entry[Release]]:
    """The releases charged to a dataset between two positions, less those that were voided."""
    found: dict[int, Entry[Release]] = {}
    for entry in ledger.entries(Release, since=since, until=until):
        if any(charge.dataset == dataset_id for charge in entry.body.charges):
            found[entry.seq] = entry
    for end in ledger.entries(End, since=since, until=until):
        if end.body.outcome == "void":
            found.pop(end.body.release, None)
    return list(found.values())


def schedules(
    releases: Iterable[Entry[Release]], dataset_id: str, spends: Iterable[tuple[str, date, Spend]]
) -> dict[tuple[str, date], Counter[Mechanism]]:
    """What was run on each of ``spends``, by segment and cohort."""
    numbers: dict[Mechanism, int] = {}  # small integers hash far faster than mechanisms
    ran: dict[date, dict[str, list[int]]] = {}
    for segment, cohort, _ in spends:
        ran.setdefault(cohort, {})[segment] = []
    for entry in releases:
        own = [numbers.setdefault(m, len(numbers)) for m in entry.body.parsed().values()]
        for charge in (c for c in entry.body.charges if c.dataset == dataset_id):
            for cohort in days.each(charge.cohorts):
                for segment, so_far in ran.get(cohort, {}).items():
                    if charge.segment in (None, segment):
                        so_far += own
    mechanisms = list(numbers)
    return {
        (segment, cohort): Counter({mechanisms[n]: times for n, times in Counter(own).items()})
        for cohort, segments in ran.items()
        for segment, own in segments.items()
    }


def heaviest(candidates: Iterable[Counter[Mechanism]]) -> list[Counter[Mechanism]]:
    """Leave out each schedule that another holds whole, since its ε cannot be the largest."""
    kept: list[Counter[Mechanism]] = []
    for schedule in sorted(candidates, key=Counter.total, reverse=True):
        if not any(all(other[m] >= n for m, n in schedule.items()) for other in kept):
            kept.append(schedule)
    return kept


def cached_tight(
    ledger: Ledger, wanted: Sequence[Schedule], delta: float, *, thorough: bool
) -> list[Tight]:
    """Each schedule's tight ε. Call it outside any transaction.

    Unless ``thorough``, it writes nothing, and gives the Rényi bound for what would take long.
    """
    keys = [_key(schedule, delta) for schedule in wanted]
    found = _read(ledger, keys)
    missing = {key: s for key, s in zip(keys, wanted, strict=True) if key not in found}
    if missing:
        work = tight.WORK if thorough else _QUICK_WORK
        computed = tight.tight_epsilons(list(missing.values()), delta, work=work)
        found |= (new := dict(zip(missing, computed, strict=True)))
        if thorough:
            with suppress(LedgerError):  # a reader may have no right to write
                _write(ledger, new)
    return [found[key] for key in keys]


def _key(schedule: Schedule, delta: float) -> str:
    text = repr((tight.VERSION, delta, sorted((repr(m), n) for m, n in schedule.items())))
    return hashlib.sha256(text.encode()).hexdigest()


def _read(ledger: Ledger, keys: list[str]) -> dict[str, Tight]:
    """A figure is taken only with its seal, so a host without the key computes its own."""
    key = find_key(ledger.policy)
    if key is None:
        return {}
    with ledger.database.reading() as connection:
        chunks = (keys[at : at + 500] for at in range(0, len(keys), 500))
        queries = (sa.select(cache).where(cache.c.key.in_(chunk)) for chunk in chunks)
        rows = [row for query in queries for row in connection.execute(query)]
    sealed = (row for row in rows if row.mac == key.seal(f"{row.key} {row.value}"))
    return {row.key: Tight(*json.loads(row.value)) for row in sealed}


def _write(ledger: Ledger, figures: Mapping[str, Tight]) -> None:
    key = find_key(ledger.policy)
    if key is None:
        return
    with ledger.database.writing() as connection:
        now = ledger.database.now(connection)
        connection.execute(sa.delete(cache).where(cache.c.at < now - _KEPT_SECONDS))
        for name, figure in figures.items():
            value = json.dumps([figure.epsilon, figure.method])
            row = {"key": name, "value": value, "mac": key.seal(f"{name} {value}"), "at": now}
            connection.execute(sa.delete(cache).where(cache.c.key == name))
            connection.execute(sa.insert(cache), row)
