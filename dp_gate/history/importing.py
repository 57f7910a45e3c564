"""Charge past releases, whatever that does to the budget: all of them, or none."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from os import PathLike
from pathlib import Path

from dp_gate import days
from dp_gate.accounting.budget import Price, Reading
from dp_gate.accounting.mechanisms import Claimed, NoPrivacy, to_stored
from dp_gate.days import Window, shift
from dp_gate.errors import NotAppliedError
from dp_gate.figures import counted
from dp_gate.gate.quote import payers, reading_after, spends_of
from dp_gate.gate.remedies import over_budget_until
from dp_gate.history.past import Past, parse
from dp_gate.history.table import read_sheet
from dp_gate.ledger import Ledger, Snapshot, Transaction, fold, in_force
from dp_gate.ledger.entries import Charge, Entry, PolicyChange, Release, Reset
from dp_gate.ledger.state import Books
from dp_gate.policy import Policy, schedule
from dp_gate.records.times import DateOrder


@dataclass(frozen=True, kw_only=True)
class Standing:
    """A dataset once the import is in it."""

    reading: Reading
    over_budget: bool
    over_budget_ends: date | None
    """The day on which the last cohort that is over budget is due. None if units never reset."""


@dataclass(frozen=True, kw_only=True)
class Imported:
    dry_run: bool
    imported: int
    already_imported: int
    before_first_day: int
    """Releases that could hold no record of any cohort, and so are not recorded."""
    datasets: dict[str, Standing]
    notes: list[str]


def import_history(
    ledger: Ledger,
    file: str | PathLike[str],
    *,
    dry_run: bool = False,
    model: str | None = None,
    dataset: str | None = None,
    day: date | str | None = None,
    window_days: int | None = None,
    lag_days: int | None = None,
    run_id: str | None = None,
    date_order: DateOrder | None = None,
) -> Imported:
    """Record the releases in a CSV or JSON file, or in an Opacus accountant's saved state.

    The arguments from ``model`` to ``run_id`` fill in what the file leaves blank. A release that
    is already imported is passed over, so a file that has grown can be imported again.
    """
    path, policy = Path(file), ledger.policy
    stated: dict[str, object] = {"model": model, "dataset": dataset, "id": run_id}
    stated |= {"window_days": window_days, "lag_days": lag_days}
    defaults = {key: value for key, value in stated.items() if value is not None}
    if day is not None:
        defaults["day"] = days.logical_day(day)
    sheet = read_sheet(path)
    # By day, so that a release without a window is not charged to cohorts of later rows.
    past = sorted(parse(path, sheet.rows, policy, defaults, date_order), key=lambda one: one.day)
    names = list(dict.fromkeys(name for one in past for name in one.datasets))
    with ledger.read() if dry_run else ledger.write() as view:
        if waiting := in_force.unapplied(view.state, policy, names):
            raise NotAppliedError(f"nothing was imported: {waiting}")
        touching = [one for one in past if _touches(policy, one)]
        new = [(one, token) for one, token in _tokens(view, touching) if not view.with_token(token)]
        notes = list(_notes(view, policy, [one for one, _ in new]))
        if new and isinstance(view, Transaction):
            in_force.record_harmless(view, policy, names)
        resets = list(view.entries(Reset)) if new else []
        for one, token in new:
            release = _release(view.books, policy, one, resets, path.name)
            if isinstance(view, Transaction):
                view.append(release, token=token)
            else:
                at = datetime.fromtimestamp(view.now, UTC)
                fold.apply(view.books, Entry(seq=view.seq + 1, at=at, actor="", body=release))
        standings = {name: _standing(view.books, policy, name) for name in names}
    if sheet.ignored:
        notes.append(f"These columns were not read: {', '.join(map(repr, sheet.ignored))}.")
    return Imported(
        dry_run=dry_run,
        imported=len(new),
        already_imported=len(touching) - len(new),
        before_first_day=len(past) - len(touching),
        datasets=standings,
        notes=notes,
    )


def _touches(policy: Policy, past: Past) -> list[str]:
    """The datasets in which a record, or a unit that stays, may have been in the release."""
    last = past.window.last if past.window else past.day
    datasets = {name: policy.datasets[name] for name in past.datasets}
    return [name for name, d in datasets.items() if d.payer(last).last >= d.first_day]


def _tokens(view: Snapshot, past: Sequence[Past]) -> Iterator[tuple[Past, str]]:
    """A release is known by what it says, and by how many like it come before it in its file."""
    seen = Counter[str]()
    first_names: dict[str, str] = {}  # renaming a model must not make its past look new
    for change in view.entries(PolicyChange):
        renamed = change.body.renamed_models
        first_names |= {new: first_names.get(old, old) for new, old in renamed.items()}
    for one in past:
        model = first_names.get(one.model, one.model)
        facts = [
            sorted(view.state.dataset(name).id for name in one.datasets),
            [one.id, model.casefold(), str(one.day), one.segment, str(one.window)],
            [to_stored(mechanism) for mechanism in one.mechanisms.values()],
        ]
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
        seen[digest] += 1
        yield one, f"import/{digest}/{seen[digest]}"


def _release(
    books: Books, policy: Policy, past: Past, resets: list[Entry[Reset]], file: str
) -> Release:
    charges = [_charge(books, policy, past, name, resets) for name in _touches(policy, past)]
    context = {"imported_from": f"{file}, {past.place}"}
    context |= {"run_id": past.id} if past.id else {}
    context |= {"accountant": "opacus"} if past.from_opacus else {}
    return Release(
        model=past.model,
        day=past.day,
        segment=past.segment,
        mechanisms={name: to_stored(mechanism) for name, mechanism in past.mechanisms.items()},
        charges=charges,
        rows="imported",
        declared=True,
        context=context,
    )


def _charge(
    books: Books, policy: Policy, past: Past, name: str, resets: list[Entry[Reset]]
) -> Charge:
    """Retired cohorts pay too: they were live when it ran, and their lifetime ε is reported."""
    state, dataset = books.live.dataset(name), policy.datasets[name]
    if past.window:
        first = max(dataset.first_day, shift(past.window.first, -dataset.lookback_days))
        reach, segment = [Window(first, max(first, past.window.last))], past.segment
    else:
        # Any record may have been among the rows, unless its expiry was confirmed by then.
        last = max(dataset.first_day, state.seen_through(past.day))
        earlier = (r.body for r in resets if r.body.dataset == state.id and r.at.date() < past.day)
        gone = [window for reset in earlier for window in reset.cohorts]
        reach, segment = days.without(Window(dataset.first_day, last), days.merge(gone)), None
    fresh = schedule.new_terms(dataset, policy.models_of(name))
    cohorts = payers(dataset, reach)
    spends = spends_of(books, state, segment, cohorts, fresh)
    price = Price.of(past.mechanisms.values(), {spend.terms.order for _, _, spend in spends})
    paid = [(part, cohort, spend.plus(past.model, price)) for part, cohort, spend in spends]
    return Charge(
        dataset=state.id,
        segment=segment,
        cohorts=cohorts,
        reach=reach,
        terms=fresh,
        price=price,
        after=reading_after(state, dataset, paid),
    )


def _standing(books: Books, policy: Policy, name: str) -> Standing:
    state = books.live.dataset(name)
    until = over_budget_until(state, policy.datasets[name])
    ends = None if until == date.max else until
    return Standing(reading=state.reading(), over_budget=until is not None, over_budget_ends=ends)


def _notes(view: Snapshot, policy: Policy, new: list[Past]) -> Iterator[str]:
    """What the user should know before a charge that cannot be taken back."""
    if not new:
        return
    known = {(entry.body.model, entry.body.day) for entry in view.entries(Release)}
    claims = [one for one in new if any(isinstance(m, Claimed) for m in one.mechanisms.values())]
    remarks = {
        "no window is stated, so every cohort up to its day or the ledger's latest pays. Give "
        "window_days if you know it": [one for one in new if one.window is None],
        "only (ε, δ) is known, which is charged as the worst mechanism with that claim. "
        "sample_rate, noise_multiplier and steps would cost far less": claims,
        "a δ is claimed, but budget.delta_share sets none aside, so its cohorts are over budget. "
        "The share is frozen at a cohort's first charge": [
            one
            for one in claims
            if any(mechanism.delta for mechanism in one.mechanisms.values())
            and not all(policy.datasets[name].budget.delta_share for name in one.datasets)
        ],
        "there was no privacy, so its cohorts are unbounded until they are reset": [
            one for one in new if NoPrivacy() in one.mechanisms.values()
        ],
        "the figures are Opacus's own. Its sample rate and divisor follow the private row count, "
        "and it accounts for Poisson sampling even where that was off; no ε here covers either": [
            one for one in new if one.from_opacus
        ],
        "the ledger already has a release of that model on that day, and this is charged as "
        "another": [one for one in new if (one.model, one.day) in known],
        "the model is not in the policy, so no model's share pays": [
            one for one in new if one.model not in policy.models
        ],
    }
    for text, releases in remarks.items():
        if releases:
            yield f"For {counted(len(releases), 'release')} (first: {releases[0].place}), {text}."
