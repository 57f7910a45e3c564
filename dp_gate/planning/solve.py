"""Solve for one setting, given the rest, so that the budget lasts. It needs no ledger."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from dp_gate.accounting import renyi, tight
from dp_gate.accounting.budget import from_units
from dp_gate.accounting.mechanisms import MAX_STEPS, Mechanism
from dp_gate.errors import InputError
from dp_gate.policy import Policy, schedule
from dp_gate.policy.policy import named

Unknown = Literal["noise", "steps", "window", "cadence", "budget"]

KEYS: dict[Unknown, str] = {
    "noise": "noise_multiplier",
    "steps": "steps",
    "window": "window_days",
    "cadence": "every_days",
    "budget": "epsilon",
}
"""The policy's key for each setting that can be solved for."""

_MOST_DAYS = 36_600
_MOST_EPSILON = 10**6


@dataclass(frozen=True, kw_only=True)
class ModelUse:
    """One model's part of the worst cohort's spend."""

    noise_multiplier: float
    sample_rate: float
    steps: int
    window_days: int
    every_days: int
    rows: str
    releases: int
    retries: int
    budget_used: float
    share: float | None
    over_share: bool
    """Whether its schedule asks for more than its share, so that the gate will stop it."""


@dataclass(frozen=True, kw_only=True)
class Use:
    """What the worst cohort will have spent by its reset, with every retry of the reserve."""

    lasts: bool
    epsilon: float
    delta: float
    order: int
    releases: int
    budget_epsilon: float
    budget_used: float
    own_delta: float
    """The δ that thresholded statistics take, and ``delta_capacity`` what is set aside for it."""
    delta_capacity: float
    tight_epsilon: float
    tight_method: str
    models: dict[str, ModelUse]


def solve(
    policy: Policy, dataset: str, unknown: Unknown, models: Sequence[str] = ()
) -> Policy | None:
    """The policy with the best value of ``unknown`` that lasts, or None if no value does.

    The value is common to ``models``, by default all of the dataset's, except that a model with
    a share gets its own noise. The other models stay as they are.
    """
    chosen = targets(policy, dataset, models)
    # A union's settings have to suit each of its datasets.
    paying = {name for model in chosen for name in policy.models[model].datasets}
    paying = {dataset} if unknown == "budget" else paying
    capped = policy.models.keys() - chosen

    def lasts(tried: Policy) -> bool:
        return all(
            schedule.lasts(tried.datasets[name], tried.models_of(name), capped=capped)
            for name in paying
        )

    if unknown == "noise":
        return _least_noise(policy, chosen, lasts)
    pinned = _pin_noise(policy, paying, chosen, unknown)
    if unknown == "budget":
        return _search(
            lambda n: with_budget(pinned, dataset, n / 1000), lasts, _MOST_EPSILON * 1000, 1
        )

    def having(value: int) -> Policy:
        return _with_models(pinned, chosen, **{KEYS[unknown]: value})

    if unknown == "cadence":
        return _search(having, lasts, _MOST_DAYS, 1)
    most = MAX_STEPS if unknown == "steps" else longest_window(policy, chosen)
    return _search(having, lasts, 1, most)


def targets(policy: Policy, dataset: str, models: Sequence[str] = ()) -> list[str]:
    policy.dataset(dataset)
    own = policy.models_of(dataset)
    if not own:
        raise InputError(f"no model trains on {dataset}, so there is nothing to plan. Declare one")
    for name in models:
        named(f"model of {dataset}", name, own)
    return list(dict.fromkeys(models or own))


def longest_window(policy: Policy, models: Sequence[str]) -> int:
    """The longest window that the retention allows every one of ``models``."""
    return min(
        policy.datasets[name].retention_days - policy.datasets[name].lookback_days - model.lag_days
        for model in map(policy.model, models)
        for name in model.datasets
    )


