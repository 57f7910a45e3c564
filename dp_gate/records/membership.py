"""Match rows against what the ledger remembers of them."""

from collections.abc import Container, Iterable
from itertools import pairwise
from typing import Protocol

import numpy as np
import numpy.typing as npt

from dp_gate.days import Window, to_number

Ids = npt.NDArray[np.uint64]
Labels = npt.NDArray[np.int32]
Mask = npt.NDArray[np.bool_]
Group = tuple[int, Ids]

UNKNOWN = int(np.iinfo(np.int32).min)


class Register(Protocol):
    """Gives each label from ``low`` to ``high`` with its pseudonyms, ascending."""

    def __call__(self, low: int = ..., high: int = ...) -> Iterable[Group]: ...


def look_up(ids: Ids, register: Register, hints: Labels | None = None) -> Labels:
    """Each id's label, or UNKNOWN."""
    return match(ids, register, hints)[0]


def match(ids: Ids, register: Register, hints: Labels | None) -> tuple[Labels, set[int]]:
    """Each id's label, and some labels whose rows are known to hold each of their ids once.

    Nearly every record is still dated in its own cohort, so ``hints`` are tried first: that
    compares small arrays that fit the cache. Only the rest is sought in the whole register.
    """
    labels = np.full(len(ids), UNKNOWN, np.int32)
    exact = _try_hints(ids, hints, register, labels) if hints is not None and len(ids) else set()
    rest = np.flatnonzero(labels == UNKNOWN)
    sought = inverse = found = None
    for label, group in register() if len(rest) else ():
        if sought is None or found is None:
            sought, inverse = np.unique(ids[rest], return_inverse=True)
            found = np.full(len(sought), UNKNOWN, np.int32)
        if len(sought) <= len(group):
            found[_among(sought, group)] = label
        else:
            at = np.searchsorted(sought, group).clip(max=len(sought) - 1)
            found[at[sought[at] == group]] = label
    if found is not None:
        labels[rest] = found[inverse]
        exact -= set(np.unique(found).tolist())
    return labels, exact


def _try_hints(ids: Ids, hints: Labels, register: Register, labels: Labels) -> set[int]:
    """Fill in the hints that are right. Returns those whose rows are exactly their group."""
    exact = set()
    known: dict[int, list[Ids]] = {}
    low = int(hints.min(where=hints != UNKNOWN, initial=2**31 - 1))
    for label, group in register(low, int(hints.max())):
        known.setdefault(label, []).append(group)
    for label, rows in _by_label(hints) if known else ():
        if groups := known.pop(label, None):
            group = groups[0] if len(groups) == 1 else np.sort(np.concatenate(groups))
            own = ids[rows]
            if np.array_equal(np.sort(own), group):
                labels[rows] = label
                exact.add(label)
            else:
                order = np.argsort(own)
                labels[rows[order[_among(own[order], group)]]] = label
    return exact


def first_seen(ids: Ids, labels: Labels) -> tuple[Labels, list[Group]]:
    """For ids that are new: each row's label, the least that its id has, and the groups to bind."""
    again = repeated(ids)
    if again.any():
        distinct, inverse = np.unique(ids[again], return_inverse=True)
        least = np.full(len(distinct), np.iinfo(np.int32).max, np.int32)
        np.minimum.at(least, inverse, labels[again])
        labels = labels.copy()
        labels[again] = least[inverse]
    return labels, [(label, _distinct(ids[rows])) for label, rows in _by_label(labels)]


def repeated(ids: Ids) -> Mask:
    """The rows whose id another row has too."""
    ordered = np.sort(ids)
    twice = ordered[1:][ordered[1:] == ordered[:-1]]
    return _among(ids, twice) if len(twice) else np.zeros(len(ids), bool)


def repeated_by_label(ids: Ids, labels: Labels, *, skip: Container[int]) -> Mask:
    """As ``repeated``, where the rows of one id share a label. Small sorts stay in the cache."""
    again = np.zeros(len(ids), bool)
    for label, rows in _by_label(labels):
        if label not in skip:
            again[rows] = repeated(ids[rows])
    return again


def within(numbers: Labels, windows: Iterable[Window]) -> Mask:
    inside = np.zeros(len(numbers), bool)
    for window in windows:
        inside |= (numbers >= to_number(window.first)) & (numbers <= to_number(window.last))
    return inside


def _distinct(ids: Ids) -> Ids:
    ordered = np.sort(ids)
    return ordered[np.r_[True, ordered[1:] != ordered[:-1]]]


def _among(ids: Ids, ordered: Ids) -> Mask:
    found: Mask = ordered[np.searchsorted(ordered, ids).clip(max=len(ordered) - 1)] == ids
    return found


def _by_label(labels: Labels) -> Iterable[tuple[int, npt.NDArray[np.intp]]]:
    """Each label with the positions that have it, in order of label."""
    if not len(labels):
        return
    order = None
    if (labels[1:] < labels[:-1]).any():
        narrow = int(labels.max()) - int(labels.min()) < 2**16  # 16 bits get a radix sort
        keys = (labels - labels.min()).astype(np.uint16) if narrow else labels
        order = np.argsort(keys, kind="stable")
        labels = labels[order]
    edges = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist(), len(labels)]
    for start, stop in pairwise(edges):
        yield int(labels[start]), np.arange(start, stop) if order is None else order[start:stop]
