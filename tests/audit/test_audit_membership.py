from functools import partial

import numpy as np
import pytest
import torch
from dp_accounting import dp_event
from dp_accounting.pld import PLDAccountant
from scipy import stats
from torch import nn

from dp_gate import statistics, training
from dp_gate.audit import audit_membership
from dp_gate.errors import InputError
from dp_gate.training.gradients import Gradients

BY_USER = {
    "unit": {
        "columns": ["user"],
        "renewal": "period",
        "period": "year",
        "max_rows": 10,
        "units_per_window": 60,
    }
}


@pytest.fixture
def run(rows, recipe):
    usual = {"recipe": recipe, "rows": rows, "rows_are": "synthetic", "canaries": 400, "seed": 0}
    return lambda gate, **changes: audit_membership(
        gate, **usual | {"model": "ranker", "releases": 1} | changes
    )


def test_healthy_trainer_passes_and_every_adversary_wins_without_noise(
    small, run, notes, incidents
):
    gate = small.init()
    result = run(gate, releases=3)
    assert result.informative
    assert result.could_fail
    assert result.epsilon_confidence == 0.999
    assert not result.failed
    assert incidents(gate) == []
    (note,) = notes(gate)
    attacks = {attack["access"]: attack for attack in note["attacks"]}
    assert list(attacks) == [
        *("every_step", "weights", "confidence", "risk_band", "label", "many_releases")
    ]
    for access, attack in attacks.items():
        step = dp_event.PoissonSampledDpEvent(0.5, dp_event.GaussianDpEvent(5.0))
        steps = 24 if access == "many_releases" else 8
        claim = PLDAccountant().compose(step, steps).get_epsilon(1e-8)
        assert attack["claimed_epsilon"] == pytest.approx(claim, abs=0.01)
        assert attack["epsilon_lower"] < claim
        assert attack["control"]["epsilon_lower"] > 1
        assert attack["advantage"][0] <= attack["proven_advantage"]
    assert note["claimed_epsilon"] == attacks["weights"]["claimed_epsilon"]


def test_edge_on_the_weights_is_the_gaussian_optimum_and_grows_with_releases(small, run, recipe):
    gate = small.init(model={"sample_rate": 1.0, "steps": 4, "noise_multiplier": 4.0})
    plain = partial(recipe, optimizer=partial(torch.optim.SGD, lr=0.1))
    attacks = run(gate, recipe=plain, canaries=4000, releases=9).attacks
    for access, mu in [("every_step", 0.5), ("weights", 0.5), ("many_releases", 1.5)]:
        assert attacks[access].advantage.point == pytest.approx(
            2 * stats.norm.cdf(mu / 2) - 1, abs=0.04
        )


def test_trainer_with_far_too_little_noise_is_caught_and_pages_until_an_audit_passes(
    small, run, too_little_noise, monkeypatch, incidents, recipe
):
    gate = small.init()
    too_little_noise()
    result = run(gate)
    assert result.failed
    assert {"every_step", "weights", "confidence"} <= {a.access for a in result.above_claim}
    (alert,) = incidents(gate)
    assert (alert.incident, alert.kind) == ("audit_failed/ranker", "audit_failed")
    assert alert.details["datasets"] == ["interactions"]
    assert "leaks more than it is charged for" in alert.details["message"]

    monkeypatch.undo()
    small.edit(model={"sample_rate": 1e-6})
    assert not run(small.gate).informative
    assert len(incidents(gate)) == 1
    assert not run(gate).failed
    assert incidents(gate) == []


def test_trainer_with_half_the_noise_is_caught_by_its_advantage_where_epsilon_shows_nothing(
    small, run, too_little_noise, incidents
):
    gate = small.init(model={"sample_rate": 1.0, "steps": 4, "noise_multiplier": 4.0})
    too_little_noise(1 / 2)
    result = run(gate, canaries=2000)
    assert all(a.epsilon_lower < a.claimed_epsilon for a in result.attacks.values())
    # μ is 1 where 1/2 is charged for, and the advantage is 2Φ(μ/2) − 1.
    assert 0.1974 < result.attacks["every_step"].advantage_lower < 0.3829
    assert "against a proven bound of 0.198" in incidents(gate)[0].details["message"]


