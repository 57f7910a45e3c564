"""Reading CSV and Parquet files and folders."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dp_gate.sources import delimited
from dp_gate.sources.delimited import Batch, Lines
from dp_gate.sources.headers import SourceError, folded, match_columns
from dp_gate.sources.listing import File, list_files, shown, unreadable

_BATCH_ROWS = 1 << 18
_TEXT_NAME = re.compile(r"\.(?:csv|tsv|psv|txt)(?:\.|$)", re.IGNORECASE)
_PARQUET_NAME = re.compile(r"\.(?:parquet|parq|pq)$", re.IGNORECASE)
_COMPRESSED: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_APPLE_DOUBLE = b"\x00\x05\x16\x07"  # macOS keeps a file's attributes in ._NAME


def scan_files(
    location: str, columns: Sequence[str], base: Path, encoding: str | None
) -> Iterator[pa.Table]:
    done: set[str] = set()
    # The second listing finds the files that records were moved into during the first pass.
    for _ in range(2):
        for file in list_files(location, base):
            if file.path not in done:
                done.add(file.path)
                yield from (table for table, _ in _batches(file, columns, encoding) if len(table))


def read_table(path: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """The named columns of a file or folder, or all its columns as text.

    CSV values are text, and blank ones are "". The index holds each row's line in its file, or its
    row number, from 1, in a Parquet file.
    """
    wanted = None if columns is None else list(dict.fromkeys(columns))
    batches = [batch for file in list_files(path, Path()) for batch in _batches(file, wanted, None)]
    return _frame(batches, wanted or [])


def read_ids(path: str, id_columns: Sequence[str]) -> pd.DataFrame:
    """Ids, one a line, or the id columns of a table. Without a header they are in policy order."""
    batches = [
        batch
        for file in list_files(path, Path())
        for batch in _batches(file, id_columns, None, header_optional=True)
    ]
    return _frame(batches, id_columns)


def _frame(batches: list[Batch], columns: Sequence[str]) -> pd.DataFrame:
    batches = [batch for batch in batches if len(batch[0])] or batches[:1]
    if not batches:
        return pd.DataFrame({name: pd.Series([], dtype=object) for name in columns})
    tables = [table for table, _ in batches]
    if all(table.schema.equals(tables[0].schema) for table in tables):
        frame = pa.concat_tables(tables).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    else:
        # A common type could round an id, so each value keeps its own.
        frame = pd.concat([pd.DataFrame(table.to_pydict(), dtype=object) for table in tables])
    lines = pd.Index(np.concatenate([numbers for _, numbers in batches]), name="line")
    return pd.DataFrame(frame).set_axis(lines)


@contextmanager
def _opened(file: File) -> Iterator[IO[bytes]]:
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(file.open())
            if not stream.seekable():
                stream = stack.enter_context(io.BytesIO(stream.read()))  # a pipe
            start = _start(stream)
            for magic, decompress in _COMPRESSED.items():
                if start.startswith(magic):
                    stream = stack.enter_context(decompress(stream))
            yield stream
    except SourceError:
        raise
    except UnicodeError:
        raise SourceError(
            f"{shown(file.path)} is not in the encoding that it was read in. Save it as UTF-8, or "
            "set the source's `encoding`."
        ) from None
    except Exception as error:
        raise unreadable(file.path, error) from None


def _start(stream: IO[bytes]) -> bytes:
    start = stream.read(8)
    stream.seek(0)
    return start


def _is_excel_lock(name: str, stream: IO[bytes]) -> bool:
    """While a file is open, Excel keeps the user's name beside it, in 165 bytes."""
    return name.startswith("~$") and stream.seek(0, io.SEEK_END) + stream.seek(0) == 165


def _batches(
    file: File, wanted: Sequence[str] | None, encoding: str | None, *, header_optional: bool = False
) -> Iterator[Batch]:
    where, name = shown(file.path), Path(file.path).name
    with _opened(file) as stream:
        start = _start(stream)
        if _PARQUET_NAME.search(name) or (start[:4] == b"PAR1" and not _TEXT_NAME.search(name)):
            batches = (
                iter(()) if start.startswith(_APPLE_DOUBLE) else _parquet(stream, file, wanted)
            )
        elif not start or start.startswith(_APPLE_DOUBLE) or _is_excel_lock(name, stream):
            return
        elif start.startswith(_WORKBOOK):
            raise SourceError(f"{where} is a workbook or a zip archive. Save it as CSV or Parquet.")
        elif file.named or _TEXT_NAME.search(name):
            lines = Lines(stream, where, encoding)  # held until the stream is closed
            batches = _text(lines, file, wanted, header_optional)
        else:
            raise SourceError(
                f"{where} is neither CSV nor Parquet, and could hold records. Move it away, or "
                "choose the data with a pattern such as events/**/*.parquet."
            )
        for table, numbers in batches:
            yield (table if wanted is None else _with_partitions(table, file, wanted)), numbers


def _stored(file: File, wanted: Sequence[str], available: Sequence[str]) -> list[str]:
    """The wanted columns to take from the file itself: those it has, and those its path lacks."""
    in_path_only = set(map(folded, file.partitions)) - set(map(folded, available))
    return [name for name in wanted if folded(name) not in in_path_only]


def _with_partitions(table: pa.Table, file: File, wanted: Sequence[str]) -> pa.Table:
    values = {folded(key): value for key, value in file.partitions.items()}
    arrays = [
        table[name]
        if name in table.column_names
        else pa.repeat(pa.scalar(values[folded(name)], pa.string()), len(table))
        for name in wanted
    ]
    return pa.table(arrays, names=list(wanted))


def _parquet(stream: IO[bytes], file: File, wanted: Sequence[str] | None) -> Iterator[Batch]:
    # INT96 timestamps, which Spark writes, would wrap around outside 1677 to 2262 as nanoseconds.
    parquet = pq.ParquetFile(
        stream, coerce_int96_timestamp_unit="us", pre_buffer=False, buffer_size=1 << 20
    )
    if not parquet.metadata.num_rows:
        return
    available = parquet.schema_arrow.names
    names = (available if wanted is None else _stored(file, wanted, available)) or available[:1]
    found = match_columns(available, names, shown(file.path))
    row = 1
    for batch in parquet.iter_batches(_BATCH_ROWS, columns=list(dict.fromkeys(found))):
        arrays = [batch.column(name) for name in found]
        if wanted is None:
            arrays = [array.cast(pa.string()).fill_null("") for array in arrays]
        yield pa.table(arrays, names=names), np.arange(row, row + len(batch), dtype=np.int64)
        row += len(batch)


def _text(
    lines: Lines, file: File, wanted: Sequence[str] | None, header_optional: bool
) -> Iterator[Batch]:
    if delimited.is_blank(lines):
        return iter(())
    if wanted is None:
        header = delimited.likely_header(lines)
        return delimited.batches(lines, header, None) if header else iter(())
    required = _stored(file, wanted, []) or wanted
    header = delimited.header_naming(lines, required)
    if header is None:
        if not header_optional:
            raise delimited.no_header(lines, required)
        return delimited.batches(lines, delimited.implied_header(lines, wanted), wanted)
    delimited.refuse_rows_above(lines, header)
    return delimited.batches(lines, header, _stored(file, wanted, header.names))
