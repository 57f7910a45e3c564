"""What the declared models will ask of a cohort, and the order and noise that follow."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from dp_gate.accounting import renyi
from dp_gate.accounting.budget import Spend, Terms, from_units, to_units
from dp_gate.days import Window, shift
from dp_gate.policy.datasets import Dataset
from dp_gate.policy.models import Model

MAX_NOISE = 10_000.0
"""Where even this much noise does not fit, none is said to."""

_ROOM = 1 - 1e-9  # searches use the closed form, and the charge may be a few bits above it
_SLACK = 1e-12  # shares that add up to 1 may add up to a bit more in floating point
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


def _releases_within(dataset: Dataset, model: Model, days: Window, start: date) -> int:
    """The most releases that the schedule of ``model`` puts in ``days``, from ``start`` on."""
    ahead = (days.last - max(days.first, start)).days + 1
    runs = max(0, -(-ahead // model.every_days))
    if model.per_segment and model.rows == "unseen" and dataset.segments:
        runs *= len(dataset.segments.values)  # each segment's run may hold any segment's records
    return runs * (1 + model.trials)


def scheduled_releases(dataset: Dataset, model: Model) -> int:
    """The releases of ``model`` in the life of the longest-lived cohort."""
    # January and July of a leap year begin the longest month, quarter and year.
    starts = [date(4000, month, 1) for month in (1, 7)]
    return max(
        _releases_within(dataset, model, run_days(dataset, model, cohort), date.min)
        for cohort in starts
    )


def planned_releases(dataset: Dataset, model: Model) -> int:
    """The scheduled releases, and the retries that the reserve allows for."""
    scheduled = scheduled_releases(dataset, model)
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
    return terms_at(dataset, _best_order(_Declared(dataset, models)))


class _Declared:
    """A dataset with its models, as a key for caches."""

    def __init__(self, dataset: Dataset, models: Mapping[str, Model]) -> None:
        self.dataset, self.models = dataset, dict(models)
        self._text = (*models, *(table.model_dump_json() for table in (dataset, *models.values())))

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Declared) and self._text == other._text


@functools.lru_cache(maxsize=256)
def _best_order(declared: _Declared) -> int:
    dataset, models = declared.dataset, list(declared.models.values())
    auto = [model for model in models if model.noise_multiplier == "auto"]

    def fits(noise: float) -> bool:
        if any(model.share is None for model in auto):
            return planned_use(dataset, models, noise)[0] <= _ROOM
        shares = sum(model.share or 0 for model in auto)
        return planned_use(dataset, auto, noise)[1] <= shares * _ROOM

    noise = (least_noise(fits) if auto else None) or MAX_NOISE
    return planned_use(dataset, models, noise)[2].order


def steady_noise(dataset: Dataset, models: Mapping[str, Model], name: str) -> float | None:
    """The least noise for ``name`` with which a future cohort lasts. None if there is none."""
    return _steady_noise(_Declared(dataset, models), name)


@functools.lru_cache(maxsize=256)
def _steady_noise(declared: _Declared, name: str) -> float | None:
    dataset, models = declared.dataset, declared.models
    fresh = Spend(terms=new_terms(dataset, models))
    counts = {other: float(planned_releases(dataset, model)) for other, model in models.items()}
    return least_noise(functools.partial(_Outlook(models, name).lasts, fresh, counts))


def auto_noise(
    dataset: Dataset,
    models: Mapping[str, Model],
    name: str,
    *,
    day: date,
    touched: Sequence[tuple[str, date, Spend]],
    last_days: Mapping[str, Mapping[str, date]],
) -> float | None:
    """The least noise for ``name`` with which every future and every ``touched`` cohort lasts.

    Models on "auto" without a share get the same noise. A live cohort that cannot last at any
    noise is left to the budget decision. None means that not even a future cohort can.
    ``last_days`` has, for each touched segment, the latest day on which each model charged it.
    """
    declared = _Declared(dataset, models)
    noise = _steady_noise(declared, name)
    if noise is None:
        return None
    next_runs = {
        segment: {
            other: max(day, shift(last[other], model.every_days)) if other in last else day
            for other, model in models.items()
        }
        for segment, last in last_days.items()
    }
    outlook, reserve = _Outlook(models, name), 1 + dataset.retry_reserve
    days_of = _run_days_by_cohort(declared)
    # The youngest cohorts have the most ahead of them, so the others seldom need a search.
    for segment, cohort, spend in reversed(touched):
        starts = next_runs[segment]
        # The reserve shrinks with what is left, so a retry on a cohort's last day still fits.
        counts = {
            other: _releases_within(dataset, model, days, starts[other]) * reserve
            for other, model, days in days_of(cohort)
        }
        if starts[name] > day or not counts[name]:
            counts[name] += reserve  # this release is off the schedule: a retry or a backfill
        # A cohort that was charged before a share was declared may not have all of it left.
        for whole_shares in (True, False):
            if outlook.lasts(spend, counts, noise, whole_shares) or not spend.fits:
                break
            if outlook.lasts(spend, counts, MAX_NOISE, whole_shares):
                fits = functools.partial(outlook.lasts, spend, counts, whole_shares=whole_shares)
                noise = least_noise(fits, noise) or noise
                break
    return noise


@functools.lru_cache(maxsize=16)
def _run_days_by_cohort(declared: _Declared) -> Callable[[date], list[tuple[str, Model, Window]]]:
    """A forecast asks for the same cohorts day after day."""
    dataset, models = declared.dataset, declared.models
    return functools.lru_cache(maxsize=4096)(
        lambda cohort: [(name, m, run_days(dataset, m, cohort)) for name, m in models.items()]
    )


class _Outlook:
    """Whether a cohort lasts if the model ``name``, which is on "auto", takes a given noise."""

    def __init__(self, models: Mapping[str, Model], name: str) -> None:
        self._models, self._name = models, name
        self._known: dict[tuple[Terms, float], tuple[float, dict[str, float]]] = {}

    def lasts(
        self, spend: Spend, counts: Mapping[str, float], noise: float, whole_shares: bool = True
    ) -> bool:
        key = spend.terms, noise
        capacity, costs = self._known.get(key) or self._known.setdefault(key, self._figures(*key))
        total = spend.rho
        for other, model in self._models.items():
            ahead = counts[other] * costs[other]
            if model.share is not None:
                left = model.share * capacity - from_units(spend.renyi_by_model.get(other, 0))
                if other == self._name and ahead > left:
                    return False
                if other != self._name:
                    # A share is kept free whether or not the schedule says when it is spent.
                    ahead = max(0, left if whole_shares else min(left, ahead))
            total += ahead
        return total <= capacity * (1 + _SLACK)

    def _figures(self, terms: Terms, noise: float) -> tuple[float, dict[str, float]]:
        """The room under ``terms``, and the cost of one release of each model."""
        # Beside a model with a share, the other models on "auto" take what is left.
        theirs = noise if self._models[self._name].share is None else MAX_NOISE
        return terms.capacity * _ROOM, {
            other: release_cost(model, terms.order, noise if other == self._name else theirs)
            for other, model in self._models.items()
        }


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What one model asks of a future cohort."""

    noise_multiplier: float
    releases: int
    renyi: float
    delta_units: int


