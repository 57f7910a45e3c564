"""Triggers that keep entries and blocks append-only. They stop slips; the chain shows the rest."""

from sqlalchemy import Connection

from dp_gate.ledger.schema import APPEND_ONLY

_MESSAGE = "the dp-gate ledger is append-only"


def install(connection: Connection) -> None:
    remove(connection)
    run = connection.exec_driver_sql
    if connection.dialect.name == "postgresql":
        run(
            "CREATE OR REPLACE FUNCTION dp_gate_refuse() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN RAISE EXCEPTION '{_MESSAGE}'; END $$"
        )
        for table in APPEND_ONLY:
            # Per statement, because row triggers miss TRUNCATE.
            run(
                f"CREATE TRIGGER {table.name}_guard BEFORE UPDATE OR DELETE OR TRUNCATE "
                f"ON {table.name} FOR EACH STATEMENT EXECUTE FUNCTION dp_gate_refuse()"
            )
        return
    for table in APPEND_ONLY:
        same = " AND ".join(f"{key.name} = NEW.{key.name}" for key in table.primary_key)
        # INSERT OR REPLACE deletes a row without firing the delete trigger.
        replacing = f"WHEN EXISTS (SELECT 1 FROM {table.name} WHERE {same})"
        for event, condition in (("update", ""), ("delete", ""), ("insert", replacing)):
            run(
                f"CREATE TRIGGER {table.name}_guard_{event} BEFORE {event} ON {table.name} "
                f"{condition} BEGIN SELECT RAISE(ABORT, '{_MESSAGE}'); END"
            )


def remove(connection: Connection) -> None:
    for table in APPEND_ONLY:
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(f"DROP TRIGGER IF EXISTS {table.name}_guard ON {table.name}")
            continue
        for event in ("update", "delete", "insert"):
            connection.exec_driver_sql(f"DROP TRIGGER IF EXISTS {table.name}_guard_{event}")


def in_place(connection: Connection) -> bool:
    if connection.dialect.name == "postgresql":
        tables = ", ".join(f"to_regclass('{table.name}')" for table in APPEND_ONLY)
        query = (
            f"SELECT count(*) FROM pg_trigger WHERE tgrelid IN ({tables}) "
            "AND tgname ~ '_guard$' AND tgenabled <> 'D'"
        )
        return bool(connection.exec_driver_sql(query).scalar() == len(APPEND_ONLY))
    query = "SELECT count(*) FROM sqlite_master WHERE type = 'trigger' AND name GLOB 'dp_gate_*'"
    return bool(connection.exec_driver_sql(query).scalar_one() >= 3 * len(APPEND_ONLY))
