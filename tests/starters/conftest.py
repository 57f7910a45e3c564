"""Follow the steps that ``dp-gate new`` prints, as its user would."""

import json
import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

# `make airflow-test` names this file, and a file that is named is collected whatever this says.
if not any(distributions(name="apache-airflow")):
    collect_ignore = ["test_new_airflow.py"]


@pytest.fixture
def follow_starter(tmp_path):
    """Returns the folder, once every step has succeeded."""
    own = {k: v for k, v in os.environ.items() if not k.startswith(("AIRFLOW", "DP_GATE"))}
    own["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{own['PATH']}"
    own["AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT"] = "0"  # a busy machine must not fail a test

    def follow(orchestrator):
        command = ["dp-gate", "new", orchestrator, "my project", "--json"]
        steps = json.loads(subprocess.check_output(command, cwd=tmp_path, env=own))["next"]
        subprocess.run(["sh", "-ec", "\n".join(steps)], cwd=tmp_path, env=own, check=True)
        return tmp_path / "my project"

    return follow
