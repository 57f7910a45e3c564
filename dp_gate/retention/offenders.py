"""Write out the rows that hold up a reset or a retrain, for the operator's eyes only."""

import csv
import io
import os
from collections import Counter
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dp_gate import days, sources
from dp_gate.errors import InputError
from dp_gate.files import write_atomically
from dp_gate.ledger import Ledger, Snapshot
from dp_gate.ledger.keys import require_key
from dp_gate.ledger.state import DatasetState
from dp_gate.policy import Dataset
from dp_gate.policy.sources import FilesSource
from dp_gate.records.membership import UNKNOWN, Mask, repeated, within
from dp_gate.retention import evidence
from dp_gate.retention.scan import applied, read_source, source_columns
from dp_gate.retention.sighting import Placement, Sighting, place, sight

MAX_LISTED = 1_000_000
"""For each source and problem. The counts that are returned are of all rows."""


def write_offenders(
    ledger: Ledger, name: str, day: date, out: Path, rows: str | None = None
) -> Counter[tuple[str, str]]:
    """Look in every source, or in the file ``rows``. Returns counts by source and problem."""
    policy, dataset = ledger.policy, ledger.policy.dataset(name)
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is left as it is; name a new file")
    with ledger.read() as snapshot:
        dataset_id = applied(snapshot, policy, name).id
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["source", "problem", "cohort", *dataset.id_columns, dataset.time_column])
    counts: Counter[tuple[str, str]] = Counter()
    for source in dataset.sources if rows is None else [rows]:
        if rows is None:
            ids, time = source_columns(policy, name, source)
            tables = list(read_source(policy, name, source))
        else:
            ids, time = dataset.id_columns, dataset.time_column
            file = FilesSource(kind="files", path=rows)
            tables = list(sources.scan(file, [*ids, time], Path.cwd()))
        seen = sight(tables, ids, time, dataset, require_key(policy), dataset_id)
        with ledger.read() as snapshot:
            state = snapshot.state.dataset(name)
            placement, problems = _problems(snapshot, state, dataset, seen, day)
        for problem, found in problems.items():
            counts[source, problem] += int(found.sum())
            listed = np.flatnonzero(found)[:MAX_LISTED]
            for at, values in zip(listed, _rows(tables, listed, [*ids, time]), strict=True):
                number = placement.cohorts[at]
                cohort = "" if number == UNKNOWN else days.from_number(number)
                writer.writerow(map(_cell, [source, problem, cohort, *values]))
    try:
        write_atomically(out, text.getvalue().encode(), private=True)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    return +counts


def _problems(
    ledger: Snapshot, state: DatasetState, dataset: Dataset, seen: Sighting, day: date
) -> tuple[Placement, dict[str, Mask]]:
    placed = place(ledger, state, seen)
    due = evidence.due(state, dataset, day)
    dated = seen.dates != UNKNOWN
    return placed, {
        "due": within(placed.cohorts, due) | within(seen.dates, due),
        "retired": within(placed.cohorts, state.retired),
        "erased": placed.erased,
        "repeated_id": repeated(seen.ids) & ~seen.no_id,
        "missing_id": seen.no_id,
        "missing_time": ~dated,
        "before_first_day": dated & (placed.cohorts < days.to_number(dataset.first_day)),
        "future": placed.future,
    }


def _rows(tables: list[pa.Table], listed: Any, columns: list[str]) -> Iterator[list[Any]]:
    start = 0
    for table in tables:
        own = listed[(listed >= start) & (listed < start + len(table))] - start
        start += len(table)
        for row in table.take(own).to_pylist():
            yield [row[column] for column in columns]


def _cell(value: object) -> str:
    """Text that a spreadsheet will not run as a formula."""
    text = "" if value is None else str(value)
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not text.removeprefix("-").isdigit() else text
