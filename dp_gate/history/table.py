"""A file of past releases as rows of cells, whichever format it has."""

import difflib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dp_gate.errors import InputError
from dp_gate.history import opacus_state
from dp_gate.sources import read_table
from dp_gate.sources.headers import folded

_MAX_JSON_BYTES = 64 * 2**20
_JSON_START = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*(```\w*\s+|//.*\s+)*(\{|\[[\s\0]*[{\[\]])")
_NOT_SPACE = re.compile(r"\S")
_BLANK = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "<na>"}

COLUMNS = {
    "day": "date release_date release_day released released_at run_date trained_at trained_on",
    "model": "model_name",
    "dataset": "datasets",
    "segment": "",
    "id": "run_id run release_id",
    "count": "releases runs attempts",
    "retries": "",
    "kind": "",
    "sample_rate": "q sampling_rate sampling_probability",
    "noise_multiplier": "sigma σ noise",
    "steps": "num_steps",
    "scale": "",
    "epsilon": "eps ε",
    "delta": "δ",
    "history": "",
    "window_days": "window",
    "window_start": "window_first",
    "window_end": "window_last",
    "lag_days": "lag",
}
"""Each column with its other names. Case, spaces, ``_`` and ``-`` do not matter."""

_NAMES = {folded(n): key for key, others in COLUMNS.items() for n in [key, *others.split()]}
_HAVE_A_DEFAULT = ("count", "retries", "lag_days")  # "n/a" must not pass for 1 or 0
_IN_OPACUS_STATE = "mechanism"  # the accountant's name; in a sheet it may say what ran


@dataclass(frozen=True, kw_only=True)
class Row:
    place: str
    """``line 4`` of a CSV file, or ``row 3`` of a JSON list."""
    cells: dict[str, Any]
    """By the column's own name: text, or a JSON value. Blank cells are left out."""
    headings: Mapping[str, str]
    """The file's name for each column."""


@dataclass(frozen=True, kw_only=True)
class Sheet:
    rows: list[Row]
    ignored: list[str] = field(default_factory=list)
    """Columns that were not read."""


def read_sheet(path: Path) -> Sheet:
    try:
        if not path.is_file():
            raise InputError(f"there is no file at {path}")
        with path.open("rb") as file:
            start = file.read(4096)
        if opacus_state.is_pickled(path, start):
            return _sheet(path, [("the accountant", opacus_state.read_pickled(path))])
        if _JSON_START.match(start):
            return _sheet(path, _json_rows(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    table = read_table(str(path))
    records = zip(table.index, table.to_dict("records"), strict=True)
    return _sheet(path, [(f"line {line}", record) for line, record in records])


def _json_rows(path: Path) -> list[tuple[str, Any]]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise InputError(f"{path} is over 64 MiB, which is too large for a list of releases")
    data = path.read_bytes()
    decoder, values, at = json.JSONDecoder(object_pairs_hook=_without_repeats), [], 0
    try:
        text = data.decode(json.detect_encoding(data)).strip()
        text = re.sub(r"\A```\w*|```\Z", "", text).rstrip()
        while at < len(text):  # several values are JSON Lines
            begins = _NOT_SPACE.search(text, at)
            value, at = decoder.raw_decode(text, begins.start() if begins else at)
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    rows: list[Any] = []
    for value in values:
        listed = value.get("releases") if isinstance(value, dict) else value
        if not isinstance(listed, list):
            rows.append(value)
            continue
        common = {k: v for k, v in value.items() if k != "releases"} if listed is not value else {}
        rows += [common | row if isinstance(row, dict) else row for row in listed]
    if strays := [str(n) for n, row in enumerate(rows, 1) if not isinstance(row, dict)]:
        raise InputError(
            f"{path}, row {', '.join(strays[:10])}: each release must be an object, such as "
            '{"day": "2026-01-31", "epsilon": 1.9, "delta": 1e-9}'
        )
    states = [opacus_state.accountant_in(row) or {} for row in rows]
    return [(f"row {n}", row | s) for n, (row, s) in enumerate(zip(rows, states, strict=True), 1)]


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise ValueError(f"an object has the key {key!r} twice")
    return dict(pairs)


def _sheet(path: Path, records: Iterable[tuple[str, Mapping[Any, Any]]]) -> Sheet:
    rows = []
    ignored: dict[str, None] = {}
    for place, record in records:
        cells: dict[str, Any] = {}
        headings: dict[str, str] = {}
        for heading, value in record.items():
            column = _column(str(heading))
            blanks = {""} if column in _HAVE_A_DEFAULT else _BLANK
            blank = value is None or (isinstance(value, str) and value.strip().lower() in blanks)
            if column is None:
                unused = ("v", _IN_OPACUS_STATE) if "history" in record else ("v",)
                if not blank and folded(heading) not in unused:
                    ignored[str(heading)] = None
            elif column in headings:
                raise InputError(
                    f"{path}, {place}: {headings[column]!r} and {heading!r} both give the "
                    f"{column}. Remove or rename one"
                )
            else:
                headings[column] = str(heading)
                if not blank:
                    cells[column] = value.strip() if isinstance(value, str) else value
        rows.append(Row(place=place, cells=cells, headings=headings))
    for heading in ignored:
        # Passing over a misspelt count or window would charge too little.
        close = difflib.get_close_matches(folded(heading), _NAMES, n=1, cutoff=0.8)
        if close and not any(_NAMES[close[0]] in row.headings for row in rows[:1]):
            raise InputError(
                f"{path} has the unknown column {heading!r}. Name it {_NAMES[close[0]]} if it "
                "is that, and otherwise remove it"
            )
    return Sheet(rows=rows, ignored=list(ignored))


def _column(heading: str) -> str | None:
    """``Noise multiplier (σ)`` and ``Window (days)`` are known; ``Steps (thousands)`` is not."""
    name = folded(heading).strip("#*:")
    if match := re.fullmatch(r"(.+)[(\[](.+)[)\]]", name):
        column = _NAMES.get(match[1])
        harmless = match[2] in ("days", "utc") or _NAMES.get(match[2]) == column
        return column if harmless else None
    return _NAMES.get(name)
