"""Look through one source, and record which cohorts it still holds."""

from collections.abc import Iterator
from datetime import date
from typing import Any

import numpy as np

from dp_gate import days, sources
from dp_gate.errors import InputError, NotAppliedError
from dp_gate.ledger import Ledger, Snapshot, in_force
from dp_gate.ledger.entries import Scan
from dp_gate.ledger.keys import require_key
from dp_gate.ledger.state import DatasetState
from dp_gate.policy import Policy
from dp_gate.policy.changes import redact
from dp_gate.policy.policy import named
from dp_gate.policy.sources import FilesSource, Source, SqlSource
from dp_gate.records.membership import UNKNOWN
from dp_gate.retention.sighting import Placement, Sighting, place, remember, sight


def scan(ledger: Ledger, dataset: str, source: str, day: date) -> Scan:
    """A source that cannot be read gives a scan with a ``problem``, not an error."""
    policy = ledger.policy
    settings = named("source", source, policy.dataset(dataset).sources)
    with ledger.read() as snapshot:
        before = applied(snapshot, policy, dataset)
    seen, problem = None, None
    try:
        tables = read_source(policy, dataset, source)
        seen = sight_source(policy, dataset, source, tables, before.id)
    except InputError as error:
        problem = str(error)
    if seen is not None and not len(seen.ids) and not settings.may_be_empty:
        problem = (
            "it holds no rows at all; if that can be right, set may_be_empty and `dp-gate apply`"
        )
    with ledger.write() as transaction:
        state = applied(transaction, policy, dataset)
        in_force.record_harmless(transaction, policy, [dataset])
        found: dict[str, Any] = {}
        if seen is not None and problem is None:
            placement = place(transaction, state, seen)
            remember(transaction, state, placement)
            found = _findings(seen, placement)
        entry = Scan(
            dataset=state.id,
            source=source,
            day=day,
            location=_location(settings),
            expiry=settings.expiry,
            problem=problem,
            erasure=state.erasure,
            **found,
        )
        return transaction.append(entry).body


def applied(ledger: Snapshot, policy: Policy, dataset: str) -> DatasetState:
    """A dataset's state, provided that the policy file agrees with the policy in force."""
    policy.dataset(dataset)
    if waiting := in_force.unapplied(ledger.state, policy, [dataset]):
        raise NotAppliedError(f"{waiting}.")
    return ledger.state.dataset(dataset)


def source_columns(policy: Policy, dataset: str, source: str) -> tuple[list[str], str]:
    settings, own = policy.datasets[dataset], policy.datasets[dataset].sources[source]
    return own.id_columns or settings.id_columns, own.time_column or settings.time_column


def read_source(policy: Policy, dataset: str, source: str) -> Iterator[Any]:
    ids, time = source_columns(policy, dataset, source)
    return sources.scan(policy.datasets[dataset].sources[source], [*ids, time], policy.folder)


def sight_source(
    policy: Policy, dataset: str, source: str, tables: Iterator[Any], dataset_id: str
) -> Sighting:
    ids, time = source_columns(policy, dataset, source)
    return sight(tables, ids, time, policy.datasets[dataset], require_key(policy), dataset_id)


def _findings(seen: Sighting, placement: Placement) -> dict[str, Any]:
    moved = seen.dates[seen.dates != placement.cohorts]
    numbers = np.union1d(np.unique(placement.cohorts), moved)
    return {
        "rows": len(seen.ids),
        "present": days.runs(map(days.from_number, numbers[numbers != UNKNOWN].tolist())),
        "undated": int((placement.cohorts == UNKNOWN).sum()),
        "future": int(placement.future.sum()),
        "erased": int(placement.erased.sum()),
    }


def _location(source: Source) -> str:
    if not isinstance(source, FilesSource | SqlSource):
        return source.function
    setting = source.path if isinstance(source, FilesSource) else source.url
    where = redact(setting) if isinstance(setting, str) else f"${setting.env}"
    return where if isinstance(source, FilesSource) else f"{source.table or 'a query'} at {where}"