def use(policy: Policy, dataset: str, *, capped: Sequence[str] = ()) -> Use:
    """A model in ``capped`` counts for no more than its share, since the gate stops it there."""
    settings, models = policy.dataset(dataset), policy.models_of(dataset)
    terms, asked = schedule.new_terms(settings, models), schedule.demands(settings, models)
    rho, ran, parts = 0.0, Counter[Mechanism](), {}
    for name, model in models.items():
        demand, scheduled = asked[name], schedule.scheduled_releases(settings, model)
        releases, each = demand.releases, demand.renyi / demand.releases
        if model.share and name in capped:
            releases = min(releases, int(model.share * max(0, terms.capacity) / each))
        rho += releases * each
        for mechanism in model.mechanisms(demand.noise_multiplier).values():
            ran[mechanism] += releases
        parts[name] = ModelUse(
            noise_multiplier=demand.noise_multiplier,
            sample_rate=model.sample_rate,
            steps=model.steps,
            window_days=model.window_days,
            every_days=model.every_days,
            rows=model.rows,
            releases=min(scheduled, releases),
            retries=max(0, releases - scheduled),
            budget_used=releases * each / terms.capacity,
            share=model.share,
            over_share=demand.renyi > (model.share or math.inf) * terms.capacity,
        )
    own_delta = from_units(sum(demand.delta_units for demand in asked.values()))
    delta = min(1.0, terms.delta + max(0.0, own_delta - terms.delta_capacity))
    [exact] = tight.tight_epsilons([+ran], min(delta, 0.999), work=tight.WORK / 30)
    return Use(
        lasts=schedule.lasts(settings, models, capped=capped),
        epsilon=renyi.to_epsilon(rho, terms.order, terms.renyi_delta),
        delta=delta,
        order=terms.order,
        releases=sum(part.releases + part.retries for part in parts.values()),
        budget_epsilon=terms.epsilon,
        budget_used=max(rho / terms.capacity, own_delta and own_delta / terms.delta_capacity),
        own_delta=own_delta,
        delta_capacity=terms.delta_capacity,
        tight_epsilon=exact.epsilon,
        tight_method=exact.method,
        models=parts,
    )


def with_dataset(policy: Policy, name: str, **settings: object) -> Policy:
    changed = policy.datasets[name].model_copy(update=settings)
    return policy.model_copy(update={"datasets": policy.datasets | {name: changed}})


def with_budget(policy: Policy, name: str, epsilon: float) -> Policy:
    budget = policy.datasets[name].budget.model_copy(update={"epsilon": epsilon})
    return with_dataset(policy, name, budget=budget)


def _with_models(policy: Policy, names: Sequence[str], **settings: object) -> Policy:
    for name in names:
        policy = policy.with_model(name, **settings)
    return policy


def _steady(policy: Policy, name: str) -> float | None:
    noises = [
        schedule.steady_noise(policy.datasets[dataset], policy.models_of(dataset), name)
        for dataset in policy.models[name].datasets
    ]
    return None if None in noises else max(filter(None, noises))


def _least_noise(
    policy: Policy, chosen: list[str], lasts: Callable[[Policy], bool]
) -> Policy | None:
    free = _with_models(policy, chosen, noise_multiplier="auto", max_noise_multiplier=None)
    noises = {name: noise for name in chosen if (noise := _steady(free, name))}
    if len(noises) < len(chosen):
        return None

    def raised(thousandths: int) -> Policy:
        fixed = free
        for name, noise in noises.items():
            fixed = fixed.with_model(name, noise_multiplier=round(noise + thousandths / 1000, 3))
        return fixed

    # Once the noise is written down, the gate may take another order than it does for "auto".
    return _search(raised, lasts, round(schedule.MAX_NOISE * 1000), 0)


def _pin_noise(policy: Policy, paying: set[str], chosen: list[str], unknown: Unknown) -> Policy:
    """On "auto" any schedule lasts, at some noise. Hold such a model to a noise that is known."""
    pinned = policy
    for name, model in policy.models.items():
        if model.noise_multiplier != "auto" or paying.isdisjoint(model.datasets):
            continue
        noise = model.max_noise_multiplier or (None if name in chosen else _steady(policy, name))
        if noise is None:
            raise InputError(
                f'{name} has noise_multiplier = "auto", which adapts to any {KEYS[unknown]}. '
                "Give the most noise that you would accept, with --noise-multiplier or as "
                f"models.{name}.max_noise_multiplier"
            )
        pinned = pinned.with_model(name, noise_multiplier=noise, max_noise_multiplier=None)
    return pinned


def _search(
    having: Callable[[int], Policy], lasts: Callable[[Policy], bool], safest: int, best: int
) -> Policy | None:
    """The value nearest to ``best`` that lasts. Only one that was seen to last is returned."""
    if lasts(having(best)):
        return having(best)
    if not lasts(having(safest)):
        return None
    while abs(best - safest) > 1:
        middle = (best + safest) // 2
        safest, best = (middle, best) if lasts(having(middle)) else (safest, middle)
    return having(safest)
