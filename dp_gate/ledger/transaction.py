"""A consistent view of the ledger, and the right to add to it."""

import getpass
import hashlib
import json
import os
import socket
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime
from itertools import islice
from typing import Any, TypeVar

import sqlalchemy as sa

from dp_gate.errors import LedgerDamagedError
from dp_gate.ledger import blocks, chain, fold, schema
from dp_gate.ledger.entries import Binding, Body, End, Entry, Init, kinds_of
from dp_gate.ledger.heads import Head
from dp_gate.ledger.keys import Key
from dp_gate.ledger.outbox import Outbox
from dp_gate.ledger.state import Books, DatasetState, State

B = TypeVar("B", bound=Body)


class Snapshot:
    """The ledger at one position. Every entry is checked as it is read."""

    def __init__(
        self,
        connection: sa.Connection,
        key: Key | None,
        now: float,
        books: Books,
        position: tuple[int, str],
    ) -> None:
        self.connection = connection
        self.key = key
        self.now = now
        self.books = books
        self.seq, self.hash = position
        self.outbox = Outbox(connection, now)

    @property
    def state(self) -> State:
        return self.books.live

    @property
    def head(self) -> Head:
        return Head(
            ledger_id=self.state.ledger_id,
            seq=self.seq,
            day=self.state.latest_day(),
            hash=self.hash[:32],
        )

    def entries(
        self, body: type[B], *, since: int = 0, until: int | None = None, release: int | None = None
    ) -> Iterator[Entry[B]]:
        """The entries of one kind, in order, from position ``since`` to ``until``."""
        table = schema.entries.c
        where = [table.seq >= since, table.seq <= (self.seq if until is None else until)]
        where.append(table.kind.in_(kinds_of(body)))
        if release is not None:
            where.append(table.release == release)
        return self._checked(*where)

    def entry(self, seq: int) -> Entry[Body] | None:
        return (
            next(self._checked(schema.entries.c.seq == seq), None) if 0 < seq <= self.seq else None
        )

    def log(self) -> Iterator[Entry[Body]]:
        """Every entry, with the chain between them checked."""
        return map(chain.parse, chain.follow(chain.read(self.connection), self.key, whole=True))

    def with_token(self, token: str) -> Entry[Body] | None:
        """The entry of an earlier call that carried ``token``."""
        return next(self._checked(schema.entries.c.token == token), None)

    def replay(self, until: int | None = None) -> Iterator[tuple[Entry[Body], Books]]:
        """Each entry with the state just after it. The state is one object, changed in place."""
        books = Books()
        links = chain.read(self.connection, schema.entries.c.seq <= (until or self.seq))
        for link in chain.follow(links, self.key, whole=True):
            entry = chain.parse(link)
            fold.apply(books, entry)
            yield entry, books

    def register(self, dataset: DatasetState, name: str) -> blocks.StoredRegister:
        return blocks.StoredRegister(self.connection, dataset, name)

    def running(self) -> list[int]:
        """The open releases whose lease has not run out."""
        query = sa.select(schema.leases.c.release).where(schema.leases.c.until > self.now)
        return sorted(set(self.connection.scalars(query)) & self.state.open.keys())

    def _checked(self, *where: sa.ColumnElement[bool]) -> Iterator[Entry[Any]]:
        for link in chain.read(self.connection, *where):
            chain.check(link, self.key)
            yield chain.parse(link)


