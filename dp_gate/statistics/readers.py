"""A column, or the user's function of the rows, with checks that no row's value draws on another.

If one did, adding a record could move every row's contribution, and no noise would cover that.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from dp_gate import synthetic
from dp_gate.errors import InputError, UnsoundError
from dp_gate.statistics.values import Indices, Key, Values, floats, key

Column: TypeAlias = str | Callable[[pd.DataFrame], Any]
"""A column's name, or a function that gives one value for each row of a DataFrame."""

log = logging.getLogger("dp_gate.statistics")

_ROUND_OFF = 1e-5  # A float32 model's output varies about this much with the size of the batch.


class _ShapeError(InputError):
    pass


@dataclass(frozen=True)
class Reader:
    argument: str
    column: Column
    width: int = 1
    keys: Sequence[Key] = ()
    """What its values are looked up among."""
    numbers: bool = False
    probabilities: bool = False

    def check_name(self, columns: pd.DataFrame) -> None:
        if callable(self.column):
            return
        if not isinstance(self.column, str) or self.width > 1:
            names = "" if self.width > 1 else "a column's name or "
            raise InputError(f"{self.argument} must be {names}a function of the rows")
        if list(columns.columns).count(self.column) != 1:
            raise InputError(
                f"{self.argument} needs one column named {self.column!r}; the rows have "
                f"{', '.join(map(str, columns.columns))}. The gate withholds the segment column "
                "and forbidden_features."
            )

    def rehearse(self, columns: pd.DataFrame, by_unit: bool) -> None:
        """Raise what can be found out on made-up rows, before anything starts."""
        self.check_name(columns)
        if not callable(self.column):
            own = columns[[self.column]]
            self._require_kind(self.read(synthetic.frame(own, [1, 2], "text")), own)
            return
        errors: list[Exception] = []
        for guess in synthetic.guesses(columns):
            rows, outliers = synthetic.with_known_text(self.column, *guess)
            try:
                values = self.read(rows)
            except _ShapeError:
                raise
            except Exception as error:
                errors.append(error)
                continue
            if not _same(values, self.read(rows)):
                raise UnsoundError(
                    f"{self.argument} gives different values for the same rows, so it cannot be "
                    "checked. Put a model in evaluation mode first."
                )
            for fewer, more, kept in _neighbours(rows, outliers, by_unit):
                try:
                    before, after = self.read(fewer), self.read(more)
                except Exception:
                    continue  # It may well reject an outlier or a gap.
                self._require_same(before, after[kept])
            self._require_kind(values, columns)
            self._require_probabilities(values, rows)
            return
        first = errors[0]
        if synthetic.is_a_bug(errors):
            raise InputError(f"{self.argument} raised {first!r} on synthetic rows") from first
        log.warning(
            "%s raised %r on synthetic rows. It is checked on the private rows instead, where a "
            "failure stays charged.",
            self.argument,
            first,
        )

    def read_private(self, rows: pd.DataFrame, units: Indices | None) -> Values:
        """The values, checked again on parts of the rows: made-up rows cannot stand for all."""
        whole = self._guarded(rows)
        if callable(self.column):
            for part in _parts(np.arange(len(rows)) if units is None else units):
                self._require_same(whole[part], self._guarded(rows.iloc[part]))
        return whole

    def read(self, rows: pd.DataFrame) -> Values:
        shape = (len(rows),) if self.width == 1 else (len(rows), self.width)
        if not len(rows):
            return np.empty(shape)
        given = self.column(_own_copy(rows)) if callable(self.column) else rows[self.column]
        values = _array(given)
        if values.shape not in (shape, (*shape, 1), shape[1:] if len(rows) == 1 else shape):
            wanted = "one value" if self.width == 1 else f"{self.width} values, one for each class,"
            raise _ShapeError(f"{self.argument} must give {wanted} for each row that it is given")
        return values.reshape(shape)

    def _guarded(self, rows: pd.DataFrame) -> Values:
        """An error's or a warning's text may quote a private value, so only a type gets out."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.read(rows)
        except _ShapeError:
            raise
        except Exception as error:
            kind = type(error).__name__
        raise InputError(
            f"{self.argument} raised {kind} on the private rows, and the release stays charged. "
            "The message is withheld, since it may quote a row. Try the function on public rows."
        )

    def _require_kind(self, values: Values, columns: pd.DataFrame) -> None:
        """Text where numbers are wanted, or the reverse, would be paid for and give only noise."""
        given = {isinstance(own, str) for own in map(key, values.flat) if own is not None}
        wanted = {False} if self.numbers else {isinstance(own, str) for own in self.keys}
        if not given or not wanted or given & wanted:
            return
        if True in given and synthetic.holds_objects(columns):
            return  # The text may stand for numbers.
        kind = "text or dates" if True in given else "numbers"
        among = "numbers" if self.numbers else f"among {list(self.keys[:5])}"
        raise InputError(f"{self.argument} gives {kind}, but its values must be {among}")

    def _require_probabilities(self, values: Values, rows: pd.DataFrame) -> None:
        def outside(values: Values) -> bool:
            return bool((np.abs(floats(values) - 0.5) > 0.5 + _ROUND_OFF).any())

        if not self.probabilities or not outside(values):
            return
        # It may only pass on a column of scores, so it is asked again with such columns.
        mild = rows.iloc[[0] * len(rows)].reset_index(drop=True)
        for name, dtype in rows.dtypes.items():
            if dtype.kind == "f":
                mild[name] = pd.Series(np.linspace(0, 1, len(rows))).astype(dtype)
        try:
            if not outside(self.read(mild)):
                return
        except Exception:
            return
        raise InputError(
            f"{self.argument} gives values outside 0 to 1 on synthetic rows. It must give "
            "probabilities: apply sigmoid or softmax to logits, or clip other scores."
        )

    def _require_same(self, before: Values, after: Values) -> None:
        if not _same(before, after):
            raise UnsoundError(
                f"what {self.argument} gives for a row depends on other rows, as scaling, ranking, "
                "filling in or category codes fitted on the rows do. Use public constants, or "
                "noisy ones from dp_gate.statistics, and keep the rows in their order."
            )


def _array(given: Any) -> Values:
    if hasattr(given, "detach"):
        given = given.detach().cpu().double() if given.is_floating_point() else given.cpu()
    if isinstance(given, list) and not (given and isinstance(given[0], list | np.ndarray)):
        given = pd.Series(given, dtype=object)  # numpy would make text of all, for one string.
    if isinstance(given, pd.Series) and not isinstance(given.dtype, np.dtype):
        given = given.astype(object)  # One gap would make floats of all the integers.
    return np.asarray(given)


def _own_copy(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows as a loader would give them, were they all that there is."""
    rows = rows.reset_index(drop=True)
    for name, dtype in rows.dtypes.items():
        if isinstance(dtype, pd.CategoricalDtype):
            rows[name] = rows[name].cat.remove_unused_categories()
    return rows


