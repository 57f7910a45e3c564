"""Apply an entry to the state. This is the only code that changes it."""

import hashlib
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from datetime import date

from dp_gate import days
from dp_gate.accounting.budget import Spend, Terms
from dp_gate.days import Window
from dp_gate.ledger import entries as e
from dp_gate.ledger.state import (
    SHARED,
    Books,
    DatasetState,
    OpenRelease,
    Register,
    SourceState,
    each_spend,
    touched,
)


def apply(books: Books, entry: e.Entry[e.Body]) -> None:
    state, body = books.live, entry.body
    match body:
        case e.Init():
            state.ledger_id = body.ledger_id
        case e.PolicyChange():
            _change_policy(books, body)
        case e.Override():
            _override(state.datasets[body.dataset], body)
        case e.Release():
            _release(books, entry.seq, body)
        case e.Start():
            _start(books, body)
        case e.End():
            ended = state.open.pop(body.release)
            for charge in ended.charges if body.outcome == "void" else []:
                _charge(books, entry.seq, ended.model, charge, -1)
        case e.Binding():
            dataset = state.datasets[body.dataset]
            register = dataset.registers.setdefault(body.register_name, Register())
            for block in body.blocks:
                extend(register, block)
            _see(dataset, body.latest_day)
        case e.Scan():
            _scan(state.datasets[body.dataset], entry, body)
        case e.Reset():
            state.datasets[body.dataset].resets += 1
            retire(books, state.datasets[body.dataset], body.cohorts, body.closed)
        case e.Erasure():
            state.datasets[body.dataset].erasure = entry.seq
        case e.Gap():
            state.gaps.append((body.kept, entry.seq))
            state.lost_heads += body.heads
            state.open.clear()
            for dataset in state.datasets.values():
                dataset.sources.clear()
        case e.Exhaustion():
            dataset = state.datasets[body.dataset]
            for spend in _stored(books, dataset, None, body.cohorts, body.terms, entry.seq):
                # An override may be among the lost entries.
                spend.terms = _raised(spend.terms, body.terms.epsilon, body.terms.delta)
                spend.exhaust(unbounded=body.unbounded)
            _see(dataset, body.through)
        case e.Refusal():
            for dataset in (state.datasets[key] for key in body.standing):
                dataset.latest_refused = max(dataset.latest_refused or body.day, body.day)
        case e.Note():
            pass


def extend(register: Register, block: e.BlockInfo) -> None:
    link = f"{register.digest} {block.records} {block.low} {block.high} {block.sha256}"
    register.digest = hashlib.sha256(link.encode()).hexdigest()
    register.blocks += 1
    register.records += block.records


def _see(dataset: DatasetState, day: date | None) -> None:
    if day is not None:
        dataset.latest_day = max(dataset.latest_day or day, day)


def _change_policy(books: Books, change: e.PolicyChange) -> None:
    state = books.live
    for key, stored in change.datasets.items():
        if stored is None:
            state.datasets[key].removed = True
            continue
        name = change.names[key]
        new = DatasetState(id=key, name=name, stored_policy=stored)
        dataset = state.datasets.setdefault(key, new)
        before = dataset.stored_policy["sources"]
        # A scan says nothing of a source that has since been pointed elsewhere.
        dataset.sources = {
            source: seen
            for source, seen in dataset.sources.items()
            if before.get(source) == stored["sources"].get(source)
        }
        dataset.name, dataset.stored_policy, dataset.removed = name, stored, False
    models = state.stored_models | change.models
    state.stored_models = {name: model for name, model in models.items() if model is not None}
    for name, old in change.renamed_models.items():
        _rename_model(books, old, name)


def _rename_model(books: Books, old: str, new: str) -> None:
    for dataset in books.live.datasets.values():
        for _, _, spend in [*dataset.spends(), *each_spend(books.retired(dataset.id))]:
            if old in (spent := spend.renyi_by_model):
                spent[new] = spent.pop(old) + spent.get(new, 0)
        for runs in dataset.last_runs.values():
            if old in runs:
                runs[new] = max(runs.pop(old), runs.get(new, date.min))
        if old in dataset.last_rows:
            dataset.last_rows.setdefault(new, dataset.last_rows.pop(old))
    for release in books.live.open.values():
        if release.model == old:
            release.model = new  # a void takes the charge back from where it now stands