@pytest.mark.parametrize("weaker", [{"canaries": 399, "releases": 2}, {"releases": 1}])
def test_smaller_audit_does_not_clear_a_failure(
    small, run, too_little_noise, monkeypatch, incidents, notes, weaker
):
    gate = small.init()
    too_little_noise()
    run(gate, releases=2)
    monkeypatch.undo()
    result = run(gate, **weaker)
    assert not result.failed
    assert "with at least 400 canaries and 2 releases" in result.summary
    assert len(incidents(gate)) == 1
    assert [note["failed"] for note in notes(gate)] == [True]


@pytest.mark.parametrize(
    ("other", "share"), [({"noise_multiplier": 2000.0}, 1 / 20), ({"max_grad_norm": 0.05}, 1)]
)
def test_pass_under_settings_that_could_hide_the_fault_does_not_clear_a_failure(
    small, run, too_little_noise, incidents, other, share
):
    too_little_noise()
    assert run(small.init()).failed
    too_little_noise(share)
    gate = small.edit(model=other).gate
    result = run(gate)
    assert not result.failed
    assert "under the settings that failed: DP-SGD (q 0.5, σ 5, 8 steps)" in result.summary
    assert len(incidents(gate)) == 1


def test_failure_follows_a_renamed_model_until_it_passes(small, run, too_little_noise, incidents):
    gate = small.init()
    gate.spend("ranker", day=small.day(0))
    too_little_noise()
    assert run(gate).failed
    too_little_noise(1)
    old = small.settings["models"].pop("ranker")
    gate = small.edit(models={"sorter": old | {"renamed_from": "ranker"}}).gate
    assert small.cli("apply").code == 0
    assert run(gate, model="sorter", canaries=200).standing_failure
    assert "Contradicted by an audit" in small.cli("report", "sorter").out
    run(gate, model="sorter")
    assert incidents(gate) == []
    assert "A later one passed" in small.cli("report", "sorter").out


def test_narrow_intervals_do_not_make_a_page_likelier(small, run):
    result = run(small.init(dataset={"budget": {"delta": 1e-5}}), confidence=0.5)
    assert result.epsilon_confidence == 0.95


def test_trainer_that_clips_rows_where_it_should_clip_units_is_caught(small, run, monkeypatch):
    gate = small.init(dataset=BY_USER)
    assert not run(gate).failed
    honest = Gradients.add_clipped
    monkeypatch.setattr(
        Gradients, "add_clipped", lambda self, totals, bound, _: honest(self, totals, bound, None)
    )
    assert run(gate).failed


def test_larger_delta_lowers_the_confidence_of_the_bounds_and_not_their_power(
    small, run, too_little_noise
):
    too_little_noise()
    result = run(small.init(dataset={"budget": {"delta": 1e-5}}))
    assert result.failed
    assert result.epsilon_confidence == 0.95


def test_audit_that_finds_nothing_without_noise_is_uninformative(small, run, notes):
    gate = small.init(model={"sample_rate": 1e-6})
    result = run(gate)
    assert "uninformative" in result.summary
    assert not notes(gate)[0]["informative"]


def test_each_adversary_is_uninformative_by_itself(small, run, recipe):
    frozen = partial(recipe, optimizer=partial(torch.optim.SGD, lr=0))
    result = run(small.init(), recipe=frozen)
    assert [a.access for a in result.attacks.values() if a.informative] == ["every_step"]
    assert "The attack that sees the weights is uninformative" in result.summary


def test_label_gives_a_canary_away_even_where_its_pull_is_tiny(small, run, recipe):
    def timid(grant):
        module = nn.Linear(2, 2)
        with torch.no_grad():
            module.weight.zero_(), module.bias.copy_(torch.tensor([1.0, 0.0]))
        slow = partial(torch.optim.SGD, lr=0.05)
        return recipe(grant, module=module, optimizer=slow, public_weights="set by hand")

    assert run(small.init(), recipe=timid).attacks["label"].control.epsilon_lower > 1


def test_audit_too_small_to_refute_the_claim_says_so(small, run):
    result = run(small.init(model={"noise_multiplier": 0.6}), canaries=100)
    assert not result.could_fail
    assert "not even a run with no noise would refute it" in result.summary


