import math
from pathlib import Path
from typing import get_args

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dp_gate.policy.alerts import Kind

COST = 6 / (2 * 1.2**2)
FLOOR = math.log(5 / 6) - math.log(6e-9) / 5
SHARE = COST / (8 - FLOOR)
DOCS = Path(__file__).parents[2] / "docs"


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_gauges_give_the_spend_and_keep_labels_as_text(project, pipeline, hook):
    tenant = 'a"} 1\nevil{b="\\'
    segments = {"column": "tenant", "values": [tenant]}
    project.init(dataset={"segments": segments}, model={"per_segment": True})
    pipeline.run(0, rows=project.rows(0, tenant=tenant), segment=tenant)
    assert project.cli("metrics", "--out", "gate.prom").code == 0
    found = {own.name: own for own in samples((project.folder / "gate.prom").read_text())}
    expected = {
        "ledger_up": 1,
        "epsilon": COST + FLOOR,
        "delta": 1e-9,
        "releases": 1,
        "budget_used_ratio": SHARE,
        "model_budget_used_ratio": SHARE,
        "segment_budget_used_ratio": SHARE,
        "headroom_days": math.inf,
    }
    assert {name: found[f"dp_gate_{name}"].value for name in expected} == pytest.approx(expected)
    assert found["dp_gate_segment_budget_used_ratio"].labels["segment"] == tenant
    manual = (DOCS / "alerts.md").read_text()
    assert [name for name in found if f"`{name}`" not in manual] == []


def test_seeded_noise_leaves_no_finite_epsilon_in_the_gauges(project, pipeline):
    with project.init().reserve("ranker", day=project.day(1), rows=project.rows(1)) as grant:
        grant.start("training", private=False)
    found = {own.name: own.value for own in samples(project.cli("metrics").out)}
    assert (found["dp_gate_epsilon"], found["dp_gate_cohorts_outside_promise"]) == (math.inf, 2)


def test_a_lost_ledger_leaves_no_old_figure_in_the_gauges(project):
    project.init()
    project.cli("metrics", "--out", "gate.prom")
    (project.folder / "ledger.db").unlink()
    assert project.cli("metrics", "--out", "gate.prom").code == 4
    (only,) = samples((project.folder / "gate.prom").read_text())
    assert (only.name, only.value) == ("dp_gate_ledger_up", 0)


def test_explain_gives_a_releases_cost_as_it_was_then(project, pipeline):
    project.init()
    for day in (0, 1, 2):
        pipeline.run(day)
    found = project.cli("explain", "ranker", "--day", project.day(1), "--json").json
    own = found["datasets"]["interactions"]
    assert (found["admitted"], found["outcome"]) == (True, "finished")
    assert own["budget_taken"] == pytest.approx(SHARE)
    assert own["before"]["epsilon"] == pytest.approx(COST + FLOOR)
    assert own["after"]["epsilon"] == pytest.approx(2 * COST + FLOOR)
    text = project.cli("explain", found["number"]).out
    assert "47.40% of the budget of 2026-01-01 to 2026-01-02" in text


def test_explain_gives_a_refusals_cause_and_what_came_of_it(project, pipeline):
    project.init()
    pipeline.block()
    refusal = project.cli("explain", "--json").json
    assert (refusal["reason"], refusal["admitted_since"]) == ("over_budget", None)
    assert refusal["datasets"]["interactions"]["spent_by"] == pytest.approx({"ranker": 2 * SHARE})
    pipeline.run(2)
    assert "It has been admitted since" in project.cli("explain", refusal["number"]).out


def test_explain_says_that_a_voided_release_cost_nothing(project, pipeline):
    project.init().reserve("ranker", day=project.day(0), rows=project.rows(0)).void("a typo")
    assert "taken back" in project.cli("explain").out


@pytest.mark.parametrize("arguments", [["1"], ["9" * 30], ["nobody"], ["--day", "soon"], []])
def test_explain_refuses_what_the_ledger_does_not_have(project, arguments):
    project.init()
    assert project.cli("explain", *arguments).code == 2


def test_the_runbook_has_a_section_for_every_alert():
    runbook = (DOCS / "runbook.md").read_text()
    assert [kind for kind in get_args(Kind) if f"\n## {kind}\n" not in runbook] == []
