"""A second, local outbox, for the incidents in which the ledger's own is out of reach."""

import hashlib
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError
from sqlalchemy.pool import NullPool, StaticPool

from dp_gate.alerts.deliveries import Deliveries
from dp_gate.errors import PolicyError
from dp_gate.ledger import schema
from dp_gate.policy.alerts import Alerts
from dp_gate.policy.fields import resolve


class Outages:
    """Kept in ``alerts.outage_file``; failing that in the user's cache; failing that in memory."""

    def __init__(self, settings: Alerts, policy_file: Path) -> None:
        name = hashlib.sha256(os.fsencode(policy_file)).hexdigest()[:16]
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._files = [Path(cache, "dp-gate", f"outages-{name}.db")]
        with suppress(PolicyError):
            own = os.path.expanduser(resolve(settings.outage_file))
            self._files.insert(0, policy_file.parent / own)
        self._engine: sa.Engine | None = None
        self.durable = True

    def exist(self) -> bool:
        return any(os.path.exists(file) for file in self._files)

    @contextmanager
    def writing(self) -> Iterator[Deliveries]:
        self._engine = self._engine or self._open()
        with self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield Deliveries(connection, time.time())

    def _open(self) -> sa.Engine:
        for file in self._files:
            with suppress(OSError, DBAPIError):
                file.parent.mkdir(parents=True, exist_ok=True)
                return _prepared(str(file), NullPool)
        self.durable = False
        return _prepared(":memory:", StaticPool)


def _prepared(file: str, pool: type[sa.Pool]) -> sa.Engine:
    def connect() -> sqlite3.Connection:
        return sqlite3.connect(file, timeout=30, isolation_level=None)

    engine = sa.create_engine("sqlite://", creator=connect, poolclass=pool)
    with engine.begin() as connection:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        schema.metadata.create_all(connection, [schema.outbox, schema.deliveries])
        connection.exec_driver_sql(
            "PRAGMA user_version = 1"
        )  # A full or read-only disk fails here.
    return engine
