"""Decide on releases, charge them, and hand out grants."""

from dp_gate.gate.gate import Gate

__all__ = ["Gate"]
