"""Mechanisms, their composition, and the budget decision. Nothing here does I/O."""
