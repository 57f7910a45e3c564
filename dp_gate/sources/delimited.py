"""CSV as people save it: any common delimiter, encoding and line end, below any title."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from dp_gate.sources.headers import SourceError, folded, match_columns, missing_column

MAX_LINE_CHARACTERS = 1 << 24
MAX_HEADER_LINE = 100

Batch = tuple[pa.Table, NDArray[np.int64]]  # rows, and the line on which each starts

_DELIMITERS = ",;\t|"
_BLOCK_CHARACTERS = 1 << 22
# Fixed-width exports pad a value; a crash leaves longer runs, where rows were.
_NUL_PADDING = re.compile(r'(?<=[^\0\n])\0{1,255}(?=[,;\t|"\n])')
_CODE_FENCE = re.compile(r"```\w*")
_FALLBACK = "dp_gate.windows-1252"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_FALLBACK, _as_windows_1252)


class Lines:
    """The text of a file in blocks of whole lines, counting the lines as they are taken."""

    def __init__(self, stream: IO[bytes], where: str, encoding: str | None) -> None:
        start = stream.read(4096)
        stream.seek(0)
        detected = _encoding(start)
        errors = "strict" if detected or encoding else _FALLBACK
        # Universal newlines: every line end arrives as "\n".
        self._text = io.TextIOWrapper(stream, detected or encoding or "utf-8", errors)
        self._pending = io.StringIO()
        self.where = where
        self.taken = 0

    def peek(self) -> str:
        """The lines that come next; blank at the end of the file."""
        position = self._pending.tell()
        if block := self._pending.read():
            self._pending.seek(position)
            return block
        block = self._text.read(_BLOCK_CHARACTERS)
        rest = self._text.readline(MAX_LINE_CHARACTERS)
        if len(rest) == MAX_LINE_CHARACTERS:
            raise SourceError(
                f"{self.where} has a line past the limit of {MAX_LINE_CHARACTERS:,} characters. "
                "Check that it is CSV, or save it as Parquet."
            )
        block += rest
        if "\0" in block and "\0" in (block := _NUL_PADDING.sub("", block)):
            raise SourceError(f"{self.where} is not text, or is damaged. Save it again as CSV.")
        block = block.replace("\ufeff", "").removesuffix("\x1a")
        self._pending = io.StringIO(block)
        return block

    def drop_peeked(self, count: int) -> None:
        self._pending = io.StringIO()
        self.taken += count

    def __iter__(self) -> Iterator[str]:
        while (line := self._pending.readline()) or self.peek():
            if line:
                self.taken += 1
                yield line


def _encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start.startswith(codecs.BOM_UTF8):
        return "utf-8"
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 > min(even, odd) * 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    line: int  # the header's last line; 0 if the file has none

    @property
    def width(self) -> int:
        """Without the nameless columns at the end, which spreadsheets add."""
        return max(position for position, name in enumerate(self.names, 1) if name)

    def fits(self, cells: Sequence[str]) -> bool:
        if len(cells) >= len(self.names):
            return len(cells) == len(self.names) or not _filled(cells[len(self.names) :])
        return len(cells) >= self.width


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _head(lines: Lines) -> dict[str, list[Header]]:
    """The first rows that are not blank, as each delimiter would split them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    head = [f"{line}\n" for line in lines.peek().split("\n", MAX_HEADER_LINE)[:MAX_HEADER_LINE]]
    hint = re.fullmatch(r'"?sep=(.)"?[,;\s]*', head[0], re.IGNORECASE)
    rows: dict[str, list[Header]] = {}
    for delimiter in hint[1] if hint else _DELIMITERS:
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        rows[delimiter] = [
            Header([cell.strip() for cell in cells], delimiter, reader.line_num)
            for cells in reader
            if _filled(cells) and not (hint and reader.line_num == 1)
        ]
    return rows


def header_naming(lines: Lines, wanted: Sequence[str]) -> Header | None:
    """The first row that names every wanted column."""
    keys = set(map(folded, wanted))
    found = None
    head = _head(lines)
    for rows in head.values():
        for row in rows:
            if found and row.line > found.line:
                break
            if keys <= {folded(name.lstrip("#")) for name in row.names}:
                if not found or (-row.line, len(row.names)) > (-found.line, len(found.names)):
                    found = row
                break
    if found is None:
        return None
    if folded(found.names[0]) not in keys:
        found.names[0] = found.names[0].lstrip("# ")
    return found


def refuse_rows_above(lines: Lines, header: Header) -> None:
    """Sorting a file, or joining two, leaves records above the header. They are not a title."""
    width = header.width
    above = [row for row in _head(lines)[header.delimiter] if row.line < header.line]
    for row in above:
        first = row.names[0]
        set_apart = above[-1].line < header.line - 1 and " " in first and width == 1
        is_note = first.startswith(("#", "```")) or first.endswith(":") or set_apart
        if len(row.names) >= width and _filled(row.names) >= min(width, 3) and not is_note:
            raise SourceError(
                f"{lines.where}, line {row.line}, looks like a record above the header on line "
                f"{header.line}. Move the header to the top, or start a title with #."
            )


def likely_header(lines: Lines) -> Header | None:
    """The first well-filled row, under the delimiter that splits most rows alike."""
    best, best_score = None, (-1, 0)
    for rows in _head(lines).values():
        rows = [row for row in rows if not row.names[0].startswith("#")] or rows
        if not rows:
            continue
        most = max(_filled(row.names) for row in rows)
        filled = [row for row in rows if _filled(row.names) * 2 > most]
        alike = [sum(header.fits(row.names) for row in rows) for header in filled]
        # A title may hold delimiters too, but then few rows have its shape.
        at = next((at for at, count in enumerate(alike) if count * 2 > len(rows)), 0)
        header = filled[at]
        score = (alike[at] if header.width > 1 else 0, header.width)
        if score > best_score:
            best, best_score = header, score
    return best


