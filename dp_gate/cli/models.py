"""The commands about published model files."""

from dp_gate.cli.common import JsonFlag, PolicyOption, emit, open_gate, say


def verify(policy: PolicyOption = None, json: JsonFlag = False) -> None:
    """Check every entry of the ledger, and that its derived tables follow from them."""
    head = open_gate(policy).verify()
    if json:
        return emit({"ok": True, "head": head})
    return say(f"The ledger is whole. Its head is {head}")
