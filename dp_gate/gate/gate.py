"""The gate, for plain Python. The orchestrators' plugins and the command line go through it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from dp_gate.accounting.mechanisms import Mechanism
from dp_gate.artifacts import ModelStore, Receipt
from dp_gate.days import logical_day
from dp_gate.errors import InputError, LedgerUnreachableError
from dp_gate.files import Place
from dp_gate.gate import arguments, published
from dp_gate.gate.request import Decision
from dp_gate.ledger import Ledger
from dp_gate.ledger.entries import Scan
from dp_gate.ledger.heads import Head
from dp_gate.ledger.status import DatasetStatus, status
from dp_gate.policy import Policy, load_policy

if TYPE_CHECKING:
    import pandas as pd

    from dp_gate.gate.apply import Approval
    from dp_gate.gate.grant import Grant
    from dp_gate.gate.recovery import Recovery
    from dp_gate.gate.reserve import Rows
    from dp_gate.gate.trace import Trace
    from dp_gate.retention.erase import Erased, IdList
    from dp_gate.retention.reset import Expiry

# Methods import what they need when they are called, so that `status` never loads pandas.


class Gate:
    """One policy with its ledger. It holds no connection, and is cheap to open.

    ``heads`` are positions of the ledger that the caller kept, with where it kept them. The
    gate refuses to spend from a ledger that has not come as far as each.
    """

    def __init__(self, policy: Policy, *, heads: Mapping[str, str] | None = None) -> None:
        self.policy = policy
        self.store = ModelStore(policy.locate(policy.artifacts.path))
        kept = [Head.parse(head, where) for head, where in (heads or {}).items()]
        self.ledger = Ledger(policy, [lambda: kept, self._receipt_heads])

    @classmethod
    def open(
        cls, policy: str | PathLike[str] | None = None, *, heads: Mapping[str, str] | None = None
    ) -> Self:
        """Read a policy file; by default ``dp-gate.toml`` in the working directory."""
        return cls(load_policy(policy), heads=heads)

    def init(self) -> None:
        """Create the ledger and its key. Nothing else ever creates a ledger."""
        from dp_gate.gate.recovery import create

        create(self.ledger)

    def reserve(
        self,
        model: str,
        *,
        day: date | str,
        rows: "Rows",
        segment: str | None = None,
        mechanisms: Mapping[str, Mechanism] | None = None,
        attempt: str | None = None,
        context: Mapping[str, object] | None = None,
    ) -> "Grant":
        """Charge one release and return the right to run it, or raise :class:`RefusedError`.

        ``rows`` is a DataFrame, or a loader that is given the window; the gate cuts the window
        from it. ``mechanisms`` charges those in place of the model's retrain. A call that
        repeats an ``attempt`` gets the first call's answer, and its grant cannot start again.
        ``context`` is kept with the entry; a ``run_url`` in it goes into alerts.
        """
        from dp_gate.gate.reserve import decide_and_charge, make_grant

        if rows is None:
            raise InputError("reserve() needs rows; for a trainer that runs elsewhere, use spend()")
        request = arguments.request(self.policy, model, day, "handed_out", segment, mechanisms)
        charged = decide_and_charge(
            self.ledger,
            request,
            rows,
            attempt=arguments.attempt(attempt),
            context=arguments.context(context),
        )
        return make_grant(self.ledger, self.store, request, charged)

    def spend(
        self,
        model: str,
        *,
        day: date | str,
        rows: "Rows | None" = None,
        segment: str | None = None,
        context: Mapping[str, object] | None = None,
    ) -> Decision:
        """Charge a release that runs elsewhere, or raise :class:`RefusedError`.

        ``rows`` is its whole training set. Without it, every live cohort is charged.
        """
        from dp_gate.gate.reserve import decide_and_charge

        request = arguments.request(
            self.policy, model, day, "unseen" if rows is None else "listed", segment
        )
        return decide_and_charge(
            self.ledger, request, rows, attempt=None, context=arguments.context(context)
        ).decision

    def check(
        self,
        model: str,
        *,
        day: date | str,
        rows: "Rows | None" = None,
        segment: str | None = None,
        gated: bool = False,
    ) -> Decision:
        """What :meth:`spend`, or with ``gated`` :meth:`reserve`, would answer. Writes nothing."""
        from dp_gate.gate.reserve import check

        request = arguments.request(
            self.policy,
            model,
            day,
            "handed_out" if gated else "unseen" if rows is None else "listed",
            segment,
        )
        return check(self.ledger, request, rows)

    def scan(self, dataset: str, source: str, *, day: date | str) -> Scan:
        """Record which cohorts one source holds. If it cannot be read, ``problem`` says why."""
        from dp_gate.retention.scan import scan

        return scan(self.ledger, dataset, source, logical_day(day))

    def reset(
        self, dataset: str, *, day: date | str, context: Mapping[str, object] | None = None
    ) -> "Expiry":
        """Retire the due cohorts whose expiry the recorded scans confirm."""
        from dp_gate.retention.reset import reset

        return reset(
            self.ledger, dataset, logical_day(day), arguments.context(context).get("run_url")
        )

    def expire(
        self, dataset: str, *, day: date | str, context: Mapping[str, object] | None = None
    ) -> "Expiry":
        """Scan every source, then reset."""
        for source in self.policy.dataset(dataset).sources:
            self.scan(dataset, source, day=day)
        return self.reset(dataset, day=day, context=context)

    def erase(
        self,
        dataset: str,
        ids: "IdList",
        *,
        of: Literal["records", "units"] = "records",
        reason: str | None = None,
    ) -> "Erased":
        """Keep records or units out of every later training set.

        ``ids`` is a DataFrame with their id columns, or for a single column a list of its values.
        """
        from dp_gate.retention.erase import erase

        return erase(self.ledger, dataset, ids, of=of, reason=reason)

    def trace(
        self, dataset: str, ids: "IdList", *, of: Literal["records", "units"] = "records"
    ) -> list["Trace"]:
        """For each id: its spend, the sources that hold it, and the models that may carry it."""
        from dp_gate.gate.trace import trace

        return trace(self.ledger, dataset, ids, of)

    def find_rows(
        self,
        dataset: str,
        *,
        day: date | str,
        out: str | PathLike[str],
        rows: str | PathLike[str] | None = None,
        model: str | None = None,
        segment: str | None = None,
    ) -> Counter[tuple[str, str]]:
        """Write the rows that hold up a reset or a retrain to a file for its owner alone.

        With ``model``, they are those of the file ``rows`` for which :meth:`spend` refuses it.
        """
        from dp_gate.gate.left_out import write_left_out
        from dp_gate.retention.offenders import write_offenders

        file = None if rows is None else fspath(rows)
        if model is None:
            return write_offenders(self.ledger, dataset, logical_day(day), Path(out), file)
        if file is None:
            raise InputError(f"name the training set of {model} with --rows")
        request = arguments.request(self.policy, model, day, "listed", segment)
        return write_left_out(self.ledger, request, dataset, file, Path(out))

    def status(self, *, tight: bool = False) -> dict[str, DatasetStatus]:
        """The live spend by dataset. ``tight`` computes and caches a tight ε that takes long."""
        return status(self.ledger, thorough=tight)

    def history(self, dataset: str) -> "pd.DataFrame":
        """One row for each release, refusal and reset of a dataset, oldest first."""
        from dp_gate.ledger.frame import history

        with self.ledger.read() as snapshot:
            return history(snapshot, dataset)

    def head(self) -> str:
        """The ledger's position, for keeping somewhere else. See ``heads``."""
        with self.ledger.read() as snapshot:
            return str(snapshot.head)

    def verify(self) -> str:
        """Check every entry, block and derived table, and return the head."""
        return str(self.ledger.verify())

    def verify_model(self, file: str | PathLike[str]) -> Receipt:
        """Raise :class:`UngatedError` unless the ledger vouches for deploying this file."""
        return published.vouch(self.ledger, Place(fspath(file)))

    def derive(
        self, original: str | PathLike[str], copy: str | PathLike[str], *, how: str
    ) -> Receipt:
        """Give a free receipt to a copy of a model that was made without private rows."""
        return published.derive(self.ledger, Place(fspath(original)), Place(fspath(copy)), how)

    def withdraw(self, releases: Iterable[int], *, reason: str) -> list[int]:
        """Mark models as out of service, and return those that were not already."""
        return published.withdraw(self.ledger, releases, reason)

    def apply(
        self,
        *,
        override: str | None = None,
        approval: "Approval | None" = None,
        dry_run: bool = False,
    ) -> list[str]:
        """Put the policy file in force, and return how it differed.

        ``override`` names a dataset whose charged cohorts get its new, larger budget too.
        """
        from dp_gate.gate.apply import apply

        return apply(self.ledger, override=override, approval=approval, dry_run=dry_run)

    def recover(
        self,
        *,
        heads: Sequence[str] = (),
        through: date | str | None = None,
        approval: "Approval | None" = None,
        export: Path | None = None,
    ) -> "Recovery":
        """Mend a ledger that fails its checks. Without ``approval``, nothing is written off."""
        from dp_gate.gate.recovery import recover

        given = [Head.parse(head, "--head") for head in heads]
        last = None if through is None else logical_day(through)
        return recover(self.ledger, heads=given, through=last, approval=approval, export=export)

    def _receipt_heads(self) -> Iterable[Head]:
        try:
            receipts = list(self.store.newest_receipts())
        except OSError as error:
            raise LedgerUnreachableError(
                f"cannot read the receipts in {self.store.root}: {error.strerror or error}"
            ) from None
        return [Head.parse(r.head, f"the receipt of release {r.release}") for r in receipts]