def implied_header(lines: Lines, id_columns: Sequence[str]) -> Header:
    """For a list of ids that has none."""
    if len(id_columns) == 1:
        # Several values on a line are refused, but "|" is common inside an id.
        delimiter = next((mark for mark in ",;\t" if mark in lines.peek()), ",")
        return Header(list(id_columns), delimiter, line=0)
    first = likely_header(lines)
    if first is None or first.width != len(id_columns):
        raise SourceError(
            f"{lines.where} must hold {', '.join(id_columns)} on each line, in that order, or have "
            "a header that names those columns."
        )
    return Header(list(id_columns), first.delimiter, line=0)


def no_header(lines: Lines, wanted: Sequence[str]) -> SourceError:
    """Name a column that the row nearest to being the header lacks."""
    rows = chain.from_iterable(_head(lines).values())
    keys = set(map(folded, wanted))
    nearest = max(rows, key=lambda row: len(keys & set(map(folded, row.names))))
    absent = next(name for name in wanted if folded(name) not in map(folded, nearest.names))
    return SourceError(missing_column(lines.where, absent, nearest.names))


def is_blank(lines: Lines) -> bool:
    """Whether nothing but blank rows is left, dropping those that fill whole blocks."""
    while block := lines.peek():
        if re.search(r'[^\s,;|"]', block):
            if not any(_head(lines).values()):
                raise SourceError(
                    f"{lines.where} has no header in its first {MAX_HEADER_LINE} lines. "
                    "Remove the blank lines at its top."
                )
            return False
        lines.drop_peeked(block.count("\n"))
    return True


def batches(lines: Lines, header: Header, wanted: Sequence[str] | None) -> Iterator[Batch]:
    """The rows below the header, as text. The first batch is empty and gives the columns."""
    if wanted is None:
        named = header.names[: header.width]
        names = [name or f"column {number}" for number, name in enumerate(named, 1)]
        match_columns(names, names, lines.where)
        positions = list(range(len(names)))
    else:
        names = list(wanted)
        found = match_columns(header.names, wanted, lines.where)
        positions = [header.names.index(name) for name in found]
    for _ in zip(range(header.line), lines, strict=False):
        pass
    yield pa.table({name: pa.array([], pa.string()) for name in names}), np.empty(0, np.int64)
    while block := lines.peek():
        count = block.count("\n") + (not block.endswith("\n"))
        if (arrays := _split_by_arrow(block, count, header, positions)) is not None:
            numbers = np.arange(count, dtype=np.int64) + lines.taken + 1
            lines.drop_peeked(count)
        else:
            arrays, numbers = _split_by_line(lines, count, header, positions)
        yield pa.table(arrays, names=names), numbers


def _split_by_arrow(
    block: str, count: int, header: Header, positions: list[int]
) -> list[pa.ChunkedArray] | None:
    """None unless every line is one regular row.

    Arrow lets an unclosed quote swallow the rows after it. Here that would change the count, and
    a last row of delimiters shows a quote that the block's own last line leaves open.
    """
    # Arrow would keep the quotes after a space, and take a code fence for a row of one column.
    if ('"' in block and (f'{header.delimiter} "' in block or '\n "' in f"\n{block}")) or (
        len(header.names) == 1 and "```" in block
    ):
        return None
    names = [str(position) for position in range(len(header.names))]
    chosen = [names[position] for position in positions]
    last_row = "end" + header.delimiter * (len(names) - 1)
    data = "\n".join([block.removesuffix("\n"), last_row]).encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(chosen, pa.string()),
                include_columns=list(dict.fromkeys(chosen)),
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != count + 1:
        return None
    arrays = [pc.utf8_trim_whitespace(table[name][:count]) for name in chosen]
    blank_or_header = pa.array(["", header.names[positions[0]]])
    return None if pc.any(pc.is_in(arrays[0], blank_or_header)).as_py() else arrays


def _split_by_line(
    lines: Lines, count: int, header: Header, positions: list[int]
) -> tuple[list[pa.Array], NDArray[np.int64]]:
    """At least ``count`` lines, and as many more as finish the last row."""
    width, stop = len(header.names), lines.taken + count
    # Spaces after a closing quote are harmless, but a strict reader refuses them.
    padding = re.compile(f'(?<=[^{re.escape(header.delimiter)} ]") +(?=$|[{header.delimiter}])')
    unpadded = (padding.sub("", line) if '" ' in line else line for line in lines)
    reader = csv.reader(unpadded, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    rows, numbers = [], []
    while lines.taken < stop:
        number = lines.taken + 1
        try:
            cells = next(reader)
        except csv.Error:
            raise SourceError(
                f"{lines.where}, line {number}, has a quote that is not closed where its value "
                'ends. Close it, and write a quote inside a value as "".'
            ) from None
        if not "".join(cells).strip() or (len(cells) == 1 and _CODE_FENCE.fullmatch(cells[0])):
            continue
        if not header.fits(cells):
            raise SourceError(
                f"{lines.where}, line {number}, has too {'few' if len(cells) < width else 'many'} "
                f"values ({len(cells)}, not {width}). Remove it if it is a note, and quote "
                f"values that hold {header.delimiter!r}."
            )
        row = [cells[position].strip() for position in positions]
        is_header = row[0] == header.names[positions[0]] and (
            [cell.strip() for cell in cells[:width]] == header.names
        )
        if not (is_header and header.line):  # files joined end to end repeat it
            rows.append(row)
            numbers.append(number)
    arrays = [pa.array([row[at] for row in rows], pa.string()) for at in range(len(positions))]
    return arrays, np.array(numbers, np.int64)
