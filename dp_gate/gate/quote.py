"""What a release would be charged, and which cohorts could not afford it. It does no I/O.

Everything here rests on public facts alone: the policy, the day and the spend so far.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Literal

from dp_gate import days
from dp_gate.accounting.budget import Price, Reading, Spend, Terms, to_units
from dp_gate.accounting.mechanisms import Mechanism
from dp_gate.days import Window, shift
from dp_gate.errors import InputError
from dp_gate.gate.request import Request, Shortfall
from dp_gate.ledger.entries import Charge
from dp_gate.ledger.state import SHARED, Books, DatasetState, touched
from dp_gate.policy import Dataset, Model, Policy, schedule

Touched = list[tuple[str, date, Spend]]


@dataclass(frozen=True, kw_only=True)
class Bill:
    """One dataset's part of a quote."""

    dataset: str
    window: Window
    charge: Charge
    trimmed: list[Window]
    shortfall: Shortfall | None
    """The worst of the cohorts that cannot afford it."""


@dataclass(frozen=True, kw_only=True)
class Quote:
    mechanisms: Mapping[str, Mechanism]
    bills: list[Bill]

    @property
    def shortfall(self) -> Shortfall | None:
        found = [bill.shortfall for bill in self.bills if bill.shortfall]
        return max(found, key=lambda short: short.would_reach.budget_used, default=None)


@dataclass(frozen=True, kw_only=True)
class _Scope:
    """The part of one dataset that a request may touch."""

    state: DatasetState
    dataset: Dataset
    models: dict[str, Model]
    window: Window
    reach: list[Window]
    fresh: Terms
    segment: str | None
    spends: Touched


@dataclass(frozen=True, kw_only=True)
class Levy:
    """A bill before its figures are worked out, which is all that a forecast needs."""

    scope: _Scope
    price: Price
    reach: list[Window]
    trimmed: list[Window]
    paying: Touched
    """The spends that it adds to: the books' own, or new ones that are not stored yet."""
    short: Touched
    """Those of them that cannot afford it."""


def windows(policy: Policy, name: str, day: date) -> dict[str, Window]:
    """A model's window in each of its datasets that has begun, cut at the dataset's first day."""
    model = policy.model(name)
    whole = model.window(day)
    starts = {dataset: policy.datasets[dataset].first_day for dataset in model.datasets}
    if whole.last < min(starts.values()):
        raise InputError(
            f"the window of {name} for {day} ends on {whole.last}, before first_day "
            f"({min(starts.values())})"
        )
    cut = {dataset: Window(max(whole.first, s), whole.last) for dataset, s in starts.items()}
    return {dataset: window for dataset, window in cut.items() if len(window)}


def quote(books: Books, policy: Policy, request: Request, *, everything: bool = False) -> Quote:
    """With ``everything``, retired cohorts are charged too, since their records may be used."""
    mechanisms, levies = assess(books, policy, request, everything=everything)
    model = policy.models[request.model]
    return Quote(mechanisms=mechanisms, bills=[_bill(request, model, levy) for levy in levies])


def assess(
    books: Books, policy: Policy, request: Request, *, everything: bool = False
) -> tuple[Mapping[str, Mechanism], list[Levy]]:
    """The decisions behind :func:`quote`: what runs, which cohorts pay, and which cannot."""
    scopes = [
        _scope(books, policy, request, name, window, everything)
        for name, window in windows(policy, request.model, request.day).items()
    ]
    model = policy.models[request.model]
    mechanisms = request.mechanisms or model.mechanisms(_auto(request, model, scopes))
    levies = [_levy(request, model, mechanisms, scope) for scope in scopes]
    # A union goes ahead without a dataset of which nothing is left to train on.
    return mechanisms, [levy for levy in levies if levy.reach] or levies


def payers(dataset: Dataset, reach: list[Window]) -> list[Window]:
    """The cohorts under which the spend of these days is kept."""
    if dataset.renewal in ("record", "rotation"):
        return reach
    firsts = set()
    for window in reach:
        payer = dataset.payer(window.first)
        firsts.add(payer.first)
        while payer.last < window.last:
            payer = dataset.payer(shift(payer.last, 1))
            firsts.add(payer.first)
    return days.runs(firsts)


def spends_of(
    books: Books, state: DatasetState, segment: str | None, cohorts: list[Window], fresh: Terms
) -> Touched:
    """The live and the retired spends that a charge to ``cohorts`` would add to."""
    live = [part for window in cohorts for part in days.without(window, state.closed)]
    found = list(touched(state.cohorts, segment, days.each(live), fresh))
    if closed := days.overlap(cohorts, state.closed):
        found += touched(books.retired(state.id), segment, days.each(closed), fresh)
    return found


def reading_after(state: DatasetState, dataset: Dataset, after: Touched) -> Reading:
    """The dataset's composed spend once the spends in ``after`` have replaced their old selves."""
    spends = {(segment, cohort): spend for segment, cohort, spend in [*state.spends(), *after]}
    live = ((s, c, spend) for (s, c), spend in spends.items() if not days.holds(state.closed, c))
    return Reading.of(live, dataset.budget.epsilon, dataset.budget.delta)


