"""List the rows of an outside trainer's training set that the gate would have left out."""

from collections import Counter
from pathlib import Path

from dp_gate.errors import InputError
from dp_gate.gate.cut import cut, needed_columns, offer
from dp_gate.gate.quote import quote
from dp_gate.gate.request import Request
from dp_gate.ledger import Ledger
from dp_gate.ledger.keys import require_key
from dp_gate.retention.listing import Listing
from dp_gate.retention.scan import applied
from dp_gate.sources import read_table


def write_left_out(
    ledger: Ledger, request: Request, name: str, file: str, out: Path
) -> Counter[tuple[str, str]]:
    policy, dataset = ledger.policy, ledger.policy.dataset(name)
    listing = Listing(out, dataset)
    frame = read_table(file, needed_columns(dataset, request.segment))
    with ledger.read() as snapshot:
        state = applied(snapshot, policy, name)
        bills = {bill.dataset: bill for bill in quote(snapshot.books, policy, request).bills}
        if name not in bills:
            raise InputError(f"{request.model} does not train on {name} for {request.day}")
        rows = offer(frame, dataset, require_key(policy), state.id, request.segment)
        made = cut(snapshot, dataset, bills[name], rows)
    shown = frame[[*dataset.id_columns, dataset.time_column]].astype(object)
    shown = shown.where(shown.notna(), None)
    listing.add(
        file, made.dropped, made.placement.cohorts, lambda at: shown.iloc[at].to_numpy().tolist()
    )
    return listing.write()
