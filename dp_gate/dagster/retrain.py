"""One execution of a gated model's step: load, decide and charge, train, publish."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import dagster as dg

from dp_gate.dagster import names
from dp_gate.dagster.imports import ImportPath
from dp_gate.dagster.partitions import Calendar
from dp_gate.dagster.resource import GateResource
from dp_gate.dagster.rows import Upstream
from dp_gate.dagster.spend import ledger_metadata, plotted
from dp_gate.errors import DpGateError, InputError
from dp_gate.figures import jsonable
from dp_gate.gate import Gate
from dp_gate.gate.request import Decision, RefusedError

if TYPE_CHECKING:
    import pandas as pd

    from dp_gate.days import Window

Loader: TypeAlias = Callable[..., "pd.DataFrame"]


@dataclass(frozen=True)
class Retrain:
    model: str
    calendar: Calendar
    rows: Mapping[str, Loader | Upstream]
    allow_missing: bool
    train: Callable[..., object]
    import_path: ImportPath = field(default_factory=ImportPath)

    def run(
        self, context: dg.AssetExecutionContext, resource: GateResource, inputs: dict[str, Any]
    ) -> Iterator[dg.Output[Any] | dg.AssetCheckResult]:
        from dp_gate.artifacts import load_model

        self.import_path.restore()
        gate = resource.open(context)
        if not context.selected_asset_keys:
            yield self._last_decision(gate)
            return
        day, segment = self._release(context)
        checked = bool(context.selected_asset_check_keys)
        try:
            grant = gate.reserve(
                self.model,
                day=day,
                segment=segment,
                rows={
                    name: partial(self._load, context, gate, name, segment) for name in self.rows
                },
                context=resource.describe_run(context),
            )
        except RefusedError as refusal:
            if checked:
                yield _check(refusal.decision)
            self._update_ledger_assets(context, gate, day)
            raise
        context.log.info(grant.decision.message)
        try:
            with grant:
                receipt = grant.publish(_call(self.train, context, grant=grant, **inputs))
        except Exception:
            self._update_ledger_assets(context, gate, day)
            raise
        if not self._ledger_assets_follow(gate):
            self._update_ledger_assets(context, gate, day)
        file = gate.store.file(self.model, segment, receipt.day, receipt.release)
        stored = load_model(file.location)
        metadata: dict[str, Any] = _figures(grant.decision) | {
            "release": str(receipt.release),
            "continues_release": str(receipt.parent or "none: a cold start"),
            "model_file": dg.MetadataValue.path(stored.path),
            "sha256": receipt.sha256,
            "mechanisms": dg.MetadataValue.json(receipt.mechanisms),
            names.HEAD: receipt.head,
        }
        if receipt.results:
            metadata["noisy_results"] = dg.MetadataValue.json(jsonable(receipt.results))
        yield dg.Output(stored, metadata=metadata)
        if checked:
            yield _check(grant.decision)

    def _last_decision(self, gate: Gate) -> dg.AssetCheckResult:
        """The check by itself trains nothing and decides nothing."""
        history = gate.history(next(iter(self.rows)))
        own = history[history["model"] == self.model]
        if own.empty:
            raise InputError(f"the gate has not decided on {self.model} yet; materialize it first")
        last = own.iloc[-1]
        reason = last["reason"] if isinstance(last["reason"], str) else None
        return dg.AssetCheckResult(
            check_name=names.CHECK,
            passed=reason is None,
            severity=_severity(admitted=last["decision"] != "refused"),
            description=f"The last request, for {last['day']}, was {last['decision']}.",
            metadata={"day": str(last["day"])} | ({"reason": reason} if reason else {}),
        )

    def _release(self, context: dg.AssetExecutionContext) -> tuple[date, str | None]:
        keys = context.partition_keys if context.has_partition_key_range else []
        keys = [context.partition_key] if context.has_partition_key else keys
        if len(keys) != 1:
            raise InputError(
                f"a run retrains {self.model} for one partition, and this one has {len(keys)}. "
                "Launch a run for each partition."
            )
        return self.calendar.day(keys[0]), self.calendar.split(keys[0])[1]

    def _load(
        self,
        context: dg.AssetExecutionContext,
        gate: Gate,
        dataset: str,
        segment: str | None,
        window: "Window",
    ) -> "pd.DataFrame":
        rows = self.rows[dataset]
        if not isinstance(rows, Upstream):
            frame: pd.DataFrame = _call(partial(rows, window), context)
            return frame
        first_day = gate.policy.datasets[dataset].first_day
        return rows.load(
            context, window, first_day=first_day, segment=segment, allow_missing=self.allow_missing
        )

    def _ledger_assets_follow(self, gate: Gate) -> bool:
        """Not in a job of other partitions, and not if another model of the run is refused."""
        alone = all(len(gate.policy.models_of(dataset)) == 1 for dataset in self.rows)
        return alone and self.calendar.is_daily and not self.calendar.other_name

    def _update_ledger_assets(
        self, context: dg.AssetExecutionContext, gate: Gate, day: date
    ) -> None:
        """Dagster skips what is downstream of a failed step, so the step reports the spend."""
        partition = self.calendar.daily_key(day)
        for dataset in self.rows:
            try:
                metadata = ledger_metadata(gate, dataset, day)
            except Exception as error:  # it must not replace a refusal, which is never retried
                shown = error if isinstance(error, DpGateError) else type(error).__name__
                context.log.warning(f"The ledger asset of {dataset} was not updated: {shown}")
                continue
            key = names.ledger_key(dataset)
            context.log_event(dg.AssetMaterialization(key, partition=partition, metadata=metadata))


def _call(function: Callable[..., Any], context: dg.AssetExecutionContext, /, **given: Any) -> Any:
    if "context" in inspect.signature(function).parameters:
        given["context"] = context
    return function(**given)


def _figures(decision: Decision) -> dict[str, Any]:
    figures = plotted(decision.epsilon, decision.budget_used, decision.releases)
    return figures | {"decision": decision.message}


def _check(decision: Decision) -> dg.AssetCheckResult:
    """In observe mode, a release that enforcing would have refused fails it with a warning."""
    reason = decision.reason or decision.would_refuse
    metadata = {"day": str(decision.day)} | ({"reason": reason} if reason else {})
    return dg.AssetCheckResult(
        check_name=names.CHECK,
        passed=reason is None,
        severity=_severity(admitted=decision.admitted),
        description=decision.message,
        # A refusal's figures are what the release would have reached, so they are not plotted.
        metadata=metadata | (_figures(decision) if decision.admitted else {}),
    )


def _severity(*, admitted: bool) -> dg.AssetCheckSeverity:
    return dg.AssetCheckSeverity.WARN if admitted else dg.AssetCheckSeverity.ERROR