def _scope(
    books: Books, policy: Policy, request: Request, name: str, window: Window, everything: bool
) -> _Scope:
    state, dataset, models = books.live.dataset(name), policy.datasets[name], policy.models_of(name)
    segment = request.segment
    if request.rows == "unseen" or everything:
        # Any record may be among the rows, whatever its age or segment.
        span = Window(dataset.first_day, state.seen_through(request.day))
        segment = None
    elif dataset.renewal == "rotation":
        # A unit of any age may have a row in the window, and in a backfill a younger one too.
        charged = [max(table) for table in state.cohorts.values() if table]
        span = Window(dataset.first_day, max([window.last, *charged]))
    else:
        first = max(dataset.first_day, shift(window.first, -dataset.lookback_days))
        span = Window(first, window.last)
    if request.rows == "unseen":
        models[request.model] = models[request.model].model_copy(update={"rows": "unseen"})
    reach = [span] if everything else days.without(span, state.retired)
    fresh = schedule.new_terms(dataset, models)
    return _Scope(
        state=state,
        dataset=dataset,
        models=models,
        window=window,
        reach=reach,
        fresh=fresh,
        segment=segment,
        spends=spends_of(books, state, segment, payers(dataset, reach), fresh),
    )


def _auto(request: Request, model: Model, scopes: list[_Scope]) -> float:
    if model.noise_multiplier != "auto":
        return model.noise_multiplier
    noises = []
    for scope in scopes:
        runs, segments = scope.state.last_runs, {segment for segment, _, _ in scope.spends}
        noise = schedule.auto_noise(
            scope.dataset,
            scope.models,
            request.model,
            day=request.day,
            touched=scope.spends,
            last_days={
                segment: runs.get(SHARED, {}) | runs.get(segment or request.segment or SHARED, {})
                for segment in segments
            },
        )
        # With a limit to run at, the budget decision has the word, and a refusal is recorded.
        if (noise := noise or model.max_noise_multiplier) is None:
            raise InputError(
                f'models.{request.model}.noise_multiplier is "auto", but no noise lets the budget '
                f"of {scope.state.name} last: its other models and statistics use it up. "
                "`dp-gate plan` shows what each takes. With a max_noise_multiplier, it runs at "
                "that noise for as long as it fits."
            )
        noises.append(noise)
    return min(max(noises), model.max_noise_multiplier or schedule.MAX_NOISE)


def _levy(
    request: Request, model: Model, mechanisms: Mapping[str, Mechanism], scope: _Scope
) -> Levy:
    reach, paying = scope.reach, scope.spends
    price = Price.of(list(mechanisms.values()), {spend.terms.order for _, _, spend in paying})
    short = _short(paying, request.model, model, price)
    trimmed: list[Window] = []
    if short and model.on_exhausted == "trim" and request.rows == "handed_out":
        broke = {cohort for _, cohort, _ in short}
        gone = days.runs(d for d in days.each(reach) if scope.dataset.payer(d).first in broke)
        kept = [part for window in reach for part in days.without(window, gone)]
        if days.overlap(kept, [scope.window]):
            reach, trimmed, short = kept, gone, []
            paying = [found for found in paying if found[1] not in broke]
    return Levy(scope=scope, price=price, reach=reach, trimmed=trimmed, paying=paying, short=short)


def _short(paying: Touched, name: str, model: Model, price: Price) -> Touched:
    short, terms = [], None
    for found in paying:
        spend = found[2]
        if spend.terms is not terms:
            terms = spend.terms
            renyi, delta, own = _clear_of_limits(terms, model.share or 1.0)
        spent, cost = spend.renyi_by_model, price.renyi[spend.terms.order]
        clear = (
            sum(spent.values()) + cost <= renyi
            and spend.delta_units + price.delta <= delta
            and spent.get(name, 0) + cost <= own
        )
        if not clear and _limit(spend.plus(name, price), name, model):
            short.append(found)
    return short


@functools.lru_cache(maxsize=1024)
def _clear_of_limits(terms: Terms, share: float) -> tuple[int, int, int]:
    """Totals, in units, up to which a cohort fits whatever :func:`_limit` rounds."""
    renyi = terms.capacity - 1e-9 * (terms.epsilon + abs(terms.capacity))
    return to_units(renyi), to_units(terms.delta_capacity * (1 - 1e-9)), to_units(renyi * share)


def _bill(request: Request, model: Model, levy: Levy) -> Bill:
    scope, name = levy.scope, request.model
    paid = [(segment, cohort, s.plus(name, levy.price)) for segment, cohort, s in levy.paying]
    charge = Charge(
        dataset=scope.state.id,
        segment=scope.segment,
        cohorts=payers(scope.dataset, levy.reach),
        reach=levy.reach,
        terms=scope.fresh,
        price=levy.price,
        after=reading_after(scope.state, scope.dataset, paid),
    )
    shortfall = None
    if levy.short:
        segment, cohort, before = max(levy.short, key=lambda f: f[2].plus(name, levy.price).used)
        after = before.plus(name, levy.price)
        budget = before.terms.epsilon, before.terms.delta
        shortfall = Shortfall(
            dataset=scope.state.name,
            limit=_limit(after, name, model) or "budget",
            spent=Reading.of([(segment, cohort, before)], *budget),
            would_reach=Reading.of([(segment, cohort, after)], *budget),
        )
    return Bill(
        dataset=scope.state.name,
        window=scope.window,
        charge=charge,
        trimmed=levy.trimmed,
        shortfall=shortfall,
    )


def _limit(after: Spend, name: str, model: Model) -> Literal["budget", "delta", "share"] | None:
    """The limit that a cohort would pass, if any."""
    if not after.fits:
        return "budget" if after.rho > after.terms.capacity or not after.delta_units else "delta"
    return "share" if model.share is not None and after.used_by(name) > model.share else None
