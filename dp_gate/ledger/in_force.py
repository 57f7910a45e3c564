"""Keep the policy in force in step with the file, as far as that needs nobody's say."""

from collections.abc import Collection

from dp_gate.ledger import renames
from dp_gate.ledger.entries import PolicyChange
from dp_gate.ledger.state import State
from dp_gate.ledger.transaction import Transaction
from dp_gate.policy import Policy
from dp_gate.policy.changes import Change, dataset_changes, model_changes, to_stored


def unapplied(state: State, policy: Policy, datasets: Collection[str]) -> str | None:
    """What to tell the user if the file changes ``datasets`` in a way that waits for `apply`."""
    waiting = [str(change) for change in _changes(state, policy, datasets) if change.guarded]
    waiting += [
        f"models.{name}: renamed from {old}"
        for name, old in renames.declared(state, policy).items()
        if _trains_on(policy.models[name].dataset, datasets)
    ]
    ours = {name: dataset for name, dataset in state.in_force().items() if name in datasets}
    waiting += renames.suspected(state, policy, ours)
    if not waiting:
        return None
    return (
        f"the policy file differs from the policy in force ({'; '.join(waiting)}). "
        "Undo the edit, or record it with `dp-gate apply`"
    )


def record_harmless(transaction: Transaction, policy: Policy, datasets: Collection[str]) -> None:
    """Record the changes to ``datasets`` and their models, once none is :func:`unapplied`."""
    state = transaction.state
    new = {n: to_stored(m) for dataset in datasets for n, m in policy.models_of(dataset).items()}
    old = {
        name: stored
        for name, stored in state.stored_models.items()
        if name in new or (name not in policy.models and _trains_on(stored["dataset"], datasets))
    }
    if changes := _changes(state, policy, datasets) + model_changes(old, new):
        ids = {name: state.dataset(name).id for name in datasets}
        transaction.append(
            PolicyChange(
                names={key: name for name, key in ids.items()},
                datasets={key: to_stored(policy.datasets[name]) for name, key in ids.items()},
                models={n: new.get(n) for n in {**old, **new} if old.get(n) != new.get(n)},
                changes=list(map(str, changes)),
            )
        )


def _trains_on(own: str | list[str], datasets: Collection[str]) -> bool:
    return any(name in datasets for name in ([own] if isinstance(own, str) else own))


def _changes(state: State, policy: Policy, datasets: Collection[str]) -> list[Change]:
    stored = {name: dataset.stored_policy for name, dataset in state.in_force().items()}
    return [
        change
        for name in datasets
        for change in dataset_changes(name, stored.get(name), to_stored(policy.datasets[name]))
    ]
