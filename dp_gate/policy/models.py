"""A model: which rows it trains on, how often, and with how much noise."""

import math
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from dp_gate.accounting.mechanisms import MAX_STEPS, DpSgd, Gaussian, Mechanism, Thresholded
from dp_gate.days import Window, shift
from dp_gate.policy.fields import Days, Name, PositiveDays, Table

TRAINING = "training"
"""The name of a retrain's DP-SGD mechanism among those of its release."""

Noise = Annotated[float, Field(ge=1e-6, le=1e12)]


def _noise_or_auto(value: Any) -> Any:
    if value == "auto":
        return value
    if type(value) in (int, float) and math.isfinite(value) and 1e-6 <= value <= 1e12:
        return float(value)
    raise ValueError('must be a number above 0, or "auto"')


def _one_or_more_names(value: Any) -> Any:
    names = value if isinstance(value, list) else [value]
    if names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names):
        return value
    raise ValueError("must be the name of a dataset, or a list of different ones")


class Statistic(Table):
    """A noisy result, such as an evaluation, that is charged with every retrain."""

    noise_multiplier: Noise
    delta: Annotated[float, Field(gt=0, lt=1)] | None = None

    @property
    def mechanism(self) -> Mechanism:
        if self.delta is None:
            return Gaussian(noise_multiplier=self.noise_multiplier)
        return Thresholded(noise_multiplier=self.noise_multiplier, delta=self.delta)


class Exposure(Table):
    """Who gets what of the model."""

    output: Literal["weights", "scores", "risk_bands", "labels"]
    audience: Literal["inside", "outside"]


class Model(Table):
    dataset: Annotated[str | list[str], PlainValidator(_one_or_more_names)]
    combine: Literal["union", "join"] | None = None
    window_days: PositiveDays
    lag_days: Days = 0
    every_days: PositiveDays = 1
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS)]
    noise_multiplier: Annotated[float | Literal["auto"], PlainValidator(_noise_or_auto)]
    max_noise_multiplier: Noise | None = None
    max_grad_norm: Annotated[float, Field(gt=0)]
    rows: Literal["seen", "unseen"] = "seen"
    per_segment: bool = False
    expected_units: Annotated[float, Field(gt=0)] | None = None
    share: Annotated[float, Field(gt=0, le=1)] | None = None
    on_exhausted: Literal["block", "trim"] = "block"
    trials: Annotated[int, Field(ge=0, le=10_000)] = 0
    statistics: dict[Name, Statistic] = Field(default_factory=dict)
    max_lineage_days: PositiveDays | None = None
    cold_start_after_erasure: bool = False
    exposure: Exposure | None = None
    renamed_from: Name | None = None

    @property
    def datasets(self) -> list[str]:
        return [self.dataset] if isinstance(self.dataset, str) else self.dataset

    def window(self, day: date) -> Window:
        last = shift(day, -self.lag_days)
        return Window(shift(last, 1 - self.window_days), last)

    def mechanisms(self, auto: float) -> dict[str, Mechanism]:
        """What one retrain runs. ``auto`` is its noise where the policy leaves that open."""
        noise = auto if self.noise_multiplier == "auto" else self.noise_multiplier
        training = DpSgd(sample_rate=self.sample_rate, noise_multiplier=noise, steps=self.steps)
        return {TRAINING: training} | {n: s.mechanism for n, s in self.statistics.items()}
