"""Load a window from the partitions of an upstream asset.

An asset input would be loaded before the gate is asked, would be clipped at the upstream's start
date without a word, and could not follow a window that the policy changes. So the upstream is a
dependency, and the step loads the partitions through its IO manager.
"""

import math
from dataclasses import dataclass
from datetime import date, timedelta
from typing import TYPE_CHECKING, Self

import dagster as dg

from dp_gate import days
from dp_gate.dagster.partitions import AnyPartitions, Calendar, shifted
from dp_gate.days import Window
from dp_gate.errors import InputError
from dp_gate.figures import counted
from dp_gate.policy import Model

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Upstream:
    key: dg.AssetKey
    partitions: AnyPartitions | None
    external: bool
    """Dagster does not produce it, so it has no record of which partitions exist."""

    @classmethod
    def of(cls, asset: dg.AssetsDefinition | dg.AssetSpec) -> Self:
        if isinstance(asset, dg.AssetsDefinition) and len(asset.keys) != 1:
            raise InputError("rows has several assets; pass one, as asset.get_asset_spec(key)")
        external = isinstance(asset, dg.AssetSpec) or not asset.is_executable
        return cls(key=asset.key, partitions=asset.partitions_def, external=external)

    def dependency(self, model: Model, calendar: Calendar) -> dg.AssetDep:
        """For lineage, backfills and automation: the partitions that the window reaches."""
        timed = isinstance(self.partitions, dg.TimeWindowPartitionsDefinition)
        if not timed or calendar.other_name:
            return dg.AssetDep(self.key)
        span = calendar.span
        before = timedelta(days=model.window_days + model.lag_days) - max(span, timedelta(days=1))
        mapping = shifted(
            -max(0, math.ceil(before / span)), -(timedelta(days=model.lag_days) // span)
        )
        return dg.AssetDep(self.key, partition_mapping=mapping)

    def load(
        self,
        context: dg.AssetExecutionContext,
        window: Window,
        *,
        first_day: date,
        segment: str | None,
        allow_missing: bool,
    ) -> "pd.DataFrame":
        import pandas as pd

        if self.partitions is None:
            return self._value(context, None)
        window = Window(max(window.first, first_day), window.last)
        wanted, missing = self._wanted(context, window, segment)
        made = (
            set(wanted) if self.external else context.instance.get_materialized_partitions(self.key)
        )
        missing += [key for key, needed in wanted.items() if needed and key not in made]
        if missing:
            self._report(context, window, missing, fatal=not (allow_missing and made & set(wanted)))
        frames = []
        for key in (key for key in wanted if key in made):
            try:
                frames.append(self._value(context, key))
            except FileNotFoundError:
                if wanted[key]:
                    raise
                context.log.info(f"{key} overlaps the window's edge and is gone; it is left out.")
        return pd.concat(frames) if frames else pd.DataFrame()

    def _wanted(
        self, context: dg.AssetExecutionContext, window: Window, segment: str | None
    ) -> tuple[dict[str, bool], list[str]]:
        """Whether each partition with rows of the window is needed, and the days that have none.

        Outside UTC, a partition at either edge is named after a day outside the window. It is
        used if it is there: the older one may be purged, and the newer one not have landed.
        """
        assert self.partitions is not None
        calendar = Calendar.of(self.partitions)
        if calendar is None:
            keys = self.partitions.get_partition_keys(dynamic_partitions_store=context.instance)
            return dict.fromkeys(keys, True), []
        wanted: dict[str, bool] = {}
        covered = []
        until = context.partition_time_window.end
        for key in reversed(calendar.time.get_partition_keys()):
            start, end = calendar.time.time_window_for_partition_key(key)
            named = Window(start.date(), max(start.date(), (end - timedelta(days=1)).date()))
            if end <= window.start and named.last < window.first:
                break
            if start < min(window.end, until):
                needed = bool(days.overlap([named], [window]))
                wanted |= dict.fromkeys(calendar.keys(key, segment), needed)
            covered.append(named)
        return dict(reversed(wanted.items())), [str(gap) for gap in days.without(window, covered)]

    def _value(self, context: dg.AssetExecutionContext, key: str | None) -> "pd.DataFrame":
        import pandas as pd

        value = context.load_asset_value(self.key, python_type=pd.DataFrame, partition_key=key)
        if not isinstance(value, pd.DataFrame):
            raise InputError(
                f"{self.key.to_user_string()} loads as {type(value).__name__}, not as a pandas "
                "DataFrame. Pass a loader as rows, and list the asset in deps."
            )
        return value

    def _report(
        self, context: dg.AssetExecutionContext, window: Window, missing: list[str], *, fatal: bool
    ) -> None:
        more = f" and {counted(len(missing) - 5, 'other')}" if len(missing) > 5 else ""
        text = (
            f"The window {window} needs partitions of {self.key.to_user_string()} that were never "
            f"materialized: {', '.join(missing[:5])}{more}."
        )
        if fatal:
            raise dg.Failure(
                f"{text} Nothing was charged. Materialize them, or pass "
                "allow_missing_partitions=True to train on the others."
            )
        context.log.warning(f"{text} The retrain goes on without them.")
