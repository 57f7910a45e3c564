"""Noisy counts and means."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dp_gate.errors import InputError
from dp_gate.figures import jsonable
from dp_gate.gate.grant import Grant
from dp_gate.noise import Noise
from dp_gate.statistics import estimates
from dp_gate.statistics.estimates import Estimate
from dp_gate.statistics.readers import Column, Reader
from dp_gate.statistics.release import start
from dp_gate.statistics.values import Key, floats, places, public_keys


def count(grant: Grant, *, name: str = "count", noise: Noise | None = None) -> Estimate:
    """The noisy number of rows in the window."""
    started = start(grant, name, [], noise)
    result = estimates.total(*started.noisy(np.array([float(len(started.units))])))
    grant.record(name, {"kind": "count", "rows": jsonable(result)})
    return result


def counts(
    grant: Grant,
    column: Column,
    *,
    keys: Iterable[Any],
    name: str = "counts",
    noise: Noise | None = None,
) -> dict[Key, Estimate]:
    """The noisy number of rows with each of the public ``keys``. Other rows count for nothing."""
    known = public_keys("keys", keys)
    started = start(grant, name, [Reader("column", column, keys=known)], noise)
    found = places(started.columns[0], known)
    noisy, std = started.noisy(np.bincount(found[found >= 0], minlength=len(known)).astype(float))
    result = {own: estimates.total(noisy[at : at + 1], std) for at, own in enumerate(known)}
    listed = [{"key": own, "rows": rows} for own, rows in result.items()]
    grant.record(name, {"kind": "counts", "counts": jsonable(listed)})
    return result


def means(
    grant: Grant,
    bounds: Mapping[str, tuple[float, float]],
    *,
    values: Mapping[str, Column] | None = None,
    name: str = "means",
    noise: Noise | None = None,
) -> dict[str, Estimate]:
    """The noisy mean of each column in ``bounds``, clipped to its public (low, high).

    Missing values are left out. ``values`` gives a function for a name that is not a column.
    """
    if not isinstance(bounds, Mapping) or not bounds:
        raise InputError("bounds must give each column's public range: {'age': (0, 100)}")
    ranges = {column: _range(column, given) for column, given in bounds.items()}
    if unbounded := [column for column in values or {} if column not in ranges]:
        raise InputError(f"bounds has no range for {', '.join(map(repr, unbounded))}")
    readers = [Reader(f"the mean of {c!r}", (values or {}).get(c, c), numbers=True) for c in ranges]
    started = start(grant, name, readers, noise)
    sums = np.zeros((len(ranges), 2))
    for at, (low, high) in enumerate(ranges.values()):
        own = floats(started.columns[at])
        scaled = (np.clip(own[~np.isnan(own)], low, high) - low) / (high - low)
        sums[at] = scaled.sum(), (1 - scaled).sum()  # (x, 1 − x) is at most 1 long.
    noisy, std = started.noisy(sums, parts=len(ranges))
    result = {
        column: estimates.share(part, rest, std).stretched(*ranges[column])
        for column, (part, rest) in zip(ranges, noisy, strict=True)
    }
    grant.record(name, {"kind": "means", "means": jsonable(result), "bounds": jsonable(ranges)})
    return result


def _range(column: str, given: Any) -> tuple[float, float]:
    pair = list(given) if isinstance(given, tuple | list) else []
    if len(pair) == 2 and all(isinstance(end, numbers.Real) for end in pair):
        low, high = map(float, pair)
        if 0 < high - low < math.inf:
            return low, high
    raise InputError(f"the bounds of {column!r} must be finite numbers (low, high), not {given!r}")
