"""The command that measures attacks on a model's own training settings."""

from dp_gate.cli.common import JsonFlag, ModelArgument, PolicyOption, open_gate
from dp_gate.errors import InputError


def audit(model: ModelArgument, policy: PolicyOption = None, json: JsonFlag = False) -> None:
    """Measure attacks on a model's training, using public or synthetic rows."""
    open_gate(policy).policy.model(model)
    raise InputError("an audit needs a recipe and rows")
