"""The dashboard, the report and `status` with three years of history, against 180 days.

Run: python benchmarks/dashboard.py [--repeats N] [--keep FOLDER] [--json]
Each command is a new process, start-up included. Times are processor seconds, the best of the
repeats, with the two ledgers interleaved.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gate import DAYS, FIRST_DAY, aged, retrain_all, rows_of

from dp_gate import Gate, reporting

AGES = {"young": DAYS, "old": 1096}
COMMANDS = {
    "status": ["status"],
    "dashboard": ["dashboard", "--out", "dashboard.html"],
    "report": ["report", "model0"],
}
TARGETS = {"old_status_seconds": 2, "old_over_young_dashboard": 2, "old_over_young_page": 2}


def make_history(folder: Path, days: int) -> None:
    """The reference model, retrained daily, with a scan and a reset each day."""
    gate = aged(folder, (rows_of(number, 1000) for number in range(days)), models=1, noise=0.741)
    gate.status(tight=True)  # as the daily run leaves the cache


def command_seconds(folder: Path, arguments: list[str]) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    command = [sys.executable, "-m", "dp_gate", *arguments]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return used() - before


def daily_seconds(folder: Path) -> float:
    """What a daily run adds once its libraries are loaded, with no figure known from before."""
    gate = Gate.open(folder)
    reporting.charts(gate, "interactions")
    with gate.ledger.write() as transaction:
        retrain_all(gate, transaction, transaction.state.latest_day() or FIRST_DAY)
    before = time.process_time()
    reporting.charts(gate, "interactions")
    reporting.write_report(gate, "model0")
    return time.process_time() - before


def measure(folder: Path, repeats: int) -> dict[str, float]:
    for name, days in (AGES | {"small": 30}).items():
        make_history(folder / name, days)
    times: dict[str, list[float]] = {}
    for _ in range(repeats):
        for name in AGES:
            for command, arguments in COMMANDS.items():
                taken = command_seconds(folder / name, arguments)
                times.setdefault(f"{name}_{command}_seconds", []).append(taken)
        times.setdefault("small_daily_seconds", []).append(daily_seconds(folder / "small"))
    figures = {name: min(taken) for name, taken in times.items()}
    for command in COMMANDS:
        young, old = (figures[f"{name}_{command}_seconds"] for name in AGES)
        figures[f"old_over_young_{command}"] = old / young
    young, old = ((folder / name / "dashboard.html").stat().st_size / 1000 for name in AGES)
    return figures | {
        "young_page_kb": young,
        "old_page_kb": old,
        "old_over_young_page": old / young,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="an empty folder to leave the pages in")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(options.keep or Path(scratch), options.repeats)
    if options.json:
        print(json.dumps(figures))
        return
    for name, value in figures.items():
        target = TARGETS.get(name)
        verdict = f"  target {target}: {'met' if value <= target else 'MISSED'}" if target else ""
        print(f"{name:<28}{value:>8.2f}{verdict}")


if __name__ == "__main__":
    main()
