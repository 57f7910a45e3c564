"""Figures in words. No ε is written without its δ, its method and its releases."""

import math
from datetime import datetime

from dp_gate.days import Window
from dp_gate.figures import counted, delta_text, percent, round_up
from dp_gate.reporting.card import Bound, Total
from dp_gate.reporting.cautions import MARKS
from dp_gate.reporting.document import Tone


def headline(total: Total) -> str:
    if "seeded_noise" in total.outside_promise:
        return "Not private"
    if total.order is None:
        return "Nothing spent"
    if math.isinf(total.epsilon) or total.delta >= 1:
        return "Unbounded"
    return f"ε {round_up(total.epsilon)}, δ {delta_text(total.delta)}"


def basis(total: Total) -> str:
    lost = " and lost entries" if "lost_entries" in total.outside_promise else ""
    return f"Rényi filter at order {total.order}, {counted(total.releases, 'release')}{lost}"


def spent(total: Total) -> str:
    if total.order is None or "seeded_noise" in total.outside_promise:
        return headline(total).lower()
    marks = "".join(f"; {MARKS[mark][0]}" for mark in total.outside_promise)
    return (
        f"ε {round_up(total.epsilon)} (δ {delta_text(total.delta)}, {basis(total)}), "
        f"{percent(total.budget_used)} of the budget used{marks}"
    )


def verdict(total: Total, *, observing: bool) -> tuple[str, Tone]:
    if titles := [title for mark, (title, _) in MARKS.items() if mark in total.outside_promise]:
        return ", ".join(titles).capitalize(), "bad"
    return ("Observe mode: not enforced", "warn") if observing else ("Within budget", "good")


def method(bound: Bound) -> str:
    if bound.method == "renyi":
        return f"Rényi, order {bound.order}" if bound.order else "Rényi bound"
    return bound.method


def bounded(bound: Bound) -> str:
    covers = counted(bound.releases, "release")
    return f"ε {round_up(bound.epsilon)} (δ {delta_text(bound.delta)}, {method(bound)}, {covers})"


def every(windows: list[Window]) -> str:
    return ", ".join(map(str, windows))


def moment(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M} UTC"
