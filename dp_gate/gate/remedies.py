"""What would get an over-budget release admitted. Each answer is put to the gate's decision."""

from dataclasses import replace
from datetime import date

from dp_gate.days import shift
from dp_gate.errors import InputError
from dp_gate.gate.quote import Levy, assess
from dp_gate.gate.request import Remedies, Request
from dp_gate.ledger import fold
from dp_gate.ledger.state import Books, DatasetState
from dp_gate.policy import Dataset, Policy, schedule
from dp_gate.retention import evidence


def remedies(books: Books, policy: Policy, request: Request) -> Remedies:
    return Remedies(
        noise_multiplier=_least_noise(books, policy, request),
        window_days=_longest_window(books, policy, request),
        day=_first_day(books, policy, request),
    )


def assume_expired(books: Books, policy: Policy, day: date) -> None:
    """Retire in ``books``, which must be a copy, all that a punctual purge would by ``day``."""
    for name, state in books.live.in_force().items():
        if (dataset := policy.datasets.get(name)) and (due := evidence.due(state, dataset, day)):
            fold.retire(books, state, due, evidence.closing(dataset, state.retired, due))


def over_budget_until(state: DatasetState, dataset: Dataset) -> date | None:
    """The day on which the last live cohort that is past its budget is due, if there is one.

    It is ``date.max`` where units never reset.
    """
    over = [cohort for _, cohort, spend in state.spends() if not spend.fits]
    if not over:
        return None
    return date.max if dataset.renewal == "horizon" else dataset.due(dataset.payer(max(over)).last)


def _refusing(books: Books, policy: Policy, request: Request) -> list[Levy]:
    """A dataset in observe mode refuses nothing, so no remedy has to suit it."""
    _, levies = assess(books, policy, request)
    return [levy for levy in levies if levy.short and levy.scope.dataset.mode == "enforce"]


def _fits(books: Books, policy: Policy, request: Request) -> bool:
    try:
        return not _refusing(books, policy, request)
    except InputError:
        return False


def _least_noise(books: Books, policy: Policy, request: Request) -> float | None:
    def fits(noise: float) -> bool:
        return _fits(books, policy.with_model(request.model, noise_multiplier=noise), request)

    if request.mechanisms is not None or not fits(schedule.MAX_NOISE):
        return None
    return schedule.least_noise(fits)


def _longest_window(books: Books, policy: Policy, request: Request) -> int | None:
    low, high = 0, policy.models[request.model].window_days  # low fits, or is 0; high does not
    while high - low > 1:
        middle = (low + high) // 2
        fits = _fits(books, policy.with_model(request.model, window_days=middle), request)
        low, high = (middle, high) if fits else (low, middle)
    return low or None


def _first_day(books: Books, policy: Policy, request: Request) -> date | None:
    """Assuming that nothing else is charged meanwhile, and that cohorts expire when due."""
    model = policy.models[request.model]
    ends = [request.day]
    for name in model.datasets:
        dataset = policy.datasets[name]
        if dataset.renewal != "horizon":
            last = books.live.dataset(name).seen_through(request.day)
            ends.append(dataset.due(dataset.payer(last).last))
    ahead = Books(**books.documents())
    day = request.day
    while day < max(ends):
        day = shift(day, 1)
        assume_expired(ahead, policy, day)
        try:
            refusing = _refusing(ahead, policy, replace(request, day=day))
        except InputError:
            return None
        if not refusing:
            return day
        if model.on_exhausted == "block" and model.noise_multiplier != "auto":
            # Nothing fits until the youngest short cohort has left the window, or has been retired.
            dataset = refusing[0].scope.dataset
            if dataset.renewal == "horizon":
                return None
            cohort = max(cohort for _, cohort, _ in refusing[0].short)
            last = dataset.payer(cohort).last
            stays = model.lag_days + model.window_days + dataset.lookback_days
            everywhere = request.rows == "unseen" or dataset.renewal == "rotation"
            leaves = dataset.due(last) if everywhere else shift(last, stays)
            day = max(day, shift(leaves, -1))
    return None
