"""Read all that a report needs in one snapshot, so that no slow sum holds the ledger open."""

from collections import deque
from dataclasses import dataclass

from dp_gate.errors import InputError
from dp_gate.ledger import Snapshot
from dp_gate.ledger.entries import (
    Binding,
    Body,
    Entry,
    Erasure,
    Gap,
    Note,
    Override,
    Refusal,
    Reset,
    Scan,
)
from dp_gate.ledger.state import Books
from dp_gate.reporting.story import Attempt, Story


@dataclass(frozen=True, kw_only=True)
class View:
    """The ledger as it stood at ``last``. Only ``now``, ``later`` and ``notes`` go past it."""

    last: Entry[Body]
    books: Books
    story: Story
    subjects: list[Attempt]
    """What is served for each segment that the report covers, the latest last."""
    past: bool
    now: Books
    later: list[Attempt]
    notes: list[Entry[Note]]
    refusals: list[Entry[Refusal]]
    resets: list[Entry[Reset]]
    scans: dict[int, Scan]
    overrides: list[Entry[Override]]
    erasures: list[Entry[Erasure]]
    gaps: list[Entry[Gap]]
    bindings: list[Entry[Binding]]


def read_view(
    ledger: Snapshot, model: str, *, release: int | None, segment: str | None, operator: bool
) -> View:
    story, books, until = Story.read(ledger), ledger.books, ledger.seq
    later: list[Attempt] = []
    if release is None:
        subjects = story.current(model, segment)
    else:
        subject = _asked(story, model, release, segment)
        subjects, until = [subject], subject.last_entry
        if until < ledger.seq:
            later = [a for a in story.attempts.values() if a.number > until and a.charged]
            [(_, books)] = deque(ledger.replay(until), maxlen=1)
            story = Story.read(ledger, until)
    last = ledger.entry(until)
    assert last is not None
    return View(
        last=last,
        books=books,
        story=story,
        subjects=subjects,
        past=release is not None,
        now=ledger.books,
        later=later,
        notes=list(ledger.entries(Note)),
        refusals=list(ledger.entries(Refusal, until=until)),
        resets=list(ledger.entries(Reset, until=until)),
        scans={entry.seq: entry.body for entry in ledger.entries(Scan, until=until)},
        overrides=list(ledger.entries(Override, until=until)),
        erasures=list(ledger.entries(Erasure, until=until)),
        gaps=list(ledger.entries(Gap, until=until)),
        bindings=list(ledger.entries(Binding, until=until)) if operator else [],
    )


def _asked(story: Story, model: str, release: int, segment: str | None) -> Attempt:
    found = story.attempts.get(release)
    if found is None:
        raise InputError(
            f"the ledger has no release {release}; `dp-gate log --kind release` lists them"
        )
    if found.body.model != model:
        raise InputError(f"release {release} is one of {found.body.model}, not of {model}")
    if segment not in (None, found.body.segment):
        raise InputError(f"release {release} is not one of segment {segment!r}")
    return found
