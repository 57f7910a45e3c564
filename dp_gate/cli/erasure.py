"""The commands that answer a request for erasure."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from dp_gate.cli.common import DatasetArgument, JsonFlag, PolicyOption, emit, open_gate, say
from dp_gate.figures import counted, jsonable

if TYPE_CHECKING:
    import pandas as pd

    from dp_gate.gate import Gate
    from dp_gate.gate.trace import Carrier, Trace
    from dp_gate.retention.erase import Of

IdsOption = Annotated[
    str, typer.Option("--ids", metavar="FILE", help="Ids, one a line; several columns as CSV.")
]
UnitsFlag = Annotated[
    bool, typer.Option("--units", help="The ids are of the dataset's unit, not of records.")
]


def erase(
    dataset: DatasetArgument,
    ids: IdsOption,
    units: UnitsFlag = False,
    reason: Annotated[str | None, typer.Option(help="For the ledger. Put no id in it.")] = None,
    policy: PolicyOption = None,
    json: JsonFlag = False,
) -> None:
    """Keep records out of every later training set, for good. Nothing is refunded."""
    gate = open_gate(policy)
    of: Of = "units" if units else "records"
    done = gate.erase(dataset, _read(gate, dataset, ids, of), of=of, reason=reason)
    if json:
        return emit(jsonable(done))
    before = f"; {done.already_erased:,} had been erased before" if done.already_erased else ""
    say(f"Erased {counted(done.erased, of[:-1])} from every later training set{before}.")
    if done.never_seen:
        say(
            f"No release or scan has seen {done.never_seen:,} of the ids; check that they are "
            f"right.{_hint(gate, dataset, of)}"
        )
    return say("They stay in the sources until you delete them, and in models already released.")


def trace(
    dataset: DatasetArgument,
    ids: IdsOption,
    units: UnitsFlag = False,
    policy: PolicyOption = None,
    json: JsonFlag = False,
) -> None:
    """Show whether records are gone from the sources, and which models may still carry them."""
    gate = open_gate(policy)
    of: Of = "units" if units else "records"
    traces = gate.trace(dataset, _read(gate, dataset, ids, of), of=of)
    if json:
        return emit({of: traces})
    periodic = gate.policy.dataset(dataset).renewal == "period"
    say("\n\n".join("\n".join(_lines(found, of[:-1], periodic)) for found in traces))
    if strangers := sum(not found.recognized for found in traces):
        say(
            f"\nNeither the ledger nor a source shows {strangers:,} of the ids. A wrong id reads "
            f"as gone, so check that they are right.{_hint(gate, dataset, of)}"
        )
    return None


def _read(gate: "Gate", dataset: str, file: str, of: "Of") -> "pd.DataFrame":
    from dp_gate.retention.erase import id_columns
    from dp_gate.sources import read_ids

    with gate.ledger.read() as snapshot:
        columns = id_columns(snapshot.state.dataset(dataset), of)
    return read_ids(file, columns)


def _hint(gate: "Gate", dataset: str, of: "Of") -> str:
    mistakable = of == "records" and gate.policy.dataset(dataset).unit
    return " If they are ids of units, run this again with --units." if mistakable else ""


def _lines(found: "Trace", noun: str, periodic: bool) -> Iterator[str]:
    facts = [f"cohort {found.cohort}" if found.cohort else "no cohort is recorded for it"]
    facts += ["retired"] * found.retired + ["erased"] * found.erased
    facts += ["the id is not recognized"] * (not found.recognized)
    yield f"{noun} {found.number} of the list: {', '.join(facts)}"
    yield f"  spend per {found.spend_per}{'' if found.cohort else ', at most'}: {found.spend}"
    if periodic:
        yield "    the total grows with each period; `dp-gate report` composes them"
    where = ", ".join(f"{source}: {presence}" for source, presence in found.sources.items())
    yield f"  gone from the sources: {'yes' if found.gone_from_sources else 'no'} ({where})"
    models = [carrier for carrier in found.carriers if carrier.is_model]
    verdict = "no" if not found.gone_from_models else "yes, all that may carry it are withdrawn"
    yield f"  gone from the models: {verdict if models else 'no released model has it'}"
    for name, free in found.first_free.items():
        own = [c for c in models if "/".join(filter(None, (c.model, c.segment))) == name]
        yield f"    {name}: {_carriers(own)}"
        yield f"      first release free of it: {free or 'none yet'}"
    if others := len(found.carriers) - len(models):
        yield f"    and {counted(others, 'release')} that published no model"


def _carriers(own: list["Carrier"]) -> str:
    numbers = [str(carrier.release) for carrier in own]
    listed = ", ".join(numbers if len(own) <= 8 else [*numbers[:3], "…", *numbers[-3:]])
    counts = {
        "only through a warm start": sum(c.through == "warm_start" for c in own),
        "withdrawn": sum(c.withdrawn for c in own),
        "with derived copies": sum(c.copies > 0 for c in own),
    }
    notes = "".join(f"; {count} {what}" for what, count in counts.items() if count)
    return f"{counted(len(own), 'release')} may carry it ({listed}){notes}"
