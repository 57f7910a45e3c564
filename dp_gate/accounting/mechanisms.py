"""Frozen descriptions of noisy computations, and the form in which the ledger stores them.

Adjacency is adding or removing one privacy unit. Noise is relative to a sensitivity of 1.
"""

import numbers
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from dp_gate.errors import InputError

MAX_STEPS = 10**12


def _settle(mechanism: object, name: str, low: float, high: float, *, closed: bool = False) -> None:
    """Check that a field is a number in (low, high], and store it as a plain float."""
    value: Any = getattr(mechanism, name)
    if (
        isinstance(value, bool)
        or not issubclass(type(value), numbers.Real)
        or not (low <= value <= high)
        or (value == low and not closed)
    ):
        bound = f"at least {low:g}" if closed else f"above {low:g}"
        shown = reprlib.repr(value)
        raise InputError(f"{name} must be a number {bound} and at most {high:g}, not {shown}")
    object.__setattr__(mechanism, name, float(value))


@dataclass(frozen=True, kw_only=True)
class DpSgd:
    """``steps`` Gaussian steps, each on a Poisson sample drawn at ``sample_rate``."""

    sample_rate: float
    noise_multiplier: float
    steps: int
    delta: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        _settle(self, "sample_rate", 0, 1)
        _settle(self, "noise_multiplier", 1e-6, 1e12, closed=True)
        steps: object = self.steps
        if isinstance(steps, bool) or not isinstance(steps, numbers.Integral):
            raise InputError(f"steps must be a whole number, not {steps!r}")
        if not 1 <= int(steps) <= MAX_STEPS:
            raise InputError(f"steps must be between 1 and {MAX_STEPS:,}, not {steps!r}")
        object.__setattr__(self, "steps", int(steps))


@dataclass(frozen=True, kw_only=True)
class Gaussian:
    """Gaussian noise on a result whose L2 sensitivity is 1."""

    noise_multiplier: float
    delta: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        _settle(self, "noise_multiplier", 1e-6, 1e12, closed=True)


@dataclass(frozen=True, kw_only=True)
class Thresholded:
    """A Gaussian histogram over unknown keys, which shows a unit's own key with chance δ."""

    noise_multiplier: float
    delta: float

    def __post_init__(self) -> None:
        _settle(self, "noise_multiplier", 1e-6, 1e12, closed=True)
        _settle(self, "delta", 0, 1)


@dataclass(frozen=True, kw_only=True)
class Laplace:
    """Laplace noise on a result whose L1 sensitivity is 1."""

    scale: float
    delta: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        _settle(self, "scale", 1e-6, 1e12, closed=True)


@dataclass(frozen=True, kw_only=True)
class Claimed:
    """A release known only as (ε, δ). It is charged as the worst such: randomized response."""

    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        _settle(self, "epsilon", 0, 1e6, closed=True)
        _settle(self, "delta", 0, 1, closed=True)


@dataclass(frozen=True)
class NoPrivacy:
    """A release without noise. Whatever it touches is unbounded."""

    delta: ClassVar[float] = 0.0


Mechanism: TypeAlias = DpSgd | Gaussian | Thresholded | Laplace | Claimed | NoPrivacy

# Stored kind -> class, and stored key -> field. A stored name never changes its meaning.
_STORED: Mapping[str, tuple[type[Mechanism], Mapping[str, str]]] = {
    "dpsgd": (DpSgd, {"q": "sample_rate", "sigma": "noise_multiplier", "steps": "steps"}),
    "gaussian": (Gaussian, {"sigma": "noise_multiplier"}),
    "thresholded": (Thresholded, {"sigma": "noise_multiplier", "delta": "delta"}),
    "laplace": (Laplace, {"scale": "scale"}),
    "claimed": (Claimed, {"epsilon": "epsilon", "delta": "delta"}),
    "no_privacy": (NoPrivacy, {}),
}


def to_stored(mechanism: Mechanism) -> dict[str, Any]:
    """The JSON object that stands for ``mechanism`` in the ledger and in receipts."""
    for kind, (cls, keys) in _STORED.items():
        if type(mechanism) is cls:
            return {"kind": kind, "v": 1} | {k: getattr(mechanism, f) for k, f in keys.items()}
    raise InputError(f"{type(mechanism).__name__} is not a mechanism that dp-gate can account for")


def from_stored(stored: Mapping[str, Any]) -> Mechanism:
    """The inverse of :func:`to_stored`. An unknown kind, version or key is an error."""
    kind = stored.get("kind")
    if not isinstance(kind, str) or kind not in _STORED:
        raise InputError(f"unknown mechanism kind {kind!r}; the kinds are {', '.join(_STORED)}")
    if stored.get("v", 1) != 1:
        raise InputError(f"{kind} version {stored['v']!r} needs a newer dp-gate")
    cls, keys = _STORED[kind]
    given = stored.keys() - {"kind", "v"}
    problems = [f"lacks {key}" for key in keys if key not in given]
    problems += [f"has the unknown key {key!r}" for key in sorted(given - keys.keys())]
    if problems:
        raise InputError(f"a {kind} mechanism {' and '.join(problems)}")
    try:
        return cls(**{field: stored[key] for key, field in keys.items()})
    except InputError as error:  # it begins with the field, which the file knows by its key
        field, _, problem = str(error).partition(" ")
        key = next((key for key in keys if keys[key] == field), field)
        raise InputError(f"{key} {problem}") from None


def describe(mechanism: Mechanism) -> str:
    """A few words for messages and reports."""
    match mechanism:
        case DpSgd(sample_rate=q, noise_multiplier=sigma, steps=steps):
            return f"DP-SGD (q {q:g}, σ {sigma:g}, {steps:,} steps)"
        case Gaussian(noise_multiplier=sigma):
            return f"Gaussian (σ {sigma:g})"
        case Thresholded(noise_multiplier=sigma, delta=delta):
            return f"thresholded Gaussian (σ {sigma:g}, δ {delta:g})"
        case Laplace(scale=scale):
            return f"Laplace (scale {scale:g})"
        case Claimed(epsilon=epsilon, delta=delta):
            return f"claimed (ε {epsilon:g}, δ {delta:g}; no accountant stated)"
        case NoPrivacy():
            return "no privacy"
