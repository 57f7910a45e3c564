"""Find the rows in the sources that hold up a reset or a retrain."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dp_gate import days, sources
from dp_gate.errors import InputError
from dp_gate.ledger import Ledger, Snapshot, blocks
from dp_gate.ledger.keys import require_key
from dp_gate.ledger.state import DatasetState
from dp_gate.policy import Dataset
from dp_gate.policy.sources import FilesSource, Source
from dp_gate.records.membership import UNKNOWN, Labels, Mask, within
from dp_gate.records.pseudonyms import pseudonyms
from dp_gate.retention import evidence
from dp_gate.retention.listing import Cells, Listing
from dp_gate.retention.scan import applied
from dp_gate.retention.sighting import Placement, Sighting, holds, place, repeated, sight

log = logging.getLogger("dp_gate")


def write_offenders(
    ledger: Ledger, name: str, day: date, out: Path, rows: str | None = None
) -> Counter[tuple[str, str]]:
    """Look in every source, or in the file ``rows``. Returns counts by source and problem."""
    policy, dataset = ledger.policy, ledger.policy.dataset(name)
    listing = Listing(out, dataset)
    with ledger.read() as snapshot:
        applied(snapshot, policy, name)
    places = dataset.sources if rows is None else {rows: FilesSource(kind="files", path=rows)}
    folder = policy.folder if rows is None else Path.cwd()
    unreadable: dict[str, InputError] = {}
    for label, source in places.items():
        try:
            listing.add(label, *_search(ledger, name, source, folder, day))
        except InputError as error:
            unreadable[label] = error
    if len(unreadable) == len(places):
        raise next(iter(unreadable.values()))
    for label, failure in unreadable.items():
        log.warning("The rows of %s are not listed: %s", label, failure)
    return listing.write()


def _search(
    ledger: Ledger, name: str, source: Source, folder: Path, day: date
) -> tuple[dict[str, Mask], Labels, Cells]:
    """A source's rows by their problem, each row's cohort, and its id and time."""
    dataset, key = ledger.policy.datasets[name], require_key(ledger.policy)
    ids, time = source.id_columns or dataset.id_columns, source.time_column or dataset.time_column
    with ledger.read() as snapshot:
        dataset_id = snapshot.state.dataset(name).id
    stream, unit_columns = _open(source, [*ids, time], dataset, folder)
    # A second read could give other rows, so they are kept, as far as `sight` lets them come.
    first, second = tee(stream)
    seen, tables = sight(first, ids, time, dataset, key, dataset_id), list(second)
    secret = key.for_pseudonyms(dataset_id, "units")
    units = [pseudonyms({c: t[c] for c in unit_columns}, secret) for t in tables if unit_columns]
    with ledger.read() as snapshot:
        state = snapshot.state.dataset(name)
        placement, problems = _problems(snapshot, state, dataset, seen, day)
        if units:
            missing = problems["missing_unit"] = np.concatenate([own.missing for own in units])
            values = np.concatenate([own.values for own in units])
            problems["erased"] |= holds(snapshot, state, blocks.ERASED_UNITS, values) & ~missing
    return problems, placement.cohorts, lambda listed: _rows(tables, listed, [*ids, time])


def _open(
    source: Source, columns: list[str], dataset: Dataset, folder: Path
) -> tuple[Iterator[pa.Table], list[str]]:
    """A source's tables, and the unit's columns if it has them: a source need not."""
    if dataset.unit is not None:
        with suppress(InputError):
            tables = sources.scan(source, [*columns, *dataset.unit.columns], folder)
            return chain(list(islice(tables, 1)), tables), dataset.unit.columns
    return sources.scan(source, columns, folder), []


def _problems(
    ledger: Snapshot, state: DatasetState, dataset: Dataset, seen: Sighting, day: date
) -> tuple[Placement, dict[str, Mask]]:
    placed = place(ledger, state, seen)
    due = evidence.due(state, dataset, day)
    dated = seen.dates != UNKNOWN
    earliest = np.minimum(placed.cohorts, seen.dates)
    return placed, {
        "due": within(placed.cohorts, due) | within(seen.dates, due),
        "retired": within(placed.cohorts, state.retired) | within(seen.dates, state.retired),
        "erased": placed.erased,
        "repeated_id": repeated(seen, placed) & ~seen.no_id,
        "missing_id": seen.no_id,
        "missing_time": ~dated,
        "before_first_day": dated & (earliest < days.to_number(dataset.first_day)),
        "future": placed.future,
    }


def _rows(tables: list[pa.Table], listed: Any, columns: list[str]) -> Iterator[list[Any]]:
    start = 0
    for table in tables:
        own = listed[(listed >= start) & (listed < start + len(table))] - start
        start += len(table)
        for row in table.take(own).to_pylist():
            yield [row[column] for column in columns]
