"""Pages from the notifier, and from the manual's DAG for alerts."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from airflow.sdk import task

from dp_gate.airflow import DpGateNotifier, retention_tasks

pytestmark = pytest.mark.integration

MANUAL = Path(__file__).parents[2] / "docs/airflow.md"
ALERTS = {
    "channels": {"pager": {"url": {"env": "PAGER"}, "severities": ["critical"]}},
    "late_days": 36000,
}


@pytest.fixture
def receiver(monkeypatch):
    """The pages that reach a webhook on loopback, whose URL is in $PAGER."""
    pages = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            pages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PAGER", f"json://127.0.0.1:{server.server_port}/")
        yield pages
        server.shutdown()


def test_a_failed_purge_ends_in_a_refusal_and_one_page(pipeline, project, receiver):
    project.init(alerts=ALERTS)
    broken = True

    @task
    def purge():
        if broken:
            raise PermissionError
        project.store(project.rows(1, 2, 3, 4))

    notify = DpGateNotifier()
    with pipeline.dag(on_failure_callback=notify) as dag:
        retention = retention_tasks("interactions", sources={"events": purge()})
        retention >> pipeline.model(on_success_callback=notify)

    tasks = pipeline.run(dag, 4)

    assert tasks["interactions_retention.ledger_reset"].state == "success"
    assert tasks["ranker"].state == "failed"
    assert pipeline.decisions() == ["expiry_unconfirmed"]
    (page,) = receiver
    assert "2026-01-01" in page["message"]
    assert f"/dags/{dag.dag_id}/runs/" in page["message"]

    broken = False
    assert {t.state for t in pipeline.run(dag, 4).values()} == {"success"}
    assert pipeline.decisions() == ["expiry_unconfirmed", "reset", "admitted"]
    resets = pipeline.events("dp_gate/interactions/ledger_reset")
    assert [(e["cohorts_retired"], e["due_cohorts_not_reset"]) for e in resets] == [(0, 1), (1, 0)]
    assert [page["type"] for page in receiver] == ["failure", "success"]


def test_the_notifier_takes_the_policy_of_its_task(pipeline, project, receiver):
    project.init(alerts=ALERTS, model={"noise_multiplier": 0.5})
    with pipeline.dag(policy=None) as dag:
        pipeline.model(policy=project.path, on_failure_callback=DpGateNotifier())

    pipeline.run(dag, 1)

    assert ["ranker is blocked" in page["title"] for page in receiver] == [True]


def test_a_broken_policy_pages_and_so_does_its_repair(pipeline, project, receiver, monkeypatch):
    project.init(alerts=ALERTS)
    monkeypatch.setenv("AIRFLOW__DP_GATE__POLICY", str(project.path))
    project.edit(model={"steps": "many"})
    code, names = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S)[-1], {}
    source = project.folder / "alerts_dag.py"  # Airflow reads a task's source
    source.write_text(code)
    exec(compile(code, source, "exec"), names)
    dag = names["dp_gate_alerts"]()

    assert pipeline.run(dag, 1)["send"].state == "failed"
    project.edit(model={"steps": 1})
    assert pipeline.run(dag, 2)["send"].state == "success"

    assert [page["type"] for page in receiver] == ["failure", "success"]
    assert "steps" in receiver[0]["message"]
