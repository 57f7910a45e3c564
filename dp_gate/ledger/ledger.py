"""Open a ledger, and never hand out one that fails its checks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime

import sqlalchemy as sa

from dp_gate.errors import LedgerDamagedError, LedgerError, LedgerMissingError
from dp_gate.ledger import guards, integrity, migrations, schema
from dp_gate.ledger.database import Database
from dp_gate.ledger.heads import Head, HeadFolder
from dp_gate.ledger.keys import Key, find_key, key_path, require_key
from dp_gate.ledger.state import Books
from dp_gate.ledger.transaction import Snapshot, Transaction, load
from dp_gate.policy import Policy
from dp_gate.policy.fields import resolve

Witness = Callable[[], Iterable[Head]]
"""Gives heads that were kept somewhere else: in receipts, or in an orchestrator's metadata."""


class Ledger:
    def __init__(self, policy: Policy, witnesses: Iterable[Witness] = ()) -> None:
        self.policy = policy
        self.database = Database(resolve(policy.ledger.url), policy.folder)
        head = policy.ledger.head
        default = str(key_path(policy).with_suffix(".head"))
        self.heads = HeadFolder(policy.locate(head) if head else default)
        self._witnesses = list(witnesses)
        self.written: Head | None = None
        """Where the last write through this object left the ledger."""

    def witnessed(self) -> list[Head]:
        return [head for witness in self._witnesses for head in witness()]

    @contextmanager
    def read(self, *, strict: bool = False) -> Iterator[Snapshot]:
        """A view that changes nothing. It needs no key or head, but checks those that it finds.

        With ``strict`` it needs both, and makes every check that a spend makes.
        """
        # Heads first: one that is read later could be ahead of the view.
        kept = self.heads.read()
        heads = kept + self.witnessed()
        with self.database.reading() as connection:
            key = require_key(self.policy) if strict else find_key(self.policy)
            books, position, _ = load(connection, key)
            snapshot = Snapshot(connection, key, self.database.now(connection), books, position)
            integrity.check_heads(snapshot, heads)
            if strict:
                self._require_head(kept)
                self._audit(snapshot)
            yield snapshot

    @contextmanager
    def write(self, *, audit: bool = True) -> Iterator[Transaction]:
        """One transaction. When the block ends it is durable, and its head is kept outside.

        ``audit=False`` skips the checks of older entries, for writes that decide nothing.
        """
        witnessed = self.witnessed() if audit else []
        with self.database.writing() as connection:
            key = require_key(self.policy)
            books, position, stored = load(connection, key)
            now = self.database.now(connection)
            transaction = Transaction(connection, key, now, books, position)
            kept = self.heads.read()
            integrity.check_heads(transaction, kept + witnessed)
            self._require_head(kept)
            if audit:
                self._audit(transaction)
                # A head that cannot be written must fail before a charge, not after each one.
                self.heads.advance(transaction.head)
            furthest = _furthest_day(transaction)
            yield transaction
            if _furthest_day(transaction) > furthest:
                _require_present(transaction)
            if transaction.changed:
                transaction.seal(stored)
        self.written = transaction.head
        if transaction.changed:
            self.heads.advance(transaction.head)

    @contextmanager
    def rewrite(self, connection: sa.Connection, key: Key) -> Iterator[Transaction]:
        """Start from no state, for those who create, restore or mend a ledger."""
        if not self.database.holds_ledger(connection):
            migrations.upgrade(connection)
        connection.execute(sa.delete(schema.state))
        connection.execute(sa.delete(schema.head).where(schema.head.c.id != 1))
        transaction = Transaction(connection, key, self.database.now(connection), Books(), (0, ""))
        yield transaction
        transaction.seal({})

    def verify(self) -> Head:
        """Check everything, and return the head."""
        with self.read(strict=True) as snapshot, self._remembering_damage():
            integrity.check_all(snapshot)
            return snapshot.head

    def renew(self, release: int) -> bool:
        """Extend a lease, unless it has run out or its release is over."""
        leases = schema.leases
        with self.database.writing() as connection:
            now = self.database.now(connection)
            held = sa.update(leases).where(leases.c.release == release, leases.c.until > now)
            until = now + self.policy.ledger.lease_seconds
            return bool(connection.execute(held.values(until=until)).rowcount)

    def lease(self, transaction: Transaction, release: int) -> None:
        until = self.database.now(transaction.connection) + self.policy.ledger.lease_seconds
        transaction.connection.execute(schema.leases.insert().values(release=release, until=until))

    def _require_head(self, kept: list[Head]) -> None:
        if not kept:
            raise LedgerMissingError(
                f"the ledger's head is missing from {self.heads.place}, so a restored backup "
                "could not be told from the real ledger. Share that folder between hosts "
                "(ledger.head) or copy it with the key. If it is lost, run `dp-gate recover`."
            )

    def _audit(self, snapshot: Snapshot) -> None:
        with self._remembering_damage():
            if self.heads.suspect or not guards.in_place(snapshot.connection):
                integrity.check_all(snapshot)
                self.heads.mark(suspect=False)
            else:
                integrity.check_live(snapshot)

    @contextmanager
    def _remembering_damage(self) -> Iterator[None]:
        try:
            yield
        except LedgerDamagedError:
            self.heads.mark(suspect=True)
            raise


def _furthest_day(ledger: Snapshot) -> date:
    return max((d.seen_through() for d in ledger.state.datasets.values()), default=date.min)


def _require_present(transaction: Transaction) -> None:
    """Days are checked by each host's clock, and cohorts that a wrong one retired would stay so."""
    latest, today = _furthest_day(transaction), datetime.fromtimestamp(transaction.now, UTC)
    # A row may be dated tomorrow, on a host that has just passed midnight.
    if (latest - today.date()).days > 2:
        raise LedgerError(
            f"{latest} is in the future by the database's clock, which reads {today:%Y-%m-%d}, "
            "so nothing was recorded. Correct the clock of this host or of the database."
        )
