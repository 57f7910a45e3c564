"""Scanning a table, a view or a query."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote, unquote

import pyarrow as pa
import sqlalchemy as sa

from dp_gate.policy.fields import resolve
from dp_gate.policy.sources import SqlSource
from dp_gate.sources.headers import SourceError, match_columns
from dp_gate.sources.values import to_arrow

_BATCH_ROWS = 65_536


def scan_sql(source: SqlSource, columns: Sequence[str], base: Path) -> Iterator[pa.Table]:
    url = _url(resolve(source.url), base)
    what = f"table {source.table!r}" if source.table else "the query"
    where = f"{what} in {_shown(url)}"
    reading_rows = False
    try:
        with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
            rows = _relation(source, connection)
            nothing = sa.select(sa.text("*")).select_from(rows).where(sa.text("1 = 0"))
            with connection.execute(nothing) as header:
                found = match_columns(header.keys(), columns, where)
            reading_rows = True
            select = sa.select(*(_column(name, connection) for name in found)).select_from(rows)
            result = connection.execution_options(yield_per=_BATCH_ROWS).execute(select)
            for batch in result.partitions(_BATCH_ROWS):
                arrays = [
                    to_arrow(values, f"column {name!r} of {where}")
                    for name, values in zip(columns, zip(*batch, strict=True), strict=True)
                ]
                yield pa.table(arrays, names=list(columns))
    except SourceError:
        raise
    except (ImportError, sa.exc.NoSuchModuleError):
        raise SourceError(
            f"{where} cannot be read: the driver for {url.drivername} is not installed. "
            "For PostgreSQL, install dp-gate's 'postgres' extra."
        ) from None
    except Exception as error:
        cause = getattr(error, "orig", None) or error
        # Once rows are read, a database's message may quote one.
        reason = type(cause).__name__ if reading_rows else _without_secrets(str(cause), url)
        raise SourceError(
            f"{where} cannot be read: {reason}. Check it with the database's own client."
        ) from None


def _url(text: str, base: Path) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    # An unescaped "@" leaves the end of the password in the host, which errors would print.
    if url is None or (url.host and "@" in f"{url.host}{url.database}"):
        raise SourceError(
            "the source's url is not a database URL. Write it like sqlite:///events.db or "
            "postgresql://user:password@host/database, with %40 for an @ in the password."
        )
    if url.drivername in ("postgres", "postgresql"):
        only_old = find_spec("psycopg2") and not find_spec("psycopg")  # as beside Airflow
        return url.set(drivername="postgresql+psycopg2" if only_old else "postgresql+psycopg")
    if url.get_backend_name() != "sqlite":
        return url
    name = url.database or ""
    if name.startswith("file:") and "uri" in url.query:
        name = unquote(name.removeprefix("file:"))
    path = (base / Path(name).expanduser()).absolute()
    if not path.is_file():
        raise SourceError(f"there is no SQLite database at {path}. Check the source's url.")
    read_only = url.update_query_dict({"mode": "ro", "uri": "true"})
    return read_only.set(database=f"file:{quote(path.as_posix())}")


def _shown(url: sa.URL) -> str:
    if url.get_backend_name() == "sqlite":
        return unquote((url.database or "").removeprefix("file:"))
    return f"{url.get_backend_name()}://{url.host or ''}/{url.database or ''}"


def _without_secrets(message: str, url: sa.URL) -> str:
    secrets = [value for values in url.normalized_query.values() for value in values]
    if url.get_backend_name() != "sqlite":
        for secret in filter(None, [url.password, *secrets]):
            message = message.replace(secret, "***")
    return message.strip().partition("\n")[0].rstrip(".")


def _column(name: str, connection: sa.Connection) -> sa.ColumnClause[object]:
    # Oracle and Snowflake report NAME as name, which only matches again when left unquoted.
    return sa.column(name if connection.dialect.requires_name_normalize else _quoted(name))


def _quoted(name: str) -> sa.quoted_name:
    return sa.quoted_name(name, quote=True)


def _relation(source: SqlSource, connection: sa.Connection) -> sa.FromClause:
    if source.table is None:
        # A colon is no parameter here, and the line break ends a closing comment.
        query = (source.query or "").strip().rstrip("; \n").replace(":", r"\:")
        return sa.text(f"{query}\n").columns().subquery("scanned")
    schema, _, name = source.table.rpartition(".")
    if schema and sa.inspect(connection).has_table(source.table):
        schema, name = "", source.table
    # SQLAlchemy quotes every name that is not a plain lower-case word.
    return sa.table(name, schema=schema or None)
