"""The right to run one release once."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType, TracebackType
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
import numpy.typing as npt
import pandas as pd

from dp_gate.accounting.mechanisms import Mechanism
from dp_gate.errors import GrantError
from dp_gate.gate.request import Decision
from dp_gate.policy.models import TRAINING

if TYPE_CHECKING:
    from dp_gate.artifacts import Receipt, StoredModel

__all__ = ["TRAINING", "Grant", "Keeper", "Origin", "Run"]


@dataclass(frozen=True, kw_only=True)
class Run:
    """One mechanism of a started grant, with the private rows that it may read."""

    mechanism: Mechanism
    rows: pd.DataFrame = field(repr=False)
    units: npt.NDArray[np.int64] | None = field(repr=False)
    """Each row's privacy unit, numbered from 0 without gaps. None where the record is the unit."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a retrain's first weights come from."""

    parent: int | None = None
    """The release that it continues."""
    public: str | None = None
    """The author's description of weights that no private row has touched."""


class Keeper(Protocol):
    """The ledger's side of a grant. Each call is durable when it returns."""

    def start(self, origin: Origin, private: bool) -> None: ...
    def amend(self, origin: Origin, private: bool) -> None: ...
    def check_lease(self) -> None: ...
    def void(self, reason: str) -> None: ...
    def close(self, failed: bool, results: Mapping[str, Any]) -> None: ...
    def publish(self, weights: bytes, results: Mapping[str, Any]) -> "Receipt": ...
    def previous(self) -> "StoredModel | None": ...
    def check_parent(self, parent: "StoredModel") -> None: ...


class Grant:
    """A release that is charged and may now run. Use it as a context manager::

    with gate.reserve("ranker", day=day, rows=rows) as grant:
        model = training.fit(grant, Ranker(), features=encode, loss=per_row_loss)
        grant.publish(model)
    """

    def __init__(
        self,
        *,
        keeper: Keeper,
        decision: Decision,
        head: str,
        mechanisms: Mapping[str, Mechanism],
        max_grad_norm: float,
        expected_units: float,
        max_rows_per_unit: int,
        rows: pd.DataFrame | None,
        units: npt.NDArray[np.int64] | None,
    ) -> None:
        assert decision.release is not None
        self.decision = decision
        self.release = decision.release
        self.model = decision.model
        self.day = decision.day
        self.segment = decision.segment
        self.head = head
        """The ledger's position just after the charge."""
        self.mechanisms: Mapping[str, Mechanism] = MappingProxyType(dict(mechanisms))
        self.max_grad_norm = max_grad_norm
        self.expected_units = expected_units
        """The policy's estimate of the units in the window. Times q, it divides the gradient."""
        self.max_rows_per_unit = max_rows_per_unit
        """The gate has already cut each unit's rows to this many."""
        self.receipt: Receipt | None = None
        self._keeper = keeper
        self._rows = rows
        self._units = units
        self._lock = threading.Lock()
        self._taken: set[str] = set()
        self._closed = False
        self._origin = Origin()
        self._private = True
        self._results: dict[str, Any] = {}
        self._export: Callable[[Any], bytes] | None = None

    @property
    def started(self) -> bool:
        return bool(self._taken)

    @property
    def columns(self) -> pd.DataFrame:
        """The columns and types of the rows, with no row in them. Looking starts nothing."""
        return self._seen_rows().iloc[:0].copy()

    def mechanism(self, name: str) -> Mechanism:
        """A mechanism that is charged and has not run yet."""
        if name not in self.mechanisms:
            raise GrantError(
                f"release {self.release} is not charged for {name!r}, only for "
                f"{', '.join(self.mechanisms)}. List it under models.{self.model}.statistics in "
                "the policy, or reserve a release for it."
            )
        if name in self._taken:
            raise GrantError(
                f"{name!r} of release {self.release} has run already. A grant runs each of its "
                "mechanisms once; reserve another release to run it again."
            )
        return self.mechanisms[name]

    def start(self, name: str, *, origin: Origin | None = None, private: bool = True) -> Run:
        """Hand out the rows for one mechanism, once. From here on the grant cannot be voided.

        ``private=False`` records that the noise is predictable, which only tests may want.
        """
        with self._lock:
            self._require_open()
            run = Run(mechanism=self.mechanism(name), rows=self._seen_rows(), units=self._units)
            marks = (origin or self._origin, private and self._private)
            if not self._taken:
                self._keeper.start(*marks)
            elif marks != (self._origin, self._private):
                self._keeper.amend(*marks)
            else:
                self._keeper.check_lease()
            self._origin, self._private = marks
            self._taken.add(name)
            return run

    def check_lease(self) -> None:
        """Raise if the lease is known to be lost. It does no I/O, so a loop may call it often."""
        self._require_open()
        self._keeper.check_lease()

    def previous(self) -> "StoredModel | None":
        """The model to warm-start from, or None where there is none or a cold start is due."""
        return self._keeper.previous()

    def check_parent(self, parent: "StoredModel") -> None:
        """Raise unless the ledger lets this release continue from ``parent``."""
        self._keeper.check_parent(parent)

    def record(self, name: str, result: Mapping[str, Any]) -> None:
        """Keep a mechanism's noisy result, as JSON, for the receipt and the report."""
        if name not in self._taken:
            raise GrantError(f"{name!r} of release {self.release} has not run")
        self._results[name] = dict(result)

    def trained(self, export: Callable[[Any], bytes]) -> None:
        """Called by the trainer. ``export`` turns the trained model, and no other, into a file."""
        if TRAINING not in self._taken:
            raise GrantError(f"release {self.release} has not started training")
        self._export = export

    def publish(self, model: object) -> "Receipt":
        """Write the trained model and its receipt, and finish the release."""
        if self.receipt is not None:
            return self.receipt
        self._require_open()
        if self._export is None:
            raise GrantError(
                f"{self.model} was not trained under release {self.release}, so it is not "
                "published. Train it with training.fit(grant, ...) or "
                "training.make_private(grant, ...)."
            )
        self.receipt = self._keeper.publish(self._export(model), self._results)
        self._closed = True
        return self.receipt

    def void(self, reason: str) -> None:
        """Take back the charge of a grant that never started."""
        with self._lock:
            self._keeper.void(reason)
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._closed:
            self._closed = True
            self._keeper.close(kind is not None, self._results)

    def __reduce__(self) -> Any:
        raise GrantError("a grant cannot be copied or sent to another process")

    def _require_open(self) -> None:
        if self._closed:
            raise GrantError(f"release {self.release} is over; reserve another")

    def _seen_rows(self) -> pd.DataFrame:
        if self._rows is None:
            raise GrantError(f"release {self.release} has no rows; reserve another")
        return self._rows
