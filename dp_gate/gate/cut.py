"""Cut a window from the rows that the gate is handed, by each record's cohort."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from dp_gate import days
from dp_gate.errors import InputError
from dp_gate.gate.quote import Bill
from dp_gate.ledger import Snapshot, Transaction, blocks
from dp_gate.ledger.keys import Key
from dp_gate.ledger.state import DatasetState
from dp_gate.policy import Dataset
from dp_gate.policy.datasets import segment_label
from dp_gate.records import membership
from dp_gate.records.membership import UNKNOWN, Group, Ids, Labels, Mask, within
from dp_gate.records.pseudonyms import Pseudonyms, pseudonyms
from dp_gate.retention.sighting import Placement, Sighting, holds, place, remember, repeated, sight
from dp_gate.sources import match_columns


@dataclass(frozen=True, kw_only=True)
class Offered:
    """Rows with their pseudonyms, made before the ledger is locked."""

    frame: pd.DataFrame = field(repr=False)
    seen: Sighting
    units: Pseudonyms | None
    in_segment: Mask | None


@dataclass(frozen=True, kw_only=True)
class Cut:
    keep: Mask
    units: npt.NDArray[np.int64] | None
    """The unit of each row that is kept."""
    violations: dict[str, int]
    left_out: dict[str, int]
    """Rows that are not kept although nothing is wrong with them."""
    dropped: dict[str, Mask]
    """The rows that are not kept, by the reason."""
    placement: Placement
    bindings: dict[str, list[Group]]


def offer(
    frame: pd.DataFrame, dataset: Dataset, key: Key, dataset_id: str, segment: str | None
) -> Offered:
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"rows must be a pandas DataFrame, not {type(frame).__name__}")
    named_index = [n for n in frame.index.names if n is not None and n not in frame.columns]
    # A copy that shares the data, so that the caller's later edits cannot move rows under it.
    frame = frame.reset_index(named_index) if named_index else frame.copy(deep=False)
    if frame.empty and not len(frame.columns):
        frame = pd.DataFrame(columns=needed_columns(dataset, segment))

    def columns(wanted: list[str]) -> dict[str, Any]:
        return {name: frame[name] for name in match_columns(list(frame.columns), wanted)}

    ids, (time,) = list(columns(dataset.id_columns)), columns([dataset.time_column])
    units = in_segment = None
    if dataset.unit:
        units = pseudonyms(columns(dataset.unit.columns), key.for_pseudonyms(dataset_id, "units"))
    if segment is not None and dataset.segments:
        # Compared as ids are, so that 7, 7.0 and "7" are one segment.
        secret = key.for_pseudonyms(dataset_id, "segments")
        own = pseudonyms(columns([dataset.segments.column]), secret)
        wanted = pseudonyms({"segment": pd.Series([segment])}, secret).values[0]
        in_segment = (own.values == wanted) & ~own.missing
    seen = sight([frame], ids, time, dataset, key, dataset_id)
    return Offered(frame=frame, seen=seen, units=units, in_segment=in_segment)


def needed_columns(dataset: Dataset, segment: str | None) -> list[str]:
    """The columns that the gate itself reads."""
    unit = dataset.unit.columns if dataset.unit else []
    segments = [dataset.segments.column] if dataset.segments and segment is not None else []
    return list(dict.fromkeys([*dataset.id_columns, dataset.time_column, *unit, *segments]))


class _Sieve:
    """Takes rows out step by step, and counts each under the first reason that applies."""

    def __init__(self, rows: int) -> None:
        self.keep = np.ones(rows, bool)
        self.violations: dict[str, int] = {}
        self.left_out: dict[str, int] = {}
        self.dropped: dict[str, Mask] = {}

    def drop(self, counts: dict[str, int], reason: str, rows: Mask) -> None:
        rows = rows & self.keep
        if found := int(np.count_nonzero(rows)):
            counts[reason] = counts.get(reason, 0) + found
            self.dropped[reason] = rows | self.dropped.get(reason, False)
            self.keep &= ~rows


def cut(ledger: Snapshot, dataset: Dataset, bill: Bill, rows: Offered) -> Cut:
    state, seen = ledger.state.dataset(bill.dataset), rows.seen
    placed = place(ledger, state, seen)
    sieve = _Sieve(len(seen.ids))
    bad, aside = sieve.violations, sieve.left_out
    sieve.drop(aside, "erased", placed.erased)
    if rows.units is not None:
        erased = holds(ledger, state, blocks.ERASED_UNITS, rows.units.values)
        sieve.drop(aside, "erased", erased & ~rows.units.missing)
    if rows.units is not None and dataset.renewal == "rotation":
        # Before the violations, since the rows of such a unit hold up nothing.
        known = membership.look_up(rows.units.values, ledger.register(state, blocks.UNIT_COHORTS))
        sieve.drop(aside, "unit_rotated_out", within(known, state.retired) & ~rows.units.missing)
    sieve.drop(bad, "missing_id", seen.no_id)
    sieve.drop(bad, "missing_time", seen.dates == UNKNOWN)
    sieve.drop(bad, "repeated_id", repeated(seen, placed))
    sieve.drop(
        bad, "retired", within(placed.cohorts, state.retired) & within(seen.dates, [bill.window])
    )
    bindings: dict[str, list[Group]] = {}
    if rows.units is not None:
        sieve.drop(bad, "missing_unit", rows.units.missing)
    if rows.units is not None and dataset.renewal == "rotation":
        begun = sieve.keep & ~placed.future & (placed.cohorts >= days.to_number(dataset.first_day))
        register = blocks.UNIT_COHORTS
        own, bindings[register] = _bound(
            ledger, state, register, rows.units.values, placed.cohorts, begun
        )
        sieve.drop(aside, "unit_rotated_out", begun & ~within(own, bill.charge.reach))
    charged = days.overlap([bill.window], bill.charge.reach)
    sieve.drop(aside, "outside_window", ~within(placed.cohorts, charged))
    if rows.in_segment is not None and bill.charge.segment is not None:
        sieve.drop(aside, "other_segment", ~rows.in_segment)
        label = segment_label(bill.charge.segment)
        # Both are bound: a record could move to a unit of another segment.
        members = [seen.ids] if rows.units is None else [seen.ids, rows.units.values]
        for register, ids in zip((blocks.SEGMENTS, blocks.UNIT_SEGMENTS), members, strict=False):
            labels = np.full(len(ids), label, np.int32)
            own, bindings[register] = _bound(ledger, state, register, ids, labels, sieve.keep)
            sieve.drop(aside, "changed_segment", own != label)
    units = None
    if rows.units is not None:
        units = _whole_units(sieve, dataset, rows.units.values, seen.ids, placed.cohorts)
    return Cut(
        keep=sieve.keep,
        units=units,
        violations=bad,
        left_out=aside,
        dropped=sieve.dropped,
        placement=placed,
        bindings=bindings,
    )


def bind(transaction: Transaction, bill: Bill, made: Cut) -> None:
    state = transaction.state.dataset(bill.dataset)
    remember(transaction, state, made.placement)
    for register, groups in made.bindings.items():
        transaction.bind(state, register, groups)


def hand_out(dataset: Dataset, rows: Offered, made: Cut) -> pd.DataFrame:
    frame = without_forbidden(dataset, rows.frame)
    frame = frame.copy(deep=False) if made.keep.all() else frame[made.keep]
    frame.index = pd.RangeIndex(len(frame))
    return frame


def without_forbidden(dataset: Dataset, frame: pd.DataFrame) -> pd.DataFrame:
    """Take out the columns that must never be features: the tenant's, and those that are named."""
    tenant = [dataset.segments.column] if dataset.segments else []
    plain = {_plain(name) for name in [*tenant, *dataset.forbidden_features]}
    return frame.loc[:, [_plain(name) not in plain for name in frame.columns]] if plain else frame


