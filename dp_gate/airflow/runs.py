"""What a DAG run means to the gate: a logical day, and a link back to the run."""

from datetime import date, datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from airflow.sdk import DAG, Context
from croniter import croniter  # type: ignore[import-untyped]

_DAY = timedelta(days=1)
_SHORTEST_DAY = timedelta(hours=22)  # daylight saving takes up to two hours


def logical_day(context: Context) -> date:
    """The day that Dagster gives to the partition which ends where this run's data ends.

    That is the date on which the data interval's last day begins, in the schedule's time zone.
    Airflow's default timetables give a run no interval, only the instant at which it is due, and
    its data ends there: the run at midnight on the 15th is for the 14th.
    """
    run, dag = context["dag_run"], context["dag"]
    zone = _zone(dag)
    if run.partition_date is not None:
        return _wall_clock(run.partition_date, zone).date()
    first, last = run.data_interval_start, run.data_interval_end
    if first is not None and last is not None and first < last:
        start, end = _wall_clock(first, zone), _wall_clock(last, zone)
        return start.date() if end - start < _SHORTEST_DAY else (end - _DAY).date()
    # Neither moves when a run is cleared or retried, as its start time would.
    due = _wall_clock(run.logical_date or run.run_after, zone)
    start, end = _last_period(dag, due)
    return start.date() if end - start < _SHORTEST_DAY else (due - _DAY).date()


def describe_run(context: Context) -> dict[str, str]:
    """The ``context`` for ``reserve`` and ``spend``, which links an entry to the task's log."""
    task = context["ti"]
    return {"run_id": f"{task.dag_id}/{task.run_id}", "run_url": task.log_url}


def _clock(dag: DAG) -> Any:
    """The timetable, or the one inside an AssetOrTimeSchedule."""
    return getattr(dag.timetable, "timetable", dag.timetable)


def _crons(dag: DAG) -> list[Any]:
    timetables = getattr(_clock(dag), "timetables", [_clock(dag)])
    return [timetable for timetable in timetables if hasattr(timetable, "expression")]


def _zone(dag: DAG) -> tzinfo:
    if crons := _crons(dag):
        zone: str | tzinfo = crons[0].timezone
        return ZoneInfo(zone) if isinstance(zone, str) else zone
    if hasattr(_clock(dag), "delta") and dag.start_date is not None:
        # A timedelta ignores daylight saving. By the local clock, a day would repeat or be missed.
        return timezone(dag.start_date.astimezone(dag.timezone).utcoffset() or timedelta(0))
    return dag.timezone


def _wall_clock(instant: datetime, zone: tzinfo) -> datetime:
    return datetime.fromtimestamp(instant.timestamp(), zone).replace(tzinfo=None)


def _last_period(dag: DAG, due: datetime) -> tuple[datetime, datetime]:
    """Between the schedule's last two ticks up to ``due``. Without ticks, a day."""
    ticks: set[datetime] = set()
    for cron in _crons(dag):
        earlier = croniter(cron.expression, due + timedelta(seconds=1))
        ticks |= {earlier.get_prev(datetime), earlier.get_prev(datetime)}
    if ticks:
        start, end = sorted(ticks)[-2:]
        return start, end
    return due - getattr(_clock(dag), "delta", _DAY), due
