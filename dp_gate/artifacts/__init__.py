"""Published models and their receipts. Nothing here needs the ledger or torch."""

from dp_gate.artifacts.receipt import Receipt
from dp_gate.artifacts.store import ModelStore, StoredModel, load_model

__all__ = ["ModelStore", "Receipt", "StoredModel", "load_model"]