def _neighbours(
    rows: pd.DataFrame, outliers: pd.DataFrame, by_unit: bool
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame, slice]]:
    """Fewer rows, more rows, and where the former are among the latter."""
    categories = dict.fromkeys(rows.select_dtypes("category").columns, "category")
    for place in range(len(outliers)):
        yield rows, pd.concat([outliers.iloc[[place]], rows]).astype(categories), slice(1, None)
    crowd = outliers.iloc[[-1] * len(rows)]  # Enough of them to move a median or a mode.
    for gapped in synthetic.gapped(rows):
        more = pd.concat([crowd, gapped, crowd]).astype(categories)
        yield gapped, more, slice(len(crowd), -len(crowd))
    if not by_unit:  # Rows of one unit may draw on each other, and these could share a unit.
        yield rows.iloc[len(rows) // 2 :], rows, slice(len(rows) // 2, None)


def _parts(units: Indices) -> Iterator[Indices]:
    """Both halves, so that any one row is once absent, and a few units, where effects are large."""
    last = units.max(initial=0)
    for among in (units % 2 == 0, units % 2 == 1, units >= last - 1):
        if 1 < among.sum() < len(units):  # squeeze() and the like make one row a special case.
            yield np.flatnonzero(among)


def _same(before: Values, after: Values) -> bool:
    if before.dtype.kind in "biuf" and after.dtype.kind in "biuf":
        slack = _ROUND_OFF if before.dtype.kind == after.dtype.kind == "f" else 0
        return np.allclose(floats(before), floats(after), rtol=slack, atol=slack, equal_nan=True)
    return list(map(_spelling, before.flat)) == list(map(_spelling, after.flat))


def _spelling(value: Any) -> Any:
    return list(map(key, value)) if isinstance(value, list | tuple | np.ndarray) else key(value)
