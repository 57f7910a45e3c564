"""Read values one by one. No value raises, and none changes how another is read."""

import math
import numbers
from collections.abc import Iterable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pandas as pd

from dp_gate.errors import InputError
from dp_gate.noise import Floats

Key: TypeAlias = str | int | float
Indices: TypeAlias = npt.NDArray[np.int64]
Values: TypeAlias = npt.NDArray[Any]


def key(value: Any) -> Key | None:
    """One spelling for equal values, or None for a missing one.

    Whether a vocabulary says 7 or 7.0 would show that some row has a gap in that column.
    """
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    if isinstance(value, date):
        if pd.isna(value):
            return None
        midnight = isinstance(value, datetime) and value.time() == time()
        return value.isoformat()[: 10 if midnight else None]
    if isinstance(value, np.timedelta64):
        return None
    if isinstance(value, numbers.Integral | np.bool_):
        return int(value)
    real = _number(value)
    if not math.isfinite(real):
        return None
    return int(real) if real.is_integer() else real


def public_keys(argument: str, given: Iterable[Any]) -> list[Key]:
    """Check a list of keys that the caller declares public."""
    if isinstance(given, str | pd.Series) or not isinstance(given, Iterable):
        raise InputError(f"{argument} must be a public list of values, written out in advance")
    own = [key(value) for value in given]
    keys = [value for value in own if value is not None]
    if not keys or len(set(keys)) < len(own):
        raise InputError(f"{argument} must list different strings, numbers or dates, none missing")
    return keys


def places(values: Values, keys: list[Key]) -> Indices:
    """Where each value is among ``keys``, or -1."""
    known: dict[Key | None, int] = {own: place for place, own in enumerate(keys)}
    if values.dtype == object:
        return np.fromiter((known.get(key(v), -1) for v in values), np.int64, len(values))
    distinct, inverse = np.unique(values, return_inverse=True)
    return np.array([known.get(key(value), -1) for value in distinct], np.int64)[inverse]


def floats(values: Values) -> Floats:
    """NaN for whatever is not a number."""
    if values.dtype.kind in "biuf":
        return values.astype(np.float64)
    return np.fromiter(map(_number, values.flat), np.float64, values.size).reshape(values.shape)


def _number(value: Any) -> float:
    if not isinstance(value, numbers.Real | Decimal | np.bool_):
        return math.nan
    try:
        return float(value)
    except (OverflowError, TypeError, ValueError):
        return math.nan
