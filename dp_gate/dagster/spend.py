"""The spend as metadata. The UI plots each number by partition."""

import math
from datetime import date
from typing import Any

from dp_gate.dagster import names
from dp_gate.errors import InputError, NotAppliedError
from dp_gate.figures import round_up
from dp_gate.gate import Gate


def plotted(epsilon: float, budget_used: float, releases: int) -> dict[str, Any]:
    return {
        "composed_epsilon": _number(epsilon),
        "budget_used_percent": _number(100 * budget_used),
        "releases_covered": releases,
    }


def ledger_metadata(gate: Gate, dataset: str, day: date) -> dict[str, Any]:
    """The live spend. A backfill leaves an earlier partition the figures of its own time."""
    status = gate.status()[dataset]
    if status.latest_day is None or day >= status.latest_day:
        figures = plotted(status.epsilon, status.budget_used, status.worst.releases)
        figures |= _outlook(gate, dataset)
    else:
        history = gate.history(dataset)
        earlier = history[history["day"] <= day].tail(1).to_dict("records")
        figures = {}
        for last in earlier:
            figures = plotted(last["epsilon"], last["budget_used"], int(last["releases"]))
    text = {"spend_now": str(status.worst)}
    if status.warnings:
        text["warnings"] = "; ".join(status.warnings)
    return text | figures | {names.HEAD: gate.head()}


def _outlook(gate: Gate, dataset: str) -> dict[str, Any]:
    from dp_gate.planning import forecast

    try:
        with gate.ledger.read() as snapshot:
            ahead = forecast(snapshot.books, gate.policy, dataset, days=0)
    except (InputError, NotAppliedError) as error:
        return {"forecast": f"None: {error}"}
    if ahead.headroom_days is None:
        # A plot needs a number, and the days that were looked at are a lower bound.
        text = f"The budget blocks no scheduled retrain through {ahead.through}."
        return {"days_of_headroom": (ahead.through - ahead.start).days, "forecast": text}
    lifts = f"until {ahead.lifts}" if ahead.lifts else "for good"
    verb = "would block" if ahead.observing else "blocks"
    text = f"The budget {verb} {ahead.model} from {ahead.first_block} {lifts}."
    return {"days_of_headroom": ahead.headroom_days, "forecast": text}


def _number(value: float) -> float | str:
    """The UI shows an infinite float as a blank, which would read as nothing spent."""
    return float(round_up(value)) if math.isfinite(value) else "∞"
