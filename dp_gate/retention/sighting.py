"""Rows as the ledger knows them: pseudonyms, dates and cohorts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import numpy.typing as npt

from dp_gate import days
from dp_gate.errors import InputError
from dp_gate.ledger import Snapshot, Transaction, blocks
from dp_gate.ledger.keys import Key
from dp_gate.ledger.state import DatasetState, Register
from dp_gate.policy import Dataset
from dp_gate.records import membership
from dp_gate.records.membership import UNKNOWN, Group, Ids, Labels, Mask
from dp_gate.records.pseudonyms import pseudonyms
from dp_gate.records.times import DayReader

MAX_ROWS = 100_000_000
"""In one release or one source."""
MAX_RECORDS = 2**30
"""Ever seen in one dataset. At this many, two records share a pseudonym with chance 3%."""


@dataclass(frozen=True, kw_only=True)
class Sighting:
    """The ids and dates of some rows. Making one needs the key, but not the ledger."""

    ids: Ids
    no_id: Mask
    dates: Labels


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where each row of a sighting belongs."""

    cohorts: Labels
    """The cohort under which its id was first seen; failing that, its date or UNKNOWN."""
    future: Mask
    """New, and dated after tomorrow. Such a date is a slip, so it binds nothing."""
    erased: Mask
    new: list[Group]
    without_repeats: set[int]
    """Cohorts whose rows are already known to have an id each."""


def sight(
    tables: Iterable[Any],
    id_columns: Sequence[str],
    time_column: str,
    dataset: Dataset,
    key: Key,
    dataset_id: str,
) -> Sighting:
    """Read pandas or Arrow tables, one at a time."""
    reader = DayReader(time_column, dataset.naive_timezone, dataset.date_order)
    secret = key.for_pseudonyms(dataset_id, "records")
    ids, no_id, rows = [], [], 0
    for table in tables:
        rows += len(table)
        if rows > MAX_ROWS:
            raise InputError(f"there are more than {MAX_ROWS:,} rows, which is dp-gate's limit")
        found = pseudonyms({column: table[column] for column in id_columns}, secret)
        ids.append(found.values)
        no_id.append(found.missing)
        reader.add(table[time_column])
    return Sighting(ids=_joined(ids, np.uint64), no_id=_joined(no_id, bool), dates=reader.finish())


def _joined(parts: list[npt.NDArray[Any]], kind: type) -> npt.NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, kind), *parts])


def place(ledger: Snapshot, dataset: DatasetState, seen: Sighting) -> Placement:
    register = ledger.register(dataset, blocks.COHORTS)
    cohorts, exact = membership.match(seen.ids, register, seen.dates)
    unknown = (cohorts == UNKNOWN) | seen.no_id
    # A day of slack, for clocks that drift and for local times that are read as UTC.
    future = unknown & (seen.dates > days.to_number(days.today()) + 1)
    np.copyto(cohorts, seen.dates, where=unknown)
    new = unknown & ~seen.no_id & ~future & (seen.dates != UNKNOWN)
    cohorts[new], groups = membership.first_seen(seen.ids[new], seen.dates[new])
    known = dataset.registers.get(blocks.COHORTS, Register()).records
    if known + sum(len(group) for _, group in groups) > MAX_RECORDS:
        raise InputError(f"{dataset.name} would pass dp-gate's limit of {MAX_RECORDS:,} records")
    erased = holds(ledger, dataset, blocks.ERASED_RECORDS, seen.ids) & ~seen.no_id
    return Placement(
        cohorts=cohorts, future=future, erased=erased, new=groups, without_repeats=exact
    )


def repeated(seen: Sighting, placed: Placement) -> Mask:
    """The rows whose id another row has too."""
    # The rows of one id share a cohort, unless one of them has a date that binds nothing.
    if placed.future.any() or (placed.cohorts == UNKNOWN).any():
        return membership.repeated(seen.ids)
    return membership.repeated_by_label(seen.ids, placed.cohorts, skip=placed.without_repeats)


def holds(ledger: Snapshot, dataset: DatasetState, register: str, ids: Ids) -> Mask:
    if register not in dataset.registers:
        return np.zeros(len(ids), bool)
    found: Mask = membership.look_up(ids, ledger.register(dataset, register)) != UNKNOWN
    return found


def remember(transaction: Transaction, dataset: DatasetState, placement: Placement) -> None:
    """Bind the new records to their cohorts, for good."""
    latest: date | None = days.from_number(placement.new[-1][0]) if placement.new else None
    transaction.bind(dataset, blocks.COHORTS, placement.new, latest)
