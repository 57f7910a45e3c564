"""The commands about published model files."""

from typing import Annotated

import typer

from dp_gate.cli.common import JsonFlag, PolicyOption, emit, open_gate, say


def verify(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Model files to check. An ungated one exits 3."),
    ] = None,
    policy: PolicyOption = None,
    json: JsonFlag = False,
) -> None:
    """Check the whole ledger, and model files against their receipts and the ledger."""
    gate = open_gate(policy)
    receipts = {file: gate.verify_model(file) for file in files or ()}
    head = gate.head() if files else gate.verify()
    if json:
        return emit({"ok": True, "head": head, "models": receipts})
    for file, receipt in receipts.items():
        what = "a copy of" if receipt.derived_from else "the model of"
        say(f"{file} is {what} release {receipt.release} ({receipt.model} for {receipt.day}).")
        if receipt.would_refuse:
            say(
                f"  It was made in observe mode; enforcing would refuse it: {receipt.would_refuse}."
            )
    return say(f"The ledger is whole. Its head is {head}")


def derive(
    original: Annotated[str, typer.Argument(metavar="ORIGINAL", help="A file with a receipt.")],
    copy: Annotated[str, typer.Argument(metavar="COPY", help="The file that was made from it.")],
    how: Annotated[str, typer.Option(help="How it was made. It must have used no private rows.")],
    policy: PolicyOption = None,
    json: JsonFlag = False,
) -> None:
    """Give a free receipt to a compressed, exported or distilled copy of a model."""
    receipt = open_gate(policy).derive(original, copy, how=how)
    if json:
        return emit({"receipt": receipt})
    return say(
        f"{copy} now has a receipt, as a copy of release {receipt.release}. It cost nothing."
    )


def withdraw(
    releases: Annotated[list[int], typer.Argument(metavar="RELEASE...", help="Release numbers.")],
    reason: Annotated[str, typer.Option(help="Why, for the ledger and the reports.")],
    policy: PolicyOption = None,
    json: JsonFlag = False,
) -> None:
    """Mark models as taken out of service. It changes exposure, and never spend."""
    marked = open_gate(policy).withdraw(releases, reason=reason)
    if json:
        return emit({"withdrawn": marked})
    for release in releases:
        say(f"Release {release} is {'now' if release in marked else 'already'} withdrawn.")
    return say("The spend stays. Take the files out of serving; `dp-gate verify` refuses them.")
