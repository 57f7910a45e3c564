"""What each way of renewing a unit's budget costs, for the same models and budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal

from dp_gate.accounting.group import group_guarantee
from dp_gate.days import shift
from dp_gate.figures import counted, delta_text, round_up
from dp_gate.planning.solve import solve, targets, with_dataset
from dp_gate.policy import Dataset, Policy, schedule
from dp_gate.policy.datasets import Unit

Period = Literal["week", "month", "quarter", "year"]

_PER_YEAR = {"week": 365 / 7, "month": 12, "quarter": 4, "year": 1}


@dataclass(frozen=True, kw_only=True)
class Renewal:
    renewal: str
    setting: str
    """The choice as a policy would state it."""
    releases: int | None
    """What one unit pays for, with the retries. None where the choice is not open."""
    noise_multipliers: dict[str, float] | None
    """The least noise that lasts, by model. None where there is none."""
    catch: str


def renewals(
    policy: Policy,
    dataset: str,
    models: Sequence[str] = (),
    *,
    until: date | None = None,
    period: Period | None = None,
) -> list[Renewal]:
    """The horizon is a year and the period a month, unless the policy or the caller says more."""
    settings, chosen = policy.dataset(dataset), targets(policy, dataset, models)
    unit = settings.unit or Unit(
        columns=["unit"], renewal="rotation", max_rows=1, units_per_window=1
    )
    until = until or unit.until or shift(settings.first_day, 364)
    period = period or unit.period or "month"
    choices: dict[str, tuple[dict[str, object], str, str]] = {
        "horizon": (
            {"until": until},
            f"horizon until {until}",
            f"units never reset, so the budget is spent for good after {until}",
        ),
        "rotation": (
            {},
            "rotation",
            f"{counted(settings.retention_days, 'day')} after a unit is first seen its rows are "
            "dropped for good, so long-standing users are lost",
        ),
        "period": ({"period": period}, f"period of a {period}", _constant_user(settings, period)),
    }
    found = []
    for renewal, (keys, setting, catch) in choices.items():
        releases = noises = None
        if closed := _closed(policy, dataset, renewal):
            catch = closed
        else:
            update = {"renewal": renewal, "until": None, "period": None} | keys
            tried = with_dataset(policy, dataset, unit=unit.model_copy(update=update))
            own = tried.models_of(dataset).values()
            releases = sum(schedule.planned_releases(tried.datasets[dataset], m) for m in own)
            if solved := solve(tried, dataset, "noise", chosen):
                noises = {name: float(solved.models[name].noise_multiplier) for name in chosen}
        found.append(
            Renewal(
                renewal=renewal,
                setting=setting,
                releases=releases,
                noise_multipliers=noises,
                catch=catch,
            )
        )
    return found


def _closed(policy: Policy, dataset: str, renewal: str) -> str | None:
    unseen = [name for name, model in policy.models_of(dataset).items() if model.rows == "unseen"]
    if renewal == "rotation" and unseen:
        return f"not open, since the gate does not see the rows of {', '.join(unseen)}"
    if renewal == "period" and policy.datasets[dataset].lookback_days:
        return "not open, since the lookback would cross a period"
    return None


def _constant_user(dataset: Dataset, period: Period) -> str:
    # Several of a user's units sit in one training set, so they are a group and do not just add.
    units = math.ceil(_PER_YEAR[period]) + (period == "year")
    span = "two years" if period == "year" else "a calendar year"
    total = group_guarantee(dataset.budget.epsilon, dataset.budget.delta, units)
    figure = f"ε {round_up(total.epsilon)} at δ {delta_text(total.delta)}"
    return (
        f"the budget covers one user-{period}; someone active for {span} is {units} units, "
        f"which by group privacy is {'vacuous' if total.vacuous else figure}"
    )
