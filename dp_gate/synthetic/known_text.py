"""Text that a function of the rows knows, found among its own constants.

A fixed map would otherwise turn away every synthetic row, or make the same of them all.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

_MAX_DEPTH = 5
_MAX_VOCABULARIES = 30
_MAX_ITEMS = 50


Function = Callable[[pd.DataFrame], Any]


def with_known_text(
    function: Function, rows: pd.DataFrame, outliers: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Put vocabularies in the columns at which ``function`` stops, or that tell it nothing."""
    text = [name for name in rows if types.infer_dtype(np.asarray(rows[name])) == "string"]
    if not text:
        return rows, outliers
    vocabularies = list(dict.fromkeys(_vocabularies(function, 0, {})))[:_MAX_VOCABULARIES]
    read, result = _tried(function, rows)
    while result is None and (suspects := [name for name in read if name in text]):
        text.remove(name := suspects[-1])
        for words in vocabularies:
            filled = _filled(rows, name, words[:-1] or words)
            further, outcome = _tried(function, filled)
            if outcome is not None or len(further) > len(read):
                rows, outliers = filled, _filled(outliers, name, words[-1:])
                read, result = further, outcome
                break
    for name in [name for name in text if name in read and result is not None]:
        if _tried(function, _filled(rows, name, tuple(np.roll(rows[name], 1))))[1] != result:
            continue
        for words in (words for words in vocabularies if len(words) > 1):
            outcome = _tried(function, filled := _filled(rows, name, words[:-1]))[1]
            if outcome not in (None, result):
                rows, outliers, result = filled, _filled(outliers, name, words[-1:]), outcome
                break
    return rows, outliers


def _filled(rows: pd.DataFrame, name: Any, words: tuple[str, ...]) -> pd.DataFrame:
    filled, dtype = rows.copy(), rows[name].dtype
    kind = "category" if isinstance(dtype, pd.CategoricalDtype) else dtype
    filled[name] = pd.Series([words[row % len(words)] for row in range(len(rows))], dtype=kind)
    return filled


def _tried(function: Function, rows: pd.DataFrame) -> tuple[list[Hashable], str | None]:
    """The columns that ``function`` read, in order, and its result as text. None if it raised."""
    read: list[Hashable] = []

    class Watched(pd.DataFrame):
        def __getitem__(self, key: Any) -> Any:
            read.extend(k for k in (key if isinstance(key, list) else [key]) if isinstance(k, str))
            return super().__getitem__(key)

    try:
        return read, repr(_plain(function(Watched(rows.copy()))))
    except Exception:
        return read, None


def _plain(value: Any) -> Any:
    """Lists in place of arrays, whose own text is rounded and cut short."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, pd.DataFrame):
        value = value.to_numpy()
    return value.tolist() if hasattr(value, "tolist") else value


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
