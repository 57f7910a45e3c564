"""The example's folder: its policy, its ledger, two Parquet sources and the models."""

import os
import shutil
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Literal, Self

import pandas as pd

from dp_gate import Gate, Window
from example_pipeline import features, flights

DATASET = "flights"
MODEL = "late_arrival"

Source = Literal["events", "features"]

_HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Store:
    """Each source is a folder of Parquet files whose names begin with their day."""

    folder: Path

    @classmethod
    def open(cls, folder: Path | None = None) -> Self:
        """By default ``$DP_GATE_DEMO``, or ``.demo`` in the checkout. It creates no ledger."""
        store = cls(
            Path(folder or os.environ.get("DP_GATE_DEMO") or _HERE.parent / ".demo").resolve()
        )
        if not store.policy.exists():
            store.folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(_HERE / "dp-gate.toml", store.policy)
        return store

    @property
    def policy(self) -> Path:
        return self.folder / "dp-gate.toml"

    @property
    def gate(self) -> Gate:
        return Gate.open(self.policy)

    def land(self, day: date) -> None:
        """Add a day's flights to the events."""
        self.write("events", str(day), flights.of_day(day))

    def snapshot(self, day: date) -> None:
        """Derive a day's features from its events."""
        self.write("features", str(day), features.snapshot(self._read("events", Window(day, day))))

    def purge(self, source: Source, day: date) -> list[str]:
        """Delete the files that are past retention on ``day``, and return their names."""
        retention = timedelta(days=self.gate.policy.dataset(DATASET).retention_days)
        due = self._files(source, Window(date.min, day - retention))
        for file in due:
            file.unlink(missing_ok=True)
        return [file.name for file in due]

    def load(self, window: Window) -> pd.DataFrame:
        """The loader that the gate calls."""
        return self._read("features", window)

    def write(self, source: Source, name: str, rows: pd.DataFrame) -> Path:
        file = self.folder / "data" / source / f"{name}.parquet"
        file.parent.mkdir(parents=True, exist_ok=True)
        # Written outside the source, so that a scan never meets half a file.
        partial = self.folder / "data" / f"{source}-{name}-{os.getpid()}.partial"
        rows.to_parquet(partial, index=False)
        return partial.replace(file)

    def _read(self, source: Source, window: Window) -> pd.DataFrame:
        files = self._files(source, window)
        if not files:
            raise FileNotFoundError(f"{source} has no file for {window}; land those days first")
        return pd.concat(map(pd.read_parquet, files), ignore_index=True)

    def _files(self, source: Source, window: Window) -> list[Path]:
        files = sorted((self.folder / "data" / source).glob("*.parquet"))
        return [file for file in files if date.fromisoformat(file.name[:10]) in window]
