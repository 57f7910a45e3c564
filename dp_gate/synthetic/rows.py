"""Made-up rows with the columns and types of the private ones."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

_ROWS = 12

_START = datetime(2020, 1, 6, tzinfo=UTC)


def frame(columns: pd.DataFrame, numbers: Sequence[int], style: str) -> pd.DataFrame:
    """A row for each of ``numbers``. Rows with different numbers differ in every column."""
    made = {
        name: _column(dtype, numbers, style, place)
        for place, (name, dtype) in enumerate(columns.dtypes.items())
    }
    return pd.DataFrame(made, index=pd.RangeIndex(len(numbers)))


def guesses(columns: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Rows that a feature function may accept, each with rows that lie far outside them."""
    # Numbers from 1 to 12 are valid as months, days, hours and small ids.
    styles = [("text", 12), ("digits", 12), ("dates", 12), ("text", 2), ("digits", 1)]
    if holds_objects(columns):
        styles += [("date objects", 12), ("lists", 12)]
    for style, most in styles:
        every = range(_ROWS)
        numbers = [1 + row * 5 % _ROWS % (most - 1) if most > 2 else row % 2 for row in every]
        near = max(numbers) + 1
        yield frame(columns, numbers, style), frame(columns, [120, -100, near], style)


def holds_objects(columns: pd.DataFrame) -> bool:
    """Whether some column's type does not say if it holds text, numbers, dates or lists."""
    return any(types.is_object_dtype(_cell_type(dtype)) for dtype in columns.dtypes)


def is_a_bug(errors: Sequence[Exception]) -> bool:
    """Whether the errors would be the same whatever the values, as with a misspelt column."""
    first = errors[0]
    if len({repr(error) for error in errors}) > 1:
        return False
    if any(word in str(first) for word in ("'str'", "accessor", "NoneType")):
        return False  # A column of objects may hold what none of the guesses gave it.
    if isinstance(first, TypeError):
        return "argument" in str(first)
    if isinstance(first, RuntimeError):
        return any(words in str(first) for words in ("mat1 and mat2", "requires grad"))
    if isinstance(first, KeyError):  # A number may be one that a fixed map lacks.
        return all(isinstance(name, str) for name in first.args)
    return isinstance(first, NameError | AttributeError | ImportError)


def _cell_type(dtype: Any) -> Any:
    return dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype


def _column(dtype: Any, numbers: Sequence[int], style: str, place: int) -> "pd.Series[Any]":
    values: list[Any]
    if isinstance(dtype, pd.CategoricalDtype):
        # The categories may come from the private rows, so only their type is used.
        style = "text" if style == "lists" else style
        return _column(_cell_type(dtype), numbers, style, place).astype("category")
    arrow = dtype.pyarrow_dtype if isinstance(dtype, pd.ArrowDtype) else pa.null()
    if types.is_bool_dtype(dtype):
        values = [number % 2 == 1 for number in numbers]
    elif types.is_integer_dtype(dtype):
        values = [abs(n) if types.is_unsigned_integer_dtype(dtype) else n for n in numbers]
    elif types.is_float_dtype(dtype):
        values = [number * (1.375 + place % 7) for number in numbers]
    elif pa.types.is_decimal(arrow):
        values = [Decimal(number % 10) for number in numbers]
    elif dtype.kind == "M":
        times = pd.Series([_START + number * timedelta(hours=25, minutes=1) for number in numbers])
        if pa.types.is_date(arrow):
            return times.dt.date.astype(dtype)
        aware = getattr(dtype, "tz", None) or getattr(arrow, "tz", None)
        return (times if aware else times.dt.tz_localize(None)).astype(dtype)
    elif dtype.kind == "m":
        values = [timedelta(minutes=number) for number in numbers]
    elif style == "lists" and types.is_object_dtype(dtype):
        values = [[number, 1] for number in numbers]
    elif style == "date objects" and types.is_object_dtype(dtype):
        values = [_START.date() + timedelta(days=number) for number in numbers]
    elif style == "digits":
        values = [str(number) for number in numbers]
    elif style == "dates":
        values = [str(_START.date() + timedelta(days=number)) for number in numbers]
    else:
        values = [f"synthetic-{place}-{number}" for number in numbers]
    try:
        return pd.Series(values, dtype=dtype)
    except (TypeError, ValueError, pa.ArrowException):
        return pd.Series(values, dtype=object)


def gapped(rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """``rows`` with values missing at both ends, for filling in to act on.

    One kind of column goes at a time, as a function may reject gaps in one and fill in another.
    """
    ends = np.isin(np.arange(len(rows)), [0, len(rows) - 1] if len(rows) > 2 else [0])
    kinds: dict[str, list[Any]] = {}
    for name, dtype in rows.dtypes.items():
        if not (isinstance(dtype, np.dtype) and dtype.kind in "biu"):  # These cannot hold a gap.
            kinds.setdefault(dtype.kind, []).append(name)
    for names in kinds.values():
        copy = rows.copy()
        for name in names:
            copy[name] = rows[name].mask(ends)
        yield copy
