"""Keep records, or whole units, out of every later training set. Nothing is refunded."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from dp_gate.errors import InputError
from dp_gate.ledger import Ledger, Snapshot, blocks
from dp_gate.ledger.entries import Erasure
from dp_gate.ledger.keys import Key
from dp_gate.ledger.state import DatasetState
from dp_gate.records.membership import Ids
from dp_gate.records.pseudonyms import pseudonyms
from dp_gate.retention.sighting import holds
from dp_gate.sources import match_columns

Of = Literal["records", "units"]
IdList: TypeAlias = pd.DataFrame | Collection[object]


@dataclass(frozen=True, kw_only=True)
class Erased:
    erased: int
    already_erased: int
    never_seen: int | None
    """Of the records, how many no release or scan has seen. A typing slip shows up here."""


def id_columns(dataset: DatasetState, of: Of) -> list[str]:
    policy = dataset.policy
    if of == "records":
        return policy.id_columns
    if of != "units":
        raise InputError(f'of must be "records" or "units", not {of!r}')
    if policy.unit is None:
        raise InputError(f"{dataset.name} has no unit but the record; give record ids")
    return policy.unit.columns


def pseudonyms_of(dataset: DatasetState, key: Key, ids: IdList, of: Of) -> Ids:
    wanted = id_columns(dataset, of)
    if not isinstance(ids, pd.DataFrame):
        if (
            len(wanted) > 1
            or isinstance(ids, str | bytes | dict)
            or not isinstance(ids, Collection)
        ):
            also = "a list, or " * (len(wanted) == 1)
            raise InputError(f"ids must be {also}a DataFrame with {', '.join(wanted)}")
        # As objects, since a common type could round an id.
        ids = pd.DataFrame({wanted[0]: pd.Series(list(ids), dtype=object)})
    columns = match_columns(list(ids.columns), wanted)
    found = pseudonyms({c: ids[c] for c in columns}, key.for_pseudonyms(dataset.id, of))
    if found.missing.any():
        raise InputError(f"id {int(found.missing.argmax()) + 1} of the list is blank")
    if not len(found.values):
        raise InputError("the list holds no ids")
    return found.values


def erase(ledger: Ledger, name: str, ids: IdList, *, of: Of, reason: str | None) -> Erased:
    """It goes by the policy in force, so an edit that waits for `apply` never delays it."""
    register = blocks.ERASED_RECORDS if of == "records" else blocks.ERASED_UNITS
    with ledger.write() as transaction:
        dataset = transaction.state.dataset(name)
        asked = np.unique(pseudonyms_of(dataset, transaction.key, ids, of))
        new = asked[~holds(transaction, dataset, register, asked)]
        if len(new):
            erasure = Erasure(dataset=dataset.id, of=of, count=len(new), reason=reason)
            transaction.bind(dataset, register, [(transaction.append(erasure).seq, new)])
        return Erased(
            erased=len(new),
            already_erased=len(asked) - len(new),
            never_seen=_never_seen(transaction, dataset, asked) if of == "records" else None,
        )


def _never_seen(ledger: Snapshot, dataset: DatasetState, ids: Ids) -> int:
    return int((~holds(ledger, dataset, blocks.COHORTS, ids)).sum())
