"""Sensors: retrains that cannot share the daily job, and the delivery of alerts."""

from collections.abc import Sequence
from typing import Any

import dagster as dg

from dp_gate.dagster import names
from dp_gate.dagster.partitions import Calendar, logical_day
from dp_gate.dagster.resource import GateResource
from dp_gate.errors import DpGateError


@dg.sensor(
    name="dp_gate_alerts",
    minimum_interval_seconds=60,
    default_status=dg.DefaultSensorStatus.RUNNING,
)
def deliver_alerts(context: dg.SensorEvaluationContext, dp_gate: GateResource) -> dg.SkipReason:
    """Delivers the ledger's alerts. A tick fails if the ledger or a receiver is down."""
    from dp_gate import alerts

    try:
        sent = alerts.send(dp_gate.open(context))
    except DpGateError:
        sent = alerts.send_for(dp_gate.policy_path)  # a policy that cannot be read pages too
    if not sent.ok:
        raise dg.Failure(str(sent))
    return dg.SkipReason(str(sent))


def after_reset(
    job: Any, model: dg.AssetKey, calendar: Calendar, datasets: Sequence[str], running: bool
) -> dg.SensorDefinition:
    """A schedule would race the day's reset, and be refused for unconfirmed expiry when it won."""

    @dg.sensor(
        name=f"{job.name}_sensor",
        job=job,
        default_status=dg.DefaultSensorStatus.RUNNING
        if running
        else dg.DefaultSensorStatus.STOPPED,
        description="Retrains the latest partitions once, after that day's reset.",
    )
    def latest(context: dg.SensorEvaluationContext) -> Any:
        last = calendar.time.get_last_partition_key()
        if last is None:
            return dg.SkipReason("There is no partition yet.")
        day = calendar.daily_key(logical_day(calendar.time.time_window_for_partition_key(last)))
        for dataset in datasets:
            if day not in context.instance.get_materialized_partitions(names.reset_key(dataset)):
                return dg.SkipReason(f"Waiting for the reset of {dataset} for {day}.")
        done = context.instance.get_materialized_partitions(model)
        keys = [key for key in calendar.keys(last) if key not in done]
        return [dg.RunRequest(run_key=str(key), partition_key=key) for key in keys]

    return latest
