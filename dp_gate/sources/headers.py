"""Matching the columns that a policy names to those that a table has."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence

from dp_gate.errors import InputError


class SourceError(InputError):
    """Rows are missing or unreadable, so they are no evidence of anything."""


def folded(name: object) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def match_columns(
    available: Iterable[object], wanted: Sequence[str], where: str = "the table"
) -> list[str]:
    """The available name for each wanted one, ignoring case, spaces, ``_`` and ``-``.

    An exact match wins. Raises ``SourceError`` unless each has exactly one match.
    """
    names = [str(name) for name in available]
    found = []
    for name in wanted:
        matches = [other for other in names if other == name] or [
            other for other in names if folded(other) == folded(name)
        ]
        if len(matches) > 1:
            raise SourceError(f"{where} has {len(matches)} columns named like {name!r}. Keep one.")
        if not matches:
            raise SourceError(missing_column(where, name, names))
        found.append(matches[0])
    return found


def missing_column(where: str, name: str, names: Sequence[str]) -> str:
    # Without a header the "names" are a record's values, so they are never listed.
    harmless = {folded(other): other for other in names if not re.search(r"[\d@]", other)}
    close = difflib.get_close_matches(folded(name), harmless, n=1, cutoff=0.8)
    hint = f" (the nearest is {harmless[close[0]].strip()!r})" if close else ""
    return f"{where} has no column {name!r}{hint}. Check the header and the policy's column names."
