"""One dataset's part of a report."""

from collections import Counter
from collections.abc import Collection, Iterator
from datetime import date
from typing import Any

from dp_gate import days
from dp_gate.accounting.budget import Terms
from dp_gate.accounting.composition import NEGLIGIBLE
from dp_gate.accounting.mechanisms import describe
from dp_gate.days import Window
from dp_gate.ledger import Ledger
from dp_gate.ledger.entries import Entry, Reset
from dp_gate.ledger.state import Books, DatasetState, each_spend
from dp_gate.ledger.tight import schedules
from dp_gate.policy.datasets import Statement
from dp_gate.policy.models import TRAINING
from dp_gate.reporting import card, totals
from dp_gate.reporting.story import Attempt
from dp_gate.reporting.view import View


def carried(view: View, dataset_id: str) -> list[Window]:
    """The cohorts whose records may be in the model, through its own release or an ancestor."""
    charges = (a.charge(dataset_id) for a in view.story.with_ancestors(view.subjects))
    return days.merge(window for charge in charges if charge for window in charge.cohorts)


def dataset_card(
    ledger: Ledger,
    view: View,
    state: DatasetState,
    words: Statement,
    *,
    group_sizes: Collection[int],
    cache: bool,
) -> card.DatasetCard:
    policy, attempts = state.policy, view.story.on(state.id)
    live, retired = list(state.spends()), list(each_spend(view.books.retired(state.id)))
    inside = carried(view, state.id)
    kept = [found for found in retired if days.holds(inside, found[1])]
    total = totals.total(live + kept, policy)

    composed = schedule = alone = None
    if total.delta < 1 and not {"lost_entries", "seeded_noise"} & set(total.outside_promise):
        wanted = live + sorted(kept, key=lambda found: found[2].epsilon)[-1:]
        ran = schedules((a.entry for a in attempts if a.charged), state.id, wanted)
        if found := totals.compositions(ledger, ran, wanted, total.delta, cache=cache):
            composed, schedule = found
        if (subject := _subject(view, state.id)) and composed:
            mechanisms = subject.body.parsed().values()
            alone = totals.per_refresh(ledger, mechanisms, total.delta, cache=cache)
    groups = []
    if policy.unit is None and total.order is not None:
        releases = composed.tight.releases if composed else 0
        groups = totals.groups(total, schedule, releases, group_sizes)

    records = policy.unit.units_per_window if policy.unit else policy.records
    erasures = [entry.at for entry in view.erasures if entry.body.dataset == state.id]
    resets = [entry for entry in view.resets if entry.body.dataset == state.id]
    # While one source keeps its history, no record is known to be deleted.
    kinds = [view.scans[seq].expiry for entry in resets for seq in entry.body.evidence.values()]
    kinds += [source.expiry for source in policy.sources.values()]
    return card.DatasetCard.model_validate(
        {
            "name": state.name,
            "mode": policy.mode,
            "retention_days": policy.retention_days,
            "expiry": "excluded" if "excluded" in kinds else "deleted",
            "returned": state.returned(),
            "unit": totals.unit(policy, totals.total(live + retired, policy), state.latest_day),
            "total": total,
            "live": totals.total(live, policy),
            "worst_retired": totals.total(retired, policy) if retired else None,
            "segments": {
                name: totals.total(totals.of_segment(live + kept, name), policy)
                for name in (policy.segments.values if policy.segments else [])
            },
            "outside_promise": totals.marked_cohorts(live + retired),
            "frozen": _frozen(live),
            "estimated_records": records,
            "delta_times_records": total.delta * records,
            "delta_negligible": total.delta * records <= NEGLIGIBLE,
            "advantage": totals.advantage(total),
            "compositions": composed,
            "per_refresh": alone,
            "groups": groups,
            "live_releases": sum(state.live_releases.values()),
            "unseen_releases": sum(a.body.rows in ("unseen", "imported") for a in attempts),
            "attempts": _attempts(view, state.id, attempts),
            "resets": [_reset(view, entry) for entry in resets],
            "overrides": [
                {"entry": e.seq, "at": e.at}
                | _fields(e.body, "cohorts epsilon delta reason approver")
                for e in view.overrides
                if e.body.dataset == state.id
            ],
            "marked_releases": list(_marked(attempts)),
            "last_erasure": max(erasures, default=None),
            "forbidden_features": policy.forbidden_features,
        }
        | words.model_dump()
    )


