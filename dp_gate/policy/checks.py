"""Problems that lie between a policy's keys. Each check yields ``(key, problem)``."""

import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from dp_gate.accounting import renyi
from dp_gate.figures import delta_text
from dp_gate.policy.datasets import Dataset, segment_label
from dp_gate.policy.models import TRAINING, Model

Problems = Iterator[tuple[str, str]]


def problems(datasets: Mapping[str, Dataset], models: Mapping[str, Model]) -> Problems:
    """Tables may lack the keys that were wrong; a check that needs one of those is skipped."""
    for name, dataset in datasets.items():
        for check in (_delta, _order, _unit, _row_inputs, _segments, _source_columns):
            yield from _run(f"datasets.{name}", check, dataset)
        others = {other: datasets[other] for other in list(datasets)[: list(datasets).index(name)]}
        yield from _run(f"datasets.{name}", shared_sources, dataset, others)
    for name, model in models.items():
        yield from _run(f"models.{name}", _datasets, model, datasets)
        yield from _run(f"models.{name}", _settings, model)
        for used in getattr(model, "datasets", []):
            for pair in (_reach, _pairing) if used in datasets else ():
                yield from _run(f"models.{name}", pair, model, used, datasets[used])


def _run(table: str, check: Callable[..., Problems], *tables: object) -> Problems:
    with suppress(AttributeError):
        for key, problem in check(*tables):
            yield f"{table}.{key}", problem


def _delta(dataset: Dataset) -> Problems:
    if dataset.budget.delta * dataset.records >= 1:
        yield (
            "budget.delta",
            f"must be below 1/rows = {delta_text(1 / dataset.records)} (rows_per_day × "
            f"retention_days = {dataset.records:,.0f}), or publishing a whole record would fit it",
        )


def _order(dataset: Dataset) -> Problems:
    budget = dataset.budget
    delta = budget.delta * (1 - budget.delta_share)
    order = dataset.order or renyi.MAX_ORDER
    if renyi.capacity(budget.epsilon, order, delta) <= 0:
        floor = budget.epsilon - renyi.capacity(budget.epsilon, order, delta)
        yield (
            "order" if dataset.order else "budget.epsilon",
            f"nothing fits ε {budget.epsilon:g}: at order {order} any release reads at least "
            f"{floor:.3g}" + ("; raise the order or leave it out" if dataset.order else ""),
        )


def _unit(dataset: Dataset) -> Problems:
    if (unit := dataset.unit) is None:
        return
    for key, renewal in (("until", "horizon"), ("period", "period")):
        if (getattr(unit, key) is None) == (unit.renewal == renewal):
            yield f"unit.{key}", f'is needed with renewal = "{renewal}", and only then'
    if unit.until and unit.until < dataset.first_day:
        yield "unit.until", "is before first_day"


def _row_inputs(dataset: Dataset) -> Problems:
    if dataset.row_inputs == "own_record":
        if dataset.lookback_days:
            yield "lookback_days", 'needs row_inputs = "own_unit"'
        return
    if dataset.unit is None:
        yield "row_inputs", '"own_unit" needs a unit, since one record then changes many rows'
    if "lookback_days" not in dataset.model_fields_set:
        yield "lookback_days", 'is needed with row_inputs = "own_unit"'
    if dataset.lookback_days and dataset.renewal == "period":
        yield (
            "lookback_days",
            "crosses a period: the first rows of each period would draw on the one before, "
            'which is another unit. Use renewal = "horizon" or "rotation"',
        )


def _segments(dataset: Dataset) -> Problems:
    values = dataset.segments.values if dataset.segments else []
    if len({segment_label(value) for value in values}) < len(values):
        yield "segments.values", "two values have the same checksum; rename one"


def _source_columns(dataset: Dataset) -> Problems:
    for name, source in dataset.sources.items():
        if source.id_columns and len(source.id_columns) != len(dataset.id_columns):
            yield f"sources.{name}.id_columns", "must name as many columns as the dataset's"


def shared_sources(dataset: Dataset, others: Mapping[str, Dataset]) -> Problems:
    """Two datasets over the same records would give each record two budgets."""
    for name, place in _places(dataset).items():
        for other, theirs in others.items():
            if place in _places(theirs).values():
                yield (
                    f"sources.{name}",
                    f"holds the records of the dataset {other}, which would get a second budget. "
                    "Let the models share one dataset",
                )


def _places(dataset: Dataset) -> dict[str, object]:
    places: dict[str, object] = {}
    for name, source in dataset.sources.items():
        place = source.model_dump(include={"path", "url", "table", "query", "function"})
        if isinstance(place.get("path"), str):
            place["path"] = posixpath.normpath(place["path"])
        places[name] = (place, source.id_columns or dataset.id_columns)
    return places


def _datasets(model: Model, datasets: Mapping[str, Dataset]) -> Problems:
    for name in model.datasets:
        if name not in datasets:
            yield "dataset", f"there is no dataset {name!r}; there are {', '.join(datasets)}"
    if model.combine == "join":
        yield (
            "combine",
            "a join of private datasets is refused: one record would feed many rows, and "
            "clipping bounds only one. Train on their union, or declare the joined table as "
            "one dataset with a unit",
        )
    elif len(model.datasets) > 1 and model.combine is None:
        yield "combine", 'is needed with several datasets; write combine = "union"'


def _settings(model: Model) -> Problems:
    if TRAINING in model.statistics:
        yield f"statistics.{TRAINING}", "is the name of the retrain itself; choose another"
    if model.on_exhausted == "trim" and model.rows == "unseen":
        yield "on_exhausted", '"trim" needs the gate to hand out the rows, but rows = "unseen"'
    if model.max_noise_multiplier and model.noise_multiplier != "auto":
        yield "max_noise_multiplier", 'needs noise_multiplier = "auto"'


def _reach(model: Model, name: str, dataset: Dataset) -> Problems:
    reach = model.window_days + model.lag_days + dataset.lookback_days
    if reach > dataset.retention_days:
        parts = "window_days + lag_days" + (" + lookback_days" if dataset.lookback_days else "")
        yield (
            "window_days",
            f"{parts} is {reach}, longer than the retention_days of {name} "
            f"({dataset.retention_days})",
        )


def _pairing(model: Model, name: str, dataset: Dataset) -> Problems:
    if model.per_segment and dataset.segments is None:
        yield "per_segment", f"needs datasets.{name}.segments"
    if model.rows == "unseen" and dataset.renewal == "rotation":
        yield "rows", f'{name} has renewal = "rotation", which needs the gate to see the rows'
    for statistic, settings in model.statistics.items():
        if settings.delta and not dataset.budget.delta_share:
            yield f"statistics.{statistic}.delta", f"needs datasets.{name}.budget.delta_share"
