"""Who spent a dataset's budget."""

from dp_gate.figures import percent
from dp_gate.ledger.state import DatasetState


def shares(dataset: DatasetState) -> dict[str, float]:
    """Each model's share of the budget of the live cohort that has used most."""
    worst = max((spend for _, _, spend in dataset.spends()), key=lambda s: s.used, default=None)
    if worst is None:
        return {}
    return {model: used for model in worst.renyi_by_model if (used := worst.used_by(model))}


def describe(used: dict[str, float], most: int = 5) -> str:
    """``ranker 61.0%, churn 38.5%``."""
    ranked = sorted(used, key=lambda model: -used[model])
    listed = [f"{model} {percent(used[model])}" for model in ranked if used[model]]
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more
