import random
import subprocess
import sys
from datetime import date

import dp_accounting
import pytest

from dp_gate.planning.solve import solve

REFERENCE = {"delta": 1e-9, "sample-rate": 0.001, "steps": 1000, "window-days": 180, "reserve": 0}
UNIT = {"columns": ["user"], "max_rows": 5, "units_per_window": 100}


def flags(settings):
    return [
        part for key, value in settings.items() if value is not None for part in (f"--{key}", value)
    ]


@pytest.fixture
def bare(project):
    """Runs `plan` in a folder with no policy."""
    project.path.unlink()
    return lambda *more, **settings: project.cli(
        "plan", *more, *flags(REFERENCE | {k.replace("_", "-"): v for k, v in settings.items()})
    )


def library_epsilon(sigma, steps, releases, rate=0.001):
    accountant = dp_accounting.rdp.RdpAccountant(orders=range(2, 40))
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
    return accountant.compose(step, steps * releases).get_epsilon(1e-9)


@pytest.mark.parametrize(("epsilon", "sigma"), [(8, 0.695), (3, 1.093), (1.9, 1.501)])
def test_least_noise_for_the_reference_schedule(bare, epsilon, sigma):
    assert bare("--json", epsilon=epsilon).json["value"] == sigma


def test_each_unknown_agrees_with_dp_accounting(bare):
    steps = bare("--json", epsilon=8, noise_multiplier=0.741, steps=None).json["value"]
    assert library_epsilon(0.741, steps, 180) <= 8 < library_epsilon(0.741, steps + 1, 180)
    window = bare("--json", epsilon=8, noise_multiplier=0.741, window_days=None).json["value"]
    assert library_epsilon(0.741, 1000, window) <= 8 < library_epsilon(0.741, 1000, window + 1)
    assert bare("--json", noise_multiplier=0.741).json["value"] == 6.633


def test_second_schedule_of_the_design_needs_a_slower_cadence_or_a_shorter_window(bare):
    heavy = {"epsilon": 8, "sample_rate": 0.016, "noise_multiplier": 1.54, "steps": 625}
    assert bare("--json", "--solve", "window", **heavy).json["value"] == 16
    cadence = bare("--json", "--solve", "cadence", **heavy).json
    assert cadence["value"] == 12  # every 11 days, a record is in 17
    assert cadence["current"]["lasts"] is False


def test_reserve_for_retries_is_five_percent_unless_given(project):
    found = project.cli("plan", "--json").json
    assert found["plan"]["releases"] == 189
    assert found["current"]["budget_used"] == pytest.approx(189 / 261.3, abs=0.005)
    assert not (project.folder / "ledger.db").exists()


def test_model_whose_rows_are_unseen_is_planned_for_the_whole_retention(project):
    project.edit(dataset={"order": None, "retry_reserve": 0.0}, model={"window_days": 7})
    assert project.cli("plan", "--json").json["plan"]["releases"] == 7
    assert project.edit(model={"rows": "unseen"}).cli("plan", "--json").json["value"] == 0.695


def test_fixed_order_that_costs_noise_is_pointed_out(project):
    project.edit(dataset={"retry_reserve": 0.0})
    assert "Without order = 6, this would last:\n  models.ranker.noise_multiplier = 0.695" in (
        project.cli("plan").out
    )


@pytest.mark.parametrize("unknown", ["noise", "steps", "window", "cadence", "budget"])
def test_every_answer_put_in_the_policy_really_lasts(runs, unknown):
    project, draw, answered = runs.project, random.Random(unknown), 0
    runs.add_dataset("other", budget={"epsilon": 12.0, "delta": 1e-9}, order=4)
    runs.project.init()
    pristine = dict(project.settings["models"]["ranker"])
    for _ in range(8):
        project.settings["models"] = {}
        for name in ["ranker", "second", "third"][: draw.randint(1, 3)]:
            extra = draw.choice(
                [
                    {},
                    {"share": 0.3},
                    {"rows": "unseen"},
                    {"trials": 1},
                    {"lag_days": 2},
                    {"statistics": {"auc": {"noise_multiplier": 20.0}}},
                    {"dataset": ["interactions", "other"], "combine": "union"},
                ]
            )
            own = {"window_days": draw.randint(3, 8), "every_days": draw.randint(1, 3)}
            own |= {"sample_rate": 0.02, "steps": draw.randint(50, 400), "noise_multiplier": 1.3}
            project.settings["models"][name] = pristine | own | extra
        dataset = {
            "order": draw.choice([None, 6]),
            "retry_reserve": 0.0,
            "budget": {"epsilon": 8.0},
        }
        solved = solve(project.edit(dataset=dataset).gate.policy, "interactions", unknown)
        if solved is None:
            continue
        keys = {"noise_multiplier", "steps", "window_days", "every_days"}
        project.edit(
            dataset={"budget": {"epsilon": solved.datasets["interactions"].budget.epsilon}},
            models={name: {k: getattr(m, k) for k in keys} for name, m in solved.models.items()},
        )
        outlook = runs.forecast(days=0)
        assert (outlook.first_block, outlook.certain) == (None, True), project.path.read_text()
        answered += 1
    assert answered >= 5


