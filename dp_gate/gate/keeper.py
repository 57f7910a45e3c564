"""The ledger's side of a grant."""

import functools
import hashlib
import logging
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dp_gate.artifacts import ModelStore, Receipt, StoredModel, load_model
from dp_gate.artifacts.store import write_receipt
from dp_gate.errors import GrantError, InputError, LedgerError, UnsoundError
from dp_gate.figures import jsonable
from dp_gate.gate import lineage
from dp_gate.gate.grant import Origin
from dp_gate.gate.lease import Lease
from dp_gate.gate.request import Decision
from dp_gate.ledger import Ledger, Transaction, integrity
from dp_gate.ledger.entries import End, Start
from dp_gate.ledger.state import OpenRelease

log = logging.getLogger("dp_gate")


class LedgerKeeper:
    def __init__(self, ledger: Ledger, store: ModelStore, release: Decision) -> None:
        assert release.release is not None
        self._ledger = ledger
        self._store = store
        self._number = release.release
        self._release = release
        self._model = ledger.policy.models[release.model]
        self._started = False
        # If the ledger and its head are both put back, the release's number can be used again.
        self._heads = [replace(h, kept_in="the running grant") for h in [ledger.written] if h]
        renew = functools.partial(ledger.renew, self._number)
        self._lease = Lease(renew, ledger.policy.ledger.lease_seconds)
        weakref.finalize(self, self._lease.stop)  # a grant that is dropped must lapse

    def start(self, origin: Origin, private: bool) -> None:
        with self._ledger.write(audit=False) as transaction:
            if self._held(transaction).start is not None:
                raise GrantError(
                    f"release {self._number} has started already, and a grant starts only once"
                )
            transaction.append(self._start(transaction, "start", origin, private))
        self._started = True

    def amend(self, origin: Origin, private: bool) -> None:
        with self._ledger.write(audit=False) as transaction:
            self._held(transaction)
            transaction.append(self._start(transaction, "amendment", origin, private))

    def check_lease(self) -> None:
        if self._lease.lost:
            raise self._lost()

    def void(self, reason: str) -> None:
        with self._ledger.write(audit=False) as transaction:
            ends = transaction.entries(End, release=self._number)
            if not any(entry.body.outcome == "void" for entry in ends):
                if self._held(transaction).start is not None:
                    raise GrantError(f"release {self._number} has started, so it stays charged")
                transaction.append(End(release=self._number, outcome="void", reason=reason))
        self._lease.stop()

    def close(self, failed: bool, results: Mapping[str, Any]) -> None:
        self._lease.stop()
        try:
            with self._ledger.write(audit=False) as transaction:
                release = transaction.state.open.get(self._number)
                # A repeated call holds the same release, but may not end another holder's run.
                if release is None or (release.start is not None and not self._started):
                    return
                integrity.check_heads(transaction, self._heads)
                if self._number in transaction.running():
                    transaction.append(self._end("failed" if failed else "finished", results))
                else:
                    transaction.append(self._end("lapsed", {}))
        except LedgerError as error:
            log.warning("Release %s stays charged, and will lapse: %s", self._number, error)

    def publish(self, weights: bytes, results: Mapping[str, Any]) -> Receipt:
        release, digest = self._release, hashlib.sha256(weights).hexdigest()
        where = release.model, release.segment, release.day, self._number
        try:
            # The entry commits first, and only then does the file get its name.
            with (
                self._store.staged(*where, weights) as file,
                self._ledger.write(audit=False) as transaction,
            ):
                # A call that failed after its commit may be repeated, with the same file.
                ends = transaction.entries(End, release=self._number)
                if not any(entry.body.sha256 == digest for entry in ends):
                    self._held(transaction)
                    transaction.append(self._end("published", results, digest))
                start = lineage.start_of(transaction, self._number)
            assert start is not None
            receipt = Receipt(
                release=self._number,
                model=release.model,
                datasets=list(release.datasets),
                day=release.day,
                segment=release.segment,
                head=str(transaction.head),
                sha256=digest,
                mechanisms=release.mechanisms,
                mode=release.mode,
                would_refuse=release.would_refuse,
                private=start.private,
                parent=start.parent,
                public_weights=start.public_weights,
                results=jsonable(results),
            )
            write_receipt(file, receipt)
        except OSError as error:
            raise InputError(
                f"cannot write the model to {self._store.root}: {error.strerror or error}. "
                f"Release {self._number} stays charged."
            ) from None
        self._lease.stop()
        return receipt

    def previous(self) -> StoredModel | None:
        release = self._release
        published = self._store.published(release.model, release.segment)
        earlier = [(number, file) for day, number, file in published if day <= release.day]
        if not earlier:
            return None
        with self._ledger.read() as snapshot:
            bar = lineage.bar(snapshot, earlier[-1][0], self._model, release.day)
        if bar is not None:
            log.info("%s starts cold: %s.", release.model, bar)
            return None
        file = earlier[-1][1]
        if not file.exists():  # a lifecycle rule may take the weights and leave the receipt
            log.warning("%s starts cold: %s has a receipt, but is gone.", release.model, file)
            return None
        parent = load_model(file.location)
        self.check_parent(parent)
        return parent

    def check_parent(self, parent: StoredModel) -> None:
        with self._ledger.read() as snapshot:
            bar = lineage.bar(snapshot, parent.receipt.release, self._model, self._release.day)
            if not lineage.is_published(snapshot, parent):
                bar = "the ledger knows of no release that published a file with its digest"
        if bar is not None:
            raise UnsoundError(f"cannot warm-start from {parent.path}: {bar}")

    def _held(self, transaction: Transaction) -> OpenRelease:
        integrity.check_heads(transaction, self._heads)
        if self._number not in transaction.running():
            raise self._lost()
        return transaction.state.open[self._number]

    def _lost(self) -> GrantError:
        return GrantError(
            f"release {self._number} has ended or lost its lease, so it cannot go on or publish. "
            "It stays charged; run the retrain again. If runs stall for long, raise "
            "ledger.lease_seconds."
        )

    def _start(self, ledger: Transaction, kind: Any, origin: Origin, private: bool) -> Start:
        root, root_day = self._number, self._release.day
        if origin.parent is not None:
            if bar := lineage.bar(ledger, origin.parent, self._model, self._release.day):
                raise UnsoundError(f"cannot warm-start from release {origin.parent}: {bar}")
            parent = lineage.start_of(ledger, origin.parent)
            assert parent is not None
            root, root_day, private = parent.root, parent.root_day, private and parent.private
        return Start(
            kind=kind,
            release=self._number,
            private=private,
            parent=origin.parent,
            public_weights=origin.public,
            root=root,
            root_day=root_day,
        )

    def _end(self, outcome: Any, results: Mapping[str, Any], sha256: str | None = None) -> End:
        return End(release=self._number, outcome=outcome, sha256=sha256, results=jsonable(results))