def _plain(name: object) -> str:
    return "".join(filter(str.isalnum, str(name))).casefold()


def _bound(
    ledger: Snapshot, state: DatasetState, register: str, ids: Ids, first: Labels, among: Mask
) -> tuple[Labels, list[Group]]:
    """The labels that the rows ``among`` have for good, and the bindings of those that are new."""
    labels = np.full(len(ids), UNKNOWN, np.int32)
    labels[among] = membership.look_up(ids[among], ledger.register(state, register), first[among])
    new = among & (labels == UNKNOWN)
    labels[new], groups = membership.first_seen(ids[new], first[new])
    return labels, groups


def _whole_units(
    sieve: _Sieve, dataset: Dataset, units: Ids, records: Ids, cohorts: Labels
) -> npt.NDArray[np.int64]:
    """Number the units, and cap their rows. Which rows stay depends on the unit's own alone."""
    assert dataset.unit is not None
    kept = np.flatnonzero(sieve.keep)
    periods = np.zeros(len(kept), np.int64)
    if dataset.renewal == "period":
        distinct, inverse = np.unique(cohorts[kept], return_inverse=True)
        firsts = [dataset.payer(days.from_number(day)).first.toordinal() for day in distinct]
        periods = np.array(firsts, np.int64)[inverse]
    order = np.lexsort((records[kept], periods, units[kept]))
    unit, period = units[kept][order], periods[order]
    starts = np.ones(len(kept), bool)
    starts[1:] = (unit[1:] != unit[:-1]) | (period[1:] != period[:-1])
    numbers = np.zeros(len(units), np.int64)
    numbers[kept[order]] = np.cumsum(starts) - 1
    rank = np.arange(len(kept)) - np.flatnonzero(starts)[numbers[kept[order]]]
    over = np.zeros(len(units), bool)
    over[kept[order]] = rank >= dataset.unit.max_rows
    sieve.drop(sieve.left_out, "over_unit_cap", over)
    return numbers[sieve.keep]