class Transaction(Snapshot):
    """Everything that is appended here commits together, or not at all."""

    key: Key
    changed = False

    def append(self, body: B, *, token: str | None = None, seq: int | None = None) -> Entry[B]:
        at = datetime.fromtimestamp(self.now, UTC)
        entry = Entry(seq=seq or self.seq + 1, at=at, actor=_actor(), body=body)
        self.adopt(chain.forge(entry, token, self.hash, self.key))
        if isinstance(body, End):
            self.connection.execute(
                sa.delete(schema.leases).where(schema.leases.c.release == body.release)
            )
        return entry

    def adopt(self, link: chain.Link) -> None:
        """Store a finished row. The state follows the stored text, as a rebuild will."""
        self.connection.execute(sa.insert(schema.entries), link._asdict())
        fold.apply(self.books, chain.parse(link))
        self.seq, self.hash, self.changed = link.seq, link.hash, True

    def bind(
        self,
        dataset: DatasetState,
        register: str,
        groups: list[blocks.Group],
        latest_day: date | None = None,
    ) -> None:
        """Give pseudonyms that ``register`` does not hold yet their labels."""
        stored = []
        for part, (info, data) in enumerate(blocks.pack(groups)):
            row = {"seq": self.seq + 1, "part": part, "dataset": dataset.id, "register": register}
            self.connection.execute(
                sa.insert(schema.blocks), row | info.model_dump() | {"data": data}
            )
            stored.append(info)
        if stored:
            self.append(
                Binding(
                    dataset=dataset.id, register_name=register, blocks=stored, latest_day=latest_day
                )
            )

    def end_lapsed(self) -> None:
        """End the releases whose lease ran out, so that no late worker can take one up again."""
        for release in sorted(self.state.open.keys() - set(self.running())):
            self.append(End(release=release, outcome="lapsed"))

    def seal(self, stored: Mapping[str, str]) -> None:
        """Write the derived tables. ``stored`` is what they held when the transaction began."""
        documents = self.books.documents()
        for name, text in documents.items():
            if stored.get(name) != text:
                self.connection.execute(sa.delete(schema.state).where(schema.state.c.name == name))
                self.connection.execute(sa.insert(schema.state).values(name=name, body=text))
        digest = _digest(self.seq, self.hash, documents)
        row = {"seq": self.seq, "hash": self.hash, "digest": digest, "mac": self.key.seal(digest)}
        if not self.connection.execute(sa.update(schema.head).values(row)).rowcount:
            self.connection.execute(sa.insert(schema.head).values(id=1, **row))


def load(
    connection: sa.Connection, key: Key | None
) -> tuple[Books, tuple[int, str], dict[str, str]]:
    """The derived tables, once they are known to be as the last writer sealed them."""
    head, documents = sealed(connection, key)
    try:
        books = Books(**documents)
    except (TypeError, ValueError):
        raise chain.damaged("its derived tables cannot be read") from None
    table = schema.entries
    last = connection.execute(sa.select(table).order_by(table.c.seq.desc()).limit(1)).first()
    if last is None or (last.seq, last.hash) != (head.seq, head.hash):
        raise chain.damaged(f"it ends at entry {last.seq if last else 0}, not at {head.seq}")
    chain.check(chain.Link._make(last), key)
    return books, (head.seq, head.hash), documents


def sealed(connection: sa.Connection, key: Key | None) -> tuple[sa.Row[Any], dict[str, str]]:
    """The head row and the state's documents, provided that their seal holds."""
    heads = connection.execute(sa.select(schema.head)).all()
    documents = {row.name: row.body for row in connection.execute(sa.select(schema.state))}
    if len(heads) == 1 and heads[0].digest == _digest(heads[0].seq, heads[0].hash, documents):
        if key is None or heads[0].mac == key.seal(heads[0].digest):
            return heads[0], documents
        require_key_of(connection, key)
    raise chain.damaged("its derived tables were changed")


def require_key_of(connection: sa.Connection, key: Key) -> None:
    """Tell a wrong key from damage: under it, every entry would look changed."""
    links = list(islice(chain.read(connection, page_rows=2), 2))
    if links and chain.is_whole(links[0], None) and not any(chain.is_whole(k, key) for k in links):
        first = chain.parse(links[0]).body
        if isinstance(first, Init):
            require_own_key(first.ledger_id, key)


def require_own_key(ledger_id: str, key: Key, holder: str = "the database") -> None:
    if ledger_id != key.ledger_id:
        raise LedgerDamagedError(
            f"the key belongs to ledger {key.ledger_id}, but {holder} holds ledger {ledger_id}. "
            f"Either the key is the wrong one or {holder} was replaced; put the matching one "
            "back. If that is lost, point ledger.url at an empty database and run "
            "`dp-gate recover`."
        )


def _digest(seq: int, last_hash: str, documents: Mapping[str, str]) -> str:
    parts = {str(n): hashlib.sha256(str(t).encode()).hexdigest() for n, t in documents.items()}
    text = json.dumps([seq, last_hash, parts], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def _actor() -> str:
    if named := os.environ.get("DP_GATE_ACTOR"):
        return named
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container may run under an id that has no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"
