"""Put a policy file in force, with the checks that keep an edit from buying budget."""

from collections.abc import Container
from dataclasses import dataclass

from dp_gate import days
from dp_gate.errors import InputError, NotAppliedError
from dp_gate.figures import delta_text
from dp_gate.ledger import Ledger, Transaction, renames
from dp_gate.ledger.entries import Override, PolicyChange
from dp_gate.ledger.state import DatasetState, State
from dp_gate.policy import Dataset, Policy, checks
from dp_gate.policy.changes import Change, dataset_changes, model_changes, to_stored


@dataclass(frozen=True, kw_only=True)
class Approval:
    """Why something that the gate cannot check is right, and who says so."""

    reason: str
    approver: str

    def __post_init__(self) -> None:
        if not (self.reason.strip() and self.approver.strip()):
            raise InputError("an approval needs both a reason and a named approver")


def apply(
    ledger: Ledger, *, override: str | None, approval: Approval | None, dry_run: bool
) -> list[str]:
    """Returns the differences, a line each."""
    policy = ledger.policy
    if dry_run:
        with ledger.read() as snapshot:
            change = difference(snapshot.state, policy, approval)
            raised = _override(snapshot.state, policy, change, override, approval)
    else:
        with ledger.write() as transaction:
            change = difference(transaction.state, policy, approval)
            raised = _override(transaction.state, policy, change, override, approval)
            _record(transaction, change, raised)
    if raised is None:
        return change.changes
    return [
        *change.changes,
        f"override: cohorts {days.describe(raised.cohorts)} of {override} get ε {raised.epsilon:g}"
        f" (δ {delta_text(raised.delta)}), and are outside the promise from now on",
    ]


def difference(state: State, policy: Policy, approval: Approval | None) -> PolicyChange:
    ids = _identify(state, policy)
    stored = {ids[name]: to_stored(dataset) for name, dataset in policy.datasets.items()}
    leaving = [d for d in state.in_force().values() if d.id not in stored]
    lines, objections = [], []
    for name, key in ids.items():
        # As it is stored, so that a password in a URL does not make a place look like another.
        old, new = state.datasets.get(key), Dataset.model_validate(stored[key])
        if old is None:
            lines.append(f"datasets.{name}: added")
            objections += _against_new(state, name, new, stored, approval)
            continue
        if old.name != name or old.removed:
            lines.append(f"datasets.{name}: continues {old.name}, with all that it has spent")
        changes = dataset_changes(name, old.stored_policy, stored[key])
        lines += map(_explained, changes)
        objections += _against_edit(old, new, changes, approval)
        objections += _against_taking_over(state, old, name, new)
    for old in leaving:
        lines.append(f"datasets.{old.name}: removed")
        if approval is None and next(old.spends(), None):
            objections.append(
                f"{old.name} has live spend. Keep it until its cohorts are reset; if it has a new "
                f'name, write renamed_from = "{old.name}"; to remove it anyway, {_APPROVE}'
            )
    renamed = renames.checked(state, policy)
    lines += [
        f"models.{n}: continues {old}, with all that it has spent" for n, old in renamed.items()
    ]
    if approval is None:
        known = {name: state.datasets[key] for name, key in ids.items() if key in state.datasets}
        doubts = renames.suspected(state, policy, known)
        objections += [f"{doubt}; if not, {_APPROVE}" for doubt in doubts]
    if objections:
        raise NotAppliedError(
            "the policy was not applied:" + "".join(f"\n  {o}" for o in objections)
        )
    models = {name: to_stored(model) for name, model in policy.models.items()}
    new_names = {old: name for name, old in renamed.items()}
    before = {new_names.get(name, name): model for name, model in state.stored_models.items()}
    return PolicyChange(
        names={key: name for name, key in ids.items()},
        datasets={**stored, **{old.id: None for old in leaving}},
        models={**dict.fromkeys(state.stored_models), **models},
        renamed_models=renamed,
        changes=lines + list(map(str, model_changes(before, models))),
        reason=approval.reason if approval else None,
        approver=approval.approver if approval else None,
    )


_APPROVE = "give --reason and --approver"


def _record(transaction: Transaction, change: PolicyChange, raised: Override | None) -> None:
    if change.changes:
        transaction.append(change)
    if raised is not None:
        seq = transaction.append(raised).seq
        name = transaction.state.datasets[raised.dataset].name
        details = {"datasets": [name], "entry": seq, "override": raised}
        transaction.outbox.fire(f"override/{raised.dataset}/{seq}", "override", details)


