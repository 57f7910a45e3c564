"""A real Airflow in a temporary home. Without Airflow, nothing here is collected."""

import os
import shutil
import subprocess
import sys
import tempfile
import types
import uuid
from datetime import UTC, datetime, timedelta
from importlib.metadata import distributions
from pathlib import Path

import pytest

from tests.pipeline import SmallPipeline

if not any(distributions(name="apache-airflow")):
    collect_ignore_glob = ["*.py"]
else:
    # Airflow reads its settings when it is imported, which the tests do as they are collected.
    HOME = Path(tempfile.mkdtemp(prefix="dp-gate-airflow-"))
    for name in [name for name in os.environ if name.startswith(("AIRFLOW", "DP_GATE_POLICY"))]:
        del os.environ[name]
    os.environ |= {
        "AIRFLOW_HOME": str(HOME),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "0",  # a busy machine must not fail a test
    }

# dag.test() runs only a DAG that it can find in the DAGs folder. This file hands it a test's own.
_DAG_FILE = """\
import sys  # for Airflow
dag = sys.modules["dag_under_test"].dag
"""


@pytest.fixture(scope="session")
def migrated():
    """An empty Airflow database, to be copied: making one takes long."""
    subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], check=True)
    (HOME / "dags").mkdir(exist_ok=True)
    (HOME / "dags" / "under_test.py").write_text(_DAG_FILE)
    yield shutil.copy(HOME / "airflow.db", HOME / "empty.db")
    shutil.rmtree(HOME)


@pytest.fixture
def airflow_home(migrated, tmp_path):
    """The environment for programs that get an Airflow of their own."""
    home = tmp_path / "airflow"
    (home / "dags").mkdir(parents=True)
    shutil.copy(migrated, home / "airflow.db")
    return os.environ | {"AIRFLOW_HOME": str(home)}


class Pipeline(SmallPipeline):
    def dag(self, schedule="@daily", start_date=datetime(2026, 1, 1, tzinfo=UTC), **default_args):
        from airflow.sdk import DAG

        defaults = {"policy": self.project.path, "retry_delay": timedelta(0)} | default_args
        name = f"dag_{uuid.uuid4().hex}"
        return DAG(name, schedule=schedule, start_date=start_date, default_args=defaults)

    def model(self, **options):
        from dp_gate.airflow import GatedModelOperator

        usual = {"model": "ranker", "rows": self.load, "python_callable": self.train}
        return GatedModelOperator(**({"task_id": "ranker"} | usual | options))

    def run(self, dag, day, **options):
        """Run at the midnight that ends a numbered day, or at an instant. Returns tasks by id."""
        sys.modules["dag_under_test"] = types.SimpleNamespace(dag=dag)
        if isinstance(day, int):
            day = datetime.fromisoformat(f"{self.project.day(day + 1)}T00:00Z")
        run = dag.test(logical_date=day, **options)
        tasks = run.get_task_instances()
        return {t.task_id if t.map_index < 0 else (t.task_id, t.map_index): t for t in tasks}

    def decisions(self):
        history = self.project.gate.history("interactions").fillna({"reason": ""})
        return [row.reason or row.decision for row in history.itertuples()]

    @staticmethod
    def events(asset):
        """The extras of an asset's events, oldest first."""
        import sqlalchemy as sa
        from airflow.models.asset import AssetEvent, AssetModel
        from airflow.utils.session import create_session

        query = sa.select(AssetEvent.extra).join(AssetEvent.asset).where(AssetModel.name == asset)
        with create_session() as session:
            return list(session.scalars(query.order_by(AssetEvent.id)))


@pytest.fixture
def pipeline(migrated, project):
    import sqlalchemy as sa
    from airflow.models import Variable
    from airflow.models.asset import AssetEvent
    from airflow.utils.session import create_session

    with create_session() as session:
        session.execute(sa.delete(Variable))
        session.execute(sa.delete(AssetEvent))
    return Pipeline(project)
