"""Check what callers hand the gate, before the ledger is touched."""

from collections.abc import Mapping
from datetime import date
from typing import Literal

from dp_gate.accounting.mechanisms import Mechanism, to_stored
from dp_gate.days import logical_day
from dp_gate.errors import InputError
from dp_gate.gate.request import Request
from dp_gate.policy import Policy


def request(
    policy: Policy,
    model: str,
    day: date | str,
    rows: Literal["handed_out", "listed", "unseen"],
    segment: str | None,
    mechanisms: Mapping[str, Mechanism] | None = None,
) -> Request:
    settings = policy.model(model)
    if segment is not None and not settings.per_segment:
        raise InputError(f"{model} is not a per_segment model, so it takes no segment")
    for name in settings.datasets:
        dataset = policy.datasets[name]
        if settings.per_segment and dataset.segments and segment not in dataset.segments.values:
            raise InputError(
                f"{model} needs one of the segments of {name} "
                f"({', '.join(dataset.segments.values)}), not {segment!r}"
            )
        if rows == "unseen" and dataset.renewal == "rotation":
            raise InputError(f"{name} rotates its units, so the gate has to see the rows")
    own = None if mechanisms is None else _mechanisms(mechanisms)
    return Request(model=model, day=logical_day(day), rows=rows, segment=segment, mechanisms=own)


def attempt(given: object) -> str | None:
    if given is None or (isinstance(given, str) and given.strip()):
        return given
    raise InputError(f"attempt must be text that names this one execution, not {given!r}")


def context(given: Mapping[str, object] | None) -> dict[str, str]:
    """Values are kept as text. None, such as the URL of a run that has none, is left out."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"context must be a dict, not {type(given).__name__}")
    return {str(key): str(value) for key, value in (given or {}).items() if value is not None}


def _mechanisms(given: Mapping[str, Mechanism]) -> dict[str, Mechanism]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError('mechanisms must be a dict by name, such as {"training": DpSgd(...)}')
    if not given:
        raise InputError("mechanisms is empty, so there is nothing to charge")
    for mechanism in given.values():
        to_stored(mechanism)
    return dict(given)