def _override(dataset: DatasetState, body: e.Override) -> None:
    for _, cohort, spend in dataset.spends():
        if days.holds(body.cohorts, cohort):
            spend.promised = spend.promised or spend.terms
            spend.terms = _raised(spend.terms, body.epsilon, body.delta)


def _raised(terms: Terms, epsilon: float, delta: float) -> Terms:
    return replace(terms, epsilon=max(terms.epsilon, epsilon), delta=max(terms.delta, delta))


def _release(books: Books, seq: int, release: e.Release) -> None:
    for charge in release.charges:
        dataset = books.live.datasets[charge.dataset]
        for spend in _charge(books, seq, release.model, charge, 1):
            spend.unseen |= release.rows in ("unseen", "imported")
        _see(dataset, release.day)
        if "training" in release.mechanisms or release.rows == "imported":
            runs = dataset.last_runs.setdefault(release.segment or SHARED, {})
            runs[release.model] = max(runs.get(release.model, release.day), release.day)
            if release.rows != "imported":
                dataset.last_rows[release.model] = release.rows
    if release.rows == "handed_out":
        books.live.open[seq] = OpenRelease(
            model=release.model, day=release.day, charges=release.charges
        )


def _charge(books: Books, seq: int, model: str, charge: e.Charge, times: int) -> list[Spend]:
    dataset = books.live.datasets[charge.dataset]
    spends = list(_stored(books, dataset, charge.segment, charge.cohorts, charge.terms, seq))
    for spend in spends:
        spend.add(model, charge.price, times)
    dataset.releases += times
    if any(days.without(window, dataset.closed) for window in charge.cohorts):
        span = f"{charge.cohorts[0].first}/{charge.cohorts[-1].last}"
        dataset.live_releases[span] = dataset.live_releases.get(span, 0) + times
    return spends


def _stored(
    books: Books,
    dataset: DatasetState,
    segment: str | None,
    cohorts: list[Window],
    fresh: Terms,
    seq: int,
) -> Iterator[Spend]:
    """The spends that a charge touches, each put in its table."""
    live = [part for window in cohorts for part in days.without(window, dataset.closed)]
    tables = [(dataset.cohorts, live)]
    if closed := days.overlap(cohorts, dataset.closed):
        tables.append((books.retired(dataset.id), closed))
    for table, windows in tables:
        for name, cohort, spend in list(touched(table, segment, days.each(windows), fresh)):
            if not spend.since:
                spend.since = seq
                if name != SHARED:
                    table.setdefault(SHARED, {})[cohort] = spend.copy()
            table.setdefault(name, {})[cohort] = spend
            yield spend


def _start(books: Books, start: e.Start) -> None:
    release = books.live.open[start.release]
    if not start.private and (release.start is None or release.start.private):
        for c in release.charges:
            dataset = books.live.datasets[c.dataset]
            for spend in _stored(books, dataset, c.segment, c.cohorts, c.terms, start.release):
                spend.seeded += 1
    release.start = start


def _scan(dataset: DatasetState, entry: e.Entry[e.Body], scan: e.Scan) -> None:
    before = dataset.sources.get(scan.source)
    dataset.sources[scan.source] = SourceState(
        seq=entry.seq,
        at=entry.at,
        day=max(before.day, scan.day) if before else scan.day,
        latest=scan,
        readable=scan if scan.problem is None else before.readable if before else None,
    )
    _see(dataset, scan.day)


def retire(
    books: Books, dataset: DatasetState, cohorts: list[Window], closed: list[Window]
) -> None:
    dataset.retired = days.merge([*dataset.retired, *cohorts])
    dataset.closed = days.merge([*dataset.closed, *closed])
    for segment, cohort, _ in list(dataset.spends()):
        if days.holds(closed, cohort):
            spend = dataset.cohorts[segment].pop(cohort)
            books.retired(dataset.id).setdefault(segment, {})[cohort] = spend
    live = sorted(cohort.isoformat() for cohort in dataset.cohorts.get(SHARED, {}))

    def touches_live(span: str) -> bool:
        first, last = span.split("/")
        at = bisect_left(live, first)
        return at < len(live) and live[at] <= last

    dataset.live_releases = {s: n for s, n in dataset.live_releases.items() if touches_live(s)}
