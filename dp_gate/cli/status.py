"""The live spend, in a terminal."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from rich.text import Text

from dp_gate.cli.common import JsonFlag, PolicyOption, console, emit, open_gate, say
from dp_gate.figures import counted, delta_text, percent, round_up

if TYPE_CHECKING:
    from dp_gate.gate import Gate
    from dp_gate.ledger.status import CohortStatus, DatasetStatus

_BARS = " ▁▂▃▄▅▆▇█"
_WIDTH = 60
_WARNED = ("override", "records_returned")  # These have warnings of their own.
_STYLES = {"critical": "bold red", "warning": "yellow"}


def status(
    tight: Annotated[
        bool, typer.Option("--tight", help="Compute and cache the tight ε even if it takes long.")
    ] = False,
    cohorts: Annotated[bool, typer.Option("--cohorts", help="List every live cohort.")] = False,
    policy: PolicyOption = None,
    json: JsonFlag = False,
) -> None:
    """Show the live spend of each dataset."""
    gate = open_gate(policy)
    datasets = gate.status(tight=tight)
    if json:
        return emit({"datasets": datasets})
    incidents = _incidents(gate)
    for name, found in datasets.items():
        console.print(Text(name + " (observe mode)" * (found.mode == "observe"), "bold"))
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="dim", no_wrap=True)
        for label, text in incidents.get(name, []) + _lines(found):
            grid.add_row(f"  {label}", Text(text, _STYLES.get(label, "")))
        console.print(grid)
        if cohorts:
            console.print(_table([cohort for cohort in found.cohorts if not cohort.retired]))
        say()
    return None


def _incidents(gate: "Gate") -> dict[str, list[tuple[str, str]]]:
    """The severity and headline of each open incident, by dataset."""
    from dp_gate.alerts import pages, stories

    with gate.ledger.read() as snapshot:
        unresolved = snapshot.outbox.unresolved()
    found: dict[str, list[tuple[str, str]]] = {}
    for alert in (alert for alert in unresolved if alert.kind not in _WARNED):
        level = pages.severity(alert, gate.policy.alerts, snapshot.state)
        text = f"{stories.tell(alert.kind, alert.details).headline} (dp-gate alerts list)"
        for name in alert.details.get("datasets", []):
            found.setdefault(name, []).append((level, text))
    return found


def _lines(found: "DatasetStatus") -> list[tuple[str, str]]:
    from dp_gate.alerts.spenders import describe

    worst, delta = found.worst, f"δ {delta_text(found.delta)}"
    covers = counted(worst.releases, "release")
    if worst.order is None:
        lines = [("budget used", str(worst))]
    else:
        filled = round(min(found.budget_used, 1) * 30)
        live = [cohort for cohort in found.cohorts if not cohort.retired]
        shares = max(live, key=lambda cohort: cohort.budget_used).used_by_model
        lines = [
            ("budget used", f"{'█' * filled}{'░' * (30 - filled)} {percent(found.budget_used)}"),
            (
                "gate ε",
                f"{round_up(found.epsilon)} of {worst.budget_epsilon:g} ({delta}, Rényi order "
                f"{worst.order}, {covers} on the worst cohort, {worst.cohort})",
            ),
            *_tight_lines(found, delta, covers),
            ("by model", describe(shares)),
            ("by cohort", f"{_sparkline(live)}\n{live[0].day} to {live[-1].day}"),
        ]
    lines += [(f"segment {name}", str(reading)) for name, reading in found.segments.items()]
    running = f"; running: {', '.join(map(str, found.running))}" if found.running else ""
    lines.append(("releases", f"{found.releases:,} live, {found.releases_ever:,} ever{running}"))
    retired = f"; the worst retired cohort reached {found.worst_retired}"
    lines.append(("resets", f"{found.resets:,}{retired if found.worst_retired.order else ''}"))
    return lines + [("warning", warning) for warning in found.warnings]


def _tight_lines(found: "DatasetStatus", delta: str, covers: str) -> list[tuple[str, str]]:
    if found.tight is None:
        return []
    text = f"{round_up(found.tight.epsilon)} ({delta}, {covers}); "
    text += "valid had this schedule been fixed in advance"
    if found.tight.method != "tight":
        text += ". This is the Rényi bound; --tight tries for longer"
    lines = [("tight ε", text)]
    if found.per_refresh is not None:
        alone = f"{round_up(found.per_refresh.epsilon)} ({delta}, {found.per_refresh.method}, "
        lines.append(("per-refresh ε", f"{alone}1 release); describes nothing that is deployed"))
    return lines


def _sparkline(cohorts: list["CohortStatus"]) -> str:
    """Each bar is the largest share of the budget used among its cohorts."""
    size = -(-len(cohorts) // _WIDTH)
    groups = (cohorts[at : at + size] for at in range(0, len(cohorts), size))
    heights = (min(1, max(cohort.budget_used for cohort in group)) for group in groups)
    return "".join(_BARS[int(-(-height * 8 // 1))] for height in heights)


def _table(cohorts: list["CohortStatus"]) -> Table:
    table = Table("cohort", "releases", "gate ε", "δ", "order", "budget", "used", box=None)
    for c in cohorts:
        figures = round_up(c.epsilon), delta_text(c.delta), str(c.order or "")
        budget = f"{c.budget_epsilon:g}", percent(c.budget_used)
        table.add_row(str(c.day), str(c.releases), *figures, *budget)
    return table
