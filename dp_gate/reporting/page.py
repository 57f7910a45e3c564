"""The dashboard, and its charts as images for an orchestrator's metadata."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from dp_gate import days
from dp_gate.accounting.composition import VALIDITY
from dp_gate.figures import counted, delta_text, percent, round_up
from dp_gate.gate import Gate
from dp_gate.ledger import Snapshot, in_force
from dp_gate.ledger.state import DatasetState, each_spend
from dp_gate.ledger.status import DatasetStatus
from dp_gate.planning import Forecast
from dp_gate.reporting import cautions, phrases, plots, standing, totals
from dp_gate.reporting.card import Total
from dp_gate.reporting.document import Table, Tone
from dp_gate.reporting.render import markdown_text, render
from dp_gate.reporting.story import Story
from dp_gate.reporting.timeline import Block, Timeline, outlook, per_refresh, read_timeline

_DIALOG = 440  # the width at which Dagster shows Markdown metadata
_LAYOUTS = {"wide": (1086, 520), "narrow": (340, 340)}
_RECENT_BLOCKS = 6


@dataclass(frozen=True, kw_only=True)
class _Found:
    timeline: Timeline
    live: Total
    retired: Total | None
    segments: dict[str, Total]
    warnings: list[str]
    troubles: list[standing.Trouble]

    @property
    def blocked(self) -> bool:
        return any(trouble.state == "Blocked" for trouble in self.troubles)


@dataclass(frozen=True)
class _Tile:
    label: str
    value: str
    note: str
    filled: float | None = None


@dataclass(frozen=True, kw_only=True)
class _Panel:
    name: str
    state: str
    tone: Tone
    about: str
    warnings: list[str]
    tiles: list[_Tile]
    charts: dict[str, list[plots.Chart]]
    tables: dict[str, Table]


def charts(gate: Gate, dataset: str) -> dict[str, str]:
    """A dataset's charts by title, each as Markdown that holds its image."""
    with gate.ledger.read() as snapshot:
        found = _read(gate, snapshot, Story.read(snapshot), snapshot.state.dataset(dataset))
    timeline = found.timeline
    ahead = outlook(snapshot.books, gate.policy, dataset)
    alone = per_refresh(gate.ledger, timeline, cache=True)
    drawn = plots.draw(timeline, ahead, alone, first_width=_DIALOG, width=_DIALOG)
    return {chart.title: _markdown(chart, found.warnings) for chart in drawn}


def dashboard(gate: Gate) -> str:
    """Every dataset's spend, as one HTML page with no script and no outside request."""
    with gate.ledger.read() as snapshot:
        story = Story.read(snapshot)
        shown = [d for d in snapshot.state.datasets.values() if not d.removed or any(d.spends())]
        datasets = [_read(gate, snapshot, story, state) for state in shown]
    statuses = gate.status()
    panels = [
        _panel(gate, snapshot, found, statuses[found.timeline.name])
        for found in datasets
        if found.timeline.name in statuses
    ]
    at = phrases.moment(datetime.fromtimestamp(snapshot.now, UTC))
    subtitle = f"As of {at}, entry {snapshot.seq} of ledger {snapshot.state.ledger_id}."
    return render("dashboard.html", subtitle=subtitle, panels=panels)


def _markdown(chart: plots.Chart, warnings: list[str]) -> str:
    image = base64.b64encode(chart.drawing.file().encode()).decode()
    lines = [f"![{chart.title}](data:image/svg+xml;base64,{image})", markdown_text(chart.caption)]
    return "\n\n".join(lines + [f"**{markdown_text(warning)}**" for warning in warnings])


def _read(gate: Gate, ledger: Snapshot, story: Story, state: DatasetState) -> _Found:
    policy, name = state.policy, state.name
    live, retired = list(state.spends()), list(each_spend(ledger.books.retired(state.id)))
    warnings = list(cautions.marked(name, totals.marked_cohorts(live)))
    if policy.mode == "observe":
        warnings.append(f"{name} {cautions.OBSERVE}")
    if name not in gate.policy.datasets:
        warnings.append(f"{name} is not in the policy file, but its spend is live.")
    elif in_force.unapplied(ledger.state, gate.policy, [name]):
        warnings.append(cautions.UNAPPLIED)
    segments = policy.segments.values if policy.segments else []
    back = cautions.came_back(name, state.returned())
    troubles = standing.troubles(ledger.outbox.unresolved(), gate.policy, name)
    return _Found(
        timeline=read_timeline(ledger, story, state),
        live=totals.total(live, policy),
        retired=totals.total(retired, policy) if retired else None,
        segments={s: totals.total(totals.of_segment(live, s), policy) for s in segments},
        warnings=warnings,
        troubles=troubles + [standing.Trouble("Records are back", "warn", text) for text in back],
    )


