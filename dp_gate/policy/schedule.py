"""What the declared models will ask of a cohort, and the order and noise that follow."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from datetime import date

from dp_gate.accounting import renyi
from dp_gate.accounting.budget import Spend, Terms
from dp_gate.days import Window, shift
from dp_gate.policy.datasets import Dataset
from dp_gate.policy.models import Model

MAX_NOISE = 10_000.0
"""Where even this much noise does not fit, none is said to."""

_ROOM = 1 - 1e-9  # searches use the closed form, and the charge may be a few bits above it
_estimate = functools.lru_cache(maxsize=2**17)(renyi.estimate)


def least_noise(fits: Callable[[float], bool], start: float = 0.0) -> float | None:
    """The least noise multiplier from ``start`` on, in thousandths, for which ``fits`` holds."""
    low, high = max(round(start * 1000), 1) - 1, max(round(start * 1000), 1)
    while not fits(high / 1000):
        if high >= MAX_NOISE * 1000:
            return None
        low, high = high, min(max(2 * high, 512), round(MAX_NOISE * 1000))
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle / 1000) else (middle, high)
    return high / 1000


def run_days(dataset: Dataset, model: Model, cohort: date) -> Window:
    """The days on which a run of ``model`` is charged to ``cohort``."""
    payer = dataset.payer(cohort)
    if dataset.unit and dataset.unit.until:
        return Window(payer.first, dataset.unit.until)
    if model.rows == "unseen" or dataset.renewal == "rotation":
        return Window(payer.first, shift(dataset.due(payer.last), dataset.grace_days - 1))
    last = shift(payer.last, model.lag_days + model.window_days - 1)
    return Window(shift(payer.first, model.lag_days), last)


def releases_ahead(dataset: Dataset, model: Model, cohort: date, start: date) -> int:
    """The most releases of ``model``, from ``start`` on, that its schedule charges to a cohort."""
    days = run_days(dataset, model, cohort)
    ahead = len(Window(max(days.first, start), days.last))
    return math.ceil(ahead / model.every_days) * (1 + model.trials)


def planned_releases(dataset: Dataset, model: Model) -> int:
    """The releases of ``model`` in the life of the longest-lived cohort, with its retries."""
    # January and July of a leap year begin the longest month, quarter and year.
    starts = [date(4000, month, 1) for month in (1, 7)]
    scheduled = max(releases_ahead(dataset, model, cohort, date.min) for cohort in starts)
    return scheduled + math.ceil(round(scheduled * dataset.retry_reserve, 9))


def release_cost(model: Model, order: int, auto: float) -> float:
    """The Rényi cost of one retrain with its statistics."""
    return sum(_estimate(mechanism, order) for mechanism in model.mechanisms(auto).values())


def terms_at(dataset: Dataset, order: int) -> Terms:
    budget = dataset.budget
    return Terms(
        epsilon=budget.epsilon, delta=budget.delta, delta_share=budget.delta_share, order=order
    )


def planned_use(
    dataset: Dataset, models: Iterable[Model], auto: float
) -> tuple[float, float, Terms]:
    """The share of a cohort's budget that the models use, at the order that makes it least.

    The first figure holds each model to its ``share``; the second does not.
    """
    plans = [(planned_releases(dataset, m), m.mechanisms(auto).values(), m.share) for m in models]
    best = (math.inf, math.inf, terms_at(dataset, dataset.order or renyi.MAX_ORDER))
    for order in [dataset.order] if dataset.order else renyi.ORDERS:
        terms = terms_at(dataset, order)
        if (capacity := terms.capacity) <= 0:
            continue
        uses = [
            (count * sum(_estimate(m, order) for m in mechanisms) / capacity, share or math.inf)
            for count, mechanisms, share in plans
        ] or [(order / capacity, math.inf)]  # with no model yet, suit a Gaussian
        found = (sum(min(use) for use in uses), sum(use for use, _ in uses), terms)
        if found[:2] < best[:2]:
            best = found
        elif found[1] > 1e3 * best[1]:
            break  # costs only grow with the order, and the capacity has all but stopped
    return best


def new_terms(dataset: Dataset, models: Mapping[str, Model]) -> Terms:
    """The terms that a cohort gets if it is first charged now."""
    if dataset.order:
        return terms_at(dataset, dataset.order)
    return terms_at(dataset, _best_order(_Declared(dataset, tuple(models.values()))))


class _Declared:
    """A dataset with its models, as a key for the cache of orders."""

    def __init__(self, dataset: Dataset, models: tuple[Model, ...]) -> None:
        self.dataset, self.models = dataset, models
        self._text = repr((dataset, models))

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Declared) and self._text == other._text


@functools.lru_cache(maxsize=256)
def _best_order(declared: _Declared) -> int:
    dataset, models = declared.dataset, declared.models
    auto = [model for model in models if model.noise_multiplier == "auto"]

    def fits(noise: float) -> bool:
        if any(model.share is None for model in auto):
            return planned_use(dataset, models, noise)[0] <= _ROOM
        shares = sum(model.share or 0 for model in auto)
        return planned_use(dataset, auto, noise)[1] <= shares * _ROOM

    noise = (least_noise(fits) if auto else None) or MAX_NOISE
    return planned_use(dataset, models, noise)[2].order


def auto_noise(
    dataset: Dataset,
    models: Mapping[str, Model],
    name: str,
    *,
    day: date,
    touched: Iterable[tuple[date, Spend]] = (),
    last_days: Mapping[str, date] | None = None,
) -> float | None:
    """The least noise for ``name`` with which every future and every ``touched`` cohort lasts.

    Models on "auto" without a share get the same noise. A live cohort that cannot last at any
    noise is left to the budget decision. None means that not even a future cohort can.
    """
    fresh = Spend(terms=new_terms(dataset, models))
    counts = {other: float(planned_releases(dataset, model)) for other, model in models.items()}
    noise = least_noise(functools.partial(_lasts, models, name, fresh, counts))
    if noise is None:
        return None
    starts = dict.fromkeys(models, day) | {
        other: max(day, shift(last, models[other].every_days))
        for other, last in (last_days or {}).items()
        if other in models
    }
    for cohort, spend in touched:
        counts = {o: releases_ahead(dataset, m, cohort, starts[o]) for o, m in models.items()}
        if starts[name] > day or not counts[name]:
            counts[name] += 1  # this release is off the schedule: a retry or a backfill
        # The reserve shrinks with what is left, so a retry on a cohort's last day still fits.
        counts = {other: count * (1 + dataset.retry_reserve) for other, count in counts.items()}
        lasts = functools.partial(_lasts, models, name, spend, counts)
        if not lasts(noise) and lasts(MAX_NOISE):
            noise = least_noise(lasts, noise) or noise
    return noise


def _lasts(
    models: Mapping[str, Model], name: str, spend: Spend, counts: Mapping[str, float], noise: float
) -> bool:
    capacity = spend.terms.capacity

    def ahead(other: str) -> float:
        return counts[other] * release_cost(models[other], spend.terms.order, noise) / capacity

    free = _ROOM - spend.rho / capacity
    if (share := models[name].share) is not None:
        return ahead(name) <= min(share * _ROOM - spend.used_by(name), free)
    claims = (
        ahead(other) if model.share is None else max(0, model.share - spend.used_by(other))
        for other, model in models.items()
    )
    return sum(claims) <= free
