"""Format 1."""

import sqlalchemy as sa
from alembic import op

from dp_gate.ledger import guards

revision = "1"
down_revision = None

_NULLABLE = {"entries.release", "entries.token", "outbox.resolved_at", "deliveries.delivered_at"}


def _table(name: str, keys: int, /, **columns: type[sa.types.TypeEngine]) -> None:  # type: ignore[type-arg]
    """Create a table whose first ``keys`` columns are its primary key."""
    op.create_table(
        f"dp_gate_{name}",
        *(
            sa.Column(
                column,
                kind,
                primary_key=index < keys,
                autoincrement=False,
                nullable=f"{name}.{column}" in _NULLABLE,
            )
            for index, (column, kind) in enumerate(columns.items())
        ),
    )


def _index(table: str, column: str, *, unique: bool = False) -> None:
    op.create_index(f"ix_dp_gate_{table}_{column}", f"dp_gate_{table}", [column], unique=unique)


def upgrade() -> None:
    big, small, text, real = sa.BigInteger, sa.Integer, sa.Text, sa.Double
    _table(
        "entries", 1, seq=big, kind=text, at=text, actor=text, release=big, token=text,
        body=text, prev=text, hash=text, mac=text,
    )  # fmt: skip
    _index("entries", "kind")
    _index("entries", "release")
    _index("entries", "token", unique=True)
    _table(
        "blocks", 2, seq=big, part=small, dataset=text, register=text, records=small, low=small,
        high=small, sha256=text, data=sa.LargeBinary,
    )  # fmt: skip
    _table("head", 1, id=small, seq=big, hash=text, digest=text, mac=text)
    _table("state", 1, name=text, body=text)
    _table("leases", 1, release=big, until=real)
    _table("cache", 1, key=text, value=text, mac=text, at=real)
    _table(
        "outbox", 1, id=big, incident=text, kind=text, details=text, opened_at=real,
        resolved_at=real,
    )  # fmt: skip
    _index("outbox", "incident")
    _index("outbox", "resolved_at")
    _table(
        "deliveries", 3, alert=big, channel=text, phase=text, attempts=small, next_try=real,
        delivered_at=real,
    )  # fmt: skip
    guards.install(op.get_bind())
