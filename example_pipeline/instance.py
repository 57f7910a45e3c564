"""What a replay of 2013 needs of Dagster: an instance for its history, and partitions that end."""

import os
from datetime import UTC, date, datetime
from pathlib import Path

import dagster as dg

from example_pipeline.store import Store

IN_UI = "DP_GATE_DEMO_UI"

_FIRST, _END = date(2013, 6, 1), date(2013, 7, 20)
_SETTINGS = """\
telemetry:
  enabled: false
nux:
  enabled: false
"""


def partitions() -> dg.DailyPartitionsDefinition:
    """The same seven weeks either way.

    The UI plots the 120 partitions before today and overlooks an end date, but not an offset.
    An offset walks through every day since 2013 on each use, which would slow the replay.
    """
    if os.environ.get(IN_UI):
        offset = (_END - datetime.now(UTC).date()).days
        return dg.DailyPartitionsDefinition(start_date=str(_FIRST), end_offset=offset)
    return dg.DailyPartitionsDefinition(start_date=str(_FIRST), end_date=str(_END))


def home(store: Store) -> Path:
    """The folder for ``DAGSTER_HOME``."""
    folder = store.folder / "dagster"
    folder.mkdir(exist_ok=True)
    if not (folder / "dagster.yaml").exists():
        (folder / "dagster.yaml").write_text(_SETTINGS)
    return folder
