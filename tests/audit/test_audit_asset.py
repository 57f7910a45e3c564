import dagster as dg
import pytest

from dp_gate.dagster import GateResource, audit_asset


@pytest.fixture
def materialize(small, rows, recipe):
    def run():
        gate = GateResource(policy=str(small.path), ui_url="https://dagster.example.com")
        asset = audit_asset(
            model="ranker",
            recipe=recipe,
            rows=lambda: rows,
            rows_are="synthetic",
            canaries=400,
            releases=1,
            seed=0,
            gate=gate,
            retry_policy=dg.RetryPolicy(max_retries=2),
        )
        result = dg.materialize([asset], resources={"dp_gate": gate}, raise_on_error=False)
        (check,) = result.get_asset_check_evaluations()
        return result, check

    return run


def test_asset_shows_the_bounds_and_passes_its_check(small, materialize, notes):
    gate = small.init()
    result, check = materialize()
    assert result.success
    assert check.passed
    (event,) = result.get_asset_materialization_events()
    assert event.asset_key.path == ["dp_gate", "interactions", "privacy_audit", "ranker"]
    assert event.materialization.metadata["summary"].value == notes(gate)[0]["summary"]


def test_uninformative_audit_warns_and_plots_nothing(small, materialize):
    small.init(model={"sample_rate": 1e-6})
    result, check = materialize()
    assert result.success
    assert (check.passed, check.severity) == (False, dg.AssetCheckSeverity.WARN)
    assert not [key for key in check.metadata if key.startswith("epsilon_lower")]


def test_refuted_claim_fails_the_step_once_and_pages_with_a_link(
    small, materialize, too_little_noise, notes, incidents
):
    gate = small.init()
    too_little_noise()
    result, check = materialize()
    assert not result.success
    assert (check.passed, check.severity) == (False, dg.AssetCheckSeverity.ERROR)
    assert len(notes(gate)) == 1
    assert incidents(gate)[0].details["context"]["run_url"].endswith(f"/runs/{result.run_id}")
