"""Deliver alerts, look at them, and write metrics."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dp_gate.cli.common import JsonFlag, PolicyOption, emit, open_gate, policy_path, say
from dp_gate.errors import InputError, LedgerError
from dp_gate.figures import jsonable

if TYPE_CHECKING:
    from dp_gate.alerts import Sent

UNDELIVERED = 5

alerts = typer.Typer(no_args_is_help=True, help="Send, test, list and close alerts.")


@alerts.command()
def send(policy: PolicyOption = None, json: JsonFlag = False) -> None:
    """Look for incidents and deliver every page that is owed. Exit 5 if one did not arrive."""
    from dp_gate.alerts import send_for

    sent = send_for(policy_path(policy))
    _finish(sent, str(sent), json)


@alerts.command("test")
def try_channels(
    channel: Annotated[str | None, typer.Argument(help="Default: every channel.")] = None,
    policy: PolicyOption = None,
    json: JsonFlag = False,
) -> None:
    """Send a test page and its recovery. Exit 5 if one did not arrive."""
    from dp_gate.alerts import send_test
    from dp_gate.policy import load_policy

    sent = send_test(load_policy(policy_path(policy)), channel)
    _finish(sent, "\n".join(map(str, sent.delivered + sent.failed)), json)


@alerts.command("list")
def list_(policy: PolicyOption = None, json: JsonFlag = False) -> None:
    """Show the page of each open incident. It sends nothing."""
    from dp_gate.alerts.pages import page

    gate = open_gate(policy)
    with gate.ledger.read() as snapshot:
        unresolved = snapshot.outbox.unresolved()
    pages = [(own, page(own, "opened", gate.policy.alerts, snapshot.state)) for own in unresolved]
    if json:
        listed = [
            {
                "number": a.id,
                "kind": a.kind,
                "severity": p.severity,
                "title": p.title,
                "body": p.body,
            }
            for a, p in pages
        ]
        return emit({"incidents": listed})
    return say("\n\n".join(f"{p.title}\n{p.body}" for _, p in pages) or "No incident is open.")


@alerts.command()
def close(
    number: Annotated[int, typer.Argument(help="The number on the page's last line.")],
    policy: PolicyOption = None,
    json: JsonFlag = False,
) -> None:
    """Close an incident by hand. It changes no decision, and opens again if its cause recurs."""
    from dp_gate.alerts.watch import WATCHED

    with open_gate(policy).ledger.write(audit=False) as transaction:
        found = [alert for alert in transaction.outbox.unresolved() if alert.id == number]
        if not found:
            raise InputError(
                f"incident {number} is not open; `dp-gate alerts list` shows which are"
            )
        if (kind := found[0].kind) in WATCHED:
            raise InputError(
                f"incident {number} ({kind}) ends by itself with its cause. If it were closed, "
                "the next round would find it and page again"
            )
        transaction.outbox.resolve(found[0].incident, "It was closed by hand.")
    return emit({"closed": number}) if json else say(f"Closed incident {number}.")


def metrics(
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replace this file. Default: print.")
    ] = None,
    policy: PolicyOption = None,
) -> None:
    """Write Prometheus gauges. If the ledger cannot be read, only dp_gate_ledger_up 0."""
    from dp_gate.alerts import metrics as gauges

    try:
        text = gauges.metrics(open_gate(policy))
    except LedgerError:
        _write(gauges.ledger_down(), out)
        raise
    _write(text, out)


def _write(text: bytes, out: Path | None) -> None:
    from dp_gate.files import write_atomically

    if out is None:
        sys.stdout.write(text.decode())
        return
    try:
        write_atomically(out, text)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}") from None


def _finish(sent: "Sent", text: str, json: bool) -> None:
    code = sent.exit_code or (UNDELIVERED if sent.failed else 0)
    if json:
        emit(jsonable(sent) | {"exit_code": code})
    else:
        say(text)
    raise typer.Exit(code)
