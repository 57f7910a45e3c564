"""Create a ledger, and mend one that fails its checks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from pathlib import Path

import sqlalchemy as sa

from dp_gate import days
from dp_gate.days import Window
from dp_gate.errors import InputError, LedgerDamagedError, LedgerExistsError
from dp_gate.gate.apply import Approval, difference
from dp_gate.gate.quote import payers
from dp_gate.ledger import Ledger, Transaction, chain, fold, guards, integrity, schema, transfer
from dp_gate.ledger.entries import Binding, Exhaustion, Gap, Init, Note
from dp_gate.ledger.heads import Head
from dp_gate.ledger.keys import ensure_key, key_path, require_key
from dp_gate.ledger.transaction import require_own_key
from dp_gate.policy import schedule


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """What a recovery did, or would do once it is approved."""

    done: bool
    kept: int
    """The last entry that is whole."""
    lost_up_to: int | None = None
    """None where every entry up to the head is accounted for."""
    exhausted_through: date | None = None
    set_aside: Path | None = None
    """The file with the damaged ledger as it was found."""


class _UnapprovedError(Exception):
    """Rolls a recovery back, with what it would have done."""


def create(ledger: Ledger) -> None:
    exists = LedgerExistsError(f"there is a ledger at {ledger.database.name} already")
    if ledger.database.exists():
        raise exists
    if earlier := ledger.heads.read() + ledger.witnessed():
        raise LedgerDamagedError(
            f"{earlier[0].kept_in} shows that this project has had a ledger, and a new one would "
            "forget what it spent. Restore it from a backup, or run `dp-gate recover`."
        )
    if ledger.policy.ledger.key is not None:
        require_key(ledger.policy)
    with ledger.database.creating() as connection:
        if ledger.database.holds_ledger(connection):
            raise exists
        key = ensure_key(ledger.policy)
        with ledger.rewrite(connection, key) as transaction:
            transaction.append(Init(ledger_id=key.ledger_id))
            transaction.append(difference(transaction.state, ledger.policy, None))
    ledger.heads.advance(transaction.head)


def recover(
    ledger: Ledger, *, heads: Sequence[Head], through: date | None, approval: Approval | None
) -> Recovery:
    """Rebuild the derived tables; and where entries are lost, write off what they could have spent.

    Only the rebuild is done without an ``approval``.
    """
    anchors = [*ledger.heads.read(), *heads]
    known = anchors + ledger.witnessed()
    exists = ledger.database.exists()
    if not exists and not known and not key_path(ledger.policy).exists():
        raise InputError("there is no sign of an earlier ledger to recover; run `dp-gate init`")
    if not exists and approval is None:
        last = _last_day(known, None, through)
        lost = max((head.seq for head in known), default=0)
        return Recovery(done=False, kept=0, lost_up_to=lost, exhausted_through=last)
    key = require_key(ledger.policy) if exists else ensure_key(ledger.policy)
    try:
        with ledger.database.creating() as connection:
            written = _last_written(connection) if exists else 0
            with ledger.rewrite(connection, key) as transaction:
                outcome = _mend(ledger, transaction, written, known, anchors, through, approval)
                guards.install(connection)
    except _UnapprovedError as unapproved:
        plan: Recovery = unapproved.args[0]
        return plan
    ledger.heads.advance(transaction.head)
    ledger.heads.mark(suspect=False)
    return outcome


def _mend(
    ledger: Ledger,
    transaction: Transaction,
    written: int,
    known: list[Head],
    anchors: list[Head],
    through: date | None,
    approval: Approval | None,
) -> Recovery:
    bindings = _keep_whole_entries(transaction)
    kept = transaction.seq
    lost = [head for head in known if not integrity.reaches(transaction, head)]
    # Receipts alone are no anchor: a killed run leaves none.
    gap = bool(lost) or written > kept or not anchors or not kept
    outcome = Recovery(done=False, kept=kept)
    if gap:
        end = max([written, kept, *(head.seq for head in known)])
        last = _last_day(known, transaction.state.latest_day(), through)
        outcome = replace(outcome, lost_up_to=end, exhausted_through=last)
    if approval is None and (gap or not ledger.heads.read()):
        raise _UnapprovedError(outcome)
    outcome = replace(outcome, done=True, set_aside=_set_aside(ledger, transaction, bindings))
    if approval is None:
        return outcome
    if outcome.lost_up_to is None or outcome.exhausted_through is None:
        data = {"reason": approval.reason, "approver": approval.approver}
        transaction.append(Note(topic="recovery", data=data | {"heads": list(map(str, anchors))}))
        return outcome
    if not kept:
        transaction.append(Init(ledger_id=transaction.key.ledger_id))
    entry = Gap(
        kept=transaction.seq,
        heads=sorted(set(map(str, lost))),
        reason=approval.reason,
        approver=approval.approver,
    )
    transaction.append(entry, seq=max(outcome.lost_up_to, transaction.seq) + 1)
    transaction.connection.execute(sa.delete(schema.leases))
    _exhaust(ledger, transaction, outcome.exhausted_through, approval)
    return outcome


def _last_written(connection: sa.Connection) -> int:
    """The last position that the database itself has a trace of."""
    columns = (schema.entries.c.seq, schema.head.c.seq)
    found = [connection.scalar(sa.select(sa.func.max(column))) for column in columns]
    return max((n for n in found if isinstance(n, int) and n < 2**30), default=0)


def _keep_whole_entries(transaction: Transaction) -> set[int]:
    """Fold the entries up to the first that is damaged. Returns those that have blocks."""
    connection, bindings = transaction.connection, set()
    init = None
    with suppress(LedgerDamagedError, StopIteration):
        init = chain.parse(next(chain.follow(chain.read(connection), None, whole=True))).body
    if isinstance(init, Init):  # under the wrong key, every entry would look damaged
        require_own_key(init.ledger_id, transaction.key)
    with suppress(LedgerDamagedError):
        for link in chain.follow(chain.read(connection), transaction.key, whole=True):
            entry = chain.parse(link)
            integrity.check_blocks(connection, entry)
            fold.apply(transaction.books, entry)
            transaction.seq, transaction.hash = link.seq, link.hash
            if isinstance(entry.body, Binding):
                bindings.add(link.seq)
    return bindings


def _set_aside(ledger: Ledger, transaction: Transaction, bindings: set[int]) -> Path | None:
    """Take out the rows that are not part of the whole chain, once they are copied to a file."""
    connection, entries, blocks = transaction.connection, schema.entries, schema.blocks
    damaged = (entries.c.seq > transaction.seq) | (entries.c.seq < 1)
    orphans = set(connection.scalars(sa.select(blocks.c.seq).distinct())) - bindings
    if not orphans and not connection.scalar(sa.select(sa.func.count()).where(damaged)):
        return None
    path = ledger.policy.folder / f"damaged-ledger-{datetime.now(UTC):%Y%m%dT%H%M%S%f}.jsonl"
    transfer.dump(connection, path, transaction.key.ledger_id)
    guards.remove(connection)
    connection.execute(sa.delete(entries).where(damaged))
    for seq in orphans:
        connection.execute(sa.delete(blocks).where(blocks.c.seq == seq))
    return path


def _last_day(heads: list[Head], latest: date | None, through: date | None) -> date:
    seen = max([day for day in (latest, *(head.day for head in heads)) if day], default=date.min)
    if through is not None and through < seen:
        raise InputError(f"--through must be {seen} or later: the ledger had come that far")
    return through or max(seen, days.today())


def _exhaust(ledger: Ledger, transaction: Transaction, through: date, approval: Approval) -> None:
    # The file goes in force first: a dataset or a larger budget may have come during the gap.
    policy, before = ledger.policy, transaction.state.in_force()
    observed = {state.id for state in before.values() if state.policy.mode == "observe"}
    old_terms = {state.id: schedule.new_terms(state.policy, {}) for state in before.values()}
    change = difference(transaction.state, policy, approval)
    if change.changes:
        transaction.append(change)
    for name, state in transaction.state.in_force().items():
        dataset = policy.datasets[name]
        live = days.without(Window(dataset.first_day, through), state.retired)
        fresh = schedule.new_terms(dataset, policy.models_of(name))
        old = old_terms.get(state.id, fresh)
        transaction.append(
            Exhaustion(
                dataset=state.id,
                cohorts=payers(dataset, live),
                through=through,
                terms=old if old.epsilon > fresh.epsilon else fresh,
                unbounded=dataset.mode == "observe" or state.id in observed,
            )
        )
