"""A model's spend is kept under its name, so a new name must not leave that spend behind."""

from collections.abc import Iterator, Mapping

from dp_gate.accounting.budget import LOST
from dp_gate.errors import InputError
from dp_gate.ledger.state import DatasetState, State
from dp_gate.policy import Policy


def declared(state: State, policy: Policy) -> dict[str, str]:
    """By new name, each ``renamed_from`` that the ledger has not acted on yet."""
    return {
        name: model.renamed_from
        for name, model in policy.models.items()
        if model.renamed_from is not None
        and model.renamed_from != state.stored_models.get(name, {}).get("renamed_from")
    }


def checked(state: State, policy: Policy) -> dict[str, str]:
    """:func:`declared`, provided that each names a model that has left, and names it alone."""
    if not state.datasets:
        return {}
    found = declared(state, policy)
    known = set(state.stored_models).union(*map(_spenders, state.datasets.values()))
    for name, old in found.items():
        if old not in known or old in policy.models or list(found.values()).count(old) > 1:
            raise InputError(
                f"models.{name}.renamed_from: {old} must be a model in the ledger that the "
                "policy no longer has, and it can be renamed only once. If the rename is long "
                "past, delete the key"
            )
    return found


def suspected(state: State, policy: Policy, datasets: Mapping[str, DatasetState]) -> Iterator[str]:
    """What to say of each new model with a share that may be an old one under another name."""
    claimed = {*policy.models, *declared(state, policy).values()}
    for name, model in policy.models.items():
        if model.share is None or model.renamed_from or name in state.stored_models:
            continue
        spenders = {s for d in model.datasets if d in datasets for s in _spenders(datasets[d])}
        if name not in spenders and (gone := sorted(spenders - claimed)):
            yield (
                f"{name} would start on a fresh share, while live spend is left by "
                f'{" and ".join(gone)}. If it is a new name, write renamed_from = "{gone[0]}"'
            )


def _spenders(dataset: DatasetState) -> set[str]:
    spent = (pair for _, _, spend in dataset.spends() for pair in spend.renyi_by_model.items())
    return {model for model, units in spent if units} - {LOST}
