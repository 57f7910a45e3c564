"""Move a whole ledger between databases, through a file of JSON lines."""

import base64
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dp_gate.errors import InputError, LedgerDamagedError, LedgerError, LedgerExistsError
from dp_gate.files import writing_atomically
from dp_gate.ledger import chain, integrity, schema
from dp_gate.ledger.heads import Head
from dp_gate.ledger.keys import require_key
from dp_gate.ledger.ledger import Ledger
from dp_gate.ledger.transaction import require_own_key

_MOVED = (schema.entries, schema.blocks, schema.leases, schema.outbox, schema.deliveries)
_TABLES = {table.name: table for table in _MOVED}


def export(ledger: Ledger, path: Path) -> Head:
    """Write a checked ledger to a new file that only its owner can read."""
    with ledger.read() as snapshot:
        integrity.check_all(snapshot)
        dump(snapshot.connection, path, snapshot.state.ledger_id)
        return snapshot.head


def dump(connection: sa.Connection, path: Path, ledger_id: str) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is left as it is; name a new file")
    digest = hashlib.sha256()
    try:
        with writing_atomically(path, private=True) as file:
            for record in _records(connection, ledger_id):
                line = json.dumps(record, default=_to_text).encode() + b"\n"
                digest.update(line)
                file.write(line)
            file.write(json.dumps({"sha256": digest.hexdigest()}).encode() + b"\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def restore(ledger: Ledger, path: Path) -> Head:
    """Fill a database that holds no ledger. The derived tables are rebuilt, not copied."""
    key = require_key(ledger.policy)
    require_own_key(_check_file(path), key)
    with ledger.database.creating() as connection:
        if ledger.database.holds_ledger(connection):
            raise LedgerExistsError(
                f"{ledger.database.name} holds a ledger, which is never overwritten. Point "
                "ledger.url at an empty database."
            )
        with ledger.rewrite(connection, key) as transaction, path.open("rb") as file:
            for record in map(json.loads, file):
                table, row = _TABLES.get(record.get("table")), record.get("row")
                if table is schema.entries:
                    transaction.adopt(chain.Link(**row))
                elif table is schema.blocks:
                    connection.execute(sa.insert(table), row | {"data": _to_bytes(row["data"])})
                elif table is not None:
                    connection.execute(sa.insert(table), row)
            integrity.check_all(transaction)
    return transaction.head


def _records(connection: sa.Connection, ledger_id: str) -> Iterator[dict[str, Any]]:
    yield {"dp_gate_export": schema.FORMAT, "ledger_id": ledger_id}
    for table in _MOVED:
        query = sa.select(table).order_by(*table.primary_key)
        page = 8 if table is schema.blocks else 2000
        for row in connection.execute(query.execution_options(yield_per=page)):
            yield {"table": table.name, "row": row._asdict()}


def _check_file(path: Path) -> str:
    """The id of the ledger in an export that is whole."""
    digest, last = hashlib.sha256(), b""
    try:
        with path.open("rb") as file:
            header = json.loads(last := file.readline(1000))
            version, ledger_id = header["dp_gate_export"], header["ledger_id"]
            for line in file:
                digest.update(last)
                last = line
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not a file that `dp-gate export` wrote") from None
    if version != schema.FORMAT:
        raise LedgerError(f"{path} has format {version}; install a newer dp-gate to restore it")
    if digest.hexdigest().encode() not in last:
        raise LedgerDamagedError(f"{path} was cut short or changed, so nothing was restored")
    return str(ledger_id)


def _to_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _to_bytes(text: str) -> bytes:
    return base64.b64decode(text)