def demands(
    dataset: Dataset, models: Mapping[str, Model], *, reserves: bool = True
) -> dict[str, Demand]:
    """Each model's part of the worst future cohort's spend, at the order that the gate takes."""
    order, found = new_terms(dataset, models).order, {}
    for name, model in models.items():
        noise = model.noise_multiplier
        if noise == "auto":
            steady = steady_noise(dataset, models, name) or MAX_NOISE
            noise = min(steady, model.max_noise_multiplier or MAX_NOISE)
        count = (planned_releases if reserves else scheduled_releases)(dataset, model)
        found[name] = Demand(
            noise_multiplier=noise,
            releases=count,
            renyi=count * release_cost(model, order, noise),
            delta_units=count * sum(to_units(m.delta) for m in model.mechanisms(noise).values()),
        )
    return found


def lasts(
    dataset: Dataset,
    models: Mapping[str, Model],
    *,
    reserves: bool = True,
    capped: Collection[str] = (),
) -> bool:
    """Whether a future cohort admits every scheduled release.

    With ``reserves`` it also has room for the retries, and for all of each model's ``share``.
    A model in ``capped`` that has a share may be refused once it has spent it.
    """
    terms, asked = new_terms(dataset, models), demands(dataset, models, reserves=reserves)
    capacity, total = terms.capacity * _ROOM, 0.0
    for name, model in models.items():
        if model.noise_multiplier == "auto" and steady_noise(dataset, models, name) is None:
            return False
        own = (model.share or 1) * capacity
        if asked[name].renyi > own and not (model.share and name in capped):
            return False
        total += own if model.share and reserves else min(own, asked[name].renyi)
    delta = from_units(sum(demand.delta_units for demand in asked.values()))
    return capacity > 0 and total <= capacity * (1 + _SLACK) and delta <= terms.delta_capacity