def test_planned_noise_carries_the_schedule_and_its_retries_through_the_gate(runs):
    project = runs.project
    runs.add_model("second", window_days=4, every_days=2)
    noise = project.cli("plan", "--json").json["value"]
    assert noise == 3.091  # 11 and 3 releases, with their retries: √(3 × 14 / 4.396)
    project.init(models={name: {"noise_multiplier": noise} for name in ("ranker", "second")})
    assert all(d.admitted for number in range(10) for d in runs.day(number).values())
    assert [runs.run(9).admitted for _ in range(3)] == [True, True, False]


def test_plan_for_one_model_counts_an_experiment_at_its_share(runs):
    runs.add_model("experiment", noise_multiplier=1.5, share=0.5)
    found = runs.project.cli("plan", "--model", "ranker", "--json").json
    assert found["settings"] == {"models.ranker.noise_multiplier": 3.875}  # √(3 × 11 / 2.198)
    assert found["plan"]["lasts"]


def test_no_answer_exits_3_and_says_why(project):
    statistics = {"keys": {"noise_multiplier": 100.0, "delta": 1e-10}}
    project.edit(dataset={"budget": {"delta_share": 0.5}}, model={"statistics": statistics})
    result = project.cli("plan")
    assert result.code == 3
    assert "Its statistics take δ 1.89e-8" in result.out


def test_auto_noise_has_to_be_bounded_before_anything_else_is_solved_for(project):
    result = project.edit(model={"noise_multiplier": "auto"}).cli("plan", "--solve", "steps")
    assert (result.code, "--noise-multiplier" in result.err) == (2, True)
    project.edit(model={"max_noise_multiplier": 0.741})
    assert project.cli("plan", "--solve", "steps", "--json").json["value"] // 10 == 138  # 261/189


def test_plan_says_what_each_renewal_costs(runs):
    unit = UNIT | {"renewal": "horizon", "until": date(2026, 4, 10)}
    runs.project.edit(dataset={"unit": unit, "retry_reserve": 0.0})
    choices = runs.project.cli("plan", "--json").json["renewals"]
    assert [(c["renewal"], c["releases"]) for c in choices] == [
        ("horizon", 100),
        ("rotation", 10),
        ("period", 40),
    ]
    for choice in choices:
        least = (3 * choice["releases"] / 4.396) ** 0.5
        assert choice["noise_multipliers"]["ranker"] == pytest.approx(least, abs=0.002)
    assert "12 units" in choices[2]["catch"]
    text = runs.project.edit(model={"rows": "unseen"}).cli("plan").out
    assert "rotation: not open, since the gate does not see the rows of ranker" in text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epsilon": "nan"}, "--epsilon must be a finite number"),
        ({"epsilon": 8, "sample_rate": 2}, "--sample-rate must be less than or equal to 1"),
        ({"epsilon": 8, "window_days": 0}, "--window-days must be greater than"),
        ({"epsilon": 8, "delta": None}, "needs --delta"),
        ({"epsilon": 8, "retention_days": 30}, "longer than the retention_days"),
        ({"epsilon": 1, "order": 2}, "raise the order"),
    ],
)
def test_bad_flags_are_named(bare, settings, message):
    result = bare(**settings)
    assert (result.code, message in result.err) == (2, True), result.err


def test_plan_loads_no_slow_library(project):
    script = (
        "import sys, atexit; from dp_gate.cli.app import run; "
        "atexit.register(lambda: print({'dp_accounting', 'pandas', 'torch'} & set(sys.modules))); "
        "run(['plan'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=project.folder,
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.endswith("set()\n")


def test_outside_trainer_of_each_segment_is_planned_as_charging_them_all(runs):
    runs.project.edit(
        dataset={"segments": {"column": "tenant", "values": ["a", "b"]}, "retry_reserve": 0.0},
        model={"per_segment": True, "rows": "unseen"},
    )
    noise = runs.project.cli("plan", "--json").json["value"]
    assert noise == pytest.approx((3 * 20 / 4.396) ** 0.5, abs=0.002)
    gate = runs.project.init(model={"noise_multiplier": noise})
    for number in range(10):
        for segment in "ab":
            gate.spend("ranker", day=runs.project.day(number), segment=segment)
    assert runs.project.status().budget_used == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize(
    ("ranker", "trial", "share", "why"),
    [
        (100, 30, 0.1, "and more than the share of trial"),
        (15, 1000, 0.5, "does not leave each model its whole share"),
    ],
)
def test_plan_says_why_a_schedule_under_the_budget_does_not_last(runs, ranker, trial, share, why):
    runs.project.edit(model={"noise_multiplier": runs.noise_for(ranker)})
    runs.add_model("trial", noise_multiplier=runs.noise_for(trial), share=share)
    assert runs.project.cli("plan", "--json").json["current"]["budget_used"] < 1
    assert why in runs.project.cli("plan").out


def test_plan_says_when_it_counts_on_the_gate_seeing_the_rows(project):
    hint = 'set models.ranker.rows = "unseen"'
    assert hint not in project.cli("plan").out
    assert hint in project.edit(model={"window_days": 30}).cli("plan").out