def test_user_with_many_records_is_exposed_without_paging_until_it_is_the_unit(
    project_in, tmp_path, small, run, notes, incidents
):
    gate = small.init()
    result = run(gate, group="user")
    assert result.attacks["weights"].epsilon_lower > result.claimed_epsilon
    assert not result.failed
    assert (len(notes(gate, "group_audit")), notes(gate), incidents(gate)) == (1, [], [])

    by_user = project_in(tmp_path / "by_user").edit(**small.settings).init(dataset=BY_USER)
    assert run(by_user, group="user").above_claim == []


def test_group_that_is_part_of_a_unit_is_bounded_as_a_replaced_unit(small, run):
    attacks = run(small.init(dataset=BY_USER), group="event_id", canaries=20).attacks
    assert attacks["ordinary"].proven_advantage == 2 * attacks["weights"].proven_advantage


def test_audit_charges_nothing_and_publishes_nothing(small, run, recipe):
    gate = small.init(model={"statistics": {"count": {"noise_multiplier": 5.0}}})
    receipts = []

    def whole_step(grant):
        module = recipe(grant, warm_start=True)
        statistics.count(grant)
        receipts.append(grant.publish(module))

    before = sorted(small.folder.iterdir())
    run(gate, recipe=whole_step)
    assert [receipt.private for receipt in receipts] == [False, False]
    assert (small.status().releases, small.status().epsilon) == (0, 0)
    assert sorted(small.folder.iterdir()) == before
    assert gate.verify()


def test_recipe_gets_the_policys_settings_and_no_forbidden_column(small, run, recipe):
    gate = small.init(dataset=BY_USER | {"forbidden_features": ["tenant"]}, model={"steps": 3})
    seen = []

    def watched(grant):
        mechanism = grant.mechanism("training")
        seen.append((mechanism.sample_rate, mechanism.steps, grant.expected_units))
        assert "tenant" not in grant.columns
        return recipe(grant)

    assert run(gate, recipe=watched).units == 60
    assert seen == [(0.5, 3, 60)] * 2


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(60, 40), nn.Linear(2, 40)

    def forward(self, user, item):
        return torch.sigmoid((self.users(user) * self.items(item)).mean(1))


def test_canaries_have_power_in_a_model_with_several_inputs_and_probabilities(small, run, recipe):
    def towers(grant):
        return recipe(
            grant,
            module=TwoTowers(),
            features=lambda r: ((r["user"], r[["x", "z"]]), r["y"].to_numpy(np.float32)),
            loss=nn.BCELoss(reduction="none"),
        )

    attacks = run(small.init(), recipe=towers).attacks
    assert min(attacks[access].control.epsilon_lower for access in ("weights", "confidence")) > 2


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
def test_own_loop_is_audited_as_it_is(small, run, noises, too_little_noise, kind):
    def own_loop(grant):
        module, criterion = nn.Linear(2, 2), nn.CrossEntropyLoss()
        plain = kind(module.parameters(), lr=0.5)
        schedule = torch.optim.lr_scheduler.StepLR(plain, 4)
        module, optimizer, loader = training.make_private(
            grant,
            module,
            plain,
            features=lambda rows: (rows[["x", "z"]], rows["y"]),
            criterion=criterion,
            noise=next(noises),
        )
        for inputs, targets in loader:
            optimizer.zero_grad()
            criterion(module(inputs), targets).backward()
            optimizer.step()
            schedule.step()

    too_little_noise()
    result = run(small.init(), recipe=own_loop)
    assert result.failed
    assert result.attacks["weights"].advantage.low > result.attacks["weights"].proven_advantage


def test_auto_noise_is_what_the_gate_would_grant(small, run):
    gate = small.init(model={"noise_multiplier": "auto"})
    granted = gate.check("ranker", day=small.day(0), rows=small.rows(0)).mechanisms["training"]
    assert run(gate, canaries=20).to_json()["mechanism"] == granted


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"recipe": lambda grant: nn.Linear(2, 2)}, "did not train under the grant"),
        ({"recipe": lambda: None}, "the recipe raised TypeError"),
        ({"recipe": "nowhere:train"}, "cannot be imported"),
        ({"recipe": "train.py"}, "names no function"),
        ({"canaries": 3}, "at least 20 canaries"),
        ({"confidence": 95}, "below 1"),
        ({"group": "nobody"}, "no column 'nobody'"),
    ],
)
def test_mistakes_are_bad_input_and_record_nothing(small, run, notes, changes, says):
    gate = small.init()
    with pytest.raises(InputError, match=says):
        run(gate, **changes)
    assert notes(gate) == []
