"""Runs, as Airflow's own timetables make them, map to the days of Dagster's partitions."""

from datetime import date, timedelta
from types import SimpleNamespace

import pendulum
import pytest
from airflow.sdk import (
    DAG,
    Asset,
    AssetOrTimeSchedule,
    CronDataIntervalTimetable,
    CronPartitionTimetable,
    CronTriggerTimetable,
    DeltaDataIntervalTimetable,
    MultipleCronTriggerTimetable,
)
from airflow.serialization.encoders import coerce_to_core_timetable
from airflow.timetables.base import TimeRestriction

from dp_gate.airflow import logical_day

DAY = timedelta(days=1)
TWICE_DAILY = CronTriggerTimetable("0 6,18 * * *", timezone="UTC")

# Each clock changes within four days. Santiago's skips midnight, and Havana's repeats it.
CHANGES = [
    ("America/New_York", "2026-03-06"),
    ("America/New_York", "2026-10-30"),
    ("Pacific/Auckland", "2026-04-03"),
    ("America/Santiago", "2026-09-04"),
    ("America/Havana", "2026-10-30"),
]


def day_of(dag, **fields):
    unset = ["partition_date", "data_interval_start", "data_interval_end", "logical_date"]
    return logical_day({"dag": dag, "dag_run": SimpleNamespace(**dict.fromkeys(unset) | fields)})


def scheduled_days(schedule, start, count):
    dag = DAG("days", schedule=schedule, start_date=start)
    timetable, run, found = coerce_to_core_timetable(dag.timetable), None, []
    for _ in range(count):
        run = timetable.next_dagrun_info_v2(
            last_dagrun_info=run, restriction=TimeRestriction(start, None, catchup=True)
        )
        interval = run.data_interval
        found.append(
            day_of(
                dag,
                run_after=run.run_after,
                logical_date=run.logical_date,
                partition_date=run.partition_date,
                data_interval_start=interval and interval.start,
                data_interval_end=interval and interval.end,
            )
        )
    return found


@pytest.mark.parametrize(("zone", "first"), CHANGES)
@pytest.mark.parametrize(
    ("schedule", "offset"),
    [
        (lambda zone: "@daily", -1),
        (lambda zone: "30 2 * * *", -1),
        (lambda zone: "30 23 * * *", -1),
        (lambda zone: DAY, -1),
        (lambda zone: CronTriggerTimetable("30 23 * * *", timezone=zone, interval=DAY), -1),
        (lambda zone: CronDataIntervalTimetable("@daily", zone), 0),
        (lambda zone: DeltaDataIntervalTimetable(DAY), 0),
        (lambda zone: CronPartitionTimetable("@daily", timezone=zone), 0),
    ],
)
def test_no_day_is_missed_or_repeated_when_the_clock_changes(zone, first, schedule, offset):
    """A trigger at the start date closes the day before. An interval opens the start date."""
    days = scheduled_days(schedule(zone), pendulum.parse(first, tz=zone), 6)
    assert days == [date.fromisoformat(first) + (offset + n) * DAY for n in range(6)]


@pytest.mark.parametrize(
    ("schedule", "days"),
    [
        ("0 6,18 * * *", [3, 4, 4, 5]),
        (MultipleCronTriggerTimetable("0 6 * * *", "0 18 * * *", timezone="UTC"), [3, 4, 4, 5]),
        (CronDataIntervalTimetable("0 6,18 * * *", "UTC"), [4, 4, 5, 5]),
        (AssetOrTimeSchedule(assets=[Asset("rows")], timetable=TWICE_DAILY), [3, 4, 4, 5]),
        (timedelta(hours=12), [3, 4, 4, 5]),
        ("@weekly", [3, 10, 17, 24]),
        (CronDataIntervalTimetable("@weekly", "UTC"), [10, 17, 24, 31]),
    ],
)
def test_part_of_a_day_has_its_date_and_a_week_its_last_day(schedule, days):
    sunday = pendulum.datetime(2026, 1, 4)
    assert scheduled_days(schedule, sunday, 4) == [date(2026, 1, day) for day in days]


def test_a_manual_run_is_for_the_last_whole_day_in_the_dags_zone():
    dag = DAG("days", start_date=pendulum.datetime(2026, 1, 1, tz="America/Los_Angeles"))
    evening_of_the_9th = pendulum.datetime(2026, 1, 10, 3)
    assert day_of(dag, run_after=evening_of_the_9th) == date(2026, 1, 8)
    chosen = pendulum.datetime(2026, 1, 5, 12)
    assert day_of(dag, run_after=evening_of_the_9th, logical_date=chosen) == date(2026, 1, 4)
