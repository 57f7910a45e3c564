"""Alerts, written in the transaction that caused them and delivered afterwards."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from dp_gate.figures import jsonable
from dp_gate.ledger.schema import outbox


@dataclass(frozen=True, kw_only=True)
class Alert:
    """One incident, from the moment it opens until it is resolved."""

    id: int
    incident: str
    kind: str
    details: dict[str, Any]
    opened_at: float
    resolved_at: float | None


class Outbox:
    def __init__(self, connection: sa.Connection, now: float) -> None:
        self._connection = connection
        self._now = now

    def alerts(self, *where: sa.ColumnElement[bool]) -> list[Alert]:
        rows = self._connection.execute(sa.select(outbox).where(*where).order_by(outbox.c.id))
        return [Alert(**row._asdict() | {"details": json.loads(row.details)}) for row in rows]

    def unresolved(self, prefix: str = "") -> list[Alert]:
        found = self.alerts(outbox.c.resolved_at.is_(None))
        return [alert for alert in found if alert.incident.startswith(prefix)]

    def open_details(self, incident: str) -> dict[str, Any]:
        """The details of ``incident``; empty unless it is open."""
        found = self.alerts(outbox.c.incident == incident, outbox.c.resolved_at.is_(None))
        return found[0].details if found else {}

    def fire(self, incident: str, kind: str, details: Mapping[str, Any]) -> None:
        """Open ``incident``. If it is open already, only bring its details up to date."""
        text = json.dumps(jsonable(details))
        if self._connection.execute(self._update(incident).values(details=text)).rowcount:
            return
        last = self._connection.execute(sa.select(sa.func.max(outbox.c.id))).scalar() or 0
        self._connection.execute(
            sa.insert(outbox).values(
                id=last + 1, incident=incident, kind=kind, details=text, opened_at=self._now
            )
        )

    def resolve(self, incident: str, without_recovery: str | None = None) -> None:
        """End ``incident``, if it is open. Say why where its cause has not simply gone."""
        if without_recovery and (details := self.open_details(incident)):
            text = json.dumps(details | {"closed": without_recovery})
            self._connection.execute(self._update(incident).values(details=text))
        self._connection.execute(self._update(incident).values(resolved_at=self._now))

    def keep_runs(
        self, alert: Alert, runs: Mapping[str, Any], without_recovery: str | None = None
    ) -> None:
        """Narrow an incident that several runs share to ``runs``. It ends with the last one."""
        if not runs:
            self.resolve(alert.incident, without_recovery)
        elif runs != alert.details["runs"]:
            self.fire(alert.incident, alert.kind, alert.details | {"runs": runs})

    def _update(self, incident: str) -> sa.Update:
        return outbox.update().where(outbox.c.incident == incident, outbox.c.resolved_at.is_(None))
