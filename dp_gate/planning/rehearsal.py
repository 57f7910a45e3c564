"""Run the schedule on a copy of the books, with the gate's own decisions."""

from dataclasses import dataclass
from datetime import date
from typing import Literal

from dp_gate import days
from dp_gate.accounting.budget import Reading, Spend, Terms
from dp_gate.days import shift
from dp_gate.errors import InputError
from dp_gate.gate.quote import assess
from dp_gate.gate.request import Request
from dp_gate.ledger.state import SHARED, Books, DatasetState
from dp_gate.policy import Policy
from dp_gate.retention import evidence

Outcome = Literal["admitted", "trimmed", "refused"]
Rows = Literal["handed_out", "listed", "unseen"]


@dataclass(kw_only=True)
class Track:
    """The runs of one model, or of one segment's model."""

    model: str
    segment: str | None
    earliest: date
    """The first day on which its window holds a cohort."""
    last: date | None
    every_days: int
    rows: Rows

    def next_run(self, start: date) -> date:
        """Its first scheduled day from ``start`` on. A missed run does not move the later ones."""
        start = max(start, self.earliest)
        if self.last is None:
            return start
        periods = max(1, -((self.last - start).days // self.every_days))
        return shift(self.last, periods * self.every_days)


class Rehearsal:
    """One dataset, with those that unions tie to it, from the ledger's state onwards."""

    def __init__(self, books: Books, policy: Policy, dataset: str) -> None:
        self.policy = policy
        # No run that lies ahead reaches a retired cohort, so their spend stays behind.
        self.books = Books(books.documents()["live"])
        self.states = {name: self._state(name) for name in _tied(policy, dataset)}
        self.tracks = [
            self._track(name, segment)
            for name, model in policy.models.items()
            if model.datasets[0] in self.states
            for segment in self._segments(name)
        ]

    def reached(self) -> date | None:
        """The latest day that was run, refused or scanned for. Rows may be dated later."""
        found: list[date] = []
        for name, state in self.states.items():
            found += [day for runs in state.last_runs.values() for day in runs.values()]
            found += [source.day for source in state.sources.values()]
            found += filter(None, [state.latest_refused])
            found += [self.policy.datasets[name].due(gone.last) for gone in state.retired]
        return max(found, default=None)

    def over_budget(self, name: str) -> bool:
        return not all(spend.fits for _, _, spend in self.states[name].spends())

    def expire(self, day: date) -> None:
        """Retire what a punctual purge would by ``day``."""
        for name, state in self.states.items():
            dataset = self.policy.datasets[name]
            if due := evidence.due(state, dataset, day):
                closed = evidence.closing(dataset, state.retired, due)
                state.retired = days.merge([*state.retired, *due])
                state.closed = days.merge([*state.closed, *closed])
                for table in state.cohorts.values():
                    for cohort in days.each(closed):
                        table.pop(cohort, None)

    def run(self, track: Track, day: date) -> Outcome:
        """One scheduled run with its trials. In observe mode a refused one is still charged."""
        releases = 1 + self.policy.models[track.model].trials
        outcomes = {self._release(track, day) for _ in range(releases)}
        worst_first: tuple[Outcome, ...] = ("refused", "trimmed", "admitted")
        return next(outcome for outcome in worst_first if outcome in outcomes)

    def reading(self, name: str) -> Reading:
        """The dataset's composed spend. Only the cohorts that lead on some figure are read."""
        leaders: dict[tuple[Terms, int], tuple[int, tuple[str, date, Spend]]] = {}
        for found in self.states[name].spends():
            _, cohort, spend = found
            key, units = (spend.terms, spend.delta_units), sum(spend.renyi_by_model.values())
            most, leader = leaders.setdefault(key, (units, found))
            if units > most or (units == most and cohort < leader[1]):
                leaders[key] = units, found
        budget = self.policy.datasets[name].budget
        return Reading.of((found for _, found in leaders.values()), budget.epsilon, budget.delta)

    def _release(self, track: Track, day: date) -> Outcome:
        request = Request(model=track.model, day=day, rows=track.rows, segment=track.segment)
        try:
            _, levies = assess(self.books, self.policy, request)
        except InputError:  # "auto" finds no noise, which stops the run in the gate too
            return "refused"
        if any(levy.short and levy.scope.dataset.mode == "enforce" for levy in levies):
            return "refused"
        for levy in levies:
            state = levy.scope.state
            for segment, cohort, spend in levy.paying:
                state.cohorts.setdefault(segment, {})[cohort] = spend
                spend.add(track.model, levy.price)
            state.latest_day = max(state.latest_day or day, day)
            state.last_runs.setdefault(track.segment or SHARED, {})[track.model] = day
        if any(levy.short for levy in levies):
            return "refused"
        return "trimmed" if any(levy.trimmed for levy in levies) else "admitted"

    def _state(self, name: str) -> DatasetState:
        """A dataset that waits for `apply` is taken as that would leave it."""
        live, dataset = self.books.live, self.policy.dataset(name)
        known = {state.name: state for state in live.datasets.values()} | live.in_force()
        state = known.get(name) or known.get(dataset.renamed_from or name)
        if state is None:
            state = live.datasets.setdefault(
                name, DatasetState(id=name, name=name, stored_policy={})
            )
        state.name, state.removed = name, False
        return state

    def _segments(self, name: str) -> list[str] | list[None]:
        model = self.policy.models[name]
        declared = self.policy.datasets[model.datasets[0]].segments
        return declared.values if model.per_segment and declared else [None]

    def _track(self, name: str, segment: str | None) -> Track:
        model = self.policy.models[name]
        runs = [
            self.states[dataset].last_runs.get(key, {}).get(name)
            for dataset in model.datasets
            for key in (SHARED, segment or SHARED)
        ]
        first = min(self.policy.datasets[dataset].first_day for dataset in model.datasets)
        return Track(
            model=name,
            segment=segment,
            earliest=shift(first, model.lag_days),
            last=max(filter(None, runs), default=None),
            every_days=model.every_days,
            rows=self._rows(name),
        )

    def _rows(self, name: str) -> Rows:
        """A model is taken to be charged as its latest retrain was, whatever the policy hopes."""
        model = self.policy.models[name]
        ways = {self.states[dataset].last_rows.get(name) for dataset in model.datasets}
        if model.rows == "unseen" or "unseen" in ways:
            return "unseen"
        return "listed" if "listed" in ways else "handed_out"


def _tied(policy: Policy, dataset: str) -> list[str]:
    """A union is charged on all of its datasets or none, so each can stop the others' spend."""
    tied = [dataset]
    for name in tied:
        models = policy.models_of(name).values()
        tied += sorted({other for model in models for other in model.datasets} - set(tied))
    return tied
