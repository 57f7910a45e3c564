"""A report's text: the noisy results that were released with a model."""

from collections.abc import Iterator, Mapping
from typing import Any

from dp_gate.reporting.card import Subject
from dp_gate.reporting.document import Block, Paragraph, Table

_METRICS = {"rows": "rows", "accuracy": "accuracy", "log_loss": "log loss", "auc": "AUC"}


def results(release: Subject | None) -> Iterator[Block]:
    if release is None or not release.results:
        return
    yield Paragraph(
        "These come from charged mechanisms, so none is exact. A range is the 95% interval of "
        "the noise; it leaves out sampling error."
    )
    others: list[list[str]] = []
    for name, result in release.results.items():
        if result.get("kind") == "evaluation":
            yield from _evaluation(name, result)
        else:
            others += _flat(name, {key: value for key, value in result.items() if key != "kind"})
    if others:
        yield Table(["result", "value"], others)


def _evaluation(name: str, result: Mapping[str, Any]) -> Iterator[Block]:
    groups = [("all", result), *((g["group"], g["metrics"]) for g in result["groups"])]
    yield Table(
        [name, *_METRICS.values()],
        [
            [str(group), *(_value(own[key]) if own else "too small to show" for key in _METRICS)]
            for group, own in groups
        ],
    )
    bands = [
        [
            f"{b['low']:.3g} to {b['high']:.3g}",
            *map(_value, (b["rows"], b["predicted"], b["observed"])),
        ]
        for b in result["calibration"]
    ]
    if bands:
        yield Table(["calibration: score", "rows", "predicted", "observed"], bands)


def _flat(name: str, value: Any) -> Iterator[list[str]]:
    if isinstance(value, Mapping) and not _is_estimate(value):
        for key, item in value.items():
            yield from _flat(f"{name} / {key}", item)
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        yield from ([name, _value(item)] for item in value)
    else:
        yield [name, _value(value)]


def _value(value: Any) -> str:
    if _is_estimate(value):
        return "{} ({} to {})".format(*(_value(value[key]) for key in ("value", "low", "high")))
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_value, value))
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "none" if value is None else str(value)


def _is_estimate(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"value", "low", "high"}