def _identify(state: State, policy: Policy) -> dict[str, str]:
    """The id of each dataset in the file. A name that was ever in use keeps its history."""
    by_name = {d.name: d.id for d in state.datasets.values()}
    ids = {}
    for name, dataset in policy.datasets.items():
        old = dataset.renamed_from
        if name in by_name:
            ids[name] = by_name[name]
        elif old is None or not state.datasets:
            ids[name] = name if name not in state.datasets else f"{name}#{len(state.datasets)}"
        elif old not in by_name or old in policy.datasets or by_name[old] in ids.values():
            raise InputError(
                f"datasets.{name}.renamed_from: {old} must be a dataset in the ledger that the "
                "policy no longer has, and it can be renamed only once"
            )
        else:
            ids[name] = by_name[old]
    return ids


def _has_history(dataset: DatasetState) -> bool:
    return dataset.latest_day is not None or bool(dataset.registers)


def _against_new(
    state: State, name: str, dataset: Dataset, staying: Container[str], approval: Approval | None
) -> list[str]:
    found = []
    for old in state.datasets.values():
        if not _has_history(old):
            continue
        rename = f'If it is {old.name} under a new name, write renamed_from = "{old.name}"'
        same_place = next(checks.shared_sources(dataset, {old.name: old.policy}), None)
        alike = not old.removed or old.policy.id_columns == dataset.id_columns
        if same_place:
            found.append(f"{name} reads the records of {old.name}, which have spent. {rename}")
        elif old.id not in staying and alike and approval is None:
            found.append(f"{name} takes the place of {old.name}. {rename}; if not, {_APPROVE}")
    return found


def _against_taking_over(
    state: State, known: DatasetState, name: str, dataset: Dataset
) -> list[str]:
    """A name that the ledger knows keeps its own spend, so it cannot take another's records."""
    found = []
    for old in state.datasets.values():
        if old is known or not _has_history(old):
            continue
        was, place = known.policy, {old.name: old.policy}
        moved = any(checks.shared_sources(dataset, place))
        renamed = dataset.renamed_from == old.name != was.renamed_from
        if renamed or (moved and not any(checks.shared_sources(was, place))):
            found.append(
                f"{name} would take over the records of {old.name}, which have spent, but the "
                f"ledger knows {name} as another dataset. Rename {old.name} to an unused name"
            )
    return found


def _against_edit(
    old: DatasetState, new: Dataset, changes: list[Change], approval: Approval | None
) -> list[str]:
    if not _has_history(old):
        return []
    found = []
    was = old.policy
    for key, before, after in (
        ("first_day", was.first_day, new.first_day),
        ("unit.renewal", was.renewal, new.renewal),
        ("unit.period", was.unit and was.unit.period, new.unit and new.unit.period),
    ):
        if before != after:
            found.append(f"{key} of {old.name} cannot change: its spend is kept by it")
    if approval is None and was.mode == "enforce" != new.mode and any(old.spends()):
        found.append(
            f'mode = "observe" lets the charged cohorts of {old.name} pass their budget; {_APPROVE}'
        )
    for change in changes if approval is None else []:
        if change.key.endswith((".id_columns", ".unit.columns")):
            found.append(
                f"{change.key} says who is who, and other ids would get a fresh budget. If the "
                f"new columns hold the same ids, {_APPROVE}"
            )
    return found


def _explained(change: Change) -> str:
    frozen = ".budget." in change.key or change.key.endswith(".order")
    return f"{change} (for cohorts not yet charged)" if frozen else str(change)


def _override(
    state: State, policy: Policy, change: PolicyChange, name: str | None, approval: Approval | None
) -> Override | None:
    if name is None:
        return None
    budget = policy.dataset(name).budget
    if approval is None:
        raise InputError(f"an override breaks the promise for charged cohorts; {_APPROVE}")
    key = next(key for key, known in change.names.items() if known == name)
    spends = state.datasets[key].spends() if key in state.datasets else iter(())
    lower = {
        c for _, c, s in spends if s.terms.epsilon < budget.epsilon or s.terms.delta < budget.delta
    }
    if not lower:
        raise InputError(
            f"no live cohort of {name} has a smaller budget than the policy's; raise "
            f"datasets.{name}.budget first"
        )
    return Override(
        dataset=key,
        cohorts=days.runs(lower),
        epsilon=budget.epsilon,
        delta=budget.delta,
        reason=approval.reason,
        approver=approval.approver,
    )
