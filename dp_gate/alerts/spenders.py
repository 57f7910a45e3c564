"""Who spent a dataset's budget."""

from dp_gate.figures import percent
from dp_gate.ledger.state import DatasetState


def shares(dataset: DatasetState) -> dict[str, float]:
    """Each model's share of the budget of the live cohort that has used most, largest first."""
    worst = max((spend for _, _, spend in dataset.spends()), key=lambda s: s.used, default=None)
    if worst is None:
        return {}
    used = {model: worst.used_by(model) for model in worst.renyi_by_model}
    return {model: used[model] for model in sorted(used, key=lambda m: -used[m]) if used[model]}


def describe(used: dict[str, float], most: int = 5) -> str:
    """``ranker 61.0%, churn 38.5%``."""
    listed = [f"{model} {percent(share)}" for model, share in used.items()]
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more
