"""Which pages each channel is still owed, and which sender is taking each of them there.

A sender claims a page in one transaction, sends it in none, and marks it in another. If it dies in
between, the claim runs out and the page goes again: at least once, and usually exactly once.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from dp_gate.alerts.pages import Phase
from dp_gate.ledger.outbox import Alert, Outbox
from dp_gate.ledger.schema import deliveries, outbox

CLAIM_SECONDS = 300.0
_NEWS_SECONDS = 7 * 86_400.0

_OWED = deliveries.c.delivered_at.is_(None)

Routing = Callable[[Alert], Collection[str]]


@dataclass(frozen=True)
class Claim:
    alert: Alert
    channel: str
    phase: Phase


class Deliveries:
    """Use it inside a transaction that is alone in writing."""

    def __init__(self, connection: sa.Connection, now: float) -> None:
        self._connection = connection
        self._now = now
        self.outbox = Outbox(connection, now)

    def route(self, channels_of: Routing) -> None:
        """Owe each page to its channels, and each recovery to those that are owed its page."""
        for alert, channel, phase in self._unrouted(channels_of):
            new = {"alert": alert, "channel": channel, "phase": phase}
            self._connection.execute(sa.insert(deliveries).values(attempts=0, next_try=0, **new))

    def repeat(self, *, sent_before: float) -> None:
        """Owe the open incidents' pages again."""
        row, still = deliveries.c, sa.select(outbox.c.id).where(outbox.c.resolved_at.is_(None))
        sent = sa.update(deliveries).where(row.alert.in_(still), row.delivered_at < sent_before)
        self._connection.execute(sent.values(delivered_at=None, next_try=0))

    def claim(self, channel: str, *, instead_of: Claim | None = None) -> Claim | None:
        """The oldest page that nobody is sending. Those of one incident keep their order.

        ``instead_of`` one that failed, the least tried, so that no page can hold up the others.
        """
        row = deliveries.c
        query = sa.select(deliveries, outbox.c.incident).join(outbox, outbox.c.id == row.alert)
        query = query.where(row.channel == channel, _OWED).order_by(row.alert, row.phase)
        first: dict[str, Any] = {}
        for own in self._connection.execute(query):
            first.setdefault(own.incident, own)
        free = [own for own in first.values() if own.next_try <= self._now]
        if instead_of is not None:
            free = [own for own in free if own.alert != instead_of.alert.id]
            free.sort(key=lambda own: own.attempts)
        if not free:
            return None
        (alert,) = self.outbox.alerts(outbox.c.id == free[0].alert)
        claim = Claim(alert, channel, free[0].phase)
        self._set(claim, attempts=free[0].attempts + 1, next_try=self._now + CLAIM_SECONDS)
        return claim

    def settle(self, claim: Claim, *, delivered: bool) -> None:
        if delivered:
            self._set(claim, delivered_at=self._now)
        else:
            self._set(claim, next_try=0)

    def owed(self, channels_of: Routing) -> Counter[str]:
        """The undelivered pages by channel, those that no sender has seen too. It only reads."""
        routed = self._connection.scalars(sa.select(deliveries.c.channel).where(_OWED))
        return Counter([*routed, *(channel for _, channel, _ in self._unrouted(channels_of))])

    def _unrouted(self, channels_of: Routing) -> set[tuple[int, str, str]]:
        """A channel that is added later gets the open incidents, and none of the history."""
        row = deliveries.c
        known = set(
            map(tuple, self._connection.execute(sa.select(row.alert, row.channel, row.phase)))
        )
        routed = {alert for alert, _, _ in known}
        recent = outbox.c.resolved_at.is_(None) | (outbox.c.resolved_at > self._now - _NEWS_SECONDS)
        wanted = known | {
            (alert.id, channel, "opened")
            for alert in self.outbox.alerts(recent)
            if alert.resolved_at is None or alert.id not in routed
            for channel in channels_of(alert)
        }
        ended = sa.select(outbox.c.id).where(outbox.c.resolved_at.is_not(None))
        over = set(self._connection.scalars(ended))
        wanted |= {(alert, channel, "resolved") for alert, channel, _ in wanted if alert in over}
        return wanted - known

    def _set(self, claim: Claim, **values: float) -> None:
        row = deliveries.c
        own = (row.alert == claim.alert.id, row.channel == claim.channel, row.phase == claim.phase)
        self._connection.execute(sa.update(deliveries).where(*own).values(values))
