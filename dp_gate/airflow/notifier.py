"""Deliver the ledger's alerts when a task or a run ends."""

from airflow.sdk import BaseNotifier, Context

from dp_gate.airflow.base import GateOperator
from dp_gate.airflow.hook import DpGateHook, PolicyPath


class DpGateNotifier(BaseNotifier):
    """Send the alerts that wait in the ledger to the policy's channels.

    Use it on failure, for refusals, and on success, for warnings and recoveries. The ledger knows
    what has been sent, so calling it often repeats nothing. For the arguments, see
    :class:`DpGateHook`; with neither, it takes those of its task, or of the DAG's ``default_args``.

    Example::

        notify = DpGateNotifier()

        @dag(default_args={"on_failure_callback": notify, "on_success_callback": notify})
        def retrain(): ...
    """

    def __init__(
        self, dp_gate_conn_id: str | None = None, *, policy: PolicyPath | None = None
    ) -> None:
        super().__init__()
        self.dp_gate_conn_id = dp_gate_conn_id
        self.policy = policy

    def notify(self, context: Context) -> None:
        self._hook(context).send_alerts()

    def _hook(self, context: Context) -> DpGateHook:
        if self.dp_gate_conn_id or self.policy:
            return DpGateHook(self.dp_gate_conn_id, policy=self.policy)
        if isinstance(task := context.get("task"), GateOperator):
            return task.hook
        defaults = context["dag"].default_args
        return DpGateHook(defaults.get("dp_gate_conn_id"), policy=defaults.get("policy"))
