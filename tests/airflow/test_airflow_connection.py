"""A connection names the ledger that is charged, or the task fails."""

import json

import pytest

from dp_gate.airflow import DpGateHook

pytestmark = pytest.mark.integration


@pytest.fixture
def connection(monkeypatch):
    def define(**fields):
        monkeypatch.setenv("AIRFLOW_CONN_LEDGER", json.dumps({"conn_type": "dp_gate"} | fields))

    return define


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"login": "gate", "schema": "privacy"}, "has no host"),
        ({"extra": {"secretkey": "0" * 64}}, "has no host"),
        ({"conn_type": "aws"}, "of the type aws"),
    ],
)
def test_a_wrong_connection_does_not_fall_back_on_the_policys_ledger(
    pipeline, project, connection, fields, says
):
    project.init()
    connection(**fields)
    errors = []
    with pipeline.dag(
        retries=2, on_failure_callback=lambda c: errors.append(c["exception"])
    ) as dag:
        pipeline.model(dp_gate_conn_id="ledger")

    ranker = pipeline.run(dag, 1)["ranker"]

    assert (ranker.state, ranker.try_number) == ("failed", 1)
    assert says in str(errors[0])
    assert pipeline.decisions() == []


def test_an_empty_connection_keeps_the_policys_ledger(pipeline, project, connection):
    project.init()
    connection(extra={"secret_key": None})
    assert DpGateHook("ledger", policy=project.path).test_connection()[0]


def test_a_host_that_is_a_folder_names_a_unix_socket(
    pipeline, project, connection, tmp_path_factory
):
    project.init()
    folder = tmp_path_factory.mktemp("s")
    connection(host=str(folder), port=5433, login="gate", schema="privacy")

    sound, message = DpGateHook("ledger", policy=project.path).test_connection()

    assert (sound, f"{folder}/.s.PGSQL.5433" in message) == (False, True)
