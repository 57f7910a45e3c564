"""Reading the places that hold records: files, SQL and Python functions."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from dp_gate.policy.fields import resolve
from dp_gate.policy.sources import FilesSource, Source, SqlSource
from dp_gate.sources.files import read_ids, read_table, scan_files
from dp_gate.sources.headers import SourceError, match_columns
from dp_gate.sources.python import scan_function

__all__ = ["SourceError", "match_columns", "read_ids", "read_table", "scan"]


def scan(source: Source, columns: Sequence[str], base: Path) -> Iterator[pa.Table]:
    """Stream the named columns of every row, or raise ``SourceError``: nothing is skipped.

    ``base`` is the policy's folder. A column's type may differ from one table to the next.
    """
    columns = list(dict.fromkeys(columns))
    if isinstance(source, FilesSource):
        return scan_files(resolve(source.path), columns, base, source.encoding)
    if isinstance(source, SqlSource):
        from dp_gate.sources.sql import scan_sql  # SQLAlchemy is slow to import

        return scan_sql(source, columns, base)
    return scan_function(source.function, columns, base)
