"""Tell on-call what the gate decided, and what it is about to."""

from dp_gate.alerts.sending import Delivery, Sent, send, send_for, send_test

__all__ = ["Delivery", "Sent", "send", "send_for", "send_test"]
