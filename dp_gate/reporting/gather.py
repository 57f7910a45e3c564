"""Put a report's facts together."""

from collections.abc import Collection, Iterator
from importlib.metadata import version

from dp_gate.accounting import tight
from dp_gate.errors import InputError
from dp_gate.gate import Gate
from dp_gate.gate.lineage import WITHDRAWAL
from dp_gate.ledger import in_force
from dp_gate.ledger.state import DatasetState
from dp_gate.policy import Model, Policy
from dp_gate.policy.policy import named
from dp_gate.reporting import audits, card, cautions, previous, totals
from dp_gate.reporting.dataset_card import carried, dataset_card, since
from dp_gate.reporting.private import private_facts
from dp_gate.reporting.view import View, read_view

_REQUIRED = ("fact_at_risk", "adversary")


def gather(
    gate: Gate,
    model: str,
    *,
    release: int | None,
    segment: str | None,
    operator: bool,
    group_sizes: Collection[int],
    cache: bool,
) -> card.Card:
    """With ``cache``, slow figures may be kept in the ledger. Otherwise nothing is written."""
    with gate.ledger.read() as snapshot:
        view = read_view(snapshot, model, release=release, segment=segment, operator=operator)
    settings = _settings(gate.policy, view, model)
    states = _datasets(view, settings)
    _check_segment(view, model, settings, states, segment)
    # The file's words reach the ledger only with the next run; today's report need not wait.
    written = {} if view.past else gate.policy.datasets
    datasets = [
        dataset_card(
            gate.ledger,
            view,
            state,
            written.get(state.name, state.policy).report,
            group_sizes=group_sizes,
            cache=cache,
        )
        for state in states
    ]
    subject, method = _subject(view), _method(datasets)
    segment = subject.segment if subject and view.past else segment
    reported = audits.Reported.of(subject, settings, states)
    charged = (own.model for dataset in datasets for own in dataset.attempts if own.charged)
    facts = card.Card(
        model=model,
        segment=segment,
        ledger=view.books.live.ledger_id,
        entry=view.last.seq,
        at=view.last.at,
        guarantee=totals.largest([dataset.total for dataset in datasets]),
        warnings=[],
        missing=[
            f"datasets.{dataset.name}.report.{key}"
            for dataset in datasets
            for key in _REQUIRED
            if not (getattr(dataset, key) or "").strip()
        ],
        release=subject,
        since=[since(view, s.id) for s in states if carried(view, s.id)] if view.past else None,
        datasets=datasets,
        gaps=[
            card.GapRecord(
                entry=e.seq,
                at=e.at,
                kept=e.body.kept,
                reason=e.body.reason,
                approver=e.body.approver,
            )
            for e in view.gaps
        ],
        withdrawn=list(_withdrawn(view, model, segment)),
        exposure=_exposure(settings),
        audit=audits.latest(view.notes, model, reported),
        refutations=audits.refutations(view.notes, {model, *charged}),
        other_audits=audits.others(view.notes, model, reported),
        planned_trials=settings.trials if settings else 0,
        limits=cautions.limits(datasets),
        method=method,
        previous_report=previous.changes(view.notes, model, segment, subject, method),
        operator=list(private_facts(view, states)) if operator else None,
    )
    warnings = list(cautions.warnings(facts))
    names = [state.name for state in states if state.name in written]
    if in_force.unapplied(view.books.live, gate.policy, names):
        warnings.append(cautions.UNAPPLIED)
    return facts.model_copy(update={"warnings": warnings})


def _settings(policy: Policy, view: View, model: str) -> Model | None:
    """None for a model that only the ledger's releases still know of."""
    models = view.books.live.models() | ({} if view.past else policy.models)
    return models.get(model) if view.subjects else named("model", model, models)


def _datasets(view: View, settings: Model | None) -> list[DatasetState]:
    """Those that the model trains on, and any that reached it through an earlier release."""
    state = view.books.live
    lineage = view.story.with_ancestors(view.subjects)
    ids = [charge.dataset for attempt in lineage for charge in attempt.body.charges]
    known = state.in_force()
    named_ids = [known[n].id for n in (settings.datasets if settings else []) if n in known]
    if not ids and not named_ids:
        raise InputError("the model's dataset is not in force yet; record it with `dp-gate apply`")
    return [state.datasets[key] for key in dict.fromkeys(named_ids + ids)]


def _check_segment(
    view: View, model: str, settings: Model | None, states: list[DatasetState], segment: str | None
) -> None:
    if segment is None or view.subjects:
        return
    if settings is None or not settings.per_segment:
        raise InputError(f"{model} is not a per_segment model, so it takes no segment")
    declared = [v for state in states if (own := state.policy.segments) for v in own.values]
    named("segment", segment, dict.fromkeys(declared))


def _subject(view: View) -> card.Subject | None:
    if not view.subjects:
        return None
    attempt, datasets = view.subjects[-1], view.books.live.datasets
    body, ancestors = attempt.body, view.story.ancestors(attempt)
    root = ancestors[-1] if ancestors else attempt
    return card.Subject(
        release=attempt.number,
        day=body.day,
        segment=body.segment,
        outcome=attempt.outcome,
        rows=body.rows,
        sha256=attempt.end.body.sha256 if attempt.end else None,
        mechanisms=body.mechanisms,
        max_grad_norm=body.max_grad_norm,
        cohorts={datasets[charge.dataset].name: charge.reach for charge in body.charges},
        lineage=[ancestor.number for ancestor in ancestors],
        lineage_began=root.body.day,
        public_weights=root.start.body.public_weights if root.start else None,
        results=attempt.end.body.results if attempt.end else {},
    )


def _withdrawn(view: View, model: str, segment: str | None) -> Iterator[card.Withdrawal]:
    """As of now, even for a past release: a reader must not take a withdrawn model for served."""
    ancestors = {attempt.number for attempt in view.story.with_ancestors(view.subjects)}
    for note in (note for note in view.notes if note.body.topic == WITHDRAWAL):
        attempt = view.story.attempts.get(note.body.release or 0)
        if attempt is None:
            continue
        own = attempt.body.model == model and segment in (None, attempt.body.segment)
        if own or attempt.number in ancestors:
            reason = note.body.data.get("reason")
            yield card.Withdrawal(
                release=attempt.number, day=attempt.body.day, at=note.at, reason=reason
            )


def _exposure(settings: Model | None) -> card.Exposure | None:
    return (
        card.Exposure(**settings.exposure.model_dump()) if settings and settings.exposure else None
    )


def _method(datasets: list[card.DatasetCard]) -> card.Method:
    return card.Method(
        gate="renyi_filter",
        accountant=tight.VERSION,
        version=f"dp-gate {version('dp-gate')}, dp-accounting {version('dp-accounting')}",
        orders={d.name: sorted({frozen.order for frozen in d.frozen}) for d in datasets},
        tight={d.name: d.compositions.tight.method for d in datasets if d.compositions},
    )
