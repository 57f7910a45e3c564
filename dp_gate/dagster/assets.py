"""The assets around a dataset's models: expiry, reset, ledger and report."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import dagster as dg

from dp_gate import days
from dp_gate.dagster import names
from dp_gate.dagster.failures import step_failures
from dp_gate.dagster.partitions import logical_day, same_time
from dp_gate.dagster.resource import GateResource
from dp_gate.dagster.spend import ledger_metadata
from dp_gate.errors import NotAppliedError
from dp_gate.gate import Gate


@dataclass(frozen=True, kw_only=True)
class DatasetAssets:
    """Expiry and reset fail only if the ledger does. Whatever else holds up a cohort, the model's
    step must run, since it is the gate in that step that refuses, records and alerts.
    """

    dataset: str
    partitions: dg.TimeWindowPartitionsDefinition
    options: dict[str, Any]

    def expiry(self, source: str, upstream: Sequence[Any]) -> dg.AssetsDefinition:
        def retention_expiry(context: dg.AssetExecutionContext, dp_gate: GateResource) -> None:
            """Which cohorts the source still holds."""
            with step_failures(context):
                gate, day = dp_gate.open(context), _day(context)
                try:
                    scan = gate.scan(self.dataset, source, day=day)
                except NotAppliedError as waiting:
                    _held_up(context, str(waiting))
                    return
            if scan.problem is not None:
                _held_up(context, f"The scan of {source} is no evidence: {scan.problem}")
                return
            settings = gate.policy.datasets[self.dataset]
            due = days.Window(settings.first_day, days.shift(day, -settings.retention_days))
            kept = days.overlap(scan.present, [due])
            context.add_output_metadata(
                {
                    "location": scan.location,
                    "cohorts_held": days.describe(scan.present) or "none",
                    "due_cohorts_held": sum(map(len, kept)),
                }
            )

        return self._asset(retention_expiry, names.expiry_key(self.dataset, source), upstream)

    def reset(self, sources: Sequence[str]) -> dg.AssetsDefinition:
        def ledger_reset(context: dg.AssetExecutionContext, dp_gate: GateResource) -> None:
            """Retires the due cohorts that no source holds any more."""
            with step_failures(context):
                gate = dp_gate.open(context)
                try:
                    run = dp_gate.describe_run(context)
                    outcome = gate.reset(self.dataset, day=_day(context), context=run)
                except NotAppliedError as waiting:
                    _held_up(context, str(waiting))
                    return
                (context.log.warning if outcome.remaining else context.log.info)(str(outcome))
                context.add_output_metadata(
                    {
                        "outcome": str(outcome),
                        "cohorts_retired": len(outcome.retired),
                        "due_cohorts_not_reset": len(outcome.remaining),
                        names.HEAD: gate.head(),
                    }
                )

        scans = [names.expiry_key(self.dataset, source) for source in sources]
        return self._asset(ledger_reset, names.reset_key(self.dataset), scans)

    def ledger(self, models: Sequence[dg.AssetsDefinition]) -> dg.AssetsDefinition:
        def privacy_ledger(
            context: dg.AssetExecutionContext, dp_gate: GateResource
        ) -> dg.Output[Any]:
            """The composed spend. It loads as a DataFrame of every release, refusal and reset."""
            with step_failures(context):
                metadata = ledger_metadata(dp_gate.open(context), self.dataset, _day(context))
            return dg.Output(None, metadata=metadata)

        deps = [dg.AssetDep(m.key, partition_mapping=same_time(m.partitions_def)) for m in models]
        return self._asset(
            privacy_ledger,
            names.ledger_key(self.dataset),
            deps or [dg.AssetDep(names.reset_key(self.dataset))],
            io_manager_key=names.LEDGER_IO_MANAGER,
        )

    def report(self) -> dg.AssetsDefinition:
        def privacy_report(context: dg.AssetExecutionContext, dp_gate: GateResource) -> None:
            """The model card of each of the dataset's models."""
            with step_failures(context):
                context.add_output_metadata(_model_cards(dp_gate.open(context), self.dataset))

        ledger = names.ledger_key(self.dataset)
        return self._asset(privacy_report, names.report_key(self.dataset), [ledger])

    def _asset(
        self, compute: Any, key: dg.AssetKey, deps: Sequence[Any], **own: Any
    ) -> dg.AssetsDefinition:
        options = self.options | own
        options.setdefault("group_name", names.identifier(self.dataset, "privacy"))
        options["metadata"] = {**options.get("metadata", {}), names.DATASET: self.dataset}
        asset: dg.AssetsDefinition = dg.asset(
            key=key, partitions_def=self.partitions, deps=deps, **options
        )(compute)
        return asset


def _day(context: dg.AssetExecutionContext) -> date:
    """In a run over a range of partitions, the last: its scan and reset cover the others."""
    return logical_day(context.partition_time_window)


def _held_up(context: dg.AssetExecutionContext, problem: str) -> None:
    context.log.warning(problem)
    context.add_output_metadata({"problem": problem})


def _model_cards(gate: Gate, dataset: str) -> dict[str, Any]:
    from dp_gate.reporting import write_report

    metadata: dict[str, Any] = {}
    segments, missing = gate.policy.datasets[dataset].segments, set()
    for name, model in gate.policy.models_of(dataset).items():
        for segment in segments.values if segments and model.per_segment else [None]:
            report = write_report(gate, name, segment=segment)
            title = name if segment is None else f"{name} for {segment}"
            metadata[f"Report on {title}"] = dg.MetadataValue.md(report.markdown())
            metadata[f"Report file of {title}"] = dg.MetadataValue.path(report.paths["html"])
            missing.update(report.missing)
    return metadata | ({"missing_from_policy": ", ".join(sorted(missing))} if missing else {})
