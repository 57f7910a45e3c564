"""Replay six weeks of the daily retrain through Dagster: ``python -m example_pipeline.demo``."""

import argparse
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta

import dagster as dg
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from dp_gate import figures
from example_pipeline import flights, instance
from example_pipeline.scratch import start_afresh
from example_pipeline.store import DATASET, MODEL, Store

EXTRA_RETRAINS, MISSED_PURGE, BAD_RESTORE = 24, 30, 36
"""The days, counted from 0, on which something goes wrong."""

_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One Dagster run, with the spend after it."""

    day: date
    event: str
    reason: str | None
    message: str
    per_refresh: float
    epsilon: float
    releases: int
    budget_used: float


class Replay:
    def __init__(self, store: Store, dagster: dg.DagsterInstance) -> None:
        from example_pipeline.assets import defs, late_arrival, purge_features

        self._store, self._dagster = store, dagster
        self._job = defs.resolve_job_def("flights_daily")
        self._model, self._purge = late_arrival.key, purge_features.key
        self._all = [spec.key for spec in defs.resolve_all_asset_specs()]
        self._first = store.gate.policy.dataset(DATASET).first_day
        self._resets = 0

    def day(self, number: int) -> Iterator[Outcome]:
        day = self._first + timedelta(days=number)
        if number == MISSED_PURGE:
            others = [key for key in self._all if key != self._purge]
            yield self._run(day, "purge misses snapshot", others)
            yield self._run(day, "purged")
        elif number == BAD_RESTORE:
            old = flights.of_day(self._first)
            fresh = old.assign(departs_at=old["departs_at"] + (day - self._first))
            restored = self._store.write("events", f"{day}-restored", fresh)
            yield self._run(day, "retired records return")
            restored.unlink()
            yield self._run(day, "removed")
        else:
            yield self._run(day)
        while number == EXTRA_RETRAINS:
            extra = self._run(day, "extra retrain", [self._model])
            yield extra
            if extra.reason:
                return

    def _run(self, day: date, event: str = "", only: list[dg.AssetKey] | None = None) -> Outcome:
        result = self._job.execute_in_process(
            instance=self._dagster,
            partition_key=str(day),
            asset_selection=only,
            run_config=_QUIET,
            raise_on_error=False,
        )
        checks = result.get_asset_check_evaluations()
        if not checks or checks[0].passed != result.success:
            errors = [
                failure.step_failure_data.error for failure in result.get_step_failure_events()
            ]
            sys.exit(f"The run for {day} broke:\n" + "\n".join(map(str, errors)))
        status = self._store.gate.status(tight=True)[DATASET]
        assert status.per_refresh is not None
        events = [event] if event else []
        if status.resets > self._resets:
            newest = max(cohort.day for cohort in status.cohorts if cohort.retired)
            events.append(f"reset {newest:%m-%d}")
        self._resets = status.resets
        return Outcome(
            day=day,
            event=", ".join(events),
            reason=None if result.success else str(checks[0].metadata["reason"].value),
            message=checks[0].description or "",
            per_refresh=status.per_refresh.epsilon,
            epsilon=status.epsilon,
            releases=status.worst.releases,
            budget_used=status.budget_used,
        )


def table(outcomes: list[Outcome]) -> Table:
    shown = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    shown.add_column("day", no_wrap=True)
    shown.add_column("what happened")
    shown.add_column("decision", no_wrap=True)
    for title in ("one\nrefresh", "composed\nε", "of\nreleases", "budget\nused"):
        shown.add_column(title, justify="right", no_wrap=True)
    for outcome in outcomes:
        shown.add_row(
            f"{outcome.day:%m-%d}",
            outcome.event,
            outcome.reason or "admitted",
            "" if outcome.reason else figures.round_up(outcome.per_refresh),
            figures.round_up(outcome.epsilon),
            str(outcome.releases),
            figures.percent(outcome.budget_used),
            style="bold red" if outcome.reason else None,
        )
    return shown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=42, choices=range(1, 50), metavar="1..49")
    days = parser.parse_args().days
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the model is too small to gain from more
    console, store = Console(highlight=False), start_afresh("dagster")
    budget = store.gate.policy.dataset(DATASET).budget
    delta = figures.delta_text(budget.delta)
    console.print(
        f"Retraining {MODEL} on {days} days of 2013, within ε {budget.epsilon:g} (δ {delta})."
    )
    outcomes = []
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with (
        dg.DagsterInstance.from_config(str(instance.home(store))) as dagster,
        Progress(*columns, console=console, refresh_per_second=2) as progress,
    ):
        replay = Replay(store, dagster)
        for number in progress.track(range(days), description="Days"):
            for outcome in replay.day(number):
                outcomes.append(outcome)
                if outcome.reason:
                    console.print(
                        Text.assemble("\n", (f"{outcome.event}: ", "bold red"), outcome.message)
                    )
    console.print(
        f"\nEach ε is at δ {delta}. One refresh is the tight ε of that retrain alone, which "
        "describes nothing that is deployed. The composed ε is what the gate compares with the "
        "budget: the Rényi filter's, for the live cohort that has spent most. "
        "`make ui` shows all this in Dagster.\n"
    )
    console.print(table(outcomes))


if __name__ == "__main__":
    main()
