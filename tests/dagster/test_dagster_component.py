"""A gated model can be scaffolded, and declared in defs.yaml."""

import dagster as dg
import pytest
from dagster.components.testing import create_defs_folder_sandbox

from dp_gate.dagster.component import GatedModels

FUNCTIONS = """
import pandas as pd

def load(window):
    return pd.DataFrame({"event_id": [1], "occurred_at": [window.start], "tenant": ["a"]})

def train(grant):
    grant.start("training")
    grant.trained(lambda model: b"weights")
"""


@pytest.fixture
def sandbox():
    with create_defs_folder_sandbox() as made:
        yield made


def scaffold(sandbox, pipeline, **options):
    params = {"model": "ranker", "policy": str(pipeline.project.path)}
    return sandbox.scaffold_component(GatedModels, scaffold_params=params, **options)


def test_the_scaffold_loads_and_is_charged_nothing_until_it_is_filled_in(sandbox, pipeline):
    pipeline.project.init()
    with sandbox.load_component_and_build_defs(scaffold(sandbox, pipeline)) as (_, defs):
        assert "read the window's rows here" in pipeline.failure(pipeline.run(defs, 1))
    assert pipeline.project.status().releases == 0


def test_a_model_declared_in_yaml_keeps_its_settings_and_is_gated(sandbox, pipeline):
    pipeline.project.init()
    asset = {
        "key": "ml/ranker",
        "group_name": "ranking",
        "automation_condition": "{{ dg.AutomationCondition.eager() }}",
    }
    model = {"name": "ranker", "train": ".retrain.train", "rows": ".retrain.load", "asset": asset}
    attributes = {
        "policy": str(pipeline.project.path),
        "timezone": "Europe/Berlin",
        "sources": {"events": ["raw/events"]},
        "models": [model],
    }
    written = {"type": "dp_gate.dagster.component.GatedModels", "attributes": attributes}
    folder = scaffold(sandbox, pipeline, defs_yaml_contents=written)
    (folder / "retrain.py").write_text(FUNCTIONS)
    with sandbox.load_component_and_build_defs(folder) as (_, defs):
        specs = {spec.key.to_user_string(): spec for spec in defs.resolve_all_asset_specs()}
        outcomes = [pipeline.run(defs, 1, only=["ml/ranker"]).success for _ in range(3)]
    assert outcomes == [True, True, False]
    ranker, scan = specs["ml/ranker"], specs["dp_gate/interactions/retention_expiry/events"]
    assert (ranker.group_name, ranker.partitions_def.timezone) == ("ranking", "Europe/Berlin")
    assert ranker.automation_condition == dg.AutomationCondition.eager()
    assert [dep.asset_key.path for dep in scan.deps] == [["raw", "events"]]


def test_a_per_segment_model_gets_a_partition_for_each_day_and_segment(sandbox, pipeline):
    segments = {"column": "tenant", "values": ["a", "b"]}
    gate = pipeline.project.init(dataset={"segments": segments}, model={"per_segment": True})
    folder = scaffold(sandbox, pipeline)
    (folder / "retrain.py").write_text(FUNCTIONS)
    with sandbox.load_component_and_build_defs(folder) as (_, defs):
        assert pipeline.run(defs, "2026-01-02|a", job="ranker_retrain").success
    assert list(gate.history("interactions")["segment"]) == ["a"]
