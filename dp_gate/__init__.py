"""Gate scheduled retrains on their composed privacy spend.

Names are imported when they are first used, so that importing the package costs nothing.
"""

from typing import TYPE_CHECKING

from dp_gate.lazy import exports

if TYPE_CHECKING:
    from dp_gate.accounting.mechanisms import DpSgd, Gaussian, Thresholded
    from dp_gate.artifacts import Receipt, StoredModel, load_model
    from dp_gate.days import Window
    from dp_gate.errors import (
        DpGateError,
        GrantError,
        InputError,
        LedgerError,
        UngatedError,
        UnsoundError,
    )
    from dp_gate.gate import Gate
    from dp_gate.gate.apply import Approval
    from dp_gate.gate.grant import Grant
    from dp_gate.gate.request import Decision, RefusedError

__all__ = [
    "Approval",
    "Decision",
    "DpGateError",
    "DpSgd",
    "Gate",
    "Gaussian",
    "Grant",
    "GrantError",
    "InputError",
    "LedgerError",
    "Receipt",
    "RefusedError",
    "StoredModel",
    "Thresholded",
    "UngatedError",
    "UnsoundError",
    "Window",
    "load_model",
]

_HOMES = {
    "accounting.mechanisms": ("DpSgd", "Gaussian", "Thresholded"),
    "artifacts": ("Receipt", "StoredModel", "load_model"),
    "days": ("Window",),
    "errors": (
        "DpGateError",
        "GrantError",
        "InputError",
        "LedgerError",
        "UngatedError",
        "UnsoundError",
    ),
    "gate": ("Gate",),
    "gate.apply": ("Approval",),
    "gate.grant": ("Grant",),
    "gate.request": ("Decision", "RefusedError"),
}
__getattr__ = exports(__name__, _HOMES)
