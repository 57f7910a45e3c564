"""Run by Alembic, on the connection that :func:`upgrade` gives it."""

from alembic import context

from dp_gate.ledger.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
