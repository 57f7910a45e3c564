import traceback
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dp_gate.errors import InputError
from dp_gate.records.times import MISSING, DayReader, days


def dates(numbers):
    assert numbers.dtype == np.int32
    return [
        None if n == MISSING else str(date(1970, 1, 1) + timedelta(n)) for n in numbers.tolist()
    ]


def read(column, **options):
    column = pd.Series(column, dtype=object) if isinstance(column, list) else column
    return dates(days(column, name="at", **options))


JANUARY_14 = [
    "2026-01-14", " 2026-01-14 ", "2026/1/14", "2026.01.14", "20260114", "14/01/2026", "14.1.2026",
    "14-01-2026", "14 Jan 2026", "14-JAN-26", "14jan2026", "January 14th, 2026", "14. Januar 2026",
    "Wednesday, 14 January 2026", "14 janv. 2026", "14 de enero de 2026", "2026年1月14日",
    "2026-01-14T23:59:59.999999999", "2026-01-14 00:00", "2026-01-14 23:59:60", "2026-01-13 24:00",
    "2026-01-15T00:30:00+01:00", "2026-01-13 19:00:00-05", "2026-01-15 05:29:59 +0530",
    "2026-01-14T12:00:00Z", "2026-01-14 12:00:00,5 UTC", "2026-01-15 00:30 CET", "20260114T101500Z",
    "2026-01-15T00:30:00+01:00[Europe/Paris]", "2026-01-15 08:00 Asia/Tokyo", "20260114235959",
    "Tue, 13 Jan 2026 23:00:00 -0100", "Tue Jan 13 19:00:00 EST 2026", "Wed Jan 14 10:00:00 2026",
    "Thu Jan 15 2026 00:30:00 GMT+0100 (Central European Standard Time)", "14/01/2026 11:59 PM",
    "13/Jan/2026:23:30:00 -0100", "Jan 14, 2026 at 12:05 a.m. UTC", "13 Jan 2026 7:00 pm -05:00",
    "2026-01-14-10.15.00.000000", "46036", "46036.999", "46036,5", "1768348800", "1768435199999",
    "1768435199999999999", "1768348800.5", b"2026-01-14", date(2026, 1, 14), Decimal(20260114),
    pd.Timestamp("2026-01-15 08:00", tz="Asia/Tokyo"), np.datetime64("2026-01-14T10:00"), 46036,
]  # fmt: skip


@pytest.mark.parametrize("value", JANUARY_14)
def test_every_spelling_gives_the_same_day(value):
    assert read([value]) == ["2026-01-14"]


def test_spellings_can_share_a_column_with_blanks():
    blanks = [None, "", " ", "NULL", "NaT", "\\N", np.nan, pd.NaT]
    assert read(blanks + JANUARY_14) == [None] * len(blanks) + ["2026-01-14"] * len(JANUARY_14)


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_timestamps_round_down_in_every_unit(unit):
    times = pd.Series(["1969-12-31 23:59:59", "2026-01-14 23:59:59", None], dtype=f"M8[{unit}]")
    zoned = times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for column in (times, times.astype("category"), zoned, pa.array(zoned), times.astype(object)):
        assert read(column) == ["1969-12-31", "2026-01-14", None]


def test_a_plain_date_is_its_own_day_in_any_zone():
    day = date(2026, 1, 14)
    columns = [pa.array([day]), pa.array([day], pa.date64()), [day], ["14 Jan 2026"], [46036]]
    columns += [pa.array([20260114]), pd.Series([day], dtype="period[D]")]
    for column in columns:
        assert read(column, naive_timezone="Asia/Tokyo") == ["2026-01-14"]
    for mixed in (["2026-01-14", "2026-01-14 00:00"], [day, datetime.fromisoformat("2026-01-14")]):
        assert read(mixed, naive_timezone="Asia/Tokyo") == ["2026-01-14", "2026-01-13"]


