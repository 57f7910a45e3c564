import pytest

CLAIM = ["--rows", "4,100,000", "--epsilon", 1.9, "--delta", 1e-9, "--retention-days", 180]


def facts(rate, noise, steps):
    return ["--sample-rate", rate, "--noise-multiplier", noise, "--steps", steps]


def test_claim_of_the_design_amounts_to_342(project):
    project.path.unlink()
    found, text = project.cli("review", *CLAIM, "--json").json, project.cli("review", *CLAIM).out
    assert (found["releases"], found["epsilon"], found["delta"]) == (180, 342, 1.8e-7)
    assert (found["delta_times_rows"], found["delta_negligible"]) == (0.738, False)
    assert list(found["needed"]) == ["sample_rate", "noise_multiplier", "steps"]
    for words in ("180 releases", "ε = 342 at δ = 1.8e-7 by summation", "δ × n = 0.74"):
        assert words in text
    assert "no longer negligible" in text


@pytest.mark.parametrize(
    ("known", "tight"), [(facts(0.001, 0.741, 1000), 6.205), (facts(0.016, 1.54, 625), 30.3)]
)
def test_facts_give_the_tight_figure(project, known, tight):
    found = project.cli("review", *CLAIM, *known, "--json").json
    assert found["composed"]["tight"] == pytest.approx(tight, rel=0.006)
    assert found["needed"] == {}
    assert "do not support" not in project.cli("review", *CLAIM, *known).out


def test_facts_that_contradict_the_claim_are_called_out(project):
    assert "do not support the claim" in project.cli("review", *CLAIM, *facts(0.01, 0.7, 1000)).out


def test_only_the_facts_that_are_missing_are_asked_for(project):
    found = project.cli("review", *CLAIM, "--steps", 10, "--json").json
    assert list(found["needed"]) == ["sample_rate", "noise_multiplier"]


def test_weekly_refresh_counts_the_most_releases_that_a_record_can_meet(project):
    found = project.cli("review", *CLAIM, "--every-days", 7, "--window-days", 30, "--json").json
    assert (found["releases"], found["epsilon"]) == (5, 9.5)


@pytest.mark.parametrize(
    "wrong",
    [
        ["--epsilon", "nan"],
        ["--delta", 1],
        ["--rows", "many"],
        ["--rows", "inf"],
        ["--every-days", 0],
    ],
)
def test_bad_input_exits_2(project, wrong):
    assert project.cli("review", *CLAIM, *wrong).code == 2
