"""A CSV file of rows with their raw ids, for the operator's eyes only."""

import csv
import io
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt

from dp_gate import days
from dp_gate.errors import InputError
from dp_gate.files import write_atomically
from dp_gate.policy import Dataset
from dp_gate.records.membership import UNKNOWN, Labels, Mask

MAX_LISTED = 1_000_000
"""For each source and problem. The counts that are returned are of all rows."""

Cells = Callable[[npt.NDArray[np.intp]], Iterable[Sequence[object]]]
"""Gives the id and the time of the rows at some positions."""


class Listing:
    def __init__(self, out: Path, dataset: Dataset) -> None:
        if os.path.lexists(out):
            raise InputError(f"{out} exists, and is left as it is; name a new file")
        self._out = out
        self._text = io.StringIO()
        self._writer = csv.writer(self._text)
        header = ["source", "problem", "cohort", *dataset.id_columns, dataset.time_column]
        self._writer.writerow(map(_cell, header))
        self._counts: Counter[tuple[str, str]] = Counter()

    def add(self, source: str, problems: Mapping[str, Mask], cohorts: Labels, cells: Cells) -> None:
        for problem, found in problems.items():
            if len(positions := np.flatnonzero(found)):
                self._counts[source, problem] = len(positions)
                listed = positions[:MAX_LISTED]
                for number, own in zip(cohorts[listed].tolist(), cells(listed), strict=True):
                    cohort = None if number == UNKNOWN else days.from_number(number)
                    self._writer.writerow(map(_cell, [source, problem, cohort, *own]))

    def write(self) -> Counter[tuple[str, str]]:
        """Returns the counts by source and problem."""
        try:
            write_atomically(self._out, self._text.getvalue().encode(), private=True)
        except OSError as error:
            raise InputError(f"cannot write {self._out}: {error.strerror}") from None
        return self._counts


def _cell(value: object) -> str:
    """Text that a spreadsheet will not run as a formula."""
    text = "" if value is None else str(value)
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not text.removeprefix("-").isdigit() else text
