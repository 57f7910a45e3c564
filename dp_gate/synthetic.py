"""Made-up rows with the columns and types of the private ones."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

ROWS = 12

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
    for style, most in (("text", 12), ("digits", 12), ("dates", 12), ("text", 2), ("digits", 1)):
        numbers = [1 + row * 5 % ROWS % (most - 1) if most > 2 else row % 2 for row in range(ROWS)]
        near = max(numbers) + 1
        yield frame(columns, numbers, style), frame(columns, [120, -100, near], style)


def _column(dtype: Any, numbers: Sequence[int], style: str, place: int) -> "pd.Series[Any]":
    values: list[Any]
    if isinstance(dtype, pd.CategoricalDtype):
        # The categories may come from the private rows, so only their type is used.
        return _column(dtype.categories.dtype, numbers, style, place).astype("category")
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


def with_gaps(rows: pd.DataFrame) -> pd.DataFrame:
    """``rows`` with a value missing from each column of floats, for filling in to act on."""
    gapped = rows.copy()
    for name, dtype in rows.dtypes.items():
        if types.is_float_dtype(dtype):
            gapped[name] = rows[name].mask(np.arange(len(rows)) == 1)
    return gapped