def _panel(gate: Gate, ledger: Snapshot, found: _Found, status: DatasetStatus) -> _Panel:
    timeline = found.timeline
    ahead = outlook(ledger.books, gate.policy, timeline.name)
    alone = per_refresh(gate.ledger, timeline, cache=False)
    state, tone = _state(found, ahead)
    retired = f" The worst retired cohort: {phrases.spent(found.retired)}." if found.retired else ""
    latest = f"Latest day {timeline.latest}. " if timeline.readings else ""
    return _Panel(
        name=timeline.name,
        state=state,
        tone=tone,
        about=f"{latest}{counted(status.releases, 'release')} on live cohorts, "
        f"{status.releases_ever:,} ever; {counted(status.resets, 'reset')}.{retired}",
        warnings=[trouble.text for trouble in found.troubles] + found.warnings,
        tiles=[*_spend_tiles(found.live, status), _headroom(ahead, blocked=found.blocked)],
        charts={
            layout: plots.draw(timeline, ahead, alone, first_width=first, width=width)
            for layout, (first, width) in _LAYOUTS.items()
        },
        tables=dict(_tables(found)),
    )


def _state(found: _Found, ahead: Forecast | None) -> tuple[str, Tone]:
    """Everything that is amiss, the worst first."""
    verdict = phrases.verdict(found.live, observing=found.timeline.policy.mode == "observe")
    states = [*((trouble.state, trouble.tone) for trouble in found.troubles), verdict]
    if ahead and ahead.first_block and not (ahead.observing or found.blocked):
        states.append((f"Will be blocked on {ahead.first_block}", "warn"))
    amiss = sorted(
        (s for s in dict.fromkeys(states) if s[1] != "good"), key=lambda s: s[1] != "bad"
    )
    if not amiss:
        return verdict
    return "; ".join(state for state, _ in amiss).capitalize(), amiss[0][1]


def _spend_tiles(live: Total, status: DatasetStatus) -> Iterator[_Tile]:
    delta = f"δ {delta_text(live.delta)}"
    note = f"by the worst live cohort, of a budget of ε {live.budget_epsilon:g}"
    yield _Tile("Budget used", percent(live.budget_used), note, min(live.budget_used, 1))
    if live.order is None or "seeded_noise" in live.outside_promise:
        yield _Tile("Composed ε", phrases.headline(live), "")
        return
    yield _Tile("Composed ε", round_up(live.epsilon), f"{delta}, {phrases.basis(live)}")
    if status.tight is not None:
        label = "Tight ε" if status.tight.method == "tight" else "Best Rényi ε"
        note = f"{delta}, {counted(live.releases, 'release')}; {VALIDITY}"
        yield _Tile(label, round_up(status.tight.epsilon), note)


def _headroom(ahead: Forecast | None, *, blocked: bool) -> _Tile:
    if ahead is None:
        return _Tile("Headroom", "Unknown", "dp-gate forecast says why")
    if ahead.first_block is None:
        until = "on schedule" if ahead.certain else f"through {ahead.through}"
        note = "but retrains are stopped" if blocked else "with no retries and punctual purges"
        return _Tile("Headroom", "Lasts", f"the budget blocks nothing {until}, {note}")
    lifts = f"lifts on {ahead.lifts}" if ahead.lifts else f"has not lifted by {ahead.through}"
    verb = "would be" if ahead.observing else "is" if ahead.blocked_now else "will be"
    note = f"{ahead.model} {verb} blocked on {ahead.first_block}; the block {lifts}"
    return _Tile("Headroom", counted(ahead.headroom_days or 0, "day"), note)


def _tables(found: _Found) -> Iterator[tuple[str, Table]]:
    if (models := standing.models(found.timeline)).rows:
        yield "Models", models
    if found.segments:
        ranked = sorted(found.segments.items(), key=lambda pair: -pair[1].epsilon)
        yield "Segments", Table(["segment", "spend"], [[n, phrases.spent(t)] for n, t in ranked])
    runs: dict[tuple[str, str], list[Block]] = {}
    for _, block in found.timeline.blocks:
        reason = block.reason if block.refused else f"{block.reason}, admitted by observe mode"
        runs.setdefault((standing.who(block.model, block.segment), reason), []).append(block)
    rows = [
        (window.last, [str(window), who, reason, str(_last_entry(blocks, window))])
        for (who, reason), blocks in runs.items()
        for window in days.runs(block.day for block in blocks)
    ]
    if rows:
        recent = [row for _, row in sorted(rows, reverse=True)[:_RECENT_BLOCKS]]
        yield "Latest blocks", Table(["days", "model", "reason", "entry"], recent)


def _last_entry(blocks: list[Block], window: days.Window) -> int:
    return max(block.entry for block in blocks if block.day in window)