# The Azores change their clocks at midnight UTC, so there a gap or a fold decides the day.
@pytest.mark.parametrize("zone", ["Atlantic/Azores", "America/New_York", "Asia/Kathmandu"])
def test_naive_times_follow_their_zone_through_gaps_and_folds(zone):
    starts = ("2026-03-07", "2026-03-28", "2026-10-24", "2026-10-31")
    times = pd.concat([pd.Series(pd.date_range(day, periods=400, freq="7min")) for day in starts])
    local = [time.to_pydatetime().replace(tzinfo=ZoneInfo(zone)) for time in times]
    expected = [str(time.astimezone(UTC).date()) for time in local]
    spelled = (
        times.dt.strftime(form) for form in ("%F %T", "%m/%d/%Y %I:%M:%S %p", "%Y%m%d%H%M%S")
    )
    for column in (times, *spelled):
        assert read(column, naive_timezone=zone) == expected


def test_placeholder_years_do_not_wrap_around():
    text = ["9999-12-31 23:59:59.9999999", "0001-01-01 00:00:00.0000000"]
    assert read(text) == ["9999-12-31", "0001-01-01"]


@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_epoch_numbers_are_exact_at_midnight(per_second):
    midnight = int(datetime(2026, 1, 15, tzinfo=UTC).timestamp()) * per_second
    column = pd.Series([midnight - 1, midnight, None], dtype="Int64")
    assert read(column, naive_timezone="Asia/Tokyo") == ["2026-01-14", "2026-01-15", None]


def test_day_month_order_comes_from_the_option_or_from_any_row():
    assert read(["03/04/2026"], date_order="dmy") == ["2026-04-03"]
    assert read(["03/04/2026"], date_order="mdy") == ["2026-03-04"]
    assert read(["03/04/2026", "13/04/2026"]) == ["2026-04-03", "2026-04-13"]
    assert read(["3/4/26", "4/13/26"]) == ["2026-03-04", "2026-04-13"]
    assert read(["03/03/2026"]) == ["2026-03-03"]
    assert read(["26/01/04"], date_order="dmy") == ["2004-01-26"]


def test_a_later_batch_settles_the_order_of_an_earlier_one():
    reader = DayReader("at", "UTC", None)
    for batch in (["03/04/2026"], [date(2026, 1, 1)], [], ["04/13/2026"], ["05/06/2026"]):
        reader.add(pa.array(batch))
    assert dates(reader.finish()) == ["2026-03-04", "2026-01-01", "2026-04-13", "2026-05-06"]


def test_batches_that_disagree_on_the_order_are_refused():
    reader = DayReader("at", "UTC", None)
    reader.add(pa.array(["2026-01-01", "13/04/2026"]))
    with pytest.raises(InputError, match="row 4, has the month first, but row 2 "):
        reader.add(pa.array(["", "04/13/2026"]))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("03/04/2026", "date_order"),
        ("03.04.2026 10:00", "date_order"),
        ("26/01/04", "two-digit year"),
        ("secret-98765", "not a date"),
        ("2026-02-30", "not a date"),
        ("2026-01-14 25:00", "not a date"),
        ("2026-01", "not a date"),
        ("Jan 2026", "not a date"),
        ("10:30", "not a date"),
        ("x" * 200, "not a date"),
        ("2026-01-14 10:00 IST", "abbreviation"),
        ("1.76835E+12", "shortened"),
        (20467, "not clearly a time"),
        (0, "not clearly a time"),
        (20260230, "not clearly a time"),
        (202601141030, "not clearly a time"),
        (2026011410, "date and hour"),
        (timedelta(1), "type timedelta"),
    ],
)
def test_a_doubtful_time_is_refused_by_row_and_never_shown(value, cause):
    with pytest.raises(InputError, match=f"'at', row 2, .*{cause}") as caught:
        read(["2026-01-14", value])
    assert "98765" not in "".join(traceback.format_exception(caught.value))


def test_a_row_against_the_declared_order_is_refused():
    with pytest.raises(InputError, match='date_order is "mdy"'):
        read(["13/04/2026"], date_order="mdy")


def test_coarse_or_misscaled_times_are_refused():
    with pytest.raises(InputError, match="float32"):
        read(pd.Series([1768348800], dtype="float32"))
    with pytest.raises(InputError, match="years 1 to 9999"):
        read(pa.array([1768348800000], pa.timestamp("s")))


def test_an_unknown_zone_is_refused():
    with pytest.raises(InputError, match="Mars/Olympus"):
        read([], naive_timezone="Mars/Olympus")
