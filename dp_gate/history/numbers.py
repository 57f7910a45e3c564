"""Numbers as spreadsheets write them. One that could be read two ways is never guessed."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation

_GROUPED = r"[1-9]\d{0,2}(?:%s\d{2,3})*%s\d{3}"  # Indian lakhs have groups of two
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_SPACED = re.compile(r"(?<=\d)[ '’_](?=\d{3}(?!\d))")
_NUMBER = re.compile(r"(?P<sign>[+-]?)(?P<digits>[\d.,]+)(?P<power>e[+-]?\d{1,4})? ?(?P<cent>%?)")
_INFINITE = {"inf", "+inf", "infinity", "infinite", "∞", "unbounded"}


class NumberError(ValueError):
    """The message continues a sentence that names the cell."""


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that a file's cells show beyond doubt."""
    marks = set()
    for cell in cells:
        match = _NUMBER.fullmatch(_plain(cell))
        digits = match["digits"] if match else ""
        if match and (match["power"] or not _TWO_WAYS.fullmatch(digits)):
            last = re.search(r"[.,](?=\d*$)", digits)
            if last and digits.count(last[0]) == 1:
                marks.add(last[0])
    return marks


def read_number(cell: str, marks: set[str], *, whole: bool = False) -> Decimal:
    """``marks`` settles cells such as 1,093; see :func:`decimal_marks`."""
    text = _plain(cell)
    if text in _INFINITE:
        return Decimal("Infinity")
    if (match := _NUMBER.fullmatch(text)) is None:
        raise NumberError("is not a number")
    digits = match["digits"]
    if (two_ways := _TWO_WAYS.fullmatch(digits)) and not match["power"]:
        digits = _settled(digits, two_ways[1], marks, whole)
    else:
        digits = _ungrouped(digits)
    try:
        value = Decimal(match["sign"] + digits + (match["power"] or ""))
    except InvalidOperation:
        raise NumberError("is not a number") from None
    value = value.scaleb(-2) if match["cent"] else value
    if whole and (match["cent"] or value != value.to_integral_value()):
        raise NumberError("is not a whole number")
    return value


def _plain(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).casefold().replace("−", "-").strip()
    text = re.sub(r'^="(.*)"$|^\'(.*)$', r"\1\2", text)  # two ways to keep a cell as text
    return _SPACED.sub("", re.sub(r" ?[×x*] ?10\^?(?=[+-]?\d)", "e", text))


def _settled(digits: str, mark: str, marks: set[str], whole: bool) -> str:
    as_fraction, as_thousands = digits.replace(mark, "."), digits.replace(mark, "")
    is_decimal = mark in marks or (not marks and mark == ".")
    if whole and not (is_decimal and len(marks) < 2 and digits.endswith("000")):
        return as_thousands
    # A σ in the thousands would flatter, so a fraction is never read that way.
    if is_decimal and not whole:
        return as_fraction
    shorter = f"{Decimal(as_fraction).normalize():f}"
    raise NumberError(f"could be {shorter} or {as_thousands}; write the one that you mean")


def _ungrouped(digits: str) -> str:
    for group, mark in (",.", ".,"):
        if digits.count(group) > 1 or (group in digits and mark in digits):
            before, _, after = digits.partition(mark)
            if re.fullmatch(_GROUPED % ((re.escape(group),) * 2), before):
                return f"{before.replace(group, '')}.{after}"
    return digits.replace(",", ".")
