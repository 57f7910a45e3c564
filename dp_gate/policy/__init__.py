"""The settings in ``dp-gate.toml``, and what follows from them alone."""

from dp_gate.policy.datasets import Dataset
from dp_gate.policy.load import load_policy
from dp_gate.policy.models import Model
from dp_gate.policy.policy import Policy

__all__ = ["Dataset", "Model", "Policy", "load_policy"]
