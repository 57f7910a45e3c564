"""Text that a feature function accepts, found among its own constants.

A fixed map that raises on unknown text would otherwise turn away every synthetic row.
"""

import functools
import inspect
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from dp_gate.training.batches import Features

_MAX_DEPTH = 5
_MAX_VOCABULARIES = 30
_MAX_ITEMS = 50


def with_known_text(
    features: Features, rows: pd.DataFrame, outliers: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Put vocabularies in the columns at which ``features`` stops, while that gets it further."""
    read = _read_before_error(features, rows)
    if not read:
        return rows, outliers
    vocabularies = list(dict.fromkeys(_vocabularies(features, 0, {})))[:_MAX_VOCABULARIES]
    text = {name for name in rows if types.infer_dtype(np.asarray(rows[name])) == "string"}
    while read and (suspects := [name for name in read if name in text]):
        text.remove(name := suspects[-1])
        for words in vocabularies:
            tried = _filled(rows, name, words[:-1] or words)
            further = _read_before_error(features, tried)
            if further is None or len(further) > len(read):
                rows, outliers, read = tried, _filled(outliers, name, words[-1:]), further
                break
    return rows, outliers


def _filled(rows: pd.DataFrame, name: Any, words: tuple[str, ...]) -> pd.DataFrame:
    filled, dtype = rows.copy(), rows[name].dtype
    kind = "category" if isinstance(dtype, pd.CategoricalDtype) else dtype
    filled[name] = pd.Series([words[row % len(words)] for row in range(len(rows))], dtype=kind)
    return filled


def _read_before_error(features: Features, rows: pd.DataFrame) -> list[Hashable] | None:
    """The columns that ``features`` read until it raised, in order. None if it did not raise."""
    read: list[Hashable] = []

    class Watched(pd.DataFrame):
        def __getitem__(self, key: Any) -> Any:
            if isinstance(key, str):
                read.append(key)
            return super().__getitem__(key)

    try:
        features(Watched(rows.copy()))
    except Exception:
        return read
    return None


def _vocabularies(value: Any, depth: int, seen: dict[int, object]) -> Iterator[tuple[str, ...]]:
    """The first few words of each collection of text that ``value`` refers to."""
    if depth > _MAX_DEPTH or id(value) in seen:
        return
    seen[id(value)] = value
    inner: list[Any] = []
    if isinstance(value, Mapping | list | tuple | set | frozenset | pd.Index | np.ndarray):
        items = list(islice(value.flat if isinstance(value, np.ndarray) else value, _MAX_ITEMS))
        if items and all(isinstance(item, str) for item in items):
            yield tuple(sorted(map(str, items))[:4])
        inner = [value[key] for key in items] if isinstance(value, Mapping) else items
    elif inspect.isfunction(value):
        inner = [value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                inner.append(cell.cell_contents)
        for code in _codes(value.__code__):
            inner += [*code.co_consts, *map(value.__globals__.get, code.co_names)]
    elif inspect.ismethod(value):
        inner = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        inner = [value.func, value.args, value.keywords]
    elif not (inspect.ismodule(value) or inspect.isclass(value)):
        inner = list(getattr(value, "__dict__", {}).values())
    for item in inner:
        yield from _vocabularies(item, depth + 1, seen)


def _codes(code: Any) -> Iterator[Any]:
    """A function's code, and that of the comprehensions and lambdas in it."""
    yield code
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _codes(constant)
