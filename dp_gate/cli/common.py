"""Options and output that the commands share."""

import json
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from dp_gate.days import parse_day, today
from dp_gate.figures import jsonable

if TYPE_CHECKING:
    from dp_gate.gate import Gate

SCHEMA_VERSION = 1

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON on standard output.")]
PolicyOption = Annotated[
    Path | None,
    typer.Option("--policy", metavar="FILE", help="The policy. Default: ./dp-gate.toml."),
]
DayOption = Annotated[
    str | None,
    typer.Option("--day", metavar="YYYY-MM-DD", help="The logical day. Default: today, in UTC."),
]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A model in the policy.")]
DatasetArgument = Annotated[str, typer.Argument(metavar="DATASET", help="A dataset in the policy.")]
SegmentOption = Annotated[
    str | None, typer.Option("--segment", help="The segment, for a per-segment model.")
]

# Markup is off because names and reasons are the user's text.
console = Console(markup=False, highlight=False, emoji=False)


def say(text: str = "") -> None:
    """Print without wrapping, so that logs and pasted commands stay whole."""
    console.print(text, soft_wrap=True)


def emit(payload: Mapping[str, Any]) -> None:
    """Print one JSON document."""
    print(json.dumps({"schema_version": SCHEMA_VERSION, **jsonable(payload)}, indent=2))


def day_of(option: str | None) -> date:
    return today() if option is None else parse_day(option)


def policy_path(option: Path | None) -> Path | None:
    """``--policy`` is accepted before the command's name as well as after it."""
    return option or root_options.get("policy")


def open_gate(option: Path | None) -> "Gate":
    from dp_gate.gate import Gate

    return Gate.open(policy_path(option))


root_options: dict[str, Path | None] = {}
