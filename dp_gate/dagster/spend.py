"""The spend as metadata. The UI plots each number by partition."""

import math
from datetime import date
from typing import Any

import dagster as dg

from dp_gate.dagster import names
from dp_gate.errors import InputError, NotAppliedError
from dp_gate.figures import round_up
from dp_gate.gate import Gate
from dp_gate.ledger.state import Books
from dp_gate.policy import Policy


def plotted(epsilon: float, budget_used: float, releases: int) -> dict[str, Any]:
    return {
        "composed_epsilon": _number(epsilon),
        "budget_used_percent": _number(100 * budget_used),
        "releases_covered": releases,
    }


def ledger_metadata(gate: Gate, dataset: str, day: date) -> dict[str, Any]:
    """The live spend. A backfill leaves an earlier partition the numbers of its own time."""
    from dp_gate.reporting import charts

    with gate.ledger.read() as snapshot:
        state, head = snapshot.state.dataset(dataset), str(snapshot.head)
    now, numbers = state.reading(), {}
    if state.latest_day is None or day >= state.latest_day:
        numbers = plotted(now.epsilon, now.budget_used, now.releases)
        numbers |= _outlook(snapshot.books, gate.policy, dataset)
    else:
        history = gate.history(dataset)
        for last in history[history["day"] <= day].tail(1).to_dict("records"):
            numbers = plotted(last["epsilon"], last["budget_used"], int(last["releases"]))
    drawn = {title: dg.MetadataValue.md(text) for title, text in charts(gate, dataset).items()}
    return {"spend_now": str(now)} | numbers | drawn | {names.HEAD: head}


def _outlook(books: Books, policy: Policy, dataset: str) -> dict[str, Any]:
    from dp_gate.planning import forecast

    try:
        ahead = forecast(books, policy, dataset, days=0)
    except (InputError, NotAppliedError) as error:
        return {"forecast": f"None: {error}"}
    if ahead.headroom_days is None:
        # A plot needs a number, and the days that were looked at are a lower bound.
        text = f"The budget blocks no scheduled retrain through {ahead.through}."
        return {"days_of_headroom": (ahead.through - ahead.start).days, "forecast": text}
    lifts = f"until {ahead.lifts}" if ahead.lifts else f"through {ahead.through} at least"
    verb = "would block" if ahead.observing else "blocks"
    text = f"The budget {verb} {ahead.model} from {ahead.first_block} {lifts}."
    return {"days_of_headroom": ahead.headroom_days, "forecast": text}


def _number(value: float) -> float | str:
    """The UI shows an infinite float as a blank, which would read as nothing spent."""
    return float(round_up(value)) if math.isfinite(value) else "∞"
