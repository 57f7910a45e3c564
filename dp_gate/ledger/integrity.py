"""Checks that the ledger is what was written: quick ones for each spend, and a whole one."""

from collections import deque
from collections.abc import Iterable
from itertools import islice

import sqlalchemy as sa

from dp_gate.errors import LedgerDamagedError
from dp_gate.ledger import blocks, chain, fold, schema
from dp_gate.ledger.entries import Binding, Body, Entry
from dp_gate.ledger.heads import Head
from dp_gate.ledger.state import Books, Register
from dp_gate.ledger.transaction import Snapshot

_SLICE = 1000
_FEW_RECORDS = 2**18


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

    The work hardly grows with the ledger's age, and no live spend rests on an unchecked entry.
    """
    datasets = ledger.state.datasets.values()
    since = min((spend.since for d in datasets for _, _, spend in d.spends()), default=ledger.seq)
    # The hash picks the turn: positions advance in strides that could skip a slice for good.
    turn = int(ledger.hash[:12], 16)
    if since <= _SLICE:
        _walk(ledger, 0)
    else:
        _walk(ledger, since)
        _walk(ledger, turn % -(-since // _SLICE) * _SLICE, most=_SLICE + 1)
    lost = sum(resumed - kept - 1 for kept, resumed in ledger.state.gaps)
    if _count(ledger, schema.entries) != ledger.seq - lost:
        raise chain.damaged("entries are missing or were added")
    _check_some_blocks(ledger, turn)


def check_all(ledger: Snapshot) -> None:
    """Check every entry and block, and that the derived tables are what the entries give."""
    check_live(ledger)
    rebuilt = Books()
    for entry, rebuilt in ledger.replay():  # noqa: B007
        check_blocks(ledger.connection, entry)
    if rebuilt.live != ledger.state or any(
        rebuilt.retired(key) != ledger.books.retired(key) for key in ledger.state.datasets
    ):
        raise chain.damaged("its derived tables do not match its entries")


def check_blocks(connection: sa.Connection, entry: Entry[Body]) -> None:
    if not isinstance(body := entry.body, Binding):
        return
    rows = blocks.index(connection, schema.blocks.c.seq == entry.seq)
    found = [(row.dataset, row.register, row.part, blocks.info_of(row)) for row in rows]
    if found != [(body.dataset, body.register_name, *part) for part in enumerate(body.blocks)]:
        raise chain.damaged(f"the pseudonyms of entry {entry.seq} are missing or were changed")
    for row in rows:
        blocks.fetch(connection, row)


def _check_some_blocks(ledger: Snapshot, turn: int) -> None:
    """All of them while they are few, and then one in rotation. A look-up checks what it reads."""
    datasets, table = ledger.state.datasets.values(), schema.blocks
    registers = {(d.id, name): own for d in datasets for name, own in d.registers.items()}
    count = sum(register.blocks for register in registers.values())
    if _count(ledger, table) != count:
        raise chain.damaged("pseudonyms are missing or were added")
    in_order = table.c.seq, table.c.part
    if count > _SLICE or sum(register.records for register in registers.values()) > _FEW_RECORDS:
        picked = sa.select(*in_order).order_by(*in_order).offset(turn % count).limit(1)
        seq, part = ledger.connection.execute(picked).one()
        for row in blocks.index(ledger.connection, table.c.seq == seq, table.c.part == part):
            blocks.fetch(ledger.connection, row)
        return
    found: dict[tuple[str, str], Register] = {}
    rows = ledger.connection.execute(sa.select(table).order_by(*in_order)).all()
    for row in rows:
        blocks.checked(row, row.data)
        fold.extend(found.setdefault((row.dataset, row.register), Register()), blocks.info_of(row))
    bindings = sa.select(schema.entries.c.seq).where(schema.entries.c.kind == "binding")
    places = {(seq, 0) for seq in ledger.connection.scalars(bindings)}  # so few fill one part each
    if found != registers or places != {(row.seq, row.part) for row in rows}:
        raise chain.damaged("pseudonyms were changed")


def _count(ledger: Snapshot, table: sa.Table) -> int | None:
    return ledger.connection.scalar(sa.select(sa.func.count()).select_from(table))


def _walk(ledger: Snapshot, start: int, *, most: int | None = None) -> None:
    where = schema.entries.c.seq >= start
    links = islice(chain.read(ledger.connection, where, page_rows=most or 5000), most)
    deque(chain.follow(links, ledger.key, whole=start == 0), maxlen=0)
