"""The Dagster instance that keeps the demo's history."""

from pathlib import Path

from example_pipeline.store import Store

_SETTINGS = """\
telemetry:
  enabled: false
nux:
  enabled: false
"""


def home(store: Store) -> Path:
    """The folder for ``DAGSTER_HOME``."""
    folder = store.folder / "dagster"
    folder.mkdir(exist_ok=True)
    if not (folder / "dagster.yaml").exists():
        (folder / "dagster.yaml").write_text(_SETTINGS)
    return folder
