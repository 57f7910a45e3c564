"""Rényi costs at integer orders, and their conversion to ε."""

import functools
import math
from collections.abc import Iterable

import numpy as np

from dp_gate.accounting.mechanisms import (
    Claimed,
    DpSgd,
    Gaussian,
    Laplace,
    Mechanism,
    NoPrivacy,
    Thresholded,
)

MAX_ORDER = 4096
ORDERS = (*range(2, 129), *sorted({round(128 * 2 ** (step / 12)) for step in range(1, 61)}))
"""The orders tried when the policy names none."""

_MARGIN = 1 + 1e-10  # far above the round-off of either computation
_LOG_FACTORIALS = np.array([math.lgamma(k + 1) for k in range(MAX_ORDER + 1)])


@functools.lru_cache(maxsize=65536)
def cost(mechanism: Mechanism, order: int) -> float:
    """What the gate charges: dp-accounting's figure, and never less than :func:`estimate`.

    dp-accounting sums terms near 1, so it rounds the cost of a very small q to zero or below.
    A failure or a NaN costs infinity, which no budget admits.
    """
    try:
        figures = (estimate(mechanism, order), _library_cost(mechanism, order) * _MARGIN)
    except (ArithmeticError, ValueError):
        return math.inf
    return math.inf if any(map(math.isnan, figures)) else max(figures)


def estimate(mechanism: Mechanism, order: int) -> float:
    """The same cost from a closed form, quick enough for searches over noise and orders."""
    match mechanism:
        case DpSgd(sample_rate=q, noise_multiplier=sigma, steps=steps):
            exact = steps * _sampled_gaussian(q, sigma, order)
        case Gaussian(noise_multiplier=sigma) | Thresholded(noise_multiplier=sigma):
            exact = order / (2 * sigma**2)
        case Laplace(scale=scale):
            # Mironov, arXiv 1702.07476, table II.
            exact = _two_point(order / (2 * order - 1), (order - 1) / scale, -order / scale, order)
        case Claimed(epsilon=epsilon):
            reach = (order - 1) * epsilon
            exact = _two_point(1 / (1 + math.exp(-epsilon)), reach, -reach, order)
        case NoPrivacy():
            exact = math.inf
    return exact * _MARGIN


def total(mechanisms: Iterable[Mechanism], order: int) -> float:
    """The charge for running each of ``mechanisms`` once."""
    return math.fsum(cost(mechanism, order) for mechanism in mechanisms)


def to_epsilon(rho: float, order: int, delta: float) -> float:
    """The ε at ``delta`` of a Rényi cost ``rho`` (arXiv 2004.00010, proposition 12)."""
    return 0.0 if rho == 0 else max(0.0, rho + _offset(order, delta))


def capacity(epsilon: float, order: int, delta: float) -> float:
    """The largest Rényi cost that fits (ε, δ). It is negative where the order is too low."""
    return epsilon - _offset(order, delta)


def _offset(order: int, delta: float) -> float:
    return math.log1p(-1 / order) - math.log(order * delta) / (order - 1)


def _two_point(weight: float, high: float, low: float, order: int) -> float:
    """log(weight·e^high + (1 − weight)·e^low) / (order − 1), without overflow or cancellation."""
    if high < 1:
        moment = math.log1p(weight * math.expm1(high) + (1 - weight) * math.expm1(low))
        return (moment + 1e-15 * high) / (order - 1)
    return (high + math.log(weight + (1 - weight) * math.exp(low - high))) / (order - 1)


def _sampled_gaussian(q: float, sigma: float, order: int) -> float:
    """One step's cost (arXiv 1908.10530, section 3.3), summed as its excess over 1."""
    if q == 1:
        return order / (2 * sigma**2)
    k = np.arange(2, order + 1)
    exponent = k * (k - 1) / (2 * sigma**2)
    terms = (
        _LOG_FACTORIALS[order]
        - _LOG_FACTORIALS[k]
        - _LOG_FACTORIALS[order - k]
        + k * math.log(q)
        + (order - k) * math.log1p(-q)
        + exponent
        + np.log(-np.expm1(-exponent))
    )
    top = float(terms.max())
    excess = top + math.log(float(np.exp(terms - top).sum()))
    return max(float(np.logaddexp(0.0, excess)), 1e-300) / (order - 1)


def _library_cost(mechanism: Mechanism, order: int) -> float:
    import dp_accounting  # a second of start-up, which read-only commands never pay

    match mechanism:
        case DpSgd(sample_rate=q, noise_multiplier=sigma, steps=steps):
            step = dp_accounting.PoissonSampledDpEvent(q, dp_accounting.GaussianDpEvent(sigma))
            event = dp_accounting.SelfComposedDpEvent(step, steps)
        case Gaussian(noise_multiplier=sigma) | Thresholded(noise_multiplier=sigma):
            event = dp_accounting.GaussianDpEvent(sigma)
        case _:
            return 0.0  # not every supported dp-accounting knows these; the closed form is exact
    accountant = dp_accounting.rdp.RdpAccountant(orders=[order])
    accountant.compose(event)
    # Version 0.4.4 has no public accessor for the cost.
    return float(accountant._rdp[0])
