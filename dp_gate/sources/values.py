"""Python values as an Arrow column, without the guesses that would change an id or a time."""

from collections.abc import Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from dp_gate.sources.headers import SourceError


def to_arrow(values: Sequence[Any], where: str) -> pa.Array:
    """Values of one type keep it. Mixed ones become text that is read as each would have been."""
    kinds = set(map(type, values)) - {type(None)}
    try:
        if kinds == {datetime}:
            naive = {value.tzinfo is None for value in values if value is not None}
            if len(naive) == 1:
                return pa.array(values, pa.timestamp("us", None if naive.pop() else "UTC"))
        elif len(kinds) <= 1 and kinds <= {str, int, float, bytes, date, Decimal, bool}:
            return pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    return pa.array([_text(value, where) for value in values], pa.string())


def _text(value: Any, where: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, float):
        # In this notation a fractional or rounded id is still refused as one.
        return None if value != value else f"{value:.16e}"
    if isinstance(value, bytes | bytearray | memoryview):
        text = bytes(value).decode(errors="surrogateescape")
        return text if text.isprintable() else value.hex()
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, int | np.integer | np.datetime64 | UUID) and not isinstance(value, bool):
        return str(value)
    raise SourceError(
        f"{where} holds a value of type {type(value).__name__}, which is neither an id nor a "
        "time. Convert the column to integers, text or timestamps."
    )
