"""The live spend, in a terminal."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from rich.text import Text

from dp_gate.cli.common import JsonFlag, PolicyOption, console, emit, open_gate, say
from dp_gate.figures import counted, delta_text, percent, round_up

if TYPE_CHECKING:
    from dp_gate.ledger.status import CohortStatus, DatasetStatus

_BARS = " ▁▂▃▄▅▆▇█"
_WIDTH = 60


def status(
    tight: Annotated[
        bool, typer.Option("--tight", help="Compute and cache the tight ε even if it takes long.")
    ] = False,
    cohorts: Annotated[bool, typer.Option("--cohorts", help="List every live cohort.")] = False,
    policy: PolicyOption = None,
    json: JsonFlag = False,
) -> None:
    """Show the live spend of each dataset."""
    datasets = open_gate(policy).status(tight=tight)
    if json:
        return emit({"datasets": datasets})
    for name, found in datasets.items():
        console.print(Text(name, "bold"), "(observe mode)" if found.mode == "observe" else "")
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="dim", no_wrap=True)
        for label, text in _lines(found):
            grid.add_row(f"  {label}", Text(text, "yellow" if label == "warning" else ""))
        console.print(grid)
        if cohorts:
            console.print(_table([cohort for cohort in found.cohorts if not cohort.retired]))
        say()
    return None


def _lines(found: "DatasetStatus") -> list[tuple[str, str]]:
    worst, delta = found.worst, f"δ {delta_text(found.delta)}"
    covers = counted(worst.releases, "release")
    if worst.order is None:
        lines = [("budget used", str(worst))]
    else:
        filled = round(min(found.budget_used, 1) * 30)
        live = [cohort for cohort in found.cohorts if not cohort.retired]
        lines = [
            ("budget used", f"{'█' * filled}{'░' * (30 - filled)} {percent(found.budget_used)}"),
            (
                "gate ε",
                f"{round_up(found.epsilon)} of {worst.budget_epsilon:g} ({delta}, Rényi order "
                f"{worst.order}, {covers} on the worst cohort, {worst.cohort})",
            ),
            *_tight_lines(found, delta, covers),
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
