"""What the charts show of one dataset. It holds public facts only."""

from collections import Counter
from dataclasses import dataclass
from datetime import date

from dp_gate.accounting.budget import Reading
from dp_gate.accounting.mechanisms import Mechanism
from dp_gate.days import Window
from dp_gate.errors import InputError
from dp_gate.ledger import Ledger, Snapshot, in_force
from dp_gate.ledger.entries import Exhaustion, Refusal, Reset
from dp_gate.ledger.state import Books, DatasetState
from dp_gate.ledger.status import CohortStatus, cohorts_of
from dp_gate.ledger.tight import cached_tight
from dp_gate.planning import Forecast, forecast
from dp_gate.policy import Dataset, Policy
from dp_gate.reporting.story import Attempt, Story

_MOST_PER_REFRESH = 6


@dataclass(frozen=True, kw_only=True)
class Block:
    """A refusal, or a release that only observe mode admitted. Its message is private."""

    entry: int
    day: date
    model: str
    segment: str | None
    reason: str
    refused: bool


@dataclass(frozen=True, kw_only=True)
class Timeline:
    name: str
    policy: Dataset
    readings: dict[date, Reading]
    """The largest composed spend of each day. A backfill counts on the day that it ran."""
    blocks: list[tuple[date, Block]]
    resets: list[date]
    releases: list[tuple[date, Attempt]]
    touched: dict[int, list[Window]]
    """The days that each release was charged to."""
    cohorts: list[CohortStatus]
    now: Reading

    @property
    def latest(self) -> date:
        return max(self.readings, default=self.policy.first_day)


def read_timeline(ledger: Snapshot, story: Story, state: DatasetState) -> Timeline:
    policy = state.policy
    attempts = {attempt.number: attempt for attempt in story.on(state.id) if attempt.charged}
    events: list[tuple[int, date, Reading]] = []
    blocks: dict[int, Block] = {}
    touched: dict[int, list[Window]] = {}
    for number, attempt in attempts.items():
        body, charge = attempt.body, attempt.charge(state.id)
        assert charge is not None
        events.append((number, body.day, charge.after))
        touched[number] = [Window(w.first, policy.payer(w.last).last) for w in charge.cohorts]
        if body.would_refuse:
            about = body.model_dump(include={"day", "model", "segment"})
            blocks[number] = Block(entry=number, reason=body.would_refuse, refused=False, **about)
    for refusal in (e for e in ledger.entries(Refusal) if state.id in e.body.standing):
        events.append((refusal.seq, refusal.body.day, refusal.body.standing[state.id]))
        about = refusal.body.model_dump(include={"day", "model", "segment", "reason"})
        blocks[refusal.seq] = Block(entry=refusal.seq, refused=True, **about)
    resets = {e.seq: e.body for e in ledger.entries(Reset) if e.body.dataset == state.id}
    events += [(seq, reset.day, reset.after) for seq, reset in resets.items()]
    for gap in (e for e in ledger.entries(Exhaustion) if e.body.dataset == state.id):
        terms = gap.body.terms
        epsilon = float("inf") if gap.body.unbounded else terms.epsilon
        spent = Reading(epsilon=epsilon, delta=terms.delta, budget_epsilon=terms.epsilon)
        events.append((gap.seq, gap.body.through, spent))
    if events and state.latest_day:
        events.append((ledger.seq + 1, state.latest_day, state.reading()))

    clock, when, readings = date.min, {}, dict[date, Reading]()
    for seq, day, reading in sorted(events, key=lambda event: event[0]):
        when[seq] = clock = max(clock, day)
        if clock not in readings or reading.epsilon >= readings[clock].epsilon:
            readings[clock] = reading
    return Timeline(
        name=state.name,
        policy=policy,
        readings=readings,
        blocks=[(when[seq], blocks[seq]) for seq in sorted(blocks)],
        resets=[when[seq] for seq in resets],
        releases=[(when[number], attempt) for number, attempt in attempts.items()],
        touched=touched,
        cohorts=cohorts_of(ledger.books, state),
        now=state.reading(),
    )


def outlook(books: Books, policy: Policy, name: str) -> Forecast | None:
    """None where the policy file does not say what will run."""
    if name not in policy.datasets or not policy.models_of(name):
        return None
    if in_force.unapplied(books.live, policy, [name]):
        return None
    try:
        return forecast(books, policy, name)
    except InputError:
        return None


def per_refresh(ledger: Ledger, timeline: Timeline, *, cache: bool) -> list[tuple[date, float]]:
    """The tight ε of single retrains of the model that is retrained most.

    Each distinct setting takes a while, so where there are many, a few are spread over time.
    """
    retrains = [(day, attempt) for day, attempt in timeline.releases if attempt.trains]
    if not retrains or timeline.now.delta >= 1:
        return []
    [(model, _)] = Counter(attempt.body.model for _, attempt in retrains).most_common(1)
    ran: list[tuple[date, tuple[Mechanism, ...]]] = [
        (day, tuple(attempt.body.parsed().values()))
        for day, attempt in retrains
        if attempt.body.model == model
    ]
    distinct = list(dict.fromkeys(mechanisms for _, mechanisms in ran))
    if len(distinct) > _MOST_PER_REFRESH:
        # Powers of two, so that the choice, and so the cache, lasts as the history grows.
        stride = 1 << (len(distinct) // (_MOST_PER_REFRESH - 1)).bit_length()
        distinct = list(dict.fromkeys([*distinct[::stride], ran[-1][1]]))
    figures = {
        each: cached_tight(ledger, [Counter(each)], timeline.now.delta, thorough=cache)[0].epsilon
        for each in distinct
    }
    return [(day, figures[mechanisms]) for day, mechanisms in ran if mechanisms in figures]