def since(view: View, dataset_id: str) -> card.Since:
    state, inside = view.now.live.datasets[dataset_id], carried(view, dataset_id)
    charges = (attempt.charge(dataset_id) for attempt in view.later)
    return card.Since(
        dataset=state.name,
        releases=sum(1 for charge in charges if charge and days.overlap(charge.cohorts, inside)),
        total=totals.total(_spends(view.now, state, inside), state.policy),
    )


def _spends(books: Books, state: DatasetState, cohorts: list[Window]) -> totals.Spends:
    every = [*state.spends(), *each_spend(books.retired(state.id))]
    return [found for found in every if days.holds(cohorts, found[1])]


def _subject(view: View, dataset_id: str) -> Attempt | None:
    own = [attempt for attempt in view.subjects if attempt.charged and attempt.charge(dataset_id)]
    return own[-1] if own else None


def _fields(body: object, names: str) -> dict[str, Any]:
    return {name: getattr(body, name) for name in names.split()}


def _frozen(live: totals.Spends) -> list[card.Frozen]:
    held: dict[Terms, list[date]] = {}
    for _, cohort, spend in sorted(live, key=lambda found: found[1]):
        held.setdefault(spend.terms, []).append(cohort)
    return [
        card.Frozen(cohorts=days.runs(cohorts), **_fields(terms, "epsilon delta order"))
        for terms, cohorts in held.items()
    ]


def _attempts(view: View, dataset_id: str, attempts: list[Attempt]) -> list[card.Attempts]:
    refusals = [entry.body for entry in view.refusals if dataset_id in entry.body.standing]
    found = []
    for model in sorted({a.body.model for a in attempts} | {r.model for r in refusals}):
        own = [attempt for attempt in attempts if attempt.body.model == model]
        charged = [attempt for attempt in own if attempt.charged]
        trainings = [(a.body.day, a.body.segment) for a in charged if a.trains]
        names = (n for a in charged if a.body.rows != "imported" for n in a.body.mechanisms)
        results = (pair for a in charged if a.end for pair in a.end.body.results.items())
        evaluations = {"evaluation", *(n for n, r in results if r.get("kind") == "evaluation")}
        noisy = Counter(name for name in names if name != TRAINING)
        found.append(
            card.Attempts(
                model=model,
                charged=len(charged),
                outcomes=Counter(attempt.outcome for attempt in own),
                refused=Counter(r.reason for r in refusals if r.model == model),
                repeated_trainings=len(trainings) - len(set(trainings)),
                evaluations={name: n for name, n in noisy.items() if name in evaluations},
                statistics={name: n for name, n in noisy.items() if name not in evaluations},
            )
        )
    return found


def _reset(view: View, entry: Entry[Reset]) -> card.ResetRecord:
    evidence = [
        card.Evidence(source=source, entry=seq, day=view.scans[seq].day)
        for source, seq in entry.body.evidence.items()
    ]
    return card.ResetRecord(
        entry=entry.seq, day=entry.body.day, cohorts=entry.body.cohorts, evidence=evidence
    )


def _marked(attempts: list[Attempt]) -> Iterator[dict[str, Any]]:
    for attempt in attempts:
        body = attempt.body
        applies = {
            "declared": body.declared or body.rows == "imported",
            "imported": body.rows == "imported",
            "seeded_noise": attempt.seeded,
            "would_refuse": body.would_refuse is not None,
        }
        if attempt.charged and any(applies.values()):
            yield _fields(body, "model day segment would_refuse") | {
                "release": attempt.number,
                "mechanisms": [describe(mechanism) for mechanism in body.parsed().values()],
                "marks": [mark for mark, holds in applies.items() if holds],
            }
