"""Checks that the ledger is what was written: quick ones for each spend, and a whole one."""

from collections import deque
from collections.abc import Iterable

import sqlalchemy as sa

from dp_gate.errors import LedgerDamagedError
from dp_gate.ledger import blocks, chain, schema
from dp_gate.ledger.entries import Binding, Body, Entry
from dp_gate.ledger.heads import Head
from dp_gate.ledger.state import Books
from dp_gate.ledger.transaction import Snapshot

_SLICE = 1000


def reaches(ledger: Snapshot, head: Head) -> bool:
    """Whether the ledger holds the entry that ``head`` names, or has recorded its loss."""
    state = ledger.state
    if str(head) in state.lost_heads:
        return True
    if head.ledger_id != state.ledger_id:
        return any(lost.startswith(head.ledger_id) for lost in state.lost_heads)
    if any(kept < head.seq < resumed for kept, resumed in state.gaps):
        return True
    query = sa.select(schema.entries.c.hash).where(schema.entries.c.seq == head.seq)
    return head.seq <= ledger.seq and str(ledger.connection.scalar(query)).startswith(head.hash)


def check_heads(ledger: Snapshot, heads: Iterable[Head]) -> None:
    for head in heads:
        if reaches(ledger, head):
            continue
        if head.ledger_id != ledger.state.ledger_id:
            finding = f"was replaced: {head.kept_in} knows of another ledger, {head.ledger_id}"
        else:
            finding = (
                f"was cut short or restored from an old backup: {head.kept_in} knows of an entry "
                f"{head.seq} that it does not have"
            )
        raise LedgerDamagedError(
            f"the ledger {finding}. Nothing is spent until it is mended: "
            f"`dp-gate recover --head {head}` shows the way back."
        )


def check_live(ledger: Snapshot) -> None:
    """Check every entry since the oldest live charge, and in rotation a slice of the older ones.

    The work does not grow with the ledger's age, and no live spend rests on an unchecked entry.
    """
    datasets = ledger.state.datasets.values()
    since = min((spend.since for d in datasets for _, _, spend in d.spends()), default=ledger.seq)
    seq = schema.entries.c.seq
    if since <= _SLICE:
        _walk(ledger, whole=True)
    else:
        _walk(ledger, seq >= since, whole=False)
        # The hash picks the slice: positions advance in strides that could skip some for good.
        start = int(ledger.hash[:8], 16) % -(-since // _SLICE) * _SLICE
        _walk(ledger, seq >= start, seq <= start + _SLICE + 1, whole=start == 0)
    stored = ledger.connection.scalar(sa.select(sa.func.count()).select_from(schema.blocks))
    if stored != sum(register.blocks for d in datasets for register in d.registers.values()):
        raise chain.damaged("pseudonyms are missing or were added")


def check_all(ledger: Snapshot) -> None:
    """Check every entry and block, and that the derived tables are what the entries give."""
    rebuilt = Books()
    for entry, rebuilt in ledger.replay():  # noqa: B007
        check_blocks(ledger.connection, entry)
    check_live(ledger)
    if rebuilt.live != ledger.state or any(
        rebuilt.retired(key) != ledger.books.retired(key) for key in ledger.state.datasets
    ):
        raise chain.damaged("its derived tables do not match its entries")


def check_blocks(connection: sa.Connection, entry: Entry[Body]) -> None:
    if not isinstance(body := entry.body, Binding):
        return
    rows = blocks.index(connection, schema.blocks.c.seq == entry.seq)
    found = [(row.dataset, row.register, blocks.info_of(row)) for row in rows]
    if found != [(body.dataset, body.register_name, info) for info in body.blocks]:
        raise chain.damaged(f"the pseudonyms of entry {entry.seq} are missing or were changed")
    for row in rows:
        blocks.fetch(connection, row)


def _walk(ledger: Snapshot, *where: sa.ColumnElement[bool], whole: bool) -> None:
    deque(chain.follow(chain.read(ledger.connection, *where), ledger.key, whole=whole), maxlen=0)
