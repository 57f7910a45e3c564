"""The only memory of what was spent: hash-chained entries, and the state derived from them."""

from dp_gate.ledger.ledger import Ledger
from dp_gate.ledger.transaction import Snapshot, Transaction

__all__ = ["Ledger", "Snapshot", "Transaction"]
