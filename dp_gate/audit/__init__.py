"""Attacks on a model's own training, measured on public or synthetic rows.

Each name is imported when it is first used, since the check for proxies needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dp_gate.audit.cohort import audit_cohort
    from dp_gate.audit.evidence import epsilon_lower_bound
    from dp_gate.audit.membership import audit_membership
    from dp_gate.audit.proxies import find_proxies

__all__ = ["audit_cohort", "audit_membership", "epsilon_lower_bound", "find_proxies"]

_HOMES = dict(zip(__all__, ["cohort", "membership", "evidence", "proxies"], strict=True))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
