"""Dagster's own command line, which loads a code location as no in-process run does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration

FILES = {
    "definitions.py": """
import dagster as dg
from dp_gate.dagster import gate_definitions, gated_model

def load(window):
    from our_rows import read
    return read()

@gated_model(model="ranker", partitions_def=dg.DailyPartitionsDefinition("2026-01-01"), rows=load)
def ranker(grant):
    from our_model import train
    return train(grant)

defs = gate_definitions([ranker])
""",
    "our_rows.py": """
import pandas as pd

def read():
    return pd.read_parquet("data/events")
""",
    "our_model.py": """
def train(grant):
    grant.start("training")
    grant.trained(lambda model: b"weights")
""",
}


def test_a_step_can_import_the_modules_beside_its_definitions(pipeline, tmp_path):
    project = pipeline.project
    gate = project.init()
    for name, text in FILES.items():
        (project.folder / name).write_text(text)
    # The script, since `python -m dagster` would put the folder on the path by itself.
    command = [Path(sys.executable).with_name("dagster"), "asset", "materialize"]
    command += ["-f", "definitions.py", "--select", "dp_gate/interactions/ranker"]
    done = subprocess.run(
        [*command, "--partition", "2026-01-02"],
        cwd=project.folder,
        env=os.environ | {"DAGSTER_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert list(gate.history("interactions")["outcome"]) == ["published"]
