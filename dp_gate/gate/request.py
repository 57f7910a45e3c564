"""What is asked of the gate, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal

from pydantic import Field

from dp_gate.accounting.budget import Reading
from dp_gate.accounting.mechanisms import Mechanism
from dp_gate.days import Window
from dp_gate.errors import DpGateError
from dp_gate.ledger.entries import Part


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    day: date
    rows: Literal["handed_out", "listed", "unseen"]
    """The gate hands out the rows, is shown those that a trainer uses, or sees none."""
    segment: str | None = None
    mechanisms: Mapping[str, Mechanism] | None = None
    """What runs, if not the model's retrain."""


class Shortfall(Part):
    """A cohort that cannot afford a release."""

    dataset: str
    limit: Literal["budget", "delta", "share"]
    spent: Reading
    would_reach: Reading


class Remedies(Part):
    """Changes, any one of which gets a release admitted. None where no such change exists."""

    noise_multiplier: float | None = None
    window_days: int | None = None
    day: date | None = None


class Decision(Part):
    """The gate's answer. The figures are the dataset's with the release in them, admitted or not.

    For a model on several datasets they are those of the one with the largest ε.
    """

    admitted: bool
    reason: str | None
    message: str
    model: str
    day: date
    segment: str | None = None
    release: int | None = None
    """Its number, once it is charged."""
    epsilon: float
    delta: float
    budget_used: float
    releases: int
    method: Literal["renyi_filter"] = "renyi_filter"
    datasets: dict[str, Reading]
    mechanisms: dict[str, dict[str, Any]] = Field(default_factory=dict)
    mode: Literal["enforce", "observe"] = "enforce"
    would_refuse: str | None = None
    """In observe mode, the reason for which enforcing would have refused."""
    shortfall: Shortfall | None = None
    remedies: Remedies | None = None
    trimmed: list[Window] = Field(default_factory=list)
    """Cohorts of the window that could not afford the release, and are left out of it."""
    violations: dict[str, int] = Field(default_factory=dict)
    """Exact counts of bad rows, for operators only."""
    left_out: dict[str, int] = Field(default_factory=dict)
    """The same for rows with nothing wrong, such as those outside the window."""
    no_rows: bool = False
    """The gate hands out the rows, and none is left to train on."""


class RefusedError(DpGateError):
    """The gate refused a release. The refusal is in the ledger, and trying again will not help."""

    exit_code = 3

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)  # one argument, so that it unpickles in another process
        self.decision = decision
        self.reason = decision.reason

    def __str__(self) -> str:
        return self.decision.message
