"""The sensor pages a real receiver on loopback."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import dagster as dg
import pytest

MODEL = "dp_gate/interactions/ranker"


@pytest.fixture
def pages(pipeline, monkeypatch):
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("ON_CALL", f"json://127.0.0.1:{server.server_port}/")
        channel = {"url": {"env": "ON_CALL"}, "severities": ["critical"]}
        pipeline.project.init(alerts={"channels": {"on_call": channel}})
        yield received
        server.shutdown()


def tick(pipeline, defs):
    with dg.build_sensor_context(instance=pipeline.instance, resources=defs.resources) as context:
        return defs.resolve_sensor_def("dp_gate_alerts").evaluate_tick(context)


def test_a_blocked_retrain_pages_once_with_a_link_to_its_run(pipeline, pages):
    defs = pipeline.definitions()
    refused = [pipeline.run(defs, 1, only=[MODEL]) for _ in range(3)][-1]
    tick(pipeline, defs)
    tick(pipeline, defs)
    assert [f"http://dagster.test/runs/{refused.run_id}" in page for page in pages] == [True]


def test_a_ledger_that_is_behind_dagsters_record_pages(pipeline, pages, tmp_path):
    folder, defs = pipeline.project.folder, pipeline.definitions()
    shutil.copytree(folder, tmp_path / "backup")
    pipeline.run(defs, 1)
    shutil.rmtree(folder)
    shutil.copytree(tmp_path / "backup", folder)
    with pytest.raises(dg.Failure, match="old backup"):
        tick(pipeline, defs)
    assert ["old backup" in page for page in pages] == [True]


def test_a_policy_that_breaks_after_loading_pages(pipeline, pages):
    defs = pipeline.definitions()
    pipeline.project.edit(model={"sample_rate": 2.0})
    with pytest.raises(dg.Failure, match="sample_rate"):
        tick(pipeline, defs)
    assert len(pages) == 1
