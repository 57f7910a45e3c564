"""Prometheus gauges. Each follows from the policy and the charges, so none is a private count."""

import math
from collections import Counter
from contextlib import suppress
from functools import partial

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from dp_gate import planning
from dp_gate.accounting.budget import Reading
from dp_gate.alerts import pages, spenders, watch
from dp_gate.alerts.deliveries import Deliveries
from dp_gate.errors import InputError
from dp_gate.gate import Gate
from dp_gate.ledger.state import DatasetState, each_spend
from dp_gate.ledger.status import outside_promise
from dp_gate.policy.alerts import SEVERITIES

_HELP = {
    "ledger_up": "1 if the ledger answers and passes its checks.",
    "checked_timestamp_seconds": "When these gauges were read.",
    "epsilon": "The composed epsilon that the gate compares: the largest over the live cohorts.",
    "delta": "The delta at which dp_gate_epsilon holds.",
    "releases": "The releases that dp_gate_epsilon covers.",
    "budget_epsilon": "The budget of the cohort with the largest epsilon.",
    "budget_used_ratio": "The share of the budget used. A healthy plan may sit at 1.",
    "model_budget_used_ratio": "A model's share of the budget of the cohort that has used most.",
    "segment_budget_used_ratio": "The share of the budget used in one segment.",
    "headroom_days": "The days until the forecast's first block; +Inf if it has none.",
    "cohorts_outside_promise": "The live cohorts that are overridden, overspent, lost or seeded.",
    "resets": "The resets so far.",
    "enforcing": "1 in enforce mode, 0 in observe mode.",
    "last_release_timestamp_seconds": "When a model's latest day was released.",
    "open_incidents": "The incidents that are open.",
    "undelivered_pages": "The pages that a channel is still owed.",
}


class _Gauges:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._gauges: dict[str, Gauge] = {}

    def set(self, name: str, value: float, **labels: str) -> None:
        if name not in self._gauges:
            self._gauges[name] = Gauge(
                f"dp_gate_{name}", _HELP[name], list(labels), registry=self._registry
            )
        gauge = self._gauges[name]
        (gauge.labels(**labels) if labels else gauge).set(value)

    def text(self) -> bytes:
        return generate_latest(self._registry)


def ledger_down() -> bytes:
    """No figure is given, since an old or a zero one would flatter."""
    gauges = _Gauges()
    gauges.set("ledger_up", 0)
    return gauges.text()


def metrics(gate: Gate) -> bytes:
    """The gauges, in Prometheus's text format. It writes nothing to the ledger."""
    gauges, policy = _Gauges(), gate.policy
    with gate.ledger.read() as snapshot:
        retrains, unresolved = watch.last_retrains(snapshot), snapshot.outbox.unresolved()
        channels_of = partial(pages.channels_of, policy.alerts, snapshot.state)
        owed = Deliveries(snapshot.connection, snapshot.now).owed(channels_of)
    gauges.set("ledger_up", 1)
    gauges.set("checked_timestamp_seconds", snapshot.now)
    for dataset in snapshot.state.datasets.values():
        if not dataset.removed or any(dataset.spends()):
            _spend(gauges, dataset)
        if not dataset.removed and dataset.name in policy.datasets:
            with suppress(InputError):  # `alerts send` reports a forecast that cannot be made.
                days = planning.forecast(snapshot.books, policy, dataset.name, days=0).headroom_days
                gauges.set(
                    "headroom_days", math.inf if days is None else days, dataset=dataset.name
                )
    for (model, segment), entry in retrains.items():
        if model in policy.models:
            at = entry.at.timestamp()
            gauges.set("last_release_timestamp_seconds", at, model=model, segment=segment or "")
    levels = Counter(pages.severity(alert, policy.alerts, snapshot.state) for alert in unresolved)
    for severity in SEVERITIES:
        gauges.set("open_incidents", levels[severity], severity=severity)
    for channel in policy.alerts.channels:
        gauges.set("undelivered_pages", owed[channel], channel=channel)
    return gauges.text()


def _spend(gauges: _Gauges, dataset: DatasetState) -> None:
    name, reading = dataset.name, dataset.reading()
    marked = {(cohort, mark) for _, cohort, s in dataset.spends() for mark in outside_promise(s)}
    marks = Counter(mark for _, mark in marked)
    epsilon = math.inf if marks["seeded_noise"] else reading.epsilon
    gauges.set("epsilon", epsilon, dataset=name, method="renyi_filter")
    gauges.set("cohorts_outside_promise", len({cohort for cohort, _ in marked}), dataset=name)
    gauges.set("delta", reading.delta, dataset=name)
    gauges.set("releases", reading.releases, dataset=name)
    gauges.set("budget_epsilon", reading.budget_epsilon, dataset=name)
    gauges.set("budget_used_ratio", reading.budget_used, dataset=name)
    gauges.set("resets", dataset.resets, dataset=name)
    gauges.set("enforcing", dataset.policy.mode == "enforce", dataset=name)
    for model, share in spenders.shares(dataset).items():
        gauges.set("model_budget_used_ratio", share, dataset=name, model=model)
    for segment, table in dataset.cohorts.items():
        if segment:
            own = Reading.of(each_spend({segment: table}), reading.budget_epsilon, reading.delta)
            gauges.set("segment_budget_used_ratio", own.budget_used, dataset=name, segment=segment)
